//! Expressions of a timestamp column that change only from one bucket of time to the next.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{LazyLock, Mutex, PoisonError};

use arrow::array::timezone::Tz;
use arrow::datatypes::{DataType, TimeUnit};
use chrono::{DateTime, Offset, TimeZone};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, Operator};

use super::conditions::comparison;
use super::grid::{ALWAYS, DAY, Grid, SECOND, overlap};
use crate::catalog::timestamp_type;

/// From 1900 to 2096. Further out, a cast to nanoseconds overflows, and a float of seconds
/// rounds the last microsecond of a bucket into the next.
const ORDINARY: Range<i64> = -25_567 * DAY..46_021 * DAY;
/// Before the 1970s, many zones were odd minutes and seconds away from UTC.
const ZONED: Range<i64> = 0..ORDINARY.end;

pub(super) struct Step<'a> {
    pub column: &'a str,
    /// The expression has one value in each of these buckets.
    pub grid: Grid,
    /// The times for which that is certain.
    pub trusted: Range<i64>,
    /// Whether the value is the bucket's start: a timestamp, a date, or seconds since 1970.
    pub is_start: bool,
}

impl<'a> Step<'a> {
    pub fn of(expr: &'a Expr, schema: &DFSchema) -> Option<Self> {
        match expr {
            Expr::ScalarFunction(call) => match (call.name(), &call.args[..]) {
                ("date_trunc", [unit, time]) => {
                    Time::of(time, schema)?.local(truncation(&text(unit)?)?, true)
                }
                ("date_part", [unit, time]) => Time::of(time, schema)?.local(part(&text(unit)?)?, false),
                ("date_bin", [width, time, origin @ ..]) => {
                    Some(Time::of(time, schema)?.absolute(bins(width, origin.first())?, true))
                }
                ("floor", [quotient]) => {
                    let (time, seconds) = epoch_over(quotient, schema)?;
                    Some(time.absolute(Grid::every(seconds * SECOND), seconds == 1))
                }
                ("to_timestamp", [seconds]) => Self::seconds(seconds, schema),
                _ => None,
            },
            Expr::BinaryExpr(BinaryExpr { left, op: Operator::Multiply, right }) => {
                let (index, factor) = if left.as_literal().is_some() { (right, left) } else { (left, right) };
                let Expr::ScalarFunction(call) = index.as_ref() else { return None };
                let step = Self::of(index, schema).filter(|_| call.name() == "floor")?;
                let is_start = step.grid == Grid::every(whole_seconds(factor)? * SECOND);
                Some(Self { is_start, ..step })
            }
            Expr::Cast(cast) => match (cast.field.data_type(), Time::of(&cast.expr, schema)) {
                (DataType::Date32, Some(time)) => time.local(Grid::every(DAY), true),
                (DataType::Date32, None) if cast.expr.get_type(schema).ok()? == timestamp_type() => {
                    let whole_days = |step: &Self| step.is_start && Grid::every(DAY).nests_in(step.grid);
                    Self::of(&cast.expr, schema).filter(whole_days)
                }
                (DataType::Int64, None) => Self::seconds(&cast.expr, schema),
                _ => None,
            },
            _ => None,
        }
    }

    /// A bucket's start as a float of seconds.
    fn seconds(expr: &'a Expr, schema: &DFSchema) -> Option<Self> {
        Self::of(expr, schema)
            .filter(|step| step.is_start && expr.get_type(schema).ok() == Some(DataType::Float64))
    }
}

/// The timestamp column that a condition compares with a constant, and the times that pass.
pub(super) fn time_bound(condition: &Expr) -> Option<(&str, Range<i64>)> {
    let (Expr::Column(column), op, &ScalarValue::TimestampMicrosecond(Some(time), _)) =
        comparison(condition)?
    else {
        return None;
    };
    // The extremes would be taken for no bound.
    let next = (ALWAYS.start < time && time < ALWAYS.end - 1).then(|| time + 1)?;
    let range = match op {
        Operator::Gt => next..ALWAYS.end,
        Operator::GtEq => time..ALWAYS.end,
        Operator::Lt => ALWAYS.start..time,
        Operator::LtEq => ALWAYS.start..next,
        _ => return None,
    };
    Some((column.name(), range))
}

/// A timestamp column, perhaps seen in nanoseconds or in another zone.
struct Time<'a> {
    column: &'a str,
    zone: Option<&'a str>,
    trusted: Range<i64>,
}

impl<'a> Time<'a> {
    fn of(expr: &'a Expr, schema: &DFSchema) -> Option<Self> {
        match expr {
            Expr::Column(column) if expr.get_type(schema).ok()? == timestamp_type() => {
                Some(Self { column: column.name(), zone: None, trusted: ALWAYS })
            }
            // A cast that drops the zone is left out: giving it another one afterwards moves the instant.
            Expr::Cast(cast) => {
                let DataType::Timestamp(TimeUnit::Microsecond | TimeUnit::Nanosecond, Some(zone)) =
                    cast.field.data_type()
                else {
                    return None;
                };
                let zone = Some(zone.as_ref()).filter(|zone| !matches!(*zone, "UTC" | "+00:00"));
                Some(Self { zone, trusted: ORDINARY, ..Self::of(&cast.expr, schema)? })
            }
            _ => None,
        }
    }

