//! `GROUP BY`, with `ROLLUP`, `CUBE` and `GROUPING SETS`.

use std::collections::HashMap;

use arrow::datatypes::DataType;
use datafusion::logical_expr::{Aggregate, Expr, GroupingSet, LogicalPlan, ident};
use datafusion::sql::sqlparser::ast::{self, Expr as Sql};
use itertools::Itertools;

use super::relation::{Named, Relation, aggregate, arguments, columns_of, has, project, replace};
use super::scope::{Clause, Scope};
use super::values::{bare, unsupported};
use crate::meaning::aggregates::{self, Clauses};
use crate::meaning::calls::Call;
use crate::meaning::casts::{by_arrow, settled};
use crate::meaning::kernel::{marker, strict};
use crate::meaning::{Type, Typed, logic, refuse};
use crate::{Error, Place, Result};

const GROUPING: &str = "grouping()";
/// As in Postgres.
const MAX_SETS: usize = 4096;

#[derive(Default)]
pub(super) struct Grouping {
    pub keys: Vec<Typed>,
    /// If there are several groupings, the indices of each one's keys.
    sets: Option<Vec<Vec<usize>>>,
}

pub(super) fn marked(keys: Vec<Typed>) -> Typed {
    marker(GROUPING, keys.into_iter().map(|key| key.expr).collect(), Type::INT)
}

pub(super) fn needs_groups(expr: &Expr) -> bool {
    has(expr, |part| matches!(part, Expr::AggregateFunction(_)) || arguments(part, GROUPING).is_some())
}

impl Grouping {
    pub fn by(keys: impl IntoIterator<Item = Typed>) -> Self {
        Self { keys: keys.into_iter().unique_by(|key| key.expr.clone()).collect(), sets: None }
    }

    fn index(&mut self, key: Typed) -> usize {
        self.keys.iter().position(|known| known.expr == key.expr).unwrap_or_else(|| {
            self.keys.push(key);
            self.keys.len() - 1
        })
    }
}

