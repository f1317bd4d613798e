//! The `Admin` methods for named consumers, as the active coordinator answers them.

use super::catalogue::change;
use crate::cluster::Command;
use crate::model::{Result, TablePath};
use crate::proto::{Consumer, ConsumersRequest, Done, ListConsumersResponse};
use crate::runtime::now_ms;
use crate::service::CoordinatorHandle as Coordinator;

const FEATURE: &str = "a named consumer";

pub async fn save_consumer(coordinator: Coordinator, Consumer { table, name, cursor, .. }: Consumer) -> Result<Done> {
    coordinator.current_for(FEATURE).await?;
    let save = Command::SaveConsumer { path: table.parse()?, name, cursor, now_ms: now_ms() };
    coordinator.quorum.propose(save).await.map(|_| Done {})
}

pub async fn list_consumers(coordinator: Coordinator, request: ConsumersRequest) -> Result<ListConsumersResponse> {
    let cluster = coordinator.current_for(FEATURE).await?;
    let path =
        Some(request.table).filter(|table| !table.is_empty()).map(|table| table.parse::<TablePath>()).transpose()?;
    let mut found = Vec::from_iter(&cluster.consumers);
    match (&path, request.name.as_str()) {
        (Some(path), "") => found.retain(|consumer| cluster.path_of(consumer) == path),
        (Some(path), name) => found = Vec::from_iter(cluster.find_consumer(path, name).map(|place| found[place])),
        (None, name) => found.retain(|consumer| name.is_empty() || consumer.name == name),
    }
    let consumers = found.into_iter().map(|consumer| Consumer {
        table: cluster.path_of(consumer).to_string(),
        name: consumer.name.clone(),
        cursor: consumer.cursor.clone(),
        committed_ms: consumer.committed_ms,
    });
    Ok(ListConsumersResponse { consumers: consumers.collect() })
}

pub async fn delete_consumer(
    coordinator: Coordinator,
    ConsumersRequest { table, name }: ConsumersRequest,
) -> Result<Done> {
    coordinator.current_for(FEATURE).await?;
    change(coordinator, Command::DeleteConsumer { path: table.parse()?, name }).await
}
