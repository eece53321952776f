//! The functions of dates, times and intervals.

use arrow::datatypes::i256;

use super::calendar::{self, DAY, HOUR, MINUTE, SECOND, Unit, checked, make_date, make_time};
use super::template::{Template, is_strftime};
use super::{Interval, Zone, at_zone, calendar_of, now, on_the_clock, seconds, today, zone_argument};
use crate::Result;
use crate::meaning::calls::Call;
use crate::meaning::casts::{cast, to_common};
use crate::meaning::kernel::{Prepared, Row, strict};
use crate::meaning::numbers::{self, Decimal};
use crate::meaning::types::{Class, Form, Type, Typed};
use crate::meaning::{Context, builtin, refuse};

pub(in crate::meaning) fn call(call: &Call) -> Result<Option<Typed>> {
    let context = call.context;
    let at_present = |kind: &Type| {
        context.note_unstable(call.name);
        cast(context, now(context), kind)
    };
    Ok(Some(match (call.name, call.args.len()) {
        (
            "now" | "current_timestamp" | "transaction_timestamp" | "statement_timestamp" | "clock_timestamp",
            0,
        ) => at_present(&Type::instant())?,
        ("current_date" | "today", 0) => at_present(&Type::DATE)?,
        ("current_time" | "localtime", 0) => at_present(&Type::TIME)?,
        ("localtimestamp", 0) => at_present(&Type::WALL_CLOCK)?,
        ("timezone", 2) => {
            let zone = match call.class(0) {
                Class::Interval => {
                    strict("zone_of", [call.args[0].clone()], Type::TEXT, |row| match row.interval(0) {
                        Interval { months: 0, days: 0, micros } if micros.abs() < DAY => {
                            Ok(Zone::Fixed((micros / SECOND) as i32).to_string())
                        }
                        other => refuse!("the interval '{other}' is not the offset of a time zone"),
                    })
                }
                _ => call.of_type(0, &Type::TEXT)?,
            };
            at_zone(call.timestamp(1)?, zone)?
        }
        ("to_local_time", 1) => cast(context, call.timestamp(0)?, &Type::WALL_CLOCK)?,
        ("date", 1) => cast(context, call.args[0].clone(), &Type::DATE)?,
        ("date_trunc" | "datetrunc", 2 | 3) => date_trunc(call)?,
        ("date_part" | "datepart", 2) => {
            extract(context, call.of_type(0, &Type::TEXT)?, call.args[1].clone(), true)?
        }
        ("date_bin", 2 | 3) => date_bin(call)?,
        ("age", 1 | 2) => {
            let mut times = vec![call.timestamp(0)?];
            match call.args.len() {
                1 => times.insert(0, today(context, &times[0].kind)?),
                _ if call.args.iter().any(|arg| arg.class() == Class::WallClock) => {
                    times = call.args.to_vec()
                }
                _ => times.push(call.timestamp(1)?),
            }
            let (times, kind) = to_common(context, times, "age")?;
            if !kind.class().is_dated() {
                return Ok(None);
            }
            // The instants decide the sign, also where the clocks went back between them.
            let (zone, zone_name) = calendar_of(context, &times[0]);
            strict("age", times.into_iter().chain(zone_name), Type::INTERVAL, move |row| {
                calendar::age(
                    zone.wall_clock(row.int(0)),
                    zone.wall_clock(row.int(1)),
                    row.int(0) < row.int(1),
                )
            })
        }
        ("justify_hours", 1) => justify("justify_hours", call, true, false)?,
        ("justify_days", 1) => justify("justify_days", call, false, true)?,
        ("justify_interval", 1) => justify("justify_interval", call, true, true)?,
        ("isfinite", 1) if call.class(0).is_dated() || call.class(0) == Class::Interval => {
            strict("isfinite", call.args.to_vec(), Type::BOOLEAN, |_| Ok(true))
        }
        ("make_date", 3) => strict("make_date", fields(call, 3)?, Type::DATE, |row| Ok(date_in(row)? / DAY)),
        ("make_time", 3) => strict("make_time", fields(call, 2)?, Type::TIME, |row| time_in(row, 0)),
        ("make_timestamp" | "make_timestamptz", 6) | ("make_timestamptz", 7) => {
            let time = strict("make_timestamp", fields(call, 5)?, Type::WALL_CLOCK, |row| {
                Ok(date_in(row)? + time_in(row, 3)?)
            });
            match call.args.len() {
                // Here an offset is as in a timestamp, and not by POSIX's rule.
                7 => strict("instant_at", [time, call.text(6)?], Type::instant(), |row| {
                    let zone = super::zone::offset(row.text(1)).map(Zone::Fixed);
                    Ok(zone.map_or_else(|| Zone::in_sql(row.text(1)), Ok)?.instant(row.int(0)))
                }),
                _ if call.name == "make_timestamp" => time,
                _ => cast(context, time, &Type::instant())?,
            }
        }
        ("make_interval", ..=7) => {
            let padded: Vec<_> =
                call.args.iter().cloned().chain(std::iter::repeat(Typed::literal(0))).take(7).collect();
            strict("make_interval", fields(&Call { args: &padded, ..*call }, 6)?, Type::INTERVAL, |row| {
                let [years, months, weeks, days, hours, minutes] = [0, 1, 2, 3, 4, 5].map(|arg| row.int(arg));
                let whole = Interval {
                    months: years * 12 + months,
                    days: weeks * 7 + days,
                    micros: hours * HOUR + minutes * MINUTE,
                };
                whole.plus(Interval::of_seconds(row.float(6))?)
            })
        }
        ("to_char" | "date_format" | "to_date" | "to_timestamp", 2..)
            if call.args[1].constant_text().is_some_and(is_strftime) =>
        {
            let mut args = call.args.to_vec();
            args[0] = if args[0].class() == Class::Instant && !context.zone.is_utc() {
                on_the_clock(context, args[0].clone())
            } else {
                args[0].clone()
            };
            let result = builtin::named(context, call.name, &args)?;
            let has_offset = args[1..]
                .iter()
                .filter_map(Typed::constant_text)
                .any(|format| ["z", "%s", "%+"].iter().any(|field| format.contains(field)));
            match result.class() {
                Class::Instant if !has_offset && !context.zone_of_text.is_utc() => {
                    at_zone(at_zone(result, zone_argument(Zone::UTC))?, zone_argument(context.zone_of_text))?
                }
                _ => result,
            }
        }
        ("to_char" | "date_format", 2) => to_char(call)?,
        ("to_timestamp", 1) if call.class(0).is_number() || is_number(&call.args[0]) => {
            strict("to_timestamp", [call.number(0)?], Type::instant(), |row| {
                // Postgres counts from 2000, and rounds there.
                let micros = ((row.float(0) - 946_684_800.0) * 1e6).round_ties_even();
                checked((micros.abs() < 9e18).then(|| micros as i64 + 946_684_800 * SECOND))
            })
        }
        ("to_timestamp", 1) => cast(context, call.args[0].clone(), &Type::instant())?,
        ("to_date", 1) => cast(context, call.args[0].clone(), &Type::DATE)?,
        ("to_timestamp", 2) => {
            let (template, zone) = (Prepared::new(&call.args[1], Template::read)?, context.zone_of_text);
            strict(
                "to_timestamp",
                [call.text(0)?, call.text(1)?, zone_argument(zone)],
                Type::instant(),
                move |row| {
                    let (time, own) = template.get(row, 1)?.parse(row.text(0))?;
                    Ok(own.unwrap_or(zone).instant(time))
                },
            )
        }
        ("to_date", 2) => {
            let template = Prepared::new(&call.args[1], Template::read)?;
            strict("to_date", call.texts()?, Type::DATE, move |row| {
                Ok(template.get(row, 1)?.parse(row.text(0))?.0.div_euclid(DAY))
            })
        }
        _ => return Ok(None),
    }))
}

