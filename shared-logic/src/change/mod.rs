//! Changes to the catalog, as two pure steps.
//!
//! [`Catalog::plan`] validates a definition and gives ids to what it creates. [`Catalog::apply`] makes the
//! new catalog. A backfill of hours may lie between the two, so a change records what it relied on, and
//! `apply` refuses it if any of that has moved.
//!
//! A view is inlined into the views that read it. Replacing one therefore changes the meaning of all its
//! dependants, and they get new ids in the same change.

mod alter;
mod edit;
mod follow;
mod functions;
mod indexes;
mod policies;
mod rewording;
mod schema;
mod sinks;
#[cfg(test)]
mod tests;
mod validate;

use std::collections::BTreeMap;
use std::sync::Arc;

use edit::{Edit, Object};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::catalog::{Catalog, Frozen, Mode, Stream, StreamId, StreamOptions, View, ViewId, rejects};
use crate::meaning::Output;
use crate::statement::{self, Definition};
use crate::view::{self, CompiledView};
use crate::{Environment, Error, Result};

/// What a change does, as `(action, kind, name)`. An action is `create`, `alter`, `rename`, `replace` or `drop`,
/// and a kind is `stream`, `table`, `view`, `materialized view`, `index`, `function`, `sink` or `policy`.
pub type Summary = Vec<(&'static str, &'static str, String)>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    /// In order: a view comes after the views that it reads.
    edits: Vec<Edit>,
    last_id: u64,
    /// The views that the new views read and that stay as they are. A view's id also stands for
    /// everything below it.
    reads: BTreeMap<String, ViewId>,
    /// Likewise the functions that anything new calls.
    #[serde(default)]
    calls: BTreeMap<String, u64>,
    /// The streams that they read, as they were.
    #[serde(default)]
    revisions: BTreeMap<String, usize>,
    /// The stream whose stored events must be checked and rewritten before the change is applied.
    #[serde(default)]
    pub rewritten: Option<StreamId>,
    /// Whether the user lets views lose their expired history.
    #[serde(default)]
    pub drops_history: bool,
}

impl Change {
    pub fn is_empty(&self) -> bool {
        self.edits.is_empty()
    }

    /// The highest id that the change took. Unless the change is applied at once, the catalog's `last_id`
    /// must be raised to this in the commit that plans it, so that nothing else gets the same ids.
    pub fn last_id(&self) -> u64 {
        self.last_id
    }

    /// The materialized views, under their new ids, whose history must be computed before the change is
    /// applied.
    pub fn backfills(&self) -> Vec<Arc<View>> {
        self.successions().map(|(_, new)| new).filter(|view| view.mode.is_some()).cloned().collect()
    }

    /// Whether the batch layer has work to do before it can be applied.
    pub fn needs_job(&self) -> bool {
        self.rewritten.is_some() || !self.backfills().is_empty()
    }

    /// Each view that gets a new id, after the one that it replaces, if any. Those that it reads come before it.
    pub fn successions(&self) -> impl Iterator<Item = (Option<&Arc<View>>, &Arc<View>)> {
        self.edits.iter().filter(|edit| !edit.keeps_id()).filter_map(|edit| match (&edit.old, &edit.new) {
            (Some(Object::View(old)), Some(Object::View(new))) => Some((Some(old), new)),
            (_, Some(Object::View(new))) => Some((None, new)),
            _ => None,
        })
    }

    pub fn summary(&self) -> Summary {
        let line = |edit: &Edit| {
            if let Some((action, kind, name)) = edit.attachment() {
                return Some((action, kind, name.to_owned()));
            }
            let (action, object) = match (&edit.old, &edit.new) {
                (None, new) => ("create", new.as_ref()?),
                (Some(old), None) => ("drop", old),
                (Some(old), Some(new)) if old == new => return None,
                (Some(_), Some(new)) if new.name() != edit.name => ("rename", new),
                (Some(_), Some(new)) if edit.keeps_id() => ("alter", new),
                (Some(_), Some(new)) => ("replace", new),
            };
            Some((action, object.kind(), object.name().to_owned()))
        };
        self.edits.iter().filter_map(line).collect()
    }

    /// The streams that the change creates or alters. Whether events can be decoded for them is still to be checked.
    pub fn new_streams(&self) -> impl Iterator<Item = &Arc<Stream>> {
        self.edits.iter().filter_map(|edit| match &edit.new {
            Some(Object::Stream(stream)) => Some(stream),
            _ => None,
        })
    }

