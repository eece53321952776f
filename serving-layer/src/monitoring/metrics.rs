//! Prometheus metrics. Counters are kept as requests pass; gauges are read from the status at each scrape.

use std::sync::atomic::AtomicU64;

use dovetail_shared_logic::{Error, Result};
use dovetail_storage::jobs::{Job, JobState};
use dovetail_storage::snapshot::ViewState;
use prometheus_client::encoding::text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use super::status::Monitor;
use crate::host::connectors::{SinkStatus, SourceStatus};
use crate::host::counters::{Counters, Labels, label};
use crate::monitoring::problems::Problem;
use crate::monitoring::status::{Status, StreamStatus, ViewStatus};
use crate::writes::jobs::JobKind;

impl Monitor {
    /// The metrics as OpenMetrics text.
    pub(crate) async fn scrape(&self) -> Result<String> {
        let status = self.status().await?;
        let Counters { accepted, rejected, requests, latency, statements, .. } = &self.host.counters;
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
        let (rejects, memory) = (self.stored_rejects()?, self.host.engine.memory_used() as u64);
        registry.register("stored_rejects", "Rows in system.rejects", ConstGauge::new(rejects));
        registry.register(
            "query_memory_bytes",
            "Held by sorts, joins and aggregates",
            ConstGauge::new(memory),
        );
        let deltas: usize = self.host.snapshot()?.views.values().map(ViewState::memory).sum();
        registry.register(
            "delta_memory_bytes",
            "Held by the deltas that are served",
            ConstGauge::new(deltas as u64),
        );
        self.host.options.resources.register(&mut registry);
        self.register_limits(&mut registry, &status);
        register_status(&mut registry, &status);
        register_runs(&mut registry, self.host.storage.jobs.list());
        let mut out = String::new();
        text::encode(&mut out, &registry).map_err(|error| Error::internal(error.to_string()))?;
        Ok(out)
    }

    fn register_limits(&self, registry: &mut Registry, status: &Status) {
        let lag = status.streams.iter().map(|stream| stream.backlog).max().unwrap_or(0);
        let backlog =
            ("backlog", lag, self.host.options.limits.backlog, self.host.counters.backlog_refusals.get());
        let shared = self
            .host
            .allowances
            .all()
            .map(|one| (one.name, one.used() as u64, one.size as u64, one.refusals()));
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
    per_stream("stream_stopped", "1 if the stream has stopped at a gap, or waits for a schema", |stream| {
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
    let per_source = |value: fn(&SourceStatus) -> Option<u64>| {
        gauges(
            status
                .sources
                .iter()
                .filter_map(|source| Some((label("stream", &source.stream), value(source)?))),
        )
    };
    registry.register(
        "source_lag_bytes",
        "The source's log that is not stored yet",
        per_source(|source| source.lag_bytes),
    );
    registry.register(
        "source_failing",
        "1 if the source's last try failed",
        per_source(|source| Some(source.error.is_some().into())),
    );
    let per_sink = |value: fn(&SinkStatus) -> u64| {
        gauges(status.sinks.iter().map(|sink| (label("sink", &sink.name), value(sink))))
    };
    registry.register(
        "sink_lag_events",
        "Events that the sink's target does not reflect yet",
        per_sink(|sink| sink.lag_events),
    );
    registry.register(
        "sink_failing",
        "1 if the sink's last try failed",
        per_sink(|sink| sink.error.is_some().into()),
    );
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
