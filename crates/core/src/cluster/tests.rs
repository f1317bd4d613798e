//! Elections, moves and health counts, as tables of cases. States read leader / standby / ISR.

mod healing;

use std::collections::HashMap;
use std::sync::Arc;

use super::health::{Health, HealthStatus, ServerHealth};
use super::logs::{LogReport, LogState, forced_choice, safe_choice};
use super::planner::Situation;
use super::*;
use crate::model::ErrorCode::{self, *};
use crate::model::{
    BucketEpoch, BucketId, BucketState, CoordinatorEpoch, FormatLevel, LeaderEpoch, NodeId, ReplicaReport,
    ReplicaStatus, SessionId, SnapshotRef, Table, TableOptions,
};

struct Scene {
    cluster: ClusterState,
    id: BucketId,
}

fn digits(servers: impl IntoIterator<Item = NodeId>) -> String {
    servers.into_iter().map(|id| id.to_string()).collect()
}

fn servers(digits: &str) -> Vec<NodeId> {
    digits.chars().filter_map(|digit| digit.to_digit(10)).collect()
}

fn policy(timeout: std::time::Duration, replace_after: Option<std::time::Duration>) -> Policy {
    Policy {
        session_timeout: timeout,
        leaders_return: false,
        moves_at_once: 1,
        offline_retry: timeout,
        replace_after,
        fills_new_servers: true,
    }
}

fn usual() -> Policy {
    let minute = std::time::Duration::from_secs(60);
    Policy { leaders_return: true, moves_at_once: 2, ..policy(minute, Some(minute)) }
}

fn intact(order: &BucketState, last_epoch: u64, end: u64) -> LogReport {
    LogReport {
        state: order.clone(),
        log: LogState::Intact { last_epoch: Some(LeaderEpoch(last_epoch)), end, high_watermark: 0 },
    }
}

impl Scene {
    /// Gives the order that the servers had.
    fn restore(&mut self) -> BucketState {
        let order = self.bucket().state.clone();
        self.cluster = self.cluster.clone().restored(1, false, HashMap::new());
        (1..=3).for_each(|id| self.register(id, |_| {}));
        order
    }

    fn empty(server_count: NodeId) -> Self {
        let mut scene =
            Self { cluster: ClusterState::new("c".into()), id: BucketId { table: 0, partition: 0, bucket: 0 } };
        (1..=server_count).for_each(|id| scene.register(id, |_| {}));
        scene
    }

    /// One bucket on [1, 2, 3], in a state such as `1/2/123`.
    fn new(state: &str) -> Self {
        let mut scene = Self::empty(3);
        scene.create(1, 3);
        let parts: Vec<_> = state.split('/').map(servers).collect();
        let bucket = scene.bucket_mut();
        (bucket.state.standby, bucket.state.isr) = (parts[1].first().copied(), parts[2].clone());
        bucket.state.eligible = parts.get(3).cloned().unwrap_or_default();
        assert_eq!(parts[0], [1]);
        scene
    }

    fn create(&mut self, buckets: u32, replicas: u32) {
        let options = [(TableOptions::REPLICATION_FACTOR, &*replicas.to_string())];
        let mut descriptor = Table::example("id INT", &["id"], &options).unwrap().descriptor;
        descriptor.bucket_count = buckets;
        self.run(Command::CreateTable { path: "t".parse().unwrap(), descriptor, if_not_exists: false, now_ms: 0 });
        self.id = *self.cluster.buckets.keys().next().unwrap();
    }

    fn run(&mut self, command: Command) -> Outcome {
        self.cluster.apply(command).unwrap()
    }

    fn alter(&mut self, key: &str, value: &str) {
        let options = crate::model::Edits { set: [(key.into(), value.into())].into(), reset: Vec::new() };
        let change = crate::model::TableChange { options, ..Default::default() };
        self.run(Command::AlterTable { path: "t".parse().unwrap(), change, now_ms: 0 });
    }

