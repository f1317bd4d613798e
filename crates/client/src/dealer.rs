//! Takes a writer's rows for a partition that was unknown at first, and deals them to its buckets once it exists.
//! Nobody can tell its bucket count before that.

use std::collections::{BTreeMap, HashMap};

use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};

use super::lane::{Job, Lanes};
use crate::model::{Result, error};
use crate::record::{KvBatchBuilder, KvRecord, Spread};

/// Records that have no bucket yet.
#[derive(Default)]
pub(super) struct Pile {
    bytes: Vec<u8>,
    /// With the lengths of the key and any row.
    records: Vec<(Spread, usize, Option<usize>)>,
}

impl Pile {
    pub fn push(&mut self, spread: Spread, KvRecord { key, row }: KvRecord) {
        self.bytes.extend_from_slice(key);
        self.bytes.extend_from_slice(row.unwrap_or_default());
        self.records.push((spread, key.len(), row.map(<[u8]>::len)));
    }

    pub fn size_bytes(&self) -> usize {
        self.bytes.len() + size_of_val(&*self.records)
    }

    fn deal(self, bucket_count: u32) -> BTreeMap<u32, KvBatchBuilder> {
        let (mut batches, mut rest) = (BTreeMap::<_, KvBatchBuilder>::new(), &self.bytes[..]);
        for (spread, key_length, row_length) in self.records {
            let mut take = |length| rest.split_off(..length).expect("they were pushed");
            let record = KvRecord { key: take(key_length), row: row_length.map(take) };
            batches.entry(spread.among(bucket_count)).or_default().push(record);
        }
        batches
    }
}

pub(super) struct Deal {
    pub pile: Pile,
    pub done: oneshot::Sender<Result<()>>,
    pub permit: OwnedSemaphorePermit,
}

pub(super) fn start(lanes: Lanes, partition: String) -> mpsc::UnboundedSender<Deal> {
    let (sender, deals) = mpsc::unbounded_channel();
    tokio::spawn(run(lanes, partition, deals));
    sender
}

async fn run(lanes: Lanes, partition: String, mut deals: mpsc::UnboundedReceiver<Deal>) {
    let found = lanes.table.partition_for_write(&partition).await.map(|id| (id, lanes.table.bucket_count(Some(id))));
    let mut open = HashMap::new();
    while let Some(Deal { pile, done, mut permit }) = deals.recv().await {
        let (id, bucket_count) = match found.clone() {
            Ok(found) => found,
            Err(error) => {
                let _ = done.send(Err(error));
                continue;
            }
        };
        let mut acknowledgements = Vec::new();
        for (bucket, batch) in pile.deal(bucket_count) {
            let ((done, acknowledgement), _permit) = (oneshot::channel(), permit.split(0).expect("it takes none"));
            let _ = open.entry(bucket).or_insert_with(|| lanes.open(id, bucket)).send(Job { batch, done, _permit });
            acknowledgements.push(acknowledgement);
        }
        tokio::spawn(async move {
            let mut outcome = Ok(());
            for acknowledgement in acknowledgements {
                outcome = outcome.and(acknowledged(acknowledgement.await));
            }
            drop(permit);
            let _ = done.send(outcome);
        });
    }
}

pub(super) fn acknowledged(received: Result<Result<()>, oneshot::error::RecvError>) -> Result<()> {
    received.unwrap_or_else(|_| Err(error!(Unavailable, "the runtime is shutting down")))
}
