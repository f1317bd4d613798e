//! Whether the servers have room for a change. The active coordinator asks before it proposes one, so that replaying
//! the log never depends on the answer.

use super::catalogue::replicas_of;
use super::{ClusterState, Command};
use crate::model::{NodeId, Result, Table, bail, limits};

const REMEDY: &str = "raise memory.budget, add servers, or drop tables or partitions";

impl Command {
    pub fn may_add_replicas(&self) -> bool {
        match self {
            Self::Once { command, .. } => command.may_add_replicas(),
            Self::CreateTable { .. } | Self::AlterTable { .. } | Self::CreatePartition { .. } => true,
            Self::UndropTable { .. } | Self::UndropPartition { .. } | Self::FinishRestoration { .. } => true,
            Self::AdvancePartitions { .. } => true,
            _ => false,
        }
    }
}

impl ClusterState {
    /// For a new or altered table. A catalogue that is over the limit already can still shrink.
    pub fn check_room_for(&self, planned: &Table) -> Result<()> {
        let size_bytes = |table: &Table| table.descriptor.size_bytes();
        let present = self.table(&planned.path).ok().map(|entry| &*entry.table);
        let added_bytes = size_bytes(planned).saturating_sub(present.map_or(0, size_bytes));
        if added_bytes > 0 && self.current_directory().size_bytes + added_bytes > limits::CATALOGUE_BYTES {
            bail!(
                TooLarge,
                "the columns, comments and properties of all tables may take at most 64 MiB; drop or shorten some"
            );
        }
        present.map_or(Ok(()), |present| self.check_room_for_copies(present, planned))
    }

    /// Moves add them later.
    fn check_room_for_copies(&self, present: &Table, planned: &Table) -> Result<()> {
        let added = replicas_of(planned).saturating_sub(replicas_of(present)) * self.buckets_of(present.id).count();
        let tally = self.tally.updated(&self.buckets);
        let free = |server| Some((self.replicas_max(server)? - tally.replicas(server)).max(0));
        match self.placeable_servers().map(free).sum::<Option<i64>>() {
            Some(free) if free < added as i64 && self.placeable_servers().next().is_some() => {
                bail!(TooLarge, "that adds {added} replicas, but the servers have room for {free} more; {REMEDY}")
            }
            _ => Ok(()),
        }
    }

    /// Tries the command on a copy. A server that is over its limit already is only given no more.
    pub fn check_room_after(&self, command: &Command) -> Result<()> {
        // Old partitions must be able to make way.
        if let Command::AdvancePartitions { table, now_ms } = command
            && self.has_partitions_to_end(*table, *now_ms)
        {
            return Ok(());
        }
        let mut changed = self.clone();
        let _ = changed.perform(command.clone());
        let (before, after) = (self.tally.updated(&self.buckets), changed.tally.updated(&changed.buckets));
        for &server in self.servers.keys() {
            let count = after.replicas(server);
            if let Some(max) = self.replicas_max(server).filter(|max| count > before.replicas(server).max(*max)) {
                bail!(TooLarge, "server {server} would have {count} replicas, but it has room for {max}; {REMEDY}");
            }
        }
        Ok(())
    }

    fn replicas_max(&self, server: NodeId) -> Option<i64> {
        self.servers[&server].registration.replicas_max.map(i64::from)
    }
}
