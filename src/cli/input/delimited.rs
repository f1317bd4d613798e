//! The two passes over CSV, TSV and their relatives.

use std::collections::HashSet;

use super::cell::{CellReader, Spelling, is_text};
use super::layout::Layout;
use super::missing::Markers;
use super::number::DecimalMark;
use super::profile::{Presumption, Profile};
use super::records::{Cell, Record, Records, trim};
use super::source::Source;
use super::{InputOptions, RowReader, Rows, Survey, names};
use crate::model::text::quote;
use crate::model::{DataType, Field, Result, Schema, TypeKind, Value, bail, error};

const TOTAL_LABELS: [&str; 7] = ["total", "totals", "grand total", "sum", "summe", "gesamt", "totaal"];

pub(super) struct DelimitedFile {
    layout: Layout,
    columns: Vec<Column>,
    rows: u64,
    /// Quotes say nothing about a cell in a file that quotes them all.
    quotes_are_telling: bool,
    presumed: Presumption,
}

#[derive(Clone, Default)]
struct Column {
    name: String,
    profile: Profile,
    bare_markers: Markers,
    quoted_markers: Markers,
    has_bare_values: bool,
    first_bare_empty: Option<u64>,
    first_quoted_empty: Option<u64>,
}

impl Column {
    #[inline]
    fn add(&mut self, cell: Cell, line: u64, options: &InputOptions) {
        let text = trim(cell.text);
        if text.is_empty() {
            if cell.quoted { &mut self.first_quoted_empty } else { &mut self.first_bare_empty }.get_or_insert(line);
            return;
        }
        match Markers::of(text, options) {
            Markers::NONE => {
                self.has_bare_values |= !cell.quoted;
                self.profile.add(text, line, options);
            }
            marker if cell.quoted => self.quoted_markers = self.quoted_markers.with(marker),
            marker => self.bare_markers = self.bare_markers.with(marker),
        }
    }

    fn markers(&self) -> Markers {
        self.bare_markers.with(self.quoted_markers)
    }

    /// The words that mean null here if this is a column of text. `in_use` are those that the file
    /// has in columns of other types, where they can mean nothing else.
    fn null_words(&self, in_use: Markers) -> Markers {
        let quotes_its_text = !self.profile.is_empty() && !self.has_bare_values && self.bare_markers != Markers::NONE;
        let mut words = if quotes_its_text { self.bare_markers } else { in_use };
        if !quotes_its_text && (self.profile.has_codes_like_na || self.profile.is_empty()) {
            words = words.without(Markers::NA);
        }
        words.without(Markers::WORD_NONE).with(Markers::BACKSLASH_N).with(Markers::GIVEN)
    }
}

impl DelimitedFile {
    pub fn survey(source: &Source, options: &InputOptions, expected_names: &[String]) -> Result<Self> {
        let layout = Layout::detect(source, options, expected_names)?;
        let mut record = Record::default();
        let mut wanted = u64::MAX;
        if let Some(footer @ 1..) = options.skip_footer {
            let (mut body, mut count) = (Body::open(source, options, &layout, wanted)?, 0u64);
            while body.read_unchecked(&mut record)? {
                count += 1;
            }
            wanted = count.saturating_sub(footer);
        }

        let mut columns = vec![Column::default(); layout.names.len()];
        let mut body = Body::open(source, options, &layout, wanted)?;
        let (mut rows, mut totals, mut total_line) = (0, 0, None);
        while body.read(&mut record)? {
            for (column, cell) in columns.iter_mut().zip(record.cells()) {
                column.add(cell, record.line, options);
            }
            rows += 1;
            total_line = is_total(&record).then_some(record.line);
            totals += u64::from(total_line.is_some());
        }
        if let Some(line) = total_line.filter(|_| totals == 1 && rows > 1 && options.skip_footer.is_none()) {
            bail!(
                InvalidRecord,
                "line {line} looks like a row of totals; --skip-footer 1 leaves it out, and --skip-footer 0 loads it"
            );
        }

        for (at, (column, name)) in columns.iter_mut().zip(&layout.names).enumerate() {
            let is_used = options.no_header || !column.profile.is_empty() || column.markers() != Markers::NONE;
            column.name = if name.is_empty() && is_used { names::numbered(at) } else { name.clone() };
        }
        let quotes_are_telling = columns.iter().any(|c| c.has_bare_values || c.bare_markers != Markers::NONE);
        let presumed = presume(&columns, layout.separator);
        Ok(Self { layout, columns, rows, quotes_are_telling, presumed })
    }

