//! The streams of `Tables`. Each waits its turn for memory before it reads a page, and holds next to none between two.

use bytes::Bytes;
use futures::{Stream, stream};

use super::packed::Reply;
use super::values::from_row;
use crate::client::{Change, Changes, Event, Ready, Scan};
use crate::model::{Field, Result};
use crate::proto;
use crate::runtime::{MemoryBudget, Permit, Pool};

/// Keeps a message under the 4 MiB that gRPC clients take by default.
const MESSAGE_BYTES: usize = 1 << 20;
const USUAL_PAGE_BYTES: usize = 2 << 20;
/// What a stream holds while it waits, and how much more for each bucket that it follows.
const STREAM_BYTES: usize = 12 << 10;
const BUCKET_BYTES: usize = 128;

pub fn of_scan(mut scan: Scan, budget: &MemoryBudget) -> Result<impl Stream<Item = Result<Bytes>> + use<>> {
    scan.spare_memory();
    let room = Room::new(budget, 0)?;
    Ok(stream::try_unfold(Some((scan, room)), |state| async {
        let (Some((mut scan, mut room)), mut reply) = (state, Reply::default()) else { return Ok(None) };
        while reply.size_bytes() == 0 && !scan.has_ended() {
            room.fetch(&mut scan).await?;
            scan.give(&mut |row, columns| reply.push_within(&from_row(row, columns), MESSAGE_BYTES)).await?;
            room.held.force(scan.held_bytes());
        }
        if let Some(next_page_token) = scan.has_ended().then(|| scan.page_token()).flatten() {
            reply.push_rest(&proto::ScanResponse { next_page_token, ..Default::default() });
        }
        Ok((reply.size_bytes() > 0).then(|| (reply.finish(), (!scan.has_ended()).then_some((scan, room)))))
    }))
}

pub fn of_changes(mut changes: Changes, budget: &MemoryBudget) -> Result<impl Stream<Item = Result<Bytes>> + use<>> {
    changes.spare_memory();
    let room = Room::new(budget, changes.bucket_count())?;
    Ok(stream::try_unfold((changes, room), |(mut changes, mut room)| async {
        let (mut reply, mut rest) = (Reply::default(), proto::ChangesResponse::default());
        while reply.size_bytes() == 0 {
            match changes.ready().await? {
                Ready::Changes => room.fetch(&mut changes).await?,
                Ready::Event(event) => {
                    if let Event::PartitionDropped(name) = event {
                        rest.dropped_partition = name;
                    }
                    break;
                }
                Ready::End => return Ok(None),
            }
            changes.give(&mut |change, columns| reply.push_within(&encoded(change, columns), MESSAGE_BYTES)).await?;
            room.held.force(changes.held_bytes());
        }
        (rest.cursor, rest.in_snapshot) = (changes.cursor(), changes.is_in_snapshot());
        reply.push_rest(&rest);
        Ok(Some((reply.finish(), (changes, room))))
    }))
}

fn encoded(change: Change, columns: &[Field]) -> proto::Change {
    let Change { partition, historical, bucket, offset, time_ms, op, row, .. } = change;
    proto::Change { partition, historical, bucket, offset, time_ms, op: op as i32, row: Some(from_row(row, columns)) }
}

trait Source {
    /// Gives how much it holds.
    async fn fetch_next(&mut self) -> Result<usize>;

    fn drop_fetched(&mut self);
}

impl Source for Scan {
    async fn fetch_next(&mut self) -> Result<usize> {
        self.fetch().await.map(|()| self.held_bytes())
    }

    fn drop_fetched(&mut self) {
        self.put_back();
    }
}

impl Source for Changes {
    async fn fetch_next(&mut self) -> Result<usize> {
        self.fetch().await.map(|()| self.held_bytes())
    }

    fn drop_fetched(&mut self) {
        self.put_back();
    }
}

/// A stream's memory. Its replies are charged by the gate, once they are given out.
struct Room {
    pool: Pool,
    held: Permit,
    _standing: Permit,
}

impl Room {
    fn new(budget: &MemoryBudget, buckets: usize) -> Result<Self> {
        let mut standing = budget.followers.charge(0);
        standing.try_resize((STREAM_BYTES + buckets * BUCKET_BYTES).min(standing.largest_bytes()))?;
        Ok(Self { pool: budget.routed.clone(), held: budget.routed.charge(0), _standing: standing })
    }

    /// A page that turns out too large for now is dropped, and fetched again when there is room. Streams that waited
    /// with their pages in hand could all be waiting for each other.
    async fn fetch(&mut self, source: &mut impl Source) -> Result<()> {
        let mut wanted_bytes = USUAL_PAGE_BYTES;
        while self.held.size_bytes() == 0 {
            self.held = self.pool.await_turn(wanted_bytes).await?;
            // With its reply. What is stored must be readable, however large.
            wanted_bytes = (2 * source.fetch_next().await?).clamp(1, self.held.largest_bytes());
            if self.held.try_resize(wanted_bytes).is_err() {
                source.drop_fetched();
                self.held.force(0);
            }
        }
        Ok(())
    }
}
