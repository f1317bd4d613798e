//! `export`: a table into one file, from which `load` makes an equal one.

use std::fs::File;
use std::io::{BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::WriterProperties;
use serde_json::json;

use super::Output;
use super::input::Exported;
use crate::client::Client;
use crate::model::{
    DataType, DeleteBehavior, Error, Field, IoContext, Result, TableOptions, TypeKind, Value, bail, error, json as rows,
};
use crate::record::{Cells, arrow, encode_row};
use crate::runtime::files;

const ROW_GROUP_BYTES: usize = 64 << 20;
/// Between two lines of progress, where there is no terminal.
const PROGRESS_PAUSE: Duration = Duration::from_secs(5);

#[derive(Args)]
pub struct ExportArgs {
    name: String,
    /// Ends with .parquet or .jsonl
    file: PathBuf,
}

enum Sink {
    Parquet(Box<ArrowWriter<File>>, Vec<Field>),
    Lines(BufWriter<File>),
}

pub async fn run(ExportArgs { name, file: path }: ExportArgs, client: &Client, output: &mut Output) -> Result<()> {
    let (client, mut count) = (client.table(&name).await?, 0);
    let (table, mut exported) =
        (&client.table, Exported { table: client.descriptor().clone(), last_auto_increment: 0 });
    // Those are the next cluster's to choose.
    exported.table.options.remove(TableOptions::REPLICATION_FACTOR);
    exported.table.options.remove(TableOptions::MIN_IN_SYNC);
    exported.table.forget_lake_name();
    // Naming the default would choose it.
    if table.options.delete_behavior == DeleteBehavior::Unchosen {
        exported.table.options.remove(TableOptions::DELETE_BEHAVIOR);
    }
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let usual_rights = std::os::unix::fs::PermissionsExt::from_mode(0o666);
    let staged = tempfile::Builder::new().permissions(usual_rights).tempfile_in(folder).at(&path)?;
    let mut sink = Sink::open(&path, staged.reopen()?, table.columns())?;
    let style = ProgressStyle::with_template("{spinner} {human_pos} rows {elapsed}").expect("a valid template");
    let (bar, mut told_at, mut scan) =
        (ProgressBar::no_length().with_style(style), Instant::now(), client.scan(None, None).await?);
    while let Some(page) = scan.next_page().await? {
        let numbers = page
            .iter()
            .filter_map(|row| if let Value::Int(number) = row[table.auto_increment?] { Some(number) } else { None });
        exported.last_auto_increment = numbers.fold(exported.last_auto_increment, i64::max);
        sink.write(&page, table.columns()).map_err(|error| error.context(path.display()))?;
        count += page.len() as u64;
        bar.set_position(count);
        if told_at.elapsed() > PROGRESS_PAUSE && !std::io::stderr().is_terminal() {
            eprintln!("Rows exported: {count}");
            told_at = Instant::now();
        }
    }
    bar.finish_and_clear();
    sink.finish(&path, &exported).map_err(|error| error.context(path.display()))?;
    staged.as_file().sync_all().at(&path)?;
    staged.persist(&path).map_err(|failure| failure.error).at(&path)?;
    output.report(
        json!({"table": table.path.to_string(), "file": path.display().to_string(), "rows": count}),
        format_args!("Exported {count} rows of {} to {}.", table.path, path.display()),
    );
    Ok(())
}

fn failure(cause: parquet::errors::ParquetError) -> Error {
    error!(Storage, "{cause}")
}

impl Sink {
    fn open(path: &Path, file: File, columns: &[Field]) -> Result<Self> {
        match path.extension().unwrap_or_default().to_string_lossy().to_lowercase().as_str() {
            "parquet" => {
                let columns = in_parquet_units(columns);
                let properties =
                    WriterProperties::builder().set_compression(Compression::ZSTD(Default::default())).build();
                let writer = ArrowWriter::try_new(file, arrow::schema(&columns), Some(properties)).map_err(failure)?;
                Ok(Self::Parquet(Box::new(writer), columns))
            }
            "jsonl" | "ndjson" => Ok(Self::Lines(BufWriter::new(file))),
            _ => bail!(InvalidRequest, "the name of {} must end with .parquet or .jsonl", path.display()),
        }
    }

    fn write(&mut self, page: &[Vec<Value>], columns: &[Field]) -> Result<()> {
        match self {
            Self::Lines(out) => {
                Ok(page.iter().try_for_each(|row| writeln!(out, "{}", rows::from_row(row, columns)))?)
            }
            Self::Parquet(writer, columns) => {
                let (mut encoded, mut cells) = (vec![Vec::new(); page.len()], Cells::default());
                page.iter()
                    .zip(&mut encoded)
                    .try_for_each(|(row, out)| encode_row(columns, |at| Some(&row[at]), out, &mut cells))?;
                let batch = arrow::from_rows(columns, &Vec::from_iter(encoded.iter().map(Vec::as_slice)), None)?;
                writer.write(&batch).map_err(failure)?;
                if writer.memory_size() > ROW_GROUP_BYTES { writer.flush().map_err(failure) } else { Ok(()) }
            }
        }
    }

    fn finish(self, path: &Path, exported: &Exported) -> Result<()> {
        let definition = serde_json::to_string_pretty(exported).expect("plain data");
        match self {
            Self::Lines(mut out) => {
                out.flush()?;
                files::replace(&Exported::beside(path), definition.as_bytes())
            }
            Self::Parquet(mut writer, _) => {
                writer.append_key_value_metadata(KeyValue::new(Exported::PARQUET_KEY.into(), definition));
                writer.close().map(drop).map_err(failure)
            }
        }
    }
}

/// Parquet counts no seconds, and other readers would see plain numbers.
fn in_parquet_units(columns: &[Field]) -> Vec<Field> {
    fn widen(data_type: &mut DataType) {
        match &mut data_type.kind {
            TypeKind::Time(digits @ 0) | TypeKind::Timestamp(digits @ 0) | TypeKind::TimestampLtz(digits @ 0) => {
                *digits = 3
            }
            TypeKind::Array(element) => widen(element),
            TypeKind::Map(key, value) => [key, value].into_iter().for_each(|part| widen(part)),
            TypeKind::Row(fields) => fields.iter_mut().for_each(|field| widen(&mut field.data_type)),
            _ => {}
        }
    }
    let mut columns = columns.to_vec();
    columns.iter_mut().for_each(|column| widen(&mut column.data_type));
    columns
}
