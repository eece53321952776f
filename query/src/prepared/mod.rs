//! The plan cache: each [shape](Shape) is planned once for a catalog, a time zone and an audience.
//!
//! ```text
//! SELECT hour, sum(n) FROM traffic WHERE country = 'fr' GROUP BY 1 ORDER BY 1
//!
//! once         Sort ◄ Aggregate ◄ (a scan)
//! each call    country = 'fr' is resolved, and becomes the range and the filter of a scan of that call's snapshot
//! ```
//!
//! A tenant's policy is one more condition of each call, so no kept plan holds a claim. Since the scan applies it, nothing
//! else meets a hidden row. A condition that a scan cannot apply, or any error, sends the query the long way.

mod access;
mod lookup;

use std::cell::RefCell;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Weak};

use datafusion::logical_expr::Expr;
use datafusion::physical_plan::execute_stream;
use datafusion::sql::sqlparser::ast;
use dovetail_shared_logic::catalog::{Catalog, View};
use dovetail_shared_logic::meaning::{Audience, Output, Parameters, Presenter, Zone};
use dovetail_shared_logic::sql::{Planner, Shape};
use dovetail_shared_logic::statement::Statement;
use dovetail_shared_logic::view::CompiledView;
use dovetail_shared_logic::{ErrorKind, Result};
use dovetail_storage::snapshot::Snapshot;
use quick_cache::sync::Cache;

use self::access::Access;
use crate::engine::{at_hand, presented};
use crate::part_table::PartTable;
use crate::{Answer, Engine, Layer, Request, Tenant};

const KEPT_SHAPES: usize = 512;
/// The longest text of a shape that is kept.
const SHAPE_BYTES: usize = 2 << 10;

pub(crate) struct Plans {
    hashing: RandomState,
    shapes: Cache<u64, Arc<Kept>>,
}

struct Kept {
    query: ast::Query,
    zone: Zone,
    audience: Audience,
    catalog: Weak<Catalog>,
    /// `None` for a shape that always goes the long way.
    prepared: Option<Prepared>,
}

struct Prepared {
    /// The materialized view that it reads.
    view: String,
    compiled: Weak<CompiledView>,
    columns: Vec<Output>,
    presenter: Arc<Presenter>,
    /// By the view's own key, and then by each index.
    accesses: Vec<Access>,
}

/// A request whose query has a shape.
struct Call<'a> {
    snapshot: &'a Snapshot,
    shape: Shape<'a>,
    params: Parameters<'a>,
    zone: Zone,
    audience: Audience,
    tenant: Option<&'a Tenant>,
}

impl<'a> Call<'a> {
    fn of(snapshot: &'a Snapshot, request: &'a mut Request) -> Option<Self> {
        let Request { statement: Statement::Query(query), layer: Layer::Merged, as_of: None, .. } = request
        else {
            return None;
        };
        let shape = Shape::of(query, &snapshot.manifest.catalog)?;
        let (zone, audience, tenant) = (request.zone, request.audience, request.tenant.as_ref());
        // Below a plain view there may be further policies.
        (tenant.is_none() || shape.view.mode.is_some()).then(|| Self {
            snapshot,
            shape,
            params: Parameters::Given(&request.params),
            zone,
            audience,
            tenant,
        })
    }
}

impl Plans {
    pub fn new() -> Self {
        Self { hashing: RandomState::new(), shapes: Cache::new(KEPT_SHAPES) }
    }

    fn slot(&self, call: &Call) -> u64 {
        self.hashing.hash_one((call.shape.query(), call.zone, call.audience))
    }

    fn get(&self, call: &Call) -> Option<Arc<Kept>> {
        let Call { snapshot, shape, zone, audience, .. } = call;
        let is_current = |prepared: &Prepared| {
            let view = snapshot.manifest.catalog.views.get(&prepared.view);
            let kept = view.and_then(|view| snapshot.views.get(&view.id)?.kept.as_ref().ok());
            kept.is_some_and(|kept| Arc::as_ptr(&kept.compiled) == prepared.compiled.as_ptr())
        };
        self.shapes.get(&self.slot(call)).filter(|kept| {
            kept.catalog.as_ptr() == Arc::as_ptr(&snapshot.manifest.catalog)
                && (&kept.query, kept.zone, kept.audience) == (shape.query(), *zone, *audience)
                && kept.prepared.as_ref().is_none_or(is_current)
        })
    }
}

impl Engine {
    /// Answers a key lookup of a known shape, if that takes a moment and reads no file. Any thread may call it.
    pub fn at_once(&self, snapshot: &Snapshot, mut request: Request) -> Option<Answer> {
        let call = Call::of(snapshot, &mut request).filter(|call| call.shape.only_equates())?;
        self.run_prepared(self.plans.get(&call)?.prepared.as_ref()?, &call, true).ok()?
    }

