//! The HTTP routes of a process without the serving layer: probes and metrics.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use dovetail_serving_layer::{Resources, Role, Tokens, bearer_token, check_no_parameters, check_origin};
use dovetail_storage::Storage;
use prometheus_client::encoding::text;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use serde_json::json;

struct Process {
    storage: Storage,
    tokens: Tokens,
    resources: Resources,
}

/// A process that stands by is ready too, or a rolling update would wait for ever.
pub fn routes(storage: Storage, tokens: Tokens, resources: Resources) -> Router {
    let elsewhere = "this process does not have the serving role; send requests to one that has";
    Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(async || "ready\n"))
        .route("/metrics", get(metrics))
        .route_layer(middleware::from_fn(refuse_parameters))
        .fallback(async move || failure(StatusCode::NOT_FOUND, "not_found", elsewhere))
        .with_state(Arc::new(Process { storage, tokens, resources }))
}

async fn refuse_parameters(request: Request, next: Next) -> Response {
    match check_no_parameters(request.uri()) {
        Ok(()) => next.run(request).await,
        Err(error) => failure(StatusCode::BAD_REQUEST, "invalid", &error.message),
    }
}

async fn metrics(State(process): State<Arc<Process>>, headers: HeaderMap) -> Response {
    if let Err(error) = check_origin(&process.tokens, &headers) {
        return failure(StatusCode::FORBIDDEN, "forbidden", &error.message);
    }
    match bearer_token(&headers).and_then(|token| process.tokens.caller(token)).map(|caller| caller.role) {
        Ok(Role::Admin | Role::Read) => {}
        Ok(Role::Write | Role::Tenant) => {
            return failure(StatusCode::FORBIDDEN, "forbidden", "use the read or the admin token");
        }
        Err(error) => return failure(StatusCode::UNAUTHORIZED, "unauthenticated", &error.message),
    }
    let (mut out, mut registry) = (String::new(), registry(&process.storage));
    process.resources.register(&mut registry);
    match text::encode(&mut out, &registry) {
        Ok(()) => ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], out)
            .into_response(),
        Err(error) => failure(StatusCode::INTERNAL_SERVER_ERROR, "internal", &error.to_string()),
    }
}

fn registry(storage: &Storage) -> Registry {
    let manifest = storage.manifests.latest();
    let end = storage.log.end().borrow().only(|stream| manifest.catalog.stream(stream).is_some());
    let runs_batch = storage.peers.as_ref().is_some_and(|peers| *peers.runs_batch().borrow());
    let unfinished = storage.jobs.list().iter().filter(|job| !job.is_finished()).count();
    let mut registry = Registry::with_prefix("dovetail");
    for (name, help, value) in [
        ("batch_active", "Whether this process runs the batch layer", u64::from(runs_batch)),
        ("manifest", "The number of the newest manifest that this process knows", manifest.number),
        ("unarchived_events", "Events that are only in the log", end.since(&manifest.archived())),
        ("unfinished_jobs", "Jobs that are queued or running", unfinished as u64),
    ] {
        registry.register(name, help, ConstGauge::new(value));
    }
    registry
}

fn failure(status: StatusCode, code: &str, message: &str) -> Response {
    (status, axum::Json(json!({ "error": { "code": code, "message": message } }))).into_response()
}
