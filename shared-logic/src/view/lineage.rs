//! Tracing a condition on a view's columns down to the parts that take events, for `DELETE FROM view`.
//!
//! ```text
//! SELECT lower(name) AS who, sum(v) FROM payments GROUP BY 1         payments has a unique key
//!
//! who = 'ada'  ►  part 1, groups: key 0 = 'ada'  ►  Current  ►  part 0, by id: lower(column 3) = 'ada'
//! ```
//!
//! A condition passes any step that keeps the values which it tests, and takes up the filters on its way. It stops at an
//! aggregate's value, at a test of both sides of a join, and at the side that an outer join pads with NULLs.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{CaseExpr, Column, Literal, lit};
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

/// A condition on its way down.
#[derive(Clone)]
struct Traced {
    test: Test,
    /// What rows must also meet to get to the place that it came from, the last step first.
    filters: Vec<Test>,
    /// Whether it asks for a constant of one branch of a union, so that only the filters tell that branch's rows.
    picks_branch: bool,
}

/// The parts that a condition has reached.
#[derive(Default)]
struct Reached {
    parts: BTreeMap<usize, Vec<Traced>>,
    /// Whether it came to a place where it would remove too much or too little.
    is_lost: bool,
}

impl CompiledView {
    /// The entries of its [intakes](super::Intake) that stand behind those of its rows that meet `condition`.
    pub fn trace(&self, environment: &Environment, catalog: &Catalog, condition: &str) -> Result<Tests> {
        if let Some(tests) = self.try_trace(environment, catalog, condition)? {
            return Ok(tests);
        }
        let is_traced = |name: &String| {
            matches!(self.try_trace(environment, catalog, &format!("{name} IS NULL")), Ok(Some(_)))
        };
        let names = self.finish.columns.iter().map(|column| statement::quote(&column.label));
        let advice = match names.filter(is_traced).join(", ") {
            names if names.is_empty() => "it has no keys to test, so it can only go as a whole".into(),
            names => format!("test only the keys of one stream, among {names}"),
        };
        Err(Error::invalid(format!(
            "the expired history of {} is not kept by what this condition tests: {advice}",
            self.view.name
        )))
    }

    fn try_trace(
        &self,
        environment: &Environment,
        catalog: &Catalog,
        condition: &str,
    ) -> Result<Option<Tests>> {
        let name = &self.view.name;
        let query = statement::parse_query(&format!("SELECT ({condition}\n) IS TRUE FROM \"{name}\""))?;
        let mut reached = Reached::default();
        for finish in [&self.finish].into_iter().chain(&self.indexes) {
            let served = |view: &View| match view.id == self.view.id {
                true => Ok(Resolved { keeps_arrival: false, ..finish.clone() }),
                false => Err(Error::invalid("the condition of a DELETE cannot read another view")),
            };
            let planner = Planner::serving(environment, catalog, &served);
            let plan =
                planner.query(&query, Parameters::Refused, Zone::UTC).map_err(|error| error.at(None))?.plan;
            self.descend(&plan, Expr::from(plan.schema().qualified_field(0)), false, &mut reached)?;
        }
        let mut tests = Tests::new();
        for intake in &self.intakes {
            if let Some(traced) = reached.parts.remove(&intake.part) {
                tests.insert(intake.part, traced.into_iter().map(Traced::whole).try_collect()?);
            }
        }
        Ok((!reached.is_lost && !tests.is_empty()).then_some(tests))
    }

