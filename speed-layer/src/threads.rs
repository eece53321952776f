//! The threads that run the board's jobs, as a leader and its followers.
//!
//! The leader waits for news. When a job is due, it makes a follower the leader and runs the job itself, so a write
//! waits for one thread to wake, and not for two. A follower is started whenever none is waiting, and ends when it
//! has not been needed for a while:
//!
//! ```text
//! thread 1    leads |------------- slow job -------------| follows
//! thread 2          | leads |- job -| follows | leads
//! thread 3                  | leads           |- job -| follows
//! ```

use std::thread::{Builder, Scope};
use std::time::Duration;

use dovetail_query::Priority;
use dovetail_shared_logic::catalog::Slots;
use dovetail_shared_logic::statement::limits::STACK_BYTES;
use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::runtime::Handle;
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::Options;
use crate::board::Board;
use crate::catch_up::Updater;
use crate::drift::Landing;
use crate::job::{Job, Outcome};
use crate::pools::apart;

const LINGER: Duration = Duration::from_secs(10);

/// Returns once the layer has been stopped or its share has changed, and all its jobs have ended.
pub fn run(
    updater: Updater,
    options: &Options,
    mut slots: watch::Receiver<Slots>,
    landings: mpsc::UnboundedSender<Landing>,
    layer_stop: &CancellationToken,
) {
    let storage = &updater.storage;
    // Subscribed before the board's first look, so that no news is lost.
    let (mut log_end, mut manifests) = (storage.log.end(), storage.manifests.subscribe());
    let mut damage = storage.run_files.damage.subscribe();
    let own = *slots.borrow_and_update();
    let threads = Threads {
        board: Mutex::new(Board::new(storage.clone(), options, own, landings)),
        layer_stop,
        updater: &updater,
        runtime: Handle::current(),
        alarm: Mutex::default(),
        nudge: Notify::new(),
        succession: Mutex::new(Succession { has_leader: false, followers: 0 }),
        vacancy: Condvar::new(),
    };
    let wait = |alarm: Option<Instant>| {
        threads.runtime.block_on(async {
            tokio::select! {
                () = updater.stop.cancelled() => News::Stop,
                _ = slots.changed() => News::Stop,
                _ = log_end.changed() => News::Change,
                _ = manifests.changed() => News::Change,
                () = threads.nudge.notified() => News::Change,
                _ = damage.changed() => News::Alarm,
                () = sleep_until(alarm.unwrap_or_else(Instant::now)), if alarm.is_some() => News::Alarm,
            }
        })
    };
    let wait = Mutex::new(wait);
    let wait: Wait = &|alarm| wait.lock()(alarm);
    std::thread::scope(|scope| threads.work(scope, wait));
}

enum News {
    Change,
    Alarm,
    Stop,
}

/// Waits for news, or until the given time.
type Wait<'a> = &'a (dyn Fn(Option<Instant>) -> News + Sync);

struct Succession {
    has_leader: bool,
    followers: usize,
}

struct Threads<'a> {
    board: Mutex<Board>,
    updater: &'a Updater,
    layer_stop: &'a CancellationToken,
    runtime: Handle,
    /// When the leader will wake by itself. It is set and read under the board's lock.
    alarm: Mutex<Option<Instant>>,
    /// Wakes it sooner.
    nudge: Notify,
    succession: Mutex<Succession>,
    vacancy: Condvar,
}

impl Threads<'_> {
    /// Each thread works as a member of its own pool, which the parallel parts of its jobs then use.
    fn work<'s>(&'s self, scope: &'s Scope<'s, '_>, wait: Wait<'s>) {
        apart("lane", Priority::Normal, None, || self.take_turns(scope, wait));
    }

    fn take_turns<'s>(&'s self, scope: &'s Scope<'s, '_>, wait: Wait<'s>) {
        let _context = self.runtime.enter();
        // A job that is lost would leave its lane taken for ever.
        let stop_on_panic = self.updater.stop.clone().drop_guard();
        while self.follow() {
            let mut job = self.lead(wait);
            let has_follower = self.step_down();
            if job.is_none() {
                if self.layer_stop.is_cancelled() {
                    self.updater.storage.deltas.resign();
                }
                break;
            }
            if !has_follower {
                let thread = Builder::new().name("lane".into()).stack_size(STACK_BYTES);
                if let Err(error) = thread.spawn_scoped(scope, move || self.work(scope, wait)) {
                    tracing::warn!("no thread could be started, so lanes wait for one another: {error}");
                }
            }
            while let Some(next) = job {
                let outcome = next.run(self.updater, &|outcome| drop(self.commit(outcome, false)));
                job = outcome.and_then(|outcome| self.commit(outcome, true));
            }
        }
        stop_on_panic.disarm();
    }

    /// Waits to become the leader, and returns false if this thread is not needed.
    fn follow(&self) -> bool {
        let mut succession = self.succession.lock();
        succession.followers += 1;
        self.vacancy.wait_while_for(&mut succession, |succession| succession.has_leader, LINGER);
        succession.followers -= 1;
        !std::mem::replace(&mut succession.has_leader, true)
    }

    /// Returns whether a follower is there to take over.
    fn step_down(&self) -> bool {
        let mut succession = self.succession.lock();
        succession.has_leader = false;
        self.vacancy.notify_one();
        succession.followers > 0
    }

    /// Waits until a job is due, or the layer stops.
    fn lead(&self, wait: Wait) -> Option<Job> {
        let mut board = self.board.lock();
        while !self.updater.stop.is_cancelled() {
            if board.is_outdated {
                self.updater.stop.cancel();
            } else if let Some(job) = board.next_job() {
                return Some(job);
            }
            let alarm = board.alarm();
            *self.alarm.lock() = alarm;
            match MutexGuard::unlocked(&mut board, || wait(alarm)) {
                News::Change => board.look(),
                News::Alarm => board.ring(),
                News::Stop => self.updater.stop.cancel(),
            }
        }
        None
    }

    /// Gives the board an outcome. A thread that `is_free` gets the next job, and the leader is woken for the rest.
    fn commit(&self, outcome: Outcome, is_free: bool) -> Option<Job> {
        let mut board = self.board.lock();
        // Work that was cut short has failed its views.
        if self.updater.stop.is_cancelled() {
            return None;
        }
        board.commit(outcome);
        let job = if is_free { board.next_job() } else { None };
        let is_sooner = |time| self.alarm.lock().is_none_or(|set| time < set);
        if board.has_jobs() || board.is_outdated || board.alarm().is_some_and(is_sooner) {
            self.nudge.notify_one();
        }
        job
    }
}
