//! Time. As in Postgres there are two kinds of timestamp, and `AT TIME ZONE` turns each into the other:
//!
//! ```text
//! instant (TIMESTAMPTZ, and every stream's TIMESTAMP)   2026-03-10 20:00:00+00
//!     AT TIME ZONE 'Asia/Tokyo'
//! wall-clock time (TIMESTAMP)                           2026-03-11 05:00:00
//! ```
//!
//! Where the two meet, or where an instant needs a calendar, the session's zone decides. That zone is written into
//! the plan as an argument, so plans of two sessions are equal only if they mean the same.

mod calendar;
mod functions;
mod interval;
mod literal;
mod template;
mod zone;

use arrow::datatypes::{DataType, IntervalMonthDayNano, i256};
use datafusion::common::ScalarValue;

pub use self::calendar::date_text;
use self::calendar::{DAY, SECOND, Unit, checked};
pub(super) use self::functions::{call, extract};
pub(super) use self::interval::Interval;
use self::literal::Written;
pub use self::zone::Zone;
use super::calls::Call;
use super::casts::{cast, to_common};
use super::kernel::{Prepared, Row, evaluate, strict};
use super::numbers::{Arithmetic, Decimal};
use super::types::{Class, Form, Type, Typed};
use super::{Context, refuse, shown};
use crate::Result;

pub fn wall_clock_text(time: i64) -> Result<String> {
    calendar::timestamp_text(time, "")
}

pub fn instant_text(instant: i64, zone: Zone) -> Result<String> {
    calendar::timestamp_text(zone.wall_clock(instant), &zone::offset_text(zone.offset_at(instant)))
}

pub fn interval_text(interval: IntervalMonthDayNano) -> String {
    Interval::from(interval).to_string()
}

/// Reads text as a cast to `to` does.
pub fn read_value(text: &str, to: &DataType, zone: Zone) -> Result<ScalarValue> {
    evaluate(&cast(&Context::new(zone), Typed::unknown(Some(text.into())), &Type::plain(to.clone()))?.expr)
}

fn zone_argument(zone: Zone) -> Typed {
    Typed::literal(zone.to_string())
}

/// `time AT TIME ZONE zone`.
fn at_zone(time: Typed, zone: Typed) -> Result<Typed> {
    let prepared = Prepared::new(&zone, Zone::in_sql)?;
    Ok(match time.class() {
        Class::Instant => {
            strict("wall_clock", [time, zone], Type::WALL_CLOCK.with(Form::Local), move |row| {
                Ok(prepared.get(row, 1)?.wall_clock(row.int(0)))
            })
        }
        _ => strict("instant", [time, zone], Type::instant(), move |row| {
            Ok(prepared.get(row, 1)?.instant(row.int(0)))
        }),
    })
}

/// What the session's clocks show at a timestamp of either kind. In UTC, an instant can stand for that.
fn on_the_clock(context: &Context, time: Typed) -> Typed {
    let zone = context.zone;
    match time.class() {
        Class::Instant if !zone.is_utc() => {
            strict("wall_clock", [time, zone_argument(zone)], Type::WALL_CLOCK, move |row| {
                Ok(zone.wall_clock(row.int(0)))
            })
        }
        _ => time,
    }
}

/// A cast from one type of time to another.
pub(super) fn convert(context: &Context, value: &Typed, to: &Type) -> Option<Typed> {
    use Class::*;
    let (value, kind, zone) = (value.clone(), to.clone(), context.zone);
    Some(match (value.class(), to.class()) {
        (Date, WallClock) => strict("midnight", [value], kind, |row| checked(row.int(0).checked_mul(DAY))),
        (Date, Instant) => convert(context, &convert(context, &value, &Type::WALL_CLOCK)?, to)?,
        (WallClock, Instant) => {
            strict("instant", [value, zone_argument(zone)], kind, move |row| Ok(zone.instant(row.int(0))))
        }
        (Instant, WallClock) => strict("wall_clock", [value, zone_argument(zone)], kind, move |row| {
            Ok(zone.wall_clock(row.int(0)))
        }),
        (WallClock | Instant, Date) => {
            strict("date", [on_the_clock(context, value)], kind, |row| Ok(row.int(0).div_euclid(DAY)))
        }
        (WallClock | Instant, Time) => {
            strict("time", [on_the_clock(context, value)], kind, |row| Ok(row.int(0).rem_euclid(DAY)))
        }
        (Interval, Time) => strict("time", [value], kind, |row| Ok(row.interval(0).micros.rem_euclid(DAY))),
        (Time, Interval) => strict("interval", [value], kind, |row| {
            Ok(self::Interval { micros: row.int(0), ..Default::default() })
        }),
        _ => return None,
    })
}

