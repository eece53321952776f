//! Intervals: months, days and a time, which stay apart because their lengths vary.
//!
//! Only to compare two, or to take a fraction of one, does a month count as 30 days and a day as 24 hours.

use std::fmt;

use arrow::datatypes::IntervalMonthDayNano;

use super::calendar::{DAY, HOUR, MINUTE, SECOND, Unit, clock_text, out_of_range};
use crate::meaning::numbers::{Decimal, Rounding, division_by_zero};
use crate::meaning::{refuse, shown};
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::meaning) struct Interval {
    pub months: i64,
    pub days: i64,
    pub micros: i64,
}

impl From<IntervalMonthDayNano> for Interval {
    fn from(stored: IntervalMonthDayNano) -> Self {
        Self { months: stored.months.into(), days: stored.days.into(), micros: stored.nanoseconds / 1000 }
    }
}

impl Interval {
    pub fn stored(self) -> Result<IntervalMonthDayNano> {
        let parts =
            self.months.try_into().ok().zip(self.days.try_into().ok()).zip(self.micros.checked_mul(1000));
        let ((months, days), nanoseconds) = parts.ok_or_else(|| {
            Error::invalid("an interval is out of range: its hours, for one, may add up to 292 years at most")
        })?;
        Ok(IntervalMonthDayNano::new(months, days, nanoseconds))
    }

    /// A difference of two times: whole days, and the rest.
    pub fn of_length(micros: i64) -> Self {
        Self { months: 0, days: micros / DAY, micros: micros % DAY }
    }

    /// The microseconds by which intervals compare.
    pub fn span(self) -> i128 {
        i128::from(self.months * 30 + self.days) * i128::from(DAY) + i128::from(self.micros)
    }

    pub fn fixed_length(self) -> Option<i64> {
        self.span().try_into().ok().filter(|_| self.months == 0)
    }

    pub fn plus(self, other: Self) -> Result<Self> {
        let sum = |a: i64, b: i64| a.checked_add(b).ok_or_else(out_of_range);
        Ok(Self {
            months: sum(self.months, other.months)?,
            days: sum(self.days, other.days)?,
            micros: sum(self.micros, other.micros)?,
        })
    }

    pub fn negated(self) -> Result<Self> {
        let negated = |count: i64| count.checked_neg().ok_or_else(out_of_range);
        Ok(Self { months: negated(self.months)?, days: negated(self.days)?, micros: negated(self.micros)? })
    }

    pub fn times(self, factor: f64) -> Result<Self> {
        self.scaled(|count| count as f64 * factor)
    }

    pub fn divided_by(self, divisor: f64) -> Result<Self> {
        if divisor == 0.0 { Err(division_by_zero()) } else { self.scaled(|count| count as f64 / divisor) }
    }

    /// The fraction of the months goes to the days, and theirs to the time.
    fn scaled(self, scale: impl Fn(i64) -> f64) -> Result<Self> {
        let to_micros = |value: f64| (value * 1e6).round_ties_even() / 1e6;
        let (months, days) = (scale(self.months), scale(self.days));
        let spilled_days = to_micros(months.fract() * 30.0);
        let mut seconds = to_micros((days.fract() + spilled_days - spilled_days.trunc()) * 86_400.0);
        let carried = (seconds / 86_400.0).trunc();
        seconds -= carried * 86_400.0;
        let whole = |value: f64| if value.abs() < 9e18 { Ok(value as i64) } else { Err(out_of_range()) };
        Ok(Self {
            months: whole(months)?,
            days: whole(days.trunc() + spilled_days.trunc() + carried)?,
            micros: whole((scale(self.micros) + seconds * 1e6).round_ties_even())?,
        })
    }

