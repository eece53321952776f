//! The routes that show the server's state: probes, status, metrics and master files.

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::{Extension, Json};
use dovetail_shared_logic::Error;
use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::extract::Name;
use super::{Reply, Shared};
use crate::access::Caller;
use crate::host::names::find_stream;
use crate::host::stopping;
use crate::monitoring::status::Status;

/// Whether the process is alive
#[utoipa::path(get, path = "/healthz", tag = "monitoring",
    responses((status = OK, description = "It is", body = String)))]
pub(super) async fn health() -> &'static str {
    "ok\n"
}

/// Whether requests can be served, and every view has recovered
#[utoipa::path(get, path = "/readyz", tag = "monitoring",
    responses((status = OK, description = "They can", body = String)))]
pub(super) async fn readiness(State(service): Shared) -> Reply<&'static str> {
    if service.host.stop.is_cancelled() {
        return Err(stopping().into());
    }
    match service.host.snapshot()?.recovering() {
        0 => Ok("ready\n"),
        _ => Err(Error::unavailable("some views are still recovering; /v1/status says which").into()),
    }
}

/// The state of the streams, the views and the batch layer
#[utoipa::path(get, path = "/v1/status", tag = "monitoring",
    responses((status = OK, description = "The state", body = Status)))]
pub(super) async fn status(State(service): Shared) -> Reply<Json<Status>> {
    Ok(Json(service.monitor.status().await?))
}

/// Metrics for Prometheus
#[utoipa::path(get, path = "/metrics", tag = "monitoring",
    responses((status = OK, description = "The metrics", body = String,
        content_type = "application/openmetrics-text")))]
pub(super) async fn metrics(State(service): Shared) -> Reply {
    let content_type = [(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")];
    Ok((content_type, service.monitor.scrape().await?).into_response())
}

#[derive(Serialize, ToSchema)]
pub(super) struct Access {
    /// `admin`, `write`, `read` or `tenant`.
    role: &'static str,
}

/// The role of the caller's token
#[utoipa::path(get, path = "/v1/access", tag = "monitoring",
    responses((status = OK, description = "With no tokens set, everyone is `admin`", body = Access)))]
pub(super) async fn access(Extension(caller): Extension<Caller>) -> Json<Access> {
    Json(Access { role: caller.role.name() })
}

#[derive(Serialize, ToSchema)]
pub(super) struct MasterFiles {
    manifest: u64,
    /// Each has `path`, `rows`, `bytes` and `date`.
    #[schema(value_type = Vec<Object>)]
    files: Vec<Value>,
}

/// List a stream's master files
///
/// The folder also holds files that await their commit or their clean-up, so outside readers need this list.
#[utoipa::path(get, path = "/v1/streams/{stream}/files", tag = "monitoring", params(("stream" = String, Path)),
    responses((status = OK, description = "The files in the current manifest", body = MasterFiles)))]
pub(super) async fn files(State(service): Shared, Name(stream): Name) -> Reply<Json<MasterFiles>> {
    let manifest = service.host.storage.manifests.latest();
    let stream = find_stream(&manifest.catalog, &stream)?;
    let files = manifest
        .files(stream.id)
        .map(|file| json!({ "path": file.path, "rows": file.rows, "bytes": file.bytes, "date": file.date }));
    Ok(Json(MasterFiles { manifest: manifest.number, files: files.collect() }))
}
