//! Tests of real processes, in one binary so that it is linked once.

mod alerts;
mod catalogue;
mod commands;
mod crates;
mod crowding;
mod damage;
mod defaults;
mod faults;
mod founding;
mod grpc;
mod healing;
mod health;
mod historical;
mod inspection;
mod lake;
mod lake_history;
mod loading;
mod logins;
mod memory;
mod model;
mod moves;
mod open_files;
mod outside_coordinator;
mod quorum;
mod releases;
mod remote;
mod replication;
mod restore;
mod schemas;
mod security;
mod snapshots;
mod storage;
mod tls;
mod uncached;

use tabletd_harness as support;
