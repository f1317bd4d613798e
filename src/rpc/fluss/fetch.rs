//! The changelog, turned into Fluss's log batches.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;

use super::filter::{self, Filter};
use super::refusal::{self, Answer, INVALID_PROJECTION, INVALID_TIMESTAMP, refusal, split};
use super::{Call, bucket_id};
use crate::model::{ArrowCompression, ErrorCode, Operation, Result, RowFormat, Table, error};
use crate::proto::fluss;
use crate::record::log_batch::{self, Compression, Projection};
use crate::record::{ChangeBatch, row_log_batch};
use crate::runtime::now_ms;
use crate::service::{Reach, Wanted};

/// A reply takes no further batch once converting has added this much. Nulls and short texts can grow without bound.
const GROWTH_BYTES_MAX: usize = 4 << 20;
const EARLIEST: i64 = -2;
/// A client's clock may be a little ahead of ours.
const CLOCK_SLACK_MS: i64 = 1000;

/// How a reader wants its batches.
pub enum Layout {
    /// With these columns only, if any are given.
    Arrow(Option<Vec<usize>>),
    Rows(RowFormat),
}

impl Layout {
    pub fn whole(call: &Call, table: &Table) -> Self {
        call.log_rows(table).map_or(Self::Arrow(None), Self::Rows)
    }
}

/// Appends the batch as Fluss's clients read it. It keeps its own schema.
pub fn write_batch(out: &mut Vec<u8>, table: &Table, batch: &ChangeBatch, layout: &Layout) -> Result<()> {
    let (own, header) = (&batch.header, batch.header.for_fluss());
    let late = |_| error!(UnknownTableOrBucket, "schema {} is not known here yet", own.schema_id);
    let columns = table.columns_at(own.schema_id).map_err(late)?;
    let positions = match layout {
        Layout::Arrow(positions) => positions.as_deref(),
        Layout::Rows(format) => return row_log_batch::write(out, table, columns, batch, *format),
    };
    let projection = positions.map(|positions| Projection { positions, latest_fields: table.columns() });
    if let Some(message) = batch.arrow_message() {
        return log_batch::write_payload(out, &header, columns, &message, projection);
    }
    let (changes, rows): (Vec<_>, Vec<_>) =
        batch.records().map(|record| record.map(|r| (r.op.fluss_change_type(), r.row))).collect::<Result<_>>()?;
    let compression = match table.options.compression {
        ArrowCompression::None => Compression::None,
        ArrowCompression::Lz4 => Compression::Lz4,
        ArrowCompression::Zstd(level) => Compression::Zstd(level),
    };
    log_batch::write_changes(
        out,
        &header,
        columns,
        (!table.is_log()).then_some(&changes),
        &rows,
        projection,
        compression,
    )
}

/// How one table's batches are to be sent.
struct Shape {
    table: Arc<Table>,
    layout: Layout,
    filter: Option<Filter>,
}

fn shape(call: &Call, request: &fluss::TableFetch) -> Answer<Arc<Shape>> {
    let table = call.table(request.table_id)?;
    call.permit_reading(request.table_id)?;
    request
        .buckets
        .iter()
        .try_for_each(|entry| call.check_bucket_count(request.table_id, entry.partition_id, entry.bucket_count))?;
    let positions = request.projected.then(|| Vec::from_iter(request.columns.iter().map(|column| *column as usize)));
    let is_valid = |positions: &Vec<_>| {
        positions.is_sorted_by(|a, b| a < b) && positions.last().is_some_and(|last| *last < table.columns().len())
    };
    if !positions.as_ref().is_none_or(is_valid) {
        return Err(refusal(
            INVALID_PROJECTION,
            format_args!("a projection must list some of the {} columns, in ascending order", table.columns().len()),
        ));
    }
    let layout = match (Layout::whole(call, &table), positions) {
        (whole, None) => whole,
        (Layout::Arrow(_), positions) => Layout::Arrow(positions),
        _ => return Err(refusal(INVALID_PROJECTION, "only a log in the ARROW format is projected by the server")),
    };
    let filter = request.filter.as_ref().and_then(|predicate| Filter::new(predicate, &table));
    Ok(Arc::new(Shape { table, layout, filter }))
}

#[derive(Default)]
struct Converted {
    records: Bytes,
    filtered_until: Option<i64>,
}

/// Stops before a batch that the layout cannot hold, so that a reader fails only once it has come to that one.
fn write_batches(shape: &Shape, batches: &[ChangeBatch]) -> Answer<Converted> {
    let stored_bytes = batches.iter().map(|batch| batch.bytes.len()).sum();
    let (mut out, mut filtered_until) = (Vec::with_capacity(stored_bytes), None);
    for batch in batches {
        if out.len() > stored_bytes + GROWTH_BYTES_MAX {
            break;
        }
        if shape.filter.as_ref().is_some_and(|filter| !filter.may_match(&shape.table, batch)) {
            filtered_until = Some(batch.header.end_offset() as i64);
            continue;
        }
        match write_batch(&mut out, &shape.table, batch, &shape.layout) {
            Ok(()) => filtered_until = None,
            Err(_) if !out.is_empty() => break,
            // Readers retry the usual code for a bad record for ever, and report this one.
            Err(error) if error.code == ErrorCode::InvalidRecord => {
                let next = batch.header.end_offset();
                let project = if matches!(shape.layout, Layout::Arrow(_)) { "leave that column out, or " } else { "" };
                let message = format_args!("{}; {project}go on from offset {next}", error.message);
                return Err(refusal(INVALID_PROJECTION, message));
            }
            Err(error) => return Err(refusal::of_fetch(error)),
        }
    }
    Ok(Converted { records: out.into(), filtered_until })
}

