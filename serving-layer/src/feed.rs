//! The change feed of a view.
//!
//! One follower per view compares each snapshot with the one before, however many readers there are,
//! and keeps the latest changes in a bounded history. A reader is only a cursor into that history, so a
//! slow one costs no memory: when it falls out, or when the view is redefined, it starts again from a
//! snapshot. The follower outlives its last reader for a while, so that one who reconnects can resume.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use dovetail_shared_logic::{Error, Result, statement};
use dovetail_storage::deltas::Snapshot;
use dovetail_tables::{Layer, Request, changes};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use crate::limits::Share;
use crate::results::{self, Rows};
use crate::service::{find_materialized, stopping};
use crate::sql::select_all;
use crate::{Limits, ReplyPosition, Service};

const MAX_CHANGES: usize = 4096;
const MAX_CHANGE_BYTES: usize = 16 << 20;
/// How long a follower goes on with no reader.
const LINGER: Duration = Duration::from_secs(30);
/// The rest between two comparisons, which merges a burst of snapshots into one change.
const PAUSE: Duration = Duration::from_millis(20);

pub(crate) struct FeedEvent {
    /// `snapshot` or `change`.
    pub(crate) name: &'static str,
    pub(crate) position: ReplyPosition,
    pub(crate) json: String,
}

/// The latest changes of a view, numbered in order.
struct History {
    /// The position before the oldest change that is kept, and that change's number.
    start: ReplyPosition,
    first: u64,
    changes: VecDeque<Arc<FeedEvent>>,
    bytes: usize,
}

impl History {
    fn new(start: ReplyPosition, first: u64) -> Self {
        Self { start, first, changes: VecDeque::new(), bytes: 0 }
    }

    /// The number that the next change will get.
    fn end(&self) -> u64 {
        self.first + self.changes.len() as u64
    }

    /// The position from which the view has had its present rows.
    fn last_position(&self) -> &ReplyPosition {
        self.changes.back().map_or(&self.start, |change| &change.position)
    }

    fn get(&self, number: u64) -> Option<&Arc<FeedEvent>> {
        self.changes.get(usize::try_from(number.checked_sub(self.first)?).ok()?)
    }

    /// The number of the first change after the event at `position`, if that event is still known.
    fn resume(&self, position: &ReplyPosition) -> Option<u64> {
        let mut known =
            std::iter::once(&self.start).chain(self.changes.iter().map(|change| &change.position));
        known.position(|known| known == position).map(|index| self.first + index as u64)
    }

    fn push(&mut self, change: FeedEvent) {
        // The newest change stays whatever its size, or even the fastest reader would miss it.
        while (self.changes.len() >= MAX_CHANGES || self.bytes + change.json.len() > MAX_CHANGE_BYTES)
            && let Some(oldest) = self.changes.pop_front()
        {
            self.bytes -= oldest.json.len();
            self.start = oldest.position.clone();
            self.first += 1;
        }
        self.bytes += change.json.len();
        self.changes.push_back(Arc::new(change));
    }

    /// Forgets everything. Skipping a number puts every reader's cursor outside the history.
    fn restart(&mut self, start: ReplyPosition) {
        *self = Self::new(start, self.end() + 1);
    }
}

struct Followed {
    history: History,
    /// The snapshot that the history leads up to, or why the follower ended.
    snapshot: Result<Arc<Snapshot>>,
}

/// The followers, by view name.
#[derive(Default)]
pub(crate) struct Feeds(Mutex<HashMap<String, watch::Sender<Followed>>>);

pub(crate) struct FeedReader {
    service: Arc<Service>,
    view: String,
    followed: watch::Receiver<Followed>,
    /// The number of the next change to read. `None` before the first snapshot.
    cursor: Option<u64>,
    _open: Share,
}

impl Service {
    /// Opens the feed of a view, after the event at `resume` if that is still possible.
    pub(crate) async fn follow(
        self: &Arc<Self>,
        view: &str,
        resume: Option<ReplyPosition>,
    ) -> Result<FeedReader> {
        let snapshot = self.snapshot()?;
        let view = find_materialized(&snapshot.manifest.catalog, view)?.name.clone();
        let open = self.allowances.feeds.take(1)?;
        let now = ReplyPosition::of(&snapshot);
        let start = || {
            let history = History::new(now.clone(), 0);
            let sender = watch::Sender::new(Followed { history, snapshot: Ok(snapshot) });
            tokio::spawn(run_follower(self.clone(), view.clone(), sender.clone()));
            sender
        };
        let mut followed = self.feeds.0.lock().entry(view.clone()).or_insert_with(start).subscribe();
        // A running follower may be a step behind, and a new reader must see its own earlier writes.
        let cursor = followed
            .wait_for(|followed| followed.snapshot.as_ref().map_or(true, |snapshot| now.is_in(snapshot)))
            .await
            .map(|followed| resume.and_then(|position| followed.history.resume(&position)))
            .map_err(|_| stopping())?;
        Ok(FeedReader { service: self.clone(), view, followed, cursor, _open: open })
    }
}

impl FeedReader {
    pub(crate) fn is_resumed(&self) -> bool {
        self.cursor.is_some()
    }

