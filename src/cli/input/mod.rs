//! Reads the file of `tabletd load`: CSV and its relatives, JSON Lines and Parquet.
//!
//! Text is read twice. The first pass checks the structure and profiles each column, so that the
//! second reads every cell in the light of its whole column. `docs/loading.md` states the rules.

mod arrow_values;
mod cell;
mod delimited;
mod json_lines;
mod json_objects;
mod json_shape;
mod layout;
mod missing;
mod names;
mod number;
mod options;
mod parquet_file;
mod profile;
mod records;
mod source;
mod temporal;
#[cfg(test)]
mod tests;
mod text_stream;

use std::path::Path;

use delimited::DelimitedFile;
use json_lines::JsonFile;
pub use names::find_column;
use options::Format;
pub use options::InputOptions;
use parquet_file::ParquetFile;
pub use source::Progress;
use source::Source;

use crate::model::{Field, Result, Schema, Value};

/// A file to load.
pub struct Input {
    source: Source,
    options: InputOptions,
    survey: Option<Box<dyn Survey>>,
}

/// What the first pass learnt about a file.
trait Survey: Send {
    fn infer(&self, source: &Source, options: &InputOptions, key: &[String]) -> Result<Vec<Field>>;
    fn rows<'a>(&'a self, source: &Source, options: &'a InputOptions, schema: &Schema) -> Result<Rows<'a>>;
}

trait RowReader {
    /// Sets the cells that the file has in `row`, which arrives full of nulls.
    fn read(&mut self, row: &mut [Value]) -> Result<bool>;
    fn place(&self) -> String;
}

impl Input {
    /// `-` is standard input. Format, compression and encoding come from the content, not the name.
    pub fn open(path: &Path, options: InputOptions) -> Result<Input> {
        Ok(Input { source: Source::open(path, &options)?, options, survey: None })
    }

    pub fn progress(&self) -> Progress {
        self.source.progress.clone()
    }

    /// The columns of a new table. `key` helps to find the header, and its columns are kept exact.
    pub fn infer(&mut self, key: &[String]) -> Result<Vec<Field>> {
        let survey = survey_once(&mut self.survey, &mut self.source, &self.options, key)?;
        survey.infer(&self.source, &self.options, key)
    }

    /// Binds the file's columns to the table's by name, then streams the rows in file order.
    pub fn rows(&mut self, schema: &Schema) -> Result<Rows<'_>> {
        let names: Vec<_> = schema.columns.iter().map(|column| column.name.clone()).collect();
        let survey = survey_once(&mut self.survey, &mut self.source, &self.options, &names)?;
        survey.rows(&self.source, &self.options, schema)
    }
}

fn survey_once<'a>(
    slot: &'a mut Option<Box<dyn Survey>>,
    source: &mut Source,
    options: &InputOptions,
    expected_names: &[String],
) -> Result<&'a dyn Survey> {
    let survey = match slot.take() {
        Some(survey) => survey,
        None => source.settling_encoding(|source| -> Result<Box<dyn Survey>> {
            Ok(match source.format(options)? {
                Format::Csv | Format::Tsv => Box::new(DelimitedFile::survey(source, options, expected_names)?),
                Format::Jsonl => Box::new(JsonFile::survey(source, options)?),
                Format::Parquet => Box::new(ParquetFile::survey(source)?),
            })
        })?,
    };
    Ok(&**slot.insert(survey))
}

/// The rows of a file, as rows of a table.
pub struct Rows<'a> {
    reader: Box<dyn RowReader + 'a>,
    width: usize,
    present: Vec<usize>,
}

impl<'a> Rows<'a> {
    fn new(reader: impl RowReader + 'a, schema: &Schema, present: impl IntoIterator<Item = usize>) -> Self {
        let mut present: Vec<_> = present.into_iter().collect();
        present.sort_unstable();
        Self { reader: Box::new(reader), width: schema.columns.len(), present }
    }

    /// Fills `row` with one conforming value for each column of the schema. False at the end.
    pub fn next_into(&mut self, row: &mut Vec<Value>) -> Result<bool> {
        row.clear();
        row.resize_with(self.width, || Value::Null);
        self.reader.read(row)
    }

    /// Where the row just returned is: "line 12" or "row 12".
    pub fn place(&self) -> String {
        self.reader.place()
    }

    /// The schema positions that the file has, in order. The others are null in every row.
    pub fn present(&self) -> Vec<usize> {
        self.present.clone()
    }
}
