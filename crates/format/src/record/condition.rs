//! What a write or a filter asks of a row. Encoded, no condition is empty, and "absent" is a zero. A one is followed by
//! comparisons, each a column's position, an operator, and a cell with its length, which is empty for null.

use std::cmp::Ordering;

use super::cursor::{Cursor, put_prefixed, put_varint};
use super::row::{Cells, decode_cell, encode_cell};
use crate::model::text::quote;
use crate::model::{DataType, Field, Result, Table, Value, bail, error, position};

const ABSENT: u8 = 0;
const PRESENT: u8 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operator {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}

/// A column against a value. Null equals only null, and is neither less nor greater than anything.
#[derive(Clone, Debug, PartialEq)]
pub struct Comparison {
    pub column: String,
    pub operator: Operator,
    pub value: Value,
}

/// What a key must hold for a write to it to be applied.
#[derive(Clone, Debug, PartialEq)]
pub enum Condition {
    Absent,
    Present,
    /// A row of which all of these hold.
    All(Vec<Comparison>),
}

impl Operator {
    #[doc(hidden)]
    pub fn from_number(number: i32) -> Result<Self> {
        use Operator::*;
        let all = [Equal, NotEqual, Less, LessOrEqual, Greater, GreaterOrEqual];
        all.into_iter().find(|known| *known as i32 == number).ok_or_else(|| error!(InvalidRequest, "unknown operator"))
    }

    fn is_ordering(self) -> bool {
        !matches!(self, Self::Equal | Self::NotEqual)
    }

    /// `None` is for two that differ and have no order.
    fn accepts(self, order: Option<Ordering>) -> bool {
        match self {
            Self::Equal => order.is_some_and(Ordering::is_eq),
            Self::NotEqual => order.is_none_or(Ordering::is_ne),
            Self::Less => order.is_some_and(Ordering::is_lt),
            Self::LessOrEqual => order.is_some_and(Ordering::is_le),
            Self::Greater => order.is_some_and(Ordering::is_gt),
            Self::GreaterOrEqual => order.is_some_and(Ordering::is_ge),
        }
    }
}

impl Comparison {
    pub fn new(column: impl Into<String>, operator: Operator, value: impl Into<Value>) -> Self {
        Self { column: column.into(), operator, value: value.into() }
    }

    fn encode(&self, fields: &[Field], out: &mut Vec<u8>) -> Result<()> {
        let (column, mut cell) = (position(fields, &self.column)?, Vec::new());
        let data_type = &fields[column].data_type;
        let in_column = |error: crate::model::Error| error.context(format_args!("column {}", quote(&self.column)));
        if !self.value.is_null() {
            encode_cell(data_type, &self.value, &mut cell).map_err(in_column)?;
        }
        check_operator(self.operator, data_type, &cell).map_err(in_column)?;
        put_varint(out, column as u64);
        out.push(self.operator as u8);
        put_prefixed(out, &cell);
        Ok(())
    }
}

fn check_operator(operator: Operator, data_type: &DataType, cell: &[u8]) -> Result<()> {
    if operator.is_ordering() && (cell.is_empty() || data_type.is_nested()) {
        bail!(InvalidRequest, "null, arrays, maps and rows have no order, so they can only be equal or not");
    }
    Ok(())
}

impl Condition {
    #[doc(hidden)]
    pub fn encode(&self, fields: &[Field]) -> Result<Vec<u8>> {
        let mut out = Vec::with_capacity(16);
        out.push(if *self == Self::Absent { ABSENT } else { PRESENT });
        if let Self::All(comparisons) = self {
            comparisons.iter().try_for_each(|comparison| comparison.encode(fields, &mut out))?;
        }
        Ok(out)
    }
}

/// An encoded condition.
#[derive(Clone, Copy)]
pub struct Test<'a>(pub &'a [u8]);

impl<'a> Test<'a> {
    /// Adds it to a list, which has one for each record of a batch.
    pub fn append_to(self, list: &mut Vec<u8>) {
        put_prefixed(list, self.0);
    }

    pub fn next_in(list: &mut Cursor<'a>) -> Result<Self> {
        list.prefixed().map(Self)
    }

