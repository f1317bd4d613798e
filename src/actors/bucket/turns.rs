//! Clients' reads and writes are served in turns. Between two turns, syncs, orders and the other
//! buckets of this thread get theirs; and the small writes of one turn reach RocksDB together.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use actix::prelude::*;

use super::{Bucket, Read, Write};
use crate::actors::Reply;
use crate::model::Offset;

const TURN: Duration = Duration::from_micros(500);

pub enum Request {
    Write(Box<Write>, Reply<Range<Offset>>),
    Read(Read),
}

/// A turn is due whenever it is not empty.
pub(super) type Backlog = VecDeque<Request>;

impl Bucket {
    pub(super) fn on_request(&mut self, request: Request, ctx: &mut Context<Self>) {
        if self.backlog.is_empty() {
            ctx.spawn(fut::ready(()).map(|(), this: &mut Self, ctx| this.take_turn(ctx)));
        }
        self.backlog.push_back(request);
    }

    fn take_turn(&mut self, ctx: &mut Context<Self>) {
        let (began, mut wrote) = (Instant::now(), false);
        while let Some(request) = self.backlog.pop_front() {
            wrote |= matches!(request, Request::Write(..));
            match request {
                Request::Write(write, reply) => self.on_write(*write, reply, ctx),
                Request::Read(read) => self.on_read(read, ctx),
            }
            if began.elapsed() > TURN {
                break;
            }
        }
        if wrote {
            self.maybe_sync(ctx);
            self.commit(ctx);
        }
        if !self.backlog.is_empty() {
            ctx.spawn(tokio::task::yield_now().into_actor(self).map(|(), this, ctx| this.take_turn(ctx)));
        }
    }
}
