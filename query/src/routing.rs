//! Offering the views of a snapshot to the router.

use std::ops::Range;

use arrow::datatypes::Field;
use datafusion::logical_expr::{Expr, LogicalPlan};
use dovetail_shared_logic::Result;
use dovetail_shared_logic::catalog::{Stream, StreamId, timestamp_type};
use dovetail_shared_logic::view::CompiledView;
use dovetail_shared_logic::view::route::{Routed, Router, may_route};
use dovetail_storage::Storage;
use dovetail_storage::manifest::{Manifest, MasterFile};
use dovetail_storage::snapshot::Snapshot;

use crate::bounds::Times;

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
    let holds_expired = |view: &CompiledView, stream: &Stream, conditions: &[Expr]| {
        snapshot.manifest.histories.get(&view.view.id).is_some_and(|history| history.holds(stream.id))
            && !excludes_expired(&snapshot.manifest, stream, conditions)
    };
    Router { views, events: &events, holds_expired: &holds_expired }.route(&storage.environment, plan)
}

/// Whether only events that are too recent to have expired meet `conditions`. With a key that is not enough, since an
/// expired event keeps a later one from counting in a view.
fn excludes_expired(manifest: &Manifest, stream: &Stream, conditions: &[Expr]) -> bool {
    let time = Field::new(stream.event_time(), timestamp_type(), true);
    let horizon =
        manifest.catalog.stream(stream.id).and_then(|stream| manifest.expired(stream.id).horizon(stream));
    stream.key().is_empty()
        && horizon.is_some_and(|horizon| horizon <= *Times::of(&time, conditions).span().start())
}

/// An estimate, which takes the events of a file to be spread evenly over its times.
fn archived_events(manifest: &Manifest, stream: StreamId, times: &Range<i64>) -> u64 {
    let share = |file: &MasterFile| {
        let (first, end) = (file.min_time as f64, file.max_time as f64 + 1.0);
        let shared = end.min(times.end as f64) - first.max(times.start as f64);
        file.rows as f64 * (shared / (end - first).max(1.0)).max(0.0)
    };
    manifest.files(stream).map(share).sum::<f64>() as u64
}
