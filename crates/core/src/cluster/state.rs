use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use imbl::OrdMap;
use imbl::ordmap::DiffItem;
use serde::{Deserialize, Serialize};

use super::consumers::Consumer;
use super::directory::Directory;
use super::election::Roster;
use super::lake_names::LakeNames;
use super::lakes::Lake;
use super::leases::{Lease, Producer};
use super::placement::Tally;
use super::rebalancing::Rebalancing;
use super::requests::Answers;
use super::restoration::Restoration;
use super::trash::DroppedTable;
use super::{Bucket, BucketCommand, Command, Outcome, Registration};
use crate::model::{
    BucketId, CoordinatorEpoch, Expiry, FormatLevel, NodeId, PartitionId, Result, Rights, SessionId, SnapshotRef,
    Table, TableId, TablePath, bail, error,
};

/// Everything that the coordinators replicate. Copies share their tables and buckets, so making one, and finding
/// what differs between two, costs only as much as has changed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ClusterState {
    /// Empty until the cluster is founded.
    pub cluster_id: String,
    /// Coordinators of two releases replay one log, so a command does what it did before at each level.
    pub format_level: FormatLevel,
    /// Raised by each restore. It forms the high bits of every epoch and id.
    pub generation: u32,
    pub coordinator_epoch: CoordinatorEpoch,
    /// Counts commands, so that two copies can be told apart.
    pub version: u64,
    pub(super) last_id: u64,
    /// Ids that a lost quorum may have given out after its last backup. Their data is left alone.
    pub(super) unknown_ids: Vec<Range<u64>>,
    /// After a restore: servers that have yet to show what they hold.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub unheard: BTreeSet<NodeId>,
    pub databases: BTreeMap<String, Database>,
    pub tables: OrdMap<TableId, Arc<TableEntry>>,
    pub buckets: Buckets,
    #[serde(skip_serializing_if = "OrdMap::is_empty")]
    pub trash: OrdMap<TableId, DroppedTable>,
    /// Buckets that only remote storage has.
    #[serde(skip_serializing_if = "OrdMap::is_empty")]
    pub shelf: Buckets,
    /// By the new table's id.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub restorations: BTreeMap<TableId, Arc<Restoration>>,
    pub servers: BTreeMap<NodeId, ServerEntry>,
    /// Prefixes in remote storage that are yet to be deleted.
    pub garbage: BTreeSet<String>,
    pub rebalancing: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_rebalance: Option<Rebalancing>,
    #[serde(skip_serializing_if = "Rights::is_empty")]
    pub rights: Arc<Rights>,
    /// These take the place of the coordinators' own.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub settings: BTreeMap<String, String>,
    pub barred_voters: BTreeSet<String>,
    /// Of each table that has ever had its lake on.
    pub lakes: BTreeMap<TableId, Lake>,
    #[serde(skip_serializing_if = "LakeNames::is_blank")]
    pub(super) lake_names: LakeNames,
    /// The last auto-increment value handed out for each table.
    pub(super) last_row_ids: BTreeMap<TableId, i64>,
    pub leases: BTreeMap<String, Arc<Lease>>,
    pub producers: BTreeMap<String, Arc<Producer>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub consumers: Vec<Arc<Consumer>>,
    /// The newest data format that each coordinator has said it supports.
    pub coordinator_formats: BTreeMap<NodeId, FormatLevel>,
    #[serde(skip_serializing_if = "Answers::is_empty")]
    pub(super) answers: Arc<Answers>,
    /// Only spares counting.
    #[serde(skip)]
    pub(super) tally: Arc<Tally>,
    #[serde(skip)]
    pub(super) directory: Directory,
}

pub type Buckets = OrdMap<BucketId, Arc<Bucket>>;

