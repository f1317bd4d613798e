//! The Raft log and vote, in RocksDB. All that Raft relies on is synced before it is reported.
//!
//! A power cut may tear whatever follows the last sync, and RocksDB then stops reading at the first bad record.
//! It would do the same at damage further back, and silently forget votes and entries. The [`SyncMark`] tells
//! the two apart.

use std::fmt::Debug;
use std::io;
use std::ops::{Bound, RangeBounds};
use std::path::Path;
use std::sync::{Arc, Weak, mpsc};

use openraft::storage::{IOFlushed, LogState, RaftLogReader, RaftLogStorage};
use openraft::type_config::alias::{EntryOf, LogIdOf, VoteOf};
use rocksdb::{DB, DBRecoveryMode, Direction, IteratorMode, Options, WriteBatch};
use serde::de::DeserializeOwned;

use super::sync_mark::SyncMark;
use super::{Types, decode, encode};
use crate::kv::classify;
use crate::model::{IoContext, Result, bail};

const ENTRY: u8 = b'e';
const VOTE: &[u8] = b"vote";
const PURGED: &[u8] = b"purged";
const COMMITTED: &[u8] = b"committed";

#[derive(Clone)]
pub struct LogStore {
    db: Arc<DB>,
    /// To the thread that syncs.
    awaiting: mpsc::Sender<OnSynced>,
}

type OnSynced = Box<dyn FnOnce(io::Result<()>) + Send>;

fn entry_key(index: u64) -> Vec<u8> {
    [&[ENTRY][..], &index.to_be_bytes()].concat()
}

impl LogStore {
    pub fn open(dir: &Path) -> Result<Self> {
        let mut options = Options::default();
        options.create_if_missing(true);
        options.set_write_buffer_size(4 << 20);
        options.set_keep_log_file_num(2);
        options.set_manifest_preallocation_size(64 << 10);
        options.set_stats_dump_period_sec(0);
        if let Some(synced) = SyncMark::read(dir)? {
            options.set_wal_recovery_mode(DBRecoveryMode::PointInTime);
            // Opening it for writing would discard the rest for good.
            let readable = DB::open_for_read_only(&options, dir, false).map_err(classify)?.latest_sequence_number();
            if readable < synced {
                bail!(
                    Damaged,
                    "the Raft log in {} is damaged: only {readable} of its {synced} synced writes can be read. Start \
                     this coordinator on an empty directory with --join or, if a majority is lost, run `tabletd restore`",
                    dir.display()
                );
            }
        } else {
            // Nothing says which records were synced, so none with a wrong checksum may be dropped.
            options.set_wal_recovery_mode(DBRecoveryMode::TolerateCorruptedTailRecords);
        }
        let db = DB::open(&options, dir).map_err(classify)?;
        // Opening has moved all that it read into synced files.
        let mark = SyncMark::create(dir, db.latest_sequence_number())?;
        let (db, (awaiting, awaited)) = (Arc::new(db), mpsc::channel());
        let synced = Arc::downgrade(&db);
        std::thread::Builder::new().name("raft-sync".into()).spawn(move || sync(&synced, &mark, &awaited)).at(dir)?;
        Ok(Self { db, awaiting })
    }

    fn read<T: DeserializeOwned>(&self, key: &[u8]) -> io::Result<Option<T>> {
        self.db.get(key).map_err(io::Error::other)?.map(|json| decode(&json)).transpose()
    }

    /// It can be read at once. Raft goes on meanwhile, or a slow disk would hold up its heartbeats.
    fn write(&self, batch: WriteBatch, on_synced: impl FnOnce(io::Result<()>) + Send + 'static) -> io::Result<()> {
        self.db.write(batch).map_err(io::Error::other)?;
        self.awaiting.send(Box::new(on_synced)).map_err(|_| io::Error::other("the log is closed"))
    }

    async fn write_synced(&self, batch: WriteBatch) -> io::Result<()> {
        let (reply, synced) = tokio::sync::oneshot::channel();
        self.write(batch, |outcome| drop(reply.send(outcome)))?;
        synced.await.map_err(io::Error::other)?
    }
}

