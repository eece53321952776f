//! The input stage: row-wise steps from an origin into a part.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::filter_record_batch;
use arrow::datatypes::SchemaRef;
use datafusion::common::UnnestOptions;
use datafusion::common::cast::as_boolean_array;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::execution::TaskContext;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::unnest::{ListUnnest, UnnestExec};

use crate::catalog::StreamId;
use crate::state::assemble;
use crate::{ErrorKind, Result};

/// Receives rows. It is never given an empty batch.
pub(super) type Sink<'a> = &'a mut dyn FnMut(RecordBatch) -> Result<()>;

#[derive(Clone)]
pub(super) enum Origin {
    /// The named columns of a stream's events.
    Events { stream: StreamId, columns: Vec<String> },
    /// The rows of a relation that is derived from parts, by its number in the view.
    Derived(usize),
}

#[derive(Clone)]
pub(super) enum Step {
    Filter(Arc<dyn PhysicalExpr>),
    /// Each row gives one row for each list of expressions. Grouping sets have several lists.
    Project(Vec<Vec<Arc<dyn PhysicalExpr>>>, SchemaRef),
    Unnest(Unnest),
}

#[derive(Clone)]
pub(super) struct Unnest {
    pub lists: Vec<ListUnnest>,
    pub structs: Vec<usize>,
    pub schema: SchemaRef,
    pub options: UnnestOptions,
    pub context: Arc<TaskContext>,
}

#[derive(Clone)]
pub(super) struct Feed {
    pub origin: Origin,
    pub steps: Vec<Step>,
}

impl Feed {
    /// Takes rows of the origin through the steps.
    pub fn run(&self, rows: RecordBatch, sink: Sink) -> Result<()> {
        run(&self.steps, rows, sink)
    }
}

fn run(steps: &[Step], rows: RecordBatch, sink: Sink) -> Result<()> {
    if rows.num_rows() == 0 {
        return Ok(());
    }
    let Some((step, rest)) = steps.split_first() else { return sink(rows) };
    match step {
        Step::Filter(predicate) => {
            let filter =
                |rows: &RecordBatch| Ok(filter_record_batch(rows, &evaluate_filter(predicate, rows)?)?);
            in_pieces(&rows, &filter, &mut |rows| run(rest, rows, sink))
        }
        Step::Project(lists, schema) => lists.iter().try_for_each(|list| {
            let project = |rows: &RecordBatch| {
                let columns = list.iter().map(|expr| expr.evaluate(rows)?.into_array(rows.num_rows()));
                assemble(schema, columns.collect::<Result<_, _>>()?, rows.num_rows())
            };
            in_pieces(&rows, &project, &mut |rows| run(rest, rows, sink))
        }),
        Step::Unnest(unnest) => {
            let input = MemorySourceConfig::try_new_exec(&[vec![rows.clone()]], rows.schema(), None)?;
            let Unnest { lists, structs, schema, options, context } = unnest.clone();
            let output = UnnestExec::new(input, lists, structs, schema, options)?.execute(0, context)?;
            // The input is in memory, so the stream never has to wait.
            futures::executor::block_on_stream(output).try_for_each(|rows| run(rest, rows?, sink))
        }
    }
}

/// Halves a batch whose result is too large, so that a view never depends on how its events were batched.
fn in_pieces(
    rows: &RecordBatch,
    step: &dyn Fn(&RecordBatch) -> Result<RecordBatch>,
    next: &mut dyn FnMut(RecordBatch) -> Result<()>,
) -> Result<()> {
    let (count, half) = (rows.num_rows(), rows.num_rows() / 2);
    match step(rows) {
        Err(error) if error.kind == ErrorKind::TooLarge && half > 0 => {
            in_pieces(&rows.slice(0, half), step, next)?;
            in_pieces(&rows.slice(half, count - half), step, next)
        }
        made => next(made?),
    }
}

pub(super) fn evaluate_filter(
    predicate: &Arc<dyn PhysicalExpr>,
    rows: &RecordBatch,
) -> Result<arrow::array::BooleanArray> {
    Ok(as_boolean_array(&predicate.evaluate(rows)?.into_array(rows.num_rows())?)?.clone())
}
