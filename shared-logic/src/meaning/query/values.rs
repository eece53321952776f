//! Expressions: each form of syntax becomes a call of the function that gives it its meaning.

use datafusion::common::{ScalarValue, Span, Spans};
use datafusion::logical_expr::expr::Placeholder;
use datafusion::logical_expr::{Expr, Operator};
use datafusion::sql::sqlparser::ast::{self, BinaryOperator, Expr as Sql, Spanned, UnaryOperator, Value};
use itertools::Itertools;

use super::scope::Scope;
use super::{Parameters, folded};
use crate::meaning::calls::scalar;
use crate::meaning::casts::{adopt, read_hex};
use crate::meaning::logic::{self, not};
use crate::meaning::types::Class;
use crate::meaning::{Type, Typed, builtin, number_value, operators, refuse, shown, time};
use crate::{Error, Place, Result};

/// Says where in the text an error is, unless a smaller part has said so.
pub(super) fn placed(error: Error, syntax: &impl Spanned) -> Error {
    if error.place.is_some() {
        return error;
    }
    let start = syntax.span().start;
    error.at((start.line > 0).then_some(Place { line: start.line, column: start.column }))
}

pub(super) fn comparison(op: &BinaryOperator) -> Option<Operator> {
    Some(match op {
        BinaryOperator::Eq => Operator::Eq,
        BinaryOperator::NotEq => Operator::NotEq,
        BinaryOperator::Lt => Operator::Lt,
        BinaryOperator::LtEq => Operator::LtEq,
        BinaryOperator::Gt => Operator::Gt,
        BinaryOperator::GtEq => Operator::GtEq,
        _ => return None,
    })
}

/// The operands of `a AND b AND c`, or the like.
pub(super) fn chain<'a>(expr: &'a Sql, connective: &BinaryOperator) -> Vec<&'a Sql> {
    let (mut operands, mut rest) = (Vec::new(), vec![expr]);
    while let Some(expr) = rest.pop() {
        match bare(expr) {
            Sql::BinaryOp { left, op, right } if op == connective => rest.extend([&**right, &**left]),
            operand => operands.push(operand),
        }
    }
    operands
}

/// Without its parentheses.
pub(super) fn bare(mut expr: &Sql) -> &Sql {
    while let Sql::Nested(inner) = expr {
        expr = inner;
    }
    expr
}

/// The fields of `(a, b)` or `ROW(a, b)`.
pub(super) fn fields(expr: &Sql) -> Option<Vec<&Sql>> {
    match bare(expr) {
        Sql::Tuple(fields) => Some(fields.iter().collect()),
        Sql::Function(call) if super::names::parts(&call.name) == ["row"] => {
            super::functions::plain_arguments(call)
        }
        _ => None,
    }
}

pub(super) fn negated_if(is_negated: bool, condition: Typed) -> Typed {
    if is_negated { not(condition) } else { condition }
}

