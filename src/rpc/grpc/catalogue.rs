//! The `Admin` methods for databases, tables and partitions, as the active coordinator answers them.

use crate::cluster::{self, Command};
use crate::lake;
use crate::model::{self, Edits, Field, FormatLevel, Result, TableChange, TablePath};
use crate::proto::*;
use crate::runtime::now_ms;
use crate::service::CoordinatorHandle as Coordinator;
use crate::{remote_paths, wire};

pub async fn get_metadata(coordinator: Coordinator, request: GetMetadataRequest) -> Result<GetMetadataResponse> {
    let cluster = coordinator.current().await?;
    let mut metadata = crate::wire::metadata_of_no_table(&cluster);
    for name in request.tables {
        wire::add_routes(&mut metadata, &cluster, cluster.table(&name.parse()?)?);
    }
    Ok(GetMetadataResponse { cluster_id: cluster.cluster_id.clone(), server_id: None, metadata: Some(metadata) })
}

pub(super) async fn change(coordinator: Coordinator, command: Command) -> Result<Done> {
    coordinator.change_catalogue(command).await.map(|_| Done {})
}

pub async fn create_database(coordinator: Coordinator, request: CreateDatabaseRequest) -> Result<Done> {
    TablePath::check_name("database", &request.database)?;
    let CreateDatabaseRequest { database: name, if_not_exists, comment, custom_properties } = request;
    let database = cluster::Database { comment, custom_properties, created_ms: now_ms(), modified_ms: now_ms() };
    change(coordinator, Command::CreateDatabase { name, database, if_not_exists }).await
}

pub async fn describe_database(coordinator: Coordinator, request: DescribeDatabaseRequest) -> Result<Database> {
    let cluster = coordinator.current().await?;
    let cluster::Database { comment, custom_properties, created_ms, modified_ms } =
        cluster.database(&request.database)?.clone();
    let table_count =
        cluster.tables.values().filter(|entry| entry.table.path.database == request.database).count() as u32;
    Ok(Database { comment, custom_properties, created_ms, modified_ms, table_count })
}

pub async fn alter_database(coordinator: Coordinator, request: AlterDatabaseRequest) -> Result<Done> {
    let properties = Edits { set: request.set_custom_properties, reset: request.reset_custom_properties };
    change(
        coordinator,
        Command::AlterDatabase { name: request.database, comment: request.comment, properties, now_ms: now_ms() },
    )
    .await
}

pub async fn drop_database(coordinator: Coordinator, request: DropDatabaseRequest) -> Result<Done> {
    TablePath::check_name("database", &request.database)?;
    let DropDatabaseRequest { database: name, if_exists, cascade } = request;
    let now_ms = if cascade { coordinator.time_of_drop().await? } else { now_ms() };
    change(coordinator, Command::DropDatabase { name, if_exists, cascade, now_ms }).await
}

pub async fn list_databases(coordinator: Coordinator, _: ListDatabasesRequest) -> Result<Names> {
    Ok(Names { names: coordinator.current().await?.databases.keys().cloned().collect() })
}

pub async fn create_table(coordinator: Coordinator, request: CreateTableRequest) -> Result<Table> {
    let path: TablePath = request.table.parse()?;
    let mut descriptor = model::TableDescriptor::try_from(request.definition.unwrap_or_default())?;
    let cluster = coordinator.current().await?;
    let [buckets, replicas] = super::settings::table_defaults(&coordinator, &cluster);
    if descriptor.bucket_count == 0 {
        descriptor.bucket_count = buckets;
    }
    let descriptor = descriptor.admitted(replicas, cluster.format_level)?;
    // Checked before it enters the log too, where every node must be able to read it back.
    let planned = model::Table::new(0, path.clone(), 1, descriptor.clone())?;
    if cluster.table(&path).is_err() {
        cluster.check_room_for(&planned)?;
    }
    if planned.options.lake {
        lake::check_table(&planned)?;
    }
    coordinator.await_servers(planned.options.replication_factor.unwrap_or(1) as usize).await;
    let (if_not_exists, now_ms) = (request.if_not_exists, coordinator.time_for(&planned).await?);
    let command = Command::CreateTable { path: path.clone(), descriptor, if_not_exists, now_ms };
    Ok(named(&*coordinator.change_catalogue(command).await?, &path))
}

/// Only the name, if somebody has dropped the table since.
pub(super) fn named(cluster: &cluster::ClusterState, path: &TablePath) -> Table {
    let gone = |_| Table { name: path.to_string(), ..Default::default() };
    cluster.table(path).map_or_else(gone, |entry| wire::public_table(&entry.table))
}

