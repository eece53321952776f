//! Changes to definitions and erasures. Each returns only once queries see it.

use std::sync::Arc;

use dovetail_shared_logic::catalog::StreamId;
use dovetail_shared_logic::change::{Change, Summary};
use dovetail_shared_logic::statement::{self, Alteration, Definition, Statement};
use dovetail_shared_logic::{Error, ErrorKind, Result};
use dovetail_storage::jobs::{Backfill, Erase, JobId, Task};
use dovetail_storage::manifest::Manifest;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::jobs::Jobs;
use super::notices;
use crate::host::names::{find_materialized, find_stream};
use crate::host::position::ReplyPosition;
use crate::host::{Host, blocking};
use crate::remote::{self, Database, Table};

/// One stream or view that a change creates, alters, renames, replaces or drops.
#[derive(Debug, Serialize, ToSchema)]
pub struct Altered {
    pub action: &'static str,
    pub kind: &'static str,
    pub name: String,
    /// What its user should know.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub notice: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SchemaRequest {
    /// The text of a schema file.
    pub sql: String,
    #[serde(default)]
    pub dry_run: bool,
    /// The most events a second that each backfill may read.
    pub backfill_rate: Option<u64>,
}

enum Started {
    /// The manifest of this number has the change.
    Committed(u64),
    Backfilling(JobId),
    /// A stream has left a gap behind, and its topic ended here.
    Resumed(ReplyPosition),
}

pub struct Definitions {
    pub(crate) host: Arc<Host>,
    pub(crate) jobs: Arc<Jobs>,
}

impl Definitions {
    /// Makes the catalog match a schema file, one statement at a time, and returns what that altered.
    pub async fn apply_schema(self: &Arc<Self>, request: SchemaRequest) -> Result<Vec<Altered>> {
        self.host.options.limits.sql.admit(&request.sql)?;
        let mut done = Vec::new();
        match self.apply_steps(&request, &mut done).await {
            // A backfill from an earlier attempt may have landed first, and then there is less to do.
            Err(error) if error.kind == ErrorKind::Conflict => self.apply_steps(&request, &mut done).await?,
            result => result?,
        }
        let newest = self.host.storage.manifests.latest().number;
        self.host.reach_manifest(newest).await?;
        Ok(done)
    }

    async fn apply_steps(self: &Arc<Self>, request: &SchemaRequest, done: &mut Vec<Altered>) -> Result<()> {
        let script = request.sql.clone();
        let plan = move |this: &Self| {
            let latest = this.host.storage.manifests.refresh()?;
            let (mut after, environment) = (Manifest::clone(&latest), this.host.environment());
            let mut check = |change: &Change| {
                dovetail_formats::check(change).and_then(|()| after.apply(environment, change))
            };
            Ok((latest.catalog.plan_schema(environment, &script, &mut check)?, after))
        };
        let (steps, after) = blocking(self, plan).await?;
        for (sql, summary) in steps {
            let Statement::Define(definition) = statement::parse(&sql)? else { continue };
            let sets_option =
                matches!(definition, Definition::AlterStream { alteration: Alteration::Set(_), .. });
            let mut changes = match request.dry_run {
                true => altered(summary, &after),
                false => self.define(definition, request.backfill_rate).await?.0,
            };
            if let Some(stream) = changes.first_mut().filter(|_| sets_option) {
                stream.notice = Some(format!("the file calls for {}", statement::without_secrets(&sql)));
            }
            done.extend(changes);
        }
        Ok(())
    }

    pub(crate) async fn define(
        self: &Arc<Self>,
        definition: Definition,
        backfill_rate: Option<u64>,
    ) -> Result<(Vec<Altered>, ReplyPosition)> {
        if backfill_rate == Some(0) {
            return Err(Error::invalid("backfill_rate must be at least 1; leave it out for no limit"));
        }
        self.check_outside(&definition).await?;
        let (summary, started) =
            blocking(self, move |this| this.start_change(&definition, backfill_rate)).await?;
        let position = match started {
            Started::Committed(number) => self.host.reach_manifest(number).await.map_err(Error::in_doubt)?,
            Started::Resumed(end) => ReplyPosition::of(
                &*self.host.snapshot_when(|now| end.is_in(now)).await.map_err(Error::in_doubt)?,
            ),
            Started::Backfilling(id) => self.jobs.landed(&id).await?.1,
        };
        Ok((altered(summary, &self.host.snapshot()?.manifest), position))
    }

