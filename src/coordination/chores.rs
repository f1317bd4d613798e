//! The active coordinator's slow work, each kind in a loop of its own so that none holds up
//! another, or an election.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use tabletd_core::control::Damage;
use tokio::time::sleep;

use super::collection::{Bundles, Segments, collect_snapshots};
use super::control::survey;
use super::{Overview, restoration};
use crate::cluster::{Command, logs};
use crate::model::{CoordinatorEpoch, Result, millis};
use crate::quorum::Quorum;
use crate::runtime::clock;

const PAUSE: Duration = Duration::from_millis(500);
const BACKUP_PAUSE: Duration = Duration::from_millis(250);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(5);

pub async fn run(overview: Overview, epoch: CoordinatorEpoch, backup_interval: Duration, trash_retention: Duration) {
    let (quorum, trash_ms) = (overview.quorum.clone(), millis(trash_retention));
    let in_storage = overview.threads.run(tend_storage(overview.clone(), trash_ms));
    let elections = async {
        loop {
            rest("finishing a quorum change", quorum.finish_change().await, Duration::ZERO).await;
            rest("comparing logs", elect_by_logs(&quorum, epoch).await, PAUSE).await;
        }
    };
    let calendar = async {
        loop {
            rest("following the clock", follow_clock(&quorum, trash_ms).await, PAUSE * 2).await;
        }
    };
    let retirements = super::retirement::run(&quorum);
    let _ = tokio::join!(keep_backed_up(&overview, backup_interval), in_storage, elections, calendar, retirements);
}

async fn tend_storage(overview: Overview, trash_ms: i64) -> Result<()> {
    let (quorum, remote) = (&*overview.quorum, &overview.remote);
    let shared = async {
        let mut bundles = Bundles::default();
        loop {
            rest("deleting dropped data", bundles.collect(quorum, remote).await, PAUSE / 5).await;
        }
    };
    let snapshots = async {
        let mut collected = HashMap::new();
        loop {
            rest("deleting old snapshots", collect_snapshots(&quorum.state(), remote, &mut collected).await, PAUSE * 2)
                .await;
        }
    };
    let logs = async {
        let mut segments = Segments::default();
        loop {
            rest("deleting old changes", segments.collect(quorum, remote, trash_ms).await, PAUSE).await;
        }
    };
    let restorations = async {
        loop {
            rest("restoring a table", restoration::advance(&overview).await, PAUSE / 5).await;
        }
    };
    tokio::join!(shared, snapshots, logs, restorations).0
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

async fn follow_clock(quorum: &Quorum, trash_ms: i64) -> Result<()> {
    let Some(now_ms) = clock::confirmed_ms() else { return Ok(()) };
    let (cluster, mut outcome) = (quorum.state(), Ok(()));
    let partitions =
        cluster.tables_to_advance(now_ms).into_iter().map(|table| Command::AdvancePartitions { table, now_ms });
    let leases = cluster.has_expired_leases(now_ms).then_some(Command::ExpireLeases { now_ms });
    let discards = Some(cluster.due_discards(now_ms, trash_ms)).filter(|due| !due.is_empty()).map(Command::Discard);
    for command in partitions.chain(leases).chain(discards) {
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
