//! How manifests are stored: each as a small root, over lists of [entries](super::entries) that many share.
//!
//! A root holds the entries of the last few commits. When those are many, the next commit moves them to a list, together
//! with the newest lists that are not much longer. So an entry is written a logarithmic number of times, and most commits
//! write nothing but their root:
//!
//! ```text
//! root 40    lists A (900,000 entries), B (700), C (40)     33 entries of its own
//! root 41    lists A, B, D (73: those 33, and C)             2 entries of its own
//! root 42    lists A, B, D                                   5 entries of its own
//! ```
//!
//! Whoever has one manifest reads only the lists with later commits in them to get another.

use std::collections::BTreeSet;
use std::sync::Arc;

use dovetail_shared_logic::{Error, Result};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::Manifest;
use super::entries::Entry;
use crate::store::{Store, document, list_numbers, numbered_path};
use crate::{damage, master};

/// The store's folders for roots and for lists.
pub const FOLDER: &str = "manifests";
pub const LISTS: &str = "lists";

/// A root with more entries than this hands them on.
const MOST_RECENT: usize = 32;
/// A list is merged with newer entries unless it is over this many times as long.
const SPREAD: usize = 3;

/// Where the entries of a manifest are.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stored {
    /// Oldest first.
    lists: Vec<Arc<List>>,
    recent: Vec<Arc<Entry>>,
    /// In format 1, a manifest is one document, and frees nothing.
    #[serde(skip)]
    is_format_1: bool,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
struct List {
    path: String,
    entries: usize,
    /// The number of the last manifest whose entries it has.
    through: u64,
}

#[derive(Serialize, Deserialize)]
struct Root {
    number: u64,
    committed_at: i64,
    last_id: u64,
    writers: BTreeSet<String>,
    commits: Vec<Arc<str>>,
    landings: Vec<Arc<str>>,
    entries: Stored,
}

pub(crate) fn path(number: u64) -> String {
    numbered_path(FOLDER, number, "json")
}

pub(super) fn numbers(store: &dyn Store) -> Result<Vec<u64>> {
    list_numbers(store, FOLDER, "json")
}

/// The number of the manifest for which the list at `path` was written.
pub(super) fn list_number(path: &str) -> Option<u64> {
    path.strip_prefix(LISTS)?.strip_prefix('/')?.split_once('-')?.0.parse().ok()
}

fn encode(manifest: &Manifest, entries: Stored) -> Result<Vec<u8>> {
    let Manifest { number, committed_at, writers, commits, landings, catalog, .. } = manifest.clone();
    document::encode(&Root {
        number,
        committed_at,
        last_id: catalog.last_id,
        writers,
        commits,
        landings,
        entries,
    })
}

/// A root that needs no list and frees nothing, for a backup.
pub(crate) fn self_contained(manifest: &Manifest) -> Result<Vec<u8>> {
    let entries =
        Manifest { freed: Default::default(), ..manifest.clone() }.entries_since(&Manifest::default());
    encode(manifest, Stored { recent: entries.into_iter().map(Arc::new).collect(), ..Stored::default() })
}

/// The last entry of each key.
fn merged(mut entries: Vec<Arc<Entry>>) -> Vec<Arc<Entry>> {
    entries.reverse();
    entries.sort_by(|a, b| a.key().cmp(&b.key()));
    entries.dedup_by(|a, b| a.key() == b.key());
    entries
}

impl List {
    fn read<T: serde::de::DeserializeOwned>(&self, store: &dyn Store) -> Result<Vec<T>> {
        document::read(store, &self.path)?.ok_or_else(|| damage(&self.path, "it is missing"))
    }
}

impl Manifest {
    pub(super) fn lists(&self) -> impl Iterator<Item = &str> {
        self.stored.lists.iter().map(|list| list.path.as_str())
    }

    /// Writes any list that this manifest needs as the one after `current`, and returns its root.
    pub(super) fn prepare(&mut self, store: &dyn Store, current: &Self) -> Result<Vec<u8>> {
        let (Stored { mut lists, mut recent, is_format_1 }, nothing) =
            (current.stored.clone(), Self::default());
        if is_format_1 {
            self.free_unnamed(store)?;
        }
        if recent.len() > MOST_RECENT {
            while let Some(list) = lists.pop_if(|list| list.entries <= SPREAD * recent.len()) {
                recent = merged([list.read(store)?, recent].concat());
            }
            recent.retain(|entry| !(lists.is_empty() && entry.removes()));
            let path = format!("{LISTS}/{:020}-{}.json", self.number, uuid::Uuid::new_v4().simple());
            document::write(store, &path, &recent).map_err(Error::harmless)?;
            lists.push(Arc::new(List { path, entries: recent.len(), through: current.number }));
            recent.clear();
        }
        recent.extend(
            self.entries_since(if is_format_1 { &nothing } else { current }).into_iter().map(Arc::new),
        );
        self.stored = Stored { lists, recent: merged(recent), is_format_1: false };
        encode(self, self.stored.clone())
    }

    /// Format 1 left its garbage to be found by listing the master dataset, which is done once more here.
    fn free_unnamed(&mut self, store: &dyn Store) -> Result<()> {
        let is_named = |path: &String| self.archives.values().any(|archive| archive.files.contains(path));
        let unnamed = store.list(master::FOLDER)?.into_iter().filter(|path| !is_named(path)).collect_vec();
        self.freed.extend(unnamed.into_iter().map(|path| (path, self.number)));
        Ok(())
    }

    /// The manifest of this number, if it is stored. It shares what it can with `known`, which must be an earlier one.
    pub(super) fn read(store: &dyn Store, number: u64, known: &Self) -> Result<Option<Self>> {
        let path = path(number);
        let Some(bytes) = store.get(&path)? else { return Ok(None) };
        let manifest = match document::format_of(&bytes) {
            Some(1) => Self {
                stored: Stored { is_format_1: true, ..Stored::default() },
                ..document::decode(&path, &bytes)?
            },
            _ => Self::from_root(store, document::decode(&path, &bytes)?, known)?,
        };
        if manifest.number != number {
            return Err(damage(path, format_args!("it holds manifest {}", manifest.number)));
        }
        Ok(Some(manifest))
    }

    fn from_root(store: &dyn Store, root: Root, known: &Self) -> Result<Self> {
        let Root { number, committed_at, last_id, writers, commits, landings, entries } = root;
        // The oldest list has no entries that remove, so it cannot be read on top of anything.
        let is_base = entries.lists.first().is_some_and(|oldest| oldest.through <= known.number);
        let mut manifest = if is_base { known.clone() } else { Self::default() };
        for list in entries.lists.iter().filter(|list| !is_base || list.through > known.number) {
            list.read(store)?.into_iter().for_each(|entry| manifest.take_entry(entry));
        }
        entries.recent.iter().for_each(|entry| manifest.take_entry(Entry::clone(entry)));
        Arc::make_mut(&mut manifest.catalog).last_id = last_id;
        if manifest.catalog == known.catalog {
            manifest.catalog = known.catalog.clone();
        }
        Ok(Self { number, committed_at, writers, commits, landings, stored: entries, ..manifest })
    }
}
