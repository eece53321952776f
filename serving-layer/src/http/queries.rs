//! The routes that take SQL or read a view, and the sending of their results.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{AppendHeaders, IntoResponse};
use axum::{Extension, Json};
use bytes::Bytes;
use datafusion::common::ScalarValue;
use dovetail_formats::results::{Export, ExportFormat};
use dovetail_query::Layer;
use dovetail_shared_logic::meaning::{Audience, Zone, number_value};
use dovetail_shared_logic::{Error, Result};
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;
use tokio::sync::{mpsc, oneshot};
use utoipa::ToSchema;

use super::error::{self, named_in_body};
use super::extract::{Fields, Name, Query, header};
use super::guard::ACCESS_TOKEN;
use super::{Failure, Reply, Shared};
use crate::access::{Caller, Role};
use crate::host::counters::Transport;
use crate::host::limits::Share;
use crate::host::names::find_view;
use crate::host::position::ReplyPosition;
use crate::host::stopping;
use crate::reads::feed::FeedEvent;
use crate::reads::filter::Filter;
use crate::reads::results::{self, Answer};
use crate::reads::verify::{Verified, VerifyRequest};
use crate::service::Service;
use crate::statements::SqlRequest;
use crate::writes::definitions::Altered;
use crate::writes::definitions::SchemaRequest;

/// Where a streamed result has its position, and any notices.
pub(super) const POSITION_HEADER: &str = "dovetail-position";
pub(super) const NOTICE_HEADER: &str = "dovetail-notice";

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct SqlFields {
    sql: String,
    #[schema(value_type = Option<Vec<Value>>)]
    params: Option<Vec<Box<RawValue>>>,
    after: Option<String>,
    /// A position or a time of arrival. The query, views included, is answered from the events up to it.
    as_of: Option<String>,
    layer: Option<String>,
    backfill_rate: Option<u64>,
    routing: Option<bool>,
    /// The zone of the query's days and wall-clock times, such as `Asia/Tokyo` or `+09:00`. The default is UTC.
    time_zone: Option<String>,
}

/// Run one SQL statement
///
/// The write token may only `INSERT`. Any other statement that changes anything needs the admin token.
#[utoipa::path(post, path = "/v1/sql", tag = "queries", request_body = SqlFields,
    responses((status = OK, description = "The rows, in the format that `Accept` names", content(
        (Answer = "application/json"), ("text/csv"), ("application/x-ndjson"),
        ("application/vnd.apache.arrow.stream"), ("application/vnd.apache.parquet"),
    ))))]
pub(super) async fn sql(
    State(service): Shared,
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
    Fields(fields): Fields<SqlFields>,
) -> Reply {
    if !fields.sql.trim_start().get(..6).is_some_and(|word| word.eq_ignore_ascii_case("insert")) {
        caller.role.require(&[Role::Read, Role::Tenant])?;
    }
    let request = SqlRequest {
        sql: fields.sql,
        params: fields.params.into_iter().flatten().map(|value| parameter(&value)).collect::<Result<_>>()?,
        after: fields.after.as_deref().map(str::parse).transpose()?,
        as_of: fields.as_of,
        layer: fields.layer.as_deref().map_or(Ok(Layer::Merged), layer)?,
        routing: fields.routing.unwrap_or(true),
        zone: fields.time_zone.as_deref().map_or(Ok(Zone::UTC), Zone::in_option)?,
        audience: Audience::Text,
        backfill_rate: fields.backfill_rate,
    };
    answer(service, request, caller, &headers).await
}

/// Read a view
///
/// Any further parameter filters the column of its name.
#[utoipa::path(get, path = "/v1/views/{view}", tag = "queries",
    params(
        ("view" = String, Path),
        ("limit" = Option<u32>, Query),
        ("after" = Option<String>, Query, description = "A position to wait for"),
        ("layer" = Option<String>, Query, description = "`merged` (the default) or `batch`"),
    ),
    responses((status = OK, description = "The rows, in the format that `Accept` names", content(
        (Answer = "application/json"), ("text/csv"), ("application/x-ndjson"),
        ("application/vnd.apache.arrow.stream"), ("application/vnd.apache.parquet"),
    ))))]
