//! One replica and its disk.

use std::fs;
use std::time::Duration;

use tabletd::{ChangesFrom, ErrorCode, Op, Value};

use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_torn_tail_and_lost_side_files_lose_nothing_acknowledged() {
    let mut cluster = Cluster::dev(&["log.segment-size=1KiB"]);
    let workload = Workload::start(&cluster.create_sums("").await);
    for tail in [vec![0; 4096], vec![90, 0, 0, 0, 1, 2, 3, 4, 1, 0, 1]] {
        workload.progress();
        let data = cluster.node(1).kill().data();
        let last = files(&data, ".segment").pop().unwrap();
        fs::write(&last, [fs::read(&last).unwrap(), tail].concat()).unwrap();
        files(&data, ".index").iter().for_each(|index| fs::remove_file(index).unwrap());
        fs::write(files(&data, ".summary").pop().unwrap(), "").unwrap();
        cluster.node(1).start();
    }
    workload.finish(&cluster).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_power_cut_loses_nothing_acknowledged() {
    let mut cluster = Cluster::dev(&["log.segment-size=8KiB"]);
    let workload = Workload::start(&cluster.create_sums("--buckets 2").await);
    for _ in 0..4 {
        workload.progress();
        cluster.node(1).lose_unsynced_bytes().start();
    }
    workload.finish(&cluster).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_only_replica_keeps_its_damaged_log_and_says_why_it_is_down() {
    let mut cluster = Cluster::dev(&[]);
    let table = cluster.create_sums("").await;
    for _ in 0..3 {
        add(&table, 1, 1).await.unwrap();
    }
    let segment = files(&cluster.node(1).kill().data(), ".segment").remove(0);
    flip_bit(&segment, 65);
    let damaged = fs::read(&segment).unwrap();
    cluster.node(1).start();
    cluster.wait_for_reason("has a damaged log");
    cluster.cli("get sums id=1 --timeout 1s").fails_with("tabletd status");
    cluster.create("other", "id INT", "--key id");
    cluster.cli(r#"put other {"id":1}"#).ok();
    assert_eq!(fs::read(&segment).unwrap(), damaged);
}

#[tokio::test(flavor = "multi_thread")]
async fn damaged_rows_are_never_served_and_are_rebuilt_from_the_log() {
    let mut cluster = Cluster::dev(&["replica.offline-retry=100ms"]);
    let rounds = Workload::start(&cluster.create_sums("").await).stop().await;
    let buckets = cluster.node(1).terminate().data().join("server-1");
    flip_bit(&files(&buckets, ".sst")[0], 40);
    cluster.node(1).start();
    assert_eq!(total(&cluster.table("sums").await, 0).await.unwrap(), rounds);
    assert_eq!(cluster.check().await.len(), KEYS as usize);
    assert!(cluster.node(1).output().contains("Corruption"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restart_does_not_read_sealed_segments() {
    let mut cluster = Cluster::dev(&["log.segment-size=1KiB"]);
    cluster.create("t", "id INT, text STRING", "--key id --option table.log.tiered.local-segments=1000");
    let (mut writer, text) = (cluster.table("t").await.writer(), Value::from("x".repeat(1024)));
    for id in 0..203 {
        writer.upsert(&[id.into(), text.clone()]).await.unwrap();
        writer.flush().await.unwrap();
        if id == 200 {
            cluster.node(1).terminate().start();
        }
    }
    // Reading any of them would now be found out.
    let segments = files(&cluster.node(1).kill().data(), ".segment");
    segments[..200].iter().for_each(|segment| flip_bit(segment, 80));
    cluster.node(1).start();
    assert_eq!((segments.len(), cluster.cli("scan t --count").json()), (203, 203.into()));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_log_may_end_with_writes_that_changed_nothing() {
    let mut cluster = Cluster::dev(&[]);
    cluster.create("t", "id INT", "--key id");
    let mut writer = cluster.table("t").await.writer();
    writer.upsert(&[1.into()]).await.unwrap();
    for _ in 0..3 {
        writer.send().await.unwrap();
        writer.delete(&[9.into()]).await.unwrap();
    }
    writer.flush().await.unwrap();
    cluster.node(1).kill().start();
    assert_eq!(cluster.cli("changes t").ok().lines().len(), 1);
    writer.upsert(&[2.into()]).await.unwrap();
    writer.flush().await.unwrap();
    assert_eq!(
        Vec::from_iter(cluster.cli("changes t").ok().lines().iter().map(|change| change["offset"].clone())),
        [0, 4]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lookup_is_never_older_than_the_change_just_seen() {
    let cluster = Cluster::dev(&[]);
    let table = cluster.create_sums("--buckets 2").await;
    let mut from = ChangesFrom::default();
    from.follow = true;
    let (mut changes, workload) = (table.changes(from).await.unwrap(), Workload::start(&table));
    for _ in 0..150 {
        let last = changes.next_batch().await.unwrap().unwrap().pop().unwrap();
        let [Value::Int(id), Value::Int(seen)] = last.row[..] else { panic!("{last:?}") };
        assert!(last.op != Op::UpdateBefore && total(&table, id as i32).await.unwrap() >= seen);
    }
    workload.finish(&cluster).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_disk_refuses_writes_and_recovers_by_itself() {
    // A small file system of its own, in a namespace that outlives restarts of the server.
    let mut cluster = Cluster::empty(false, &["disk.min-free=8MiB", "snapshot.interval=300ms"]).with_nodes(1, 0);
    let data = cluster.define(1).data();
    fs::create_dir_all(&data).unwrap();
    let script = "mount -t tmpfs -o size=160m disk \"$0\" && echo mounted && exec cat";
    let mut holder = tool("unshare")
        .args(["-Urm", "sh", "-c", script])
        .arg(&data)
        .stdin(std::process::Stdio::piped())
        .stdout(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    std::io::Read::read_exact(holder.stdout.as_mut().unwrap(), &mut [0; 8]).expect("user namespaces are needed");
    let filler = std::path::PathBuf::from(format!("/proc/{}/root{}/.filler", holder.id(), data.display()));
    cluster.node(1).wrapper =
        ["nsenter", "-U", "-m", "--preserve-credentials", "-t", &holder.id().to_string()].map(String::from).into();
    cluster.node(1).start();

    cluster.create("doomed", "id INT", "--key id --replicas 1");
    let table = cluster.create_sums("--replicas 1").await;
    let impatient = cluster.impatient("sums", Duration::from_secs(2)).await;
    let workload = Workload::start(&table);
    // Again and again, so that appends, flushes and checkpoints meet a disk with nothing left.
    let fill = || {
        let mut file = fs::File::options().create(true).append(true).open(&filler).unwrap();
        while std::io::Write::write_all(&mut file, &[1; 1 << 16]).is_ok() {}
    };
    wait_until("the server to notice", || (fill(), cluster.nodes[&1].metric("disk_free_bytes") < 8 << 20).1);
    assert_eq!(refusal_of_add(&impatient).await, ErrorCode::DiskFull);
    assert!(total(&table, 0).await.unwrap() > 0);
    cluster.wait_for_reason("the leader's disk is full: server 1");
    let status = cluster.cli("status").lines().remove(0);
    assert!(status["status"] == "RED" && status["servers"][0]["refusing_leader_replicas"] == 2, "{status}");
    fs::remove_file(&filler).unwrap();
    workload.progress();

    wait_until("the reserve to be back", || filler.with_file_name("reserve").exists());
    cluster.node(1).kill();
    fill();
    cluster.node(1).start();
    assert!(total(&table, 0).await.unwrap() > 0);
    cluster.cli("table drop doomed").ok();
    wait_until("the drop", || fs::read_dir(filler.with_file_name("buckets")).unwrap().count() == 1);
    fs::remove_file(&filler).unwrap();
    workload.finish(&cluster).await;
    holder.kill().and_then(|()| holder.wait()).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn flushes_that_fail_do_not_hold_up_a_shutdown() {
    let mut cluster = Cluster::dev(&[]);
    let mut writer = cluster.create_sums("--buckets 80").await.writer();
    for id in 0..1000 {
        writer.upsert(&[id.into(), 1.into()]).await.unwrap();
    }
    writer.flush().await.unwrap();
    let full = cluster.node(1).home.join("full");
    fs::write(&full, ".sst").unwrap();
    assert!(cluster.node(1).terminate().output().contains("No space left"));
    fs::remove_file(full).unwrap();
    cluster.node(1).start();
    assert_eq!(cluster.check().await, Vec::from_iter((0..1000).map(|id| vec![Value::from(id), 1.into()])));
}

#[tokio::test(flavor = "multi_thread")]
async fn running_out_of_space_in_an_append_a_flush_or_a_checkpoint_needs_no_restart() {
    let cluster = Cluster::dev(&["snapshot.interval=200ms"]);
    let table = cluster.create_sums("").await;
    let impatient = cluster.impatient("sums", Duration::from_secs(1)).await;
    let (workload, node) = (Workload::start(&table), &cluster.nodes[&1]);
    fs::write(node.home.join("full"), ".segment").unwrap();
    assert_eq!(refusal_of_add(&impatient).await, ErrorCode::DiskFull);
    for place in ["/scratch/", ".sst"] {
        let seen = node.output().len();
        fs::write(node.home.join("full"), place).unwrap();
        let is_that_failure = |line: &str| line.contains("No space left") && line.contains(place);
        wait_until("the failure", || node.output()[seen..].lines().any(is_that_failure));
        assert!(total(&table, 0).await.unwrap() > 0);
    }
    fs::remove_file(node.home.join("full")).unwrap();
    workload.finish(&cluster).await;
}
