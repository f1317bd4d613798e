//! A copy of what is needed to route requests. A coordinator pushes it to servers; clients fetch it,
//! and have it pushed while they wait for a leader.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use parking_lot::RwLock;
use tokio::sync::watch;

use crate::model::{
    BucketId, Expiry, FormatLevel, HISTORICAL, NodeId, Original, PartitionId, Result, Rights, SessionId, Table,
    TableId, TablePath,
};
use crate::proto;
use crate::wire;

/// Above every id that a coordinator gives out.
pub(crate) const MADE_UP: PartitionId = 1 << 62;

#[derive(Default)]
pub struct Routes {
    known: RwLock<Known>,
    /// Counts updates; zero until the first.
    version: watch::Sender<u64>,
    /// Only nodes are told them.
    rights: watch::Sender<Option<Arc<Rights>>>,
}

#[derive(Default)]
struct Known {
    format_level: FormatLevel,
    servers: BTreeMap<NodeId, proto::Server>,
    names: HashMap<TablePath, TableId>,
    tables: HashMap<TableId, Arc<TableRoutes>>,
    /// The first ids of tables that have had others since.
    former_ids: HashSet<TableId>,
}

#[derive(Clone)]
pub struct TableRoutes {
    pub table: Arc<Table>,
    pub partitions: BTreeMap<String, PartitionId>,
    pub partition_names: HashMap<PartitionId, String>,
    terms: HashMap<BucketId, Term>,
    pub expiry: Expiry,
    retired_names: HashMap<PartitionId, String>,
}

/// Who leads a bucket, if anyone does.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Term {
    pub leader: Option<NodeId>,
    /// Release 0.1 does not say.
    epoch: Option<u64>,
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

    fn term(&self, id: BucketId) -> Term {
        self.terms.get(&id).or_else(|| self.terms.get(&self.physical(id))).copied().unwrap_or_default()
    }

    pub fn leader(&self, id: BucketId) -> Option<NodeId> {
        self.term(id).leader
    }

    /// Whether its partition has expired or retired, and its changes can still be read.
    pub fn has_ended(&self, id: BucketId) -> bool {
        self.expiry.ended.contains_key(&id.partition) && id.bucket < self.table.bucket_count(id.partition)
    }

    pub fn has_bucket(&self, id: BucketId) -> bool {
        let has_partition = match self.table.is_partitioned() {
            true => self.partition_names.contains_key(&self.physical(id).partition),
            false => id.partition == 0,
        };
        has_partition && id.bucket < self.table.bucket_count(id.partition)
    }
}

impl Routes {
    /// A request that cannot be understood changes nothing.
    pub fn update(&self, request: proto::UpdateMetadataRequest) -> Result<()> {
        self.apply(request, false)
    }

