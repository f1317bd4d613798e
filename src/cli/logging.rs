//! Logs go to standard error. A warning or an error that keeps coming is counted instead of written.

use std::collections::HashMap;
use std::io::IsTerminal;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tracing::callsite::Identifier;
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{EnvFilter, Layer};

/// From each place in the code, in one period.
const LINES_MAX: u64 = 100;
const PERIOD: Duration = Duration::from_secs(10);

#[derive(Clone, Default)]
struct Throttle(Arc<Mutex<HashMap<Identifier, (&'static Metadata<'static>, u64)>>>);

impl<S: Subscriber> Layer<S> for Throttle {
    fn event_enabled(&self, event: &Event<'_>, _: Context<'_, S>) -> bool {
        let place = event.metadata();
        *place.level() > Level::WARN || {
            let mut counts = self.0.lock();
            let (_, count) = counts.entry(place.callsite()).or_insert((place, 0));
            *count += 1;
            *count <= LINES_MAX
        }
    }
}

impl Throttle {
    fn end_period(&self) {
        let counts = std::mem::take(&mut *self.0.lock());
        for (place, count) in counts.into_values().filter(|(_, count)| *count > LINES_MAX) {
            tracing::warn!("{} more lines like the last from {} were left out", count - LINES_MAX, place.target());
        }
    }
}

pub fn start(json: bool) {
    let filter = EnvFilter::try_from_env("TABLETD_LOG").unwrap_or_else(|_| EnvFilter::new("tabletd=info"));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_target(false).with_writer(std::io::stderr);
    let throttle = Throttle::default();
    if json {
        logs.json().flatten_event(true).finish().with(throttle.clone()).init()
    } else {
        logs.with_ansi(std::io::stderr().is_terminal()).finish().with(throttle.clone()).init()
    }
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(PERIOD);
            throttle.end_period();
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeated_error_is_counted_and_hides_no_other() {
        let (file, throttle) = (tempfile::NamedTempFile::new().unwrap(), Throttle::default());
        let logs = tracing_subscriber::fmt().with_writer(Arc::new(file.reopen().unwrap())).finish();
        tracing::subscriber::with_default(logs.with(throttle.clone()), || {
            for count in [250, 1] {
                (0..count).for_each(|_| tracing::error!("again"));
                tracing::error!("once");
                throttle.end_period();
            }
        });
        let written = std::fs::read_to_string(file.path()).unwrap();
        assert_eq!(["again", "once", "150 more lines"].map(|text| written.matches(text).count()), [101, 2, 1]);
    }
}
