//! Prometheus metrics. Counters are kept as requests pass; gauges are read from the status at each scrape.

use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use dovetail_shared_logic::{Error, Result};
use dovetail_storage::deltas::ViewState;
use dovetail_storage::jobs::{Job, JobState};
use prometheus_client::encoding::text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::Service;
use crate::jobs::JobKind;
use crate::problems::Problem;
use crate::status::{Status, StreamStatus, ViewStatus};

type Labels = Vec<(&'static str, String)>;

pub(crate) struct Metrics {
    accepted: Family<Labels, Counter>,
    rejected: Family<Labels, Counter>,
    requests: Family<Labels, Counter>,
    latency: Family<Labels, Histogram>,
    statements: Family<Labels, Histogram>,
    /// The members of `statements`, by transport, so that a query looks nothing up.
    timers: [Histogram; 2],
    backlog_refusals: Counter,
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

impl Default for Metrics {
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

impl Metrics {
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

impl Service {
    /// The metrics as OpenMetrics text.
    pub(crate) fn scrape(&self) -> Result<String> {
        let Metrics { accepted, rejected, requests, latency, statements, .. } = &self.metrics;
        let mut registry = Registry::with_prefix("dovetail");
        registry.register(
            "ingested_events",
            "Events accepted by this process, loads aside",
            accepted.clone(),
        );
        registry.register("rejected_events", "Events skipped by this process, loads aside", rejected.clone());
        registry.register("http_requests", "Requests answered", requests.clone());
        registry.register("http_request_seconds", "Time until the reply began", latency.clone());
        registry.register(
            "query_seconds",
            "Time from a statement's start to its last row",
            statements.clone(),
        );
        let (rejects, memory) = (self.stored_rejects()?, self.engine.memory_used() as u64);
        registry.register("stored_rejects", "Rows in system.rejects", ConstGauge::new(rejects));
        registry.register(
            "query_memory_bytes",
            "Held by sorts, joins and aggregates",
            ConstGauge::new(memory),
        );
        let deltas: usize = self.snapshot()?.views.values().map(ViewState::memory).sum();
        registry.register(
            "delta_memory_bytes",
            "Held by the deltas that are served",
            ConstGauge::new(deltas as u64),
        );
        self.options.resources.register(&mut registry);
        let status = self.status()?;
        self.register_limits(&mut registry, &status);
        register_status(&mut registry, &status);
        register_runs(&mut registry, self.storage.jobs.list());
        let mut out = String::new();
        text::encode(&mut out, &registry).map_err(|error| Error::internal(error.to_string()))?;
        Ok(out)
    }

    fn register_limits(&self, registry: &mut Registry, status: &Status) {
        let lag = StreamStatus::backlog(&status.streams);
        let backlog = ("backlog", lag, self.options.limits.backlog, self.metrics.backlog_refusals.get());
        let shared =
            self.allowances.all().map(|one| (one.name, one.used() as u64, one.size as u64, one.refusals()));
        let (used, sizes, refusals) = (gauges([]), gauges([]), Family::<Labels, Counter>::default());
        for (name, in_use, size, refused) in shared.into_iter().chain([backlog]) {
            let labels = label("limit", name);
            used.get_or_create(&labels).set(in_use);
            sizes.get_or_create(&labels).set(size);
            refusals.get_or_create(&labels).inc_by(refused);
        }
        registry.register("limit_used", "How much of a shared limit is in use", used);
        registry.register("limit_size", "The setting of a shared limit", sizes);
        registry.register("limit_refusals", "Requests that were told to try again", refusals);
    }
}

fn register_status(registry: &mut Registry, status: &Status) {
    let mut per_stream = |name, help, value: fn(&StreamStatus) -> u64| {
        let values = status.streams.iter().map(|stream| (label("stream", &stream.name), value(stream)));
        registry.register(name, help, gauges(values));
    };
    per_stream("events", "Events stored", |stream| stream.events);
    per_stream("archived_events", "Events in the master dataset", |stream| stream.archived_events);
    per_stream("lag_events", "Events that are durable but not yet visible", |stream| stream.lag_events);
    per_stream("stream_stopped", "1 if the stream has stopped at a gap", |stream| {
        stream.error.is_some().into()
    });
    let mut per_view = |name, help, value: fn(&ViewStatus) -> u64| {
        let values = status.views.iter().map(|view| (label("view", &view.name), value(view)));
        registry.register(name, help, gauges(values));
    };
    per_view("view_batch_rows", "Rows in the batch view", |view| view.batch_rows);
    per_view("view_speed_rows", "Rows in the delta", |view| view.speed_rows);
    per_view("view_failed", "1 if queries of the view return an error", |view| view.error.is_some().into());
    per_view("drifted_rows", "Rows that the last comparison found wrong", |view| {
        view.drifted_rows.unwrap_or(0)
    });
    let count = |kind: &str| status.problems.iter().filter(|problem| problem.kind == kind).count() as u64;
    let problems = Problem::KINDS.map(|kind| (label("kind", kind), count(kind)));
    registry.register("problems", "What `dovetail status --check` reports", gauges(problems));
}

fn register_runs(registry: &mut Registry, mut runs: Vec<Job>) {
    runs.retain(|job| JobKind::Run.holds(job));
    let states = [
        ("queued", JobState::Queued),
        ("running", JobState::Running),
        ("landed", JobState::Landed),
        ("failed", JobState::Failed),
    ];
    let counts = states.map(|(name, state)| {
        (label("state", name), runs.iter().filter(|run| run.state == state).count() as u64)
    });
    registry.register("batch_runs", "Batch runs on record", gauges(counts));
    let landings = runs.iter().filter(|run| run.state == JobState::Landed).filter_map(|run| run.finished_at);
    let last: Gauge = Gauge::default();
    last.set(landings.max().map_or(0, |time| time.timestamp()));
    registry.register("last_batch_landed_timestamp_seconds", "When a run last landed with no error", last);
}

fn gauges(values: impl IntoIterator<Item = (Labels, u64)>) -> Family<Labels, Gauge<u64, AtomicU64>> {
    let family = Family::<Labels, Gauge<u64, AtomicU64>>::default();
    for (labels, value) in values {
        family.get_or_create(&labels).set(value);
    }
    family
}

/// The encoder writes label values as they are, and a quoted name may hold anything.
fn label(name: &'static str, value: &str) -> Labels {
    vec![(name, value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))]
}
