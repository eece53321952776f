//! What a process shows its queries: its own snapshots while they are whole, and else those of joined pieces.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::Roles;
use crate::deltas::Piece;
use crate::deltas::pieces::{continue_trails, join, tilings};
use crate::snapshot::Snapshot;

pub struct Screen {
    snapshots: watch::Sender<Option<Arc<Snapshot>>>,
    is_serving: bool,
    state: Mutex<State>,
}

struct State {
    /// What the snapshot is made of.
    tiling: Vec<Piece>,
    keeps_all: bool,
    is_wanted: bool,
}

impl Screen {
    pub fn new(roles: Roles) -> Self {
        let state = State { tiling: Vec::new(), keeps_all: roles.speed, is_wanted: false };
        Self { snapshots: watch::Sender::default(), is_serving: roles.serving, state: Mutex::new(state) }
    }

    pub fn subscribe(&self) -> watch::Receiver<Option<Arc<Snapshot>>> {
        self.snapshots.subscribe()
    }

    pub fn pieces(&self) -> Vec<Piece> {
        self.state.lock().tiling.clone()
    }

    pub fn want_whole(&self, is_wanted: bool) {
        self.state.lock().is_wanted = is_wanted;
    }

    /// Whether the changelogs must be followed. If nobody needs snapshots, the last one goes, with what it holds.
    pub fn needs_pieces(&self) -> bool {
        let mut state = self.state.lock();
        let is_needed = self.is_serving || state.is_wanted;
        if !is_needed && !state.keeps_all && !std::mem::take(&mut state.tiling).is_empty() {
            self.snapshots.send_replace(None);
        }
        is_needed && !state.keeps_all
    }

    pub fn show_own(&self, piece: Piece) {
        let mut state = self.state.lock();
        state.keeps_all = piece.snapshot.share.is_whole();
        if state.keeps_all && self.admits(&piece.snapshot) {
            self.snapshots.send_replace(Some(piece.snapshot.clone()));
            state.tiling = vec![piece];
        }
    }

    /// Shows the tiling of `pieces` that has come furthest.
    pub fn show_joined(&self, pieces: &[Piece]) {
        let mut state = self.state.lock();
        let is_shown = |tiling: &[Piece]| {
            tiling
                .iter()
                .map(|it| Arc::as_ptr(&it.snapshot))
                .eq(state.tiling.iter().map(|it| Arc::as_ptr(&it.snapshot)))
        };
        let wholes = tilings(pieces).into_iter().map(|tiling| (join(&tiling), tiling));
        let best = wholes.filter(|(whole, _)| self.admits(whole)).max_by_key(|(whole, tiling)| {
            let offsets: u128 = whole.position.iter().map(|(.., offset)| u128::from(offset)).sum();
            (whole.manifest.number, offsets, tiling.len())
        });
        let Some((mut whole, tiling)) = best.filter(|(_, tiling)| !is_shown(tiling)) else { return };
        if let Some(old) = &*self.snapshots.borrow() {
            continue_trails((old, &state.tiling), (&mut whole, &tiling));
        }
        self.snapshots.send_replace(Some(Arc::new(whole)));
        state.tiling = tiling;
    }

    /// A worker with new slots starts behind the one that had them. Until it has caught up, the old snapshot stays.
    fn admits(&self, snapshot: &Snapshot) -> bool {
        self.snapshots.borrow().as_ref().is_none_or(|shown| {
            let position = shown.position.only(|stream| snapshot.manifest.catalog.stream(stream).is_some());
            shown.manifest.number <= snapshot.manifest.number
                && snapshot.position.covers(&position)
                && snapshot.recovering() <= shown.recovering()
        })
    }
}
