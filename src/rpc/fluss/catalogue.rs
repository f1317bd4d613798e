//! Changes to databases, tables and partitions, passed on to the coordinator.

use super::metadata::check_partitioned;
use super::refusal::{Answer, INVALID_DATABASE, INVALID_TABLE, TOO_MANY_BUCKETS, TOO_MANY_PARTITIONS, refusal};
use super::{Call, json, options};
use crate::model::text::quote;
use crate::model::{Edits, ErrorCode, Field, Result, Table, TablePath, bail, error, limits};
use crate::proto;
use crate::proto::fluss::{self, Empty};

/// With `lenient`, what is missing needs no change.
fn done<T>(outcome: Result<T>, lenient: bool, missing: ErrorCode) -> Answer<Empty> {
    match outcome {
        Err(error) if !(lenient && error.code == missing) => Err(error.into()),
        _ => Ok(Empty {}),
    }
}

/// For a database that should exist, which one with an impossible name does not.
fn existing(database: String) -> Result<String> {
    TablePath::check_name("database", &database)
        .map_err(|e| e.with_code(ErrorCode::DatabaseNotExist))
        .map(|()| database)
}

fn edits<'a>(changes: impl Iterator<Item = &'a fluss::PropertyEdit>) -> Result<Edits> {
    let mut edits = Edits::default();
    for fluss::PropertyEdit { key, value, operation } in changes.cloned() {
        match (operation, value) {
            (0, Some(value)) => drop(edits.set.insert(key, value)),
            (1, _) => {
                edits.set.remove(&key);
                edits.reset.push(key);
            }
            _ => bail!(InvalidAlter, "{} can only be set to a value, or reset", quote(&key)),
        }
    }
    Ok(edits)
}

pub async fn create_database(call: Call, request: fluss::CreateDatabase) -> Answer<Empty> {
    let fluss::CreateDatabase { database, if_not_exists, json } = request;
    TablePath::check_name("database", &database).map_err(|cause| refusal(INVALID_DATABASE, cause))?;
    let json::DatabaseJson { comment, custom_properties } =
        json.as_deref().map(json::parse).transpose()?.unwrap_or_default();
    let request = proto::CreateDatabaseRequest {
        database,
        if_not_exists,
        comment: comment.unwrap_or_default(),
        custom_properties,
    };
    ask!(call, create_database, request).await?;
    Ok(Empty {})
}

pub async fn drop_database(
    call: Call,
    fluss::DropDatabase { database, if_exists, cascade }: fluss::DropDatabase,
) -> Answer<Empty> {
    let dropped = async {
        ask!(call, drop_database, proto::DropDatabaseRequest { database: existing(database)?, if_exists, cascade })
            .await
    };
    done(dropped.await, if_exists, ErrorCode::DatabaseNotExist)
}

pub async fn alter_database(call: Call, request: fluss::AlterDatabase) -> Answer<Empty> {
    let (Edits { set, reset }, database, comment) = (edits(request.edits.iter())?, request.database, request.comment);
    let alter =
        proto::AlterDatabaseRequest { database, comment, set_custom_properties: set, reset_custom_properties: reset };
    done(ask!(call, alter_database, alter).await, request.if_exists, ErrorCode::DatabaseNotExist)
}

async fn describe_database(call: &Call, database: String) -> Result<proto::Database> {
    ask!(call, describe_database, proto::DescribeDatabaseRequest { database }).await
}

pub async fn database_exists(call: Call, request: fluss::OfDatabase) -> Answer<fluss::Exists> {
    // Flink opens no catalogue without the default one.
    let names = ask!(call, list_databases, proto::ListDatabasesRequest {}).await?.names;
    Ok(fluss::Exists { exists: request.database == TablePath::DEFAULT_DATABASE || names.contains(&request.database) })
}

pub async fn database_info(call: Call, request: fluss::OfDatabase) -> Answer<fluss::DatabaseInfo> {
    let proto::Database { comment, custom_properties, created_ms, modified_ms, .. } =
        describe_database(&call, request.database).await?;
    Ok(fluss::DatabaseInfo { json: json::database(&comment, &custom_properties), created_ms, modified_ms })
}

pub async fn list_databases(call: Call, request: fluss::ListDatabases) -> Answer<fluss::Listing> {
    let names = ask!(call, list_databases, proto::ListDatabasesRequest {}).await?.names;
    if request.with_summaries != Some(true) {
        return Ok(fluss::Listing { names, summaries: Vec::new() });
    }
    let mut summaries = Vec::new();
    for database in names {
        match describe_database(&call, database.clone()).await {
            Ok(found) => summaries.push(fluss::DatabaseSummary {
                database,
                created_ms: found.created_ms,
                table_count: found.table_count as i32,
            }),
            Err(unseen) if unseen.code == ErrorCode::PermissionDenied => {}
            gone => _ = done(gone, true, ErrorCode::DatabaseNotExist)?,
        }
    }
    Ok(fluss::Listing { names: Vec::new(), summaries })
}

pub async fn list_tables(call: Call, request: fluss::OfDatabase) -> Answer<fluss::Listing> {
    let listed = ask!(call, list_tables, proto::ListTablesRequest { database: existing(request.database)? }).await?;
    let names = listed.names.iter().filter_map(|path| Some(path.split_once('.')?.1.into())).collect();
    Ok(fluss::Listing { names, summaries: Vec::new() })
}

