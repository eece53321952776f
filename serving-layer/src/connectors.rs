//! Keeps a task for each source, sink and changelog, while this process's speed layer leads.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use dovetail_shared_logic::Result;
use dovetail_shared_logic::catalog::{Catalog, StreamId, ViewId};
use dovetail_storage::store::document;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use crate::host::connectors::{self, Report};
use crate::host::{Host, blocking};
use crate::service::Service;
use crate::sinks::{self, Outlet};
use crate::sources;

/// How often the definitions and the leadership are looked at.
const ROUND: Duration = Duration::from_millis(250);
const PUBLISH_EVERY: Duration = Duration::from_secs(1);

type Task = AbortOnDropHandle<()>;

#[derive(Default)]
struct Tasks {
    /// The definitions that they were started for.
    catalog: Option<Arc<Catalog>>,
    /// By the id of the sink, if it is one, and the id and the name of the view.
    outlets: BTreeMap<(Option<u64>, ViewId, String), Task>,
    /// Each ends by itself, since it must not be cut off within a write.
    sources: BTreeMap<StreamId, Task>,
    /// Whether what dropped sources and sinks have left behind has been dealt with.
    is_tidy: bool,
}

/// Runs until the service stops. It belongs on the query runtime.
pub async fn run_connectors(service: Arc<Service>) {
    let (host, mut tasks) = (&service.host, Tasks::default());
    let _publishing =
        host.storage.peers.is_some().then(|| AbortOnDropHandle::new(tokio::spawn(publish(host.clone()))));
    while !host.stop.is_cancelled() {
        // A worker that has only a share has no snapshot until it asks for whole ones.
        let newest = || host.storage.manifests.latest().catalog.clone();
        let catalog =
            (!host.storage.deltas.is_standby()).then(|| host.catalog().unwrap_or_else(|_| newest()));
        host.storage.deltas.want_whole(!tasks.outlets.is_empty() || !tasks.sources.is_empty());
        host.reports.are_own.store(catalog.is_some(), Ordering::Relaxed);
        match catalog {
            Some(catalog) => tasks.follow(&service, catalog).await,
            None => {
                tasks.sources.retain(|_, task| !task.is_finished());
                tasks = Tasks { sources: tasks.sources, ..Tasks::default() };
            }
        }
        host.stop.run_until_cancelled(sleep(ROUND)).await;
    }
}

impl Tasks {
    async fn follow(&mut self, service: &Arc<Service>, catalog: Arc<Catalog>) {
        let (host, running) = (&service.host, self.sources.len());
        self.sources.retain(|_, task| !task.is_finished());
        if self.sources.len() < running
            || self.catalog.as_ref().is_none_or(|known| !Arc::ptr_eq(known, &catalog))
        {
            let mut earlier = std::mem::take(&mut self.outlets);
            for outlet in catalog.materialized().flat_map(|view| Outlet::all_of(host, view)) {
                let key =
                    (outlet.sink.as_ref().map(|sink| sink.id), outlet.view.id, outlet.view.name.clone());
                let task = earlier
                    .remove(&key)
                    .unwrap_or_else(|| AbortOnDropHandle::new(tokio::spawn(outlet.run())));
                self.outlets.insert(key, task);
            }
            self.is_tidy &= earlier.is_empty();
            let followed = catalog.streams.values().filter(|stream| stream.options.postgres.is_some());
            self.start_sources(service, followed.map(|stream| stream.id));
            self.catalog = Some(catalog);
        }
        if !self.is_tidy
            && let Ok(stored) = blocking(host, tidy).await
        {
            self.start_sources(service, stored);
            self.is_tidy = true;
        }
    }

    fn start_sources(&mut self, service: &Arc<Service>, streams: impl IntoIterator<Item = StreamId>) {
        for stream in streams {
            let start = || AbortOnDropHandle::new(tokio::spawn(sources::run(service.clone(), stream)));
            self.sources.entry(stream).or_insert_with(start);
        }
    }
}

/// Deletes what dropped sinks have stored. Returns the streams, dropped or not, that have a slot.
fn tidy(host: &Host) -> Result<Vec<StreamId>> {
    let live = || {
        Ok(host
            .storage
            .manifests
            .refresh()?
            .catalog
            .sinks()
            .map(|(_, sink)| sink.id)
            .collect::<BTreeSet<_>>())
    };
    sinks::forget_all_but(&*host.storage.store, live)?;
    sources::with_slots(&*host.storage.store)
}

async fn publish(host: Arc<Host>) {
    let mut published = BTreeMap::<u64, Report>::new();
    loop {
        sleep(PUBLISH_EVERY).await;
        let reports = host.reports.by_id.lock().clone();
        if host.reports.are_own.load(Ordering::Relaxed) && reports != published {
            let write = move |host: &Host| {
                document::write(&*host.storage.store, connectors::PATH, &reports).map(|()| reports)
            };
            published = blocking(&host, write).await.unwrap_or(published);
        }
    }
}
