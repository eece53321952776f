//! The position of a query that reads batch views alone.

use std::collections::BTreeMap;

use dovetail_shared_logic::catalog::ViewId;
use dovetail_shared_logic::{Error, Position, Result};
use dovetail_storage::snapshot::Snapshot;

/// For each stream, the cut of the `views` that read it, or else what is archived. Refuses views that have
/// different cuts on one stream, since no position would describe their rows.
pub(crate) fn batch_position(snapshot: &Snapshot, views: &BTreeMap<String, ViewId>) -> Result<Position> {
    let mut cuts = BTreeMap::new();
    for (name, id) in views {
        let Some(state) = snapshot.views.get(id) else { continue };
        for &stream in state.kept.iter().flat_map(|kept| kept.compiled.inputs.keys()) {
            let cut = state.batch.cut.only(|other| other == stream);
            let (first, agreed) = cuts.entry(stream).or_insert_with(|| (name, cut.clone()));
            if *agreed != cut {
                return Err(Error::conflict(format!(
                    "the batch views of {first} and {name} were computed up to different events, so they have \
                     no position in common; query each alone, or start a batch run of both"
                )));
            }
        }
    }
    let archived = snapshot.manifest.archived().earliest(&snapshot.position);
    let others = archived.only(|stream| !cuts.contains_key(&stream));
    Ok(cuts.values().fold(others, |position, (_, cut)| position.latest(cut)))
}
