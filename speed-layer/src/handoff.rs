//! The handoff: from the snapshot of one manifest to that of a newer one, at one position.

use std::collections::BTreeMap;
use std::sync::Arc;

use dovetail_query::Priority;
use dovetail_query::update::isolated;
use dovetail_shared_logic::catalog::{View, ViewId};
use dovetail_shared_logic::state::KeyRange;
use dovetail_shared_logic::view::CompiledView;
use dovetail_shared_logic::{ErrorKind, Partition, Position, Result};
use dovetail_storage::Storage;
use dovetail_storage::manifest::{BatchView, Manifest};
use dovetail_storage::snapshot::{Kept, Snapshot, ViewState};
use itertools::Itertools;

use crate::catch_up::{INLINE_BYTES, Span, Updater, position_at};
use crate::{apart, repair, spill};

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
        updater: &Updater,
        manifest: Arc<Manifest>,
        stale: &[Arc<View>],
        priority: Priority,
    ) -> Self {
        let mut handoff = apart("handoff", priority, None, || {
            let mut handoff = Self::begin(updater, manifest, stale);
            if priority == Priority::Low {
                handoff.warm(updater);
            }
            handoff.chase(updater, |behind, before| behind < before / 2);
            handoff
        });
        // What could not gain on the log at a low priority must, for the rest is added while writes wait.
        if handoff.behind(updater) >= CLOSE_ENOUGH {
            apart("handoff", Priority::Normal, None, || handoff.chase(updater, |_, _| true));
        }
        handoff
    }

    fn begin(updater: &Updater, manifest: Arc<Manifest>, stale: &[Arc<View>]) -> Self {
        let storage = &updater.storage;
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
        let (mut updater, mut left) = (updater.clone(), updater.memory.bytes);
        let share = left / stale.len().max(1);
        for mut group in views.values_mut().into_group_map_by(|state| start(state)).into_values() {
            updater.memory.bytes = left.max(share * group.len());
            let (updater, from) = (&updater, &group[0].batch.cut.clone());
            let span = Span { updater, manifest: &manifest, from, to: &position, compact_bytes: usize::MAX };
            span.add_to(group.iter_mut().map(|state| &mut **state));
            left = left.saturating_sub(spill::held(group.iter().map(|state| &**state)));
        }
        Self { manifest, position, views }
    }

    /// Reads the first results of the new batch views into the cache, or queries would all have to after the switch.
    /// The check for drift then finds them there. An error is left to whoever needs the block.
    fn warm(&self, updater: &Updater) {
        let kept = self.views.values().flat_map(|state| &state.kept);
        let parts = kept.flat_map(|kept| kept.compiled.parts.iter().zip(kept.batch_stacks()));
        let scans = parts
            .filter(|(part, _)| part.result.is_some())
            .flat_map(|(_, stack)| stack.scans(&KeyRange::default()));
        // The cache is about as large as this limit, and also holds the views that are still served.
        let mut room = updater.memory.bytes / 2;
        for block in scans.flatten().map_while(Result::ok) {
            room = room.saturating_sub(block.memory());
            if room == 0 || updater.stop.is_cancelled() {
                break;
            }
        }
    }

    fn behind(&self, updater: &Updater) -> u64 {
        position_at(&self.manifest, &updater.storage.log.end().borrow()).since(&self.position)
    }

    /// Follows the log while `goes_on` accepts how far behind it is, given how far it was a round before.
    fn chase(&mut self, updater: &Updater, goes_on: impl Fn(u64, u64) -> bool) {
        let mut before = u64::MAX;
        for _ in 0..MOST_ROUNDS {
            let behind = self.behind(updater);
            if behind < CLOSE_ENOUGH || !goes_on(behind, std::mem::replace(&mut before, behind)) {
                break;
            }
            let end = position_at(&self.manifest, &updater.storage.log.end().borrow());
            self.reach(updater, end, usize::MAX);
        }
    }

    fn reach(&mut self, updater: &Updater, to: Position, compact_bytes: usize) {
        let to = to.latest(&self.position);
        let span = Span { updater, manifest: &self.manifest, from: &self.position, to: &to, compact_bytes };
        span.add_to(self.views.values_mut());
        self.position = to;
    }

    /// The new snapshot when the log ends at `end`, where `old` stands too.
    pub fn finish(mut self, updater: &Updater, old: Option<&Snapshot>, end: &Position) -> Snapshot {
        let compact_bytes = INLINE_BYTES;
        self.reach(updater, position_at(&self.manifest, end), compact_bytes);
        if let Some(old) = old {
            let unbuilt =
                self.manifest.catalog.materialized().filter(|view| !self.views.contains_key(&view.id));
            let mut kept: BTreeMap<_, _> =
                unbuilt.filter_map(|view| Some((view.id, old.views.get(&view.id)?.clone()))).collect();
            // Another process may have archived past the end of the log as this one knows it.
            let (manifest, from, to) = (&self.manifest, &old.position, &self.position);
            Span { updater, manifest, from, to, compact_bytes }.add_to(kept.values_mut());
            self.views.append(&mut kept);
        }
        Snapshot { manifest: self.manifest, position: self.position, views: self.views }
    }
}

fn open(storage: &Storage, manifest: &Manifest, view: &Arc<View>, batch: &BatchView) -> Result<Kept> {
    let (compiled, files) =
        (CompiledView::new(&storage.environment, &manifest.catalog, view)?, &storage.run_files);
    match files.damage.found_in(batch).map_or_else(|| files.stacks(&compiled, batch), Err) {
        Ok(stacks) => Ok(Kept::new(Arc::new(compiled), stacks)),
        Err(error) if error.kind == ErrorKind::Damaged => {
            Err(repair::request(storage, manifest, view, &error))
        }
        Err(error) => Err(error),
    }
}
