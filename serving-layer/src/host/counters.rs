//! What is counted and timed as requests pass.

use std::time::{Duration, Instant};

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

pub(crate) type Labels = Vec<(&'static str, String)>;

pub(crate) struct Counters {
    pub(crate) accepted: Family<Labels, Counter>,
    pub(crate) rejected: Family<Labels, Counter>,
    pub(crate) requests: Family<Labels, Counter>,
    pub(crate) latency: Family<Labels, Histogram>,
    pub(crate) statements: Family<Labels, Histogram>,
    /// The members of `statements`, by transport, so that a query looks nothing up.
    timers: [Histogram; 2],
    pub(crate) backlog_refusals: Counter,
}

#[derive(Clone, Copy)]
pub(crate) enum Transport {
    Http,
    Postgres,
}

/// Records a statement's time when it is dropped, so that one which is cancelled counts too.
pub(crate) struct Timer(Histogram, Instant);

impl Drop for Timer {
    fn drop(&mut self) {
        self.0.observe(self.1.elapsed().as_secs_f64());
    }
}

fn latencies() -> Family<Labels, Histogram> {
    Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.00025, 4.0, 10)))
}

impl Default for Counters {
    fn default() -> Self {
        let statements = latencies();
        Self {
            accepted: Family::default(),
            rejected: Family::default(),
            requests: Family::default(),
            latency: latencies(),
            timers: ["http", "postgres"]
                .map(|name| statements.get_or_create(&label("transport", name)).clone()),
            statements,
            backlog_refusals: Counter::default(),
        }
    }
}

impl Counters {
    pub(crate) fn count_events(&self, stream: &str, accepted: u64, rejected: u64) {
        let labels = label("stream", stream);
        self.accepted.get_or_create(&labels).inc_by(accepted);
        self.rejected.get_or_create(&labels).inc_by(rejected);
    }

    pub(crate) fn time_statement(&self, transport: Transport) -> Timer {
        Timer(self.timers[transport as usize].clone(), Instant::now())
    }

    pub(crate) fn count_backlog_refusal(&self) {
        self.backlog_refusals.inc();
    }

    /// `route` is a pattern, not a path, so that clients cannot add labels without end.
    pub(crate) fn count_request(&self, route: &str, status: u16, took: Duration) {
        let mut labels = label("route", route);
        self.latency.get_or_create(&labels).observe(took.as_secs_f64());
        labels.push(("status", status.to_string()));
        self.requests.get_or_create(&labels).inc();
    }
}

/// The encoder writes label values as they are, and a quoted name may hold anything.
pub(crate) fn label(name: &'static str, value: &str) -> Labels {
    vec![(name, value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))]
}
