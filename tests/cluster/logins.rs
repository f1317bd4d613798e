//! Who is given a login, and what becomes of open calls when it changes.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;

use futures::channel::mpsc;
use prost::Message;
use proto::tables_client::TablesClient;
use proto::tablet_client::TabletClient;
use serde_json::json;
use tonic::{Code, Request, Streaming};

use crate::security::{add_user, ask, basic, fluss, fluss_log_in, password, run_user_add, start};
use crate::support::*;

#[test]
fn a_new_user_is_a_reader_and_a_new_password_keeps_the_role() {
    let cluster = Cluster::empty(false, &[]);
    let file = cluster.path("users");
    let role_after = |flags: &[&str]| {
        run_user_add(&file, "ada", flags, "a password").ok();
        cluster.run(&["user", "list", "--users", file.to_str().unwrap()]).json()["role"].clone()
    };
    assert_eq!(role_after(&[]), "reader");
    for role in ["writer", "admin", "reader"] {
        assert_eq!(role_after(&["--role", role]), role);
        assert_eq!(role_after(&[]), role);
    }
}

pub fn request_as<T>(user: &str, message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("authorization", basic(user, &password(user)).parse().unwrap());
    request
}

pub async fn follow(cluster: &Cluster, user: &str) -> Streaming<proto::ChangesResponse> {
    let mut tables = TablesClient::connect(format!("http://{}", cluster.address(1))).await.unwrap();
    let changes = proto::ChangesRequest { table: "t".into(), follow: true, ..Default::default() };
    let mut stream = tables.changes(request_as(user, changes)).await.unwrap().into_inner();
    assert_eq!(next(&mut stream).await, Code::Ok);
    stream
}

/// `Ok` for a message.
pub async fn next<T>(stream: &mut Streaming<T>) -> Code {
    match tokio::time::timeout(PATIENCE, stream.message()).await.expect("the stream goes on in silence") {
        Ok(message) => message.map(|_| Code::Ok).expect("the stream has ended as if it were complete"),
        Err(status) => status.code(),
    }
}