pub async fn create_table(
    call: Call,
    fluss::CreateTable { name, json, if_not_exists }: fluss::CreateTable,
) -> Answer<Empty> {
    TablePath::check_name("database", &name.database).map_err(|cause| refusal(INVALID_DATABASE, cause))?;
    let (path, mut descriptor) =
        (name.path().map_err(|cause| refusal(INVALID_TABLE, cause))?, json::parse_table(&json)?);
    options::drop_copied_options(&mut descriptor);
    if descriptor.bucket_count > limits::BUCKETS_PER_PARTITION {
        return Err(refusal(
            TOO_MANY_BUCKETS,
            format_args!("the bucket count must be 1 to {}", limits::BUCKETS_PER_PARTITION),
        ));
    }
    let request =
        proto::CreateTableRequest { table: path.to_string(), definition: Some((&descriptor).into()), if_not_exists };
    ask!(call, create_table, request).await?;
    Ok(Empty {})
}

pub async fn drop_table(call: Call, fluss::DropTable { name, if_exists }: fluss::DropTable) -> Answer<Empty> {
    let dropped = async {
        ask!(call, drop_table, proto::DropTableRequest { table: name.existing()?.to_string(), if_exists, purge: false })
            .await
    };
    done(dropped.await, if_exists, ErrorCode::TableNotExist)
}

async fn alter(call: Call, request: fluss::AlterTable) -> Result<()> {
    let other_changes = request.dropped_columns.len() + request.renamed_columns.len() + request.modified_columns.len();
    if other_changes > 0 || request.new_columns.iter().any(|column| column.position != 0) {
        bail!(InvalidAlter, "only options and the bucket count can be altered, and columns added at the end");
    }
    if request.edits.iter().any(|edit| edit.key == "bucket.num") {
        bail!(InvalidAlter, "bucket.num cannot be reset, and setting it takes a client of Fluss 1.0 or later");
    }
    let of_kind = |option| edits(request.edits.iter().filter(|edit| edit.key.starts_with("table.") == option));
    let (mut options, custom, mut add_columns) = (of_kind(true)?, of_kind(false)?, Vec::new());
    for fluss::NewColumn { name, type_json, comment, aggregate, aggregate_parameters, .. } in request.new_columns {
        if let Some(function) = aggregate {
            let parameters = aggregate_parameters.into_iter().map(|pair| (pair.key, pair.value)).collect();
            options.set.extend(json::aggregate_options(&name, &function, parameters));
        }
        add_columns
            .push(Field::new(name, json::parse_type(&type_json)?).with_comment(comment.unwrap_or_default()).into());
    }
    let request = proto::AlterTableRequest {
        table: request.name.existing()?.to_string(),
        set_options: options.set,
        reset_options: options.reset,
        set_custom_properties: custom.set,
        reset_custom_properties: custom.reset,
        add_columns,
        bucket_count: request.bucket_count.map(|new| new.count.max(0) as u32),
    };
    let count = request.bucket_count;
    ask!(call, alter_table, request).await?.check_resized_to(count)
}

pub async fn alter_table(call: Call, request: fluss::AlterTable) -> Answer<Empty> {
    let if_exists = request.if_exists;
    done(alter(call, request).await, if_exists, ErrorCode::TableNotExist)
}

fn partition_name(table: &Table, fluss::Pairs { pairs }: &fluss::Pairs) -> Answer<String> {
    check_partitioned(table)?;
    let columns = &table.descriptor.partition_key;
    let value = |column: &String| {
        pairs.iter().find(|pair| pair.key == *column && !pair.value.contains('$')).map(|pair| pair.value.as_str())
    };
    match columns.iter().map(value).collect::<Option<Vec<_>>>().filter(|_| pairs.len() == columns.len()) {
        Some(values) => Ok(values.join("$")),
        None => Err(error!(
            InvalidPartition,
            "a partition of {} needs one plain value for each of {}",
            table.path,
            columns.join(", ")
        )
        .into()),
    }
}

pub async fn create_partition(call: Call, request: fluss::ChangePartition) -> Answer<Empty> {
    let table = &call.routes(&request.name).await?.table;
    let (partition, if_not_exists) = (partition_name(table, &request.values)?, request.lenient);
    match ask!(
        call,
        create_partition,
        proto::CreatePartitionRequest { table: table.path.to_string(), partition, if_not_exists }
    )
    .await
    {
        Ok(_) => Ok(Empty {}),
        Err(error) if error.code == ErrorCode::TooLarge => Err(refusal(TOO_MANY_PARTITIONS, error)),
        Err(error) => Err(error.into()),
    }
}

pub async fn drop_partition(call: Call, request: fluss::ChangePartition) -> Answer<Empty> {
    let table = &call.routes(&request.name).await?.table;
    let (partition, if_exists) = (partition_name(table, &request.values)?, request.lenient);
    ask!(
        call,
        drop_partition,
        proto::DropPartitionRequest { table: table.path.to_string(), partition, if_exists, from_lake: false }
    )
    .await?;
    Ok(Empty {})
}
