//! Makes the calls that take frozen partitions to their end.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use futures::{StreamExt, stream};

use super::control::Control;
use crate::cluster::retirement::{Step, frozen_partitions, next_step};
use crate::cluster::{ClusterState, Command};
use crate::model::{BucketId, PartitionId, Result, SessionId, Stage, TableId, error};
use crate::proto;
use crate::quorum::Quorum;
use crate::runtime::now_ms;
use crate::wire;

const PAUSE: Duration = Duration::from_millis(100);
/// A sealed partition can be neither read nor written, so its last step is tried more often.
const PAUSE_WHILE_SEALED: Duration = Duration::from_millis(5);

/// One connection for each session, however long the lake keeps a partition waiting.
#[derive(Default)]
struct Links(HashMap<SessionId, Control>);

impl Links {
    fn follow(&mut self, cluster: &ClusterState) {
        let mut link = |server: &proto::Server| {
            let control = self
                .0
                .remove(&SessionId(server.session_id))
                .or_else(|| Control::new(cluster, server, cluster.coordinator_epoch).ok());
            Some((SessionId(server.session_id), control?))
        };
        self.0 = wire::live_servers(cluster).iter().filter_map(&mut link).collect();
    }

    fn leader(&self, cluster: &ClusterState, id: BucketId) -> Result<Control> {
        let link = cluster.buckets.get(&id).and_then(|bucket| self.0.get(&bucket.state.leader_session));
        link.cloned().ok_or_else(|| error!(NotLeaderOrFollower, "{} has no leader", cluster.bucket_name(id)))
    }
}

pub(super) async fn run(quorum: &Arc<Quorum>) {
    let (mut state, mut links) = (quorum.subscribe(), Links::default());
    while let Ok(cluster) =
        state.wait_for(|cluster| frozen_partitions(cluster).next().is_some()).await.map(|cluster| cluster.clone())
    {
        links.follow(&cluster);
        let steps = Vec::from_iter(
            frozen_partitions(&cluster).map(|(table, partition)| retire(quorum, &links, table, partition)),
        );
        stream::iter(steps).buffer_unordered(16).collect::<()>().await;
        let is_stuck = |(table, _)| cluster.lakes.get(&table).is_some_and(|lake| !lake.trouble.is_empty());
        tokio::time::sleep(if frozen_partitions(&cluster).all(is_stuck) { PAUSE * 10 } else { PAUSE }).await;
    }
}

async fn retire(quorum: &Quorum, links: &Links, table: TableId, partition: PartitionId) {
    for _ in 0..20 {
        if let Err(error) = step(quorum, links, table, partition).await {
            tracing::debug!(table, partition, "the retirement waits: {error}");
        }
        if !quorum.state().buckets_of_partition(table, partition).any(|(_, b)| b.state.lifecycle.stage == Stage::Sealed)
        {
            return;
        }
        tokio::time::sleep(PAUSE_WHILE_SEALED).await;
    }
}

async fn step(quorum: &Quorum, links: &Links, table: TableId, partition: PartitionId) -> Result<()> {
    let cluster = &*quorum.state();
    let entry = cluster.table_by_id(table)?;
    let buckets = entry.table.buckets_of(partition);
    let finals = try_join_all(buckets.map(|id| async move { links.leader(cluster, id)?.freeze(id).await })).await?;
    let Some(Step { adoptions, command }) = next_step(cluster, table, partition, finals, now_ms()) else {
        return Ok(());
    };
    let adoptions =
        adoptions.into_iter().map(|adoption| async { links.leader(cluster, adoption.heir)?.adopt(adoption).await });
    try_join_all(adoptions).await?;
    let is_last = matches!(command, Command::FinishRetirement { .. });
    quorum.propose(command).await?;
    if let Some(name) = entry.partition_name(partition).filter(|_| is_last) {
        tracing::info!("partition {name} of {} is retired", entry.table.path);
    }
    Ok(())
}