impl Scope<'_> {
    /// What a query groups by, if it says.
    pub fn grouping(&self, group_by: &ast::GroupByExpr) -> Result<Option<Grouping>> {
        let exprs = match group_by {
            ast::GroupByExpr::Expressions(exprs, modifiers) if modifiers.is_empty() => exprs,
            ast::GroupByExpr::All(modifiers) if modifiers.is_empty() => {
                let keys = self.aliases.iter().filter(|item| !needs_groups(&item.value.expr));
                return Ok(Some(Grouping::by(
                    keys.map(|item| self.checked_key(item.value.clone())).collect::<Result<Vec<_>>>()?,
                )));
            }
            _ => return Err(unsupported(group_by)),
        };
        let (mut grouping, mut sets) = (Grouping::default(), vec![Vec::new()]);
        for expr in exprs {
            let choices = self.sets_of(expr, &mut grouping)?;
            if sets.len() * choices.len() > MAX_SETS {
                return Err(too_many_sets());
            }
            sets = sets
                .iter()
                .cartesian_product(&choices)
                .map(|(a, b)| a.iter().chain(b).copied().unique().collect())
                .collect();
        }
        grouping.sets = (sets.len() > 1).then_some(sets);
        Ok((!exprs.is_empty()).then_some(grouping))
    }

    fn sets_of(&self, expr: &Sql, grouping: &mut Grouping) -> Result<Vec<Vec<usize>>> {
        let mut indices = |exprs: &[Sql]| {
            exprs.iter().map(|expr| Ok(grouping.index(self.group_key(expr)?))).collect::<Result<Vec<_>>>()
        };
        Ok(match expr {
            Sql::Tuple(keys) => vec![indices(keys)?],
            Sql::GroupingSets(sets) => sets.iter().map(|set| indices(set)).try_collect()?,
            Sql::Rollup(parts) => {
                let parts: Vec<_> = parts.iter().map(|part| indices(part)).try_collect()?;
                (0..=parts.len()).rev().map(|length| parts[..length].concat()).collect()
            }
            Sql::Cube(parts) if parts.len() > MAX_SETS.ilog2() as usize => return Err(too_many_sets()),
            Sql::Cube(parts) => {
                let parts: Vec<_> = parts.iter().map(|part| indices(part)).try_collect()?;
                parts
                    .into_iter()
                    .powerset()
                    .map(|chosen| chosen.concat())
                    .collect_vec()
                    .into_iter()
                    .rev()
                    .collect()
            }
            _ => vec![indices(std::slice::from_ref(expr))?],
        })
    }

    fn group_key(&self, expr: &Sql) -> Result<Typed> {
        let key = match self.item_at(bare(expr), "GROUP BY")? {
            Some(item) => item.value.clone(),
            None => self.at(Clause { sets: true, ..Clause::row_wise("GROUP BY") }).value(expr)?,
        };
        self.checked_key(key)
    }

    fn checked_key(&self, key: Typed) -> Result<Typed> {
        if needs_groups(&key.expr) || has(&key.expr, |part| matches!(part, Expr::WindowFunction(_))) {
            refuse!("GROUP BY cannot have an aggregate or a window function");
        }
        settled(self.context, key)
    }

    /// Groups the rows. `above` are over the rows at first, and over the groups in the end.
    pub fn group(&self, mut rows: Relation, grouping: Grouping, above: &mut [&mut Expr]) -> Result<Relation> {
        let Grouping { keys, sets } = grouping;
        if sets.is_some()
            && (keys.is_empty() || keys.len() > 32 || keys.iter().any(|key| key.constant().is_some()))
        {
            refuse!("ROLLUP, CUBE and GROUPING SETS need from 1 to 32 keys, none of them a constant");
        }
        let names = keys
            .iter()
            .map(|key| self.resolver.fresh(key.expr.try_as_col().map_or("key", |column| &column.name)))
            .collect_vec();
        let mut calls = Calls { scope: self, calls: Vec::new(), columns: HashMap::new() };
        let (mut compared, mut shown) = (Vec::new(), Vec::new());
        for (key, name) in keys.iter().zip(&names) {
            let comparable = logic::comparable(self.context.repeat(key)?);
            let column = Typed::new(ident(name), comparable.kind.clone());
            shown.push(if comparable.kind.data == key.kind.data {
                Typed::new(column.expr, key.kind.clone())
            } else {
                calls.sample(key, column)?
            });
            compared.push(comparable.expr);
        }
        let (set_id, bits) =
            (self.resolver.fresh("set"), sets.iter().flatten().flatten().copied().unique().collect_vec());
        let values: HashMap<_, _> = keys
            .iter()
            .zip(&shown)
            .filter(|(key, _)| key.constant().is_none())
            .map(|(key, shown)| (&key.expr, &shown.expr))
            .collect();
        for expr in above {
            replace(expr, |part| match part {
                _ if let Some(&key) = values.get(part) => Ok(Some(key.clone())),
                _ if let Some(args) = arguments(part, GROUPING) => {
                    absent_keys(args, &keys, &bits, &set_id).map(Some)
                }
                Expr::AggregateFunction(_) => Ok(Some(calls.column(part))),
                Expr::Column(_) => Err(ungrouped(&rows, part)),
                _ => Ok(None),
            })?;
        }
        let mut calls = calls.calls;
        self.lower(&mut rows, &mut compared.iter_mut().chain(&mut calls).collect_vec())?;
        self.expand_sets(&mut rows, &mut compared.iter_mut().collect_vec())?;
        let compared = compared.into_iter().zip(&names).map(|(key, name)| key.alias(name)).collect_vec();
        let plan = match sets {
            None if keys.is_empty() && calls.is_empty() => Relation::one_row().plan,
            None => aggregate(rows.plan, compared, calls)?,
            Some(sets) => by_sets(rows.plan, compared, &sets, calls, &set_id)?,
        };
        Ok(Relation::new(plan, shown.into_iter().map(|key| Named::new("key", key)).collect()))
    }
}

