//! Blocks that compressed well are fetched several at a time, since a request costs more than its bytes. Only so many
//! such runs are held. Further readers fetch single blocks, rather than push out runs that have yet to be read.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::object::{self, Block};
use crate::model::Result;
use crate::remote::Remote;

const HELD_MAX: usize = 8;
const STRETCH_BYTES_MAX: u64 = 2 << 20;
/// After this, a run's reader is taken to have gone.
const IDLE_LIMIT: Duration = Duration::from_secs(2);

pub struct Runs {
    stretch_bytes: u64,
    held: Mutex<Vec<Held>>,
}

struct Held {
    path: String,
    place: Range<u64>,
    bytes: Arc<OnceCell<Bytes>>,
    used_at: Instant,
}

impl Runs {
    /// They take about half of `cache_bytes`.
    pub fn new(cache_bytes: usize) -> Self {
        Self { stretch_bytes: STRETCH_BYTES_MAX.min((cache_bytes / 2 / HELD_MAX) as u64), held: Mutex::default() }
    }

    /// The blocks that begin in one stretch of the object, and are no larger than that, make a run.
    pub fn around(&self, block: &Block, blocks: &[Block]) -> Range<u64> {
        let is_small = |block: &Block| block.range().len() as u64 <= self.stretch_bytes;
        let stretch = |block: &Block| is_small(block).then_some(block.place.start / self.stretch_bytes);
        let neighbours = blocks.iter().filter(|other| is_small(other) && stretch(other) == stretch(block));
        neighbours
            .fold(block.place.clone(), |run, other| run.start.min(other.place.start)..run.end.max(other.place.end))
    }

    /// The bytes at `place`, which lies within `run`.
    pub async fn fetch(&self, remote: &Remote, path: &str, place: &Range<u64>, run: &Range<u64>) -> Result<Bytes> {
        let Some(held) = self.hold(path, run, place.end == run.end, Instant::now()) else {
            return object::fetch(remote, path, place.clone()).await;
        };
        let stored = held.get_or_try_init(|| object::fetch(remote, path, run.clone())).await?;
        let own = stored.get((place.start - run.start) as usize..(place.end - run.start) as usize);
        Ok(stored.slice_ref(own.unwrap_or_default()))
    }

    pub fn forget(&self, path: &str) {
        self.held.lock().retain(|held| held.path != path);
    }

    fn hold(&self, path: &str, run: &Range<u64>, is_last_block: bool, now: Instant) -> Option<Arc<OnceCell<Bytes>>> {
        let mut all = self.held.lock();
        if let Some(index) = all.iter().position(|held| held.path == path && held.place == *run) {
            all[index].used_at = now;
            return Some(if is_last_block { all.swap_remove(index).bytes } else { all[index].bytes.clone() });
        }
        all.retain(|held| now - held.used_at < IDLE_LIMIT);
        let bytes = (!is_last_block && all.len() < HELD_MAX).then(Arc::<OnceCell<_>>::default)?;
        all.push(Held { path: path.into(), place: run.clone(), bytes: bytes.clone(), used_at: now });
        Some(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_gives_up_its_place_only_once_it_is_read_or_idle() {
        let (runs, now) = (Runs::new(1 << 20), Instant::now());
        let is_held = |object: usize, is_last, at| runs.hold(&object.to_string(), &(0..9), is_last, at).is_some();
        assert!((0..HELD_MAX).all(|object| is_held(object, false, now)));
        assert!(!is_held(100, false, now) && is_held(0, false, now));
        assert!(is_held(0, true, now) && is_held(100, false, now));
        assert!(!is_held(101, false, now) && is_held(101, false, now + IDLE_LIMIT));
    }
}
