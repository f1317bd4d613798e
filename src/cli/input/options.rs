//! The flags that settle what detection cannot.

use clap::{Args, ValueEnum};
use encoding_rs::Encoding;

use super::number::DecimalMark;

#[derive(Args, Clone, Debug, Default)]
pub struct InputOptions {
    /// Format of the file [default: from its content]
    #[arg(long, value_enum, ignore_case = true)]
    pub format: Option<Format>,
    /// Character between cells, or `tab` [default: comma, tab, semicolon or bar, from the content]
    #[arg(long, value_name = "CHAR", value_parser = parse_separator)]
    pub separator: Option<u8>,
    /// Text encoding, such as utf-8, windows-1251 or shift_jis [default: from the content]
    #[arg(long, value_name = "NAME", value_parser = parse_encoding)]
    pub encoding: Option<&'static Encoding>,
    /// Lines above the header [default: the header is searched for]
    #[arg(long, value_name = "N")]
    pub skip_lines: Option<u64>,
    /// Rows to leave out at the end of a CSV or TSV file, such as totals
    #[arg(long, value_name = "N")]
    pub skip_footer: Option<u64>,
    /// The first row is data: columns are in the table's order, or are named column_1, column_2, ...
    #[arg(long)]
    pub no_header: bool,
    /// Double quotes are ordinary characters
    #[arg(long)]
    pub no_quotes: bool,
    /// Keep the spaces around unquoted text
    #[arg(long)]
    pub keep_spaces: bool,
    /// Text that means null, in place of NA, NULL and the like; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub null: Vec<String>,
    /// How to read dates like 01/02/2024 and 01/02/24
    #[arg(long, value_enum, value_name = "ORDER", ignore_case = true)]
    pub date_order: Option<DateOrder>,
    /// 1,234 is a little over one, and 1.234 is over a thousand
    #[arg(long, conflicts_with = "decimal_point")]
    pub decimal_comma: bool,
    /// 1.234 is a little over one, and 1,234 is over a thousand
    #[arg(long)]
    pub decimal_point: bool,
    /// Leave out the columns that the table lacks
    #[arg(long)]
    pub ignore_extra_columns: bool,
}

#[derive(ValueEnum, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Csv,
    Tsv,
    #[value(alias = "json", alias = "ndjson")]
    Jsonl,
    Parquet,
}

#[derive(ValueEnum, Clone, Copy, Debug, PartialEq, Eq)]
pub enum DateOrder {
    Dmy,
    Mdy,
    Ymd,
}

impl InputOptions {
    pub(super) fn decimal_mark(&self) -> Option<DecimalMark> {
        self.decimal_comma.then_some(DecimalMark::Comma).or(self.decimal_point.then_some(DecimalMark::Point))
    }
}

fn parse_separator(text: &str) -> Result<u8, &'static str> {
    match text.as_bytes() {
        b"tab" | b"\\t" => Ok(b'\t'),
        [byte] if !matches!(byte, b'"' | b'\r' | b'\n') => Ok(*byte),
        _ => Err("expected `tab`, or one ASCII character other than a double quote"),
    }
}

fn parse_encoding(name: &str) -> Result<&'static Encoding, &'static str> {
    Encoding::for_label_no_replacement(name.as_bytes())
        .ok_or("expected a name such as utf-8, utf-16le, windows-1252, iso-8859-2, shift_jis or gbk")
}
