//! `load`: a file into a table, in file order.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;

use super::Output;
use super::catalogue::Shape;
use super::input::{Input, InputOptions, Rows};
use crate::client::{Client, TableClient, Writer};
use crate::model::{Error, ErrorCode, Field, Result, bail};

#[derive(Args)]
pub struct LoadArgs {
    name: String,
    /// The file, which may be gzipped; - is standard input
    file: PathBuf,
    /// Columns that the file lacks keep their values, instead of becoming null
    #[arg(long)]
    partial: bool,
    #[command(flatten, next_help_heading = "A new table")]
    shape: Shape,
    #[command(flatten, next_help_heading = "Reading the file")]
    input: InputOptions,
}

/// Reading blocks this thread, which is not one of the runtime's workers: those go on sending.
pub async fn run(args: LoadArgs, client: &Client, output: &mut Output) -> Result<()> {
    let (started, source) = (
        Instant::now(),
        if args.file.as_os_str() == "-" { "standard input".into() } else { args.file.display().to_string() },
    );
    let existing = match client.table(&args.name).await {
        Ok(table) => Some(check_shape(&args.shape, &table).map(|()| table)?),
        Err(error) if error.code == ErrorCode::TableNotExist => None,
        Err(error) => return Err(error),
    };
    let untouched = |error: Error| Error::new(error.code, format!("{source}: {error}\nNothing was loaded."));
    let mut input = Input::open(&args.file, args.input.clone())?;
    let bar = Progress::show(&input);
    let descriptor = match (&existing, &args.shape.columns) {
        (Some(table), _) => table.descriptor().clone(),
        (None, Some(columns)) => args.shape.descriptor(Field::parse_list(columns)?),
        (None, None) => args.shape.descriptor(input.infer(&args.shape.key).map_err(untouched)?),
    };
    // The file is checked against the table before that is created, so a bad file leaves none behind.
    let planned = crate::model::Table::new(0, args.name.parse()?, 1, descriptor.clone().with_defaults(1))?;
    let mut expected = planned.descriptor.schema.clone();
    planned.auto_increment.inspect(|column| expected.columns[*column].data_type.nullable = true);
    let mut rows = input.rows(&expected).map_err(untouched)?;
    let (created, table) = match existing {
        Some(table) => (false, table),
        None => {
            client.create_table(&args.name, &descriptor, false).await?;
            (true, client.table(&args.name).await?)
        }
    };
    let present: Vec<_> = rows.present().iter().map(|column| &table.schema().columns[*column].name).collect();
    let mut writer = if args.partial { table.partial_writer(&present)? } else { table.writer() };

    bar.0.set_message("loading");
    let mut read = 0;
    let stopped = copy(&mut rows, &mut writer, &mut read).await.err();
    let flushed = writer.flush().await;
    drop(bar);
    let (loaded, path) = (writer.acknowledged_rows(), &table.table.path);
    match (flushed, stopped) {
        (Err(error), _) => {
            let state =
                format!("Of the {read} rows read, {loaded} are known to be in {path}; some of the others may be too.");
            Err(Error::new(error.code, format!("{error}\n{state}")))
        }
        (Ok(()), Some(error)) if loaded == 0 => Err(untouched(error)),
        (Ok(()), Some(error)) => Err(Error::new(
            error.code,
            format!("{source}: {error}\nThe {loaded} rows before it were loaded into {path}."),
        )),
        (Ok(()), None) => {
            let seconds = (started.elapsed().as_secs_f64() * 100.0).round() / 100.0;
            let sentence = format!(
                "Loaded {loaded} rows into {}{path} in {seconds} s.",
                match (created, table.table.is_log()) {
                    (false, _) => "",
                    (true, false) => "the new table ",
                    (true, true) => "the new log table ",
                }
            );
            output.report(
                json!({"table": path.to_string(), "created": created, "rows": loaded, "seconds": seconds}),
                sentence,
            );
            Ok(())
        }
    }
}

async fn copy(rows: &mut Rows<'_>, writer: &mut Writer, read: &mut u64) -> Result<()> {
    let mut row = Vec::new();
    while rows.next_into(&mut row)? {
        writer.upsert(&row).await.map_err(|e| e.context(rows.place()))?;
        *read += 1;
    }
    Ok(())
}

/// The same command may be run again, but flags that the table contradicts are not ignored.
fn check_shape(shape: &Shape, table: &TableClient) -> Result<()> {
    let (actual, asked) = (table.descriptor(), shape.descriptor(table.schema().columns.clone()));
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
                .iter()
                .all(|(key, value)| actual.options.get(key).is_some_and(|own| own.eq_ignore_ascii_case(value))),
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
struct Progress(ProgressBar);

impl Progress {
    fn show(input: &Input) -> Self {
        let style =
            ProgressStyle::with_template("{msg:8} {wide_bar} {percent:>3}% {elapsed}").expect("a valid template");
        let (bar, progress) = (ProgressBar::new(1).with_style(style).with_message("checking"), input.progress());
        let drawn = bar.clone();
        tokio::spawn(async move {
            while !drawn.is_finished() {
                drawn.set_length(progress.total());
                drawn.set_position(progress.done());
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        });
        Self(bar)
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}
