//! Manifests among several processes: taking up theirs, and sparing those that they hold.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use dovetail_shared_logic::{Error, Result};
use parking_lot::Mutex;

use super::sequence::read_newest;
use super::stored::numbers;
use super::{Manifest, Manifests};
use crate::bell::Bell;
use crate::leases::{Holdings, Leases};

pub(super) struct Sharing {
    pub leases: Arc<Leases>,
    pub bell: Bell,
    /// The manifests that only others held at the last look, so that each is read once.
    pub theirs: Mutex<BTreeMap<u64, Arc<Manifest>>>,
}

impl Manifests {
    /// The newest manifest that any process had committed when this was called. Commits of others reach
    /// [`Manifests::latest`] by themselves, but a moment later.
    pub fn refresh(&self) -> Result<Arc<Manifest>> {
        let latest = self.latest();
        if self.sharing.is_some()
            && let Some(newer) = read_newest(&*self.store, latest.number, &latest)?
        {
            return Ok(self.install(newer));
        }
        Ok(self.latest())
    }

    /// The manifest of this number, leased like any other. It is `Unavailable` once clean-up has deleted it.
    pub fn load(&self, number: u64) -> Result<Arc<Manifest>> {
        let latest = Some(self.latest()).filter(|latest| latest.number >= number);
        let latest = latest.map_or_else(|| self.refresh(), Ok)?;
        if let Some(held) = self.held().into_iter().find(|manifest| manifest.number == number) {
            return Ok(held);
        }
        let found = match number {
            0 => Some(Manifest::default()),
            _ if number > latest.number => None,
            _ => self.read_superseded(number)?,
        };
        match found {
            Some(manifest) if self.is_ancestor(&manifest, &latest)? => {
                let manifest = self.issue(manifest);
                self.renew_lease()?;
                Ok(manifest)
            }
            _ => Err(Error::unavailable(format!("manifest {number} is not in the store; try again"))),
        }
    }

    /// Clean-up deletes a root before its lists, so one that fails and is then gone has only been released.
    fn read_superseded(&self, number: u64) -> Result<Option<Manifest>> {
        let known = self.held().into_iter().rfind(|manifest| manifest.number < number).unwrap_or_default();
        match Manifest::read(&*self.store, number, &known) {
            Err(_) if !numbers(&*self.store)?.contains(&number) => Ok(None),
            read => read,
        }
    }

    /// A stalled process can refill a deleted number with a manifest that never counted.
    fn is_ancestor(&self, manifest: &Manifest, latest: &Manifest) -> Result<bool> {
        let Some(commit) = manifest.commits.last() else { return Ok(manifest.number == 0) };
        if let Some(listed) = latest.commits.iter().rev().nth((latest.number - manifest.number) as usize) {
            return Ok(listed == commit);
        }
        Ok(self
            .others()?
            .iter()
            .any(|other| other.manifests.get(&manifest.number).is_some_and(|held| **held == **commit)))
    }

    /// As [`Manifests::held`], with those of other processes. The last is at least as new as the call.
    pub fn held_anywhere(&self) -> Result<Vec<Arc<Manifest>>> {
        let Some(sharing) = &self.sharing else { return Ok(self.held()) };
        // In this order: a process whose lease comes too late to be seen starts from `latest` or later.
        self.refresh()?;
        let mut held: BTreeMap<_, _> =
            self.held().into_iter().map(|manifest| (manifest.number, manifest)).collect();
        let latest = held.keys().last().copied().unwrap_or(0);
        let others = self.others()?;
        let stored = if others.is_empty() { Vec::new() } else { numbers(&*self.store)? };

        let mut theirs = sharing.theirs.lock();
        let mut known = std::mem::take(&mut *theirs);
        for number in stored.into_iter().filter(|number| *number < latest && !held.contains_key(number)) {
            if others.iter().any(|other| other.holds(number)) {
                let manifest = match known.remove(&number) {
                    Some(manifest) => Some(manifest),
                    None => self.read_superseded(number)?.map(Arc::new),
                };
                theirs.extend(manifest.map(|manifest| (number, manifest)));
            }
        }
        held.extend(theirs.clone());
        Ok(held.into_values().collect())
    }

    /// Tells the other processes what this one holds now.
    pub(crate) fn renew_lease(&self) -> Result<()> {
        let Some(sharing) = &self.sharing else { return Ok(()) };
        sharing.leases.renew(|| {
            let held = self.held();
            let entry =
                |manifest: &Arc<Manifest>| Some((manifest.number, manifest.commits.last()?.to_string()));
            Holdings {
                manifests: held.iter().filter_map(entry).collect(),
                newest: held.last().map_or(0, |latest| latest.number),
                writers: self.live_writers.lock().clone(),
            }
        })
    }

