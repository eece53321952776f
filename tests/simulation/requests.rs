//! The requests of clients. One that succeeds gives the position from which its change shows.

use std::io::Write;
use std::sync::Arc;

use bytes::Bytes;
use dovetail_formats::{Format, OnError};
use dovetail_serving_layer::{Events, ReplyPosition, RunRequest, Service, Wait};
use dovetail_shared_logic::{Position, Result};
use dovetail_storage::Storage;
use dovetail_storage::jobs::{Job, Task};
use itertools::Itertools;
use serde_json::json;

use super::model::{DEFINITIONS, Effect, Event, STREAMS, VIEWS};
use super::process::execute;
use crate::harness::{at, ndjson};

pub async fn create_stream(service: Arc<Service>, name: &str) -> Result<ReplyPosition> {
    let columns = "ts TIMESTAMP NOT NULL, id BIGINT, item BIGINT, units BIGINT";
    let sql = format!("CREATE STREAM IF NOT EXISTS {name} ({columns}) WITH (event_time = 'ts')");
    Ok(execute(service, sql).await?.position)
}

pub async fn retain(service: Arc<Service>, name: &str) -> Result<ReplyPosition> {
    execute(service, format!("ALTER STREAM {name} SET (retention = '500 years')")).await.map(|_| at_once())
}

pub async fn change(service: Arc<Service>, storage: Storage, effect: Effect) -> Result<ReplyPosition> {
    let sql = match effect {
        Effect::Ingest { stream, events } => {
            let (body, key) = (body(&events), Some(events[0].id.to_string()));
            let events =
                Events { body, format: Format::Json, compression: None, on_error: OnError::Refuse, key };
            let reply = service.ingest.append(STREAMS[stream], events, Wait::Durable).await?;
            // A repeat's reply names the manifest of its own time, and the offsets of the first.
            return Ok(ReplyPosition { manifest: 0, ..reply.position });
        }
        Effect::Load { stream, events } => return load(storage, STREAMS[stream], &body(&events)).await,
        Effect::Erase { stream, ids } => {
            format!("DELETE FROM {} WHERE id IN ({})", STREAMS[stream], ids.iter().join(", "))
        }
        Effect::Define { view, definition: None } => format!("DROP MATERIALIZED VIEW {}", VIEWS[view]),
        Effect::Define { view, definition: Some(number) } => format!(
            "CREATE OR REPLACE MATERIALIZED VIEW {} WITH (mode = '{}') AS {}",
            VIEWS[view], DEFINITIONS[number].mode, DEFINITIONS[number].query
        ),
    };
    execute(service, sql).await.map(|_| at_once())
}

/// The service takes a load only from a connection, so this stores it and submits its job in the same way.
async fn load(storage: Storage, name: &str, body: &[u8]) -> Result<ReplyPosition> {
    let writer = storage.manifests.writer()?;
    let path = writer.path("uploads", "upload");
    let mut upload = storage.store.create(&path)?;
    upload.write_all(body)?;
    upload.finish()?;
    let load = json!({
        "stream": storage.manifests.latest().catalog.streams[name].id, "stream_name": name, "upload": path,
        "format": Format::Json, "on_error": OnError::Refuse, "accepted": 0, "rejected": 0, "rejects": [],
    });
    let id = storage.jobs.submit(Task::Load(serde_json::from_value(load).unwrap()))?.id;
    drop(writer);
    let job = storage.jobs.wait(&id, Job::is_finished).await?;
    let manifest = job.manifest.unwrap_or(0);
    Ok(ReplyPosition { manifest, ..landed(job)? })
}

pub async fn run(service: Arc<Service>, incremental: bool) -> Result<ReplyPosition> {
    landed(service.jobs.start_run(RunRequest { incremental, views: None, wait: true }).await?)
}

/// Every seventh event is a day late, so that some steps write two master files.
fn body(events: &[Event]) -> Bytes {
    let object = |event @ &Event { id, item, units }: &Event| {
        let ts = if event.is_old() {
            "1400-01-01T00:00:00Z".into()
        } else {
            at(if id % 7 == 6 { -1440 } else { id })
        };
        json!({"ts": ts, "id": id, "item": item, "units": units})
    };
    ndjson(&events.iter().map(object).collect_vec()).into()
}

fn landed(job: Job) -> Result<ReplyPosition> {
    job.error.map_or(Ok(at_once()), Err)
}

/// Every snapshot has reached this position.
fn at_once() -> ReplyPosition {
    ReplyPosition { manifest: 0, position: Position::default() }
}
