//! How long a stream keeps its events.

use std::fmt;
use std::str::FromStr;

use chrono::{DateTime, Months, TimeDelta};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// Each unit with its seconds, or else its months.
const UNITS: [(&str, i64, u32); 7] = [
    ("second", 1, 0),
    ("minute", 60, 0),
    ("hour", 3600, 0),
    ("day", 86_400, 0),
    ("week", 604_800, 0),
    ("month", 0, 1),
    ("year", 0, 12),
];

/// A count and a unit in full. It decides what is deleted, so there is no `6m` to be taken for months or minutes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Retention {
    count: u32,
    unit: usize,
}

impl Retention {
    /// The event time before which events have expired at `now`. Both are in microseconds, and months are UTC's.
    pub fn horizon(self, now: i64) -> i64 {
        let (_, seconds, months) = UNITS[self.unit];
        let horizon = || {
            DateTime::from_timestamp_micros(now)?
                .checked_sub_months(Months::new(months.checked_mul(self.count)?))?
                .checked_sub_signed(TimeDelta::try_seconds(seconds * i64::from(self.count))?)
        };
        horizon().map_or(i64::MIN, |time| time.timestamp_micros())
    }
}

impl FromStr for Retention {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let read = || {
            let (count, unit) = text.trim().split_once(' ')?;
            let unit = unit.trim().to_lowercase();
            let unit =
                UNITS.iter().position(|(name, ..)| *name == unit.strip_suffix('s').unwrap_or(&unit))?;
            Some(Self { count: count.parse().ok().filter(|&count| count > 0)?, unit })
        };
        read().ok_or_else(|| {
            Error::invalid(format!(
                "retention cannot be '{text}': write a whole number above 0 and one of seconds, minutes, hours, \
                 days, weeks, months and years, as in '90 days'"
            ))
        })
    }
}

impl fmt::Display for Retention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}{}", self.count, UNITS[self.unit].0, if self.count == 1 { "" } else { "s" })
    }
}

impl From<Retention> for String {
    fn from(retention: Retention) -> Self {
        retention.to_string()
    }
}

impl TryFrom<String> for Retention {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn months_follow_the_calendar_and_a_short_unit_is_refused() {
        let micros = |time: &str| DateTime::parse_from_rfc3339(time).unwrap().timestamp_micros();
        let horizon = |text: &str| text.parse::<Retention>().unwrap().horizon(micros("2026-03-31T12:00:00Z"));
        assert_eq!(horizon("1 Month"), micros("2026-02-28T12:00:00Z"));
        assert_eq!(horizon(" 36  hours"), micros("2026-03-30T00:00:00Z"));
        assert_eq!(horizon("4000000000 years"), i64::MIN);
        for text in ["90", "6 m", "6m", "0 days", "-1 days", "1.5 days", "1 day 2 hours"] {
            assert!(text.parse::<Retention>().is_err(), "{text}");
        }
    }
}