    fn register(&mut self, server: NodeId, edit: impl FnOnce(&mut Registration)) {
        let mut registration = Registration { server, format_version: FormatLevel::NEWEST, ..Default::default() };
        edit(&mut registration);
        self.run(Command::Register(registration));
    }

    fn member(&self, id: NodeId) -> (NodeId, SessionId) {
        (id, self.cluster.session(id).unwrap_or_default())
    }

    fn kill(&mut self, ids: &str) {
        self.run(Command::EndSessions(servers(ids).into_iter().map(|id| self.member(id)).collect()));
    }

    fn shut_down(&mut self, server: NodeId) {
        self.run(Command::BeginShutdown { server, session: self.member(server).1 });
    }

    fn bucket(&self) -> &Bucket {
        &self.cluster.buckets[&self.id]
    }

    fn bucket_mut(&mut self) -> &mut Bucket {
        Arc::make_mut(self.cluster.buckets.get_mut(&self.id).unwrap())
    }

    fn order(&mut self, command: BucketCommand) {
        self.run(Command::Buckets(vec![(self.id, self.bucket().state.bucket_epoch, command)]));
    }

    fn adjust(&mut self, isr: &str, edit: impl FnOnce(&mut IsrProposal)) -> Option<ErrorCode> {
        let (state, members) = (&self.bucket().state, servers(isr).into_iter().map(|id| self.member(id)).collect());
        let mut proposal = IsrProposal {
            bucket: self.id,
            leader_epoch: state.leader_epoch,
            bucket_epoch: state.bucket_epoch,
            members,
        };
        edit(&mut proposal);
        let (leader, session) = self.member(state.leader.unwrap());
        match self.run(Command::AdjustIsr {
            leader,
            session,
            coordinator_epoch: CoordinatorEpoch(0),
            proposals: vec![proposal],
        }) {
            Outcome::Each(mut results) => results.remove(0).err().map(|error| error.code),
            other => panic!("{other:?}"),
        }
    }

    /// What obedient servers would report.
    fn reports(&self) -> Reports {
        let mut reports = Reports::default();
        reports
            .0
            .extend(self.cluster.servers.values().filter_map(|server| Some((server.session?, Default::default()))));
        for (id, bucket) in &self.cluster.buckets {
            let state = &bucket.state;
            for (server, status) in
                [(state.leader, ReplicaStatus::Leading), (state.standby, ReplicaStatus::StandbyReady)]
            {
                let Some(session) = server.and_then(|server| self.cluster.session(server)) else { continue };
                let report = ReplicaReport { leader_epoch: state.leader_epoch, status, ..Default::default() };
                reports.0.entry(session).or_default().replicas.insert(*id, report);
            }
        }
        reports
    }

    /// Runs the planner to the end. With `catch_up`, every live replica gets in sync meanwhile.
    fn converge(&mut self, catch_up: bool) {
        for _ in 0..1000 {
            let first = self.id;
            for (id, bucket) in self.cluster.buckets.clone().into_iter().filter(|_| catch_up) {
                let live = bucket.state.replicas.iter().copied().filter(|id| self.cluster.session(*id).is_some());
                self.id = id;
                assert_eq!(self.adjust(&digits(live), |_| {}), None);
            }
            self.id = first;
            let (cluster, reports) = (&self.cluster, &self.reports());
            let plan =
                Situation { cluster, reports, stepped_down: &|_| true, may_retry: &|_, _| false, policy: usual() }
                    .plan();
            if plan.is_empty() {
                return;
            }
            self.run(Command::Buckets(plan));
        }
        panic!("the planner never rests");
    }

    fn shown(&self) -> String {
        let state = &self.bucket().state;
        let mut isr = state.isr.clone();
        isr.sort();
        let shown = [digits(state.leader), digits(state.standby), digits(isr)]
            .map(|s| if s.is_empty() { "-".into() } else { s });
        format!(
            "{}{}",
            shown.join("/"),
            if state.eligible.is_empty() { String::new() } else { format!("/{}", digits(state.eligible.clone())) }
        )
    }

