//! A shape's plan for one way into a view: its own key, or an index.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::expr_rewriter::unnormalize_cols;
use datafusion::logical_expr::{Expr, LogicalPlan, TableScan};
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::{ChildrenPropertiesMode, ExecutionPlan, ReplaceChildrenOptions};
use dovetail_shared_logic::Result;
use dovetail_shared_logic::catalog::ViewId;
use dovetail_shared_logic::meaning::Filterable;
use dovetail_shared_logic::plan::{Source, Table};
use dovetail_storage::snapshot::Snapshot;

use super::lookup::Lookup;
use crate::engine::{Engine, Layer, stack};
use crate::part_table::{Form, PartTable};

/// A plan whose constants have folded to more than this is not kept.
const KEPT_CONSTANT_BYTES: usize = 8 << 10;

/// It holds no state of the view, so it keeps no file from clean-up.
pub(super) struct Access {
    pub rows: Filterable,
    pub lookup: Option<Lookup>,
    view: ViewId,
    part: usize,
    form: Form,
    schema: SchemaRef,
    columns: Option<Vec<usize>>,
    /// Those of the view's own filters that its scan applies.
    pub filters: Vec<Expr>,
    /// With an empty table where the scan belongs.
    plan: Arc<dyn ExecutionPlan>,
}

impl Access {
    /// `None` unless the unbound `plan` is a chain.
    pub async fn new(
        engine: &Engine,
        snapshot: &Snapshot,
        plan: LogicalPlan,
        rows: Filterable,
    ) -> Result<Option<Self>> {
        let Some(&Source { table: Table::Part { view, part }, .. }) = scan_of(&plan).and_then(Source::of)
        else {
            return Ok(None);
        };
        if constant_bytes(&plan)? > KEPT_CONSTANT_BYTES {
            return Ok(None);
        }
        let lookup = Lookup::of(&plan);
        let bound = engine.bind(snapshot, plan, Layer::Merged, &snapshot.position, None, None)?;
        let Some(scan) = scan_of(&bound.plan).filter(|_| bound.is_chain) else { return Ok(None) };
        let table = source_as_provider(&scan.source)?;
        let Some(PartTable { form, schema, .. }) = table.downcast_ref() else { return Ok(None) };
        let empty = Arc::new(EmptyExec::new(scan.projected_schema.inner().clone()));
        Ok(Some(Self {
            rows,
            lookup,
            view,
            part,
            form: *form,
            schema: schema.clone(),
            columns: scan.projection.clone(),
            filters: unnormalize_cols(scan.filters.iter().cloned()),
            plan: above(&engine.physical(&bound).await?, empty)?,
        }))
    }

    pub fn table(&self, snapshot: &Snapshot) -> Result<PartTable> {
        Ok(PartTable {
            stack: stack(snapshot, Layer::Merged, self.view, self.part)?,
            form: self.form,
            schema: self.schema.clone(),
            keys: None,
            lease: snapshot.manifest.clone(),
        })
    }

    /// The plan for the rows of `table` that pass `filters`.
    pub fn plan(&self, table: &PartTable, filters: &[Expr]) -> Result<Arc<dyn ExecutionPlan>> {
        above(&self.plan, table.plan(self.columns.as_ref(), filters)?)
    }
}

/// A copy of `chain` that reads `scan`, and shares no state with it.
fn above(chain: &Arc<dyn ExecutionPlan>, scan: Arc<dyn ExecutionPlan>) -> Result<Arc<dyn ExecutionPlan>> {
    let [input] = chain.children()[..] else { return Ok(scan) };
    let options = ReplaceChildrenOptions::new(ChildrenPropertiesMode::Keep);
    Ok(chain.clone().replace_children(vec![above(input, scan)?], options)?.reset_state()?)
}

/// The one table of a plan in which no step has two inputs.
fn scan_of(plan: &LogicalPlan) -> Option<&TableScan> {
    match (plan, &plan.inputs()[..]) {
        (LogicalPlan::TableScan(scan), _) => Some(scan),
        (_, [input]) => scan_of(input),
        _ => None,
    }
}

fn constant_bytes(plan: &LogicalPlan) -> Result<usize> {
    let mut bytes = 0;
    plan.apply(|step| {
        step.apply_expressions(|expr| {
            expr.apply(|part| {
                bytes += part.as_literal().map_or(0, |value| value.size());
                Ok(TreeNodeRecursion::Continue)
            })
        })
    })?;
    Ok(bytes)
}
