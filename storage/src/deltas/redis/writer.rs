//! A speed worker's side: writing its changelog.
//!
//! The speed layer only leaves its snapshots in the [`Outbox`], so a slow or absent Redis never delays it.

use std::sync::Arc;

use dovetail_shared_logic::Result;
use parking_lot::{Condvar, Mutex};

use super::address::Address;
use super::changelog::Epoch;
use super::lead::Standing;
use super::message::{Additions, write_increment, write_reset};
use super::{BEAT, persist};
use crate::Trail;
use crate::snapshot::Snapshot;

/// An epoch ends when its increments outweigh both this and its reset. So resets at most double the traffic,
/// and Redis holds about twice the deltas.
const LEAST_INCREMENT_BYTES: usize = 16 << 20;

#[derive(Default)]
pub struct Outbox {
    state: Mutex<State>,
    /// Signals each offer that is to be sent.
    changed: Condvar,
    /// Signals the first offer, a change of the lead, and the end.
    roused: Condvar,
}

#[derive(Default)]
struct State {
    newest: Option<Arc<Snapshot>>,
    /// What leads from the snapshot that was last taken to the newest. `None` if only a reset can.
    unsent: Option<Unsent>,
    is_closed: bool,
}

#[derive(Default)]
struct Unsent {
    additions: Additions,
    bytes: usize,
    has_moved: bool,
}

impl Unsent {
    /// `None` if the share has changed, if a view has come, gone, failed or been handed off, or if too much has piled up.
    fn extended(mut self, old: &Snapshot, new: &Snapshot) -> Option<Self> {
        if old.share != new.share || !old.views.keys().eq(new.views.keys()) {
            return None;
        }
        for ((&id, before), after) in old.views.iter().zip(new.views.values()) {
            match (&before.kept, &after.kept) {
                (Ok(earlier), Ok(later)) => {
                    for added in later.trail.entries_since(&earlier.trail)? {
                        self.bytes += added.1.memory();
                        self.additions.entry(id).or_default().push(added.clone());
                    }
                }
                (Err(earlier), Err(later)) if earlier == later && before.batch == after.batch => {}
                _ => return None,
            }
        }
        self.has_moved |= old.position != new.position || old.manifest.number != new.manifest.number;
        (self.bytes <= Trail::MAX_ENTRY_BYTES).then_some(self)
    }
}

enum Next {
    Increment(Arc<Snapshot>, Additions),
    Renewal,
    Reset,
    Resignation,
}

impl Outbox {
    pub fn offer(&self, snapshot: Arc<Snapshot>) {
        let mut state = self.state.lock();
        let old = state.newest.replace(snapshot.clone());
        let was_sending = state.unsent.is_some();
        state.unsent = state.unsent.take().and_then(|unsent| unsent.extended(old.as_ref()?, &snapshot));
        if was_sending {
            self.changed.notify_one();
        } else if old.is_none() {
            self.wake();
        }
    }

    pub fn close(&self) {
        self.state.lock().is_closed = true;
        self.changed.notify_one();
        self.wake();
    }

    pub fn is_open(&self) -> bool {
        !self.state.lock().is_closed
    }

    pub fn has_offer(&self) -> bool {
        self.state.lock().newest.is_some()
    }

    /// Waits for a beat, while the outbox is open and `is_idle` holds, given whether there is an offer.
    pub fn rest(&self, is_idle: impl Fn(bool) -> bool) {
        let is_idle = |state: &mut State| !state.is_closed && is_idle(state.newest.is_some());
        self.roused.wait_while_for(&mut self.state.lock(), is_idle, BEAT);
    }

    pub fn wake(&self) {
        self.roused.notify_all();
    }

    /// The newest snapshot, from which increments are then collected.
    fn start_over(&self) -> Option<Arc<Snapshot>> {
        let mut state = self.state.lock();
        state.unsent = Some(Unsent::default());
        state.newest.clone()
    }

    /// Waits, for a beat at most, for something to send.
    fn next(&self) -> Next {
        let mut state = self.state.lock();
        let is_idle = |state: &mut State| {
            !state.is_closed && state.unsent.as_ref().is_some_and(|unsent| !unsent.has_moved)
        };
        self.changed.wait_while_for(&mut state, is_idle, BEAT);
        match &mut *state {
            State { is_closed: true, .. } => Next::Resignation,
            State { unsent: Some(Unsent { has_moved: false, .. }), .. } => Next::Renewal,
            State { unsent: Some(unsent), newest: Some(newest), .. } => {
                Next::Increment(newest.clone(), std::mem::take(unsent).additions)
            }
            _ => Next::Reset,
        }
    }
}

pub fn run(address: &Address, process: &str, outbox: &Outbox, standing: &Standing) {
    let session = |has_worked: &mut bool| {
        let mut link = address.connect()?;
        while outbox.is_open() {
            if outbox.has_offer() && standing.must_write() {
                let outcome = write(link.begin(process)?, outbox, standing, has_worked);
                outbox.state.lock().unsent = None;
                outcome?;
            } else {
                outbox.rest(|has_offer| !(has_offer && standing.must_write()));
            }
        }
        Ok(())
    };
    persist("writing deltas to Redis", || outbox.is_open(), session);
}

fn write(mut epoch: Epoch, outbox: &Outbox, standing: &Standing, has_worked: &mut bool) -> Result<()> {
    let (number, Some(snapshot)) = (epoch.id(), outbox.start_over()) else { return Ok(()) };
    write_reset(&mut epoch, number, &snapshot)?;
    epoch.end_message()?;
    *has_worked = true;
    let mut position = snapshot.position.clone();
    drop(snapshot);
    let most_bytes = epoch.bytes() + epoch.bytes().max(LEAST_INCREMENT_BYTES);
    while epoch.bytes() <= most_bytes {
        match if standing.must_write() { outbox.next() } else { Next::Resignation } {
            Next::Increment(snapshot, additions) => {
                write_increment(&mut epoch, number, &position, &snapshot, &additions)?;
                epoch.end_message()?;
                position = snapshot.position.clone();
            }
            Next::Renewal => epoch.renew()?,
            Next::Reset => break,
            Next::Resignation => return epoch.resign(),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::deltas::conformance::Speed;

    #[test]
    fn what_is_not_taken_piles_up_only_to_a_limit() {
        let (outbox, mut speed) = (Outbox::default(), Speed::new());
        let mut offer = |steps| {
            for _ in 0..steps {
                speed.add(0..100, 40_000);
                outbox.offer(Arc::new(speed.snapshot.clone()));
            }
        };
        offer(1);
        outbox.start_over();
        offer(2);
        assert!(
            matches!(outbox.next(), Next::Increment(_, added) if added.values().all(|runs| runs.len() == 2))
        );
        offer(10);
        assert!(matches!(outbox.next(), Next::Reset));
    }
}
