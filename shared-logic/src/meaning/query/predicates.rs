//! Tests that have a syntax of their own: `IS`, `IN`, `BETWEEN`, `ANY` and `LIKE`.

use datafusion::logical_expr::Operator;
use datafusion::sql::sqlparser::ast::{BinaryOperator, Expr as Sql};

use super::scope::Scope;
use super::values::{comparison, fields, negated_if, unsupported};
use crate::meaning::calls::Call;
use crate::meaning::logic::{self, not};
use crate::meaning::{Typed, arrays, text};
use crate::{Error, Result};

impl Scope<'_> {
    /// The forms that give a truth value. Others go on to [`Self::special_call`].
    pub fn predicate(&self, expr: &Sql) -> Result<Typed> {
        let context = self.context;
        let is = |operand: &Sql, truth: bool| {
            logic::is_same(context, self.condition(operand, "IS")?, Typed::literal(truth))
        };
        let nulls = |operand: &Sql| {
            self.row(operand)?
                .into_iter()
                .map(|field| logic::is_null(context, field))
                .collect::<Result<Vec<_>>>()
        };
        match expr {
            Sql::IsNull(operand) => Ok(logic::all(nulls(operand)?)),
            Sql::IsNotNull(operand) => Ok(logic::all(nulls(operand)?.into_iter().map(not))),
            Sql::IsTrue(operand) => is(operand, true),
            Sql::IsFalse(operand) => is(operand, false),
            Sql::IsNotTrue(operand) => is(operand, true).map(not),
            Sql::IsNotFalse(operand) => is(operand, false).map(not),
            Sql::IsUnknown(operand) => logic::is_null(context, self.condition(operand, "IS")?),
            Sql::IsNotUnknown(operand) => logic::is_null(context, self.condition(operand, "IS")?).map(not),
            Sql::IsNotDistinctFrom(a, b) => self.is_same(a, b),
            Sql::IsDistinctFrom(a, b) => self.is_same(a, b).map(not),
            Sql::InList { expr, list, negated } => Ok(negated_if(*negated, self.in_list(expr, list)?)),
            Sql::Between { expr, negated, low, high } => {
                Ok(negated_if(*negated, self.between(expr, low, high)?))
            }
            Sql::Exists { subquery, negated } => Ok(negated_if(*negated, self.exists(subquery)?)),
            Sql::InSubquery { expr, subquery, negated } => {
                self.any_row(expr, Operator::Eq, subquery, *negated)
            }
            Sql::AnyOp { left, compare_op, right, .. } => self.quantified(left, compare_op, right, false),
            Sql::AllOp { left, compare_op, right } => self.quantified(left, compare_op, right, true),
            Sql::Like { negated, any: false, expr: operand, pattern, escape_char }
            | Sql::ILike { negated, any: false, expr: operand, pattern, escape_char }
            | Sql::SimilarTo { negated, expr: operand, pattern, escape_char } => {
                let escape = escape_char
                    .as_ref()
                    .map(|escape| escape.value.clone().into_string().ok_or_else(|| unsupported(escape)))
                    .transpose()?;
                let args = &self.all_of([&**operand, pattern])?;
                let matches = match expr {
                    Sql::SimilarTo { .. } => {
                        text::similar_to(&Call { context, name: "SIMILAR TO", args }, escape.as_deref())
                    }
                    _ => text::like(
                        &Call { context, name: "LIKE", args },
                        escape.as_deref(),
                        matches!(expr, Sql::ILike { .. }),
                    ),
                };
                Ok(negated_if(*negated, matches?))
            }
            _ => self.special_call(expr),
        }
    }

    fn in_list(&self, operand: &Sql, list: &[Sql]) -> Result<Typed> {
        if fields(operand).is_none() {
            return logic::is_in(self.context, self.value(operand)?, self.all_of(list)?);
        }
        let row = self.row(operand)?;
        let equals = list.iter().map(|other| {
            logic::compare_rows(self.context, Operator::Eq, self.again(&row)?, self.row(other)?)
        });
        Ok(logic::any(equals.collect::<Result<Vec<_>>>()?))
    }

    pub fn again(&self, values: &[Typed]) -> Result<Vec<Typed>> {
        values.iter().map(|value| self.context.repeat(value)).collect()
    }

    fn between(&self, operand: &Sql, low: &Sql, high: &Sql) -> Result<Typed> {
        let row = self.row(operand)?;
        let above = logic::compare_rows(self.context, Operator::GtEq, self.again(&row)?, self.row(low)?)?;
        Ok(logic::and(above, logic::compare_rows(self.context, Operator::LtEq, row, self.row(high)?)?))
    }

    /// `a < ALL (b)` is `NOT (a >= ANY (b))`.
    fn quantified(&self, left: &Sql, op: &BinaryOperator, right: &Sql, is_all: bool) -> Result<Typed> {
        let op = comparison(op).and_then(|op| if is_all { op.negate() } else { Some(op) });
        let op = op.ok_or_else(|| Error::invalid("ANY and ALL go with =, <>, <, <=, > and >="))?;
        match right {
            Sql::Subquery(query) => self.any_row(left, op, query, is_all),
            _ => {
                Ok(negated_if(is_all, arrays::any(self.context, self.value(left)?, op, self.value(right)?)?))
            }
        }
    }
}
