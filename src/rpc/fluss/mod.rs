//! The door for Apache Fluss's clients. `docs/fluss-compatibility.md` lists what it offers.
//!
//! Every node's port plays both of Fluss's roles. The catalogue is passed on to the active
//! coordinator, so a client never has to follow a change of coordinator.

/// Puts a request to the coordinator for a call's caller, if they may ask that.
macro_rules! ask {
    ($call:expr, $method:ident, $request:expr) => {{
        let (service, request, id) = (&$call.service, $request, crate::client::transport::new_request_id());
        let rule = crate::service::rules::$method(service, &request);
        let answer = service.router.on_any_node(move |node| {
            let mut request = tonic::Request::new(Clone::clone(&request));
            request.metadata_mut().insert(crate::client::transport::REQUEST_ID_KEY, id.clone());
            request.metadata_mut().insert(crate::rpc::LOGGED_KEY, 1.into());
            async move { node.admin().$method(request).await }
        });
        service.administer(&$call.caller, rule, answer)
    }};
}

mod acls;
mod catalogue;
mod connection;
mod fetch;
mod filter;
mod json;
mod lookups;
mod metadata;
mod operations;
mod options;
mod refusal;
mod scans;
mod settings;
mod snapshots;
mod undo;
mod writes;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use prost::Message;
use tokio::sync::OnceCell;

pub use connection::serve;
use refusal::{Answer, UNKNOWN_BUCKET, UNSUPPORTED_VERSION, refusal};
use tabletd_format::frame::{Reply, Request};

use super::Doors;
use crate::model::{BucketId, ErrorCode, Operation, Result, RowFormat, Table, error};
use crate::proto::{DescribeTableResponse, fluss};
use crate::runtime::Privilege;
use crate::service::{self, Caller, Reach};

/// What the door's connections share.
pub struct FlussDoor {
    doors: Doors,
    scanners: scans::Scanners,
}

/// One request's circumstances.
#[derive(Clone)]
struct Call {
    door: Arc<FlussDoor>,
    version: i16,
    caller: Arc<Caller>,
    /// Whether the client is Fluss's Java one.
    is_java: bool,
    /// The coordinator's word on the request's table, asked for at most once.
    described: Arc<OnceCell<Result<DescribeTableResponse>>>,
}

impl std::ops::Deref for Call {
    type Target = Doors;

    fn deref(&self) -> &Doors {
        &self.door.doors
    }
}

impl Call {
    fn for_service(&self, method: &'static str) -> service::Call {
        // The others do not look for the new leader when a lookup is refused.
        let reach = if self.is_java { Reach::Here } else { Reach::Leader };
        service::Call { door: "fluss", method, reach }
    }

    fn table(&self, id: i64) -> Result<Arc<Table>> {
        let routes = self
            .service
            .router
            .routes
            .table(id as u64)
            .ok_or_else(|| error!(UnknownTableOrBucket, "there is no table {id}"));
        Ok(routes?.table.clone())
    }

    /// `None` for Arrow, which is all that the other clients know.
    fn log_rows(&self, table: &Table) -> Option<RowFormat> {
        table.options.log_rows.filter(|_| self.is_java)
    }

    fn permit_reading(&self, table: i64) -> Result<()> {
        self.service.permit_rows(&self.caller, Operation::Read, table as u64)
    }

    /// Makes one bucket's answer final.
    async fn settle<T>(&self, method: &'static str, bucket: BucketId, answer: Answer<T>) -> Answer<T> {
        let count =
            |failure: &fluss::Failure| self.service.count_failure(self.for_service(method), failure.code.to_string());
        self.tell_if_gone(bucket, answer).await.inspect_err(count)
    }

    /// Clients retry an unknown bucket for ever, so they are told if the coordinator says that it is gone.
    async fn tell_if_gone<T>(&self, bucket: BucketId, answer: Answer<T>) -> Answer<T> {
        if !answer.as_ref().is_err_and(|failure| failure.code == UNKNOWN_BUCKET) {
            return answer;
        }
        let describe = || {
            let late = |_| Err(error!(RequestTimedOut, "the coordinator does not answer"));
            tokio::time::timeout(Duration::from_secs(1), self.describe(bucket.table))
                .map(move |described| described.unwrap_or_else(late))
        };
        match Box::pin(self.described.get_or_init(describe)).await {
            Err(error) if error.code == ErrorCode::TableNotExist => Err(error.clone().into()),
            Ok(described) if !described.serves(bucket) => {
                Err(error!(PartitionNotExist, "bucket {bucket} is gone, or never was").into())
            }
            _ => answer,
        }
    }
}

/// A negative number becomes one that names nothing.
fn bucket_id(table: i64, partition: Option<i64>, bucket: i32) -> BucketId {
    BucketId { table: table as u64, partition: partition.unwrap_or(0) as u64, bucket: bucket as u32 }
}

fn partition_id(bucket: BucketId) -> Option<i64> {
    (bucket.partition != 0).then_some(bucket.partition as i64)
}

fn encode(reply: Reply, message: &impl Message) -> Bytes {
    reply.frame(message.encoded_len(), |frame| message.encode(frame).expect("a vector has room"))
}

fn decode<T: Message + Default>(body: Bytes) -> Answer<T> {
    T::decode(body).map_err(|cause| error!(InvalidRequest, "the request cannot be read: {cause}").into())
}