    fn counts(&self, position: impl Fn(&[NodeId]) -> &[NodeId]) -> Vec<usize> {
        let count =
            |id| self.cluster.buckets.values().filter(|bucket| position(&bucket.state.replicas).contains(id)).count();
        self.cluster.servers.keys().map(count).collect()
    }
}

#[test]
fn a_new_bucket_is_led_by_its_first_live_replica() {
    for (dead, expected) in [("", "1/2/123"), ("12", "3/-/3"), ("123", "-/-/-")] {
        let mut scene = Scene::new("1/2/123");
        scene.kill(dead);
        *scene.bucket_mut() = Bucket::new(vec![1, 2, 3], 0);
        scene.cluster.change(scene.id, |_, _| Ok(())).unwrap();
        assert_eq!(scene.shown(), expected);
        if dead == "123" {
            scene.register(2, |_| {});
            assert_eq!(scene.shown(), "2/-/2");
        }
        assert_eq!((scene.bucket().state.leader_epoch.0, scene.bucket().state.bucket_epoch.0), (0, 0));
    }
}

#[test]
fn elections_follow_the_table() {
    type Event = fn(&mut Scene);
    let adjust = |scene: &mut Scene, isr| assert_eq!(scene.adjust(isr, |_| {}), None);
    let cases: [(&str, Event, &str, u64); 11] = [
        ("1/3/123", |s| s.kill("1"), "3/2/23", 1),
        ("1/3/123", |s| (s.shut_down(1), s.converge(false)).0, "3/2/23", 1),
        ("1/2/123", |s| s.kill("12"), "3/-/3/12", 1),
        ("1/2/123", |s| (s.alter(TableOptions::STANDBY, "false"), s.kill("1")).0, "2/-/23", 1),
        ("1/2/123", |s| s.alter(TableOptions::STANDBY, "false"), "1/-/123", 0),
        ("1/-/1", |s| s.kill("1"), "-/-/1", 1),
        ("1/-/1", |s| (s.kill("1"), s.register(1, |_| {})).0, "1/-/1", 2),
        ("1/-/1/2", |s| s.kill("1"), "2/-/2/1", 1),
        ("1/-/1", |s| (s.shut_down(1), s.converge(false)).0, "1/-/1", 0),
        ("1/2/123", |s| (s.order(BucketCommand::Move { target: vec![3, 1, 2] }), s.converge(false)).0, "3/1/123", 1),
        ("1/2/123", |s| s.register(1, |_| {}), "2/3/23", 1),
    ];
    for (before, event, after, leader_epoch) in cases {
        let mut scene = Scene::new(before);
        event(&mut scene);
        assert_eq!((&*scene.shown(), scene.bucket().state.leader_epoch.0), (after, leader_epoch), "from {before}");
    }
    for (before, isr, after) in [
        ("1/2/123", "13", "1/3/13"),
        ("1/-/1", "13", "1/3/13"),
        ("1/3/13", "123", "1/3/123"),
        ("1/2/123", "1", "1/-/1/23"),
    ] {
        let mut scene = Scene::new(before);
        adjust(&mut scene, isr);
        let state = &scene.bucket().state;
        assert_eq!((&*scene.shown(), state.leader_epoch.0, state.bucket_epoch.0), (after, 0, 1));
    }
}

#[test]
fn nobody_is_elected_until_the_leader_confirms_stepping_down() {
    let mut scene = Scene::new("1/2/123");
    scene.shut_down(1);
    assert_eq!((&*scene.shown(), scene.bucket().state.step_down), ("1/2/123", true));
    scene.kill("23");
    assert_eq!((&*scene.shown(), scene.bucket().state.step_down), ("1/-/1/23", false));
}

