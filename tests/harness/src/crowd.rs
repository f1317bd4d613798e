//! Clients that take too much or hold on too long, and a quiet one that must not notice.

use std::io::Write;
use std::net::TcpStream;
use std::time::Duration;

use proto::tables_client::TablesClient;
use proto::tablet_client::TabletClient;
use proto::value::Kind::{self, IntValue, StringValue};
use tabletd_client::{ErrorCode, Field, Schema, TableDescriptor, Value};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tonic::transport::Channel;
use tonic::{Status, Streaming};

use crate::{Cluster, Outcome, PATIENCE, proto, stored_key};

/// How many the next reply has, past those that bring only a cursor.
pub async fn next_changes(follower: &mut Streaming<proto::ChangesResponse>) -> usize {
    loop {
        match follower.message().await.unwrap().expect("a follower has no end").changes.len() {
            0 => {}
            count => return count,
        }
    }
}

pub fn row<const N: usize>(cells: [(&str, Kind); N]) -> proto::Row {
    proto::Row { values: cells.map(|(name, kind)| (name.into(), proto::Value { kind: Some(kind) })).into() }
}

pub async fn fill(cluster: &Cluster, name: &str, rows: impl IntoIterator<Item = Vec<Value>>) {
    let mut writer = cluster.table(name).await.writer();
    for row in rows {
        writer.upsert(&row).await.unwrap();
    }
    writer.flush().await.unwrap();
}

pub fn create_quiet(cluster: &Cluster) {
    cluster.create("quiet", "id INT, text STRING", "--key id");
}

/// Row 1 has 8 MiB, and 200 others 100 KB each. Gives the table's bucket.
pub async fn create_blobs(cluster: &Cluster) -> proto::BucketId {
    cluster.create("blobs", "id INT, blob BYTES", "--key id");
    let sizes = (2..202).map(|id| (id, 100_000)).chain([(1, 8 << 20)]);
    fill(cluster, "blobs", sizes.map(|(id, size)| vec![id.into(), Value::Bytes(vec![7; size])])).await;
    proto::BucketId {
        table_id: cluster.cli("table describe blobs").json()["id"].as_u64().unwrap(),
        ..Default::default()
    }
}

/// All the rows are in group 0.
pub async fn create_groups(cluster: &Cluster, rows: i64) {
    cluster.create("groups", "g INT, id INT", "--key g,id --bucket-key g");
    fill(cluster, "groups", (0..rows).map(|id| vec![0.into(), id.into()])).await;
}

/// Only the first column has values.
pub async fn create_wide(cluster: &Cluster, name: &str, columns: usize, rows: i64) {
    cluster.create(name, &Vec::from_iter((0..columns).map(|n| format!("c{n} INT"))).join(","), "--key c0");
    fill(cluster, name, (0..rows).map(|id| [vec![id.into()], vec![Value::Null; columns - 1]].concat())).await;
}

/// Its one row has 15 MiB.
pub async fn create_lists(cluster: &Cluster) {
    cluster.create("lists", "id INT, items STRING", "--key id --option fields.items.agg=listagg");
    fill(cluster, "lists", [vec![1.into(), "x".repeat(15 << 20).into()]]).await;
}

pub async fn create_commented(cluster: &Cluster, name: &str) -> Result<(), ErrorCode> {
    let mut descriptor = TableDescriptor::new(Schema::new(Field::parse_list("id INT").unwrap(), vec!["id".into()]));
    descriptor.comment = "x".repeat(1_000_000);
    cluster.client(PATIENCE).await.create_table(name, &descriptor, false).await.map(drop).map_err(|error| error.code)
}

/// 32 buckets in each of so many days.
pub fn precreate(cluster: &Cluster, days: u32) -> Outcome {
    let flags = format!(
        "--key id,day --partition-by day --buckets 32 --option table.auto-partition.enabled=true \
         --option table.auto-partition.num-precreate={days}"
    );
    let command = ["table", "create", "days", "--columns", "id INT, day STRING"];
    cluster.run(&Vec::from_iter(command.into_iter().chain(flags.split(' '))))
}

/// Calls to one server's gRPC port, each on a new connection and with no retry.
#[derive(Clone)]
pub struct Caller(pub String);

impl Caller {
    async fn channel(&self) -> Result<Channel, Status> {
        let endpoint = Channel::from_shared(format!("http://{}", self.0)).unwrap();
        endpoint.connect().await.map_err(|error| Status::unavailable(error.to_string()))
    }

    pub async fn tables(&self) -> Result<TablesClient<Channel>, Status> {
        Ok(TablesClient::new(self.channel().await?).max_decoding_message_size(usize::MAX))
    }

    /// Gives how many rows were written, or the first refusal.
    pub async fn upsert(&self, table: &str, rows: Vec<proto::Row>) -> Result<usize, tabletd_client::Error> {
        self.send(proto::UpsertRequest { table: table.into(), rows, ..Default::default() }).await
    }

    async fn send(&self, request: proto::UpsertRequest) -> Result<usize, tabletd_client::Error> {
        let outcomes = self.tables().await?.upsert(request).await?.into_inner().outcomes;
        outcomes.iter().try_for_each(|outcome| tabletd_client::wire::outcome(outcome.error.clone()))?;
        Ok(outcomes.iter().filter(|outcome| outcome.ok).count())
    }

