//! Reading and writing rows.

use clap::{Args, Subcommand};
use serde_json::Value as Json;

use super::comparisons::{self, Typed};
use super::{Output, Verdict, key_value};
use crate::client::{Client, Condition, Mutation, Outcome, Selection, TableClient, WriteOptions};
use crate::model::text::quote;
use crate::model::{Result, Table, Value, bail, error, json as rows};

#[derive(Subcommand)]
pub enum Command {
    /// Write a row, given as a JSON object, or several as an array
    Put {
        name: String,
        row: String,
        /// Columns that are left out keep their values, instead of becoming null
        #[arg(long)]
        partial: bool,
        /// Only if the key has no row
        #[arg(long, conflicts_with_all = ["conditions", "if_present"])]
        if_absent: bool,
        #[command(flatten)]
        guard: Guard,
        /// Write all the rows or none; they must be in one bucket
        #[arg(long)]
        atomic: bool,
        /// Print the rows that result
        #[arg(long)]
        returning: bool,
    },
    /// Look a row up by its key, or rows by their bucket key
    Get {
        name: String,
        #[arg(value_name = "COLUMN=VALUE", required = true, value_parser = key_value)]
        key: Vec<(String, String)>,
        #[command(flatten)]
        choice: Choice,
    },
    /// Delete a row
    Delete {
        name: String,
        #[arg(value_name = "COLUMN=VALUE", required = true, value_parser = key_value)]
        key: Vec<(String, String)>,
        #[command(flatten)]
        guard: Guard,
    },
    /// Print a table's rows
    Scan {
        name: String,
        /// Print only their exact number
        #[arg(long)]
        count: bool,
        /// Only this partition
        #[arg(long, value_name = "P")]
        partition: Option<String>,
        #[command(flatten)]
        choice: Choice,
    },
}

#[derive(Args)]
pub struct Guard {
    /// Only if this holds of the key's row, as in left=10 or 'left>0'; may be repeated
    #[arg(long = "if", value_name = "COMPARISON", value_parser = comparisons::parse)]
    conditions: Vec<Typed>,
    /// Only if the key has a row
    #[arg(long)]
    if_present: bool,
}

#[derive(Args)]
pub struct Choice {
    /// Only these columns
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    columns: Vec<String>,
    /// Only rows of which this holds, as in city=Oslo or 'age>=18'; may be repeated
    #[arg(long = "where", value_name = "COMPARISON", value_parser = comparisons::parse)]
    filter: Vec<Typed>,
    /// Stop after this many
    #[arg(long, value_name = "N")]
    limit: Option<u64>,
    /// Go on where the same command stopped at its limit
    #[arg(long, value_name = "TOKEN", allow_hyphen_values = true)]
    page_token: Option<String>,
}

impl Guard {
    fn condition(&self, table: &Table) -> Result<Option<Condition>> {
        let comparisons = comparisons::bind(table, &self.conditions)?;
        Ok((self.if_present || !comparisons.is_empty()).then_some(Condition::All(comparisons)))
    }
}

impl Choice {
    fn selection(self, table: &Table) -> Result<Selection> {
        let exact = |name: &String| Ok(table.columns()[comparisons::position(table, name.trim())?].name.clone());
        let mut selection = Selection::default();
        selection.columns = self.columns.iter().map(exact).collect::<Result<_>>()?;
        selection.filter = comparisons::bind(table, &self.filter)?;
        (selection.limit, selection.page_token) = (self.limit, self.page_token);
        Ok(selection)
    }
}

fn key_cells(table: &Table, key: &[(String, String)]) -> Result<Vec<Option<Value>>> {
    let mut cells = vec![None; table.columns().len()];
    for (name, text) in key {
        let (column, value) = comparisons::cell(table, name, text)?;
        if cells[column].replace(value).is_some() {
            bail!(InvalidRequest, "column {} is given twice", quote(name));
        }
    }
    Ok(cells)
}

/// Prints the rows that come back: those that fail a condition, and those that were asked for.
async fn write(
    client: &TableClient,
    mutations: Vec<Mutation>,
    (condition, options): (Option<Condition>, WriteOptions),
    output: &mut Output,
) -> Verdict {
    let guarded = |mutation| condition.iter().cloned().fold(mutation, Mutation::when);
    let outcomes = client.write(mutations.into_iter().map(guarded).collect(), options).await?;
    let (count, mut written, mut failure) = (outcomes.len(), 0, None);
    for (number, outcome) in (1..).zip(outcomes) {
        let place = if count > 1 { format!("row {number}: ") } else { String::new() };
        let row = match outcome {
            Outcome::Applied(row) => {
                written += 1;
                row
            }
            Outcome::ConditionFailed(row) => {
                let why = if row.is_some() { "the condition does not hold" } else { "there is no such row" };
                eprintln!("{place}not written: {why}");
                row
            }
            Outcome::Aborted(_) => None,
            Outcome::Failed(error) => {
                failure.get_or_insert(error);
                None
            }
        };
        output.records(row.iter().map(|row| rows::from_row(row, client.table.columns())));
    }
    match failure {
        Some(error) if written > 0 => Err(error.context(format_args!("only {written} of the rows were written"))),
        Some(error) => Err(error),
        None => Ok(written == count),
    }
}