#[test]
fn isr_proposals_are_fenced() {
    type Edit = fn(&mut IsrProposal);
    let cases: [(&str, Edit, ErrorCode); 8] = [
        ("23", |p| p.bucket.bucket = 9, UnknownTableOrBucket),
        ("23", |p| p.leader_epoch.0 += 1, InvalidCoordinator),
        ("23", |p| p.bucket_epoch = p.bucket_epoch.next(), InvalidCoordinator),
        ("23", |p| p.leader_epoch.0 -= 1, FencedLeaderEpoch),
        ("234", |_| {}, FencedLeaderEpoch),
        ("23", |p| p.bucket_epoch.0 -= 1, InvalidUpdateVersion),
        ("3", |_| {}, IneligibleReplica),
        ("123", |_| {}, IneligibleReplica),
    ];
    for (isr, edit, expected) in cases {
        let mut scene = Scene::new("1/2/123");
        scene.kill("1");
        let before = scene.bucket().clone();
        assert_eq!(scene.adjust(isr, edit), Some(expected));
        assert_eq!(*scene.bucket(), before);
    }
}

#[test]
fn a_late_proposal_cannot_add_a_replica_whose_disk_was_wiped() {
    let mut scene = Scene::new("1/3/13");
    let old_session = scene.member(2).1;
    scene.kill("2");
    scene.register(2, |registration| registration.directory_id = "new".into());
    assert_eq!(scene.adjust("123", |proposal| proposal.members[1].1 = old_session), Some(IneligibleReplica));
    scene.kill("13");
    assert_eq!(scene.bucket().state.leader, None);
    scene.register(1, |registration| registration.directory_id = "new".into());
    assert_eq!(scene.shown(), "-/-/-/3", "a new disk leaves even as the last member");
}

#[test]
fn a_registration_that_was_held_up_ends_no_session() {
    let mut scene = Scene::empty(0);
    scene.register(1, |registration| registration.attempt = 7);
    let session = scene.member(1);
    for attempt in [6, 7] {
        let late = Command::Register(Registration {
            server: 1,
            format_version: FormatLevel::NEWEST,
            attempt,
            ..Default::default()
        });
        assert_eq!(scene.cluster.apply(late).unwrap_err().code, DuplicateServer);
    }
    assert_eq!(scene.member(1), session);
    scene.register(1, |registration| registration.attempt = 8);
    assert_ne!(scene.member(1), session);
    // After a restart with the clock set back.
    scene.kill("1");
    scene.register(1, |registration| registration.attempt = 2);
}

#[test]
fn after_lossy_crashes_the_best_log_of_the_last_members_leads() {
    let mut scene = Scene::new("1/-/1/2");
    scene.kill("12");
    scene.register(1, |registration| registration.may_have_lost_writes = true);
    assert_eq!((&*scene.shown(), scene.bucket().awaits_logs()), ("-/-/-/2", false));
    scene.register(2, |registration| registration.may_have_lost_writes = true);
    assert!(scene.bucket().awaits_logs());
    let report = |epoch, end| intact(&Default::default(), epoch, end);
    assert_eq!(safe_choice(scene.bucket(), &[(1, report(1, 9)), (3, report(1, 9))].into()), None);
    scene.order(safe_choice(scene.bucket(), &[(1, report(1, 9)), (2, report(2, 5))].into()).unwrap());
    assert_eq!(scene.shown(), "2/-/2");
}

#[test]
fn after_a_restore_a_deposed_leaders_newer_batch_does_not_beat_a_committed_one() {
    let mut scene = Scene::new("1/3/13");
    scene.bucket_mut().state.forced_epoch = Some(LeaderEpoch(0));
    let newest = BucketState { leader_epoch: LeaderEpoch(3), bucket_epoch: BucketEpoch(9), ..scene.restore() };
    let deposed = BucketState {
        leader: Some(2),
        isr: vec![2, 3],
        leader_epoch: LeaderEpoch(2),
        bucket_epoch: BucketEpoch(5),
        ..newest.clone()
    };
    let mut reports = [(1, intact(&newest, 1, 6)), (2, intact(&deposed, 2, 6)), (3, intact(&newest, 1, 6))].into();
    let forced = forced_choice(&scene.cluster, scene.id, &reports, Default::default()).unwrap().0;
    assert!(matches!(forced, BucketCommand::Appoint { leader: 1, .. }), "{forced:?}");
    let choice = safe_choice(scene.bucket(), &reports).unwrap();
    reports.insert(
        2,
        LogReport {
            log: LogState::Intact { last_epoch: Some(LeaderEpoch(1)), end: 7, high_watermark: 7 },
            state: deposed,
        },
    );
    assert_eq!(safe_choice(scene.bucket(), &reports), None, "the in-sync logs have lost a committed record");
    let forced = forced_choice(&scene.cluster, scene.id, &reports, Default::default()).unwrap().0;
    assert!(matches!(forced, BucketCommand::Appoint { leader: 2, .. }), "{forced:?}");
    scene.order(choice);
    assert_eq!((&*scene.shown(), scene.bucket().state.forced_epoch), ("1/-/1", Some(LeaderEpoch(0))));
}