    /// The columns that have a heading or values, with their positions in a record.
    fn used_columns(&self) -> impl Iterator<Item = (usize, &Column)> {
        self.columns.iter().enumerate().filter(|(_, column)| !column.name.is_empty())
    }

    fn names(&self) -> Vec<String> {
        self.used_columns().map(|(_, column)| column.name.clone()).collect()
    }

    fn infer_column(&self, column: &Column, is_key: bool, options: &InputOptions) -> Result<TypeKind> {
        let first_null = column.first_bare_empty.or(column.first_quoted_empty.filter(|_| !self.quotes_are_telling));
        if let Some(line) = first_null.filter(|_| is_key) {
            bail!(InvalidRecord, "line {line}, column {}: the key is empty", quote(&column.name));
        }
        let has_quoted_words =
            self.quotes_are_telling && column.quoted_markers.without(Markers::GIVEN) != Markers::NONE;
        if has_quoted_words || (is_key && (column.markers() != Markers::NONE || column.first_quoted_empty.is_some())) {
            return Ok(TypeKind::String);
        }
        column.profile.kind(&column.name, is_key, self.presumed, options)
    }

    fn bind(&self, columns: &[Field], options: &InputOptions) -> Result<Vec<Option<usize>>> {
        let mut names = self.names();
        let is_numbered = |column: &Field| names.contains(&column.name);
        if options.no_header && !columns.iter().any(is_numbered) {
            names.iter_mut().zip(columns).for_each(|(name, column)| name.clone_from(&column.name));
        }
        names::bind(&names, columns, options.ignore_extra_columns).map_err(|mut error| {
            if !options.no_header && names.iter().all(|name| names::find_column(columns, name).is_none()) {
                error.message += "; if that is not the header, see --no-header, --skip-lines and --separator";
            }
            error.context(format_args!("line {}", self.layout.first_line))
        })
    }
}

impl Survey for DelimitedFile {
    fn infer(&self, _: &Source, options: &InputOptions, key: &[String]) -> Result<Vec<Field>> {
        let (names, line) = (self.names(), self.layout.first_line);
        let mut seen = HashSet::new();
        if let Some(name) = names.iter().find(|name| !seen.insert(*name)) {
            bail!(InvalidRecord, "line {line}: the header has {} twice", quote(name));
        }
        if self.rows == 0 {
            bail!(InvalidRecord, "there are no rows below the header on line {line} to infer the types from");
        }
        let field = |((_, column), is_key): ((_, &Column), _)| {
            Ok(Field::new(&column.name, self.infer_column(column, is_key, options)?))
        };
        self.used_columns().zip(names::key_flags(&names, key)).map(field).collect()
    }

    fn rows<'a>(&'a self, source: &Source, options: &'a InputOptions, schema: &Schema) -> Result<Rows<'a>> {
        let fields = names::required_columns(schema);
        let positions = self.bind(&fields, options)?;
        let bound = || self.used_columns().zip(&positions).filter_map(|(column, at)| Some((column, (*at)?)));
        let typed = bound().filter(|(_, position)| !is_text(&fields[*position].data_type.kind));
        let in_use = typed.fold(Markers::NONE, |all, ((_, column), _)| all.with(column.markers()));

        let mut targets: Vec<_> = self.columns.iter().map(|_| None).collect();
        for ((at, column), position) in bound() {
            let Field { name, data_type, .. } = &fields[position];
            // Trimming must not make two keys one.
            let keeps_spaces = options.keep_spaces || (schema.primary_key.contains(name) && !self.layout.padded);
            targets[at] = Some(Target {
                position,
                name: &column.name,
                data_type: data_type.clone(),
                spelling: column.profile.spelling(&column.name, &data_type.kind, self.presumed, options)?,
                null_words: if data_type.nullable { column.null_words(in_use) } else { Markers::NONE },
                keeps_spaces,
                quotes_are_telling: self.quotes_are_telling,
            });
        }
        let body = Body::open(source, options, &self.layout, self.rows)?;
        let reader = DelimitedRows { body, record: Record::default(), targets, cells: CellReader::new(options) };
        Ok(Rows::new(reader, schema, positions.iter().flatten().copied()))
    }
}

