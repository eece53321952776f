//! When batch runs are due: a Unix crontab line, read in a time zone.
//!
//! The `cron` crate parses the fields and steps through wall-clock times. What it does unlike Unix is done
//! here: the numbers of weekdays, the two day fields, and the days on which clocks change.

mod scheduler;
#[cfg(test)]
mod tests;

use std::fmt;

use chrono::{DateTime, LocalResult, NaiveDateTime, TimeZone, Utc};
use chrono_tz::{GapInfo, Tz};
use cron::TimeUnitSpec;
use dovetail_shared_logic::{Error, Result};
use itertools::Itertools;
pub(crate) use scheduler::Scheduler;

const WEEKDAYS: [&str; 7] = ["sunday", "monday", "tuesday", "wednesday", "thursday", "friday", "saturday"];

#[derive(Clone, Debug)]
pub struct Schedule {
    line: String,
    zone: Tz,
    /// A wall-clock time is due if any of these has it.
    patterns: Vec<cron::Schedule>,
}

impl Schedule {
    /// `line` is five crontab fields, six with seconds first, or a name such as `@daily`.
    pub fn parse(line: &str, zone: &str) -> Result<Self> {
        let zone = zone.parse().map_err(|_| {
            Error::invalid(format!("{zone:?} is not a time zone; use a name such as UTC or Europe/Berlin"))
        })?;
        let patterns = patterns(&line.trim().to_lowercase()).map_err(|fault| {
            Error::invalid(format!(
                "{line:?} is not a schedule: {fault}. Write minute, hour, day of month, month and day of \
                 week, as in \"0 2 * * *\""
            ))
        })?;
        Ok(Self { line: line.trim().to_owned(), zone, patterns })
    }

    /// The first due time after `time`. There is none for a date such as 30 February.
    pub fn next_after(&self, time: DateTime<Utc>) -> Option<DateTime<Utc>> {
        let wall = time.with_timezone(&self.zone).naive_local();
        // While an hour is about to repeat, wall-clock times that have passed are still to come.
        let mut candidate = match self.zone.from_local_datetime(&wall) {
            LocalResult::Ambiguous(first, second) => wall - (second - first),
            _ => wall,
        };
        let mut next = None;
        while next.is_none() || candidate <= wall {
            let after = candidate.and_utc();
            let Some(due) = self.patterns.iter().filter_map(|pattern| pattern.after(&after).next()).min()
            else {
                break;
            };
            candidate = due.naive_utc();
            next = self.instants(candidate).filter(|&instant| instant > time).chain(next).min();
        }
        next
    }

    /// When a wall-clock time fires. A skipped one fires as the clocks jump. A repeated one fires the first
    /// time only, unless the line is for every hour and so means an interval.
    fn instants(&self, wall: NaiveDateTime) -> impl Iterator<Item = DateTime<Utc>> {
        let instants = match self.zone.from_local_datetime(&wall) {
            LocalResult::Single(instant) => [Some(instant), None],
            LocalResult::Ambiguous(first, second) => {
                [Some(first), self.patterns.iter().all(|pattern| pattern.hours().is_all()).then_some(second)]
            }
            LocalResult::None => [GapInfo::new(&wall, &self.zone).and_then(|gap| gap.end), None],
        };
        instants.into_iter().flatten().map(|instant| instant.to_utc())
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.line, self.zone)
    }
}

fn patterns(line: &str) -> Result<Vec<cron::Schedule>, String> {
    let line = match line {
        "@yearly" | "@annually" => "0 0 1 1 *",
        "@monthly" => "0 0 1 * *",
        "@weekly" => "0 0 * * 0",
        "@daily" | "@midnight" => "0 0 * * *",
        "@hourly" => "0 * * * *",
        fields => fields,
    };
    let (second, minute, hour, day, month, weekday) = match *line.split_whitespace().collect_vec() {
        [minute, hour, day, month, weekday] => ("0", minute, hour, day, month, weekday),
        [second, minute, hour, day, month, weekday] => (second, minute, hour, day, month, weekday),
        _ => return Err("it needs five fields, or six with seconds first".into()),
    };
    let weekdays = (weekday.split(',').map(weekdays).collect::<Option<Vec<_>>>())
        .ok_or_else(|| format!("{weekday:?} is not a day of the week, from 0 to 7 or sun to sat"))?;
    // The crate counts from Sunday as 1.
    let weekdays = weekdays.into_iter().flatten().map(|day| day % 7 + 1).join(",");

    // As in Unix cron, a day needs to match only one of the two fields, unless one starts with `*`.
    let either = ![day, weekday].iter().any(|field| field.starts_with(['*', '?']));
    let days = if either { vec![(day, "*"), ("*", &*weekdays)] } else { vec![(day, &*weekdays)] };
    let pattern = |(day, weekdays)| format!("{second} {minute} {hour} {day} {month} {weekdays}").parse();
    days.into_iter().map(pattern).collect::<Result<_, _>>().map_err(|error: cron::error::Error| {
        // Its earlier lines draw the rewritten line, which the user would not recognize.
        let reason = error.to_string().lines().skip(2).join(" ");
        if reason.is_empty() {
            "a field is malformed".into()
        } else {
            reason.trim_end_matches('.').to_lowercase()
        }
    })
}

/// The days of one item of the weekday field, such as `5`, `mon-fri` or `*/2`. Sunday is 0 or 7.
fn weekdays(item: &str) -> Option<impl Iterator<Item = usize>> {
    let day = |name: &str| match name.parse() {
        Ok(number) => (number <= 7).then_some(number),
        Err(_) => WEEKDAYS.iter().position(|day| name.len() >= 3 && day.starts_with(name)),
    };
    let (range, step) = match item.split_once('/') {
        Some((range, step)) => (range, Some(step.parse().ok().filter(|&step| step > 0)?)),
        None => (item, None),
    };
    let (first, last) = match range.split_once('-') {
        None if matches!(range, "*" | "?") => (0, 7),
        None => (day(range)?, if step.is_some() { 7 } else { day(range)? }),
        Some((first, last)) => match (day(first)?, day(last)?) {
            (first @ 1.., 0) => (first, 7),
            ends => ends,
        },
    };
    (first <= last).then(|| (first..=last).step_by(step.unwrap_or(1)))
}
