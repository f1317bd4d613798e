//! Tests on a folder. This file has what they share.

mod fencing;
mod growth;
mod model;
mod reading;
mod types;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::sync::{mpsc, oneshot};

use super::{Committer, Lake, Retention, Slice};
use crate::kv::Engine;
use crate::model::{BucketId, Field, Offset, Result, Schema, Table, TableDescriptor, Value};
use crate::record::{Cells, KeyEncoder, encode_row};
use crate::remote::Remote;
use crate::runtime::MemoryBudget;

fn define(columns: &str, key: &[&str], partition_key: &[&str], bucket_key: &[&str], buckets: u32) -> Arc<Table> {
    let names = |names: &[&str]| names.iter().map(|name| name.to_string()).collect::<Vec<_>>();
    let mut descriptor = TableDescriptor::new(Schema::new(Field::parse_list(columns).unwrap(), names(key)));
    (descriptor.partition_key, descriptor.bucket_key) = (names(partition_key), names(bucket_key));
    descriptor.bucket_count = buckets;
    Arc::new(Table::new(7, "shop.orders".parse().unwrap(), 1, descriptor.with_defaults(1)).unwrap())
}

fn with_columns(table: &Table, columns: &str) -> Arc<Table> {
    let mut descriptor = table.descriptor.clone();
    descriptor.schema.columns.extend(Field::parse_list(columns).unwrap());
    Arc::new(Table::new(table.id, table.path.clone(), table.schema_id + 1, descriptor).unwrap())
}

/// One bucket of `id BIGINT, note STRING`.
fn notes() -> Arc<Table> {
    define("id BIGINT, note STRING", &["id"], &[], &[], 1)
}

fn note(id: i64, text: &str) -> Row {
    Row::new(&notes(), &[id.into(), text.into()])
}

struct Row {
    partition: String,
    bucket: u32,
    key: Bytes,
    encoded: Vec<u8>,
    /// What a lookup gives.
    value: Bytes,
}

impl Row {
    /// Columns past the last value are null.
    fn new(table: &Table, values: &[Value]) -> Self {
        let (mut encoded, mut cells, mut encoder) = (Vec::new(), Cells::default(), KeyEncoder::default());
        encode_row(table.columns(), |column| values.get(column), &mut encoded, &mut cells).unwrap();
        let (key, spread) = encoder.key(table, &encoded, &cells).unwrap();
        let bucket = spread.among(table.descriptor.bucket_count);
        let partition = table.partition_name(|column| &values[column]).unwrap();
        let value = [&table.schema_id.to_le_bytes(), &encoded[..]].concat().into();
        Self { partition, bucket, key: Bytes::copy_from_slice(key), encoded, value }
    }

    async fn write(&self, committer: &mut Committer, deleted: bool) {
        committer.write(&self.partition, self.bucket, &[(deleted, &self.encoded)]).await.unwrap();
    }

    async fn look_up(&self, lake: &Lake, table: &Arc<Table>, at_least: u64) -> Result<Option<Bytes>> {
        let slice = Slice { table, at_least, partition: &self.partition, bucket: self.bucket };
        Ok(lake.get(slice, std::slice::from_ref(&self.key)).await?.remove(0))
    }
}

fn offsets(end: Offset) -> BTreeMap<BucketId, Offset> {
    BTreeMap::from([(BucketId { table: 7, partition: 0, bucket: 0 }, end)])
}

/// Writes, commits and tidies, and gives the last snapshot.
async fn round(committer: &mut Committer, rows: &[Row], end: Offset) -> u64 {
    for row in rows {
        row.write(committer, false).await;
    }
    committer.commit(offsets(end), BTreeMap::new()).await.unwrap();
    committer.tidy().await.unwrap().snapshot
}

struct Fixture {
    dir: TempDir,
    engine: Engine,
}

impl Fixture {
    fn new() -> Self {
        Self { dir: TempDir::new().unwrap(), engine: Engine::new(&MemoryBudget::new(64 << 20)) }
    }

    fn lake(&self) -> Lake {
        self.watched_lake(1 << 30, 8 << 20).0
    }

    /// Another server's lake, which keeps three snapshots.
    fn watched_lake(&self, cache_disk_bytes: u64, memory_bytes: usize) -> (Lake, Requests) {
        let mut remote = Remote::open(&self.dir.path().to_string_lossy(), &Default::default()).unwrap();
        let requests = Requests::watch(&mut remote);
        let local = self.dir.path().join(uuid::Uuid::new_v4().to_string());
        let mut lake = Lake::new(remote, &self.engine, local, cache_disk_bytes, memory_bytes);
        lake.retention = Retention { snapshots: 3, grace: Duration::ZERO };
        (lake, requests)
    }

    fn table_dir(&self) -> PathBuf {
        self.dir.path().join(super::path(&notes()))
    }

    /// The table's files whose paths start with `prefix`.
    fn files(&self, prefix: &str) -> Vec<String> {
        let (mut files, mut pending) = (Vec::new(), vec![self.table_dir()]);
        while let Some(path) = pending.pop() {
            match path.read_dir() {
                Ok(entries) => pending.extend(entries.map(|entry| entry.unwrap().path())),
                Err(_) => files.push(path.strip_prefix(self.table_dir()).unwrap().display().to_string()),
            }
        }
        files.retain(|file| file.starts_with(prefix));
        files.sort();
        files
    }
}

/// Gives the sender that releases a request, once that request is made.
type Held = oneshot::Receiver<oneshot::Sender<()>>;

/// A lake's remote requests, such as `read snapshot/snapshot-1`.
#[derive(Clone, Default)]
struct Requests(Arc<Mutex<RequestLog>>);

#[derive(Default)]
struct RequestLog {
    made: Vec<String>,
    hold: Option<(&'static str, oneshot::Sender<oneshot::Sender<()>>)>,
}

impl Requests {
    fn watch(remote: &mut Remote) -> Self {
        let (requests, (gate, mut announced)) = (Self::default(), mpsc::unbounded_channel());
        remote.gate = Some(gate);
        let log = requests.0.clone();
        tokio::spawn(async move {
            while let Some((request, release)) = announced.recv().await {
                let mut log = log.lock();
                let hold = log.hold.take_if(|hold| request.starts_with(hold.0));
                log.made.push(request);
                if let Some((_, holder)) = hold {
                    let _ = holder.send(release);
                }
            }
        });
        requests
    }

    fn hold_next(&self, prefix: &'static str) -> Held {
        let (holder, held) = oneshot::channel();
        self.0.lock().hold = Some((prefix, holder));
        held
    }

    /// Counts those since the last call.
    fn take_count(&self, prefix: &str) -> usize {
        self.0.lock().made.drain(..).filter(|request| request.starts_with(prefix)).count()
    }
}
