//! Finding the time bound in a join's condition.

use arrow::datatypes::DataType;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, Operator, cast, lit};

use super::bounds::{Ranges, is_of};
use crate::catalog::timestamp_type;
use crate::meaning::tidy;

const HOUR: i64 = 3_600_000_000;

/// A range of microseconds that surely holds a difference of times. It may be wider than the condition,
/// which is still checked on every pair.
#[derive(Clone, Copy)]
struct Range {
    low: i64,
    high: i64,
}

/// Says that `right - left` lies within a range.
pub(super) struct TimeBound {
    left: Expr,
    right: Expr,
    low: Option<i64>,
    high: Option<i64>,
}

impl TimeBound {
    /// The narrowest bound on both ends that `condition` implies.
    pub fn find(condition: &Expr, both: &DFSchema, left: &DFSchema, right: &DFSchema) -> Option<Self> {
        let condition = tidy(condition.clone()).ok()?;
        let mut bounds: Vec<Self> = Vec::new();
        for (earlier, later, least) in
            split_conjunction(&condition).into_iter().flat_map(|c| orderings(c, both))
        {
            let found = if is_of(&earlier, left) && is_of(&later, right) {
                Self { left: earlier, right: later, low: Some(least), high: None }
            } else if is_of(&later, left) && is_of(&earlier, right) {
                Self { left: later, right: earlier, low: None, high: least.checked_neg() }
            } else {
                continue;
            };
            match bounds.iter_mut().find(|known| known.left == found.left && known.right == found.right) {
                Some(known) => {
                    known.low = known.low.max(found.low);
                    known.high = known.high.into_iter().chain(found.high).min();
                }
                None => bounds.push(found),
            }
        }
        bounds.into_iter().filter(|bound| bound.width().is_some()).min_by_key(Self::width)
    }

    /// In microseconds.
    fn width(&self) -> Option<i64> {
        self.high?.checked_sub(self.low?)
    }

    /// Each side by its time in microseconds. The slack covers times that are finer than that.
    pub fn ranges(&self) -> Option<Ranges> {
        const SLACK: i64 = 2;
        let [left, right] =
            [&self.left, &self.right].map(|time| cast(cast(time.clone(), timestamp_type()), DataType::Int64));
        let (low, high) = (self.low?.checked_sub(SLACK)?, self.high?.checked_add(SLACK)?);
        // A sum that wrapped around would lose matches, so one that could is no bound.
        let is_modest = |shift: i64| shift.unsigned_abs() < 1 << 58;
        let from_left = [low, high].map(|shift| is_modest(shift).then(|| left.clone() + lit(shift)));
        let from_right = [high, low].map(|shift| is_modest(shift).then(|| right.clone() - lit(shift)));
        Some(Ranges { bounds: [from_left, from_right], sorted_by: [Some(left), Some(right)] })
    }
}

/// What one comparison says, as triples: `later - earlier` is at least this much.
fn orderings(comparison: &Expr, schema: &DFSchema) -> Vec<(Expr, Expr, i64)> {
    let Expr::BinaryExpr(BinaryExpr { left, op, right }) = comparison else { return Vec::new() };
    let sides = match op {
        Operator::Lt | Operator::LtEq => vec![(left, right)],
        Operator::Gt | Operator::GtEq => vec![(right, left)],
        Operator::Eq => vec![(left, right), (right, left)],
        _ => Vec::new(),
    };
    let ordering = |(small, large): (&Expr, &Expr)| {
        if let Some((later, earlier, length)) = difference(large, small) {
            return Some((earlier, later, length));
        }
        if let Some((earlier, later, length)) = difference(small, large) {
            return Some((earlier, later, length.checked_neg()?));
        }
        let ((earlier, a), (later, b)) = (shifted(small, schema)?, shifted(large, schema)?);
        Some((earlier, later, a.low.checked_sub(b.high)?))
    };
    sides.into_iter().filter_map(|(small, large)| ordering((small, large))).collect()
}

fn is_time(expr: &Expr, schema: &DFSchema) -> bool {
    matches!(expr.get_type(schema), Ok(DataType::Timestamp(..) | DataType::Date32))
}

fn call(expr: &Expr) -> Option<(&str, &[Expr])> {
    let Expr::ScalarFunction(call) = expr else { return None };
    Some((call.name(), &call.args))
}

fn integer(expr: &Expr) -> Option<i64> {
    let value = expr.as_literal().filter(|value| {
        matches!(value.data_type(), DataType::Int32 | DataType::Int64 | DataType::Decimal128(_, 0))
    })?;
    value.cast_to(&DataType::Int64).ok()?.try_into().ok()
}

/// Reads `a - b` of two times, and the microseconds of the constant that it is compared with.
fn difference(expr: &Expr, constant: &Expr) -> Option<(Expr, Expr, i64)> {
    let (a, b, unit) = match call(expr)? {
        ("span", [interval]) if let Some(("difference", [a, b])) = call(interval) => (a, b, 1),
        ("days_between", [a, b]) => (a, b, 24 * HOUR),
        _ => return None,
    };
    Some((in_utc(a).clone(), in_utc(b).clone(), integer(constant)?.checked_mul(unit)?))
}

/// Without the casts that leave a time where it is.
fn in_utc(time: &Expr) -> &Expr {
    match call(time) {
        Some(("midnight", [inner])) => in_utc(inner),
        Some(("instant" | "wall_clock", [inner, zone])) if *zone == lit("UTC") => in_utc(inner),
        _ => time,
    }
}

/// Reads a time plus or minus constants.
fn shifted(expr: &Expr, schema: &DFSchema) -> Option<(Expr, Range)> {
    let expr = Some(in_utc(expr)).filter(|expr| is_time(expr, schema))?;
    let Some((op @ ("add" | "subtract"), [time, by])) = call(expr) else {
        return Some((expr.clone(), Range { low: 0, high: 0 }));
    };
    let by = length(by)?;
    let by =
        if op == "add" { by } else { Range { low: by.high.checked_neg()?, high: by.low.checked_neg()? } };
    let (time, so_far) = shifted(time, schema)?;
    Some((time, Range { low: so_far.low.checked_add(by.low)?, high: so_far.high.checked_add(by.high)? }))
}

/// The length of a constant interval, or of a number of days. A view is in UTC, so only months vary.
fn length(expr: &Expr) -> Option<Range> {
    let (months, days, micros) = match *expr.as_literal()? {
        ScalarValue::IntervalMonthDayNano(Some(span)) => {
            (i64::from(span.months), span.days.into(), span.nanoseconds / 1000)
        }
        _ => (0, integer(expr)?, 0),
    };
    let middle = (30 * months).checked_add(days)?.checked_mul(24 * HOUR)?.checked_add(micros)?;
    let slack = if months == 0 { 0 } else { (4 + 2 * months.abs()).checked_mul(24 * HOUR)? };
    Some(Range { low: middle.checked_sub(slack)?, high: middle.checked_add(slack)? })
}
