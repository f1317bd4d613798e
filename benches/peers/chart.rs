//! Draws the CPU for each key beside Fluss's, for `docs/performance.svg`.

use std::fmt::Write;

use crate::load::{Shape, Verb};
use crate::report::{Report, Work};
use crate::system::{Name, Setup};

const PATH: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/performance.svg");
const BARS: [(Name, &str, &str); 2] = [(Name::Always, "tabletd", "#1f6fb2"), (Name::Fluss, "Fluss", "#a9b0b8")];

/// Only after a run that has all of its figures.
pub fn write(report: &Report) -> Option<()> {
    let mut works = Vec::new();
    for setup in [Setup::CACHED, Setup::LARGE, Setup::REPLICATED] {
        for (verb, word) in [(Verb::Upsert, "upserts"), (Verb::Lookup, "lookups")] {
            let cpu = |name| Some(report.medians(Work::Steady(setup, verb, Shape::Uniform), name)?.cpu);
            works.push((format!("{}: {word}", setup.label), [cpu(BARS[0].0)?, cpu(BARS[1].0)?]));
        }
    }
    let (longest, height) = (works.iter().flat_map(|(_, cpus)| *cpus).fold(0.0, f64::max), 44 * works.len() + 48);
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='720' height='{height}' font-family='sans-serif' font-size='13'>\n\
         <rect width='720' height='{height}' fill='white'/>\n\
         <text x='12' y='24' font-weight='bold'>Server CPU for each key, in µs. Less is better.</text>\n"
    );
    for ((label, cpus), top) in works.iter().zip((44..).step_by(44)) {
        writeln!(svg, "<text x='12' y='{}'>{label}</text>", top + 21).ok()?;
        for ((cpu, (_, name, colour)), top) in cpus.iter().zip(BARS).zip([top, top + 17]) {
            let width = (cpu / longest * 400.0).round();
            writeln!(svg, "<rect x='220' y='{top}' width='{width}' height='15' fill='{colour}'/>").ok()?;
            writeln!(svg, "<text x='{}' y='{}'>{cpu:.1} {name}</text>", width + 226.0, top + 12).ok()?;
        }
    }
    std::fs::write(PATH, svg + "</svg>\n").unwrap();
    println!("\nThe chart is in {PATH}");
    Some(())
}
