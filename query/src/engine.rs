//! Running SQL on one snapshot. No object store or file format is reachable from a plan.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::{RecordBatch, StringArray};
use arrow::compute::concat_batches;
use datafusion::common::ScalarValue;
use datafusion::execution::memory_pool::FairSpillPool;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::display::DisplayableExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use dovetail_shared_logic::catalog::{View, ViewId};
use dovetail_shared_logic::meaning::{Audience, Output, Parameters, Presenter, Resolved, Zone};
use dovetail_shared_logic::sql::Planner;
use dovetail_shared_logic::state::Stack;
use dovetail_shared_logic::statement::Statement;
use dovetail_shared_logic::view::CompiledView;
use dovetail_shared_logic::{Environment, Error, ErrorKind, Position, Result};
use dovetail_storage::Storage;
use dovetail_storage::manifest::Manifest;
use dovetail_storage::snapshot::Snapshot;
use futures::{StreamExt, TryStreamExt};

use crate::bind::{Binding, Bound, SystemRows, Touched};
use crate::cuts::batch_position;
use crate::indexes::narrowness;
use crate::prepared::Plans;
use crate::routing::route;
use crate::tenant::Capped;
use crate::{AsOf, Description, Tenant, discreet, paced};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Layer {
    /// Batch views and deltas, and every event.
    #[default]
    Merged,
    /// Batch views alone, and the archived events.
    Batch,
}

pub struct Request {
    /// A query, or the `EXPLAIN` of one.
    pub statement: Statement,
    /// The values of `$1`, `$2`… Text is read as the type that its place calls for.
    pub params: Vec<ScalarValue>,
    pub layer: Layer,
    /// If set, views too are computed from the events up to there.
    pub as_of: Option<AsOf>,
    pub system: Option<SystemRows>,
    /// Whether an aggregate on a stream may be answered from a view that the query does not name.
    pub routing: bool,
    /// The session's time zone.
    pub zone: Zone,
    pub audience: Audience,
    /// If set, policies apply.
    pub tenant: Option<Tenant>,
}

impl Request {
    /// With no parameters, in UTC, for JSON.
    pub fn new(statement: Statement) -> Self {
        let (params, layer, as_of, system, tenant) = Default::default();
        Self {
            statement,
            params,
            layer,
            as_of,
            system,
            tenant,
            routing: true,
            zone: Zone::UTC,
            audience: Audience::Text,
        }
    }
}

pub struct Answer {
    pub rows: SendableRecordBatchStream,
    pub position: Position,
    pub columns: Vec<Output>,
    /// The materialized views that were read.
    pub views: Vec<String>,
}

pub struct Engine {
    pub(crate) storage: Storage,
    pub(crate) memory_bytes: usize,
    pub(crate) plans: Plans,
    context: Arc<TaskContext>,
}

impl Engine {
    /// Queries share `memory_bytes`. Past it, sorts and aggregates spill to temporary files, and joins fail.
    pub fn new(storage: Storage, memory_bytes: usize) -> Result<Arc<Self>> {
        let runtime = RuntimeEnvBuilder::new()
            .with_memory_pool(Arc::new(FairSpillPool::new(memory_bytes)))
            .build_arc()?;
        let context = Arc::new(TaskContext::from(storage.environment.session()).with_runtime(runtime));
        Ok(Arc::new(Self { storage, memory_bytes, plans: Plans::new(), context }))
    }

    pub fn environment(&self) -> &Environment {
        &self.storage.environment
    }

    /// Bounds the temporary files of all queries together.
    pub fn limit_spilling(&self, bytes: usize) -> Result<()> {
        Ok(self.context.runtime_env().disk_manager.set_max_temp_directory_size(bytes as u64)?)
    }

    /// What the sorts, joins and aggregates of all queries hold now.
    pub fn memory_used(&self) -> usize {
        self.context.memory_pool().reserved()
    }

