//! Logins on every door, and TLS.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use prost::Message;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use tonic::Code;

use crate::support::*;

pub const SECRET: &str = "a-secret-of-the-nodes";
const ROLES: [&str; 3] = ["reader", "writer", "admin"];

/// Each gRPC method under the least role that may call it.
pub const GRPC: [(&str, &str); 4] = [
    (
        "reader",
        "Admin/GetMetadata Admin/ListDatabases Admin/DescribeDatabase Admin/ListTables Admin/DescribeTable \
        Admin/DescribeTabletServers Admin/GetClusterHealth Admin/DescribeBuckets Admin/DescribeMoves Admin/DescribeQuorum \
        Admin/ListDropped Admin/DescribeRestore Admin/SaveConsumer Admin/ListConsumers Tables/Commit \
        Admin/WatchMetadata Admin/DescribeTableStats Admin/ListAcls Admin/DescribeSettings \
        Admin/LeaseSnapshots Admin/ReleaseSnapshots Admin/DescribeProducer Tables/Lookup Tables/PrefixLookup Tables/Scan \
        Tables/Count Tables/Changes Tablet/Lookup Tablet/ScanKv Tablet/CountRows Tablet/FetchLog Tablet/ListOffsets \
        Tablet/ListOriginalPartitions",
    ),
    (
        "writer",
        "Admin/CreatePartition Admin/SyncLake Admin/RegisterProducer Admin/DeleteProducer Tables/InitWriter \
        Tables/Upsert Tables/Delete Tables/Write Tablet/PutKv Tablet/PutKvStream Tablet/ProduceLog",
    ),
    (
        "admin",
        "Admin/CreateDatabase Admin/AlterDatabase Admin/DropDatabase Admin/CreateTable Admin/AlterTable \
        Admin/UndropTable Admin/UndropPartition Admin/RenameTable Admin/RestoreTable Admin/DeleteConsumer Admin/SkipAutoIncrement \
        Admin/DropTable Admin/DropPartition Admin/RetirePartition Admin/Drain Admin/RemoveServer Admin/Rebalance \
        Admin/DrainLeaders Admin/ChangeAcls Admin/SetUser Admin/RemoveUser Admin/ListUsers Admin/AlterSettings \
        Admin/ForceElection Admin/AddVoter Admin/RemoveVoter Admin/Backup Admin/FormatLevel Tablet/DigestReplica",
    ),
    (
        "node",
        "Control/NotifyLeaderAndIsr Control/StopReplica Control/UpdateMetadata Control/DescribeReplicas \
        Control/FreezeBucket Control/AdoptWriters Control/AssignTiering Replication/Follow Replication/ConfirmEpoch \
        Coordinator/Register Coordinator/Heartbeat Coordinator/AdjustIsr Coordinator/CommitSegment Coordinator/CommitSnapshot \
        Coordinator/ControlledShutdown Coordinator/EndSession Coordinator/ReserveIds Coordinator/ReportTiering \
        Quorum/Raft Quorum/Observe Quorum/AutoAddVoter Quorum/AutoRemoveVoter Quorum/DeclareFormat",
    ),
];
const STANDARD_GRPC: [&str; 4] = [
    "/grpc.health.v1.Health/Check",
    "/grpc.health.v1.Health/Watch",
    "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
];

/// The same for Fluss's API keys, besides the two that come before a login.
pub const FLUSS: [&[i16]; 3] = [
    &[
        1003, 1004, 1007, 1008, 1009, 1010, 1011, 1012, 1015, 1017, 1021, 1023, 1024, 1025, 1032, 1033, 1034, 1035,
        1054, 1056, 1057, 1058, 1059, 1061, 1062, 1064, 1040, 1045, 1050, 1063,
    ],
    &[1014, 1016, 1026, 1036, 1053, 1055],
    &[1001, 1002, 1005, 1006, 1037, 1044, 1060, 1039, 1041, 1046, 1047, 1048, 1049, 1051, 1065, 1066],
];

pub mod fluss {
    #![allow(clippy::all, dead_code)]
    tonic::include_proto!("fluss");
}

