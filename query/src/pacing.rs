//! Keeps a query from holding its thread, so that its timeout fires, it ends when its client leaves, and
//! other queries get their turn.
//!
//! DataFusion gives a thread up only where it reads input. A join can work for hours on one batch of that,
//! so here it gets its probe side in slices, each sized by how long the last one took. In the same way, a
//! large constant is copied for a few rows at a time.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::Literal;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::joins::{CrossJoinExec, HashJoinExec, NestedLoopJoinExec};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::unnest::UnnestExec;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::{TryStreamExt, stream};

/// How long a query keeps its thread.
const TURN: Duration = Duration::from_millis(50);
/// One row of a probe side may meet millions on the other.
const FIRST_SLICE_ROWS: usize = 1;
const MOST_GROWTH: f64 = 8.0;
/// A constant that is smaller than the first may be copied for a whole batch. Any other fills the second.
const LARGE_CONSTANT_BYTES: usize = 4 << 10;
const COPIED_BYTES: usize = 32 << 20;

/// Only the sizes of batches change, so this comes after all optimization.
pub fn paced(plan: Arc<dyn ExecutionPlan>) -> Result<Arc<dyn ExecutionPlan>> {
    let paced = plan.transform_up(|node| {
        let probes = node.is::<HashJoinExec>() || node.is::<NestedLoopJoinExec>();
        let multiplies = probes || node.is::<CrossJoinExec>() || node.is::<UnnestExec>();
        let constant = largest_constant(node.as_ref())?;
        let slices = probes || constant >= LARGE_CONSTANT_BYTES;
        if !slices && !multiplies {
            return Ok(Transformed::no(node));
        }
        let mut inputs: Vec<_> = node.children().into_iter().cloned().collect();
        if slices && let Some(input) = inputs.pop() {
            inputs.push(Arc::new(PacedExec { input, most_rows: (COPIED_BYTES / constant.max(1)).max(1) }));
        }
        let node = replace_children_if_necessary(node, inputs)?;
        Ok(Transformed::yes(if multiplies { Arc::new(CooperativeExec::new(node)) as _ } else { node }))
    })?;
    Ok(paced.data)
}

fn largest_constant(node: &dyn ExecutionPlan) -> Result<usize> {
    let mut largest = 0;
    node.apply_expressions(&mut |expression| {
        expression.apply(|part| {
            largest = largest.max(part.downcast_ref::<Literal>().map_or(0, |literal| literal.value().size()));
            Ok(TreeNodeRecursion::Continue)
        })
    })?;
    Ok(largest)
}

#[derive(Debug)]
struct PacedExec {
    input: Arc<dyn ExecutionPlan>,
    most_rows: usize,
}

impl DisplayAs for PacedExec {
    fn fmt_as(&self, _: DisplayFormatType, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

impl ExecutionPlan for PacedExec {
    fn name(&self) -> &str {
        "PacedExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(
        self: Arc<Self>,
        mut children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self { input: children.swap_remove(0), most_rows: self.most_rows }))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let slicer = Slicer {
            input: self.input.execute(partition, context)?,
            rest: None,
            rows: FIRST_SLICE_ROWS.min(self.most_rows),
            most_rows: self.most_rows,
            last: None,
            turn_began: Instant::now(),
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), stream::try_unfold(slicer, Slicer::next))))
    }
}

struct Slicer {
    input: SendableRecordBatchStream,
    /// What is left of the last batch of input.
    rest: Option<RecordBatch>,
    /// The size of the next slice.
    rows: usize,
    most_rows: usize,
    /// When the last slice was handed on, and its rows.
    last: Option<(Instant, usize)>,
    turn_began: Instant,
}

impl Slicer {
    async fn next(mut self) -> Result<Option<(RecordBatch, Self)>> {
        if let Some((handed, rows)) = self.last {
            let growth = TURN.div_duration_f64(handed.elapsed()).min(MOST_GROWTH);
            // The short end of a batch says nothing against a longer slice, unless it was slow.
            let floor = if growth >= 1.0 { self.rows } else { 1 };
            self.rows = ((rows as f64 * growth) as usize).clamp(floor, self.most_rows);
        }
        if self.turn_began.elapsed() >= TURN {
            tokio::task::yield_now().await;
            self.turn_began = Instant::now();
        }
        let batch = match self.rest.take() {
            Some(rest) => Some(rest),
            None => self.input.try_next().await?,
        };
        let Some(mut batch) = batch else { return Ok(None) };
        if batch.num_rows() > self.rows {
            self.rest = Some(batch.slice(self.rows, batch.num_rows() - self.rows));
            batch = batch.slice(0, self.rows);
        }
        self.last = Some((Instant::now(), batch.num_rows()));
        Ok(Some((batch, self)))
    }
}
