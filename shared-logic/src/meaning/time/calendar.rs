//! Calendar arithmetic on wall-clock times, which are microseconds since 1970.

use chrono::{DateTime, Datelike, Months, NaiveDate, NaiveDateTime, Timelike};

use super::Interval;
use crate::meaning::{refuse, shown};
use crate::{Error, Result};

pub(super) const SECOND: i64 = 1_000_000;
pub(super) const MINUTE: i64 = 60 * SECOND;
pub(super) const HOUR: i64 = 60 * MINUTE;
pub(super) const DAY: i64 = 24 * HOUR;
/// From 4714 BC, where Postgres begins, to about the year 200,000.
const RANGE: std::ops::Range<i64> = -2_440_588 * DAY..72_000_000 * DAY;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Unit {
    Microsecond,
    Millisecond,
    Second,
    Minute,
    Hour,
    Day,
    Week,
    Month,
    Quarter,
    Year,
    Decade,
    Century,
    Millennium,
    Epoch,
    DayOfWeek,
    IsoDayOfWeek,
    DayOfYear,
    IsoYear,
    Timezone,
    TimezoneHour,
    TimezoneMinute,
}

/// The first spelling of each is its name.
const UNITS: &[(Unit, &[&str])] = &[
    (Unit::Microsecond, &["microsecond", "microseconds", "us", "usec", "usecs"]),
    (Unit::Millisecond, &["millisecond", "milliseconds", "ms", "msec", "msecs"]),
    (Unit::Second, &["second", "seconds", "s", "sec", "secs"]),
    (Unit::Minute, &["minute", "minutes", "m", "min", "mins"]),
    (Unit::Hour, &["hour", "hours", "h", "hr", "hrs"]),
    (Unit::Day, &["day", "days", "d"]),
    (Unit::Week, &["week", "weeks", "w"]),
    (Unit::Month, &["month", "months", "mon", "mons"]),
    (Unit::Quarter, &["quarter", "qtr"]),
    (Unit::Year, &["year", "years", "y", "yr", "yrs"]),
    (Unit::Decade, &["decade", "decades", "dec", "decs"]),
    (Unit::Century, &["century", "centuries", "c", "cent"]),
    (Unit::Millennium, &["millennium", "millennia", "millenniums", "mil", "mils"]),
    (Unit::Epoch, &["epoch"]),
    (Unit::DayOfWeek, &["dow"]),
    (Unit::IsoDayOfWeek, &["isodow"]),
    (Unit::DayOfYear, &["doy"]),
    (Unit::IsoYear, &["isoyear"]),
    (Unit::Timezone, &["timezone"]),
    (Unit::TimezoneHour, &["timezone_hour"]),
    (Unit::TimezoneMinute, &["timezone_minute"]),
];

impl Unit {
    pub fn read(text: &str) -> Result<Self> {
        match UNITS.iter().find(|(_, names)| names.iter().any(|name| name.eq_ignore_ascii_case(text))) {
            Some((unit, _)) => Ok(*unit),
            None => {
                refuse!("{} is not a unit of time: use one such as 'hour', 'day' or 'month'", shown(text))
            }
        }
    }

    pub fn name(self) -> &'static str {
        UNITS[self as usize].1[0]
    }

    /// In microseconds, for the units up to a day.
    #[inline]
    pub fn length(self) -> Option<i64> {
        [1, 1000, SECOND, MINUTE, HOUR, DAY].get(self as usize).copied()
    }

    /// For the units from a month to a millennium.
    pub fn months(self) -> Option<i64> {
        [1, 3, 12, 120, 1200, 12_000].get((self as usize).checked_sub(Self::Month as usize)?).copied()
    }

    pub fn unsupported(self, kind: impl std::fmt::Display) -> Error {
        Error::invalid(format!("the unit '{}' is not supported for {kind}", self.name()))
    }
}

pub(super) fn out_of_range() -> Error {
    Error::invalid("a date, a time or an interval is out of range")
}

