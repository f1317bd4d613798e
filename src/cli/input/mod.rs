//! Reads the files of `tabletd load`: CSV and its relatives, workbooks, JSON Lines and Parquet.
//!
//! They are read twice. The first pass checks the structure and profiles each column, so that the
//! second reads every cell in the light of its whole column. `docs/loading.md` states the rules.

mod arrow_values;
mod body;
mod cell;
mod delimited;
mod exported;
mod json_lines;
mod json_shape;
mod layout;
mod missing;
mod names;
mod number;
mod options;
mod parquet_file;
mod parquet_parts;
mod profile;
mod records;
mod source;
mod temporal;
#[cfg(test)]
mod tests;
mod text_stream;
mod workbook;

use std::ops::Range;
use std::path::PathBuf;

pub use exported::Exported;
pub use names::find_column;
use options::Format;
pub use options::InputOptions;
pub use source::Progress;
use source::Source;

use crate::model::{Field, Result, Schema, Value, bail};

/// The files to load, after the first pass.
pub struct Input {
    sources: Vec<Source>,
    options: InputOptions,
    survey: Box<dyn Survey>,
}

/// Takes lines that became neither a header nor a row, and what they are. The range may be empty.
type Skip<'a> = &'a mut dyn FnMut(Range<u64>, &'static str);

/// What the first pass learns about files of one format.
trait Survey {
    fn add(&mut self, source: &Source, options: &InputOptions, names: &[String], skip: Skip) -> Result<()>;
    fn infer(&self, input: &Input, key: &[String]) -> Result<Vec<Field>>;
    /// Reads the file that was added as number `part`. Also gives the positions that every row has.
    fn rows<'a>(&'a self, input: &'a Input, part: usize, schema: &Schema) -> Result<(Reader<'a>, Vec<usize>)>;
}

type Reader<'a> = Box<dyn RowReader + 'a>;

trait RowReader {
    /// Sets the cells that the file has in `row`, which arrives full of nulls.
    fn read(&mut self, row: &mut [Value]) -> Result<bool>;
    fn place(&self) -> String;
    fn own_columns(&self) -> Option<&[usize]> {
        None
    }
}

impl Input {
    /// There is at least one path, and `-` is standard input. `names` help to find a header.
    pub fn survey(
        paths: &[PathBuf],
        mut options: InputOptions,
        names: &[String],
        progress: &Progress,
        mut on_skip: impl FnMut(&str, Range<u64>, &'static str),
    ) -> Result<Self> {
        let mut sources: Vec<_> = paths.iter().map(|p| Source::open(p, &options, progress)).collect::<Result<_>>()?;
        let format = sources[0].format;
        if let Some(other) = sources.iter().find(|source| source.format != format) {
            bail!(InvalidRecord, "{} and {} differ in format; load them one by one", sources[0].name, other.name);
        }
        let mut survey: Box<dyn Survey> = match format {
            Format::Csv | Format::Tsv | Format::Xlsx => Box::<delimited::DelimitedFiles>::default(),
            Format::Jsonl => Box::<json_lines::JsonFiles>::default(),
            Format::Parquet => Box::<parquet_parts::ParquetParts>::default(),
        };
        for source in &mut sources {
            if format == Format::Xlsx {
                workbook::convert(source, &mut options).map_err(|error| error.context(&source.name))?;
            }
            let mut skip = |lines: Range<u64>, what| on_skip(&source.name, lines, what);
            survey.add(source, &options, names, &mut skip).map_err(|error| error.context(&source.name))?;
        }
        Ok(Self { sources, options, survey })
    }

    /// The columns of a new table. Those of `key` are kept exact.
    pub fn infer(&self, key: &[String]) -> Result<Vec<Field>> {
        self.survey.infer(self, key)
    }

    /// Binds the files' columns to the table's by name, then streams the rows in order.
    pub fn rows<'a>(&'a self, schema: &'a Schema) -> Result<Rows<'a>> {
        let (reader, present) = self.survey.rows(self, 0, schema)?;
        Ok(Rows { input: self, schema, part: 0, reader, present })
    }
}

/// The rows of the files, as rows of a table.
pub struct Rows<'a> {
    input: &'a Input,
    schema: &'a Schema,
    part: usize,
    reader: Reader<'a>,
    /// The schema positions that every row has.
    pub present: Vec<usize>,
}

impl Rows<'_> {
    /// Fills `row` with one conforming value for each column of the schema. False at the end.
    pub fn next_into(&mut self, row: &mut Vec<Value>) -> Result<bool> {
        row.clear();
        row.resize_with(self.schema.columns.len(), || Value::Null);
        while !self.reader.read(row).map_err(|error| error.context(&self.input.sources[self.part].name))? {
            if self.part + 1 == self.input.sources.len() {
                return Ok(false);
            }
            self.part += 1;
            self.reader = self.input.survey.rows(self.input, self.part, self.schema)?.0;
        }
        Ok(true)
    }

    /// Where the row just returned is, as in "a.csv: line 12".
    pub fn place(&self) -> String {
        format!("{}: {}", self.input.sources[self.part].name, self.reader.place())
    }

    /// The positions that the row just returned has, if the rows differ in that.
    pub fn own_columns(&self) -> Option<&[usize]> {
        self.reader.own_columns()
    }
}
