//! Three servers and one bucket, which starts as leader 1, standby 2 and follower 3.

use std::time::Duration;

use rustix::process::Signal;
use tabletd::{ErrorCode, TableClient};

use crate::support::*;

async fn start(settings: &[&str]) -> (Cluster, TableClient) {
    let cluster = Cluster::start(3, settings);
    let table = cluster.create_sums("").await;
    assert_eq!(cluster.cli("buckets sums").json()["standby"], 2);
    (cluster, table)
}

/// A write with acks=1, which the client library never sends.
async fn add_unreplicated(cluster: &Cluster, server: u32, copies: usize) -> Option<proto::ErrorCode> {
    send_batch(cluster, server, copies, None).await
}

/// Adds `copies` to key 99 on that very server. With a sequence, it is writer 7's and waits for all replicas.
async fn send_batch(cluster: &Cluster, server: u32, copies: usize, sequence: Option<i32>) -> Option<proto::ErrorCode> {
    let records = kv_batch(&vec![(99, &[0, 99, 1][..]); copies], sequence);
    let url = format!("http://{}", cluster.address(server));
    let metadata = proto::admin_client::AdminClient::connect(url.clone())
        .await
        .unwrap()
        .get_metadata(proto::GetMetadataRequest { tables: vec!["sums".into()], ..Default::default() })
        .await;
    let bucket = metadata.unwrap().into_inner().metadata.unwrap().leaders[0].bucket;
    let buckets = vec![proto::put_kv_request::Bucket { bucket, records, ..Default::default() }];
    let reply = proto::tablet_client::TabletClient::connect(url)
        .await
        .unwrap()
        .put_kv(proto::PutKvRequest { buckets, acks: sequence.is_none().then_some(1), ..Default::default() })
        .await;
    reply.unwrap().into_inner().buckets.remove(0).error.map(|error| error.code())
}

/// Asks that very server, once, with no routing and no retry.
async fn count_on(cluster: &Cluster, server: u32) -> Result<u64, tonic::Status> {
    let name = cluster.nodes[&server].logs().into_keys().next().unwrap();
    let bucket =
        Some(proto::BucketId { table_id: name.split('-').next().unwrap().parse().unwrap(), ..Default::default() });
    let mut tablet =
        proto::tablet_client::TabletClient::connect(format!("http://{}", cluster.address(server))).await.unwrap();
    Ok(tablet.count_rows(proto::CountRowsRequest { bucket, forward: false }).await?.into_inner().rows)
}

