//! One caller's appetite or idleness costs the others nothing.

use std::io::{Read, Write};
use std::net::TcpStream;

use proto::tables_client::TablesClient;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tabletd::Value;
use tonic::transport::Channel;

use crate::support::*;

fn start(settings: &[&str]) -> Cluster {
    let cluster = Cluster::dev(&[&["memory.budget=256MiB"], settings].concat());
    cluster.create("quiet", "id INT, text STRING", "--key id");
    cluster.wait_green();
    cluster
}

async fn connect(cluster: &Cluster) -> TablesClient<Channel> {
    TablesClient::connect(format!("http://{}", cluster.address(1))).await.unwrap()
}

fn row<const N: usize>(cells: [(&str, proto::value::Kind); N]) -> proto::Row {
    proto::Row { values: cells.map(|(name, kind)| (name.into(), proto::Value { kind: Some(kind) })).into() }
}

/// A write of 120 KB and a lookup, on a new connection and with no retry.
async fn assert_a_quiet_client_is_served(cluster: &Cluster) {
    use proto::value::Kind::{IntValue, StringValue};
    let (mut tables, table) = (connect(cluster).await, "quiet".to_string());
    let written =
        row([("id", IntValue(1)), ("text", StringValue(format!("{:120}", rand::random::<u64>()).repeat(1000)))]);
    let upsert = proto::UpsertRequest { table: table.clone(), rows: vec![written.clone()], ..Default::default() };
    let outcome = tables.upsert(upsert).await.unwrap().into_inner().outcomes.remove(0);
    assert!(outcome.ok, "{outcome:?}");
    let found = tables.lookup(proto::LookupRequest { table, keys: vec![row([("id", IntValue(1))])] }).await.unwrap();
    assert!(found.into_inner().results[0].row == Some(written));
}

async fn fill(cluster: &Cluster, name: &str, rows: impl IntoIterator<Item = Vec<Value>>) {
    let mut writer = cluster.table(name).await.writer();
    for row in rows {
        writer.upsert(&row).await.unwrap();
    }
    writer.flush().await.unwrap();
}