    fn apply(&self, request: proto::UpdateMetadataRequest, may_be_stale: bool) -> Result<()> {
        let metadata = request.metadata.unwrap_or_default();
        let tables: Vec<_> = metadata.tables.into_iter().map(Table::try_from).collect::<Result<_>>()?;
        let rights = request.rights.or_else(|| request.replace.then(Default::default));
        if let Some(rights) = rights.map(Rights::try_from).transpose()? {
            self.rights.send_replace(Some(Arc::new(rights)));
        }
        let mut guard = self.known.write();
        let known = &mut *guard;
        if request.replace {
            *known = Known::default();
        }
        known.format_level = known.format_level.max(FormatLevel(metadata.format_level));
        known.servers = metadata.servers.into_iter().map(|server| (server.id, server)).collect();
        let mut earlier = HashMap::new();
        for id in request.dropped_tables {
            known.names.retain(|_, named| *named != id);
            earlier.extend(known.tables.remove_entry(&id).filter(|_| may_be_stale));
        }
        for mut table in tables {
            // A stale reply must not take back the bucket count of a partition that a caller has met since.
            if let Some(had) = earlier.get(&table.id) {
                let own = metadata.partitions.iter().filter(|partition| partition.table_id == table.id);
                let newest =
                    own.map(|partition| partition.id).max().max(table.history.earlier_buckets.keys().max().copied());
                if had.table.history.earlier_buckets.keys().max().copied() > newest {
                    table.take_bucket_counts_of(&had.table);
                }
            }
            let table = Arc::new(table);
            if let Some(former) = known.names.insert(table.path.clone(), table.id).filter(|former| *former != table.id)
            {
                known.tables.remove(&former);
            }
            known.former_ids.extend(table.history.renamed.as_ref().map(|renamed| renamed.stored_id));
            let empty = TableRoutes {
                table: table.clone(),
                partitions: BTreeMap::new(),
                partition_names: HashMap::new(),
                terms: HashMap::new(),
                expiry: Expiry::default(),
                retired_names: HashMap::new(),
            };
            Arc::make_mut(known.tables.entry(table.id).or_insert(Arc::new(empty))).table = table.clone();
        }
        for partition in request.dropped_partitions {
            if let Some(routes) = known.tables.get_mut(&partition.table_id).map(Arc::make_mut) {
                routes.partitions.retain(|_, id| *id != partition.id);
                routes.partition_names.remove(&partition.id);
                routes.terms.retain(|bucket, _| bucket.partition != partition.id);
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
        for proto::BucketLeader { bucket, leader, leader_epoch: epoch } in metadata.leaders {
            let bucket = wire::bucket_id(bucket);
            let had = earlier.get(&bucket.table).and_then(|routes| routes.terms.get(&bucket).copied());
            if let Some(routes) = known.tables.get_mut(&bucket.table).map(Arc::make_mut) {
                let later = had.filter(|had| epoch.is_some() && had.epoch > epoch);
                routes.terms.insert(bucket, later.unwrap_or(Term { leader, epoch }));
            }
        }
        drop(guard);
        self.version.send_modify(|version| *version += 1);
        Ok(())
    }

    /// Replaces what is known of the tables in `metadata`, except for leaders of later epochs.
    pub fn refresh(&self, metadata: proto::ClusterMetadata) -> Result<()> {
        let dropped_tables = metadata.tables.iter().map(|table| table.id).collect();
        self.apply(
            proto::UpdateMetadataRequest { metadata: Some(metadata), dropped_tables, ..Default::default() },
            true,
        )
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
            metadata.leaders.extend(routes.terms.iter().map(|(id, term)| proto::BucketLeader {
                bucket: Some((*id).into()),
                leader: term.leader,
                leader_epoch: term.epoch,
            }));
        }
        self.is_known().then_some(metadata)
    }

    pub fn format_level(&self) -> FormatLevel {
        self.known.read().format_level
    }

    pub fn rights(&self) -> watch::Receiver<Option<Arc<Rights>>> {
        self.rights.subscribe()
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

    pub fn term(&self, id: BucketId) -> Term {
        let known = self.known.read();
        let Some(routes) = known.tables.get(&id.table) else { return Term::default() };
        if !routes.has_ended(id) || routes.has_bucket(id) {
            return routes.term(id);
        }
        // Any server can read remote storage.
        let place = (id.partition + u64::from(id.bucket)) as usize % known.servers.len().max(1);
        Term { leader: known.servers.keys().nth(place).copied(), epoch: None }
    }

    /// The id under which a client's bucket has its replicas. `None` if the client's id is no longer valid.
    pub fn stored(&self, id: BucketId) -> Option<BucketId> {
        let known = self.known.read();
        match known.tables.get(&id.table) {
            Some(routes) => Some(BucketId { table: routes.table.stored_id(), ..id }),
            None => (!known.former_ids.contains(&id.table)).then_some(id),
        }
    }

    pub fn leader(&self, id: BucketId) -> Option<NodeId> {
        self.term(id).leader
    }

    /// Resolves once the bucket has a leader in another term than `tried`.
    pub async fn new_leader(&self, id: BucketId, tried: Term) {
        let (mut changes, is_new) = (self.changes(), |term: Term| term != tried && term.leader.is_some());
        while !is_new(self.term(id)) && changes.changed().await.is_ok() {}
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

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_stale_reply_never_brings_back_an_earlier_leader() {
        let (routes, table) = (Routes::default(), Table::example("id INT", &["id"], &[]).unwrap());
        let id = BucketId { table: table.id, partition: 0, bucket: 0 };
        let hear = |leader, leader_epoch| {
            let (tried, leaders) =
                (routes.term(id), vec![proto::BucketLeader { bucket: Some(id.into()), leader, leader_epoch }]);
            routes
                .refresh(proto::ClusterMetadata { tables: vec![(&table).into()], leaders, ..Default::default() })
                .unwrap();
            (routes.leader(id), routes.new_leader(id, tried).now_or_never().is_some())
        };
        assert_eq!(hear(Some(2), Some(5)), (Some(2), true));
        assert_eq!(hear(Some(1), Some(4)), (Some(2), false));
        assert_eq!(hear(None, Some(6)), (None, false));
        assert_eq!(hear(Some(2), Some(7)), (Some(2), true));
        assert_eq!(hear(Some(3), None), (Some(3), true), "release 0.1 gives no epoch");
    }
}
