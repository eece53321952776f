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

use dovetail_shared_logic::catalog::{Catalog, StreamId, StreamOptions, View, ViewId};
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
    /// How many of its entries `DELETE` has removed.
    #[serde(default)]
    pub erased: u64,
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
        let catalog = Arc::new(self.catalog.apply(change)?);
        let before = std::mem::replace(&mut self.catalog, catalog);
        if let Some(id) = change.rewritten.filter(|_| !change.drops_history) {
            self.check_versions(&before, id)?;
        }
        if let Some(view) = change.cascade().find(|view| self.history(view.id).files().next().is_some()) {
            return Err(Error::conflict(format!(
                "CASCADE would drop {}, whose history of expired events cannot be computed again: to give that up, drop \
                 the view by its name",
                view.name
            )));
        }
        for (old, new) in change.successions() {
            let own = old.map(|old| self.history(old.id)).unwrap_or_default();
            // A plain view has none, and reads that of the views below it as it is.
            let lower = self.catalog.below(new).into_iter().skip(1).filter(|_| new.mode.is_some());
            let lower = lower.filter_map(|view| self.histories.get(&view.id)).cloned().collect_vec();
            if own.shares.is_empty() && lower.is_empty() {
                continue;
            }
            let reads_the_same = old.is_some_and(|old| old.views == new.views);
            let (history, lacking) = self.inherited(environment, new, &own, reads_the_same)?;
            let is_kept =
                |share: &Share| history.share(share.recipe).is_some_and(|it| it.events >= share.events);
            let lost = own.shares.iter().find(|share| !share.files.is_empty() && !is_kept(share));
            let lacked = lacking.into_iter().find(|&stream| lower.iter().any(|it| it.holds(stream)));
            match (lost, lacked) {
                _ if change.drops_history => {}
                (Some(share), _) => return Err(self.loss(new, share.stream, "would lose its history")),
                (_, Some(stream)) => return Err(self.loss(new, stream, "could not take over the history")),
                (None, None) => {}
            }
            if !history.shares.is_empty() {
                self.histories.insert(new.id, Arc::new(history));
            }
        }
        Ok(())
    }

    /// The shares of a new definition, and the streams for which it has none.
    fn inherited(
        &self,
        environment: &Environment,
        view: &Arc<View>,
        own: &History,
        reads_the_same: bool,
    ) -> Result<(History, BTreeSet<StreamId>)> {
        let (mut history, mut lacking) = (History::default(), BTreeSet::new());
        if view.mode.is_none() {
            return Ok((history, lacking));
        }
        let intakes = |view| Ok::<_, Error>(CompiledView::live(environment, &self.catalog, view)?.intakes);
        let (streams, lower) = self.catalog.sources(view, |lower| lower.mode.is_some());
        let lower: Vec<_> =
            lower.into_iter().map(|it| intakes(it).map(|all| (all, self.history(it.id)))).try_collect()?;
        for Intake { stream, recipe, .. } in intakes(view)? {
            // One part serves every way in which the view comes by these entries, so they must agree on its history.
            let ways = lower.iter().filter(|(intakes, _)| intakes.iter().any(|it| it.recipe == recipe));
            let ways = ways.map(|(_, history)| history.share(recipe));
            let mut ways = ways.chain(streams.contains(&stream).then(|| own.share(recipe))).peekable();
            let share = match own.share(recipe) {
                kept if ways.peek().is_none() || kept.is_some() && reads_the_same => kept,
                _ => ways
                    .dedup_by(|a, b| a.map(Share::extent) == b.map(Share::extent))
                    .exactly_one()
                    .ok()
                    .flatten(),
            };
            match share {
                Some(share) => history.set(share.clone()),
                None => _ = lacking.insert(stream),
            }
        }
        Ok((history, lacking))
    }

    /// Only replaced versions of a row expire. Under another key or order, some of them would have been current.
    fn check_versions(&self, before: &Catalog, id: StreamId) -> Result<()> {
        let Some((old, new)) = before.stream(id).zip(self.catalog.stream(id)) else { return Ok(()) };
        let order = |it: &StreamOptions| (it.primary_key.clone(), it.version.clone(), it.event_time.clone());
        let expired = self.expired(id).events;
        if expired == 0 || old.options.primary_key.is_empty() || order(&old.options) == order(&new.options) {
            return Ok(());
        }
        Err(Error::conflict(format!(
            "{expired} replaced versions of the rows of {} have expired, and some might be current after this change. To \
             go on with the retained ones, add WITH (history = 'drop')",
            old.name
        )))
    }

    fn loss(&self, view: &View, stream: StreamId, what: &str) -> Error {
        let stream = self.catalog.stream(stream).map_or("", |stream| &stream.name);
        Error::conflict(format!(
            "{} {what} of the expired events of {stream}, and that cannot be computed again. A plain view or a query \
             can build on a view as it is. To start from the retained events instead, add WITH (history = 'drop')",
            view.name
        ))
    }
}

impl Share {
    /// Equal for two shares of one recipe that hold the same.
    fn extent(&self) -> (u64, u64) {
        (self.events, self.erased)
    }
}