fn is_number(value: &Typed) -> bool {
    value.constant_text().is_some_and(|text| text.trim().parse::<f64>().is_ok())
}

/// So many integers, and then perhaps the seconds.
fn fields(call: &Call, integers: usize) -> Result<Vec<Typed>> {
    let field = |arg| if arg < integers { call.small_integer(arg) } else { call.number(arg) };
    (0..call.args.len().min(integers + 1)).map(field).collect()
}

fn date_in(row: Row) -> Result<i64> {
    make_date(row.int(0), row.int(1), row.int(2))
}

fn time_in(row: Row, first: usize) -> Result<i64> {
    make_time(row.int(first), row.int(first + 1), Interval::of_seconds(row.float(first + 2))?.micros)
}

fn justify(name: &'static str, call: &Call, hours: bool, days: bool) -> Result<Typed> {
    let interval = call.of_type(0, &Type::INTERVAL)?;
    Ok(strict(name, [interval], Type::INTERVAL, move |row| Ok(row.interval(0).justified(hours, days))))
}

/// A constant unit gets its one name, so that routing sees two spellings as equal.
fn unit_argument(unit: Typed) -> Result<(Prepared<Unit>, Option<Unit>, Typed)> {
    let constant = unit.constant_text().map(Unit::read).transpose()?;
    Ok((
        Prepared::new(&unit, Unit::read)?,
        constant,
        constant.map_or(unit, |unit| Typed::literal(unit.name())),
    ))
}

