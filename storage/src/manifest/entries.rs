//! A manifest as a set of small entries, so that a commit can store only those that it changes.
//!
//! ```text
//! a load lands     Archive(1, …)  File(1, …)  LoadKey(1, "march.csv", …)  BatchView(4, …)  Freed("views/4/…", 17)
//! ```
//!
//! An entry replaces any earlier one of its key. One that has no value removes it.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use dovetail_shared_logic::catalog::{Function, Stream, StreamId, View, ViewId};
use imbl::OrdMap;
use imbl::ordmap::DiffItem;
use serde::{Deserialize, Serialize};

use super::{Archive, BatchView, History, Manifest, MasterFile};
use crate::job_id::JobId;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Entry {
    Stream(String, Option<Arc<Stream>>),
    View(String, Option<Arc<View>>),
    Function(String, Option<Arc<Function>>),
    /// Without its files and its load keys.
    Archive(StreamId, Option<Arc<Archive>>),
    File(StreamId, Arc<MasterFile>),
    NoFile(StreamId, String),
    LoadKey(StreamId, String, Option<JobId>),
    BatchView(ViewId, Option<Arc<BatchView>>),
    History(ViewId, Option<Arc<History>>),
    Freed(String, Option<u64>),
}

impl Entry {
    pub fn key(&self) -> (u8, u64, &str) {
        match self {
            Self::Stream(name, _) => (0, 0, name),
            Self::View(name, _) => (1, 0, name),
            Self::Archive(stream, _) => (2, stream.0, ""),
            Self::File(stream, file) => (3, stream.0, &file.path),
            Self::NoFile(stream, path) => (3, stream.0, path),
            Self::LoadKey(stream, key, _) => (4, stream.0, key),
            Self::BatchView(view, _) => (5, view.0, ""),
            Self::History(view, _) => (6, view.0, ""),
            Self::Freed(path, _) => (7, 0, path),
            Self::Function(name, _) => (8, 0, name),
        }
    }

    pub fn removes(&self) -> bool {
        matches!(
            self,
            Self::Stream(_, None)
                | Self::View(_, None)
                | Self::Function(_, None)
                | Self::Archive(_, None)
                | Self::NoFile(..)
                | Self::LoadKey(.., None)
                | Self::BatchView(_, None)
                | Self::History(_, None)
                | Self::Freed(_, None)
        )
    }
}

/// Each key whose value differs, with the old value and the new.
fn changes<'a, K: Ord, V: PartialEq>(
    old: &'a OrdMap<K, V>,
    new: &'a OrdMap<K, V>,
) -> impl Iterator<Item = (&'a K, Option<&'a V>, Option<&'a V>)> {
    old.diff(new).map(|change| match change {
        DiffItem::Add(key, new) => (key, None, Some(new)),
        DiffItem::Update { old: (key, old), new: (_, new) } => (key, Some(old), Some(new)),
        DiffItem::Remove(key, old) => (key, Some(old), None),
    })
}

fn set<K: Ord + Clone, V: Clone>(map: &mut OrdMap<K, V>, key: K, value: Option<V>) {
    match value {
        Some(value) => map.insert(key, value),
        None => map.remove(&key),
    };
}

fn bare(archive: &Archive) -> Archive {
    Archive { files: Default::default(), load_keys: Default::default(), ..archive.clone() }
}

impl Manifest {
    /// The entries that lead from `old` to this one.
    pub(super) fn entries_since(&self, old: &Self) -> Vec<Entry> {
        let mut entries = Vec::new();
        let (before, after) = (&old.catalog, &self.catalog);
        entries.extend(
            changes(&before.streams, &after.streams).map(|(k, _, v)| Entry::Stream(k.clone(), v.cloned())),
        );
        entries
            .extend(changes(&before.views, &after.views).map(|(k, _, v)| Entry::View(k.clone(), v.cloned())));
        let functions = changes(&before.functions, &after.functions);
        entries.extend(functions.map(|(k, _, v)| Entry::Function(k.clone(), v.cloned())));
        let none = Archive::default();
        for &stream in old.archives.keys().chain(self.archives.keys()).collect::<BTreeSet<_>>() {
            let [before, after] = [old, self].map(|manifest| manifest.archives.get(&stream));
            if before == after {
                continue;
            }
            entries.push(Entry::Archive(stream, after.map(|archive| Arc::new(bare(archive)))));
            let [before, after] = [before, after].map(|archive| archive.map_or(&none, Arc::as_ref));
            entries.extend(changes(&before.files.by_path, &after.files.by_path).map(|(path, _, file)| {
                match file {
                    Some(file) => Entry::File(stream, file.clone()),
                    None => Entry::NoFile(stream, path.to_string()),
                }
            }));
            let keys = changes(&before.load_keys, &after.load_keys);
            entries.extend(keys.map(|(key, _, load)| Entry::LoadKey(stream, key.clone(), load.cloned())));
        }
        entries.extend(
            changes(&old.batch_views, &self.batch_views).map(|(&k, _, v)| Entry::BatchView(k, v.cloned())),
        );
        entries
            .extend(changes(&old.histories, &self.histories).map(|(&k, _, v)| Entry::History(k, v.cloned())));
        entries.extend(changes(&old.freed, &self.freed).map(|(k, _, v)| Entry::Freed(k.clone(), v.copied())));
        entries
    }