async fn convert(shape: Arc<Shape>, batches: Vec<ChangeBatch>) -> Answer<Converted> {
    if batches.is_empty() {
        return Ok(Converted::default());
    }
    let written = tokio::task::spawn_blocking(move || write_batches(&shape, &batches));
    written.await.map_err(|_| error!(Unavailable, "the server is stopping"))?
}

pub async fn fetch_log(call: Call, mut request: fluss::FetchLog) -> Answer<fluss::FetchLogReply> {
    if request.tables.iter().flat_map(|table| &table.filter).map(Bytes::len).sum::<usize>() > filter::BYTES_MAX {
        request.tables.iter_mut().for_each(|table| table.filter = None);
    }
    let (shapes, mut wanted) = (Vec::from_iter(request.tables.iter().map(|table| shape(&call, table))), Vec::new());
    for (table, _) in request.tables.iter().zip(&shapes).filter(|(_, shape)| shape.is_ok()) {
        wanted.extend(table.buckets.iter().map(|entry| Wanted {
            bucket: bucket_id(table.table_id, entry.partition_id, entry.bucket),
            offset: (entry.offset != EARLIEST).then_some(entry.offset as u64),
            max_bytes: entry.max_bytes.max(0) as usize,
        }));
    }
    let wait_ms = if shapes.iter().all(Answer::is_ok) { request.max_wait_ms.unwrap_or(0).max(0) } else { 0 };
    let (max_bytes, max_wait) = (request.max_bytes.max(1) as usize, Duration::from_millis(wait_ms as u64));
    let fetch =
        call.service.fetch_at_least(&wanted, request.min_bytes.unwrap_or(0).max(0) as usize..max_bytes, max_wait);
    let mut fetched =
        fetch.await.unwrap_or_else(|error| wanted.iter().map(|_| Err(error.clone())).collect()).into_iter();
    let mut tables = Vec::new();
    for (table, shape) in request.tables.iter().zip(shapes) {
        let mut buckets = Vec::new();
        for &fluss::BucketFetch { partition_id, bucket, .. } in &table.buckets {
            let answer = async {
                let shape = shape.clone()?;
                let mut fetched = fetched.next().expect("each bucket has a result").map_err(refusal::of_fetch)?;
                let Converted { records, filtered_until } =
                    convert(shape, std::mem::take(&mut fetched.batches)).await?;
                Ok(fluss::BucketFetched {
                    high_watermark: Some(fetched.high_watermark as i64),
                    log_start: fetched.log_start.map(|start| start as i64),
                    records: Some(call.service.budget.reads.charge_for(records)),
                    filtered_until,
                    ..Default::default()
                })
            };
            let (code, message, found) = split(answer.await);
            buckets.push(fluss::BucketFetched { partition_id, bucket, code, message, ..found.unwrap_or_default() });
        }
        tables.push(fluss::TableFetched { table_id: table.table_id, buckets });
    }
    Ok(fluss::FetchLogReply { tables })
}

pub async fn list_offsets(call: Call, request: fluss::ListOffsets) -> Answer<fluss::ListOffsetsReply> {
    // The sink of an aggregation table asks too.
    call.service.permit_rows(&call.caller, Operation::Describe, request.table_id as u64)?;
    let offset = async |bucket| -> Answer<_> {
        let id = bucket_id(request.table_id, request.partition_id, bucket);
        call.check_bucket_count(request.table_id, request.partition_id, request.bucket_count)?;
        let time_ms = match (request.kind, request.time_ms) {
            (0 | 1, _) => None,
            (2, Some(time_ms)) if time_ms <= now_ms() + CLOCK_SLACK_MS => Some(time_ms),
            (2, _) => return Err(refusal(INVALID_TIMESTAMP, "the time is missing, or in the future")),
            (other, _) => return Err(error!(InvalidRequest, "{other} is not a kind of offset").into()),
        };
        let offsets = call.service.offsets(Reach::Persistently, id, time_ms).await?;
        Ok(offsets.at_time.unwrap_or(if request.kind == 0 { offsets.log_start } else { offsets.high_watermark }) as i64)
    };
    let mut buckets = Vec::new();
    for chunk in request.buckets.chunks(64) {
        let answers = join_all(Vec::from_iter(chunk.iter().copied().map(&offset))).await.into_iter().map(split);
        buckets.extend(chunk.iter().zip(answers).map(|(&bucket, (code, message, offset))| fluss::BucketListed {
            bucket,
            code,
            message,
            offset,
        }));
    }
    Ok(fluss::ListOffsetsReply { buckets })
}
