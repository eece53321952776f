//! Following a view: each snapshot is compared with the one before, once for all the view's audiences.
//!
//! An audience outlives its last reader for a while, so that one who reconnects can resume.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::filter_record_batch;
use dovetail_query::changes::{self, Change, Step};
use dovetail_shared_logic::Result;
use dovetail_storage::snapshot::Snapshot;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep};

use super::sent::{self, Edit, Sent};
use super::{Audience, ChangeFeeds, FeedEvent, Interest, Subscription};
use crate::access::policy_changed;
use crate::host::names::find_materialized;
use crate::host::position::ReplyPosition;

/// How long an audience lasts with no reader, and how many such a view may have.
const LINGER: Duration = Duration::from_secs(30);
const MAX_LINGERING: usize = 1024;
/// The rest between two comparisons, which merges a burst of snapshots into one change.
const PAUSE: Duration = Duration::from_millis(20);

type Channel = watch::Sender<Audience>;

/// The audiences of each view that is followed.
#[derive(Default)]
pub(crate) struct Feeds(Mutex<HashMap<String, Followed>>);

#[derive(Default)]
struct Followed {
    /// Each with the last time at which it was seen to have a reader.
    audiences: HashMap<Interest, (Channel, Instant)>,
    joined: Arc<Notify>,
}

impl Feeds {
    pub(super) fn subscribe(&self, to: &Subscription) -> Option<watch::Receiver<Audience>> {
        Some(self.0.lock().get(&to.view)?.audiences.get(&to.interest())?.0.subscribe())
    }

    /// Has `audience` followed from now on. `None` if another reader has founded it meanwhile.
    pub(super) fn admit(&self, of: &Subscription, audience: Audience) -> Option<watch::Receiver<Audience>> {
        let mut views = self.0.lock();
        let followed = views.entry(of.view.clone()).or_insert_with(|| {
            let followed = Followed::default();
            tokio::spawn(
                Follower { feeds: of.feeds.clone(), view: of.view.clone() }.run(followed.joined.clone()),
            );
            followed
        });
        if followed.audiences.contains_key(&of.interest()) {
            return None;
        }
        let (channel, receiver) = watch::channel(audience);
        followed.audiences.insert(of.interest(), (channel, Instant::now()));
        followed.joined.notify_one();
        Some(receiver)
    }

    /// The audiences of a view that have not lingered too long. `None` retires its follower.
    fn current(&self, view: &str) -> Option<Vec<(Interest, Channel)>> {
        // Readers subscribe under this lock, so none can join between the count and the removal.
        let mut views = self.0.lock();
        let (audiences, mut lingering) = (&mut views.get_mut(view)?.audiences, 0);
        audiences.retain(|_, (channel, last_read)| {
            if channel.receiver_count() > 0 {
                *last_read = Instant::now();
                return true;
            }
            lingering += 1;
            last_read.elapsed() < LINGER && lingering <= MAX_LINGERING
        });
        if audiences.is_empty() {
            views.remove(view);
            return None;
        }
        Some(audiences.iter().map(|(interest, (channel, _))| (interest.clone(), channel.clone())).collect())
    }

    fn dismiss(&self, view: &str, interest: &Interest) {
        if let Some(followed) = self.0.lock().get_mut(view) {
            followed.audiences.remove(interest);
        }
    }
}

#[derive(Clone)]
struct Follower {
    feeds: Arc<ChangeFeeds>,
    view: String,
}

impl Follower {
    async fn run(self, joined: Arc<Notify>) {
        let following = self.feeds.host.on_query_runtime(self.clone().follow(joined));
        if let Err(error) = self.feeds.host.until_stopped(following).await {
            let followed = self.feeds.followed.0.lock().remove(&self.view);
            for (channel, _) in followed.unwrap_or_default().audiences.values() {
                channel.send_modify(|audience| audience.snapshot = Err(error.clone()));
            }
        }
    }

    /// Runs until no audience is left.
    async fn follow(self, joined: Arc<Notify>) -> Result<()> {
        while let Some(audiences) = self.feeds.followed.current(&self.view) {
            // Taken second, so that no audience is ahead of it.
            let new = self.feeds.host.snapshot()?;
            self.advance_all(audiences, &new).await?;
            sleep(PAUSE).await;
            tokio::select! {
                newer = self.feeds.host.snapshot_when(|snapshot| !std::ptr::eq(snapshot, &*new)) => drop(newer?),
                () = joined.notified() => {}
                () = sleep(LINGER / 10) => {}
            }
        }
        Ok(())
    }

