//! The `Admin` methods as the active coordinator answers them.

use crate::actors::coordinator::CoordinatorHandle as Coordinator;
use crate::cluster::health::Health;
use crate::cluster::{Command, planner, wire};
use crate::model::{self, Result, TablePath};
use crate::proto::*;

pub async fn get_metadata(coordinator: Coordinator, request: GetMetadataRequest) -> Result<GetMetadataResponse> {
    let cluster = coordinator.current().await?;
    let mut metadata = ClusterMetadata { servers: cluster.live_servers(), ..Default::default() };
    for name in request.tables {
        let entry = cluster.table(&name.parse()?)?;
        metadata.tables.push((&*entry.table).into());
        metadata.partitions.extend(wire::partitions(entry.table.id, &entry.partitions));
        metadata
            .leaders
            .extend(cluster.buckets_of(entry.table.id).map(|(id, bucket)| wire::leader(*id, bucket.state.leader)));
    }
    Ok(GetMetadataResponse { cluster_id: cluster.cluster_id.clone(), server_id: None, metadata: Some(metadata) })
}

async fn change(coordinator: Coordinator, command: Command) -> Result<Done> {
    coordinator.change_catalogue(command).await.map(|_| Done {})
}

pub async fn create_database(coordinator: Coordinator, request: CreateDatabaseRequest) -> Result<Done> {
    TablePath::check_name("database", &request.database)?;
    change(coordinator, Command::CreateDatabase { name: request.database, if_not_exists: request.if_not_exists }).await
}

pub async fn drop_database(coordinator: Coordinator, request: DropDatabaseRequest) -> Result<Done> {
    TablePath::check_name("database", &request.database)?;
    change(
        coordinator,
        Command::DropDatabase { name: request.database, if_exists: request.if_exists, cascade: request.cascade },
    )
    .await
}

pub async fn list_databases(coordinator: Coordinator, _: ListDatabasesRequest) -> Result<Names> {
    Ok(Names { names: coordinator.current().await?.databases.iter().cloned().collect() })
}

pub async fn create_table(coordinator: Coordinator, request: CreateTableRequest) -> Result<Table> {
    let path: TablePath = request.table.parse()?;
    let descriptor = model::TableDescriptor::try_from(request.definition.unwrap_or_default())?;
    let descriptor = descriptor.with_defaults(coordinator.settings.default_replicas);
    // Checked before it enters the log too, where every node must be able to read it back.
    let planned = model::Table::new(0, path.clone(), 1, descriptor.clone())?;
    coordinator.await_servers(planned.options.replication_factor.unwrap_or(1) as usize).await;
    let command = Command::CreateTable { path: path.clone(), descriptor, if_not_exists: request.if_not_exists };
    Ok((&*coordinator.change_catalogue(command).await?.table(&path)?.table).into())
}

pub async fn alter_table(coordinator: Coordinator, request: AlterTableRequest) -> Result<Table> {
    let path: TablePath = request.table.parse()?;
    let cluster =
        coordinator.change_catalogue(Command::AlterTable { path: path.clone(), options: request.set_options }).await?;
    Ok((&*cluster.table(&path)?.table).into())
}

pub async fn drop_table(coordinator: Coordinator, request: DropTableRequest) -> Result<Done> {
    change(coordinator, Command::DropTable { path: request.table.parse()?, if_exists: request.if_exists }).await
}