#[test]
fn after_a_restore_a_removed_replica_neither_names_the_assignment_nor_is_ignored() {
    let mut scene = Scene::new("1/2/123");
    let old = scene.restore();
    let new = BucketState { replicas: vec![1, 2], isr: vec![1, 2], bucket_epoch: BucketEpoch(4), ..old.clone() };
    let removed =
        |bucket_epoch| LogReport { state: BucketState { bucket_epoch, ..old.clone() }, log: LogState::Deleted };
    let reports = |removal| [(1, intact(&new, 0, 5)), (2, intact(&new, 0, 5)), (3, removed(removal))].into();
    assert_eq!(
        safe_choice(scene.bucket(), &reports(BucketEpoch(5))),
        None,
        "its removal shows that there is a later order"
    );
    scene.order(safe_choice(scene.bucket(), &reports(BucketEpoch(4))).unwrap());
    assert_eq!((&*scene.shown(), &*digits(scene.bucket().state.replicas.clone())), ("1/-/1", "12"));
}

#[test]
fn a_damaged_log_is_elected_only_if_more_of_it_is_left_and_only_from_the_second_level_on() {
    let mut scene = Scene::new("1/-/1");
    let choose = |scene: &Scene, lost: std::ops::Range<u64>| {
        let state = scene.bucket().state.clone();
        let remains =
            crate::model::Remains { last_epoch: Some(LeaderEpoch(5)), end: 110, lost: std::iter::once(lost).collect() };
        let reports = [(2, intact(&state, 4, 100)), (1, LogReport { state, log: LogState::Damaged(remains) })].into();
        forced_choice(&scene.cluster, scene.id, &reports, Default::default())
            .map_or_else(|error| error.message, |(_, outcome)| outcome)
    };
    assert!(choose(&scene, 0..90).contains("server 2 leads"));
    assert!(choose(&scene, 3..5).contains("server 1 leads from its log; offsets 3 to 4 cannot be read"));
    scene.cluster.format_level = FormatLevel::FIRST;
    assert!(choose(&scene, 3..5).contains("needs format level 2"));
}

#[test]
fn orders_carry_the_epoch_of_the_last_forced_election_from_the_second_level_on() {
    let mut scene = Scene::new("1/2/123");
    let epochs =
        |scene: &Scene| (scene.bucket().state.leader_epoch.0, scene.bucket().state.forced_epoch.map(|epoch| epoch.0));
    scene.cluster.format_level = FormatLevel::FIRST;
    scene.kill("1");
    assert_eq!(epochs(&scene), (1, None));
    scene.run(Command::RaiseFormatLevel { level: FormatLevel::SECOND, now_ms: 0 });
    scene.kill("23");
    assert_eq!(epochs(&scene), (2, Some(1)), "any earlier election may have been forced");
    scene.register(1, |_| {});
    scene.order(forced_choice(&scene.cluster, scene.id, &Default::default(), Default::default()).unwrap().0);
    assert_eq!((epochs(&scene), scene.bucket().state.accept_loss), ((3, Some(3)), true));
    assert_eq!(scene.adjust("1", |_| {}), None);
    scene.register(1, |_| {});
    assert_eq!((epochs(&scene), scene.bucket().state.accept_loss), ((5, Some(3)), false));
}

