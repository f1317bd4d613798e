//! Server tags, which are our two kinds of drain, and rebalancing.

use std::collections::{BTreeMap, BTreeSet};

use super::refusal::{Answer, NO_REBALANCE, REBALANCE_FAILURE, SERVER_NOT_EXIST, TAG_EXISTS, TAG_NOT_EXIST, refusal};
use super::{Call, partition_id};
use crate::model::text::quote;
use crate::model::{Result, error};
use crate::proto::rebalancing::r#move::Stage;
use crate::proto::{self, TabletServerHealth as Server, fluss};
use crate::wire;

const PERMANENT_OFFLINE: i32 = 0;
const TEMPORARY_OFFLINE: i32 = 1;
const NOT_STARTED: i32 = 0;
const UNDER_WAY: i32 = 1;
const COMPLETED: i32 = 3;
const CANCELLED: i32 = 4;

async fn moves(call: &Call, with_last_rebalance: bool) -> Result<proto::DescribeMovesResponse> {
    ask!(call, describe_moves, proto::DescribeMovesRequest { with_last_rebalance }).await
}

async fn servers(call: &Call) -> Result<Vec<Server>> {
    Ok(ask!(call, describe_tablet_servers, proto::DescribeTabletServersRequest::default()).await?.servers)
}

/// A server has one tag at most.
async fn set_tag(call: &Call, mut servers: Vec<&Server>, tag: i32, cancel: bool) -> Answer<fluss::Empty> {
    if ![PERMANENT_OFFLINE, TEMPORARY_OFFLINE].contains(&tag) {
        return Err(error!(InvalidRequest, "{tag} is not a server tag").into());
    }
    let shedding = moves(call, false).await?.leaders_left;
    let has = |server: &Server, tag| {
        if tag == PERMANENT_OFFLINE { server.draining } else { shedding.contains_key(&server.server_id) }
    };
    if let Some(server) = servers.iter().find(|server| has(server, 1 - tag) && !has(server, tag)) {
        let code = if cancel { TAG_NOT_EXIST } else { TAG_EXISTS };
        return Err(refusal(code, format_args!("server {} has the other tag", server.server_id)));
    }
    let change = async |server: &Server, cancel| {
        let request = proto::DrainRequest { server_id: server.server_id, cancel };
        match tag {
            PERMANENT_OFFLINE => ask!(call, drain, request).await,
            _ => ask!(call, drain_leaders, request).await,
        }
    };
    servers.retain(|server| has(server, tag) == cancel);
    for (place, server) in servers.iter().enumerate() {
        // Too few servers may remain only after some have been tagged.
        if let Err(error) = change(server, cancel).await {
            for earlier in &servers[..place] {
                change(earlier, !cancel).await?;
            }
            return Err(error.into());
        }
    }
    Ok(fluss::Empty {})
}

async fn tag_servers(call: Call, request: fluss::TagServers, cancel: bool) -> Answer<fluss::Empty> {
    let known = servers(&call).await?;
    let find = |id: i32| {
        let found = known.iter().find(|server| server.server_id as i32 == id);
        found.ok_or_else(|| refusal(SERVER_NOT_EXIST, format_args!("there is no server {id}")))
    };
    let chosen = BTreeSet::from_iter(request.servers).into_iter().map(find).collect::<Answer<_>>()?;
    set_tag(&call, chosen, request.tag, cancel).await
}

async fn tag_racks(call: Call, request: fluss::TagRacks, cancel: bool) -> Answer<fluss::Empty> {
    let known = servers(&call).await?;
    if let Some(rack) =
        request.racks.iter().find(|rack| rack.is_empty() || known.iter().all(|server| server.rack != **rack))
    {
        return Err(refusal(SERVER_NOT_EXIST, format_args!("no server is in rack {}", quote(rack))));
    }
    set_tag(&call, known.iter().filter(|server| request.racks.contains(&server.rack)).collect(), request.tag, cancel)
        .await
}

pub async fn add_tag(call: Call, request: fluss::TagServers) -> Answer<fluss::Empty> {
    tag_servers(call, request, false).await
}

pub async fn remove_tag(call: Call, request: fluss::TagServers) -> Answer<fluss::Empty> {
    tag_servers(call, request, true).await
}

pub async fn add_tag_by_rack(call: Call, request: fluss::TagRacks) -> Answer<fluss::Empty> {
    tag_racks(call, request, false).await
}

pub async fn remove_tag_by_rack(call: Call, request: fluss::TagRacks) -> Answer<fluss::Empty> {
    tag_racks(call, request, true).await
}

/// Whatever the goals, it evens out racks, replicas and leaders.
pub async fn rebalance(call: Call, _: fluss::Empty) -> Answer<fluss::OfRebalance> {
    if moves(&call, true).await?.rebalancing {
        return Err(refusal(REBALANCE_FAILURE, "a rebalance is under way; wait for it, or cancel it"));
    }
    ask!(call, rebalance, proto::RebalanceRequest { cancel: false }).await?;
    Ok(fluss::OfRebalance { id: moves(&call, true).await?.last_rebalance.map(|last| last.id.to_string()) })
}

/// Also says whether it is under way.
async fn last_rebalance(call: &Call, wanted: Option<String>) -> Answer<(Option<proto::Rebalancing>, bool)> {
    let proto::DescribeMovesResponse { last_rebalance, rebalancing, .. } = moves(call, true).await?;
    match wanted.filter(|id| last_rebalance.as_ref().is_none_or(|last| last.id.to_string() != *id)) {
        Some(id) => Err(refusal(NO_REBALANCE, format_args!("{} is not the last rebalance", quote(&id)))),
        None => Ok((last_rebalance, rebalancing)),
    }
}

pub async fn progress(call: Call, request: fluss::OfRebalance) -> Answer<fluss::RebalanceProgress> {
    let (Some(last), is_under_way) = last_rebalance(&call, request.id).await? else { return Ok(Default::default()) };
    let mut tables = BTreeMap::<_, Vec<_>>::new();
    for moved in &last.moves {
        let id = wire::bucket_id(moved.bucket);
        let [old_replicas, new_replicas] =
            [&moved.from, &moved.to].map(|ids| Vec::from_iter(ids.iter().map(|id| *id as i32)));
        let [old_leader, new_leader] = [&old_replicas, &new_replicas].map(|ids| ids.first().copied());
        let (partition_id, bucket) = (partition_id(id), id.bucket as i32);
        let plan = fluss::Move { partition_id, bucket, old_leader, new_leader, old_replicas, new_replicas };
        let status = match moved.stage() {
            Stage::Waiting => NOT_STARTED,
            Stage::Moving => UNDER_WAY,
            Stage::Done => COMPLETED,
        };
        tables.entry(id.table as i64).or_default().push(fluss::MoveProgress { plan, status });
    }
    let status = match (is_under_way, last.cancelled) {
        (true, _) => UNDER_WAY,
        (false, true) => CANCELLED,
        (false, false) => COMPLETED,
    };
    let tables = tables.into_iter().map(|(table_id, buckets)| fluss::TableProgress { table_id, buckets }).collect();
    Ok(fluss::RebalanceProgress { id: Some(last.id.to_string()), status: Some(status), tables })
}

pub async fn cancel(call: Call, request: fluss::OfRebalance) -> Answer<fluss::Empty> {
    last_rebalance(&call, request.id).await?;
    ask!(call, rebalance, proto::RebalanceRequest { cancel: true }).await?;
    Ok(fluss::Empty {})
}
