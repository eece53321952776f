//! Offering the views of a snapshot to the router.

use std::ops::Range;

use datafusion::logical_expr::LogicalPlan;
use dovetail_shared_logic::Result;
use dovetail_shared_logic::catalog::StreamId;
use dovetail_shared_logic::view::route::{Routed, Router, may_route};
use dovetail_storage::Storage;
use dovetail_storage::manifest::{Manifest, MasterFile};
use dovetail_storage::snapshot::Snapshot;

/// `plan` with each aggregate that a view can answer read from that view, if there is any.
pub fn route(storage: &Storage, snapshot: &Snapshot, plan: &LogicalPlan) -> Result<Option<Routed>> {
    if !may_route(plan) {
        return Ok(None);
    }
    let sound = snapshot
        .manifest
        .catalog
        .materialized()
        .filter(|view| snapshot.check_streams(&*storage.log, view).is_ok());
    let kept = sound.filter_map(|view| snapshot.kept(view).ok());
    let views = kept.map(|kept| (kept.compiled.as_ref(), &kept.stacks[..])).collect();
    let events = |stream, times: &Range<i64>| archived_events(&snapshot.manifest, stream, times);
    Router { views, events: &events }.route(&storage.environment, plan)
}

/// An estimate, which takes the events of a file to be spread evenly over its times.
fn archived_events(manifest: &Manifest, stream: StreamId, times: &Range<i64>) -> u64 {
    let share = |file: &MasterFile| {
        let (first, end) = (file.min_time as f64, file.max_time as f64 + 1.0);
        let shared = end.min(times.end as f64) - first.max(times.start as f64);
        file.rows as f64 * (shared / (end - first).max(1.0)).max(0.0)
    };
    manifest.archives.get(&stream).map_or(0.0, |archive| archive.files.iter().map(share).sum()) as u64
}
