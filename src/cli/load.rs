//! `load`: files into a table, in order.

mod files;
mod keys;
mod report;
mod sink;

use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use keys::Keys;
use report::{Report, Skipped};
use sink::Sink;

use super::Output;
use super::catalogue::Shape;
use super::input::{Exported, Input, InputOptions, Progress, Rows};
use crate::client::{Client, TableClient};
use crate::model::text::quote;
use crate::model::{
    Aggregate, AutoPartition, Error, ErrorCode, Field, FormatLevel, MergeEngine, Result, Table, TableDescriptor,
    TableOptions, bail,
};
use crate::runtime::OpenFiles;

#[derive(Args)]
pub struct LoadArgs {
    name: String,
    /// Files, which may be gzipped, or folders of them; - is standard input
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// Columns that a row lacks keep their values
    #[arg(long)]
    partial: bool,
    /// Columns that a row lacks become null, even where they had values
    #[arg(long, conflicts_with = "partial")]
    null_missing: bool,
    #[command(flatten, next_help_heading = "A new table")]
    shape: Shape,
    #[command(flatten, next_help_heading = "Reading the files")]
    input: InputOptions,
}

/// Reading blocks this thread, which is not one of the runtime's workers: those go on sending.
pub async fn run(mut args: LoadArgs, client: &Client, output: &mut Output) -> Result<()> {
    let started = Instant::now();
    let existing = match client.table(&args.name).await {
        Ok(table) => Some(check_shape(&args.shape, &table).map(|()| table)?),
        Err(error) if error.code == ErrorCode::TableNotExist => None,
        Err(error) => return Err(error),
    };
    let paths = files::expand(&args.files)?;
    let exported = if let [only] = &paths[..] { Exported::of(only)? } else { None };
    // With other columns or another key, it is a file like any other.
    let exported = exported.filter(|exported| match &existing {
        Some(table) => table.schema().columns == exported.table.schema.columns,
        None => args.shape.columns.is_none() && args.shape.key.is_empty(),
    });
    if exported.is_some() {
        args.input.take_as_export(&paths[0]);
    }
    let known_columns = match (&existing, &exported) {
        (Some(table), _) => Some(table.schema().columns.clone()),
        (None, Some(exported)) => Some(exported.table.schema.columns.clone()),
        (None, None) => args.shape.columns.as_deref().map(Field::parse_list).transpose()?,
    };
    let names = match &known_columns {
        Some(columns) => columns.iter().map(|column| column.name.clone()).collect(),
        None => args.shape.key.clone(),
    };
    // Every file stays open between the two passes.
    OpenFiles::raise_limit();
    let (bar, mut skipped) = (Bar::show(), Skipped::default());
    let on_skip = |file: &str, lines, reason| skipped.add(file, lines, reason);
    let input = Input::survey(&paths, args.input.clone(), &names, &bar.progress, on_skip).map_err(untouched)?;
    let descriptor = match (&existing, &exported, known_columns) {
        (Some(table), ..) => table.descriptor().clone(),
        (None, Some(exported), _) => exported_descriptor(&args.shape, exported.table.clone()),
        (None, None, Some(columns)) => new_descriptor(&args.shape, columns),
        (None, None, None) => new_descriptor(&args.shape, input.infer(&args.shape.key).map_err(untouched)?),
    };
    // The files are checked against the table before that is created, so bad ones leave none behind.
    let planned = Table::new(0, args.name.parse()?, 1, descriptor.clone().with_defaults(1))?;
    let mut expected = planned.descriptor.schema.clone();
    // Only the leader knows whether a row has such a value already.
    let is_update = args.partial && existing.is_some() && !planned.is_log();
    for (at, column) in expected.columns.iter_mut().enumerate() {
        let may_lack = is_update && !planned.descriptor.schema.primary_key.contains(&column.name);
        column.data_type.nullable |= may_lack || planned.auto_increment == Some(at);
    }
    let mut rows = input.rows(&expected).map_err(untouched)?;
    let created = existing.is_none();
    if !created && !args.partial && !args.null_missing {
        check_nothing_is_erased(&planned, &rows.present).map_err(untouched)?;
    }
    let table = match existing {
        Some(table) => table,
        None => {
            client.create_table(&args.name, &descriptor, false).await?;
            client.table(&args.name).await?
        }
    };
    let numbered = &planned.descriptor.schema.auto_increment;
    let copied = exported.filter(|exported| numbered.is_some() && exported.table.schema.auto_increment == *numbered);
    // Among other rows, the values might be given twice.
    let is_empty = created || (copied.is_some() && table.scan(None, Some(1)).await?.next_page().await?.is_none());
    // A log table has no values to keep, so there a missing column is null in any case.
    let mut sink = match copied.filter(|_| is_empty) {
        Some(exported) => Sink::Alike(Box::new(table.copying_writer(exported.last_auto_increment).await?)),
        None if args.partial && !planned.is_log() => Sink::partial(&table, &rows)?,
        None => Sink::whole(&table),
    };

    bar.drawn.set_message("loading");
    let (mut keys, mut read) = (Keys::new(&planned), 0);
    let stopped = copy(&mut rows, &mut sink, &mut keys, &mut read).await.err();
    let flushed = sink.flush().await;
    drop(bar);
    let (loaded, path) = (sink.acknowledged_rows(), &table.table.path);
    match (flushed, stopped) {
        (Err(error), _) => {
            let state =
                format!("Of the {read} rows read, {loaded} are known to be in {path}; some of the others may be too.");
            Err(Error::new(error.code, format!("{error}\n{state}")))
        }
        (Ok(()), Some(error)) if loaded == 0 => Err(untouched(error)),
        (Ok(()), Some(error)) => {
            Err(Error::new(error.code, format!("{error}\nThe {loaded} rows before it were loaded into {path}.")))
        }
        (Ok(()), None) => {
            let repeated_keys = keys.count_repeats()?;
            Report { table: &table.table, created, loaded, repeated_keys, skipped, took: started.elapsed() }
                .print(output);
            Ok(())
        }
    }
}

