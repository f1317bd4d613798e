//! What a replica has in every role.

use super::assignment::Assignment;
use super::context::Context;
use super::log_keeper::LogKeeper;
use super::messages::Opening;
use super::rows_keeper::RowsKeeper;
use super::store::Store;
use crate::model::{BucketState, Error, Offset, error};

pub(super) struct Base<S: Store> {
    pub assignment: Assignment,
    pub log: LogKeeper<S>,
    pub rows: RowsKeeper<S>,
}

impl<S: Store> Base<S> {
    pub fn order(&self) -> &BucketState {
        &self.assignment.order
    }

    pub fn archived_end(&self) -> Offset {
        self.order().lifecycle.archive.map_or(0, |archive| archive.end)
    }

    pub fn opening(&self) -> Opening {
        Opening(self.log.closings + self.rows.closings)
    }

    pub fn not_leader(&self, cx: &Context<S>) -> Error {
        let (bucket, server) = (cx.id.bucket, cx.server());
        match self.log.failure().or(self.assignment.failure.as_ref()) {
            Some(cause) => error!(NotLeaderOrFollower, "bucket {bucket} is down on server {server}: {cause}"),
            None => error!(NotLeaderOrFollower, "server {server} does not lead bucket {bucket}"),
        }
    }
}
