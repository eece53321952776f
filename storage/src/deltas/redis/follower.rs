//! A replica's side: reading the changelog, checking its chain, and showing the snapshots that it describes.

use std::sync::{Arc, Weak};

use dovetail_shared_logic::{Environment, Error, Position, Result};
use tokio::sync::watch;

use super::changelog::{Address, Entry, EntryId};
use super::message::Message;
use super::persist;
use super::replica::Replica;
use crate::manifest::Manifests;
use crate::runs::RunFiles;
use crate::snapshot::Snapshot;

pub struct Follower {
    pub address: Address,
    pub environment: Environment,
    pub manifests: Arc<Manifests>,
    pub run_files: Arc<RunFiles>,
    pub snapshots: watch::Sender<Option<Arc<Snapshot>>>,
    pub alive: Weak<()>,
}

impl Follower {
    pub fn run(self) {
        persist("following the deltas in Redis", || self.is_wanted(), |has_worked| self.follow(has_worked));
    }

    fn is_wanted(&self) -> bool {
        self.alive.strong_count() > 0
    }

    fn follow(&self, has_worked: &mut bool) -> Result<()> {
        let (mut changelog, mut chain) = (self.address.connect()?, Chain::default());
        let mut replica = Replica::new(&self.environment, &self.manifests, &self.run_files);
        let mut is_at_end = false;
        while self.is_wanted() {
            let (entries, is_all) = changelog.read(chain.cursor.unwrap_or_default(), is_at_end)?;
            is_at_end = is_all;
            // If Redis's clock was put back, a new epoch lies before the cursor.
            if let Some(cursor) = chain.cursor.filter(|_| entries.is_empty())
                && !changelog.holds(cursor)?
            {
                chain = Chain::default();
            }
            entries.into_iter().try_for_each(|entry| chain.push(entry))?;
            // Only the last message's manifest is sure to exist still.
            if is_at_end && let Some(snapshot) = replica.advance(std::mem::take(&mut chain.messages))? {
                self.show(snapshot);
                *has_worked = true;
            }
        }
        Ok(())
    }

    /// A new leader may start behind the old one. Until it has caught up, the old one's snapshot stays.
    fn show(&self, snapshot: Arc<Snapshot>) {
        let is_ahead = |shown: &Arc<Snapshot>| {
            let position = shown.position.only(|stream| snapshot.manifest.catalog.stream(stream).is_some());
            shown.manifest.number > snapshot.manifest.number || !snapshot.position.covers(&position)
        };
        if !self.snapshots.borrow().as_ref().is_some_and(is_ahead) {
            self.snapshots.send_replace(Some(snapshot));
        }
    }
}

/// Puts entries together into messages, each of which continues the one before or is a reset.
#[derive(Default)]
struct Chain {
    cursor: Option<EntryId>,
    /// Where the epoch's last message ended.
    position: Option<Position>,
    partial: Vec<u8>,
    /// Those not yet applied. A reset can only be the first.
    messages: Vec<Message>,
}

impl Chain {
    fn push(&mut self, entry: Entry) -> Result<()> {
        let id = entry.id;
        let broken = || Error::damaged(format!("entry {id} in Redis does not continue the one before it"));
        match id.number.checked_sub(1) {
            None => (self.position, self.partial) = (None, Vec::new()),
            Some(number) if self.cursor == Some(EntryId { number, ..id }) => {}
            Some(_) => return Err(broken()),
        }
        self.cursor = Some(id);
        self.partial.extend(entry.data);
        if entry.is_last {
            let message = Message::parse(std::mem::take(&mut self.partial))?;
            if message.header.epoch != id.epoch || message.header.from != self.position {
                return Err(broken());
            }
            if self.position.replace(message.header.to.clone()).is_none() {
                self.messages.clear();
            }
            self.messages.push(message);
        }
        Ok(())
    }
}
