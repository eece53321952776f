//! `/openapi.json`. Each handler describes itself, and is routed by that description. This adds what all
//! routes share: the token that they need, and the form of an error.

use std::collections::HashSet;

use axum::Extension;
use axum::http::Method;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use bytes::Bytes;
use utoipa::openapi::path::{Operation, ParameterIn, Paths};
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{Content, OpenApi, Ref, RefOr, ResponseBuilder};
use utoipa::{OpenApi as _, ToSchema};

use super::error::ErrorReply;
use crate::access::Role;

const SCHEME: &str = "token";

#[derive(utoipa::OpenApi)]
#[openapi(
    info(title = "Dovetail", description = "Live, exact SQL views over event streams."),
    components(schemas(ErrorReply))
)]
struct Outline;

/// The description before any route is added.
pub(super) fn outline() -> OpenApi {
    let mut api = Outline::openapi();
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    api.components.get_or_insert_default().add_security_scheme(SCHEME, bearer);
    api
}

/// States that these paths need the token of one of `roles`, or the administrator's.
pub(super) fn require_token(paths: &mut Paths, roles: &[Role]) {
    let roles = roles.iter().chain([&Role::Admin]);
    let choices: Vec<_> = roles.map(|role| SecurityRequirement::new(SCHEME, [role.name()])).collect();
    operations(paths).for_each(|operation| operation.security = Some(choices.clone()));
}

/// The paths on which the described methods take a query string. Their handlers refuse what they do not know.
pub(super) fn routes_with_parameters(api: &OpenApi) -> HashSet<(Method, String)> {
    let mut routes = HashSet::new();
    for (path, item) in &api.paths.paths {
        let methods = [Method::GET, Method::HEAD, Method::POST, Method::PUT, Method::DELETE];
        for (method, operation) in
            methods.into_iter().zip([&item.get, &item.get, &item.post, &item.put, &item.delete])
        {
            let mut parameters = operation.iter().flat_map(|operation| &operation.parameters).flatten();
            if parameters.any(
                |parameter| matches!(parameter, RefOr::T(found) if found.parameter_in == ParameterIn::Query),
            ) {
                routes.insert((method, path.clone()));
            }
        }
    }
    routes
}

fn operations(paths: &mut Paths) -> impl Iterator<Item = &mut Operation> {
    let items = paths.paths.values_mut();
    items.flat_map(|item| [&mut item.get, &mut item.post, &mut item.put, &mut item.delete]).flatten()
}

/// The finished description, as JSON.
#[derive(Clone)]
pub(super) struct Description(Bytes);

impl Description {
    pub(super) fn new(mut api: OpenApi) -> Self {
        let content = Content::new(Some(Ref::from_schema_name(ErrorReply::name())));
        let error =
            ResponseBuilder::new().description("An error").content("application/json", content).build();
        for operation in operations(&mut api.paths) {
            operation.responses.responses.insert("default".into(), error.clone().into());
        }
        Self(serde_json::to_vec(&api).expect("all keys of a description are text").into())
    }
}

/// This description of the API
#[utoipa::path(get, path = "/openapi.json", tag = "monitoring",
    responses((status = OK, description = "An OpenAPI 3.1 document", body = Object)))]
pub(super) async fn openapi(Extension(Description(json)): Extension<Description>) -> impl IntoResponse {
    ([(CONTENT_TYPE, "application/json")], json)
}
