//! The routes of batch runs, backfills and load records.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{MethodRouter, get};
use serde::Deserialize;

use super::error::named_in_body;
use super::extract::{Fields, Name, Query};
use super::{Reply, Shared};
use crate::jobs::{JobKind, Record};
use crate::{RunRequest, Service};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Waiting {
    wait: bool,
}

pub(super) async fn start_run(
    State(service): Shared,
    Query(Waiting { wait }): Query<Waiting>,
    Fields(mut request): Fields<RunRequest>,
) -> Reply<(StatusCode, Json<Record>)> {
    request.wait |= wait;
    let job = service.start_run(request).await.map_err(named_in_body)?;
    Ok((if job.is_finished() { StatusCode::OK } else { StatusCode::ACCEPTED }, Json(job.into())))
}

/// Newest first.
pub(super) fn list(kind: JobKind) -> MethodRouter<Arc<Service>> {
    get(move |State(service): Shared| async move {
        let jobs = service.storage.jobs.list().into_iter().rev().filter(|job| kind.holds(job));
        Json(jobs.map(Record::from).collect::<Vec<_>>())
    })
}

pub(super) fn one(kind: JobKind) -> MethodRouter<Arc<Service>> {
    get(move |State(service): Shared, Name(id): Name, Query(Waiting { wait }): Query<Waiting>| async move {
        let job = service.job(kind, &id)?;
        // Whoever reads that a job has landed must find its rows in the next query.
        let job = if wait || job.is_finished() { service.finished(&job.id).await? } else { job };
        Reply::Ok(Json(Record::from(job)))
    })
}

pub(super) async fn cancel_backfill(State(service): Shared, Name(id): Name) -> Reply<Json<Record>> {
    Ok(Json(service.cancel_backfill(&id).await?.into()))
}
