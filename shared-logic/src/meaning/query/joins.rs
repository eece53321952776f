//! `FROM`: its items, and how they are joined.

use datafusion::common::JoinType;
use datafusion::logical_expr::{Expr, Operator};
use datafusion::sql::sqlparser::ast::{self, JoinConstraint, JoinOperator, TableFactor};
use itertools::Itertools;

use super::names::parts;
use super::relation::{Named, Order, Relation, Visibility, has, join};
use super::scope::{Clause, Scope};
use super::subqueries::is_marker;
use super::tables::named;
use super::values::{placed, unsupported};
use crate::meaning::casts::to_common;
use crate::meaning::{Typed, logic, refuse};
use crate::{Error, Result};

impl Scope<'_> {
    pub fn sources(&self, items: &[ast::TableWithJoins]) -> Result<Relation> {
        let Some((first, rest)) = items.split_first() else { return Ok(Relation::one_row()) };
        rest.iter().try_fold(self.join_chain(first, self)?, |left, item| {
            // Without a condition that could tell, `a, b JOIN c` is `(a, b) JOIN c`. That lets `b` be a function of `a`.
            let is_one_sided = |join: &ast::Join| {
                !join.global
                    && matches!(
                        kind_of(join),
                        Ok((JoinType::Inner | JoinType::Left, JoinConstraint::On(_) | JoinConstraint::None))
                    )
            };
            if item.joins.is_empty() || (is_function(&item.relation) && item.joins.iter().all(is_one_sided)) {
                let rows =
                    self.attached(left, JoinType::Inner, &item.relation, &JoinConstraint::None, self)?;
                return item.joins.iter().try_fold(rows, |rows, join| self.joined(rows, join, self));
            }
            let right = self.join_chain(item, &self.over(&left).inside(self.from))?;
            self.pair(left, JoinType::Inner, right, &JoinConstraint::None, false)
        })
    }

    /// `beside` also sees the items to the left, as `LATERAL` does.
    fn join_chain(&self, item: &ast::TableWithJoins, beside: &Scope) -> Result<Relation> {
        item.joins
            .iter()
            .try_fold(self.factor(&item.relation, beside)?, |rows, join| self.joined(rows, join, beside))
    }

    pub fn joined(&self, left: Relation, join: &ast::Join, beside: &Scope) -> Result<Relation> {
        let (kind, constraint) = kind_of(join)?;
        // The tokens of ASOF are read as those of GLOBAL.
        if join.global {
            return self.pair(left, kind, self.factor(&join.relation, self)?, constraint, true);
        }
        self.attached(left, kind, &join.relation, constraint, beside)
    }

    fn attached(
        &self,
        left: Relation,
        kind: JoinType,
        factor: &TableFactor,
        constraint: &JoinConstraint,
        beside: &Scope,
    ) -> Result<Relation> {
        let is_always = match constraint {
            JoinConstraint::On(ast::Expr::Value(value)) => value.value == ast::Value::Boolean(true),
            _ => *constraint == JoinConstraint::None,
        };
        let is_row_wise = match constraint {
            _ if is_always => matches!(kind, JoinType::Inner | JoinType::Left),
            JoinConstraint::On(_) => kind == JoinType::Inner,
            _ => false,
        };
        if is_row_wise
            && let Some(rows) = beside
                .rows_for_each(&left, factor, kind == JoinType::Left)
                .map_err(|error| placed(error, factor))?
        {
            return if let JoinConstraint::On(condition) = constraint {
                self.restrict(rows, condition)
            } else {
                Ok(rows)
            };
        }
        let right = self.factor(factor, &beside.over(&left).inside(self.from))?;
        self.pair(left, kind, right, constraint, false)
    }

    #[recursive::recursive]
    fn factor(&self, factor: &TableFactor, beside: &Scope) -> Result<Relation> {
        let rows = match factor {
            _ if is_function(factor) => beside.table_function(factor),
            TableFactor::Table {
                name,
                alias,
                args: None,
                with_ordinality: false,
                sample: None,
                version: None,
                ..
            } => self.table(name).and_then(|rows| named(rows, parts(name).pop(), alias.as_ref())),
            TableFactor::Derived { lateral, subquery, alias, sample: None } => {
                let rows = if *lateral { beside.query(subquery) } else { self.query(subquery) };
                named(self.close(rows?)?, None, alias.as_ref())
            }
            TableFactor::NestedJoin { table_with_joins, alias } => {
                let rows = self.join_chain(table_with_joins, beside)?;
                if alias.is_some() { named(rows, None, alias.as_ref()) } else { Ok(rows) }
            }
            _ => Err(unsupported(factor)),
        };
        rows.map_err(|error| placed(error, factor))
    }

    fn pair(
        &self,
        mut left: Relation,
        kind: JoinType,
        mut right: Relation,
        constraint: &JoinConstraint,
        is_as_of: bool,
    ) -> Result<Relation> {
        self.context.spend(left.columns.len() + right.columns.len())?;
        let tables = |side: &Relation| {
            side.columns.iter().filter_map(|column| column.table.clone()).unique().collect_vec()
        };
        if let Some(table) = tables(&left).into_iter().chain(tables(&right)).duplicates().next() {
            refuse!("FROM has two tables called \"{table}\": give one another name with AS");
        }
        let shared = match constraint {
            JoinConstraint::Using(names) => names.iter().filter_map(|name| parts(name).pop()).collect(),
            JoinConstraint::Natural => {
                let names = |side: &Relation| {
                    side.columns
                        .iter()
                        .filter(|column| column.is_shown())
                        .map(|column| column.name.clone())
                        .collect_vec()
                };
                let others = names(&right);
                names(&left).into_iter().filter(|name| others.contains(name)).collect()
            }
            _ => Vec::new(),
        };
        let keeps_both = matches!(kind, JoinType::Inner | JoinType::Left | JoinType::Right | JoinType::Full);
        let (mut columns, mut conditions) = (Vec::new(), Vec::new());
        for name in &shared {
            let [a, b] =
                [shared_column(&mut left, name, keeps_both)?, shared_column(&mut right, name, keeps_both)?];
            conditions.push(logic::compare(self.context, Operator::Eq, a.clone(), b.clone())?);
            let (mut both, _) = to_common(self.context, vec![a, b], "USING")?;
            let value = match kind {
                JoinType::Full => logic::coalesce(self.context, both)?,
                _ => both.swap_remove(usize::from(kind == JoinType::Right)),
            };
            columns.extend(keeps_both.then(|| Named::new(name, value)));
        }
        conditions.extend(self.tie_lateral(&mut left.plan, kind, &mut right.plan)?);
        columns.extend(left.columns.iter().chain(&right.columns).cloned());
        let mut pairs = Relation {
            plan: join(left.plan.clone(), JoinType::Inner, right.plan.clone(), None)?,
            columns,
            order: Order { asked: 0, ..left.order.clone().then(right.order.clone()) },
        };
        if let JoinConstraint::On(condition) = constraint {
            conditions.push(self.over(&pairs).at(Clause::row_wise("ON")).condition(condition, "ON")?);
        }
        let mut on = logic::all(conditions).expr;
        if is_as_of {
            return Ok(Relation { plan: self.as_of(&left, kind, &right, on)?, ..pairs });
        }
        if has(&on, is_marker) {
            if kind == JoinType::Inner {
                return self.keep(pairs, on);
            }
            self.lower_beside(&mut left, &mut right, &mut on)?;
        }
        pairs.plan = join(std::mem::take(&mut left.plan), kind, std::mem::take(&mut right.plan), Some(on))?;
        Ok(match kind {
            JoinType::LeftSemi | JoinType::LeftAnti => Relation { plan: pairs.plan, ..left },
            JoinType::RightSemi | JoinType::RightAnti => Relation { plan: pairs.plan, ..right },
            _ => pairs,
        })
    }

    /// Computes each subquery of an outer join's condition on the side whose columns it reads.
    fn lower_beside(&self, left: &mut Relation, right: &mut Relation, on: &mut Expr) -> Result<()> {
        super::relation::replace(on, |part| {
            if !is_marker(part) {
                return Ok(None);
            }
            let has_all = |side: &&mut Relation| {
                part.column_refs().iter().all(|column| side.plan.schema().has_column(column))
            };
            let Some(side) = [&mut *left, &mut *right].into_iter().find(has_all) else {
                refuse!("a subquery in the condition of an outer join may read only one of the join's sides");
            };
            let mut part = part.clone();
            self.lower(side, &mut [&mut part])?;
            Ok(Some(part))
        })
    }
}