    pub(super) fn take_entry(&mut self, entry: Entry) {
        match entry {
            Entry::Stream(name, stream) => set(&mut Arc::make_mut(&mut self.catalog).streams, name, stream),
            Entry::View(name, view) => set(&mut Arc::make_mut(&mut self.catalog).views, name, view),
            Entry::Function(name, function) => {
                set(&mut Arc::make_mut(&mut self.catalog).functions, name, function)
            }
            Entry::Archive(stream, None) => _ = self.archives.remove(&stream),
            Entry::Archive(stream, Some(new)) => {
                let archive = self.archive_mut(stream);
                let Archive { files, load_keys, .. } = std::mem::take(archive);
                *archive = Archive { files, load_keys, ..Arc::unwrap_or_clone(new) };
            }
            Entry::File(stream, file) => self.archive_mut(stream).files.insert(file),
            Entry::NoFile(stream, _) | Entry::LoadKey(stream, _, None)
                if !self.archives.contains_key(&stream) => {}
            Entry::NoFile(stream, path) => _ = self.archive_mut(stream).files.remove(&path),
            Entry::LoadKey(stream, key, load) => set(&mut self.archive_mut(stream).load_keys, key, load),
            Entry::BatchView(view, batch) => set(&mut self.batch_views, view, batch),
            Entry::History(view, history) => set(&mut self.histories, view, history),
            Entry::Freed(path, number) => set(&mut self.freed, path, number),
        }
    }

    /// Drops what belongs to ids that are not in the catalog, given that `old` has nothing of the kind.
    pub(super) fn drop_strays(&mut self, old: &Self) {
        let catalog = &self.catalog;
        let streams: HashSet<_> = catalog.all_streams().map(|stream| stream.id).collect();
        self.archives.retain(|id, _| streams.contains(id));
        let left = changes(&old.catalog.views, &catalog.views).filter_map(|(_, view, _)| Some(view?.id));
        let batches = changes(&old.batch_views, &self.batch_views).map(|(&id, ..)| id);
        let histories = changes(&old.histories, &self.histories).map(|(&id, ..)| id);
        let mut strays: BTreeSet<ViewId> = left.chain(batches).chain(histories).collect();
        if !strays.is_empty() {
            catalog.materialized().for_each(|view| _ = strays.remove(&view.id));
        }
        for id in strays {
            self.batch_views.remove(&id);
            self.histories.remove(&id);
        }
    }

    /// Queues the files that `old` names for the last time. Views may share those of a history, so clean-up looks again.
    pub(super) fn free_since(&mut self, old: &Self) {
        let mut gone = Vec::new();
        for (stream, before) in &old.archives {
            let after =
                self.archives.get(stream).map(|archive| archive.files.by_path.clone()).unwrap_or_default();
            let removed = changes(&before.files.by_path, &after).filter(|(.., file)| file.is_none());
            gone.extend(removed.map(|(path, ..)| path.to_string()));
        }
        for (_, before, after) in changes(&old.batch_views, &self.batch_views) {
            let files = before.into_iter().flat_map(|view| view.parts.iter().flatten());
            let kept: HashSet<_> =
                after.iter().flat_map(|view| view.parts.iter().flatten()).map(|it| &it.path).collect();
            gone.extend(files.filter(|file| !kept.contains(&file.path)).map(|file| file.path.clone()));
        }
        for (_, before, _) in changes(&old.histories, &self.histories) {
            gone.extend(before.into_iter().flat_map(|history| history.files()).map(|file| file.path.clone()));
        }
        self.freed.extend(gone.into_iter().map(|path| (path, old.number + 1)));
    }
}
