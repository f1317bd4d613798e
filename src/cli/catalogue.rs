//! Databases, tables and partitions.

use clap::{Args, Subcommand};
use serde_json::json;

use super::input::find_column;
use super::undo::{self, Trash};
use super::{Output, describe, key_value, stats};
use crate::client::{Client, admin};
use crate::model::{Field, Result, Schema, TableDescriptor, TableOptions, bail};
use crate::proto;

#[derive(Subcommand)]
pub enum Command {
    /// Create, list, describe, measure, alter, rename, drop or restore tables
    #[command(subcommand)]
    Table(TableCommand),
    /// List, create, drop, bring back or retire a table's partitions
    #[command(subcommand)]
    Partition(PartitionCommand),
    /// List, create or drop databases
    #[command(subcommand)]
    Database(DatabaseCommand),
}

#[derive(Subcommand)]
pub enum TableCommand {
    /// Create a table
    Create {
        name: String,
        #[command(flatten)]
        shape: Shape,
        /// Do nothing if it exists
        #[arg(long)]
        if_not_exists: bool,
    },
    /// List the tables of one database, or of all
    List {
        database: Option<String>,
        /// Those that have been dropped, and can be brought back
        #[arg(long)]
        dropped: bool,
    },
    /// Show a table's columns, keys and options, and how long it keeps its data
    Describe { name: String },
    /// Show how big and how busy tables are, and how far their lakes are behind
    Stats {
        /// Only this table
        name: Option<String>,
        /// What comes first
        #[arg(long, value_enum, default_value = "size")]
        by: stats::Measure,
    },
    /// Change a table's replica count, bucket count or options, or add columns
    Alter {
        name: String,
        /// How many copies of each bucket
        #[arg(long, value_name = "N", required_unless_present_any = ["buckets", "option", "reset", "add_column"])]
        replicas: Option<u32>,
        /// How many buckets each partition gets that is made from now on
        #[arg(long, value_name = "N")]
        buckets: Option<u32>,
        /// A table option; may be repeated
        #[arg(long, value_name = "KEY=VALUE", value_parser = key_value)]
        option: Vec<(String, String)>,
        /// Return an option to its default; may be repeated
        #[arg(long, value_name = "KEY")]
        reset: Vec<String>,
        /// Nullable columns to add at the end, as in "note STRING"; may be repeated
        #[arg(long, value_name = "COLUMNS")]
        add_column: Vec<String>,
    },
    /// Drop a table. It can be brought back for a while, and its lake stays
    Drop {
        name: String,
        /// Do nothing if it is missing
        #[arg(long)]
        if_exists: bool,
        /// Delete it at once and for good. Without a table of that name, delete the dropped ones that had it
        #[arg(long)]
        purge: bool,
    },
    /// Bring back the table that was last dropped under this name
    Undrop {
        name: String,
        /// Give it another name
        #[arg(long = "as", value_name = "NEW")]
        new_name: Option<String>,
    },
    /// Give a table another name. Clients that have it open must open it again
    Rename { name: String, new_name: String },
    /// Make a new table with the rows that this one had at an earlier time
    Restore {
        name: String,
        /// ISO 8601 (UTC unless it has a zone), milliseconds since 1970, `now`, or an age like 5m
        #[arg(long, value_name = "TIME", value_parser = super::time::parse)]
        at: i64,
        /// The new table's name
        #[arg(long = "as", value_name = "NEW")]
        new_name: String,
    },
}

#[derive(Subcommand)]
pub enum PartitionCommand {
    /// List a table's partitions
    List {
        name: String,
        /// Those that have been dropped or have expired, and are still kept
        #[arg(long)]
        dropped: bool,
    },
    /// Create a partition, named by its columns' values joined with $
    Create { name: String, partition: String },
    /// Drop a partition. It can be brought back for a while, and a lake keeps its rows
    Drop {
        name: String,
        partition: String,
        /// Delete its rows from the lake too, and free the name
        #[arg(long)]
        from_lake: bool,
    },
    /// Bring back a partition that was dropped, or has expired
    Undrop { name: String, partition: String },
    /// Move a past partition to the lake now, and wait for that
    Retire { name: String, partition: String },
}

