//! Conditions and filters as they are typed: `left>=10`.

use super::input::find_column;
use crate::client::{Comparison, Operator};
use crate::model::text::{self, quote};
use crate::model::{Result, Table, Value};

/// The longer first.
const OPERATORS: [(&str, Operator); 7] = [
    ("!=", Operator::NotEqual),
    ("<>", Operator::NotEqual),
    ("<=", Operator::LessOrEqual),
    (">=", Operator::GreaterOrEqual),
    ("=", Operator::Equal),
    ("<", Operator::Less),
    (">", Operator::Greater),
];
const NULL_TESTS: [(&str, Operator); 2] = [(" is null", Operator::Equal), (" is not null", Operator::NotEqual)];

#[derive(Clone)]
pub struct Typed {
    column: String,
    operator: Operator,
    /// `None` is null.
    value: Option<String>,
}

pub fn parse(text: &str) -> Result<Typed, &'static str> {
    let compared = text.find(['!', '<', '>', '=']).and_then(|at| {
        let (column, rest) = text.split_at(at);
        let (sign, operator) = OPERATORS.into_iter().find(|(sign, _)| rest.starts_with(sign))?;
        // Spaces are the value's own, unless they stand on both sides of the sign.
        let value = &rest[sign.len()..];
        Some((column, operator, Some(if column.ends_with(' ') { value.trim_start() } else { value }.into())))
    });
    let tested = || {
        NULL_TESTS.into_iter().find_map(|(words, operator)| {
            let (column, end) = text.split_at_checked(text.len().checked_sub(words.len())?)?;
            end.eq_ignore_ascii_case(words).then_some((column, operator, None))
        })
    };
    let (column, operator, value) = compared.or_else(tested).ok_or(
        "expected a comparison like left=10, 'left>=10' or 'by is null'; in a shell, quote one that has < or >",
    )?;
    Ok(Typed { column: column.trim().into(), operator, value })
}

/// A column may be spelled in another case.
pub fn position(table: &Table, name: &str) -> Result<usize> {
    find_column(table.columns(), name).map_or_else(|| table.descriptor.schema.position(name), Ok)
}

/// A column's position, and a value of its type.
pub fn cell(table: &Table, name: &str, text: &str) -> Result<(usize, Value)> {
    let column = position(table, name)?;
    let value = text::parse(text, &table.columns()[column].data_type);
    Ok((column, value.map_err(|e| e.context(format_args!("column {}", quote(name))))?))
}

pub fn bind(table: &Table, typed: &[Typed]) -> Result<Vec<Comparison>> {
    let bind = |Typed { column, operator, value }: &Typed| {
        let (column, value) = match value {
            Some(text) => cell(table, column, text)?,
            None => (position(table, column)?, Value::Null),
        };
        Ok(Comparison::new(&table.columns()[column].name, *operator, value))
    };
    typed.iter().map(bind).collect()
}
