//! Looks keys up in a data file that is not cached, by reading only the row groups that can hold them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use paimon::spec::DataFileMeta;
use quick_cache::Weighter;
use quick_cache::sync::Cache;
use tokio::sync::Semaphore;

use super::cache::{Found, PARALLEL_LOADS};
use super::columns::Columns;
use super::data_file::Records;
use super::failure;
use super::keys::sort_key_of;
use super::row_groups::{self, Footer, Window};
use super::store::Store;
use super::tasks::{Interest, blocking};
use crate::model::{Result, Table};
use crate::record::{Cells, KeyEncoder, decode_key};

struct Known {
    footer: Footer,
    /// How many groups have been asked for, repeats included.
    asked: AtomicUsize,
}

#[derive(Clone)]
struct BySize;

impl Weighter<String, Arc<Known>> for BySize {
    fn weight(&self, _: &String, known: &Arc<Known>) -> u64 {
        known.footer.metadata.metadata().memory_size() as u64
    }
}

pub struct Prober {
    /// By file name.
    footers: Cache<String, Arc<Known>, BySize>,
    turns: Semaphore,
}

/// Which groups of one file to read, and for which keys.
pub struct Plan {
    known: Arc<Known>,
    /// Each with its place among the caller's keys.
    groups: BTreeMap<usize, Vec<(usize, Bytes)>>,
    /// This lookup alone would read most of the file.
    pub is_wasteful: bool,
    /// By now it would have been as cheap to copy the whole file.
    pub is_file_popular: bool,
}

impl Prober {
    pub fn new(memory_bytes: usize) -> Self {
        let options = quick_cache::OptionsBuilder::new()
            .shards(1)
            .estimated_items_capacity(64)
            .weight_capacity(memory_bytes as u64)
            .build()
            .expect("both capacities are given");
        let footers = Cache::with_options(options, BySize, Default::default(), Default::default());
        Self { footers, turns: Semaphore::new(PARALLEL_LOADS) }
    }

    /// `None` for a file that can only be read whole.
    pub async fn plan(&self, store: &Store, path: &str, file: &DataFileMeta, keys: &[Bytes]) -> Result<Option<Plan>> {
        let Some(footer) = row_groups::footer_of(&file.file_name) else { return Ok(None) };
        let load = async {
            let (_turn, end) = (self.turns.acquire().await, file.file_size as u64);
            let footer = store.read_part(path, end.saturating_sub(footer.size_bytes)..end, footer.crc32c).await?;
            blocking(move |_| Ok(Arc::new(Known { footer: Footer::parse(&footer)?, asked: 0.into() }))).await
        };
        let (known, mut groups) =
            (self.footers.get_or_insert_async(&file.file_name, load).await?, BTreeMap::<_, Vec<_>>::new());
        for (place, key) in keys.iter().enumerate() {
            // No row has a key that is malformed.
            let sort_key = decode_key(&store.table, key).and_then(sort_key_of).ok();
            if let Some(group) = sort_key.and_then(|key| known.footer.group_of(&key)) {
                groups.entry(group).or_default().push((place, key.clone()));
            }
        }
        let (asked, count) = (known.asked.fetch_add(groups.len(), Relaxed) + groups.len(), known.footer.groups.len());
        Ok(Some(Plan { is_wasteful: groups.len() > count.div_ceil(2), is_file_popular: asked >= count, known, groups }))
    }

    pub async fn read(&self, store: &Store, path: &str, Plan { known, groups, .. }: Plan) -> Result<Found> {
        let read = |(group, keys): (usize, Vec<(usize, Bytes)>)| {
            let (known, table) = (known.clone(), store.table.clone());
            async move {
                let (_turn, own) = (self.turns.acquire().await.map_err(failure)?, &known.footer.groups[group]);
                let contents = store.read_part(path, own.place.clone(), own.checksum).await?;
                let window = Window { start: own.place.start, contents };
                blocking(move |interest| search(table, (&known.footer, group, window), keys, interest)).await
            }
        };
        stream::iter(groups).map(read).buffer_unordered(PARALLEL_LOADS).try_concat().await
    }
}

fn search(
    table: Arc<Table>,
    (footer, group, window): (&Footer, usize, Window),
    keys: Vec<(usize, Bytes)>,
    interest: &Interest,
) -> Result<Found> {
    let (columns, mut sought) = (Columns::new(table)?, HashMap::<_, Vec<_>, foldhash::fast::RandomState>::default());
    keys.into_iter().for_each(|(place, key)| sought.entry(key).or_default().push(place));
    let (table, mut records) = (&columns.table, Records::of_group(footer, group, window, &columns, interest)?);
    let (mut cells, mut encoder, mut found) = (Cells::default(), KeyEncoder::default(), Vec::new());
    while !sought.is_empty()
        && let Some(record) = records.read()?
    {
        cells.locate(table.columns(), &record.row)?;
        if let Some(places) = sought.remove(encoder.key(table, &record.row, &cells)?.0) {
            let value = Bytes::from(record.value(table));
            found.extend(places.into_iter().map(|place| (place, value.clone())));
        }
    }
    Ok(found)
}