#[test]
fn snapshot_commits_are_fenced_and_two_are_kept() {
    let mut scene = Scene::new("1/2/123");
    let mut commit = |id, leader_epoch, base| {
        let snapshot = SnapshotRef { id, leader_epoch, ..Default::default() };
        scene.cluster.apply(Command::CommitSnapshot { bucket: scene.id, snapshot, base }).err().map(|error| error.code)
    };
    assert_eq!(
        [
            commit(1, LeaderEpoch(0), None),
            commit(2, LeaderEpoch(0), Some(1)),
            commit(2, LeaderEpoch(0), Some(1)),
            commit(4, LeaderEpoch(0), Some(2))
        ],
        [None; 4]
    );
    assert_eq!([commit(3, LeaderEpoch(0), None), commit(5, LeaderEpoch(0), Some(1))], [Some(InvalidUpdateVersion); 2]);
    assert_eq!(commit(5, LeaderEpoch(1), None), Some(FencedLeaderEpoch));
    assert_eq!(Vec::from_iter(scene.bucket().state.snapshots.iter().map(|s| s.id)), [2, 4]);
}

#[test]
fn replicas_spread_over_racks_and_leaders_over_servers() {
    let mut scene = Scene::empty(0);
    for (id, rack) in (1..).zip(["a", "a", "b", "b", "c", "c"]) {
        scene.register(id, |registration| registration.rack = rack.into());
    }
    scene.create(12, 3);
    assert_eq!((scene.counts(|all| all), scene.counts(|all| &all[..1])), (vec![6; 6], vec![2; 6]));
    for bucket in scene.cluster.buckets.values() {
        let racks: std::collections::HashSet<_> = bucket.state.replicas.iter().map(|id| id.div_ceil(2)).collect();
        assert_eq!(racks.len(), 3);
    }
}

#[test]
fn drains_rebalances_and_replica_counts_converge() {
    let mut scene = Scene::empty(3);
    scene.create(12, 3);
    let refusal = scene.cluster.apply(Command::Drain { server: 1, cancel: false }).unwrap_err();
    assert_eq!(refusal.code, InvalidReplicationFactor);
    scene.register(4, |_| {});
    scene.run(Command::Rebalance { on: true });
    scene.converge(true);
    assert_eq!((scene.counts(|all| all), scene.counts(|all| &all[..1])), (vec![9; 4], vec![3; 4]));
    scene.run(Command::Rebalance { on: false });

    scene.run(Command::Drain { server: 1, cancel: false });
    scene.converge(false);
    assert_eq!(scene.cluster.buckets.values().filter(|bucket| bucket.target.is_some()).count(), 2, "it is throttled");
    scene.run(Command::Drain { server: 1, cancel: true });
    assert_eq!(scene.counts(|all| all), [9; 4]);
    scene.run(Command::Drain { server: 1, cancel: false });
    scene.converge(true);
    assert_eq!(scene.counts(|all| all), [0, 12, 12, 12]);

    scene.alter(TableOptions::REPLICATION_FACTOR, "1");
    scene.converge(true);
    assert_eq!(scene.counts(|all| all).iter().sum::<usize>(), 12);
    assert!(scene.cluster.buckets.values().all(|bucket| bucket.state.leader == Some(bucket.state.replicas[0])));
}

#[test]
fn a_restore_raises_every_epoch_and_spares_what_it_does_not_know() {
    let mut scene = Scene::new("1/2/123");
    let (later, dropped) = (BucketId { table: scene.id.table + 5, ..scene.id }, BucketId { table: 1, ..scene.id });
    scene.restore();
    assert_eq!((&*scene.shown(), scene.bucket().state.leader_epoch.0), ("-/-/-", 1 << 32));
    assert!(scene.member(1).1 > SessionId(1 << 32));
    assert_eq!([later, dropped].map(|id| scene.cluster.was_dropped(id)), [false, true]);
}