fn date_trunc(call: &Call) -> Result<Typed> {
    let context = call.context;
    let (unit, constant, name) = unit_argument(call.of_type(0, &Type::TEXT)?)?;
    match (call.class(1), call.args.len()) {
        (Class::Interval, 2) => {
            constant.map(|unit| Interval::default().truncated(unit)).transpose()?;
            return Ok(strict("date_trunc", [name, call.args[1].clone()], Type::INTERVAL, move |row| {
                row.interval(1).truncated(*unit.get(row, 0)?)
            }));
        }
        (Class::Time, 2) => {
            let args = [name, cast(context, call.args[1].clone(), &Type::INTERVAL)?];
            return date_trunc(&Call { args: &args, ..*call });
        }
        _ => {}
    }
    constant.map(|unit| calendar::truncate(unit, 0)).transpose()?;
    let (time, zone) = match call.args.len() {
        3 => (cast(context, call.timestamp(1)?, &Type::instant())?, Some(call.of_type(2, &Type::TEXT)?)),
        _ => call.timestamp(1).map(|time| (time.clone(), calendar_of(context, &time).1))?,
    };
    let kind = time.kind.clone();
    let Some(zone) = zone
        .filter(|zone| !zone.constant_text().is_some_and(|name| Zone::in_sql(name).is_ok_and(Zone::is_utc)))
    else {
        return Ok(match constant.and_then(Unit::length) {
            Some(length) => strict("date_trunc", [name, time], kind, move |row| {
                let time = row.int(1);
                Ok(time.saturating_sub(time.rem_euclid(length)))
            }),
            None => strict("date_trunc", [name, time], kind, move |row| {
                calendar::truncate(*unit.get(row, 0)?, row.int(1))
            }),
        });
    };
    let prepared = Prepared::new(&zone, Zone::in_sql)?;
    Ok(strict("date_trunc", [name, time, zone], kind, move |row| {
        let (unit, zone) = (*unit.get(row, 0)?, *prepared.get(row, 2)?);
        let local = zone.wall_clock(row.int(1));
        let start = calendar::truncate(unit, local)?;
        // An hour keeps its offset, so the hour that a change of clocks repeats stays two hours.
        Ok(if unit < Unit::Day { row.int(1) - (local - start) } else { zone.instant(start) })
    }))
}

fn date_bin(call: &Call) -> Result<Typed> {
    let width = call.of_type(0, &Type::INTERVAL)?;
    if let Some(datafusion::common::ScalarValue::IntervalMonthDayNano(Some(width))) = width.constant() {
        calendar::bin((*width).into(), 0, 0)?;
    }
    let is_wall_clock = call.args.iter().any(|arg| arg.class() == Class::WallClock);
    let time = |arg| {
        if is_wall_clock {
            call.or_read(arg, Class::is_dated, &Type::WALL_CLOCK)
        } else {
            call.timestamp(arg)
        }
    };
    let (times, kind) =
        to_common(call.context, (1..call.args.len()).map(time).collect::<Result<_>>()?, "date_bin")?;
    Ok(strict("date_bin", [vec![width], times].concat(), kind, |row| {
        calendar::bin(row.interval(0), row.int(1), if row.len() > 2 { row.int(2) } else { 0 })
    }))
}