/// Says whether there were any.
async fn print_rows(client: &TableClient, selection: &Selection, output: &mut Output) -> Verdict {
    let (mut scan, mut any) = (client.select(selection).await?, false);
    while let Some(page) = scan.next_page().await? {
        output.records(page.iter().map(|row| rows::from_row(row, scan.columns())));
        any = true;
    }
    if let Some(token) = scan.page_token() {
        output.flush();
        eprintln!("For more, add --page-token {token}");
    }
    Ok(any)
}

async fn count(client: &TableClient, selection: &Selection) -> Result<u64> {
    if selection.filter.is_empty() && selection.page_token.is_none() {
        return Ok(client.count(selection.partition.as_deref()).await?.min(selection.limit.unwrap_or(u64::MAX)));
    }
    let (mut scan, mut count) = (client.select(selection).await?, 0);
    while let Some(page) = scan.next_page().await? {
        count += page.len() as u64;
    }
    Ok(count)
}

async fn get(
    client: &TableClient,
    cells: Vec<Option<Value>>,
    mut selection: Selection,
    output: &mut Output,
) -> Verdict {
    let table = &client.table;
    let prefix = table.prefix_columns().and_then(|columns| table.pick_key(&columns, cells.clone()));
    match (table.pick_key(&table.primary_key, cells), prefix) {
        (Ok(key), _) if selection.filter.is_empty() && selection.page_token.is_none() => {
            let row = client.lookup(&[key]).await?.pop().flatten().map(|row| rows::from_row(&row, table.columns()));
            let chosen = |row: &Json| match &selection.columns[..] {
                [] => row.clone(),
                names => names.iter().map(|name| (name.clone(), row[name].clone())).collect(),
            };
            output.records(row.iter().map(chosen));
            Ok(row.is_some())
        }
        (_, Ok(prefix)) => {
            selection.prefix = Some(prefix);
            print_rows(client, &selection, output).await
        }
        (Ok(_), Err(_)) => {
            bail!(InvalidRequest, "--where and --page-token are for a bucket key, and this is a whole key")
        }
        (Err(error), Err(_)) => Err(error),
    }
}

pub async fn run(command: Command, client: &Client, output: &mut Output) -> Verdict {
    let (Command::Put { name, .. }
    | Command::Get { name, .. }
    | Command::Delete { name, .. }
    | Command::Scan { name, .. }) = &command;
    let client = client.table(name).await?;
    let table = &client.table;
    match command {
        Command::Put { row, partial, if_absent, guard, atomic, returning, .. } => {
            let json: Json = serde_json::from_str(&row)
                .map_err(|cause| error!(InvalidRecord, "the row is not valid JSON: {cause}"))?;
            let upsert = |row: &Json| match row.as_object() {
                Some(object) => Ok(Mutation::of_cells(rows::to_cells(object, table.columns())?, partial)),
                None => bail!(InvalidRecord, "a row is a JSON object, like {{\"id\": 1}}"),
            };
            let mutations = json.as_array().map_or(std::slice::from_ref(&json), Vec::as_slice).iter().map(upsert);
            let condition = if if_absent { Some(Condition::Absent) } else { guard.condition(table)? };
            let options = WriteOptions { atomic, return_rows: returning };
            write(&client, mutations.collect::<Result<_>>()?, (condition, options), output).await
        }
        Command::Delete { key, guard, .. } => {
            let delete = Mutation::delete(table.pick_key(&table.primary_key, key_cells(table, &key)?)?);
            write(&client, vec![delete], (guard.condition(table)?, WriteOptions::default()), output).await
        }
        Command::Get { key, choice, .. } => {
            let found = get(&client, key_cells(table, &key)?, choice.selection(table)?, output).await?;
            if !found && !output.json {
                eprintln!("no such row");
            }
            Ok(found)
        }
        Command::Scan { count: counts, partition, choice, .. } => {
            let mut selection = choice.selection(table)?;
            selection.partition = partition;
            match counts {
                true => output.line(count(&client, &selection).await?),
                false => drop(print_rows(&client, &selection, output).await?),
            }
            Ok(true)
        }
    }
}
