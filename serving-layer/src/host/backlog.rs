//! The backlog: the events that are durable but not yet visible. Each lane has its own, since it advances by itself.

use dovetail_shared_logic::catalog::{Catalog, Lane, StreamId};

/// The backlog of each stream's lane, from the `lag` of each stream. One that is in no lane has only its own.
pub(crate) fn backlogs(catalog: &Catalog, lag: impl Fn(StreamId) -> u64) -> impl Fn(StreamId) -> u64 {
    let lanes = Lane::all([catalog]);
    move |stream| match lanes.iter().find(|lane| lane.has(stream)) {
        Some(lane) => lane.streams.iter().map(|&stream| lag(stream)).sum(),
        None => lag(stream),
    }
}
