//! `UNION`, `INTERSECT`, `EXCEPT` and `VALUES`.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::Field;
use datafusion::common::{DFSchema, DFSchemaRef};
use datafusion::logical_expr::{Expr, LogicalPlan, Operator, Union, Values, ident};
use datafusion::sql::sqlparser::ast::{self, SetExpr, SetOperator, SetQuantifier};
use itertools::Itertools;

use super::grouping::Grouping;
use super::relation::{Named, Order, Relation, filter, has, project};
use super::scope::{Clause, Scope};
use super::values::unsupported;
use crate::Result;
use crate::meaning::aggregates::{self, Clauses};
use crate::meaning::calls::{Call, scalar};
use crate::meaning::casts::{cast, common_type};
use crate::meaning::{Type, Typed, logic, operators, refuse};

impl Scope<'_> {
    #[recursive::recursive]
    pub fn body(&self, body: &SetExpr) -> Result<Relation> {
        match body {
            SetExpr::Select(select) => self.select(select, None),
            SetExpr::Query(query) => self.query(query),
            SetExpr::Values(values) => self.listed(values),
            SetExpr::SetOperation { left, op, set_quantifier, right } => {
                let (mut first, mut rest) = (left, vec![right]);
                while let SetExpr::SetOperation { left, op: SetOperator::Union, set_quantifier: inner, right } =
                    &**first
                    && (*op, set_quantifier) == (SetOperator::Union, inner)
                {
                    first = left;
                    rest.push(right);
                }
                let sides = [first].into_iter().chain(rest.into_iter().rev()).map(|side| self.body(side));
                self.combine(*op, *set_quantifier, sides.try_collect()?)
            }
            _ => Err(unsupported(body)),
        }
    }

    pub fn combine(
        &self,
        op: SetOperator,
        quantifier: SetQuantifier,
        mut sides: Vec<Relation>,
    ) -> Result<Relation> {
        use SetQuantifier::{All, AllByName, ByName, DistinctByName};
        if matches!(quantifier, ByName | AllByName | DistinctByName) {
            by_name(&mut sides);
        }
        let keeps_copies = matches!(quantifier, All | AllByName);
        if op != SetOperator::Union {
            return self.counted(op, keeps_copies, sides);
        }
        let rows = self.stacked(sides, "UNION", keeps_copies)?;
        if keeps_copies { Ok(rows) } else { self.distinct(rows, &mut []) }
    }

    /// The type of each column of `rows`, which must be of one length.
    pub fn common_types(&self, rows: &[Vec<Typed>], place: &str) -> Result<Vec<Type>> {
        if !rows.iter().map(Vec::len).all_equal() {
            refuse!("each part of {place} must have the same number of columns");
        }
        let column = |column: usize| rows.iter().map(|row| row[column].clone()).collect_vec();
        (0..rows[0].len()).map(|place_of| common_type(self.context, &column(place_of), place)).collect()
    }

    /// Columns of these types with the names of `like`, under new names in the plan.
    pub fn shaped(&self, like: &[Named], kinds: Vec<Type>) -> Vec<Named> {
        let column = |(like, kind): (&Named, Type)| Named {
            table: None,
            value: Typed::new(ident(self.resolver.fresh(&like.name)), kind),
            ..like.clone()
        };
        like.iter().zip(kinds).map(column).collect()
    }

    /// The plan of `rows` with the names and types of `columns`.
    pub fn fitted(&self, rows: Relation, columns: &[Named]) -> Result<LogicalPlan> {
        let exprs = rows.columns.into_iter().zip(columns).map(|(own, to)| {
            Ok(cast(self.context, own.value, &to.value.kind)?.expr.alias(to.value.expr.qualified_name().1))
        });
        project(rows.plan, exprs.collect::<Result<Vec<_>>>()?)
    }

    /// All the rows of all the sides. If they come one by one, as from `VALUES`, they keep that order.
    fn stacked(&self, mut sides: Vec<Relation>, place: &str, keeps_order: bool) -> Result<Relation> {
        let is_listed =
            keeps_order && sides.iter().all(|side| side.plan.max_rows().is_some_and(|rows| rows <= 1));
        let is_numbered = is_listed && self.resolver.carries_arrival.get();
        for (number, side) in sides.iter_mut().enumerate().filter(|_| is_numbered) {
            side.columns.push(Named::new("order", Typed::literal(number as i64)));
        }
        let kinds = self.common_types(&sides.iter().map(Relation::values).collect_vec(), place)?;
        let mut columns = self.shaped(&sides[0].columns, kinds);
        let inputs = sides.into_iter().map(|side| self.fitted(side, &columns).map(Arc::new)).try_collect()?;
        let plan = union(inputs, schema_of(&columns)?);
        let number = columns.pop_if(|_| is_numbered).map(|number| number.value.expr);
        Ok(Relation { plan, columns, order: Order { is_complete: is_listed, ..Order::by(number) } })
    }

    /// `INTERSECT` and `EXCEPT`, from how often each side has each row.
    fn counted(&self, op: SetOperator, keeps_copies: bool, mut sides: Vec<Relation>) -> Result<Relation> {
        let context = self.context;
        for (number, side) in sides.iter_mut().enumerate() {
            let flags = [number == 0, number == 1].map(|is_own| {
                Typed::literal(
                    is_own.then_some(true).map_or(datafusion::common::ScalarValue::Boolean(None), Into::into),
                )
            });
            side.columns.extend(flags.map(|flag| Named::new("side", flag)));
        }
        let mut rows = self.stacked(sides, &op.to_string(), false)?;
        let flags = rows.columns.split_off(rows.columns.len() - 2);
        let count = |side: usize| {
            aggregates::call(
                &Call { context, name: "count", args: &[flags[side].value.clone()] },
                &Clauses::default(),
            )
        };
        let mut copies = match op {
            SetOperator::Intersect => scalar(context, "least", &[count(0)?, count(1)?])?,
            _ if keeps_copies => operators::binary(context, "-", count(0)?, count(1)?)?,
            _ => logic::case(
                context,
                vec![(logic::compare(context, Operator::Eq, count(1)?, Typed::literal(0))?, count(0)?)],
                None,
            )?,
        };
        let (grouping, mut columns) = (Grouping::by(rows.values()), rows.columns.clone());
        let values = columns.iter_mut().map(|column| &mut column.value.expr);
        let mut groups = self.group(rows, grouping, &mut values.chain([&mut copies.expr]).collect_vec())?;
        groups.plan = filter(
            groups.plan,
            logic::compare(context, Operator::Gt, copies.clone(), Typed::literal(0))?.expr,
        )?;
        if keeps_copies {
            let call = Call { context, name: "generate_series", args: &[Typed::literal(1), copies] };
            let series = crate::meaning::arrays::rows(&call)?.into_iter().flatten().map(|(_, array)| array);
            self.unnest(&mut groups, series.collect(), false)?;
        }
        Ok(Relation::new(groups.plan, columns))
    }

    fn listed(&self, values: &ast::Values) -> Result<Relation> {
        let scope = self.at(Clause::row_wise("VALUES"));
        let mut rows: Vec<_> = values.rows.iter().map(|row| scope.all_of(&row.content)).try_collect()?;
        let named = |row: &[Typed]| {
            row.iter()
                .enumerate()
                .map(|(place, value)| Named::new(&format!("column{}", place + 1), value.clone()))
                .collect_vec()
        };
        let is_computed =
            |value: &Typed| value.expr.contains_outer() || has(&value.expr, super::subqueries::is_marker);
        if rows.iter().flatten().any(is_computed) {
            let sides = rows.into_iter().map(|mut row| {
                let mut side = Relation::one_row();
                self.lower(&mut side, &mut row.iter_mut().map(|value| &mut value.expr).collect_vec())?;
                Ok(Relation { columns: named(&row), ..side })
            });
            return self.stacked(sides.collect::<Result<_>>()?, "VALUES", true);
        }
        let is_numbered = self.resolver.carries_arrival.get();
        for (number, row) in rows.iter_mut().enumerate().filter(|_| is_numbered) {
            row.push(Typed::literal(number as i64));
        }
        let kinds = self.common_types(&rows, "VALUES")?;
        let mut columns = self.shaped(&named(&rows[0]), kinds);
        let fitted = |row: Vec<Typed>| {
            row.into_iter()
                .zip(&columns)
                .map(|(value, to)| Ok(cast(self.context, value, &to.value.kind)?.expr))
                .collect()
        };
        let values: Vec<Vec<Expr>> = rows.into_iter().map(fitted).collect::<Result<_>>()?;
        let plan = LogicalPlan::Values(Values { schema: schema_of(&columns)?, values });
        let order = Order::by(columns.pop_if(|_| is_numbered).map(|number| number.value.expr));
        Ok(Relation { plan, columns, order })
    }
}

/// Gives each side the columns of all, with NULL for those that it lacks.
fn by_name(sides: &mut [Relation]) {
    let labels =
        sides.iter().flat_map(|side| &side.columns).map(|column| column.label.clone()).unique().collect_vec();
    for side in sides {
        let mut own: HashMap<_, _> =
            side.columns.drain(..).map(|column| (column.label.clone(), column)).collect();
        side.columns = labels
            .iter()
            .map(|label| own.remove(label).unwrap_or_else(|| Named::new(label, Typed::unknown(None))))
            .collect();
    }
}

pub(super) fn schema_of(columns: &[Named]) -> Result<DFSchemaRef> {
    let fields = columns
        .iter()
        .map(|column| Field::new(column.value.expr.qualified_name().1, column.value.kind.data.clone(), true));
    Ok(Arc::new(DFSchema::from_unqualified_fields(fields.collect(), HashMap::new())?))
}

pub(super) fn union(mut inputs: Vec<Arc<LogicalPlan>>, schema: DFSchemaRef) -> LogicalPlan {
    match inputs.len() {
        1 => Arc::unwrap_or_clone(inputs.remove(0)),
        _ => LogicalPlan::Union(Union { inputs, schema }),
    }
}
