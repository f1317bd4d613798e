//! One caller's appetite or idleness costs the others nothing.

use std::io::Read;
use std::net::TcpStream;

use futures::future::join_all;
use proto::value::Kind::{IntValue, NullValue};
use tabletd::{ErrorCode, Value};

use crate::support::crowd::{self, Caller, fill, row};
use crate::support::*;

fn start(settings: &[&str]) -> Cluster {
    ready(Cluster::dev(settings))
}

fn ready(cluster: Cluster) -> Cluster {
    crowd::create_quiet(&cluster);
    cluster.wait_green();
    cluster
}

fn caller(cluster: &Cluster) -> Caller {
    Caller(cluster.address(1))
}

async fn assert_a_quiet_client_is_served(cluster: &Cluster) {
    caller(cluster).quiet_round().await.unwrap();
}

/// Like [`meanwhile`], and checks that no server's peak rises by `mebibytes`.
async fn within<T>(mebibytes: f64, cluster: &Cluster, work: impl Future<Output = T>) -> T {
    let peaks = || Vec::from_iter(cluster.nodes.values().map(|node| usage::mebibytes(node.pid(), "VmHWM")));
    let before = peaks();
    let outcome = meanwhile(cluster, work).await;
    let grown = peaks().into_iter().zip(before).map(|(after, before)| after - before).fold(0.0, f64::max);
    assert!(grown < mebibytes, "a server grew by {grown} MiB");
    outcome
}