#[inline]
pub(super) fn checked(time: Option<i64>) -> Result<i64> {
    time.filter(|time| RANGE.contains(time)).ok_or_else(out_of_range)
}

pub(super) fn moment(time: i64) -> Result<NaiveDateTime> {
    Ok(DateTime::from_timestamp_micros(time).ok_or_else(out_of_range)?.naive_utc())
}

fn date(time: i64) -> Result<NaiveDate> {
    i32::try_from(time.div_euclid(DAY)).ok().and_then(NaiveDate::from_epoch_days).ok_or_else(out_of_range)
}

pub(super) fn midnight(date: NaiveDate) -> i64 {
    i64::from(date.to_epoch_days()) * DAY
}

/// There is no year 0: the one before 1 is -1.
pub(super) fn make_date(year: i64, month: i64, day: i64) -> Result<i64> {
    let date = || {
        let counted = i32::try_from(if year < 0 { year + 1 } else { year }).ok().filter(|_| year != 0)?;
        NaiveDate::from_ymd_opt(counted, month.try_into().ok()?, day.try_into().ok()?)
    };
    let Some(date) = date() else { refuse!("there is no date {year:04}-{month:02}-{day:02}") };
    checked(Some(midnight(date)))
}

/// The time since midnight, which may be a whole day.
pub(super) fn make_time(hour: i64, minute: i64, micros: i64) -> Result<i64> {
    let fits = (0..=24).contains(&hour) && (0..60).contains(&minute) && (0..=MINUTE).contains(&micros);
    match fits.then(|| hour * HOUR + minute * MINUTE + micros) {
        Some(time @ ..=DAY) => Ok(time),
        _ => refuse!("there is no time {hour:02}:{minute:02}:{:02}", micros / SECOND),
    }
}

fn year_of_era(year: i32) -> i64 {
    i64::from(if year > 0 { year } else { year - 1 })
}

#[inline]
pub(super) fn truncate(unit: Unit, time: i64) -> Result<i64> {
    if let Some(length) = unit.length() {
        return checked(time.checked_sub(time.rem_euclid(length)));
    }
    let date = date(time)?;
    let (year, month) = match (unit, date.year()) {
        (Unit::Week, _) => return Ok(midnight(date) - i64::from(date.weekday().num_days_from_monday()) * DAY),
        (Unit::Month, year) => (year, date.month()),
        (Unit::Quarter, year) => (year, date.month0() / 3 * 3 + 1),
        (Unit::Year, year) => (year, 1),
        (Unit::Decade, year) => (year - year.rem_euclid(10), 1),
        (Unit::Century, year) => (year - (year - 1).rem_euclid(100), 1),
        (Unit::Millennium, year) => (year - (year - 1).rem_euclid(1000), 1),
        _ => return Err(unit.unsupported("date_trunc")),
    };
    checked(NaiveDate::from_ymd_opt(year, month, 1).map(midnight))
}

/// A field of a time. The seconds, the milliseconds and the epoch are given in microseconds.
#[inline]
pub(super) fn field(unit: Unit, time: i64) -> Result<i64> {
    let ordinal = |year: i32, length: i64| match year_of_era(year) {
        year @ 1.. => (year + length - 1) / length,
        year => (year - length + 1) / length,
    };
    Ok(match unit {
        Unit::Microsecond | Unit::Millisecond | Unit::Second => time.rem_euclid(MINUTE),
        Unit::Minute => time.rem_euclid(HOUR) / MINUTE,
        Unit::Hour => time.rem_euclid(DAY) / HOUR,
        Unit::Epoch => time,
        Unit::Day => date(time)?.day().into(),
        Unit::Week => date(time)?.iso_week().week().into(),
        Unit::Month => date(time)?.month().into(),
        Unit::Quarter => date(time)?.quarter().into(),
        Unit::Year => year_of_era(date(time)?.year()),
        Unit::Decade => date(time)?.year().div_euclid(10).into(),
        Unit::Century => ordinal(date(time)?.year(), 100),
        Unit::Millennium => ordinal(date(time)?.year(), 1000),
        Unit::DayOfWeek => date(time)?.weekday().num_days_from_sunday().into(),
        Unit::IsoDayOfWeek => date(time)?.weekday().number_from_monday().into(),
        Unit::DayOfYear => date(time)?.ordinal().into(),
        Unit::IsoYear => year_of_era(date(time)?.iso_week().year()),
        Unit::Timezone | Unit::TimezoneHour | Unit::TimezoneMinute => {
            return Err(unit.unsupported("a time that has no zone"));
        }
    })
}

