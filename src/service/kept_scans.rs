//! The checkpoints that scans by page go on reading. A reader whose checkpoint is gone makes up for that itself.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::hosted::PAGE_BYTES;
use super::reads::{PageRequest, Scanned};
use super::scanner::Scanner;
use crate::model::{BucketId, Result};

const SCANS_MAX: usize = 256;
const IDLE_LIMIT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct KeptScans(Mutex<HashMap<(BucketId, u64), (Scanner, Instant)>>);

impl KeptScans {
    pub(super) fn has_room(&self) -> bool {
        self.0.lock().len() < SCANS_MAX
    }

    pub(super) fn forget_idle(&self) {
        let idle = Vec::from_iter(self.0.lock().extract_if(|_, (_, used_at)| used_at.elapsed() > IDLE_LIMIT));
        // Their files go with them.
        tokio::task::spawn_blocking(|| drop(idle));
    }

    pub(super) async fn begin(&self, scanner: Scanner, request: &PageRequest) -> Result<Scanned> {
        self.read(scanner, request, rand::random_range(1..=u64::MAX)).await
    }

    /// `None` if the request is not about one that is kept.
    pub(super) async fn page(&self, request: &PageRequest) -> Result<Option<Scanned>> {
        if request.release {
            let released = self.0.lock().remove(&(request.bucket, request.kept_id));
            tokio::task::spawn_blocking(|| drop(released));
            return Ok(Some(Scanned { page: Default::default(), log: None, kept_id: 0 }));
        }
        let Some((scanner, _)) = self.0.lock().get(&(request.bucket, request.kept_id)).cloned() else {
            return Ok(None);
        };
        self.read(scanner, request, request.kept_id).await.map(Some)
    }

    async fn read(&self, scanner: Scanner, request: &PageRequest, kept_id: u64) -> Result<Scanned> {
        let page = scanner.page(request.prefix.clone(), request.after.clone(), request.max_rows, PAGE_BYTES).await?;
        let stays = request.keep || !page.resume_after.is_empty();
        match stays {
            true => drop(self.0.lock().insert((request.bucket, kept_id), (scanner, Instant::now()))),
            false => drop(self.0.lock().remove(&(request.bucket, kept_id))),
        }
        Ok(Scanned { page, log: Some(request.bucket.partition), kept_id: if stays { kept_id } else { 0 } })
    }
}
