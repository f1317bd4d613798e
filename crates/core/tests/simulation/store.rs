//! The types that the core is given here.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;

use futures::channel::oneshot;
use tabletd_core::replica::{Answer, Listener, Store};
use tabletd_core::rows::Permit;
use tabletd_format::model::{BucketId, NodeId, Result, SessionId};

use crate::log::Log;
use crate::rows::{Contents, Rows};
use crate::runtime::Millis;

pub struct Memory;

impl Store for Memory {
    type Log = Log;
    type Rows = Rows;
    type Download = Contents;
    type Checkpoint = Contents;
    type Permit = Unmetered;
    type Caller = Caller;
    type Stream = Stream;
    type Sleeper = Unmetered;
}

/// Stands for a permit, and for a changelog reader who does not wait.
pub struct Unmetered;

impl Permit for Unmetered {
    fn force(&mut self, _: usize) {}

    fn size_bytes(&self) -> usize {
        0
    }

    fn try_resize(&mut self, _: usize) -> Result<()> {
        Ok(())
    }
}

impl Listener for Unmetered {
    fn is_gone(&self) -> bool {
        true
    }
}

/// `None` if nobody wants the reply.
pub struct Caller(pub Option<oneshot::Sender<Result<Answer<Memory>>>>);

impl Listener for Caller {
    fn is_gone(&self) -> bool {
        self.0.as_ref().is_none_or(oneshot::Sender::is_canceled)
    }
}

/// It keeps its order, and breaks where it would lose a message.
#[derive(Clone)]
pub struct Stream(pub Rc<StreamState>);

pub struct StreamState {
    pub follower: NodeId,
    pub session: SessionId,
    pub leader: NodeId,
    pub buckets: RefCell<BTreeSet<BucketId>>,
    /// Of the last message to the follower, and to the leader.
    pub arrivals: [Cell<Millis>; 2],
    pub is_broken: Cell<bool>,
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }
}

impl Listener for Stream {
    fn is_gone(&self) -> bool {
        self.0.is_broken.get()
    }
}
