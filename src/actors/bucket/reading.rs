//! Linearizable reads. A leader answers once its high watermark has reached its epoch's start, and
//! then only under its lease or after everyone who could have replaced it has confirmed its epoch.

use std::ops::Range;
use std::sync::Weak;
use std::time::{Duration, Instant};

use actix::Context;
use bytes::{Bytes, BytesMut};
use futures::future::try_join_all;
use tokio::sync::Notify;

use super::{Bucket, Role};
use crate::actors::digest::Inspection;
use crate::actors::{Reply, answer};
use crate::client::transport::within;
use crate::kv::{Tablet, TabletReader};
use crate::log::{Log, LogRead, LostOffsets};
use crate::model::{Error, ErrorCode, NodeId, Offset, Result, Stage, bail, error, limits};
use crate::proto::{ConfirmEpochRequest, replication_client::ReplicationClient};
use crate::runtime::Permit;

const CONFIRM_PATIENCE: Duration = Duration::from_secs(1);

pub enum Read {
    /// A missing row is empty. The permit comes back, grown to the size of the values.
    Lookup {
        keys: Vec<Bytes>,
        permit: Permit,
        reply: Reply<(Vec<Bytes>, Permit)>,
    },
    Rows(Reply<RowsView>),
    /// For the lake, which may need them once more after they have been sealed.
    RowsEvenIfSealed(Reply<RowsView>),
    /// If there is nothing at `offset` yet, `sleeper` is woken when there may be.
    Changes {
        /// `None` is the log's start.
        offset: Option<Offset>,
        sleeper: Weak<Notify>,
        reply: Reply<LogView>,
    },
    Offsets {
        time_ms: Option<i64>,
        reply: Reply<LogView>,
    },
    /// A write's final refusal. It was read from the log and the rows up to `judged_at`, which must be
    /// committed first, and a deposed leader's are stale.
    Refusal {
        error: Error,
        judged_at: Offset,
        reply: Reply<Range<Offset>>,
    },
}

/// For reads that are too slow for the actor. They see the committed rows of now or later.
pub struct RowsView {
    pub reader: TabletReader,
    /// `None` if it takes a scan to know.
    pub count: Option<u64>,
    pub term: u64,
}

pub struct LogView {
    pub read: Option<LogRead>,
    pub log_start: Offset,
    pub high_watermark: Offset,
    /// Between those two.
    pub lost: LostOffsets,
    pub term: u64,
}

impl Read {
    fn refuse(self, error: &Error) {
        match self {
            Read::Lookup { reply, .. } => answer(reply, Err(error.clone())),
            Read::Rows(reply) | Read::RowsEvenIfSealed(reply) => answer(reply, Err(error.clone())),
            Read::Changes { reply, .. } | Read::Offsets { reply, .. } => answer(reply, Err(error.clone())),
            Read::Refusal { reply, .. } => answer(reply, Err(error.clone())),
        }
    }

    fn is_abandoned(&self) -> bool {
        match self {
            Read::Lookup { reply, .. } => reply.is_closed(),
            Read::Rows(reply) | Read::RowsEvenIfSealed(reply) => reply.is_closed(),
            Read::Changes { reply, .. } | Read::Offsets { reply, .. } => reply.is_closed(),
            Read::Refusal { reply, .. } => reply.is_closed(),
        }
    }
}

#[derive(Default)]
pub(super) struct ReadGate {
    /// Waiting for the high watermark.
    deferred: Vec<Read>,
    /// Waiting for the next round of confirmations, which must begin after they arrived.
    unconfirmed: Vec<Read>,
    confirming: bool,
}

impl ReadGate {
    pub fn refuse_all(&mut self, error: &Error) {
        self.deferred.drain(..).chain(self.unconfirmed.drain(..)).for_each(|read| read.refuse(error));
    }

    pub fn forget_abandoned(&mut self) {
        self.deferred.retain(|read| !read.is_abandoned());
    }
}