    /// With `hours`, each 24 hours become a day. With `days`, each 30 days become a month.
    pub fn justified(self, hours: bool, days: bool) -> Self {
        let (month, span) = (i128::from(30 * DAY), self.span());
        match (hours, days) {
            (true, true) => Self { months: (span / month) as i64, ..Self::of_length((span % month) as i64) },
            (true, false) => {
                let (rest, day) = (Self { months: 0, ..self }.span(), i128::from(DAY));
                Self { days: (rest / day) as i64, micros: (rest % day) as i64, ..self }
            }
            _ => {
                let days = self.months * 30 + self.days;
                Self { months: days / 30, days: days % 30, ..self }
            }
        }
    }

    pub(super) fn truncated(self, unit: Unit) -> Result<Self> {
        match (unit, unit.length(), unit.months()) {
            (Unit::Day, ..) => Ok(Self { micros: 0, ..self }),
            (_, Some(length), _) => Ok(Self { micros: self.micros / length * length, ..self }),
            (_, _, Some(length)) => Ok(Self { months: self.months / length * length, days: 0, micros: 0 }),
            _ => Err(unit.unsupported("INTERVAL")),
        }
    }

    /// The seconds, the milliseconds and the epoch are given in microseconds. In the epoch, a year has 365.25 days.
    pub(super) fn field(self, unit: Unit) -> Result<i128> {
        Ok(i128::from(match unit {
            Unit::Epoch => return Ok(self.span() + i128::from(self.months / 12) * i128::from(21 * DAY / 4)),
            Unit::Microsecond | Unit::Millisecond | Unit::Second => self.micros % MINUTE,
            Unit::Minute => self.micros % HOUR / MINUTE,
            Unit::Hour => self.micros / HOUR,
            Unit::Day => self.days,
            Unit::Month => self.months % 12,
            Unit::Quarter => self.months % 12 / 3 + 1,
            _ => self.months / unit.months().ok_or_else(|| unit.unsupported("INTERVAL"))?,
        }))
    }

    /// Reads `1 day 02:30`, `1.5 hours ago`, `1-6` or `P1DT2H`. A number alone counts in `unit`.
    pub(super) fn read(text: &str, unit: Unit) -> Result<Self> {
        let plain = text.trim().to_ascii_lowercase();
        match plain.strip_prefix('p').map_or_else(|| Self::in_words(&plain, unit), Self::in_iso) {
            Some(interval) => Ok(interval),
            None => {
                refuse!("{} is not an interval: write it like '1 day 2 hours' or '02:30:00'", shown(text))
            }
        }
    }

    fn in_words(text: &str, default: Unit) -> Option<Self> {
        let text = text.strip_prefix('@').unwrap_or(text);
        let (mut rest, is_ago) = text.strip_suffix(" ago").map_or((text, false), |rest| (rest, true));
        let (mut total, mut seen) = (Self::default(), Vec::new());
        loop {
            rest = rest.trim_start_matches([' ', ',']);
            if rest.is_empty() {
                break;
            }
            let sign = if rest.starts_with('-') { "-" } else { "" };
            rest = rest.strip_prefix(['-', '+']).unwrap_or(rest).trim_start();
            let number = take(&mut rest, |c| c.is_ascii_digit() || ".:-".contains(c));
            rest = rest.trim_start();
            let word = take(&mut rest, |c| c.is_ascii_alphabetic());
            let pieces: Vec<_> = number.split([':', '-']).collect();
            let units = match pieces.len() {
                1 if !word.is_empty() => vec![Unit::read(word).ok()?],
                _ if !word.is_empty() => return None,
                1 if rest.is_empty() => vec![default],
                // A number before a clock is days.
                1 if rest.split(' ').next()?.contains(':') => vec![Unit::Day],
                2 if number.contains('-') && pieces[1].parse::<u8>().ok()? < 12 => {
                    vec![Unit::Year, Unit::Month]
                }
                _ if number.contains('-')
                    || pieces[1..].iter().any(|piece| piece.parse::<f64>().is_ok_and(|n| n >= 60.0)) =>
                {
                    return None;
                }
                2 if number.contains('.') => vec![Unit::Minute, Unit::Second],
                2 | 3 => vec![Unit::Hour, Unit::Minute, Unit::Second],
                _ => return None,
            };
            for (piece, unit) in pieces.into_iter().zip(units) {
                if seen.contains(&unit) {
                    return None;
                }
                seen.push(unit);
                total = total.plus(Self::of_count(&format!("{sign}{piece}"), unit)?).ok()?;
            }
        }
        if is_ago { total.negated().ok() } else { Some(total) }.filter(|_| !seen.is_empty())
    }

