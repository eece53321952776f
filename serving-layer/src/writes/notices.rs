//! What the reply to a statement says about expired history.

use dovetail_shared_logic::catalog::{Frozen, StreamId, View};
use dovetail_storage::jobs::Erase;
use dovetail_storage::manifest::Manifest;
use itertools::Itertools;

/// Says so if a materialized view lacks what some expired events would have added to it.
pub(crate) fn of_new_view(manifest: &Manifest, view: &View) -> Option<String> {
    let history = manifest.history(view.id);
    let lack = |id: StreamId| {
        let kept = history.shares.iter().filter(|share| share.stream == id).map(|share| share.events).min();
        let (stream, missed) =
            (manifest.catalog.stream(id)?, manifest.expired(id).events - kept.unwrap_or(0));
        // Of a stream with a primary key, only replaced versions expire.
        let matters = stream.options.primary_key.is_empty() || view.query.to_lowercase().contains("history");
        (missed > 0 && matters).then(|| format!("{}, without the {missed} that had expired", stream.name))
    };
    let lacks = manifest.catalog.read_by(view).into_iter().filter_map(lack).join(", and of ");
    (view.mode.is_some() && !lacks.is_empty())
        .then(|| format!("{} starts from the retained events of {lacks}", view.name))
}

/// Names the views and tables that a `DELETE` has not reached.
pub(super) fn after_erasure(manifest: &Manifest, erase: &Erase) -> Option<String> {
    let streams = match erase.view {
        Some(view) => manifest.history(view).shares.iter().map(|share| share.stream).collect(),
        None => vec![erase.stream],
    };
    let keepers = streams.iter().flat_map(|&stream| manifest.keepers(stream));
    let views = keepers.filter(|view| Some(view.id) != erase.view).map(|view| &view.name).unique().join(", ");
    let has_read = |frozen: &Frozen| frozen.position.iter().any(|(stream, ..)| streams.contains(&stream));
    let tables =
        manifest.catalog.streams.values().filter(|table| table.frozen.as_ref().is_some_and(has_read));
    let tables = tables.map(|table| &table.name).join(", ");
    let places =
        [("events that have expired live on in the history of", views), ("frozen results are in", tables)];
    let places = places
        .iter()
        .filter(|(_, names)| !names.is_empty())
        .map(|(what, names)| format!("{what} {names}; "))
        .join("");
    (!places.is_empty()).then(|| format!("{places}DELETE FROM each that may hold these too"))
}
