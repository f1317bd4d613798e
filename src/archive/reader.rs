//! Reads a bucket's segments, a block at a time. Listings, indexes and the last blocks are cached, and the next block
//! is fetched while one is being used.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use quick_cache::Weighter;
use quick_cache::sync::Cache;
use tabletd_core::archive::{ArchiveRead, Recovery};
use tabletd_core::log::LogSummary;

use super::object::Block;
use super::runs::Runs;
use super::segments::{self, Segment};
use crate::log::LogRead;
use crate::model::{Archive, BucketId, BucketState, ErrorCode, Offset, Result, error};
use crate::record::BatchHeader;
use crate::remote::Remote;
use crate::runtime::Background;

const CACHED_BLOCK_BYTES_MAX: usize = 2 << 20;
const ENDS_CACHED: usize = 4096;

pub struct Reader {
    remote: Remote,
    threads: Arc<Background>,
    listings: Cache<BucketId, Arc<[Segment]>, BySize>,
    indexes: Cache<String, Arc<[Block]>, BySize>,
    /// By path and position.
    blocks: Cache<(String, u64), Bytes, BySize>,
    runs: Runs,
    /// By bucket, and the time at which its partition ended.
    ends: Cache<(BucketId, i64), Arc<(Archive, LogSummary)>>,
}

#[derive(Clone)]
struct BySize;

impl<K, T> Weighter<K, Arc<[T]>> for BySize {
    fn weight(&self, _: &K, items: &Arc<[T]>) -> u64 {
        (size_of_val(&**items) + 200) as u64
    }
}

impl<K> Weighter<K, Bytes> for BySize {
    fn weight(&self, _: &K, bytes: &Bytes) -> u64 {
        bytes.len() as u64 + 200
    }
}

/// With one shard, so that a single entry may take most of it.
fn cache<K: Eq + std::hash::Hash, V: Clone>(size_bytes: usize) -> Cache<K, V, BySize>
where
    BySize: Weighter<K, V>,
{
    let mut options = quick_cache::OptionsBuilder::new();
    options.shards(1).estimated_items_capacity(256).weight_capacity(size_bytes as u64);
    Cache::with_options(options.build().expect("all is given"), BySize, Default::default(), Default::default())
}

/// The block that holds an offset.
#[derive(Clone)]
pub struct Located {
    path: String,
    block: Block,
    /// The place of the block and the neighbours that may be fetched with it.
    run: Range<u64>,
    /// How far it belongs to the read.
    end: Offset,
}

impl Located {
    /// As it is fetched, and then as it is read.
    pub fn size_bytes(&self) -> usize {
        self.block.plain_bytes + self.block.range().len()
    }
}

impl Reader {
    pub fn new(remote: Remote, cache_bytes: usize, threads: Arc<Background>) -> Arc<Self> {
        let (listings, indexes, blocks) =
            (cache(cache_bytes / 2), cache(cache_bytes / 4), cache(cache_bytes + (2 << 20)));
        Arc::new(Self {
            remote,
            threads,
            listings,
            indexes,
            blocks,
            runs: Runs::new(cache_bytes),
            ends: Cache::new(ENDS_CACHED),
        })
    }

    /// Of the log where the archive ends.
    pub async fn summary(&self, bucket: BucketId, archive: Archive) -> Result<LogSummary> {
        segments::list_reaching(&self.remote, bucket, archive.end).await?.summary(&self.remote, bucket, &archive).await
    }

    /// All that is stored of a bucket which has been shelved.
    pub async fn ended(self: &Arc<Self>, bucket: BucketId, ended_ms: i64) -> Result<Arc<(Archive, LogSummary)>> {
        if let Some(known) = self.ends.get(&(bucket, ended_ms)) {
            return Ok(known);
        }
        let this = self.clone();
        let survey = async move { this.ends.get_or_insert_async(&(bucket, ended_ms), this.survey(bucket)).await };
        // A long listing outlasts its caller's deadline, and serves the retry.
        tokio::spawn(survey).await.map_err(|_| error!(Unavailable, "the server is stopping"))?
    }

    async fn survey(&self, bucket: BucketId) -> Result<Arc<(Archive, LogSummary)>> {
        let segments = segments::list(&self.remote, bucket).await?.segments;
        let recovery = Recovery::plan(&BucketState::default(), &segments, &segments[..0]);
        let summary = match recovery.base {
            Some(last) => segments[last].summary(&self.remote, bucket).await?,
            None => LogSummary::default(),
        };
        let archive = recovery.archive(Archive::default(), &segments, &summary);
        Ok(Arc::new((archive, LogSummary { writers: Default::default(), ..summary })))
    }