    fn new_views(&self) -> impl Iterator<Item = &Arc<View>> {
        self.edits.iter().filter_map(|edit| match &edit.new {
            Some(Object::View(view)) => Some(view),
            _ => None,
        })
    }

    fn edits(&self, name: &str) -> bool {
        self.edits.iter().any(|edit| edit.name == name && !edit.is_of_function())
    }

    fn edits_function(&self, name: &str) -> bool {
        self.edits.iter().any(|edit| edit.name == name && edit.is_of_function())
    }

    /// The views that `CASCADE` drops beside what the statement names.
    pub fn cascade(&self) -> impl Iterator<Item = &Arc<View>> {
        self.edits.iter().rev().skip(1).filter_map(|edit| match (&edit.old, &edit.new) {
            (Some(Object::View(view)), None) => Some(view),
            _ => None,
        })
    }
}

impl Catalog {
    /// Validates a definition against this catalog. The change is empty if there is nothing to do.
    pub fn plan(&self, environment: &Environment, definition: &Definition) -> Result<Change> {
        let change = self.plan_edits(environment, definition)?;
        self.check_policies(environment, &change)?;
        Ok(change)
    }

    fn plan_edits(&self, environment: &Environment, definition: &Definition) -> Result<Change> {
        let edits = match definition {
            Definition::AlterStream { stream, alteration, drops_history } => {
                let change = self.alter_stream(environment, stream, alteration)?;
                return Ok(Change { drops_history: *drops_history, ..change });
            }
            Definition::Rename { kind, name, to } => self.rename(environment, kind, name, to)?,
            Definition::Drop { kind, name, if_exists, cascades } => {
                self.drop_object(name, kind, *if_exists, *cascades)?
            }
            Definition::CreateStream { name, columns, options, if_not_exists } => match self.object(name) {
                Some(Object::Stream(_)) if *if_not_exists => Vec::new(),
                Some(taken) => return Err(already_exists(&taken, name)),
                None => {
                    let stream =
                        Stream::new(StreamId(self.last_id + 1), name, columns.clone(), (**options).clone());
                    vec![self.edit(name, Some(Object::Stream(validate::stream(stream)?)))]
                }
            },
            Definition::AddColumn { stream, column, if_not_exists } => {
                self.add_column(stream, column, *if_not_exists)?
            }
            Definition::AcceptGap { stream } if self.all_streams().any(|known| known.name == *stream) => {
                Vec::new()
            }
            Definition::AcceptGap { stream } => return Err(self.missing("stream", stream)),
            Definition::CreateView { name, query, mode, changelog, or_replace, if_not_exists, .. } => {
                let changelog = changelog.as_deref();
                match self.object(name) {
                    Some(Object::View(_)) if *if_not_exists => Vec::new(),
                    Some(Object::View(old)) if *or_replace => {
                        self.replace_view(environment, &old, query, *mode, changelog)?
                    }
                    Some(taken) => return Err(already_exists(&taken, name)),
                    None => {
                        validate::object_name(name)?;
                        vec![self.edit(
                            name,
                            Some(Object::View(self.define(environment, name, query, *mode, changelog)?)),
                        )]
                    }
                }
            }
            Definition::CreateIndex { view, index, if_not_exists } => {
                self.create_index(environment, view, index, *if_not_exists)?
            }
            Definition::DropIndex { name, if_exists } => self.drop_index(environment, name, *if_exists)?,
            Definition::CreateFunction { function, or_replace, .. } => {
                self.create_function(environment, function, *or_replace)?
            }
            Definition::DropFunction { name, if_exists } => self.drop_function(name, *if_exists)?,
            Definition::CreateSink { name, view, target, if_not_exists } => {
                self.create_sink(environment, name, view, target, *if_not_exists)?
            }
            Definition::CreatePolicy { name, on, condition, replaces } => {
                self.create_policy(name, on, condition, *replaces)?
            }
            Definition::DropPolicy { name, on, if_exists } => self.drop_policy(name, on, *if_exists)?,
            Definition::DropSink { name, if_exists } => self.drop_sink(name, *if_exists)?,
        };
        let drops_history = matches!(
            definition,
            Definition::CreateView { drops_history: true, .. }
                | Definition::CreateFunction { drops_history: true, .. }
        );
        Ok(Change { drops_history, ..self.change(edits) })
    }

