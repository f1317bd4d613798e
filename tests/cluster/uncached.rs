//! Rows that only the disk has.

use std::fs;

use futures::future::join_all;
use tabletd::{TableClient, Value};

use crate::support::*;

const KEYS: i32 = 4000;

/// Each row takes a good part of a block.
async fn fill(table: &TableClient, ids: impl Iterator<Item = i32>) {
    let mut writer = table.writer();
    for id in ids {
        writer.upsert(&[id.into(), 1.into(), Value::Bytes(vec![id as u8; 1000])]).await.unwrap();
    }
    writer.flush().await.unwrap();
}

/// Restarts the server with a slow disk, and says how many reads at most were waiting for it during `work`.
async fn overlap_during(cluster: &mut Cluster, work: impl Future<Output = ()>) -> usize {
    cluster.node(1).terminate().start();
    cluster.wait_green();
    let [plan, journal] = ["slow-reads", "reads-at-once"].map(|name| cluster.nodes[&1].home.join(name));
    fs::write(&plan, "").unwrap();
    work.await;
    let most = fs::read_to_string(&journal).unwrap().lines().map(|count| count.parse().unwrap()).max().unwrap();
    [plan, journal].into_iter().for_each(|path| fs::remove_file(path).unwrap());
    most
}

#[tokio::test(flavor = "multi_thread")]
async fn the_reads_of_one_bucket_wait_for_a_slow_disk_together() {
    let mut cluster = Cluster::dev(&[]);
    cluster.create("sums", "id INT, total BIGINT, blob BYTES", "--key id --buckets 1 --option fields.total.agg=sum");
    let table = cluster.table("sums").await;
    fill(&table, 0..KEYS).await;

    let look_up = async {
        let found = table.lookup(&Vec::from_iter((0..KEYS + 100).map(|id| [id.into()]))).await.unwrap();
        let row = |id: i32| (id < KEYS).then(|| vec![id.into(), 1.into(), Value::Bytes(vec![id as u8; 1000])]);
        assert!(found.into_iter().eq((0..KEYS + 100).map(row)));
    };
    assert!(overlap_during(&mut cluster, look_up).await > 1, "one lookup");
    assert!(overlap_during(&mut cluster, fill(&table, 0..KEYS)).await > 1, "one writer");
    // Each write has one key, and each key is written by two of them.
    let singles = async { _ = join_all((0..400).map(|id| fill(&table, [id / 2 * 20].into_iter()))).await };
    assert!(overlap_during(&mut cluster, singles).await > 1, "many writers");

    let totals = check_table(&table).await.into_iter().map(|row| number(&row[1]));
    assert!(totals.eq((0..KEYS).map(|id| if id % 20 == 0 { 4 } else { 2 })));
}
