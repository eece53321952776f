//! The sequence of manifests: committing the next one, and knowing which earlier ones are still in use.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use dovetail_shared_logic::{Error, Result};
use parking_lot::Mutex;
use tokio::sync::watch;
use uuid::Uuid;

use super::sharing::Sharing;
use super::{Manifest, Writer};
use crate::bell::Bell;
use crate::clock::Clock;
use crate::damage;
use crate::leases::Leases;
use crate::store::{Store, document, list_numbers, numbered_path};

pub const FOLDER: &str = "manifests";
/// A writer looks for its id right after its commit, so few others can have come between.
const RECENT_COMMITS: usize = 128;
const ATTEMPTS: usize = 100;

/// Holding an `Arc<Manifest>` from here is a lease: clean-up spares the files that it names, and the log
/// after its archived position.
pub struct Manifests {
    pub(super) store: Arc<dyn Store>,
    clock: Arc<Clock>,
    latest: watch::Sender<Arc<Manifest>>,
    /// Commits of this process take turns, so that only other processes can make one start again.
    turn: Mutex<()>,
    uses: Mutex<Uses>,
    /// The ids of the [`Writer`]s that exist in this process.
    pub(super) live_writers: Mutex<BTreeSet<String>>,
    /// Set if other processes use the store too.
    pub(super) sharing: Option<Sharing>,
}

struct Uses {
    /// Every manifest that may still be held, by number.
    issued: BTreeMap<u64, Weak<Manifest>>,
    /// Superseded manifests in their grace period, with its start.
    retained: VecDeque<(Instant, Arc<Manifest>)>,
}

impl Manifests {
    /// For the only process on `store`.
    pub fn open(store: Arc<dyn Store>, clock: Arc<Clock>) -> Result<Arc<Self>> {
        Self::new(store, clock, None)
    }

    pub(crate) fn open_shared(
        store: Arc<dyn Store>,
        clock: Arc<Clock>,
        leases: Arc<Leases>,
        bell: Bell,
    ) -> Result<Arc<Self>> {
        Self::new(store, clock, Some(Sharing { leases, bell, theirs: Mutex::default() }))
    }

    fn new(store: Arc<dyn Store>, clock: Arc<Clock>, sharing: Option<Sharing>) -> Result<Arc<Self>> {
        let latest = Arc::new(read_newest(&*store, 0)?.unwrap_or_default());
        clock.raise(latest.committed_at);
        let issued = BTreeMap::from([(latest.number, Arc::downgrade(&latest))]);
        Ok(Arc::new(Self {
            store,
            clock,
            turn: Mutex::new(()),
            uses: Mutex::new(Uses { issued, retained: VecDeque::new() }),
            latest: watch::Sender::new(latest),
            live_writers: Mutex::default(),
            sharing,
        }))
    }

