//! `Tables`: rows by table name. The server acts as a client of the cluster on the caller's behalf.

use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use http::{Request, Response};
use tonic::Status;
use tonic::body::Body;
use tonic::server::NamedService;

use super::packed::{self, Part, Reply, TURN_BYTES};
use super::row_streams;
use super::row_writes::{self, Verb};
use super::values::{from_row, to_comparisons, to_key};
use crate::client::{ChangesFrom, Client, Selection, TableClient, WriteOptions};
use crate::model::{Need, Operation, Resource, Result, Table, Value, bail};
use crate::proto::{self, lookup_response, mutation::Kind, prefix_lookup_response};
use crate::record::WriterSequence;
use crate::service::{Caller, Gathering, Service};

const KEYS_AT_ONCE: usize = 1024;
/// Of a reply whose caller takes page tokens. Clients take 4 MiB by default.
const PAGED_REPLY_BYTES: usize = 3 << 20;

#[derive(Clone)]
pub struct TablesDoor(pub Arc<Service>);

/// One request.
struct Visit {
    service: Arc<Service>,
    caller: Arc<Caller>,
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
        let visit = Visit { service: self.0.clone(), caller: super::caller(request.extensions()) };
        visit.answer(request).map(|answer| Ok(answer.unwrap_or_else(Status::into_http))).boxed()
    }
}

impl Visit {
    /// The client has a node's rights, so this is the only way to one.
    async fn open(&self, operation: Operation, name: &str) -> Result<TableClient> {
        self.service.permit(&self.caller, || [Need::On(operation, Resource::table(name))])?;
        Client { router: self.service.router.clone() }.table(name).await
    }

    async fn answer(self, request: Request<Body>) -> Result<Response<Body>, Status> {
        let (parts, body) = request.into_parts();
        let request = packed::receive(body).await?;
        Ok(match parts.uri.path().rsplit('/').next().unwrap_or_default() {
            "InitWriter" => {
                self.service.permit(&self.caller, || [Need::Somewhere(Operation::Write)])?;
                packed::reply(packed::framed(&proto::InitWriterResponse { writer_id: WriterSequence::random_id() }))
            }
            "Upsert" => {
                let proto::UpsertRequest { table, partial, writer, .. } = packed::head(&request)?;
                let verb = Verb::All(if partial { Kind::PartialUpsert } else { Kind::Upsert });
                packed::reply(self.write(&table, verb, writer, request).await?)
            }
            "Delete" => {
                let proto::DeleteRequest { table, writer, .. } = packed::head(&request)?;
                packed::reply(self.write(&table, Verb::All(Kind::Delete), writer, request).await?)
            }
            "Write" => {
                let proto::WriteRequest { table, writer, atomic, return_rows, .. } = packed::head(&request)?;
                packed::reply(
                    self.write(&table, Verb::Each(WriteOptions { atomic, return_rows }), writer, request).await?,
                )
            }
            "Commit" => {
                let proto::CommitRequest { table, consumer, cursor } = packed::decode(&request)?;
                self.open(Operation::Read, &table).await?.commit(&consumer, &cursor).await?;
                packed::reply(packed::framed(&proto::CommitResponse {}))
            }
            "Lookup" => packed::reply(self.lookup(&request).await?),
            "PrefixLookup" => packed::reply(self.prefix_lookup(&request).await?),
            "Count" => {
                let request: proto::CountRequest = packed::decode(&request)?;
                let rows =
                    self.open(Operation::Read, &request.table).await?.count(partition(&request.partition)).await?;
                packed::reply(packed::framed(&proto::CountResponse { rows }))
            }
            "Scan" => self.scan(packed::decode_small(&request)?).await?,
            "Changes" => self.changes(packed::decode(&request)?).await?,
            _ => return Err(Status::unimplemented("")),
        })
    }

    async fn write(&self, table: &str, verb: Verb, own: Option<proto::Writer>, request: Bytes) -> Result<Bytes> {
        let permit = self.service.gathering(request.len()).await?.permit;
        let table = self.open(Operation::Write, table).await?;
        // Its outcomes can hold rows.
        if let Verb::Each(_) = verb {
            self.service.permit_rows(&self.caller, Operation::Read, table.table.id)?;
        }
        row_writes::write(table, (verb, own), request, permit).await
    }

