//! What exists and where it is, from this node's own routes, so that it is answered without a coordinator.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::refusal::{Answer, INVALID_BUCKET_ROUTING, TABLE_NOT_PARTITIONED, UNSUPPORTED_VERSION, refusal};
use super::{Call, json, options};
use crate::client::TableRoutes;
use crate::client::admin;
use crate::model::text::quote;
use crate::model::{
    BucketId, Error, ErrorCode, HISTORICAL, Need, Operation, PartitionId, Resource, Result, Table, TablePath, error,
};
use crate::proto::{self, HealthStatus, fluss};

const BUCKETS_MAX: usize = 1 << 20;
/// The Rust client asks again without a pause until a missing partition exists.
const MISSING_PARTITION_PAUSE: Duration = Duration::from_millis(10);

impl fluss::Name {
    pub(super) fn path(&self) -> Result<TablePath> {
        TablePath::check_name("database", &self.database)?;
        format!("{}.{}", self.database, self.table).parse()
    }

    /// For a table that should exist, which one with an impossible name does not.
    pub(super) fn existing(&self) -> Result<TablePath> {
        self.path().map_err(|e| e.with_code(ErrorCode::TableNotExist))
    }
}

impl Call {
    pub(super) async fn routes(&self, name: &fluss::Name) -> Result<Arc<TableRoutes>> {
        let path = name.existing()?;
        self.permit_seeing(&path)?;
        self.service.router.resolve(&path).await
    }

    /// A reader of whole buckets that goes by the table's count would pass over some without a word.
    pub(super) fn check_bucket_count(&self, table: i64, partition: Option<i64>, assumed: Option<i32>) -> Answer<()> {
        let routes = self.service.router.routes.table(table as u64);
        let Some(table) = routes.as_ref().map(|routes| &routes.table).filter(|table| table.has_been_resized()) else {
            return Ok(());
        };
        let count = table.bucket_count(partition.unwrap_or(0) as u64) as i32;
        let reason = || format!("the bucket count of {} has been altered, and this partition has {count}", table.path);
        match assumed {
            Some(assumed) if assumed == count => Ok(()),
            Some(_) => Err(refusal(INVALID_BUCKET_ROUTING, reason())),
            // These clients retry for ever on a code that they do not know.
            None => Err(refusal(UNSUPPORTED_VERSION, format_args!("{}; read it with the Java client 1.0", reason()))),
        }
    }

    fn permit_seeing(&self, path: &TablePath) -> Result<()> {
        self.service.permit(&self.caller, || [Need::On(Operation::Describe, Resource::Table(path.clone()))])
    }
}

pub fn check_partitioned(table: &Table) -> Answer<()> {
    match table.is_partitioned() {
        true => Ok(()),
        false => Err(refusal(TABLE_NOT_PARTITIONED, format_args!("table {} is not partitioned", table.path))),
    }
}

fn server(id: u32, address: &str, rack: &str) -> Option<fluss::Server> {
    let (host, port) = address.rsplit_once(':')?;
    Some(fluss::Server {
        id: id as i32,
        host: host.into(),
        port: port.parse().ok()?,
        rack: (!rack.is_empty()).then(|| rack.into()),
    })
}

fn bucket_routes(routes: &TableRoutes, partition: PartitionId, servers: &[fluss::Server]) -> Vec<fluss::BucketRoute> {
    let route = |bucket| {
        let leader = routes.leader(BucketId { table: routes.table.id, partition, bucket }).map(|leader| leader as i32);
        let leader = leader.filter(|leader| servers.iter().any(|server| server.id == *leader));
        fluss::BucketRoute { bucket: bucket as i32, leader, replicas: leader.into_iter().collect() }
    };
    (0..routes.table.bucket_count(partition)).map(route).collect()
}

/// Above zero, it keeps clients from taking the table's count for a partition's.
fn bucket_count_epoch(table: &Table) -> Option<i64> {
    Some(table.history.earlier_buckets.len() as i64)
}

