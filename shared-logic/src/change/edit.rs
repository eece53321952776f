//! Edits: what one name stood for and what it will, and whether that still fits a catalog that may have moved on.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Change;
use crate::catalog::{Catalog, Function, Stream, View};
use crate::{Error, Result};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Edit {
    pub name: String,
    pub old: Option<Object>,
    /// It has another name if it is renamed.
    pub new: Option<Object>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Object {
    Stream(Arc<Stream>),
    View(Arc<View>),
    /// Functions have names of their own.
    Function(Arc<Function>),
}

impl Object {
    pub fn id(&self) -> u64 {
        match self {
            Self::Stream(stream) => stream.id.0,
            Self::View(view) => view.id.0,
            Self::Function(function) => function.id,
        }
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Stream(stream) => &stream.name,
            Self::View(view) => &view.name,
            Self::Function(function) => &function.name,
        }
    }

    pub fn kind(&self) -> &'static str {
        match self {
            Self::Stream(stream) => stream.kind(),
            Self::View(view) if view.mode.is_some() => "materialized view",
            Self::View(_) => "view",
            Self::Function(_) => "function",
        }
    }

    pub fn is_read_by(&self, reader: &View) -> bool {
        match self {
            Self::Stream(stream) => reader.streams.contains_key(&stream.id),
            Self::View(view) => reader.views.contains(&view.name),
            Self::Function(function) => reader.functions.contains(&function.name),
        }
    }

    /// Changes whenever the views that read it must be looked at again. An added column or an index does not count.
    fn interface(&self) -> (u64, &str, usize) {
        (self.id(), self.name(), if let Self::Stream(stream) = self { stream.revision() } else { 0 })
    }
}

impl Edit {
    pub fn is_of_function(&self) -> bool {
        matches!(self.old.as_ref().or(self.new.as_ref()), Some(Object::Function(_)))
    }

    /// If it only creates or drops something that belongs to a stream or a view: which of the two, its kind and its name.
    pub fn attachment(&self) -> Option<(&'static str, &'static str, &str)> {
        fn attached(object: &Option<Object>) -> Option<Vec<(&'static str, &str)>> {
            let (indexes, sinks, policies) = match object.as_ref()? {
                Object::View(view) => (&view.indexes[..], &view.sinks[..], &view.policies),
                Object::Stream(stream) => (&[][..], &[][..], &stream.policies),
                Object::Function(_) => return None,
            };
            let indexes = indexes.iter().map(|index| ("index", index.name.as_str()));
            let sinks = sinks.iter().map(|sink| ("sink", sink.name.as_str()));
            Some(
                indexes
                    .chain(sinks)
                    .chain(policies.iter().map(|policy| ("policy", policy.name.as_str())))
                    .collect(),
            )
        }
        let (old, new) = (attached(&self.old)?, attached(&self.new)?);
        let created = new.iter().find(|it| !old.contains(it)).map(|&(kind, name)| ("create", kind, name));
        created.or(old.iter().find(|it| !new.contains(it)).map(|&(kind, name)| ("drop", kind, name)))
    }

    pub fn keeps_id(&self) -> bool {
        self.old.as_ref().map(Object::id) == self.new.as_ref().map(Object::id)
    }
}

impl Catalog {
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
            if *old != if edit.is_of_function() { self.function(name) } else { self.object(name) } {
                return Some(format!("{name} was created, changed or dropped"));
            }
            let mut callers = self.callers(name).filter(|_| edit.is_of_function());
            if let Some(caller) = callers.find(|caller| !change.edits_function(&caller.name)) {
                return Some(format!("the function {} began to call {name}", caller.name));
            }
            if let Some(taken) =
                new.iter().map(Object::name).find(|new| new != name && self.object(new).is_some())
            {
                return Some(format!("{taken} was created"));
            }
            if !edit.keeps_id() && new.as_ref().is_some_and(|new| self.ids().any(|id| id == new.id())) {
                return Some(format!("another definition took the id meant for {name}"));
            }
            let is_felt = |old: &&Object| {
                edit.attachment().is_none() && Some(old.interface()) != new.as_ref().map(Object::interface)
            };
            let mut readers = old.iter().filter(is_felt).flat_map(|old| self.readers(old));
            if let Some(reader) = readers.find(|reader| !change.edits(&reader.name)) {
                return Some(format!("the view {} began to read {name}", reader.name));
            }
        }
        // A stream may have gained columns, since each view pins the ones that it sees.
        let orphaned = |view: &&Arc<View>| view.streams.keys().any(|id| self.stream(*id).is_none());
        if let Some(view) = change.new_views().find(orphaned) {
            return Some(format!("a stream that {} reads was dropped", view.name));
        }
        let is_altered = |(name, revision): &(&String, &usize)| {
            self.streams.get(*name).is_none_or(|stream| stream.revision() != **revision)
        };
        if let Some((name, _)) = change.revisions.iter().find(is_altered) {
            return Some(format!("the stream {name} was altered"));
        }
        let has_rival = |edit: &Edit| match &edit.new {
            Some(Object::View(view)) => self.rival_for_changelog(view).filter(|rival| *rival != edit.name),
            _ => None,
        };
        if let Some(rival) = change.edits.iter().find_map(has_rival) {
            return Some(format!("the view {rival} took the same changelog"));
        }
        let is_gone = |(name, id): &(&String, &u64)| self.functions.get(*name).is_none_or(|it| it.id != **id);
        if let Some((name, _)) = change.calls.iter().find(is_gone) {
            return Some(format!("the function {name} was replaced or dropped"));
        }
        let moved = change.reads.iter().find(|(name, id)| self.views.get(*name).is_none_or(|v| v.id != **id));
        moved.map(|(name, _)| format!("the view {name} was replaced or dropped"))
    }

    pub(super) fn perform(&mut self, edit: &Edit) {
        if edit.is_of_function() {
            self.functions.remove(&edit.name);
        } else {
            self.streams.remove(&edit.name);
            self.views.remove(&edit.name);
        }
        match edit.new.clone() {
            Some(Object::Stream(stream)) => self.streams.extend([(stream.name.clone(), stream)]),
            Some(Object::View(view)) => self.views.extend([(view.name.clone(), view)]),
            Some(Object::Function(function)) => self.functions.extend([(function.name.clone(), function)]),
            None => {}
        }
    }

    pub(super) fn readers<'a>(&'a self, object: &'a Object) -> impl Iterator<Item = &'a Arc<View>> {
        self.views.values().filter(|view| object.is_read_by(view))
    }

    fn ids(&self) -> impl Iterator<Item = u64> {
        self.streams.values().map(|stream| stream.id.0).chain(self.views.values().map(|view| view.id.0))
    }

    pub(super) fn object(&self, name: &str) -> Option<Object> {
        let stream = self.streams.get(name).cloned().map(Object::Stream);
        stream.or_else(|| self.views.get(name).cloned().map(Object::View))
    }

    pub(super) fn edit(&self, name: &str, new: Option<Object>) -> Edit {
        Edit { name: name.to_owned(), old: self.object(name), new }
    }
}
