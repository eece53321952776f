//! Finding the time bound in a join's condition.

use arrow::datatypes::DataType;
use datafusion::common::{DFSchema, DFSchemaRef, ScalarValue};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, Operator, cast, lit};

use crate::catalog::timestamp_type;
use crate::sql;

const HOUR: i64 = 3_600_000_000;
/// Narrower buckets would find no fewer rows in practice.
const MIN_BUCKET: i64 = 1_000_000;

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
    pub fn find(condition: &Expr, both: &DFSchemaRef, left: &DFSchema, right: &DFSchema) -> Option<Self> {
        let condition = sql::simplify(condition, both).ok()?;
        let within = |expr: &Expr, side: &DFSchema| {
            expr.any_column_refs() && expr.column_refs().iter().all(|column| side.has_column(column))
        };
        let mut bounds: Vec<Self> = Vec::new();
        for (earlier, later, least) in
            split_conjunction(&condition).into_iter().flat_map(|c| orderings(c, both))
        {
            let found = if within(&earlier, left) && within(&later, right) {
                Self { left: earlier, right: later, low: Some(least), high: None }
            } else if within(&later, left) && within(&earlier, right) {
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

    /// The width of a bucket in microseconds. The slack covers times that are finer than that.
    pub fn width(&self) -> Option<i64> {
        Some(self.high?.checked_sub(self.low?)?.checked_add(4)?.max(MIN_BUCKET))
    }

    /// The bucket of a left row, and of a right row.
    pub fn buckets(&self) -> Option<[Expr; 2]> {
        let micros = |time: &Expr| cast(cast(time.clone(), timestamp_type()), DataType::Int64);
        let (width, shift) = (self.width()?, self.low?.checked_sub(2)?);
        Some([(micros(&self.left) + lit(shift)) / lit(width), micros(&self.right) / lit(width)])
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
        if let Some(((later, earlier), length)) = difference(large, schema).zip(length(small)) {
            return Some((earlier, later, length.low));
        }
        if let Some(((earlier, later), length)) = difference(small, schema).zip(length(large)) {
            return Some((earlier, later, length.high.checked_neg()?));
        }
        let ((earlier, a), (later, b)) = (shifted(small, schema)?, shifted(large, schema)?);
        Some((earlier, later, a.low.checked_sub(b.high)?))
    };
    sides.into_iter().filter_map(|(small, large)| ordering((small, large))).collect()
}

pub(super) fn is_time(expr: &Expr, schema: &DFSchema) -> bool {
    matches!(expr.get_type(schema), Ok(DataType::Timestamp(..) | DataType::Date32))
}

/// Reads `a - b` of two times.
fn difference(expr: &Expr, schema: &DFSchema) -> Option<(Expr, Expr)> {
    match expr {
        Expr::Cast(inner) if matches!(expr.get_type(schema), Ok(DataType::Interval(_))) => {
            difference(&inner.expr, schema)
        }
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Minus, right })
            if is_time(left, schema) && is_time(right, schema) =>
        {
            Some((*left.clone(), *right.clone()))
        }
        _ => None,
    }
}

/// Reads a time plus or minus constant intervals.
fn shifted(expr: &Expr, schema: &DFSchema) -> Option<(Expr, Range)> {
    if let Expr::BinaryExpr(BinaryExpr { left, op: op @ (Operator::Plus | Operator::Minus), right }) = expr {
        let (time, by) = match (length(left), length(right)) {
            (_, Some(by)) if *op == Operator::Minus => {
                (left, Range { low: by.high.checked_neg()?, high: by.low.checked_neg()? })
            }
            (_, Some(by)) => (left, by),
            (Some(by), _) => (right, by),
            _ => return None,
        };
        // A date plus hours is cut back to a date.
        let cut = if matches!(time.get_type(schema), Ok(DataType::Date32)) { 24 * HOUR } else { 0 };
        let (time, so_far) = shifted(time, schema)?;
        let (low, high) = (so_far.low.checked_add(by.low)?, so_far.high.checked_add(by.high)?);
        return Some((time, Range { low: low.checked_sub(cut)?, high: high.checked_add(cut)? }));
    }
    is_time(expr, schema).then(|| (expr.clone(), Range { low: 0, high: 0 }))
}

/// The length of a constant interval. Months vary, and so do days in a zone with daylight saving.
fn length(expr: &Expr) -> Option<Range> {
    let kind = DataType::Interval(arrow::datatypes::IntervalUnit::MonthDayNano);
    let value = expr
        .as_literal()
        .filter(|value| matches!(value.data_type(), DataType::Interval(_) | DataType::Duration(_)))?;
    let ScalarValue::IntervalMonthDayNano(Some(interval)) = value.cast_to(&kind).ok()? else { return None };
    let (months, days) = (i64::from(interval.months), i64::from(interval.days));
    let slack_hours = if months != 0 { 24 * 4 + 24 * 2 * months.abs() } else { 2 * i64::from(days != 0) };
    let middle = ((30 * months + days) * 24).checked_mul(HOUR)?.checked_add(interval.nanoseconds / 1000)?;
    let slack = slack_hours.checked_mul(HOUR)?.checked_add(i64::from(interval.nanoseconds % 1000 != 0))?;
    Some(Range { low: middle.checked_sub(slack)?, high: middle.checked_add(slack)? })
}
