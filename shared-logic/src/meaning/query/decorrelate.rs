//! Runs a correlated subquery once for all the outer rows.
//!
//! The distinct outer values that it reads are its domain. The domain is joined in at the subquery's leaves, and each
//! step above works within one value of it: a group has it as a further key, and `LIMIT` counts rows for each.
//! This is the method of Neumann and Kemper, "Unnesting Arbitrary Queries" (2015).

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, JoinType};
use datafusion::logical_expr::{
    Expr, ExprSchemable, FetchType, Limit, LogicalPlan, LogicalPlanBuilder, SkipType, Union, Window, ident,
    lit, when,
};
use itertools::Itertools;

use super::relation::{
    aggregate, columns_of, filter, has, is_sortable, join, project, replace, sort, useful,
};
use super::scope::Scope;
use crate::Result;
use crate::meaning::{Type, Typed, count_nodes, logic, refuse};

/// An outer column as a subquery names it, and its value over the outer rows.
pub(super) type Binding = (Column, Expr);

pub(super) fn outer_columns(plan: &LogicalPlan) -> Vec<Column> {
    let mut columns = Vec::new();
    let _ = plan.apply(|step| {
        step.apply_expressions(|expr| {
            expr.apply(|part| {
                if let Expr::OuterReferenceColumn(_, column) = part {
                    columns.push(column.clone());
                }
                Ok(TreeNodeRecursion::Continue)
            })
        })
    });
    columns.into_iter().unique().collect()
}

fn depends(plan: &LogicalPlan, bindings: &[Binding]) -> bool {
    outer_columns(plan).iter().any(|column| bindings.iter().any(|(name, _)| name == column))
}

fn bound(expr: &Expr, bindings: &[Binding]) -> Result<Expr> {
    let mut expr = expr.clone();
    replace(&mut expr, |part| {
        let Expr::OuterReferenceColumn(_, column) = part else { return Ok(None) };
        Ok(bindings.iter().find(|(name, _)| name == column).map(|(_, value)| value.clone()))
    })?;
    Ok(expr)
}

impl Scope<'_> {
    /// A plan that is to run twice, made to give the same rows each time.
    pub fn repeatable(&self, plan: LogicalPlan) -> Result<LogicalPlan> {
        self.context.spend(10 * count_nodes(&plan))?;
        let settled = plan.transform_up(|step| {
            if step.expressions().iter().any(Expr::is_volatile) {
                let message = "rows with random() or uuid() cannot be read twice, as a correlated subquery or a second use of WITH would";
                return Err(crate::Error::invalid(message).into());
            }
            let LogicalPlan::Limit(limit) = step else { return Ok(Transformed::no(step)) };
            let (keys, input) = match Arc::unwrap_or_clone(limit.input) {
                LogicalPlan::Sort(sorted) => (sorted.expr, Arc::unwrap_or_clone(sorted.input)),
                input => (Vec::new(), input),
            };
            let columns = input.schema().iter().filter(|(_, field)| is_sortable(field.data_type()));
            let keys = useful(keys.into_iter().chain(columns.map(|column| Expr::from(column).sort(true, false))));
            Ok(Transformed::yes(LogicalPlan::Limit(Limit { input: Arc::new(sort(input, keys)), ..limit })))
        });
        Ok(settled?.data)
    }

    /// A subquery that only filters by outer values, as rows that do not depend on them and a condition for the join.
    pub fn pull_up(
        &self,
        mut plan: &LogicalPlan,
        bindings: &[Binding],
    ) -> Result<Option<(LogicalPlan, Expr)>> {
        let mut conditions = Vec::<Expr>::new();
        while depends(plan, bindings) {
            plan = match plan {
                LogicalPlan::Filter(step) => {
                    conditions.insert(0, bound(&step.predicate, bindings)?);
                    &step.input
                }
                LogicalPlan::Projection(step) => {
                    let values: HashMap<_, _> = columns_of(plan).into_iter().zip(&step.expr).collect();
                    for condition in &mut conditions {
                        replace(condition, |part| {
                            values
                                .get(part)
                                .map(|value| bound(&(*value).clone().unalias(), bindings))
                                .transpose()
                        })?;
                        self.context.spend(count_nodes(condition))?;
                    }
                    &step.input
                }
                _ => return Ok(None),
            };
        }
        let condition =
            logic::all(conditions.into_iter().map(|condition| Typed::new(condition, Type::BOOLEAN)));
        Ok(Some((plan.clone(), condition.expr)))
    }

    /// Frees the right side of a join from the columns of the left, and gives what the join must then ask.
    pub fn tie_lateral(
        &self,
        left: &mut LogicalPlan,
        kind: JoinType,
        right: &mut LogicalPlan,
    ) -> Result<Option<Typed>> {
        let read = outer_columns(right).into_iter().filter(|column| left.schema().has_column(column));
        let bindings = read.map(|column| (column.clone(), Expr::Column(column))).collect_vec();
        if !bindings.is_empty()
            && !matches!(kind, JoinType::Inner | JoinType::Left | JoinType::LeftSemi | JoinType::LeftAnti)
        {
            refuse!("the right side of a RIGHT or FULL join cannot read the left side");
        }
        Ok(self.tie(left, right, &bindings)?.map(|on| Typed::new(on, Type::BOOLEAN)))
    }

    /// Makes `inner` give its rows for all of `outer`'s values, and gives the condition that matches them up.
    pub fn tie(
        &self,
        outer: &mut LogicalPlan,
        inner: &mut LogicalPlan,
        bindings: &[Binding],
    ) -> Result<Option<Expr>> {
        if bindings.is_empty() {
            return Ok(None);
        }
        *outer = self.repeatable(std::mem::take(outer))?;
        let values = bindings
            .iter()
            .map(|(_, value)| Ok(Typed::new(value.clone(), Type::plain(value.get_type(outer.schema())?))));
        let key = logic::row_key(values.collect::<Result<_>>()?);
        let key = self.extend(outer, "outer", key.expr)?;
        let values =
            [key.clone()].into_iter().chain(bindings.iter().map(|(_, value)| value.clone())).collect();
        let (plan, columns) = Domain { scope: self, outer, values, bindings }.push(inner)?;
        *inner = plan;
        Ok(Some(key.eq(columns[0].clone())))
    }
}

