//! Time zones, named as Postgres names them.

use std::collections::HashMap;
use std::fmt;
use std::sync::LazyLock;

use chrono::{Datelike, LocalResult, NaiveDate, Offset, TimeZone};
use chrono_tz::{OffsetName, TZ_VARIANTS, Tz};

use super::calendar::{DAY, SECOND, moment};
use crate::meaning::shown;
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Zone {
    /// Seconds east of UTC.
    Fixed(i32),
    Named(Tz),
}

/// Abbreviations that stand for one offset all year, in minutes east. Postgres reads these before names, so
/// `CET` has no summer time.
const ABBREVIATIONS: &[(&str, i32)] = &[
    ("acdt", 630),
    ("acst", 570),
    ("adt", -180),
    ("aedt", 660),
    ("aest", 600),
    ("akdt", -480),
    ("akst", -540),
    ("ast", -240),
    ("awst", 480),
    ("brt", -180),
    ("bst", 60),
    ("cdt", -300),
    ("cest", 120),
    ("cet", 60),
    ("cst", -360),
    ("eat", 180),
    ("edt", -240),
    ("eest", 180),
    ("eet", 120),
    ("est", -300),
    ("gmt", 0),
    ("hkt", 480),
    ("hst", -600),
    ("ist", 120),
    ("jst", 540),
    ("kst", 540),
    ("mdt", -360),
    ("mest", 120),
    ("met", 60),
    ("mst", -420),
    ("ndt", -150),
    ("nst", -210),
    ("nzdt", 780),
    ("nzst", 720),
    ("pdt", -420),
    ("pkt", 300),
    ("pst", -480),
    ("sast", 120),
    ("ut", 0),
    ("utc", 0),
    ("wat", 60),
    ("wet", 0),
    ("z", 0),
];

impl Zone {
    pub const UTC: Self = Self::Fixed(0);

    /// A zone in SQL: an abbreviation, a name, or an offset by POSIX's rule, where `+09` is nine hours *west*.
    pub fn in_sql(text: &str) -> Result<Self> {
        let abbreviation = ABBREVIATIONS.iter().find(|(known, _)| known.eq_ignore_ascii_case(text));
        let fixed = abbreviation.map(|(_, minutes)| Self::Fixed(minutes * 60));
        fixed.or_else(|| Self::named(text)).or_else(|| Self::posix(text)).ok_or_else(|| unknown(text))
    }

    /// A value of the setting `TimeZone`: a number of hours east, a name, or an offset by POSIX's rule.
    pub fn in_setting(text: &str) -> Result<Self> {
        let hours = text.parse::<f64>().ok().filter(|hours| hours.abs() < 24.0);
        let fixed = hours.map(|hours| Self::Fixed((hours * 3600.0) as i32));
        let named = || Self::named(text).or_else(|| text.eq_ignore_ascii_case("z").then_some(Self::UTC));
        fixed.or_else(named).or_else(|| Self::posix(text)).ok_or_else(|| unknown(text))
    }

    /// A stream's or a request's `time_zone`: a name, or an offset as in a timestamp, where `+09:00` is east.
    pub fn in_option(text: &str) -> Result<Self> {
        Self::named(text).or_else(|| offset(text).map(Self::Fixed)).ok_or_else(|| unknown(text))
    }

    fn named(text: &str) -> Option<Self> {
        static BY_NAME: LazyLock<HashMap<String, Tz>> = LazyLock::new(|| {
            TZ_VARIANTS.iter().map(|zone| (zone.name().to_ascii_lowercase(), *zone)).collect()
        });
        let zone = *BY_NAME.get(&text.strip_prefix(':').unwrap_or(text).to_ascii_lowercase())?;
        let is_utc =
            matches!(zone.name().trim_start_matches("Etc/"), "UTC" | "UCT" | "GMT" | "Universal" | "Zulu");
        Some(if is_utc { Self::UTC } else { Self::Named(zone) })
    }

    fn posix(text: &str) -> Option<Self> {
        let west = match text.strip_prefix('<') {
            Some(quoted) => quoted.split_once('>')?.1,
            None => text.trim_start_matches(|c: char| c.is_ascii_alphabetic()),
        };
        let signed = if west.starts_with(['+', '-']) { west.into() } else { format!("+{west}") };
        // Without a colon, all the digits are hours.
        offset(&signed).filter(|_| signed.len() <= 3 || signed.contains(':')).map(|west| Self::Fixed(-west))
    }

