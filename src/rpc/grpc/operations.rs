//! The `Admin` methods for operators, as the active coordinator answers them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::catalogue::change;
use tabletd_core::control::LogDescription;

use crate::cluster::health::{Health, Standing};
use crate::cluster::stats;
use crate::cluster::{self, Command, planner};
use crate::model::{self, FormatLevel, Result, bail};
use crate::proto::*;
use crate::service::CoordinatorHandle as Coordinator;
use crate::wire;

pub async fn describe_tablet_servers(
    coordinator: Coordinator,
    _: DescribeTabletServersRequest,
) -> Result<DescribeTabletServersResponse> {
    Ok(servers_reply(coordinator.health().await?, Scope::Cluster))
}

pub fn servers_reply(health: Health, scope: Scope) -> DescribeTabletServersResponse {
    let (scope, status, settled) = (scope.into(), wire::health_status(health.status()).into(), health.is_settled);
    DescribeTabletServersResponse {
        scope,
        status,
        settled,
        servers: health.servers.into_values().map(wire::server_health).collect(),
        reasons: health.reasons,
        last_backup_ms: health.last_backup_ms,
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
        status: wire::health_status(health.status()).into(),
        num_replicas: health.replicas,
        in_sync_replicas: health.in_sync_replicas,
        num_leader_replicas: health.leaders,
        active_leader_replicas: health.active_leaders,
        refusing_leader_replicas: health.refusing_leaders,
        reasons: health.reasons,
    }
}

const BUCKETS_DESCRIBED_MAX: usize = 5000;

pub async fn describe_buckets(coordinator: Coordinator, _: DescribeBucketsRequest) -> Result<DescribeBucketsResponse> {
    let cluster = coordinator.current().await?;
    let open = cluster.buckets.iter().filter(|(_, bucket)| !bucket.state.is_closing());
    let (mut buckets, replicas) = (Vec::from_iter(open), coordinator.replicas(&cluster).await);
    let reports = coordinator.overview.reports();
    let is_refusing =
        |id: &model::BucketId, bucket: &cluster::Bucket| Standing::of(&cluster, &reports, *id, bucket).is_refusing;
    buckets.sort_by_cached_key(|(id, bucket)| {
        (bucket.state.leader.is_some(), !is_refusing(id, bucket), bucket.state.isr.len() >= bucket.state.replicas.len())
    });
    let describe = |&(id, bucket): &(&model::BucketId, &Arc<cluster::Bucket>)| {
        let (state, entry) = (&bucket.state, cluster.entry(id.table));
        let offsets = |server: &u32| match replicas.get(&(*id, *server))?.log {
            LogDescription::Open { end, high_watermark, applied, .. } => Some((end, high_watermark, applied)),
            _ => None,
        };
        let high_watermark = state.leader.as_ref().and_then(offsets).map(|(_, high_watermark, _)| high_watermark);
        let lag = |offset: Option<u64>| Some(high_watermark?.saturating_sub(offset?));
        describe_buckets_response::Bucket {
            table: entry.table.path.to_string(),
            partition: entry.partition_name(id.partition).cloned().unwrap_or_default(),
            state: Some(wire::bucket_state(*id, state)),
            refuses_writes: is_refusing(id, bucket),
            high_watermark,
            follower_lag: lag(state.replicas.iter().filter_map(offsets).map(|(end, ..)| end).min()),
            standby_lag: lag(state.standby.as_ref().and_then(offsets).map(|(.., applied)| applied)),
        }
    };
    let omitted = buckets.len().saturating_sub(BUCKETS_DESCRIBED_MAX) as u32;
    Ok(DescribeBucketsResponse { buckets: buckets.iter().take(BUCKETS_DESCRIBED_MAX).map(describe).collect(), omitted })
}

pub async fn describe_table_stats(
    coordinator: Coordinator,
    request: DescribeTableStatsRequest,
) -> Result<DescribeTableStatsResponse> {
    let (cluster, reports) = (coordinator.current().await?, coordinator.overview.reports());
    if !request.table.is_empty() {
        let stats = stats::TableStats::of(&cluster, &reports, cluster.table(&request.table.parse()?)?.table.id);
        return Ok(DescribeTableStatsResponse { tables: vec![wire::table_stats(stats)], omitted: 0 });
    }
    let top = if request.top == 0 { usize::MAX } else { request.top as usize };
    let tables =
        Vec::from_iter(stats::TableStats::of_notable(&cluster, &reports, top).into_iter().map(wire::table_stats));
    Ok(DescribeTableStatsResponse { omitted: (cluster.tables.len() - tables.len()) as u32, tables })
}

pub async fn drain(coordinator: Coordinator, request: DrainRequest) -> Result<Done> {
    change(coordinator, Command::Drain { server: request.server_id, cancel: request.cancel }).await
}

pub async fn rebalance(coordinator: Coordinator, request: RebalanceRequest) -> Result<Done> {
    let is_recorded = coordinator.current().await?.format_level >= FormatLevel::SECOND;
    let command = if request.cancel && is_recorded {
        Command::CancelRebalance
    } else {
        Command::Rebalance { on: !request.cancel }
    };
    change(coordinator, command).await
}

