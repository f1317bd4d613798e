//! The objects that a server's buckets share. One goes once its buckets have its changes in segments of their own.

use std::collections::HashMap;

use futures::{StreamExt, TryStreamExt, stream};
use uuid::Uuid;

use super::object::{self, Block, Index, Object, Writer};
use crate::cluster::ClusterState;
use crate::model::{ErrorCode, Result};
use crate::remote::{IfTaken, Remote, staged_for};
use crate::runtime::{clock, now_ms};

const PREFIX: &str = "logs/";
const WITNESSES_MAX: usize = 8;
/// No upload takes this long.
const ABANDONED_AFTER_MS: i64 = 3_600_000;
pub(super) const REQUESTS_AT_ONCE: usize = 16;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Bundle {
    pub path: String,
    time_ms: i64,
    index_at: u64,
}

impl Bundle {
    fn named(path: &str) -> Option<Self> {
        let mut parts = path.strip_prefix(PREFIX)?.strip_suffix(".bundle")?.split('-');
        Some(Self { path: path.into(), time_ms: parts.next()?.parse().ok()?, index_at: parts.nth(1)?.parse().ok()? })
    }

    pub async fn blocks(&self, remote: &Remote) -> Result<Vec<Block>> {
        Ok(<Index>::read(remote, &self.path, self.index_at).await?.blocks)
    }

    pub async fn contents(&self, remote: &Remote) -> Result<bytes::Bytes> {
        object::fetch(remote, &self.path, ..self.index_at).await
    }
}

pub(super) async fn list(remote: &Remote) -> Result<Vec<Bundle>> {
    Ok(remote.list(PREFIX).await?.iter().filter_map(|path| Bundle::named(path)).collect())
}

pub(super) async fn store(remote: &Remote, Object { bytes, index_at }: Object) -> Result<()> {
    let path = format!("{PREFIX}{:015}-{}-{index_at}.bundle", now_ms(), Uuid::new_v4().simple());
    remote.publish(&path, bytes, IfTaken::Keep).await.map(drop)
}

/// Remembers a few of the pieces for which each bundle is kept, so that its index is seldom read again.
#[derive(Default)]
pub struct Collector {
    witnesses: HashMap<Bundle, Vec<Block>>,
}

impl Collector {
    /// After that, the next run looks for pieces of what has been deleted for good in every bundle.
    pub fn forget(&mut self) {
        self.witnesses.clear();
    }

    pub async fn run(&mut self, remote: &Remote, cluster: &ClusterState) -> Result<()> {
        let (paths, cutoff_ms) = (remote.list(PREFIX).await?, clock::confirmed_ms().unwrap_or(0) - ABANDONED_AFTER_MS);
        let to_be = |path| Bundle::named(&staged_for(path)?);
        for path in paths.iter().filter(|path| to_be(path).is_some_and(|bundle| bundle.time_ms < cutoff_ms)) {
            remote.delete(path).await?;
        }
        let (mut known, mut doubtful) = (std::mem::take(&mut self.witnesses), Vec::new());
        for bundle in paths.iter().filter_map(|path| Bundle::named(path)) {
            // A damaged one has none, and is left for an operator.
            let is_kept = |witnesses: &Vec<Block>| {
                witnesses.is_empty() || witnesses.iter().any(|piece| cluster.needs_piece(piece.bucket, &piece.span))
            };
            match known.remove(&bundle).filter(is_kept) {
                Some(witnesses) => drop(self.witnesses.insert(bundle, witnesses)),
                None => doubtful.push(examine(remote, cluster, bundle)),
            }
        }
        let mut examined = stream::iter(doubtful).buffer_unordered(REQUESTS_AT_ONCE);
        while let Some(kept) = examined.try_next().await? {
            self.witnesses.extend(kept);
        }
        Ok(())
    }
}

/// Deletes the bundle, or replaces it, or gives some of the pieces for which it stays.
async fn examine(remote: &Remote, cluster: &ClusterState, bundle: Bundle) -> Result<Option<(Bundle, Vec<Block>)>> {
    let mut blocks = match bundle.blocks(remote).await {
        Err(error) if error.code == ErrorCode::Damaged => {
            tracing::warn!("{error}, and is left alone");
            return Ok(Some((bundle, Vec::new())));
        }
        blocks => blocks?,
    };
    let has_purged = blocks.iter().any(|piece| cluster.was_dropped(piece.bucket));
    blocks.retain(|piece| cluster.needs_piece(piece.bucket, &piece.span));
    if !blocks.is_empty() && !has_purged {
        let step = blocks.len().div_ceil(WITNESSES_MAX);
        return Ok(Some((bundle, blocks.into_iter().step_by(step).collect())));
    }
    if !blocks.is_empty() {
        let (contents, mut writer) = (bundle.contents(remote).await?, Writer::new()?);
        for block in &blocks {
            writer.push_compressed(block, contents.get(block.range()).unwrap_or_default())?;
        }
        store(remote, writer.finish(None)?).await?;
    }
    remote.delete(&bundle.path).await.map(|()| None)
}