async fn missing_partition(error: Error) -> Answer<fluss::MetadataReply> {
    tokio::time::sleep(MISSING_PARTITION_PAUSE).await;
    Err(error.with_code(ErrorCode::PartitionNotExist).into())
}

/// An expired partition that the historical one stands in for is shown like any other.
pub async fn metadata(call: Call, request: fluss::Metadata) -> Answer<fluss::MetadataReply> {
    let (mut tables, mut partitions) = (BTreeMap::new(), BTreeMap::new());
    for name in &request.tables {
        let routes = call.routes(name).await?;
        tables.insert(routes.table.id, routes);
    }
    for fluss::PartitionName { database, table, partition } in request.partitions {
        let routes = call.routes(&fluss::Name { database, table }).await?;
        if let Some(name) = partition {
            match routes.partition_id(&name).filter(|id| *id != 0) {
                Some(id) => partitions.insert((routes.table.id, id), name),
                None if routes.table.is_expired(&routes.expiry, &name) => {
                    // Clients answer a lookup in a missing partition with "no such row".
                    if let Err(in_lake) = routes.table.check_not_left_to_lake(&routes.expiry, &name) {
                        tokio::time::sleep(MISSING_PARTITION_PAUSE).await;
                        return Err(in_lake.into());
                    }
                    return missing_partition(routes.table.expired(&name)).await;
                }
                None => {
                    return missing_partition(error!(
                        PartitionNotExist,
                        "table {} has no partition {}",
                        routes.table.path,
                        quote(&name)
                    ))
                    .await;
                }
            };
        }
        tables.insert(routes.table.id, routes);
    }
    for id in request.partition_ids.into_iter().map(|id| id as PartitionId) {
        let named = |routes: Arc<TableRoutes>| {
            let name = routes.partition_names.get(&id).cloned().or_else(|| Some(routes.original(id)?.name))?;
            Some((name, routes))
        };
        // An id that was made from a period is only unique within its table, so those asked for go first.
        let found = tables
            .values()
            .cloned()
            .find_map(named)
            .or_else(|| call.service.router.routes.tables().into_iter().find_map(named));
        let Some((name, routes)) = found else {
            return missing_partition(error!(PartitionNotExist, "there is no partition {id}")).await;
        };
        call.permit_seeing(&routes.table.path)?;
        partitions.insert((routes.table.id, id), name);
        tables.insert(routes.table.id, routes);
    }
    let routed = partitions.keys().copied().chain(tables.keys().map(|table| (*table, 0)));
    let buckets = routed.map(|(table, partition)| tables[&table].table.bucket_count(partition) as usize);
    let (buckets, mut permit) = (buckets.sum::<usize>(), call.service.budget.routed.charge(0));
    if buckets > BUCKETS_MAX {
        return Err(error!(
            TooLarge,
            "the tables and partitions have more than {BUCKETS_MAX} buckets; ask for fewer at once"
        )
        .into());
    }
    permit.grow_patiently(buckets * 64).await?;
    let servers: Vec<_> =
        call.service.router.routes.servers().iter().filter_map(|s| server(s.id, &s.fluss_address, &s.rack)).collect();
    let table = |routes: &Arc<TableRoutes>| {
        let table = &routes.table;
        fluss::TableRoute {
            name: fluss::Name { database: table.path.database.clone(), table: table.path.table.clone() },
            table_id: table.id as i64,
            schema_id: table.schema_id.into(),
            json: json::table(table, &options::shown(&call, table)),
            buckets: if table.is_partitioned() { Vec::new() } else { bucket_routes(routes, 0, &servers) },
            created_ms: table.history.created_ms,
            modified_ms: table.history.modified_ms,
            bucket_count_epoch: bucket_count_epoch(table),
        }
    };
    let partition = |((table, id), name)| fluss::PartitionRoute {
        table_id: table as i64,
        name,
        partition_id: id as i64,
        buckets: bucket_routes(&tables[&table], id, &servers),
        bucket_count: Some(tables[&table].table.bucket_count(id) as i32),
    };
    Ok(fluss::MetadataReply {
        // Clients keep one connection for each id, so each node's coordinator role needs its own.
        coordinator: server(call.node.id(), &call.fluss.address, ""),
        tables: tables.values().map(table).collect(),
        partitions: partitions.into_iter().map(partition).collect(),
        servers,
    })
}