    fn comparisons(self) -> impl Iterator<Item = Result<(usize, Operator, &'a [u8])>> {
        let mut cursor = Cursor::new(self.0.get(1..).unwrap_or_default());
        std::iter::from_fn(move || {
            let has_more = !cursor.rest.is_empty();
            let mut read = || {
                let (column, [operator]) = (cursor.varint32()? as usize, cursor.array()?);
                Ok((column, Operator::from_number(operator.into())?, cursor.prefixed()?))
            };
            has_more.then(&mut read)
        })
    }

    /// For one that is not trusted.
    pub fn check(self, fields: &[Field]) -> Result<()> {
        if !matches!(self.0, [] | [ABSENT] | [PRESENT, ..]) {
            bail!(InvalidRequest, "the condition is malformed");
        }
        self.comparisons().try_for_each(|comparison| {
            let (column, operator, cell) = comparison?;
            let Some(Field { data_type, .. }) = fields.get(column) else {
                bail!(InvalidRequest, "the condition names column {column}, but there are {}", fields.len());
            };
            (!cell.is_empty()).then(|| decode_cell(data_type, cell)).transpose()?;
            check_operator(operator, data_type, cell)
        })
    }

    /// Of a row as it is stored, behind its schema's id.
    pub fn holds_of_value(self, table: &Table, value: &[u8], cells: &mut Cells) -> Result<bool> {
        let mut row = Cursor::new(value);
        self.holds(table.columns_at(u16::from_le_bytes(row.array()?))?, Some(row.rest), cells)
    }

    /// `fields` are those of the row's own schema. It has null in the columns that were added since.
    pub fn holds(self, fields: &[Field], row: Option<&[u8]>, cells: &mut Cells) -> Result<bool> {
        let row = match (self.0, row) {
            ([], _) => return Ok(true),
            ([ABSENT], row) => return Ok(row.is_none()),
            (_, None) => return Ok(false),
            (_, Some(row)) => row,
        };
        cells.locate(fields, row)?;
        for comparison in self.comparisons() {
            let (column, operator, wanted) = comparison?;
            let own = fields.get(column).and_then(|_| cells.get(row, column)).unwrap_or_default();
            let order = match own == wanted {
                true => Some(Ordering::Equal),
                false if own.is_empty() || wanted.is_empty() => None,
                false => {
                    let data_type = &fields[column].data_type;
                    let (own, wanted) = (decode_cell(data_type, own)?, decode_cell(data_type, wanted)?);
                    if own == wanted { Some(Ordering::Equal) } else { own.order(&wanted) }
                }
            };
            if !operator.accepts(order) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::Operator::*;
    use super::*;
    use crate::model::text;
    use crate::record::encode_row;

    #[test]
    fn values_compare_as_their_types_do() {
        for (data_type, own, operator, wanted, expected) in [
            ("INT", "-1", Less, "1", true),
            ("INT", "128", Greater, "127", true),
            ("INT", "5", GreaterOrEqual, "5", true),
            ("INT", "5", NotEqual, "5", false),
            ("INT", "null", Equal, "null", true),
            ("INT", "null", NotEqual, "5", true),
            ("INT", "null", LessOrEqual, "5", false),
            ("INT", "5", NotEqual, "null", true),
            ("STRING", "b", Greater, "abc", true),
            ("DOUBLE", "-0.0", Equal, "0.0", true),
            ("DECIMAL(30,2)", "-1.50", Less, "1.25", true),
            ("TIMESTAMP(6)", "2026-01-01T00:00:00.000001", Greater, "2026-01-01T00:00:00", true),
        ] {
            let fields = Field::parse_list(&format!("a {data_type}")).unwrap();
            let value =
                |text| if text == "null" { Value::Null } else { text::parse(text, &fields[0].data_type).unwrap() };
            let (own_value, mut row, cells) = (value(own), Vec::new(), &mut Cells::default());
            encode_row(&fields, |_| Some(&own_value), &mut row, cells).unwrap();
            let encoded = Condition::All(vec![Comparison::new("a", operator, value(wanted))]).encode(&fields).unwrap();
            Test(&encoded).check(&fields).unwrap();
            assert_eq!(Test(&encoded).holds(&fields, Some(&row), cells), Ok(expected), "{own} {operator:?} {wanted}");
            assert_eq!(Test(&encoded).holds(&fields, None, cells), Ok(false));
            assert!(Test(&encoded[..encoded.len() - 1]).check(&fields).is_err());
        }
    }
}
