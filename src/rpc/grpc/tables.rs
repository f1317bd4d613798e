//! `Tables`: rows by table name. The server acts as a client of the cluster on the caller's behalf.
//!
//! Rows are converted one at a time, and charged as what they become piles up.

use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use http::{Request, Response};
use parking_lot::Mutex;
use prost::Message;
use sha2::{Digest, Sha256};
use tonic::Status;
use tonic::body::Body;
use tonic::server::NamedService;

use super::packed::{self, Replies};
use super::row_streams;
use super::values::{from_row, to_cells};
use crate::client::{ChangesFrom, Client, Outcomes, RowWrite};
use crate::model::{Result, Table, Value, bail};
use crate::proto::{self, Row, lookup_response, write_response};
use crate::record::WriterSequence;
use crate::runtime::Permit;
use crate::service::{Gathering, Service};

/// After converting so much, a request is charged, and lets others have its thread.
const TURN_BYTES: usize = 256 << 10;
const KEYS_AT_ONCE: usize = 1024;
/// Past this, a failure's message is given only with the first of its rows.
const REPEATED_MESSAGES_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub struct TablesDoor {
    client: Client,
    service: Arc<Service>,
    /// Lent to callers who bring no writer, so that our own retries cannot duplicate.
    idle_writers: Arc<Mutex<Vec<WriterSequence>>>,
}

impl NamedService for TablesDoor {
    const NAME: &str = proto::tables_server::SERVICE_NAME;
}

impl tower::Service<Request<Body>> for TablesDoor {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        self.clone().answer(request).map(|answer| Ok(answer.unwrap_or_else(Status::into_http))).boxed()
    }
}

/// What a request does with its rows.
#[derive(Clone, Copy)]
enum Verb {
    Upsert = 0,
    PartialUpsert = 1,
    Delete = 2,
}

impl TablesDoor {
    pub fn new(service: Arc<Service>) -> Self {
        Self { client: Client { router: service.router.clone() }, service, idle_writers: Arc::default() }
    }

    async fn answer(self, request: Request<Body>) -> Result<Response<Body>, Status> {
        let (parts, body) = request.into_parts();
        let request = packed::receive(body).await?;
        Ok(match parts.uri.path().rsplit('/').next().unwrap_or_default() {
            "InitWriter" => {
                packed::reply(packed::framed(&proto::InitWriterResponse { writer_id: WriterSequence::random_id() }))
            }
            "Upsert" => {
                let proto::UpsertRequest { table, partial, writer, .. } = packed::head(&request)?;
                let verb = if partial { Verb::PartialUpsert } else { Verb::Upsert };
                packed::reply(self.write(&table, verb, writer, request).await?)
            }
            "Delete" => {
                let proto::DeleteRequest { table, writer, .. } = packed::head(&request)?;
                packed::reply(self.write(&table, Verb::Delete, writer, request).await?)
            }
            "Lookup" => packed::reply(self.lookup(&request).await?),
            "PrefixLookup" => packed::reply(self.prefix_lookup(&request).await?),
            "Count" => {
                let request: proto::CountRequest = packed::decode(&request)?;
                let rows = self.client.table(&request.table).await?.count(partition(&request.partition)).await?;
                packed::reply(packed::framed(&proto::CountResponse { rows }))
            }
            "Scan" => self.scan(packed::decode(&request)?).await?,
            "Changes" => self.changes(packed::decode(&request)?).await?,
            _ => return Err(Status::unimplemented("")),
        })
    }

    async fn write(&self, table: &str, verb: Verb, own: Option<proto::Writer>, request: Bytes) -> Result<Bytes> {
        if own.is_some_and(|writer| writer.id < 1 || writer.sequence < 0) {
            bail!(InvalidRequest, "a writer needs an id from InitWriter, and a sequence that is not negative");
        }
        let mut permit = self.service.gathering(request.len()).await?.permit;
        let client = self.client.table(table).await?;
        let mut writer = match own {
            Some(proto::Writer { id, sequence }) => WriterSequence { id, sequence, digest: None },
            None => self.idle_writers.lock().pop().unwrap_or_else(WriterSequence::first),
        };
        // Of the whole request: two requests can differ and still give one bucket the same rows. It is taken before
        // the rows are encoded, so a retry has the same one after a column was added.
        let mut hasher = own.map(|_| Sha256::new_with_prefix([verb as u8]));
        let (table, mut once, mut turn_bytes) = (&client.table, client.begin_write(writer), 0);
        let encode = async {
            for (number, encoded) in (1..).zip(packed::rows(&request)) {
                let row = decode_row(encoded, request.len() + once.size_bytes(), &mut permit).await?;
                // Its values are in a sorted map, so the order in which they came makes no difference.
                hasher.iter_mut().for_each(|hasher| hasher.update(row.encode_length_delimited_to_vec()));
                let write = match verb {
                    Verb::Delete => key(table, &table.primary_key, row).map(|key| RowWrite::Delete { key }),
                    _ => to_cells(row, table.columns())
                        .map(|cells| RowWrite::upsert(cells, matches!(verb, Verb::PartialUpsert))),
                };
                write.and_then(|write| once.add(write)).map_err(|e| e.context(format_args!("row {number}")))?;
                turn_bytes += encoded.len() + table.columns().len();
                if turn_bytes > TURN_BYTES {
                    turn_bytes = 0;
                    permit.cover(request.len() + once.size_bytes()).await?;
                    tokio::task::yield_now().await;
                }
            }
            Ok(())
        };
        let encoded: Result<()> = encode.await;
        drop(request);
        let outcomes = async {
            encoded?;
            permit.cover(2 * once.size_bytes()).await?;
            writer.digest = hasher.and_then(|hasher| hasher.finalize().first_chunk().copied().map(u64::from_le_bytes));
            Ok(once.send(writer).await)
        };
        let outcomes: Result<Outcomes> = outcomes.await;
        self.idle_writers.lock().extend(Some(writer.next()).filter(|next| own.is_none() && next.sequence > 0));
        Ok(write_reply(outcomes?))
    }

