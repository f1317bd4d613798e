//! Merging the newest files of a slice into one.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use paimon::spec::DataFileMeta;
use tempfile::TempPath;

use super::columns::Record;
use super::data_file::{self, LocalFile, Records, Target};
use super::keys::{SliceId, merge_key};
use super::manifest::Entry;
use super::tasks::{Interest, blocking};
use crate::model::Result;
use crate::record::Cells;

/// Fewer files than this are not worth a merge.
const MERGE_FILES: usize = 4;
/// Smaller files count as this size, which bounds how many a slice can have.
const SMALL_FILE_BYTES: u64 = 16 << 10;
/// Nothing in a log table's file is ever replaced, so a large one gains nothing from a merge.
const FINAL_LOG_FILE_BYTES: i64 = 128 << 20;
/// The files that one pass reads at once.
const FAN_IN: usize = 8;
/// Paimon's last level by default. Readers need not merge a slice that is wholly there.
const LAST_LEVEL: i32 = 5;
const SOURCE_COMPACTION: i32 = 1;

/// How many to merge, given sizes from newest to oldest: up to the oldest that is no larger than all newer
/// ones together. So what is rewritten at least doubles, and what stays is logarithmic in number.
pub fn newest_to_merge(sizes: impl Iterator<Item = u64>) -> usize {
    let (mut count, mut newer) = (0, 0);
    for (index, size) in sizes.enumerate() {
        if size <= newer {
            count = index + 1;
        }
        newer += size;
    }
    count
}

/// The files of a slice that are due to be merged.
pub fn due(files: &[Arc<DataFileMeta>], is_log: bool) -> Option<&[Arc<DataFileMeta>]> {
    let mergeable = files.iter().take_while(|file| !is_log || file.file_size < FINAL_LOG_FILE_BYTES);
    let count = newest_to_merge(mergeable.map(|file| SMALL_FILE_BYTES.max(file.file_size as u64)));
    (count >= MERGE_FILES).then(|| &files[..count])
}

/// The entries that replace `inputs`. If those are the `whole` slice, deletes have nothing left to hide.
pub async fn compact(
    target: Target,
    (slice, buckets): (SliceId, i32),
    inputs: Vec<Arc<DataFileMeta>>,
    whole: bool,
) -> Result<Vec<Entry>> {
    let store = target.store.clone();
    let locate = |file: &Arc<DataFileMeta>| Ok((slice.path(&store.table, &file.file_name)?, file.file_size as u64));
    let remote = inputs.iter().map(locate).collect::<Result<Vec<_>>>()?;
    let download = |(path, size_bytes): (String, u64)| {
        let store = &store;
        async move { store.download(&path, size_bytes).await }
    };
    let mut local: Vec<_> = stream::iter(remote).map(download).buffered(2).try_collect().await?;
    let merged = blocking(move |interest| {
        while local.len() > FAN_IN {
            let group: Vec<_> = local.drain(..FAN_IN).collect();
            local.extend(merge(&target, &group, false, interest)?.map(|file| file.path));
        }
        merge(&target, &local, whole, interest)
    });
    let mut entries: Vec<_> =
        inputs.into_iter().map(|file| Entry { added: false, slice: slice.clone(), buckets, file }).collect();
    if let Some(mut file) = merged.await? {
        file.meta.level = if whole && !store.table.is_log() { LAST_LEVEL } else { 0 };
        file.meta.file_source = Some(SOURCE_COMPACTION);
        entries.push(file.upload(&store, slice, buckets).await?);
    }
    Ok(entries)
}

/// Keeps each key's record with the highest sequence number, so the order of `inputs` does not matter.
fn merge(target: &Target, inputs: &[TempPath], drop_deletes: bool, interest: &Interest) -> Result<Option<LocalFile>> {
    let mut cells = Cells::default();
    let mut advance = |records: &mut Records| -> Result<Option<(Vec<u8>, Record)>> {
        let Some(record) = records.read()? else { return Ok(None) };
        Ok(Some((merge_key(&target.store.table, (record.sequence, &record.row), &mut cells)?, record)))
    };
    let mut heads = Vec::new();
    for path in inputs {
        let mut records = Records::open(path, &target.columns, interest)?;
        heads.extend(advance(&mut records)?.map(|(key, record)| Head { key, record, rest: records }));
    }
    let mut previous_key = None;
    let mut next = || loop {
        let order = |a: &Head, b: &Head| a.key.cmp(&b.key).then(b.record.sequence.cmp(&a.record.sequence));
        let Some(first) = (0..heads.len()).min_by(|a, b| order(&heads[*a], &heads[*b])) else { return Ok(None) };
        let head = &mut heads[first];
        let (key, record) = match advance(&mut head.rest)? {
            Some((key, record)) => (std::mem::replace(&mut head.key, key), std::mem::replace(&mut head.record, record)),
            None => {
                let Head { key, record, .. } = heads.swap_remove(first);
                (key, record)
            }
        };
        let superseded = previous_key.as_ref() == Some(&key);
        previous_key = Some(key);
        if !(superseded || (drop_deletes && record.deleted)) {
            return Ok(Some(record));
        }
    };
    data_file::write(target, std::iter::from_fn(|| next().transpose()), interest)
}

struct Head<'a> {
    key: Vec<u8>,
    record: Record,
    rest: Records<'a>,
}
