//! Streams that follow a Postgres table by logical replication.
//!
//! A task first [copies](copy) the table as it stood when a new slot was made, and then [follows](follow) the slot. Both
//! make change records, which are decoded like Debezium's. Whatever changes cannot express is mended by copying again:
//! a `TRUNCATE`, another set of columns, a slot that is lost, a transaction that is too large for one append. A copy stores
//! only what differs, all at once.

mod changes;
mod copy;
mod follow;
mod pgoutput;
mod progress;
mod rows;

use std::sync::Arc;
use std::time::Duration;

use dovetail_formats::Decoder;
use dovetail_shared_logic::Result;
use dovetail_shared_logic::catalog::{Secret, Stream, StreamId};
use tokio::time::{Instant, sleep};
use tokio_postgres::Client;

use self::progress::Progress;
pub(crate) use self::progress::with_slots;
use crate::host::retry::Pauses;
use crate::host::{Host, blocking};
use crate::remote::{Database, Table, failure};
use crate::service::Service;

/// How often a task looks at whether it is still wanted.
const TICK: Duration = Duration::from_millis(250);

/// One definition of a stream, connected to its table.
struct Source {
    service: Arc<Service>,
    stream: Arc<Stream>,
    decoder: Decoder,
    database: Database,
    client: Client,
    table: Table,
}

/// Runs until the stream is dropped and its slot with it, or until another process leads.
pub(crate) async fn run(service: Arc<Service>, id: StreamId) {
    let (host, mut pauses) = (&service.host, Pauses::default());
    while !host.storage.deltas.is_standby() {
        let stream = definition(host, id);
        let outcome =
            match stream.as_ref().and_then(|stream| Some((stream, stream.options.postgres.as_ref()?))) {
                Some((stream, url)) => keep(&service, stream, url).await,
                None => match forget(host, id).await {
                    Ok(true) => return,
                    outcome => outcome.map(drop),
                },
            };
        let what = stream
            .as_ref()
            .map_or("dropping a source's slot".into(), |stream| format!("the source of {}", stream.name));
        let pause = outcome
            .map_or_else(|error| pauses.next(host.reports.fail(id.0, &what, &error)), |()| Duration::ZERO);
        let until = Instant::now() + pause;
        while Instant::now() < until && definition(host, id) == stream {
            sleep(TICK).await;
        }
    }
}

fn definition(host: &Host, id: StreamId) -> Option<Arc<Stream>> {
    host.storage.manifests.latest().catalog.stream(id).cloned()
}

/// Returns when it is time to start again.
async fn keep(service: &Arc<Service>, stream: &Arc<Stream>, url: &Secret) -> Result<()> {
    let (host, database) = (&service.host, Database::new(url)?);
    host.require_lead()?;
    let client = database.connect("dovetail").await?;
    let table = Table::inspect(&client, stream).await?;
    let decoder = Decoder::new(stream.clone())?.within(host.options.limits.event);
    let source =
        Source { service: service.clone(), stream: stream.clone(), decoder, database, client, table };
    let mut progress = Progress::recover(&source, url).await?;
    if progress.stored.is_none() {
        host.reports.note(stream.id.0, |report| report.lag_bytes = None);
        source.copy(&mut progress).await?;
    }
    source.follow(&mut progress).await
}

/// Drops the slot of a dropped stream. Returns false if the stream is there after all.
async fn forget(host: &Arc<Host>, id: StreamId) -> Result<bool> {
    if blocking(host, |host| host.storage.manifests.refresh()).await?.catalog.stream(id).is_some() {
        return Ok(false);
    }
    if let Some(progress) = Progress::read(host, id).await? {
        drop_slot(&Database::new(&progress.url)?.connect("dovetail").await?, &progress.slot).await?;
        Progress::delete(host, id).await?;
    }
    host.reports.by_id.lock().remove(&id.0);
    Ok(true)
}

/// Ends the connection of whoever reads the slot: a predecessor, or an earlier try.
async fn free_slot(client: &Client, slot: &str) -> Result<()> {
    let sql = "SELECT pg_terminate_backend(active_pid, 5000) FROM pg_replication_slots WHERE slot_name = $1 AND active";
    client.execute(sql, &[&slot]).await.map(drop).map_err(failure)
}

/// With its publication.
async fn drop_slot(client: &Client, slot: &str) -> Result<()> {
    free_slot(client, slot).await?;
    let sql = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = $1";
    client.execute(sql, &[&slot]).await.map_err(failure)?;
    client.batch_execute(&format!("DROP PUBLICATION IF EXISTS {slot}")).await.map_err(failure)
}

impl Source {
    fn host(&self) -> &Arc<Host> {
        &self.service.host
    }

    fn is_outdated(&self) -> bool {
        self.host().storage.deltas.is_standby()
            || definition(self.host(), self.stream.id).as_ref() != Some(&self.stream)
    }
}