/// Does the work while a quiet client is served.
async fn meanwhile<T>(cluster: &Cluster, work: impl Future<Output = T>) -> T {
    let (done, is_done) = tokio::sync::watch::channel(false);
    let caller = caller(cluster);
    let quiet = tokio::spawn(async move {
        loop {
            caller.quiet_round().await.unwrap();
            if *is_done.borrow() {
                return;
            }
            tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        }
    });
    let outcome = work.await;
    done.send_replace(true);
    quiet.await.unwrap();
    outcome
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lookup_that_names_a_large_row_many_times_is_refused_as_it_reads() {
    let cluster = start(&[]);
    let (blobs, caller) = (crowd::create_blobs(&cluster).await, caller(&cluster));
    let refusal = within(200.0, &cluster, caller.fetch_large_row_200_times(blobs)).await;
    assert_eq!(refusal.unwrap(), proto::ErrorCode::TooLarge);
    let refusal = within(200.0, &cluster, caller.look_up_large_row_200_times()).await;
    assert!(refusal.code() == tonic::Code::OutOfRange && refusal.message().contains("memory.budget"), "{refusal}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_upsert_of_small_rows_is_written() {
    let _turn = heavy_turn();
    let cluster = start(&[]);
    cluster.create("small", "id INT, text STRING", "--key id --buckets 4");
    let upsert = persist(async || caller(&cluster).upsert_small_rows("small").await);
    assert_eq!(within(256.0, &cluster, upsert).await, Ok(400_000));
    assert_eq!(cluster.cli("scan small --count").json(), 400_000);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_request_of_countless_empty_entries_is_refused_before_it_is_decoded() {
    let cluster = start(&[]);
    let entry =
        proto::bucket_lookup_request::Bucket { keys: vec![Default::default(); 5_000_000], ..Default::default() };
    let mut tablet =
        proto::tablet_client::TabletClient::connect(format!("http://{}", cluster.address(1))).await.unwrap();
    let lookup = tablet.lookup(proto::BucketLookupRequest { buckets: vec![entry], forward: false });
    assert_eq!(within(100.0, &cluster, lookup).await.unwrap_err().code(), tonic::Code::OutOfRange);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_prefix_with_very_many_rows_is_gathered_in_its_encoded_form() {
    let _turn = heavy_turn();
    let cluster = start(&[]);
    crowd::create_groups(&cluster, 300_000).await;
    assert_eq!(within(80.0, &cluster, caller(&cluster).look_up_group()).await.unwrap(), 300_000);
}

#[tokio::test(flavor = "multi_thread")]
async fn wide_rows_of_nulls_are_scanned_and_followed_in_pieces() {
    let _turn = heavy_turn();
    let cluster = start(&[]);
    crowd::create_wide(&cluster, "wide", 1000, 1000).await;
    let (caller, mut offsets) = (caller(&cluster), Vec::new());
    let follow = async {
        let mut changes = caller.follow("wide").await.unwrap();
        while offsets.len() < 1000 {
            offsets.extend(changes.message().await.unwrap().unwrap().changes.iter().map(|change| change.offset));
        }
    };
    let scans = join_all((0..3).map(|_| async { caller.scan("wide").await.unwrap() }));
    assert_eq!(within(100.0, &cluster, async { tokio::join!(scans, follow).0 }).await, [1000; 3]);
    assert!(offsets.into_iter().eq(0..1000));
}

#[tokio::test(flavor = "multi_thread")]
async fn rows_of_4000_columns_are_written_by_name() {
    let cluster = start(&[]);
    crowd::create_wide(&cluster, "wide", 4000, 0).await;
    let full = |id: i64| {
        let cell = |n: i64| {
            (format!("c{n}"), proto::Value { kind: Some(if n % 7 == 6 { NullValue(true) } else { IntValue(id + n) }) })
        };
        proto::Row { values: (0..4000).map(cell).collect() }
    };
    assert_eq!(within(60.0, &cluster, caller(&cluster).upsert("wide", (0..100).map(full).collect())).await, Ok(100));
    let request = proto::LookupRequest { table: "wide".into(), keys: vec![row([("c0", IntValue(42))])] };
    let found = caller(&cluster).tables().await.unwrap().lookup(request).await.unwrap().into_inner();
    assert!(found.results[0].row == Some(full(42)));
}

#[tokio::test(flavor = "multi_thread")]
async fn appends_to_a_huge_row_are_refused_together_and_taken_one_by_one() {
    let _turn = heavy_turn();
    let cluster = ready(Cluster::empty(false, &["default.replication.factor=2"]).with_nodes(1, 2));
    crowd::create_lists(&cluster).await;
    let caller = caller(&cluster);
    let refusal = within(256.0, &cluster, caller.append_to_list(14, None)).await.unwrap_err();
    assert!(refusal.code == ErrorCode::TooLarge && refusal.message.contains("memory.budget"), "{refusal}");
    // On a slow machine the last in line must come again, and a writer of its own makes that safe.
    let append =
        async |id| persist(async || caller.append_to_list(1, Some(proto::Writer { id, sequence: 0 })).await).await;
    let appends = join_all((1..=4).map(append));
    assert_eq!(within(320.0, &cluster, appends).await, vec![Ok(1); 4]);
    let found = cluster.table("lists").await.lookup(&[[1.into()]]).await.unwrap().remove(0).unwrap();
    assert!(found[1] == ("x".repeat(15 << 20) + ",y,y,y,y").into());
}

#[tokio::test(flavor = "multi_thread")]
async fn idle_followers_hold_next_to_nothing_and_all_hear_of_a_change() {
    let cluster = start(&[]);
    cluster.create("idle", "id INT, blob BYTES", "--key id");
    let caller = caller(&cluster);
    let mut followers = within(50.0, &cluster, join_all((0..100).map(|_| caller.follow("idle")))).await;
    let hear = async {
        fill(&cluster, "idle", [vec![1.into(), Value::Bytes(vec![7; 2 << 20])]]).await;
        join_all(followers.iter_mut().map(|follower| crowd::next_changes(follower.as_mut().unwrap()))).await
    };
    assert_eq!(within(150.0, &cluster, hear).await, [1; 100]);
}

#[tokio::test(flavor = "multi_thread")]
async fn scans_that_are_not_read_lose_their_memory_to_one_that_is() {
    let _turn = heavy_turn();
    let cluster = start(&[]);
    crowd::create_blobs(&cluster).await;
    let caller = caller(&cluster);
    let stalled = within(150.0, &cluster, async {
        let stalled = join_all((0..24).map(|_| caller.begin_scan("blobs"))).await;
        (stalled, caller.scan("blobs").await.unwrap())
    });
    let (stalled, scanned) = stalled.await;
    assert_eq!(scanned, 201);
    let drain = async |scan: Result<tonic::Streaming<_>, _>| {
        let mut scan = scan?;
        while scan.message().await?.is_some() {}
        Ok::<_, tonic::Status>(())
    };
    assert!(join_all(stalled.into_iter().map(drain)).await.iter().any(Result::is_err));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slow_upload_and_sizes_that_are_only_announced_hold_up_no_load() {
    let cluster = start(&[]);
    cluster.create("blobs", "id INT, blob BYTES", "--key id");
    let (_sockets, caller) = (crowd::announce_frames(&cluster.fluss_address(1)), caller(&cluster));
    let arriving = || cluster.nodes[&1].metric("memory_read_bytes");
    wait_until("every frame to have begun", || arriving() >= 60 << 12);
    assert!(arriving() < 1 << 20, "{} bytes are charged", arriving());
    let upload = tokio::spawn(async move { caller.upload_slowly(8 << 20).await });
    wait_until("half of the upload", || arriving() >= 8 << 20);
    let load = fill(&cluster, "blobs", (1..300).map(|id| vec![id.into(), Value::Bytes(vec![7; 100_000])]));
    within(150.0, &cluster, load).await;
    assert!(!upload.is_finished());
    upload.abort();
    wait_until("its memory to be given back", || arriving() < 1 << 20);
}

#[tokio::test(flavor = "multi_thread")]
async fn idle_sockets_leave_files_for_storage_and_are_closed() {
    crowd::raise_own_file_limit();
    let cluster = start(&["log.segment-size=64KiB"]);
    let (node, mut sockets) = (&cluster.nodes[&1], Vec::new());
    node.limit_files(Some(512));
    for address in [cluster.address(1), cluster.fluss_address(1), node.http.clone()] {
        sockets.extend((0..600).map(|_| TcpStream::connect(&address).unwrap()));
        // Each write starts a segment.
        assert_a_quiet_client_is_served(&cluster).await;
    }
    assert!(node.metric("open_files") < 300 && !node.output().contains("Too many open files"));
    for mut socket in sockets {
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let ended = socket.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
        assert!(matches!(ended, Ok(_) | Err(std::io::ErrorKind::ConnectionReset)), "{ended:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn more_buckets_than_there_are_files_for_take_turns_and_keep_their_rows() {
    let _turn = heavy_turn();
    let mut cluster = start(&[]);
    cluster.nodes[&1].limit_files(Some(1024));
    cluster.create("spread", "id INT, blob BYTES", "--key id --buckets 1000");
    cluster.wait_green();
    meanwhile(
        &cluster,
        fill(&cluster, "spread", (0..4000).map(|id| vec![id.into(), Value::Bytes(vec![id as u8; 2500])])),
    )
    .await;
    assert_a_quiet_client_is_served(&cluster).await;
    let node = &cluster.nodes[&1];
    wait_until("idle buckets to close", || node.metric("open_tablets") <= 64 && node.metric("open_files") < 700);
    assert!(node.metric("memory_memtable_bytes") < 32 << 20 && !node.output().contains("Too many open files"));
    for _ in 0..2 {
        let keys = Vec::from_iter((0..4000).step_by(40).map(|id: i32| [Value::from(id)]));
        for (row, id) in cluster.table("spread").await.lookup(&keys).await.unwrap().into_iter().zip((0..).step_by(40)) {
            assert!(row == Some(vec![Value::Int(id), Value::Bytes(vec![id as u8; 2500])]), "row {id}");
        }
        assert_eq!(cluster.cli("scan spread --count").json(), 4000);
        cluster.node(1).kill().start();
        cluster.wait_green();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_load_outlasts_its_timeout_while_some_of_its_buckets_are_taking_rows() {
    let _turn = heavy_turn();
    let cluster =
        ready(Cluster::empty(false, &["memory.budget=64MiB", "default.replication.factor=1"]).with_nodes(1, 1));
    cluster.create("many", "id INT, blob BYTES", "--key id --buckets 400");
    cluster.wait_green();
    let mut writer = cluster.impatient("many", std::time::Duration::from_secs(20)).await.writer();
    let load = async {
        for id in 0..100_000 {
            writer.upsert(&[id.into(), Value::Bytes(vec![7; 1000])]).await.unwrap();
        }
        writer.flush().await.unwrap();
    };
    within(400.0, &cluster, load).await;
    assert_eq!(cluster.cli("scan many --count").json(), 100_000);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_catalogue_is_refused_at_its_limit_and_served_after_a_restart() {
    let _turn = heavy_turn();
    let mut cluster = ready(Cluster::empty(false, &["default.replication.factor=1"]).with_nodes(1, 1));
    let mut outcomes = Vec::new();
    for number in 0..70 {
        outcomes.push(meanwhile(&cluster, crowd::create_commented(&cluster, &format!("t{number}"))).await);
    }
    assert_eq!(outcomes, [&[Ok(()); 67][..], &[Err(ErrorCode::TooLarge); 3]].concat());
    assert_a_quiet_client_is_served(&cluster).await;
    cluster.node(1).kill().start();
    cluster.wait_green();
    assert_a_quiet_client_is_served(&cluster).await;
    fill(&cluster, "t66", [vec![1.into()]]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn two_thousand_tables_are_created_while_another_is_served() {
    let _turn = heavy_turn();
    let cluster = start(&[]);
    let client = cluster.client(PATIENCE).await;
    let schema = tabletd::Schema::new(tabletd::Field::parse_list("id INT").unwrap(), vec!["id".into()]);
    let descriptor = tabletd::TableDescriptor::new(schema);
    let create = async {
        for number in 0..2000 {
            client.create_table(&format!("t{number}"), &descriptor, false).await.unwrap();
        }
    };
    meanwhile(&cluster, create).await;
    cluster.wait_green();
    fill(&cluster, "t1999", [vec![1.into()]]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn comments_inside_types_count_toward_the_limit() {
    let cluster = start(&[]);
    let columns = format!("id INT, points ARRAY<ROW<x INT COMMENT '{}'>>", "x".repeat(2 << 20));
    let schema = tabletd::Schema::new(tabletd::Field::parse_list(&columns).unwrap(), vec!["id".into()]);
    let created = cluster.client(PATIENCE).await.create_table("t", &tabletd::TableDescriptor::new(schema), false).await;
    assert_eq!(created.unwrap_err().code, tabletd::ErrorCode::TooLarge);
}

#[tokio::test(flavor = "multi_thread")]
async fn tables_and_partitions_that_a_server_has_no_room_for_are_refused() {
    let cluster =
        ready(Cluster::empty(false, &["memory.budget=64MiB", "default.replication.factor=1"]).with_nodes(1, 1));
    cluster.nodes[&1].limit_files(Some(512));
    let refused = meanwhile(&cluster, async { crowd::precreate(&cluster, 1000) }).await;
    refused.fails_with("server 1 would have 32001 replicas, but it has room for 1024");
    assert_a_quiet_client_is_served(&cluster).await;
    meanwhile(&cluster, async { crowd::precreate(&cluster, 31).ok() }).await;
    cluster.wait_green();
    let refusal = "would have 1025 replicas, but it has room for 1024";
    cluster.cli("partition create days 29990101").fails_with(refusal);
    cluster.cli("table alter days --option table.auto-partition.num-precreate=32").fails_with(refusal);
    assert_a_quiet_client_is_served(&cluster).await;
    cluster.cli("table drop days").ok();
    assert!(!cluster.nodes[&1].output().contains("open files"));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_summaries_of_very_many_writers_stay_small_beside_their_log() {
    let cluster = start(&["log.segment-size=64KiB"]);
    cluster.create("writers", "id INT, blob BYTES", "--key id");
    let table = cluster.table("writers").await;
    let write = async |id: i32| {
        let mut writer = table.writer();
        writer.upsert(&[id.into(), Value::Bytes(vec![7; 600])]).await.unwrap();
        writer.flush().await.unwrap();
    };
    within(100.0, &cluster, futures::StreamExt::for_each_concurrent(futures::stream::iter(0..8000), 64, write)).await;
    let size_bytes = |suffix| {
        let id = cluster.cli("table describe writers").json()["id"].to_string();
        let is_own = |path: &std::path::PathBuf| path.to_str().unwrap().contains(&format!("buckets/{id}-"));
        files(&cluster.path(""), suffix)
            .into_iter()
            .filter(is_own)
            .map(|path| path.metadata().unwrap().len())
            .sum::<u64>()
    };
    let (summaries, log) = (size_bytes("summary"), size_bytes("segment"));
    assert!(summaries > 0 && summaries < log / 3, "{summaries} bytes of summaries for {log} of log");
}
