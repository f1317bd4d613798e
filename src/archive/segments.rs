//! A bucket's own objects. All that the rules need of one is in its name, so a listing is the index of the log.

use tabletd_core::archive::Span;
use tabletd_core::log::LogSummary;

use super::object::{Index, Object, Writer};
use crate::model::{Archive, BucketId, LeaderEpoch, Offset, Result, error};
use crate::remote::{IfTaken, Remote, staged_for};
use crate::remote_paths;

/// What S3 lists in one request.
const WINDOW: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Segment {
    pub span: Span,
    index_at: u64,
}

pub struct Listing {
    /// Sorted.
    pub segments: Vec<Segment>,
    /// In a folder: files that are being written, or that a crash has left, with what they were to hold.
    pub staged: Vec<(String, Span)>,
}

impl AsRef<Span> for Segment {
    fn as_ref(&self) -> &Span {
        &self.span
    }
}

impl Segment {
    pub fn path(&self, bucket: BucketId) -> String {
        let (Span { start, end, epoch, era, last_time_ms }, prefix) = (self.span, remote_paths::log_prefix(bucket));
        format!("{prefix}{end:020}-{start}-{epoch}-{era}-{}-{}.log", last_time_ms.max(0), self.index_at)
    }

    fn named(path: &str) -> Option<Self> {
        let numbers = path.rsplit('/').next()?.strip_suffix(".log")?.split('-').map(|number| number.parse().ok());
        let [end, start, epoch, era, time_ms, index_at] = numbers.collect::<Option<Vec<u64>>>()?.try_into().ok()?;
        let (epoch, era) = (LeaderEpoch(epoch), LeaderEpoch(era));
        Some(Self { span: Span { start, end, epoch, era, last_time_ms: time_ms.try_into().ok()? }, index_at })
    }

    pub(super) async fn index(&self, remote: &Remote, bucket: BucketId) -> Result<Index> {
        Index::read(remote, &self.path(bucket), self.index_at).await
    }

    pub async fn summary(&self, remote: &Remote, bucket: BucketId) -> Result<LogSummary> {
        let index = Index::<LogSummary>::read(remote, &self.path(bucket), self.index_at).await?;
        let summary = index.summary.filter(|summary| summary.end == self.span.end);
        summary.ok_or_else(|| error!(Damaged, "remote file {} does not sum up its log", self.path(bucket)))
    }
}

pub async fn list(remote: &Remote, bucket: BucketId) -> Result<Listing> {
    remote.list(&remote_paths::log_prefix(bucket)).await.map(Listing::of)
}

/// The first segments that end at this offset or later. A busy bucket has too many to list for each reader.
pub async fn list_reaching(remote: &Remote, bucket: BucketId, end: Offset) -> Result<Listing> {
    remote.list_after(&remote_paths::log_prefix(bucket), &format!("{end:020}"), WINDOW).await.map(Listing::of)
}

impl Listing {
    fn of(paths: Vec<String>) -> Self {
        let mut segments = Vec::from_iter(paths.iter().filter_map(|path| Segment::named(path)));
        segments.sort();
        let staged =
            paths.into_iter().filter_map(|path| Segment::named(&staged_for(&path)?).map(|to_be| (path, to_be.span)));
        Self { segments, staged: staged.collect() }
    }

    /// Of the log where the archive ends.
    pub async fn summary(&self, remote: &Remote, bucket: BucketId, archive: &Archive) -> Result<LogSummary> {
        match self.segments.iter().rfind(|segment| segment.span.ends(archive)) {
            _ if archive.end == 0 => Ok(LogSummary::default()),
            Some(last) => last.summary(remote, bucket).await,
            None => {
                Err(error!(Damaged, "remote storage has lost the log of bucket {bucket} before offset {}", archive.end))
            }
        }
    }
}

/// A segment that is ready to be stored.
pub struct Finished {
    span: Span,
    object: Object,
}

impl Finished {
    /// The writer's batches are of one epoch, and `summary` is of where they end.
    pub(super) fn new(writer: Writer, summary: LogSummary, era: LeaderEpoch) -> Result<Self> {
        let start = writer.blocks().first().map_or(summary.end, |first| first.span.start);
        Ok(Self { span: Span { start, ..Span::at_end_of(&summary, era) }, object: writer.finish(Some(summary))? })
    }

    /// It only keeps the summary.
    pub fn empty(summary: LogSummary, era: LeaderEpoch) -> Result<Self> {
        Self::new(Writer::new()?, summary, era)
    }

    pub fn size_bytes(&self) -> usize {
        self.object.bytes.len()
    }

    /// One that has the name already has the same batches.
    pub async fn store(self, remote: &Remote, bucket: BucketId) -> Result<Segment> {
        let segment = Segment { span: self.span, index_at: self.object.index_at };
        remote.publish(&segment.path(bucket), self.object.bytes, IfTaken::Keep).await.map(|_| segment)
    }
}