struct Domain<'a> {
    scope: &'a Scope<'a>,
    outer: &'a LogicalPlan,
    /// A key that is never NULL, and then the value of each binding.
    values: Vec<Expr>,
    bindings: &'a [Binding],
}

/// A plan, and its columns that hold the domain.
type Pushed = (LogicalPlan, Vec<Expr>);

impl Domain<'_> {
    fn rows(&self) -> Result<Pushed> {
        self.scope.context.spend(10 * count_nodes(self.outer))?;
        let keys = self.values.iter().map(|value| value.clone().alias(self.scope.resolver.fresh("outer")));
        let plan = aggregate(self.outer.clone(), keys.collect(), Vec::new())?;
        let columns = columns_of(&plan);
        Ok((plan, columns))
    }

    fn bind<'e>(&self, exprs: impl IntoIterator<Item = &'e Expr>, columns: &[Expr]) -> Result<Vec<Expr>> {
        let bindings = self
            .bindings
            .iter()
            .zip(&columns[1..])
            .map(|((name, _), column)| (name.clone(), column.clone()))
            .collect_vec();
        exprs.into_iter().map(|expr| bound(expr, &bindings)).collect()
    }

    #[recursive::recursive]
    fn push(&self, plan: &LogicalPlan) -> Result<Pushed> {
        if !depends(plan, self.bindings) {
            let (domain, columns) = self.rows()?;
            let is_one_row = matches!(plan, LogicalPlan::EmptyRelation(row) if row.produce_one_row);
            return Ok((
                if is_one_row { domain } else { join(domain, JoinType::Inner, plan.clone(), None)? },
                columns,
            ));
        }
        let (input, columns) = match plan {
            LogicalPlan::Join(step) => return self.join(step),
            LogicalPlan::Union(step) => return self.union(step),
            LogicalPlan::Limit(step) => return self.limit(step),
            LogicalPlan::Extension(_) => refuse!("an ASOF JOIN cannot read the columns of a query around it"),
            _ if let [input] = plan.inputs()[..] => self.push(input)?,
            _ => refuse!("a recursive query cannot read the columns of a query around it"),
        };
        let plan = match plan {
            LogicalPlan::Projection(step) => {
                project(input, [self.bind(&step.expr, &columns)?, columns.clone()].concat())?
            }
            LogicalPlan::Filter(step) => filter(input, self.bind([&step.predicate], &columns)?.remove(0))?,
            LogicalPlan::Aggregate(step) => return self.aggregate(step, (input, columns)),
            LogicalPlan::Window(step) => {
                let within = |call: Expr| {
                    call.transform_up(|part| match part {
                        Expr::WindowFunction(mut call) => {
                            call.params.partition_by.insert(0, columns[0].clone());
                            Ok(Transformed::yes(Expr::WindowFunction(call)))
                        }
                        _ => Ok(Transformed::no(part)),
                    })
                };
                let calls = self
                    .bind(&step.window_expr, &columns)?
                    .into_iter()
                    .map(|call| within(call).map(|call| call.data));
                LogicalPlan::Window(Window::try_new(calls.try_collect()?, Arc::new(input))?)
            }
            LogicalPlan::Unnest(step) => LogicalPlanBuilder::from(input)
                .unnest_columns_with_options(step.exec_columns.clone(), step.options.clone())?
                .build()?,
            _ => refuse!("this subquery cannot read the columns of the query around it"),
        };
        Ok((plan, columns))
    }

    fn aggregate(
        &self,
        step: &datafusion::logical_expr::Aggregate,
        (input, columns): Pushed,
    ) -> Result<Pushed> {
        if matches!(step.group_expr[..], [Expr::GroupingSet(_)]) {
            refuse!(
                "a subquery with ROLLUP, CUBE or GROUPING SETS cannot read the columns of the query around it"
            );
        }
        let calls = self.bind(&step.aggr_expr, &columns)?;
        if !step.group_expr.is_empty() {
            return Ok((
                aggregate(input, [self.bind(&step.group_expr, &columns)?, columns.clone()].concat(), calls)?,
                columns,
            ));
        }
        // A grand total has its row even where it has no input, and then its counts are 0.
        let is_count = |part: &Expr| matches!(part, Expr::AggregateFunction(call) if matches!(call.func.name(), "count" | "approx_distinct"));
        let (mut totals, mut renamed) = (Vec::new(), Vec::new());
        for call in calls {
            let (name, own) = (call.qualified_name().1, self.scope.resolver.fresh("total"));
            let zero = datafusion::common::ScalarValue::new_zero(&call.get_type(input.schema())?);
            totals.push(match has(&call, is_count) {
                true => when(ident(&own).is_null(), lit(zero?)).otherwise(ident(&own))?.alias(name),
                false => ident(&own).alias(name),
            });
            renamed.push(call.unalias().alias(own));
        }
        let (domain, all) = self.rows()?;
        let groups = aggregate(input, vec![columns[0].clone()], renamed)?;
        let plan = join(domain, JoinType::Left, groups, Some(all[0].clone().eq(columns[0].clone())))?;
        Ok((project(plan, [totals, all.clone()].concat())?, all))
    }

    fn limit(&self, step: &Limit) -> Result<Pushed> {
        let (keys, input) = match &*step.input {
            LogicalPlan::Sort(sorted) => (sorted.expr.clone(), &*sorted.input),
            input => (Vec::new(), input),
        };
        let (SkipType::Literal(skip), FetchType::Literal(fetch)) =
            (step.get_skip_type()?, step.get_fetch_type()?)
        else {
            refuse!("LIMIT and OFFSET must be constants");
        };
        let (mut plan, columns) = self.push(input)?;
        let number = self.scope.number_rows(&mut plan, "row_number", vec![columns[0].clone()], keys)?;
        let last = fetch.map_or(u64::MAX, |fetch| (skip + fetch) as u64);
        Ok((filter(plan, number.clone().gt(lit(skip as u64)).and(number.lt_eq(lit(last))))?, columns))
    }

    fn join(&self, step: &datafusion::logical_expr::Join) -> Result<Pushed> {
        use JoinType::*;
        let (needs_left, needs_right) =
            (depends(&step.left, self.bindings), depends(&step.right, self.bindings));
        let (pushes_left, pushes_right) = match step.join_type {
            Inner => (needs_left || !needs_right, needs_right),
            Left | LeftSemi | LeftAnti => (true, needs_right),
            Right | RightSemi | RightAnti => (needs_left, true),
            _ => refuse!("a FULL JOIN in a subquery cannot read the columns of the query around it"),
        };
        let side = |plan: &LogicalPlan, pushes: bool| {
            if pushes { self.push(plan) } else { Ok((plan.clone(), Vec::new())) }
        };
        let ((left, of_left), (right, of_right)) =
            (side(&step.left, pushes_left)?, side(&step.right, pushes_right)?);
        let same = of_left.first().zip(of_right.first()).map(|(a, b)| a.clone().eq(b.clone()));
        let columns = if pushes_left && !matches!(step.join_type, Right | RightSemi | RightAnti) {
            of_left
        } else {
            of_right
        };
        let on = same.into_iter().chain(self.bind(&step.filter, &columns)?).reduce(Expr::and);
        Ok((join(left, step.join_type, right, on)?, columns))
    }

    fn union(&self, step: &Union) -> Result<Pushed> {
        let names = self.values.iter().map(|_| self.scope.resolver.fresh("outer")).collect_vec();
        let inputs = step.inputs.iter().map(|input| {
            let (plan, columns) = self.push(input)?;
            let domain = columns.into_iter().zip(&names).map(|(column, name)| column.alias(name));
            project(plan, columns_of(input).into_iter().chain(domain)).map(Arc::new)
        });
        let plan = LogicalPlan::Union(Union::try_new_with_loose_types(inputs.try_collect()?)?);
        Ok((plan, names.into_iter().map(ident).collect()))
    }
}