    /// Takes the right to commit from writers that were dropped, or whose process is gone.
    pub fn revoke_abandoned_writers(&self) -> Result<()> {
        // A writer is live before it is registered, so one that is registered now and not live later is done.
        let latest = self.latest();
        let mut abandoned: BTreeSet<String> = &latest.writers - &*self.live_writers.lock();
        if abandoned.is_empty() {
            return Ok(());
        }
        for other in self.others()? {
            abandoned.retain(|id| !other.writers.contains(id));
        }
        self.revoke(|id| abandoned.contains(id)).map(drop)
    }

    /// Returns a manifest after which none of the `doomed` writers can commit.
    pub(crate) fn revoke(&self, doomed: impl Fn(&String) -> bool) -> Result<Arc<Manifest>> {
        self.commit(|manifest| {
            manifest.writers.retain(|id| !doomed(id));
            Ok(())
        })
    }

    fn others(&self) -> Result<Vec<Holdings>> {
        self.sharing.as_ref().map_or(Ok(Vec::new()), |sharing| sharing.leases.others())
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use std::time::Duration;

    use dovetail_shared_logic::ErrorKind;

    use super::super::tests::{count, store};
    use super::*;
    use crate::store::Store;

    pub fn process(store: &Arc<dyn Store>, identity: &str, lease_time: Duration) -> Arc<Manifests> {
        let leases = Leases::open(store.clone(), identity, lease_time).unwrap();
        Manifests::open_shared(store.clone(), Arc::default(), leases, Bell::new().0).unwrap()
    }

    fn held_anywhere(manifests: &Manifests) -> Vec<u64> {
        manifests.release(Duration::ZERO);
        manifests.held_anywhere().unwrap().iter().map(|manifest| manifest.number).collect()
    }

    fn commit(manifests: &Manifests, times: usize) {
        (0..times).for_each(|_| drop(manifests.commit(count).unwrap()));
    }

    #[test]
    fn a_lease_holds_what_is_in_use_and_whatever_comes_after_its_renewal() {
        let (_folder, store) = store();
        let [cleaner, replica] = ["a", "b"].map(|name| process(&store, name, Duration::MAX));
        commit(&cleaner, 3);
        let served = replica.load(1).unwrap();
        commit(&cleaner, 2);
        assert_eq!(held_anywhere(&cleaner), [1, 3, 4, 5]);
        cleaner.delete_released().unwrap();
        assert_eq!(replica.load(2).unwrap_err().kind, ErrorKind::Unavailable);
        assert_eq!(replica.load(6).unwrap_err().kind, ErrorKind::Unavailable);

        drop(served);
        replica.release(Duration::ZERO);
        replica.renew_lease().unwrap();
        assert_eq!(held_anywhere(&cleaner), [5]);
    }

    #[test]
    fn a_refilled_number_is_not_taken_for_the_manifest_that_had_it() {
        let (_folder, store) = store();
        let [busy, stalled] = ["a", "b"].map(|name| process(&store, name, Duration::ZERO));
        commit(&busy, 3);
        assert_eq!([held_anywhere(&busy), held_anywhere(&busy)], [vec![1, 2, 3], vec![3]]);
        busy.delete_released().unwrap();
        commit(&stalled, 1);
        assert_eq!(numbers(&*store).unwrap(), [1, 3, 4]);
        assert_eq!(busy.load(1).unwrap_err().kind, ErrorKind::Unavailable);
    }

    #[test]
    fn a_writer_of_another_process_is_revoked_only_when_its_lease_lapses() {
        let (_folder, store) = store();
        let [cleaner, other] = ["a", "b"].map(|name| process(&store, name, Duration::ZERO));
        let writer = other.writer().unwrap();
        cleaner.refresh().unwrap();
        cleaner.revoke_abandoned_writers().unwrap();
        assert_eq!(cleaner.latest().writers.len(), 1);
        cleaner.revoke_abandoned_writers().unwrap();
        assert!(writer.commit(count).unwrap_err().message.contains("revoked"));
    }

    #[test]
    fn an_edit_is_not_refused_for_what_an_outdated_manifest_says() {
        let (_folder, store) = store();
        let [first, second] = ["a", "b"].map(|name| process(&store, name, Duration::MAX));
        commit(&first, 1);
        let edit = |manifest: &mut Manifest| match manifest.number {
            0 => Err(Error::not_found("no such stream")),
            _ => count(manifest),
        };
        assert_eq!(second.commit(edit).unwrap().number, 2);
    }
}
