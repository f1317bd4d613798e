//! A write that its client gives up is never called unwritten, if it may yet be applied.

use std::fs;
use std::time::Duration;

use futures::FutureExt;
use tabletd::{ErrorCode, Mutation, Outcome, WriteOptions};
use tokio::task::JoinSet;

use crate::support::*;

const TIMEOUT: Duration = Duration::from_secs(10);

/// Adds 1 to row 1 through a writer, and to row 2 as `Tables` does. Each task gives the code that it fails with.
/// `arrivals` must rise when a write reaches the server.
async fn begin_both_kinds_of_write(cluster: &Cluster, arrivals: impl Fn() -> usize) -> JoinSet<ErrorCode> {
    let (mut writes, table) = (JoinSet::new(), cluster.impatient("sums", TIMEOUT).await);
    let same = table.clone();
    let through_a_writer = async move { add(&same, 1, 1).await.unwrap_err().code };
    let at_once = async move {
        let upsert = Mutation::upsert(vec![2.into(), 1.into()]);
        match table.write(vec![upsert], WriteOptions::default()).await.unwrap().remove(0) {
            Outcome::Failed(error) => error.code,
            other => panic!("{other:?}"),
        }
    };
    for write in [through_a_writer.boxed(), at_once.boxed()] {
        let before = arrivals();
        writes.spawn(write);
        wait_until("the write to arrive", || arrivals() > before);
    }
    writes
}

#[tokio::test(flavor = "multi_thread")]
async fn a_refusal_does_not_hide_an_earlier_attempt_that_is_in_the_log() {
    let mut cluster = Cluster::start(3, &["replica.lag-limit=10m"]);
    cluster.create_sums("--option table.min-in-sync-replicas=3").await;
    cluster.cut(1, 3);
    let writes = begin_both_kinds_of_write(&cluster, || cluster.nodes[&1].log_bytes()).await;
    cluster.node(3).kill();
    assert_eq!(writes.join_all().await, [ErrorCode::RequestTimedOut; 2]);

    cluster.network.heal();
    cluster.node(3).start();
    assert_eq!(cluster.check().await, [[1.into(), 1.into()], [2.into(), 1.into()]]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_refusal_does_not_hide_a_later_attempt_that_is_unanswered() {
    let cluster = Cluster::dev(&["disk.hang-timeout=10m"]);
    let table = cluster.create_sums("").await;
    let [full, hang] = ["full", "hang"].map(|plan| cluster.nodes[&1].home.join(plan));
    fs::write(&full, ".segment").unwrap();
    let refusals = || {
        let metrics = cluster.nodes[&1].get("/metrics").unwrap();
        let line = metrics.lines().find(|line| line.contains("DiskFull"));
        line.map_or(0, |line| line.rsplit(' ').next().unwrap().parse().unwrap())
    };
    let writes = begin_both_kinds_of_write(&cluster, refusals).await;
    fs::write(&hang, "").unwrap();
    assert_eq!(writes.join_all().await, [ErrorCode::RequestTimedOut; 2]);

    fs::remove_file(full).and_then(|()| fs::remove_file(hang)).unwrap();
    add(&table, 3, 1).await.unwrap();
    assert_eq!(total(&table, 1).await.unwrap().max(total(&table, 2).await.unwrap()), 1);
}