    /// The definition of a table that is to hold the rows of a query with these columns.
    pub fn plan_table(&self, name: &str, columns: &[Output], mut frozen: Frozen) -> Result<Change> {
        self.check_free(name)?;
        let (columns, nuances): (Vec<_>, Vec<_>) =
            columns.iter().map(Output::frozen).collect::<Result<Vec<_>>>()?.into_iter().unzip();
        let nuances = columns.iter().zip(nuances);
        frozen.nuances =
            nuances.filter_map(|(column, nuance)| Some((column.name.clone(), nuance?))).collect();
        let table = Stream::new(StreamId(self.last_id + 1), name, columns, StreamOptions::default());
        let table = validate::stream(Stream { frozen: Some(frozen), ..table })?;
        Ok(self.change(vec![self.edit(name, Some(Object::Stream(table)))]))
    }

    /// Records what the edits rely on.
    fn change(&self, edits: Vec<Edit>) -> Change {
        let ids = edits.iter().filter_map(|edit| edit.new.as_ref()).map(Object::id);
        let mut change = Change { last_id: ids.fold(self.last_id, u64::max), edits, ..Change::default() };
        let sinks = change.new_views().flat_map(|view| &view.sinks);
        change.last_id = sinks.map(|sink| sink.id).fold(change.last_id, u64::max);
        let called = change.edits.iter().flat_map(|edit| match &edit.new {
            Some(Object::View(view)) => Some(&view.functions),
            Some(Object::Function(function)) => Some(&function.calls),
            _ => None,
        });
        let called = called.flatten().filter(|name| !change.edits_function(name));
        change.calls = called.filter_map(|name| Some((name.clone(), self.functions.get(name)?.id))).collect();
        let read = change.new_views().flat_map(|view| &view.views).filter(|name| !change.edits(name));
        change.reads = read.filter_map(|name| Some((name.clone(), self.views.get(name)?.id))).collect();
        let read = change.new_views().flat_map(|view| view.streams.keys()).filter_map(|&id| self.stream(id));
        let read = read.filter(|stream| stream.id != StreamId::REJECTS);
        change.revisions = read.map(|stream| (stream.name.clone(), stream.revision())).collect();
        change
    }

    fn replace_view(
        &self,
        environment: &Environment,
        old: &Arc<View>,
        query: &str,
        mode: Option<Mode>,
        changelog: Option<&str>,
    ) -> Result<Vec<Edit>> {
        let name = &old.name;
        let new = self.define(environment, name, query, mode, changelog)?;
        if has_definition(old, query, mode, changelog)? && old.streams == new.streams {
            return Ok(Vec::new());
        }
        let new = Arc::new(View {
            indexes: old.indexes.clone(),
            sinks: old.sinks.clone(),
            policies: old.policies.clone(),
            ..Arc::unwrap_or_clone(new)
        });
        self.check_sinks(environment, &new)?;
        if !new.indexes.is_empty() {
            if !matches!(mode, Some(Mode::Lambda | Mode::Kappa)) {
                return Err(Error::conflict(format!(
                    "only a view that is kept current can have an index: drop those of {name} first"
                )));
            }
            self.compiles(environment, &new).map_err(|error| error.within("drop the view's index first"))?;
        }
        let dependants = self.dependants([&Object::View(old.clone())]);
        if let Some(looped) = [old].into_iter().chain(&dependants).find(|view| new.views.contains(&view.name))
        {
            let through =
                if looped.name == *name { String::new() } else { format!(" through {}", looped.name) };
            return Err(Error::invalid(format!("the view {name} would read itself{through}")));
        }

        self.with_renewed(environment, vec![self.edit(name, Some(Object::View(new)))], dependants)
    }

    /// `edits`, which replace something, and then a new id for each of the views that depend on that.
    fn with_renewed(
        &self,
        environment: &Environment,
        mut edits: Vec<Edit>,
        dependants: Vec<Arc<View>>,
    ) -> Result<Vec<Edit>> {
        let mut next = self.clone();
        edits.iter().for_each(|edit| next.perform(edit));
        let last_id = edits.iter().flat_map(|edit| &edit.new).map(Object::id).fold(self.last_id, u64::max);
        for (dependant, id) in dependants.into_iter().zip(last_id + 1..) {
            let renewed = Arc::new(View { id: ViewId(id), ..View::clone(&dependant) });
            let edit = self.edit(&renewed.name, Some(Object::View(renewed.clone())));
            next.perform(&edit);
            next.compiles(environment, &renewed).map_err(|error| {
                error.within(format!(
                    "replacing {} would break {}, so change or drop that first",
                    edits[0].name, edit.name
                ))
            })?;
            edits.push(edit);
        }
        Ok(edits)
    }

