//! Three coordinators, four servers and MinIO under a seeded series of faults, while clients
//! record what they are told. `docs/testing.md` describes it.

mod checks;
mod clients;
mod history;
mod hogs;
mod nemesis;
#[cfg(feature = "sabotage")]
mod sabotage;

use std::fmt::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use clients::{Kind, Subject};
use history::Action;
use nemesis::{Fault, SERVERS};
use rand::prelude::*;
use tokio::task::JoinSet;

use crate::support::*;

const SETTINGS: &[&str] = &[
    "leader.auto-return=true",
    "server.replace-after=1s",
    "scrub.interval=10s",
    "snapshot.interval=2s",
    "log.segment-size=4KiB",
    "log.upload-interval=1s",
    "replica.lag-limit=2s",
    "replica.offline-retry=2s",
    "disk.hang-timeout=2s",
    "metadata.backup-interval=5s",
    "controller.quorum.snapshot-entries=100",
    "lake.snapshot-grace=30s",
];

struct Run {
    clients: JoinSet<()>,
    subjects: Vec<Arc<Subject>>,
    cluster: Cluster,
    began: Instant,
    _minio: Minio,
}

impl Run {
    async fn start(kinds: &[Kind], without: Option<&str>, random: &mut StdRng) -> Self {
        let (mut cluster, _minio) = Cluster::empty(true, SETTINGS).refusing_for_the_dead().with_s3();
        cluster.node_env.extend(without.map(|safeguard| ("SABOTAGE", safeguard.into())));
        let (cluster, began) = (cluster.with_nodes(3, SERVERS), Instant::now());
        let (mut subjects, mut clients) = (Vec::new(), JoinSet::new());
        for kind in kinds {
            subjects.push(Subject::create(&cluster, *kind, began).await);
        }
        cluster.wait_green();
        for subject in &subjects {
            subject.start_clients(&cluster, random, &mut clients).await;
        }
        Self { clients, subjects, cluster, began, _minio }
    }

    /// Begins each fault and lets it last its time, and then ends them all.
    async fn inflict(&mut self, faults: &[(Fault, Duration)]) {
        println!("{:.1?}: {faults:.1?}", self.began.elapsed());
        for (fault, time) in faults {
            fault.begin(&mut self.cluster);
            tokio::time::sleep(*time).await;
        }
        self.heal(&Vec::from_iter(faults.iter().map(|(fault, _)| *fault)));
    }

    fn heal(&mut self, faults: &[Fault]) {
        assert_eq!(nemesis::heal(faults, &mut self.cluster), [0; 0], "nodes died of their own accord");
    }

    /// Until every table has taken this many writes that began after now.
    fn wait_for_writes(&self, count: usize) {
        let now = self.began.elapsed();
        for subject in &self.subjects {
            wait_until(&format!("{} to take writes", subject.name), || subject.history.writes_since(now) >= count);
        }
    }

    fn assert_no_refusals(&self) {
        for subject in &self.subjects {
            assert_eq!(*subject.refusals.lock().unwrap(), [], "{}", subject.name);
        }
    }

    /// What is known to be wrong while the clients still run.
    fn violation(&self) -> Option<String> {
        let unexplained = self.subjects.iter().find_map(|subject| {
            let (key, calls) = subject.history.first_unexplained()?;
            Some(calls.iter().fold(format!("key {key} of {} is not linearizable:", subject.name), |mut text, call| {
                write!(text, "\n  {call:?}").unwrap();
                text
            }))
        });
        unexplained.or_else(|| checks::first_fork(&self.cluster))
    }

    async fn finish(mut self) {
        self.cluster.wait_green();
        self.wait_for_writes(5);
        assert!(self.clients.try_join_next().is_none(), "a client has failed");
        self.clients.shutdown().await;
        self.assert_no_refusals();
        self.cluster.cli("table alter trimmed --option table.log.ttl=1d").ok();
        // Writes that were on their way still land, and a restart ends that.
        for id in 1..=SERVERS {
            self.cluster.node(id).terminate().start();
            self.cluster.wait_green();
        }
        for subject in &self.subjects {
            checks::check_at_rest(&self.cluster, subject).await;
            let calls = Vec::from_iter(subject.history.calls().into_values().flatten());
            let reads = calls.iter().filter(|call| matches!(call.action, Action::Read(_))).count();
            let unknown = calls.iter().filter(|call| call.ended.is_none()).count();
            let acknowledged = calls.len() - reads - unknown;
            println!(
                "{}: {acknowledged} writes acknowledged, {unknown} of unknown outcome, {reads} reads",
                subject.name
            );
        }
        self.cluster.wait_for_equal_logs();
        self.violation().inspect(|violation| panic!("{violation}"));
        let logged = |text| self.cluster.nodes.values().map(|node| node.output().matches(text).count()).sum::<usize>();
        println!("{} servers replaced, {} rebalances", logged("is being replaced"), logged("gets its share"));
        assert_eq!(logged("the background check has found damage"), 0, "no fault rots a file");
    }
}

/// Every kind of fault comes once in each round. There is one round, and more until `FAULTS_DURATION` has passed.
#[tokio::test(flavor = "multi_thread")]
async fn promises_hold_under_random_faults() {
    let _turn = heavy_turn();
    let seed = std::env::var("FAULTS_SEED").map_or(1, |seed| seed.parse().expect("FAULTS_SEED is a number"));
    let duration = std::env::var("FAULTS_DURATION").map_or(Ok(Duration::ZERO), |time| humantime::parse_duration(&time));
    let (duration, mut random) = (duration.expect("FAULTS_DURATION is like 30m"), StdRng::seed_from_u64(seed));
    println!("FAULTS_SEED={seed}");
    let without = std::env::var("FAULTS_WITHOUT").ok().filter(|safeguard| !safeguard.is_empty());
    let kinds = [Kind::Sums, Kind::Registers, Kind::Swaps, Kind::Trimmed, Kind::Expired];
    let mut run = Run::start(&kinds, without.as_deref(), &mut random).await;
    hogs::start(&run.cluster, &mut random, &mut run.clients).await;
    let (mut deck, mut count) = (Vec::new(), 0);
    while count < nemesis::KINDS || run.began.elapsed() < duration {
        if deck.is_empty() {
            deck.extend(0..nemesis::KINDS);
            deck.shuffle(&mut random);
        }
        let kinds = deck.split_off(deck.len().saturating_sub(random.random_range(1..=3)));
        // Some end before a session lapses, and some after.
        let draw = |kind| (Fault::draw(kind, &mut random), Duration::from_millis(random.random_range(200..6000)));
        let faults = Vec::from_iter(kinds.into_iter().map(draw));
        // No promise covers a second lost disk before the first has been refilled.
        if faults.iter().any(|(fault, _)| matches!(fault, Fault::Wipe(_))) || random.random_bool(0.5) {
            run.cluster.wait_green();
        }
        if random.random_bool(0.8) {
            run.wait_for_writes(5);
        }
        run.inflict(&faults).await;
        count += faults.len();
        run.assert_no_refusals();
        // Searching all histories each time is slow, and worth it only where a violation is expected.
        let violation = if without.is_some() { run.violation() } else { checks::first_fork(&run.cluster) };
        violation.inspect(|violation| panic!("{violation}"));
    }
    println!("{count} faults in {:.0?}", run.began.elapsed());
    run.finish().await;
}