/// Each key whose value differs, in order, with what it was and what it is.
pub fn differences<'a, K: Ord + Copy, V: PartialEq>(
    before: &'a OrdMap<K, V>,
    after: &'a OrdMap<K, V>,
) -> impl Iterator<Item = (K, Option<&'a V>, Option<&'a V>)> {
    before.diff(after).map(|difference| match difference {
        DiffItem::Add(key, new) => (*key, None, Some(new)),
        DiffItem::Update { old: (key, old), new: (_, new) } => (*key, Some(old), Some(new)),
        DiffItem::Remove(key, old) => (*key, Some(old), None),
    })
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TableEntry {
    pub table: Arc<Table>,
    pub partitions: BTreeMap<String, PartitionId>,
    pub expiry: Expiry,
    #[serde(default, skip_serializing_if = "Past::is_blank")]
    pub past: Past,
}

/// What an undo needs to know of a table's earlier states. From format level 2.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Past {
    pub schemas_since_ms: BTreeMap<u16, i64>,
    /// Some partition that it had before this time is gone for good.
    pub whole_since_ms: i64,
    pub former_ttl: Option<FormerTtl>,
    /// When partitions that have been brought back were away.
    pub absences: BTreeMap<PartitionId, Vec<Range<i64>>>,
}

/// The longest `table.log.ttl` that has been shortened, and when it last was.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FormerTtl {
    pub ttl_ms: i64,
    pub until_ms: i64,
}

impl Past {
    fn is_blank(&self) -> bool {
        *self == Self::default()
    }
}

impl TableEntry {
    pub fn new(table: Table) -> Self {
        Self { table: Arc::new(table), partitions: BTreeMap::new(), expiry: Expiry::default(), past: Past::default() }
    }

    /// An unpartitioned table has one.
    pub fn partition_ids(&self) -> Vec<PartitionId> {
        if self.table.is_partitioned() { self.partitions.values().copied().collect() } else { vec![0] }
    }
}

