//! Starts real nodes on loopback, and breaks them.

mod cluster;
pub mod crowd;
mod http;
mod mirror;
mod network;
mod node;
mod s3;
pub mod usage;
mod workload;

use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use tokio::sync::{Semaphore, SemaphorePermit};

pub use cluster::{C1, C2, C3, Cluster};
pub use http::{HttpRequest, HttpStage, http_reply};
pub use mirror::Mirror;
pub use network::{CLIENT, Link};
pub use node::{Node, Outcome, binary};
pub use s3::{MINIO, Minio, S3, S3_DOMAIN};
pub use workload::{KEYS, Workload, add, check_table, number, refusal_of_add, total};

pub use tabletd_client::proto;

/// Only so that a broken test ends. Nothing is expected to take this long.
pub const PATIENCE: Duration = Duration::from_secs(90);
const LOOK_INTERVAL: Duration = Duration::from_millis(40);

#[track_caller]
pub fn wait_for<T>(what: &str, look: impl FnMut() -> Option<T>) -> T {
    wait_within(PATIENCE, what, look)
}

#[track_caller]
pub fn wait_within<T>(patience: Duration, what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + patience;
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(Instant::now() < deadline, "timed out waiting for {what}");
        std::thread::sleep(LOOK_INTERVAL);
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// Repeats a call for as long as its error is retriable, so that a slow machine fails no test.
pub async fn persist<T>(call: impl AsyncFn() -> tabletd_client::Result<T>) -> tabletd_client::Result<T> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match call().await {
            Err(error) if error.code.is_retriable() && Instant::now() < deadline => {}
            outcome => return outcome,
        }
        tokio::time::sleep(LOOK_INTERVAL).await;
    }
}

/// Taken by the tests that keep a core busy. All of them at once would slow their servers past real deadlines.
pub fn heavy_turn() -> SemaphorePermit<'static> {
    static TURNS: Semaphore = Semaphore::const_new(2);
    futures::executor::block_on(TURNS.acquire()).unwrap()
}

/// A command that also finds the tools which `make test` installs.
pub fn tool(name: &str) -> Command {
    let home = || PathBuf::from(std::env::var("HOME").unwrap()).join(".cache");
    let cache = std::env::var("XDG_CACHE_HOME").map_or_else(|_| home(), PathBuf::from).join("tabletd");
    let mut command = Command::new(name);
    command.env("PATH", format!("{0}/venv/bin:{0}/tools/bin:{1}", cache.display(), std::env::var("PATH").unwrap()));
    command
}

/// The files under `dir` whose names end so, sorted.
pub fn files(dir: &Path, suffix: &str) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for path in std::fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path()) {
        if path.is_dir() {
            found.extend(files(&path, suffix));
        } else if path.to_string_lossy().ends_with(suffix) {
            found.push(path);
        }
    }
    found.sort();
    found
}

pub fn http_get(address: &str, path: &str) -> Option<String> {
    let (mut stream, mut reply) = (std::net::TcpStream::connect(address).ok()?, String::new());
    stream.write_all(format!("GET {path} HTTP/1.0\r\nhost: {address}\r\n\r\n").as_bytes()).ok()?;
    stream.read_to_string(&mut reply).ok().map(|_| reply)
}

pub fn flip_bit(path: &Path, position: usize) {
    let mut bytes = std::fs::read(path).unwrap();
    bytes[position] ^= 1;
    std::fs::write(path, bytes).unwrap();
}

/// A KV batch of schema 1 for a table whose key is one small INT. With a sequence, it is writer 7's.
pub fn kv_batch(records: &[(u8, &[u8])], sequence: Option<i32>) -> bytes::Bytes {
    let writer = sequence.map_or(vec![0xff; 12], |n| [&7i64.to_le_bytes()[..], &n.to_le_bytes()].concat());
    let record =
        |(id, row): &(u8, &[u8])| [&(17 + row.len() as u32).to_le_bytes()[..], &[16], &stored_key(*id), row].concat();
    let checked = [
        &[1, 0, 0][..],
        &writer,
        &(records.len() as u32).to_le_bytes(),
        &Vec::from_iter(records.iter().flat_map(record)),
    ]
    .concat();
    [&(checked.len() as u32 + 5).to_le_bytes()[..], &[0], &crc_fast::crc32_iscsi(&checked).to_le_bytes(), &checked]
        .concat()
        .into()
}

pub fn stored_key(id: u8) -> Vec<u8> {
    [[0; 8], u64::from(id).to_le_bytes()].concat()
}

/// The name of the partition of some days ago.
pub fn days_ago(days: i64) -> String {
    (jiff::Timestamp::now() - jiff::SignedDuration::from_hours(24 * days)).strftime("%Y%m%d").to_string()
}

/// The flags of a table, keyed by `id` and `day`, whose old days are in the lake.
pub const HISTORICAL: &str = "--key id,day --partition-by day --option table.auto-partition.enabled=true \
    --option table.datalake.enabled=true --option table.datalake.historical-partition.enabled=true";
