//! Expired history: what events that are gone have added to a view, and how it passes to the view's next definition.
//!
//! It is filed by [recipe](dovetail_shared_logic::view::Intake). A new definition takes each share that it needs from
//! the one that it replaces, or from a view that it reads:
//!
//! ```text
//! t  = sum(v) by k                  has a share for that
//! t' = sum(v) * 2 by k              the same part, so it takes the share
//! t' = sum(v), min(v) by k          another part: refused, unless history = 'drop'
//! ```

use std::collections::BTreeSet;
use std::sync::Arc;

use dovetail_shared_logic::catalog::{StreamId, View, ViewId};
use dovetail_shared_logic::change::Change;
use dovetail_shared_logic::view::{CompiledView, Intake};
use dovetail_shared_logic::{Environment, Error, Result};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{Manifest, RunFile};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    pub shares: Vec<Share>,
}

/// What the expired events of one stream have added to one part.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    pub stream: StreamId,
    pub recipe: u64,
    /// How many events have expired since the view began to keep it.
    pub events: u64,
    /// Sorted runs, oldest first.
    pub files: Vec<RunFile>,
}

impl History {
    pub fn share(&self, recipe: u64) -> Option<&Share> {
        self.shares.iter().find(|share| share.recipe == recipe)
    }

    pub fn set(&mut self, share: Share) {
        self.shares.retain(|other| other.recipe != share.recipe);
        self.shares.push(share);
    }

    pub fn files(&self) -> impl Iterator<Item = &RunFile> {
        self.shares.iter().flat_map(|share| &share.files)
    }

    /// Whether anything of the stream's expired events lives on in it.
    pub fn holds(&self, stream: StreamId) -> bool {
        self.shares.iter().any(|share| share.stream == stream && !share.files.is_empty())
    }

    /// Fails if `view` would leave a share unread, and so lose it.
    pub fn check(&self, view: &CompiledView) -> Result<()> {
        if self.shares.iter().all(|share| view.intakes.iter().any(|intake| intake.recipe == share.recipe)) {
            return Ok(());
        }
        Err(Error::damaged(
            "its expired history was kept by another release, or with other versions of its functions: go back to \
             those, or drop the view to give that history up",
        ))
    }
}

impl Manifest {
    pub fn history(&self, view: ViewId) -> Arc<History> {
        self.histories.get(&view).cloned().unwrap_or_default()
    }

    /// The views in which anything of a stream's expired events lives on.
    pub fn keepers(&self, stream: StreamId) -> impl Iterator<Item = &Arc<View>> {
        self.catalog
            .materialized()
            .filter(move |view| self.histories.get(&view.id).is_some_and(|it| it.holds(stream)))
    }

    /// Changes the definitions, and gives the new ones their history. Refuses to lose any unasked.
    pub fn apply(&mut self, environment: &Environment, change: &Change) -> Result<()> {
        self.catalog = Arc::new(self.catalog.apply(change)?);
        for (old, new) in change.successions() {
            let own = old.and_then(|old| self.histories.get(&old.id)).cloned();
            // A plain view has none, and reads that of the views below it as it is.
            let lower = self.catalog.below(new).into_iter().skip(1).filter(|_| new.mode.is_some());
            let lower = lower.filter_map(|view| self.histories.get(&view.id)).cloned().collect_vec();
            let donors = lower.iter().chain(&own).cloned().collect_vec();
            if donors.is_empty() {
                continue;
            }
            let intakes = match new.mode {
                Some(_) => CompiledView::live(environment, &self.catalog, new)?.intakes,
                None => Vec::new(),
            };
            let mut history = History::default();
            let streams: BTreeSet<_> =
                donors.iter().flat_map(|it| &it.shares).map(|share| share.stream).collect();
            for stream in streams {
                let intakes = intakes.iter().filter(|intake| intake.stream == stream).copied().collect_vec();
                let mut shares = shares_for(&intakes, &donors);
                let holds = |history: &Arc<History>| history.holds(stream);
                let is_whole = match intakes.is_empty() {
                    true => !own.iter().any(holds),
                    false => shares.len() == intakes.len() || !donors.iter().any(holds),
                };
                if !is_whole && !change.drops_history {
                    return Err(self.loss(new, stream, own.is_some()));
                } else if !is_whole {
                    shares = shares_for(&intakes, &lower);
                }
                shares.into_iter().for_each(|share| history.set(share.clone()));
            }
            if !history.shares.is_empty() {
                self.histories.insert(new.id, Arc::new(history));
            }
        }
        Ok(())
    }

    fn loss(&self, view: &View, stream: StreamId, is_replaced: bool) -> Error {
        let (name, stream) = (&view.name, self.catalog.stream(stream).map_or("", |stream| &stream.name));
        let what = match is_replaced {
            true => format!("{name} would lose its history of the expired events of {stream}"),
            false => format!(
                "{name} would lack history of the expired events of {stream} that the views which it reads have"
            ),
        };
        Error::conflict(format!(
            "{what}, and that cannot be computed again. To keep it, leave the view as it is and put a plain view or \
             a query on it. To start from the retained events, add WITH (history = 'drop')"
        ))
    }
}

/// For each intake that any donor has a share for, the one that goes back furthest, and the first of equals.
fn shares_for<'a>(intakes: &[Intake], donors: &'a [Arc<History>]) -> Vec<&'a Share> {
    let best = |intake: &Intake| {
        donors
            .iter()
            .rev()
            .filter_map(|history| history.share(intake.recipe))
            .max_by_key(|share| share.events)
    };
    intakes.iter().filter_map(best).collect()
}
