//! `Admin`, on every node: answered by the active coordinator, and forwarded by everyone else.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use sha2::{Digest, Sha256};
use tonic::{Request, Response, Status};

use super::coordinator::or_redirect;
use super::{
    Answer, Stream, caller, catalogue, consumers, leases, operations, respond, rights, route_pushes, settings, undo,
};
use crate::client::Coordinators;
use crate::client::transport::{Channel, REPLY_BYTES_MAX, REQUEST_ID_KEY, new_request_id};
use crate::cluster::health::Health;
use crate::model::{ErrorCode, Result, TablePath, error};
use crate::proto::admin_client::AdminClient;
use crate::proto::admin_server::Admin;
use crate::proto::*;
use crate::rpc::{LOGGED_KEY, Node};
use crate::service::{CoordinatorHandle, Rule, Service, rules};
use crate::wire;

/// Marks a call that has been forwarded once already.
const FORWARDED_KEY: &str = "tabletd-forwarded";
const PATIENCE: Duration = Duration::from_secs(8);

pub struct AdminDoor {
    pub node: Node,
    pub coordinators: Arc<Coordinators>,
    pub service: Arc<Service>,
}

impl AdminDoor {
    async fn dispatch<Q: Clone + prost::Message, A, Here, There>(
        &self,
        method: &str,
        request: Request<Q>,
        here: impl FnOnce(CoordinatorHandle, Q) -> Here,
        there: impl Fn(AdminClient<Channel>, Request<Q>) -> There,
    ) -> Answer<A>
    where
        Here: Future<Output = Result<A>>,
        There: Future<Output = Answer<A>>,
    {
        // A caller that names none is still safe from this node's own attempts at several coordinators.
        let id = request.metadata().get(REQUEST_ID_KEY).cloned().unwrap_or_else(new_request_id);
        let (forwarded, message) = (request.metadata().contains_key(FORWARDED_KEY), request.into_inner());
        if let Node::Coordinator(coordinator) = &self.node {
            match here(coordinator.for_request(request_name(id.as_bytes(), method, &message)), message.clone()).await {
                Err(error) if error.code == ErrorCode::NotCoordinator && !forwarded => {}
                outcome => return or_redirect(coordinator, outcome).map(Response::new),
            }
            coordinator.quorum.leader_address().inspect(|leader| self.coordinators.prefer(leader));
        } else if forwarded {
            return Err(error!(NotCoordinator, "this is a tablet server, not a coordinator").into());
        }
        let forward = |channel| {
            let mut request = Request::new(message.clone());
            request.metadata_mut().insert(FORWARDED_KEY, 1.into());
            request.metadata_mut().insert(REQUEST_ID_KEY, id.clone());
            there(AdminClient::new(channel).max_decoding_message_size(REPLY_BYTES_MAX), request)
        };
        respond(self.coordinators.call(PATIENCE, forward).await?)
    }

    /// `answer` runs only if the caller may ask that.
    async fn guarded<Q, A, F: Future<Output = Answer<A>>>(
        &self,
        request: Request<Q>,
        rule: fn(&Service, &Q) -> Rule<A>,
        answer: impl FnOnce(Request<Q>) -> F,
    ) -> Answer<A> {
        let (caller, mut rule) = (caller(request.extensions()), rule(&self.service, request.get_ref()));
        let is_logged = [FORWARDED_KEY, LOGGED_KEY].iter().any(|key| request.metadata().contains_key(*key));
        rule.change.take_if(|_| is_logged && caller.user.is_none());
        // A status says more than its error: it may name the active coordinator.
        let mut failure = None;
        let ask = async {
            let reply = answer(request).await.map(Response::into_inner);
            reply.map_err(|status| failure.insert(status).clone().into())
        };
        let outcome = self.service.administer(&caller, rule, ask).await;
        outcome.map(Response::new).map_err(|error| failure.unwrap_or_else(|| error.into()))
    }

    /// `None` if the question is about the cluster.
    async fn local_health(&self, scope: i32) -> Result<Option<Health>, Status> {
        match (Scope::try_from(scope), &self.node) {
            (Ok(Scope::Cluster), _) => Ok(None),
            (Ok(Scope::Local), Node::Server(server)) => Ok(Some(server.monitor.health().await?)),
            _ => Err(error!(InvalidRequest, "the scope must be CLUSTER or, on a tablet server, LOCAL").into()),
        }
    }
}

