//! The routes that show the server's state: probes, status, metrics and master files.

use axum::Json;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use serde_json::{Value, json};

use super::extract::Name;
use super::{Reply, Shared};
use crate::service::{find_stream, stopping};
use crate::status::Status;

pub(super) async fn health() -> &'static str {
    "ok\n"
}

pub(super) async fn readiness(State(service): Shared) -> Reply<&'static str> {
    if service.stop.is_cancelled() {
        return Err(stopping().into());
    }
    service.snapshot()?;
    Ok("ready\n")
}

pub(super) async fn status(State(service): Shared) -> Reply<Json<Status>> {
    Ok(Json(service.status()?))
}

pub(super) async fn metrics(State(service): Shared) -> Reply {
    let content_type = [(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")];
    Ok((content_type, service.scrape()?).into_response())
}

/// The folder also holds files that await their commit or their clean-up, so outside readers need this list.
pub(super) async fn files(State(service): Shared, Name(stream): Name) -> Reply<Json<Value>> {
    let manifest = service.storage.manifests.latest();
    let stream = find_stream(&manifest.catalog, &stream)?;
    let files = manifest.archives.get(&stream.id).into_iter().flat_map(|archive| &archive.files);
    let files = files
        .map(|file| json!({ "path": file.path, "rows": file.rows, "bytes": file.bytes, "date": file.date }));
    Ok(Json(json!({ "manifest": manifest.number, "files": Value::from_iter(files) })))
}