pub(super) async fn view(
    State(service): Shared,
    Extension(caller): Extension<Caller>,
    Name(view): Name,
    Query(pairs): Query<Vec<(String, String)>>,
    headers: HeaderMap,
) -> Reply {
    let ViewParameters { filter, limit, after, layer } = ViewParameters::parse(pairs)?;
    let catalog = service.host.catalog()?;
    caller.require_known(&catalog, &view)?;
    let (mut sql, params) = filter.query(&find_view(&catalog, &view)?.name);
    sql.extend(limit.map(|rows| format!(" LIMIT {rows}")));
    let layer = layer.unwrap_or_default();
    let request = SqlRequest { params, after, layer, ..SqlRequest::new(sql, Audience::Text) };
    answer(service, request, caller, &headers).await.map_err(Failure::without_place)
}

#[derive(Serialize, ToSchema)]
pub(super) struct Applied {
    changes: Vec<Altered>,
}

/// Apply a schema file
#[utoipa::path(post, path = "/v1/schema", tag = "queries", request_body = SchemaRequest,
    responses((status = OK, description = "What changed, or would", body = Applied)))]
pub(super) async fn schema(
    State(service): Shared,
    Fields(request): Fields<SchemaRequest>,
) -> Reply<Json<Applied>> {
    // In a task of its own, so that a client who leaves does not leave half a schema behind.
    let applying = tokio::spawn(async move { service.definitions.apply_schema(request).await });
    let changes = applying.await.map_err(|error| Error::internal(error.to_string()))?;
    let changes = changes.map_err(|error| Failure::from(named_in_body(error)).without_place())?;
    Ok(Json(Applied { changes }))
}

/// Check views against the raw events
#[utoipa::path(post, path = "/v1/verify", tag = "queries", request_body = VerifyRequest,
    responses((status = OK, description = "The rows that differ, by view", body = Verified)))]
pub(super) async fn verify(
    State(service): Shared,
    Fields(request): Fields<VerifyRequest>,
) -> Reply<Json<Verified>> {
    let verifier = service.clone();
    let verifying = service.host.run_statement(Transport::Http, &Caller::ADMIN, async move {
        verifier.queries.verify(request).await
    })?;
    Ok(Json(service.host.until_stopped(verifying).await.map_err(named_in_body)?))
}

/// Follow a view's changes
///
/// Any further parameter filters the column of its name.
#[utoipa::path(get, path = "/v1/views/{view}/changes", tag = "queries",
    params(
        ("view" = String, Path),
        ("after" = Option<String>, Query, description = "A position to wait for"),
        ("access_token" = Option<String>, Query, description = "A signed token, for a browser's `EventSource`"),
        ("Last-Event-ID" = Option<String>, Header, description = "The position from which to resume"),
    ),
    responses((status = OK, description = "A `snapshot` event, then `change` events",
        body = String, content_type = "text/event-stream")))]
