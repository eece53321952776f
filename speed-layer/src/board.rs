//! The board: what is served, which lanes are busy, and which jobs are due. All of it is under one lock, and
//! nothing that is done under the lock computes a view.
//!
//! Every served state stands at the snapshot's position on the streams that it follows. Three rules keep that so:
//!
//! - A lane's offsets move only when a job gives back all of the lane's states, and a stream has one job at a time.
//! - A shadow is served only after such a job has made it level, and every later job of its lane takes it along.
//! - A state that comes back is dropped if a switch has replaced or removed its view meanwhile.
//!
//! So a switch need not wait for the jobs under way:
//!
//! ```text
//! a job takes      v (generation 4) and its shadow (generation 5), both at offset 10
//! the switch       serves the shadow, at 10
//! the job returns  both at 12: generation 4 is dropped, and 5 is served, at 12
//! ```

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use dovetail_query::Priority;
use dovetail_shared_logic::Position;
use dovetail_shared_logic::catalog::{Lane, Share, Slots, StreamId, ViewId};
use dovetail_storage::Storage;
use dovetail_storage::Trail;
use dovetail_storage::manifest::Manifest;
use dovetail_storage::snapshot::{Snapshot, States, ViewState};
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::budget::Budget;
use crate::catch_up::{Cohort, trails};
use crate::compaction::Compactions;
use crate::drift::Landing;
use crate::handoff::{self, Build, Handoff};
use crate::job::{Job, Outcome};
use crate::replay::{self, position_at};
use crate::sharing::Shares;
use crate::spill::MemoryLimit;
use crate::{Options, repair};

/// How long a view that is due for repair waits for its next try.
const RETRY_PAUSE: Duration = Duration::from_secs(2);

pub struct Board {
    storage: Storage,
    pub served: Arc<Snapshot>,
    /// Whether `served` has changed since it was published.
    has_changed: bool,
    shares: Shares,
    /// That of the newest manifest that has been taken up.
    share: Arc<Share>,
    /// Whether a manifest has moved streams to other workers, so that this board must give way to a new one.
    pub is_outdated: bool,
    /// The offsets of the log that the lanes have reached, also for streams that only a handoff's manifest has.
    reached: Position,
    /// How many switches there have been, and the one at which each view's state was last replaced.
    generation: u64,
    replaced_at: BTreeMap<ViewId, u64>,
    /// During a handoff, those of both catalogs.
    lanes: Vec<Arc<Lane>>,
    /// The streams and the views that jobs have.
    taken: Lane,
    jobs: VecDeque<Job>,
    handoff: Option<Handoff>,
    /// When to hand off again though no manifest has come.
    pub retry: Option<Instant>,
    memory: Arc<MemoryLimit>,
    /// Whether deltas may have grown since the idle lanes were last asked to spill.
    has_grown: bool,
    compactions: Compactions,
    budget: Budget,
    landings: mpsc::UnboundedSender<Landing>,
}

impl Board {
    /// Publishes a snapshot at the end of the log, with a job for each lane that recovers its views.
    pub fn new(
        storage: Storage,
        options: &Options,
        slots: Slots,
        landings: mpsc::UnboundedSender<Landing>,
    ) -> Self {
        let (manifest, mut shares) = (storage.manifests.latest(), Shares::new(slots));
        let share = shares.of(&storage.environment, &manifest);
        storage.log.confine(&share);
        let reached = share.of(&storage.log.end().borrow().logged());
        let own = Vec::from_iter(
            manifest.catalog.materialized().filter(|view| share.keeps(&manifest.catalog, view)),
        );
        let views = own.iter().map(|view| {
            let batch = manifest.batch_views.get(&view.id).cloned().unwrap_or_default();
            (view.id, ViewState::recovering(view, batch))
        });
        let (position, views) = (position_at(&manifest, &share, &reached), views.collect());
        let mut board = Self {
            storage,
            served: Arc::new(Snapshot { manifest: manifest.clone(), position, views, share: share.clone() }),
            has_changed: true,
            shares,
            share,
            is_outdated: false,
            reached,
            generation: 0,
            replaced_at: BTreeMap::new(),
            lanes: lanes(&[&manifest]),
            taken: Lane::default(),
            jobs: VecDeque::new(),
            handoff: None,
            retry: None,
            memory: Arc::new(MemoryLimit::new(options.memory_bytes)),
            has_grown: false,
            compactions: Compactions::new(options.is_queried),
            budget: Budget::new(options.memory_bytes),
            landings,
        };
        for replay in replay::by_lane(&board.lanes, own.into_iter()) {
            board.take(&replay.lane);
            let position = board.served.position.only(|stream| replay.lane.has(stream));
            board.jobs.push_back(Job::Recover { replay, goal: Cohort { position, ..board.cohort() } });
        }
        board.land(None, Priority::Normal);
        board.look();
        board
    }

    /// The next job that is due. It must be run, and its outcomes committed.
    pub fn next_job(&mut self) -> Option<Job> {
        self.jobs.pop_front()
    }

