//! The actors, which perform what the core decides, and their messages.
//!
//! Mailboxes are not what bounds work: each request takes a permit from the memory budget first. Work that must run is
//! sent with `do_send` and answered on a oneshot channel.

pub mod bucket;
pub mod coordinator;
pub mod fetcher;
pub mod health;
pub mod messages;
pub mod supervisor;
pub mod tiering;
