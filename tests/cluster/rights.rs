//! ACLs, the users that the cluster keeps, and the log of who asked.

use std::io::Write;
use std::net::TcpStream;

use prost::Message;
use serde_json::Value as Json;
use tonic::Code;

use crate::logins::{follow, next};
use crate::security::{FLUSS, GRPC, SECRET, ask, basic, call, fluss, fluss_log_in, password, start, with_users};
use crate::support::*;

fn add_member(cluster: &Cluster, name: &str) {
    let mut typed = tempfile::NamedTempFile::new().unwrap();
    writeln!(typed, "{}", password(name)).unwrap();
    let added = Outcome::of(cluster.command(&["user", "add", name]).stdin(typed.reopen().unwrap()));
    assert_eq!(added.json()["role"], "member");
}

fn cli_as(cluster: &Cluster, user: &str, line: &str) -> Outcome {
    let mut command = cluster.command(&Vec::from_iter(line.split(' ')));
    Outcome::of(command.env("TABLETD_USER", user).env("TABLETD_PASSWORD", password(user)))
}

fn names(outcome: Outcome) -> Vec<Json> {
    outcome.ok().lines().iter().map(|line| line["name"].clone()).collect()
}

#[test]
fn a_member_sees_and_does_only_what_acls_allow_and_is_named_in_the_log() {
    let cluster = start();
    add_member(&cluster, "ada");
    ["shop", "hr"].iter().for_each(|name| drop(cluster.cli(&format!("database create {name}")).ok()));
    ["shop.orders", "hr.pay", "hr.inbox"].iter().for_each(|name| cluster.create(name, "id INT", "--key id"));
    let ada = |line: &str| cli_as(&cluster, "ada", line);
    assert!(names(ada("database list")).is_empty() && names(ada("table list")).is_empty());

    for acl in ["ALL cluster.shop", "write cluster.hr.inbox", "READ cluster.hr.pay --host 192.0.2.1"] {
        cluster.cli(&format!("acl add ada {acl}")).ok();
    }
    assert_eq!(names(ada("table list")), ["hr.inbox", "shop.orders"]);
    assert_eq!(names(ada("database list")), ["hr", "shop"]);
    for line in [
        r#"put shop.orders {"id":1}"#,
        "scan shop.orders",
        r#"put hr.inbox {"id":1}"#,
        "table rename shop.orders shop.old",
        "table drop shop.old",
        "acl add bob READ cluster.shop.x",
    ] {
        ada(line).ok();
    }
    for (line, lack) in [
        ("scan hr.inbox", "READ"),
        ("get hr.inbox id=1", "READ"),
        ("changes hr.inbox", "READ"),
        (r#"put hr.inbox {"id":1} --if-absent"#, "READ"),
        ("table rename hr.inbox shop.mine", "READ"),
        ("table describe hr.pay", "DESCRIBE"),
        ("table describe hr.missing", "DESCRIBE"),
        ("acl add ada READ cluster.hr.inbox", "ALL"),
        ("database create mine", "CREATE"),
        ("user list", "ALL"),
    ] {
        ada(line).fails_with(&format!("no ACL for {lack}"));
    }
    cluster.create("shop.t", "id INT", "--key id");
    ada("table alter shop.t --option table.datalake.database-name=hr").fails_with("no ACL for CREATE");
    ada("table alter shop.t --option table.datalake.paimon.s3.secret-key=hunter2").fails_with("not supported");
    let logs = cluster.nodes.values().map(|node| node.output()).collect::<String>();
    let logged = |words: &[&str]| logs.lines().filter(|line| words.iter().all(|word| line.contains(word))).count();
    assert_eq!(logged(&["changed", "Admin/DropTable", "shop.old"]), 1);
    assert_eq!(logged(&["changed", "user=\"ada\"", "host=127.", "Admin/DropTable"]), 1);
    assert_eq!(logged(&["changed", "user=\"admin\"", "Admin/SetUser", "ada"]), 1);
    assert_eq!(logged(&["refused", "user=\"ada\"", "Admin/CreateDatabase"]), 1);
    assert_eq!(logged(&["argon2"]) + logged(&["hunter2"]), 0);
}

/// The member has every right to some other database, so only a method's own check can refuse.
#[tokio::test(flavor = "multi_thread")]
async fn no_method_or_api_forgets_to_check() {
    let cluster = start();
    add_member(&cluster, "ada");
    cluster.cli("acl add ada ALL cluster.other").ok();
    let about_no_table = "Admin/GetMetadata Admin/WatchMetadata Admin/ListDatabases Admin/ListTables Admin/ListDropped \
        Admin/ListConsumers Admin/ListAcls Admin/ChangeAcls Admin/LeaseSnapshots Admin/ReleaseSnapshots Admin/RegisterProducer \
        Admin/DescribeProducer Admin/DeleteProducer Tables/InitWriter";
    let methods = GRPC.iter().flat_map(|(_, methods)| methods.split_whitespace());
    for method in
        methods.filter(|method| !method.starts_with("Tablet/") && !about_no_table.split(' ').any(|own| own == *method))
    {
        let code =
            call(&cluster.address(1), &format!("/tabletd.v1.{method}"), Some(&basic("ada", &password("ada")))).await;
        assert_eq!(code, Code::PermissionDenied, "{method}");
    }

    cluster.create("t", "id INT, n INT", "--key id,n --bucket-key id");
    let table_id = cluster.cli("table describe t").json()["id"].as_u64().unwrap();
    let mut tablet =
        proto::tablet_client::TabletClient::connect(format!("http://{}", cluster.address(1))).await.unwrap();
    let bucket = Some(proto::BucketId { table_id, ..Default::default() });
    macro_rules! refused {
        ($($method:ident($request:ident { $($field:ident: $value:expr),* });)*) => {$(
            let request = crate::logins::request_as("ada", proto::$request { $($field: $value,)* ..Default::default() });
            let status = tablet.$method(request).await.unwrap_err();
            assert!(status.code() == Code::PermissionDenied && !status.message().contains("fluss.t"), "{status}");
        )*};
    }
    refused! {
        lookup(BucketLookupRequest { buckets: vec![proto::bucket_lookup_request::Bucket { bucket, ..Default::default() }] });
        fetch_log(FetchLogRequest { buckets: vec![proto::fetch_log_request::Bucket { bucket, offset: 0 }] });
        scan_kv(ScanKvRequest { bucket: bucket });
        count_rows(CountRowsRequest { bucket: bucket });
        list_offsets(ListOffsetsRequest { bucket: bucket });
        list_original_partitions(ListOriginalPartitionsRequest { bucket: bucket });
        digest_replica(DigestReplicaRequest { bucket: bucket });
    }
    let buckets = vec![proto::put_kv_request::Bucket { bucket, ..Default::default() }];
    let put =
        tablet.put_kv(crate::logins::request_as("ada", proto::PutKvRequest { buckets, ..Default::default() })).await;
    assert_eq!(put.unwrap().get_ref().buckets[0].error.as_ref().unwrap().code(), proto::ErrorCode::PermissionDenied);

    let mut stream = TcpStream::connect(cluster.fluss_address(1)).unwrap();
    fluss_log_in(&mut stream, "ada", &password("ada")).unwrap();
    let (table_id, name) = (table_id as i64, fluss::Name { database: "fluss".into(), table: "t".into() });
    let (by_name, by_id) = (
        fluss::OfTable { name }.encode_to_vec(),
        fluss::ListSnapshots { table_id, partition_id: None }.encode_to_vec(),
    );
    macro_rules! message {
        ($name:ident { $($field:ident: $value:expr),* }) => { fluss::$name { $($field: $value,)* ..Default::default() }.encode_to_vec() };
    }
    let leased = vec![fluss::LeasedTable { table_id, buckets: vec![Default::default()] }];
    let produced = vec![fluss::ProducerTable { table_id, buckets: vec![Default::default()] }];
    // These are about no table, or show nothing of one that the caller may not see.
    let open = [1003, 1004, 1010, 1025, 1026, 1039, 1040, 1041, 1054, 1055, 1057, 1058];
    for key in FLUSS.concat().into_iter().filter(|key| !open.contains(key)) {
        let body = match key {
            1006 | 1007 | 1009 | 1011 | 1012 | 1023 | 1032 | 1036 | 1037 | 1044 => by_name.clone(),
            1001 | 1002 | 1008 | 1035 | 1060 => fluss::OfDatabase { database: "fluss".into() }.encode_to_vec(),
            1005 => [by_name.clone(), message!(CreateTable { json: "{}".into() })[6..].into()].concat(),
            1024 | 1059 | 1063 | 1064 => by_id.clone(),
            1014 => message!(ProduceLog { table_id: table_id, buckets: vec![Default::default()] }),
            1015 => message!(FetchLog {
                tables: vec![fluss::TableFetch { table_id, buckets: vec![Default::default()], ..Default::default() }]
            }),
            1016 => message!(PutKv { table_id: table_id, buckets: vec![Default::default()] }),
            1017 | 1034 => message!(Lookup { table_id: table_id, buckets: vec![Default::default()] }),
            1021 => message!(ListOffsets { table_id: table_id }),
            1033 => message!(LimitScan { table_id: table_id }),
            1053 => message!(RegisterProducer { tables: produced.clone() }),
            1056 => message!(AcquireLease { tables: leased.clone() }),
            1061 => message!(ScanKv { start: Some(fluss::ScanStart { table_id, ..Default::default() }) }),
            _ => Vec::new(),
        };
        let reply = ask(&mut stream, key, &body).map(|reply| String::from_utf8_lossy(&reply).into_owned());
        assert!(
            reply.as_ref().map_or_else(|code| *code == 48, |reply| reply.contains("with no ACL for")),
            "{key}: {reply:?}"
        );
    }
    assert!(!fluss::Exists::decode(&ask(&mut stream, 1010, &by_name).unwrap()[..]).unwrap().exists);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_feed_ends_with_its_own_acl_or_user() {
    let cluster = start();
    cluster.create("t", "id INT", "--key id");
    cluster.cli(r#"put t {"id":1}"#).ok();
    for name in ["ada", "bob", "eve"] {
        add_member(&cluster, name);
        ["READ cluster.fluss.t", "READ cluster.other"]
            .iter()
            .for_each(|acl| drop(cluster.cli(&format!("acl add {name} {acl}")).ok()));
    }
    let mut feeds = [follow(&cluster, "ada").await, follow(&cluster, "bob").await, follow(&cluster, "eve").await];
    for line in [
        "acl remove ada READ cluster.fluss.t",
        "user remove bob",
        "acl remove eve READ cluster.other",
        r#"put t {"id":2}"#,
    ] {
        cluster.cli(line).ok();
    }
    for (feed, code) in feeds.iter_mut().zip([Code::PermissionDenied, Code::Unauthenticated, Code::Ok]) {
        assert_eq!(next(feed).await, code);
    }
    assert_eq!(cluster.cli("acl list").ok().lines().len(), 2);
    cluster.cli("acl remove ada READ cluster.fluss.t").fails_with("no such ACL");
}

#[test]
fn nodes_without_a_file_know_the_clusters_users_also_after_a_restart() {
    let secret = format!("node-secret={SECRET}");
    let mut cluster = with_users(Cluster::empty(false, &[&secret, "logins=true"])).0.with_nodes(1, 1);
    add_member(&cluster, "ada");
    for id in [C1, 1] {
        let node = cluster.node(id).kill();
        node.args
            .iter_mut()
            .filter(|arg| arg.contains("users="))
            .for_each(|arg| *arg = arg.split("users=").next().unwrap().to_owned() + "logins=true");
        node.start();
    }
    for id in [C1, 1] {
        let log_in =
            |user| fluss_log_in(&mut TcpStream::connect(cluster.fluss_address(id)).unwrap(), user, &password(user));
        wait_until("the login", || log_in("ada").is_ok());
        assert_eq!(log_in("admin"), Err(46));
    }
    assert!(cluster.nodes[&1].output().lines().any(|line| line.contains("refused") && line.contains("user=\"admin\"")));
}