impl Scope<'_> {
    #[recursive::recursive]
    pub fn value(&self, expr: &Sql) -> Result<Typed> {
        let value = match expr {
            Sql::Identifier(name) => self.column(std::slice::from_ref(name)),
            Sql::CompoundIdentifier(names) => self.column(names),
            Sql::Value(value) => self.constant(&value.value),
            Sql::Nested(inner) => self.value(inner),
            Sql::Function(call) => self.function(call),
            Sql::BinaryOp { op: op @ (BinaryOperator::And | BinaryOperator::Or), .. } => {
                self.connected(expr, op)
            }
            Sql::BinaryOp { left, op, right } => self.binary(left, op, right),
            Sql::UnaryOp { op, expr } => self.unary(op, expr),
            Sql::Subquery(query) => self.scalar_subquery(query),
            _ => self.predicate(expr),
        };
        value.map_err(|error| placed(error, expr))
    }

    pub fn all_of<'e>(&self, exprs: impl IntoIterator<Item = &'e Sql>) -> Result<Vec<Typed>> {
        exprs.into_iter().map(|expr| self.value(expr)).collect()
    }

    /// The fields of a row, or else the one value.
    pub fn row(&self, expr: &Sql) -> Result<Vec<Typed>> {
        self.all_of(fields(expr).unwrap_or_else(|| vec![expr]))
    }

    pub fn condition(&self, expr: &Sql, place: &str) -> Result<Typed> {
        logic::condition(self.context, self.value(expr)?, place).map_err(|error| placed(error, expr))
    }

    pub fn column(&self, names: &[ast::Ident]) -> Result<Typed> {
        let written = Span::try_from_sqlparser_span(names[0].span);
        let names = names.iter().map(folded).collect_vec();
        let names = match &names[..] {
            [schema, rest @ ..]
                if rest.len() > 1 && matches!(&**schema, "public" | "system") && !self.has_table(schema) =>
            {
                rest
            }
            all => all,
        };
        let (table, names) = match names {
            [table, rest @ ..] if !rest.is_empty() && self.has_table(table) => (Some(table.as_str()), rest),
            _ => (None, names),
        };
        let Some(mut column) = self.find(table, &names[0])? else {
            return match (table, names) {
                (None, [table, name, ..]) => Err(self.missing(Some(table), name)),
                (None, [name]) if matches!(&**name, "current_schema" | "current_user") => {
                    scalar(self.context, name, &[])
                }
                _ => Err(self.missing(table, &names[0])),
            };
        };
        // For an error that only GROUP BY will show.
        if let Expr::Column(found) = &mut column.value.expr {
            found.spans = Spans(written.into_iter().collect());
        }
        names[1..].iter().try_fold(column.value, |value, field| self.field(value, field))
    }

    pub fn field(&self, value: Typed, name: &str) -> Result<Typed> {
        builtin::named(self.context, "get_field", &[value, Typed::literal(name)])
    }

    pub fn constant(&self, value: &Value) -> Result<Typed> {
        Ok(match value {
            Value::Number(digits, _) => Typed::literal(number_value(digits)?),
            Value::Boolean(value) => Typed::literal(*value),
            Value::Null => Typed::unknown(None),
            Value::HexStringLiteral(digits) => Typed::literal(ScalarValue::Binary(Some(read_hex(digits)?))),
            Value::Placeholder(name) => self.parameter(name)?,
            _ => Typed::unknown(Some(value.clone().into_string().ok_or_else(|| unsupported(value))?)),
        })
    }

    fn parameter(&self, name: &str) -> Result<Typed> {
        let number =
            name.strip_prefix('$').and_then(|digits| digits.parse::<u16>().ok()).filter(|number| *number > 0);
        match (self.resolver.parameters, number.map(usize::from)) {
            (Parameters::Refused, _) => refuse!("a definition cannot have the parameter {name}"),
            (_, None) => refuse!("{name} is no parameter: write $1, $2 and so on"),
            (Parameters::Open, Some(_)) => Ok(Typed::new(
                Expr::Placeholder(Placeholder::new_with_field(name.into(), None)),
                Type::UNKNOWN,
            )),
            (Parameters::Given(values), Some(number)) => match values.get(number - 1) {
                None => refuse!("the parameter {name} has no value"),
                Some(ScalarValue::Null) => Ok(Typed::unknown(None)),
                Some(ScalarValue::Utf8(text)) => Ok(Typed::unknown(text.clone())),
                Some(value) => Ok(adopt(Typed::literal(value.clone()))),
            },
        }
    }

    fn connected(&self, expr: &Sql, op: &BinaryOperator) -> Result<Typed> {
        let name = op.to_string();
        let operands: Vec<_> =
            chain(expr, op).into_iter().map(|operand| self.condition(operand, &name)).try_collect()?;
        Ok(if *op == BinaryOperator::And { logic::all(operands) } else { logic::any(operands) })
    }

    fn binary(&self, left: &Sql, op: &BinaryOperator, right: &Sql) -> Result<Typed> {
        let context = self.context;
        match (op, comparison(op)) {
            (_, Some(op))
                if fields(left).is_some()
                    && let Sql::Subquery(query) = bare(right) =>
            {
                logic::compare_rows(context, op, self.row(left)?, self.row_subquery(query)?)
            }
            (_, Some(op)) => self.compared(left, op, right),
            (BinaryOperator::Spaceship, _) => self.is_same(left, right),
            (BinaryOperator::Overlaps, _) => {
                let period = |side| {
                    <[Typed; 2]>::try_from(self.row(side)?)
                        .map_err(|_| Error::invalid("write (start, end) OVERLAPS (start, end)"))
                };
                time::overlaps(context, [period(left)?, period(right)?])
            }
            _ => self.applied(self.value(left)?, op, right),
        }
    }

    /// The grammar binds arrows tightly, so that `'id ' || j ->> 'id'` works. But `a || b -> 'k'` of two JSON values
    /// is `(a || b) -> 'k'` in Postgres.
    #[recursive::recursive]
    fn applied(&self, left: Typed, op: &BinaryOperator, right: &Sql) -> Result<Typed> {
        match right {
            Sql::BinaryOp {
                left: middle,
                op: arrow @ (BinaryOperator::Arrow | BinaryOperator::LongArrow),
                right,
            } if left.class() == Class::Json => self.applied(self.applied(left, op, middle)?, arrow, right),
            _ => operators::binary(self.context, &op.to_string(), left, self.value(right)?),
        }
    }

    fn compared(&self, left: &Sql, op: Operator, right: &Sql) -> Result<Typed> {
        match (fields(left), fields(right)) {
            (Some(left), Some(right)) => {
                logic::compare_rows(self.context, op, self.all_of(left)?, self.all_of(right)?)
            }
            _ => logic::compare(self.context, op, self.value(left)?, self.value(right)?),
        }
    }

    pub fn is_same(&self, left: &Sql, right: &Sql) -> Result<Typed> {
        match (fields(left), fields(right)) {
            (Some(left), Some(right)) if left.len() == right.len() => {
                let pairs: Vec<_> =
                    left.into_iter().zip(right).map(|(a, b)| self.is_same(a, b)).try_collect()?;
                Ok(logic::all(pairs))
            }
            _ => logic::is_same(self.context, self.value(left)?, self.value(right)?),
        }
    }

    fn unary(&self, op: &UnaryOperator, operand: &Sql) -> Result<Typed> {
        match (op, operand) {
            (UnaryOperator::Not, _) => Ok(not(self.condition(operand, "NOT")?)),
            // The sign belongs to the number: -2147483648 is an INT.
            (UnaryOperator::Minus, Sql::Value(value)) if let Value::Number(digits, _) = &value.value => {
                Ok(Typed::literal(number_value(&format!("-{digits}"))?))
            }
            _ => operators::unary(self.context, &op.to_string(), self.value(operand)?),
        }
    }
}

pub(super) fn unsupported(syntax: &impl std::fmt::Display) -> Error {
    Error::invalid(format!("this SQL is not supported: {}", shown(&syntax.to_string())))
}