fn untouched(error: Error) -> Error {
    Error::new(error.code, format!("{error}\nNothing was loaded."))
}

async fn copy(rows: &mut Rows<'_>, sink: &mut Sink, keys: &mut Keys, read: &mut u64) -> Result<()> {
    let mut row = Vec::new();
    while rows.next_into(&mut row)? {
        keys.add(&row)?;
        sink.write(&mut row, rows).await?;
        *read += 1;
    }
    Ok(())
}

/// Rows expire with a log table's log and with a partition that no lake takes, which nobody expects of a file that they load.
fn new_descriptor(shape: &Shape, columns: Vec<Field>) -> TableDescriptor {
    let mut descriptor = shape.descriptor(columns);
    if descriptor.schema.primary_key.is_empty() {
        descriptor.options.entry("table.log.ttl".into()).or_insert_with(|| "0".into());
    }
    let is_on = |key| descriptor.options.get(key).is_some_and(|value| value.trim().eq_ignore_ascii_case("true"));
    if is_on(AutoPartition::ENABLED) && !is_on(TableOptions::LAKE) {
        descriptor.options.entry(AutoPartition::RETENTION.into()).or_insert_with(|| "-1".into());
    }
    descriptor
}

/// The flags that are given take precedence.
fn exported_descriptor(shape: &Shape, mut descriptor: TableDescriptor) -> TableDescriptor {
    let asked = shape.descriptor(descriptor.schema.columns.clone());
    for (own, asked) in
        [(&mut descriptor.bucket_key, asked.bucket_key), (&mut descriptor.partition_key, asked.partition_key)]
    {
        *own = if asked.is_empty() { std::mem::take(own) } else { asked };
    }
    descriptor.schema.auto_increment = asked.schema.auto_increment.or(descriptor.schema.auto_increment);
    descriptor.bucket_count = shape.buckets.unwrap_or(descriptor.bucket_count);
    descriptor.comment = shape.comment.clone().unwrap_or(descriptor.comment);
    descriptor.options.extend(asked.options);
    descriptor
}

