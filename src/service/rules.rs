//! For each `Admin` method: what it needs of a caller whose role does not suffice, and what is logged of it.

use super::{Rule, Service};
use crate::model::Need::{self, On, Sight, Somewhere};
use crate::model::Operation::{self, All, Alter, Create, Describe, Read, Write};
use crate::model::Resource::{self, Cluster};
use crate::model::TableOptions;
use crate::proto::*;

fn asks<Reply>(needs: impl IntoIterator<Item = Need>) -> Rule<Reply> {
    Rule { needs: needs.into_iter().collect(), change: None, hide: |_, _| {} }
}

fn changes<Reply>(what: impl std::fmt::Debug, needs: impl IntoIterator<Item = Need>) -> Rule<Reply> {
    Rule { change: Some(format!("{what:?}").replace('"', "'")), ..asks(needs) }
}

fn lists<Reply>(hide: fn(&mut Reply, &dyn Fn(Need) -> bool)) -> Rule<Reply> {
    Rule { hide, ..asks([]) }
}

fn on_table(operation: Operation, name: &str) -> Need {
    On(operation, Resource::table(name))
}

fn database(name: &str) -> Resource {
    Resource::Database(name.into())
}

fn to_create(name: &str) -> Need {
    On(Create, Resource::table(name).database())
}

/// A lake may take only a name that the caller could give a table.
fn to_name_lake(options: &std::collections::BTreeMap<String, String>, table: &str) -> Option<Need> {
    let elsewhere = options.get(TableOptions::LAKE_DATABASE).map(|name| On(Create, database(name)));
    elsewhere.or_else(|| options.contains_key(TableOptions::LAKE_TABLE).then(|| to_create(table)))
}

fn to_move(from: &str, to: &str) -> [Need; 3] {
    [on_table(Read, from), on_table(Operation::Drop, from), to_create(to)]
}

fn on_buckets(service: &Service, operation: Operation, buckets: impl Iterator<Item = Option<BucketId>>) -> Vec<Need> {
    let tables = std::collections::BTreeSet::from_iter(buckets.map(|id| crate::wire::bucket_id(id).table));
    tables.into_iter().map(|table| service.need_on(operation, table)).chain([Somewhere(operation)]).collect()
}

/// One that is not valid is refused later.
fn resource(acl: &Acl) -> Resource {
    acl.resource.parse().unwrap_or(Cluster)
}

macro_rules! rules {
    ($($method:ident($request:tt: $type:ty $(, $service:ident)?) -> $reply:ty = $rule:expr;)*) => {$(
        pub fn $method(_service: &Service, $request: &$type) -> Rule<$reply> {
            $(let $service = _service;)?
            $rule
        }
    )*};
}