    pub fn has_jobs(&self) -> bool {
        !self.jobs.is_empty()
    }

    /// When to call [`Self::ring`].
    pub fn alarm(&self) -> Option<Instant> {
        let retry = self.retry.filter(|_| self.handoff.is_none());
        [retry, self.budget.alarm(), self.compactions.alarm()].into_iter().flatten().min()
    }

    /// As [`Self::look`], when the alarm is due or a read has found damage.
    pub fn ring(&mut self) {
        self.review();
        self.look();
        self.jobs.extend(self.compactions.idle(&self.served, &self.taken.views).map(Job::Merge));
    }

    /// Takes up the newest manifest and the end of the log, publishes any change, and makes the jobs that are due.
    pub fn look(&mut self) {
        self.switch_if_level();
        self.begin_handoff();
        self.switch_if_level();
        // Read after the manifest, so that it covers every cut.
        let end = self.share.of(&self.storage.log.end().borrow().logged());
        let in_lanes: BTreeSet<StreamId> =
            self.lanes.iter().flat_map(|lane| &lane.streams).copied().collect();
        let catalog = &self.served.manifest.catalog;
        self.reach(&end.only(|stream| !in_lanes.contains(&stream) && catalog.stream(stream).is_some()));
        if std::mem::take(&mut self.has_changed) {
            self.storage.deltas.publish(self.served.clone());
            self.memory.measure(&self.served.views, &self.taken.views);
            self.jobs
                .extend(self.compactions.due(&self.served, &self.taken.views, &self.memory).map(Job::Merge));
            self.review();
        }
        self.start_lanes(&end);
    }

    pub fn commit(&mut self, outcome: Outcome) {
        match outcome {
            Outcome::Advanced { cohorts, released } => {
                // Replicas have been offered all that the served trails hold.
                trails(&mut self.edit().views).for_each(Trail::record);
                // A job that has only spilled must not lead to another.
                self.has_grown |= cohorts.first().is_none_or(|served| !self.reached.covers(&served.position));
                cohorts.into_iter().for_each(|cohort| self.accept(cohort));
                Trail::limit(trails(&mut self.edit().views));
                if let Some(lane) = released {
                    self.taken.streams.retain(|&stream| !lane.has(stream));
                    self.taken.views.retain(|view| !lane.views.contains(view));
                }
                self.compactions.note_events();
            }
            Outcome::Built { shadows, is_level } => {
                for (view, shadow) in &shadows.views {
                    let so_far = self.served.views.get(view).map(ViewState::work).unwrap_or_default();
                    shadow.kept.iter().for_each(|kept| kept.compiled.work.add(so_far));
                }
                self.handoff.as_mut().expect("a handoff awaits all its shadows").keep(shadows, is_level);
                return self.look();
            }
            Outcome::Merged(merged) => self.compactions.finish(merged),
        }
        self.has_changed = true;
        self.compactions.apply(Arc::make_mut(&mut self.served), &self.taken.views);
        self.look();
    }

    fn edit(&mut self) -> &mut Snapshot {
        self.has_changed = true;
        Arc::make_mut(&mut self.served)
    }

    fn accept(&mut self, mut cohort: Cohort) {
        self.reach(&cohort.position.logged());
        if let Some(handoff) = self.handoff.as_mut().filter(|_| cohort.generation > self.generation) {
            return handoff.keep(cohort, true);
        }
        cohort.views.retain(|view, _| {
            self.served.views.contains_key(view)
                && self.replaced_at.get(view).is_none_or(|&generation| generation <= cohort.generation)
        });
        self.edit().views.extend(cohort.views);
    }

    fn reach(&mut self, logged: &Position) {
        if !self.reached.covers(logged) {
            self.reached = self.reached.latest(logged);
            let catalog = &self.served.manifest.catalog;
            let position =
                self.served.position.latest(&logged.only(|stream| catalog.stream(stream).is_some()));
            self.edit().position = position;
        }
    }

    /// What the served states have in common. It has no views.
    fn cohort(&self) -> Cohort {
        Cohort {
            manifest: self.served.manifest.clone(),
            generation: self.generation,
            memory: self.memory.clone(),
            position: Position::default(),
            views: States::new(),
        }
    }

    fn take(&mut self, lane: &Lane) {
        self.taken.streams.extend(&lane.streams);
        self.taken.views.extend(&lane.views);
    }

