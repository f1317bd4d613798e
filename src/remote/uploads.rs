//! Uploading local files, and aborting the multipart uploads that were interrupted. S3 keeps their parts, unseen
//! and billed, until someone does.
//!
//! A note in remote storage names the path before its upload begins, and is deleted after the upload has ended or
//! been aborted. No path is uploaded twice. Only one process can hold a data directory, so a note of this
//! directory's that this process is not working on has been abandoned. Another directory's note is left alone
//! until it has not been renewed for a day, which is how the uploads of a server that never returns are found.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::sync::Notify;
use uuid::Uuid;

use super::s3::Bucket;
use super::{CHUNK_BYTES, Fingerprint, IO_TIMEOUT, Remote, failure, fingerprint, new_digest};
use crate::model::{IoContext, Result, error};
use crate::runtime::{clock, now_ms};

const NOTES: &str = "uploads/";
/// S3's limit for one upload.
const PARTS_MAX: u64 = 10_000;
const RENEW_AFTER_MS: i64 = 60_000;
/// Far more than a part may take, and than the clocks of two nodes that S3 serves may differ.
const ABANDONED_AFTER_MS: i64 = 24 * 3_600_000;
const SWEEP_PERIOD: Duration = Duration::from_secs(3600);
const FIRST_PAUSE: Duration = Duration::from_secs(1);

/// The multipart uploads of this process.
#[derive(Default)]
pub(super) struct Uploads {
    directory: Uuid,
    /// The paths of their notes.
    running: Mutex<HashSet<String>>,
    interrupted: Notify,
}

#[derive(Serialize, Deserialize)]
struct Note {
    path: String,
    directory_id: Uuid,
    renewed_ms: i64,
}

/// Marks an upload as running until it is dropped, which also covers one that is cancelled.
struct Running<'a> {
    remote: &'a Remote,
    note_path: String,
    note: Note,
    note_deleted: bool,
}

impl<'a> Running<'a> {
    fn new(remote: &'a Remote, path: &str) -> Self {
        let note_path = format!("{NOTES}{}.json", Uuid::new_v4());
        remote.uploads.running.lock().insert(note_path.clone());
        let note = Note { path: path.into(), directory_id: remote.uploads.directory, renewed_ms: 0 };
        Self { remote, note_path, note, note_deleted: false }
    }

    async fn renew(&mut self) -> Result<()> {
        if now_ms() - self.note.renewed_ms < RENEW_AFTER_MS {
            return Ok(());
        }
        self.note.renewed_ms = now_ms();
        self.remote.write(&self.note_path, serde_json::to_vec(&self.note).expect("plain data").into()).await
    }

    /// The file is whole by now, so a note that cannot be deleted is left to the sweep.
    async fn finish(mut self) {
        self.note_deleted = self.remote.delete(&self.note_path).await.is_ok();
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.remote.uploads.running.lock().remove(&self.note_path);
        if !self.note_deleted {
            self.remote.uploads.interrupted.notify_one();
        }
    }
}

fn part_bytes(file_bytes: u64) -> u64 {
    file_bytes.div_ceil(PARTS_MAX).max(CHUNK_BYTES as u64)
}

impl Remote {
    /// Makes this process answer for the uploads of a data directory that it holds, and starts the sweeps.
    pub fn tending_uploads_of(mut self, directory: Uuid) -> Self {
        self.uploads = Arc::new(Uploads { directory, ..Default::default() });
        if let Some(bucket) = self.bucket() {
            tokio::spawn(self.clone().keep_sweeping(bucket.clone()));
        }
        self
    }

    /// The caller never uses `path` again, even if this fails.
    pub async fn upload(&self, local: &Path, path: &str) -> Result<Fingerprint> {
        let mut file = tokio::fs::File::open(local).await.at(local)?;
        let file_bytes = file.metadata().await.at(local)?.len();
        let part_bytes = part_bytes(file_bytes);
        let is_multipart = self.bucket().is_some() && file_bytes > part_bytes;
        let mut running = is_multipart.then(|| Running::new(self, path));
        let mut writer = self.writer.writer(path).await.map_err(|e| failure(path, &e))?;
        let mut digest = new_digest();
        loop {
            let mut part = Vec::new();
            if (&mut file).take(part_bytes).read_to_end(&mut part).await.at(local)? == 0 {
                break;
            }
            if let Some(running) = &mut running {
                running.renew().await?;
            }
            digest.update(&part);
            writer.write(part).await.map_err(|e| failure(path, &e))?;
        }
        writer.close().await.map_err(|e| failure(path, &e))?;
        if let Some(running) = running {
            running.finish().await;
        }
        Ok(fingerprint(&digest))
    }

    async fn keep_sweeping(self, bucket: Arc<Bucket>) {
        let pauses =
            ExponentialBuilder::new().with_min_delay(FIRST_PAUSE * 2).with_max_delay(SWEEP_PERIOD).without_max_times();
        let warn =
            |error: &_, _| tracing::warn!("aborting interrupted uploads failed, and will be tried again: {error}");
        loop {
            // A request that an interrupted upload had already sent should arrive before its abort.
            tokio::time::sleep(FIRST_PAUSE).await;
            let _ = (|| self.sweep(&bucket)).retry(pauses).notify(warn).await;
            tokio::select! {
                () = self.uploads.interrupted.notified() => {}
                () = tokio::time::sleep(SWEEP_PERIOD) => {}
            }
        }
    }

    async fn sweep(&self, bucket: &Bucket) -> Result<()> {
        let mut outcome = Ok(());
        for note_path in self.list(NOTES).await? {
            outcome = outcome.and(self.abort_if_abandoned(bucket, &note_path).await);
        }
        outcome
    }

    async fn abort_if_abandoned(&self, bucket: &Bucket, note_path: &str) -> Result<()> {
        if self.uploads.running.lock().contains(note_path) {
            return Ok(());
        }
        // Taken before the read, so that a pause of this process cannot age the note.
        let cutoff_ms = clock::confirmed_ms().unwrap_or(0) - ABANDONED_AFTER_MS;
        let Some(note) = self.read_json::<Note>(note_path).await? else { return Ok(()) };
        if note.directory_id != self.uploads.directory && note.renewed_ms > cutoff_ms {
            return Ok(());
        }
        let aborted = tokio::time::timeout(IO_TIMEOUT, bucket.abort_uploads(&note.path)).await;
        aborted.map_err(|_| error!(Storage, "remote storage does not answer"))??;
        tracing::info!("nothing unfinished remains of the upload to {}", note.path);
        self.delete(note_path).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_grow_so_that_s3s_largest_file_fits_its_limits() {
        assert_eq!(part_bytes(1), 8 << 20);
        for file_bytes in [10_000 * (8 << 20), 10_000 * (8 << 20) + 1, 100 << 30, 5 << 40] {
            let part_bytes = part_bytes(file_bytes);
            assert!(file_bytes.div_ceil(part_bytes) <= 10_000 && part_bytes <= 5 << 30, "{file_bytes}");
        }
    }
}
