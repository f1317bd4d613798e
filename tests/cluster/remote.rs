//! Remote storage that fails, lacks a feature or is addressed in another way.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::UNIX_EPOCH;

use tokio_util::sync::CancellationToken;

use crate::support::*;

const ONE_REPLICA: &str = "default.replication.factor=1";
const WITH_LAKE: &str = "--key id --buckets 1 --option table.datalake.enabled=true";

/// A cluster with no nodes yet, whose requests to MinIO pass a stage.
pub struct Staged {
    pub cluster: Cluster,
    pub stage: HttpStage,
    _minio: Minio,
}

impl Staged {
    pub fn new(settings: &[&str]) -> Self {
        let (mut cluster, _minio) = Cluster::empty(false, settings).with_s3();
        let stage = HttpStage::start(cluster.address(53));
        cluster.settings.push(format!("s3.endpoint=http://{}", stage.address));
        let staged = Self { cluster, stage, _minio };
        staged.behave();
        staged
    }

    /// `rule` is given the request and MinIO's address.
    pub fn misbehave(&self, rule: impl Fn(&HttpRequest, &str) -> Vec<u8> + Send + Sync + 'static) {
        let minio = self.cluster.address(S3);
        self.stage.answer(move |request| rule(request, &minio));
    }

    pub fn behave(&self) {
        self.misbehave(|request, minio| request.forward(minio));
    }

    pub fn answer_some(&self, method: &'static str, part_of_url: &'static str, status: u16, body: &'static str) {
        self.misbehave(move |request, minio| match request.is(method, part_of_url) {
            true => http_reply(status, body),
            false => request.forward(minio),
        });
    }

    pub fn stored(&self, prefix: &str) -> Vec<PathBuf> {
        files(&self.cluster.path("s3/bucket/cluster").join(prefix), "")
    }

    /// Where MinIO keeps the first part of each unfinished upload.
    fn unfinished_uploads(&self) -> Vec<PathBuf> {
        files(&self.cluster.path("s3/.minio.sys/multipart"), "/part.1")
    }

    /// Writes more than one part's worth of rows, starts a round of tiering, and waits for its second part.
    /// A round that is under way may take some of the rows and leave too few, so it tries again.
    async fn begin_upload(&self) {
        let second_parts = self.stage.count("PUT", "partNumber=2");
        let has_begun = || self.stage.count("PUT", "partNumber=2") > second_parts;
        let mut writer = self.cluster.table("blobs").await.writer();
        for _ in 0..5 {
            for id in 0..40 {
                let mut blob = vec![0u8; 256 << 10];
                rand::fill(&mut blob[..]);
                writer.upsert(&[id.into(), blob.into()]).await.unwrap();
            }
            writer.flush().await.unwrap();
            wait_until("a second part, or the lake to have every row", || {
                self.cluster.cli("lake sync blobs --timeout 500ms");
                has_begun() || self.cluster.cli("lake status blobs").json()["untiered_offsets"] == 0
            });
            if has_begun() {
                return;
            }
        }
        panic!("no round of tiering has sent a second part");
    }

    fn hold_second_parts(&self) -> CancellationToken {
        let release = CancellationToken::new();
        let released = release.clone();
        self.misbehave(move |request, minio| {
            if request.is("PUT", "partNumber=2") {
                futures::executor::block_on(released.cancelled());
            }
            request.forward(minio)
        });
        release
    }

    /// Returns the server, and the part that it leaves behind.
    async fn kill_during_upload(&mut self) -> (u32, PathBuf) {
        let second_parts_may_go = self.hold_second_parts();
        self.begin_upload().await;
        let first_part = self.unfinished_uploads().pop().unwrap();
        let tierer = self.tierer();
        self.cluster.node(tierer).kill();
        second_parts_may_go.cancel();
        (tierer, first_part)
    }

    fn tierer(&self) -> u32 {
        self.cluster.cli("lake status blobs").json()["server"].as_u64().unwrap() as u32
    }
}

/// Starts a node that must give up, and returns what it said.
#[track_caller]
pub fn refusal(node: &mut Node) -> String {
    let earlier = node.output().len();
    node.spawn();
    let status = wait_for("the node to give up", || {
        assert!(node.get("/readyz").is_none_or(|reply| reply.is_empty()), "{} has started", node.name);
        node.exit_status()
    });
    assert_eq!(status, 2);
    node.output().split_off(earlier)
}

