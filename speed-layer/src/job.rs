//! The work that the board gives out, and what comes back of it. A job runs without the board's lock.

use std::sync::Arc;

use dovetail_shared_logic::Position;
use dovetail_shared_logic::catalog::Lane;
use dovetail_storage::snapshot::{States, ViewState};

use crate::catch_up::{Cohort, INLINE_BYTES, Updater, trails};
use crate::compaction::{Merge, Merged};
use crate::handoff::Build;
use crate::replay::{self, Replay};

pub enum Job {
    /// Brings a lane's served states, and its shadows if it has any, to the same offsets of the log.
    Advance {
        lane: Arc<Lane>,
        cohorts: Vec<Cohort>,
        to: Position,
    },
    /// Makes the states of a lane's views after a start, at the position of `goal`. The lane stands still meanwhile.
    Recover {
        replay: Replay,
        goal: Cohort,
    },
    Build(Build),
    Merge(Merge),
}

pub enum Outcome {
    /// States to serve or to keep as shadows, and the lane if the job has done with it.
    Advanced {
        cohorts: Vec<Cohort>,
        released: Option<Arc<Lane>>,
    },
    /// New shadows. Those that follow no stream are level from the start.
    Built {
        shadows: Cohort,
        is_level: bool,
    },
    Merged(Merged),
}

impl Job {
    /// Returns the last outcome. Any that is ready before the job's end goes to `report`.
    pub fn run(self, updater: &Updater, report: &dyn Fn(Outcome)) -> Option<Outcome> {
        match self {
            Self::Advance { lane, mut cohorts, to } => {
                for cohort in &mut cohorts {
                    trails(&mut cohort.views).for_each(|trail| trail.record());
                    if cohort.position.covers(&to) {
                        cohort.memory.enforce(&updater.storage.run_files, &mut cohort.views);
                    } else {
                        cohort.advance(updater, &to, INLINE_BYTES);
                    }
                }
                Some(Outcome::Advanced { cohorts, released: Some(lane) })
            }
            Self::Recover { replay, goal } => {
                let opened = replay.open(&updater.storage, &goal.manifest);
                let (quick, slow): (States, States) =
                    opened.into_iter().partition(|(_, state)| is_quick(state));
                for group in
                    [quick, slow].into_iter().flat_map(|some| replay::from_cuts(updater, some, &goal))
                {
                    report(Outcome::Advanced { cohorts: vec![group], released: None });
                }
                Some(Outcome::Advanced { cohorts: Vec::new(), released: Some(replay.lane) })
            }
            Self::Build(build) => {
                build.run(updater, |shadows, lane| {
                    report(Outcome::Built { shadows, is_level: lane.streams.is_empty() });
                });
                None
            }
            Self::Merge(merge) => Some(Outcome::Merged(merge.run())),
        }
    }
}

/// Whether a replay costs no more than its events: it looks nothing up, and joins nothing.
fn is_quick(state: &ViewState) -> bool {
    state.kept.iter().all(|kept| kept.compiled.is_additive())
}
