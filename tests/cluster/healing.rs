//! What a cluster does by itself about a server that is gone.

use std::time::Duration;

use crate::moves::counts;
use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_crash_ends_a_session_without_its_timeout_but_a_reset_connection_does_not() {
    let mut cluster = Cluster::empty(true, &["session.timeout=1h"]).refusing_for_the_dead().with_nodes(1, 3);
    let workload = Workload::start(&cluster.create_sums("").await);
    cluster.network.set(3, C1, Link::Reset);
    cluster.network.set(C1, 3, Link::Reset);
    cluster.node(1).kill();
    cluster.wait_leader(2);
    // It has been silent for longer than the other.
    assert_eq!(counts(&cluster, "live"), [false, true, true]);
    cluster.network.heal();
    cluster.node(1).start();
    workload.finish(&cluster).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn four_servers_lose_one_for_good_and_turn_green_with_no_command() {
    let mut cluster = Cluster::start(4, &["server.replace-after=1s", "snapshot.interval=1s", "log.segment-size=4KiB"]);
    let workload = Workload::start(&cluster.create_sums("--buckets 4 --option table.log.ttl=1s").await);
    cluster.node(1).wipe();
    wait_until("its replicas to be rebuilt", || counts(&cluster, "in_sync_replicas") == [4, 4, 4]);
    cluster.wait_green();

    cluster.node(2).kill();
    cluster.wait_for_reason("server 2 is down; start it, or add a server, since none is spare");
    cluster.define(5).start();
    wait_until("the new server to take its place", || counts(&cluster, "id") == [3, 4, 5]);
    cluster.node(2).start();
    wait_until("its old copies to go", || cluster.nodes[&2].logs().is_empty());
    workload.finish(&cluster).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn coordinators_that_are_150_ms_apart_serve_and_replace_their_leader() {
    let mut cluster = Cluster::empty(true, &[]).refusing_for_the_dead().with_nodes(3, 3);
    for (from, to) in [C1, C2, C3].into_iter().flat_map(|from| [C1, C2, C3].map(|to| (from, to))) {
        if from != to {
            cluster.network.set(from, to, Link::Delayed(Duration::from_millis(75)));
        }
    }
    let workload = Workload::start(&cluster.create_sums("").await);
    let active = 100 + wait_for("an active coordinator", || cluster.quorum())["leader"].as_u64().unwrap() as u32;
    cluster.node(active).kill();
    cluster.node(1).kill();
    cluster.wait_bucket("another leader", |bucket| bucket["leader"].as_u64() > Some(1));
    cluster.create("later", "id INT", "--key id --replicas 2");
    [1, active].into_iter().for_each(|id| cluster.node(id).start());
    workload.finish(&cluster).await;
}

#[tokio::test]
async fn only_a_closed_port_counts_as_refusing() {
    use tabletd_client::transport::is_refusing;
    let cluster = Cluster::empty(false, &[]);
    let _open = std::net::TcpListener::bind(cluster.address(1)).unwrap();
    assert!(is_refusing(&cluster.address(2)).await);
    assert!(!is_refusing(&cluster.address(1)).await && !is_refusing("an address that cannot be dialled").await);
}