/// `TIMESTAMP(digits)`. Postgres counts from 2000, so a half goes away from that year.
pub(super) fn round_seconds(time: Typed, digits: u32) -> Typed {
    let (step, kind) = (10_i64.pow(6 - digits), time.kind.clone());
    let origin = if time.class() == Class::Time { 0 } else { 10_957 * DAY };
    strict("round_seconds", [time, Typed::literal(step)], kind, move |row| {
        let since = checked(Some(row.int(0)))? - origin;
        Ok(origin + (since + since.signum() * step / 2) / step * step)
    })
}

pub(super) fn to_text(context: &Context, value: Typed) -> Typed {
    let zone = context.zone;
    match value.class() {
        Class::Date => strict("to_text", [value], Type::TEXT, |row| date_text(row.int(0))),
        Class::Time => strict("to_text", [value], Type::TEXT, |row| Ok(calendar::clock_text(row.int(0)))),
        Class::WallClock => strict("to_text", [value], Type::TEXT, |row| wall_clock_text(row.int(0))),
        Class::Instant => strict("to_text", [value, zone_argument(zone)], Type::TEXT, move |row| {
            instant_text(row.int(0), zone)
        }),
        _ => strict("to_text", [value], Type::TEXT, |row| Ok(row.interval(0).to_string())),
    }
}

pub(super) fn from_text(context: &Context, text: Typed, to: Type) -> Typed {
    if let Some(word) = text.constant_text().map(|text| text.trim().to_ascii_lowercase())
        && let Some(days) = ["yesterday", "today", "tomorrow", "now"].iter().position(|known| *known == word)
        && to.class().is_dated()
    {
        context.note_unstable("now");
        let today = context.zone.wall_clock(context.now).div_euclid(DAY) as i32;
        let value = if word == "now" {
            now(context)
        } else {
            Typed::literal(ScalarValue::Date32(Some(today + days as i32 - 1)))
        };
        return convert(context, &value, &to).unwrap_or(value);
    }
    let zone = context.zone_of_text;
    match to.class() {
        Class::Date => strict("cast", [text], to, |row| Ok(Written::dated(row.text(0))?.0 / DAY)),
        Class::Time => strict("cast", [text], to, |row| match Written::read(row.text(0))?.time {
            Some(time) => Ok(time),
            None => refuse!("{} has no time of day", shown(row.text(0))),
        }),
        Class::WallClock => {
            strict("cast", [text], to, |row| Written::dated(row.text(0)).map(|(date, time, _)| date + time))
        }
        Class::Instant => strict("cast", [text, zone_argument(zone)], to, move |row| {
            let (date, time, own) = Written::dated(row.text(0))?;
            Ok(own.unwrap_or(zone).instant(date + time))
        }),
        _ => strict("cast", [text], to, |row| Interval::read(row.text(0), Unit::Second)),
    }
}

/// `INTERVAL 'text' [unit]`. A unit is that of a number alone, and drops what is smaller.
pub(super) fn interval_literal(text: &str, unit: Option<&str>) -> Result<Typed> {
    let unit = unit.map(Unit::read).transpose()?;
    let interval = Interval::read(text, unit.unwrap_or(Unit::Second))?;
    let interval = match unit {
        Some(unit @ (Unit::Minute | Unit::Hour | Unit::Day | Unit::Month | Unit::Year)) => {
            interval.truncated(unit)?
        }
        _ => interval,
    };
    Ok(Typed::literal(ScalarValue::IntervalMonthDayNano(Some(interval.stored()?))))
}

fn now(context: &Context) -> Typed {
    Typed::literal(ScalarValue::TimestampMicrosecond(Some(context.now), Some("UTC".into())))
}

/// The length by which an interval compares, in microseconds.
pub(super) fn span(interval: Typed) -> Typed {
    strict("span", [interval], Type::decimal(38, 0), |row| {
        Ok(Decimal::new(i256::from_i128(row.interval(0).span()), 0))
    })
}

/// Months and days move the clocks of `zone`, so a day may have 23 hours. The time part is exact.
#[inline]
pub(super) fn shifted(mut time: i64, by: Interval, zone: Zone) -> Result<i64> {
    if by.months != 0 {
        time = zone.instant(calendar::add_months(zone.wall_clock(time), by.months)?);
    }
    if by.days != 0 {
        time = zone.instant(checked(
            by.days.checked_mul(DAY).and_then(|days| zone.wall_clock(time).checked_add(days)),
        )?);
    }
    checked(time.checked_add(by.micros))
}

