//! The checks can fail. Each test stages the one fault that a safeguard is for, on a bucket that starts with
//! leader 1 and standby 2: the checks notice with the safeguard off, and find nothing with it on.
//!
//! Random faults would not do. A replica whose log has forked inside a batch can never follow again, so the
//! next fault stops all writes before any check has something to see.

use std::time::Instant;

use proto::tablet_client::TabletClient;
use tonic::transport::Channel;

use super::checks;
use super::history::{Action, History};
use crate::support::*;

/// Calls to one chosen server, sent once each and recorded.
struct Stage {
    cluster: Cluster,
    bucket: Option<proto::BucketId>,
    history: History,
}

impl Stage {
    async fn without(safeguard: Option<&str>) -> Self {
        Self::with_settings(safeguard, &[]).await
    }

    async fn with_settings(safeguard: Option<&str>, settings: &[&str]) -> Self {
        // No follower leaves the ISR for lagging, however slow the machine is.
        let mut cluster = Cluster::empty(true, &[&["replica.lag-limit=1h"], settings].concat());
        cluster.node_env.extend(safeguard.map(|name| ("SABOTAGE", name.into())));
        let cluster = cluster.with_nodes(1, 3);
        cluster.create_sums("").await;
        let table_id = cluster.cli("table describe sums").json()["id"].as_u64().unwrap();
        let bucket = Some(proto::BucketId { table_id, ..Default::default() });
        Self { cluster, bucket, history: History::since(Instant::now()) }
    }

    async fn server(&self, id: u32) -> TabletClient<Channel> {
        TabletClient::connect(format!("http://{}", self.cluster.address(id))).await.unwrap()
    }

    /// Adds 1 to the key, under writer 7's sequence. It waits for a new leader to have taken over.
    async fn put(&self, server: u32, key: u8, sequence: i32, acks: i32) {
        let records = kv_batch(&[(key, &[0, key, 1])], Some(sequence));
        let buckets = vec![proto::put_kv_request::Bucket { bucket: self.bucket, records, ..Default::default() }];
        let request = proto::PutKvRequest { buckets, acks: Some(acks), timeout_ms: 90_000, ..Default::default() };
        let (mut server, began) = (self.server(server).await, Instant::now());
        while let Some(error) = server.put_kv(request.clone()).await.unwrap().into_inner().buckets.remove(0).error {
            // With any other error it might have been written.
            assert!(error.code() == proto::ErrorCode::NotLeaderOrFollower && began.elapsed() < PATIENCE, "{error:?}");
            tokio::time::sleep(std::time::Duration::from_millis(40)).await;
        }
    }

    async fn add(&self, server: u32, key: u8, sequence: i32) {
        let write = self.history.begin_write(key.into(), Action::Add(1));
        self.put(server, key, sequence, -1).await;
        self.history.acknowledge(write);
    }

    /// Says whether the server answered.
    async fn read(&self, server: u32, key: u8) -> bool {
        let keys = vec![stored_key(key).into()];
        let buckets = vec![proto::bucket_lookup_request::Bucket { bucket: self.bucket, keys, ..Default::default() }];
        let began = self.history.now();
        let reply = self.server(server).await.lookup(proto::BucketLookupRequest { buckets, forward: false }).await;
        let Some(value) = reply.unwrap().into_inner().buckets.remove(0).values.pop() else { return false };
        // A small total is the row's last byte.
        self.history.note_read(key.into(), began, value.last().map(|total| i64::from(*total)));
        true
    }

    fn is_linearizable(&self) -> bool {
        self.history.first_unexplained().is_none()
    }
}

/// A deposed leader comes back with a batch that nobody else has. It is as long as its successor's at that offset.
async fn fork_after_a_lost_batch(mut stage: Stage) -> Option<String> {
    stage.add(1, 1, 0).await;
    [2, 3].into_iter().for_each(|follower| stage.cluster.cut(1, follower));
    stage.put(1, 2, 1, 1).await;
    stage.cluster.node(1).kill();
    stage.cluster.wait_leader(2);
    stage.add(2, 3, 1).await;
    stage.add(2, 4, 2).await;
    stage.cluster.network.heal();
    stage.cluster.node(1).start();
    stage.cluster.wait_isr(&[1, 2, 3]);
    checks::first_fork(&stage.cluster)
}

#[tokio::test(flavor = "multi_thread")]
async fn without_epoch_truncation_the_logs_fork() {
    let fork = fork_after_a_lost_batch(Stage::without(Some("EpochTruncation")).await).await;
    assert!(fork.as_ref().is_some_and(|fork| fork.contains("differ at offset 1 ")), "{fork:?}");
    assert_eq!(fork_after_a_lost_batch(Stage::without(None).await).await, None);
}

#[tokio::test(flavor = "multi_thread")]
async fn without_read_confirmation_a_deposed_leader_is_caught_answering() {
    for safeguard in [Some("ReadConfirmation"), None] {
        let stage = Stage::without(safeguard).await;
        stage.add(1, 1, 0).await;
        stage.cluster.isolate(1);
        stage.cluster.wait_leader(2);
        stage.add(2, 2, 1).await;
        stage.read(1, 2).await;
        assert!(stage.read(2, 2).await);
        assert_eq!(stage.is_linearizable(), safeguard.is_none(), "without {safeguard:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn without_the_wait_for_its_lease_a_leader_behind_a_firewall_is_caught_answering() {
    // The stale read must come within the lease, however slow the machine. The safeguard waits all of it out.
    for (safeguard, lease) in [(Some("LeaseAwaited"), "session.read-lease=60s"), (None, "session.read-lease=12s")] {
        let stage = Stage::with_settings(safeguard, &["session.timeout=1h", lease]).await;
        stage.add(1, 1, 0).await;
        stage.cluster.firewall(1);
        stage.cluster.wait_leader(2);
        stage.add(2, 2, 1).await;
        stage.read(1, 2).await;
        assert!(stage.read(2, 2).await);
        assert_eq!(stage.is_linearizable(), safeguard.is_none(), "without {safeguard:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn without_duplicate_detection_a_resent_write_is_caught_counting_twice() {
    for safeguard in [Some("DuplicateDetection"), None] {
        let mut stage = Stage::without(safeguard).await;
        let write = stage.history.begin_write(1, Action::Add(1));
        // As if the reply had died with the leader.
        stage.put(1, 1, 0, -1).await;
        stage.cluster.node(1).kill();
        stage.cluster.wait_leader(2);
        stage.put(2, 1, 0, -1).await;
        stage.history.acknowledge(write);
        assert!(stage.read(2, 1).await);
        assert_eq!(stage.is_linearizable(), safeguard.is_none(), "without {safeguard:?}");
    }
}