pub async fn table_exists(call: Call, request: fluss::OfTable) -> Answer<fluss::Exists> {
    match call.routes(&request.name).await {
        Err(error) if ![ErrorCode::TableNotExist, ErrorCode::PermissionDenied].contains(&error.code) => {
            Err(error.into())
        }
        routes => Ok(fluss::Exists { exists: routes.is_ok() }),
    }
}

pub async fn table_info(call: Call, request: fluss::OfTable) -> Answer<fluss::TableInfo> {
    let table = &call.routes(&request.name).await?.table;
    let (created_ms, modified_ms) = (table.history.created_ms, table.history.modified_ms);
    Ok(fluss::TableInfo {
        table_id: table.id as i64,
        schema_id: table.schema_id.into(),
        json: json::table(table, &options::shown(&call, table)),
        created_ms,
        modified_ms,
        bucket_count_epoch: bucket_count_epoch(table),
    })
}

pub async fn schema(call: Call, request: fluss::GetSchema) -> Answer<fluss::SchemaInfo> {
    let mut table = call.routes(&request.name).await?.table.clone();
    let schema_id = request.schema_id.map_or(table.schema_id, |id| id.try_into().unwrap_or(0));
    if schema_id > table.schema_id {
        // Another server may have heard of it first.
        table = Arc::new(call.describe(table.id).await?.table.unwrap_or_default().try_into()?);
    }
    Ok(fluss::SchemaInfo {
        schema_id: schema_id.into(),
        json: json::schema(&table, table.columns_at(schema_id)?).to_string().into(),
    })
}

impl Call {
    pub(super) async fn describe(&self, table_id: u64) -> Result<proto::DescribeTableResponse> {
        admin!(self.service.router, describe_table, proto::DescribeTableRequest { table_id, ..Default::default() })
            .await
    }
}

/// Expired partitions are left out, since a reader would try to follow their logs.
pub async fn list_partitions(call: Call, request: fluss::ListPartitions) -> Answer<fluss::PartitionListing> {
    let routes = call.routes(&request.name).await?;
    let (descriptor, matching) = (&routes.table.descriptor, request.matching.unwrap_or_default().pairs);
    check_partitioned(&routes.table)?;
    if let Some(pair) = matching.iter().find(|pair| !descriptor.partition_key.contains(&pair.key)) {
        return Err(error!(InvalidPartition, "{} is not a partition column", quote(&pair.key)).into());
    }
    let info = |(name, id): (&String, &PartitionId)| {
        let pairs = descriptor
            .partition_key
            .iter()
            .zip(name.split('$'))
            .map(|(key, value)| fluss::Pair { key: key.clone(), value: value.into() });
        let values = fluss::Pairs { pairs: pairs.collect() };
        fluss::PartitionInfo {
            partition_id: *id as i64,
            values,
            bucket_count: Some(routes.table.bucket_count(*id) as i32),
        }
    };
    let shown =
        routes.partitions.iter().filter(|(name, _)| *name != HISTORICAL || request.with_historical == Some(true));
    let partitions =
        shown.map(info).filter(|info| matching.iter().all(|pair| info.values.pairs.contains(pair))).collect();
    Ok(fluss::PartitionListing { partitions, with_historical: request.with_historical })
}

pub async fn health(call: Call, _: fluss::Empty) -> Answer<fluss::Health> {
    let health = ask!(call, get_cluster_health, proto::GetClusterHealthRequest::default()).await?;
    let status = [HealthStatus::Green, HealthStatus::Yellow, HealthStatus::Red]
        .iter()
        .position(|known| *known == health.status());
    Ok(fluss::Health {
        replicas: health.num_replicas as i32,
        in_sync_replicas: health.in_sync_replicas as i32,
        leaders: health.num_leader_replicas as i32,
        active_leaders: health.active_leader_replicas as i32,
        status: status.unwrap_or(3) as i32,
    })
}