    fn drop_object(&self, name: &str, kind: &str, if_exists: bool, cascades: bool) -> Result<Vec<Edit>> {
        let object = match self.object(name) {
            Some(object) if object.kind().ends_with(kind) => object,
            None if if_exists && name != rejects().name => return Ok(Vec::new()),
            _ => return Err(self.missing(kind, name)),
        };
        let readers = self.readers(&object).map(|view| &view.name).join(", ");
        if !readers.is_empty() && !cascades {
            return Err(Error::conflict(format!(
                "{name} cannot be dropped while views read it: first drop {readers}"
            )));
        }
        let dependants = self.dependants([&object]);
        let names = dependants.iter().rev().map(|view| view.name.as_str()).chain([name]).collect_vec();
        if let Some((view, sink)) = self.sinks().find(|(view, _)| names.contains(&view.name.as_str())) {
            return Err(Error::conflict(format!(
                "{} cannot be dropped while it has a sink: first DROP SINK {}",
                view.name, sink.name
            )));
        }
        Ok(names.into_iter().map(|name| self.edit(name, None)).collect())
    }

    fn define(
        &self,
        environment: &Environment,
        name: &str,
        query: &str,
        mode: Option<Mode>,
        changelog: Option<&str>,
    ) -> Result<Arc<View>> {
        let mut view = view::define(environment, self, ViewId(self.last_id + 1), name, query, mode)?;
        view.changelog = changelog.map(str::to_owned);
        self.check_changelog(environment, &view)?;
        Ok(Arc::new(view))
    }

    fn check_changelog(&self, environment: &Environment, view: &View) -> Result<()> {
        let Some(topic) = &view.changelog else { return Ok(()) };
        match self.rival_for_changelog(view) {
            Some(rival) => {
                Err(Error::conflict(format!("{topic} is the changelog of {rival}: name another topic")))
            }
            None => view::key_columns(environment, self, view).map(drop),
        }
    }

    fn rival_for_changelog(&self, view: &View) -> Option<&str> {
        let is_rival = |other: &&Arc<View>| other.name != view.name && other.changelog == view.changelog;
        view.changelog.as_ref().and(self.views.values().find(is_rival)).map(|rival| rival.name.as_str())
    }

    fn compiles(&self, environment: &Environment, view: &Arc<View>) -> Result<()> {
        self.check_changelog(environment, view)?;
        self.check_sinks(environment, view)?;
        match view.mode {
            Some(_) => CompiledView::new(environment, self, view).map(drop),
            None => view::schema(environment, self, view, crate::meaning::Audience::Text).map(drop),
        }
    }

    /// Every view that reads any of `objects`, directly or not, each after those that it reads.
    fn dependants<'a>(&'a self, objects: impl IntoIterator<Item = &'a Object>) -> Vec<Arc<View>> {
        let mut found: BTreeMap<&str, &Arc<View>> = BTreeMap::new();
        let mut unseen = objects.into_iter().flat_map(|object| self.readers(object)).collect_vec();
        while let Some(view) = unseen.pop() {
            if found.insert(&view.name, view).is_none() {
                unseen.extend(self.views.values().filter(|reader| reader.views.contains(&view.name)));
            }
        }
        // A view has more views below it than any of those.
        found.into_values().sorted_by_cached_key(|view| (self.below(view).len(), view.id)).cloned().collect()
    }

    fn check_free(&self, name: &str) -> Result<()> {
        self.object(name)
            .map_or_else(|| validate::object_name(name), |taken| Err(already_exists(&taken, name)))
    }

    fn missing(&self, kind: &str, name: &str) -> Error {
        Error::invalid(match self.object(name) {
            Some(other) => format!("{name} is a {}, not a {kind}", other.kind()),
            None if name == rejects().name => format!("{name} is built in, and cannot be altered or dropped"),
            None => format!("there is no {kind} named {name}: SHOW {}S lists them", kind.to_uppercase()),
        })
    }
}

/// Compares syntax trees, so that layout, comments and the case of keywords do not count.
fn has_definition(view: &View, query: &str, mode: Option<Mode>, changelog: Option<&str>) -> Result<bool> {
    Ok(view.mode == mode
        && view.changelog.as_deref() == changelog
        && statement::parse_query(&view.query)? == statement::parse_query(query)?)
}

fn already_exists(object: &Object, name: &str) -> Error {
    let advice = match object {
        Object::Stream(table) if table.frozen.is_some() => "choose another name, or drop it first",
        Object::Stream(_) => "choose another name, or change it with ALTER STREAM",
        Object::View(_) | Object::Function(_) => "choose another name, or change it with CREATE OR REPLACE",
    };
    Error::conflict(format!("a {} named {name} already exists: {advice}", object.kind()))
}