    pub async fn query(&self, snapshot: &Arc<Snapshot>, mut request: Request) -> Result<Answer> {
        let prepared = self.by_shape(snapshot, &mut request).await;
        let answering = async {
            match prepared {
                Some(answer) => Ok(answer),
                None => self.answer(snapshot, &request).await,
            }
        };
        let Some(Tenant { claims, .. }) = &request.tenant else { return answering.await };
        let Statement::Query(query) = &request.statement else {
            return Err(Error::new(
                ErrorKind::Forbidden,
                "a plan tells of all rows, so EXPLAIN needs the read token",
            ));
        };
        let mut answer = answering.await.map_err(|error| {
            // A fault in the SQL itself shows without any row.
            let described = Description::of_query(
                self.environment().clone(),
                snapshot.clone(),
                query,
                Some(claims.clone()),
            );
            described.columns(&request.params, request.zone).err().unwrap_or_else(|| discreet(error))
        })?;
        answer.views.retain(|view| !snapshot.manifest.catalog.policies_on(view).is_empty());
        let (schema, rows) =
            (answer.rows.schema(), answer.rows.map_err(|error| discreet(error.into()).into()));
        Ok(Answer { rows: Box::pin(RecordBatchStreamAdapter::new(schema, rows)), ..answer })
    }

    /// Where a query's operators get their memory.
    pub(crate) fn context_for(&self, tenant: Option<&Tenant>) -> Result<Arc<TaskContext>> {
        let Some(tenant) = tenant else { return Ok(self.context.clone()) };
        let pool = Capped {
            pool: self.context.memory_pool().clone(),
            held: tenant.memory.clone(),
            limit: self.memory_bytes / 4,
        };
        let runtime =
            RuntimeEnvBuilder::from_runtime_env(&self.context.runtime_env()).with_memory_pool(Arc::new(pool));
        let context = TaskContext::default().with_session_config(self.context.session_config().clone());
        Ok(Arc::new(context.with_runtime(runtime.build_arc()?)))
    }

    async fn answer(&self, snapshot: &Arc<Snapshot>, request: &Request) -> Result<Answer> {
        let (query, explain) = match &request.statement {
            Statement::Query(query) => (query, None),
            Statement::Explain { analyze, verbose, query } => (query, Some((*analyze, *verbose))),
            _ => return Err(Error::invalid("only a query can be run here")),
        };
        // With the index to read, for each view that is not read by its own key.
        let resolve = |indexes: &BTreeMap<ViewId, usize>| -> Result<_> {
            let read = RefCell::new(BTreeMap::new());
            let served = |view: &View| {
                read.borrow_mut().insert(view.name.clone(), view.id);
                let compiled = &snapshot.kept(view)?.compiled;
                Ok(indexes.get(&view.id).map_or(&compiled.finish, |&index| &compiled.indexes[index]).clone())
            };
            let planner = match request.as_of {
                None => Planner::serving(self.environment(), &snapshot.manifest.catalog, &served),
                Some(_) => Planner::inlining(self.environment(), &snapshot.manifest.catalog),
            };
            let planner = planner.for_tenant(request.tenant.as_ref().map(|tenant| &*tenant.claims));
            Ok((planner.query(query, Parameters::Given(&request.params), request.zone)?, read.take()))
        };
        let (Resolved { plan, columns, .. }, read) = resolve(&BTreeMap::new())?;
        let position = match (&request.as_of, request.layer) {
            (None, Layer::Merged) => snapshot.position.clone(),
            (None, Layer::Batch) => batch_position(snapshot, &read)?,
            (Some(point), Layer::Merged) => point.clone().position(&self.storage, snapshot, &plan).await?,
            (Some(_), Layer::Batch) => {
                return Err(Error::invalid("as_of reads no batch view: leave layer out"));
            }
        };
        let presenter = Arc::new(Presenter::new(&columns, request.audience, request.zone)?);
        let mut views: BTreeSet<_> = read.into_keys().collect();
        let routed = match request.layer {
            // Routing is a shortcut, so only the query as it is written may be refused.
            Layer::Merged if request.routing && request.as_of.is_none() => {
                self.routed(snapshot, &plan, &mut views).await.unwrap_or(None)
            }
            _ => None,
        };
        let (bound, physical) = match routed {
            Some(routed) => routed,
            None => {
                let bind =
                    |plan| self.bind(snapshot, plan, request.layer, &position, None, request.system.as_ref());
                let (mut bound, mut chosen) = (bind(plan)?, BTreeMap::new());
                for view in views.iter().filter_map(|name| snapshot.manifest.catalog.views.get(name)) {
                    for index in 0..view.indexes.len() {
                        let tried = chosen
                            .iter()
                            .map(|(&view, &index)| (view, index))
                            .chain([(view.id, index)])
                            .collect();
                        let other = bind(resolve(&tried)?.0.plan)?;
                        if narrowness(&other.plan) > narrowness(&bound.plan) {
                            (bound, chosen) = (other, tried);
                        }
                    }
                }
                let physical = self.physical(&bound).await?;
                (bound, physical)
            }
        };
        let mut known = views.iter().filter_map(|name| snapshot.manifest.catalog.views.get(name));
        known.try_for_each(|view| snapshot.check_streams(&*self.storage.log, view))?;
        let views = Vec::from_iter(views);
        let rows = match explain {
            None => {
                presented(execute_stream(physical, self.context_for(request.tenant.as_ref())?)?, presenter)
            }
            Some((analyze, verbose)) => self.explain(&views, &bound, physical, analyze, verbose).await?,
        };
        Ok(Answer { rows, position, columns, views })
    }