/// Refuses rows that, by lacking a column, would put null in place of a stored value.
fn check_nothing_is_erased(table: &Table, present: &[usize]) -> Result<()> {
    let null_replaces = |column: usize| match &table.options.merge_engine {
        MergeEngine::LastRow | MergeEngine::Versioned { .. } => !table.is_log(),
        MergeEngine::Aggregation(functions) => functions[column] == Aggregate::LastValue,
        MergeEngine::FirstRow => false,
    };
    let lacking = (0..table.columns().len()).filter(|at| !present.contains(at) && Some(*at) != table.auto_increment);
    let erased: Vec<_> = lacking.filter(|at| null_replaces(*at)).map(|at| quote(&table.columns()[at].name)).collect();
    if !erased.is_empty() {
        bail!(
            InvalidRecord,
            "rows lack {}, whose values in {} they would erase; pass --partial to keep those values, or \
             --null-missing to make them null",
            erased.join(", "),
            table.path
        );
    }
    Ok(())
}

/// The same command may be run again, but flags that the table contradicts are not ignored.
fn check_shape(shape: &Shape, table: &TableClient) -> Result<()> {
    let (actual, asked) = (table.descriptor(), shape.descriptor(table.schema().columns.clone()));
    let stored_options = asked.clone().admitted(1, FormatLevel::NEWEST)?.options;
    let same_columns = |text| {
        let typed = |columns: &[Field]| {
            Vec::from_iter(columns.iter().map(|column| (column.name.clone(), column.data_type.kind.clone())))
        };
        Field::parse_list(text).is_ok_and(|columns| typed(&columns) == typed(&actual.schema.columns))
    };
    let agrees = |asked: &[String], actual: &[String]| asked.is_empty() || asked == actual;
    let checks = [
        ("--columns", shape.columns.as_deref().is_none_or(same_columns)),
        ("--key", agrees(&asked.schema.primary_key, &actual.schema.primary_key)),
        ("--bucket-key", agrees(&asked.bucket_key, &actual.bucket_key)),
        (
            "--auto-increment",
            asked.schema.auto_increment.is_none() || asked.schema.auto_increment == actual.schema.auto_increment,
        ),
        ("--partition-by", agrees(&asked.partition_key, &actual.partition_key)),
        ("--buckets", shape.buckets.is_none_or(|buckets| buckets == actual.bucket_count)),
        (
            "--option or --replicas",
            asked
                .options
                .keys()
                .all(|key| actual.options.get(key).is_some_and(|own| own.eq_ignore_ascii_case(&stored_options[key]))),
        ),
    ];
    if let Some((flag, _)) = checks.iter().find(|(_, agrees)| !agrees) {
        bail!(
            TableAlreadyExists,
            "table {} exists and does not match {flag}; leave that out, or drop the table",
            table.table.path
        );
    }
    Ok(())
}

/// Drawn on standard error, if that is a terminal.
struct Bar {
    drawn: ProgressBar,
    progress: Progress,
}

impl Bar {
    fn show() -> Self {
        let style =
            ProgressStyle::with_template("{msg:8} {wide_bar} {percent:>3}% {elapsed}").expect("a valid template");
        let bar = Self {
            drawn: ProgressBar::new(100).with_style(style).with_message("checking"),
            progress: Progress::default(),
        };
        let (drawn, progress) = (bar.drawn.clone(), bar.progress.clone());
        tokio::spawn(async move {
            while !drawn.is_finished() {
                drawn.set_position(progress.load(Relaxed));
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        });
        bar
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.drawn.finish_and_clear();
    }
}