fn peak_mebibytes(cluster: &Cluster) -> f64 {
    tabletd_harness::usage::mebibytes(cluster.nodes[&1].pid(), "VmHWM")
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lookup_that_names_a_large_row_many_times_is_refused_as_it_reads() {
    let cluster = start(&[]);
    cluster.create("blobs", "id INT, blob BYTES", "--key id");
    fill(&cluster, "blobs", [vec![1.into(), Value::Bytes(vec![7; 8 << 20])]]).await;
    let table_id = cluster.cli("table describe blobs").json()["id"].as_u64().unwrap();
    let (bucket, keys) = (Some(proto::BucketId { table_id, ..Default::default() }), vec![stored_key(1).into(); 200]);
    let buckets = vec![proto::bucket_lookup_request::Bucket { bucket, keys, ..Default::default() }];
    let mut tablet =
        proto::tablet_client::TabletClient::connect(format!("http://{}", cluster.address(1))).await.unwrap();
    let before = peak_mebibytes(&cluster);
    let lookup = tablet.lookup(proto::BucketLookupRequest { buckets, forward: false });
    let (reply, ()) = tokio::join!(lookup, assert_a_quiet_client_is_served(&cluster));
    assert_eq!(reply.unwrap().into_inner().buckets[0].error.as_ref().unwrap().code(), proto::ErrorCode::TooLarge);
    let grown = peak_mebibytes(&cluster) - before;
    assert!(grown < 200.0, "the server grew by {grown} MiB");
}

#[tokio::test(flavor = "multi_thread")]
async fn wide_rows_of_nulls_are_scanned_and_followed_in_pieces() {
    let cluster = start(&[]);
    let columns = Vec::from_iter((0..1000).map(|n| format!("c{n} INT")));
    cluster.create("wide", &columns.join(","), "--key c0");
    fill(&cluster, "wide", (0..1500).map(|id| [vec![id.into()], vec![Value::Null; 999]].concat())).await;
    let before = peak_mebibytes(&cluster);
    let (mut scanner, mut follower) = (connect(&cluster).await, connect(&cluster).await);
    let mut rows =
        scanner.scan(proto::ScanRequest { table: "wide".into(), ..Default::default() }).await.unwrap().into_inner();
    let changes = follower.changes(proto::ChangesRequest { table: "wide".into(), ..Default::default() }).await;
    let (mut changes, mut scanned, mut offsets) = (changes.unwrap().into_inner(), 0, Vec::new());
    assert_a_quiet_client_is_served(&cluster).await;
    while let Some(reply) = rows.message().await.unwrap() {
        scanned += reply.rows.len();
    }
    while let Some(reply) = changes.message().await.unwrap() {
        offsets.extend(reply.changes.iter().map(|change| change.offset));
    }
    assert!(scanned == 1500 && offsets.iter().copied().eq(0..1500), "{scanned} rows, {} changes", offsets.len());
    let grown = peak_mebibytes(&cluster) - before;
    assert!(grown < 100.0, "the server grew by {grown} MiB");
}

#[tokio::test(flavor = "multi_thread")]
async fn idle_followers_and_stalled_scans_shut_nobody_out() {
    let cluster = start(&[]);
    cluster.create("idle", "id INT", "--key id");
    cluster.create("blobs", "id INT, blob BYTES", "--key id");
    fill(&cluster, "blobs", (0..200).map(|id| vec![id.into(), Value::Bytes(vec![7; 100_000])])).await;
    let (mut followers, mut scans, mut tables) = (Vec::new(), Vec::new(), connect(&cluster).await);
    for _ in 0..100 {
        let request = proto::ChangesRequest { table: "idle".into(), follow: true, ..Default::default() };
        followers.push(tables.changes(request).await.unwrap().into_inner());
    }
    wait_until("scans that are not read to fill their pool", || {
        let scan = async {
            connect(&cluster).await.scan(proto::ScanRequest { table: "blobs".into(), ..Default::default() }).await
        };
        scans.push(tokio::task::block_in_place(|| tokio::runtime::Handle::current().block_on(scan)));
        scans.last().unwrap().as_ref().is_err_and(|status| status.code() == tonic::Code::ResourceExhausted)
    });
    assert_a_quiet_client_is_served(&cluster).await;
    fill(&cluster, "idle", [vec![1.into()]]).await;
    for follower in &mut followers {
        assert_eq!(follower.message().await.unwrap().unwrap().changes.len(), 1);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn sizes_that_are_only_announced_take_no_memory() {
    let cluster = start(&[]);
    let announce = |_| {
        let mut socket = TcpStream::connect(cluster.fluss_address(1)).unwrap();
        socket.write_all(&[&(15u32 << 20).to_be_bytes()[..], &[0; 8]].concat()).unwrap();
        socket
    };
    let _sockets = Vec::from_iter((0..60).map(announce));
    let arriving = || cluster.nodes[&1].metric("memory_read_bytes");
    wait_until("every frame to have begun", || arriving() >= 60 << 12);
    assert_a_quiet_client_is_served(&cluster).await;
    assert!(arriving() < 1 << 20, "{} bytes are charged", arriving());
}

#[tokio::test(flavor = "multi_thread")]
async fn idle_sockets_leave_files_for_storage_and_are_closed() {
    let limits = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limits.maximum, ..limits }).unwrap();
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
async fn a_little_data_in_many_buckets_does_not_stop_writes() {
    let cluster = start(&[]);
    cluster.create("spread", "id INT, blob BYTES", "--key id --buckets 1000");
    cluster.wait_green();
    fill(&cluster, "spread", (0..5000).map(|id| vec![id.into(), Value::Bytes(vec![7; 2500])])).await;
    assert_a_quiet_client_is_served(&cluster).await;
    assert_eq!(cluster.cli("scan spread --count").json(), 5000);
    wait_until("the memtables to be flushed", || cluster.nodes[&1].metric("memory_memtable_bytes") < 32 << 20);
}

#[tokio::test(flavor = "multi_thread")]
async fn comments_inside_types_count_toward_the_limit() {
    let cluster = start(&[]);
    let columns = format!("id INT, points ARRAY<ROW<x INT COMMENT '{}'>>", "x".repeat(2 << 20));
    let schema = tabletd::Schema::new(tabletd::Field::parse_list(&columns).unwrap(), vec!["id".into()]);
    let created = cluster.client(PATIENCE).await.create_table("t", &tabletd::TableDescriptor::new(schema), false).await;
    assert_eq!(created.unwrap_err().code, tabletd::ErrorCode::TooLarge);
}
