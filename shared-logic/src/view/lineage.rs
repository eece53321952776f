//! Tracing a condition on a view's columns down to the parts that take events, for `DELETE FROM view`.
//!
//! ```text
//! SELECT lower(name) AS who, sum(v) FROM payments GROUP BY 1         payments has a unique key
//!
//! who = 'ada'  ►  part 1, groups: key 0 = 'ada'  ►  Current  ►  part 0, by id: lower(column 3) = 'ada'
//! ```
//!
//! A condition passes any step that keeps the values which it tests. It stops at an aggregate's value, and at a test of
//! both sides of a join.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{Column, Literal};
use datafusion::physical_expr::utils::collect_columns;
use itertools::Itertools;

use super::CompiledView;
use crate::catalog::{Catalog, View};
use crate::meaning::{Parameters, Resolved, Zone, compile};
use crate::operators::pipeline::{Origin, Step};
use crate::plan::{Source, Table};
use crate::sql::Planner;
use crate::{Environment, Error, Result, statement};

type Test = Arc<dyn PhysicalExpr>;

/// For some parts, tests over their entries. An entry goes if it passes any.
pub type Tests = BTreeMap<usize, Vec<Test>>;

impl CompiledView {
    /// The entries of its [intakes](super::Intake) that stand behind those of its rows that meet `condition`.
    pub fn trace(&self, environment: &Environment, catalog: &Catalog, condition: &str) -> Result<Tests> {
        let name = &self.view.name;
        let query = statement::parse_query(&format!("SELECT ({condition}\n) IS TRUE FROM \"{name}\""))?;
        let mut tests = Tests::new();
        for finish in [&self.finish].into_iter().chain(&self.indexes) {
            let served = |view: &View| match view.id == self.view.id {
                true => Ok(Resolved { keeps_arrival: false, ..finish.clone() }),
                false => Err(Error::invalid("the condition of a DELETE cannot read another view")),
            };
            let planner = Planner::serving(environment, catalog, &served);
            let plan =
                planner.query(&query, Parameters::Refused, Zone::UTC).map_err(|error| error.at(None))?.plan;
            self.descend(&plan, Expr::from(plan.schema().qualified_field(0)), &mut tests)?;
        }
        tests.retain(|part, _| self.intakes.iter().any(|intake| intake.part == *part));
        if tests.is_empty() {
            return Err(Error::invalid(format!(
                "the expired history of {name} is not kept by what this condition tests: test the view's keys alone, \
                 and those of one stream. EXPLAIN VIEW says where the history is"
            )));
        }
        Ok(tests)
    }

    /// Takes a test over the columns of a step of the finish to the parts that it reads.
    #[recursive::recursive]
    fn descend(&self, plan: &LogicalPlan, test: Expr, tests: &mut Tests) -> Result<()> {
        if test.is_volatile() {
            return Err(Error::invalid("a DELETE must say which rows it removes, so it cannot be random"));
        }
        let mut through =
            |input: &LogicalPlan, values: &[Expr]| match substituted(&test, plan.schema(), values) {
                Some(test) => self.descend(input, test, tests),
                None => Ok(()),
            };
        let own = |input: &LogicalPlan| input.schema().columns().into_iter().map(Expr::from).collect_vec();
        match plan {
            LogicalPlan::Projection(projection) => through(&projection.input, &projection.expr),
            LogicalPlan::Union(union) => {
                union.inputs.iter().try_for_each(|input| through(input, &own(input)))
            }
            LogicalPlan::Aggregate(groups) if matches!(groups.group_expr[..], [Expr::GroupingSet(_)]) => {
                Ok(())
            }
            LogicalPlan::Aggregate(groups) => through(&groups.input, &groups.group_expr),
            LogicalPlan::TableScan(scan) => match Source::of(scan).map(|source| &source.table) {
                Some(&Table::Part { part, .. }) => self.reach(part, compile(&test, plan.schema())?, tests),
                _ => Ok(()),
            },
            LogicalPlan::Unnest(_) => Ok(()),
            _ => {
                let columns = test.column_refs();
                let has_all =
                    |input: &&LogicalPlan| columns.iter().all(|name| input.schema().has_column(name));
                let mut inputs = plan.inputs().into_iter().filter(has_all);
                inputs.try_for_each(|input| self.descend(input, test.clone(), tests))
            }
        }
    }