/// Other columns count only where they agree with each other and with the custom for the separator.
fn presume(columns: &[Column], separator: u8) -> Presumption {
    let shows = |mark| columns.iter().any(|column| column.profile.proven_mark() == Some(mark));
    let (points, commas) = (shows(DecimalMark::Point), shows(DecimalMark::Comma));
    let mark = match separator {
        b';' => (commas && !points).then_some(DecimalMark::Comma),
        _ => (points && !commas).then_some(DecimalMark::Point),
    };
    Presumption { mark, points_are_decimal: separator == b',' && !commas }
}

fn is_total(record: &Record) -> bool {
    let mut cells = record.filled();
    let label = cells.next().unwrap_or_default().trim_end_matches(':');
    TOTAL_LABELS.iter().any(|total| total.eq_ignore_ascii_case(label))
        && record.filled().count() > 1
        && cells.all(|cell| !cell.contains(char::is_alphabetic))
}

/// The rows between the header and the footer.
struct Body<'a> {
    records: Records,
    layout: &'a Layout,
    /// Files that were joined end to end repeat it.
    header: Option<String>,
    remaining: u64,
}

impl<'a> Body<'a> {
    fn open(source: &Source, options: &InputOptions, layout: &'a Layout, rows: u64) -> Result<Self> {
        let mut text = source.text(options)?;
        text.skip_lines(layout.first_line - text.line())?;
        let mut records = Records::new(text, layout.separator, !options.no_quotes);
        let mut first = Record::default();
        let has_header = !options.no_header && records.read(&mut first)?;
        let header = (has_header && first.width() > 1).then(|| first.raw().to_owned());
        Ok(Self { records, layout, header, remaining: rows })
    }

    fn read_unchecked(&mut self, record: &mut Record) -> Result<bool> {
        while self.remaining > 0 && self.records.read(record)? {
            if self.header.as_deref() != Some(record.raw().trim_start_matches('\u{feff}')) {
                self.remaining -= 1;
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn read(&mut self, record: &mut Record) -> Result<bool> {
        if !self.read_unchecked(record)? {
            return Ok(false);
        }
        let (found, expected) = (record.width(), self.layout.names.len());
        if found == expected {
            return Ok(true);
        }
        let separator = char::from(self.layout.separator);
        let (column, advice) = match self.layout.names.get(found) {
            None => ((expected + 1).to_string(), format!("a value that holds {separator:?} needs quotes")),
            Some(name) => {
                let column = if name.is_empty() { (found + 1).to_string() } else { quote(name) };
                (column, "--skip-footer N leaves out notes below the data".into())
            }
        };
        Err(error!(
            InvalidRecord,
            "line {}, column {column}: the row {} has {found} cell{}, but line {} has {expected}; {advice}",
            record.line,
            quote(record.raw()),
            if found == 1 { "" } else { "s" },
            self.layout.first_line
        ))
    }
}

/// How one column of the file becomes one of the table.
struct Target<'a> {
    position: usize,
    name: &'a str,
    data_type: DataType,
    spelling: Spelling,
    null_words: Markers,
    keeps_spaces: bool,
    quotes_are_telling: bool,
}

impl Target<'_> {
    #[inline]
    fn read(&self, cell: Cell, cells: &mut CellReader) -> Result<Value> {
        if !is_text(&self.data_type.kind) {
            return cells.read(cell.text, &self.data_type, self.spelling);
        }
        let text = if cell.quoted || self.keeps_spaces { cell.text } else { trim(cell.text) };
        let may_be_null = !(cell.quoted && self.quotes_are_telling);
        if may_be_null && (text.is_empty() || Markers::of(text, cells.options).meets(self.null_words)) {
            if !self.data_type.nullable {
                bail!(InvalidRecord, "the cell is empty, and the column cannot be null");
            }
            return Ok(Value::Null);
        }
        cells.read(text, &self.data_type, self.spelling)
    }
}

struct DelimitedRows<'a> {
    body: Body<'a>,
    record: Record,
    targets: Vec<Option<Target<'a>>>,
    cells: CellReader<'a>,
}

impl RowReader for DelimitedRows<'_> {
    fn read(&mut self, row: &mut [Value]) -> Result<bool> {
        if !self.body.read(&mut self.record)? {
            return Ok(false);
        }
        for (cell, target) in self.record.cells().zip(&self.targets) {
            let Some(target) = target else { continue };
            row[target.position] = target
                .read(cell, &mut self.cells)
                .map_err(|e| e.context(format_args!("line {}, column {}", self.record.line, quote(target.name))))?;
        }
        Ok(true)
    }

    fn place(&self) -> String {
        format!("line {}", self.record.line)
    }
}
