//! The statements that this process is running or has lately run, for `system.queries` and the log of slow ones.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use dovetail_shared_logic::{Error, Result, statement};
use futures::{StreamExt, stream};
use parking_lot::Mutex;

use crate::reads::queries::Outcome;

/// How many ended statements are kept, and how much of each one's text.
const KEPT: usize = 1000;
const KEPT_BYTES: usize = 4096;

pub(crate) struct Journal {
    slow: Duration,
    entries: Mutex<Entries>,
}

#[derive(Default)]
struct Entries {
    last: u64,
    running: BTreeMap<u64, Entry>,
    ended: BTreeMap<u64, Entry>,
}

#[derive(Clone)]
pub(crate) struct Entry {
    pub started_at: DateTime<Utc>,
    started: Instant,
    pub sql: Arc<str>,
    pub ending: Option<Ending>,
}

#[derive(Clone)]
pub(crate) struct Ending {
    took: Duration,
    pub rows: u64,
    pub views: String,
    pub error: Option<String>,
}

impl Entry {
    pub fn took(&self) -> Duration {
        self.ending.as_ref().map_or_else(|| self.started.elapsed(), |ending| ending.took)
    }
}

impl Journal {
    pub fn new(slow: Duration) -> Arc<Self> {
        Arc::new(Self { slow, entries: Mutex::default() })
    }

    pub fn begin(self: &Arc<Self>, sql: &str) -> Running {
        let sql = statement::without_secrets(sql);
        let sql = sql[..sql.floor_char_boundary(KEPT_BYTES)].into();
        let entry = Entry { started_at: Utc::now(), started: Instant::now(), sql, ending: None };
        let mut entries = self.entries.lock();
        entries.last += 1;
        let number = entries.last;
        entries.running.insert(number, entry);
        Running { journal: self.clone(), number, rows: 0, views: String::new(), outcome: None }
    }

    /// Forgets the ended statements that began before `time`.
    pub fn forget_before(&self, time: DateTime<Utc>) {
        self.entries.lock().ended.retain(|_, entry| entry.started_at > time);
    }

    /// Oldest first.
    pub fn entries(&self) -> Vec<Entry> {
        let entries = self.entries.lock();
        let all: BTreeMap<_, _> = entries.ended.iter().chain(&entries.running).collect();
        all.into_values().cloned().collect()
    }
}

/// A statement at work. It ends when this is dropped.
pub(crate) struct Running {
    journal: Arc<Journal>,
    number: u64,
    rows: u64,
    views: String,
    /// `None` if its client has left.
    outcome: Option<Result<()>>,
}

impl Running {
    /// For a statement that gives no rows.
    pub fn end<T>(mut self, outcome: Result<T>) -> Result<T> {
        self.outcome = Some(outcome.as_ref().map(drop).map_err(Clone::clone));
        outcome
    }

    /// Follows a statement until its last row has been taken.
    pub fn follow(mut self, outcome: Result<Outcome>) -> Result<Outcome> {
        let outcome = outcome.inspect_err(|error| self.outcome = Some(Err(error.clone())))?;
        self.views = outcome.views.join(", ");
        let schema = outcome.rows.schema();
        let rows = stream::unfold((outcome.rows, self), |(mut rows, mut running)| async move {
            let batch = rows.next().await.map(|batch| batch.map_err(Error::from));
            match &batch {
                Some(Ok(batch)) => running.rows += batch.num_rows() as u64,
                Some(Err(error)) => running.outcome = Some(Err(error.clone())),
                None => _ = running.outcome.get_or_insert(Ok(())),
            }
            Some((batch?.map_err(Into::into), (rows, running)))
        });
        Ok(Outcome { rows: Box::pin(RecordBatchStreamAdapter::new(schema, rows.fuse())), ..outcome })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let error = match self.outcome.take() {
            Some(outcome) => outcome.err().map(|error| error.message),
            None => Some("its rows were not all taken".into()),
        };
        let mut entries = self.journal.entries.lock();
        let Some(entry) = entries.running.remove(&self.number) else { return };
        let ending =
            Ending { took: entry.took(), rows: self.rows, views: std::mem::take(&mut self.views), error };
        let slow = (ending.took >= self.journal.slow).then(|| (entry.sql.clone(), ending.clone()));
        entries.ended.insert(self.number, Entry { ending: Some(ending), ..entry });
        if entries.ended.len() > KEPT {
            entries.ended.pop_first();
        }
        drop(entries);
        if let Some((sql, Ending { took, rows, views, error })) = slow {
            // A log outlives any DELETE, so it gets no constant and no error's text.
            let sql = statement::masked(&sql).unwrap_or_else(|_| "(it breaks off within a constant)".into());
            tracing::warn!(
                seconds = took.as_secs_f64(),
                rows,
                views,
                failed = error.is_some(),
                sql,
                "a slow statement"
            );
        }
    }
}
