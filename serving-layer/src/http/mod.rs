//! The HTTP API: routes over [`Service`]. Handlers only translate; `docs/http.md` is the reference.

mod body;
mod error;
mod events;
mod extract;
mod guard;
mod jobs;
mod monitoring;
mod queries;

use std::sync::Arc;
use std::time::Duration;

use axum::routing::{MethodRouter, delete, get, post};
use axum::serve::ListenerExt;
use axum::{Router, middleware};
use dovetail_shared_logic::Result;
use tokio::net::TcpListener;

use self::error::Failure;
use crate::jobs::JobKind;
use crate::{Role, Service};

/// How long requests in flight get to finish once the server is told to stop.
const LAST_CALL: Duration = Duration::from_secs(2);

type Reply<T = axum::response::Response> = Result<T, Failure>;
type Shared = axum::extract::State<Arc<Service>>;

/// Answers requests until the service is stopped.
pub async fn serve(listener: TcpListener, service: Arc<Service>) -> Result<()> {
    service.options.tokens.check_address(listener.local_addr()?.ip())?;
    let stop = service.stop.clone();
    let listener = listener.tap_io(|connection| {
        if let Err(error) = connection.set_nodelay(true) {
            tracing::debug!(%error, "could not set TCP_NODELAY");
        }
    });
    // As a plain service the router is shared by all connections, not rebuilt for each.
    let routes = router(service).into_make_service();
    let serving = axum::serve(listener, routes).with_graceful_shutdown(stop.clone().cancelled_owned());
    let overdue = async {
        stop.cancelled().await;
        tokio::time::sleep(LAST_CALL).await;
    };
    tokio::select! {
        served = serving => Ok(served?),
        () = overdue => Ok(()),
    }
}

fn router(service: Arc<Service>) -> Router {
    let open_to = |roles: &'static [Role], route: MethodRouter<Arc<Service>>| {
        route.route_layer(middleware::from_fn_with_state((service.clone(), roles), guard::authorize))
    };
    let admin = |route| open_to(&[], route);
    let write = |route| open_to(&[Role::Write], route);
    let read = |route| open_to(&[Role::Read], route);
    let any_token = |route| open_to(&[Role::Read, Role::Write], route);
    Router::new()
        .route("/v1/streams/{stream}/events", write(post(events::ingest)))
        .route("/v1/streams/{stream}/loads", write(post(events::load)))
        .route("/v1/streams/{stream}/files", read(get(monitoring::files)))
        .route("/v1/sql", read(post(queries::sql)))
        .route("/v1/schema", admin(post(queries::schema)))
        .route("/v1/verify", admin(post(queries::verify)))
        .route("/v1/views/{view}", read(get(queries::view)))
        .route("/v1/views/{view}/changes", read(get(queries::changes)))
        .route("/v1/batch-runs", admin(post(jobs::start_run)))
        .route("/v1/batch-runs", read(jobs::list(JobKind::Run)))
        .route("/v1/batch-runs/{id}", read(jobs::one(JobKind::Run)))
        .route("/v1/backfills", read(jobs::list(JobKind::Backfill)))
        .route("/v1/backfills/{id}", read(jobs::one(JobKind::Backfill)))
        .route("/v1/backfills/{id}", admin(delete(jobs::cancel_backfill)))
        .route("/v1/loads", any_token(jobs::list(JobKind::Load)))
        .route("/v1/loads/{id}", any_token(jobs::one(JobKind::Load)))
        .route("/v1/status", read(get(monitoring::status)))
        .route("/metrics", read(get(monitoring::metrics)))
        .route("/healthz", get(monitoring::health))
        .route("/readyz", get(monitoring::readiness))
        .fallback(error::unknown_route)
        .method_not_allowed_fallback(error::wrong_method)
        .layer(middleware::from_fn_with_state(service.clone(), guard::admit))
        .with_state(service)
}
