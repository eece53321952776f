//! Leases: how processes that share a store tell each other what they use, and which one runs batches.
//!
//! A lease is a small file that its holder keeps rewriting. It has lapsed once a reader has seen it unchanged
//! for the lease time, so no two clocks are ever compared. No answer depends on a lease: a holder that stalls
//! past its time may find files missing and commits refused, and that is all.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use dovetail_shared_logic::Result;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::store::{Store, Version, document};

const PROCESSES: &str = "leases/processes";
const BATCH: &str = "leases/batch.json";

/// What clean-up must spare for one process.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Holdings {
    /// The manifests in use, each with the id of its commit.
    pub manifests: BTreeMap<u64, String>,
    /// This manifest and all later ones are held too, so that taking up a new one needs no renewal.
    pub newest: u64,
    pub writers: BTreeSet<String>,
}

impl Holdings {
    pub fn holds(&self, number: u64) -> bool {
        number >= self.newest || self.manifests.contains_key(&number)
    }
}

#[derive(Serialize, Deserialize)]
struct Lease<T> {
    /// Makes each renewal a new version.
    renewal: Uuid,
    content: T,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Holder {
    identity: String,
    /// Differs at each start.
    incarnation: Uuid,
}

/// A version of a lease, and when this process first saw it.
struct Sighting {
    version: Version,
    since: Instant,
}

#[derive(Default)]
struct Candidacy {
    has_held: bool,
    rival: Option<Sighting>,
}

pub struct Leases {
    store: Arc<dyn Store>,
    me: Holder,
    time: Duration,
    /// Renewals take turns, so that an older one never replaces a newer.
    renewing: Mutex<()>,
    others: Mutex<HashMap<String, (Sighting, Holdings)>>,
    candidacy: Mutex<Candidacy>,
}

impl Leases {
    /// Replaces the lease of any predecessor with `identity`, and holds every manifest until the first renewal.
    pub fn open(store: Arc<dyn Store>, identity: &str, time: Duration) -> Result<Arc<Self>> {
        let leases = Self {
            store,
            me: Holder { identity: identity.to_owned(), incarnation: Uuid::new_v4() },
            time,
            renewing: Mutex::default(),
            others: Mutex::default(),
            candidacy: Mutex::default(),
        };
        leases.renew(Holdings::default)?;
        Ok(Arc::new(leases))
    }

    pub fn renew(&self, holdings: impl FnOnce() -> Holdings) -> Result<()> {
        let _turn = self.renewing.lock();
        self.store.put(&self.path(), &encode(holdings())?)
    }

    /// What the other processes hold. Leases that have lapsed are deleted.
    pub fn others(&self) -> Result<Vec<Holdings>> {
        let mut others = self.others.lock();
        // Taken, so that time starts again after a failure: the holders may not have reached the store either.
        let (mut known, asked) = (std::mem::take(&mut *others), Instant::now());
        let mut live = HashMap::new();
        for (path, version) in self.store.list_versioned(PROCESSES)? {
            match known.remove(&path).filter(|(sighting, _)| sighting.version == version) {
                Some((sighting, _)) if asked - sighting.since >= self.time => self.store.delete(&path)?,
                Some(unchanged) => _ = live.insert(path, unchanged),
                None if path == self.path() => {}
                None => {
                    if let Some(lease) = document::read::<Lease<Holdings>>(&*self.store, &path)? {
                        live.insert(path, (Sighting { version, since: Instant::now() }, lease.content));
                    }
                }
            }
        }
        *others = live;
        Ok(others.values().map(|(_, holdings)| holdings.clone()).collect())
    }

    /// Takes or renews the lease of the batch role if it can, and says whether this process now holds it.
    pub fn contend_for_batch(&self) -> Result<bool> {
        let mut candidacy = self.candidacy.lock();
        let (rival, asked) = (candidacy.rival.take(), Instant::now());
        let mine = encode(Some(&self.me))?;
        let holds = match self.batch_holder()? {
            None => self.store.put_new(BATCH, &mine)?,
            Some((holder, version)) => {
                let rival = rival.filter(|rival| rival.version == version);
                let has_lapsed = rival.as_ref().is_some_and(|rival| asked - rival.since >= self.time);
                // Only once, or two processes on copies of one data folder would take it in turns.
                let is_inherited =
                    |holder: &Holder| !candidacy.has_held && holder.identity == self.me.identity;
                if has_lapsed || holder.is_none_or(|holder| holder == self.me || is_inherited(&holder)) {
                    self.store.replace(BATCH, &mine, &version)?.is_some()
                } else {
                    candidacy.rival = rival.or_else(|| Some(Sighting { version, since: Instant::now() }));
                    false
                }
            }
        };
        candidacy.has_held |= holds;
        Ok(holds)
    }

    /// Gives up everything, so that nobody need wait for it to lapse.
    pub fn withdraw(&self) -> Result<()> {
        if let Some((Some(holder), version)) = self.batch_holder()?
            && holder == self.me
        {
            self.store.replace(BATCH, &encode(None::<Holder>)?, &version)?;
        }
        self.store.delete(&self.path())
    }

    fn batch_holder(&self) -> Result<Option<(Option<Holder>, Version)>> {
        let Some((bytes, version)) = self.store.get_versioned(BATCH)? else { return Ok(None) };
        Ok(Some((document::decode::<Lease<_>>(BATCH, &bytes)?.content, version)))
    }

    fn path(&self) -> String {
        format!("{PROCESSES}/{}.json", self.me.identity)
    }
}

fn encode(content: impl Serialize) -> Result<Vec<u8>> {
    document::encode(&Lease { renewal: Uuid::new_v4(), content })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::LocalStore;

    /// With no lease time, a lease has lapsed as soon as it is seen unchanged.
    fn processes<const N: usize>(names: [&str; N], time: Duration) -> (tempfile::TempDir, [Arc<Leases>; N]) {
        let folder = tempfile::tempdir().unwrap();
        let store = Arc::new(LocalStore::open(folder.path()).unwrap());
        (folder, names.map(|name| Leases::open(store.clone(), name, time).unwrap()))
    }

    fn contend<const N: usize>(order: [&Leases; N]) -> [bool; N] {
        order.map(|leases| leases.contend_for_batch().unwrap())
    }

    #[test]
    fn a_standby_takes_the_batch_lease_only_when_renewals_stop() {
        let (_folder, [a, b]) = processes(["a", "b"], Duration::ZERO);
        assert_eq!(contend([&a, &b, &a, &b]), [true, false, true, false]);
        assert_eq!(contend([&b, &a, &b]), [true, false, true]);
    }

    #[test]
    fn a_restart_or_a_withdrawal_hands_the_batch_lease_over_at_once() {
        let (_folder, [a, restarted, b]) = processes(["a", "a", "b"], Duration::MAX);
        assert_eq!(contend([&a, &b, &b, &restarted, &a]), [true, false, false, true, false]);
        a.withdraw().unwrap();
        assert_eq!(contend([&b]), [false]);
        restarted.withdraw().unwrap();
        assert_eq!(contend([&b]), [true]);
    }

    #[test]
    fn holdings_count_for_as_long_as_they_are_renewed() {
        let (_folder, [a, b]) = processes(["a", "b"], Duration::ZERO);
        let seen = || Vec::from_iter(a.others().unwrap().iter().map(|holdings| holdings.newest));
        assert_eq!(seen(), [0]);
        b.renew(|| Holdings { newest: 7, ..Holdings::default() }).unwrap();
        assert_eq!([seen(), seen()], [vec![7], vec![]]);
    }
}
