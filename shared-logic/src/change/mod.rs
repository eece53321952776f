//! Changes to the catalog, as two pure steps.
//!
//! [`Catalog::plan`] validates a definition and gives ids to what it creates. [`Catalog::apply`] makes the
//! new catalog. A backfill of hours may lie between the two, so a change records what it relied on, and
//! `apply` refuses it if any of that has moved.
//!
//! A view is inlined into the views that read it. Replacing one therefore changes the meaning of all its
//! dependants, and they get new ids in the same change.

mod indexes;
mod schema;
#[cfg(test)]
mod tests;
mod validate;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::catalog::{Catalog, Column, Mode, Stream, StreamId, View, ViewId, rejects};
use crate::statement::{self, Definition};
use crate::view::{self, CompiledView};
use crate::{Environment, Error, Result};

/// What a change does, as `(action, kind, name)`. An action is `create`, `alter`, `replace` or `drop`,
/// and a kind is `stream`, `view`, `materialized view` or `index`.
pub type Summary = Vec<(&'static str, &'static str, String)>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    /// In order: a view comes after the views that it reads.
    edits: Vec<Edit>,
    last_id: u64,
    /// The views that the new views read and that stay as they are. A view's id also stands for
    /// everything below it.
    reads: BTreeMap<String, ViewId>,
}

/// What one name stood for, and what it will stand for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Edit {
    name: String,
    old: Option<Object>,
    new: Option<Object>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Object {
    Stream(Arc<Stream>),
    View(Arc<View>),
}

impl Object {
    fn id(&self) -> u64 {
        match self {
            Self::Stream(stream) => stream.id.0,
            Self::View(view) => view.id.0,
        }
    }

    fn kind(&self) -> &'static str {
        match self {
            Self::Stream(_) => "stream",
            Self::View(view) if view.mode.is_some() => "materialized view",
            Self::View(_) => "view",
        }
    }

    fn is_read_by(&self, reader: &View) -> bool {
        match self {
            Self::Stream(stream) => reader.streams.contains_key(&stream.id),
            Self::View(view) => reader.views.contains(&view.name),
        }
    }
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
        self.new_views().filter(|view| view.mode.is_some()).cloned().collect()
    }

    pub fn summary(&self) -> Summary {
        let line = |edit: &Edit| {
            if let Some((action, index)) = edit.index() {
                return Some((action, "index", index.name.clone()));
            }
            let (action, object) = match (&edit.old, &edit.new) {
                (None, new) => ("create", new.as_ref()?),
                (Some(old), None) => ("drop", old),
                (Some(_), Some(new @ Object::Stream(_))) => ("alter", new),
                (Some(_), Some(new @ Object::View(_))) => ("replace", new),
            };
            Some((action, object.kind(), edit.name.clone()))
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
        self.edits.iter().any(|edit| edit.name == name)
    }
}