/// The message is part of it, so that another change under a used id is not taken for a repeat.
fn request_name(id: &[u8], method: &str, message: &impl prost::Message) -> String {
    let digest = Sha256::new().chain_update(id).chain_update(method).chain_update(message.encode_to_vec()).finalize();
    format!("{digest:.32x}")
}

/// Each only once, since a reply repeats what it is asked for.
/// A client that goes by the table's bucket count would miss rows without a word.
fn check_none_is_resized(reply: &GetMetadataResponse) -> Result<()> {
    let mut tables = reply.metadata.iter().flat_map(|metadata| &metadata.tables);
    match tables.find(|table| !table.earlier_bucket_counts.is_empty()) {
        Some(table) => {
            Err(error!(UnsupportedVersion, "the bucket count of {} has been altered; upgrade this client", table.name))
        }
        None => Ok(()),
    }
}

fn table_paths(request: &GetMetadataRequest) -> Result<Vec<TablePath>> {
    let mut seen = HashSet::new();
    let paths = request.tables.iter().map(|name| name.parse::<TablePath>());
    paths.filter(|path| path.as_ref().map_or(true, |path| seen.insert(path.clone()))).collect()
}

macro_rules! dispatch {
    ($door:expr, $module:ident::$method:ident, $request:expr) => {
        $door.dispatch(stringify!($method), $request, $module::$method, |mut admin, request| async move {
            admin.$method(request).await
        })
    };
}

macro_rules! admin_service {
    ($($module:ident::$method:ident($request:ty) -> $response:ty;)* { $($rest:tt)* }) => {
        #[tonic::async_trait]
        impl Admin for AdminDoor {
            $(async fn $method(&self, request: Request<$request>) -> Answer<$response> {
                self.guarded(request, rules::$method, |request| dispatch!(self, $module::$method, request)).await
            })*
            $($rest)*
        }
    };
}