    /// A write of 120 KB, and a lookup of it.
    pub async fn quiet_round(&self) -> Result<(), tabletd_client::Error> {
        let text = format!("{:120}", rand::random::<u64>()).repeat(1000);
        let written = row([("id", IntValue(1)), ("text", StringValue(text))]);
        assert_eq!(self.upsert("quiet", vec![written.clone()]).await?, 1);
        let request = proto::LookupRequest { table: "quiet".into(), keys: vec![row([("id", IntValue(1))])] };
        assert!(self.tables().await?.lookup(request).await?.into_inner().results[0].row == Some(written));
        Ok(())
    }

    /// By bucket. Gives the refusal.
    pub async fn fetch_large_row_200_times(&self, blobs: proto::BucketId) -> Result<proto::ErrorCode, Status> {
        let entry = proto::bucket_lookup_request::Bucket {
            bucket: Some(blobs),
            keys: vec![stored_key(1).into(); 200],
            ..Default::default()
        };
        let request = proto::BucketLookupRequest { buckets: vec![entry], forward: false };
        let reply = TabletClient::new(self.channel().await?).lookup(request).await?.into_inner();
        Ok(reply.buckets[0].error.as_ref().expect("1.6 GB is past the limit").code())
    }

    pub async fn look_up_large_row_200_times(&self) -> Status {
        let request = proto::LookupRequest { table: "blobs".into(), keys: vec![row([("id", IntValue(1))]); 200] };
        async { self.tables().await?.lookup(request).await.map(drop) }.await.expect_err("1.6 GB is past the limit")
    }

    /// 21 MiB of them, to a table like `quiet`.
    pub async fn upsert_small_rows(&self, table: &str) -> Result<usize, tabletd_client::Error> {
        let rows = (0..400_000).map(|id| row([("id", IntValue(id)), ("text", StringValue(format!("{id:29}")))]));
        self.upsert(table, rows.collect()).await
    }

    pub async fn look_up_group(&self) -> Result<usize, Status> {
        let request = proto::PrefixLookupRequest {
            table: "groups".into(),
            prefixes: vec![row([("g", IntValue(0))])],
            ..Default::default()
        };
        Ok(self.tables().await?.prefix_lookup(request).await?.into_inner().results[0].rows.len())
    }

    pub async fn append_to_list(
        &self,
        times: usize,
        writer: Option<proto::Writer>,
    ) -> Result<usize, tabletd_client::Error> {
        let rows = vec![row([("id", IntValue(1)), ("items", StringValue("y".into()))]); times];
        self.send(proto::UpsertRequest { table: "lists".into(), rows, writer, partial: false }).await
    }

    pub async fn begin_scan(&self, table: &str) -> Result<Streaming<proto::ScanResponse>, Status> {
        let request = proto::ScanRequest { table: table.into(), ..Default::default() };
        Ok(self.tables().await?.scan(request).await?.into_inner())
    }

    pub async fn scan(&self, table: &str) -> Result<usize, Status> {
        let (mut replies, mut count) = (self.begin_scan(table).await?, 0);
        while let Some(reply) = replies.message().await? {
            count += reply.rows.len();
        }
        Ok(count)
    }

    pub async fn follow(&self, table: &str) -> Result<Streaming<proto::ChangesResponse>, Status> {
        let request = proto::ChangesRequest { table: table.into(), follow: true, ..Default::default() };
        Ok(self.tables().await?.changes(request).await?.into_inner())
    }

    /// Sends a row of 15 MiB, at 100 KB a second once the first `quick_bytes` are through.
    pub async fn upload_slowly(&self, quick_bytes: usize) -> Result<usize, tabletd_client::Error> {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let through = Self(listener.local_addr().unwrap().to_string());
        let relay = async {
            let (mut client, mut server) = (listener.accept().await?.0, tokio::net::TcpStream::connect(&self.0).await?);
            let ((mut from_client, mut to_client), (mut from_server, mut to_server)) = (client.split(), server.split());
            let trickle = async {
                tokio::io::copy(&mut (&mut from_client).take(quick_bytes as u64), &mut to_server).await?;
                while tokio::io::copy(&mut (&mut from_client).take(10_000), &mut to_server).await? > 0 {
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
                to_server.shutdown().await
            };
            tokio::try_join!(trickle, tokio::io::copy(&mut from_server, &mut to_client))
        };
        let rows = vec![row([("id", IntValue(0)), ("blob", Kind::BytesValue(vec![7; 15 << 20].into()))])];
        tokio::select! {
            outcome = through.upsert("blobs", rows) => outcome,
            ended = relay => Err(Status::unavailable(format!("{ended:?}")).into()),
        }
    }
}

/// Each has sent twelve bytes of a 15 MiB frame.
pub fn announce_frames(fluss_address: &str) -> Vec<TcpStream> {
    let announce = |_| {
        let mut socket = TcpStream::connect(fluss_address).unwrap();
        socket.write_all(&[&(15u32 << 20).to_be_bytes()[..], &[0; 8]].concat()).unwrap();
        socket
    };
    (0..60).map(announce).collect()
}

pub fn raise_own_file_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let limits = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limits.maximum, ..limits }).unwrap();
}
