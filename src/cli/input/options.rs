//! The flags that settle what detection cannot.

use clap::{Args, ValueEnum};
use encoding_rs::Encoding;

use super::Exported;
use super::number::DecimalMark;

#[derive(Args, Clone, Debug, Default)]
pub struct InputOptions {
    /// Format of the file [default: from its content]
    #[arg(long, value_enum, ignore_case = true)]
    pub format: Option<Format>,
    /// Character between cells, or `tab` [default: comma, tab, semicolon or bar, from the content]
    #[arg(long, value_name = "CHAR", value_parser = parse_separator)]
    pub separator: Option<u8>,
    /// Text encoding, such as latin-1, windows-1251 or shift_jis [default: UTF-8, or a byte-order mark's]
    #[arg(long, value_name = "NAME", value_parser = parse_encoding)]
    pub encoding: Option<&'static Encoding>,
    /// The sheet of a workbook [default: the only one with values]
    #[arg(long, value_name = "NAME")]
    pub sheet: Option<String>,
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
    /// Double quotes enclose cells, even where a cell then spans lines that look like rows
    #[arg(long, conflicts_with = "no_quotes")]
    pub quotes: bool,
    /// Read backslash escapes: all (PostgreSQL's COPY), only those within quotes (Spark), or none
    #[arg(long, value_enum, value_name = "WHICH", num_args = 0..=1, require_equals = true, default_missing_value = "all")]
    pub escape: Option<Escape>,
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
    /// The values are in their standard forms, so no text means anything else.
    #[arg(skip)]
    pub(super) is_exported: bool,
}

#[derive(ValueEnum, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Csv,
    Tsv,
    #[value(alias = "json", alias = "ndjson")]
    Jsonl,
    Parquet,
    Xlsx,
}

#[derive(ValueEnum, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Escape {
    All,
    Quoted,
    None,
}

#[derive(ValueEnum, Clone, Copy, Debug, PartialEq, Eq)]
pub enum DateOrder {
    Dmy,
    Mdy,
    Ymd,
}

impl InputOptions {
    /// Empty JSON Lines do not show their format.
    pub fn take_as_export(&mut self, path: &std::path::Path) {
        self.is_exported = true;
        self.format = self.format.or(Exported::beside(path).exists().then_some(Format::Jsonl));
    }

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
    // Python spells latin1 and utf-16le as latin-1 and utf_16_le.
    let hyphenated = name.replace('_', "-");
    let joined = hyphenated.rsplit_once('-').map(|(start, end)| format!("{start}{end}")).unwrap_or_default();
    let found = [name, &hyphenated, &joined].into_iter().find_map(|n| Encoding::for_label_no_replacement(n.as_bytes()));
    found.ok_or("expected a name such as utf-8, utf-16le, windows-1252, iso-8859-2, shift_jis or gbk")
}
