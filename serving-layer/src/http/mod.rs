//! The HTTP API: routes over [`Service`]. Handlers only translate; `docs/http.md` is the reference.

mod backup;
mod body;
#[cfg(feature = "console")]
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

use axum::extract::Request;
use axum::routing::MethodRouter;
use axum::{Extension, Router, middleware};
use dovetail_shared_logic::{Error, Result};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service as _, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use utoipa_axum::router::{OpenApiRouter, UtoipaMethodRouter};
use utoipa_axum::routes;

use self::error::Failure;
pub use self::error::error_response;
pub use self::guard::{bearer_token, check_no_parameters, check_origin};
use crate::access::Role;
use crate::connections;
use crate::service::Service;

/// How long requests in flight get to finish once the server is told to stop.
const LAST_CALL: Duration = Duration::from_secs(2);

type Reply<T = axum::response::Response> = Result<T, Failure>;
type Route = MethodRouter<Arc<Service>>;
type Shared = axum::extract::State<Arc<Service>>;

/// Answers requests until the service is stopped.
pub async fn serve(listener: TcpListener, service: Arc<Service>) -> Result<()> {
    service.host.options.tokens.check_address(listener.local_addr()?.ip())?;
    let stop = service.host.stop.clone();
    let routes = router(service.clone());
    let converse = |socket, refusal| converse(service.clone(), routes.clone(), socket, refusal);
    let serving = connections::accept(
        listener,
        &service.host.stop,
        &service.host.allowances.http_connections,
        converse,
    );
    let overdue = async {
        stop.cancelled().await;
        tokio::time::sleep(LAST_CALL).await;
    };
    tokio::select! {
        () = serving => Ok(()),
        () = overdue => Ok(()),
    }
}

/// Serves one connection. One that is past the limit comes with its `refusal`, and gets a single reply.
async fn converse(service: Arc<Service>, routes: Router, socket: TcpStream, refusal: Option<Error>) {
    let patience = service.host.options.limits.idle_timeout;
    // Without this, a client that stops reading would hold its reply's memory for ever.
    #[cfg(target_os = "linux")]
    let _ = socket2::SockRef::from(&socket).set_tcp_user_timeout(Some(patience));
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(patience);
    http.keep_alive(refusal.is_none());
    let routes = TowerToHyperService::new(routes);
    let answer = service_fn(move |mut request: Request<Incoming>| {
        if let Some(refusal) = &refusal {
            request.extensions_mut().insert(guard::Crowded(refusal.clone()));
        }
        routes.call(request)
    });
    let mut connection = std::pin::pin!(http.serve_connection(TokioIo::new(socket), answer));
    // An error here is the client's: it left, fell silent or did not speak HTTP.
    if service.host.stop.run_until_cancelled(connection.as_mut()).await.is_none() {
        connection.as_mut().graceful_shutdown();
        let _ = connection.await;
    }
}

/// All routes, with their guards.
pub fn router(service: Arc<Service>) -> Router {
    let authorize = |route: Route, roles| {
        route.route_layer(middleware::from_fn_with_state((service.clone(), roles), guard::authorize))
    };
    let (router, api) = routes(authorize).split_for_parts();
    let with_parameters = Arc::new(openapi::routes_with_parameters(&api));
    router
        .route_layer(middleware::from_fn_with_state(with_parameters, guard::refuse_stray_parameters))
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
    let api = OpenApiRouter::with_openapi(openapi::outline())
        .routes(write(routes!(events::ingest)))
        .routes(write(routes!(events::load)))
        .routes(any_token(routes!(queries::sql)))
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
        .routes(admin(routes!(backup::backup)))
        .routes(read(routes!(dashboards::list)))
        .routes(read(routes!(dashboards::one)))
        .routes(admin(routes!(dashboards::save, dashboards::delete)))
        .routes(any_token(routes!(monitoring::access)))
        .routes(read(routes!(monitoring::files)))
        .routes(read(routes!(monitoring::status)))
        .routes(read(routes!(monitoring::metrics)))
        .routes(routes!(monitoring::health))
        .routes(routes!(monitoring::readiness))
        .routes(routes!(openapi::openapi));
    cfg_select! {
        feature = "console" => { api.routes(routes!(console::page)).routes(routes!(console::file)) }
        _ => { api.route("/", axum::routing::get(error::no_console)) }
    }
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
