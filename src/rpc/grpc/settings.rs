//! The `Admin` methods for the settings that can change while the cluster runs.

use super::catalogue::change;
use crate::cluster::{ClusterState, Command};
use crate::model::text::quote;
use crate::model::{Edits, Result, bail, limits};
use crate::proto::*;
use crate::service::CoordinatorHandle as Coordinator;

/// Each with its highest value.
const ALTERABLE: [(&str, u32); 2] =
    [("default.bucket.number", limits::BUCKETS_PER_PARTITION), ("default.replication.factor", 64)];

/// The buckets and replicas of a table that names none.
pub fn table_defaults(coordinator: &Coordinator, cluster: &ClusterState) -> [u32; 2] {
    let own = [coordinator.settings.default_buckets, coordinator.settings.default_replicas];
    std::array::from_fn(|at| {
        cluster.settings.get(ALTERABLE[at].0).and_then(|text| text.parse().ok()).unwrap_or(own[at])
    })
}

pub async fn describe_settings(
    coordinator: Coordinator,
    _: DescribeSettingsRequest,
) -> Result<DescribeSettingsResponse> {
    let cluster = coordinator.current().await?;
    let values = ALTERABLE.iter().zip(table_defaults(&coordinator, &cluster));
    let values = values.map(|((key, _), value)| (key.to_string(), value.to_string())).collect();
    Ok(DescribeSettingsResponse { values, altered: cluster.settings.keys().cloned().collect() })
}

pub async fn alter_settings(
    coordinator: Coordinator,
    AlterSettingsRequest { mut set, reset }: AlterSettingsRequest,
) -> Result<Done> {
    coordinator.current_for("altering a setting").await?;
    set.values_mut().for_each(|value| *value = value.trim().into());
    for key in set.keys().chain(&reset) {
        let Some((_, max)) = ALTERABLE.iter().find(|(known, _)| known == key) else {
            let known = ALTERABLE.map(|(known, _)| known).join(" and ");
            bail!(InvalidConfig, "{} cannot be changed while the cluster runs; {known} can", quote(key));
        };
        if set.get(key).is_some_and(|value| !value.parse().is_ok_and(|count| (1..=*max).contains(&count))) {
            bail!(InvalidConfig, "{key} must be a number from 1 to {max}");
        }
    }
    change(coordinator, Command::AlterSettings(Edits { set, reset })).await
}