pub async fn alter_table(coordinator: Coordinator, request: AlterTableRequest) -> Result<Table> {
    let path: TablePath = request.table.parse()?;
    let change = TableChange {
        options: Edits { set: request.set_options, reset: request.reset_options },
        custom_properties: Edits { set: request.set_custom_properties, reset: request.reset_custom_properties },
        add_columns: request.add_columns.into_iter().map(Field::try_from).collect::<Result<_>>()?,
        bucket_count: request.bucket_count,
    };
    let cluster = coordinator.current().await?;
    if coordinator.is_repeat(&cluster) {
        let repeat = Command::AlterTable { path: path.clone(), change, now_ms: now_ms() };
        return Ok(named(&*coordinator.change_catalogue(repeat).await?, &path));
    }
    let (before, reshapes_rows) =
        (cluster.table(&path)?, !change.add_columns.is_empty() || change.bucket_count.is_some());
    let change = change.admitted(&before.table, cluster.format_level)?;
    let planned = before.table.altered(change.clone(), 0)?;
    cluster.check_room_for(&planned)?;
    if planned.options.lake && !before.table.options.lake && !before.expiry.dropped.is_empty() {
        cluster
            .format_level
            .require(FormatLevel::SECOND, "keeping the partitions that ended while the lake was off")?;
    }
    if planned.options.lake || before.table.options.historical || !before.expiry.frozen.is_empty() {
        lake::check_table(&planned)?;
    }
    let is_shorter =
        planned.options.log_ttl.is_some_and(|ttl| before.table.options.log_ttl.is_none_or(|was| ttl < was));
    let now_ms = if is_shorter { coordinator.time_of_drop().await? } else { coordinator.time_for(&planned).await? };
    let cluster = coordinator.change_catalogue(Command::AlterTable { path: path.clone(), change, now_ms }).await?;
    if reshapes_rows {
        // Rows are about to be written that a restore from any earlier backup could not read.
        coordinator.try_backup().await;
    }
    Ok(named(&cluster, &path))
}

pub async fn drop_table(coordinator: Coordinator, request: DropTableRequest) -> Result<Done> {
    let (path, if_exists) = (request.table.parse()?, request.if_exists);
    // Below that level, every drop is for good.
    if request.purge && coordinator.current().await?.format_level >= FormatLevel::SECOND {
        coordinator.change_catalogue(Command::PurgeTable { path, if_exists }).await?;
        coordinator.await_collection().await;
        return Ok(Done {});
    }
    let now_ms = coordinator.time_of_drop().await?;
    change(coordinator, Command::DropTable { path, if_exists, now_ms }).await
}

pub async fn list_tables(coordinator: Coordinator, ListTablesRequest { database }: ListTablesRequest) -> Result<Names> {
    let cluster = coordinator.current().await?;
    if !database.is_empty() {
        cluster.database(&database)?;
    }
    let paths = cluster
        .tables
        .values()
        .map(|entry| &entry.table.path)
        .filter(|path| database.is_empty() || path.database == database);
    let mut names: Vec<_> = paths.map(ToString::to_string).collect();
    names.sort();
    Ok(Names { names })
}

pub async fn describe_table(coordinator: Coordinator, request: DescribeTableRequest) -> Result<DescribeTableResponse> {
    let cluster = coordinator.current().await?;
    let entry = if request.table_id == 0 {
        cluster.table(&request.table.parse()?)?
    } else {
        cluster.public_table(request.table_id)?
    };
    let table_id = entry.table.public_id();
    let kept_log_ms = entry.kept_log_ms(now_ms(), crate::model::millis(coordinator.settings.trash_retention));
    let lake = cluster.lakes.get(&entry.table.id).map(|state| Lake {
        path: coordinator.overview.remote.url(&remote_paths::lake(&entry.table)),
        snapshot: state.snapshot,
        server_id: state.tierer.map(|(server, _)| server),
        trouble: state.trouble.clone(),
        // Only the lake has what expired partitions held at an earlier time.
        restorable_ms: if entry.table.options.historical { kept_log_ms as u64 } else { 0 },
    });
    Ok(DescribeTableResponse {
        lake,
        expiry: Some(wire::expiry(table_id, &entry.expiry)),
        table: Some(wire::public_table(&entry.table)),
        partitions: wire::partitions(table_id, &entry.partitions).collect(),
        buckets: wire::public_buckets(&cluster, entry)
            .map(|(id, bucket)| wire::bucket_state(id, &bucket.state))
            .collect(),
    })
}

pub async fn create_partition(coordinator: Coordinator, request: CreatePartitionRequest) -> Result<Done> {
    change(
        coordinator,
        Command::CreatePartition {
            path: request.table.parse()?,
            name: request.partition,
            if_not_exists: request.if_not_exists,
        },
    )
    .await
}

pub async fn drop_partition(coordinator: Coordinator, request: DropPartitionRequest) -> Result<Done> {
    let DropPartitionRequest { table, partition: name, if_exists, from_lake } = request;
    let (path, cluster) = (table.parse::<TablePath>()?, coordinator.current().await?);
    if from_lake || cluster.table(&path).is_ok_and(|entry| cluster.lakes.contains_key(&entry.table.id)) {
        cluster.format_level.require(FormatLevel::SECOND, "dropping a partition of a table with a lake")?;
    }
    let now_ms = coordinator.time_of_drop().await?;
    if from_lake {
        return change(coordinator, Command::DropPartitionFromLake { path, name, if_exists, now_ms }).await;
    }
    coordinator
        .change_catalogue(Command::DropPartition { path: path.clone(), name: name.clone(), if_exists, now_ms })
        .await?;
    coordinator.await_retirement(&path, &name).await.map(|()| Done {})
}

pub async fn retire_partition(coordinator: Coordinator, request: RetirePartitionRequest) -> Result<Done> {
    let now_ms = coordinator.agreed_ms().await?;
    change(coordinator, Command::RetirePartition { path: request.table.parse()?, name: request.partition, now_ms })
        .await
}

pub async fn sync_lake(coordinator: Coordinator, request: SyncLakeRequest) -> Result<Done> {
    coordinator.execute(Command::NudgeTiering(request.table.parse()?)).await.map(|_| Done {})
}

pub async fn skip_auto_increment(coordinator: Coordinator, request: SkipAutoIncrementRequest) -> Result<Done> {
    coordinator.current_for("keeping auto-increment values").await?;
    change(coordinator, Command::SkipIds { path: request.table.parse()?, last: request.last }).await
}
