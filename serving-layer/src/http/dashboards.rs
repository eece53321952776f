//! The routes of saved dashboards.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;

use super::extract::{Fields, Name};
use super::{Reply, Shared};
use crate::Dashboard;
use crate::dashboards::DashboardName;

/// List the dashboards
#[utoipa::path(get, path = "/v1/dashboards", tag = "dashboards", operation_id = "list_dashboards",
    responses((status = OK, description = "Their ids and titles", body = Vec<DashboardName>)))]
pub(super) async fn list(State(service): Shared) -> Reply<Json<Vec<DashboardName>>> {
    Ok(Json(service.dashboards().await?))
}

/// Read a dashboard
#[utoipa::path(get, path = "/v1/dashboards/{id}", tag = "dashboards", operation_id = "get_dashboard",
    params(("id" = String, Path)),
    responses((status = OK, description = "The dashboard", body = Dashboard)))]
pub(super) async fn one(State(service): Shared, Name(id): Name) -> Reply<Json<Dashboard>> {
    Ok(Json(service.dashboard(&id).await?))
}

/// Create or replace a dashboard
#[utoipa::path(put, path = "/v1/dashboards/{id}", tag = "dashboards", operation_id = "save_dashboard",
    params(("id" = String, Path, description = "Lower-case letters, digits and hyphens")),
    request_body = Dashboard,
    responses((status = OK, description = "The dashboard as it was saved", body = Dashboard)))]
pub(super) async fn save(
    State(service): Shared,
    Name(id): Name,
    Fields(dashboard): Fields<Dashboard>,
) -> Reply<Json<Dashboard>> {
    Ok(Json(service.save_dashboard(&id, dashboard).await?))
}

/// Delete a dashboard
#[utoipa::path(delete, path = "/v1/dashboards/{id}", tag = "dashboards", operation_id = "delete_dashboard",
    params(("id" = String, Path)),
    responses((status = NO_CONTENT, description = "It is gone")))]
pub(super) async fn delete(State(service): Shared, Name(id): Name) -> Reply<StatusCode> {
    service.delete_dashboard(&id).await?;
    Ok(StatusCode::NO_CONTENT)
}