/// The 31st becomes the last day of a shorter month.
pub(super) fn add_months(time: i64, months: i64) -> Result<i64> {
    let span = Months::new(months.unsigned_abs().try_into().map_err(|_| out_of_range())?);
    let moved =
        if months < 0 { date(time)?.checked_sub_months(span) } else { date(time)?.checked_add_months(span) };
    checked(moved.map(|date| midnight(date) + time.rem_euclid(DAY)))
}

/// The years, months, days and time from `from` to `to`. Days are borrowed from the earlier one's month.
pub(super) fn age(to: i64, from: i64, is_negative: bool) -> Result<Interval> {
    if is_negative {
        return age(from, to, false)?.negated();
    }
    let (late, early) = (moment(to)?, moment(from)?);
    let month = |time: NaiveDateTime| i64::from(time.year()) * 12 + i64::from(time.month());
    let (mut months, mut days) = (month(late) - month(early), i64::from(late.day()) - i64::from(early.day()));
    let mut micros = to.rem_euclid(DAY) - from.rem_euclid(DAY);
    if micros < 0 {
        (micros, days) = (micros + DAY, days - 1);
    }
    if days < 0 {
        (days, months) = (days + i64::from(early.num_days_in_month()), months - 1);
    }
    Ok(Interval { months, days, micros })
}

/// The start of the bin of `width` that holds `time`. One bin starts at `origin`.
pub(super) fn bin(width: Interval, time: i64, origin: i64) -> Result<i64> {
    if width.months > 0 && width.days == 0 && width.micros == 0 {
        let month = |time| date(time).map(|date| i64::from(date.year()) * 12 + i64::from(date.month0()));
        let months = month(time)? - month(origin)?;
        let months = months - months.rem_euclid(width.months);
        // The origin may lie later in its month than the time does in its own.
        let start = add_months(origin, months)?;
        return if start <= time { Ok(start) } else { add_months(origin, months - width.months) };
    }
    let Some(width @ 1..) = width.fixed_length() else {
        refuse!("the width of date_bin must be above zero, and either whole months or without months");
    };
    checked(time.checked_sub(origin).and_then(|since| time.checked_sub(since.rem_euclid(width))))
}

/// `2026-03-10`, and whether it is before Christ.
fn date_and_era(time: i64) -> Result<(String, &'static str)> {
    let date = date(time)?;
    let text = format!("{:04}-{:02}-{:02}", year_of_era(date.year()).abs(), date.month(), date.day());
    Ok((text, if date.year() < 1 { " BC" } else { "" }))
}

pub fn date_text(days: i64) -> Result<String> {
    let (date, era) = date_and_era(checked(days.checked_mul(DAY))?)?;
    Ok(date + era)
}

/// `08:30:00`, with a fraction if there is one. There may be any number of hours.
pub(super) fn clock_text(micros: i64) -> String {
    let seconds = micros / SECOND;
    let text =
        format!("{:02}:{:02}:{:02}.{:06}", seconds / 3600, seconds / 60 % 60, seconds % 60, micros % SECOND);
    text.trim_end_matches('0').trim_end_matches('.').into()
}

pub(super) fn timestamp_text(time: i64, offset: &str) -> Result<String> {
    let (date, era) = date_and_era(time)?;
    Ok(format!("{date} {}{offset}{era}", clock_text(time.rem_euclid(DAY))))
}

pub(super) fn hour_of_twelve(time: NaiveDateTime) -> i64 {
    time.hour12().1.into()
}
