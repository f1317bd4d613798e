//! A writer and a reader that run through a fault, and the checks that follow it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use tabletd_client::{ChangesFrom, ErrorCode, Op, TableClient, Value};
use tokio::task::JoinHandle;

use super::{Cluster, PATIENCE, persist, wait_until};

pub const KEYS: i32 = 16;

#[derive(Default)]
struct Rounds {
    sent: AtomicI64,
    acknowledged: AtomicI64,
    stop: AtomicBool,
}

/// Each round adds 1 to every key of `sums`. Neither task may ever see an error.
pub struct Workload {
    rounds: Arc<Rounds>,
    tasks: [JoinHandle<()>; 2],
}

pub async fn add(table: &TableClient, id: i32, amount: i64) -> tabletd_client::Result<()> {
    let mut writer = table.writer();
    writer.upsert(&[id.into(), amount.into()]).await?;
    writer.flush().await
}

/// A write whose timeout falls within an attempt is in doubt instead, so it is made again.
pub async fn refusal_of_add(impatient: &TableClient) -> ErrorCode {
    let attempt = async || match add(impatient, 99, 1).await.unwrap_err() {
        error if error.code == ErrorCode::RequestTimedOut => Err(error),
        error => Ok(error.code),
    };
    persist(attempt).await.unwrap()
}

pub async fn total(table: &TableClient, id: i32) -> tabletd_client::Result<i64> {
    Ok(table.lookup(&[[id.into()]]).await?.remove(0).map_or(0, |row| number(&row[1])))
}

pub fn number(value: &Value) -> i64 {
    if let Value::Int(number) = value { *number } else { panic!("{value:?} is not a number") }
}

impl Workload {
    pub fn start(table: &TableClient) -> Self {
        let (rounds, mut writer, table) = (Arc::<Rounds>::default(), table.writer(), table.clone());
        let (written, read) = (rounds.clone(), rounds.clone());
        let write = tokio::spawn(async move {
            while !written.stop.load(SeqCst) {
                // Three batches are in flight together.
                for _ in 0..3 {
                    written.sent.fetch_add(1, SeqCst);
                    for id in 0..KEYS {
                        writer.upsert(&[id.into(), 1.into()]).await.unwrap();
                    }
                    writer.send().await.unwrap();
                }
                writer.flush().await.unwrap();
                written.acknowledged.fetch_add(3, SeqCst);
                tokio::time::sleep(Duration::from_millis(30)).await;
            }
        });
        let read = tokio::spawn(async move {
            let mut seen = [0; KEYS as usize];
            for id in (0..KEYS).cycle().take_while(|_| !read.stop.load(SeqCst)) {
                let least = read.acknowledged.load(SeqCst).max(seen[id as usize]);
                seen[id as usize] = total(&table, id).await.unwrap();
                assert!((least..=read.sent.load(SeqCst)).contains(&seen[id as usize]), "key {id} was stale or doubled");
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        });
        let workload = Self { rounds, tasks: [write, read] };
        workload.progress();
        workload
    }

    /// Waits until writes that were sent after this call have been acknowledged.
    #[track_caller]
    pub fn progress(&self) {
        let sent = self.rounds.sent.load(SeqCst);
        wait_until("more writes to be acknowledged", || {
            assert!(self.tasks.iter().all(|task| !task.is_finished()), "the workload has failed");
            self.rounds.acknowledged.load(SeqCst) > sent + 3
        });
    }

    /// Gives the total that every key must have.
    pub async fn stop(self) -> i64 {
        self.progress();
        self.rounds.stop.store(true, SeqCst);
        for task in self.tasks {
            task.await.unwrap();
        }
        self.rounds.acknowledged.load(SeqCst)
    }

    pub async fn finish(self, cluster: &Cluster) {
        let rounds = self.stop().await;
        let expected = Vec::from_iter((0..KEYS).map(|id| vec![id.into(), rounds.into()]));
        assert_eq!(cluster.check().await[..KEYS as usize], expected);
    }
}

/// The rows that the kept changelog gives, by their first column. Each before-image must be the key's previous value.
async fn replay(table: &TableClient) -> tabletd_client::Result<BTreeMap<i64, Vec<Value>>> {
    let (mut replayed, mut first_offsets) = (BTreeMap::new(), HashMap::new());
    let mut changes = table.changes(ChangesFrom::default()).await?;
    while let Some(batch) = changes.next_batch().await? {
        for change in batch {
            let (key, is_whole) =
                (number(&change.row[0]), *first_offsets.entry(change.bucket).or_insert(change.offset) == 0);
            match change.op {
                Op::Insert | Op::UpdateAfter => assert_eq!(replayed.insert(key, change.row), None),
                _ => assert_eq!(replayed.remove(&key).or((!is_whole).then(|| change.row.clone())), Some(change.row)),
            }
        }
    }
    Ok(replayed)
}

/// For a table whose first column is an integer key: replaying the changelog gives what lookups, the
/// scan and the count give. Returns the rows.
pub async fn check_table(table: &TableClient) -> Vec<Vec<Value>> {
    let (trimmed, deadline) = (table.descriptor().options.contains_key("table.log.ttl"), Instant::now() + PATIENCE);
    let replayed = loop {
        match replay(table).await {
            // Trimming may overtake the reader, until it has reached the end of the idle log.
            Err(error) if trimmed && error.code == ErrorCode::OffsetOutOfRange && Instant::now() < deadline => {}
            outcome => break outcome.unwrap(),
        }
    };
    let (mut scan, mut rows) = (table.scan(None, None).await.unwrap(), Vec::new());
    while let Some(page) = scan.next_page().await.unwrap() {
        rows.extend(page);
    }
    rows.sort_by_key(|row| number(&row[0]));
    assert_eq!(
        Vec::from_iter(replayed.values()),
        Vec::from_iter(rows.iter().filter(|row| !trimmed || replayed.contains_key(&number(&row[0]))))
    );
    assert_eq!(table.count(None).await.unwrap(), rows.len() as u64);
    let keys: Vec<_> = rows.iter().map(|row| [row[0].clone()]).collect();
    assert_eq!(table.lookup(&keys).await.unwrap(), Vec::from_iter(rows.iter().cloned().map(Some)));
    rows
}
