//! `GROUP BY` in a chain, with the packed keys that views group by.
//!
//! It cannot spill. If its memory runs out, which is before any row has gone out, DataFusion's own operator
//! starts over.

use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::config::ConfigOptions;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::EmitTo;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr_common::utils::evaluate_expressions_to_arrays;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, ReplaceChildrenOptions,
};
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;

use crate::state::{assemble, packed};

/// A sort with a limit encodes all of its first batch, and of later ones only the rows that can still get in.
const FIRST_ROWS: usize = 512;

#[derive(Debug)]
pub(super) struct PackAggregates;

impl PhysicalOptimizerRule for PackAggregates {
    fn optimize(&self, plan: Arc<dyn ExecutionPlan>, _: &ConfigOptions) -> Result<Arc<dyn ExecutionPlan>> {
        let pack = |node: Arc<dyn ExecutionPlan>| {
            Ok(match node.downcast_ref::<AggregateExec>() {
                Some(aggregate) if can_pack(aggregate)? => Transformed::yes(Arc::new(PackedExec(node)) as _),
                _ => Transformed::no(node),
            })
        };
        Ok(plan.transform_up(pack)?.data)
    }

    fn name(&self) -> &str {
        "pack_aggregates"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

fn can_pack(aggregate: &AggregateExec) -> Result<bool> {
    let (keys, input) = (aggregate.group_expr(), aggregate.input());
    Ok(*aggregate.mode() == AggregateMode::Single
        && keys.is_single()
        && aggregate.limit_options().is_none()
        && aggregate.filter_expr().iter().all(Option::is_none)
        && aggregate.aggr_expr().iter().all(|call| call.groups_accumulator_supported() && call.order_bys().is_empty())
        && packed(&*keys.group_schema(&input.schema())?).is_some()
        // A sort keeps state from one execution to the next, and promises an order to the aggregate.
        && !input.exists(|node| Ok(node.is::<SortExec>()))?)
}

/// Holds the [`AggregateExec`] that it stands for.
#[derive(Debug)]
struct PackedExec(Arc<dyn ExecutionPlan>);

impl DisplayAs for PackedExec {
    fn fmt_as(&self, format: DisplayFormatType, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Packed")?;
        self.0.fmt_as(format, formatter)
    }
}

impl ExecutionPlan for PackedExec {
    fn name(&self) -> &str {
        "PackedAggregateExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.0.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        self.0.children()
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.0.apply_expressions(visit)
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self(replace_children_if_necessary(self.0.clone(), children)?)))
    }

    fn replace_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
        options: ReplaceChildrenOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self(self.0.clone().replace_children(children, options)?)))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let plan = self.0.clone();
        let rows = async move {
            let aggregate = plan
                .downcast_ref::<AggregateExec>()
                .ok_or_else(|| internal_datafusion_err!("no aggregate"))?;
            let memory = MemoryConsumer::new("PackedAggregateExec")
                .with_can_spill(true)
                .register(context.memory_pool());
            let input = aggregate.input().execute(partition, context.clone())?;
            let Some(groups) = group(aggregate, input, &memory).await? else {
                drop(memory);
                return plan.execute(partition, context).map(StreamExt::boxed);
            };
            let (total, size) = (groups.num_rows(), context.session_config().batch_size());
            let starts = [0].into_iter().chain((FIRST_ROWS.min(size)..total).step_by(size));
            let batches = starts.chain([total]).tuple_windows().filter(|(start, end)| start < end);
            let batches = batches.map(move |(start, end)| {
                let _held = &memory;
                Ok(groups.slice(start, end - start))
            });
            Ok(stream::iter(batches).boxed())
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), stream::once(rows).try_flatten())))
    }
}

/// All the rows of `aggregate`, or `None` if they do not fit in `memory`.
async fn group(
    aggregate: &AggregateExec,
    mut input: SendableRecordBatchStream,
    memory: &MemoryReservation,
) -> Result<Option<RecordBatch>> {
    let Some(mut numbering) = packed(&*aggregate.group_expr().group_schema(&input.schema())?) else {
        return Ok(None);
    };
    let (keys, calls) = (aggregate.group_expr().input_exprs(), aggregate.aggr_expr());
    let mut accumulators: Vec<_> = calls.iter().map(|call| call.create_groups_accumulator()).try_collect()?;
    let (mut groups, mut total) = (Vec::new(), 0);
    while let Some(rows) = input.try_next().await? {
        if rows.num_rows() == 0 {
            continue;
        }
        total = numbering.number(&evaluate_expressions_to_arrays(&keys, &rows)?, &mut groups)?;
        for (call, accumulator) in calls.iter().zip(&mut accumulators) {
            accumulator.update_batch(
                &evaluate_expressions_to_arrays(&call.expressions(), &rows)?,
                &groups,
                None,
                total,
            )?;
        }
        let states: usize = accumulators.iter().map(|accumulator| accumulator.size()).sum();
        // The groups are copied on their way out, and a sort above may then need as much again.
        if memory.try_resize(2 * (numbering.memory() + states)).is_err() {
            return Ok(None);
        }
    }
    if total == 0 {
        return Ok(Some(RecordBatch::new_empty(aggregate.schema())));
    }
    let mut columns = numbering.keys()?;
    for accumulator in &mut accumulators {
        columns.push(accumulator.evaluate(EmitTo::All)?);
    }
    let rows = assemble(&aggregate.schema(), columns, total)?;
    Ok(memory.try_resize(rows.get_array_memory_size()).is_ok().then_some(rows))
}