admin_service! {
    catalogue::create_database(CreateDatabaseRequest) -> Done;
    catalogue::drop_database(DropDatabaseRequest) -> Done;
    catalogue::list_databases(ListDatabasesRequest) -> Names;
    catalogue::create_table(CreateTableRequest) -> Table;
    catalogue::alter_table(AlterTableRequest) -> Table;
    catalogue::drop_table(DropTableRequest) -> Done;
    catalogue::list_tables(ListTablesRequest) -> Names;
    catalogue::describe_table(DescribeTableRequest) -> DescribeTableResponse;
    catalogue::create_partition(CreatePartitionRequest) -> Done;
    catalogue::drop_partition(DropPartitionRequest) -> Done;
    catalogue::describe_database(DescribeDatabaseRequest) -> Database;
    catalogue::alter_database(AlterDatabaseRequest) -> Done;
    catalogue::retire_partition(RetirePartitionRequest) -> Done;
    catalogue::sync_lake(SyncLakeRequest) -> Done;
    undo::list_dropped(ListDroppedRequest) -> ListDroppedResponse;
    undo::undrop_table(UndropTableRequest) -> Table;
    undo::undrop_partition(UndropPartitionRequest) -> Done;
    undo::rename_table(RenameTableRequest) -> Table;
    undo::restore_table(RestoreTableRequest) -> Done;
    undo::describe_restore(DescribeRestoreRequest) -> DescribeRestoreResponse;
    leases::lease_snapshots(LeaseSnapshotsRequest) -> LeaseSnapshotsResponse;
    leases::release_snapshots(ReleaseSnapshotsRequest) -> Done;
    leases::register_producer(RegisterProducerRequest) -> RegisterProducerResponse;
    leases::describe_producer(ProducerRequest) -> DescribeProducerResponse;
    leases::delete_producer(ProducerRequest) -> Done;
    consumers::save_consumer(Consumer) -> Done;
    consumers::list_consumers(ConsumersRequest) -> ListConsumersResponse;
    consumers::delete_consumer(ConsumersRequest) -> Done;
    catalogue::skip_auto_increment(SkipAutoIncrementRequest) -> Done;
    rights::change_acls(ChangeAclsRequest) -> Done;
    rights::list_acls(ListAclsRequest) -> ListAclsResponse;
    rights::set_user(User) -> User;
    rights::remove_user(RemoveUserRequest) -> Done;
    rights::list_users(ListUsersRequest) -> ListUsersResponse;
    settings::describe_settings(DescribeSettingsRequest) -> DescribeSettingsResponse;
    settings::alter_settings(AlterSettingsRequest) -> Done;
    operations::drain_leaders(DrainRequest) -> Done;
    operations::describe_buckets(DescribeBucketsRequest) -> DescribeBucketsResponse;
    operations::describe_table_stats(DescribeTableStatsRequest) -> DescribeTableStatsResponse;
    operations::remove_server(RemoveServerRequest) -> Done;
    operations::format_level(FormatLevelRequest) -> FormatLevelResponse;
    operations::drain(DrainRequest) -> Done;
    operations::rebalance(RebalanceRequest) -> Done;
    operations::describe_moves(DescribeMovesRequest) -> DescribeMovesResponse;
    operations::force_election(ForceElectionRequest) -> ForceElectionResponse;
    operations::describe_quorum(DescribeQuorumRequest) -> DescribeQuorumResponse;
    operations::add_voter(ChangeVoterRequest) -> Done;
    operations::remove_voter(ChangeVoterRequest) -> Done;
    operations::backup(BackupRequest) -> BackupResponse;
    {
        async fn get_metadata(&self, request: Request<GetMetadataRequest>) -> Answer<GetMetadataResponse> {
            let knows_bucket_counts = request.get_ref().knows_bucket_counts;
            let reply = self.guarded(request, rules::get_metadata, |request| self.metadata(request)).await?;
            if !knows_bucket_counts {
                check_none_is_resized(reply.get_ref())?;
            }
            Ok(reply)
        }

        type WatchMetadataStream = Stream<GetMetadataResponse>;

        async fn watch_metadata(&self, request: Request<GetMetadataRequest>) -> Answer<Self::WatchMetadataStream> {
            let Node::Server(server) = &self.node else {
                return Err(error!(InvalidRequest, "only a tablet server pushes routes").into());
            };
            self.service.permit(&caller(request.extensions()), || rules::get_metadata(&self.service, request.get_ref()).needs)?;
            respond(route_pushes::stream(server.hosted.membership.clone(), table_paths(request.get_ref())?))
        }

        async fn describe_tablet_servers(&self, request: Request<DescribeTabletServersRequest>) -> Answer<DescribeTabletServersResponse> {
            self.guarded(request, rules::describe_tablet_servers, |request| async {
                match self.local_health(request.get_ref().scope).await? {
                    Some(health) => respond(operations::servers_reply(health, Scope::Local)),
                    None => dispatch!(self, operations::describe_tablet_servers, request).await,
                }
            })
            .await
        }

        async fn get_cluster_health(&self, request: Request<GetClusterHealthRequest>) -> Answer<GetClusterHealthResponse> {
            self.guarded(request, rules::get_cluster_health, |request| async {
                match self.local_health(request.get_ref().scope).await? {
                    Some(health) => respond(operations::health_reply(health, Scope::Local)),
                    None => dispatch!(self, operations::get_cluster_health, request).await,
                }
            })
            .await
        }
    }
}

impl AdminDoor {
    async fn metadata(&self, request: Request<GetMetadataRequest>) -> Answer<GetMetadataResponse> {
        let paths = table_paths(request.get_ref())?;
        let (cluster_id, server_id, own_copy) = match &self.node {
            Node::Server(server) => (
                server.hosted.membership.dir.cluster_id(),
                Some(server.hosted.membership.id()),
                server.hosted.membership.routes.describe(&paths),
            ),
            Node::Coordinator(coordinator) => {
                let servers = wire::metadata_of_no_table(&coordinator.quorum.state());
                (coordinator.quorum.dir.cluster_id(), None, paths.is_empty().then_some(servers))
            }
        };
        let metadata = match own_copy {
            Some(metadata) => Some(metadata),
            None if paths.is_empty() => None,
            // The copy may be late, so the coordinator is asked before a table is called unknown.
            None => match (dispatch!(self, catalogue::get_metadata, request).await, &self.node) {
                (Err(status), Node::Server(server))
                    if status.code() == tonic::Code::Unimplemented
                        || server.hosted.membership.coordinators.is_empty() =>
                {
                    let unknown = paths
                        .iter()
                        .find(|path| server.hosted.membership.routes.named(path).is_none())
                        .unwrap_or(&paths[0]);
                    return Err(error!(TableNotExist, "table {unknown} does not exist").into());
                }
                (reply, _) => reply?.into_inner().metadata,
            },
        };
        respond(GetMetadataResponse { cluster_id, server_id, metadata })
    }
}
