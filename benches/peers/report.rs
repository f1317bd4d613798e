//! Prints each figure as it comes, and at the end how they stand against the targets.

use std::collections::HashMap;

use crate::load::{Sample, Shape, Verb};
use crate::scenarios::Table;
use crate::system::{BUDGET_MEBIBYTES, Name};
use crate::usage::Spread;

#[derive(Clone, Copy)]
struct Medians {
    rate: f64,
    cpu: f64,
    p99: f64,
}

#[derive(Default)]
pub struct Report {
    runs: HashMap<(Table, Name, Verb, Shape), Medians>,
    peak_memory: HashMap<(Table, Name), f64>,
    figures: HashMap<(Name, &'static str), f64>,
}

pub const HEADER: &str =
    "| Keys | Replicas | System | Work | Thousand keys a second | Server CPU a key, µs | p50, ms | p99, ms |";

impl Report {
    pub fn note_samples(&mut self, table: Table, name: Name, verb: Verb, shape: Shape, samples: Vec<Sample>) {
        let spread = |figure: fn(&Sample) -> f64| samples.iter().map(figure).collect::<Spread>();
        let (rate, cpu) = (spread(|s| s.keys_per_second / 1e3), spread(|s| s.cpu_microseconds_per_key));
        let (p50, p99) = (spread(|s| s.p50_milliseconds), spread(|s| s.p99_milliseconds));
        let Table { million_keys, replicas } = table;
        println!(
            "| {million_keys}M | {replicas} | {name:?} | {verb:?} {shape:?} | {rate} | {cpu:.2} | {p50:.2} | {p99:.2} |"
        );
        self.runs
            .insert((table, name, verb, shape), Medians { rate: rate.median * 1e3, cpu: cpu.median, p99: p99.median });
    }

    pub fn note_peak_memory(&mut self, table: Table, name: Name, mebibytes: f64) {
        let Table { million_keys, replicas } = table;
        println!(
            "| {million_keys}M | {replicas} | {name:?} | Rows checked; a server's peak memory was {mebibytes:.0} MiB |"
        );
        self.peak_memory.insert((table, name), mebibytes);
    }

    pub fn note_figure(&mut self, name: Name, what: &'static str, figures: Vec<f64>) {
        let spread = Spread::from_iter(figures);
        println!("| {name:?} | {what} | {spread:.3} |");
        self.figures.insert((name, what), spread.median);
    }

    pub fn peak_of_fluss(&self, table: Table, verb: Verb) -> Option<f64> {
        self.runs.get(&(table, Name::Fluss, verb, Shape::Uniform)).map(|run| run.rate)
    }

    /// Those whose two sides were both measured.
    pub fn print_targets(&self) {
        use {Name::*, Shape::*, Verb::*};
        println!("\n| Measure | Ratio | Target | |\n|---|---|---|---|");
        let row = |what: String, ours: Option<f64>, theirs: Option<f64>, target: std::ops::RangeInclusive<f64>| {
            let Some(ratio) = ours.zip(theirs).map(|(ours, theirs)| ours / theirs) else { return };
            let bound = if *target.start() > 0.0 {
                format!("at least {}", target.start())
            } else {
                format!("at most {}", target.end())
            };
            println!("| {what} | {ratio:.3} | {bound} | {} |", if target.contains(&ratio) { "met" } else { "MISSED" });
        };
        let (at_least, at_most) = (|least| least..=f64::MAX, |most| 0.0..=most);
        let [small, replicated, large] =
            [(1, 1), (1, 3), (10, 1)].map(|(million_keys, replicas)| Table { million_keys, replicas });
        let run = |table, name, verb, shape| self.runs.get(&(table, name, verb, shape)).copied();
        let rate = |table, name, verb, shape| run(table, name, verb, shape).map(|run| run.rate);
        for verb in [Upsert, Lookup] {
            for table in [small, replicated, large] {
                let on = format!("{}M keys x{}", table.million_keys, table.replicas);
                let [ours, theirs] =
                    [Interval, Fluss].map(|name| run(table, name, verb, Uniform).map(|run| 1.0 / run.cpu));
                row(format!("{verb:?}s for each CPU-second against Fluss, {on}"), ours, theirs, at_least(3.0));
                let [ours, theirs] = [Interval, Fluss].map(|name| run(table, name, verb, Paced).map(|run| run.p99));
                row(format!("{verb:?} p99 at half of Fluss's peak, {on}"), ours, theirs, at_most(0.5));
            }
            let batches = if verb == Upsert { 2.0 } else { 1.5 };
            for (peer, shape, target) in [(Kvrocks, Uniform, batches), (Kvrocks, Single, 1.0), (RocksDB, Uniform, 0.7)]
            {
                let [ours, theirs] = [Interval, peer].map(|name| rate(small, name, verb, shape));
                row(format!("{verb:?}s against {peer:?}, {shape:?}"), ours, theirs, at_least(target));
            }
        }
        let upserts = |table, name| rate(table, name, Upsert, Uniform);
        row(
            "Upserts with always against interval".into(),
            upserts(small, Always),
            upserts(small, Interval),
            at_least(0.85),
        );
        row(
            "Upserts with ten times the keys".into(),
            upserts(large, Interval),
            upserts(small, Interval),
            at_least(0.6),
        );
        let peak = self.peak_memory.get(&(large, Interval)).copied();
        row("Peak memory against the budget, 10M keys".into(), peak, Some(BUDGET_MEBIBYTES as f64), at_most(1.0));
        for (what, most) in
            [("Start to first write, s", 0.1), ("Idle memory, MiB", 0.1), ("Write pause at SIGTERM, s", 0.05)]
        {
            let [ours, theirs] = [Interval, Fluss].map(|name| self.figures.get(&(name, what)).copied());
            row(format!("{what}, against Fluss"), ours, theirs, at_most(most));
        }
    }
}
