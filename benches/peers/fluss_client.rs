//! A small client of Fluss's protocol, which drives Fluss and tabletd alike. It is light, so that
//! the cores go to the server.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes, BytesMut};
use prost::Message;
use serde_json::json;
use tabletd::Field;
use tabletd_format::record::{WriterSequence, log_batch};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::rows::{Rows, key};

mod wire {
    #![allow(clippy::all, dead_code)]
    tonic::include_proto!("fluss");
}

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

const RETRY_PAUSE: Duration = Duration::from_millis(1);
const GIVE_UP: Duration = Duration::from_secs(300);

fn name(table: &str) -> wire::Name {
    wire::Name { database: "fluss".into(), table: table.into() }
}

/// With the field that only Fluss's own server asks for.
#[derive(Message)]
struct ClientsFetch {
    #[prost(int32, required, tag = 1)]
    follower: i32,
    #[prost(int32, required, tag = 2)]
    max_bytes: i32,
    #[prost(message, repeated, tag = 3)]
    tables: Vec<wire::TableFetch>,
}

struct Connection {
    stream: TcpStream,
    sent: Vec<u8>,
    received: BytesMut,
}

impl Connection {
    async fn open(address: &str) -> Outcome<Self> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        Ok(Self { stream, sent: Vec::new(), received: BytesMut::new() })
    }

    async fn call<T: Message + Default>(&mut self, api: i16, request: impl Message) -> Outcome<T> {
        self.sent.clear();
        self.sent.extend((8 + request.encoded_len() as u32).to_be_bytes());
        self.sent.extend(api.to_be_bytes().into_iter().chain([0; 6]));
        request.encode(&mut self.sent)?;
        self.stream.write_all(&self.sent).await?;
        let size = |bytes: &[u8]| bytes.first_chunk().map_or(usize::MAX, |size| 4 + u32::from_be_bytes(*size) as usize);
        while self.received.len() < size(&self.received) {
            self.received.reserve(32 << 10);
            if self.stream.read_buf(&mut self.received).await? == 0 {
                return Err("the connection was closed".into());
            }
        }
        let mut reply = self.received.split().freeze();
        let kind = reply[4];
        reply.advance(if kind == 2 { 5 } else { 9 });
        if kind == 0 { Ok(T::decode(reply)?) } else { Err(format!("{:?}", wire::Failure::decode(reply)?).into()) }
    }
}

async fn persist<T>(mut attempt: impl AsyncFnMut() -> Outcome<T>) -> T {
    let began = Instant::now();
    loop {
        match attempt().await {
            Ok(done) => return done,
            Err(error) => assert!(began.elapsed() < GIVE_UP, "{error}"),
        }
        // Asking very often would slow down the server that is being waited for.
        tokio::time::sleep(RETRY_PAUSE.max(began.elapsed() / 100)).await;
    }
}

pub async fn create_table(
    coordinator: &str,
    table: &str,
    buckets: usize,
    has_key: bool,
    properties: serde_json::Value,
) {
    let columns = json!([
        {"id": 0, "name": "id", "data_type": {"type": "BIGINT", "nullable": false}},
        {"id": 1, "name": "payload", "data_type": {"type": "BYTES"}},
    ]);
    let mut definition = json!({
        "version": 1,
        "schema": {"version": 1, "columns": columns, "highest_field_id": 1},
        "partition_key": [], "bucket_key": ["id"], "bucket_count": buckets,
        "properties": properties, "custom_properties": {},
    });
    if has_key {
        definition["schema"]["primary_key"] = json!(["id"]);
    }
    let request = wire::CreateTable { name: name(table), json: definition.to_string().into(), if_not_exists: true };
    persist(async || Connection::open(coordinator).await?.call::<wire::Empty>(1005, request.clone()).await).await;
}

/// One caller's way to one bucket's leader. It retries until it succeeds.
pub struct Session {
    servers: Vec<String>,
    table: &'static str,
    bucket: i32,
    table_id: i64,
    pub leader: i32,
    connection: Option<Connection>,
    writer_id: i64,
    sequence: i32,
}

impl Session {
    pub async fn open(servers: &[String], table: &'static str, bucket: usize) -> Self {
        let (servers, bucket) = (servers.to_vec(), bucket as i32);
        let mut session =
            Self { servers, table, bucket, table_id: 0, leader: 0, connection: None, writer_id: 0, sequence: 0 };
        let init = async || session.call(1026, |_| wire::Empty {}, |id: wire::WriterId| Ok(id.writer_id)).await;
        session.writer_id = persist(init).await;
        session
    }

    async fn find_leader(&mut self) -> Outcome<Connection> {
        self.servers.rotate_left(1);
        let request = wire::Metadata { tables: vec![name(self.table)], ..Default::default() };
        let routes: wire::MetadataReply = Connection::open(&self.servers[0]).await?.call(1012, request).await?;
        let table = routes.tables.first().ok_or("there is no table")?;
        let leader = table.buckets.iter().find(|route| route.bucket == self.bucket).and_then(|route| route.leader);
        let leader = routes.servers.iter().find(|server| Some(server.id) == leader).ok_or("there is no leader")?;
        (self.table_id, self.leader) = (table.table_id, leader.id);
        Connection::open(&format!("{}:{}", leader.host, leader.port)).await
    }