    /// Waits for the next event. An error ends the feed.
    pub(crate) async fn next(&mut self) -> Result<Arc<FeedEvent>> {
        let (snapshot, position) = {
            let cursor = self.cursor;
            let has_news =
                |followed: &Followed| cursor != Some(followed.history.end()) || followed.snapshot.is_err();
            let followed = self.followed.wait_for(has_news).await.map_err(|_| stopping())?;
            if let Some(change) = cursor.and_then(|number| followed.history.get(number)) {
                self.cursor = cursor.map(|number| number + 1);
                return Ok(change.clone());
            }
            self.cursor = Some(followed.history.end());
            // The rows are the same at both positions, and a reader can resume from the history's.
            (followed.snapshot.clone()?, followed.history.last_position().clone())
        };
        let (service, query) = (self.service.clone(), select_all(&self.view));
        let reading = async move {
            let statement = statement::parse(&query)?;
            let request = Request { statement, params: Vec::new(), layer: Layer::Merged, routing: true };
            let mut outcome = service.query(&snapshot, request).await?;
            outcome.position = position.clone();
            let mut memory = service.allowances.json_memory.empty_share();
            event(
                "snapshot",
                position,
                results::document(outcome, &service.options.limits, &mut memory).await?,
            )
        };
        self.service.on_query_runtime(reading).await.map(Arc::new)
    }
}

async fn run_follower(service: Arc<Service>, view: String, sender: watch::Sender<Followed>) {
    let following = service.on_query_runtime(record_changes(service.clone(), view.clone(), sender.clone()));
    let ended = tokio::select! {
        ended = service.until_stopped(following) => ended,
        () = retire_when_unread(&service.feeds, &view, &sender) => return,
    };
    service.feeds.0.lock().remove(&view);
    sender.send_modify(|followed| followed.snapshot = Err(ended.err().unwrap_or_else(stopping)));
}

async fn retire_when_unread(feeds: &Feeds, view: &str, sender: &watch::Sender<Followed>) {
    let mut last_read = Instant::now();
    loop {
        sleep(LINGER / 10).await;
        // Readers subscribe under this lock, so none can join between the count and the removal.
        let mut followers = feeds.0.lock();
        if sender.receiver_count() > 0 {
            last_read = Instant::now();
        } else if last_read.elapsed() >= LINGER {
            followers.remove(view);
            return;
        }
    }
}

/// Runs until the view is dropped or fails.
async fn record_changes(service: Arc<Service>, view: String, sender: watch::Sender<Followed>) -> Result<()> {
    loop {
        let old = sender.borrow().snapshot.clone()?;
        let new = service.snapshot_when(|snapshot| !std::ptr::eq(snapshot, &*old)).await?;
        find_materialized(&new.manifest.catalog, &view)?;
        let position = ReplyPosition::of(&new);
        let difference = changes::between(&service.engine, &old, &new, &view).await?;
        drop(old);
        let change = match &difference {
            Some((removed, added)) => change(position.clone(), removed, added, &service.options.limits)?,
            None => None,
        };
        sender.send_modify(|followed| {
            followed.snapshot = Ok(new);
            match (difference, change) {
                (None, _) => followed.history.restart(position),
                (_, Some(change)) => followed.history.push(change),
                (_, None) => {}
            }
        });
        sleep(PAUSE).await;
    }
}

/// `None` if no row changed.
fn change(
    position: ReplyPosition,
    removed: &[RecordBatch],
    added: &[RecordBatch],
    limits: &Limits,
) -> Result<Option<FeedEvent>> {
    if removed.iter().chain(added).all(|batch| batch.num_rows() == 0) {
        return Ok(None);
    }
    let mut json = Vec::new();
    for (label, batches) in [(r#"{"removed":"#, removed), (r#","added":"#, added)] {
        json.extend_from_slice(label.as_bytes());
        let mut rows = Rows::open(&mut json, limits.result_rows, limits.result_bytes);
        batches.iter().try_for_each(|batch| rows.write(batch))?;
        rows.close();
    }
    json.extend_from_slice(format!(r#","position":"{position}"}}"#).as_bytes());
    event("change", position, json).map(Some)
}

fn event(name: &'static str, position: ReplyPosition, json: Vec<u8>) -> Result<FeedEvent> {
    let json = String::from_utf8(json).map_err(|error| Error::internal(error.to_string()))?;
    Ok(FeedEvent { name, position, json })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(offset: usize) -> ReplyPosition {
        format!("1/1:0:{offset}").parse().unwrap()
    }

    fn change_of(bytes: usize, offset: usize) -> FeedEvent {
        FeedEvent { name: "change", position: at(offset), json: " ".repeat(bytes) }
    }

    #[test]
    fn a_reader_resumes_only_from_an_event_that_is_still_known() {
        let mut history = History::new(at(0), 0);
        (1..=MAX_CHANGES + 2).for_each(|offset| history.push(change_of(1, offset)));
        assert_eq!(history.resume(&at(1)), None);
        assert_eq!(history.get(history.resume(&at(2)).unwrap()).unwrap().position, at(3));
        assert_eq!(history.resume(&at(MAX_CHANGES + 2)), Some(history.end()));
    }

    #[test]
    fn a_huge_change_pushes_out_the_others_and_stays() {
        let mut history = History::new(at(0), 0);
        history.push(change_of(1, 1));
        history.push(change_of(MAX_CHANGE_BYTES + 1, 2));
        assert!(history.get(0).is_none());
        assert_eq!(history.get(1).unwrap().position, at(2));
    }

    #[test]
    fn after_a_restart_no_old_cursor_finds_a_change() {
        let mut history = History::new(at(0), 0);
        history.push(change_of(1, 1));
        let cursor = history.end();
        history.restart(at(2));
        assert_ne!(history.end(), cursor);
        history.push(change_of(1, 3));
        assert!(history.get(cursor).is_none());
    }
}