impl Catalog {
    /// Validates a definition against this catalog. The change is empty if there is nothing to do.
    pub fn plan(&self, environment: &Environment, definition: &Definition) -> Result<Change> {
        let edits = match definition {
            Definition::CreateStream { name, columns, options, if_not_exists } => match self.object(name) {
                Some(Object::Stream(_)) if *if_not_exists => Vec::new(),
                Some(taken) => return Err(already_exists(&taken, name)),
                None => {
                    let stream = validate::stream(StreamId(self.last_id + 1), name, columns, options)?;
                    vec![self.edit(name, Some(Object::Stream(stream)))]
                }
            },
            Definition::AddColumn { stream, column, if_not_exists } => {
                self.add_column(stream, column, *if_not_exists)?
            }
            Definition::AcceptGap { stream } if self.all_streams().any(|known| known.name == *stream) => {
                Vec::new()
            }
            Definition::AcceptGap { stream } => return Err(self.missing("stream", stream)),
            Definition::CreateView { name, query, mode, changelog, or_replace, if_not_exists } => {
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
            Definition::DropStream { name, if_exists } => self.drop_object(name, "stream", *if_exists)?,
            Definition::DropView { name, if_exists } => self.drop_object(name, "view", *if_exists)?,
        };
        let ids = edits.iter().filter_map(|edit| edit.new.as_ref()).map(Object::id);
        let mut change = Change { last_id: ids.fold(self.last_id, u64::max), edits, reads: BTreeMap::new() };
        let read = change.new_views().flat_map(|view| &view.views).filter(|name| !change.edits(name));
        change.reads = read.filter_map(|name| Some((name.clone(), self.views.get(name)?.id))).collect();
        Ok(change)
    }

    /// The catalog after a change, or a conflict if the change no longer fits.
    pub fn apply(&self, change: &Change) -> Result<Self> {
        if let Some(reason) = self.conflict(change) {
            return Err(Error::conflict(format!("{reason} in the meantime: run the statement again")));
        }
        let mut next = self.clone();
        change.edits.iter().for_each(|edit| next.perform(edit));
        next.last_id = self.last_id.max(change.last_id);
        Ok(next)
    }

    fn conflict(&self, change: &Change) -> Option<String> {
        for edit @ Edit { name, old, new } in &change.edits {
            if self.object(name) != *old {
                return Some(format!("{name} was created, changed or dropped"));
            }
            let (old_id, new_id) = (old.as_ref().map(Object::id), new.as_ref().map(Object::id));
            if old_id == new_id {
                continue;
            }
            if new_id.is_some_and(|id| self.ids().contains(&id)) {
                return Some(format!("another definition took the id meant for {name}"));
            }
            let mut readers = old.iter().filter(|_| edit.index().is_none()).flat_map(|old| self.readers(old));
            if let Some(reader) = readers.find(|reader| !change.edits(&reader.name)) {
                return Some(format!("the view {} began to read {name}", reader.name));
            }
        }
        // A stream may have gained columns, since each view pins the ones that it sees.
        let orphaned = |view: &&Arc<View>| view.streams.keys().any(|id| self.stream(*id).is_none());
        if let Some(view) = change.new_views().find(orphaned) {
            return Some(format!("a stream that {} reads was dropped", view.name));
        }
        if let Some(rival) = change.new_views().find_map(|view| self.rival_for_changelog(view)) {
            return Some(format!("the view {rival} took the same changelog"));
        }
        let moved = change.reads.iter().find(|(name, id)| self.views.get(*name).is_none_or(|v| v.id != **id));
        moved.map(|(name, _)| format!("the view {name} was replaced or dropped"))
    }

    fn perform(&mut self, edit: &Edit) {
        self.streams.remove(&edit.name);
        self.views.remove(&edit.name);
        match edit.new.clone() {
            Some(Object::Stream(stream)) => self.streams.extend([(edit.name.clone(), stream)]),
            Some(Object::View(view)) => self.views.extend([(edit.name.clone(), view)]),
            None => {}
        }
    }

    fn add_column(&self, name: &str, column: &Column, if_not_exists: bool) -> Result<Vec<Edit>> {
        let Some(Object::Stream(stream)) = self.object(name) else {
            return Err(self.missing("stream", name));
        };
        match stream.column(&column.name) {
            Some(_) if if_not_exists => Ok(Vec::new()),
            Some(_) => {
                Err(Error::conflict(format!("the stream {name} already has a column {}", column.name)))
            }
            None => Ok(vec![self.edit(name, Some(Object::Stream(validate::extended(&stream, column)?)))]),
        }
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
        let new = Arc::new(View { indexes: old.indexes.clone(), ..Arc::unwrap_or_clone(new) });
        if !new.indexes.is_empty() {
            if !matches!(mode, Some(Mode::Lambda | Mode::Kappa)) {
                return Err(Error::conflict(format!(
                    "only a view that is kept current can have an index: drop those of {name} first"
                )));
            }
            self.compiles(environment, &new).map_err(|error| error.within("drop the view's index first"))?;
        }
        let dependants = self.dependants(old);
        if let Some(looped) = [old].into_iter().chain(&dependants).find(|view| new.views.contains(&view.name))
        {
            let through =
                if looped.name == *name { String::new() } else { format!(" through {}", looped.name) };
            return Err(Error::invalid(format!("the view {name} would read itself{through}")));
        }

        let mut last_id = new.id.0;
        let mut edits = vec![self.edit(name, Some(Object::View(new)))];
        let mut next = self.clone();
        next.perform(&edits[0]);
        for dependant in dependants {
            last_id += 1;
            let renewed = Arc::new(View { id: ViewId(last_id), ..View::clone(&dependant) });
            let edit = self.edit(&renewed.name, Some(Object::View(renewed.clone())));
            next.perform(&edit);
            next.compiles(environment, &renewed).map_err(|error| {
                error.within(format!(
                    "replacing {name} would break {}, so change or drop that first",
                    edit.name
                ))
            })?;
            edits.push(edit);
        }
        Ok(edits)
    }

    fn drop_object(&self, name: &str, kind: &str, if_exists: bool) -> Result<Vec<Edit>> {
        let object = match self.object(name) {
            Some(object) if object.kind().ends_with(kind) => object,
            None if if_exists && name != rejects().name => return Ok(Vec::new()),
            _ => return Err(self.missing(kind, name)),
        };
        let readers = self.readers(&object).map(|view| &view.name).join(", ");
        if readers.is_empty() {
            return Ok(vec![self.edit(name, None)]);
        }
        Err(Error::conflict(format!("{name} cannot be dropped while views read it: first drop {readers}")))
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
        match view.mode {
            Some(_) => CompiledView::new(environment, self, view).map(drop),
            None => view::schema(environment, self, view, crate::meaning::Audience::Text).map(drop),
        }
    }

    /// Every view that reads `view`, directly or not, each after those that it reads.
    fn dependants(&self, view: &View) -> Vec<Arc<View>> {
        let (mut affected, mut dependants) = (BTreeSet::from([&view.name]), Vec::new());
        let (mut waiting, mut passed) =
            (self.views.values().sorted_by_key(|view| view.id).collect_vec(), BTreeSet::new());
        while let Some(next) =
            waiting.iter().position(|view| view.views.iter().all(|name| passed.contains(name)))
        {
            let candidate = waiting.remove(next);
            passed.insert(&candidate.name);
            if candidate.views.iter().any(|name| affected.contains(name)) {
                affected.insert(&candidate.name);
                dependants.push(candidate.clone());
            }
        }
        dependants
    }

    fn readers<'a>(&'a self, object: &'a Object) -> impl Iterator<Item = &'a Arc<View>> {
        self.views.values().filter(|view| object.is_read_by(view))
    }

    fn ids(&self) -> impl Iterator<Item = u64> {
        self.streams.values().map(|stream| stream.id.0).chain(self.views.values().map(|view| view.id.0))
    }

    fn object(&self, name: &str) -> Option<Object> {
        let stream = self.streams.get(name).cloned().map(Object::Stream);
        stream.or_else(|| self.views.get(name).cloned().map(Object::View))
    }

    fn edit(&self, name: &str, new: Option<Object>) -> Edit {
        Edit { name: name.to_owned(), old: self.object(name), new }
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
        Object::Stream(_) => "choose another name, or change it with ALTER STREAM",
        Object::View(_) => "choose another name, or change it with CREATE OR REPLACE",
    };
    Error::conflict(format!("a {} named {name} already exists: {advice}", object.kind()))
}
