//! Following a view: its change feed, as a stream of a program's own types.

use std::marker::PhantomData;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures::{Stream, StreamExt};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::instance::Instance;
use crate::rows::{Cells, from_cells, unreadable};
use crate::{Position, Result};

/// Made by [`crate::Dovetail::follow`].
#[must_use = "nothing is followed until `rows`"]
pub struct Follow {
    instance: Arc<Instance>,
    view: String,
    filters: Vec<(String, String)>,
}

/// An item of a [`Feed`].
#[derive(Clone, Debug, PartialEq)]
pub enum Update<T> {
    /// Replaces all rows. It comes first, and again if the view is redefined or the reader falls far behind.
    Snapshot {
        /// The view's rows.
        rows: Vec<T>,
        /// They are those of all events up to here.
        position: Position,
    },
    /// A row that changes is removed, and added with its new values.
    Change {
        /// Rows that earlier updates gave.
        removed: Vec<T>,
        /// The new rows.
        added: Vec<T>,
        /// The rows are now those of all events up to here.
        position: Position,
    },
}

/// The updates of a view. It ends after an error, and when Dovetail stops. A slow reader holds up nothing.
pub struct Feed<T> {
    events: mpsc::Receiver<Result<String>>,
    /// Those of the last snapshot.
    columns: Vec<String>,
    has_failed: bool,
    _relay: AbortOnDropHandle<()>,
    _instance: Arc<Instance>,
    _rows: PhantomData<fn() -> T>,
}

impl Follow {
    pub(crate) fn new(instance: Arc<Instance>, view: &str) -> Self {
        Self { instance, view: view.into(), filters: Vec::new() }
    }

    /// Keeps only the rows with this value in `column`. Several values for one column are alternatives.
    pub fn filter(mut self, column: &str, value: impl ToString) -> Self {
        self.filters.push((column.into(), value.to_string()));
        self
    }

    /// Opens the feed. Rows are deserialized as by [`crate::Query::rows`].
    ///
    /// ```
    /// use dovetail::Update;
    /// use futures::TryStreamExt;
    ///
    /// # #[tokio::main]
    /// # async fn main() -> dovetail::Result<()> {
    /// # let folder = tempfile::tempdir()?;
    /// # let dovetail = dovetail::Dovetail::builder(&folder).open().await?;
    /// dovetail.execute("CREATE STREAM visits (page TEXT)").await?;
    /// dovetail.execute("CREATE MATERIALIZED VIEW pages AS SELECT page, count(*) FROM visits GROUP BY page").await?;
    ///
    /// let mut feed = dovetail.follow("pages").rows::<(String, i64)>().await?;
    /// let Some(Update::Snapshot { rows, .. }) = feed.try_next().await? else { panic!() };
    /// assert_eq!(rows, []);
    ///
    /// dovetail.ingest("visits").values(&[serde_json::json!({"page": "/cart"})]).await?;
    /// let Some(Update::Change { added, .. }) = feed.try_next().await? else { panic!() };
    /// assert_eq!(added, [("/cart".to_owned(), 1)]);
    /// # dovetail.shutdown().await
    /// # }
    /// ```
    pub async fn rows<T: DeserializeOwned>(self) -> Result<Feed<T>> {
        let Self { instance, view, filters } = self;
        let (sender, events) = mpsc::channel(1);
        let relay = instance.read(|serving| async move {
            let events = serving.service.follow(view, filters).await?;
            // The feed stays on Dovetail's threads, so that a shutdown frees what it holds.
            Ok(AbortOnDropHandle::new(tokio::spawn(relay(events, sender))))
        });
        let _relay = relay.await?;
        Ok(Feed {
            events,
            columns: Vec::new(),
            has_failed: false,
            _relay,
            _instance: instance,
            _rows: PhantomData,
        })
    }
}

async fn relay(events: impl Stream<Item = Result<String>>, sender: mpsc::Sender<Result<String>>) {
    let mut events = pin!(events);
    while let Ok(room) = sender.reserve().await
        && let Some(event) = events.next().await
    {
        room.send(event);
    }
}

/// The data of a `snapshot` or a `change` event.
#[derive(Deserialize)]
struct Event<'a> {
    columns: Option<Vec<Column>>,
    #[serde(default, borrow)]
    rows: Vec<Cells<'a>>,
    #[serde(default, borrow)]
    removed: Vec<Cells<'a>>,
    #[serde(default, borrow)]
    added: Vec<Cells<'a>>,
    position: String,
}

#[derive(Deserialize)]
struct Column {
    name: String,
}

impl<T: DeserializeOwned> Feed<T> {
    fn update(&mut self, json: &str) -> Result<Update<T>> {
        let event: Event = serde_json::from_str(json).map_err(unreadable)?;
        let position = event.position.parse()?;
        let Some(columns) = event.columns else {
            let read = |rows| from_cells(&self.columns, rows);
            return Ok(Update::Change {
                removed: read(&event.removed)?,
                added: read(&event.added)?,
                position,
            });
        };
        self.columns = columns.into_iter().map(|column| column.name).collect();
        Ok(Update::Snapshot { rows: from_cells(&self.columns, &event.rows)?, position })
    }
}

impl<T: DeserializeOwned> Stream for Feed<T> {
    type Item = Result<Update<T>>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        // Changes would make no sense after an update that the reader has missed.
        if self.has_failed {
            return Poll::Ready(None);
        }
        let update = ready!(self.events.poll_recv(context)).map(|json| self.update(&json?));
        self.has_failed = matches!(update, Some(Err(_)));
        Poll::Ready(update)
    }
}