pub(super) async fn changes(
    State(service): Shared,
    Extension(caller): Extension<Caller>,
    Name(view): Name,
    Query(mut pairs): Query<Vec<(String, String)>>,
    headers: HeaderMap,
) -> Reply {
    if !headers.contains_key(AUTHORIZATION) && caller.signed.is_some() {
        pairs.retain(|(name, _)| name != ACCESS_TOKEN);
    }
    let ViewParameters { filter, limit, after, layer } = ViewParameters::parse(pairs)?;
    if limit.is_some() || layer == Some(Layer::Batch) {
        let message = "a feed has no limit and no batch layer; filter it, or follow a view that has a LIMIT";
        return Err(Error::invalid(message).into());
    }
    if let Some(position) = after {
        service.host.snapshot_after(&position).await?;
    }
    // An id that is no position is one more id from which the feed cannot resume.
    let resume = header(&headers, "last-event-id")?.and_then(|id| id.parse().ok());
    let mut reader =
        service.feeds.follow(&view, filter, resume, caller).await.map_err(|error| error.at(None))?;
    let sse = |event: Arc<FeedEvent>| {
        Event::default().event(event.name).id(event.position.to_string()).data(&event.json)
    };
    // Read before the reply begins, so that a failed view gets an error status.
    let first =
        if reader.is_resumed() { Event::default().comment("resumed") } else { sse(reader.next().await?) };
    let later = stream::unfold(Some(reader), move |reader| async move {
        let mut reader = reader?;
        Some(match reader.next().await {
            Ok(event) => (sse(event), Some(reader)),
            Err(error) => (Event::default().event("error").data(error::document(&error).to_string()), None),
        })
    });
    let events = stream::iter([first]).chain(later).take_until(service.host.stop.clone().cancelled_owned());
    Ok(Sse::new(events.map(Ok::<_, Infallible>)).keep_alive(KeepAlive::default()).into_response())
}

/// When the client leaves, hyper drops this future or the body, and either cancels the query.
async fn answer(service: Arc<Service>, request: SqlRequest, caller: Caller, headers: &HeaderMap) -> Reply {
    if let Some(format) = export_format(header(headers, "accept")?.unwrap_or_default()) {
        let is_text = matches!(format, ExportFormat::Csv | ExportFormat::Ndjson);
        let audience = if is_text { Audience::Text } else { Audience::Columns };
        return export(service, SqlRequest { audience, ..request }, caller, format).await;
    }
    let running = service.host.admit_statement(Transport::Http, &caller)?;
    let found = service.statements.at_once(&request, &caller);
    let (runner, is_found) = (service.clone(), found.is_some());
    let answering = async move {
        let (_running, limits) = (running, runner.host.limits_for(&caller));
        let outcome = match found {
            Some(outcome) => outcome,
            // Boxed, since it is large and the rest is copied for every lookup.
            None => Box::pin(runner.statements.execute(request, caller)).await?,
        };
        let mut memory = runner.host.allowances.json_memory.empty_share();
        let json = results::document(outcome, &limits, &mut memory).await?;
        Ok(Bytes::from_owner(Unsent { json, _memory: memory }))
    };
    let json = if is_found { answering.await } else { service.host.on_query_runtime(answering).await };
    let json = json.map_err(named_in_body)?;
    Ok(([(CONTENT_TYPE, "application/json")], json).into_response())
}

/// A result counts against `--max-json-memory` until its client has taken all of it.
struct Unsent {
    json: Vec<u8>,
    _memory: Share,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.json
    }
}

async fn export(service: Arc<Service>, request: SqlRequest, caller: Caller, format: ExportFormat) -> Reply {
    let (begin, begun) = oneshot::channel();
    let (sender, mut pieces) = mpsc::channel::<Vec<u8>>(2);
    let runner = service.clone();
    let exporting = service.host.run_statement(Transport::Http, &caller.clone(), async move {
        // A client that stops reading must not hold the query's files and memory for ever.
        let send = async |piece| {
            let sent = sender.send_timeout(piece, runner.host.options.query_timeout).await;
            sent.map_err(|_| Error::unavailable("the client stopped reading"))
        };
        let mut outcome = runner.statements.execute(request, caller).await?;
        let mut export = Export::new(format, &outcome.rows.schema())?;
        // Most errors show by the first batch, while they can still have a status.
        let first = outcome.rows.try_next().await?.map(|batch| export.write(&batch)).transpose()?;
        begin.send((outcome.position, outcome.notices)).map_err(|_| stopping())?;
        if let Some(piece) = first {
            send(piece).await?;
            while let Some(batch) = outcome.rows.try_next().await? {
                send(export.write(&batch)?).await?;
            }
        }
        send(export.finish()?).await
    })?;
    let Ok((position, notices)) = begun.await else {
        return Err(named_in_body(exporting.await.err().unwrap_or_else(stopping)).into());
    };
    // An error here aborts the connection, so that a part of a result cannot pass for the whole.
    let end = stream::once(exporting).map_ok(|()| Vec::new());
    let end = end.inspect_err(|error| tracing::warn!(%error, "an export was cut short"));
    let body = stream::poll_fn(move |context| pieces.poll_recv(context)).map(Ok).chain(end);
    let headers =
        [(CONTENT_TYPE.as_str(), format.media_type().to_owned()), (POSITION_HEADER, position.to_string())];
    let notices = AppendHeaders(notices.into_iter().map(|notice| (NOTICE_HEADER, notice)));
    Ok((headers, notices, Body::from_stream(body)).into_response())
}