/// The value of a column of `USING` on one side. If the join merges it, its name alone no longer means it.
fn shared_column(side: &mut Relation, name: &str, is_merged: bool) -> Result<Typed> {
    let found = side.find(None, name, true)?.or(side.find(None, name, false)?);
    let found = found.ok_or_else(|| {
        Error::invalid(format!("the column \"{name}\" of USING must be on both sides of the join"))
    })?;
    let index = side.columns.iter().position(|column| std::ptr::eq(column, found)).unwrap_or_default();
    if is_merged {
        side.columns[index].visibility = Visibility::Qualified;
    }
    Ok(side.columns[index].value.clone())
}

fn is_function(factor: &TableFactor) -> bool {
    matches!(
        factor,
        TableFactor::Table { args: Some(_), .. } | TableFactor::Function { .. } | TableFactor::UNNEST { .. }
    )
}

fn kind_of(join: &ast::Join) -> Result<(JoinType, &JoinConstraint)> {
    use JoinOperator::*;
    Ok(match &join.join_operator {
        Join(on) | Inner(on) | CrossJoin(on) => (JoinType::Inner, on),
        Left(on) | LeftOuter(on) => (JoinType::Left, on),
        Right(on) | RightOuter(on) => (JoinType::Right, on),
        FullOuter(on) => (JoinType::Full, on),
        Semi(on) | LeftSemi(on) => (JoinType::LeftSemi, on),
        Anti(on) | LeftAnti(on) => (JoinType::LeftAnti, on),
        RightSemi(on) => (JoinType::RightSemi, on),
        RightAnti(on) => (JoinType::RightAnti, on),
        _ => return Err(unsupported(join)),
    })
}
