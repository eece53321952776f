//! Expressions of a timestamp column that change only from one bucket of time to the next.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{LazyLock, Mutex, PoisonError};

use arrow::datatypes::DataType;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::{Expr, ExprSchemable, Operator};

use super::conditions::comparison;
use super::grid::{ALWAYS, DAY, Grid, SECOND};
use crate::catalog::timestamp_type;
use crate::meaning::Zone;

/// From 1900 to 2096. Further out, a float of seconds rounds the last microsecond of a bucket into the next.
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
        let Expr::ScalarFunction(call) = expr else { return None };
        match (call.name(), &call.args[..]) {
            ("date_trunc", [unit, time, zone @ ..]) => {
                Time::of(time, schema)?.seen_in(zone)?.local(truncation(text(unit)?)?, true)
            }
            ("extract", [unit, time, zone @ ..]) => {
                Time::of(time, schema)?.seen_in(zone)?.local(part(text(unit)?)?, false)
            }
            ("date_bin", [width, time, origin @ ..]) => {
                match (Time::of(time, schema)?, bins(width, origin.first())?) {
                    (time @ Time { zone: None, .. }, grid) => Some(time.absolute(grid, true)),
                    (time, Grid::Fixed { width, origin }) => {
                        time.local(Grid::every(gcd(gcd(width, origin), DAY)), false)
                    }
                    _ => None,
                }
            }
            ("date", [time]) => match Time::of(time, schema) {
                Some(time) => time.local(Grid::every(DAY), true),
                None => Self::of(time, schema)
                    .filter(|step| step.is_start && Grid::every(DAY).nests_in(step.grid)),
            },
            ("floor", [quotient, ..]) => {
                let (time, seconds) = epoch_over(quotient, schema)?;
                Some(time.absolute(Grid::every(seconds * SECOND), seconds == 1))
            }
            ("multiply", [left, right]) => {
                let (index, factor) = if left.as_literal().is_some() { (right, left) } else { (left, right) };
                let step = Self::of(index, schema)
                    .filter(|_| matches!(index, Expr::ScalarFunction(call) if call.name() == "floor"))?;
                let is_start = step.grid == Grid::every(whole_seconds(factor)? * SECOND);
                Some(Self { is_start, ..step })
            }
            ("to_timestamp", [seconds]) => Self::seconds(seconds, schema),
            ("canonical" | "widen" | "cast", [seconds]) if holds_seconds(expr, schema) => {
                Self::seconds(seconds, schema)
            }
            _ => None,
        }
    }

    /// A bucket's start as a number of seconds.
    fn seconds(expr: &'a Expr, schema: &DFSchema) -> Option<Self> {
        Self::of(expr, schema).filter(|step| step.is_start && holds_seconds(expr, schema))
    }
}

fn holds_seconds(expr: &Expr, schema: &DFSchema) -> bool {
    expr.get_type(schema)
        .is_ok_and(|kind| matches!(kind, DataType::Int64 | DataType::Float64) || kind.is_decimal())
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

/// A timestamp column, perhaps as the clocks of another zone show it.
struct Time<'a> {
    column: &'a str,
    zone: Option<Zone>,
}

impl<'a> Time<'a> {
    fn of(expr: &'a Expr, schema: &DFSchema) -> Option<Self> {
        match expr {
            Expr::Column(column) if expr.get_type(schema).ok()? == timestamp_type() => {
                Some(Self { column: column.name(), zone: None })
            }
            Expr::ScalarFunction(call) if call.name() == "wall_clock" => {
                Self::of(&call.args[0], schema)?.seen_in(&call.args[1..])
            }
            _ => None,
        }
    }

    /// `zone` is a function's last argument, if it has that one.
    fn seen_in(self, zone: &[Expr]) -> Option<Self> {
        match (self.zone, zone) {
            (_, []) => Some(self),
            (None, [zone]) => Some(Self {
                zone: Some(Zone::in_sql(text(zone)?).ok()?).filter(|zone| !zone.is_utc()),
                ..self
            }),
            _ => None,
        }
    }

    /// For a function that counts from 1970, whatever the zone.
    fn absolute(self, grid: Grid, is_start: bool) -> Step<'a> {
        Step { column: self.column, grid, trusted: ORDINARY, is_start }
    }

    /// For a function of the local calendar, which has `grid` in UTC.
    fn local(self, grid: Grid, is_start: bool) -> Option<Step<'a>> {
        let Self { column, zone } = self;
        let Some(zone) = zone else { return Some(Step { column, grid, trusted: ALWAYS, is_start }) };
        let grid = Grid::every(gcd(grain(zone), grid.length().min(DAY)));
        Some(Step { column, grid, trusted: ZONED, is_start: false })
    }
}

fn text(expr: &Expr) -> Option<&str> {
    expr.as_literal()?.try_as_str()?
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
        // These have fractions.
        "second" | "millisecond" => None,
        "dow" | "isodow" | "doy" => truncation("day"),
        "isoyear" => truncation("week"),
        other => truncation(other),
    }
}

fn bins(width: &Expr, origin: Option<&Expr>) -> Option<Grid> {
    let origin = match origin.map(Expr::as_literal) {
        None => 0,
        Some(Some(&ScalarValue::TimestampMicrosecond(Some(origin), _))) => origin,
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

/// Reads `extract(epoch from time) / seconds`, or the same without a division.
fn epoch_over<'a>(quotient: &'a Expr, schema: &DFSchema) -> Option<(Time<'a>, i64)> {
    let Expr::ScalarFunction(call) = quotient else { return None };
    match (call.name(), &call.args[..]) {
        ("divide", [epoch, seconds]) if let (time, 1) = epoch_over(epoch, schema)? => {
            Some((time, whole_seconds(seconds)?))
        }
        ("extract", [unit, time @ Expr::Column(_)]) if text(unit)? == "epoch" => {
            Some((Time::of(time, schema)?, 1))
        }
        _ => None,
    }
}

fn whole_seconds(expr: &Expr) -> Option<i64> {
    let seconds = f64::try_from(expr.as_literal()?.cast_to(&DataType::Float64).ok()?).ok()?;
    (seconds.fract() == 0.0 && (1.0..1e9).contains(&seconds)).then_some(seconds as i64)
}

/// The longest span that divides a day, each of the zone's offsets in [`ZONED`], and each time at which its
/// offset changes. Within a UTC bucket of that span, the local date and offset stay the same.
fn grain(zone: Zone) -> i64 {
    static KNOWN: LazyLock<Mutex<HashMap<String, i64>>> = LazyLock::new(Mutex::default);
    let known = || KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(&grain) = known().get(&zone.to_string()) {
        return grain;
    }
    let offset = |second: i64| i64::from(zone.offset_at(second * SECOND));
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
    known().insert(zone.to_string(), seconds * SECOND);
    seconds * SECOND
}

fn gcd(a: i64, b: i64) -> i64 {
    if b == 0 { a.abs() } else { gcd(b, a % b) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_zones_grain_divides_its_offsets_and_its_changes() {
        let minutes = |zone| Zone::in_sql(zone).ok().map(|zone| grain(zone) / (60 * SECOND));
        assert_eq!(minutes("Europe/Berlin"), Some(60));
        assert_eq!(minutes("Asia/Kolkata"), Some(30));
        assert_eq!(minutes("-06:00"), Some(360));
        // Its clocks used to change at one minute past midnight.
        assert_eq!(minutes("America/St_Johns"), Some(1));
        assert_eq!(minutes("Middle/Earth"), None);
    }
}
