//! Joining the pieces of speed workers into whole snapshots.
//!
//! Pieces *tile* if they have each slot once, lay the streams out alike, and stand on manifests that differ only by
//! archiving. Then each partition is in one of them, so their positions join, and the deltas of a split view stack:
//!
//! ```text
//! worker a   even slots   clicks 0:40 2:17   batch view + delta a
//! worker b   odd slots    clicks 1:31        batch view + delta b
//! whole                   0:40 1:31 2:17     batch view + delta a + delta b
//! ```
//!
//! That holds for any pieces, whoever made them and when. So a worker that has lost its slots can do no harm, and the
//! last piece of one that has died serves until the others have its slots.

use std::collections::btree_map::Entry;
use std::sync::Arc;

use dovetail_shared_logic::Position;
use dovetail_shared_logic::catalog::{Slots, ViewId};

use super::Piece;
use crate::Trail;
use crate::snapshot::{Kept, Snapshot, States};

/// Every set of `pieces` that tiles, in the order of their first slots.
pub fn tilings(pieces: &[Piece]) -> Vec<Vec<Piece>> {
    fn extend(chosen: Vec<Piece>, taken: Slots, pieces: &[Piece], found: &mut Vec<Vec<Piece>>) {
        let Some(next) = taken.first_missing() else { return found.push(chosen) };
        for piece in pieces.iter().filter(|piece| piece.snapshot.share.slots.has(next)) {
            let Snapshot { manifest, share, .. } = &*piece.snapshot;
            let fits = |first: &Piece| {
                share.agrees_with(&first.snapshot.share) && manifest.is_like(&first.snapshot.manifest)
            };
            if let Some(taken) = taken.beside(share.slots).filter(|_| chosen.first().is_none_or(fits)) {
                extend([&chosen[..], std::slice::from_ref(piece)].concat(), taken, pieces, found);
            }
        }
    }
    let mut found = Vec::new();
    extend(Vec::new(), Slots::NONE, pieces, &mut found);
    found
}

/// The whole snapshot of a tiling. Its split views have new trails.
pub fn join(tiling: &[Piece]) -> Snapshot {
    let (mut manifest, mut position, mut views) =
        (&tiling[0].snapshot.manifest, Position::default(), States::new());
    for Piece { snapshot, .. } in tiling {
        manifest = std::cmp::max_by_key(manifest, &snapshot.manifest, |manifest| manifest.number);
        position = position.latest(&snapshot.position);
        for (&id, state) in &snapshot.views {
            match views.entry(id) {
                Entry::Vacant(vacant) => _ = vacant.insert(state.clone()),
                Entry::Occupied(joined) => match (&mut joined.into_mut().kept, &state.kept) {
                    (Ok(joined), Ok(kept)) => stack(joined, kept),
                    (joined @ Ok(_), Err(error)) => *joined = Err(error.clone()),
                    (Err(_), _) => {}
                },
            }
        }
    }
    Snapshot { manifest: manifest.clone(), position, views, share: Arc::default() }
}

fn stack(joined: &mut Kept, other: &Kept) {
    for (stack, other, &batch_runs) in itertools::izip!(&mut joined.stacks, &other.stacks, &other.batch_runs)
    {
        stack.runs.extend_from_slice(&other.runs[batch_runs..]);
    }
    joined.trail = Trail::default();
}

/// Has the split views of `new` go on with their trails from `old`, so that feeds read only what has changed. Each
/// comes with its tiling.
pub fn continue_trails((old, before): (&Snapshot, &[Piece]), (new, after): (&mut Snapshot, &[Piece])) {
    fn trail(snapshot: &Snapshot, view: ViewId) -> Option<&Trail> {
        Some(&snapshot.views.get(&view)?.kept.as_ref().ok()?.trail)
    }
    if after.len() < 2 || before.len() != after.len() {
        return;
    }
    for (&view, state) in &mut new.views {
        let continued = || {
            let mut touched = Vec::new();
            for (before, after) in before.iter().zip(after) {
                touched.extend(trail(&after.snapshot, view)?.since(trail(&before.snapshot, view)?)?);
            }
            let mut trail = trail(old, view)?.clone();
            touched.into_iter().for_each(|(part, keys)| trail.touch(part, keys));
            Some(trail)
        };
        if let (Ok(kept), Some(trail)) = (&mut state.kept, continued()) {
            kept.trail = trail;
        }
    }
    Trail::limit(new.views.values_mut().flat_map(|state| &mut state.kept).map(|kept| &mut kept.trail));
}