fn start_with_a_row() -> Cluster {
    let cluster = start();
    cluster.create("t", "id INT", "--key id");
    cluster.cli(r#"put t {"id":1}"#).ok();
    cluster
}

fn remove_user(cluster: &Cluster, name: &str) {
    cluster.run(&["user", "remove", name, "--users", cluster.path("users").to_str().unwrap()]).ok();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_change_feed_ends_with_its_user_or_password_and_outlives_other_edits() {
    let cluster = start_with_a_row();
    let file = cluster.path("users");
    let mut of_removed = follow(&cluster, "reader").await;
    let mut of_old_password = follow(&cluster, "writer").await;
    let mut of_rehashed = follow(&cluster, "admin").await;

    add_user(&file, "admin", "writer", &password("admin"));
    add_user(&file, "writer", "writer", "another password");
    remove_user(&cluster, "reader");
    assert_eq!(next(&mut of_removed).await, Code::Unauthenticated);
    assert_eq!(next(&mut of_old_password).await, Code::Unauthenticated);
    cluster.cli(r#"put t {"id":2}"#).ok();
    assert_eq!(next(&mut of_rehashed).await, Code::Ok);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stream_of_writes_ends_when_its_role_is_lowered() {
    let cluster = start();
    let mut tablet = TabletClient::connect(format!("http://{}", cluster.address(1))).await.unwrap();
    let (writes, sent) = mpsc::unbounded();
    let mut replies = tablet.put_kv_stream(request_as("writer", sent)).await.unwrap().into_inner();
    writes.unbounded_send(proto::PutKvRequest::default()).unwrap();
    assert_eq!(next(&mut replies).await, Code::Ok);

    // An editor changes the role and keeps the hash.
    let file = cluster.path("users");
    let lowered = std::fs::read_to_string(&file).unwrap().replace("writer:writer:", "writer:reader:");
    std::fs::write(&file, lowered).unwrap();
    assert_eq!(next(&mut replies).await, Code::PermissionDenied);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_call_that_has_yet_to_send_its_request_ends_with_its_user() {
    let cluster = start_with_a_row();
    let endpoint = tonic::transport::Endpoint::from_shared(format!("http://{}", cluster.address(1))).unwrap();
    let channel = endpoint.connect().await.unwrap();
    let mut client = tonic::client::Grpc::new(channel.clone());
    client.ready().await.unwrap();
    let request = request_as("writer", futures::stream::pending::<()>());
    let path = "/tabletd.v1.Tables/Upsert".parse().unwrap();
    let mut held = Box::pin(client.streaming(request, path, tonic_prost::ProstCodec::<(), ()>::default()));
    assert!(futures::poll!(&mut held).is_pending());
    // This call follows the held one over the connection, and waits for the same password to be checked.
    TablesClient::new(channel).init_writer(request_as("writer", proto::InitWriterRequest {})).await.unwrap();

    remove_user(&cluster, "writer");
    let status = tokio::time::timeout(PATIENCE, held).await.expect("the call is still open").unwrap_err();
    assert!(status.code() == Code::Unauthenticated && status.message().contains("during the call"), "{status}");
}

#[test]
fn a_fluss_connection_is_closed_when_its_user_is_changed() {
    let cluster = start_with_a_row();
    let file = cluster.path("users");
    add_user(&file, "other", "reader", &password("other"));
    let connect = |user: &str| {
        wait_for("the login", || {
            let mut stream = TcpStream::connect(cluster.fluss_address(1)).unwrap();
            stream.set_read_timeout(Some(PATIENCE)).unwrap();
            fluss_log_in(&mut stream, user, &password(user)).ok().map(|_| stream)
        })
    };
    let [mut removed, old_password, lowered, mut untouched] = ["reader", "writer", "admin", "other"].map(connect);

    // A fetch that waits for the next change.
    let name = fluss::OfTable { name: fluss::Name { database: "fluss".into(), table: "t".into() } };
    let table = fluss::TableInfo::decode(&ask(&mut removed, 1007, &name.encode_to_vec()).unwrap()[..]).unwrap();
    let buckets = vec![fluss::BucketFetch { offset: 1, max_bytes: 1 << 20, ..Default::default() }];
    let tables = vec![fluss::TableFetch { table_id: table.table_id, buckets, ..Default::default() }];
    let fetch = fluss::FetchLog { max_bytes: 1 << 20, tables, max_wait_ms: Some(i32::MAX), min_bytes: None };
    let body = fetch.encode_to_vec();
    let header = [&(body.len() as u32 + 8).to_be_bytes()[..], &1015i16.to_be_bytes(), &[0; 6]].concat();
    removed.write_all(&[header, body].concat()).unwrap();
    ask(&mut removed, 1003, &[]).unwrap();

    remove_user(&cluster, "reader");
    add_user(&file, "writer", "writer", "another password");
    std::fs::write(&file, std::fs::read_to_string(&file).unwrap().replace("admin:admin:", "admin:reader:")).unwrap();
    for mut stream in [removed, old_password, lowered] {
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    }
    ask(&mut untouched, 1003, &[]).unwrap();
    assert_eq!(ask(&mut connect("admin"), 1001, &[]), Err(48));
}

/// The image's default command and settings file. Variables move its data and its ports, as a user's would.
fn define_the_images_command(cluster: &mut Cluster) -> &mut Node {
    let command = include_str!("../../Dockerfile").lines().find_map(|line| line.strip_prefix("CMD ")).unwrap();
    let command = command.replace("/etc/tabletd/", concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/image/"));
    let fluss = cluster.fluss_address(1);
    let node = cluster.define_as(1, &["dev"]);
    node.args = serde_json::from_str(&command).unwrap();
    node.env.extend([
        ("TABLETD_DIR", node.data().display().to_string()),
        ("TABLETD_LISTEN", node.address.clone()),
        ("TABLETD_HTTP_LISTEN", node.http.clone()),
        ("TABLETD_FLUSS_LISTEN", fluss),
    ]);
    node
}

#[test]
fn the_images_command_makes_an_admin_once_and_never_prints_the_password() {
    let mut cluster = Cluster::empty(false, &[]);
    define_the_images_command(&mut cluster).start();
    cluster.cli("table list").fails_with("needs a login");
    assert!(cluster.nodes[&1].get("/metrics").unwrap().contains(" 401 "));
    assert_eq!(ask(&mut TcpStream::connect(cluster.fluss_address(1)).unwrap(), 1003, &[]), Err(46));

    let [stored, users] = ["admin-password", "users"].map(|name| cluster.nodes[&1].data().join(name));
    for file in [&stored, &users] {
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
    let secret = std::fs::read_to_string(&stored).unwrap().trim_end().to_owned();
    cluster.client_env.extend([("TABLETD_USER", "admin".into()), ("TABLETD_PASSWORD", secret.clone())]);
    cluster.create("t", "id INT", "--key id");
    let output = cluster.nodes[&1].output();
    assert!(output.contains(&format!("cat {}", stored.display())) && !output.contains(&secret), "{output}");

    std::fs::remove_file(&stored).unwrap();
    cluster.node(1).terminate().start();
    cluster.cli(r#"put t {"id":1}"#).ok();
    assert!(!stored.exists());

    std::fs::remove_file(&users).unwrap();
    cluster.node(1).terminate().start();
    cluster.cli("scan t").fails_with("password is wrong");
    cluster.client_env.insert("TABLETD_PASSWORD", std::fs::read_to_string(&stored).unwrap().trim_end().into());
    assert_eq!(cluster.cli("scan t").json(), json!({"id": 1}));
}

#[test]
fn the_images_command_makes_no_admin_when_told_how_to_treat_callers() {
    let mut cluster = Cluster::empty(false, &[]);
    let node = define_the_images_command(&mut cluster);
    node.env.insert("TABLETD_INSECURE", "true".into());
    node.start();
    cluster.create("t", "id INT", "--key id");

    let own_users = cluster.path("own-users");
    add_user(&own_users, "ada", "reader", &password("ada"));
    let node = cluster.node(1).terminate();
    node.env.remove("TABLETD_INSECURE");
    node.env.insert("TABLETD_USERS", own_users.display().to_string());
    node.start();
    cluster.client_env.extend([("TABLETD_USER", "ada".into()), ("TABLETD_PASSWORD", password("ada"))]);
    assert_eq!(cluster.cli("scan t --count").json(), 0);
    assert!(["admin-password", "users"].iter().all(|name| !cluster.nodes[&1].data().join(name).exists()));
}
