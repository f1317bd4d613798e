//! Which rows have outlived `table.kv.ttl`. Such a row counts as absent, and stays stored until its delete is logged.

use std::sync::Arc;

use crate::model::{ErrorCode, Result, Table, TypeKind, Value, millis};
use crate::record::{Cells, Cursor, decode_cell};

/// What follows the row in a stored value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stamp {
    None,
    /// The time of the batch that last changed it.
    WriteTime,
}

impl Stamp {
    pub fn of(table: &Table) -> Self {
        if table.options.row_ttl.is_some_and(|ttl| ttl.time_column.is_none()) { Self::WriteTime } else { Self::None }
    }

    /// The value as clients know it, and its time.
    pub fn split(self, stored: &[u8]) -> (&[u8], Option<i64>) {
        match stored.split_last_chunk().filter(|_| self == Self::WriteTime) {
            Some((value, stamp)) => (value, Some(i64::from_le_bytes(*stamp))),
            None => (stored, None),
        }
    }
}

/// A table's rule at one moment.
#[derive(Clone)]
pub struct Lifetime {
    table: Arc<Table>,
    time_column: Option<usize>,
    /// Rows of an earlier time have expired.
    horizon_ms: i64,
}

impl Lifetime {
    /// `None` if the table's rows live for ever. Without a time, nothing has expired.
    pub fn at(table: &Arc<Table>, now_ms: impl FnOnce() -> Option<i64>) -> Option<Self> {
        let ttl = table.options.row_ttl?;
        let is_local = |column: usize| matches!(table.columns()[column].data_type.kind, TypeKind::Timestamp(_));
        let horizon = now_ms().map(|now_ms| now_ms.saturating_sub(millis(ttl.duration)));
        let horizon = if ttl.time_column.is_some_and(is_local) { horizon.and_then(as_local_time) } else { horizon };
        Some(Self { table: table.clone(), time_column: ttl.time_column, horizon_ms: horizon.unwrap_or(i64::MIN) })
    }

    /// Negative once it has expired, and `None` if it never will.
    pub(super) fn left_ms(
        &self,
        (schema_id, row): (u16, &[u8]),
        written_ms: Option<i64>,
        cells: &mut Cells,
    ) -> Result<Option<i64>> {
        let time_ms = match self.time_column {
            None => written_ms,
            Some(column) => {
                // A column may have been added while the read waited for its turn.
                let columns =
                    self.table.columns_at(schema_id).map_err(|e| e.with_code(ErrorCode::UnknownTableOrBucket))?;
                cells.locate(columns, row)?;
                match cells.get(row, column).map(|cell| decode_cell(&columns[column].data_type, cell)).transpose()? {
                    Some(Value::Int(millis) | Value::Timestamp { millis, .. }) => Some(millis),
                    _ => None,
                }
            }
        };
        Ok(time_ms.map(|time_ms| time_ms.saturating_sub(self.horizon_ms)))
    }

    /// Likewise, of a stored value.
    pub fn stored_left_ms(&self, stored: &[u8], cells: &mut Cells) -> Result<Option<i64>> {
        let (value, written_ms) = Stamp::of(&self.table).split(stored);
        let mut value = Cursor::new(value);
        self.left_ms((u16::from_le_bytes(value.array()?), value.rest), written_ms, cells)
    }

    /// A stored value as clients see it: without its stamp, or empty if it has expired.
    pub fn visible<'a>(&self, stored: &'a [u8], cells: &mut Cells) -> Result<&'a [u8]> {
        let is_gone = stored.is_empty() || self.stored_left_ms(stored, cells)?.is_some_and(i64::is_negative);
        Ok(if is_gone { &[] } else { Stamp::of(&self.table).split(stored).0 })
    }
}

/// Fluss reads a time without a zone in that of the server.
fn as_local_time(time_ms: i64) -> Option<i64> {
    let offset = jiff::tz::TimeZone::system().to_offset(jiff::Timestamp::from_millisecond(time_ms).ok()?);
    Some(time_ms + i64::from(offset.seconds()) * 1000)
}
