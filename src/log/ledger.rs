//! The ledger on disk: one file of checksummed JSON lines, so a failover of thousands of buckets costs a few syncs.
//! It is rewritten when most of it is outdated.
//!
//! Only its last line can be torn. Any other that cannot be read may have been an order or a high
//! watermark that the server has acted on, so the server is no longer trusted to have every write.

use std::collections::BTreeMap;
use std::fs::{File, OpenOptions};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;
use tabletd_core::replica::ledger::{Contents, Entry, Line};
use tokio::sync::oneshot;

use crate::model::{BucketId, CoordinatorEpoch, IoContext, Result, error};
use crate::record::crc32c;
use crate::runtime::{Disk, clock, files};

/// How long a deleted replica still fences late orders.
const TOMBSTONE_MS: i64 = 7 * 24 * 3600 * 1000;

/// An encoded line, and who waits for it to be durable.
type Queued = (Vec<u8>, oneshot::Sender<Result<()>>);

pub struct Ledger {
    contents: Arc<Mutex<Contents>>,
    writes: mpsc::Sender<Queued>,
}

fn encode(line: &Line) -> Vec<u8> {
    let json = serde_json::to_string(line).expect("plain data");
    format!("{:08x} {json}\n", crc32c(json.as_bytes())).into_bytes()
}

fn decode(line: &[u8]) -> Option<Line> {
    let (checksum, json) = str::from_utf8(line).ok()?.strip_suffix('\n')?.split_once(' ')?;
    serde_json::from_str(json).ok().filter(|_| u32::from_str_radix(checksum, 16) == Ok(crc32c(json.as_bytes())))
}

impl Ledger {
    /// `on_damage` must make that distrust durable, since the damaged lines go once it has returned.
    pub fn open(path: &Path, disk: Arc<Disk>, on_damage: impl FnOnce() -> Result<()>) -> Result<Self> {
        let bytes = files::read_if_present(path)?.unwrap_or_default();
        let whole_lines = bytes.iter().rposition(|byte| *byte == b'\n').map_or(&[][..], |last| &bytes[..=last]);
        let (mut contents, mut damaged_lines) = (Contents::default(), 0);
        for line in whole_lines.split_inclusive(|byte| *byte == b'\n') {
            match decode(line) {
                Some(line) => contents.apply(line),
                None => damaged_lines += 1,
            }
        }
        let file = OpenOptions::new().create(true).write(true).truncate(false).open(path).at(path)?;
        let size_bytes = whole_lines.len() as u64;
        file.set_len(size_bytes).at(path)?;
        files::sync_parent(path)?;
        let (contents, (writes, queued)) = (Arc::new(Mutex::new(contents)), mpsc::channel());
        let mut scribe = Scribe {
            path: path.into(),
            file,
            size_bytes,
            rewrite_at: 1 << 20,
            is_name_durable: true,
            contents: contents.clone(),
            disk,
        };
        if damaged_lines > 0 {
            let aside = path.with_extension("damaged");
            tracing::error!("{} has {damaged_lines} damaged lines, and is kept as {}", path.display(), aside.display());
            on_damage()?;
            std::fs::copy(path, &aside).at(&aside)?;
            scribe.rewrite()?;
        }
        std::thread::Builder::new().name("ledger".into()).spawn(move || scribe.run(&queued))?;
        Ok(Self { contents, writes })
    }

    pub fn coordinator_epoch(&self) -> CoordinatorEpoch {
        self.contents.lock().coordinator_epoch
    }

    pub fn entry(&self, id: BucketId) -> Option<Entry> {
        self.contents.lock().replicas.get(&id).cloned()
    }

    pub fn entries(&self) -> BTreeMap<BucketId, Entry> {
        self.contents.lock().replicas.clone()
    }

    pub fn contents(&self) -> Contents {
        self.contents.lock().clone()
    }

    /// Records a definition unless it is known. It is durable once any later line is.
    pub fn define(&self, line: Line) {
        if self.contents.lock().is_news(&line) {
            drop(self.record(line));
        }
    }

    /// Takes effect at once and in call order. The future says when it is durable.
    pub fn record(&self, line: Line) -> impl Future<Output = Result<()>> + use<> {
        let (reply, written) = oneshot::channel();
        let mut contents = self.contents.lock();
        let _ = self.writes.send((encode(&line), reply));
        contents.apply(line);
        async { written.await.unwrap_or_else(|_| Err(error!(Unavailable, "the server is stopping"))) }
    }
}

struct Scribe {
    path: PathBuf,
    file: File,
    size_bytes: u64,
    rewrite_at: u64,
    /// Not so after a rewrite whose last sync failed. Syncing again would prove nothing, so it is redone.
    is_name_durable: bool,
    contents: Arc<Mutex<Contents>>,
    disk: Arc<Disk>,
}

impl Scribe {
    fn run(mut self, queued: &mpsc::Receiver<Queued>) {
        while let Ok(first) = queued.recv() {
            let (lines, replies): (Vec<_>, Vec<_>) = std::iter::once(first).chain(queued.try_iter()).unzip();
            let bytes = lines.concat();
            let written = self.append(&bytes).or_else(|_| {
                self.disk.measure();
                self.append(&bytes)
            });
            replies.into_iter().for_each(|reply| drop(reply.send(written.clone())));
            if self.size_bytes > self.rewrite_at
                && let Err(error) = self.rewrite()
            {
                tracing::warn!("the ledger stays uncompacted: {error}");
                self.rewrite_at *= 2;
            }
        }
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        if !self.is_name_durable {
            self.rewrite()?;
        }
        let written = self.file.write_all_at(bytes, self.size_bytes).and_then(|()| self.file.sync_data());
        match written {
            Ok(()) => self.size_bytes += bytes.len() as u64,
            Err(_) => drop(self.file.set_len(self.size_bytes)),
        }
        written.at(&self.path)
    }

    fn rewrite(&mut self) -> Result<()> {
        let mut contents = self.contents.lock();
        let now_ms = clock::confirmed_ms().unwrap_or(0);
        let lines = contents.compact(|entry| entry.deleted_at_ms.is_some_and(|at| now_ms >= at + TOMBSTONE_MS));
        drop(contents);
        let (bytes, fresh) = (lines.iter().flat_map(encode).collect::<Vec<_>>(), self.path.with_extension("tmp"));
        let file = File::create(&fresh).at(&fresh)?;
        file.write_all_at(&bytes, 0).and_then(|()| file.sync_all()).at(&fresh)?;
        std::fs::rename(&fresh, &self.path).at(&self.path)?;
        (self.file, self.size_bytes, self.rewrite_at) = (file, bytes.len() as u64, (1 << 20) + 4 * bytes.len() as u64);
        let synced = files::sync_parent(&self.path);
        self.is_name_durable = synced.is_ok();
        synced
    }
}