    fn in_iso(text: &str) -> Option<Self> {
        let (dated, timed) = text.split_once('t').unwrap_or((text, ""));
        let mut total = Self::default();
        for (mut rest, is_time) in [(dated, false), (timed, true)] {
            while !rest.is_empty() {
                let number = take(&mut rest, |c| !c.is_ascii_alphabetic());
                let unit = match (take(&mut rest, |c| c.is_ascii_alphabetic()), is_time) {
                    ("m", false) => Unit::Month,
                    (letter @ ("y" | "w" | "d"), false) | (letter @ ("h" | "m" | "s"), true) => {
                        Unit::read(letter).ok()?
                    }
                    _ => return None,
                };
                total = total.plus(Self::of_count(number, unit)?).ok()?;
            }
        }
        (!text.is_empty()).then_some(total)
    }

    /// The fraction of a year is rounded to months. Those of months, weeks and days go to the smaller fields.
    fn of_count(number: &str, unit: Unit) -> Option<Self> {
        let count = Decimal::parse(number)?;
        let scaled = |count: Decimal, factor: i64| count.times(factor.into()).ok();
        let split = |count: Decimal| {
            let whole = count.round(0, Rounding::TowardZero).ok()?;
            Some((whole.to_integer()?, count.minus(whole).ok()?))
        };
        let nearest = |count: Decimal| {
            let (whole, fraction) = split(count)?;
            // A half goes to the even neighbour of the fraction alone, which is zero.
            whole.checked_add(fraction.to_float().round_ties_even() as i64)
        };
        let (months, days) = match unit {
            Unit::Month => {
                split(count).and_then(|(months, fraction)| Some((months, scaled(fraction, 30)?)))?
            }
            Unit::Week => (0, scaled(count, 7)?),
            Unit::Day => (0, count),
            Unit::Quarter => return None,
            _ if let Some(length) = unit.length() => {
                return Some(Self { micros: nearest(scaled(count, length)?)?, ..Self::default() });
            }
            _ => {
                let (whole, fraction) = split(count)?;
                let spilled = scaled(fraction, unit.months()?)?.to_float().round_ties_even() as i64;
                (whole.checked_mul(unit.months()?)?.checked_add(spilled)?, Decimal::default())
            }
        };
        let (days, fraction) = split(days)?;
        Some(Self { months, days, micros: nearest(scaled(fraction, DAY)?)? })
    }

    pub fn of_seconds(seconds: f64) -> Result<Self> {
        Self { micros: SECOND, ..Self::default() }.times(seconds)
    }
}

pub(super) fn take<'a>(text: &mut &'a str, wanted: impl Fn(char) -> bool) -> &'a str {
    let (taken, rest) = text.split_at(text.find(|c| !wanted(c)).unwrap_or(text.len()));
    *text = rest;
    taken
}

/// `1 year 2 mons -3 days +04:05:06`
impl fmt::Display for Interval {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut parts, mut after_negative) = (Vec::new(), false);
        for (count, unit) in [(self.months / 12, "year"), (self.months % 12, "mon"), (self.days, "day")] {
            if count != 0 {
                let (sign, plural) =
                    (if after_negative && count > 0 { "+" } else { "" }, if count == 1 { "" } else { "s" });
                parts.push(format!("{sign}{count} {unit}{plural}"));
                after_negative = count < 0;
            }
        }
        if parts.is_empty() || self.micros != 0 {
            let sign = if self.micros < 0 {
                "-"
            } else if after_negative {
                "+"
            } else {
                ""
            };
            parts.push(format!("{sign}{}", clock_text(self.micros.abs())));
        }
        f.write_str(&parts.join(" "))
    }
}