    async fn lookup(&self, request: &[u8]) -> Result<Bytes> {
        let mut reply = self.service.gathering(request.len()).await?;
        let client = self.client.table(&packed::head::<proto::LookupRequest>(request)?.table).await?;
        let (table, mut rows, mut results) = (&client.table, (1..).zip(packed::rows(request)), Replies::default());
        loop {
            let mut keys = Vec::new();
            for (number, row) in rows.by_ref().take(KEYS_AT_ONCE) {
                keys.push(decode_key(table, &table.primary_key, (number, row), &mut reply).await?);
            }
            if keys.is_empty() {
                return Ok(results.finish());
            }
            let (reply_bytes, permit) = (reply.permit.size_bytes(), tokio::sync::Mutex::new(&mut reply.permit));
            let charge = |bytes| {
                permit.lock().then(move |mut permit| async move {
                    let held_bytes = permit.size_bytes() + bytes;
                    permit.cover(held_bytes).await
                })
            };
            let stored = client.lookup_stored(&keys, &charge).await?;
            let stored_bytes = reply.permit.size_bytes() - reply_bytes;
            // Large rows are decoded one at a time.
            for stored in stored.chunks(if stored_bytes > 4 * TURN_BYTES { 1 } else { client.rows_at_once() }) {
                let earlier_bytes = results.size_bytes();
                for row in client.decode(stored).await? {
                    let row = row.map(|row| from_row(row, table.columns()));
                    results.push(&lookup_response::Result { found: row.is_some(), row });
                }
                reply.add(results.size_bytes() - earlier_bytes).await?;
            }
            reply.permit.force(reply.permit.size_bytes() - stored_bytes);
        }
    }

    async fn prefix_lookup(&self, request: &[u8]) -> Result<Bytes> {
        let mut reply = self.service.gathering(request.len()).await?;
        let client = self.client.table(&packed::head::<proto::PrefixLookupRequest>(request)?.table).await?;
        let (table, columns, mut results) = (&client.table, client.table.prefix_columns()?, Replies::default());
        for prefix in (1..).zip(packed::rows(request)) {
            let prefix = decode_key(table, &columns, prefix, &mut reply).await?;
            let (mut scan, mut rows) = (client.prefix_lookup(&prefix).await?, Replies::default());
            while let Some(page) = scan.next_page().await? {
                let earlier_bytes = rows.size_bytes();
                page.into_iter().for_each(|row| rows.push(&from_row(row, table.columns())));
                reply.add(rows.size_bytes() - earlier_bytes).await?;
            }
            results.push_list(rows);
        }
        Ok(results.finish())
    }

    async fn scan(&self, request: proto::ScanRequest) -> Result<Response<Body>> {
        let table = self.client.table(&request.table).await?;
        let scan = table.scan(partition(&request.partition), request.limit).await?;
        Ok(packed::reply_in_pieces(row_streams::of_scan(scan, table.table, &self.service.budget)?))
    }

    async fn changes(&self, request: proto::ChangesRequest) -> Result<Response<Body>> {
        let mut from = ChangesFrom::default();
        from.offsets = request.from_offsets.into_iter().map(|at| ((at.partition, at.bucket), at.offset)).collect();
        from.partition = partition(&request.partition).map(Into::into);
        from.follow = request.follow;
        from.time_ms = request.from_time_ms;
        let changes = self.client.table(&request.table).await?.changes(from).await?;
        Ok(packed::reply_in_pieces(row_streams::of_changes(changes, &self.service.budget)?))
    }
}

/// A large row is charged first, on top of the `held_bytes` of its request.
async fn decode_row(encoded: &[u8], held_bytes: usize, permit: &mut Permit) -> Result<Row> {
    if encoded.len() > TURN_BYTES / 4 {
        permit.cover(held_bytes + packed::decoded_bytes(encoded)?).await?;
    }
    packed::decode(encoded)
}

async fn decode_key(
    table: &Table,
    columns: &[usize],
    (number, row): (u32, &[u8]),
    reply: &mut Gathering,
) -> Result<Vec<Value>> {
    let row = decode_row(row, reply.permit.size_bytes(), &mut reply.permit).await?;
    key(table, columns, row).map_err(|e| e.context(format_args!("row {number}")))
}

fn key(table: &Table, columns: &[usize], row: Row) -> Result<Vec<Value>> {
    table.pick_key(columns, to_cells(row, table.columns())?)
}

fn partition(name: &str) -> Option<&str> {
    (!name.is_empty()).then_some(name)
}

fn write_reply(Outcomes { of_group, group_of_row }: Outcomes) -> Bytes {
    let outcome =
        |outcome: Result<()>| write_response::Outcome { ok: outcome.is_ok(), error: outcome.err().map(Into::into) };
    let (mut of_group, mut replies) = (Vec::from_iter(of_group.into_iter().map(outcome)), Replies::default());
    for group in group_of_row {
        let outcome = &mut of_group[group as usize];
        replies.push(outcome);
        if let Some(error) = outcome.error.as_mut().filter(|_| replies.size_bytes() > REPEATED_MESSAGES_BYTES) {
            error.message.clear();
        }
    }
    replies.finish()
}