#[tokio::test(flavor = "multi_thread")]
async fn records_that_reached_only_one_follower_are_cut_before_it_counts() {
    let (mut cluster, table) = start(&[]).await;
    add(&table, 1, 1).await.unwrap();
    cluster.network.set(2, 1, Link::Held);
    for _ in 0..5 {
        assert_eq!(add_unreplicated(&cluster, 1, 1).await, None);
    }
    wait_until("server 3 to have them", || cluster.nodes[&3].logs() == cluster.nodes[&1].logs());
    cluster.node(1).kill();
    cluster.wait_leader(2);
    for _ in 0..5 {
        add(&table, 1, 1).await.unwrap();
    }
    cluster.network.heal();
    cluster.node(2).kill();
    cluster.wait_leader(3);
    for id in [1, 2] {
        cluster.node(id).start();
    }
    assert_eq!(cluster.check().await, [[1.into(), 6.into()]]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_follower_that_restarts_with_an_old_watermark_keeps_the_write() {
    let (mut cluster, table) = start(&[]).await;
    cluster.node(3).terminate();
    add(&table, 1, 7).await.unwrap();
    // Its recorded watermark is from before the write, and it never hears from the leader again.
    cluster.cut(1, 2);
    cluster.node(2).kill().start();
    cluster.node(1).wipe();
    cluster.wait_leader(2);
    cluster.network.heal();
    for id in [1, 3] {
        cluster.node(id).start();
    }
    assert_eq!(cluster.check().await, [[1.into(), 7.into()]]);
}

#[tokio::test(flavor = "multi_thread")]
async fn without_syncs_the_bucket_waits_for_a_complete_replica() {
    let (mut cluster, table) = start(&["log.sync=interval"]).await;
    cluster.isolate(3);
    cluster.wait_isr(&[1, 2]);
    add(&table, 1, 7).await.unwrap();
    cluster.isolate(2);
    cluster.wait_isr(&[1]);
    let data = cluster.node(1).kill().data();
    // As if no sync had happened since the replica was created.
    std::fs::write(&files(&data, ".segment")[0], "").unwrap();
    std::fs::write(data.join("ledger"), "").unwrap();
    cluster.node(1).start();
    cluster.wait_for_reason("there is no leader: server 2 is down");
    cluster.network.heal();
    cluster.wait_leader(2);
    assert_eq!(cluster.check().await, [[1.into(), 7.into()]]);
}

#[tokio::test(flavor = "multi_thread")]
async fn when_all_crash_without_syncs_the_longest_log_leads() {
    let (mut cluster, table) = start(&["log.sync=interval"]).await;
    let rounds = Workload::start(&table).stop().await;
    for id in [1, 2, 3] {
        cluster.node(id).kill();
    }
    cluster.node(1).lose_unsynced_bytes();
    for id in [1, 2, 3] {
        cluster.node(id).start();
    }
    assert_eq!(cluster.check().await[0][1], rounds.into());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_delayed_proposal_does_not_make_a_wiped_replica_leader() {
    let (mut cluster, table) = start(&["session.timeout=8s"]).await;
    cluster.node(2).terminate();
    add(&table, 1, 7).await.unwrap();
    cluster.network.set(1, C1, Link::Held);
    cluster.node(2).start();
    wait_until("server 2 to catch up", || cluster.nodes[&2].logs() == cluster.nodes[&1].logs());
    cluster.node(2).terminate().wipe();
    cluster.cut(1, 2);
    cluster.cut(2, 3);
    cluster.node(2).start();
    cluster.network.set(1, C1, Link::Open);
    add(&table, 1, 1).await.unwrap();
    cluster.node(1).kill();
    assert_eq!(cluster.wait_bucket("a new leader", |bucket| bucket["leader"] != 1)["leader"], 3);
    cluster.network.heal();
    cluster.node(1).start();
    assert_eq!(cluster.check().await, [[1.into(), 8.into()]]);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_eligible_follower_takes_over_from_a_leader_that_was_alone() {
    let (mut cluster, table) = start(&["replica.lag-limit=1s"]).await;
    let workload = Workload::start(&table);
    for follower in [2, 3] {
        cluster.cut(1, follower);
    }
    cluster.wait_isr(&[1]);
    cluster.node(1).kill();
    workload.progress();
    cluster.network.heal();
    cluster.node(1).start();
    workload.finish(&cluster).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deposed_leader_answers_no_read_even_in_a_new_session() {
    let (cluster, table) = start(&[]).await;
    add(&table, 1, 1).await.unwrap();
    assert_eq!(count_on(&cluster, 1).await.unwrap(), 1);
    cluster.isolate(1);
    cluster.wait_leader(2);
    add(&table, 2, 1).await.unwrap();
    assert!(count_on(&cluster, 1).await.unwrap_err().message().contains("cannot confirm"));
    // It registers again and gets heartbeats through, but its demotion is still held up.
    cluster.network.set(1, C1, Link::Open);
    wait_until("a new session", || cluster.nodes[&1].output().matches("registered").count() > 1);
    for _ in 0..2 {
        assert!(count_on(&cluster, 1).await.unwrap_err().message().contains("cannot confirm"));
    }
    cluster.network.heal();
    assert_eq!(cluster.check().await.len(), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deposed_leader_refuses_no_write_for_good() {
    use proto::ErrorCode::{InvalidRecord, NotLeaderOrFollower, OutOfOrderSequence};
    let (cluster, table) = start(&[]).await;
    add(&table, 99, i64::MAX).await.unwrap();
    let verdicts =
        async |server| [send_batch(&cluster, server, 1, Some(0)).await, send_batch(&cluster, server, 1, Some(1)).await];
    let for_good = [Some(InvalidRecord), Some(OutOfOrderSequence)];
    assert_eq!(verdicts(1).await, for_good);
    cluster.isolate(1);
    cluster.wait_leader(2);
    // For all that server 1 knows, its successor has lowered the total and taken the first batch.
    assert_eq!(verdicts(1).await, [Some(NotLeaderOrFollower); 2]);
    cluster.network.heal();
    assert_eq!(cluster.check().await, [[99.into(), i64::MAX.into()]]);
    assert_eq!(verdicts(2).await, for_good);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lone_leader_answers_no_read_once_its_lease_ends() {
    let (cluster, table) = start(&["replica.lag-limit=1s"]).await;
    add(&table, 1, 1).await.unwrap();
    for follower in [2, 3] {
        cluster.cut(1, follower);
    }
    assert_eq!(add_unreplicated(&cluster, 1, 1).await, None);
    cluster.wait_isr(&[1]);
    assert_eq!(count_on(&cluster, 1).await.unwrap(), 1);
    cluster.isolate(1);
    cluster.wait_leader(2);
    assert!(count_on(&cluster, 1).await.is_err());
    cluster.network.heal();
    assert_eq!(cluster.check().await.len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn five_batches_whose_replies_are_lost_count_once() {
    let (mut cluster, table) = start(&[]).await;
    let mut writer = table.writer();
    total(&table, 1).await.unwrap();
    cluster.network.set(CLIENT, 1, Link::RepliesHeld);
    for amount in [1, 10, 100, 1000, 10_000] {
        writer.upsert(&[1.into(), amount.into()]).await.unwrap();
        writer.send().await.unwrap();
    }
    let committed = format!("get sums id=1 --endpoint {}", cluster.address(2));
    wait_until("all five to commit", || cluster.cli(&committed).stdout.contains("11111"));
    assert_eq!(writer.acknowledged_rows(), 0);
    cluster.node(1).kill();
    writer.flush().await.unwrap();
    cluster.network.heal();
    cluster.node(1).start();
    assert_eq!(cluster.check().await, [[1.into(), 11_111.into()]]);
}

#[tokio::test(flavor = "multi_thread")]
async fn expired_writers_and_skewed_clocks_never_rejudge_a_batch() {
    let (mut cluster, _) = start(&["writer.expiry=1s"]).await;
    for (id, skew) in [(2, "3600"), (3, "-3600")] {
        cluster.node(id).terminate().env.insert("FAULTS_SKEW", skew.into());
        cluster.node(id).start();
    }
    cluster.wait_green();
    let mut writer = cluster.table("sums").await.writer();
    for _ in 0..3 {
        for _ in 0..2 {
            writer.upsert(&[1.into(), 1.into()]).await.unwrap();
            writer.flush().await.unwrap();
        }
        // Being idle past the expiry is the fault itself.
        tokio::time::sleep(Duration::from_millis(2200)).await;
    }
    for id in [1, 2, 3] {
        cluster.node(id).kill();
    }
    for id in [3, 2, 1] {
        cluster.node(id).start();
    }
    assert_eq!(cluster.check().await, [[1.into(), 6.into()]]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_leader_whose_disk_hangs_gives_way() {
    let (cluster, table) = start(&["disk.hang-timeout=2s"]).await;
    let workload = Workload::start(&table);
    std::fs::write(cluster.nodes[&1].home.join("hang"), "").unwrap();
    wait_until("the server to notice", || cluster.nodes[&1].output().contains("the disk has hung"));
    assert_eq!(add_unreplicated(&cluster, 1, 0).await, Some(proto::ErrorCode::Unavailable));
    cluster.wait_leader(2);
    workload.progress();
    std::fs::remove_file(cluster.nodes[&1].home.join("hang")).unwrap();
    workload.finish(&cluster).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn slow_followers_push_back_within_the_budget() {
    let (cluster, table) = start(&["memory.budget=64MiB", "replica.lag-limit=10m"]).await;
    cluster.create("other", "id INT", "--key id --replicas 1 --buckets 3");
    let mut accepted = 0;
    // Then held, so that no room is made for the next write.
    for link in [Link::BytesPerSecond(2000), Link::Held] {
        for follower in [2, 3] {
            cluster.network.set(follower, 1, link);
        }
        while add_unreplicated(&cluster, 1, 1000)
            .await
            .inspect(|code| assert_eq!(*code, proto::ErrorCode::Overloaded))
            .is_none()
        {
            accepted += 1000;
            assert!(accepted < 100_000, "there is no push-back");
        }
    }
    let impatient = cluster.impatient("sums", Duration::from_millis(500)).await;
    assert_eq!(refusal_of_add(&impatient).await, ErrorCode::Overloaded);
    assert!(cluster.nodes[&1].metric("memory_write_bytes") < 2 << 20);
    cluster
        .run(&[
            "put",
            "other",
            &serde_json::to_string(&Vec::from_iter((0..20).map(|id| serde_json::json!({"id": id})))).unwrap(),
        ])
        .ok();
    cluster.network.heal();
    add(&table, 99, 1).await.unwrap();
    assert_eq!(cluster.check().await, [[99.into(), (accepted + 1).into()]]);
}

#[tokio::test(flavor = "multi_thread")]
async fn servers_may_swap_addresses() {
    let cluster = &mut Cluster::empty(false, &[]).with_nodes(1, 3);
    let workload = Workload::start(&cluster.create_sums("--buckets 3").await);
    let [one, two] = [1, 2].map(|id| cluster.node(id).kill().address.clone());
    for (id, own, other) in [(1, &one, &two), (2, &two, &one)] {
        cluster.node(id).args.iter_mut().filter(|arg| *arg == own).for_each(|arg| arg.clone_from(other));
        cluster.node(id).start();
    }
    workload.finish(cluster).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_paused_leader_is_replaced_and_comes_back_as_a_follower() {
    let (cluster, table) = start(&["leader.auto-return=true"]).await;
    let workload = Workload::start(&table);
    cluster.nodes[&1].signal(Signal::STOP);
    workload.progress();
    cluster.nodes[&1].signal(Signal::CONT);
    workload.progress();
    cluster.wait_leader(1);
    workload.finish(&cluster).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_power_cut_on_every_node_loses_nothing_acknowledged() {
    let (mut cluster, table) = start(&["log.segment-size=16KiB"]).await;
    let workload = Workload::start(&table);
    for _ in 0..3 {
        cluster.nodes.values().for_each(|node| node.signal(Signal::STOP));
        cluster.nodes.values_mut().for_each(|node| _ = node.lose_unsynced_bytes());
        cluster.nodes.values_mut().for_each(|node| _ = node.spawn());
        workload.progress();
        cluster.wait_green();
    }
    workload.finish(&cluster).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_damaged_replica_is_rebuilt_before_it_leads_again() {
    // In the last segment it is found on opening. In a sealed one, only the changelog's reader finds it.
    for segment_size in ["64MiB", "1KiB"] {
        let (mut cluster, table) =
            start(&["leader.auto-return=true", "log.upload-interval=0", &format!("log.segment-size={segment_size}")])
                .await;
        let workload = Workload::start(&table);
        flip_bit(&files(&cluster.node(1).terminate().data(), ".segment")[0], 70);
        cluster.node(1).start();
        cluster.wait_leader(1);
        workload.finish(&cluster).await;
        assert!(cluster.nodes[&1].output().contains("discarding the damaged log"));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn sigterm_ends_a_server_whose_peers_are_down() {
    let (mut cluster, table) = start(&[]).await;
    add(&table, 1, 1).await.unwrap();
    for id in [2, 3] {
        cluster.node(id).kill();
    }
    cluster.node(1).terminate();
    for id in [1, 2, 3] {
        cluster.node(id).start();
    }
    assert_eq!(cluster.check().await.len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_first_of_five_batches_is_still_a_repeat_after_a_failover() {
    let (mut cluster, _) = start(&[]).await;
    for sequence in 0..5 {
        assert_eq!(send_batch(&cluster, 1, 1, Some(sequence)).await, None);
    }
    cluster.node(1).kill().start();
    cluster.wait_green();
    for (sequence, expected) in [(0, None), (6, Some(proto::ErrorCode::OutOfOrderSequence)), (5, None)] {
        assert_eq!(send_batch(&cluster, 2, 1, Some(sequence)).await, expected);
    }
    assert_eq!(cluster.check().await, [[99.into(), 6.into()]]);
}

#[tokio::test(flavor = "multi_thread")]
async fn rows_that_compress_are_logged_and_shipped_so_and_read_as_they_were() {
    let mut cluster = Cluster::start(2, &[]);
    cluster.create("sums", "id INT, note STRING", "--key id --buckets 1 --replicas 2");
    cluster.wait_green();
    let table = cluster.table("sums").await;
    let mut writer = table.writer();
    for id in (0..1000).chain(0..1000) {
        writer.upsert(&[id.into(), format!("{id:1000}").as_str().into()]).await.unwrap();
    }
    writer.flush().await.unwrap();
    cluster.wait_for_equal_logs();
    assert!(cluster.nodes[&2].log_bytes() < 300_000, "3 MB of changes take {}", cluster.nodes[&2].log_bytes());
    let rows = check_table(&table).await;
    assert_eq!((rows.len(), &rows[7][1]), (1000, &format!("{:1000}", 7).as_str().into()));

    // Nothing has been flushed, so the rows come from the logs alone.
    [1, 2].into_iter().for_each(|id| _ = cluster.node(id).kill());
    [1, 2].into_iter().for_each(|id| cluster.node(id).start());
    assert_eq!(check_table(&table).await, rows);
}