fn was_synced(node: &Node, path: &Path) -> bool {
    let Ok(facts) = fs::metadata(path) else { return false };
    let born = facts.created().map(|born| born.duration_since(UNIX_EPOCH).unwrap()).unwrap_or_default();
    let identity = format!(" {}-{}.{}", facts.ino(), born.as_secs(), born.subsec_nanos());
    let journal = fs::read_to_string(node.home.join("synced")).unwrap();
    journal.lines().any(|line| line.starts_with("sync") && line.ends_with(&identity))
}

#[test]
fn a_file_in_a_folder_whose_sync_failed_is_given_up() {
    let cluster = Cluster::start(1, &[ONE_REPLICA, "snapshot.interval=300ms"]);
    cluster.create("rows", "id INT", &format!("{WITH_LAKE} --option table.datalake.freshness=1s"));
    let server = &cluster.nodes[&1];
    let reports = || server.output().matches("Input/output error").count();
    let kinds = ["/bucket-0/data-", "/manifest/manifest-", "-snapshot-", "/remote/tables/", "manifest.json"];
    for (id, kind) in kinds.into_iter().enumerate() {
        let earlier_reports = reports();
        fs::write(server.home.join("fail-sync-once"), kind).unwrap();
        cluster.cli(&format!(r#"put rows {{"id":{id}}}"#)).ok();
        let failed = wait_for("the sync to fail", || {
            fs::read_to_string(server.home.join("failed-syncs")).ok()?.lines().nth(id).map(PathBuf::from)
        });
        wait_until("the failure to be reported", || {
            assert!(!was_synced(server, &failed), "{failed:?} was synced again");
            reports() > earlier_reports
        });
        cluster.cli("lake sync rows --timeout 90s").ok();
        assert!(!was_synced(server, &failed), "{failed:?} was synced again");
    }
}

#[test]
fn a_directory_whose_name_could_not_be_synced_is_not_left_to_pass_for_durable() {
    let mut cluster = Cluster::empty(true, &[]);
    let node = cluster.define_as(1, &["server", "--id", "1"]);
    fs::create_dir(&node.home).unwrap();
    fs::write(node.home.join("fail-sync-once"), "node-1").unwrap();
    assert!(refusal(node).contains("Input/output error"));
    assert!(!node.data().exists());
}

#[test]
fn storage_that_overwrites_or_does_not_list_fails_start_up() {
    let mut staged = Staged::new(&[]);
    staged.cluster.define_as(1, &["server", "--id", "1"]);
    staged.misbehave(|request, minio| match request.forward(minio) {
        reply if reply.starts_with(b"HTTP/1.1 412") => http_reply(200, ""),
        reply => reply,
    });
    assert!(refusal(staged.cluster.node(1)).contains("If-None-Match"));
    staged.answer_some("GET", "list-type", 403, "");
    assert!(refusal(staged.cluster.node(1)).contains("listing files"));
    staged.answer_some("GET", "list-type", 200, "<ListBucketResult></ListBucketResult>");
    assert!(refusal(staged.cluster.node(1)).contains("does not list"));

    // The request after a refusal meets a connection that has been closed.
    let closed = AtomicBool::new(false);
    staged.misbehave(move |request, minio| {
        let reply = if closed.load(SeqCst) { Vec::new() } else { request.forward(minio) };
        closed.store(reply.starts_with(b"HTTP/1.1 412"), SeqCst);
        reply
    });
    staged.cluster.node(1).start();
    assert!(!staged.cluster.node(1).output().contains("starting although"));
    assert_eq!(staged.stored(""), [] as [PathBuf; 0]);
}

#[test]
fn a_credential_service_that_is_down_is_waited_out_and_one_that_refuses_is_not() {
    let (mut cluster, _minio) = Cluster::empty(false, &[ONE_REPLICA]).on_s3(0);
    let service = HttpStage::start(cluster.address(53));
    let server = cluster.define(1).set("s3.access-key=").set("s3.secret-key=");
    server.env.insert("AWS_CONTAINER_CREDENTIALS_FULL_URI", format!("http://{}/keys", service.address));
    service.answer(|_| http_reply(403, ""));
    assert!(refusal(server).contains("check the bucket and the credentials"));

    service.answer(|_| http_reply(503, ""));
    server.start();
    assert!(server.output().contains("cannot be fetched just now"));
    let keys =
        r#"{"AccessKeyId":"tester","SecretAccessKey":"right-secret","Token":"","Expiration":"2999-01-01T00:00:00Z"}"#;
    service.answer(|_| http_reply(200, keys));
    cluster.create("rows", "id INT", WITH_LAKE);
    cluster.cli(r#"put rows {"id":1}"#).ok();
    cluster.cli("lake sync rows --timeout 90s").ok();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bucket_can_be_named_in_the_host() {
    let endpoint = format!("s3.endpoint=http://{S3_DOMAIN}");
    let mut staged = Staged::new(&[ONE_REPLICA, "memory.budget=2GiB", "s3.virtual-host=true"]);
    staged.cluster.settings.push(endpoint);
    // Through a proxy, so that the name need not resolve.
    let proxy = format!("http://{}", staged.stage.address);
    for (name, value) in [("HTTP_PROXY", &*proxy), ("http_proxy", &proxy), ("NO_PROXY", ""), ("no_proxy", "")] {
        staged.cluster.node_env.insert(name, value.into());
    }
    staged.cluster = staged.cluster.with_nodes(1, 1);
    staged.cluster.create("blobs", "id INT, blob BYTES", WITH_LAKE);
    staged.answer_some("PUT", "partNumber=2", 400, "");
    staged.begin_upload().await;
    staged.behave();
    staged.cluster.cli("lake sync blobs --timeout 90s").ok();
    wait_until("the failed upload to be aborted", || staged.unfinished_uploads().is_empty());
    let in_host = format!("http://bucket.{S3_DOMAIN}");
    assert!(staged.stage.count("DELETE", "uploadId=") > 0);
    assert_eq!(staged.stage.count("", &in_host), staged.stage.count("", ""));

    staged.cluster.remote = "s3://dotted.bucket/cluster".into();
    assert!(refusal(staged.cluster.define(2)).contains("no dot"));
}

#[tokio::test(flavor = "multi_thread")]
async fn interrupted_uploads_are_aborted_and_running_ones_are_not() {
    let mut staged = Staged::new(&["default.replication.factor=2", "memory.budget=2GiB"]);
    staged.cluster = staged.cluster.with_nodes(1, 2);
    staged.cluster.create("blobs", "id INT, blob BYTES", WITH_LAKE);
    staged.cluster.wait_green();
    let second_parts_may_go = staged.hold_second_parts();
    staged.begin_upload().await;
    let bystander = 3 - staged.tierer();
    staged.cluster.node(bystander).terminate().start();
    wait_until("the other server to look at the upload", || staged.stage.count("GET", "/uploads/") > 0);
    second_parts_may_go.cancel();
    staged.cluster.cli("lake sync blobs --timeout 90s").ok();
    assert_eq!((staged.stage.count("DELETE", "uploadId="), staged.unfinished_uploads()), (0, vec![]));

    // A server that is killed aborts its own when it is back.
    let (killed, first_part) = staged.kill_during_upload().await;
    staged.cluster.node(killed).start();
    wait_until("the killed server's upload to be aborted", || !first_part.exists());
    staged.cluster.wait_green();
    staged.cluster.cli("lake sync blobs --timeout 90s").ok();

    // If it never is, another one does. Without the first digit of its time, the note is decades old.
    let (killed, first_part) = staged.kill_during_upload().await;
    staged.misbehave(|request, minio| match request.is("GET", "/uploads/") {
        true => String::from_utf8(request.forward(minio)).unwrap().replace(r#"_ms":1"#, r#"_ms": "#).into(),
        false => request.forward(minio),
    });
    staged.cluster.define(3).start();
    wait_until("the lost server's upload to be aborted", || !first_part.exists());
    staged.behave();
    staged.cluster.node(killed).start();

    // An upload that fails is aborted by the process that goes on.
    staged.cluster.wait_green();
    staged.cluster.cli("lake sync blobs --timeout 90s").ok();
    staged.answer_some("PUT", "partNumber=2", 400, "");
    staged.begin_upload().await;
    staged.behave();
    staged.cluster.cli("lake sync blobs --timeout 90s").ok();
    wait_until("nothing to be left", || staged.unfinished_uploads().is_empty() && staged.stored("uploads").is_empty());
}