    /// For a function that counts from 1970, whatever the zone.
    fn absolute(self, grid: Grid, is_start: bool) -> Step<'a> {
        Step { column: self.column, grid, trusted: ORDINARY, is_start }
    }

    /// For a function of the local calendar, which has `grid` in UTC.
    fn local(self, grid: Grid, is_start: bool) -> Option<Step<'a>> {
        let Self { column, zone, trusted } = self;
        let Some(zone) = zone else { return Some(Step { column, grid, trusted, is_start }) };
        let grid = Grid::every(gcd(grain(zone)?, grid.length().min(DAY)));
        Some(Step { column, grid, trusted: overlap(&trusted, &ZONED), is_start: false })
    }
}

fn text(expr: &Expr) -> Option<String> {
    Some(expr.as_literal()?.try_as_str()??.to_lowercase())
}

fn truncation(unit: &str) -> Option<Grid> {
    Some(match unit {
        "millisecond" => Grid::every(SECOND / 1000),
        "second" => Grid::every(SECOND),
        "minute" => Grid::every(60 * SECOND),
        "hour" => Grid::every(3600 * SECOND),
        "day" => Grid::every(DAY),
        // The first Monday of 1970.
        "week" => Grid::Fixed { width: 7 * DAY, origin: 4 * DAY },
        "month" => Grid::months(1, 0)?,
        "quarter" => Grid::months(3, 0)?,
        "year" => Grid::months(12, 0)?,
        _ => return None,
    })
}

fn part(unit: &str) -> Option<Grid> {
    match unit {
        "dow" | "isodow" | "doy" => truncation("day"),
        "isoyear" => truncation("week"),
        other => truncation(other),
    }
}

fn bins(width: &Expr, origin: Option<&Expr>) -> Option<Grid> {
    let origin = match origin.map(Expr::as_literal) {
        None => 0,
        Some(Some(&ScalarValue::TimestampNanosecond(Some(nanos), _))) if nanos % 1000 == 0 => nanos / 1000,
        _ => return None,
    };
    let &ScalarValue::IntervalMonthDayNano(Some(width)) = width.as_literal()? else { return None };
    let grid = match (width.months, width.days, width.nanoseconds) {
        (months, 0, 0) => Grid::months(months.into(), origin)?,
        (0, days, nanos) if nanos % 1000 == 0 => {
            Grid::Fixed { width: i64::from(days).checked_mul(DAY)?.checked_add(nanos / 1000)?, origin }
        }
        _ => return None,
    };
    (ORDINARY.contains(&origin) && (1..=3660 * DAY).contains(&grid.length())).then_some(grid)
}

/// Reads `extract(epoch from time) / seconds`. The simplifier drops a division by one.
fn epoch_over<'a>(quotient: &'a Expr, schema: &DFSchema) -> Option<(Time<'a>, i64)> {
    let (epoch, seconds) = match quotient {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Divide, right }) => {
            (left.as_ref(), whole_seconds(right)?)
        }
        _ => (quotient, 1),
    };
    let Expr::ScalarFunction(call) = epoch else { return None };
    // A float of nanoseconds is not exact even today, so the column must not be cast.
    let ("date_part", [unit, time @ Expr::Column(_)]) = (call.name(), &call.args[..]) else { return None };
    (text(unit)? == "epoch").then_some((Time::of(time, schema)?, seconds))
}

fn whole_seconds(expr: &Expr) -> Option<i64> {
    let &ScalarValue::Float64(Some(seconds)) = expr.as_literal()? else { return None };
    (seconds.fract() == 0.0 && (1.0..1e9).contains(&seconds)).then_some(seconds as i64)
}

/// The longest span that divides a day, each of the zone's offsets in [`ZONED`], and each time at which its
/// offset changes. Within a UTC bucket of that span, the local date and offset stay the same.
fn grain(zone: &str) -> Option<i64> {
    static KNOWN: LazyLock<Mutex<HashMap<String, i64>>> = LazyLock::new(Mutex::default);
    let known = || KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(&grain) = known().get(zone) {
        return Some(grain);
    }
    let rules: Tz = zone.parse().ok()?;
    let offset = |second: i64| {
        let time = DateTime::from_timestamp(second, 0).unwrap_or_default().naive_utc();
        i64::from(rules.offset_from_utc_datetime(&time).fix().local_minus_utc())
    };
    let (day, mut at) = (DAY / SECOND, ZONED.start / SECOND);
    let (mut seconds, mut current) = (day, offset(at));
    // No zone has changed its offset and changed it back within a day.
    while at < ZONED.end / SECOND {
        seconds = gcd(seconds, current);
        let (mut before, mut after) = (at, at + day);
        if offset(after) != current {
            while after - before > 1 {
                let middle = before.midpoint(after);
                if offset(middle) == current { before = middle } else { after = middle }
            }
            (seconds, current) = (gcd(seconds, after), offset(after));
        }
        at = after;
    }
    known().insert(zone.into(), seconds * SECOND);
    Some(seconds * SECOND)
}

fn gcd(a: i64, b: i64) -> i64 {
    if b == 0 { a.abs() } else { gcd(b, a % b) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_zones_grain_divides_its_offsets_and_its_changes() {
        let minutes = |zone| grain(zone).map(|grain| grain / (60 * SECOND));
        assert_eq!(minutes("Europe/Berlin"), Some(60));
        assert_eq!(minutes("Asia/Kolkata"), Some(30));
        assert_eq!(minutes("-06:00"), Some(360));
        // Its clocks used to change at one minute past midnight.
        assert_eq!(minutes("America/St_Johns"), Some(1));
        assert_eq!(minutes("Middle/Earth"), None);
    }
}