    async fn lookup(&self, request: &[u8]) -> Result<Bytes> {
        let mut reply = self.service.gathering(request.len()).await?;
        let client = self.open(Operation::Read, &packed::head::<proto::LookupRequest>(request)?.table).await?;
        let (table, mut rows, mut results) = (&client.table, (1..).zip(packed::rows(request)), Reply::default());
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
        let proto::PrefixLookupRequest { table, columns, filter, limit, page_token, .. } = packed::head(request)?;
        if !page_token.is_empty() && packed::rows(request).count() != 1 {
            bail!(InvalidRequest, "a page token belongs to one prefix, so the request must have only that");
        }
        let (client, mut results) = (self.open(Operation::Read, &table).await?, Reply::default());
        let (key_columns, mut selection) =
            (client.table.prefix_columns()?, selection(&client, columns, filter, limit, page_token)?);
        for prefix in (1..).zip(packed::rows(request)) {
            selection.prefix = Some(decode_key(&client.table, &key_columns, prefix, &mut reply).await?);
            let (mut scan, mut rows, mut is_full) = (client.select(&selection).await?, Reply::default(), false);
            let room_bytes = limit.map_or(usize::MAX, |_| PAGED_REPLY_BYTES.saturating_sub(results.size_bytes()));
            while !is_full && !scan.has_ended() {
                let earlier_bytes = rows.size_bytes();
                let mut take = |row, columns: &_| {
                    is_full = !rows.push_within(&from_row(row, columns), room_bytes);
                    !is_full
                };
                scan.give(&mut take).await?;
                reply.add(rows.size_bytes() - earlier_bytes).await?;
            }
            let next_page_token = scan.page_token().unwrap_or_default();
            rows.push_rest(&prefix_lookup_response::Result { next_page_token, ..Default::default() });
            results.push_list(rows);
        }
        Ok(results.finish())
    }

    async fn scan(&self, request: proto::ScanRequest) -> Result<Response<Body>> {
        let client = self.open(Operation::Read, &request.table).await?;
        let mut selection = selection(&client, request.columns, request.filter, request.limit, request.page_token)?;
        let table = &client.table;
        selection.partition = partition(&request.partition).map(Into::into);
        selection.prefix = request.prefix.map(|row| to_key(table, &table.prefix_columns()?, row)).transpose()?;
        Ok(packed::reply_in_pieces(row_streams::of_scan(client.select(&selection).await?, &self.service.budget)?))
    }

    async fn changes(&self, request: proto::ChangesRequest) -> Result<Response<Body>> {
        let (client, mut from) = (self.open(Operation::Read, &request.table).await?, ChangesFrom::default());
        from.offsets = request.from_offsets.into_iter().map(|at| ((at.partition, at.bucket), at.offset)).collect();
        from.partition = partition(&request.partition).map(Into::into);
        (from.follow, from.time_ms, from.snapshot) = (request.follow, request.from_time_ms, request.snapshot);
        from.cursor = match (request.cursor.is_empty(), request.consumer.is_empty()) {
            (true, true) => None,
            (false, true) => Some(request.cursor),
            (true, false) => client.committed(&request.consumer).await?,
            (false, false) => bail!(InvalidRequest, "give a cursor or a consumer, not both"),
        };
        Ok(packed::reply_in_pieces(row_streams::of_changes(client.changes(from).await?, &self.service.budget)?))
    }
}

fn selection(
    client: &TableClient,
    columns: Vec<String>,
    filter: Vec<proto::Comparison>,
    limit: Option<u64>,
    page_token: String,
) -> Result<Selection> {
    let mut selection = Selection::default();
    selection.filter = to_comparisons(filter, client.table.columns())?;
    (selection.columns, selection.limit) = (columns, limit);
    selection.page_token = Some(page_token).filter(|token| !token.is_empty());
    Ok(selection)
}

async fn decode_key(
    table: &Table,
    columns: &[usize],
    (number, row): (u32, &[u8]),
    reply: &mut Gathering,
) -> Result<Vec<Value>> {
    let row = packed::decode_part(row, Part::Row, reply.permit.size_bytes(), &mut reply.permit).await?;
    to_key(table, columns, row).map_err(|e| e.context(format_args!("row {number}")))
}

fn partition(name: &str) -> Option<&str> {
    (!name.is_empty()).then_some(name)
}
