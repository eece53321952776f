//! What can be told about a condition without its rows. Each test may say no when the truth is yes.

use std::cmp::Ordering;

use arrow::datatypes::DataType;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::utils::split_binary;
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, Operator};

/// Functions that give a value or NULL for every row.
const TOTAL_FUNCTIONS: [&str; 12] = [
    "btrim",
    "character_length",
    "coalesce",
    "concat",
    "date_bin",
    "date_part",
    "ends_with",
    "floor",
    "lower",
    "nullif",
    "starts_with",
    "upper",
];

/// Whether `conclusion` is true for every row for which `premise` is.
pub(super) fn implies(premise: &Expr, conclusion: &Expr) -> bool {
    if premise == conclusion {
        return true;
    }
    let conclusions = alternatives(conclusion);
    alternatives(premise).iter().all(|case| conclusions.iter().any(|conclusion| case.implies(conclusion)))
}

/// One side of an `OR`, or one item of an `IN`.
#[derive(PartialEq)]
enum Case<'a> {
    Compared(&'a Expr, Operator, &'a ScalarValue),
    Other(&'a Expr),
}

fn alternatives(condition: &Expr) -> Vec<Case<'_>> {
    let mut cases = Vec::new();
    for side in split_binary(condition, Operator::Or) {
        match side {
            Expr::InList(list)
                if !list.negated && list.list.iter().all(|item| item.as_literal().is_some()) =>
            {
                let items = list.list.iter().filter_map(Expr::as_literal);
                cases.extend(items.map(|item| Case::Compared(&list.expr, Operator::Eq, item)));
            }
            _ => {
                cases.push(comparison(side).map_or(Case::Other(side), |(a, op, b)| Case::Compared(a, op, b)))
            }
        }
    }
    cases
}

/// A comparison with a constant, which the simplifier has put on the right.
pub(super) fn comparison(condition: &Expr) -> Option<(&Expr, Operator, &ScalarValue)> {
    use Operator::*;
    match condition {
        Expr::BinaryExpr(BinaryExpr { left, op: op @ (Eq | NotEq | Lt | LtEq | Gt | GtEq), right }) => {
            Some((left, *op, right.as_literal()?))
        }
        _ => None,
    }
}

impl Case<'_> {
    fn implies(&self, conclusion: &Self) -> bool {
        use Operator::*;
        let &Self::Compared(subject, known, value) = self else { return self == conclusion };
        match *conclusion {
            _ if self == conclusion => true,
            Self::Other(Expr::IsNotNull(tested)) => **tested == *subject,
            Self::Compared(tested, wanted, bound) if tested == subject => match order(value, bound) {
                Some(Ordering::Less) => matches!((known, wanted), (Eq | Lt | LtEq, Lt | LtEq | NotEq)),
                Some(Ordering::Greater) => matches!((known, wanted), (Eq | Gt | GtEq, Gt | GtEq | NotEq)),
                Some(Ordering::Equal) => {
                    matches!((known, wanted), (Eq | Lt, LtEq) | (Eq | Gt, GtEq) | (Lt | Gt, NotEq))
                }
                None => false,
            },
            _ => false,
        }
    }
}

/// Floats are left out, for the sake of NaN and the two zeros.
fn order(a: &ScalarValue, b: &ScalarValue) -> Option<Ordering> {
    let kind = a.data_type();
    let is_plain = !kind.is_floating() && !kind.is_nested() && !matches!(kind, DataType::Interval(_));
    a.partial_cmp(b).filter(|_| is_plain && kind == b.data_type() && !a.is_null() && !b.is_null())
}

/// Whether no row can make `expr` raise an error. Only such a filter may see the entries of groups that
/// are gone, or that another filter leaves out.
pub fn cannot_fail(expr: &Expr, schema: &DFSchema) -> bool {
    use Operator::*;
    let is_safe = |expr: &Expr| match expr {
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => match op {
            Eq | NotEq | Lt | LtEq | Gt | GtEq | And | Or | IsDistinctFrom | IsNotDistinctFrom => true,
            StringConcat => true,
            Plus | Minus | Multiply | Divide
                if left.get_type(schema).is_ok_and(|kind| kind.is_floating()) =>
            {
                true
            }
            Divide | Modulo => {
                matches!(
                    right.as_literal(),
                    Some(ScalarValue::Int32(Some(1..)) | ScalarValue::Int64(Some(1..)))
                )
            }
            _ => false,
        },
        Expr::Cast(cast) => matches!(
            (cast.expr.get_type(schema), cast.field.data_type()),
            (Ok(DataType::Int32), DataType::Int64)
                | (Ok(DataType::Int32 | DataType::Int64), DataType::Float64 | DataType::Utf8)
                | (Ok(DataType::Utf8), DataType::Utf8View | DataType::LargeUtf8)
        ),
        Expr::Like(like) => like.pattern.as_literal().is_some(),
        Expr::ScalarFunction(call) => TOTAL_FUNCTIONS.contains(&call.name()),
        Expr::Column(_)
        | Expr::Literal(..)
        | Expr::Alias(_)
        | Expr::Not(_)
        | Expr::IsNull(_)
        | Expr::IsNotNull(_)
        | Expr::IsTrue(_)
        | Expr::IsFalse(_)
        | Expr::IsUnknown(_)
        | Expr::IsNotTrue(_)
        | Expr::IsNotFalse(_)
        | Expr::IsNotUnknown(_)
        | Expr::Between(_)
        | Expr::InList(_)
        | Expr::Case(_)
        | Expr::TryCast(_) => true,
        _ => false,
    };
    expr.exists(|expr| Ok(!is_safe(expr))).is_ok_and(|found| !found)
}

/// Whether the conditions fail on a view's groups only where they must fail on its events.
///
/// They run on live groups that pass the conditions that cannot fail. But `AND` and `OR` skip their right
/// side or not by the luck of a batch, so nothing that can fail may hide behind something else that can.
pub(super) fn fail_alike(conditions: &[Expr], schema: &DFSchema) -> bool {
    let mut risky = conditions.iter().filter(|condition| !cannot_fail(condition, schema));
    let branches = |expr: &Expr| {
        Ok(matches!(expr, Expr::BinaryExpr(BinaryExpr { op: Operator::And | Operator::Or, .. })))
    };
    match (risky.next(), risky.next()) {
        (None, _) => true,
        (Some(only), None) => only.exists(branches).is_ok_and(|found| !found),
        _ => false,
    }
}
