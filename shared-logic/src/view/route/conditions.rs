//! What can be told about a condition without its rows. Each test may say no when the truth is yes.

use std::cmp::Ordering;

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::utils::split_binary;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};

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

/// A comparison with a constant, which `tidy` has put on the right.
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
