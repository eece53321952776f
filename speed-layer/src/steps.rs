//! The speed layer without its thread and its timers, so that a simulation decides what happens when.

use dovetail_shared_logic::{Error, Result};
use dovetail_storage::Storage;
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::drift::{self, Landing};
use crate::handoff::Handoff;
use crate::{Options, SpeedLayer};

pub struct SpeedSteps {
    layer: SpeedLayer,
    ready: Option<Handoff>,
    landed: mpsc::UnboundedReceiver<Landing>,
}

impl SpeedSteps {
    /// Call it within a runtime's context.
    pub fn new(storage: Storage, options: Options) -> Self {
        let (layer, landed) = SpeedLayer::new(storage, options, CancellationToken::new());
        Self { layer, ready: None, landed }
    }

    /// Brings the snapshot to the end of the log. New deltas are built in one turn, and served from the next.
    pub fn turn(&mut self) -> Result<()> {
        let layer = &mut self.layer;
        layer.retry = layer.retry.map(|_| Instant::now());
        layer.step(self.ready.take());
        let built = layer.building.take().map(|building| layer.runtime.block_on(building));
        self.ready = built.transpose().map_err(|panic| Error::internal(panic.to_string()))?;
        let Some(current) = &layer.current else { return Ok(()) };
        drift::record(&layer.updater.storage, &current.manifest, self.landed.try_recv().ok().as_ref())
    }
}
