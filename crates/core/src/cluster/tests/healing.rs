//! What the coordinator does, and says, about servers that are gone, new or full.

use super::*;

/// One bucket on [1, 2, 3] among so many servers, of which these have been given up.
fn deserted(server_count: NodeId, lost: &str) -> Scene {
    let mut scene = Scene::new("1/2/123");
    (4..=server_count).for_each(|id| scene.register(id, |_| {}));
    scene.kill(lost);
    servers(lost).into_iter().for_each(|id| _ = scene.run(Command::GiveUp(id)));
    scene
}

#[test]
fn lost_servers_are_replaced_as_far_as_is_possible_and_safe() {
    for (server_count, lost, is_active, target, outlook) in [
        (4, "3", true, Some("124"), "will be rebuilt"),
        (4, "3", false, None, "not active"),
        (3, "3", true, None, "none is spare"),
        (4, "23", true, Some("142"), "will be rebuilt"),
        (5, "23", true, Some("145"), "will be rebuilt"),
        (3, "23", true, None, "Most servers are down"),
        (7, "123", true, None, "start it. To go on"),
    ] {
        let scene = deserted(server_count, lost);
        let reports = if is_active { scene.reports() } else { Reports::default() };
        let moved = planner::wanted_moves(&scene.cluster, &reports, usual(), 9).pop().map(|(_, target)| digits(target));
        assert_eq!(moved.as_deref(), target, "{server_count} servers without {lost}");
        let reasons = Health::of_cluster(&scene.cluster, &reports, usual()).reasons;
        assert!(reasons[0].contains(outlook), "{server_count} servers without {lost}: {reasons:?}");
        let never = Policy { replace_after: None, ..usual() };
        assert_eq!(planner::wanted_moves(&scene.cluster, &reports, never, 9), []);
    }
}

#[test]
fn a_server_that_returns_with_its_disk_before_it_is_replaced_keeps_its_place() {
    for (directory, replicas) in [("", "123"), ("new", "1234")] {
        let mut scene = deserted(4, "3");
        scene.order(BucketCommand::Move { target: servers("124") });
        scene.register(3, |registration| registration.directory_id = directory.into());
        assert_eq!(digits(scene.bucket().state.replicas.clone()), replicas);
        scene.run(Command::GiveUp(3));
        assert!(scene.cluster.lost_servers(usual()).is_empty());
    }
}

#[test]
fn a_server_is_given_up_after_its_time_and_only_if_the_settings_and_the_format_allow() {
    let (start, minute) = (std::time::Instant::now(), std::time::Duration::from_secs(60));
    for (replace_after, level, minutes, expected) in
        [(Some(5), 2, 5, true), (Some(5), 2, 4, false), (None, 2, 99, false), (Some(5), 1, 99, false)]
    {
        let mut scene = Scene::new("1/2/123");
        scene.kill("3");
        scene.cluster.format_level = FormatLevel(level);
        let replace_after = replace_after.map(|minutes| minute * minutes);
        let policy = policy(minute, replace_after);
        let planned = Office::take(&scene.cluster, policy, start).plan(&scene.cluster, start + minute * minutes);
        assert_eq!(matches!(planned, Some(Command::GiveUp(3))), expected, "{replace_after:?}, {level}, {minutes}");
    }
}

#[test]
fn the_time_while_most_servers_are_down_counts_against_none() {
    let (mut scene, start, minute) =
        (Scene::new("1/2/123"), std::time::Instant::now(), std::time::Duration::from_secs(60));
    let replace_after = Some(minute * 5);
    let policy = policy(minute, replace_after);
    scene.kill("23");
    let mut office = Office::take(&scene.cluster, policy, start);
    assert!(office.plan(&scene.cluster, start + minute * 60).is_none());
    scene.register(2, |_| {});
    office.on_state(&scene.cluster, start + minute * 60);
    assert!(office.plan(&scene.cluster, start + minute * 64).is_none());
    assert!(matches!(office.plan(&scene.cluster, start + minute * 65), Some(Command::GiveUp(3))));
}

#[test]
fn a_replacement_whose_new_server_dies_is_begun_again() {
    let mut scene = deserted(4, "23");
    scene.order(BucketCommand::Move { target: servers("142") });
    scene.kill("4");
    assert_eq!((digits(scene.bucket().state.replicas.clone()), &scene.bucket().target), ("123".into(), &None));
    scene.register(4, |_| {});
    assert_eq!(planner::wanted_moves(&scene.cluster, &scene.reports(), usual(), 9), [(scene.id, servers("142"))]);
}

const GB: u64 = 1 << 30;

impl Scene {
    /// Each leader has `rows_gb` of rows, and each server, in order, so much free of 100 GB.
    fn reports_with_disks(&self, rows_gb: u64, free_gb: &[u64]) -> Reports {
        let mut reports = self.reports();
        for (server, free_gb) in (1..).zip(free_gb) {
            let Some(heard) = reports.0.get_mut(&self.member(server).1) else { continue };
            let vitals = Vitals {
                disk_free_bytes: free_gb * GB,
                disk_total_bytes: 100 * GB,
                disk_min_free_bytes: GB,
                ..Default::default()
            };
            heard.vitals = Some(Arc::new(vitals));
            let led = self.cluster.buckets.iter().filter(|(_, bucket)| bucket.state.leader == Some(server));
            heard.usage.extend(led.map(|(id, _)| (*id, Usage { rows_bytes: rows_gb * GB, ..Default::default() })));
        }
        reports
    }