/// The zone whose calendar a timestamp follows. A wall-clock time has no changes of clocks.
pub(super) fn calendar_of(context: &Context, time: &Typed) -> (Zone, Option<Typed>) {
    let zone = if time.class() == Class::Instant { context.zone } else { Zone::UTC };
    (zone, (!zone.is_utc()).then(|| zone_argument(zone)))
}

/// `+`, `-`, `*` or `/` with a date, a time or an interval.
pub(super) fn arithmetic(call: &Call, op: Arithmetic, a: Typed, b: Typed) -> Result<Typed> {
    use Arithmetic::{Add, Divide, Multiply, Subtract};
    use Class::{Date, Instant, Integer, Interval as Span, Time, Unknown, WallClock};
    let (context, name) = (call.context, op.name());
    let signed = move |row: Row| if op == Subtract { row.interval(1).negated() } else { Ok(row.interval(1)) };
    let is_count = |value: &Typed| value.class() == Integer || value.kind.form == Form::Whole;
    Ok(match (a.class(), op, b.class()) {
        (Date | WallClock | Instant | Time | Span, Add, Unknown) => {
            arithmetic(call, op, a, cast(context, b, &Type::INTERVAL)?)?
        }
        (own, Subtract, Unknown) => {
            // Postgres reads it as the other operand's type, and refuses an interval here.
            let read = cast(context, b.clone(), &a.kind)
                .or_else(|error| cast(context, b, &Type::INTERVAL).map_err(|_| error))?;
            if own == Unknown { return Err(call.mismatch()) } else { arithmetic(call, op, a, read)? }
        }
        (Unknown, Subtract, _) => arithmetic(call, op, cast(context, a, &b.kind)?, b)?,
        (Span, Multiply | Divide, Unknown) => arithmetic(call, op, a, cast(context, b, &Type::DOUBLE)?)?,
        (Date, Add | Subtract, _) if is_count(&b) => strict(name, [a, b], Type::DATE, move |row| {
            let days = if op == Add {
                row.int(0).checked_add(row.int(1))
            } else {
                row.int(0).checked_sub(row.int(1))
            };
            Ok(checked(days.and_then(|days| days.checked_mul(DAY)))? / DAY)
        }),
        (Date, Subtract, Date) => {
            strict("days_between", [a, b], Type::INT, |row| Ok(row.int(0) - row.int(1)))
        }
        (Date, Add | Subtract, Span | Time) => arithmetic(call, op, cast(context, a, &Type::WALL_CLOCK)?, b)?,
        (WallClock | Instant, Add | Subtract, Time) => {
            arithmetic(call, op, a, cast(context, b, &Type::INTERVAL)?)?
        }
        (WallClock | Instant, Add | Subtract, Span) => {
            let (kind, (zone, argument)) = (a.kind.clone(), calendar_of(context, &a));
            strict(name, [a, b].into_iter().chain(argument), kind, move |row| {
                shifted(row.int(0), signed(row)?, zone)
            })
        }
        (from, Subtract, to) if from.is_dated() && to.is_dated() => {
            strict("difference", to_common(context, vec![a, b], "-")?.0, Type::INTERVAL, |row| {
                Ok(Interval::of_length(
                    row.int(0).checked_sub(row.int(1)).ok_or_else(calendar::out_of_range)?,
                ))
            })
        }
        (Time, Add | Subtract, Span) => {
            strict(
                name,
                [a, b],
                Type::TIME,
                move |row| Ok((row.int(0) + signed(row)?.micros).rem_euclid(DAY)),
            )
        }
        (Time, Subtract, Time) => strict(name, [a, b], Type::INTERVAL, |row| {
            Ok(Interval { micros: row.int(0) - row.int(1), ..Default::default() })
        }),
        (Span, Add | Subtract, Span) => {
            strict(name, [a, b], Type::INTERVAL, move |row| row.interval(0).plus(signed(row)?))
        }
        (Span, Multiply, factor) if factor.is_number() => {
            strict(name, [a, b], Type::INTERVAL, |row| row.interval(0).times(row.float(1)))
        }
        (Span, Divide, factor) if factor.is_number() => {
            strict(name, [a, b], Type::INTERVAL, |row| row.interval(0).divided_by(row.float(1)))
        }
        (Unknown | Span, Add, Date | WallClock | Instant | Time)
        | (Unknown, Add | Multiply, Span)
        | (Time, Add, Date | WallClock | Instant) => arithmetic(call, op, b, a)?,
        (_, Add, Date) if is_count(&a) => arithmetic(call, op, b, a)?,
        (factor, Multiply, Span) if factor.is_number() => arithmetic(call, op, b, a)?,
        _ => return Err(call.mismatch()),
    })
}

