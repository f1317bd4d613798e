//! The writers, readers and changelog followers of one table. Each has a client of its own, and so
//! its own idea of who leads.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rand::prelude::*;
use tabletd::{
    Change, ChangesFrom, Comparison, Condition, Error, Mutation, Operator, TableClient, Value, WriteOptions,
};
use tabletd_format::record::{Cells, KeyEncoder, decode_stored_value, encode_row};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::history::{Action, History};
use super::nemesis::SERVERS;
use crate::support::*;

/// So that the bits of a total do not run out, and each key's history stays short.
const WRITES_PER_KEY: u32 = 48;
const KEYS_AT_ONCE: usize = 6;
const PAUSE: Duration = Duration::from_millis(40);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Sums,
    /// Puts and deletes.
    Registers,
    /// Conditional puts.
    Swaps,
    /// Sums whose log is soon trimmed, so that a wiped replica needs a snapshot.
    Trimmed,
    /// Sums in an expired day, which move to the lake all the time.
    Expired,
}

pub struct Subject {
    pub kind: Kind,
    pub name: String,
    pub table: TableClient,
    pub history: History,
    /// What the follower has been given, in order within each bucket.
    pub followed: Mutex<Vec<Change>>,
    /// Kept by a reader that keeps resuming.
    pub mirror: Mutex<Mirror>,
    /// Errors that a retry would not cure. No fault may cause one.
    pub refusals: Mutex<Vec<Error>>,
    /// The keys being written, each with its number of writes so far.
    keys: Mutex<[(i32, u32); KEYS_AT_ONCE]>,
    last_acknowledged_key: watch::Sender<i32>,
}

impl Subject {
    pub async fn create(cluster: &Cluster, kind: Kind, origin: Instant) -> Arc<Self> {
        let (name, sums) = (format!("{kind:?}").to_lowercase(), "--option fields.value.agg=sum");
        let (day, flags) = match kind {
            Kind::Sums => ("", format!("--key id {sums}")),
            Kind::Registers | Kind::Swaps => ("", "--key id".into()),
            Kind::Trimmed => ("", format!("--key id {sums} --option table.log.ttl=3s")),
            Kind::Expired => (
                ", day STRING",
                format!(
                    "{HISTORICAL} {sums} --option table.datalake.freshness=3s --option table.auto-partition.num-precreate=0"
                ),
            ),
        };
        cluster.create(&name, &format!("id INT, value BIGINT{day}"), &format!("{flags} --buckets 3"));
        let (table, history) = (cluster.table(&name).await, History::since(origin));
        let (followed, mirror, refusals, last_acknowledged_key) = Default::default();
        let keys = Mutex::new(std::array::from_fn(|slot| (slot as i32, 0)));
        Arc::new(Self { kind, name, table, history, followed, mirror, refusals, keys, last_acknowledged_key })
    }

    /// Half of the writers outlast any failover, so they retry; the others give up, leaving outcomes unknown.
    pub async fn start_clients(self: &Arc<Self>, cluster: &Cluster, random: &mut StdRng, tasks: &mut JoinSet<()>) {
        let connect = async |timeout| cluster.impatient(&self.name, timeout).await;
        for timeout in [Duration::from_secs(2), PATIENCE] {
            match self.kind {
                Kind::Swaps => tasks.spawn(self.clone().swap(connect(timeout).await, StdRng::from_rng(random))),
                _ => tasks.spawn(self.clone().write(connect(timeout).await, StdRng::from_rng(random))),
            };
            tasks.spawn(self.clone().read(connect(timeout).await, StdRng::from_rng(random)));
        }
        if self.kind != Kind::Trimmed {
            tasks.spawn(self.clone().keep_mirror(connect(Duration::from_secs(2)).await, StdRng::from_rng(random)));
        }
        if self.has_whole_changelog() {
            tasks.spawn(self.clone().follow(connect(PATIENCE).await));
            (1..=SERVERS).for_each(|server| _ = tasks.spawn(self.clone().read_back(cluster.address(server))));
        }
    }

    pub fn has_whole_changelog(&self) -> bool {
        matches!(self.kind, Kind::Sums | Kind::Registers | Kind::Swaps)
    }

    /// With the day, if the table has one.
    fn values(&self, own: impl IntoIterator<Item = Value>) -> Vec<Value> {
        own.into_iter().chain((self.kind == Kind::Expired).then(|| "20130101".into())).collect()
    }

    fn next_write(&self, random: &mut StdRng) -> (i32, Action) {
        let (key, writes) = &mut self.keys.lock().unwrap()[random.random_range(0..KEYS_AT_ONCE)];
        if *writes == WRITES_PER_KEY {
            (*key, *writes) = (*key + KEYS_AT_ONCE as i32, 0);
        }
        *writes += 1;
        match self.kind {
            Kind::Registers if random.random_ratio(1, 8) => (*key, Action::Delete),
            Kind::Registers | Kind::Swaps => (*key, Action::Put(1 << *writes)),
            _ => (*key, Action::Add(1 << *writes)),
        }
    }

    fn note_error(&self, error: Error) {
        if !error.code.is_retriable() {
            self.refusals.lock().unwrap().push(error);
        }
    }

    async fn write(self: Arc<Self>, table: TableClient, mut random: StdRng) {
        let mut writer = table.writer();
        loop {
            let mut sent = Vec::new();
            let round = async {
                for _ in 0..random.random_range(1..=3) {
                    let (key, action) = self.next_write(&mut random);
                    sent.push(self.history.begin_write(key, action));
                    match action {
                        Action::Add(n) | Action::Put(n) => writer.upsert(&self.values([key.into(), n.into()])).await?,
                        _ => writer.delete(&self.values([key.into()])).await?,
                    }
                    writer.send().await?;
                }
                writer.flush().await
            };
            match round.await {
                Ok(()) => {
                    sent.iter().for_each(|write| self.history.acknowledge(*write));
                    self.last_acknowledged_key.send_replace(sent[0].0);
                }
                Err(error) => {
                    self.note_error(error);
                    writer = table.writer();
                }
            }
            tokio::time::sleep(PAUSE).await;
        }
    }

