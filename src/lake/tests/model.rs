//! Random changes against a map, read back by us and by the `paimon` crate.

use crate::model::TieringEpoch;
use futures::TryStreamExt;
use paimon::catalog::Identifier;
use paimon::{Catalog, FileSystemCatalog, Options};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;
use crate::lake::schema::relaxed_columns;
use crate::record::arrow::to_rows;

const DAYS: [&str; 2] = ["20130101", "20130102"];
const BUCKETS: u32 = 2;

/// Every live row, encoded and sorted.
pub async fn read_with_paimon(fixture: &Fixture, table: &Table) -> Vec<Vec<u8>> {
    let mut options = Options::new();
    options.set("warehouse", fixture.dir.path().join("lake").to_string_lossy());
    let name = Identifier::new("shop", "orders_7");
    let paimon = FileSystemCatalog::new(options).unwrap().get_table(&name).await.unwrap();
    let builder = paimon.new_read_builder();
    let plan = builder.new_scan().plan().await.unwrap();
    let batches: Vec<_> = builder.new_read().unwrap().to_arrow(plan.splits()).unwrap().try_collect().await.unwrap();
    let mut rows = Vec::new();
    for batch in batches {
        let keep = |row: &[u8]| {
            rows.push(row.to_vec());
            Ok(())
        };
        to_rows(&relaxed_columns(table), &batch, keep).unwrap();
    }
    rows.sort();
    rows
}

async fn scan(lake: &Lake, slice: Slice<'_>, prefix: &[u8]) -> Vec<(Bytes, Bytes)> {
    let mut rows: Vec<(Bytes, Bytes)> = Vec::new();
    loop {
        let page = lake.page(slice, prefix, rows.last().map_or(&[][..], |row| &row.0), 17, 400).await.unwrap();
        if page.is_empty() {
            return rows;
        }
        assert!(page.len() <= 17);
        rows.extend(page);
    }
}

async fn compare(lake: &Lake, table: &Arc<Table>, at_least: u64, rows: &[Row], gone: &[Row]) {
    for (partition, bucket) in DAYS.into_iter().flat_map(|day| (0..BUCKETS).map(move |bucket| (day, bucket))) {
        let slice = Slice { table, at_least, partition, bucket };
        let here = |row: &&Row| row.partition == partition && row.bucket == bucket;
        let live: BTreeMap<_, _> = rows.iter().filter(here).map(|row| (row.key.clone(), row.value.clone())).collect();
        let keys: Vec<_> = rows.iter().chain(gone).filter(here).map(|row| row.key.clone()).collect();
        let values: Vec<_> = keys.iter().map(|key| live.get(key).cloned()).collect();
        assert_eq!(lake.get(slice, &keys).await.unwrap(), values);
        for prefix in [&[][..], &[3]] {
            let expected: Vec<_> = live.clone().into_iter().filter(|row| row.0.starts_with(prefix)).collect();
            assert_eq!(scan(lake, slice, prefix).await, expected);
        }
    }
}

#[tokio::test]
async fn the_lake_holds_the_live_rows_through_deletes_compaction_expiry_and_added_columns() {
    let (fixture, mut random) = (Fixture::new(), StdRng::seed_from_u64(6));
    // With so little memory, large commits are flushed often, and cached a chunk at a time.
    let (writer, reader) = (fixture.watched_lake(0, 12 << 10).0, fixture.watched_lake(20 << 10, 12 << 10).0);
    let columns = "day STRING, shop INT, item STRING, amount BIGINT NOT NULL";
    let mut table = define(columns, &["day", "shop", "item"], &["day"], &["shop"], BUCKETS);
    let mut committer = writer.committer(table.clone(), TieringEpoch(1)).await.unwrap();
    let mut live = BTreeMap::new();
    for step in 1..=40 {
        if step % 12 == 0 {
            table = with_columns(&table, &format!("a{step} INT, b{step} STRING, c{step} DATE"));
        }
        if step % 6 == 0 {
            let position = committer.position().clone();
            committer = writer.committer(table.clone(), TieringEpoch(step)).await.unwrap();
            assert_eq!(committer.position(), &position);
        }
        let mut gone = Vec::new();
        for _ in 0..if step % 13 == 1 { 500 } else { random.random_range(0..20) } {
            let item = ["", "a", "a\0", "a\0b", "ab", "é", "a longer name", "b"][random.random_range(0..8)];
            let key = (DAYS[random.random_range(0..2)], random.random_range(-10..10), item);
            let mut values: Vec<Value> = vec![key.0.into(), key.1.into(), key.2.into()];
            if random.random_bool(0.3) {
                gone.push(Row::new(&table, &values));
                Row::new(&table, &values).write(&mut committer, true).await;
                live.remove(&key);
            } else {
                values.extend([random.random::<i64>().into(), random.random::<i32>().into()]);
                values.truncate(table.columns().len());
                Row::new(&table, &values).write(&mut committer, false).await;
                live.insert(key, values);
            }
        }
        let partitions = BTreeMap::from([(step, DAYS[0].to_string())]);
        let committed = committer.commit(offsets(step), partitions.clone()).await.unwrap().snapshot;
        let rows: Vec<_> = live.values().map(|values| Row::new(&table, values)).collect();
        if step % 2 == 0 {
            compare(&reader, &table, committed, &rows, &gone).await;
        }
        let tidied = committer.tidy().await.unwrap();
        assert_eq!((&tidied.offsets, &tidied.partitions), (&offsets(step), &partitions));
        compare(&reader, &table, tidied.snapshot, &rows, &gone).await;
        if step % 4 == 0 {
            let mut expected: Vec<_> = rows.into_iter().map(|row| row.encoded).collect();
            expected.sort();
            assert_eq!(read_with_paimon(&fixture, &table).await, expected);
        }
    }
    assert_eq!(reader.partitions(&table, 1).await.unwrap(), DAYS);
    assert_eq!(fixture.files("snapshot/snapshot-").len(), 3);
    assert_eq!(fixture.files("schema/").len(), 4);
}

#[tokio::test]
async fn a_server_that_lacks_a_column_neither_writes_nor_reads_without_it() {
    let (fixture, wider) = (Fixture::new(), with_columns(&notes(), "extra INT"));
    let lake = fixture.lake();
    let row = Row::new(&wider, &[1.into(), "a".into(), 2.into()]);
    round(&mut lake.committer(wider, TieringEpoch(1)).await.unwrap(), &[row], 1).await;
    assert!(lake.committer(notes(), TieringEpoch(2)).await.is_err());
    assert!(note(1, "").look_up(&lake, &notes(), 1).await.is_err());
}