    /// The plans that answer some of `plan` from views that it does not name, which are added to `views`.
    async fn routed(
        &self,
        snapshot: &Snapshot,
        plan: &LogicalPlan,
        views: &mut BTreeSet<String>,
    ) -> Result<Option<(Bound, Arc<dyn ExecutionPlan>)>> {
        let Some(routed) = route(&self.storage, snapshot, plan)? else { return Ok(None) };
        let bound = self.bind(snapshot, routed.plan, Layer::Merged, &snapshot.position, None, None)?;
        let physical = self.physical(&bound).await?;
        views.extend(routed.views);
        Ok(Some((bound, physical)))
    }

    /// Runs a plan that reads only streams, over the events before `position`.
    pub async fn recompute(
        &self,
        manifest: &Arc<Manifest>,
        position: &Position,
        plan: LogicalPlan,
    ) -> Result<SendableRecordBatchStream> {
        let stack = |_, _| Err(Error::internal("a recomputation must not read a view's state"));
        self.run(manifest, position, plan, &stack).await
    }

    pub(crate) async fn run(
        &self,
        manifest: &Arc<Manifest>,
        position: &Position,
        plan: LogicalPlan,
        stack: &(dyn Fn(ViewId, usize) -> Result<Stack> + Sync),
    ) -> Result<SendableRecordBatchStream> {
        let bound = Binding { storage: &self.storage, manifest, position, stack, keys: None, system: None }
            .bind(plan)?;
        Ok(execute_stream(self.physical(&bound).await?, self.context.clone())?)
    }

    /// A view's rows as they are served, or those that come from the given keys of its state.
    pub(crate) async fn served(
        &self,
        snapshot: &Snapshot,
        view: &View,
        keys: Option<&Touched>,
    ) -> Result<RecordBatch> {
        let Resolved { plan, columns, .. } = snapshot.kept(view)?.compiled.finish.clone();
        let rows = shown(self.read(snapshot, plan, keys).await?, &columns)?;
        Ok(concat_batches(&rows.schema(), &rows.try_collect::<Vec<_>>().await?)?)
    }

