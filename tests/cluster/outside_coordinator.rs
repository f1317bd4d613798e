//! Servers driven by a coordinator that knows only the proto.

use proto::value::Kind;
use proto::{
    ErrorCode, admin_client::AdminClient, control_client::ControlClient, tables_client::TablesClient,
    tablet_client::TabletClient,
};

use crate::grpc::row;
use crate::support::*;

const BUCKET: Option<proto::BucketId> = Some(proto::BucketId { table_id: 7, partition_id: 0, bucket: 0 });

fn table() -> proto::Table {
    let column = |name: &str| proto::Column { name: name.into(), r#type: "BIGINT".into(), comment: String::new() };
    let definition = proto::TableDescriptor {
        columns: vec![column("id"), column("n")],
        primary_key: vec!["id".into()],
        ..Default::default()
    };
    proto::Table { id: 7, name: "t".into(), schema_id: 1, definition: Some(definition), ..Default::default() }
}

async fn notify(
    url: &str,
    coordinator_epoch: u64,
    leader_epoch: u64,
    bucket_epoch: u64,
    leader: u32,
) -> Result<Option<ErrorCode>, tonic::Status> {
    let state = proto::BucketState {
        bucket: BUCKET,
        replicas: vec![1, 2],
        leader: Some(leader),
        isr: vec![leader],
        leader_epoch,
        bucket_epoch,
        ..Default::default()
    };
    let request = proto::NotifyLeaderAndIsrRequest {
        partitions: Vec::new(),
        coordinator_epoch,
        addressee: None,
        tables: vec![table()],
        buckets: vec![state],
    };
    let reply = ControlClient::connect(url.to_owned()).await.unwrap().notify_leader_and_isr(request).await?;
    Ok(reply.into_inner().results.remove(0).error.map(|error| error.code()))
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lone_server_leads_serves_and_is_fenced() {
    let mut cluster = Cluster::empty(false, &[]);
    cluster.define_as(1, &["server", "--id", "1"]).start();
    let url = format!("http://{}", cluster.address(1));
    assert_eq!(notify(&url, 3, 5, 8, 1).await.unwrap(), None);
    let servers = vec![proto::Server { id: 1, address: cluster.address(1), ..Default::default() }];
    let leaders = vec![proto::BucketLeader { bucket: BUCKET, leader: Some(1), leader_epoch: None }];
    let metadata = Some(proto::ClusterMetadata { servers, tables: vec![table()], leaders, ..Default::default() });
    let mut control = ControlClient::connect(url.clone()).await.unwrap();
    control
        .update_metadata(proto::UpdateMetadataRequest { coordinator_epoch: 3, metadata, ..Default::default() })
        .await
        .unwrap();

    let (mut tables, written) = (
        TablesClient::connect(url.clone()).await.unwrap(),
        row(&[("id", Kind::IntValue(1)), ("n", Kind::IntValue(42))]),
    );
    let upsert = proto::UpsertRequest { table: "t".into(), rows: vec![written.clone()], ..Default::default() };
    assert!(tables.upsert(upsert).await.unwrap().into_inner().outcomes[0].ok);
    let lookup = proto::LookupRequest { table: "t".into(), keys: vec![row(&[("id", Kind::IntValue(1))])] };
    assert_eq!(tables.lookup(lookup).await.unwrap().into_inner().results[0].row, Some(written));

    let mut admin = AdminClient::connect(url.clone()).await.unwrap();
    let local = admin
        .describe_tablet_servers(proto::DescribeTabletServersRequest { scope: proto::Scope::Local.into() })
        .await
        .unwrap()
        .into_inner();
    assert_eq!((local.scope(), local.servers[0].active_leader_replicas), (proto::Scope::Local, 1));
    assert_eq!(
        admin.describe_tablet_servers(proto::DescribeTabletServersRequest::default()).await.unwrap_err().code(),
        tonic::Code::Unavailable
    );

    let mut tablet = TabletClient::connect(url.clone()).await.unwrap();
    let mut put = async |records: &[u8], acks| {
        let buckets = vec![proto::put_kv_request::Bucket {
            bucket: BUCKET,
            records: records.to_vec().into(),
            ..Default::default()
        }];
        tablet
            .put_kv(proto::PutKvRequest { buckets, acks, ..Default::default() })
            .await
            .unwrap()
            .into_inner()
            .buckets
            .remove(0)
            .error
            .unwrap()
    };
    // A batch that a Fluss client sent for another table: whole, it has the wrong columns.
    let foreign =
        hex::decode("23000000006e3de6e801000007000000000000000000000001000000070000000101000101610a").unwrap();
    for length in 0..=foreign.len() {
        assert_eq!(put(&foreign[..length], None).await.code(), ErrorCode::InvalidRecord);
    }
    assert!(put(&[&foreign[..38], &[0]].concat(), None).await.message.contains("checksum"));
    assert_eq!(put(&foreign, Some(2)).await.code(), ErrorCode::InvalidRequiredAcks);

    let stop = proto::stop_replica_request::Replica { bucket: BUCKET, leader_epoch: 4, bucket_epoch: None, reason: 1 };
    let stopped = control
        .stop_replica(proto::StopReplicaRequest { coordinator_epoch: 3, addressee: None, replicas: vec![stop] })
        .await
        .unwrap();
    assert_eq!(stopped.into_inner().results[0].error.as_ref().unwrap().code(), ErrorCode::FencedLeaderEpoch);
    assert_eq!(notify(&url, 4, 6, 9, 2).await.unwrap(), None);
    let count = proto::CountRowsRequest { bucket: BUCKET, forward: false };
    assert!(
        TabletClient::connect(url.clone())
            .await
            .unwrap()
            .count_rows(count)
            .await
            .unwrap_err()
            .message()
            .contains("does not lead")
    );
    for _ in 0..2 {
        assert_eq!(notify(&url, 4, 5, 10, 1).await.unwrap(), Some(ErrorCode::FencedLeaderEpoch));
        assert_eq!(notify(&url, 4, 6, 8, 2).await.unwrap(), Some(ErrorCode::InvalidUpdateVersion));
        let refusal = notify(&url, 3, 7, 10, 1).await.unwrap_err();
        assert_eq!(
            refusal.metadata().get("tabletd-error").unwrap(),
            &(ErrorCode::InvalidCoordinator as i32).to_string()
        );
        cluster.node(1).kill().start();
    }
    assert_eq!(notify(&url, 4, 7, 10, 1).await.unwrap(), None);
    assert_eq!(TabletClient::connect(url).await.unwrap().count_rows(count).await.unwrap().into_inner().rows, 1);
}

#[test]
fn the_python_example_runs_three_servers() {
    let demo = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/coordinator/demo.py");
    assert!(Outcome::of(tool("python3").args([demo, binary()])).ok().stdout.contains("all steps passed"));
}