    /// One that has this offset, unless remote storage has lost it.
    async fn listing(&self, bucket: BucketId, read: &ArchiveRead) -> Result<Arc<[Segment]>> {
        if let Some(known) = self.listings.get(&bucket).filter(|known| read.find(known).is_some()) {
            return Ok(known);
        }
        let fresh = Arc::<[_]>::from(segments::list_reaching(&self.remote, bucket, read.from + 1).await?.segments);
        self.listings.insert(bucket, fresh.clone());
        Ok(fresh)
    }

    pub async fn locate(&self, bucket: BucketId, read: &ArchiveRead) -> Result<Located> {
        let missing = || error!(Damaged, "remote storage has no change at offset {} of bucket {bucket}", read.from);
        let listing = self.listing(bucket, read).await?;
        let (segment, end) = read.find(&listing).map(|(place, end)| (listing[place], end)).ok_or_else(missing)?;
        let (path, index) =
            (segment.path(bucket), async { Ok(segment.index(&self.remote, bucket).await?.blocks.into()) });
        let blocks = self.forgetting(bucket, self.indexes.get_or_insert_async(&path, index).await)?;
        let block = blocks.iter().find(|block| block.span.end > read.from).ok_or_else(missing)?.clone();
        Ok(Located { path, end: end.min(block.span.end), run: self.runs.around(&block, &blocks), block })
    }

    /// A segment that is missing may only have been a repeat, or have expired. Those who retry see which.
    fn forgetting<T>(&self, bucket: BucketId, outcome: Result<T>) -> Result<T> {
        outcome.inspect_err(|error| drop((error.code == ErrorCode::Damaged).then(|| self.listings.remove(&bucket))))
    }

    async fn block(&self, Located { path, block, run, .. }: &Located) -> Result<Bytes> {
        let fetch = async {
            let (compressed, path, block) =
                (self.runs.fetch(&self.remote, path, &block.place, run).await?, path.clone(), block.clone());
            let plain = tokio::task::spawn_blocking(move || block.decompress(&path, &compressed)).await;
            plain.map_err(|_| error!(Unavailable, "the server is stopping"))?
        };
        let fetched = match block.plain_bytes <= CACHED_BLOCK_BYTES_MAX {
            true => self.blocks.get_or_insert_async(&(path.clone(), block.place.start), fetch).await,
            false => fetch.await,
        };
        // The damage may have happened on the way.
        self.forgetting(block.bucket, fetched.inspect_err(|_| self.runs.forget(path)))
    }

    /// Gives the batches of one block.
    pub fn open(
        self: &Arc<Self>,
        bucket: BucketId,
        read: ArchiveRead,
        at: Located,
    ) -> impl Future<Output = Result<LogRead>> + use<> {
        let this = self.clone();
        self.threads.run(async move {
            let (ahead, from, end) = (this.clone(), read.from, at.end);
            if at.end < read.end {
                tokio::spawn(async move {
                    let next = ahead.locate(bucket, &ArchiveRead { from: end, ..read }).await.ok()?;
                    ahead.block(Some(&next).filter(|next| next.block.plain_bytes <= CACHED_BLOCK_BYTES_MAX)?).await.ok()
                });
            }
            Ok(LogRead::of_block(&at.path, this.block(&at).await?, from..at.end))
        })
    }

    /// Bisects over listings, of which the first is enough for most buckets.
    async fn first_segment_since(&self, bucket: BucketId, read: ArchiveRead, time_ms: i64) -> Result<Offset> {
        let (mut low, mut high, mut probe) = (read.from, read.end, read.from);
        while low < high {
            let rest = ArchiveRead { from: probe, ..read.clone() };
            let listing = self.listing(bucket, &rest).await?;
            let reach = listing.iter().map(|segment| segment.span.within(&read.epochs)).filter(|part| !part.is_empty());
            match (rest.first_since(time_ms, &listing), reach.map(|part| part.end).max()) {
                (found, _) if probe < found && found < read.end => return Ok(found),
                (found, Some(reach)) if found > probe && reach > probe => low = reach,
                _ => high = probe,
            }
            probe = low.midpoint(high);
        }
        Ok(low.min(read.end))
    }

    /// The first offset of the read whose batch is of this time or later, or else its end.
    pub async fn offset_at(&self, bucket: BucketId, mut read: ArchiveRead, time_ms: i64) -> Result<Offset> {
        read.from = self.first_segment_since(bucket, read.clone(), time_ms).await?;
        while read.from < read.end {
            let (at, mut found) = (self.locate(bucket, &read).await?, None);
            if at.block.span.last_time_ms >= time_ms {
                let look = |header: &BatchHeader, _: &[u8]| {
                    found = (header.time_ms >= time_ms).then_some(header.base_offset.max(read.from));
                    Ok(found.is_none())
                };
                LogRead::of_block(&at.path, self.block(&at).await?, read.from..at.end)
                    .visit_stored(|_| Ok(()), look)?;
            }
            if let Some(offset) = found {
                return Ok(offset);
            }
            read.from = at.end;
        }
        Ok(read.end)
    }
}
