//! The predicates with which Fluss's readers spare themselves batches. They filter what they get again, so a doubt
//! keeps a batch.

use std::cmp::Ordering;

use prost::Message;

use super::json;
use crate::model::{Field, Result, Table, TypeKind, Value};
use crate::proto::fluss;
use crate::record::{Cells, ChangeBatch, decode_cell};

/// Of a request's predicates. More would cost more than they save.
pub const BYTES_MAX: usize = 32 << 10;

pub enum Filter {
    All(Vec<Filter>),
    Any(Vec<Filter>),
    Leaf { column: usize, function: i32, values: Vec<Value> },
}

const UNKNOWN: Filter = Filter::All(Vec::new());

impl Filter {
    /// `None` if every batch is to be sent. The changes of a table with a key belong together.
    pub fn new(encoded: &[u8], table: &Table) -> Option<Self> {
        let predicate = fluss::Predicate::decode(encoded).ok().filter(|_| table.is_log())?;
        Some(Self::of(&predicate, (table.columns(), &json::column_ids(table.columns()))))
    }

    fn of(predicate: &fluss::Predicate, (columns, ids): (&[Field], &[i32])) -> Self {
        let leaf = |leaf: &fluss::LeafPredicate| {
            let column = ids.binary_search(&leaf.field_id).ok()?;
            let values = leaf.literals.iter().map(|literal| value(literal, &columns[column].data_type.kind));
            Some(Self::Leaf { column, function: leaf.function, values: values.collect::<Option<_>>()? })
        };
        let Some(fluss::CompoundPredicate { function, children }) = &predicate.compound else {
            return predicate.leaf.as_ref().and_then(leaf).unwrap_or(UNKNOWN);
        };
        let parts = children.iter().map(|child| Self::of(child, (columns, ids))).collect();
        match function {
            0 => Self::All(parts),
            1 => Self::Any(parts),
            _ => UNKNOWN,
        }
    }

    pub fn may_match(&self, table: &Table, batch: &ChangeBatch) -> bool {
        let Ok(columns) = table.columns_at(batch.header.schema_id) else { return true };
        let (mut cells, mut is_found) = (Cells::default(), false);
        let searched = batch.each_row(columns, |_, row| {
            if !is_found {
                cells.locate(columns, row)?;
                let cell = |column: usize| match columns
                    .get(column)
                    .and_then(|field| Some((field, cells.get(row, column)?)))
                {
                    Some((field, cell)) => decode_cell(&field.data_type, cell),
                    None => Ok(Value::Null),
                };
                is_found = self.may_hold(&cell);
            }
            Ok(())
        });
        is_found || searched.is_err()
    }

    fn may_hold(&self, cell: &impl Fn(usize) -> Result<Value>) -> bool {
        match self {
            Self::All(parts) => parts.iter().all(|part| part.may_hold(cell)),
            Self::Any(parts) => parts.iter().any(|part| part.may_hold(cell)),
            Self::Leaf { column, function, values } => {
                cell(*column).map_or(true, |own| may_hold(*function, &own, values))
            }
        }
    }
}

fn may_hold(function: i32, own: &Value, values: &[Value]) -> bool {
    let compares = |accepts: fn(Ordering) -> bool| move |other: &Value| order(own, other).is_none_or(accepts);
    match (function, own, values) {
        (6, ..) => own.is_null(),
        (0..=12, Value::Null, _) => false,
        (0 | 11, ..) => values.iter().any(compares(Ordering::is_eq)),
        (1 | 12, ..) => values.iter().all(compares(Ordering::is_ne)),
        (2, ..) => values.iter().all(compares(Ordering::is_lt)),
        (3, ..) => values.iter().all(compares(Ordering::is_le)),
        (4, ..) => values.iter().all(compares(Ordering::is_gt)),
        (5, ..) => values.iter().all(compares(Ordering::is_ge)),
        (8, Value::String(own), [Value::String(part)]) => own.starts_with(part),
        (9, Value::String(own), [Value::String(part)]) => own.contains(part),
        (10, Value::String(own), [Value::String(part)]) => own.ends_with(part),
        _ => true,
    }
}

/// Engines disagree on NaN and on the two zeros.
fn order(own: &Value, other: &Value) -> Option<Ordering> {
    let order = own.order(other);
    match (own, other) {
        (Value::Float(a), Value::Float(b)) if a.partial_cmp(b) != order => None,
        (Value::Double(a), Value::Double(b)) if a.partial_cmp(b) != order => None,
        _ => order,
    }
}

/// `None` if it cannot be compared for sure, as a `CHAR` with its padding.
fn value(literal: &fluss::Literal, kind: &TypeKind) -> Option<Value> {
    Some(match kind {
        TypeKind::Boolean => Value::Boolean(literal.boolean?),
        TypeKind::TinyInt | TypeKind::SmallInt | TypeKind::Int => Value::Int(literal.int?.into()),
        TypeKind::BigInt => Value::Int(literal.long?),
        TypeKind::Float => Value::Float(literal.float?),
        TypeKind::Double => Value::Double(literal.double?),
        TypeKind::String => Value::String(literal.text.clone()?),
        TypeKind::Date => Value::Date(literal.long?.try_into().ok()?),
        TypeKind::Time(_) => Value::Time(literal.int?),
        TypeKind::Decimal { scale, .. } => Value::Decimal { unscaled: unscaled(literal)?, scale: *scale },
        TypeKind::Timestamp(_) | TypeKind::TimestampLtz(_) => {
            Value::Timestamp { millis: literal.millis?, nanos: literal.nanos.unwrap_or(0).try_into().ok()? }
        }
        _ => return None,
    })
}

fn unscaled(literal: &fluss::Literal) -> Option<i128> {
    let Some(bytes) = &literal.decimal_bytes else { return literal.decimal.map(Into::into) };
    let (first, rest) = bytes.split_first().filter(|_| bytes.len() <= 16)?;
    Some(rest.iter().fold(i128::from(*first as i8), |high, byte| high << 8 | i128::from(*byte)))
}
