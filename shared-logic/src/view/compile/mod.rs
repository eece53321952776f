//! Splitting a logical plan into input, state and finish.
//!
//! The plan is walked from the top. An aggregate on row-wise input becomes a part of groups, and any other
//! row-wise subplan a part of rows. Whatever stands above those parts is the finish stage.

mod aggregate;
mod bounds;
mod input;
mod join;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, TableReference};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, col};
use input::{Input, is_row_wise};

use super::explain::Explanation;
use super::update::Derived;
use super::{CompiledView, Part, ResultColumns, approximate_columns};
use crate::catalog::{Mode, StreamId, View, ViewId};
use crate::meaning::Resolved;
use crate::sql::{self, Definition, Source, Table};
use crate::state::{Bag, Keeper, LAYOUT_VERSION, nullable_schema};
use crate::{Environment, Error, Result};

pub(super) fn compile(
    environment: &Environment,
    definition: Definition,
    view: &Arc<View>,
) -> Result<CompiledView> {
    let advice = "a materialized view must not depend on when it is computed. \
        Keep the event time in the view, and use this function in the query or in a plain CREATE VIEW";
    sql::require_stable(definition.unstable, advice)?;
    let Resolved { plan, columns, keeps_arrival } = definition.resolved;
    let mut compiler =
        Compiler { view: view.id, parts: Vec::new(), derived: Vec::new(), inputs: BTreeMap::new() };
    plan.apply(|plan| {
        if let LogicalPlan::TableScan(scan) = plan
            && let Some(Table::Events(stream) | Table::Current(stream)) = Source::of(scan).map(|s| &s.table)
        {
            compiler.inputs.entry(stream.id).or_default();
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    let (plan, plain) = match view.mode {
        Some(Mode::Batch) => (compiler.stored_result(&plan)?, Some(plan)),
        _ => (compiler.split(environment.optimize_view(plan)?)?, None),
    };
    let finish = Resolved { plan, columns, keeps_arrival: keeps_arrival && plain.is_none() };
    let Compiler { parts, derived, inputs, .. } = compiler;
    let mut described = format!("{LAYOUT_VERSION} {:?}", definition.versions);
    for Part { keeper, explanation, .. } in &parts {
        described += &format!("; {} as {:?}", explanation.holds, keeper.layout().schema);
    }
    let fingerprint = twox_hash::XxHash3_64::oneshot(described.as_bytes());
    Ok(CompiledView { view: view.clone(), parts, finish, plain, inputs, fingerprint, derived })
}

struct Compiler {
    view: ViewId,
    parts: Vec<Part>,
    derived: Vec<Derived>,
    inputs: BTreeMap<StreamId, BTreeSet<String>>,
}

impl Compiler {
    fn split(&mut self, plan: LogicalPlan) -> Result<LogicalPlan> {
        let split = plan.transform_down(|plan| {
            let state = match &plan {
                LogicalPlan::Aggregate(aggregate) if is_row_wise(&aggregate.input) => {
                    self.groups(aggregate, &plan)?
                }
                _ if is_row_wise(&plan) => self.rows(&plan)?,
                _ => return Ok(Transformed::no(plan)),
            };
            Ok(Transformed::new(state, true, TreeNodeRecursion::Jump))
        })?;
        Ok(split.data)
    }

    /// Keeps the rows of a row-wise plan.
    fn rows(&mut self, plan: &LogicalPlan) -> Result<LogicalPlan> {
        let input = self.input(plan)?;
        let holds = format!("every row of ({})", names(plan.schema()));
        let part = self.bag(input, holds, "follows the rows that arrive or change")?;
        self.read(part, types(plan.schema()), plan, (0..plan.schema().fields().len()).collect())
    }

    /// Keeps the rows of any query as a batch run computed them, numbered so as to keep their order.
    fn stored_result(&mut self, plan: &LogicalPlan) -> Result<LogicalPlan> {
        let stored = [vec![DataType::Int64], types(plan.schema())].concat();
        let places: Vec<usize> = (1..stored.len()).collect();
        let input = Input { feeds: Vec::new(), types: stored.clone(), retracts: false };
        let part =
            self.bag(input, "the query's rows".into(), "none between runs; a full run scans all history")?;
        let mut rows = self.scan(part, stored, plan, &places)?;
        if plan.exists(|plan| Ok(matches!(plan, LogicalPlan::Sort(_))))? {
            rows = rows.sort([col("c0").sort(true, false)])?;
        }
        named(rows, plan.schema(), places)
    }

    fn add(&mut self, keeper: Arc<dyn Keeper>, input: Input, holds: String, cost: &str) -> usize {
        let explanation = Explanation { holds, cost: cost.into() };
        let (feeds, support) = (input.feeds, Vec::new());
        self.parts.push(Part { keeper, result: None, feeds, support, explanation, summary: None });
        self.parts.len() - 1
    }

    fn bag(&mut self, input: Input, holds: String, cost: &str) -> Result<usize> {
        let bag = Bag::new(input.types.clone()).map_err(|error| unstorable(&holds, error))?;
        Ok(self.add(Arc::new(bag), input, holds, cost))
    }

    /// Marks `part` as a result and scans it. Its finished rows have `types`, with `plan`'s columns at `places`.
    fn scan(
        &mut self,
        part: usize,
        types: Vec<DataType>,
        plan: &LogicalPlan,
        places: &[usize],
    ) -> Result<LogicalPlanBuilder> {
        let (mut names, mut approximate) = (vec![String::new(); types.len()], vec![false; types.len()]);
        for (&place, name, is_approximate) in
            itertools::izip!(places, column_names(plan), approximate_columns(plan))
        {
            (names[place], approximate[place]) = (name, is_approximate);
        }
        let schema = nullable_schema(types);
        self.parts[part].result = Some(ResultColumns { schema: schema.clone(), names, approximate });
        let source = Source { table: Table::Part { view: self.view, part }, schema };
        Ok(sql::scan(TableReference::bare(format!("part {part}")), source)?)
    }

    /// The plan that reads `part` in place of `plan`.
    fn read(
        &mut self,
        part: usize,
        types: Vec<DataType>,
        plan: &LogicalPlan,
        places: Vec<usize>,
    ) -> Result<LogicalPlan> {
        named(self.scan(part, types, plan, &places)?, plan.schema(), places)
    }
}

/// Gives the columns at `places` the names of `schema`.
fn named(
    rows: LogicalPlanBuilder,
    schema: &DFSchema,
    places: impl IntoIterator<Item = usize>,
) -> Result<LogicalPlan> {
    let stored = rows.schema().columns();
    let columns = schema.iter().zip(places).map(|((relation, field), place)| {
        Expr::from(stored[place].clone()).alias_qualified(relation.cloned(), field.name())
    });
    Ok(rows.project(columns.collect::<Vec<_>>())?.build()?)
}

fn types(schema: &DFSchema) -> Vec<DataType> {
    schema.fields().iter().map(|field| field.data_type().clone()).collect()
}

fn names(schema: &DFSchema) -> String {
    schema.fields().iter().map(|field| readable(field.name())).collect::<Vec<_>>().join(", ")
}

/// What a drift report calls the columns of a plan: `item`, or `sum(sales.units)`.
fn column_names(plan: &LogicalPlan) -> Vec<String> {
    let mut names: Vec<_> = plan.schema().fields().iter().map(|field| readable(field.name())).collect();
    if let LogicalPlan::Aggregate(aggregate) = plan {
        names.truncate(names.len() - aggregate.aggr_expr.len());
        names.extend(aggregate.aggr_expr.iter().map(written));
    }
    for place in 1..names.len() {
        if names[..place].contains(&names[place]) {
            names[place] = format!("{} ({})", names[place], place + 1);
        }
    }
    names
}

fn written(expr: &Expr) -> String {
    readable(expr.clone().unalias().schema_name()).replace("count(Int64(1))", "count(*)")
}

/// Text from a plan, without the numbers that keep its columns apart: `sum#3` is `sum`.
fn readable(text: impl ToString) -> String {
    let text = text.to_string();
    let mut parts = text.split('#');
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |text, part| match part.trim_start_matches(|c: char| c.is_ascii_digit()) {
        rest if rest.len() < part.len() => text + rest,
        _ => text + "#" + part,
    })
}

fn unstorable(what: &str, error: Error) -> Error {
    Error::invalid(format!(
        "the view cannot keep {what}: {error}. Cast such a value to TEXT, or read JSON with ->>"
    ))
}
