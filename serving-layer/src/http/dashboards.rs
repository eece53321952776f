//! The routes of saved dashboards, and their conditional requests (RFC 9110, section 13).

use axum::Json;
use axum::extract::State;
use axum::http::header::{CACHE_CONTROL, ETAG};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use dovetail_shared_logic::{Error, ErrorKind, Result};

use super::extract::{Fields, Name};
use super::{Failure, Reply, Shared};
use crate::writes::dashboards::Dashboard;
use crate::writes::dashboards::DashboardName;

/// List the dashboards
#[utoipa::path(get, path = "/v1/dashboards", tag = "dashboards", operation_id = "list_dashboards",
    responses((status = OK, description = "Their ids and titles", body = Vec<DashboardName>)))]
pub(super) async fn list(State(service): Shared) -> Reply<Json<Vec<DashboardName>>> {
    Ok(Json(service.dashboards.list().await?))
}

/// Read a dashboard
#[utoipa::path(get, path = "/v1/dashboards/{id}", tag = "dashboards", operation_id = "get_dashboard",
    params(("id" = String, Path)),
    responses((status = OK, description = "The dashboard", body = Dashboard,
        headers(("ETag" = String, description = "Its version")))))]
pub(super) async fn one(State(service): Shared, Name(id): Name) -> Reply {
    Ok(tagged(service.dashboards.get(&id).await?))
}

/// Create or replace a dashboard
#[utoipa::path(put, path = "/v1/dashboards/{id}", tag = "dashboards", operation_id = "save_dashboard",
    params(("id" = String, Path, description = "Lower-case letters, digits and hyphens"),
        ("If-Match" = Option<String>, Header, description = "The `ETag` of the version to replace"),
        ("If-None-Match" = Option<String>, Header, description = "`*` creates, and never replaces")),
    request_body = Dashboard,
    responses((status = OK, description = "The dashboard as it was saved", body = Dashboard,
        headers(("ETag" = String, description = "Its version")))))]
pub(super) async fn save(
    State(service): Shared,
    Name(id): Name,
    headers: HeaderMap,
    Fields(dashboard): Fields<Dashboard>,
) -> Reply {
    let saved = service.dashboards.save_if(&id, dashboard, precondition(&headers)?).await;
    saved.map(tagged).or_else(refusal)
}

/// Delete a dashboard
#[utoipa::path(delete, path = "/v1/dashboards/{id}", tag = "dashboards", operation_id = "delete_dashboard",
    params(("id" = String, Path),
        ("If-Match" = Option<String>, Header, description = "The `ETag` of the version to delete")),
    responses((status = NO_CONTENT, description = "It is gone")))]
pub(super) async fn delete(State(service): Shared, Name(id): Name, headers: HeaderMap) -> Reply {
    let deleted = service.dashboards.delete_if(&id, precondition(&headers)?).await;
    deleted.map(|()| StatusCode::NO_CONTENT.into_response()).or_else(refusal)
}

fn tagged((dashboard, version): (Dashboard, String)) -> Response {
    // A proxy that compressed the reply would change its tag.
    let headers = [(ETAG, format!("\"{version}\"")), (CACHE_CONTROL, "no-cache, no-transform".to_owned())];
    (headers, Json(dashboard)).into_response()
}

/// The only conflict that a dashboard can meet is a precondition that does not hold.
fn refusal(error: Error) -> Reply {
    match error.kind {
        ErrorKind::Conflict => Ok((StatusCode::PRECONDITION_FAILED, Failure::from(error)).into_response()),
        _ => Err(error.into()),
    }
}

/// What the request's headers ask of the current version, which is `None` if there is no dashboard.
fn precondition(headers: &HeaderMap) -> Result<impl Fn(Option<&str>) -> Result<()> + Send + use<>> {
    let (wanted, unwanted) = (entity_tags(headers, "If-Match")?, entity_tags(headers, "If-None-Match")?);
    Ok(move |current: Option<&str>| {
        let is_current =
            |tag: &str| current.is_some_and(|version| tag == "*" || tag == format!("\"{version}\""));
        if !wanted.is_empty() && !wanted.iter().any(|tag| is_current(tag)) {
            return Err(Error::conflict(match current {
                Some(_) => "the dashboard has changed since the version in If-Match; read it again",
                None => "there is no such dashboard, so If-Match does not hold; leave it out to create one",
            }));
        }
        if unwanted.iter().any(|tag| is_current(tag.trim_start_matches("W/"))) {
            return Err(Error::conflict(
                "the dashboard exists, which If-None-Match rules out; choose another id",
            ));
        }
        Ok(())
    })
}

/// The tags in all headers of this name, with their quotes. A malformed one must not pass for no condition.
fn entity_tags(headers: &HeaderMap, name: &str) -> Result<Vec<String>> {
    let mut tags = Vec::new();
    for value in headers.get_all(name) {
        for tag in value.to_str().unwrap_or_default().split(',').map(str::trim) {
            let opened = tag.trim_start_matches("W/").strip_prefix('"');
            if tag != "*" && !opened.is_some_and(|rest| rest.ends_with('"')) {
                return Err(Error::invalid(format!("{name} takes an ETag with its double quotes, or *")));
            }
            tags.push(tag.to_owned());
        }
    }
    Ok(tags)
}