    /// Runs a plan over the state of views.
    pub(crate) async fn read(
        &self,
        snapshot: &Snapshot,
        plan: LogicalPlan,
        keys: Option<&Touched>,
    ) -> Result<SendableRecordBatchStream> {
        let bound = self.bind(snapshot, plan, Layer::Merged, &snapshot.position, keys, None)?;
        Ok(execute_stream(self.physical(&bound).await?, self.context.clone())?)
    }

    pub(crate) fn bind(
        &self,
        snapshot: &Snapshot,
        plan: LogicalPlan,
        layer: Layer,
        position: &Position,
        keys: Option<&Touched>,
        system: Option<&SystemRows>,
    ) -> Result<Bound> {
        let stack = |view, part| stack(snapshot, layer, view, part);
        Binding {
            storage: &self.storage,
            manifest: &snapshot.manifest,
            position,
            stack: &stack,
            keys,
            system,
        }
        .bind(plan)
    }

    pub(crate) async fn physical(&self, bound: &Bound) -> Result<Arc<dyn ExecutionPlan>> {
        let session = match bound {
            Bound { is_chain: true, .. } => self.environment().chain_session(),
            Bound { reads_events: true, .. } => self.environment().session(),
            _ => self.environment().narrow_session(),
        };
        Ok(paced(session.query_planner().create_physical_plan(&bound.plan, session).await?)?)
    }

    async fn explain(
        &self,
        views: &[String],
        bound: &Bound,
        physical: Arc<dyn ExecutionPlan>,
        analyze: bool,
        verbose: bool,
    ) -> Result<SendableRecordBatchStream> {
        let shown = if analyze {
            execute_stream(physical.clone(), self.context.clone())?
                .try_for_each(|_| async { Ok(()) })
                .await?;
            DisplayableExecutionPlan::with_metrics(physical.as_ref())
        } else {
            DisplayableExecutionPlan::new(physical.as_ref())
        };
        let pieces = if bound.in_pieces { "Groups are read in pieces, without merging them.\n" } else { "" };
        let plans = [
            views.join(", "),
            bound.plan.display_indent().to_string(),
            format!("{}{pieces}", shown.indent(verbose)),
        ];
        let rows = RecordBatch::try_from_iter([
            ("plan_type", Arc::new(StringArray::from(vec!["views", "logical_plan", "physical_plan"])) as _),
            ("plan", Arc::new(StringArray::from_iter_values(plans)) as _),
        ])?;
        Ok(at_hand(rows))
    }
}

pub(crate) fn stack(snapshot: &Snapshot, layer: Layer, view: ViewId, part: usize) -> Result<Stack> {
    let kept = snapshot.views.get(&view).and_then(|state| state.kept.as_ref().ok());
    let kept = kept.ok_or_else(|| Error::internal("a plan reads a view that has no state"))?;
    if layer == Layer::Merged {
        return Ok(kept.stacks[part].clone());
    }
    let mut stacks = kept.batch_stacks();
    CompiledView::check(&stacks[kept.compiled.errors_part()])?;
    Ok(stacks.swap_remove(part))
}

pub(crate) fn at_hand(rows: RecordBatch) -> SendableRecordBatchStream {
    let schema = rows.schema();
    let batches = (rows.num_rows() > 0).then_some(Ok(rows));
    Box::pin(RecordBatchStreamAdapter::new(schema, futures::stream::iter(batches)))
}

/// A view's rows as JSON shows them.
pub(crate) fn shown(
    rows: SendableRecordBatchStream,
    columns: &[Output],
) -> Result<SendableRecordBatchStream> {
    Ok(presented(rows, Presenter::new(columns, Audience::Text, Zone::UTC)?.into()))
}

pub(crate) fn presented(
    rows: SendableRecordBatchStream,
    presenter: Arc<Presenter>,
) -> SendableRecordBatchStream {
    let schema = presenter.schema.clone();
    Box::pin(RecordBatchStreamAdapter::new(schema, rows.map(move |batch| Ok(presenter.present(&batch?)?))))
}