#[derive(Subcommand)]
pub enum DatabaseCommand {
    /// List the databases
    List,
    /// Create a database
    Create { name: String },
    /// Drop a database
    Drop {
        name: String,
        /// Drop its tables too
        #[arg(long)]
        cascade: bool,
    },
}

#[derive(Args, Clone)]
pub struct Shape {
    /// The columns, as in "id BIGINT, name STRING"
    #[arg(long)]
    pub columns: Option<String>,
    /// The primary key's columns. Without one it is a log table, which only takes appends
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    pub key: Vec<String>,
    /// The key columns that choose a row's bucket [default: all but the partition columns]
    #[arg(long, value_name = "A", value_delimiter = ',')]
    pub bucket_key: Vec<String>,
    /// The key columns that choose a row's partition
    #[arg(long, value_name = "C", value_delimiter = ',')]
    pub partition_by: Vec<String>,
    /// An INT or BIGINT column to fill in when a row is inserted
    #[arg(long, value_name = "C")]
    pub auto_increment: Option<String>,
    /// Buckets in each partition [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub buckets: Option<u32>,
    /// How many copies of each bucket [default: 3; in dev, at most its servers]
    #[arg(long, value_name = "N")]
    pub replicas: Option<u32>,
    /// A table option; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_value)]
    pub option: Vec<(String, String)>,
    /// A note on the table
    #[arg(long)]
    pub comment: Option<String>,
}

fn options(option: &[(String, String)], replicas: Option<u32>) -> std::collections::BTreeMap<String, String> {
    option
        .iter()
        .cloned()
        .chain(replicas.map(|count| (TableOptions::REPLICATION_FACTOR.into(), count.to_string())))
        .collect()
}

impl Shape {
    /// Flags may spell a column in another case, or with `_` for a space.
    pub fn descriptor(&self, columns: Vec<Field>) -> TableDescriptor {
        let exact = |name: &str| {
            find_column(&columns, name.trim()).map_or(name.trim(), |found| &columns[found].name).to_owned()
        };
        let [key, bucket_key, partition_key] = [&self.key, &self.bucket_key, &self.partition_by]
            .map(|names| names.iter().map(|name| exact(name)).collect());
        let option = |(key, value): (String, String)| match key
            .strip_prefix("fields.")
            .and_then(|rest| rest.strip_suffix(".agg"))
        {
            Some(column) => (format!("fields.{}.agg", exact(column)), value),
            None => (key, value),
        };
        let mut descriptor = TableDescriptor::new(Schema::new(columns.clone(), key));
        descriptor.schema.auto_increment = self.auto_increment.as_deref().map(exact);
        descriptor.partition_key = partition_key;
        descriptor.bucket_key = bucket_key;
        descriptor.bucket_count = self.buckets.unwrap_or(0);
        descriptor.options = options(&self.option, self.replicas).into_iter().map(option).collect();
        descriptor.comment = self.comment.clone().unwrap_or_default();
        descriptor
    }
}

