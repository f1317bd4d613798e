//! A copy of what is needed to route requests. A coordinator pushes it to servers; clients fetch it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::RwLock;
use tokio::sync::watch;

use crate::model::{
    BucketId, Expiry, FormatLevel, HISTORICAL, NodeId, Original, PartitionId, Result, SessionId, Table, TableId,
    TablePath,
};
use crate::proto;
use crate::wire;

/// Above every id that a coordinator gives out.
const MADE_UP: PartitionId = 1 << 62;

#[derive(Default)]
pub struct Routes {
    known: RwLock<Known>,
    /// Counts updates; zero until the first.
    version: watch::Sender<u64>,
}

#[derive(Default)]
struct Known {
    format_level: FormatLevel,
    servers: BTreeMap<NodeId, proto::Server>,
    names: HashMap<TablePath, TableId>,
    tables: HashMap<TableId, Arc<TableRoutes>>,
}

#[derive(Clone)]
pub struct TableRoutes {
    pub table: Arc<Table>,
    pub partitions: BTreeMap<String, PartitionId>,
    pub partition_names: HashMap<PartitionId, String>,
    leaders: HashMap<BucketId, NodeId>,
    pub expiry: Expiry,
    retired_names: HashMap<PartitionId, String>,
}

impl TableRoutes {
    /// An unpartitioned table has one partition, whose name is empty. An expired partition has an
    /// id too while the historical one stands in for it: the id that it had, so that its writers'
    /// sequences carry on, or else one made from its period.
    pub fn partition_id(&self, name: &str) -> Option<PartitionId> {
        if !self.table.is_partitioned() {
            return name.is_empty().then_some(0);
        }
        self.partitions.get(name).copied().or_else(|| {
            let rule = self.table.options.auto_partition.as_ref().filter(|_| self.is_historical(name))?;
            self.expiry.retired.get(name).copied().or_else(|| Some(MADE_UP | rule.period(name).ok()?))
        })
    }

    pub fn historical_id(&self) -> Option<PartitionId> {
        self.partitions.get(HISTORICAL).copied().filter(|_| self.table.options.historical)
    }

    /// Whether the historical partition stands in for this one.
    pub fn is_historical(&self, name: &str) -> bool {
        self.historical_id().is_some()
            && !self.partitions.contains_key(name)
            && self.table.is_expired(&self.expiry, name)
    }

    /// The expired partition that goes by this id.
    pub fn original(&self, id: PartitionId) -> Option<Original> {
        self.historical_id()?;
        let made_up = || Some(self.table.options.auto_partition.as_ref()?.name(id.checked_sub(MADE_UP)?));
        let name = self.retired_names.get(&id).cloned().or_else(made_up)?;
        (self.partition_id(&name) == Some(id)).then_some(Original { id, name })
    }

    /// The bucket that serves this one: itself, or else its part of the historical partition.
    pub fn physical(&self, id: BucketId) -> BucketId {
        BucketId { partition: self.original(id.partition).and(self.historical_id()).unwrap_or(id.partition), ..id }
    }

    pub fn leader(&self, id: BucketId) -> Option<NodeId> {
        self.leaders.get(&id).or_else(|| self.leaders.get(&self.physical(id))).copied()
    }

    pub fn has_bucket(&self, id: BucketId) -> bool {
        let has_partition = match self.table.is_partitioned() {
            true => self.partition_names.contains_key(&self.physical(id).partition),
            false => id.partition == 0,
        };
        has_partition && id.bucket < self.table.descriptor.bucket_count
    }
}

