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
mod server;

use std::sync::Arc;

use axum::routing::MethodRouter;
use axum::{Extension, Router, middleware};
use dovetail_shared_logic::Result;
use tokio::net::TcpListener;
use utoipa_axum::router::{OpenApiRouter, UtoipaMethodRouter};
use utoipa_axum::routes;

use self::error::Failure;
pub use self::error::error_response;
pub use self::guard::{bearer_token, check_no_parameters, check_origin};
pub use self::server::Server;
use crate::access::Role;
use crate::service::Service;
use crate::tls::Certificate;

type Reply<T = axum::response::Response> = Result<T, Failure>;
type Route = MethodRouter<Arc<Service>>;
type Shared = axum::extract::State<Arc<Service>>;

/// Answers requests until the service is stopped.
pub async fn serve(
    listener: TcpListener,
    tls: Option<Arc<Certificate>>,
    service: Arc<Service>,
) -> Result<()> {
    let host = &service.host;
    host.options.tokens.check_address(listener.local_addr()?.ip())?;
    let server = Server::new(router(service.clone()), tls, &host.options.limits, host.stop.clone())?;
    server.serve_within(listener, &host.allowances.http_connections).await;
    Ok(())
}

/// All routes, with their guards.
pub fn router(service: Arc<Service>) -> Router {
    let authorize = |route: Route, roles| {
        route.route_layer(middleware::from_fn_with_state((service.clone(), roles), guard::authorize))
    };
    let (router, api) = routes(authorize).split_for_parts();
    let with_parameters = Arc::new(openapi::routes_with_parameters(&api));
    let cors = guard::cors(&service.host.options.tokens);
    let router = router
        .route_layer(middleware::from_fn_with_state(with_parameters, guard::refuse_stray_parameters))
        .fallback(error::unknown_route)
        .method_not_allowed_fallback(error::wrong_method)
        .layer(Extension(openapi::Description::new(api)))
        .layer(middleware::from_fn_with_state(service.clone(), guard::admit))
        .with_state(service);
    cors.into_iter().fold(router, Router::layer)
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
    let rows = |route| open_to(&[Role::Read, Role::Tenant], route);
    let read_or_write = |route| open_to(&[Role::Read, Role::Write], route);
    let any_token = |route| open_to(&[Role::Read, Role::Write, Role::Tenant], route);
    let api = OpenApiRouter::with_openapi(openapi::outline())
        .routes(write(routes!(events::ingest)))
        .routes(write(routes!(events::load)))
        .routes(any_token(routes!(queries::sql)))
        .routes(admin(routes!(queries::schema)))
        .routes(admin(routes!(queries::verify)))
        .routes(rows(routes!(queries::view)))
        .routes(rows(routes!(queries::changes)))
        .routes(admin(routes!(jobs::start_run)))
        .routes(read(routes!(jobs::list_runs)))
        .routes(read(routes!(jobs::get_run)))
        .routes(read(routes!(jobs::list_backfills)))
        .routes(read(routes!(jobs::get_backfill)))
        .routes(admin(routes!(jobs::cancel_backfill)))
        .routes(read_or_write(routes!(jobs::list_loads)))
        .routes(read_or_write(routes!(jobs::get_load)))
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