    /// Makes a job for each idle lane that has new events, shadows to level, or deltas to spill.
    fn start_lanes(&mut self, end: &Position) {
        let is_new = |&(stream, partition, offset): &_| self.reached.offset(stream, partition) < offset;
        let moved: BTreeSet<StreamId> = end.iter().filter(is_new).map(|(stream, ..)| stream).collect();
        let is_full = std::mem::take(&mut self.has_grown) && self.memory.held() > self.memory.bytes;
        let is_due = |lane: &&Arc<Lane>| {
            lane.streams.is_disjoint(&self.taken.streams)
                && (!lane.streams.is_disjoint(&moved)
                    || self.handoff.as_ref().is_some_and(|handoff| handoff.awaits(lane))
                    || is_full && self.memory.must_spill(&lane.views))
        };
        for lane in Vec::from_iter(self.lanes.iter().filter(is_due).cloned()) {
            let part = |common: &Cohort, position: &Position, views: &States| Cohort {
                manifest: common.manifest.clone(),
                generation: common.generation,
                memory: common.memory.clone(),
                position: position.only(|stream| lane.has(stream)),
                views: lane
                    .views
                    .iter()
                    .filter_map(|&view| Some((view, views.get(&view)?.clone())))
                    .collect(),
            };
            let mut cohorts = vec![part(&self.cohort(), &self.reached, &self.served.views)];
            let shadows = self.handoff.as_ref().map(|handoff| &handoff.shadows);
            let shadows = shadows.map(|shadows| part(shadows, &shadows.position, &shadows.views));
            cohorts.extend(shadows.filter(|shadows| !shadows.views.is_empty()));
            // Whatever the log says, moving back would count events twice.
            let to = end.only(|stream| lane.has(stream));
            let to = cohorts.iter().fold(to, |to, cohort| to.latest(&cohort.position.logged()));
            self.take(&lane);
            self.jobs.push_front(Job::Advance { lane, cohorts, to });
        }
    }

    /// Starts on the newest manifest, if it is new or a retry is due.
    fn begin_handoff(&mut self) {
        let manifest = self.storage.manifests.latest();
        let is_served = self.served.manifest.number == manifest.number;
        if self.handoff.is_some() || is_served && self.retry.is_none_or(|time| time > Instant::now()) {
            return;
        }
        let share = self.shares.of(&self.storage.environment, &manifest);
        self.is_outdated |= share.moves(&self.share);
        if self.is_outdated {
            return;
        }
        self.storage.log.confine(&share);
        self.share = share;
        let mut stale = handoff::stale_views(&self.storage, &self.served, &manifest);
        stale.retain(|view| self.share.keeps(&manifest.catalog, view));
        let memory = Arc::new(self.memory.beside(stale.iter().map(|view| view.id)));
        let shadows = Cohort { manifest, generation: self.generation + 1, memory, ..self.cohort() };
        if !stale.is_empty() {
            self.lanes = lanes(&[&self.served.manifest, &shadows.manifest]);
            let lanes = replay::by_lane(&self.lanes, stale.iter());
            self.jobs.push_back(Job::Build(Build {
                shadows: shadows.clone(),
                share: self.share.clone(),
                lanes,
                priority: self.priority(),
            }));
        }
        self.handoff = Some(Handoff::new(shadows, &stale));
    }

    fn switch_if_level(&mut self) {
        let Some(handoff) = self.handoff.take_if(|handoff| handoff.is_level()) else { return };
        let (Cohort { manifest, generation, mut views, .. }, priority) = (handoff.shadows, self.priority());
        self.replaced_at.extend(views.keys().map(|&view| (view, generation)));
        let current: BTreeSet<ViewId> = manifest.catalog.materialized().map(|view| view.id).collect();
        self.replaced_at.retain(|view, _| current.contains(view));
        for (&view, state) in self.served.views.iter().filter(|(view, _)| current.contains(view)) {
            views.entry(view).or_insert_with(|| state.clone());
        }
        Trail::limit(trails(&mut views));
        (self.generation, self.lanes, self.retry) = (generation, lanes(&[&manifest]), None);
        (self.has_changed, self.has_grown) = (true, true);
        let (position, share) = (position_at(&manifest, &self.share, &self.reached), self.share.clone());
        let new = Snapshot { position, manifest, views, share };
        let old = std::mem::replace(&mut self.served, Arc::new(new));
        self.land(Some(&old), priority);
    }

    fn land(&self, old: Option<&Snapshot>, priority: Priority) {
        // Nobody listens only when the runtime is shutting down.
        let _ = self.landings.send(Landing::new(old, &self.served, priority));
    }

    /// Asks for what the served states need: a repair, or a run that takes over their events.
    pub fn review(&mut self) {
        let needs_repair = self.served.views.values().any(|state| repair::is_due(&self.storage, state));
        self.retry = needs_repair.then(|| self.retry.unwrap_or_else(|| Instant::now() + RETRY_PAUSE));
        self.budget.check(&self.storage, &self.served);
    }

    /// That of the work around a handoff, which can take its time while every view is served within budget.
    fn priority(&self) -> Priority {
        let has_failed = self.served.views.values().any(|state| state.kept.is_err());
        Priority::low_unless(self.budget.is_over() || has_failed)
    }
}

fn lanes(manifests: &[&Manifest]) -> Vec<Arc<Lane>> {
    Lane::all(manifests.iter().map(|manifest| &*manifest.catalog)).into_iter().map(Arc::new).collect()
}
