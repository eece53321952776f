//! The finish, and the parts that it reads.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, TableReference};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, Sort, col};
use itertools::Itertools;

use super::liveness::{is_cheap_to_read, is_live, reads_streams};
use super::{Compiler, Input, names, types};
use crate::catalog::Index;
use crate::meaning::Output;
use crate::plan::{self, Source, Table};
use crate::state::nullable_schema;
use crate::view::{ResultColumns, Role, approximate_columns};
use crate::{Error, Result};

impl Compiler<'_> {
    /// The plan that gives the rows of `plan` from state. If they are kept as rows, the `leading` columns sort them.
    #[recursive::recursive]
    pub(super) fn finish(&mut self, plan: &LogicalPlan, leading: &[usize]) -> Result<LogicalPlan> {
        if !reads_streams(plan) {
            return Ok(plan.clone());
        }
        if !is_cheap_to_read(plan) && is_live(plan) {
            let LogicalPlan::Aggregate(aggregate) = plan else { return self.rows(plan, leading, None) };
            let groups = self.groups(aggregate, true)?;
            self.mark_result(groups.part, plan, &groups.indexes, groups.is_repeatable);
            return named(self.scan(groups.part, groups.types, None)?, plan.schema(), groups.indexes);
        }
        // A read of one partition then finds its rows by their key.
        let partition = match plan {
            LogicalPlan::Window(window) => {
                super::window::call(window).map_or(&[][..], |call| &call.params.partition_by)
            }
            _ => &[],
        };
        let columns =
            partition.iter().map_while(|key| plan.schema().maybe_index_of_column(key.try_as_col()?));
        let leading = columns.collect_vec();
        Ok(plan.clone().map_children(|input| Ok(Transformed::yes(self.finish(&input, &leading)?)))?.data)
    }

    /// The plan that gives the view's rows from one of its indexes.
    pub(super) fn index(
        &mut self,
        plan: &LogicalPlan,
        columns: &[Output],
        index: &Index,
    ) -> Result<LogicalPlan> {
        let (name, view) = (&index.name, &self.view.name);
        if !is_live(plan) {
            return Err(Error::invalid(format!(
                "the index {name} cannot be kept, since each read of {view} computes its last step: see EXPLAIN VIEW"
            )));
        }
        let find = |wanted: &String| {
            let found = columns.iter().position(|column| column.label == *wanted);
            found.ok_or_else(|| {
                Error::invalid(format!("the index {name} needs a column {wanted:?}, and {view} has none"))
            })
        };
        self.indexed(plan, &index.columns.iter().map(find).collect::<Result<Vec<_>>>()?, name)
    }

    /// Leaves the view's own order above the index.
    fn indexed(&mut self, plan: &LogicalPlan, leading: &[usize], name: &str) -> Result<LogicalPlan> {
        let below = match plan {
            LogicalPlan::Sort(_) => Some(leading.to_vec()),
            LogicalPlan::Projection(projection)
                if matches!(*projection.input, LogicalPlan::Sort(_) | LogicalPlan::Limit(_)) =>
            {
                let source = |&index: &usize| {
                    projection
                        .input
                        .schema()
                        .maybe_index_of_column(projection.expr[index].clone().unalias().try_as_col()?)
                };
                leading.iter().map(source).collect()
            }
            _ => None,
        };
        let Some(below) = below else { return self.rows(plan, leading, Some(name)) };
        Ok(plan.clone().map_children(|input| Ok(Transformed::yes(self.indexed(&input, &below, name)?)))?.data)
    }

    /// Keeps the rows of a live plan, as its result or as an index.
    fn rows(&mut self, plan: &LogicalPlan, leading: &[usize], index: Option<&str>) -> Result<LogicalPlan> {
        let width = plan.schema().fields().len();
        let stored = leading.iter().copied().chain(0..width).unique().collect_vec();
        let input = self.input(plan)?.select(&stored);
        let columns = names::listed(stored.iter().map(|&column| plan.schema().field(column).name()));
        let holds = match index {
            Some(index) => format!("the index {index}: every row, by ({columns})"),
            None => format!("every row of ({columns})"),
        };
        let part = self.multiset(&input, &[], holds, "follows the rows that arrive or change")?;
        let indexes = (0..width).sorted_by_key(|&index| stored[index]).collect_vec();
        match index {
            Some(_) => self.parts[part].role = Role::Index,
            None => self.mark_result(part, plan, &indexes, true),
        }
        let rows = named(self.scan(part, input.types, index)?, plan.schema(), indexes)?;
        Ok(match plan {
            LogicalPlan::Limit(limit) if let LogicalPlan::Sort(sort) = &*limit.input => {
                LogicalPlan::Sort(Sort { input: Arc::new(rows), ..sort.clone() })
            }
            _ => rows,
        })
    }

    /// Keeps the rows of any query as a batch run computed them, numbered so as to keep their order.
    pub(super) fn stored_result(&mut self, plan: &LogicalPlan) -> Result<LogicalPlan> {
        let input = Input::nothing([vec![DataType::Int64], types(plan.schema())].concat());
        let indexes = (1..input.types.len()).collect_vec();
        let cost = "none between runs; a full run scans all history";
        let part = self.multiset(&input, &[], "the query's rows".into(), cost)?;
        self.mark_result(part, plan, &indexes, false);
        let mut rows = self.scan(part, input.types, None)?;
        if plan.exists(|plan| Ok(matches!(plan, LogicalPlan::Sort(_))))? {
            rows = rows.sort([col("c0").sort(true, false)])?;
        }
        named(rows, plan.schema(), indexes)
    }

    /// The finished rows of `part` have the columns of `plan` at `indexes`.
    fn mark_result(&mut self, part: usize, plan: &LogicalPlan, indexes: &[usize], is_repeatable: bool) {
        let width = indexes.iter().max().map_or(0, |last| last + 1);
        let (mut names, mut approximate) = (vec![String::new(); width], vec![false; width]);
        for (&index, name, is_approximate) in
            itertools::izip!(indexes, names::of_columns(plan), approximate_columns(plan))
        {
            (names[index], approximate[index]) = (name, is_approximate);
        }
        let has_sketch = |input: &&LogicalPlan| {
            input.exists(|step| Ok(approximate_columns(step).contains(&true))).unwrap_or(true)
        };
        let has_approximate_rows = plan.inputs().iter().any(has_sketch);
        self.parts[part].role =
            Role::Result(ResultColumns { names, approximate, has_approximate_rows, is_repeatable });
    }

    fn scan(&self, part: usize, types: Vec<DataType>, index: Option<&str>) -> Result<LogicalPlanBuilder> {
        let source =
            Source { table: Table::Part { view: self.view.id, part }, schema: nullable_schema(types) };
        let name = index.map_or_else(|| format!("part {part}"), |index| format!("index {index}"));
        Ok(plan::scan(TableReference::bare(name), source)?)
    }
}

/// Gives the columns at `indexes` the names of `schema`.
fn named(rows: LogicalPlanBuilder, schema: &DFSchema, indexes: Vec<usize>) -> Result<LogicalPlan> {
    let stored = rows.schema().columns();
    let columns = schema.iter().zip(indexes).map(|((relation, field), index)| {
        Expr::from(stored[index].clone()).alias_qualified(relation.cloned(), field.name())
    });
    Ok(rows.project(columns.collect_vec())?.build()?)
}
