//! RocksDB in this process, as the limit: an instance for each bucket with the server's own options,
//! a read before each write, and no log, network or checks.

use std::path::Path;
use std::sync::Arc;

use rocksdb::{ColumnFamilyDescriptor, DB, WriteBatch, WriteOptions};
use tabletd::internals::{Engine, MemoryBudget};

use crate::rows::{Rows, key};

#[derive(Clone)]
pub struct Bucket(Arc<DB>);

pub fn open(home: &Path, buckets: usize, budget_bytes: usize) -> Vec<Bucket> {
    let budget = MemoryBudget::new(budget_bytes);
    // It has no row cache, so the block cache gets that share too.
    let cache_bytes = budget.cache_bytes + budget.row_cache_bytes;
    let engine = Engine::new(&MemoryBudget { cache_bytes, row_cache_bytes: 0, ..budget });
    let open = |bucket: usize| {
        let (rows, meta) = engine.options();
        let families = [ColumnFamilyDescriptor::new("default", rows)];
        Bucket(Arc::new(DB::open_cf_descriptors(&meta, home.join(bucket.to_string()), families).unwrap()))
    };
    (0..buckets).map(open).collect()
}

impl Bucket {
    fn read(&self, ids: &[u32], mut each: impl FnMut(u32, Option<&[u8]>)) {
        let keys = Vec::from_iter(ids.iter().map(|id| key(*id)));
        let found = self.0.batched_multi_get_cf(self.0.cf_handle("default").unwrap(), &keys, false);
        ids.iter().zip(found).for_each(|(id, value)| each(*id, value.unwrap().as_deref()));
    }

    pub fn put(&self, rows: &Rows, ids: &[u32], stamp: u32) {
        self.read(ids, |_, old| _ = std::hint::black_box(old));
        let (mut batch, mut options, mut value) = (WriteBatch::default(), WriteOptions::default(), vec![1, 0]);
        for id in ids {
            value.truncate(2);
            rows.write(*id, stamp, &mut value);
            batch.put(key(*id), &value);
        }
        options.disable_wal(true);
        self.0.write_opt(batch, &options).unwrap();
    }

    pub fn get(&self, ids: &[u32], mut each: impl FnMut(u32, &[u8])) {
        self.read(ids, |id, value| each(id, &value.expect("a row is missing")[2..]));
    }
}
