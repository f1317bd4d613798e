//! Whole files in, types and values out.

mod delimited;
mod json;
mod parquet;

use std::io::Write;

use clap::Parser;

use super::{Input, InputOptions, find_column};
use crate::model::{Field, Result, Schema, TypeKind, json::from_value};

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    options: InputOptions,
}

fn open(content: impl AsRef<[u8]>, flags: &str) -> Result<Input> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(content.as_ref()).unwrap();
    Input::open(file.path(), Flags::parse_from(["load"].into_iter().chain(flags.split_whitespace())).options)
}

/// The rows as JSON values, with `,` between cells and ` | ` between rows.
fn print_rows(input: &mut Input, schema: &Schema) -> Result<String> {
    let (mut rows, mut row, mut printed) = (input.rows(schema)?, Vec::new(), Vec::new());
    while rows.next_into(&mut row)? {
        let cells = row.iter().zip(&schema.columns).map(|(value, column)| {
            assert!(matches!(column.data_type.conform(value), Ok(std::borrow::Cow::Borrowed(_))), "{value:?}");
            from_value(value, &column.data_type.kind).to_string()
        });
        printed.push(cells.collect::<Vec<_>>().join(","));
    }
    Ok(printed.join(" | "))
}

/// Loads into a new table with the key `id`, and gives `columns => rows`. An existing table with
/// the same columns must get the same rows.
fn load(content: impl AsRef<[u8]>, flags: &str) -> Result<String> {
    let mut input = open(&content, flags)?;
    let columns = input.infer(&["id".into()])?;
    let key = columns[find_column(&columns, "id").unwrap_or(0)].name.clone();
    let schema = Schema::new(columns, vec![key]);
    let rows = print_rows(&mut input, &schema)?;
    assert_eq!(print_rows(&mut open(&content, flags)?, &schema)?, rows);
    Ok(format!("{} => {rows}", schema.columns.iter().map(Field::to_string).collect::<Vec<_>>().join(", ")))
}

/// A table whose first column is its key.
fn table(columns: &str) -> Schema {
    let row: crate::model::DataType = format!("ROW<{columns}>").parse().unwrap();
    let TypeKind::Row(columns) = row.kind else { unreachable!() };
    let key = vec![columns[0].name.clone()];
    Schema::new(columns, key)
}

fn load_into(columns: &str, content: impl AsRef<[u8]>, flags: &str) -> Result<String> {
    print_rows(&mut open(content, flags)?, &table(columns))
}

#[track_caller]
fn assert_refused(outcome: Result<String>, parts: &[&str]) {
    let message = outcome.unwrap_err().message;
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}

fn gzip(content: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(content).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn names_match_exactly_first_and_then_loosely() {
    let columns = table("order_id INT, Name STRING, name STRING").columns;
    assert_eq!(find_column(&columns, " Order-ID"), Some(0));
    assert_eq!(find_column(&columns, "name"), Some(2));
    assert_eq!(find_column(&columns, "NAME"), None);
}

#[test]
fn rows_tell_their_place_their_columns_and_the_progress() {
    fn sendable(input: impl Send) {
        drop(input);
    }
    let mut input = open("Title\n\nb,id\n\"x\ny\",1\n\nz,2\n", "").unwrap();
    let progress = input.progress();
    let mut rows = input.rows(&table("id INT, a INT, b STRING")).unwrap();
    assert_eq!(rows.present(), [0, 2]);
    let mut places = Vec::new();
    while rows.next_into(&mut Vec::new()).unwrap() {
        places.push(rows.place());
    }
    assert_eq!(places, ["line 4", "line 7"]);
    assert_eq!((progress.done(), progress.total()), (25, 25));
    drop(rows);
    sendable(input);
}

#[test]
fn a_pipe_is_read_twice() {
    use std::os::fd::AsRawFd;
    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(&gzip(b"id\n1\n2\n")).unwrap();
    drop(writer);
    let mut input = Input::open(format!("/dev/fd/{}", reader.as_raw_fd()).as_ref(), InputOptions::default()).unwrap();
    assert_eq!(print_rows(&mut input, &table("id INT")).unwrap(), "1 | 2");
}
