//! `Admin`, on every node: answered by the active coordinator, and forwarded by everyone else.

use std::sync::Arc;
use std::time::Duration;

use tonic::{Request, Response, Status};

use super::coordinator::or_redirect;
use super::{Answer, catalogue, respond};
use crate::actors::coordinator::CoordinatorHandle;
use crate::actors::health;
use crate::client::Coordinators;
use crate::client::transport::REPLY_BYTES_MAX;
use crate::cluster::health::Health;
use crate::model::{ErrorCode, Result, TablePath, error};
use crate::proto::admin_client::AdminClient;
use crate::proto::admin_server::Admin;
use crate::proto::*;
use crate::rpc::Node;

/// Marks a call that has been forwarded once already.
const FORWARDED_KEY: &str = "tabletd-forwarded";
const PATIENCE: Duration = Duration::from_secs(8);

pub struct AdminDoor {
    pub node: Node,
    pub coordinators: Arc<Coordinators>,
}

impl AdminDoor {
    async fn dispatch<Q: Clone, A, Here, There>(
        &self,
        request: Request<Q>,
        here: impl FnOnce(CoordinatorHandle, Q) -> Here,
        there: impl Fn(AdminClient<tonic::transport::Channel>, Request<Q>) -> There,
    ) -> Answer<A>
    where
        Here: Future<Output = Result<A>>,
        There: Future<Output = Answer<A>>,
    {
        let (forwarded, message) = (request.metadata().contains_key(FORWARDED_KEY), request.into_inner());
        if let Node::Coordinator(coordinator) = &self.node {
            match here(coordinator.clone(), message.clone()).await {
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
            there(AdminClient::new(channel).max_decoding_message_size(REPLY_BYTES_MAX), request)
        };
        respond(self.coordinators.call(PATIENCE, forward).await?)
    }

    /// `None` if the question is about the cluster.
    async fn local_health(&self, scope: i32) -> Result<Option<Health>, Status> {
        match (Scope::try_from(scope), &self.node) {
            (Ok(Scope::Cluster), _) => Ok(None),
            (Ok(Scope::Local), Node::Server(replicas)) => Ok(Some(health::describe(&replicas.host.health).await?)),
            _ => Err(error!(InvalidRequest, "the scope must be CLUSTER or, on a tablet server, LOCAL").into()),
        }
    }
}

macro_rules! dispatch {
    ($door:expr, $method:ident, $request:expr) => {
        $door.dispatch($request, catalogue::$method, |mut admin, request| async move { admin.$method(request).await })
    };
}

macro_rules! admin_service {
    ($($method:ident($request:ty) -> $response:ty;)* { $($rest:tt)* }) => {
        #[tonic::async_trait]
        impl Admin for AdminDoor {
            $(async fn $method(&self, request: Request<$request>) -> Answer<$response> {
                dispatch!(self, $method, request).await
            })*
            $($rest)*
        }
    };
}

admin_service! {
    create_database(CreateDatabaseRequest) -> Done;
    drop_database(DropDatabaseRequest) -> Done;
    list_databases(ListDatabasesRequest) -> Names;
    create_table(CreateTableRequest) -> Table;
    alter_table(AlterTableRequest) -> Table;
    drop_table(DropTableRequest) -> Done;
    list_tables(ListTablesRequest) -> Names;
    describe_table(DescribeTableRequest) -> DescribeTableResponse;
    create_partition(CreatePartitionRequest) -> Done;
    drop_partition(DropPartitionRequest) -> Done;
    drain(DrainRequest) -> Done;
    rebalance(RebalanceRequest) -> Done;
    describe_moves(DescribeMovesRequest) -> DescribeMovesResponse;
    force_election(ForceElectionRequest) -> ForceElectionResponse;
    describe_quorum(DescribeQuorumRequest) -> DescribeQuorumResponse;
    add_voter(ChangeVoterRequest) -> Done;
    remove_voter(ChangeVoterRequest) -> Done;
    backup(BackupRequest) -> BackupResponse;
    {
        async fn get_metadata(&self, request: Request<GetMetadataRequest>) -> Answer<GetMetadataResponse> {
            self.metadata(request).await
        }

        async fn describe_tablet_servers(&self, request: Request<DescribeTabletServersRequest>) -> Answer<DescribeTabletServersResponse> {
            match self.local_health(request.get_ref().scope).await? {
                Some(health) => respond(catalogue::servers_reply(health, Scope::Local)),
                None => dispatch!(self, describe_tablet_servers, request).await,
            }
        }

        async fn get_cluster_health(&self, request: Request<GetClusterHealthRequest>) -> Answer<GetClusterHealthResponse> {
            match self.local_health(request.get_ref().scope).await? {
                Some(health) => respond(catalogue::health_reply(health, Scope::Local)),
                None => dispatch!(self, get_cluster_health, request).await,
            }
        }
    }
}

impl AdminDoor {
    async fn metadata(&self, request: Request<GetMetadataRequest>) -> Answer<GetMetadataResponse> {
        let paths = request.get_ref().tables.iter().map(|name| name.parse()).collect::<Result<Vec<TablePath>>>()?;
        let (cluster_id, server_id, own_copy) = match &self.node {
            Node::Server(replicas) => {
                (replicas.host.dir.cluster_id(), Some(replicas.host.id), replicas.host.routes.describe(&paths))
            }
            Node::Coordinator(coordinator) => {
                let servers =
                    ClusterMetadata { servers: coordinator.quorum.state().live_servers(), ..Default::default() };
                (coordinator.quorum.dir.cluster_id(), None, paths.is_empty().then_some(servers))
            }
        };
        let metadata = match own_copy {
            Some(metadata) => Some(metadata),
            None if paths.is_empty() => None,
            // The copy may be late, so the coordinator is asked before a table is called unknown.
            None => match (dispatch!(self, get_metadata, request).await, &self.node) {
                (Err(status), Node::Server(replicas))
                    if status.code() == tonic::Code::Unimplemented || replicas.host.coordinators.is_empty() =>
                {
                    let unknown =
                        paths.iter().find(|path| replicas.host.routes.named(path).is_none()).unwrap_or(&paths[0]);
                    return Err(error!(TableNotExist, "table {unknown} does not exist").into());
                }
                (reply, _) => reply?.into_inner().metadata,
            },
        };
        respond(GetMetadataResponse { cluster_id, server_id, metadata })
    }
}
