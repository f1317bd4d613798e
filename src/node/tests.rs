//! Leader transitions, on real buckets whose remote storage can be held up.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;

use super::replicas::{self, ServerSettings};
use crate::actors::health::HealthEvent;
use crate::actors::messages::ask;
use crate::client::Coordinators;
use crate::lake::LakeSettings;
use crate::model::ErrorCode::{self, *};
use crate::model::{BucketEpoch, BucketId, BucketState, LeaderEpoch, ReplicaStatus, SnapshotRef, Table};
use crate::peers::Membership;
use crate::remote::Remote;
use crate::replica::SyncPolicy;
use crate::runtime::{DataDir, DiskSettings, Role};

struct Server {
    parts: crate::service::Server,
    /// Each restore that has begun, with the means to let it go on.
    restores: mpsc::UnboundedReceiver<(String, oneshot::Sender<()>)>,
    root: tempfile::TempDir,
}

fn id(bucket: u32) -> BucketId {
    BucketId { table: 1, partition: 0, bucket }
}

fn lead(leader_epoch: u64, bucket_epoch: u64) -> BucketState {
    BucketState {
        replicas: vec![1, 2],
        isr: vec![1],
        leader: Some(1),
        min_in_sync: 1,
        leader_epoch: LeaderEpoch(leader_epoch),
        bucket_epoch: BucketEpoch(bucket_epoch),
        ..Default::default()
    }
}

/// It must look at a snapshot first. That turns out to be missing, and the whole log will do instead.
fn lead_after_restore() -> BucketState {
    BucketState { snapshots: vec![SnapshotRef::default()], ..lead(0, 0) }
}

impl Server {
    fn start(transitions_at_once: usize) -> Self {
        let (root, (gate, restores)) = (tempfile::tempdir().unwrap(), mpsc::unbounded_channel());
        let mut remote = Remote::open(root.path().join("remote").to_str().unwrap(), &Default::default()).unwrap();
        remote.gate = Some(gate);
        let long = Duration::from_secs(3600);
        let settings = ServerSettings {
            memory_budget_bytes: 256 << 20,
            disk: DiskSettings { min_free_bytes: 1 << 20, hang_timeout: long },
            sync: SyncPolicy::Always,
            segment_bytes: 1 << 20,
            lag_limit: long,
            writer_expiry: long,
            snapshot_interval: long,
            upload_interval: None,
            transitions_at_once,
            downloads_at_once: 3,
            move_bytes_per_second: 1 << 20,
            lake: LakeSettings {
                requests_at_once: 50,
                reads_at_once: 10,
                cache_disk_bytes: 1 << 20,
                snapshot_grace: Duration::ZERO,
            },
            scrub: crate::service::ScrubSettings { interval: None, bytes_per_second: 1 },
            transition_grace: Duration::ZERO,
        };
        let dir = Arc::new(DataDir::open(&root.path().join("data"), Role::Server, 1).unwrap());
        let membership = Membership::new(dir, Arc::new(Coordinators::new(&[]).unwrap()));
        let parts = replicas::start(&settings, membership, remote, vec![actix::Arbiter::current()]).unwrap();
        Self { parts, restores, root }
    }

    fn notify(&self, orders: Vec<(u32, BucketState)>) -> JoinHandle<Vec<Option<ErrorCode>>> {
        let (control, mut table) = (self.parts.control.clone(), Table::example("id INT", &["id"], &[]).unwrap());
        table.descriptor.bucket_count = 8;
        let orders = orders.into_iter().map(|(bucket, state)| (id(bucket), Ok(state))).collect();
        tokio::spawn(async move {
            let results = control.notify(HashMap::from([(1, Arc::new(table))]), Vec::new(), orders).await;
            results.into_iter().map(|(_, result)| result.err().map(|error| error.code)).collect()
        })
    }

    async fn blocked_restore(&mut self) -> oneshot::Sender<()> {
        self.restores.recv().await.unwrap().1
    }

    async fn await_transitions(&self, running: usize, queued: usize) {
        while self.parts.monitor.transitions().await.unwrap() != (running, queued) {}
    }