    pub fn latest(&self) -> Arc<Manifest> {
        self.latest.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<Manifest>> {
        self.latest.subscribe()
    }

    /// Applies `edit` to the latest manifest and stores the result as the next one, without the archives and
    /// batch views whose ids have left the catalog. An edit that changes nothing stores nothing.
    ///
    /// `edit` runs again if another process commits first, so it must check what it relies on each time.
    /// It must not commit.
    pub fn commit(&self, edit: impl FnMut(&mut Manifest) -> Result<()>) -> Result<Arc<Manifest>> {
        self.commit_as(&fresh_id(), edit)
    }

    pub(super) fn commit_as(
        &self,
        id: &str,
        mut edit: impl FnMut(&mut Manifest) -> Result<()>,
    ) -> Result<Arc<Manifest>> {
        let _turn = self.turn.lock();
        for _ in 0..ATTEMPTS {
            let current = self.latest();
            let mut next = Manifest::clone(&current);
            let edited = edit(&mut next);
            let catalog = &next.catalog;
            next.archives.retain(|&id, _| catalog.stream(id).is_some());
            next.batch_views.retain(|&id, _| catalog.materialized().any(|view| view.id == id));
            if edited.is_err() || next == *current {
                // No write will show whether `current` was out of date.
                if self.refresh()?.number > current.number {
                    continue;
                }
                return edited.map(|()| current);
            }
            next.number = current.number + 1;
            next.committed_at = self.clock.last();
            next.commits.push(id.to_owned());
            next.commits.drain(..next.commits.len().saturating_sub(RECENT_COMMITS));

            // "Created" may have refilled a number that clean-up had deleted. The newest manifest tells.
            let ring = || self.sharing.iter().for_each(|sharing| sharing.bell.ring());
            let created =
                self.store.put_new(&path(next.number), &document::encode(&next)?).inspect_err(|_| ring())?;
            let known = if created { next.number } else { current.number };
            let newer = read_newest(&*self.store, known).inspect_err(|_| ring());
            let newest = match newer.map_err(|error| if created { error.in_doubt() } else { error })? {
                Some(newer) => self.install(newer),
                None if created => self.install(next),
                None => continue,
            };
            if newest.commits.iter().any(|commit| commit == id) {
                ring();
                return Ok(newest);
            }
        }
        Err(Error::unavailable("other writers keep changing the manifest; try again"))
    }

    /// Makes `manifest` the latest, unless another thread has been quicker. Returns the latest.
    pub(super) fn install(&self, manifest: Manifest) -> Arc<Manifest> {
        let mut uses = self.uses.lock();
        if manifest.number > self.latest().number {
            self.clock.raise(manifest.committed_at);
            let manifest = Arc::new(manifest);
            uses.issued.insert(manifest.number, Arc::downgrade(&manifest));
            uses.retained.push_back((Instant::now(), self.latest.send_replace(manifest)));
        }
        self.latest()
    }

    /// Leases a manifest that is older than the latest.
    pub(super) fn issue(&self, manifest: Manifest) -> Arc<Manifest> {
        let mut uses = self.uses.lock();
        let issued = uses.issued.entry(manifest.number).or_default();
        let manifest = issued.upgrade().unwrap_or_else(|| Arc::new(manifest));
        *issued = Arc::downgrade(&manifest);
        manifest
    }

    /// Registers a writer of new files.
    pub fn writer(self: &Arc<Self>) -> Result<Writer> {
        Writer::register(self.clone(), fresh_id()).map_err(Error::harmless)
    }

    /// Every manifest that this process leases or has in its grace period, oldest first. The last is the latest.
    pub fn held(&self) -> Vec<Arc<Manifest>> {
        let mut uses = self.uses.lock();
        uses.issued.retain(|_, lease| lease.strong_count() > 0);
        uses.issued.values().filter_map(Weak::upgrade).collect()
    }

    /// Ends the grace period of the manifests that were superseded at least `grace` ago.
    pub fn release(&self, grace: Duration) {
        self.uses.lock().retained.retain(|(since, _)| since.elapsed() < grace);
    }

    /// Deletes the stored manifests that are superseded and no longer held.
    pub fn delete_released(&self) -> Result<()> {
        let held: Vec<u64> = self.held_anywhere()?.iter().map(|manifest| manifest.number).collect();
        for number in numbers(&*self.store)? {
            if Some(&number) < held.last() && held.binary_search(&number).is_err() {
                self.store.delete(&path(number))?;
            }
        }
        Ok(())
    }
}

pub(crate) fn path(number: u64) -> String {
    numbered_path(FOLDER, number, "json")
}

fn fresh_id() -> String {
    Uuid::now_v7().simple().to_string()
}

/// The newest stored manifest, if its number is above `known`. A damaged one is an error: falling back to
/// the one before would undo an acknowledged commit.
pub(super) fn read_newest(store: &dyn Store, known: u64) -> Result<Option<Manifest>> {
    for _ in 0..ATTEMPTS {
        let Some(number) = numbers(store)?.pop().filter(|&number| number > known) else { return Ok(None) };
        // If it is gone, it has been superseded since the listing.
        if let Some(manifest) = read(store, number)? {
            return Ok(Some(manifest));
        }
    }
    Err(Error::unavailable("manifests keep being deleted while they are read; try again"))
}

pub(super) fn read(store: &dyn Store, number: u64) -> Result<Option<Manifest>> {
    let path = path(number);
    match document::read::<Manifest>(store, &path)? {
        Some(manifest) if manifest.number != number => {
            Err(damage(path, format_args!("it holds manifest {}", manifest.number)))
        }
        found => Ok(found),
    }
}

pub(super) fn numbers(store: &dyn Store) -> Result<Vec<u64>> {
    list_numbers(store, FOLDER, "json")
}
