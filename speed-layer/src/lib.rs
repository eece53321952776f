//! The speed layer: it follows the log, keeps each view's delta current, and publishes snapshots.
//!
//! Streams that live views tie together form a *lane*, and each lane advances by itself. A job takes the states
//! of a lane's views from the [`board`], adds the new events to them, and gives them back. Each time, the board
//! publishes a snapshot: the newest state of every lane. With a slow view on `a` and a quick one on `b`:
//!
//! ```text
//! lane {a}    |------------ a: 0 to 900 ------------|
//! lane {b}       |- b: 0 to 1 -|  |- b: 1 to 2 -|
//! snapshots                 a:0 b:1          a:0 b:2   a:900 b:2
//! ```
//!
//! Whatever else takes long happens beside the lanes: building deltas from new cuts for a [`handoff`], merging
//! large tiers, and looking for drift. [`threads`] runs the jobs.
//!
//! Several processes may run the layer at once, [`sharing`] the partitions and the lanes. Each knows only its own share,
//! and starts afresh from the cuts when that changes. The delta store joins what they publish.

mod board;
mod budget;
mod catch_up;
mod compaction;
mod drift;
mod handoff;
mod job;
mod pools;
mod repair;
mod replay;
mod sharing;
mod spill;
#[cfg(feature = "simulation")]
mod steps;
mod threads;

use std::time::Duration;

use catch_up::Updater;
use dovetail_shared_logic::catalog::Slots;
use dovetail_storage::Storage;
#[cfg(feature = "simulation")]
pub use steps::SpeedSteps;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

/// An update that ends within this is finished even if its view is being dropped, so that only a view that would
/// hold up the `DROP` stops answering before it.
const DROP_GRACE: Duration = Duration::from_millis(100);

pub struct Options {
    /// What the deltas may hold. Near it an incremental run is requested, and past it they spill to files.
    pub memory_bytes: usize,
    /// Whether this process answers queries. If it does not, deltas are merged only as far as updates need.
    pub is_queried: bool,
}

pub struct SpeedLayer;

impl SpeedLayer {
    /// Runs until `stop`. The first snapshot is published at once, and its views are recovering.
    pub fn start(storage: Storage, options: Options, stop: CancellationToken) -> JoinHandle<()> {
        let (landings, landed) = mpsc::unbounded_channel();
        tokio::spawn(drift::reconcile(storage.clone(), landed));
        tokio::task::spawn_blocking(move || {
            let ((dealt, slots), stop) = (watch::channel(Slots::ALL), stop.child_token());
            std::thread::scope(|scope| {
                let _stop_on_panic = stop.clone().drop_guard();
                if storage.peers.is_some() {
                    scope.spawn(|| sharing::attend(&storage, &dealt, &stop));
                }
                while !stop.is_cancelled() {
                    let updater = Updater {
                        storage: storage.clone(),
                        stop: stop.child_token(),
                        drop_grace: DROP_GRACE,
                    };
                    threads::run(updater, &options, slots.clone(), landings.clone(), &stop);
                }
                storage.deltas.resign();
            });
        })
    }
}
