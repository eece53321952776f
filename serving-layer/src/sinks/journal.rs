//! What a webhook has been told, so that a restart neither repeats the view nor misses a change.
//!
//! It is a series of numbered files. Each message is stored before it is sent, and only one process can take a number:
//!
//! ```text
//! sinks/7/…40.json   Rows: all that the receiver holds. Earlier files go.
//! sinks/7/…41.json   Message, sent again at a start if it is the last
//! sinks/7/…42.json   Delivered
//! ```

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use dovetail_shared_logic::{Error, Result};
use dovetail_storage::store::{Store, document};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

const FOLDER: &str = "sinks";
/// After so many files, they are replaced by one.
const MOST_FILES: usize = 1000;

/// How often there is each JSON object.
pub(super) type Rows = HashMap<String, i64>;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Message {
    pub id: String,
    pub position: String,
    pub added: Vec<String>,
    pub removed: Vec<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Entry<R> {
    Rows { series: Uuid, rows: R },
    Message(Message),
    Delivered,
}

pub(super) struct Journal {
    store: Arc<dyn Store>,
    folder: String,
    files: Vec<String>,
    next: u64,
    /// Tells the ids of its messages from those of any other journal.
    series: Uuid,
    /// With every stored message applied.
    pub rows: Rows,
    /// The last message, unless it is known to have been delivered.
    pub unsure: Option<Message>,
}

impl Journal {
    pub(super) fn open(store: Arc<dyn Store>, sink: u64) -> Result<Self> {
        let folder = format!("{FOLDER}/{sink}");
        let files = store.list(&folder)?;
        let last =
            files.last().and_then(|path| path.rsplit('/').next()?.strip_suffix(".json")?.parse::<u64>().ok());
        let next = last.map_or(0, |last| last + 1);
        let mut journal =
            Self { store, folder, files, next, series: Uuid::new_v4(), rows: Rows::new(), unsure: None };
        for path in journal.files.clone() {
            match document::read(&*journal.store, &path)?.ok_or_else(taken_over)? {
                Entry::Rows { series, rows } => {
                    (journal.series, journal.rows, journal.unsure) = (series, rows, None)
                }
                Entry::Message(message) => journal.apply(message),
                Entry::Delivered => journal.unsure = None,
            }
        }
        if journal.files.is_empty() {
            journal.start_over()?;
        }
        Ok(journal)
    }

    pub(super) fn add(&mut self, position: String, removed: Vec<String>, added: Vec<String>) -> Result<()> {
        let message =
            Message { id: format!("{}-{}", self.series.simple(), self.next), position, added, removed };
        self.put(document::encode(&Entry::<()>::Message(message.clone()))?)?;
        self.apply(message);
        Ok(())
    }

    /// Notes that all messages are delivered. With `purges`, no file keeps a row that they have removed.
    pub(super) fn settle(&mut self, purges: bool) -> Result<()> {
        let was_unsure = self.unsure.take().is_some();
        if self.files.len() > if purges { 1 } else { MOST_FILES } {
            self.start_over()?;
            return if purges { self.store.delete_old_versions(&self.folder) } else { Ok(()) };
        }
        if was_unsure { self.put(document::encode(&Entry::<()>::Delivered)?) } else { Ok(()) }
    }

    fn start_over(&mut self) -> Result<()> {
        self.put(document::encode(&Entry::Rows { series: self.series, rows: &self.rows })?)?;
        self.files.drain(..self.files.len() - 1).try_for_each(|path| self.store.delete(&path))
    }

    fn put(&mut self, entry: Vec<u8>) -> Result<()> {
        let path = format!("{}/{:020}.json", self.folder, self.next);
        if !self.store.put_new(&path, &entry)? {
            return Err(taken_over());
        }
        self.next += 1;
        self.files.push(path);
        Ok(())
    }

    fn apply(&mut self, message: Message) {
        for (rows, weight) in [(&message.removed, -1), (&message.added, 1)] {
            for row in rows {
                let count = self.rows.entry(row.clone()).or_default();
                *count += weight;
                if *count == 0 {
                    self.rows.remove(row);
                }
            }
        }
        self.unsure = Some(message);
    }
}

fn taken_over() -> Error {
    Error::unavailable("another process has written to the sink's journal")
}

/// Deletes the journals of all sinks but the `live` ones.
pub(crate) fn forget_all_but(store: &dyn Store, live: impl FnOnce() -> Result<BTreeSet<u64>>) -> Result<()> {
    let (mut paths, live) = (store.list(FOLDER)?, live()?);
    paths.retain(|path| {
        path.split('/').nth(1).and_then(|id| id.parse().ok()).is_some_and(|id| !live.contains(&id))
    });
    paths.iter().try_for_each(|path| store.delete(path))?;
    if paths.is_empty() { Ok(()) } else { store.delete_old_versions(FOLDER) }
}
