//! What a node counts as it goes. No label names a table or a bucket, so their number stays bounded.

use std::time::Instant;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

/// The threshold of the alert `TabletdRequestsSlow`. Between two bounds, Prometheus can only guess at a quantile.
const SLOW_REQUEST_SECONDS: f64 = 1.0;

type Labels<const N: usize, V = &'static str> = [(&'static str, V); N];

#[derive(Clone)]
pub struct Metrics {
    pub request_seconds: Family<Labels<2>, Histogram>,
    pub request_errors: Family<Labels<3, String>, Counter>,
    pub transition_seconds: Histogram,
    pub log_bytes: Counter,
    pub log_uploads: Counter,
    pub uploaded_log_bytes: Counter,
    pub changes: Counter,
    pub keys_looked_up: Counter,
    pub scrubbed_bytes: Counter,
    pub scrub_findings: Counter,
}

fn request_bounds() -> Vec<f64> {
    let mut bounds = Vec::from_iter(exponential_buckets(0.000_25, 3.0, 12).chain([SLOW_REQUEST_SECONDS]));
    bounds.sort_by(f64::total_cmp);
    bounds
}

impl Default for Metrics {
    fn default() -> Self {
        Self {
            request_seconds: Family::new_with_constructor(|| Histogram::new(request_bounds())),
            request_errors: Family::default(),
            transition_seconds: Histogram::new(exponential_buckets(0.001, 4.0, 11)),
            log_bytes: Counter::default(),
            log_uploads: Counter::default(),
            uploaded_log_bytes: Counter::default(),
            changes: Counter::default(),
            keys_looked_up: Counter::default(),
            scrubbed_bytes: Counter::default(),
            scrub_findings: Counter::default(),
        }
    }
}

impl Metrics {
    pub fn request(&self, door: &'static str, method: &'static str, started: Instant) {
        self.request_seconds
            .get_or_create(&[("door", door), ("method", method)])
            .observe(started.elapsed().as_secs_f64());
    }

    /// A whole request has failed, or one bucket of it.
    pub fn error(&self, door: &str, method: &str, code: String) {
        let labels = [("door", door.into()), ("method", method.into()), ("code", code)];
        self.request_errors.get_or_create(&labels).inc();
    }
}