    /// Answers a query from the plan of its shape, if it can have one.
    pub(crate) async fn by_shape(&self, snapshot: &Snapshot, request: &mut Request) -> Option<Answer> {
        let call = Call::of(snapshot, request)?;
        let kept = match self.plans.get(&call) {
            Some(kept) => kept,
            None if call.shape.query().to_string().len() > SHAPE_BYTES => return None,
            None => {
                let prepared = match self.prepare(&call).await {
                    // Such as a parameter outside the condition.
                    Err(error) if error.kind == ErrorKind::Invalid => None,
                    prepared => prepared.ok()?,
                };
                let (query, catalog) =
                    (call.shape.query().clone(), Arc::downgrade(&snapshot.manifest.catalog));
                let kept =
                    Arc::new(Kept { query, zone: call.zone, audience: call.audience, catalog, prepared });
                self.plans.shapes.insert(self.plans.slot(&call), kept.clone());
                kept
            }
        };
        self.run_prepared(kept.prepared.as_ref()?, &call, false).ok()?
    }

    async fn prepare(&self, call: &Call<'_>) -> Result<Option<Prepared>> {
        let Call { snapshot, shape, zone, audience, .. } = call;
        if shape.names_more() {
            return Ok(None);
        }
        let resolve = |index: Option<usize>| -> Result<_> {
            let read = RefCell::new(None);
            let served = |view: &View| {
                // An error on a row passes, so it says nothing of the shape.
                let compiled = match snapshot.views.get(&view.id).map(|state| &state.kept) {
                    Some(Ok(kept)) => &kept.compiled,
                    _ => &snapshot.kept(view)?.compiled,
                };
                read.replace(Some((view.name.clone(), compiled.clone())));
                Ok(index.and_then(|index| compiled.indexes.get(index)).unwrap_or(&compiled.finish).clone())
            };
            let planned = Planner::serving(self.environment(), &snapshot.manifest.catalog, &served)
                .shape(shape, *zone)?;
            Ok(planned.zip(read.take()))
        };
        let Some(((own, rows), (view, compiled))) = resolve(None)? else { return Ok(None) };
        let mut plans = vec![(own.plan, rows)];
        for index in 0..compiled.indexes.len() {
            let Some(((indexed, rows), _)) = resolve(Some(index))? else { return Ok(None) };
            plans.push((indexed.plan, rows));
        }
        let mut accesses = Vec::new();
        for (plan, rows) in plans {
            let Some(access) = Access::new(self, snapshot, plan, rows).await? else { return Ok(None) };
            accesses.push(access);
        }
        let presenter = Arc::new(Presenter::new(&own.columns, *audience, *zone)?);
        Ok(Some(Prepared {
            view,
            compiled: Arc::downgrade(&compiled),
            columns: own.columns,
            presenter,
            accesses,
        }))
    }

    fn run_prepared(&self, prepared: &Prepared, call: &Call, at_once: bool) -> Result<Option<Answer>> {
        let snapshot = call.snapshot;
        let Some(view) = snapshot.manifest.catalog.views.get(&prepared.view) else { return Ok(None) };
        let errors = snapshot.views.get(&view.id).and_then(|state| state.kept.as_ref().ok()?.stacks.last());
        if at_once && errors.is_none_or(|errors| errors.entries() > 0) {
            return Ok(None);
        }
        snapshot.kept(view)?;
        snapshot.check_streams(&*self.storage.log, view)?;
        let Some((access, table, filters)) = self.narrowest(prepared, call)? else { return Ok(None) };
        let found = access.lookup.as_ref().map(|lookup| lookup.rows(&table, &filters, at_once));
        let rows = match found.transpose()?.flatten() {
            Some(rows) => at_hand(prepared.presenter.present(&rows)?),
            None if at_once => return Ok(None),
            None => {
                let rows = execute_stream(access.plan(&table, &filters)?, self.context_for(call.tenant)?)?;
                presented(rows, prepared.presenter.clone())
            }
        };
        let (columns, views) = (prepared.columns.clone(), vec![view.name.clone()]);
        Ok(Some(Answer { rows, position: snapshot.position.clone(), columns, views }))
    }

    /// The access that the call's conditions narrow most, if its scan can apply them all.
    fn narrowest<'a>(
        &self,
        prepared: &'a Prepared,
        call: &Call,
    ) -> Result<Option<(&'a Access, PartTable, Vec<Expr>)>> {
        let planner = Planner::inlining(self.environment(), &call.snapshot.manifest.catalog)
            .for_tenant(call.tenant.map(|tenant| &*tenant.claims));
        let mut ways = Vec::new();
        for access in &prepared.accesses {
            let table = access.table(call.snapshot)?;
            let tests = planner.conjuncts(&call.shape, &access.rows, call.params, call.zone)?;
            let wanted = tests.len() + access.filters.len();
            let taken = tests.into_iter().flatten().filter(|test| table.takes(test));
            let filters: Vec<_> = taken.chain(access.filters.iter().cloned()).collect();
            ways.push((filters.len() == wanted, (access, table, filters)));
        }
        // Of equals the last is taken, and that is to be the view's own key.
        let best = match ways.len() {
            1 => ways.pop(),
            _ => ways.into_iter().rev().max_by_key(|(_, (_, table, filters))| table.narrowness(filters)),
        };
        Ok(best.and_then(|(takes_all, way)| takes_all.then_some(way)))
    }
}