/// Tells the writers in their order. After a failure, no later sync can be trusted.
fn sync(db: &Weak<DB>, mark: &SyncMark, awaited: &mpsc::Receiver<OnSynced>) {
    let mut outcome = Ok(());
    while let Ok(first) = awaited.recv() {
        let (writers, Some(db)) = (Vec::from_iter([first].into_iter().chain(awaited.try_iter())), db.upgrade()) else {
            return;
        };
        // Read beforehand, so that it cannot include a write that follows.
        let last_sequence = db.latest_sequence_number();
        outcome = outcome
            .and_then(|()| db.flush_wal(true).map_err(|cause| cause.to_string()))
            .and_then(|()| mark.advance(last_sequence).map_err(|cause| cause.to_string()));
        drop(db);
        writers.into_iter().for_each(|on_synced| on_synced(outcome.clone().map_err(io::Error::other)));
    }
}

impl RaftLogReader<Types> for LogStore {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<EntryOf<Types>>> {
        let first = match range.start_bound() {
            Bound::Included(index) => *index,
            Bound::Excluded(index) => index + 1,
            Bound::Unbounded => 0,
        };
        let mut entries = Vec::new();
        for item in self.db.iterator(IteratorMode::From(&entry_key(first), Direction::Forward)) {
            let (key, json) = item.map_err(io::Error::other)?;
            let index = key.strip_prefix(&[ENTRY]).and_then(|index| index.try_into().ok()).map(u64::from_be_bytes);
            if !index.is_some_and(|index| range.contains(&index)) {
                break;
            }
            entries.push(decode(&json)?);
        }
        Ok(entries)
    }

    async fn read_vote(&mut self) -> io::Result<Option<VoteOf<Types>>> {
        self.read(VOTE)
    }
}

impl RaftLogStorage<Types> for LogStore {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let last_purged_log_id = self.read(PURGED)?;
        let last = self.db.iterator(IteratorMode::From(&entry_key(u64::MAX), Direction::Reverse)).next();
        let last_log_id = match last.transpose().map_err(io::Error::other)? {
            Some((key, json)) if key[0] == ENTRY => Some(decode::<EntryOf<Types>>(&json)?.log_id),
            _ => last_purged_log_id,
        };
        Ok(LogState { last_purged_log_id, last_log_id })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &VoteOf<Types>) -> io::Result<()> {
        let mut batch = WriteBatch::default();
        batch.put(VOTE, encode(vote));
        self.write_synced(batch).await
    }

    /// Only a hint that spares a restarted node from showing an old state, so it is not synced.
    async fn save_committed(&mut self, committed: Option<LogIdOf<Types>>) -> io::Result<()> {
        self.db.put(COMMITTED, encode(&committed)).map_err(io::Error::other)
    }

    async fn read_committed(&mut self) -> io::Result<Option<LogIdOf<Types>>> {
        Ok(self.read(COMMITTED)?.flatten())
    }

    async fn append<I>(&mut self, entries: I, callback: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = EntryOf<Types>> + Send,
        I::IntoIter: Send,
    {
        let mut batch = WriteBatch::default();
        entries.into_iter().for_each(|entry| batch.put(entry_key(entry.log_id.index), encode(&entry)));
        self.write(batch, |outcome| callback.io_completed(outcome))
    }

    async fn truncate_after(&mut self, last_log_id: Option<LogIdOf<Types>>) -> io::Result<()> {
        let mut batch = WriteBatch::default();
        batch.delete_range(entry_key(last_log_id.map_or(0, |id| id.index + 1)), entry_key(u64::MAX));
        self.write_synced(batch).await
    }

    async fn purge(&mut self, log_id: LogIdOf<Types>) -> io::Result<()> {
        let mut batch = WriteBatch::default();
        batch.put(PURGED, encode(&log_id));
        batch.delete_range(entry_key(0), entry_key(log_id.index + 1));
        self.write_synced(batch).await
    }
}