rules! {
    get_metadata(r: GetMetadataRequest) -> GetMetadataResponse = asks(r.tables.iter().map(|name| on_table(Describe, name)));

    create_database(r: CreateDatabaseRequest) -> Done = changes(&r.database, [On(Create, Cluster)]);
    drop_database(r: DropDatabaseRequest) -> Done = changes(r, [On(Operation::Drop, database(&r.database))]);
    alter_database(r: AlterDatabaseRequest) -> Done = changes(&r.database, [On(Alter, database(&r.database))]);
    describe_database(r: DescribeDatabaseRequest) -> Database = asks([On(Describe, database(&r.database))]);
    list_databases(_: ListDatabasesRequest) -> Names =
        lists(|reply, may| reply.names.retain(|name| may(Sight(database(name)))));

    create_table(r: CreateTableRequest) -> Table = {
        let in_lake = r.definition.as_ref().and_then(|definition| to_name_lake(&definition.options, &r.table));
        changes(&r.table, [to_create(&r.table)].into_iter().chain(in_lake))
    };
    alter_table(r: AlterTableRequest) -> Table = {
        // These may hold anything, keys included.
        let mut logged = r.clone();
        let is_known = |key: &str| TableOptions::ALTERABLE.contains(&key);
        let unknown = logged.set_options.iter_mut().filter(|(key, _)| !is_known(key));
        unknown.chain(&mut logged.set_custom_properties).for_each(|(_, value)| value.clear());
        changes(logged, [on_table(Alter, &r.table)].into_iter().chain(to_name_lake(&r.set_options, &r.table)))
    };
    drop_table(r: DropTableRequest) -> Done = changes(r, [on_table(Operation::Drop, &r.table)]);
    list_tables(r: ListTablesRequest) -> Names = Rule {
        needs: Vec::from_iter((!r.database.is_empty()).then(|| Sight(database(&r.database)))),
        ..lists::<Names>(|reply, may| reply.names.retain(|name| may(on_table(Describe, name))))
    };
    describe_table(r: DescribeTableRequest, service) -> DescribeTableResponse =
        asks([if r.table_id == 0 { on_table(Describe, &r.table) } else { service.need_on(Describe, r.table_id) }]);
    skip_auto_increment(r: SkipAutoIncrementRequest) -> Done = changes(r, [on_table(Alter, &r.table)]);

    create_partition(r: CreatePartitionRequest) -> Done = changes(r, [on_table(Write, &r.table)]);
    drop_partition(r: DropPartitionRequest) -> Done =
        changes(r, [on_table(if r.from_lake { Operation::Drop } else { Write }, &r.table)]);
    retire_partition(r: RetirePartitionRequest) -> Done = changes(r, [on_table(Alter, &r.table)]);
    sync_lake(r: SyncLakeRequest) -> Done = asks([on_table(Write, &r.table)]);

    list_dropped(_: ListDroppedRequest) -> ListDroppedResponse =
        lists(|reply, may| reply.dropped.retain(|dropped| may(on_table(Describe, &dropped.table))));
    // Under another name, other ACLs reach the rows.
    undrop_table(r: UndropTableRequest) -> Table = changes(r, to_move(&r.table, if r.new_name.is_empty() { &r.table } else { &r.new_name }));
    rename_table(r: RenameTableRequest) -> Table = changes(r, to_move(&r.table, &r.new_name));
    restore_table(r: RestoreTableRequest) -> Done = changes(r, [on_table(Read, &r.table), to_create(&r.new_name)]);
    undrop_partition(r: UndropPartitionRequest) -> Done = changes(r, [on_table(Write, &r.table)]);
    describe_restore(r: DescribeRestoreRequest) -> DescribeRestoreResponse = asks([on_table(Describe, &r.new_name)]);

    lease_snapshots(r: LeaseSnapshotsRequest, service) -> LeaseSnapshotsResponse =
        asks(on_buckets(service, Read, r.snapshots.iter().map(|snapshot| snapshot.bucket)));
    release_snapshots(r: ReleaseSnapshotsRequest, service) -> Done = asks(on_buckets(service, Read, r.buckets.iter().map(|id| Some(*id))));
    register_producer(r: RegisterProducerRequest, service) -> RegisterProducerResponse =
        asks(on_buckets(service, Write, r.offsets.iter().map(|at| at.bucket)));
    describe_producer(_: ProducerRequest) -> DescribeProducerResponse = asks([Somewhere(Write)]);
    delete_producer(_: ProducerRequest) -> Done = asks([Somewhere(Write)]);
    save_consumer(r: Consumer) -> Done = asks([on_table(Read, &r.table)]);
    list_consumers(_: ConsumersRequest) -> ListConsumersResponse =
        lists(|reply, may| reply.consumers.retain(|consumer| may(on_table(Describe, &consumer.table))));
    delete_consumer(r: ConsumersRequest) -> Done = changes(r, [on_table(Alter, &r.table)]);

    change_acls(r: ChangeAclsRequest) -> Done =
        changes(r, r.add.iter().chain(&r.remove).map(|acl| On(All, resource(acl).database())).chain([Somewhere(All)]));
    list_acls(_: ListAclsRequest) -> ListAclsResponse =
        lists(|reply, may| reply.acls.retain(|acl| may(On(Describe, resource(acl)))));
    set_user(r: User) -> User = changes((&r.name, &r.role), [On(All, Cluster)]);
    remove_user(r: RemoveUserRequest) -> Done = changes(&r.name, [On(All, Cluster)]);
    list_users(_: ListUsersRequest) -> ListUsersResponse = asks([On(All, Cluster)]);
    describe_settings(_: DescribeSettingsRequest) -> DescribeSettingsResponse = asks([On(Describe, Cluster)]);
    // A mistyped name may come with a password.
    alter_settings(r: AlterSettingsRequest) -> Done = changes((r.set.keys(), &r.reset), [On(Alter, Cluster)]);

    describe_tablet_servers(_: DescribeTabletServersRequest) -> DescribeTabletServersResponse = asks([On(Describe, Cluster)]);
    get_cluster_health(_: GetClusterHealthRequest) -> GetClusterHealthResponse = asks([On(Describe, Cluster)]);
    describe_buckets(_: DescribeBucketsRequest) -> DescribeBucketsResponse = asks([On(Describe, Cluster)]);
    describe_table_stats(r: DescribeTableStatsRequest) -> DescribeTableStatsResponse =
        asks([if r.table.is_empty() { On(Describe, Cluster) } else { on_table(Describe, &r.table) }]);
    describe_moves(_: DescribeMovesRequest) -> DescribeMovesResponse = asks([On(Describe, Cluster)]);
    describe_quorum(_: DescribeQuorumRequest) -> DescribeQuorumResponse = asks([On(Describe, Cluster)]);
    drain(r: DrainRequest) -> Done = changes(r, [On(Alter, Cluster)]);
    drain_leaders(r: DrainRequest) -> Done = changes(r, [On(Alter, Cluster)]);
    remove_server(r: RemoveServerRequest) -> Done = changes(r, [On(Alter, Cluster)]);
    rebalance(r: RebalanceRequest) -> Done = changes(r, [On(Alter, Cluster)]);
    force_election(r: ForceElectionRequest) -> ForceElectionResponse = changes(r, [On(All, Cluster)]);
    add_voter(r: ChangeVoterRequest) -> Done = changes(r, [On(All, Cluster)]);
    remove_voter(r: ChangeVoterRequest) -> Done = changes(r, [On(All, Cluster)]);
    backup(_: BackupRequest) -> BackupResponse = asks([On(All, Cluster)]);
    format_level(r: FormatLevelRequest) -> FormatLevelResponse =
        if r.raise_to == 0 { asks([On(All, Cluster)]) } else { changes(r, [On(All, Cluster)]) };
}
