//! Noticing that a partition has lost its end, even if it has grown past that offset again.
//!
//! A partition loses records only when its leader changes, which starts a new epoch. So a process notes how far
//! each partition reached in each epoch, and has every new leader confirm that:
//!
//! ```text
//! noted            epoch 4 reached offset 10
//! the new leader   epoch 4 ended at offset 7   ->  offsets 7 to 9 were lost, whatever they hold now
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use dovetail_shared_logic::{Partition, Result};
use itertools::Itertools;

use super::client::{Cluster, TIMEOUT, failure};
use super::native::Fetcher;
use crate::manifest::Checkpoint;

/// What a process knows of one partition's past.
#[derive(Clone, Default)]
pub struct Epochs {
    /// The epoch of the last leader that has confirmed it.
    leader: Option<i32>,
    /// The highest offset seen in each epoch, until a later leader confirms it.
    reached: BTreeMap<i32, u64>,
    /// The last checkpoint of the archive that `leader` has confirmed.
    archived: Option<Checkpoint>,
}

impl Epochs {
    pub fn note(&mut self, Checkpoint { epoch, offset }: Checkpoint) {
        let reached = self.reached.entry(epoch).or_default();
        *reached = offset.max(*reached);
    }

    /// Whether records of `epoch` are known to continue those that were read before.
    pub fn vouches_for(&self, epoch: i32) -> bool {
        self.leader.is_some_and(|leader| epoch <= leader)
    }

    /// What the leader of epoch `leader` has yet to confirm.
    pub fn unconfirmed(&self, leader: i32, archived: Option<Checkpoint>) -> BTreeSet<Checkpoint> {
        let archived = archived.filter(|_| (self.leader, self.archived) != (Some(leader), archived));
        let reached = self.reached.iter().map(|(&epoch, &offset)| Checkpoint { epoch, offset });
        reached.chain(archived).filter(|point| point.epoch < leader && point.offset > 0).collect()
    }

    /// The leader, whose partition ends at `end`, has confirmed `confirmed` and `archived`.
    pub fn advance(
        &mut self,
        end: Checkpoint,
        confirmed: &BTreeSet<Checkpoint>,
        archived: Option<Checkpoint>,
    ) {
        self.reached
            .retain(|&epoch, &mut offset| offset > 0 && !confirmed.contains(&Checkpoint { epoch, offset }));
        (self.leader, self.archived) = (Some(end.epoch), archived);
        self.note(end);
    }

    /// What vouches for as much as possible of the records before `offset`.
    pub fn checkpoint(&self, offset: u64) -> Option<Checkpoint> {
        let epoch = self.leader?;
        Some(Checkpoint { epoch, offset: offset.min(*self.reached.get(&epoch)?) })
    }
}

/// For each of `claims` that no longer holds, the offset at which its partition was cut back.
pub fn refute<'a>(
    cluster: &Cluster,
    mut claims: BTreeSet<(&'a str, Partition, Checkpoint)>,
) -> Result<BTreeMap<(&'a str, Partition, Checkpoint), u64>> {
    let mut refuted = BTreeMap::new();
    while !claims.is_empty() {
        // A consumer stands at one offset of a partition.
        let round =
            claims.iter().copied().unique_by(|&(topic, partition, _)| (topic, partition)).collect_vec();
        let starts =
            round.iter().map(|&(topic, partition, point)| (topic, partition, point.offset)).collect_vec();
        let (fetcher, started) = (Fetcher::open(cluster, &starts, "10")?, Instant::now());
        fetcher.validate(&round)?;
        while round.iter().any(|claim| claims.contains(claim)) {
            let time = TIMEOUT.checked_sub(started.elapsed());
            let time = time.ok_or_else(|| failure("check leader epochs", "no broker answers"))?;
            for (claim, messages) in round.iter().zip(fetcher.fetch(time)) {
                if let Some(first) = messages.first()
                    && claims.remove(claim)
                {
                    refuted.extend(first.truncation().map(|offset| (*claim, offset)));
                }
            }
        }
    }
    Ok(refuted)
}
