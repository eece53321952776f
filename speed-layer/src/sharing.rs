//! Sharing the work with other speed workers: getting slots, and turning them into a [`Share`] of each catalog.
//!
//! A worker keeps everything until it has met another and been dealt its slots, and again while it cannot pass its
//! deltas on. So one that is alone joins no group, and without a group each worker is a standby for the leader.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dovetail_query::update::isolated;
use dovetail_shared_logic::Environment;
use dovetail_shared_logic::catalog::{Share, Slots, View, ViewId};
use dovetail_shared_logic::view::CompiledView;
use dovetail_storage::Storage;
use dovetail_storage::log::Membership;
use dovetail_storage::manifest::Manifest;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

const NAP: Duration = Duration::from_millis(100);
const RETRY_PAUSE: Duration = Duration::from_secs(5);

/// Keeps `slots` current until `stop`, and then leaves the group.
pub fn attend(storage: &Storage, slots: &watch::Sender<Slots>, stop: &CancellationToken) {
    let (mut group, mut dealt) = (None::<Box<dyn Membership>>, None);
    let (mut due, mut complaint) = (Instant::now(), None);
    while !stop.is_cancelled() {
        let outcome = match &mut group {
            _ if !storage.deltas.has_company() || Instant::now() < due => {
                (group, dealt) = (None, None);
                std::thread::sleep(NAP);
                Ok(())
            }
            Some(group) => group.poll().map(|slots| dealt = slots),
            None => storage.log.join_workers().map(|joined| group = Some(joined)),
        };
        if let Err(error) = outcome {
            due = Instant::now() + RETRY_PAUSE;
            if complaint.replace(error.clone()).as_ref() != Some(&error) {
                tracing::warn!("this speed worker keeps every view, since it cannot share the work: {error}");
            }
        }
        storage.deltas.note_assignment(dealt.is_some());
        let new = dealt.unwrap_or(Slots::ALL);
        if slots.send_if_modified(|slots| std::mem::replace(slots, new) != new) {
            let count = (0..Slots::COUNT).filter(|&slot| new.has(slot)).count();
            tracing::info!("speed worker {} has {count} of the {} slots", storage.identity, Slots::COUNT);
        }
    }
}

/// The shares that some slots give. It remembers which views are additive, since that takes compiling them.
pub struct Shares {
    slots: Slots,
    last: Option<(Arc<Manifest>, Arc<Share>)>,
    is_additive: BTreeMap<ViewId, bool>,
}

impl Shares {
    pub fn new(slots: Slots) -> Self {
        Self { slots, last: None, is_additive: BTreeMap::new() }
    }

    pub fn of(&mut self, environment: &Environment, manifest: &Arc<Manifest>) -> Arc<Share> {
        let (catalog, last) = (&manifest.catalog, self.last.take());
        let share = match &last {
            Some((earlier, share)) if share.is_whole() || earlier.catalog == *catalog => share.clone(),
            _ => {
                let known = std::mem::take(&mut self.is_additive);
                let is_additive = |view: &View| {
                    let is_same =
                        last.as_ref().is_some_and(|(earlier, _)| !manifest.redefines(earlier, view));
                    let compile =
                        || isolated(|| CompiledView::new(environment, catalog, &Arc::new(view.clone())));
                    let known = known.get(&view.id).copied().filter(|_| is_same);
                    let is_additive = known.unwrap_or_else(|| compile().is_ok_and(|view| view.is_additive()));
                    self.is_additive.insert(view.id, is_additive);
                    is_additive
                };
                Arc::new(Share::new(self.slots, catalog, is_additive))
            }
        };
        self.last = Some((manifest.clone(), share.clone()));
        share
    }
}