struct Api {
    key: i16,
    name: &'static str,
    highest_version: i16,
    /// The role that needs no ACL.
    needs: Privilege,
    /// Runs before the next request is read, so what it does before it returns keeps its order.
    start: fn(Call, Request) -> Answer<BoxFuture<'static, Answer<Bytes>>>,
}

macro_rules! apis {
    ($($key:literal $name:ident $version:literal $needs:ident $handler:path;)*) => {
        const APIS: &[Api] = &[$(Api {
            key: $key,
            name: stringify!($name),
            highest_version: $version,
            needs: Privilege::$needs,
            start: |call, Request { id, body, .. }| {
                Ok($handler(call, decode(body)?).map_ok(move |reply| encode(Reply::Success(id), &reply)).boxed())
            },
        }),*];
    };
}

const API_VERSIONS: i16 = 1000;
const AUTHENTICATE: i16 = 1038;

// Each handler has the service check its caller. The two writes pass here, since a client retries
// for ever unless each bucket is refused.
apis! {
    1001 CreateDatabase 0 Admin catalogue::create_database;
    1002 DropDatabase 0 Admin catalogue::drop_database;
    1003 ListDatabases 0 Reader catalogue::list_databases;
    1004 DatabaseExists 0 Reader catalogue::database_exists;
    1005 CreateTable 0 Admin catalogue::create_table;
    1006 DropTable 0 Admin catalogue::drop_table;
    1007 GetTableInfo 0 Reader metadata::table_info;
    1008 ListTables 0 Reader catalogue::list_tables;
    1009 ListPartitionInfos 0 Reader metadata::list_partitions;
    1010 TableExists 0 Reader metadata::table_exists;
    1011 GetTableSchema 0 Reader metadata::schema;
    1012 Metadata 0 Reader metadata::metadata;
    1014 ProduceLog 0 Reader writes::produce_log;
    1015 FetchLog 0 Reader fetch::fetch_log;
    1016 PutKv 3 Reader writes::put_kv;
    1017 Lookup 1 Reader lookups::lookup;
    1021 ListOffsets 0 Reader fetch::list_offsets;
    1023 GetLatestKvSnapshots 0 Reader snapshots::latest;
    1024 GetKvSnapshotMetadata 0 Reader snapshots::files;
    1025 GetFileSystemSecurityToken 0 Reader snapshots::storage_token;
    1026 InitWriter 0 Writer writes::init_writer;
    1032 GetLakeSnapshot 0 Reader snapshots::lake;
    1033 LimitScan 0 Reader scans::limit_scan;
    1034 PrefixLookup 1 Reader lookups::prefix_lookup;
    1035 GetDatabaseInfo 0 Reader catalogue::database_info;
    1036 CreatePartition 0 Writer catalogue::create_partition;
    1037 DropPartition 0 Admin catalogue::drop_partition;
    1039 CreateAcls 0 Admin acls::create;
    1040 ListAcls 0 Reader acls::list;
    1041 DropAcls 0 Admin acls::remove;
    1044 AlterTable 1 Admin catalogue::alter_table;
    1045 DescribeClusterConfigs 0 Reader settings::describe;
    1046 AlterClusterConfigs 0 Admin settings::alter;
    1047 AddServerTag 0 Admin operations::add_tag;
    1048 RemoveServerTag 0 Admin operations::remove_tag;
    1049 Rebalance 0 Admin operations::rebalance;
    1050 ListRebalanceProgress 0 Reader operations::progress;
    1051 CancelRebalance 0 Admin operations::cancel;
    1053 RegisterProducerOffsets 0 Writer writes::register_producer;
    1054 GetProducerOffsets 0 Reader writes::describe_producer;
    1055 DeleteProducerOffsets 0 Writer writes::delete_producer;
    1056 AcquireKvSnapshotLease 0 Reader snapshots::acquire_lease;
    1057 ReleaseKvSnapshotLease 0 Reader snapshots::release_lease;
    1058 DropKvSnapshotLease 0 Reader snapshots::drop_lease;
    1059 GetTableStats 0 Reader scans::table_stats;
    1060 AlterDatabase 0 Admin catalogue::alter_database;
    1061 ScanKv 0 Reader scans::scan_kv;
    1062 GetClusterHealth 0 Reader metadata::health;
    1063 ListRemoteLogManifests 0 Reader snapshots::remote_logs;
    1064 ListKvSnapshots 0 Reader snapshots::list;
    1065 AddServerTagByRack 0 Admin operations::add_tag_by_rack;
    1066 RemoveServerTagByRack 0 Admin operations::remove_tag_by_rack;
}

fn api_ranges() -> Vec<fluss::ApiRange> {
    let all = APIS.iter().map(|api| (api.key, api.highest_version)).chain([(API_VERSIONS, 0), (AUTHENTICATE, 0)]);
    all.map(|(key, highest)| fluss::ApiRange { key: key.into(), lowest: 0, highest: highest.into() }).collect()
}

fn find_api(Request { key, version, .. }: &Request) -> Answer<&'static Api> {
    let api = APIS.iter().find(|api| api.key == *key && (0..=api.highest_version).contains(version));
    api.ok_or_else(|| refusal(UNSUPPORTED_VERSION, format_args!("version {version} of API {key} is not supported")))
}