impl Routes {
    /// A request that cannot be understood changes nothing.
    pub fn update(&self, request: proto::UpdateMetadataRequest) -> Result<()> {
        let metadata = request.metadata.unwrap_or_default();
        let tables: Vec<_> = metadata.tables.into_iter().map(Table::try_from).collect::<Result<_>>()?;
        let mut guard = self.known.write();
        let known = &mut *guard;
        if request.replace {
            *known = Known::default();
        }
        known.format_level = known.format_level.max(FormatLevel(metadata.format_level));
        known.servers = metadata.servers.into_iter().map(|server| (server.id, server)).collect();
        for id in request.dropped_tables {
            known.names.retain(|_, named| *named != id);
            known.tables.remove(&id);
        }
        for table in tables.into_iter().map(Arc::new) {
            if let Some(former) = known.names.insert(table.path.clone(), table.id).filter(|former| *former != table.id)
            {
                known.tables.remove(&former);
            }
            let empty = TableRoutes {
                table: table.clone(),
                partitions: BTreeMap::new(),
                partition_names: HashMap::new(),
                leaders: HashMap::new(),
                expiry: Expiry::default(),
                retired_names: HashMap::new(),
            };
            Arc::make_mut(known.tables.entry(table.id).or_insert(Arc::new(empty))).table = table.clone();
        }
        for partition in request.dropped_partitions {
            if let Some(routes) = known.tables.get_mut(&partition.table_id).map(Arc::make_mut) {
                routes.partitions.retain(|_, id| *id != partition.id);
                routes.partition_names.remove(&partition.id);
                routes.leaders.retain(|bucket, _| bucket.partition != partition.id);
            }
        }
        for partition in metadata.partitions {
            if let Some(routes) = known.tables.get_mut(&partition.table_id).map(Arc::make_mut) {
                routes.partitions.insert(partition.name.clone(), partition.id);
                routes.partition_names.insert(partition.id, partition.name);
            }
        }
        for expiry in metadata.expiries {
            if let Some(routes) = known.tables.get_mut(&expiry.table_id).map(Arc::make_mut) {
                routes.expiry = expiry.into();
                routes.retired_names = routes.expiry.retired.iter().map(|(name, id)| (*id, name.clone())).collect();
            }
        }
        for proto::BucketLeader { bucket, leader } in metadata.leaders {
            let bucket = wire::bucket_id(bucket);
            match (known.tables.get_mut(&bucket.table).map(Arc::make_mut), leader) {
                (Some(routes), Some(leader)) => drop(routes.leaders.insert(bucket, leader)),
                (Some(routes), None) => drop(routes.leaders.remove(&bucket)),
                (None, _) => {}
            }
        }
        drop(guard);
        self.version.send_modify(|version| *version += 1);
        Ok(())
    }

    /// Replaces what is known of the tables in `metadata`.
    pub fn refresh(&self, metadata: proto::ClusterMetadata) -> Result<()> {
        let dropped_tables = metadata.tables.iter().map(|table| table.id).collect();
        self.update(proto::UpdateMetadataRequest { metadata: Some(metadata), dropped_tables, ..Default::default() })
    }

    /// `None` if a table is unknown, or nothing is known yet.
    pub fn describe(&self, paths: &[TablePath]) -> Option<proto::ClusterMetadata> {
        let known = self.known.read();
        let mut metadata = proto::ClusterMetadata {
            servers: known.servers.values().cloned().collect(),
            format_level: known.format_level.0,
            ..Default::default()
        };
        for path in paths {
            let routes = known.tables.get(known.names.get(path)?)?;
            metadata.tables.push((&*routes.table).into());
            metadata.expiries.push(wire::expiry(routes.table.id, &routes.expiry));
            metadata.partitions.extend(wire::partitions(routes.table.id, &routes.partitions));
            metadata.leaders.extend(routes.leaders.iter().map(|(id, leader)| wire::leader(*id, Some(*leader))));
        }
        self.is_known().then_some(metadata)
    }

    pub fn format_level(&self) -> FormatLevel {
        self.known.read().format_level
    }

    pub fn is_known(&self) -> bool {
        *self.version.borrow() > 0
    }

    pub fn changes(&self) -> watch::Receiver<u64> {
        self.version.subscribe()
    }

    pub fn named(&self, path: &TablePath) -> Option<Arc<TableRoutes>> {
        let known = self.known.read();
        known.tables.get(known.names.get(path)?).cloned()
    }

    pub fn table(&self, id: TableId) -> Option<Arc<TableRoutes>> {
        self.known.read().tables.get(&id).cloned()
    }

    pub fn leader(&self, id: BucketId) -> Option<NodeId> {
        self.known.read().tables.get(&id.table)?.leader(id)
    }

    pub fn address(&self, id: NodeId, as_peer: bool) -> Option<String> {
        let known = self.known.read();
        let server = known.servers.get(&id)?;
        Some(if as_peer && !server.peer_address.is_empty() { &server.peer_address } else { &server.address }.clone())
    }

    pub fn servers(&self) -> Vec<proto::Server> {
        self.known.read().servers.values().cloned().collect()
    }

    pub fn tables(&self) -> Vec<Arc<TableRoutes>> {
        self.known.read().tables.values().cloned().collect()
    }

    pub fn addresses(&self) -> Vec<String> {
        self.known.read().servers.values().map(|server| server.address.clone()).collect()
    }

    /// Whether the server may join an ISR under this session.
    pub fn is_live(&self, id: NodeId, session: SessionId) -> bool {
        let known = self.known.read();
        known
            .servers
            .get(&id)
            .is_some_and(|server| !server.shutting_down && [0, session.0].contains(&server.session_id))
    }
}