pub fn run_user_add(file: &Path, name: &str, flags: &[&str], password: &str) -> Outcome {
    let mut typed = tempfile::NamedTempFile::new().unwrap();
    write!(typed, "{password}\r\n").unwrap();
    let mut command = Command::new(binary());
    Outcome::of(command.args(["user", "add", name, "--users"]).arg(file).args(flags).stdin(typed.reopen().unwrap()))
}

pub fn add_user(file: &Path, name: &str, role: &str, password: &str) {
    run_user_add(file, name, &["--role", role], password).ok();
}

/// Each role is a user, whose password is made from its name. The command line logs in as the admin.
pub fn with_users(mut cluster: Cluster) -> (Cluster, PathBuf) {
    let file = cluster.path("users");
    ROLES.iter().for_each(|role| add_user(&file, role, role, &password(role)));
    cluster.settings.push(format!("users={}", file.display()));
    cluster.client_env.extend([("TABLETD_USER", "admin".into()), ("TABLETD_PASSWORD", password("admin"))]);
    (cluster, file)
}

pub fn password(role: &str) -> String {
    format!("pässword: {role}")
}

pub fn basic(user: &str, password: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))
}

pub fn start() -> Cluster {
    let secret = format!("node-secret={SECRET}");
    with_users(Cluster::empty(false, &[&secret, "default.replication.factor=1"])).0.with_nodes(1, 1)
}

fn assert_no_secret_was_logged(cluster: &Cluster) {
    assert!(
        cluster
            .nodes
            .values()
            .all(|node| ["pässword", SECRET, "PRIVATE KEY"].iter().all(|secret| !node.output().contains(secret)))
    );
}

/// Sends one empty message, whatever the method takes.
pub async fn call(address: &str, path: &str, authorization: Option<&str>) -> Code {
    let channel =
        tonic::transport::Endpoint::from_shared(format!("http://{address}")).unwrap().connect().await.unwrap();
    let (mut client, mut request) =
        (tonic::client::Grpc::new(channel), tonic::Request::new(futures::stream::iter([()])));
    authorization.map(|value| request.metadata_mut().insert("authorization", value.parse().unwrap()));
    client.ready().await.unwrap();
    let reply = client.streaming(request, path.parse().unwrap(), tonic_prost::ProstCodec::<(), ()>::default()).await;
    reply.map_or_else(|status| status.code(), |_| Code::Ok)
}

#[tokio::test(flavor = "multi_thread")]
async fn every_grpc_method_needs_its_role() {
    let mut declared = BTreeSet::new();
    for file in files(Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/proto/tabletd")), ".proto") {
        let (text, mut service) = (std::fs::read_to_string(file).unwrap(), String::new());
        for line in text.lines() {
            match Vec::from_iter(line.trim().split([' ', '(']))[..] {
                ["service", name, ..] => service = name.into(),
                ["rpc", name, ..] => drop(declared.insert(format!("{service}/{name}"))),
                _ => {}
            }
        }
    }
    let covered = BTreeMap::from_iter(
        (0..)
            .zip(GRPC)
            .flat_map(|(rank, (_, methods))| methods.split_whitespace().map(move |method| (method.to_owned(), rank))),
    );
    assert_eq!(declared, covered.keys().cloned().collect(), "each method needs a row in this test");

    let cluster = start();
    let paths = covered.into_iter().map(|(method, rank)| (format!("/tabletd.v1.{method}"), rank));
    for (path, needed) in paths.chain(STANDARD_GRPC.map(|path| (path.into(), 0))) {
        let address = cluster.address(if path.contains("Coordinator/") || path.contains("Quorum/") { C1 } else { 1 });
        for wrong in [None, Some(&*basic("admin", "wrong")), Some("Bearer wrong")] {
            assert_eq!(call(&address, &path, wrong).await, Code::Unauthenticated, "{path} with {wrong:?}");
        }
        let logins = ROLES.iter().map(|role| basic(role, &password(role))).chain([format!("Bearer {SECRET}")]);
        for (rank, login) in (0..=needed).zip(logins) {
            let code = call(&address, &path, Some(&login)).await;
            assert!(
                code != Code::Unauthenticated
                    && code != Code::Unimplemented
                    && (code == Code::PermissionDenied) == (rank < needed),
                "{path}, rank {rank}: {code:?}"
            );
        }
    }
    assert_eq!(
        call(&cluster.address(1), STANDARD_GRPC[0], Some(&basic("nobody", &password("admin")))).await,
        Code::Unauthenticated
    );
    assert_no_secret_was_logged(&cluster);
}

