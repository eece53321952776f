//! The routes of batch runs, backfills and load records.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Deserialize;
use utoipa::IntoParams;

use super::error::named_in_body;
use super::extract::{Fields, Name, Query};
use super::{Reply, Shared};
use crate::service::Service;
use crate::writes::jobs::RunRequest;
use crate::writes::jobs::{JobKind, Record};

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct Waiting {
    /// Whether to reply only once the job has ended.
    wait: bool,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct Newest {
    /// The most records to list.
    limit: Option<usize>,
}

/// Start a batch run
#[utoipa::path(post, path = "/v1/batch-runs", tag = "jobs", params(Waiting), request_body = RunRequest,
    responses(
        (status = OK, description = "The run has ended", body = Record),
        (status = ACCEPTED, description = "The run is queued or running", body = Record),
    ))]
pub(super) async fn start_run(
    State(service): Shared,
    Query(Waiting { wait }): Query<Waiting>,
    Fields(mut request): Fields<RunRequest>,
) -> Reply<(StatusCode, Json<Record>)> {
    request.wait |= wait;
    let job = service.jobs.start_run(request).await.map_err(named_in_body)?;
    Ok((if job.is_finished() { StatusCode::OK } else { StatusCode::ACCEPTED }, Json(job.into())))
}

/// List the batch runs
#[utoipa::path(get, path = "/v1/batch-runs", tag = "jobs", params(Newest),
    responses((status = OK, description = "Newest first", body = Vec<Record>)))]
pub(super) async fn list_runs(State(service): Shared, Query(newest): Query<Newest>) -> Json<Vec<Record>> {
    list(&service, JobKind::Run, newest)
}

/// List the backfills
#[utoipa::path(get, path = "/v1/backfills", tag = "jobs", params(Newest),
    responses((status = OK, description = "Newest first", body = Vec<Record>)))]
pub(super) async fn list_backfills(
    State(service): Shared,
    Query(newest): Query<Newest>,
) -> Json<Vec<Record>> {
    list(&service, JobKind::Backfill, newest)
}

/// List the loads
#[utoipa::path(get, path = "/v1/loads", tag = "jobs", params(Newest),
    responses((status = OK, description = "Newest first", body = Vec<Record>)))]
pub(super) async fn list_loads(State(service): Shared, Query(newest): Query<Newest>) -> Json<Vec<Record>> {
    list(&service, JobKind::Load, newest)
}

/// Read a batch run
#[utoipa::path(get, path = "/v1/batch-runs/{id}", tag = "jobs", params(("id" = String, Path), Waiting),
    responses((status = OK, description = "Its record", body = Record)))]
pub(super) async fn get_run(
    State(service): Shared,
    Name(id): Name,
    Query(waiting): Query<Waiting>,
) -> Reply<Json<Record>> {
    one(&service, JobKind::Run, &id, waiting).await
}

/// Read a backfill
#[utoipa::path(get, path = "/v1/backfills/{id}", tag = "jobs", params(("id" = String, Path), Waiting),
    responses((status = OK, description = "Its record", body = Record)))]
pub(super) async fn get_backfill(
    State(service): Shared,
    Name(id): Name,
    Query(waiting): Query<Waiting>,
) -> Reply<Json<Record>> {
    one(&service, JobKind::Backfill, &id, waiting).await
}

/// Read a load
#[utoipa::path(get, path = "/v1/loads/{id}", tag = "jobs", params(("id" = String, Path), Waiting),
    responses((status = OK, description = "Its record", body = Record)))]
pub(super) async fn get_load(
    State(service): Shared,
    Name(id): Name,
    Query(waiting): Query<Waiting>,
) -> Reply<Json<Record>> {
    one(&service, JobKind::Load, &id, waiting).await
}

/// Cancel a backfill
#[utoipa::path(delete, path = "/v1/backfills/{id}", tag = "jobs", params(("id" = String, Path)),
    responses((status = OK, description = "Its record, once it has ended", body = Record)))]
pub(super) async fn cancel_backfill(State(service): Shared, Name(id): Name) -> Reply<Json<Record>> {
    Ok(Json(service.jobs.cancel_backfill(&id).await?.into()))
}

fn list(service: &Service, kind: JobKind, Newest { limit }: Newest) -> Json<Vec<Record>> {
    let jobs = service.host.storage.jobs.list().into_iter().rev().filter(|job| kind.holds(job));
    Json(jobs.take(limit.unwrap_or(usize::MAX)).map(Record::from).collect())
}

async fn one(
    service: &Arc<Service>,
    kind: JobKind,
    id: &str,
    Waiting { wait }: Waiting,
) -> Reply<Json<Record>> {
    let job = service.jobs.get(kind, id).await?;
    // Whoever reads that a job has landed must find its rows in the next query.
    let job = if wait || job.is_finished() { service.jobs.finished(&job.id).await? } else { job };
    Ok(Json(job.into()))
}