    async fn call<Request: Message, Reply: Message + Default, T>(
        &mut self,
        api: i16,
        request: impl FnOnce(i64) -> Request,
        read: impl FnOnce(Reply) -> Outcome<T>,
    ) -> Outcome<T> {
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => self.find_leader().await?,
        };
        let answer = read(connection.call(api, request(self.table_id)).await?)?;
        self.connection = Some(connection);
        Ok(answer)
    }

    pub async fn put(&mut self, rows: &Rows, ids: &[u32], stamp: u32) {
        let mut batch = Vec::with_capacity(36 + ids.len() * (21 + rows.row_bytes));
        batch.extend([0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0]);
        batch.extend(self.writer_id.to_le_bytes());
        batch.extend([self.sequence, ids.len() as i32].map(i32::to_le_bytes).as_flattened());
        for id in ids {
            batch.extend((17 + rows.row_bytes as u32).to_le_bytes());
            batch.push(16);
            batch.extend(key(*id));
            rows.write(*id, stamp, &mut batch);
        }
        let (length, checksum) = (batch.len() as u32 - 4, crc_fast::crc32_iscsi(&batch[9..]));
        batch[..4].copy_from_slice(&length.to_le_bytes());
        batch[5..9].copy_from_slice(&checksum.to_le_bytes());
        let entry = wire::BucketWrite { bucket: self.bucket, records: batch.into(), ..Default::default() };
        let request = |table_id| wire::PutKv {
            acks: -1,
            table_id,
            timeout_ms: 30_000,
            buckets: vec![entry.clone()],
            ..Default::default()
        };
        let read = |reply: wire::PutKvReply| match &reply.buckets[0] {
            // The second is Fluss's answer to a repeat.
            wire::BucketPut { code: None | Some(0 | 32), .. } => Ok(()),
            refused => Err(format!("{refused:?}").into()),
        };
        persist(async || self.call(1016, request, read).await).await;
        self.sequence += 1;
    }

    /// As Fluss's clients do by default: Arrow under zstd.
    pub async fn append(&mut self, rows: &Rows, ids: &[u32]) {
        static FIELDS: LazyLock<Vec<Field>> =
            LazyLock::new(|| Field::parse_list("id BIGINT NOT NULL, payload BYTES").unwrap());
        let (mut all, mut batch, writer) =
            (Vec::new(), Vec::new(), Some(WriterSequence::new(self.writer_id, self.sequence)));
        ids.iter().for_each(|id| rows.write(*id, 0, &mut all));
        let header = log_batch::Header { base_offset: 0, time_ms: 0, schema_id: 1, writer, count: ids.len() as u32 };
        let (each, zstd) = (Vec::from_iter(all.chunks(rows.row_bytes)), log_batch::Compression::Zstd(3));
        log_batch::write_changes(&mut batch, &header, &FIELDS, None, &each, None, zstd).unwrap();
        let entry = wire::BucketWrite { bucket: self.bucket, records: batch.into(), ..Default::default() };
        let request =
            |table_id| wire::ProduceLog { acks: -1, table_id, timeout_ms: 30_000, buckets: vec![entry.clone()] };
        let read = |reply: wire::ProduceLogReply| match &reply.buckets[0] {
            wire::BucketProduced { code: None | Some(0 | 32), .. } => Ok(()),
            refused => Err(format!("{refused:?}").into()),
        };
        persist(async || self.call(1014, request, read).await).await;
        self.sequence += 1;
    }

    /// Counts the log's records by their batches' headers.
    pub async fn fetch_all(&mut self) -> usize {
        let (bucket, mut offset, mut count) = (self.bucket, 0, 0);
        loop {
            let request = |table_id| {
                let buckets = vec![wire::BucketFetch {
                    bucket_count: None,
                    partition_id: None,
                    bucket,
                    offset,
                    max_bytes: 1 << 20,
                }];
                let tables = vec![wire::TableFetch { table_id, buckets, ..Default::default() }];
                ClientsFetch { follower: -1, max_bytes: 16 << 20, tables }
            };
            let read = |mut reply: wire::FetchLogReply| match reply.tables.remove(0).buckets.remove(0) {
                wire::BucketFetched { code: None | Some(0), records, high_watermark: Some(end), .. } => {
                    Ok((records.unwrap_or_default(), end))
                }
                refused => Err(format!("{refused:?}").into()),
            };
            let (records, end) = persist(async || self.call(1015, request, read).await).await;
            let mut rest = &records[..];
            // The last may be cut short.
            while let Some((batch, after)) =
                rest.get(8..12).and_then(|mut size| rest.split_at_checked(12 + size.get_u32_le() as usize))
            {
                let (last_delta_at, count_at) = ([28, 28, 32][batch[12] as usize], [44, 44, 48][batch[12] as usize]);
                offset = (&batch[..]).get_i64_le() + i64::from((&batch[last_delta_at..]).get_u32_le()) + 1;
                count += (&batch[count_at..]).get_u32_le() as usize;
                rest = after;
            }
            if offset >= end {
                return count;
            }
        }
    }

    pub async fn get(&mut self, ids: &[u32], mut each: impl FnMut(u32, &[u8])) {
        let (bucket, all) = (self.bucket, Bytes::from(Vec::from_iter(ids.iter().map(|id| key(*id))).into_flattened()));
        let request = |table_id| {
            let keys = all.chunks(16).map(|key| all.slice_ref(key)).collect();
            wire::Lookup {
                table_id,
                buckets: vec![wire::BucketKeys { bucket, keys, ..Default::default() }],
                ..Default::default()
            }
        };
        let read = |mut reply: wire::LookupReply| match reply.buckets.remove(0) {
            wire::BucketFound { code: None | Some(0), keys, .. } => Ok(keys),
            refused => Err(format!("{refused:?}").into()),
        };
        let found = persist(async || self.call(1017, request, read).await).await;
        assert_eq!(found.len(), ids.len());
        ids.iter().zip(found).for_each(|(id, found)| each(*id, &found.values.first().expect("a row is missing")[2..]));
    }
}
