//! What every gRPC call passes before its service: the check of its caller, the memory budget, and the clock.

use std::convert::Infallible;
use std::time::Instant;

use futures::stream;
use http::{HeaderMap, Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tonic::Status;
use tonic::body::Body;
use tonic::service::Routes;
use tower::ServiceExt;

use super::metering::{self, Decoding};
use crate::model::{Error, Result};
use crate::rpc::Doors;
use crate::rpc::access::Pass;
use crate::rpc::listener::Peer;
use crate::rpc::seats::Outbox;
use crate::runtime::Privilege;

/// Each method under the least role that may call it without an ACL. One that is not listed is for nodes only.
const METHODS: [(Privilege, &[&str]); 4] = [
    (
        Privilege::Reader,
        &[
            "Admin/GetMetadata",
            "Admin/WatchMetadata",
            "Admin/ListDatabases",
            "Admin/DescribeDatabase",
            "Admin/ListTables",
            "Admin/ListDropped",
            "Admin/DescribeRestore",
            "Admin/DescribeTable",
            "Admin/DescribeTabletServers",
            "Admin/GetClusterHealth",
            "Admin/DescribeBuckets",
            "Admin/DescribeTableStats",
            "Admin/DescribeMoves",
            "Admin/DescribeQuorum",
            "Admin/LeaseSnapshots",
            "Admin/ReleaseSnapshots",
            "Admin/DescribeProducer",
            "Admin/SaveConsumer",
            "Admin/ListConsumers",
            "Admin/ListAcls",
            "Admin/DescribeSettings",
            "Tables/Commit",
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
            "Tables/Write",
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
            "Admin/UndropTable",
            "Admin/UndropPartition",
            "Admin/RenameTable",
            "Admin/RestoreTable",
            "Admin/DeleteConsumer",
            "Admin/SkipAutoIncrement",
            "Admin/RetirePartition",
            "Admin/Drain",
            "Admin/DrainLeaders",
            "Admin/ChangeAcls",
            "Admin/SetUser",
            "Admin/RemoveUser",
            "Admin/ListUsers",
            "Admin/AlterSettings",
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
    let (mut parts, body) = request.into_parts();
    let (peer, outbox): (Peer, Outbox) = parts.extensions.remove().expect("it came over a socket");
    let identified = doors.identify((&parts.headers, &peer), ("grpc", method), needed).await;
    // Its service checks the ACLs, once it knows what the request is about.
    let admitted = identified.map(|(caller, pass)| {
        parts.extensions.insert(caller);
        pass
    });
    let request = Request::from_parts(parts, body);
    let answered = match admitted {
        Err(refusal) => Err(refusal),
        // Orders and replication must get through however busy clients keep the server.
        Ok(_) if needed == Privilege::Node => Ok(routes.oneshot(request).await?),
        Ok(None) => Ok(metered(doors, routes, (method, outbox), request).await),
        Ok(Some(mut pass)) => {
            let answered = pass.while_valid(metered(doors, routes, (method, outbox), request)).await;
            answered.map(|response| map_messages(response, |body| until_lapsed(body, pass)))
        }
    };
    let response = answered.unwrap_or_else(|refusal| Status::from(refusal).into_http());
    doors.service.metrics.request("grpc", method, started);
    if let Some(status) = Status::from_header_map(response.headers()) {
        doors.service.metrics.error("grpc", method, format!("{:?}", Error::from(status).code));
    }
    Ok(response)
}

async fn metered(
    doors: &Doors,
    routes: Routes,
    (method, outbox): (&str, Outbox),
    request: Request<Body>,
) -> Response<Body> {
    let budget = &doors.service.budget;
    let decoding = if method.starts_with("Tables/") { Decoding::RowByRow } else { Decoding::AtOnce };
    let Ok(response) =
        routes.oneshot(request.map(|body| metering::request(body, budget.arriving.clone(), decoding))).await;
    let pool = if method.starts_with("Tablet/") { &budget.reads } else { &budget.routed };
    map_messages(response, |body| metering::reply(body, pool.clone(), move |pool| outbox.note_unsent(pool)))
}

/// A reply that has its status in the headers must end with them.
fn map_messages(response: Response<Body>, wrap: impl FnOnce(Body) -> Body) -> Response<Body> {
    if response.headers().contains_key(Status::GRPC_STATUS) { response } else { response.map(wrap) }
}

/// Ends a reply with the refusal. That drops the service's stream, and with it the stream of requests.
fn until_lapsed(body: Body, pass: Pass) -> Body {
    let frames = stream::unfold(Some((body, pass)), |open| async {
        let (mut body, mut pass) = open?;
        match pass.while_valid(body.frame()).await {
            Ok(frame) => Some((frame?, Some((body, pass)))),
            Err(refusal) => {
                let mut trailers = HeaderMap::new();
                let written = Status::from(refusal).add_header(&mut trailers);
                Some((written.map(|()| Frame::trailers(trailers)), None))
            }
        }
    });
    Body::new(StreamBody::new(frames))
}
