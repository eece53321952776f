//! What passes between a job and the executors. Both run the same release, so none of it is versioned.

use std::sync::Arc;
use std::time::Duration;

use dovetail_shared_logic::catalog::View;
use dovetail_shared_logic::state::{LAYOUT_VERSION, Slice};
use dovetail_shared_logic::{Error, Position, Result};
use dovetail_storage::manifest::{BatchView, Manifest, RunFile};
use serde::{Deserialize, Serialize};

use crate::compute::Finished;

/// The files of each part of a view.
pub type PartFiles = Vec<Vec<RunFile>>;

/// All that the scheduler sees of a task.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ticket {
    pub release: String,
    pub namespace: String,
    /// The path of its [`Order`]. Deleting the order withdraws the task, whether it waits or runs.
    pub order: String,
}

impl Ticket {
    pub fn new(namespace: &str, order: String) -> Self {
        Self { release: release(), namespace: namespace.to_owned(), order }
    }

    /// The path of its [`Pulse`].
    pub fn pulse(&self) -> String {
        format!("{}.pulse", self.order)
    }

    /// Another release might compile a view into other state.
    pub fn check_release(&self) -> Result<()> {
        if self.release == release() {
            return Ok(());
        }
        Err(Error::unavailable(format!(
            "an executor runs Dovetail {} and the batch layer runs {}; give both the same release",
            release(),
            self.release
        )))
    }
}

fn release() -> String {
    format!("{} (state layout {LAYOUT_VERSION})", env!("CARGO_PKG_VERSION"))
}

#[derive(Serialize, Deserialize)]
pub struct Order {
    /// The id of the job's writer.
    pub writer: String,
    /// Lists only the files that this task must read. It may have definitions that are not yet committed.
    pub manifest: Arc<Manifest>,
    pub events_per_second: Option<u64>,
    pub step: Step,
}

#[derive(Serialize, Deserialize)]
pub enum Step {
    /// Collect the state of the events after `from`.
    Scan { views: Vec<Arc<View>>, from: Position },
    /// Stack what the scans gained on `base`, and make a batch view of it.
    Finish { view: Arc<View>, base: Option<Arc<BatchView>>, gained: PartFiles },
    /// Take one of the steps into which the finish of a large view is split.
    Split { view: Arc<View>, files: PartFiles, step: SplitStep },
}

/// Each works on the files that come with it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum SplitStep {
    /// Write the view's expired history as runs.
    Recall,
    /// Merge a slice of a part into one file.
    Merge { part: usize, slice: Slice },
    /// Collect a slice of an operator's rows.
    Operate { stage: usize, slice: Slice },
    /// Make a batch view of the merged parts.
    Seal,
}

/// An inner error is one view's own.
#[derive(Serialize, Deserialize)]
pub(crate) enum Reply {
    /// The runs that each view has gained, with the time that it took.
    Gained(Vec<Result<(PartFiles, Duration)>>),
    Finished(Result<Finished>),
    /// The view must be computed in full.
    BaseUnreadable,
}

/// A running task rewrites this now and then, to show that it lives and how far it is.
#[derive(Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pulse {
    /// Differs each time that an executor starts the task.
    pub attempt: String,
    pub beat: u64,
    pub events: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ticket_of_another_release_is_refused() {
        let ticket = Ticket::new("n", "views/order".into());
        assert_eq!(ticket.check_release(), Ok(()));
        let error = Ticket { release: "0.0.1".into(), ..ticket }.check_release().unwrap_err();
        assert!(error.message.contains("0.0.1"), "{error}");
    }
}