    async fn advance_all(&self, audiences: Vec<(Interest, Channel)>, new: &Arc<Snapshot>) -> Result<()> {
        // All stand at one snapshot, but for those that have just been founded.
        let mut steps: Vec<(Arc<Snapshot>, Result<Step>)> = Vec::new();
        for (interest, channel) in &audiences {
            let old = channel.borrow().snapshot.clone()?;
            if Arc::ptr_eq(&old, new) {
                continue;
            }
            let (before, after) = (&old.manifest.catalog, &new.manifest.catalog);
            let is_outdated = interest.1.is_some()
                && !Arc::ptr_eq(before, after)
                && !after.has_same_policies(before, &self.view);
            let known = steps.iter().position(|(from, _)| Arc::ptr_eq(from, &old));
            if known.is_none() {
                let step = self.step(&old, new).await;
                steps.push((old, step));
            }
            let advanced = match &steps[known.unwrap_or(steps.len() - 1)].1 {
                _ if is_outdated => Err(policy_changed()),
                Ok(Step::Unchanged) => Ok(None),
                Ok(Step::Changed(change)) => self.tell(interest, channel, change, new).await,
                Ok(Step::Redefined) => {
                    self.feeds.followed.dismiss(&self.view, interest);
                    continue;
                }
                Err(error) => Err(error.clone()),
            };
            if advanced.is_err() {
                self.feeds.followed.dismiss(&self.view, interest);
            }
            channel.send_modify(|audience| {
                audience.snapshot = advanced.map(|news| {
                    if let Some((event, edit)) = news {
                        if let Some((sent, edit)) = audience.sent.as_mut().zip(edit) {
                            Arc::make_mut(sent).apply(edit);
                        }
                        audience.history.push(event, audiences.len());
                    }
                    new.clone()
                });
            });
        }
        Ok(())
    }

    async fn step(&self, old: &Snapshot, new: &Snapshot) -> Result<Step> {
        find_materialized(&new.manifest.catalog, &self.view)?;
        changes::between(&self.feeds.host.engine, old, new, &self.view).await
    }

    /// An audience's event for a change, and its edit of the rows that were sent. `None` if none of them changes.
    async fn tell(
        &self,
        interest: &Interest,
        channel: &Channel,
        change: &Change,
        new: &Snapshot,
    ) -> Result<Option<(FeedEvent, Option<Edit>)>> {
        let (sent, policy) = (channel.borrow().sent.clone(), channel.borrow().policy.clone());
        let list = |rows: &RecordBatch| {
            let visible = match &policy {
                Some(test) if rows.num_rows() > 0 => {
                    filter_record_batch(rows, test.evaluate(rows)?.into_array(rows.num_rows())?.as_boolean())?
                }
                _ => rows.clone(),
            };
            if visible.num_rows() == 0 {
                Ok("[]".into())
            } else {
                sent::list(&interest.0.apply(&visible)?, &self.feeds.host.options.limits)
            }
        };
        let ([removed, added], edit) = match sent {
            Some(sent) => {
                let edit = self.edit(&list, &sent, change, new).await?;
                (edit.lists(), Some(edit))
            }
            None => ([list(&change.removed)?, list(&change.added)?], None),
        };
        if removed == "[]" && added == "[]" {
            return Ok(None);
        }
        let position = ReplyPosition::of(new);
        let json = format!(r#"{{"removed":{removed},"added":{added},"position":"{position}"}}"#);
        Ok(Some((FeedEvent { name: "change", position, json }, edit)))
    }

    /// `list` gives the JSON of those of some rows that the audience gets.
    async fn edit(
        &self,
        list: &(impl Fn(&RecordBatch) -> Result<String> + Sync),
        sent: &Sent,
        change: &Change,
        new: &Snapshot,
    ) -> Result<Edit> {
        if let Some(whole) = &change.whole {
            return sent.replace_all(&list(whole)?);
        }
        if let Some(edit) = sent.replace(&list(&change.removed)?, &list(&change.added)?)? {
            return Ok(edit);
        }
        let view = find_materialized(&new.manifest.catalog, &self.view)?;
        sent.replace_all(&list(&changes::whole(&self.feeds.host.engine, new, view).await?)?)
    }
}
