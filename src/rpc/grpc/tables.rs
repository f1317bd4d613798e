//! `Tables`: rows by table name. The server acts as a client of the cluster on the caller's behalf.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use prost::Message;
use sha2::{Digest, Sha256};
use tonic::Request;

use super::values::{from_row, to_cells};
use super::{Answer, Stream, respond};
use crate::client::{ChangesFrom, Client, RowWrite, TableClient};
use crate::model::{self, Result, Value, bail};
use crate::proto::tables_server::Tables;
use crate::proto::{self, Row, lookup_response, prefix_lookup_response, write_response};
use crate::record::WriterSequence;
use crate::service::Service;

/// Keeps a streamed message under the 4 MiB that gRPC clients take by default.
const MESSAGE_BYTES: usize = 1 << 20;
/// What a follower of changes holds while it waits. Its replies are charged as they are sent.
const FOLLOWER_BYTES: usize = 4 << 10;
/// Decoded rows take a few times their size on the wire.
const DECODED_FACTOR: usize = 4;

pub struct TablesDoor {
    client: Client,
    service: Arc<Service>,
    /// Lent to callers who bring no writer, so that our own retries cannot duplicate.
    idle_writers: Mutex<Vec<WriterSequence>>,
}

impl TablesDoor {
    pub fn new(service: Arc<Service>) -> Self {
        Self { client: Client { router: service.router.clone() }, service, idle_writers: Mutex::default() }
    }

    async fn write(
        &self,
        table: &TableClient,
        writes: Vec<RowWrite>,
        writer: Option<WriterSequence>,
    ) -> Answer<proto::WriteResponse> {
        let outcomes = match writer {
            Some(writer) => table.write_once(writes, writer).await?,
            None => {
                let idle = self.idle_writers.lock().pop();
                let lent = idle.unwrap_or_else(WriterSequence::first);
                let outcomes = table.write_once(writes, lent).await;
                self.idle_writers.lock().extend(Some(lent.next()).filter(|next| next.sequence > 0));
                outcomes?
            }
        };
        let outcome =
            |outcome: Result<()>| write_response::Outcome { ok: outcome.is_ok(), error: outcome.err().map(Into::into) };
        respond(proto::WriteResponse { outcomes: outcomes.into_iter().map(outcome).collect() })
    }
}

/// What a request does with its rows.
#[derive(Clone, Copy)]
enum Verb {
    Upsert = 0,
    PartialUpsert = 1,
    Delete = 2,
}

/// The caller's writer, with a digest of the whole request: two requests can differ and still give one bucket the
/// same rows. It is taken before the rows are encoded, so a retry has the same one after a column was added.
fn own_writer(writer: Option<proto::Writer>, verb: Verb, rows: &[Row]) -> Result<Option<WriterSequence>> {
    let Some(proto::Writer { id, sequence }) = writer else { return Ok(None) };
    if id < 1 || sequence < 0 {
        bail!(InvalidRequest, "a writer needs an id from InitWriter, and a sequence that is not negative");
    }
    let mut hasher = Sha256::new_with_prefix([verb as u8]);
    for row in rows {
        // Its values are in a sorted map, so the order in which they came makes no difference.
        hasher.update(row.encode_length_delimited_to_vec());
    }
    let digest = hasher.finalize().first_chunk().copied().map(u64::from_le_bytes);
    Ok(Some(WriterSequence { id, sequence, digest }))
}

fn each<T>(rows: Vec<Row>, convert: impl Fn(Row) -> Result<T>) -> Result<Vec<T>> {
    rows.into_iter()
        .enumerate()
        .map(|(index, row)| convert(row).map_err(|e| e.context(format_args!("row {}", index + 1))))
        .collect()
}

fn keys(table: &model::Table, columns: &[usize], rows: Vec<Row>) -> Result<Vec<Vec<Value>>> {
    each(rows, |row| table.pick_key(columns, to_cells(row, table.columns())?))
}

fn partition(name: &str) -> Option<&str> {
    (!name.is_empty()).then_some(name)
}

fn in_messages<T: Message>(items: impl Iterator<Item = T>) -> Vec<Vec<T>> {
    let (mut messages, mut size_bytes) = (Vec::<Vec<T>>::new(), MESSAGE_BYTES);
    for item in items {
        size_bytes += item.encoded_len();
        match messages.last_mut().filter(|_| size_bytes < MESSAGE_BYTES) {
            Some(message) => message.push(item),
            None => {
                size_bytes = item.encoded_len();
                messages.push(vec![item]);
            }
        }
    }
    messages
}

#[tonic::async_trait]
impl Tables for TablesDoor {
    async fn init_writer(&self, _: Request<proto::InitWriterRequest>) -> Answer<proto::InitWriterResponse> {
        respond(proto::InitWriterResponse { writer_id: WriterSequence::random_id() })
    }

