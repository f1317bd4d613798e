//! What the log in remote storage costs and saves, in a folder and on MinIO.

use std::process::Command;
use std::time::Duration;

use crate::load::{self, Shape, Verb};
use crate::report::{Report, Work};
use crate::system::{Name, Setup, System};
use crate::usage::{wait_long, wait_until_quiet};
use crate::{changelog, throughput};

pub const REMOTE_SIZE: &str = "The same in remote storage, MB";
pub const PEAK_LOG: &str = "Most local log while ten times its bound is written, against the bound";
/// A gap of a tenth is within the noise of five turns.
const NOISE: Setup = Setup { label: "1M keys, to a folder", long_turns: 11, ..Setup::CACHED };
const TEXT: Setup = Setup { label: "1M keys that compress, to a folder", compresses: true, ..NOISE };
const MINIO_APART: Setup = Setup { label: "1M keys, MinIO on a core of its own", ..NOISE.on_minio() };
pub const WRITTEN: [Setup; 4] = [NOISE, TEXT, NOISE.on_minio(), MINIO_APART];
const ENTRANTS: [Name; 2] = [Name::NoUploads, Name::Always];
/// Two segments of 64 MiB.
const BOUND_OF_A_BUCKET: u64 = 128 << 20;

pub fn cost(report: &mut Report) {
    for setup in WRITTEN.into_iter().filter(|setup| *setup != MINIO_APART) {
        throughput::run(report, setup, &ENTRANTS, &[Verb::Upsert], &[Shape::Uniform]);
    }
    with_minio_apart(report);
}

pub fn remote_log(report: &mut Report) {
    for setup in [Setup::FOLLOWED, Setup::FOLLOWED.on_minio()] {
        catch_up(report, setup);
    }
    local_disk(report);
}

/// As with a real object store, whose checksums take none of the server's CPU. MinIO gets the first core, and all else the rest.
fn with_minio_apart(report: &mut Report) {
    let pin = |pid: u32, cores: String| {
        let pinned =
            Command::new("taskset").args(["--all-tasks", "--pid", "--cpu-list", &cores, &pid.to_string()]).output();
        assert!(pinned.unwrap().status.success(), "process {pid} cannot be kept on the cores {cores}");
    };
    let (own_pid, last_core) = (std::process::id(), crate::cores() - 1);
    pin(own_pid, format!("1-{last_core}"));
    let systems = ENTRANTS.into_iter().map(|name| (name, System::start(name, MINIO_APART)));
    let systems = systems.inspect(|(_, system)| pin(system.minio.as_ref().unwrap().pid(), "0".into()));
    throughput::run_on(report, MINIO_APART, systems, &[Verb::Upsert], &[Shape::Uniform]);
    pin(own_pid, format!("0-{last_core}"));
}

/// The same changes, while the server has them and once only remote storage does.
fn catch_up(report: &mut Report, setup: Setup) {
    let (system, rows) = (System::start(Name::Always, setup), setup.rows());
    let read = |report: &mut Report, is_remote| {
        wait_until_quiet(&system.pids());
        report.note_samples(Work::CatchingUp(setup, is_remote), Name::Always, changelog::fetch_often(&system, &rows));
    };
    load::fill(&system.door(), &rows);
    read(report, false);
    system.cluster().cli("table alter bench --option table.log.local-ttl=1s").ok();
    wait_long("the local log to go", || system.log_bytes() < 10_000);
    read(report, true);
    if !setup.is_on_minio {
        report.note_figure(Name::Always, REMOTE_SIZE, vec![system.remote_log_bytes() as f64 / 1e6]);
    }
}

fn local_disk(report: &mut Report) {
    let (system, rows) = (System::start(Name::Always, Setup::CACHED), Setup::CACHED.rows());
    let bound = BOUND_OF_A_BUCKET * rows.buckets.len() as u64;
    // One for each multiple of the bound.
    let mut peaks = [0; 10];
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            while system.remote_log_bytes() < bound * 10 {
                load::fill(&system.door(), &rows);
            }
        });
        while !writer.is_finished() {
            let peak = &mut peaks[(system.remote_log_bytes() / bound).min(9) as usize];
            *peak = system.log_bytes().max(*peak);
            std::thread::sleep(Duration::from_millis(50));
        }
    });
    load::check(&system.door(), &rows);
    println!("| Always | Most local log in each tenth of the load, MiB | {:?} |", peaks.map(|peak| peak >> 20));
    report.note_figure(Name::Always, PEAK_LOG, vec![peaks.into_iter().max().unwrap() as f64 / bound as f64]);
}
