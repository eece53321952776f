//! The routes that take events: live requests and loads.

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use dovetail_formats::{Format, OnError};
use dovetail_shared_logic::Result;
use futures::TryStreamExt;
use serde::Deserialize;
use serde_json::json;

use super::extract::{Name, Query, header};
use super::{Reply, Shared, body};
use crate::writes::ingest::{Events, Ingested, Wait, check_key};
use crate::writes::jobs::Record;
use crate::writes::loads::LoadRequest;
use dovetail_formats::Compression;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Parameters<W> {
    wait: Option<W>,
    on_error: Option<OnError>,
}

/// Append live events
#[utoipa::path(post, path = "/v1/streams/{stream}/events", tag = "events",
    params(
        ("stream" = String, Path),
        ("wait" = Option<String>, Query, description = "`visible` (the default) or `durable`"),
        ("on_error" = Option<String>, Query, description = "`skip` stores the good events among bad ones"),
        ("Idempotency-Key" = Option<String>, Header, description = "For 24 hours, a repeat adds nothing"),
    ),
    request_body(content(
        ("application/x-ndjson"), ("application/json"), ("text/csv"), ("text/tab-separated-values"),
        ("application/vnd.apache.arrow.stream"), ("application/vnd.apache.parquet"),
    )),
    responses(
        (status = OK, description = "The events are stored", body = Ingested),
        (status = ACCEPTED, description = "They are durable, but the wait timed out", body = Ingested),
    ))]
pub(super) async fn ingest(
    State(service): Shared,
    Name(stream): Name,
    Query(parameters): Query<Parameters<Wait>>,
    headers: HeaderMap,
    body: Body,
) -> Reply {
    let (limits, mut memory) =
        (&service.host.options.limits, service.host.allowances.ingest_memory.empty_share());
    let advice = " (--max-request-size); send smaller requests, or a file as a load";
    let limit = body::Limit { bytes: limits.request_bytes, advice };
    let events = Events {
        format: Format::from_content_type(header(&headers, "content-type")?)?,
        compression: Compression::named(header(&headers, "content-encoding")?)?,
        on_error: parameters.on_error.unwrap_or_default(),
        key: idempotency_key(&headers)?,
        body: body::read(&headers, body::chunks(body, limits.idle_timeout), limit, &mut memory).await?,
    };
    let wait = parameters.wait.unwrap_or_default();
    let ingested = service.ingest.append_within(memory, &stream, events, wait).await?;
    let status =
        if wait == Wait::Visible && !ingested.visible { StatusCode::ACCEPTED } else { StatusCode::OK };
    Ok((status, Json(ingested)).into_response())
}

/// Load a file of any size
#[utoipa::path(post, path = "/v1/streams/{stream}/loads", tag = "events",
    params(
        ("stream" = String, Path),
        ("wait" = Option<bool>, Query, description = "Whether to reply only once the load has ended"),
        ("on_error" = Option<String>, Query, description = "`skip` stores the good events among bad ones"),
        ("Idempotency-Key" = Option<String>, Header, description = "A repeat adds nothing"),
    ),
    request_body(content(
        ("application/x-ndjson"), ("application/json"), ("text/csv"), ("text/tab-separated-values"),
        ("application/vnd.apache.arrow.stream"), ("application/vnd.apache.parquet"),
    )),
    responses(
        (status = OK, description = "The load has landed or failed: see `state`", body = Record),
        (status = ACCEPTED, description = "The load is running", body = Record),
    ))]
pub(super) async fn load(
    State(service): Shared,
    Name(stream): Name,
    Query(parameters): Query<Parameters<bool>>,
    headers: HeaderMap,
    body: Body,
) -> Reply {
    // The batch layer knows a compression by its first bytes. This only refuses one that it would not know.
    Compression::named(header(&headers, "content-encoding")?)?;
    let request = LoadRequest {
        format: Format::from_content_type(header(&headers, "content-type")?)?,
        on_error: parameters.on_error.unwrap_or_default(),
        key: idempotency_key(&headers)?,
        wait: parameters.wait.unwrap_or(false),
    };
    let mut chunks = std::pin::pin!(body::chunks(body, service.host.options.limits.idle_timeout));
    let loaded = service.loads.submit(&stream, request, &mut chunks).await?;
    if !body::awaits_consent(&headers) {
        // A repeated load leaves the file unread, but its sender reads no reply until all is sent.
        while chunks.try_next().await?.is_some() {}
    }
    let status = if loaded.job.is_finished() { StatusCode::OK } else { StatusCode::ACCEPTED };
    let mut record = json!(Record::from(loaded.job));
    record["repeated"] = loaded.repeated.into();
    Ok((status, Json(record)).into_response())
}

fn idempotency_key(headers: &HeaderMap) -> Result<Option<String>> {
    header(headers, "idempotency-key")?.map(|key| check_key(key).map(|()| key.to_owned())).transpose()
}
