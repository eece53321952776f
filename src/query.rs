//! Queries, with their rows as Arrow or as a program's own types.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::common::ScalarValue;
use dovetail_serving_layer::{Caller, SqlRequest};
use dovetail_shared_logic::meaning::{Audience, Zone};
use futures::TryStreamExt;
use serde::de::DeserializeOwned;

use crate::instance::{Instance, Serving};
use crate::{Error, ErrorKind, Position, Result, rows};

/// Made by [`crate::Dovetail::query`]. The whole result is held in memory, and dropping the future cancels the query.
#[must_use = "nothing runs until `rows` or `batches`"]
pub struct Query {
    instance: Arc<Instance>,
    request: SqlRequest,
    time_zone: Option<String>,
}

/// The rows of a query as Arrow, in the types of an Arrow export.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Answer {
    /// The columns, also when there is no batch.
    pub schema: SchemaRef,
    /// The rows.
    pub batches: Vec<RecordBatch>,
    /// The rows are those of all events up to here.
    pub position: Position,
    /// The materialized views that were read.
    pub views: Vec<String>,
    /// What the user of a statement should know, such as that a new view starts from the retained events.
    pub notices: Vec<String>,
}

impl Query {
    pub(crate) fn new(instance: Arc<Instance>, sql: &str) -> Self {
        Self { instance, request: request(sql), time_zone: None }
    }

    /// Gives the next of `$1`, `$2`… its value. Text is read as the type that its place calls for.
    pub fn bind(mut self, value: impl Into<ScalarValue>) -> Self {
        self.request.params.push(value.into());
        self
    }

    /// Waits, within the query timeout, until the answer includes `position`: that of a write in another process, or
    /// of one that did not wait.
    pub fn after(mut self, position: Position) -> Self {
        self.request.after = Some(position);
        self
    }

    /// Answers from the events up to an earlier point, views included: the position of a query's answer, or a time of
    /// arrival such as `2026-04-01T00:00:00Z`.
    pub fn as_of(mut self, point: impl ToString) -> Self {
        self.request.as_of = Some(point.to_string());
        self
    }

    /// The zone of the query's days and wall-clock times, such as `Asia/Tokyo`. The default is UTC.
    pub fn time_zone(mut self, name: &str) -> Self {
        self.time_zone = Some(name.into());
        self
    }

    /// Runs the query, and returns its rows as Arrow.
    pub async fn batches(self) -> Result<Answer> {
        self.run(Audience::Columns).await
    }

    /// Runs the query, and deserializes each row: a struct or a map by the columns' names, a tuple by their order.
    ///
    /// A value is read as the HTTP API writes it in JSON. So decimals, times and floats that are not finite are text,
    /// which `rust_decimal` and `chrono` read.
    ///
    /// ```
    /// # #[tokio::main]
    /// # async fn main() -> dovetail::Result<()> {
    /// # let folder = tempfile::tempdir()?;
    /// # let dovetail = dovetail::Dovetail::builder(&folder).open().await?;
    /// #[derive(Debug, PartialEq, serde::Deserialize)]
    /// struct Line {
    ///     units: i64,
    ///     price: String,
    /// }
    ///
    /// let lines: Vec<Line> = dovetail.query("SELECT 19.99 AS price, $1 + 1 AS units").bind(2).rows().await?;
    /// assert_eq!(lines, [Line { units: 3, price: "19.99".into() }]);
    /// # dovetail.shutdown().await
    /// # }
    /// ```
    pub async fn rows<T: DeserializeOwned>(self) -> Result<Vec<T>> {
        rows::from_batches(&self.run(Audience::Text).await?.batches)
    }

    async fn run(self, audience: Audience) -> Result<Answer> {
        let zone = self.time_zone.as_deref().map_or(Ok(Zone::UTC), Zone::in_option)?;
        let request = SqlRequest { audience, zone, ..self.request };
        let answered = self.instance.read(|serving| answer(serving, request, Caller::READER)).await;
        answered.map_err(|error| match error.kind {
            ErrorKind::Forbidden => Error::invalid("a query only reads; run this statement with `execute`"),
            _ => error,
        })
    }
}

pub(crate) fn request(sql: &str) -> SqlRequest {
    SqlRequest::new(sql, Audience::Columns)
}

pub(crate) async fn answer(serving: Arc<Serving>, request: SqlRequest, caller: Caller) -> Result<Answer> {
    let service = serving.service.clone();
    let answering = async move {
        let outcome = service.statements.execute(request, caller).await?;
        let schema = outcome.rows.schema();
        let batches = outcome.rows.try_collect().await?;
        Ok(Answer {
            schema,
            batches,
            position: outcome.position,
            views: outcome.views,
            notices: outcome.notices,
        })
    };
    serving.service.host.on_query_runtime(answering).await
}
