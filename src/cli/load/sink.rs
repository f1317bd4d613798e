//! Sends the rows of a load, in order.

use crate::cli::input::Rows;
use crate::client::{Mutation, Outcome, TableClient, WriteOptions, Writer};
use crate::model::{Error, Result, Value};

const CHUNK_ROWS: usize = 16 << 10;
const CHUNK_BYTES: usize = 4 << 20;

pub enum Sink {
    /// Every row writes the same columns.
    Alike(Box<Writer>),
    /// Each row writes its own columns, which a `Writer` cannot do.
    Varied(Box<Chunks>),
}

impl Sink {
    pub fn whole(table: &TableClient) -> Self {
        Self::Alike(Box::new(table.writer()))
    }

    /// Writes only the columns that each row has.
    pub fn partial(table: &TableClient, rows: &Rows) -> Result<Self> {
        // This also checks that the table takes partial updates.
        let present: Vec<_> = rows.present.iter().map(|column| &table.schema().columns[*column].name).collect();
        let writer = table.partial_writer(&present)?;
        Ok(match rows.own_columns() {
            None => Self::Alike(Box::new(writer)),
            Some(_) => Self::Varied(Box::new(Chunks::new(table))),
        })
    }

    /// `row` is the one that `rows` returned last.
    pub async fn write(&mut self, row: &mut Vec<Value>, rows: &Rows<'_>) -> Result<()> {
        match self {
            Self::Alike(writer) => writer.upsert(row).await.map_err(|error| error.context(rows.place())),
            Self::Varied(chunks) => chunks.push(std::mem::take(row), rows).await,
        }
    }

    pub async fn flush(&mut self) -> Result<()> {
        match self {
            Self::Alike(writer) => writer.flush().await,
            Self::Varied(chunks) => chunks.send().await,
        }
    }

    pub fn acknowledged_rows(&self) -> u64 {
        match self {
            Self::Alike(writer) => writer.acknowledged_rows(),
            Self::Varied(chunks) => chunks.acknowledged_rows,
        }
    }
}

/// Sends a chunk of rows only when the one before is acknowledged.
pub struct Chunks {
    table: TableClient,
    pending: Vec<Mutation>,
    pending_bytes: usize,
    first_place: String,
    acknowledged_rows: u64,
    failure: Option<Error>,
}

impl Chunks {
    fn new(table: &TableClient) -> Self {
        Self {
            table: table.clone(),
            pending: Vec::new(),
            pending_bytes: 0,
            first_place: String::new(),
            acknowledged_rows: 0,
            failure: None,
        }
    }

    async fn push(&mut self, row: Vec<Value>, rows: &Rows<'_>) -> Result<()> {
        if self.pending.is_empty() {
            self.first_place = rows.place();
        }
        let targets = rows.own_columns().unwrap_or(&rows.present).iter().map(|column| *column as u32).collect();
        self.pending_bytes += row.iter().map(memory_bytes).sum::<usize>();
        self.pending.push(Mutation::of_columns(row, targets));
        if self.pending.len() == CHUNK_ROWS || self.pending_bytes >= CHUNK_BYTES { self.send().await } else { Ok(()) }
    }

    async fn send(&mut self) -> Result<()> {
        if !self.pending.is_empty() {
            let sent = self.table.write(std::mem::take(&mut self.pending), WriteOptions::default()).await;
            self.pending_bytes = 0;
            self.acknowledged_rows +=
                sent.iter().flatten().filter(|outcome| matches!(outcome, Outcome::Applied(_))).count() as u64;
            let failed = |outcome| if let Outcome::Failed(error) = outcome { Some(error) } else { None };
            let failure = sent.map_or_else(Some, |outcomes| outcomes.into_iter().find_map(failed));
            self.failure = failure.map(|error| error.context(format_args!("counting from {}", self.first_place)));
        }
        self.failure.clone().map_or(Ok(()), Err)
    }
}

fn memory_bytes(value: &Value) -> usize {
    let held = match value {
        Value::String(text) => text.len(),
        Value::Bytes(bytes) => bytes.len(),
        Value::Array(items) | Value::Row(items) => items.iter().map(memory_bytes).sum(),
        Value::Map(entries) => entries.iter().map(|(key, value)| memory_bytes(key) + memory_bytes(value)).sum(),
        _ => 0,
    };
    size_of::<Value>() + held
}
