//! The memory budget holds while requests and replies are on the wire.

use futures::future::join_all;
use tabletd::Value;

use crate::support::proto::tablet_client::TabletClient;
use crate::support::*;

fn peak_mebibytes(node: &Node) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", node.pid())).unwrap();
    status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap().parse::<u64>().unwrap() >> 10
}

#[tokio::test(flavor = "multi_thread")]
async fn a_gibibyte_of_requests_and_another_of_replies_at_once_stay_within_the_budget() {
    let cluster = Cluster::empty(false, &["default.replication.factor=1"]).with_nodes(1, 1);
    cluster.create("blobs", "id INT, blob BYTES", "--key id");
    let table = cluster.table("blobs").await;
    let mut writer = table.writer();
    writer.upsert(&[1.into(), Value::Bytes(vec![7; 8 << 20])]).await.unwrap();
    writer.flush().await.unwrap();
    let url = format!("http://{}", cluster.address(1));
    let request = proto::DescribeTableRequest { table: "blobs".into(), table_id: 0 };
    let mut admin = proto::admin_client::AdminClient::connect(url.clone()).await.unwrap();
    let bucket = admin.describe_table(request).await.unwrap().into_inner().buckets[0].bucket;

    let (before, junk) = (peak_mebibytes(&cluster.nodes[&1]), bytes::Bytes::from(vec![0; 32 << 20]));
    let writes = (0..32).map(|_| async {
        let buckets = vec![proto::put_kv_request::Bucket { bucket, records: junk.clone(), ..Default::default() }];
        let mut tablet = TabletClient::connect(url.clone()).await.unwrap();
        tablet.put_kv(proto::PutKvRequest { buckets, ..Default::default() }).await.err().map(|status| status.code())
    });
    let refusals: Vec<_> = join_all(writes).await.into_iter().flatten().collect();
    assert!(refusals.contains(&tonic::Code::ResourceExhausted), "{refusals:?}");

    // Nobody reads these replies, so each would stay in the server.
    cluster.network.proxy(60, &cluster.address(60), cluster.address(1));
    let mut lookups = Vec::new();
    for _ in 0..128 {
        let mut tablet = TabletClient::connect(format!("http://{}", cluster.address(60))).await.unwrap();
        let buckets = vec![proto::bucket_lookup_request::Bucket {
            bucket,
            keys: vec![stored_key(1).into()],
            ..Default::default()
        }];
        lookups.push(async move { tablet.lookup(proto::BucketLookupRequest { buckets, forward: false }).await });
    }
    cluster.network.set(CLIENT, 60, Link::RepliesHeld);
    let lookups: Vec<_> = lookups.into_iter().map(tokio::spawn).collect();
    let node = &cluster.nodes[&1];
    wait_until("every lookup to have been answered or refused", || {
        node.get("/metrics")
            .unwrap()
            .contains("request_duration_seconds_count{door=\"grpc\",method=\"Tablet/Lookup\"} 128")
    });
    assert!(node.metric("memory_read_bytes") >= 8 << 20);
    let grown = peak_mebibytes(node) - before;
    assert!(grown < 256, "the server grew by {grown} MiB");

    cluster.network.heal();
    join_all(lookups).await;
    assert!(table.lookup(&[[1.into()]]).await.unwrap()[0].is_some());
    wait_until("the memory to be given back", || node.metric("memory_read_bytes") == 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_idle_server_answers_a_lookup_whose_keys_and_rows_are_both_large() {
    let cluster = Cluster::dev(&["memory.budget=256MiB"]);
    cluster.create("t", "name STRING, blob BYTES", "--key name");
    let (mut writer, names) =
        (cluster.table("t").await.writer(), Vec::from_iter((0..10).map(|n| format!("{n:50000}"))));
    for name in &names {
        writer.upsert(&[name.as_str().into(), Value::Bytes(vec![7; 700_000])]).await.unwrap();
    }
    writer.flush().await.unwrap();
    let key = |name| proto::Row {
        values: [("name".into(), proto::Value { kind: Some(proto::value::Kind::StringValue(name)) })].into(),
    };
    let request = proto::LookupRequest { table: "t".into(), keys: names.into_iter().map(key).collect() };
    let tables = proto::tables_client::TablesClient::connect(format!("http://{}", cluster.address(1))).await.unwrap();
    let reply = tables.max_decoding_message_size(16 << 20).lookup(request).await.unwrap().into_inner();
    assert_eq!(reply.results.iter().filter(|result| result.found).count(), 10);
}