    /// Takes a test over the columns of a step of the finish to the parts that it reads.
    #[recursive::recursive]
    fn descend(
        &self,
        plan: &LogicalPlan,
        test: Expr,
        picks_branch: bool,
        reached: &mut Reached,
    ) -> Result<()> {
        if test.is_volatile() {
            return Err(Error::invalid("a DELETE must say which rows it removes, so it cannot be random"));
        }
        let mut through =
            |input: &LogicalPlan, values: &[Expr]| match substituted(&test, plan.schema(), values) {
                Some((test, is_constant)) => self.descend(input, test, picks_branch || is_constant, reached),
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
                Some(&Table::Part { part, .. }) => {
                    let test = compile(&test, plan.schema())?;
                    self.reach(part, &Traced { test, filters: Vec::new(), picks_branch }, reached);
                    Ok(())
                }
                _ => Ok(()),
            },
            LogicalPlan::Unnest(_) => Ok(()),
            _ => {
                let columns = test.column_refs();
                let has_all =
                    |input: &&LogicalPlan| columns.iter().all(|name| input.schema().has_column(name));
                let mut inputs = plan.inputs().into_iter().filter(has_all);
                inputs.try_for_each(|input| self.descend(input, test.clone(), picks_branch, reached))
            }
        }
    }

    /// Notes a test over the rows of a part, and takes it to the parts that those came from.
    #[recursive::recursive]
    fn reach(&self, part: usize, traced: &Traced, reached: &mut Reached) {
        let Some(traced) = traced.within(0..self.parts[part].merger.row_columns()) else { return };
        let known = reached.parts.entry(part).or_default();
        if known.iter().any(|it| (&it.test, &it.filters) == (&traced.test, &traced.filters)) {
            return;
        }
        known.push(traced.clone());
        for (origin, steps) in &self.parts[part].routes {
            let &Origin::Operator(node) = origin else { continue };
            let (node, mut is_padded) = (&self.nodes[node], false);
            let back = |all: Vec<Traced>, step: &Arc<Step>| {
                all.into_iter().flat_map(|it| it.before(step, &mut is_padded)).collect()
            };
            let all = steps.iter().rev().fold(vec![traced.clone()], back);
            reached.is_lost |= node.inputs.len() > 1 && (is_padded || all.iter().any(|it| it.picks_branch));
            for traced in all {
                // An operator's row is that of its first part, and then that of its second.
                let mut start = 0;
                for &input in &node.inputs {
                    let columns = start..start + self.parts[input].merger.row_columns();
                    start = columns.end;
                    let Some(own) = traced.within(columns) else { continue };
                    self.reach(input, &own, reached);
                    if let Some(on_key) = own.within(0..node.operator.shared_key()) {
                        let others = node.inputs.iter().filter(|&&side| side != input);
                        others.for_each(|&side| self.reach(side, &on_key, reached));
                    }
                }
            }
        }
    }
}

impl Traced {
    /// Over other columns, if the test can be put in their terms. Filters that cannot are left behind.
    fn moved(&self, value: impl Fn(usize) -> Option<Test>) -> Option<Self> {
        let filters = self.filters.iter().filter_map(|filter| replaced(filter, &value)).collect_vec();
        let is_exact = !self.picks_branch || filters.len() == self.filters.len();
        Some(Self { test: replaced(&self.test, &value).filter(|_| is_exact)?, filters, ..*self })
    }

    fn within(&self, columns: Range<usize>) -> Option<Self> {
        self.moved(|index| {
            columns.contains(&index).then(|| Arc::new(Column::new("c", index - columns.start)) as Test)
        })
    }

    /// The same over the rows before a step.
    fn before(mut self, step: &Step, is_padded: &mut bool) -> Vec<Self> {
        match step {
            Step::Filter(condition) => {
                self.filters.push(condition.clone());
                vec![self]
            }
            Step::Project(lists, _) => {
                let tested = collect_columns(&self.test);
                let through = |list: &Vec<Test>| {
                    let values = tested.iter().filter_map(|column| list.get(column.index()));
                    let constants = values.filter_map(|value| value.downcast_ref::<Literal>()).collect_vec();
                    // A NULL that pads an outer join or a grouping set says nothing about the row that it was made for.
                    if constants.iter().any(|constant| constant.value().is_null()) {
                        *is_padded |= lists.len() == 1;
                        return None;
                    }
                    let picks_branch = self.picks_branch || !constants.is_empty();
                    Self { picks_branch, ..self.clone() }.moved(|index| list.get(index).cloned())
                };
                lists.iter().filter_map(through).collect()
            }
            Step::Pick(_) | Step::Unnest(_) => Vec::new(),
        }
    }

    /// One test, in which each filter keeps rows from the later ones, as it does in the view.
    fn whole(self) -> Result<Test> {
        let guarded = |test, filter| {
            Ok(Arc::new(CaseExpr::try_new(None, vec![(filter, test)], Some(lit(false)))?) as Test)
        };
        self.filters.into_iter().try_fold(self.test, guarded)
    }
}

/// `test` with the values that the leading columns of `schema` are made of, and whether any is a constant. `None` if it
/// tests another column.
fn substituted(test: &Expr, schema: &DFSchema, values: &[Expr]) -> Option<(Expr, bool)> {
    let value = |name| Some(values.get(schema.maybe_index_of_column(name)?)?.clone().unalias());
    let values: Vec<_> =
        test.column_refs().into_iter().map(|name| Some((name, value(name)?))).collect::<Option<_>>()?;
    let test = test.clone().transform_up(|part| {
        let value = values.iter().find(|(name, _)| part.try_as_col() == Some(name));
        Ok(value.map_or(Transformed::no(part), |(_, value)| Transformed::yes(value.clone())))
    });
    Some((test.ok()?.data, values.iter().any(|(_, value)| value.as_literal().is_some())))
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