    /// Fails if a source's table cannot be followed, or a sink's settings could never work.
    async fn check_outside(self: &Arc<Self>, definition: &Definition) -> Result<()> {
        let (Definition::CreateStream { .. } | Definition::AddColumn { .. } | Definition::AlterStream { .. }) =
            definition
        else {
            return if let Definition::CreateSink { target, .. } = definition {
                remote::check(target)
            } else {
                Ok(())
            };
        };
        let definition = definition.clone();
        let plan = move |this: &Self| {
            this.host.storage.manifests.refresh()?.catalog.plan(this.host.environment(), &definition)
        };
        let change = blocking(self, plan).await?;
        for stream in change.new_streams() {
            if let Some(url) = &stream.options.postgres {
                Table::inspect(&Database::new(url)?.connect("dovetail").await?, stream).await?;
            }
        }
        Ok(())
    }

    fn start_change(
        &self,
        definition: &Definition,
        events_per_second: Option<u64>,
    ) -> Result<(Summary, Started)> {
        let (latest, log) = (self.host.storage.manifests.refresh()?, &self.host.storage.log);
        let mut change: Change = latest.catalog.plan(self.host.environment(), definition)?;
        if let Definition::AcceptGap { stream } = definition {
            let id = latest.catalog.all_streams().find(|known| known.name == *stream).map(|stream| stream.id);
            let accepted = log.accept_gap(id.ok_or_else(|| Error::conflict("the stream was dropped"))?)?;
            let end = ReplyPosition { manifest: accepted.number, position: log.end().borrow().clone() };
            return Ok((vec![("alter", "stream", stream.clone())], Started::Resumed(end)));
        }
        if change.is_empty() {
            return Ok((Summary::new(), Started::Committed(latest.number)));
        }
        dovetail_formats::check(&change)?;
        if let Definition::CreateView { changelog: Some(topic), .. } = definition {
            log.create_changelog(topic)?;
        }
        let mut planned_on = latest.catalog.clone();
        let committed = self.host.storage.manifests.commit(|manifest| {
            if manifest.catalog != planned_on {
                planned_on = manifest.catalog.clone();
                change = planned_on.plan(self.host.environment(), definition)?;
            }
            if !change.needs_job() {
                manifest.apply(self.host.environment(), &change)?;
                log.attach(manifest)?;
            } else {
                manifest.clone().apply(self.host.environment(), &change)?;
                // The backfill applies the change when it lands. Until then, its ids are only reserved.
                Arc::make_mut(&mut manifest.catalog).last_id = change.last_id();
            }
            Ok(())
        });
        let committed =
            committed.map_err(|error| if change.needs_job() { error.harmless() } else { error })?;
        log.delete_dropped(&latest, &committed);
        let summary = change.summary();
        if !change.needs_job() {
            return Ok((summary, Started::Committed(committed.number)));
        }
        let job = self.host.storage.jobs.submit(Task::Backfill(Backfill { change, events_per_second }))?;
        Ok((summary, Started::Backfilling(job.id)))
    }

    /// Deletes the events of a stream, the rows of a table, or the expired history of a view that match. Returns how many
    /// there were, and the views in which something of them may live on.
    pub(crate) async fn erase(
        self: &Arc<Self>,
        name: &str,
        predicate: Option<String>,
    ) -> Result<(u64, ReplyPosition, Option<String>)> {
        let catalog = self.host.catalog()?;
        let erase = match catalog.all_streams().find(|known| known.name == name) {
            Some(stream) => Erase::new(stream.id, predicate),
            None if catalog.views.contains_key(name) => Erase {
                view: Some(find_materialized(&catalog, name)?.id),
                ..Erase::new(StreamId::REJECTS, predicate)
            },
            None => Erase::new(find_stream(&catalog, name)?.id, predicate),
        };
        let job = blocking(self, |this| this.host.storage.jobs.submit(Task::Erase(erase))).await?;
        let (job, position) = self.jobs.landed(&job.id).await?;
        match job.task {
            Task::Erase(erase) => {
                Ok((erase.deleted, position, notices::after_erasure(&self.host.snapshot()?.manifest, &erase)))
            }
            _ => Err(Error::internal(format!("job {} is not an erasure", job.id))),
        }
    }
}

/// `after` has the change.
fn altered(summary: Summary, after: &Manifest) -> Vec<Altered> {
    let altered = |(action, kind, name): (_, &'static str, String)| {
        let view = after
            .catalog
            .views
            .get(&name)
            .filter(|_| matches!(action, "create" | "replace") && kind.ends_with("view"));
        Altered { action, kind, notice: view.and_then(|view| notices::of_new_view(after, view)), name }
    };
    summary.into_iter().map(altered).collect()
}