/// `extract` gives a `NUMERIC`, and `date_part` a float. Either is shown as a number, and a whole one as an integer.
pub(in crate::meaning) fn extract(
    context: &Context,
    unit: Typed,
    value: Typed,
    as_float: bool,
) -> Result<Typed> {
    let (unit, constant, name) = unit_argument(unit)?;
    let value = match value.class() {
        class if class.is_textual() => cast(context, value, &Type::instant())?,
        Class::Date if as_float => cast(context, value, &Type::WALL_CLOCK)?,
        Class::Date | Class::Time | Class::WallClock | Class::Instant | Class::Interval => value,
        _ => refuse!("a field cannot be extracted from {}: cast it to a timestamp", value.kind),
    };
    let (class, written) = (value.class(), value.kind.to_string());
    let (zone, zone_name) = calendar_of(context, &value);
    let field = move |unit: Unit, time: i64| -> Result<i128> {
        Ok(i128::from(match (class, unit) {
            (Class::Date, _) if unit <= Unit::Hour => return Err(unit.unsupported(&written)),
            (Class::Date, _) => calendar::field(unit, checked(time.checked_mul(DAY))?)?,
            (Class::Time, Unit::Hour) => time / HOUR,
            (Class::Time, _) if unit > Unit::Hour && unit != Unit::Epoch => {
                return Err(unit.unsupported(&written));
            }
            (_, Unit::Epoch) => time,
            (Class::Instant, Unit::Timezone) => zone.offset_at(time).into(),
            (Class::Instant, Unit::TimezoneHour) => (zone.offset_at(time) / 3600).into(),
            (Class::Instant, Unit::TimezoneMinute) => (zone.offset_at(time) / 60 % 60).into(),
            _ => calendar::field(unit, zone.wall_clock(time))?,
        }))
    };
    if let Some(unit) = constant {
        if class == Class::Interval { Interval::default().field(unit) } else { field(unit, 0) }?;
    }
    let has_fraction =
        constant.is_none_or(|unit| matches!(unit, Unit::Second | Unit::Millisecond | Unit::Epoch));
    let kind = match constant {
        _ if as_float => Type::DOUBLE.with(if has_fraction { Form::Plain } else { Form::Integral }),
        Some(Unit::Epoch) if class == Class::Date => Type::decimal(19, 0).with(Form::Float),
        Some(Unit::Millisecond) => Type::decimal(5, 3).with(Form::Float),
        Some(Unit::Second) => Type::decimal(2, 6).with(Form::Float),
        _ if has_fraction => Type::decimal(17, 6).with(Form::Float),
        _ => Type::INT.with(Form::Whole),
    };
    let args = [name, value].into_iter().chain(zone_name.filter(|_| constant != Some(Unit::Epoch)));
    let count = move |row: Row| {
        let unit = *unit.get(row, 0)?;
        Ok((
            unit,
            if class == Class::Interval { row.interval(1).field(unit) } else { field(unit, row.int(1)) }?,
        ))
    };
    Ok(match has_fraction {
        false => strict("extract", args, kind, move |row| count(row).map(|(_, count)| count as i64)),
        true => strict("extract", args, kind, move |row| {
            count(row).map(|(unit, count)| match unit {
                Unit::Second | Unit::Epoch => seconds(count),
                _ => Decimal::new(i256::from_i128(count), if unit == Unit::Millisecond { 3 } else { 0 }),
            })
        }),
    })
}

fn to_char(call: &Call) -> Result<Typed> {
    let (context, text) = (call.context, call.text(1)?);
    if call.class(0).is_number() {
        return numbers::to_char(call.args[0].clone(), text);
    }
    let template = Prepared::new(&text, Template::read)?;
    // Postgres gives NULL for an empty template.
    let unless_empty = |text: String| Some(text).filter(|text| !text.is_empty());
    if matches!(call.class(0), Class::Interval | Class::Time) {
        return Ok(strict(
            "to_char",
            [cast(context, call.args[0].clone(), &Type::INTERVAL)?, text],
            Type::TEXT,
            move |row| template.get(row, 1)?.write_interval(row.interval(0)).map(unless_empty),
        ));
    }
    let time = call.timestamp(0)?;
    let (is_instant, (zone, zone_name)) = (time.class() == Class::Instant, calendar_of(context, &time));
    Ok(strict("to_char", [time, text].into_iter().chain(zone_name), Type::TEXT, move |row| {
        let written = template
            .get(row, 1)?
            .write(zone.wall_clock(row.int(0)), is_instant.then_some((row.int(0), zone)))?;
        Ok(Some(written).filter(|_| !row.text(1).is_empty()))
    }))
}