    /// What the next heartbeat would say.
    async fn with_status(&self, status: ReplicaStatus) -> Vec<u32> {
        let reports =
            ask(&self.parts.monitor.health, |reply| HealthEvent::TakeNews { all: true, reply }).await.unwrap();
        reports.replicas.into_iter().filter(|(_, report)| report.status == status).map(|(id, _)| id.bucket).collect()
    }
}

#[actix::test]
async fn with_a_limit_of_two_exactly_two_of_three_start() {
    let mut server = Server::start(2);
    let reply = server.notify((0..3).map(|bucket| (bucket, lead_after_restore())).collect());
    let blocked = [server.blocked_restore().await, server.blocked_restore().await];
    server.await_transitions(2, 1).await;
    assert!(server.restores.is_empty());
    assert_eq!(server.with_status(ReplicaStatus::Promoting).await.len(), 2);
    drop(blocked);
    drop(server.blocked_restore().await);
    assert_eq!(reply.await.unwrap(), [None; 3]);
    assert_eq!(server.with_status(ReplicaStatus::Leading).await, [0, 1, 2]);
}

#[actix::test]
async fn a_stale_or_repeated_bucket_is_refused_and_the_rest_lead() {
    let server = Server::start(2);
    assert_eq!(
        server.notify(vec![(0, BucketState { leader: Some(2), isr: vec![2], ..lead(0, 5) })]).await.unwrap(),
        [None]
    );
    assert_eq!(
        server.notify(vec![(0, lead(1, 4)), (1, lead(0, 0))]).await.unwrap(),
        [Some(InvalidUpdateVersion), None]
    );
    assert_eq!(
        server.notify(vec![(2, lead(0, 0)), (2, lead(0, 0)), (3, lead(0, 0))]).await.unwrap(),
        [Some(InvalidRequest), None]
    );
    assert_eq!(server.with_status(ReplicaStatus::Leading).await, [1, 3]);
    assert!(!server.root.path().join(format!("data/buckets/{}", id(2))).exists());
}

#[actix::test]
async fn a_caught_up_standby_does_not_wait_behind_restores() {
    let mut server = Server::start(2);
    // Having led, it has its rows open and up to date.
    assert_eq!(server.notify(vec![(2, lead(0, 0))]).await.unwrap(), [None]);
    server
        .notify(vec![(2, BucketState { leader: Some(2), standby: Some(1), isr: vec![1, 2], ..lead(1, 1) })])
        .await
        .unwrap();
    assert_eq!(server.with_status(ReplicaStatus::StandbyReady).await, [2]);
    let restores = server.notify(vec![(0, lead_after_restore()), (1, lead_after_restore())]);
    let _blocked = [server.blocked_restore().await, server.blocked_restore().await];
    assert_eq!(server.notify(vec![(2, lead(2, 2))]).await.unwrap(), [None]);
    assert_eq!((server.with_status(ReplicaStatus::Leading).await, restores.is_finished()), (vec![2], false));
}

#[actix::test]
async fn a_newer_epoch_cancels_a_restore() {
    let mut server = Server::start(1);
    let reply = server.notify(vec![(0, lead_after_restore())]);
    let mut blocked = server.blocked_restore().await;
    assert_eq!(
        server.notify(vec![(0, BucketState { leader: Some(2), isr: vec![2], ..lead(1, 1) })]).await.unwrap(),
        [None]
    );
    assert_eq!(reply.await.unwrap(), [Some(FencedLeaderEpoch)]);
    blocked.closed().await;
    assert_eq!(server.with_status(ReplicaStatus::Following).await, [0]);
}

#[actix::test]
async fn shutdown_fails_a_blocked_and_a_queued_transition() {
    let mut server = Server::start(1);
    let first = server.notify(vec![(0, lead_after_restore())]);
    let mut blocked = server.blocked_restore().await;
    let second = server.notify(vec![(1, lead_after_restore())]);
    server.await_transitions(1, 1).await;
    replicas::close(&server.parts, Duration::ZERO).await.await.unwrap();
    assert_eq!([first.await.unwrap(), second.await.unwrap()], [[Some(Unavailable)]; 2]);
    assert!(server.restores.is_empty(), "the queued one never started");
    blocked.closed().await;
    assert!(server.parts.hosted.registry.each(|id, _| id).is_empty(), "nothing outlives storage");
}
