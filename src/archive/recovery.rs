//! Makes segments of what only bundles have, for buckets whose servers may have lost it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use futures::{StreamExt, TryStreamExt, stream};
use tabletd_core::archive::{Recovery, holes};
use tabletd_core::log::LogSummary;

use super::bundles::{self, Bundle, REQUESTS_AT_ONCE};
use super::object::{Block, Writer};
use super::segments::{self, Finished, Segment};
use crate::model::{Archive, BucketId, BucketState, Error, ErrorCode, IoContext, Offset, Result};
use crate::record::ChangeBatch;
use crate::remote::Remote;

const SEGMENT_BYTES: usize = 8 << 20;
/// Each may take as much memory as a server gave it.
const BUNDLES_AT_ONCE: usize = 4;

/// The pieces that are wanted, each with its place in one local file. A bundle has some of nearly every bucket, so each is
/// fetched whole and once.
struct Spool {
    file: File,
    size_bytes: u64,
    pieces: HashMap<BucketId, Vec<Block>>,
}

pub struct Recovered {
    pub archive: Archive,
    /// Their objects have gone missing.
    pub holes: Vec<Range<Offset>>,
}

/// `orders` has the newest that is known of each. It blocks now and then.
pub async fn recover(
    remote: &Remote,
    orders: &BTreeMap<BucketId, BucketState>,
    local: &Path,
) -> Result<HashMap<BucketId, Recovered>> {
    let list = |id| async move { Ok::<_, Error>((id, segments::list(remote, id).await?.segments)) };
    let ids = orders.iter().filter(|(_, order)| order.lifecycle.archive.is_some()).map(|(id, _)| *id);
    let listed: HashMap<_, _> =
        stream::iter(Vec::from_iter(ids)).map(list).buffer_unordered(REQUESTS_AT_ONCE).try_collect().await?;
    let (file, mut seen) = (tempfile::tempfile_in(local).at(local)?, HashSet::new());
    let mut spool = Spool { file, size_bytes: 0, pieces: HashMap::new() };
    // Twice, since a purge may replace a bundle meanwhile.
    for _ in 0..2 {
        let new = bundles::list(remote).await?.into_iter().filter(|bundle| seen.insert(bundle.clone()));
        spool.gather(remote, new.collect(), &listed).await?;
    }
    let spool = &spool;
    let complete = |(id, segments)| async move { Ok((id, spool.complete(remote, id, &orders[&id], segments).await?)) };
    stream::iter(listed).map(complete).buffer_unordered(REQUESTS_AT_ONCE).try_collect().await
}

/// What is damaged leaves a hole, at which the log then ends.
fn unless_damaged<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.code == ErrorCode::Damaged => {
            tracing::warn!("passing over some changes: {error}");
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}

impl Spool {
    async fn gather(
        &mut self,
        remote: &Remote,
        bundles: Vec<Bundle>,
        listed: &HashMap<BucketId, Vec<Segment>>,
    ) -> Result<()> {
        let reach = |segments: &Vec<Segment>| segments.iter().map(|segment| (segment.span.era, segment.span.end)).max();
        let reaches = &HashMap::<_, _>::from_iter(listed.iter().map(|(id, segments)| (*id, reach(segments))));
        let look = |bundle: Bundle| async move {
            let mut blocks = unless_damaged(bundle.blocks(remote).await)?.unwrap_or_default();
            blocks.retain(|new| {
                reaches.get(&new.bucket).is_some_and(|reach| *reach < Some((new.span.era, new.span.end)))
            });
            Ok::<_, Error>((!blocks.is_empty()).then_some((bundle, blocks)))
        };
        let fetch = |(bundle, blocks): (Bundle, _)| async move {
            Ok((unless_damaged(bundle.contents(remote).await)?.unwrap_or_default(), blocks))
        };
        let wanted = stream::iter(bundles).map(look).buffer_unordered(REQUESTS_AT_ONCE);
        let wanted = wanted.try_filter_map(|wanted| std::future::ready(Ok(wanted)));
        let mut fetched = std::pin::pin!(wanted.map_ok(fetch).try_buffer_unordered(BUNDLES_AT_ONCE));
        while let Some((contents, blocks)) = fetched.try_next().await? {
            for block in blocks {
                let (start, compressed) = (self.size_bytes, contents.get(block.range()).unwrap_or_default());
                self.file.write_all(compressed)?;
                self.size_bytes += compressed.len() as u64;
                self.pieces.entry(block.bucket).or_default().push(Block { place: start..self.size_bytes, ..block });
            }
        }
        Ok(())
    }

    fn read(&self, piece: &Block) -> Result<Vec<ChangeBatch>> {
        let mut compressed = vec![0; piece.range().len()];
        self.file.read_exact_at(&mut compressed, piece.place.start)?;
        ChangeBatch::split(piece.decompress("of a bundle", &compressed)?)
    }

    async fn complete(
        &self,
        remote: &Remote,
        id: BucketId,
        order: &BucketState,
        mut segments: Vec<Segment>,
    ) -> Result<Recovered> {
        let pieces = self.pieces.get(&id).map_or(&[][..], Vec::as_slice);
        let (recovery, mut summary) = loop {
            let recovery = Recovery::plan(order, &segments, pieces);
            let Some(base) = recovery.base else { break (recovery, LogSummary::default()) };
            match unless_damaged(segments[base].summary(remote, id).await)? {
                Some(summary) => break (recovery, summary),
                None => drop(segments.remove(base)),
            }
        };
        let mut writer = Writer::new()?;
        for piece in recovery.pieces.iter().map(|place| &pieces[*place]) {
            let Some(batches) = unless_damaged(self.read(piece))? else { break };
            let is_due = |first: &Block| first.span.epoch != piece.span.epoch || writer.size_bytes() > SEGMENT_BYTES;
            if writer.blocks().first().is_some_and(is_due) {
                let full = std::mem::replace(&mut writer, Writer::new()?);
                segments.push(Finished::new(full, summary.clone(), recovery.era)?.store(remote, id).await?);
            }
            let end = summary.end;
            for batch in batches.iter().filter(|batch| batch.header.base_offset >= end) {
                summary.check_next(&batch.header)?;
                summary.record(&batch.header);
                writer.push(id, recovery.era, &batch.header, batch.stored())?;
            }
        }
        if !writer.blocks().is_empty() {
            segments.push(Finished::new(writer, summary.clone(), recovery.era)?.store(remote, id).await?);
        }
        segments.sort();
        let archive = recovery.archive(order.lifecycle.archive.unwrap_or_default(), &segments, &summary);
        Ok(Recovered { archive, holes: holes(&segments, &summary, archive.start) })
    }
}