#[test]
fn health_counters_follow_the_table() {
    let counted = |scene: &Scene, reports: &Reports| {
        let health = Health::of_cluster(&scene.cluster, reports, usual());
        assert_eq!(health.servers.values().all(|server| server.green), health.status() == HealthStatus::Green);
        assert_eq!(health.reasons.is_empty(), health.status() == HealthStatus::Green);
        let server = |s: &ServerHealth| {
            digits([
                s.num_replicas,
                s.in_sync_replicas,
                s.num_leader_replicas,
                s.active_leader_replicas,
                s.leaderless_replicas,
            ])
        };
        let totals = digits([health.replicas, health.in_sync_replicas, health.leaders, health.active_leaders]);
        format!("{totals} {:?} {}", health.status(), Vec::from_iter(health.servers.values().map(server)).join(" "))
    };
    let mut scene = Scene::empty(3);
    scene.kill("3");
    assert_eq!(counted(&scene, &scene.reports()), "0000 Green 00000 00000");

    let mut scene = Scene::new("1/2/123");
    let confirmed = scene.reports();
    assert_eq!(counted(&scene, &confirmed), "3311 Green 11110 11000 11000");
    assert_eq!(counted(&scene, &Reports::default()), "3310 Red 11100 11000 11000");
    scene.kill("3");
    assert_eq!(counted(&scene, &confirmed), "3211 Yellow 11110 11000 10000", "an ISR change never unconfirms");
    scene.kill("2");
    assert_eq!(counted(&scene, &confirmed), "3111 Red 11110 10000 10000", "it refuses writes");
    scene.bucket_mut().state.leader_epoch.0 += 1;
    assert_eq!(counted(&scene, &confirmed), "3110 Red 11100 10000 10000", "a confirmation is for one epoch");

    let mut scene = Scene::new("1/-/1");
    scene.kill("1");
    assert_eq!(counted(&scene, &scene.reports()), "3110 Red 11001 10001 10001");
    *scene.bucket_mut() = Bucket::new(vec![1, 2, 3], 0);
    assert_eq!(counted(&scene, &scene.reports()), "3010 Red 10001 10001 10001");
}

#[test]
fn a_heartbeat_that_was_overtaken_changes_no_report() {
    use ReplicaStatus::{Damaged, Following};
    let (scene, now, second) = (Scene::new("1/2/123"), std::time::Instant::now(), std::time::Duration::from_secs(1));
    let policy = policy(second, None);
    // Release 0.1 numbers none.
    for (numbers, expected) in [([2, 1], Following), ([1, 2], Damaged), ([0, 0], Damaged)] {
        let (mut office, session) = (Office::take(&scene.cluster, policy, now), scene.cluster.session(3).unwrap());
        for (number, status) in numbers.into_iter().zip([Following, Damaged]) {
            let news = News {
                replicas: vec![(scene.id, ReplicaReport { status, ..Default::default() })],
                ..Default::default()
            };
            let heartbeat = Heartbeat { server: 3, session, number, wanted_lease: None, time_ms: None, news };
            office.on_heartbeat(&scene.cluster, heartbeat, now).unwrap();
        }
        assert_eq!(office.reports().of(&scene.cluster, 3, scene.id).unwrap().status, expected, "{numbers:?}");
    }
}

#[test]
fn a_restore_has_the_bucket_tiered_again() {
    let mut scene = Scene::new("1/2/123");
    scene.bucket_mut().state.lifecycle.tiered_offset = 9;
    scene.restore();
    let lifecycle = scene.bucket().state.lifecycle;
    assert_eq!((lifecycle.tiered_offset, lifecycle.retier != BucketEpoch::ZERO), (0, true));
}

#[test]
fn the_catalogue_has_room_for_64_mebibytes() {
    let mut scene = Scene::empty(1);
    let table = |number: u32, comment_bytes| {
        let mut descriptor = Table::example("id INT", &["id"], &[]).unwrap().descriptor;
        descriptor.comment = "x".repeat(comment_bytes);
        Table::new(0, format!("t{number}").parse().unwrap(), 1, descriptor).unwrap()
    };
    for number in 0..70 {
        let Table { path, descriptor, .. } = table(number, 1_000_000);
        assert_eq!(scene.cluster.check_room_for(&table(number, 1_000_000)).is_ok(), number < 67, "{number}");
        scene.run(Command::CreateTable { path, descriptor, if_not_exists: false, now_ms: 0 });
    }
    assert_eq!(scene.cluster.check_room_for(&table(0, 1_001_000)).unwrap_err().code, TooLarge);
    assert!(scene.cluster.check_room_for(&table(0, 10)).is_ok());
}