impl Bucket {
    pub(super) fn on_read(&mut self, read: Read, ctx: &mut Context<Self>) {
        let (true, Role::Leading(leader), Some(order)) = (self.is_serving(), &mut self.role, &self.order) else {
            return read.refuse(&self.not_leader());
        };
        let too_few = || {
            error!(
                NotEnoughReplicas,
                "too few replicas of bucket {} are in sync to be sure of its rows", self.id.bucket
            )
        };
        let judged_at = if let Read::Refusal { judged_at, .. } = read { judged_at } else { 0 };
        if self.high_watermark < leader.rules.epoch_start().max(judged_at) {
            return if order.below_min_in_sync() { read.refuse(&too_few()) } else { leader.gate.deferred.push(read) };
        }
        if self.failed_in != Some(order.leader_epoch)
            && self.host.lease.borrow().covers(order.leader_session, Instant::now())
        {
            return self.serve(read, ctx);
        }
        match leader.rules.rivals() {
            None => read.refuse(&too_few()),
            Some(rivals) if rivals.is_empty() => self.serve(read, ctx),
            Some(_) if leader.gate.confirming => leader.gate.unconfirmed.push(read),
            Some(rivals) => self.confirm(vec![read], rivals, ctx),
        }
    }

    pub(super) fn release_deferred_reads(&mut self, ctx: &mut Context<Self>) {
        if let (Role::Leading(leader), Some(order)) = (&mut self.role, &self.order)
            && (self.high_watermark >= leader.rules.epoch_start() || order.below_min_in_sync())
        {
            std::mem::take(&mut leader.gate.deferred).into_iter().for_each(|read| self.on_read(read, ctx));
        }
    }

    fn confirm(&mut self, reads: Vec<Read>, rivals: Vec<NodeId>, ctx: &mut Context<Self>) {
        let (Role::Leading(leader), Some(order)) = (&mut self.role, &self.order) else { return };
        leader.gate.confirming = true;
        let confirm = |follower_id| {
            let (cluster_id, channel) = (self.host.dir.cluster_id(), self.host.peer(follower_id));
            let request = ConfirmEpochRequest {
                cluster_id,
                follower_id,
                bucket: Some(self.id.into()),
                leader_epoch: order.leader_epoch,
            };
            async move { within(CONFIRM_PATIENCE, ReplicationClient::new(channel?).confirm_epoch(request)).await }
        };
        let (round, term) = (try_join_all(rivals.into_iter().map(confirm)), self.term);
        self.after(ctx, round, move |this, confirmed, ctx| {
            let unsure = |cause| {
                error!(NotLeaderOrFollower, "server {} cannot confirm that it still leads: {cause}", this.host.id)
            };
            let refusal = if term == this.term { confirmed.err().map(unsure) } else { Some(this.not_leader()) };
            for read in reads {
                match &refusal {
                    Some(refusal) => read.refuse(refusal),
                    None => this.serve(read, ctx),
                }
            }
            if let (Role::Leading(leader), true) = (&mut this.role, term == this.term) {
                leader.gate.confirming = false;
                match (std::mem::take(&mut leader.gate.unconfirmed), leader.rules.rivals()) {
                    (next, Some(rivals)) if !next.is_empty() => this.confirm(next, rivals, ctx),
                    (next, _) => next.into_iter().for_each(|read| this.on_read(read, ctx)),
                }
            }
        });
    }

    pub(super) fn inspect(&self) -> Result<Inspection> {
        let (Some(order), Some(log)) = (self.standing_order(), self.storage.settled_log()) else {
            return Err(self.not_leader());
        };
        if self.rows.is_busy() {
            bail!(Unavailable, "server {} is loading the bucket's rows", self.host.id);
        }
        let rows = self.rows.usable().map(|tablet| tablet.reader().clone());
        Ok(Inspection { order: order.clone(), log: log.whole_from()..self.committed_end(), rows, term: self.term })
    }

    pub(super) fn inspect_log(&self, span: Range<Offset>) -> Result<(LogRead, u64)> {
        let read = self.storage.settled_log().map(|log| log.read(span.start, span.end)).transpose()?;
        Ok((read.flatten().ok_or_else(|| self.not_leader())?, self.term))
    }