/// The reply's body, or its error code.
pub fn ask(stream: &mut TcpStream, key: i16, body: &[u8]) -> Result<Vec<u8>, i32> {
    stream
        .write_all(&[&(body.len() as u32 + 8).to_be_bytes()[..], &key.to_be_bytes(), &[0; 6], body].concat())
        .unwrap();
    let mut length = [0; 4];
    stream.read_exact(&mut length).unwrap();
    let mut frame = vec![0; u32::from_be_bytes(length) as usize];
    stream.read_exact(&mut frame).unwrap();
    if frame[0] == 0 { Ok(frame[5..].to_vec()) } else { Err(fluss::Failure::decode(&frame[5..]).unwrap().code) }
}

pub fn fluss_log_in(stream: &mut TcpStream, user: &str, password: &str) -> Result<Vec<u8>, i32> {
    let login = fluss::Login { mechanism: "PLAIN".into(), token: format!("\0{user}\0{password}").into() };
    ask(stream, 1038, &login.encode_to_vec())
}

#[test]
fn every_fluss_api_needs_its_role() {
    let cluster = start();
    let connect = || TcpStream::connect(cluster.address(1).replace(":9120", ":9123")).unwrap();
    let offered = fluss::HelloReply::decode(&ask(&mut connect(), 1000, &[]).unwrap()[..]).unwrap().apis;
    let covered = BTreeSet::from_iter(FLUSS.concat().into_iter().chain([1000, 1038]));
    assert_eq!(
        BTreeSet::from_iter(offered.iter().map(|api| api.key as i16)),
        covered,
        "each API needs a row in this test"
    );

    let buckets = || vec![fluss::BucketWrite::default()];
    for (needed, key) in (0..).zip(FLUSS).flat_map(|(rank, keys)| keys.iter().map(move |key| (rank, *key))) {
        assert_eq!(ask(&mut connect(), key, &[]), Err(46), "{key} with no login");
        let mut stream = connect();
        assert_eq!((fluss_log_in(&mut stream, "admin", "wrong"), stream.read(&mut [0]).unwrap()), (Err(46), 0));
        for (rank, role) in (0..=needed).zip(ROLES) {
            let mut stream = connect();
            fluss_log_in(&mut stream, role, &password(role)).unwrap();
            // Writes are refused bucket by bucket, in replies of one shape.
            let code = match key {
                1014 => ask(
                    &mut stream,
                    key,
                    &fluss::ProduceLog { buckets: buckets(), ..Default::default() }.encode_to_vec(),
                ),
                1016 => {
                    ask(&mut stream, key, &fluss::PutKv { buckets: buckets(), ..Default::default() }.encode_to_vec())
                }
                _ => ask(&mut stream, key, &[]).map(|_| Vec::new()),
            };
            let code =
                code.map_or_else(Some, |reply| fluss::PutKvReply::decode(&reply[..]).unwrap().buckets.pop()?.code);
            assert!(code != Some(46) && (code == Some(48)) == (rank < needed), "{key} as {role}: {code:?}");
        }
    }

    cluster.create("t", "id INT", "--key id");
    let mut stream = connect();
    fluss_log_in(&mut stream, "reader", &password("reader")).unwrap();
    let name = fluss::OfTable { name: fluss::Name { database: "fluss".into(), table: "t".into() } };
    let table_id =
        fluss::TableInfo::decode(&ask(&mut stream, 1007, &name.encode_to_vec()).unwrap()[..]).unwrap().table_id;
    let buckets = vec![fluss::BucketKeys { keys: vec![stored_key(1).into()], ..Default::default() }];
    let inserting = fluss::Lookup { table_id, buckets, insert_missing: Some(true), ..Default::default() };
    assert_eq!(
        fluss::LookupReply::decode(&ask(&mut stream, 1017, &inserting.encode_to_vec()).unwrap()[..]).unwrap().buckets
            [0]
        .code,
        Some(48)
    );
    assert_no_secret_was_logged(&cluster);
}

