//! The sequence of manifests: committing the next one, and knowing which earlier ones are still in use.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use dovetail_shared_logic::{Error, Result};
use parking_lot::Mutex;
use tokio::sync::watch;
use uuid::Uuid;

use super::sharing::Sharing;
use super::stored::{LISTS, list_number, numbers, path};
use super::{Manifest, Writer};
use crate::bell::Bell;
use crate::clock::Clock;
use crate::leases::Leases;
use crate::store::Store;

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
        let latest = Arc::new(read_newest(&*store, 0, &Manifest::default())?.unwrap_or_default());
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

    /// Applies `edit` to the latest manifest and stores the result as the next one, without what belongs to
    /// ids that have left the catalog, and with the files that it no longer names as freed. An edit that changes nothing stores nothing.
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
            next.drop_strays(&current);
            if edited.is_err() || next == *current {
                // No write will show whether `current` was out of date.
                if self.refresh()?.number > current.number {
                    continue;
                }
                return edited.map(|()| current);
            }
            next.number = current.number + 1;
            next.committed_at = self.clock.last();
            next.commits.push(id.into());
            next.commits.drain(..next.commits.len().saturating_sub(RECENT_COMMITS));
            next.free_since(&current);
            let root = match next.prepare(&*self.store, &current) {
                // The lists of a manifest that is out of date may be gone.
                Err(_) if self.refresh()?.number > current.number => continue,
                root => root?,
            };

            let ring = || self.sharing.iter().for_each(|sharing| sharing.bell.ring());
            let created = self.store.put_new(&path(next.number), &root).inspect_err(|_| ring())?;
            let newer = match (created, &self.sharing) {
                (true, None) => Ok(None),
                // It may have refilled a number that another process had deleted. The newest manifest tells.
                (true, Some(_)) => read_newest(&*self.store, next.number, &current),
                (false, _) => read_newest(&*self.store, current.number, &current),
            };
            let newer = newer.inspect_err(|_| ring());
            let newest = match newer.map_err(|error| if created { error.in_doubt() } else { error })? {
                Some(newer) => self.install(newer),
                None if created => self.install(next),
                None => continue,
            };
            if newest.commits.iter().any(|commit| **commit == *id) {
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

    /// Deletes the stored manifests that are superseded and no longer held, and the lists that only they had.
    pub fn delete_released(&self) -> Result<()> {
        let held = self.held_anywhere()?;
        let latest = held.last().map_or(0, |latest| latest.number);
        for number in numbers(&*self.store)? {
            if number < latest && held.binary_search_by_key(&number, |manifest| manifest.number).is_err() {
                self.store.delete(&path(number))?;
            }
        }
        let needed: BTreeSet<&str> = held.iter().flat_map(|manifest| manifest.lists()).collect();
        for list in self.store.list(LISTS)? {
            // One for a later number may belong to a commit that is under way.
            if list_number(&list).is_some_and(|number| number <= latest) && !needed.contains(list.as_str()) {
                self.store.delete(&list)?;
            }
        }
        Ok(())
    }
}

fn fresh_id() -> String {
    Uuid::now_v7().simple().to_string()
}

/// The newest stored manifest, if its number is above `after`. It is read as a change of `known`. A damaged one is an
/// error: falling back to the one before would undo an acknowledged commit.
pub(super) fn read_newest(store: &dyn Store, after: u64, known: &Manifest) -> Result<Option<Manifest>> {
    let mut newest = numbers(store)?.pop();
    for _ in 0..ATTEMPTS {
        let Some(number) = newest.filter(|&number| number > after) else { return Ok(None) };
        let read = Manifest::read(store, number, known);
        if let Ok(Some(manifest)) = read {
            return Ok(Some(manifest));
        }
        // If it has been superseded since the listing, it or one of its lists may be gone.
        if std::mem::replace(&mut newest, numbers(store)?.pop()) == newest {
            read?;
        }
    }
    Err(Error::unavailable("manifests keep being deleted while they are read; try again"))
}