/// A definition that was replaced counts as changed.
impl PartialEq for TableEntry {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
            || (Arc::ptr_eq(&self.table, &other.table)
                && (&self.partitions, &self.expiry, &self.past) == (&other.partitions, &other.expiry, &other.past))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Database {
    pub comment: String,
    pub custom_properties: BTreeMap<String, String>,
    pub created_ms: i64,
    pub modified_ms: i64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ServerEntry {
    pub registration: Registration,
    /// `None` while the server is dead.
    pub session: Option<SessionId>,
    pub shutting_down: bool,
    pub draining: bool,
    /// It leads only where no other replica can.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub sheds_leaders: bool,
    /// It has been down for `server.replace-after`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub given_up: bool,
    /// It is the last choice for new replicas, standbys and leaders.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_short_of_disk: bool,
    /// It is new or has been replaced, and has yet to be there at the end of a rebalance.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub lacks_share: bool,
}

impl ClusterState {
    pub fn new(cluster_id: String) -> Self {
        let databases = [(TablePath::DEFAULT_DATABASE.into(), Database::default())].into();
        Self { cluster_id, format_level: FormatLevel::NEWEST, databases, ..Self::default() }
    }

    /// Turns a backup into a first state. Who was in sync is stale, so every bucket starts
    /// leaderless and waits for its replicas' logs or, if they are lost, starts from its snapshot.
    pub fn restored(
        mut self,
        generation: u32,
        servers_lost: bool,
        mut snapshots: HashMap<BucketId, Vec<SnapshotRef>>,
    ) -> Self {
        // Ids begin where epochs do.
        let CoordinatorEpoch(base) = CoordinatorEpoch::first_of(generation);
        self.unknown_ids.push(self.last_id + 1..base + 1);
        (self.generation, self.coordinator_epoch, self.last_id) = (generation, CoordinatorEpoch(base), base);
        let live = self.servers.iter().filter(|(_, server)| server.session.is_some()).map(|(id, _)| *id);
        self.unheard.extend(live);
        self.unheard.retain(|_| !servers_lost && self.format_level >= FormatLevel::SECOND);
        for server in self.servers.values_mut() {
            (server.session, server.shutting_down) = (None, false);
        }
        let restore = |(id, mut bucket): (BucketId, Arc<Bucket>)| {
            let own = Arc::make_mut(&mut bucket);
            own.restore(generation, servers_lost, snapshots.remove(&id).unwrap_or_default());
            // The lake may have changes that had yet to be uploaded.
            if servers_lost && own.state.lifecycle.archive.is_some() && self.lakes.contains_key(&id.table) {
                own.distrust_lake();
            }
            (id, bucket)
        };
        self.buckets = self.buckets.into_iter().map(restore).collect();
        let entries = self.tables.values().chain(self.trash.values().map(|dropped| &dropped.entry));
        for entry in Vec::from_iter(entries.cloned()) {
            self.skip_row_ids(&entry.table);
            // This raises its version past any that a reader has seen.
            self.entry_mut(entry.table.id);
        }
        self.leases.clear();
        self.lakes.values_mut().for_each(|lake| lake.tierer = None);
        self
    }

    /// A command that fails changes nothing but the version.
    pub fn apply(&mut self, command: Command) -> Result<Outcome> {
        self.version += 1;
        let outcome = self.perform(command);
        self.assign_tierers();
        self.directory = self.current_directory();
        outcome
    }

    pub(super) fn perform(&mut self, command: Command) -> Result<Outcome> {
        match command {
            Command::Activate => self.coordinator_epoch = self.coordinator_epoch.next(),
            Command::Found(first) if self.cluster_id.is_empty() => *self = *first,
            Command::Found(_) => {}
            Command::Register(registration) => return self.register(registration).map(Outcome::Session),
            Command::EndSessions(sessions) => self.end_sessions(&sessions),
            Command::BeginShutdown { server, session } => self.begin_shutdown(server, session)?,
            Command::Once { request, now_ms, command } => return self.perform_once(request, now_ms, *command),
            Command::CreateDatabase { name, database, if_not_exists } => {
                self.create_database(name, database, if_not_exists)?
            }
            Command::AlterDatabase { name, comment, properties, now_ms } => {
                self.alter_database(&name, comment, properties, now_ms)?
            }
            Command::DropDatabase { name, if_exists, cascade, now_ms } => {
                self.drop_database(&name, if_exists, cascade, now_ms)?
            }
            Command::CreateTable { path, descriptor, if_not_exists, now_ms } => {
                self.create_table(path, descriptor, if_not_exists, now_ms)?
            }
            Command::AlterTable { path, change, now_ms } => self.alter_table(&path, change, now_ms)?,
            Command::DropTable { path, if_exists, now_ms } => self.drop_table(&path, if_exists, now_ms)?,
            Command::CreatePartition { path, name, if_not_exists } => {
                self.create_partition(&path, name, if_not_exists)?
            }
            Command::DropPartition { path, name, if_exists, now_ms } => {
                self.drop_partition(&path, &name, if_exists, now_ms)?
            }
            Command::DropPartitionFromLake { path, name, if_exists, now_ms } => {
                self.drop_from_lake(&path, name, if_exists, now_ms)?
            }
            Command::AdvancePartitions { table, now_ms } => self.advance_partitions(table, now_ms)?,
            Command::RetirePartition { path, name, now_ms } => self.retire_partition(&path, &name, now_ms)?,
            Command::SealPartition { table, partition } => self.seal_partition(table, partition)?,
            Command::FinishRetirement { table, partition, final_offsets, now_ms } => {
                self.finish_retirement(table, partition, &final_offsets, now_ms)?
            }
            Command::PurgeTable { path, if_exists } => self.purge_table(&path, if_exists)?,
            Command::UndropTable { path, new_path } => self.undrop_table(&path, new_path)?,
            Command::UndropPartition { path, name, now_ms } => self.undrop_partition(&path, &name, now_ms)?,
            Command::RenameTable { path, new_path } => self.rename_table(&path, new_path)?,
            Command::Discard(discards) => discards.into_iter().for_each(|discard| self.discard(discard)),
            Command::BeginRestoration { source, at_ms, new_path, now_ms } => {
                self.begin_restoration(&source, at_ms, new_path, now_ms)?
            }
            Command::NoteCopied(copied) => self.note_copied(copied)?,
            Command::FinishRestoration { table, lake_partitions, now_ms } => {
                self.finish_restoration(table, lake_partitions, now_ms)?
            }
            Command::FailRestoration(table, failure) => self.fail_restoration(table, failure)?,
            Command::CommitSegment(bucket, commit) => self.commit_segment(bucket, commit)?,
            Command::ExpireLog(bucket, expiration) => self.expire_log(bucket, expiration)?,
            Command::Adopt { find, now_ms } => self.adopt(find, now_ms),
            Command::NoteHeard(server) => _ = self.unheard.remove(&server),
            Command::NudgeTiering(path) => self.nudge_tiering(&path)?,
            Command::ReportTiering(report) => self.report_tiering(report)?,
            Command::ReserveIds { table, count } => return self.reserve_ids(table, count).map(Outcome::FirstId),
            Command::LeaseSnapshots { lease, expires_ms, snapshots } => {
                return self.lease_snapshots(lease, expires_ms, &snapshots).map(Outcome::Each);
            }
            Command::ReleaseSnapshots { lease, buckets } => self.release_snapshots(&lease, buckets),
            Command::RegisterProducer { producer, expires_ms, offsets } => {
                return self.register_producer(producer, Producer { expires_ms, offsets });
            }
            Command::DeleteProducer(producer) => drop(self.producers.remove(&producer)),
            Command::SaveConsumer { path, name, cursor, now_ms } => self.save_consumer(path, name, cursor, now_ms)?,
            Command::DeleteConsumer { path, name } => self.delete_consumer(&path, &name)?,
            Command::SkipIds { path, last } => self.skip_ids_to(&path, last)?,
            Command::ExpireLeases { now_ms } => self.expire_leases(now_ms),
            Command::RemoveServer(server) => self.remove_server(server)?,
            Command::RaiseFormatLevel { level, now_ms } => self.raise_format_level(level, now_ms),
            Command::NoteCoordinatorFormat { coordinator, format_version } => {
                _ = self.coordinator_formats.insert(coordinator, format_version)
            }
            Command::Collected(prefixes) => self.garbage.retain(|prefix| !prefixes.contains(prefix)),
            Command::AdjustIsr { leader, session, coordinator_epoch, proposals } => {
                if coordinator_epoch > self.coordinator_epoch {
                    bail!(InvalidCoordinator, "coordinator epoch {coordinator_epoch} is ahead of this coordinator's");
                }
                self.check_session(leader, session)?;
                let adjust = |p: &super::IsrProposal| {
                    self.change(p.bucket, |bucket, roster| bucket.adjust_isr(leader, p, roster))
                };
                return Ok(Outcome::Each(proposals.iter().map(adjust).collect()));
            }
            Command::CommitSnapshot { bucket, snapshot, base } => {
                self.change(bucket, |bucket, roster| bucket.commit_snapshot(snapshot, base, roster))?;
            }
            Command::Buckets(commands) => {
                let run = |(id, epoch, command)| {
                    if matches!(command, BucketCommand::Move { .. }) {
                        self.note_move(id);
                    }
                    self.change(id, |bucket, roster| bucket.perform(epoch, command, roster))
                };
                return Ok(Outcome::Each(commands.into_iter().map(run).collect()));
            }
            Command::Drain { server, cancel } => self.drain(server, cancel)?,
            Command::GiveUp(server) => self.give_up(server),
            Command::NoteDisk { server, is_short } => {
                self.servers.get_mut(&server).into_iter().for_each(|entry| entry.is_short_of_disk = is_short)
            }
            Command::DrainLeaders { server, cancel } => self.drain_leaders(server, cancel)?,
            Command::CancelRebalance => self.cancel_rebalance(),
            Command::ChangeAcls { add, remove } => self.change_acls(add, &remove)?,
            Command::SetUser(name, account) => self.set_user(name, account)?,
            Command::RemoveUser(name) => self.remove_user(&name)?,
            Command::AlterSettings(edits) => edits.apply(&mut self.settings),
            Command::Rebalance { on } => self.rebalance(on),
            Command::BarVoter { voter, barred: true } => drop(self.barred_voters.insert(voter)),
            Command::BarVoter { voter, barred: false } => drop(self.barred_voters.remove(&voter)),
        }
        Ok(Outcome::Done)
    }

    fn raise_format_level(&mut self, level: FormatLevel, now_ms: i64) {
        if level > self.format_level {
            (self.format_level, self.lake_names.last_of_first_level) = (level, self.last_id);
            self.change_each(|_, _| true, |_| {});
            self.spare_partitions_in_idle_lakes();
            self.begin_pasts(now_ms);
        }
    }

    /// Changes one bucket, and then draws the consequences: elections, the standby, the epochs.
    pub(super) fn change(&mut self, id: BucketId, edit: impl FnOnce(&mut Bucket, &Roster) -> Result<()>) -> Result<()> {
        let entry = self.buckets.get(&id).ok_or_else(|| error!(UnknownTableOrBucket, "there is no bucket {id}"))?;
        let options = &self.entry(id.table).table.options;
        let roster = Roster {
            servers: &self.servers,
            standby_enabled: options.standby,
            asked_min_in_sync: options.min_in_sync,
            log_ttl_ms: self.entry(id.table).log_ttl_ms(),
            lake_is_idle: !options.lake && self.lakes.contains_key(&id.table),
            format_level: self.format_level,
        };
        let mut bucket = Bucket::clone(entry);
        edit(&mut bucket, &roster)?;
        bucket.settle(entry, &roster);
        if bucket != **entry {
            self.buckets.insert(id, Arc::new(bucket));
        }
        Ok(())
    }

    pub(super) fn change_each(&mut self, chosen: impl Fn(BucketId, &Bucket) -> bool, edit: impl Fn(&mut Bucket)) {
        let ids: Vec<_> = self.buckets.iter().filter(|(id, bucket)| chosen(**id, bucket)).map(|(id, _)| *id).collect();
        self.change_all(ids, edit);
    }

    pub(super) fn change_all(&mut self, ids: Vec<BucketId>, edit: impl Fn(&mut Bucket)) {
        for id in ids {
            let edit = |bucket: &mut Bucket, _: &Roster| {
                edit(bucket);
                Ok(())
            };
            self.change(id, edit).expect("the bucket exists");
        }
    }

    pub(super) fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// Whether its databases, tables, partitions, rights and settings are those of an earlier copy.
    pub fn has_catalogue_of(&self, earlier: &Self) -> bool {
        (&self.databases, &self.rights, &self.settings) == (&earlier.databases, &earlier.rights, &earlier.settings)
            && differences(&earlier.tables, &self.tables).next().is_none()
            && (self.trash.len(), self.shelf.len()) == (earlier.trash.len(), earlier.shelf.len())
    }

    /// Whether the bucket is known to be gone for good, as opposed to never heard of.
    pub fn was_dropped(&self, id: BucketId) -> bool {
        let known = |id: u64| id <= self.last_id && !self.is_unknown(id);
        let has_table = self.tables.contains_key(&id.table) || self.trash.contains_key(&id.table);
        let is_kept = self.live_or_shelved(id).is_some() || self.restorations.contains_key(&id.table);
        !is_kept && known(id.table) && (!has_table || known(id.partition))
    }

    pub fn session(&self, server: NodeId) -> Option<SessionId> {
        self.servers.get(&server)?.session
    }

    pub fn table_by_id(&self, id: TableId) -> Result<&Arc<TableEntry>> {
        self.tables.get(&id).ok_or_else(|| error!(TableNotExist, "table {id} does not exist"))
    }

    /// The table of a bucket, even if it has been dropped.
    pub fn entry(&self, id: TableId) -> &Arc<TableEntry> {
        self.tables.get(&id).unwrap_or_else(|| &self.trash[&id].entry)
    }

    pub fn buckets_of(&self, table: TableId) -> impl Iterator<Item = (&BucketId, &Arc<Bucket>)> {
        self.buckets.range(BucketId { table, partition: 0, bucket: 0 }..).take_while(move |(id, _)| id.table == table)
    }

    pub(super) fn bucket_ids(&self, table: TableId, partition: Option<PartitionId>) -> Vec<BucketId> {
        match partition {
            Some(partition) => self.buckets_of_partition(table, partition).map(|(id, _)| *id).collect(),
            None => self.buckets_of(table).map(|(id, _)| *id).collect(),
        }
    }

    /// A bucket as people know it.
    pub fn bucket_name(&self, id: BucketId) -> String {
        let Some(entry) = self.tables.get(&id.table).or_else(|| Some(&self.trash.get(&id.table)?.entry)) else {
            return format!("bucket {id}");
        };
        let name = entry.partition_name(id.partition).or_else(|| Some(&entry.expiry.ended.get(&id.partition)?.name));
        let partition = name.map(|name| format!(" partition {name}")).unwrap_or_default();
        format!("{}{partition} bucket {}", entry.table.path, id.bucket)
    }
}