#[test]
fn a_link_looks_only_at_what_has_changed_and_sends_large_tables_apart() {
    let (mut scene, mut orders) = (Scene::empty(1), orders::Orders::new(1));
    let create = |scene: &mut Scene, number: usize, comment_bytes| {
        let mut descriptor = Table::example("id INT", &["id"], &[]).unwrap().descriptor;
        descriptor.comment = "x".repeat(comment_bytes);
        let path = format!("t{number}").parse().unwrap();
        scene.cluster.apply(Command::CreateTable { path, descriptor, if_not_exists: false, now_ms: 0 }).unwrap();
    };
    let sizes = |calls: Vec<orders::Call>| {
        let size = |call| match call {
            orders::Call::Order(orders) | orders::Call::StepDown(orders) => orders.len() as i32,
            orders::Call::Stop(stops) => -(stops.len() as i32),
        };
        Vec::from_iter(calls.into_iter().map(size))
    };
    (0..2000).for_each(|number| create(&mut scene, number, 0));
    assert_eq!(sizes(orders.due(&scene.cluster)), [512, 512, 512, 464]);
    for number in (0..2000).step_by(7) {
        let before = scene.cluster.clone();
        scene
            .cluster
            .apply(Command::PurgeTable { path: format!("t{number}").parse().unwrap(), if_exists: false })
            .unwrap();
        create(&mut scene, number, 0);
        let changed =
            differences(&before.buckets, &scene.cluster.buckets).map(|(_, old, new)| (old.is_some(), new.is_some()));
        assert_eq!(Vec::from_iter(changed), [(true, false), (false, true)]);
        assert_eq!(sizes(orders.due(&scene.cluster)), [1, -1]);
    }
    (2000..2005).for_each(|number| create(&mut scene, number, 1_000_000));
    assert_eq!(sizes(orders.due(&scene.cluster)), [2, 2, 1]);
}

#[test]
fn a_lake_that_is_copied_again_holds_on_to_all_changes_but_those_that_are_gone() {
    let mut scene = Scene::new("1/2/123");
    scene.alter(TableOptions::LAKE, "true");
    let lifecycle = &mut scene.bucket_mut().state.lifecycle;
    (lifecycle.archive, lifecycle.retier) =
        (Some(crate::model::Archive { end: 29, ..Default::default() }), BucketEpoch(1));
    let mut expire = |start| {
        let (era, time_before_start_ms) = Default::default();
        let expiration = archives::Expiration { era, start, time_before_start_ms, kept_from: start, held_from: 4 };
        scene.cluster.apply(Command::ExpireLog(scene.id, expiration)).is_ok()
    };
    assert_eq!([5, 4].map(&mut expire), [false, true]);
}

#[test]
fn a_handover_ends_although_an_older_order_is_confirmed_last() {
    let (mut scene, now) = (Scene::new("1/2/123"), std::time::Instant::now());
    let before = scene.bucket().state.bucket_epoch;
    for command in [BucketCommand::PrepareHandover { successor: 2 }, BucketCommand::StepDown] {
        scene.run(Command::Buckets(vec![(scene.id, scene.bucket().state.bucket_epoch, command)]));
    }
    let (present, mut office) = (scene.bucket().state.bucket_epoch, Office::take(&scene.cluster, usual(), now));
    office.on_stepped_down(vec![(scene.id, present)]);
    office.on_stepped_down(vec![(scene.id, before)]);
    let planned = office.plan(&scene.cluster, now).expect("the handover is completed");
    scene.run(planned);
    assert_eq!(scene.bucket().state.leader, Some(2));
}