pub async fn drain_leaders(coordinator: Coordinator, request: DrainRequest) -> Result<Done> {
    coordinator.current_for("draining only leaders").await?;
    change(coordinator, Command::DrainLeaders { server: request.server_id, cancel: request.cancel }).await
}

fn last_rebalance(cluster: &cluster::ClusterState, wanted: &[(model::BucketId, Vec<u32>)]) -> Option<Rebalancing> {
    use rebalancing::{Move, r#move::Stage};
    let last = cluster.last_rebalance.as_ref()?;
    let wanted = BTreeMap::from_iter(wanted.iter().filter(|_| cluster.rebalancing).map(|(id, target)| (id, target)));
    let describe = |id: &model::BucketId| {
        let (bucket, table) = (cluster.buckets.get(id)?, cluster.tables.get(&id.table)?.table.public_id());
        let (to, stage) = match (bucket.target.as_ref().filter(|_| cluster.rebalancing), wanted.get(id)) {
            (Some(target), _) => (target, Stage::Moving),
            (None, Some(target)) => (*target, Stage::Waiting),
            (None, None) => (&bucket.state.replicas, Stage::Done),
        };
        let (from, bucket) = (last.from.get(id).unwrap_or(&bucket.state.replicas), model::BucketId { table, ..*id });
        (from != to).then(|| Move {
            bucket: Some(bucket.into()),
            from: from.clone(),
            to: to.clone(),
            stage: stage.into(),
        })
    };
    let ids = BTreeSet::from_iter(last.from.keys().chain(wanted.keys().copied()));
    Some(Rebalancing {
        id: last.id,
        cancelled: last.is_cancelled,
        moves: ids.into_iter().filter_map(describe).collect(),
    })
}

pub async fn describe_moves(coordinator: Coordinator, request: DescribeMovesRequest) -> Result<DescribeMovesResponse> {
    let cluster = coordinator.current().await?;
    if request.with_last_rebalance {
        cluster.format_level.require(FormatLevel::SECOND, "the progress of a rebalance")?;
    }
    let wanted =
        planner::wanted_moves(&cluster, &coordinator.overview.reports(), coordinator.settings.policy, usize::MAX);
    let can_move = |bucket: &cluster::Bucket| {
        bucket.successor.is_some() || planner::wanted_leader(&cluster, bucket, false).is_some()
    };
    let led = |id| {
        cluster.buckets.values().filter(|bucket| bucket.state.leader == Some(id) && can_move(bucket)).count() as u32
    };
    let shedding = cluster.servers.iter().filter(|(_, server)| server.sheds_leaders);
    let left = |id| cluster.buckets.values().filter(|bucket| bucket.state.replicas.contains(id)).count() as u32;
    let draining = cluster.servers.iter().filter(|(_, server)| server.draining);
    Ok(DescribeMovesResponse {
        draining: draining
            .map(|(id, _)| describe_moves_response::Draining { server_id: *id, replicas_left: left(id) })
            .collect(),
        rebalancing: cluster.rebalancing,
        moving: cluster.buckets.values().filter(|bucket| bucket.target.is_some()).count() as u32,
        waiting: wanted.len() as u32,
        leaders_left: shedding.map(|(id, _)| (*id, led(*id))).collect(),
        last_rebalance: request.with_last_rebalance.then(|| last_rebalance(&cluster, &wanted)).flatten(),
    })
}

pub async fn force_election(coordinator: Coordinator, request: ForceElectionRequest) -> Result<ForceElectionResponse> {
    let table = (!request.table.is_empty()).then(|| request.table.parse()).transpose()?;
    Ok(ForceElectionResponse { outcomes: coordinator.force_election(table, request.accept_data_loss).await? })
}

pub async fn describe_quorum(coordinator: Coordinator, _: DescribeQuorumRequest) -> Result<DescribeQuorumResponse> {
    let (cluster, leader) = (coordinator.current().await?, coordinator.quorum.me.id);
    let (coordinator_epoch, cluster_id) = (cluster.coordinator_epoch, cluster.cluster_id.clone());
    let mut reply =
        DescribeQuorumResponse { leader, coordinator_epoch: coordinator_epoch.0, cluster_id, ..Default::default() };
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

pub async fn remove_server(coordinator: Coordinator, request: RemoveServerRequest) -> Result<Done> {
    change(coordinator, Command::RemoveServer(request.server_id)).await
}

pub async fn format_level(
    coordinator: Coordinator,
    FormatLevelRequest { raise_to }: FormatLevelRequest,
) -> Result<FormatLevelResponse> {
    let (cluster, members) = (coordinator.current().await?, coordinator.quorum.members().await?);
    let (wanted, (supported, node)) =
        (FormatLevel(raise_to), cluster.supported_format(members.iter().map(|member| member.voter.id)));
    if wanted > cluster.format_level {
        if wanted > supported {
            bail!(UnsupportedVersion, "{node} supports only format {supported}; upgrade or remove it first");
        }
        coordinator
            .change_catalogue(Command::RaiseFormatLevel { level: wanted, now_ms: crate::runtime::now_ms() })
            .await?;
        // A restore from an earlier backup would bring the old level back.
        coordinator.try_backup().await;
    }
    Ok(FormatLevelResponse { in_use: cluster.format_level.max(wanted).0, supported: supported.0 })
}