    async fn upsert(&self, request: Request<proto::UpsertRequest>) -> Answer<proto::WriteResponse> {
        let (request, budget) = (request.into_inner(), &self.service.budget);
        let table = self.client.table(&request.table).await?;
        let cells_bytes = request.rows.len() * table.table.columns().len() * size_of::<Value>();
        let _permit = budget.routed.try_acquire(request.encoded_len() * DECODED_FACTOR + cells_bytes)?;
        let verb = if request.partial { Verb::PartialUpsert } else { Verb::Upsert };
        let writer = own_writer(request.writer, verb, &request.rows)?;
        let writes =
            each(request.rows, |row| Ok(RowWrite::upsert(to_cells(row, table.table.columns())?, request.partial)))?;
        self.write(&table, writes, writer).await
    }

    async fn delete(&self, request: Request<proto::DeleteRequest>) -> Answer<proto::WriteResponse> {
        let request = request.into_inner();
        let _permit = self.service.budget.routed.try_acquire(request.encoded_len() * DECODED_FACTOR)?;
        let table = self.client.table(&request.table).await?;
        let writer = own_writer(request.writer, Verb::Delete, &request.keys)?;
        let writes =
            keys(&table.table, &table.table.primary_key, request.keys)?.into_iter().map(|key| RowWrite::Delete { key });
        self.write(&table, writes.collect(), writer).await
    }

    async fn lookup(&self, request: Request<proto::LookupRequest>) -> Answer<proto::LookupResponse> {
        let request = request.into_inner();
        let mut reply = self.service.gathering(request.encoded_len(), DECODED_FACTOR)?;
        let table = self.client.table(&request.table).await?;
        let mut results = Vec::new();
        for keys in keys(&table.table, &table.table.primary_key, request.keys)?.chunks(1024) {
            for row in table.lookup(keys).await? {
                let row = row.map(|row| from_row(row, table.table.columns()));
                reply.add(row.as_ref().map_or(0, Row::encoded_len))?;
                results.push(lookup_response::Result { found: row.is_some(), row });
            }
        }
        respond(proto::LookupResponse { results })
    }

    async fn prefix_lookup(&self, request: Request<proto::PrefixLookupRequest>) -> Answer<proto::PrefixLookupResponse> {
        let request = request.into_inner();
        let mut reply = self.service.gathering(request.encoded_len(), DECODED_FACTOR)?;
        let table = self.client.table(&request.table).await?;
        let mut results = Vec::new();
        for prefix in keys(&table.table, &table.table.prefix_columns()?, request.prefixes)? {
            let (mut scan, mut rows) = (table.prefix_lookup(&prefix).await?, Vec::new());
            while let Some(page) = scan.next_page().await? {
                for row in page.into_iter().map(|row| from_row(row, table.table.columns())) {
                    reply.add(row.encoded_len())?;
                    rows.push(row);
                }
            }
            results.push(prefix_lookup_response::Result { rows });
        }
        respond(proto::PrefixLookupResponse { results })
    }

    type ScanStream = Stream<proto::ScanResponse>;

    async fn scan(&self, request: Request<proto::ScanRequest>) -> Answer<Self::ScanStream> {
        let (request, permit) = (request.into_inner(), self.service.budget.routed.try_acquire(MESSAGE_BYTES)?);
        let table = self.client.table(&request.table).await?;
        let scan = table.scan(partition(&request.partition), request.limit).await?;
        let pages = stream::try_unfold((scan, table, permit), |(mut scan, table, permit)| async move {
            let Some(page) = scan.next_page().await? else { return Ok(None) };
            let messages = in_messages(page.into_iter().map(|row| from_row(row, table.table.columns())));
            Ok::<_, tonic::Status>(Some((
                stream::iter(messages).map(|rows| Ok(proto::ScanResponse { rows })),
                (scan, table, permit),
            )))
        });
        respond(pages.try_flatten().boxed())
    }

    async fn count(&self, request: Request<proto::CountRequest>) -> Answer<proto::CountResponse> {
        let request = request.into_inner();
        respond(proto::CountResponse {
            rows: self.client.table(&request.table).await?.count(partition(&request.partition)).await?,
        })
    }

    type ChangesStream = Stream<proto::ChangesResponse>;

    async fn changes(&self, request: Request<proto::ChangesRequest>) -> Answer<Self::ChangesStream> {
        let (request, permit) = (request.into_inner(), self.service.budget.routed.try_acquire(FOLLOWER_BYTES)?);
        let table = self.client.table(&request.table).await?;
        let mut from = ChangesFrom::default();
        from.offsets = request.from_offsets.into_iter().map(|at| ((at.partition, at.bucket), at.offset)).collect();
        from.partition = partition(&request.partition).map(Into::into);
        from.follow = request.follow;
        from.time_ms = request.from_time_ms;
        let batches = stream::try_unfold((table.changes(from).await?, permit), |(mut changes, permit)| async move {
            let Some(batch) = changes.next_batch().await? else { return Ok(None) };
            let messages = in_messages(batch.into_iter().map(|change| proto::Change {
                partition: change.partition,
                historical: change.historical,
                bucket: change.bucket,
                offset: change.offset,
                time_ms: change.time_ms,
                op: change.op as i32,
                row: Some(from_row(change.row, &changes.schema().columns)),
            }));
            Ok::<_, tonic::Status>(Some((
                stream::iter(messages).map(|changes| Ok(proto::ChangesResponse { changes })),
                (changes, permit),
            )))
        });
        respond(batches.try_flatten().boxed())
    }
}
