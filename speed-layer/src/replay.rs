//! Making a view's state anew, at a start or for a handoff: its batch view is opened, and the events after its cut
//! are replayed.

use std::sync::Arc;

use dovetail_query::update::isolated;
use dovetail_shared_logic::catalog::{Lane, Share, View};
use dovetail_shared_logic::view::CompiledView;
use dovetail_shared_logic::{ErrorKind, Position, Result};
use dovetail_storage::Storage;
use dovetail_storage::manifest::{BatchView, Manifest};
use dovetail_storage::snapshot::{Kept, States, ViewState};
use itertools::Itertools;

use crate::catch_up::{Cohort, Updater};
use crate::repair;

/// The position that a snapshot of `manifest` has at these offsets of the log. Loads come with the manifest.
pub fn position_at(manifest: &Manifest, share: &Share, logged: &Position) -> Position {
    let archived = manifest.archived();
    let unlogged = archived.iter().filter(|(_, partition, _)| !partition.is_logged());
    share.of(&logged
        .iter()
        .filter(|&(stream, ..)| manifest.catalog.stream(stream).is_some())
        .chain(unlogged)
        .collect())
}

/// Splits `views` by lane. Those that follow no stream come first, as a lane without streams.
pub fn by_lane<'a>(lanes: &[Arc<Lane>], views: impl Iterator<Item = &'a Arc<View>>) -> Vec<Replay> {
    let lane_of = |view: &Arc<View>| lanes.iter().position(|lane| lane.views.contains(&view.id));
    let groups = views.cloned().into_group_map_by(lane_of).into_iter().sorted_by_key(|&(lane, _)| lane);
    let replay = |(lane, views): (Option<usize>, Vec<Arc<View>>)| {
        let apart =
            || Arc::new(Lane { views: views.iter().map(|view| view.id).collect(), ..Lane::default() });
        Replay { lane: lane.map_or_else(apart, |lane| lanes[lane].clone()), views }
    };
    groups.map(replay).collect()
}

/// Views of one lane whose states are to be made.
pub struct Replay {
    pub lane: Arc<Lane>,
    views: Vec<Arc<View>>,
}

impl Replay {
    /// Each view's state at its cut, or the reason why it has none.
    pub fn open(&self, storage: &Storage, manifest: &Manifest) -> States {
        let open = |view: &Arc<View>| {
            let batch = manifest.batch_views.get(&view.id).cloned().unwrap_or_default();
            (view.id, ViewState { kept: isolated(|| open(storage, manifest, view, &batch)), batch })
        };
        self.views.iter().map(open).collect()
    }
}

/// Brings each of the states that were just `opened` from its cut to the position of `goal`, which has no views.
/// They come in groups that share a read: those with one cut on the same streams.
pub fn from_cuts(updater: &Updater, opened: States, goal: &Cohort) -> impl Iterator<Item = Cohort> {
    let start = |state: &ViewState| {
        let streams = state.kept.as_ref().ok().map(|kept| kept.compiled.inputs.keys().copied().collect_vec());
        (streams, state.batch.cut.to_string())
    };
    let groups = opened.into_iter().into_group_map_by(|(_, state)| start(state));
    groups.into_iter().sorted_by(|(a, _), (b, _)| a.cmp(b)).map(move |(_, group)| {
        let position = group[0].1.batch.cut.clone();
        let mut cohort = Cohort { position, views: group.into_iter().collect(), ..goal.clone() };
        cohort.advance(updater, &goal.position, usize::MAX);
        Cohort { position: goal.position.clone(), ..cohort }
    })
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