    /// It expects no row at first, and then the one that it was refused with.
    async fn swap(self: Arc<Self>, table: TableClient, mut random: StdRng) {
        loop {
            let ((key, Action::Put(value)), mut expected) = (self.next_write(&mut random), None) else {
                unreachable!()
            };
            let failure = loop {
                let equal = |value| Condition::All(vec![Comparison::new("value", Operator::Equal, value)]);
                let put =
                    Mutation::upsert(vec![key.into(), value.into()]).when(expected.map_or(Condition::Absent, equal));
                let call = self.history.begin_write(key, Action::Swap(expected, value));
                match table.write(vec![put], WriteOptions::default()).await.map(|mut outcomes| outcomes.remove(0)) {
                    Ok(tabletd::Outcome::ConditionFailed(row)) => {
                        expected = row.map(|row| number(&row[1]));
                        self.history.note_refusal(call, expected);
                    }
                    Ok(tabletd::Outcome::Failed(error)) | Err(error) => break Some(error),
                    Ok(_) => {
                        self.history.acknowledge(call);
                        self.last_acknowledged_key.send_replace(key);
                        break None;
                    }
                }
            };
            failure.into_iter().for_each(|error| self.note_error(error));
            tokio::time::sleep(PAUSE).await;
        }
    }

    /// It resumes every few events, and now and then starts again with a snapshot.
    async fn keep_mirror(self: Arc<Self>, table: TableClient, mut random: StdRng) {
        loop {
            if random.random_ratio(1, 20) {
                *self.mirror.lock().unwrap() = Mirror::default();
            }
            let (place, events) = (
                Mirror { cursor: self.mirror.lock().unwrap().cursor.clone(), ..Mirror::default() },
                random.random_range(1..8),
            );
            let stream = async {
                let mut changes = place.open(&table, true).await?;
                for _ in 0..events {
                    let event = changes.next_event().await?.unwrap();
                    self.mirror.lock().unwrap().apply(event, changes.cursor());
                }
                Ok(())
            };
            stream.await.unwrap_or_else(|error| self.note_error(error));
            tokio::time::sleep(PAUSE).await;
        }
    }

    async fn read(self: Arc<Self>, table: TableClient, mut random: StdRng) {
        loop {
            let (recent, _) = *self.keys.lock().unwrap().choose(&mut random).unwrap();
            let key = if random.random_ratio(1, 8) { random.random_range(0..=recent) } else { recent };
            self.look_up(&table, &[key]).await.unwrap_or_else(|error| self.note_error(error));
            tokio::time::sleep(PAUSE).await;
        }
    }

    /// Asks one server for each row that has just been written, whether it leads or not. The other readers follow the
    /// routes, so they leave a deposed leader before it can give them a stale row.
    async fn read_back(self: Arc<Self>, address: String) {
        let channel = tonic::transport::Endpoint::from_shared(format!("http://{address}")).unwrap().connect_lazy();
        let (mut server, mut written) =
            (proto::tablet_client::TabletClient::new(channel), self.last_acknowledged_key.subscribe());
        let (table, mut cells, mut encoder) = (&self.table.table, Cells::default(), KeyEncoder::default());
        while written.changed().await.is_ok() {
            let (key, mut row) = (*written.borrow_and_update(), Vec::new());
            let id = Value::from(key);
            encode_row(table.columns(), |column| (column == 0).then_some(&id), &mut row, &mut cells).unwrap();
            let (stored_key, spread) = encoder.key(table, &row, &cells).unwrap();
            let bucket = spread.among(table.descriptor.bucket_count);
            let wanted = proto::bucket_lookup_request::Bucket {
                bucket: Some(proto::BucketId { table_id: table.id, bucket, ..Default::default() }),
                keys: vec![stored_key.to_vec().into()],
                ..Default::default()
            };
            let (began, request) =
                (self.history.now(), proto::BucketLookupRequest { buckets: vec![wanted], forward: false });
            if let Ok(Ok(reply)) = tokio::time::timeout(Duration::from_secs(2), server.lookup(request)).await
                && let Some(value) = reply.into_inner().buckets.pop().and_then(|mut found| found.values.pop())
            {
                let seen = (!value.is_empty()).then(|| number(&decode_stored_value(table, &value).unwrap()[1]));
                self.history.note_read(key, began, seen);
            }
        }
    }

    pub async fn look_up(&self, table: &TableClient, keys: &[i32]) -> tabletd::Result<()> {
        let began = self.history.now();
        let rows = table.lookup(&Vec::from_iter(keys.iter().map(|key| self.values([(*key).into()])))).await?;
        for (key, row) in keys.iter().zip(rows) {
            self.history.note_read(*key, began, row.map(|row| number(&row[1])));
        }
        Ok(())
    }

    async fn follow(self: Arc<Self>, table: TableClient) {
        let mut cursor = None;
        loop {
            let mut from = ChangesFrom::default();
            (from.follow, from.cursor) = (true, cursor.clone());
            let stream = async {
                let mut changes = table.changes(from).await?;
                while let Some(batch) = changes.next_batch().await? {
                    cursor = Some(changes.cursor());
                    self.followed.lock().unwrap().extend(batch);
                }
                Ok(())
            };
            stream.await.unwrap_or_else(|error| self.note_error(error));
            tokio::time::sleep(PAUSE).await;
        }
    }
}
