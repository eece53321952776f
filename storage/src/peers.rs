//! Keeping in step with the other processes on a shared store. A process on a local folder has none of this.
//!
//! One thread follows their changes. Whoever changes a manifest or a job record then rewrites one tiny file,
//! so the others read that, and list folders only when it differs. A second thread renews the leases.

use std::sync::mpsc::Receiver;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use dovetail_shared_logic::Result;
use parking_lot::Mutex;
use tokio::sync::watch;
use uuid::Uuid;

use crate::Backends;
use crate::bell::Bell;
use crate::clock::Clock;
use crate::jobs::Jobs;
use crate::leases::Leases;
use crate::manifest::{Manifests, Named};
use crate::store::{LocalStore, Store};

const SIGNAL: &str = "signal";
/// Between two looks at the signal lies a tenth of the time since it last changed, within these bounds.
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const PROGRESS_PAUSE: Duration = Duration::from_secs(1);
/// A process may die between a change and its signal, so folders are listed this often regardless.
const LISTING_PAUSE: Duration = Duration::from_secs(10);
const RENEWAL_PAUSE: Duration = Duration::from_secs(3);
const LEASE_TIME: Duration = Duration::from_secs(15);
/// How long a process that does no clean-up holds a superseded manifest. A replica may yet be told to serve it.
const HANDOVER_TIME: Duration = Duration::from_secs(5);

pub struct Peers {
    store: Arc<dyn Store>,
    leases: Arc<Leases>,
    pub(crate) manifests: Arc<Manifests>,
    pub(crate) jobs: Arc<Jobs>,
    wants_batch: bool,
    runs_batch: watch::Sender<bool>,
    /// Its lock is held during a renewal.
    has_left: Mutex<bool>,
    /// Its lock is what makes the identity this process's own.
    _folder: LocalStore,
}

impl Peers {
    /// The threads end when the result is dropped.
    pub(crate) fn join(
        store: Arc<dyn Store>,
        folder: LocalStore,
        identity: &str,
        clock: Arc<Clock>,
        backends: &Backends,
    ) -> Result<Arc<Self>> {
        let (bell, rings) = Bell::new();
        let leases = Leases::open(store.clone(), identity, LEASE_TIME)?;
        let manifests = Manifests::open_shared(store.clone(), clock, leases.clone(), bell.clone())?;
        let history = Arc::downgrade(&manifests);
        store.explain_missing(Box::new(move |path| {
            let newest = history.upgrade().and_then(|manifests| manifests.refresh().ok());
            newest.is_none_or(|newest| !Named::by(&[newest]).contains(path))
        }));
        let peers = Arc::new(Self {
            store: store.clone(),
            leases,
            manifests,
            jobs: Arc::new(Jobs::open_shared(store, bell)?),
            wants_batch: backends.roles.batch,
            runs_batch: watch::Sender::new(false),
            has_left: Mutex::new(false),
            _folder: folder,
        });
        peers.renew()?;
        let (following, renewing) = (Arc::downgrade(&peers), Arc::downgrade(&peers));
        let mut follower = Follower::new(rings);
        thread::Builder::new().name("follow".into()).spawn(move || {
            repeat(&following, "following other processes", Duration::ZERO, |peers| follower.step(peers));
        })?;
        thread::Builder::new()
            .name("leases".into())
            .spawn(move || repeat(&renewing, "renewing leases", RENEWAL_PAUSE, Self::renew))?;
        Ok(peers)
    }

    /// Whether this is the one process that should be running the batch layer.
    pub fn runs_batch(&self) -> watch::Receiver<bool> {
        self.runs_batch.subscribe()
    }

    /// Gives up this process's leases for good, so that a standby takes over without waiting.
    pub fn leave(&self) -> Result<()> {
        *self.has_left.lock() = true;
        self.leases.withdraw()
    }

    fn renew(&self) -> Result<()> {
        let has_left = self.has_left.lock();
        if *has_left {
            return Ok(());
        }
        let ran_batch = *self.runs_batch.borrow();
        if !ran_batch {
            self.manifests.release(HANDOVER_TIME);
        }
        self.manifests.renew_lease()?;
        self.drop_unneeded_copies();

        let runs_batch = self.wants_batch && self.leases.contend_for_batch()?;
        if runs_batch && !ran_batch {
            self.catch_up()?;
        }
        self.runs_batch.send_if_modified(|current| std::mem::replace(current, runs_batch) != runs_batch);
        // Only here, right after a renewal, so that a process that wakes from a stall spares its successor's.
        if runs_batch { self.jobs.settle_orphans(&self.manifests) } else { Ok(()) }
    }

    /// Copies must not outlast their files, which may hold erased events.
    fn drop_unneeded_copies(&self) {
        let held = self.manifests.held();
        let named = Named::by(&held);
        let is_being_written = |path: &str| held.last().is_some_and(|latest| latest.is_being_written(path));
        self.store.keep_copies(&|path| named.contains(path) || is_being_written(path));
    }

    /// Manifests first: whoever sees that a job has landed should find it in the latest manifest.
    fn catch_up(&self) -> Result<()> {
        self.manifests.refresh()?;
        self.jobs.refresh()
    }
}

struct Follower {
    rings: Receiver<()>,
    signal: Option<Vec<u8>>,
    changed: Instant,
    listed: Instant,
    reported: Instant,
}

impl Follower {
    fn new(rings: Receiver<()>) -> Self {
        Self {
            rings,
            signal: None,
            changed: Instant::now(),
            listed: Instant::now(),
            reported: Instant::now(),
        }
    }

    fn step(&mut self, peers: &Peers) -> Result<()> {
        if self.rings.recv_timeout((self.changed.elapsed() / 10).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).is_ok()
        {
            peers.store.put(SIGNAL, Uuid::new_v4().to_string().as_bytes())?;
        }
        // This process's own signal counts too, since it may have replaced another's.
        let signal = peers.store.get(SIGNAL)?;
        if signal != self.signal {
            self.changed = Instant::now();
        }
        if signal != self.signal || self.listed.elapsed() >= LISTING_PAUSE {
            peers.catch_up()?;
            (self.signal, self.listed) = (signal, Instant::now());
        }
        if self.reported.elapsed() >= PROGRESS_PAUSE {
            self.reported = Instant::now();
            peers.jobs.store_progress()?;
        }
        Ok(())
    }
}

/// An outage is logged when it begins and when it ends.
fn repeat(peers: &Weak<Peers>, chore: &str, pause: Duration, mut step: impl FnMut(&Peers) -> Result<()>) {
    let mut is_failing = false;
    loop {
        thread::sleep(pause);
        let Some(peers) = peers.upgrade() else { return };
        let outcome = step(&peers);
        match &outcome {
            Err(error) if !is_failing => tracing::error!("{chore} failed, and will be tried again: {error}"),
            Ok(()) if is_failing => tracing::info!("{chore} works again"),
            _ => {}
        }
        is_failing = outcome.is_err();
    }
}
