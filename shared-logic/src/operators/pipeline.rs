//! Pipelines: the row-wise steps from a stream's events or an operator's rows into the parts that take them.
//!
//! Steps that several parts share run once, so a pipeline is a tree. A row on which a step fails goes no further, and
//! its error takes its place.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray, RecordBatch};
use arrow::datatypes::{DataType, Int64Type, SchemaRef};
use datafusion::common::UnnestOptions;
use datafusion::common::cast::as_boolean_array;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::execution::TaskContext;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::unnest::{ListUnnest, UnnestExec};
use itertools::Itertools;

use super::{batch, sift};
use crate::catalog::StreamId;
use crate::state::{Change, assemble, nullable_schema};
use crate::{Error, Result};

pub(crate) enum Step {
    /// Takes the named columns of events.
    Pick(Vec<String>),
    Filter(Arc<dyn PhysicalExpr>),
    /// Each row gives one row for each list of expressions. Grouping sets have several lists.
    Project(Vec<Vec<Arc<dyn PhysicalExpr>>>, SchemaRef),
    Unnest(Unnest),
}

#[derive(Clone, Copy)]
pub(crate) enum Origin {
    Events(StreamId),
    /// The index of an operator among those of its view.
    Operator(usize),
}

/// One way by which rows reach a part.
pub(crate) type Route = (Origin, Vec<Arc<Step>>);

pub(crate) struct Unnest {
    pub lists: Vec<ListUnnest>,
    pub structs: Vec<usize>,
    pub schema: SchemaRef,
    pub options: UnnestOptions,
    pub context: Arc<TaskContext>,
}

/// Where pipelines end.
pub(crate) trait Parts {
    fn push(&mut self, part: usize, change: Change) -> Result<()>;

    fn push_error(&mut self, error: Error, weight: i64) -> Result<()>;
}

#[derive(Default)]
pub(crate) struct Pipeline {
    /// Those that take the rows as they are here.
    parts: Vec<usize>,
    branches: Vec<(Arc<Step>, Pipeline)>,
}

impl Pipeline {
    /// Leads the rows through `steps` into `part`.
    pub fn connect(&mut self, steps: &[Arc<Step>], part: usize) {
        let end = steps.iter().fold(self, |pipeline, step| {
            let branches = &mut pipeline.branches;
            let known = branches.iter().position(|(known, _)| Arc::ptr_eq(known, step));
            let index = known.unwrap_or_else(|| {
                branches.push((step.clone(), Self::default()));
                branches.len() - 1
            });
            &mut branches[index].1
        });
        end.parts.push(part);
    }

    #[recursive::recursive]
    pub fn run(&self, change: Change, parts: &mut dyn Parts) -> Result<()> {
        if change.is_empty() {
            return Ok(());
        }
        self.parts.iter().try_for_each(|&part| parts.push(part, change.clone()))?;
        self.branches.iter().try_for_each(|(step, rest)| match &**step {
            Step::Pick(names) => {
                let indexes: Vec<_> =
                    names.iter().map(|name| change.rows.schema_ref().index_of(name)).try_collect()?;
                rest.run(
                    Change { rows: change.rows.project(&indexes)?, weights: change.weights.clone() },
                    parts,
                )
            }
            Step::Filter(condition) => {
                rest.after(&change, |change| change.filter(&holds(condition, &change.rows)?), parts)
            }
            Step::Project(lists, schema) => lists.iter().try_for_each(|list| {
                let project = |Change { rows, weights }| {
                    let columns = list.iter().map(|expr| expr.evaluate(&rows)?.into_array(rows.num_rows()));
                    Ok(Change { rows: assemble(schema, columns.try_collect()?, rows.num_rows())?, weights })
                };
                rest.after(&change, project, parts)
            }),
            Step::Unnest(unnest) => unnest.apply(&change, &mut |change| rest.run(change, parts)),
        })
    }

    /// Runs on what `step` makes of the rows.
    fn after(
        &self,
        change: &Change,
        step: impl Fn(Change) -> Result<Change>,
        parts: &mut dyn Parts,
    ) -> Result<()> {
        let attempt = |rows: Range<usize>| {
            step(if rows.len() == change.len() { change.clone() } else { change.slice(rows) })
        };
        sift(0..change.len(), &attempt, &mut |rows, made| match made {
            Ok(made) => self.run(made, parts),
            Err(error) => parts.push_error(error, change.weight(rows.start)),
        })
    }
}

impl Unnest {
    fn apply(&self, change: &Change, next: &mut dyn FnMut(Change) -> Result<()>) -> Result<()> {
        // The weights pass as one more column.
        let rows = batch(change.columns(), change.len())?;
        let width = self.schema.fields().len();
        let types = self.schema.fields().iter().map(|field| field.data_type().clone());
        let schema = nullable_schema(types.chain([DataType::Int64]));
        let input = MemorySourceConfig::try_new_exec(&[vec![rows.clone()]], rows.schema(), None)?;
        let plan =
            UnnestExec::new(input, self.lists.clone(), self.structs.clone(), schema, self.options.clone())?;
        // The input is in memory, so the stream never has to wait.
        futures::executor::block_on_stream(plan.execute(0, self.context.clone())?).try_for_each(|rows| {
            let rows = rows?;
            let weights = rows.column(width).as_primitive::<Int64Type>().clone();
            next(Change::weighted(
                assemble(&self.schema, rows.columns()[..width].to_vec(), rows.num_rows())?,
                weights,
            ))
        })
    }
}

pub(super) fn holds(condition: &Arc<dyn PhysicalExpr>, rows: &RecordBatch) -> Result<BooleanArray> {
    Ok(as_boolean_array(&condition.evaluate(rows)?.into_array(rows.num_rows())?)?.clone())
}