pub async fn list_tables(coordinator: Coordinator, ListTablesRequest { database }: ListTablesRequest) -> Result<Names> {
    let cluster = coordinator.current().await?;
    if !database.is_empty() {
        cluster.check_database(&database)?;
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
    let entry = cluster.table(&request.table.parse()?)?;
    Ok(DescribeTableResponse {
        table: Some((&*entry.table).into()),
        partitions: wire::partitions(entry.table.id, &entry.partitions).collect(),
        buckets: cluster
            .buckets_of(entry.table.id)
            .map(|(id, bucket)| wire::bucket_state(*id, &bucket.state))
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
    change(
        coordinator,
        Command::DropPartition { path: request.table.parse()?, name: request.partition, if_exists: request.if_exists },
    )
    .await
}

pub async fn describe_tablet_servers(
    coordinator: Coordinator,
    _: DescribeTabletServersRequest,
) -> Result<DescribeTabletServersResponse> {
    Ok(servers_reply(coordinator.health().await?, Scope::Cluster))
}

pub fn servers_reply(health: Health, scope: Scope) -> DescribeTabletServersResponse {
    let (scope, status, settled) = (scope.into(), health.status().into(), health.reasons.is_empty());
    DescribeTabletServersResponse {
        scope,
        status,
        settled,
        servers: health.servers.into_values().collect(),
        reasons: health.reasons,
    }
}

pub async fn get_cluster_health(
    coordinator: Coordinator,
    _: GetClusterHealthRequest,
) -> Result<GetClusterHealthResponse> {
    Ok(health_reply(coordinator.health().await?, Scope::Cluster))
}

pub fn health_reply(health: Health, scope: Scope) -> GetClusterHealthResponse {
    GetClusterHealthResponse {
        scope: scope.into(),
        status: health.status().into(),
        num_replicas: health.replicas,
        in_sync_replicas: health.in_sync_replicas,
        num_leader_replicas: health.leaders,
        active_leader_replicas: health.active_leaders,
        reasons: health.reasons,
    }
}

pub async fn drain(coordinator: Coordinator, request: DrainRequest) -> Result<Done> {
    change(coordinator, Command::Drain { server: request.server_id, cancel: request.cancel }).await
}

pub async fn rebalance(coordinator: Coordinator, request: RebalanceRequest) -> Result<Done> {
    change(coordinator, Command::Rebalance { on: !request.cancel }).await
}

pub async fn describe_moves(coordinator: Coordinator, _: DescribeMovesRequest) -> Result<DescribeMovesResponse> {
    let cluster = coordinator.current().await?;
    let left = |id| cluster.buckets.values().filter(|bucket| bucket.state.replicas.contains(id)).count() as u32;
    let draining = cluster.servers.iter().filter(|(_, server)| server.draining);
    Ok(DescribeMovesResponse {
        draining: draining
            .map(|(id, _)| describe_moves_response::Draining { server_id: *id, replicas_left: left(id) })
            .collect(),
        rebalancing: cluster.rebalancing,
        moving: cluster.buckets.values().filter(|bucket| bucket.target.is_some()).count() as u32,
        waiting: planner::wanted_moves(&cluster, usize::MAX).len() as u32,
    })
}

pub async fn force_election(coordinator: Coordinator, request: ForceElectionRequest) -> Result<ForceElectionResponse> {
    let table = (!request.table.is_empty()).then(|| request.table.parse()).transpose()?;
    Ok(ForceElectionResponse { outcomes: coordinator.force_election(table, request.accept_data_loss).await? })
}

pub async fn describe_quorum(coordinator: Coordinator, _: DescribeQuorumRequest) -> Result<DescribeQuorumResponse> {
    let (cluster, leader) = (coordinator.current().await?, coordinator.quorum.me.id);
    let (coordinator_epoch, cluster_id) = (cluster.coordinator_epoch, cluster.cluster_id.clone());
    let mut reply = DescribeQuorumResponse { leader, coordinator_epoch, cluster_id, ..Default::default() };
    for member in coordinator.quorum.members().await? {
        let (id, directory_id) = (member.voter.id, member.voter.directory.to_string());
        let group = if member.votes { &mut reply.voters } else { &mut reply.observers };
        group.push(describe_quorum_response::Member {
            id,
            directory_id,
            address: member.address,
            live: member.live,
            lag: member.lag,
        });
    }
    Ok(reply)
}

pub async fn add_voter(coordinator: Coordinator, request: ChangeVoterRequest) -> Result<Done> {
    coordinator.quorum.add_voter(request, false).await.map(|()| Done {})
}

pub async fn remove_voter(coordinator: Coordinator, request: ChangeVoterRequest) -> Result<Done> {
    coordinator.quorum.remove_voter(request, false).await.map(|()| Done {})
}

pub async fn backup(coordinator: Coordinator, _: BackupRequest) -> Result<BackupResponse> {
    Ok(BackupResponse { path: coordinator.backup().await? })
}
