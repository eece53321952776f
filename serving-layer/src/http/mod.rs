//! The HTTP API: routes over [`Service`]. Handlers only translate; `docs/http.md` is the reference.

mod body;
mod console;
mod dashboards;
mod error;
mod events;
mod extract;
mod guard;
mod jobs;
mod monitoring;
mod openapi;
mod queries;

use std::sync::Arc;
use std::time::Duration;

use axum::routing::MethodRouter;
use axum::serve::ListenerExt;
use axum::{Extension, Router, middleware};
use dovetail_shared_logic::Result;
use tokio::net::TcpListener;
use utoipa_axum::router::{OpenApiRouter, UtoipaMethodRouter};
use utoipa_axum::routes;

use self::error::Failure;
use crate::{Role, Service};

/// How long requests in flight get to finish once the server is told to stop.
const LAST_CALL: Duration = Duration::from_secs(2);

type Reply<T = axum::response::Response> = Result<T, Failure>;
type Route = MethodRouter<Arc<Service>>;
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
    let authorize = |route: Route, roles| {
        route.route_layer(middleware::from_fn_with_state((service.clone(), roles), guard::authorize))
    };
    let (router, api) = routes(authorize).split_for_parts();
    router
        .fallback(error::unknown_route)
        .method_not_allowed_fallback(error::wrong_method)
        .layer(Extension(openapi::Description::new(api)))
        .layer(middleware::from_fn_with_state(service.clone(), guard::admit))
        .with_state(service)
}

/// Every route, with its description. `authorize` closes a route to all but administrators and some roles.
fn routes(authorize: impl Fn(Route, &'static [Role]) -> Route) -> OpenApiRouter<Arc<Service>> {
    let open_to = |roles, (schemas, mut paths, route): UtoipaMethodRouter<Arc<Service>>| {
        openapi::require_token(&mut paths, roles);
        (schemas, paths, authorize(route, roles))
    };
    let admin = |route| open_to(&[], route);
    let write = |route| open_to(&[Role::Write], route);
    let read = |route| open_to(&[Role::Read], route);
    let any_token = |route| open_to(&[Role::Read, Role::Write], route);
    OpenApiRouter::with_openapi(openapi::outline())
        .routes(write(routes!(events::ingest)))
        .routes(write(routes!(events::load)))
        .routes(read(routes!(queries::sql)))
        .routes(admin(routes!(queries::schema)))
        .routes(admin(routes!(queries::verify)))
        .routes(read(routes!(queries::view)))
        .routes(read(routes!(queries::changes)))
        .routes(admin(routes!(jobs::start_run)))
        .routes(read(routes!(jobs::list_runs)))
        .routes(read(routes!(jobs::get_run)))
        .routes(read(routes!(jobs::list_backfills)))
        .routes(read(routes!(jobs::get_backfill)))
        .routes(admin(routes!(jobs::cancel_backfill)))
        .routes(any_token(routes!(jobs::list_loads)))
        .routes(any_token(routes!(jobs::get_load)))
        .routes(read(routes!(dashboards::list)))
        .routes(read(routes!(dashboards::one)))
        .routes(admin(routes!(dashboards::save, dashboards::delete)))
        .routes(any_token(routes!(monitoring::access)))
        .routes(read(routes!(monitoring::files)))
        .routes(read(routes!(monitoring::status)))
        .routes(read(routes!(monitoring::metrics)))
        .routes(routes!(monitoring::health))
        .routes(routes!(monitoring::readiness))
        .routes(routes!(openapi::openapi))
        .routes(routes!(console::page))
        .routes(routes!(console::file))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_description_covers_every_route() {
        let (router, api) = routes(|route, _| route).split_for_parts();
        // A router shows its paths only when printed. Those of its own fallback come last.
        let printed = format!("{router:?}");
        let printed = printed.split("fallback_router").next().unwrap();
        let routed: BTreeSet<_> = printed.split('"').filter(|text| text.starts_with('/')).collect();
        assert_eq!(routed, api.paths.paths.keys().map(String::as_str).collect());
    }
}