    pub fn is_utc(self) -> bool {
        self == Self::UTC
    }

    /// Seconds east of UTC at an instant.
    #[inline]
    pub fn offset_at(self, instant: i64) -> i32 {
        match self {
            Self::Fixed(east) => east,
            Self::Named(zone) => {
                zone.offset_from_utc_datetime(&within_rules(instant)).fix().local_minus_utc()
            }
        }
    }

    #[inline]
    pub fn wall_clock(self, instant: i64) -> i64 {
        instant.saturating_add(i64::from(self.offset_at(instant)) * SECOND)
    }

    /// A time that the clocks show twice is the later one, and one that they skip is read as before the change.
    pub fn instant(self, wall_clock: i64) -> i64 {
        let east = match self {
            Self::Fixed(east) => east,
            Self::Named(zone) => match zone.offset_from_local_datetime(&within_rules(wall_clock)) {
                LocalResult::Single(offset) | LocalResult::Ambiguous(_, offset) => {
                    offset.fix().local_minus_utc()
                }
                LocalResult::None => self.offset_at(wall_clock.saturating_sub(DAY)),
            },
        };
        wall_clock.saturating_sub(i64::from(east) * SECOND)
    }

    pub(super) fn abbreviation(self, instant: i64) -> String {
        let known = match self {
            Self::UTC => Some("UTC".into()),
            Self::Fixed(_) => None,
            Self::Named(zone) => {
                zone.offset_from_utc_datetime(&within_rules(instant)).abbreviation().map(Into::into)
            }
        };
        known.unwrap_or_else(|| offset_text(self.offset_at(instant)).replace(':', ""))
    }

    /// The zone's value as a setting.
    pub fn setting(self) -> String {
        match self {
            Self::UTC => "UTC".into(),
            Self::Fixed(east) => format!("<{}>{}", offset_text(east), offset_text(-east)),
            Self::Named(zone) => zone.name().into(),
        }
    }
}

/// As [`Zone::in_sql`] reads it.
impl fmt::Display for Zone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let setting = self.setting();
        let marker = if Self::in_sql(&setting).is_ok_and(|zone| zone == *self) { "" } else { ":" };
        write!(f, "{marker}{setting}")
    }
}

fn unknown(text: &str) -> Error {
    Error::invalid(format!("the time zone {} is unknown: use a name such as 'Europe/Berlin'", shown(text)))
}

/// The seconds of `+9`, `-0330` or `+05:30`.
pub(super) fn offset(text: &str) -> Option<i32> {
    let digits =
        text.strip_prefix(['+', '-']).filter(|rest| rest.bytes().all(|c| c.is_ascii_digit() || c == b':'))?;
    let parts: Vec<&str> = match digits.len() {
        3 | 4 if !digits.contains(':') => <[_; 2]>::from(digits.split_at(digits.len() - 2)).into(),
        _ => digits.split(':').collect(),
    };
    let mut seconds = 0;
    for (part, (unit, limit)) in parts.iter().zip([(3600, 24), (60, 60), (1, 60)]) {
        seconds += unit * part.parse::<i32>().ok().filter(|count| *count < limit)?;
    }
    (parts.len() <= 3).then_some(if text.starts_with('-') { -seconds } else { seconds })
}

/// `+09`, with minutes and seconds where there are any.
pub(super) fn offset_text(east: i32) -> String {
    let (sign, size) = (if east < 0 { '-' } else { '+' }, east.abs());
    let whole = format!("{sign}{:02}:{:02}:{:02}", size / 3600, size / 60 % 60, size % 60);
    whole[..if size % 60 != 0 {
        9
    } else if size % 3600 != 0 {
        6
    } else {
        3
    }]
        .into()
}

/// The zones' rules are listed up to 2099. A later time gets those of a year with the same calendar.
fn within_rules(time: i64) -> chrono::NaiveDateTime {
    let time = moment(time).unwrap_or_default();
    if time.year() < 2099 {
        return time;
    }
    let calendar = |year| NaiveDate::from_yo_opt(year, 1).map(|first| (first.weekday(), first.leap_year()));
    let twin = (2070..2099).find(|&year| calendar(year) == calendar(time.year()));
    twin.and_then(|year| time.with_year(year)).unwrap_or(time)
}