    fn note_disks(&mut self, free_gb: &[u64]) -> String {
        while let Some(note) = space::due_note(&self.cluster, &self.reports_with_disks(0, free_gb)) {
            self.run(note);
        }
        digits(self.cluster.servers.iter().filter(|(_, server)| server.is_short_of_disk).map(|(id, _)| *id))
    }

    fn follow_plan(&mut self, reports: &Reports) {
        let situation = Situation {
            cluster: &self.cluster,
            reports,
            stepped_down: &|_| true,
            may_retry: &|_, _| true,
            policy: usual(),
        };
        self.run(Command::Buckets(situation.plan()));
    }

    fn reasons(&self, reports: &Reports) -> String {
        Health::of_cluster(&self.cluster, reports, usual()).reasons.join("\n")
    }
}

#[test]
fn a_server_that_is_short_of_disk_is_the_last_choice_for_new_replicas() {
    let mut scene = Scene::empty(4);
    for (free_gb, short) in [([8, 8, 8, 8], ""), ([3, 8, 8, 8], "1"), ([4, 8, 8, 8], "1"), ([50, 9, 50, 11], "2")] {
        assert_eq!(scene.note_disks(&free_gb), short, "{free_gb:?}");
    }
    scene.create(6, 3);
    scene.run(Command::Rebalance { on: true });
    scene.converge(true);
    assert_eq!(scene.counts(|all| all), [6, 0, 6, 6]);
}

#[test]
fn a_replacement_takes_only_as_much_as_fits() {
    let mut scene = Scene::empty(3);
    scene.create(4, 3);
    scene.register(4, |_| {});
    scene.kill("3");
    scene.run(Command::GiveUp(3));
    let moves = |scene: &Scene| {
        planner::wanted_moves(&scene.cluster, &scene.reports_with_disks(10, &[50, 50, 0, 25]), usual(), 9)
    };
    let first = moves(&scene);
    assert_eq!(first.len(), 2);
    for (id, target) in first {
        scene.id = id;
        scene.order(BucketCommand::Move { target });
    }
    assert_eq!(moves(&scene), [], "those that are on their way count");
    for id in
        Vec::from_iter(scene.cluster.buckets.iter().filter(|(_, bucket)| bucket.target.is_some()).map(|(id, _)| *id))
    {
        scene.id = id;
        assert_eq!(scene.adjust("124", |_| {}), None);
    }
    assert_eq!(moves(&scene), [], "and so do the rows that a follower may come to need");
    assert!(scene.reasons(&scene.reports_with_disks(10, &[50, 50, 0, 25])).contains("no other has room on its disk"));
}

#[test]
fn a_standby_without_room_is_passed_over_until_it_has_some() {
    let mut scene = Scene::new("1/2/123");
    let plan = |scene: &mut Scene, free_gb: &[u64], lacking: Option<NodeId>| {
        let mut reports = scene.reports_with_disks(10, free_gb);
        if let Some(heard) = lacking.and_then(|server| reports.0.get_mut(&scene.member(server).1)) {
            heard.replicas.insert(scene.id, ReplicaReport { lacks_room: true, ..Default::default() });
        }
        scene.follow_plan(&reports);
        scene.shown()
    };
    assert_eq!(plan(&mut scene, &[50, 5, 5], Some(2)), "1/3/123");
    assert_eq!(plan(&mut scene, &[50, 5, 5], Some(3)), "1/-/123");
    assert!(scene.reasons(&scene.reports()).contains("there is no standby: server 2 has no room for the rows"));
    assert_eq!(plan(&mut scene, &[50, 5, 5], None), "1/-/123");
    assert_eq!(plan(&mut scene, &[50, 5, 50], None), "1/3/123");
    scene.kill("1");
    assert_eq!(scene.shown(), "3/-/23");
}

#[test]
fn a_new_server_starts_a_rebalance_unless_that_is_off_or_another_is_expected_back() {
    for (is_on, level, down, expected) in
        [(true, 2, "", true), (false, 2, "", false), (true, 1, "", false), (true, 2, "3", false)]
    {
        let (mut scene, now) = (Scene::new("1/2/123"), std::time::Instant::now());
        scene.cluster.format_level = FormatLevel(level);
        assert!(!scene.cluster.is_share_due(), "they were there before the table");
        scene.register(4, |_| {});
        scene.kill(down);
        let planned =
            Office::take(&scene.cluster, Policy { fills_new_servers: is_on, ..usual() }, now).plan(&scene.cluster, now);
        assert_eq!(matches!(planned, Some(Command::Rebalance { on: true })), expected, "{is_on}, {level}, {down:?}");
        scene.run(Command::Rebalance { on: true });
        assert!(!scene.cluster.is_share_due());
        scene.kill("4");
        scene.run(Command::Rebalance { on: false });
        scene.register(4, |_| {});
        assert_eq!(scene.cluster.is_share_due(), level == 2 && down.is_empty(), "it was down when its turn ended");
    }
}

