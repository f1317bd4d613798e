//! Prints each figure as it comes, and at the end how they stand against the targets.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use crate::load::{Sample, Shape, Verb};
use crate::system::{Name, Setup};
use crate::usage::Spread;
use crate::{changelog, uncached, uploads};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Work {
    Steady(Setup, Verb, Shape),
    FirstReads,
    /// Through that door.
    Following(&'static str),
    /// With whether the changes are only in remote storage.
    CatchingUp(Setup, bool),
}

impl std::fmt::Display for Work {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Steady(setup, verb, shape) => write!(f, "{}: {verb:?} {shape:?}", setup.label),
            Self::FirstReads => write!(f, "First reads"),
            Self::Following(door) => write!(f, "Changes through {door}"),
            Self::CatchingUp(setup, is_remote) => {
                write!(
                    f,
                    "{}: catching up from {}",
                    setup.label,
                    if *is_remote { "remote storage" } else { "the disk" }
                )
            }
        }
    }
}

#[derive(Clone, Copy)]
pub struct Medians {
    pub rate: f64,
    pub cpu: f64,
}

#[derive(Default)]
pub struct Report {
    runs: HashMap<(Work, Name), Medians>,
    figures: HashMap<(Name, &'static str), f64>,
}

pub const HEADER: &str = "| Work | System | Thousand keys a second | Server CPU a key, µs | p50, ms | p99, ms |";

impl Report {
    pub fn note_samples(&mut self, work: Work, name: Name, samples: Vec<Sample>) {
        let spread = |figure: fn(&Sample) -> f64| samples.iter().map(figure).collect::<Spread>();
        let (rate, cpu) = (spread(|s| s.keys_per_second / 1e3), spread(|s| s.cpu_microseconds_per_key));
        let (p50, p99) = (spread(|s| s.p50_milliseconds), spread(|s| s.p99_milliseconds));
        let latencies = if p50.median.is_nan() { "|".into() } else { format!("{p50:.2} | {p99:.2}") };
        println!("| {work} | {name:?} | {rate} | {cpu:.2} | {latencies} |");
        self.runs.insert((work, name), Medians { rate: rate.median * 1e3, cpu: cpu.median });
    }

    pub fn note_figure(&mut self, name: Name, what: &'static str, figures: Vec<f64>) {
        let spread = Spread::from_iter(figures);
        println!("| {name:?} | {what} | {spread:.3} |");
        self.figures.insert((name, what), spread.median);
    }

    pub fn medians(&self, work: Work, name: Name) -> Option<Medians> {
        self.runs.get(&(work, name)).copied()
    }

    /// Those that were measured, all with tabletd's defaults.
    pub fn print_targets(&self) {
        use {Name::*, Shape::*, Verb::*, Work::*};
        println!("\n| Measure | Result | Target | |\n|---|---|---|---|");
        let row = |what: String, result: Option<f64>, target: RangeInclusive<f64>| {
            let Some(result) = result else { return };
            let bound = match *target.start() > 0.0 {
                true => format!("at least {}", target.start()),
                false => format!("at most {}", target.end()),
            };
            println!(
                "| {what} | {result:.2} | {bound} | {} |",
                if target.contains(&result) { "met" } else { "MISSED" }
            );
        };
        let (at_least, at_most) = (|least| least..=f64::MAX, |most| 0.0..=most);
        let ratio = |a: Option<f64>, b: Option<f64>| Some(a? / b?);
        let (cpu, rate) =
            (|work, name| Some(self.medians(work, name)?.cpu), |work, name| Some(self.medians(work, name)?.rate));
        for (work, peer, lead) in [
            (Steady(Setup::CACHED, Upsert, Uniform), Fluss, 4.0),
            (Steady(Setup::CACHED, Lookup, Uniform), Fluss, 8.0),
            (Steady(Setup::LARGE, Upsert, Uniform), Fluss, 3.0),
            (Steady(Setup::LARGE, Lookup, Uniform), Fluss, 3.0),
            (Steady(Setup::REPLICATED, Upsert, Uniform), Fluss, 3.0),
            (Steady(Setup::CACHED, Upsert, Single), Kvrocks, 1.0),
            (Steady(Setup::CACHED, Lookup, Single), Kvrocks, 1.3),
        ] {
            row(
                format!("{work}, lead in CPU over {peer:?}"),
                ratio(cpu(work, peer), cpu(work, Always)),
                at_least(lead),
            );
        }
        let lead = ratio(rate(FirstReads, Always), rate(FirstReads, Kvrocks));
        row(format!("{FirstReads}, lead in rate over Kvrocks"), lead, at_least(2.0));
        for work in [Lookup, Upsert].map(|verb| Steady(Setup::SLOW, verb, Uniform)) {
            row(format!("{work}, keys a second"), rate(work, Always), at_least(30_000.0));
        }
        let figure = |name, what| self.figures.get(&(name, what)).copied();
        let growth = ratio(figure(Always, uncached::BUSY_P99), figure(Always, uncached::QUIET_P99));
        row("A cached table's p99 beside a slow disk, against quiet".into(), growth, at_most(2.0));
        let size = ratio(figure(Always, changelog::SIZE), figure(Fluss, changelog::SIZE));
        row("Changelog size, against Fluss".into(), size, at_most(1.5));
        for work in uploads::WRITTEN.map(|setup| Steady(setup, Upsert, Uniform)) {
            row(format!("{work}, against no uploads"), ratio(rate(work, Always), rate(work, NoUploads)), at_least(0.9));
        }
        for setup in [Setup::FOLLOWED, Setup::FOLLOWED.on_minio()] {
            let [local, remote] = [false, true].map(|is_remote| CatchingUp(setup, is_remote));
            row(format!("{remote}, against the disk"), ratio(rate(remote, Always), rate(local, Always)), at_least(0.5));
        }
        let size = ratio(figure(Always, uploads::REMOTE_SIZE), figure(Fluss, changelog::SIZE));
        row("Remote changelog size, against Fluss".into(), size, at_most(1.0));
        row("Idle memory, MiB".into(), figure(Always, "Idle memory, MiB"), at_most(40.0));
    }
}
