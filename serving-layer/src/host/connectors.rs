//! How the sources and the sinks are doing.
//!
//! They run beside the leading speed layer, and report to its memory. With a shared store it also writes the reports
//! there, and other processes read them when they are asked.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use dovetail_shared_logic::catalog::Stream;
use dovetail_shared_logic::{Error, Position, Result};
use dovetail_storage::store::document;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Host, blocking};

pub(crate) const PATH: &str = "connectors/reports.json";

#[derive(Default)]
pub(crate) struct Reports {
    /// By the id of a sink or a stream.
    pub by_id: Mutex<BTreeMap<u64, Report>>,
    /// Whether the connectors run in this process.
    pub are_own: AtomicBool,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Report {
    /// A sink's target has the view's rows at this position.
    pub delivered: Position,
    /// How far a source is behind. `None` while it copies its table, or cannot tell.
    pub lag_bytes: Option<u64>,
    pub error: Option<String>,
}

pub(crate) struct Connectors {
    pub sources: Vec<SourceStatus>,
    pub sinks: Vec<SinkStatus>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct SourceStatus {
    pub stream: String,
    pub table: String,
    /// `copying`, `following` or `failing`.
    pub state: &'static str,
    /// Of the source's write-ahead log. Null unless it is following.
    pub lag_bytes: Option<u64>,
    pub error: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct SinkStatus {
    pub name: String,
    pub view: String,
    /// `webhook`, `postgres` or `redis`.
    pub kind: &'static str,
    /// The events of the view's streams that its target does not reflect yet.
    pub lag_events: u64,
    pub error: Option<String>,
}

impl Reports {
    pub(crate) fn note(&self, id: u64, change: impl FnOnce(&mut Report)) {
        change(self.by_id.lock().entry(id).or_default());
    }

    /// Logs an error unless it is the same as before. Returns whether all had been well.
    pub(crate) fn fail(&self, id: u64, what: &str, error: &Error) -> bool {
        let mut reports = self.by_id.lock();
        let report = reports.entry(id).or_default();
        let earlier = report.error.replace(error.message.clone());
        if earlier != report.error {
            tracing::error!("{what} is held up: {error}");
        }
        report.lag_bytes = None;
        earlier.is_none()
    }
}

impl Host {
    pub(crate) async fn connectors(self: &Arc<Self>) -> Result<Connectors> {
        let catalog = self.catalog()?;
        let followed = || catalog.streams.values().filter(|stream| stream.options.postgres.is_some());
        let are_any = followed().next().is_some() || catalog.sinks().next().is_some();
        if are_any && self.storage.peers.is_some() && !self.reports.are_own.load(Ordering::Relaxed) {
            // The status is needed most when the store is down. The last reports then stand.
            if let Ok(Some(reports)) = blocking(self, |host| document::read(&*host.storage.store, PATH)).await
            {
                *self.reports.by_id.lock() = reports;
            }
        }
        let (reports, end) = (self.reports.by_id.lock().clone(), self.storage.log.end().borrow().clone());
        let report = |id| reports.get(&id).cloned().unwrap_or_default();
        let source = |stream: &Arc<Stream>| {
            let Report { lag_bytes, error, .. } = report(stream.id.0);
            let state =
                if error.is_some() { "failing" } else { lag_bytes.map_or("copying", |_| "following") };
            SourceStatus {
                stream: stream.name.clone(),
                table: stream.options.table.clone().unwrap_or_default(),
                state,
                lag_bytes,
                error,
            }
        };
        let sinks = catalog.sinks().map(|(view, sink)| {
            let (Report { delivered, error, .. }, streams) = (report(sink.id), catalog.read_by(view));
            let lag_events =
                self.storage.log.count(&delivered, &end.only(|stream| streams.contains(&stream)));
            SinkStatus {
                name: sink.name.clone(),
                view: view.name.clone(),
                kind: sink.target.kind(),
                lag_events,
                error,
            }
        });
        Ok(Connectors { sources: followed().map(source).collect(), sinks: sinks.collect() })
    }
}
