//! Who leads, and whether a worker has company.
//!
//! One worker does what must be done once: it runs the sources and the sinks, and records drift. While Redis is away,
//! the leader stays the leader.

use std::sync::LazyLock;
use std::time::Instant;

use dovetail_shared_logic::Result;
use parking_lot::Mutex;
use redis::Script;

use super::address::Address;
use super::writer::Outbox;
use super::{LEASE, persist};

/// Notes that a worker runs, and takes or renews the lease for it if it may lead. Returns whether it holds the lease,
/// and how many workers run.
static ATTEND: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local time = redis.call('TIME')
         local now = time[1] * 1000 + math.floor(time[2] / 1000)
         redis.call('ZREMRANGEBYSCORE', KEYS[2], 0, now - ARGV[2])
         redis.call('ZADD', KEYS[2], now, ARGV[1])
         redis.call('PEXPIRE', KEYS[2], ARGV[2])
         local leads = ARGV[3] == '1' and (redis.call('GET', KEYS[1]) or ARGV[1]) == ARGV[1]
         if leads then redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2]) end
         return {leads and 1 or 0, redis.call('ZCARD', KEYS[2])}",
    )
});

#[derive(Default)]
pub struct Standing(Mutex<State>);

#[derive(Default)]
struct State {
    is_leading: bool,
    /// When the last question that Redis answered was sent.
    answered: Option<Instant>,
    /// When the first that it has not answered was.
    unanswered: Option<Instant>,
    has_met_another: bool,
    is_assigned: bool,
}

impl Standing {
    pub fn is_leading(&self) -> bool {
        self.0.lock().is_leading
    }

    pub fn holds_lease(&self) -> bool {
        let state = self.0.lock();
        state.is_leading && state.answered.is_some_and(|time| time.elapsed() < LEASE)
    }

    /// A worker that is cut off from Redis must leave its slots to the others.
    pub fn has_company(&self) -> bool {
        let state = self.0.lock();
        state.has_met_another && state.unanswered.is_none_or(|time| time.elapsed() < LEASE)
    }

    pub fn note_assignment(&self, is_assigned: bool) {
        self.0.lock().is_assigned = is_assigned;
    }

    pub fn must_write(&self) -> bool {
        let state = self.0.lock();
        state.is_assigned || state.is_leading
    }
}

pub fn run(address: &Address, process: &str, outbox: &Outbox, standing: &Standing) {
    persist(
        "renewing the lease in Redis",
        || outbox.is_open(),
        |has_worked| attend(address, process, outbox, standing, has_worked),
    );
}

fn attend(
    address: &Address,
    process: &str,
    outbox: &Outbox,
    standing: &Standing,
    has_worked: &mut bool,
) -> Result<()> {
    standing.0.lock().unanswered.get_or_insert_with(Instant::now);
    let (mut link, mut was_leading) = (address.connect()?, None);
    let (lease, present) = (link.key("lease"), link.key("present"));
    while outbox.is_open() {
        let (sent, may_lead) = (Instant::now(), outbox.has_offer());
        standing.0.lock().unanswered.get_or_insert(sent);
        let (is_leading, workers): (bool, usize) =
            link.invoke(ATTEND.key(&lease).key(&present).arg((process, LEASE.as_millis() as u64, may_lead)))?;
        *has_worked = true;
        {
            let state = &mut *standing.0.lock();
            (state.is_leading, state.answered, state.unanswered) = (is_leading, Some(sent), None);
            state.has_met_another |= workers > 1;
        }
        if may_lead && was_leading.replace(is_leading) != Some(is_leading) {
            tracing::info!("this speed process {}", if is_leading { "leads" } else { "does not lead" });
            outbox.wake();
        }
        outbox.rest(|has_offer| has_offer == may_lead);
    }
    link.query::<()>(redis::cmd("ZREM").arg(&present).arg(process))?;
    link.give_up(&lease, process)
}
