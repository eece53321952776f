//! A replica's side: reading the workers' changelogs, checking their chains, and showing the pieces that they describe.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use dovetail_shared_logic::{Error, Position, Result};
use itertools::Itertools;

use super::address::{Address, Link};
use super::changelog::{Entry, EntryId, Stretch};
use super::message::Inbox;
use super::replica::{Context, Replica};
use super::screen::Screen;
use super::{BEAT, persist};
use crate::deltas::Piece;

/// The rest while there is nothing to follow.
const NAP: Duration = Duration::from_millis(100);
/// The longest rest of a changelog that keeps failing. Each try may move all its deltas.
const LONGEST_REST: Duration = Duration::from_secs(4);

/// Runs until the screen is dropped.
pub fn run(address: &Address, context: &Context, screen: &Weak<Screen>) {
    let is_needed = || screen.upgrade().map(|screen| screen.needs_pieces());
    let session = |has_worked: &mut bool| {
        let mut follower = None;
        while let Some(is_needed) = is_needed() {
            match (&mut follower, is_needed) {
                (None, true) => {
                    follower = Some(Follower {
                        link: address.connect()?,
                        context,
                        sources: BTreeMap::new(),
                        listed: None,
                    });
                }
                (Some(follower), true) => *has_worked |= follower.step(screen)?,
                (_, false) => {
                    follower = None;
                    std::thread::sleep(NAP);
                }
            }
        }
        Ok(())
    };
    persist("following the deltas in Redis", || is_needed().is_some(), session);
}

struct Follower<'a> {
    link: Link,
    context: &'a Context,
    sources: BTreeMap<Arc<str>, Source<'a>>,
    listed: Option<Instant>,
}

impl Follower<'_> {
    /// Says whether a piece has changed.
    fn step(&mut self, screen: &Weak<Screen>) -> Result<bool> {
        if self.sources.is_empty() || self.listed.is_none_or(|time| time.elapsed() >= BEAT) {
            self.list()?;
        }
        let count = self.sources.len();
        let mut awake =
            self.sources.iter_mut().filter(|(_, source)| source.due <= Instant::now()).collect_vec();
        if awake.is_empty() {
            std::thread::sleep(NAP);
            return Ok(false);
        }
        let cursors =
            awake.iter().map(|(worker, source)| (&***worker, source.chain.cursor.unwrap_or_default()));
        let stretches =
            self.link.read(&cursors.collect_vec(), awake.iter().all(|(_, source)| source.is_at_end))?;
        let mut has_changed = false;
        for ((worker, source), stretch) in awake.iter_mut().zip(stretches) {
            has_changed |= source.take(stretch, self.context, count).unwrap_or_else(|error| {
                source.fail(worker, error, self.context);
                false
            });
        }
        if let Some(screen) = screen.upgrade().filter(|_| has_changed) {
            screen.show_joined(&self.pieces());
        }
        Ok(has_changed)
    }

    fn list(&mut self) -> Result<()> {
        let workers = self.link.workers()?;
        self.sources.retain(|known, _| workers.iter().any(|worker| **worker == **known));
        for worker in workers {
            let source =
                self.sources.entry(worker.as_str().into()).or_insert_with(|| Source::new(self.context));
            // If Redis's clock was put back, a new epoch lies before the cursor.
            if let Some(cursor) = source.chain.cursor
                && !self.link.holds(&worker, cursor)?
            {
                (source.chain, source.is_at_end) = (Chain::new(self.context), false);
            }
        }
        self.listed = Some(Instant::now());
        Ok(())
    }

    /// Each of their views is given the work that all workers have done on it.
    fn pieces(&self) -> Vec<Piece> {
        let piece = |(worker, source): (&Arc<str>, &Source)| {
            Some(Piece { worker: worker.clone(), snapshot: source.replica.current.clone()? })
        };
        let pieces = self.sources.iter().filter_map(piece).collect_vec();
        for (view, state) in pieces.iter().flat_map(|piece| &piece.snapshot.views) {
            let work = self.sources.values().filter_map(|source| source.replica.work.get(view)).sum();
            state.kept.iter().for_each(|kept| kept.compiled.work.set(work));
        }
        pieces
    }
}

/// One worker's changelog. Its faults do not disturb the others'.
struct Source<'a> {
    chain: Chain,
    replica: Replica<'a>,
    is_at_end: bool,
    /// When it is read again after a failure, which is logged once.
    due: Instant,
    failure: Option<(Error, Duration)>,
}

impl<'a> Source<'a> {
    fn new(context: &'a Context) -> Self {
        Self {
            chain: Chain::new(context),
            replica: Replica::new(context),
            is_at_end: false,
            due: Instant::now(),
            failure: None,
        }
    }

    fn take(&mut self, stretch: Stretch, context: &Context, sources: usize) -> Result<bool> {
        self.is_at_end = stretch.is_all;
        stretch.entries.into_iter().try_for_each(|entry| self.chain.push(entry?, context))?;
        // Only the last message's manifest is sure to exist still.
        let has_changed = self.is_at_end && self.replica.advance(&mut self.chain.inbox, sources)?;
        self.failure.take_if(|_| has_changed);
        Ok(has_changed)
    }

    fn fail(&mut self, worker: &str, error: Error, context: &'a Context) {
        let rest = match &self.failure {
            Some((last, rest)) if *last == error => LONGEST_REST.min(2 * *rest),
            _ => {
                tracing::warn!(
                    "following the deltas of worker {worker} failed, and will be tried again: {error}"
                );
                BEAT
            }
        };
        *self = Self { due: Instant::now() + rest, failure: Some((error, rest)), ..Self::new(context) };
    }
}

/// Puts entries together into messages, each of which continues the one before or is a reset.
struct Chain {
    cursor: Option<EntryId>,
    /// Where the epoch's last message ended.
    position: Option<Position>,
    /// A reset can only be its first message.
    inbox: Inbox,
}

impl Chain {
    fn new(context: &Context) -> Self {
        Self { cursor: None, position: None, inbox: Inbox::new(&context.run_files) }
    }

    fn push(&mut self, entry: Entry, context: &Context) -> Result<()> {
        let id = entry.id;
        let broken = || Error::damaged(format!("entry {id} in Redis does not continue the one before it"));
        match id.number.checked_sub(1) {
            None => *self = Self::new(context),
            Some(number) if self.cursor == Some(EntryId { number, ..id }) => {}
            Some(_) => return Err(broken()),
        }
        self.cursor = Some(id);
        self.inbox.append(&entry.data)?;
        if entry.is_last {
            let header = self.inbox.end_message()?;
            if header.epoch != id.epoch || header.from != self.position.replace(header.to.clone()) {
                return Err(broken());
            }
        }
        Ok(())
    }
}