#[test]
fn a_table_can_raise_its_minimum_in_sync_and_lower_it_again() {
    let mut scene = Scene::new("1/2/123");
    let minimum = |scene: &Scene| (scene.bucket().state.min_in_sync, scene.shown());
    scene.alter(TableOptions::MIN_IN_SYNC, "3");
    scene.kill("3");
    assert_eq!(minimum(&scene), (3, "1/2/12/3".into()));
    scene.register(4, |_| {});
    scene.run(Command::GiveUp(3));
    scene.converge(true);
    assert_eq!(minimum(&scene), (3, "1/2/124".into()));
    scene.alter(TableOptions::MIN_IN_SYNC, "1");
    assert_eq!(minimum(&scene), (2, "1/2/124".into()), "it never falls below half");
    let too_high = [(TableOptions::REPLICATION_FACTOR, "2"), (TableOptions::MIN_IN_SYNC, "3")];
    assert!(
        Table::example("id INT", &["id"], &too_high).unwrap_err().message.contains("more than the replica count, 2")
    );
}

#[test]
fn one_cause_has_one_line_and_a_drain_is_advised_only_if_it_would_end() {
    let mut scene = Scene::empty(3);
    scene.create(50, 3);
    scene.register(4, |_| {});
    let descriptor = Table::example("id INT", &["id"], &[(TableOptions::REPLICATION_FACTOR, "4")]).unwrap().descriptor;
    scene.run(Command::CreateTable { path: "wide".parse().unwrap(), descriptor, if_not_exists: false, now_ms: 0 });
    scene.kill("3");
    let reasons = scene.reasons(&scene.reports());
    assert!(reasons.lines().count() == 2 && !reasons.contains("drain"), "it would be refused: {reasons}");
    scene.run(Command::PurgeTable { path: "wide".parse().unwrap(), if_exists: false });
    assert_eq!(
        scene.reasons(&scene.reports()),
        "fluss.t bucket 0, fluss.t bucket 1 and 48 more: not all replicas are in sync: server 3 is down; start it, or `tabletd drain 3`"
    );
    scene.bucket_mut().state.leader = None;
    assert!(!scene.reasons(&scene.reports()).contains("drain"), "it would hang");
}

#[test]
fn a_leader_with_a_full_disk_is_red() {
    let scene = Scene::new("1/2/123");
    for (free_gb, status, refusing) in
        [([9, 0, 9], HealthStatus::Green, [0, 0, 0]), ([0, 9, 9], HealthStatus::Red, [1, 0, 0])]
    {
        let health = Health::of_cluster(&scene.cluster, &scene.reports_with_disks(0, &free_gb), usual());
        assert_eq!(health.status(), status);
        let counted = health.servers.values().map(|server| (server.refusing_leader_replicas, server.green));
        assert!(counted.eq(refusing.map(|count| (count, count == 0))));
    }
}

#[test]
fn nodes_on_one_machine_have_one_vote_on_the_time() {
    let (now, day_ms) = (std::time::Instant::now(), 86_400_000);
    for (hosts, down, agreed) in
        [("aab", "", None), ("aab", "3", None), ("abc", "", Some(0)), ("aaa", "", Some(day_ms))]
    {
        let (mut scene, mut reports) = (Scene::empty(0), Reports::default());
        let reading = |host| Reading { time_ms: if host == 'a' { day_ms } else { 0 }, heard_at: now };
        for (server, host) in (1..).zip(hosts.chars()) {
            scene.register(server, |registration| registration.address = format!("{host}:{server}"));
            reports.0.entry(scene.member(server).1).or_default().clock = Some(reading(host));
        }
        scene.kill(down);
        let clocks = clocks::Clocks::poll(&scene.cluster, &reports, &[(1, "a:9130".into(), reading('a'))], now);
        assert_eq!(
            (clocks.agreed_ms(), clocks.troubles().is_empty()),
            (agreed, hosts == "aaa"),
            "{hosts} without {down:?}"
        );
    }
}

#[test]
fn a_move_onto_a_disk_that_fills_goes_elsewhere() {
    let mut scene = deserted(5, "3");
    scene.order(BucketCommand::Move { target: servers("124") });
    for _ in 0..2 {
        scene.follow_plan(&scene.reports_with_disks(0, &[50, 50, 0, 0, 50]));
    }
    assert_eq!(scene.bucket().target, Some(servers("125")));
}

#[test]
fn a_follower_without_room_for_the_rows_is_the_last_to_be_elected() {
    let mut scene = Scene::new("1/2/123");
    scene.alter(TableOptions::STANDBY, "false");
    scene.follow_plan(&scene.reports_with_disks(10, &[50, 11, 50]));
    scene.kill("1");
    assert_eq!(scene.shown(), "3/-/23");
}
