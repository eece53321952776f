//! Computing a view from its expired history and the retained events, where plain SQL would miss what has expired.

use std::sync::Arc;

use datafusion::execution::SendableRecordBatchStream;
use datafusion::logical_expr::LogicalPlan;
use dovetail_shared_logic::state::Stack;
use dovetail_shared_logic::view::{Collectors, CompiledView, Room};
use dovetail_shared_logic::{Error, Position, Result};
use dovetail_storage::Storage;
use dovetail_storage::manifest::Manifest;
use dovetail_storage::runs::history;

use crate::Engine;
use crate::update::{Scan, isolated};

impl Engine {
    /// Runs `plan` over the parts of a live `view`, as they are at `position`. No batch view or delta is read.
    pub async fn rebuild(
        &self,
        manifest: &Arc<Manifest>,
        position: &Position,
        view: CompiledView,
        plan: LogicalPlan,
    ) -> Result<SendableRecordBatchStream> {
        let (storage, bytes, wanted) = (self.storage.clone(), self.memory_bytes / 4, Arc::new(()));
        let (held, end, caller) = (manifest.clone(), position.clone(), Arc::downgrade(&wanted));
        let computing = tokio::task::spawn_blocking(move || {
            let check =
                || caller.upgrade().map(drop).ok_or_else(|| Error::unavailable("the caller has left"));
            let room = Room { bytes, files: &*storage.run_files, check: &check };
            isolated(|| stacks(&storage, &held, &view, &end, room))
        });
        let stacks = computing.await.map_err(|error| Error::internal(error.to_string()))??;
        drop(wanted);
        self.run(manifest, position, plan, &|_, part| Ok(stacks[part].clone())).await
    }
}

fn stacks(
    storage: &Storage,
    manifest: &Arc<Manifest>,
    view: &CompiledView,
    position: &Position,
    room: Room,
) -> Result<Vec<Stack>> {
    let mut stacks = history::stacks(&*storage.store, view, &manifest.history(view.view.id))?;
    let mut collectors = Collectors::new(view, room);
    for (stream, reader, piece) in
        Scan::new(storage, manifest, [view], &Position::default(), position)?.pieces
    {
        for events in reader.read(&piece) {
            (room.check)()?;
            collectors.add_events(stream, &events?)?;
        }
    }
    for (number, part) in view.parts.iter().enumerate() {
        collectors.recompute(number, &stacks)?;
        let stack = &mut stacks[number];
        stack.runs.extend(collectors.close(number)?.runs);
        stack.runs = Vec::from_iter(room.files.spill(view, part, stack.merge(0..stack.runs.len()))?);
    }
    CompiledView::check(&stacks[view.errors_part()])?;
    Ok(stacks)
}
