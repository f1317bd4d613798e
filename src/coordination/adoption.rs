//! After a restore, takes in what a server has and the backup lacked.

use std::collections::BTreeMap;
use std::sync::Arc;

use tabletd_core::control::LogDescription;

use super::control::Control;
use crate::cluster::Command;
use crate::kv::snapshot;
use crate::model::{NodeId, Result, Table};
use crate::quorum::Quorum;
use crate::remote::Remote;
use crate::runtime::now_ms;
use crate::wire;

pub async fn adopt(quorum: &Quorum, remote: &Remote, (server, control): (NodeId, &Control)) -> Result<()> {
    if !quorum.state().has_been_restored() {
        return Ok(());
    }
    let held = control.clone().definitions().await?;
    let tables = held.tables.into_iter().map(|table| Ok((table.id, Arc::new(Table::try_from(table)?))));
    let (tables, names) = (
        tables.collect::<Result<BTreeMap<_, _>>>()?,
        BTreeMap::from_iter(held.partitions.into_iter().map(|named| ((named.table_id, named.id), named.name))),
    );
    let replicas = held.replicas.into_iter().map(wire::description).collect::<Result<Vec<_>>>()?;
    let kept = replicas.iter().filter(|(_, replica)| !matches!(replica.log, LogDescription::Deleted));
    let finds = quorum.state().finds(&tables, &names, kept.map(|(id, replica)| (*id, &replica.order)));
    for mut find in finds {
        if let Some(partition) = &mut find.partition {
            for id in find.table.buckets_of(partition.id) {
                partition.snapshots.push(snapshot::discover(remote, id).await?);
            }
        }
        let name = find.partition.as_ref().map(|partition| partition.name.as_str());
        tracing::info!(
            partition = name,
            "taking {} from a server, since the backup lacked some of it",
            find.table.path
        );
        quorum.propose(Command::Adopt { find, now_ms: now_ms() }).await?;
    }
    if quorum.state().unheard.contains(&server) {
        quorum.propose(Command::NoteHeard(server)).await?;
    }
    Ok(())
}
