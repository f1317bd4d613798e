//! Steady load. The systems all run, and take turns to be measured, so that a slow minute of the machine hits them alike.

use std::time::Duration;

use crate::REPEATS;
use crate::load::{self, Shape, Verb};
use crate::report::{Report, Work};
use crate::system::{Name, Pages, Setup, System};
use crate::usage::{mebibytes, wait_until_quiet};

pub fn run(report: &mut Report, setup: Setup, names: &[Name], verbs: &[Verb], shapes: &[Shape]) {
    let systems = names.iter().map(|name| (*name, System::start(*name, setup)));
    run_on(report, setup, systems, verbs, shapes);
}

pub fn run_on(
    report: &mut Report,
    setup: Setup,
    systems: impl Iterator<Item = (Name, System)>,
    verbs: &[Verb],
    shapes: &[Shape],
) {
    let prepare = |(name, system): (Name, System)| {
        let rows = setup.rows();
        load::fill(&system.door(), &rows);
        if setup.pages == Pages::Unused {
            load::check(&system.door(), &rows);
        }
        wait_until_quiet(&system.pids());
        (name, system, rows)
    };
    let systems = Vec::from_iter(systems.map(prepare));
    let all = verbs.iter().flat_map(|verb| shapes.iter().map(|shape| (*verb, *shape)));
    for (verb, shape) in all.filter(|(verb, shape)| *verb != Verb::Mixed || *shape == Shape::Uniform) {
        let peak = report.medians(Work::Steady(setup, verb, Shape::Uniform), Name::Fluss);
        let rate = peak.filter(|_| shape == Shape::Paced).map(|peak| peak.rate / 2.0);
        let takes_part = |name: Name| match shape {
            Shape::Uniform => true,
            Shape::Skewed => name != Name::Interval,
            Shape::Single => name != Name::RocksDB,
            Shape::Paced => matches!(name, Name::Fluss | Name::Always) && rate.is_some(),
        };
        let mut entrants =
            Vec::from_iter(systems.iter().filter(|(name, ..)| takes_part(*name)).map(|s| (s, Vec::new())));
        // Long enough for flushes and compactions to take their share.
        let is_long = (verb, shape) == (Verb::Upsert, Shape::Uniform);
        let seconds = if is_long { 5 } else { 2 };
        // The first round is for the JVM's compiler and for the caches.
        for round in 0..=if is_long { setup.long_turns } else { REPEATS } {
            for ((name, system, rows), samples) in &mut entrants {
                let compiles = (round, *name) == (0, Name::Fluss)
                    && verb != Verb::Mixed
                    && matches!(shape, Shape::Uniform | Shape::Single);
                let time = Duration::from_secs(if compiles { 10 } else { seconds });
                let sample = system.with_pages(setup.pages, || load::measure(system, rows, verb, shape, rate, time));
                samples.extend((round > 0).then_some(sample));
            }
        }
        for ((name, ..), samples) in entrants {
            report.note_samples(Work::Steady(setup, verb, shape), *name, samples);
        }
    }
    for (name, system, rows) in &systems {
        system.with_pages(Pages::Cached, || load::check(&system.door(), rows));
        if *name != Name::RocksDB {
            let peaks = system.pids().into_iter().take(setup.replicas).map(|pid| mebibytes(pid, "VmHWM"));
            println!("| {} | {name:?} | Rows checked; peak memory {:.0} MiB |", setup.label, peaks.fold(0.0, f64::max));
        }
    }
}