#[test]
fn a_fluss_client_is_shown_snapshots_on_s3_but_never_the_servers_keys() {
    let (mut cluster, _minio) =
        Cluster::empty(false, &["snapshot.interval=300ms", "default.replication.factor=1"]).on_s3(1);
    let address = cluster.address(1).replace(":9120", ":9123");
    let call = |key, body: Vec<u8>| ask(&mut TcpStream::connect(&address).unwrap(), key, &body).unwrap();
    cluster.create("t", "id INT", "--key id");
    cluster.cli(r#"put t {"id":1}"#).ok();
    let name = fluss::OfTable { name: fluss::Name { database: "fluss".into(), table: "t".into() } };
    let table_id = fluss::TableInfo::decode(&call(1007, name.encode_to_vec())[..]).unwrap().table_id;
    let list = fluss::ListSnapshots { table_id, partition_id: None };
    let snapshot = wait_for("a snapshot", || {
        fluss::SnapshotListing::decode(&call(1064, list.encode_to_vec())[..]).unwrap().snapshots.pop()
    });
    let describe =
        fluss::DescribeSnapshot { table_id, snapshot_id: snapshot.snapshot_id.unwrap(), ..Default::default() };
    let fluss::SnapshotFiles { offset, files } = Message::decode(&call(1024, describe.encode_to_vec())[..]).unwrap();
    assert_eq!((offset, snapshot.offset), (1, Some(1)));
    assert!(files.iter().any(|file| file.name == "CURRENT" && file.url.starts_with("s3://bucket/cluster/tables/")));

    let token = || fluss::StorageToken::decode(&call(1025, Vec::new())[..]).unwrap();
    let keys: serde_json::Value = serde_json::from_slice(&token().token).unwrap();
    assert!(keys["access_key_secret"] == "" && !format!("{:?}", token()).contains("right-secret"));
    let server = cluster.node(1).terminate().set("s3.client.access-key=guest").set("s3.client.secret-key=right-secret");
    assert!(server.spawn().wait_exit() == 2 && server.output().contains("must not be the server's own"));
    server.set("s3.client.secret-key=guest-secret").start();
    let keys: serde_json::Value = serde_json::from_slice(&token().token).unwrap();
    assert!(keys["access_key_id"] == "guest" && keys["access_key_secret"] == "guest-secret");
    assert_eq!(keys.get("security_token"), Some(&serde_json::Value::Null));
}

#[test]
fn every_http_route_but_the_probes_needs_a_login() {
    let covered = [("/healthz", true), ("/readyz", true), ("/metrics", false), ("/", false), ("/status.json", false)];
    let source = include_str!("../../src/rpc/http/mod.rs");
    let routes = Vec::from_iter(source.split(".route(\"").skip(1).map(|rest| rest.split('"').next().unwrap()));
    assert_eq!(routes, covered.map(|(path, _)| path), "each route needs a row in this test");
    let cluster = start();
    for ((path, open), node) in covered.into_iter().flat_map(|route| [(route, 1), (route, C1)]) {
        for (login, right) in
            [(String::new(), false), (basic("reader", "wrong"), false), (basic("reader", &password("reader")), true)]
        {
            let (mut stream, mut reply) = (TcpStream::connect(&cluster.nodes[&node].http).unwrap(), String::new());
            stream.write_all(format!("GET {path} HTTP/1.0\r\nAuthorization: {login}\r\n\r\n").as_bytes()).unwrap();
            stream.read_to_string(&mut reply).unwrap();
            assert_eq!(&reply[9..12], if open || right { "200" } else { "401" }, "{path} on {node}");
        }
    }
}

/// A new authority in `NAME.pem`, and the node certificate that it signs.
fn issue(cluster: &Cluster, name: &str) -> [String; 3] {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(rcgen::DnType::CommonName, name);
    let (authority, key) =
        (CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap(), KeyPair::generate().unwrap());
    let hosts = [1, 2, 3, C1].map(|id| cluster.address(id).replace(":9120", ""));
    let cert = CertificateParams::new(hosts).unwrap().signed_by(&key, &authority).unwrap();
    std::fs::write(cluster.path(&format!("{name}.pem")), authority.pem()).unwrap();
    [cert.pem(), key.serialize_pem(), authority.pem()]
}

#[test]
fn a_cluster_runs_on_mutual_tls_and_takes_new_certificates_and_users_without_a_restart() {
    let (mut cluster, users) = with_users(Cluster::empty(false, &[]));
    let paths = ["cert", "key", "ca"].map(|name| cluster.path(name));
    let install = |pems: [&str; 3]| paths.iter().zip(pems).for_each(|(path, pem)| std::fs::write(path, pem).unwrap());
    let ([cert, key, ca], [new_cert, new_key, new_ca]) = (issue(&cluster, "old"), issue(&cluster, "new"));
    install([&cert, &key, &ca]);
    cluster.settings.extend(["cert", "key", "ca"].map(|name| format!("tls.{name}={}", cluster.path(name).display())));
    let [old_ca, new_ca_file] = ["old.pem", "new.pem"].map(|name| cluster.path(name).display().to_string());
    cluster.client_env.insert("TABLETD_CA", old_ca);
    let mut cluster = cluster.with_nodes(1, 3);
    cluster.create("t", "id INT", "--key id --buckets 3");
    cluster.cli(r#"put t [{"id":1},{"id":2},{"id":3}]"#).ok();
    cluster.wait_green();
    cluster.cli(&format!("status --tls-ca {new_ca_file}")).fails_with("certificate");
    Outcome::of(cluster.command(&["scan", "t"]).env_remove("TABLETD_CA")).fails_with("--tls-ca");
    Outcome::of(cluster.command(&["scan", "t"]).env_remove("TABLETD_USER")).fails_with("needs a login");

    // Only a certificate of the cluster's own authority makes a caller a node.
    let order = |cert: &str, key: &str| {
        [("caller.crt", cert), ("caller.key", key)]
            .iter()
            .for_each(|(name, pem)| std::fs::write(cluster.path(name), pem).unwrap());
        let mut grpcurl = tool("grpcurl");
        grpcurl.current_dir(cluster.root.path()).args([
            "-cacert",
            "old.pem",
            "-cert",
            "caller.crt",
            "-key",
            "caller.key",
            "-connect-timeout",
            "3",
        ]);
        Outcome::of(grpcurl.args([&cluster.address(1), "tabletd.v1.Control/DescribeReplicas"])).stderr
    };
    let (own, foreign) = (order(&cert, &key), order(&new_cert, &new_key));
    assert!(
        own.contains("coordinator epoch") && !foreign.contains("coordinator epoch") && !foreign.is_empty(),
        "{own} {foreign}"
    );

    install([&cert, "half written", &ca]);
    wait_until("the bad key to be noticed", || cluster.nodes[&1].output().contains("keeping what was loaded before"));
    cluster.cli("get t id=1").ok();
    install([&new_cert, &new_key, &format!("{ca}{new_ca}")]);
    add_user(&users, "admin", "admin", "pässword two");
    cluster.client_env.extend([("TABLETD_CA", new_ca_file), ("TABLETD_PASSWORD", "pässword two".into())]);
    for node in [1, 2, 3, C1] {
        wait_until("the new certificate and password", || {
            cluster.cli(&format!("table list --timeout 1s --endpoint {}", cluster.address(node))).status == 0
        });
    }
    Outcome::of(cluster.command(&["scan", "t"]).env("TABLETD_PASSWORD", password("admin")))
        .fails_with("password is wrong");
    cluster.node(1).terminate().start();
    cluster.wait_green();
    assert_eq!(cluster.cli("scan t --count").json(), 3);
    assert_no_secret_was_logged(&cluster);
}

#[test]
fn a_node_does_not_start_half_secured() {
    let (mut cluster, _) = with_users(Cluster::empty(false, &[]));
    let refuses = |node: &mut Node, message: &str| {
        assert!(node.spawn().wait_exit() == 2 && node.output().contains(message), "{}", node.output());
    };
    refuses(cluster.define(1), "nodes must prove themselves");
    refuses(cluster.define(2).set("node-secret=short"), "at least 16");
    refuses(cluster.define(3).set("tls.cert=a"), "go together");
}