pub(super) fn negate(interval: Typed) -> Typed {
    strict("negate", [interval], Type::INTERVAL, |row| row.interval(0).negated())
}

/// `(start, end) OVERLAPS (start, end)`. An end may be given as an interval. A period holds its start, and not its end.
pub(super) fn overlaps(context: &Context, periods: [[Typed; 2]; 2]) -> Result<Typed> {
    let mut ends = Vec::new();
    for [start, end] in periods {
        let call = Call { context, name: "OVERLAPS", args: &[start.clone(), end.clone()] };
        let is_length = end.class() == Class::Interval;
        let end =
            if is_length { arithmetic(&call, Arithmetic::Add, context.repeat(&start)?, end)? } else { end };
        ends.extend([start, end]);
    }
    let (ends, kind) = to_common(context, ends, "OVERLAPS")?;
    if !kind.class().is_dated() && kind.class() != Class::Time {
        refuse!("OVERLAPS compares periods of time, and not {kind}");
    }
    Ok(super::kernel::lenient("overlaps", ends, Type::BOOLEAN, |row| {
        let period =
            |first: usize| match [first, first + 1].map(|arg| (!row.is_null(arg)).then(|| row.int(arg))) {
                [Some(a), Some(b)] => Some((a.min(b), Some(a.max(b)))),
                [a, b] => a.or(b).map(|known| (known, None)),
            };
        let Some((a, b)) = period(0).zip(period(2)) else { return Ok(None) };
        let (early, late) = if a.0 <= b.0 { (a, b) } else { (b, a) };
        Ok(match early.1 {
            Some(end) if early.0 < late.0 && late.0 < end => Some(true),
            Some(_) if late.1.is_some() => Some(early.0 == late.0),
            _ => None,
        })
    }))
}

/// An interval as whole numbers that can be summed, and back.
pub(super) fn parts(interval: &Typed) -> [Typed; 3] {
    let part = |name, of: fn(Interval) -> i64| {
        strict(name, [interval.clone()], Type::BIGINT, move |row| Ok(of(row.interval(0))))
    };
    [
        part("months_of", |span| span.months),
        part("days_of", |span| span.days),
        part("time_of", |span| span.micros),
    ]
}

pub(super) fn from_parts(parts: Vec<Typed>) -> Typed {
    strict("interval_of", parts, Type::INTERVAL, |row| {
        Ok(Interval { months: row.int(0), days: row.int(1), micros: row.int(2) })
    })
}

/// An interval as a number that sorts by its length and still holds its parts, and back.
pub(super) fn packed(interval: Typed) -> Typed {
    strict("packed", [interval], Type::decimal(76, 0), |row| {
        let interval = row.interval(0);
        let parts = u128::from(interval.months as u32) << 32 | u128::from(interval.days as u32);
        Ok(Decimal::new(i256::from_parts(parts, interval.span()), 0))
    })
}

pub(super) fn unpacked(number: Typed) -> Typed {
    strict("unpacked", [number], Type::INTERVAL, |row| {
        let (parts, span) = row.decimal(0).units().to_parts();
        let dated =
            Interval { months: ((parts >> 32) as i32).into(), days: (parts as i32).into(), micros: 0 };
        Ok(Interval { micros: (span - dated.span()) as i64, ..dated })
    })
}

/// A timestamp as JSON has it: `2026-03-10T20:00:00+00:00`.
pub(super) fn to_iso(context: &Context, time: Typed) -> Typed {
    let is_instant = time.class() == Class::Instant;
    strict("to_iso", [to_text(context, time)], Type::TEXT, move |row| {
        let text = row.text(0).replacen(' ', "T", 1);
        Ok(if is_instant && text[text.len() - 3..].starts_with(['+', '-']) { text + ":00" } else { text })
    })
}

/// Midnight of the session's today, as the kind of timestamp that `like` is.
fn today(context: &Context, like: &Type) -> Result<Typed> {
    context.note_unstable("current_date");
    cast(context, cast(context, now(context), &Type::DATE)?, like)
}

fn seconds(micros: i128) -> Decimal {
    Decimal::new(i256::from_i128(micros), SECOND.ilog10() as i32)
}