    /// Notes a test over the rows of a part, and takes it to the parts that those came from.
    #[recursive::recursive]
    fn reach(&self, part: usize, test: Test, tests: &mut Tests) -> Result<()> {
        let known = tests.get(&part).is_some_and(|known| known.contains(&test));
        if known || !lies_within(&test, 0..self.parts[part].merger.row_columns()) {
            return Ok(());
        }
        tests.entry(part).or_default().push(test.clone());
        for (origin, steps) in &self.parts[part].routes {
            let &Origin::Operator(node) = origin else { continue };
            let node = &self.nodes[node];
            for test in steps.iter().rev().fold(vec![test.clone()], |tests, step| before(step, tests)) {
                // An operator's row is that of its first part, and then that of its second.
                let mut start = 0;
                for &input in &node.inputs {
                    let columns = start..start + self.parts[input].merger.row_columns();
                    start = columns.end;
                    if !lies_within(&test, columns.clone()) {
                        continue;
                    }
                    let shifted =
                        |index: usize| Some(Arc::new(Column::new("c", index - columns.start)) as Test);
                    let Some(test) = replaced(&test, shifted) else { continue };
                    let is_on_key = lies_within(&test, 0..node.operator.shared_key());
                    for &side in node.inputs.iter().filter(|&&side| side == input || is_on_key) {
                        self.reach(side, test.clone(), tests)?;
                    }
                }
            }
        }
        Ok(())
    }
}

/// `test` with the values that the leading columns of `schema` are made of. `None` if it tests another.
fn substituted(test: &Expr, schema: &DFSchema, values: &[Expr]) -> Option<Expr> {
    let value = |name| Some(values.get(schema.maybe_index_of_column(name)?)?.clone().unalias());
    let values: Vec<_> =
        test.column_refs().into_iter().map(|name| Some((name, value(name)?))).collect::<Option<_>>()?;
    let test = test.clone().transform_up(|part| {
        let value = values.iter().find(|(name, _)| part.try_as_col() == Some(name));
        Ok(value.map_or(Transformed::no(part), |(_, value)| Transformed::yes(value.clone())))
    });
    test.ok().map(|test| test.data)
}

/// The same tests over the rows before a step.
fn before(step: &Step, tests: Vec<Test>) -> Vec<Test> {
    match step {
        Step::Filter(_) => tests,
        Step::Project(lists, _) => {
            // A NULL that pads an outer join or a grouping set says nothing about the row that it was made for.
            let is_padding =
                |value: &&Test| value.downcast_ref::<Literal>().is_some_and(|it| it.value().is_null());
            let through = |(list, test): (&Vec<Test>, &Test)| {
                replaced(test, |index| list.get(index).filter(|value| !is_padding(value)).cloned())
            };
            lists.iter().cartesian_product(&tests).filter_map(through).collect()
        }
        Step::Pick(_) | Step::Unnest(_) => Vec::new(),
    }
}

fn replaced(test: &Test, value: impl Fn(usize) -> Option<Test>) -> Option<Test> {
    let mut is_whole = true;
    let test = test.clone().transform_up(|part| {
        let Some(column) = part.downcast_ref::<Column>() else { return Ok(Transformed::no(part)) };
        let value = value(column.index());
        is_whole &= value.is_some();
        Ok(value.map_or(Transformed::no(part), Transformed::yes))
    });
    test.ok().filter(|_| is_whole).map(|test| test.data)
}

fn lies_within(test: &Test, columns: std::ops::Range<usize>) -> bool {
    collect_columns(test).iter().all(|column| columns.contains(&column.index()))
}
