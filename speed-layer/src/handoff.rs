//! The handoff: from the snapshot of one manifest to that of a newer one, at one position.

use std::collections::BTreeMap;
use std::sync::Arc;

use dovetail_shared_logic::catalog::{View, ViewId};
use dovetail_shared_logic::view::CompiledView;
use dovetail_shared_logic::{ErrorKind, Partition, Position, Result};
use dovetail_storage::Storage;
use dovetail_storage::deltas::{Kept, Snapshot, ViewState};
use dovetail_storage::manifest::{BatchView, Manifest};
use dovetail_tables::update::isolated;
use itertools::Itertools;
use tokio_util::sync::CancellationToken;

use crate::catch_up::{Span, position_at};
use crate::repair;

/// New deltas chase the log until they are this few events behind, or have tried this often. The rest is added
/// while writes wait.
const CLOSE_ENOUGH: u64 = 20_000;
const MOST_ROUNDS: usize = 8;

/// The views of `manifest` that cannot keep their delta from `current`: their batch view is new, or a load
/// has landed on a stream that they read. So are those that are due for repair.
pub fn stale_views(storage: &Storage, current: Option<&Snapshot>, manifest: &Manifest) -> Vec<Arc<View>> {
    let loads = manifest.archived();
    let can_keep = |view: &View| {
        let (current, batch) = current.zip(manifest.batch_views.get(&view.id))?;
        let state = current
            .views
            .get(&view.id)
            .filter(|state| state.batch == *batch && !repair::is_due(storage, state))?;
        let is_loaded = |&stream| {
            loads.offset(stream, Partition::LOADS) != current.position.offset(stream, Partition::LOADS)
                || manifest.restates(&current.manifest, stream)
        };
        Some(match &state.kept {
            Ok(kept) => !kept.compiled.is_live() || !kept.compiled.inputs.keys().any(is_loaded),
            Err(_) => true,
        })
    };
    manifest.catalog.materialized().filter(|view| can_keep(view) != Some(true)).cloned().collect()
}

/// The new states of a manifest's stale views, all at one position.
pub struct Handoff {
    manifest: Arc<Manifest>,
    position: Position,
    views: BTreeMap<ViewId, ViewState>,
}

impl Handoff {
    pub fn unchanged(manifest: Arc<Manifest>) -> Self {
        Self { position: manifest.archived(), manifest, views: BTreeMap::new() }
    }

    /// Opens the batch views, and builds their deltas from their cuts to near the end of the log.
    pub fn build(
        storage: &Storage,
        manifest: Arc<Manifest>,
        stale: &[Arc<View>],
        stop: &CancellationToken,
    ) -> Self {
        let open = |view: &Arc<View>| {
            let batch = manifest.batch_views.get(&view.id).cloned().unwrap_or_default();
            (view.id, ViewState { kept: isolated(|| open(storage, &manifest, view, &batch)), batch })
        };
        let mut views: BTreeMap<_, _> = stale.iter().map(open).collect();
        let position = position_at(&manifest, &storage.log.end().borrow());
        // Views share a read if they have one cut on the same streams.
        let start = |state: &ViewState| {
            let streams =
                state.kept.as_ref().ok().map(|kept| kept.compiled.inputs.keys().copied().collect_vec());
            (state.batch.cut.to_string(), streams)
        };
        for group in views.iter_mut().into_group_map_by(|(_, state)| start(state)).into_values() {
            let from = group[0].1.batch.cut.clone();
            Span {
                storage,
                manifest: &manifest,
                from: &from,
                to: &position,
                compact_bytes: usize::MAX,
                stop,
            }
            .add_to(group.into_iter());
        }
        let mut handoff = Self { manifest, position, views };
        for _ in 0..MOST_ROUNDS {
            let end = position_at(&handoff.manifest, &storage.log.end().borrow());
            if end.since(&handoff.position) < CLOSE_ENOUGH {
                break;
            }
            handoff.reach(storage, end, stop);
        }
        handoff
    }

    fn reach(&mut self, storage: &Storage, to: Position, stop: &CancellationToken) {
        let (to, mut views) = (to.latest(&self.position), std::mem::take(&mut self.views));
        self.span(storage, &self.position, &to, stop).add_to(views.iter_mut());
        (self.position, self.views) = (to, views);
    }

    fn span<'a>(
        &'a self,
        storage: &'a Storage,
        from: &'a Position,
        to: &'a Position,
        stop: &'a CancellationToken,
    ) -> Span<'a> {
        Span { storage, manifest: &self.manifest, from, to, compact_bytes: usize::MAX, stop }
    }

    /// The new snapshot when the log ends at `end`, where `old` stands too.
    pub fn finish(
        mut self,
        storage: &Storage,
        old: Option<&Snapshot>,
        end: &Position,
        stop: &CancellationToken,
    ) -> Snapshot {
        self.reach(storage, position_at(&self.manifest, end), stop);
        if let Some(old) = old {
            let unbuilt =
                self.manifest.catalog.materialized().filter(|view| !self.views.contains_key(&view.id));
            let mut kept: BTreeMap<_, _> =
                unbuilt.filter_map(|view| Some((view.id, old.views.get(&view.id)?.clone()))).collect();
            // Another process may have archived past the end of the log as this one knows it.
            self.span(storage, &old.position, &self.position, stop).add_to(kept.iter_mut());
            self.views.append(&mut kept);
        }
        Snapshot { manifest: self.manifest, position: self.position, views: self.views }
    }
}

fn open(storage: &Storage, manifest: &Manifest, view: &Arc<View>, batch: &BatchView) -> Result<Kept> {
    let (compiled, files) = (CompiledView::new(&manifest.catalog, view)?, &storage.run_files);
    match files.damage.found_in(batch).map_or_else(|| files.stacks(&compiled, batch), Err) {
        Ok(stacks) => Ok(Kept::new(Arc::new(compiled), stacks)),
        Err(error) if error.kind == ErrorKind::Damaged => {
            Err(repair::request(storage, manifest, view, &error))
        }
        Err(error) => Err(error),
    }
}
