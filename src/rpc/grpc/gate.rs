//! What every gRPC call passes before its service: the check of its caller, the memory budget, and the clock.

use std::convert::Infallible;
use std::time::Instant;

use http::{Request, Response};
use tonic::Status;
use tonic::body::Body;
use tonic::service::Routes;
use tower::ServiceExt;

use super::metering;
use crate::model::Error;
use crate::rpc::Doors;
use crate::rpc::listener::Certified;
use crate::runtime::Privilege;

/// Each method under the least role that may call it. One that is not listed is for nodes only.
const METHODS: [(Privilege, &[&str]); 4] = [
    (
        Privilege::Reader,
        &[
            "Admin/GetMetadata",
            "Admin/ListDatabases",
            "Admin/DescribeDatabase",
            "Admin/ListTables",
            "Admin/DescribeTable",
            "Admin/DescribeTabletServers",
            "Admin/GetClusterHealth",
            "Admin/DescribeBuckets",
            "Admin/DescribeMoves",
            "Admin/DescribeQuorum",
            "Admin/LeaseSnapshots",
            "Admin/ReleaseSnapshots",
            "Admin/DescribeProducer",
            "Tables/Lookup",
            "Tables/PrefixLookup",
            "Tables/Scan",
            "Tables/Count",
            "Tables/Changes",
            "Tablet/Lookup",
            "Tablet/ScanKv",
            "Tablet/CountRows",
            "Tablet/FetchLog",
            "Tablet/ListOffsets",
            "Tablet/ListOriginalPartitions",
            "Health/Check",
            "Health/Watch",
            "ServerReflection/ServerReflectionInfo",
        ],
    ),
    (
        Privilege::Writer,
        &[
            "Admin/CreatePartition",
            "Admin/SyncLake",
            "Admin/RegisterProducer",
            "Admin/DeleteProducer",
            "Tables/InitWriter",
            "Tables/Upsert",
            "Tables/Delete",
            "Tablet/PutKv",
            "Tablet/PutKvStream",
            "Tablet/ProduceLog",
        ],
    ),
    (
        Privilege::Admin,
        &[
            "Admin/CreateDatabase",
            "Admin/AlterDatabase",
            "Admin/DropDatabase",
            "Admin/CreateTable",
            "Admin/AlterTable",
            "Admin/DropTable",
            "Admin/DropPartition",
            "Admin/RetirePartition",
            "Admin/Drain",
            "Admin/RemoveServer",
            "Admin/Rebalance",
            "Admin/ForceElection",
            "Admin/AddVoter",
            "Admin/RemoveVoter",
            "Admin/Backup",
            "Admin/FormatLevel",
            "Tablet/DigestReplica",
        ],
    ),
    (
        Privilege::Node,
        &[
            "Control/NotifyLeaderAndIsr",
            "Control/StopReplica",
            "Control/UpdateMetadata",
            "Control/DescribeReplicas",
            "Control/FreezeBucket",
            "Control/AdoptWriters",
            "Control/AssignTiering",
            "Replication/Follow",
            "Replication/ConfirmEpoch",
            "Coordinator/Register",
            "Coordinator/Heartbeat",
            "Coordinator/AdjustIsr",
            "Coordinator/CommitSnapshot",
            "Coordinator/ControlledShutdown",
            "Coordinator/EndSession",
            "Coordinator/ReserveIds",
            "Coordinator/ReportTiering",
            "Quorum/Raft",
            "Quorum/DeclareFormat",
            "Quorum/Observe",
            "Quorum/AutoAddVoter",
            "Quorum/AutoRemoveVoter",
        ],
    ),
];

fn classify(path: &str) -> (Privilege, &'static str) {
    let method = path.rsplit('.').next().unwrap_or_default();
    let listed =
        METHODS.iter().find_map(|(needed, methods)| Some((*needed, *methods.iter().find(|known| **known == method)?)));
    listed.unwrap_or((Privilege::Node, "unknown"))
}

/// A stream is timed until it begins.
pub async fn pass(doors: &Doors, routes: Routes, request: Request<Body>) -> Result<Response<Body>, Infallible> {
    let (started, (needed, method)) = (Instant::now(), classify(request.uri().path()));
    let certified = request.extensions().get().is_some_and(|Certified(certified)| *certified);
    let response = match doors.access.check(request.headers(), certified, needed).await {
        Err(refusal) => Status::from(refusal).into_http(),
        // Orders and replication must get through however busy clients keep the server.
        Ok(()) if needed == Privilege::Node => routes.oneshot(request).await?,
        Ok(()) => {
            let response =
                routes.oneshot(request.map(|body| metering::request(body, doors.budget.arriving.clone()))).await?;
            let pool = if method.starts_with("Tablet/") { &doors.budget.reads } else { &doors.budget.routed };
            match response.headers().contains_key(Status::GRPC_STATUS) {
                true => response,
                false => response.map(|body| metering::reply(body, pool.clone())),
            }
        }
    };
    doors.metrics.request("grpc", method, started);
    if let Some(status) = Status::from_header_map(response.headers()) {
        doors.metrics.error("grpc", method, Error::from(status).code);
    }
    Ok(response)
}
