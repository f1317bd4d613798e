//! The active coordinator's slow work, each kind in a loop of its own so that none holds up
//! another, or an election.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use tabletd_core::control::Damage;
use tokio::time::sleep;

use super::Overview;
use super::control::survey;
use crate::cluster::{ClusterState, Command, logs};
use crate::kv::snapshot;
use crate::model::{BucketId, CoordinatorEpoch, ErrorCode, Result, SnapshotRef};
use crate::quorum::Quorum;
use crate::remote::Remote;
use crate::runtime::clock;

const PAUSE: Duration = Duration::from_millis(500);
const BACKUP_PAUSE: Duration = Duration::from_millis(250);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(5);

pub async fn run(overview: Overview, epoch: CoordinatorEpoch, backup_interval: Duration) {
    let (quorum, remote) = (overview.quorum.clone(), overview.remote.clone());
    let mut collected = HashMap::new();
    let deletions = async {
        loop {
            rest("deleting dropped data", delete_dropped(&quorum, &remote).await, PAUSE).await;
            rest("deleting old snapshots", collect_snapshots(&quorum.state(), &remote, &mut collected).await, PAUSE)
                .await;
        }
    };
    let elections = async {
        loop {
            rest("finishing a quorum change", quorum.finish_change().await, Duration::ZERO).await;
            rest("comparing logs", elect_by_logs(&quorum, epoch).await, PAUSE).await;
        }
    };
    let calendar = async {
        loop {
            rest("following the clock", follow_clock(&quorum).await, PAUSE * 2).await;
        }
    };
    tokio::join!(
        keep_backed_up(&overview, backup_interval),
        deletions,
        elections,
        calendar,
        super::retirement::run(&quorum)
    );
}

/// A change to the catalogue is saved at once, since a restore would hide the rows of a table that it does not know.
async fn keep_backed_up(overview: &Overview, interval: Duration) {
    let mut states = overview.quorum.subscribe();
    loop {
        let (saved, began) = (overview.quorum.state(), Instant::now());
        let outcome = overview.back_up(&saved).await.map(drop);
        let has_failed = outcome.is_err();
        // A large catalogue that keeps changing must leave the coordinator most of its time.
        rest("the metadata backup", outcome, BACKUP_PAUSE.max(3 * began.elapsed()).min(interval)).await;
        let is_stale = || overview.quorum.state().version != saved.version || overview.backups().failure.is_some();
        let regular = async {
            sleep(interval).await;
            while !is_stale() {
                sleep(interval).await;
            }
        };
        tokio::select! {
            () = async { drop(states.wait_for(|cluster| has_failed || !cluster.has_catalogue_of(&saved)).await) } => {}
            () = regular => {}
        }
    }
}

async fn follow_clock(quorum: &Quorum) -> Result<()> {
    let Some(now_ms) = clock::confirmed_ms() else { return Ok(()) };
    let (cluster, mut outcome) = (quorum.state(), Ok(()));
    let partitions =
        cluster.tables_to_advance(now_ms).into_iter().map(|table| Command::AdvancePartitions { table, now_ms });
    for command in partitions.chain(cluster.has_expired_leases(now_ms).then_some(Command::ExpireLeases { now_ms })) {
        outcome = outcome.and(quorum.propose_if_room(command).await.map(drop));
    }
    outcome
}

async fn rest(chore: &str, outcome: Result<()>, pause: Duration) {
    if let Err(error) = &outcome {
        tracing::warn!("{chore} failed, and will be tried again: {error}");
    }
    sleep(if outcome.is_ok() { pause } else { PAUSE_AFTER_FAILURE }).await;
}

async fn delete_dropped(quorum: &Quorum, remote: &Remote) -> Result<()> {
    let prefixes: Vec<_> = quorum.state().garbage.iter().take(1024).cloned().collect();
    for prefix in &prefixes {
        remote.delete(prefix).await?;
    }
    if !prefixes.is_empty() {
        quorum.propose(Command::Collected(prefixes)).await?;
    }
    Ok(())
}

/// `collected` holds each bucket's kept snapshots as of its last collection.
async fn collect_snapshots(
    cluster: &ClusterState,
    remote: &Remote,
    collected: &mut HashMap<BucketId, Vec<SnapshotRef>>,
) -> Result<()> {
    collected.retain(|id, _| cluster.buckets.contains_key(id));
    for (id, _) in
        cluster.buckets.iter().filter(|(_, bucket)| bucket.has_orders() && !bucket.state.snapshots.is_empty())
    {
        let kept = cluster.kept_snapshots(*id);
        if collected.get(id) == Some(&kept) {
            continue;
        }
        match snapshot::collect_garbage(remote, *id, &kept).await {
            // Without a kept snapshot's manifest, nothing is known to be unused.
            Err(error) if error.code != ErrorCode::Damaged => return Err(error),
            _ => collected.insert(*id, kept),
        };
    }
    Ok(())
}

async fn elect_by_logs(quorum: &Quorum, epoch: CoordinatorEpoch) -> Result<()> {
    let cluster = quorum.state();
    if !cluster.buckets.values().any(|bucket| bucket.awaits_logs()) {
        return Ok(());
    }
    // Each choice waits for the replicas that it needs.
    let (survey, _) = survey(&cluster, epoch, Damage::Mention).await;
    match logs::safe_choices(&cluster, &survey) {
        Some(choices) => quorum.propose(choices).await.map(drop),
        None => Ok(()),
    }
}