/// The known type in `Accept` of the highest weight, and the first of equals. `None` stands for JSON.
fn export_format(accept: &str) -> Option<ExportFormat> {
    let weighted = accept.split(',').filter_map(|range| {
        let mut parts = range.split(';').map(str::trim);
        let name = parts.next()?;
        let weight = parts.find_map(|part| part.strip_prefix("q=")?.parse::<f32>().ok()).unwrap_or(1.0);
        (weight > 0.0).then_some((name, weight))
    });
    let mut weighted: Vec<_> = weighted.collect();
    weighted.sort_by(|(_, a), (_, b)| b.total_cmp(a));
    let types = weighted.into_iter().map(|(name, _)| name);
    types.take_while(|name| !name.eq_ignore_ascii_case("application/json")).find_map(|name| {
        ExportFormat::ALL.into_iter().find(|format| format.media_type().eq_ignore_ascii_case(name))
    })
}

fn layer(name: &str) -> Result<Layer> {
    match name {
        "merged" => Ok(Layer::Merged),
        "batch" => Ok(Layer::Batch),
        _ => Err(Error::invalid(format!("layer is merged or batch, not {name:?}"))),
    }
}

/// A number is read from its digits, so that `0.19` is exact.
fn parameter(value: &RawValue) -> Result<ScalarValue> {
    match serde_json::from_str(value.get()).map_err(|error| Error::invalid(format!("params: {error}")))? {
        Value::Null => Ok(ScalarValue::Null),
        Value::Bool(value) => Ok(value.into()),
        Value::String(text) => Ok(ScalarValue::Utf8(Some(text))),
        Value::Number(number) => {
            number.as_i64().map_or_else(|| number_value(value.get()), |integer| Ok(integer.into()))
        }
        Value::Array(_) | Value::Object(_) => {
            Err(Error::invalid("each of params is text, a number, a boolean or null; pass JSON as text"))
        }
    }
}

/// The query string of a view's routes.
#[derive(Default)]
struct ViewParameters {
    filter: Filter,
    limit: Option<u32>,
    after: Option<ReplyPosition>,
    layer: Option<Layer>,
}

impl ViewParameters {
    fn parse(pairs: Vec<(String, String)>) -> Result<Self> {
        let mut parsed = Self::default();
        for (name, value) in pairs {
            let earlier = match name.as_str() {
                "limit" => {
                    let refuse = |_| Error::invalid(format!("limit is a number of rows, not {value:?}"));
                    parsed.limit.replace(value.parse().map_err(refuse)?).is_some()
                }
                "after" => parsed.after.replace(value.parse()?).is_some(),
                "layer" => parsed.layer.replace(layer(&value)?).is_some(),
                _ => {
                    parsed.filter.allow(name, value);
                    continue;
                }
            };
            if earlier {
                return Err(Error::invalid(format!("the parameter {name} is given twice; remove one")));
            }
        }
        Ok(parsed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_preferred_known_type_in_accept_wins() {
        assert_eq!(export_format("text/html, text/CSV; q=0.9"), Some(ExportFormat::Csv));
        assert_eq!(export_format("application/json, text/csv"), None);
        assert_eq!(export_format("application/json;q=0.5, text/csv"), Some(ExportFormat::Csv));
        assert_eq!(export_format("text/csv;q=0"), None);
        assert_eq!(export_format("*/*"), None);
    }
}