    fn serve(&mut self, read: Read, ctx: &mut Context<Self>) {
        let (Role::Leading(leader), Some(table), Some(log), Some(order)) =
            (&mut self.role, &self.table, &self.storage.log, &self.order)
        else {
            return read.refuse(&self.not_leader());
        };
        let (high_watermark, term) = (self.high_watermark, self.term);
        let view = |read| {
            let lost = log.summary().lost.within(log.start()..high_watermark);
            LogView { read, log_start: log.start(), high_watermark, lost, term }
        };
        let is_open = order.lifecycle.stage != Stage::Sealed || matches!(read, Read::RowsEvenIfSealed(_));
        let tablet = || {
            table.check_keyed()?;
            let tablet = self.rows.tablet.as_ref().filter(|_| is_open);
            tablet.ok_or_else(|| error!(NotLeaderOrFollower, "the partition is being retired"))
        };
        match read {
            Read::Lookup { keys, mut permit, reply } => {
                let values = tablet().and_then(|tablet| look_up(tablet, &keys, &mut permit));
                if let Some(damage) = values.as_ref().err().filter(|error| error.code == ErrorCode::Damaged) {
                    self.on_rows_damage(damage.clone(), ctx);
                }
                answer(reply, values.map(|values| (values, permit)));
            }
            Read::Rows(reply) | Read::RowsEvenIfSealed(reply) => {
                let counted = table.options.full_image && !order.lifecycle.historical;
                let view = |tablet: &Tablet| RowsView {
                    reader: tablet.reader().clone(),
                    count: counted.then_some(tablet.applied().rows),
                    term,
                };
                answer(reply, tablet().map(view));
            }
            Read::Changes { offset, sleeper, reply } => {
                let offset = offset.unwrap_or(log.start());
                if offset >= high_watermark {
                    leader.sleepers.push(sleeper);
                }
                // A log table is its log, so what is left of that is the whole table.
                let end = if table.is_log() { Ok(Offset::MAX) } else { unbroken_until(log, offset) };
                answer(reply, end.and_then(|end| log.read(offset, high_watermark.min(end))).map(view));
            }
            Read::Offsets { time_ms, reply } => {
                answer(reply, Ok(view(time_ms.map(|time_ms| log.read_from_time(time_ms, high_watermark)))))
            }
            Read::Refusal { error, reply, .. } => answer(reply, Err(error)),
        }
    }
}

/// A reader who was let past lost changes would end up with other rows than the table has.
fn unbroken_until(log: &Log, offset: Offset) -> Result<Offset> {
    match log.summary().lost.next_from(offset).filter(|_| offset >= log.start()) {
        Some(lost) if lost.contains(&offset) => {
            let (span, end) = (LostOffsets::from_iter([lost.clone()]), lost.end);
            bail!(OffsetOutOfRange, "the changelog has lost {span} to damage; it goes on at offset {end}")
        }
        later => Ok(later.map_or(Offset::MAX, |lost| lost.start)),
    }
}

fn look_up(tablet: &Tablet, keys: &[Bytes], permit: &mut Permit) -> Result<Vec<Bytes>> {
    let (mut values, mut total_bytes) = (Vec::with_capacity(keys.len()), 0);
    for keys in keys.chunks(256) {
        let found = tablet.get(keys.iter().map(|key| &key[..]))?;
        let size_bytes = found.iter().flatten().map(|value| value.len()).sum();
        total_bytes += size_bytes + 32 * keys.len();
        if total_bytes > limits::REQUEST_BYTES {
            bail!(TooLarge, "the rows take more than 100 MiB; look up fewer keys at once");
        }
        permit.try_resize(total_bytes)?;
        let mut buffer = BytesMut::with_capacity(size_bytes);
        for value in &found {
            buffer.extend_from_slice(value.as_deref().unwrap_or_default());
            values.push(buffer.split().freeze());
        }
    }
    Ok(values)
}