/// The aggregates of one `GROUP BY`, each once.
struct Calls<'a> {
    scope: &'a Scope<'a>,
    calls: Vec<Expr>,
    columns: HashMap<Expr, Expr>,
}

impl Calls<'_> {
    fn column(&mut self, call: &Expr) -> Expr {
        let add = || {
            let name = self.scope.resolver.fresh(if let Expr::AggregateFunction(call) = call {
                call.func.name()
            } else {
                ""
            });
            self.calls.push(call.clone().alias(&name));
            ident(name)
        };
        self.columns.entry(call.clone()).or_insert_with(add).clone()
    }

    /// One of a group's equal keys, where these may differ in form: `1 day` and `24:00:00`.
    fn sample(&mut self, key: &Typed, compared: Typed) -> Result<Typed> {
        let context = self.scope.context;
        let mut least = aggregates::call(
            &Call { context, name: "min", args: std::slice::from_ref(key) },
            &Clauses::default(),
        )?;
        replace(&mut least.expr, |part| {
            Ok(matches!(part, Expr::AggregateFunction(_)).then(|| self.column(part)))
        })?;
        logic::case(context, vec![(logic::not(logic::is_null(context, compared)?), least)], None)
    }
}

fn by_sets(
    input: LogicalPlan,
    keys: Vec<Expr>,
    sets: &[Vec<usize>],
    calls: Vec<Expr>,
    set_id: &str,
) -> Result<LogicalPlan> {
    let columns = keys.iter().map(|key| ident(key.qualified_name().1)).collect_vec();
    let sets = sets.iter().map(|set| set.iter().map(|&index| columns[index].clone()).collect()).collect();
    let exprs = [columns_of(&input), keys].concat();
    let plan =
        aggregate(project(input, exprs)?, vec![Expr::GroupingSet(GroupingSet::GroupingSets(sets))], calls)?;
    let id = ident(Aggregate::INTERNAL_GROUPING_ID);
    let renamed = columns_of(&plan).into_iter().map(|column| match column == id {
        true => by_arrow(Typed::new(column, Type::plain(DataType::UInt64)), Type::BIGINT).expr.alias(set_id),
        false => column,
    });
    project(plan, renamed)
}

/// The value of `grouping(args)`. A set's id has a bit for each key in `bits`, the last one lowest.
fn absent_keys(args: &[Expr], keys: &[Typed], bits: &[usize], set_id: &str) -> Result<Expr> {
    let indices: Option<Vec<_>> =
        args.iter().map(|arg| keys.iter().position(|key| key.expr == *arg)).collect();
    let indices = indices.filter(|indices| (1..32).contains(&indices.len()));
    let indices =
        indices.ok_or_else(|| Error::invalid("grouping() takes from 1 to 31 of the keys of GROUP BY"))?;
    if bits.is_empty() {
        return Ok(Typed::literal(0).expr);
    }
    let shifts = indices.iter().filter_map(|index| bits.iter().rev().position(|bit| bit == index));
    let args = [Typed::new(ident(set_id), Type::BIGINT)]
        .into_iter()
        .chain(shifts.map(|shift| Typed::literal(shift as i64)));
    let mask = strict("grouping", args, Type::INT, |row| {
        Ok((1..row.len()).fold(0, |mask, arg| mask << 1 | row.int(0) >> row.int(arg) & 1))
    });
    Ok(mask.expr)
}

fn ungrouped(rows: &Relation, column: &Expr) -> Error {
    let named = rows.columns.iter().find(|named| has(&named.value.expr, |part| part == column));
    let name =
        named.map_or_else(|| column.to_string(), |named| named.table.iter().chain([&named.label]).join("."));
    let start = column.spans().and_then(|spans| spans.first()).map(|span| span.start);
    Error::invalid(format!("the column {name} must be in GROUP BY or inside an aggregate"))
        .at(start.map(|start| Place { line: start.line, column: start.column }))
}

fn too_many_sets() -> Error {
    Error::invalid(format!("GROUP BY may have at most {MAX_SETS} grouping sets"))
}