pub async fn run(command: Command, client: &Client, output: &mut Output) -> Result<()> {
    let named = |names: Vec<String>| names.into_iter().map(|name| json!({"name": name}));
    match command {
        Command::Table(TableCommand::Create { name, shape, if_not_exists }) => {
            let Some(columns) = &shape.columns else {
                bail!(InvalidTable, "a table needs --columns, as in \"id BIGINT, name STRING\"")
            };

            client.create_table(&name, &shape.descriptor(Field::parse_list(columns)?), if_not_exists).await?;
        }
        Command::Table(TableCommand::List { database, dropped: true }) => {
            undo::list_tables(client, database, output).await?
        }
        Command::Table(TableCommand::List { database, dropped: false }) => {
            output.records(named(client.list_tables(database.as_deref()).await?))
        }
        Command::Table(TableCommand::Describe { name }) => {
            let table = client.table(&name).await?;
            // Only a lake needs the coordinator.
            let lake = if table.table.options.lake { table.describe().await?.lake } else { None };
            describe::print(&table.table, lake.map(|lake| lake.path), output)
        }
        Command::Table(TableCommand::Stats { name, by }) => stats::print(client, name, by, output).await?,
        Command::Table(TableCommand::Alter { name, replicas, buckets, option, reset, add_column }) => {
            let columns = add_column.iter().map(|list| Field::parse_list(list)).collect::<Result<Vec<_>>>()?;
            let add_columns = columns.into_iter().flatten().map(Into::into).collect();
            let request = proto::AlterTableRequest {
                table: name.clone(),
                set_options: options(&option, replicas),
                reset_options: reset,
                add_columns,
                bucket_count: buckets,
                ..Default::default()
            };
            let has_options = !request.set_options.is_empty() || !request.reset_options.is_empty();
            let before =
                if has_options { Some((client.table(&name).await?, Trash::look(client).await?)) } else { None };
            admin!(client.router, alter_table, request).await?.check_resized_to(buckets)?;
            if let Some((table, trash)) = before {
                trash.tell_of_alter(client, &table).await?;
            }
        }
        Command::Table(TableCommand::Drop { name, if_exists, purge: true }) => {
            client.purge_table(&name, if_exists).await?
        }
        Command::Table(TableCommand::Drop { name, if_exists, purge: false }) => {
            Trash::tell_of_drop(client, client.drop_table(&name, if_exists)).await?
        }
        Command::Table(TableCommand::Undrop { name, new_name }) => {
            client.undrop_table(&name, new_name.as_deref()).await?;
            undo::await_rows(client, new_name.as_ref().unwrap_or(&name)).await?
        }
        Command::Table(TableCommand::Rename { name, new_name }) => client.rename_table(&name, &new_name).await?,
        Command::Table(TableCommand::Restore { name, at, new_name }) => {
            undo::restore(client, &name, at, &new_name, output).await?
        }
        Command::Partition(PartitionCommand::Undrop { name, partition }) => {
            client.table(&name).await?.undrop_partition(&partition).await?;
            undo::await_rows(client, &name).await?
        }
        Command::Partition(PartitionCommand::List { name, dropped: true }) => {
            undo::list_partitions(client, &name, output).await?
        }
        Command::Partition(PartitionCommand::List { name, dropped: false }) => {
            let table = client.table(&name).await?;
            let (names, routes) = (table.list_partitions().await?, client.router.fresh(&table.table).await?);
            let state = |name: &String| match routes.partitions.get(name) {
                Some(id) if routes.expiry.frozen.contains(id) => "frozen",
                Some(_) => "live",
                None => "historical",
            };
            output.records(names.iter().map(|name| json!({"name": name, "state": state(name)})));
        }
        Command::Partition(PartitionCommand::Retire { name, partition }) => {
            client.table(&name).await?.retire_partition(&partition).await?
        }
        Command::Partition(PartitionCommand::Create { name, partition }) => {
            client.table(&name).await?.create_partition(&partition, false).await?
        }
        Command::Partition(PartitionCommand::Drop { name, partition, from_lake: true }) => {
            let table = client.table(&name).await?;
            let drop = table.drop_partition_from_lake(&partition, false);
            Trash::tell_of_partition_drop(
                client,
                &table,
                drop,
                "Only the lake had that partition, so this cannot be undone.",
            )
            .await?
        }
        Command::Partition(PartitionCommand::Drop { name, partition, from_lake: false }) => {
            let table = client.table(&name).await?;
            let drop = table.drop_partition(&partition, false);
            Trash::tell_of_partition_drop(client, &table, drop, "It takes no more writes, and moves to the lake.")
                .await?
        }
        Command::Database(DatabaseCommand::List) => output.records(named(client.list_databases().await?)),
        Command::Database(DatabaseCommand::Create { name }) => client.create_database(&name, false).await?,
        Command::Database(DatabaseCommand::Drop { name, cascade: false }) => {
            client.drop_database(&name, false, false).await?
        }
        Command::Database(DatabaseCommand::Drop { name, cascade: true }) => {
            Trash::tell_of_drop(client, client.drop_database(&name, false, true)).await?
        }
    }
    Ok(())
}
