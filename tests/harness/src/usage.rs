//! What a process uses, from `/proc`, and how repeated figures are shown.

use std::time::Duration;

use crate::wait_within;

fn read(pid: u32, file: &str) -> String {
    std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap()
}

/// `VmHWM` is the peak of resident memory. In `Pss`, processes split the pages that they share.
pub fn mebibytes(pid: u32, field: &str) -> f64 {
    let status = read(pid, "status") + &read(pid, "smaps_rollup");
    status.split(field).nth(1).unwrap().split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
}

pub fn cpu_seconds(pid: u32) -> f64 {
    read(pid, "stat").split(' ').skip(13).take(2).map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>() / 100.0
}

/// For work on gigabytes, which can take minutes.
#[track_caller]
pub fn wait_long(what: &str, mut holds: impl FnMut() -> bool) {
    wait_within(Duration::from_secs(600), what, || holds().then_some(()));
}

/// A bulk load leaves compactions behind, and pages to write.
pub fn wait_until_quiet(pids: &[u32]) {
    let used = || pids.iter().copied().map(cpu_seconds).sum::<f64>();
    rustix::fs::sync();
    wait_long("the servers to go quiet", || {
        let before = used();
        std::thread::sleep(Duration::from_millis(400));
        used() - before < 0.06
    });
}

pub struct Spread {
    pub median: f64,
    least: f64,
    most: f64,
}

impl FromIterator<f64> for Spread {
    fn from_iter<T: IntoIterator<Item = f64>>(figures: T) -> Self {
        let mut figures = Vec::from_iter(figures);
        figures.sort_by(f64::total_cmp);
        Self { median: figures[figures.len() / 2], least: figures[0], most: figures[figures.len() - 1] }
    }
}

impl std::fmt::Display for Spread {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let (Self { median, least, most }, digits) = (self, f.precision().unwrap_or(0));
        write!(f, "{median:.digits$} ({least:.digits$} to {most:.digits$})")
    }
}
