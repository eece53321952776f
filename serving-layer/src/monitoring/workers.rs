//! Which speed worker has what, for the status and for `EXPLAIN VIEW`.

use dovetail_shared_logic::Partition;
use dovetail_shared_logic::catalog::{Lane, Stream, View};
use dovetail_storage::deltas::Piece;
use dovetail_storage::snapshot::{Snapshot, ViewState};
use itertools::Itertools;
use serde::Serialize;
use utoipa::ToSchema;

#[derive(Serialize, ToSchema)]
pub(crate) struct WorkerStatus {
    /// The identity of its data folder, which it also logs.
    name: String,
    streams: Vec<WorkerStream>,
    views: Vec<String>,
    /// The memory that this process needs for the worker's deltas.
    delta_bytes: usize,
}

#[derive(Serialize, ToSchema)]
struct WorkerStream {
    name: String,
    /// Whether other workers may have other partitions of it.
    split: bool,
    /// Those of the worker's that hold events.
    partitions: Vec<i32>,
}

pub(crate) fn status(piece: &Piece) -> WorkerStatus {
    let Snapshot { manifest, views, share, .. } = &*piece.snapshot;
    let stream = |stream: &Stream| {
        let (split, partitions) = (share.splits(stream.id), partitions(piece, stream));
        let is_own = if split { !partitions.is_empty() } else { share.has(stream.id, Partition::FIRST) };
        is_own.then(|| WorkerStream { name: stream.name.clone(), split, partitions })
    };
    let own = manifest.catalog.materialized().filter(|view| views.contains_key(&view.id));
    WorkerStatus {
        name: piece.worker.to_string(),
        streams: manifest.catalog.streams.values().filter_map(|it| stream(it)).collect(),
        views: own.map(|view| view.name.clone()).collect(),
        delta_bytes: views.values().map(ViewState::memory).sum(),
    }
}

fn partitions(piece: &Piece, stream: &Stream) -> Vec<i32> {
    piece
        .snapshot
        .position
        .logged()
        .iter()
        .filter(|&(id, ..)| id == stream.id)
        .map(|(_, partition, _)| partition.0)
        .collect()
}

/// Lines that say how workers share a live view, and who has what. There are none where workers cannot share.
pub(crate) fn explain(snapshot: &Snapshot, pieces: &[Piece], view: &View) -> Vec<String> {
    let catalog = &*snapshot.manifest.catalog;
    let lane = Lane::all([catalog]).into_iter().find(|lane| lane.views.contains(&view.id));
    let Some(lane) = lane.filter(|_| !pieces.is_empty()) else { return Vec::new() };
    let streams = lane.streams.iter().filter_map(|&id| catalog.stream(id)).collect_vec();
    let mut reason =
        streams.iter().find(|it| !it.key().is_empty()).map(|it| format!("stream {} has a key", it.name));
    let is_split = lane.is_split(catalog, |other| {
        let kept = snapshot.views.get(&other.id).and_then(|state| state.kept.as_ref().ok());
        let is_additive = kept.is_none_or(|kept| kept.compiled.is_additive());
        reason = (!is_additive).then(|| format!("view {} has operators", other.name));
        is_additive
    });
    let names = streams.iter().map(|stream| &stream.name).join(", ");
    let mut lines = vec![match reason.filter(|_| !is_split) {
        None => format!("speed workers split its lane ({names}) by partition"),
        Some(reason) => format!("one speed worker keeps its whole lane ({names}), since {reason}"),
    }];
    for piece in pieces.iter().filter(|piece| piece.snapshot.views.contains_key(&view.id)) {
        let own = streams
            .iter()
            .map(|stream| format!("partitions {:?} of {}", partitions(piece, stream), stream.name));
        lines.push(format!("  worker {} has {}", piece.worker, own.format(", ")));
    }
    lines
}
