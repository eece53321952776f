//! The templates of `to_char`, `to_date` and `to_timestamp`, such as `FMMonth DD, YYYY`.
//!
//! Postgres copies a letter that is no field into the result, which hides a mistyped template. Here it is an error.

use std::fmt::Write;

use chrono::{Datelike, NaiveDate, Weekday};

use super::calendar::{self, DAY, HOUR, MINUTE, SECOND, Unit, make_date, make_time};
use super::interval::take;
use super::zone::offset_text;
use super::{Interval, Zone};
use crate::meaning::{refuse, shown};
use crate::{Error, Result};

pub(super) const MONTHS: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];
pub(super) const DAYS: [&str; 7] =
    ["Sunday", "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"];

/// Fields that are numbers, with their widths. Of two that start alike, the longer is first.
const NUMBERS: &[(&str, usize)] = &[
    ("HH24", 2),
    ("HH12", 2),
    ("HH", 2),
    ("MI", 2),
    ("SSSSS", 1),
    ("SSSS", 1),
    ("SS", 2),
    ("MS", 3),
    ("US", 6),
    ("FF1", 1),
    ("FF2", 2),
    ("FF3", 3),
    ("FF4", 4),
    ("FF5", 5),
    ("FF6", 6),
    ("YYYY", 4),
    ("YYY", 3),
    ("YY", 2),
    ("Y", 1),
    ("IYYY", 4),
    ("IYY", 3),
    ("IY", 2),
    ("IDDD", 3),
    ("ID", 1),
    ("IW", 2),
    ("I", 1),
    ("MM", 2),
    ("DDD", 3),
    ("DD", 2),
    ("D", 1),
    ("WW", 2),
    ("W", 1),
    ("CC", 2),
    ("J", 1),
    ("Q", 1),
];
/// Fields that are words, which take the case that they are written in.
const WORDS: [&str; 16] = [
    "MONTH", "MON", "DAY", "DY", "A.M.", "P.M.", "AM", "PM", "A.D.", "B.C.", "AD", "BC", "TZH", "TZM", "TZ",
    "OF",
];

#[derive(Clone, Copy, PartialEq)]
enum Case {
    Upper,
    Title,
    Lower,
}

#[derive(Clone)]
enum Piece {
    Text(char),
    /// `ordinal` is the case of `TH`. A `tight` field, after `FM`, has no padding.
    Number {
        name: &'static str,
        width: usize,
        tight: bool,
        ordinal: Option<Case>,
    },
    Word {
        name: &'static str,
        case: Case,
        tight: bool,
    },
}

#[derive(Clone)]
pub(super) struct Template(Vec<Piece>);

/// Whether a template is in strftime's notation, which DataFusion's functions take.
pub(super) fn is_strftime(template: &str) -> bool {
    template
        .split('%')
        .skip(1)
        .any(|rest| rest.starts_with(|c: char| c.is_ascii_alphanumeric() || "+-.:#_".contains(c)))
}

impl Template {
    pub fn read(template: &str) -> Result<Self> {
        let (mut rest, mut pieces) = (template, Vec::new());
        while let Some(first) = rest.chars().next() {
            if let Some(quoted) = rest.strip_prefix('"') {
                let mut characters = quoted.chars();
                while let Some(character) = characters.next().filter(|character| *character != '"') {
                    pieces.push(Piece::Text(if character == '\\' {
                        characters.next().unwrap_or('\\')
                    } else {
                        character
                    }));
                }
                rest = characters.as_str();
            } else if let Some(after) = rest.strip_prefix("\\\"") {
                pieces.push(Piece::Text('"'));
                rest = after;
            } else if !first.is_ascii_alphabetic() {
                pieces.push(Piece::Text(first));
                rest = &rest[first.len_utf8()..];
            } else {
                let at = rest;
                pieces.push(Self::field(&mut rest).ok_or_else(|| {
                    Error::invalid(format!(
                        "the template {} has no known field at {}: put plain letters in double quotes",
                        shown(template),
                        shown(at)
                    ))
                })?);
            }
        }
        Ok(Self(pieces))
    }

    fn field(rest: &mut &str) -> Option<Piece> {
        let mut skip = |name: &str| {
            let (start, after) = rest.split_at_checked(name.len())?;
            let case = match start {
                _ if start == name => Case::Upper,
                _ if start == name.to_ascii_lowercase() => Case::Lower,
                "Month" | "Mon" | "Day" | "Dy" if start.eq_ignore_ascii_case(name) => Case::Title,
                _ => return None,
            };
            *rest = after;
            Some(case)
        };
        let tight = skip("FM").is_some();
        if skip("Y,YYY").is_some() {
            return None;
        }
        if let Some((name, case)) = WORDS.into_iter().find_map(|name| Some((name, skip(name)?))) {
            return Some(Piece::Word { name, case, tight });
        }
        let &(name, width) = NUMBERS.iter().find(|(name, _)| skip(name).is_some())?;
        Some(Piece::Number { name, width, tight, ordinal: skip("TH") })
    }

    /// Writes a wall-clock time. An instant also has its zone.
    pub fn write(&self, time: i64, instant: Option<(i64, Zone)>) -> Result<String> {
        let (moment, of_day) = (calendar::moment(time)?, time.rem_euclid(DAY));
        let field = |unit| calendar::field(unit, time);
        let number = |name: &str, width: usize| -> Result<i64> {
            let last_digits =
                |year: i64| if width < 4 { year.abs() % 10_i64.pow(width as u32) } else { year.abs() };
            Ok(match name {
                "HH12" | "HH" => calendar::hour_of_twelve(moment),
                "YYYY" | "YYY" | "YY" | "Y" => last_digits(field(Unit::Year)?),
                "IYYY" | "IYY" | "IY" | "I" => last_digits(field(Unit::IsoYear)?),
                "IDDD" => (field(Unit::Week)? - 1) * 7 + field(Unit::IsoDayOfWeek)?,
                "ID" => field(Unit::IsoDayOfWeek)?,
                "IW" => field(Unit::Week)?,
                "MM" => field(Unit::Month)?,
                "DDD" => field(Unit::DayOfYear)?,
                "DD" => field(Unit::Day)?,
                "D" => field(Unit::DayOfWeek)? + 1,
                "WW" => (field(Unit::DayOfYear)? - 1) / 7 + 1,
                "W" => (field(Unit::Day)? - 1) / 7 + 1,
                "CC" => field(Unit::Century)?,
                "J" => time.div_euclid(DAY) + 2_440_588,
                "Q" => field(Unit::Quarter)?,
                _ => clock_field(name, width, of_day)?,
            })
        };
        let east = instant.map_or(0, |(instant, zone)| zone.offset_at(instant));
        let word = |name: &str, tight: bool| -> Result<String> {
            let (month, day) =
                (MONTHS[moment.month0() as usize], DAYS[moment.weekday().num_days_from_sunday() as usize]);
            let pick = |is_second: bool, [first, second]: [&str; 2]| {
                String::from(if is_second { second } else { first })
            };
            Ok(match name {
                "MONTH" => format!("{month:0$}", if tight { 0 } else { 9 }),
                "DAY" => format!("{day:0$}", if tight { 0 } else { 9 }),
                "MON" => month[..3].into(),
                "DY" => day[..3].into(),
                "AM" | "PM" => pick(of_day >= 12 * HOUR, ["AM", "PM"]),
                "A.M." | "P.M." => pick(of_day >= 12 * HOUR, ["A.M.", "P.M."]),
                "AD" | "BC" => pick(moment.year() < 1, ["AD", "BC"]),
                "A.D." | "B.C." => pick(moment.year() < 1, ["A.D.", "B.C."]),
                "TZH" => offset_text(east)[..3].into(),
                "TZM" => format!("{:02}", east.abs() / 60 % 60),
                "OF" if tight => refuse!("FMOF is not supported: use OF"),
                "OF" => offset_text(east / 60 * 60),
                _ => instant.map(|(instant, zone)| zone.abbreviation(instant)).unwrap_or_default(),
            })
        };
        self.fill(number, word)
    }

    pub fn write_interval(&self, interval: Interval) -> Result<String> {
        let unsupported =
            |name: &str| Error::invalid(format!("the field {name} is not supported for this interval"));
        let number = |name: &str, width: usize| match name {
            _ if interval.months < 0 || interval.days < 0 || interval.micros < 0 => Err(unsupported(name)),
            "YYYY" => Ok(interval.months / 12),
            "MM" => Ok(interval.months % 12),
            "DD" => Ok(interval.days),
            "HH12" | "HH" => Ok((interval.micros / HOUR + 11) % 12 + 1),
            _ => clock_field(name, width, interval.micros).map_err(|_| unsupported(name)),
        };
        self.fill(number, |name, _| Err(unsupported(name)))
    }

    fn fill(
        &self,
        number: impl Fn(&str, usize) -> Result<i64>,
        word: impl Fn(&str, bool) -> Result<String>,
    ) -> Result<String> {
        let cased = |text: &str, case| match case {
            Case::Upper => text.to_ascii_uppercase(),
            Case::Title => text.into(),
            Case::Lower => text.to_ascii_lowercase(),
        };
        let mut out = String::new();
        for piece in &self.0 {
            match *piece {
                Piece::Text(character) => out.push(character),
                Piece::Word { name, case, tight } => out += &cased(&word(name, tight)?, case),
                Piece::Number { name, width, tight, ordinal } => {
                    let value = number(name, width)?;
                    let _ = write!(out, "{value:00$}", if tight && !is_fraction(name) { 0 } else { width });
                    let last = if value % 100 / 10 == 1 { 0 } else { value.abs() % 10 };
                    out.extend(ordinal.map(|case| {
                        cased(["th", "st", "nd", "rd"].get(last as usize).unwrap_or(&"th"), case)
                    }));
                }
            }
        }
        Ok(out)
    }

    /// The wall-clock time in `text`, and its zone if it has one.
    pub fn parse(&self, text: &str) -> Result<(i64, Option<Zone>)> {
        let mut fields = Fields::default();
        let mut rest = text.trim_start();
        for (index, piece) in self.0.iter().enumerate() {
            if rest.is_empty() {
                break;
            }
            let is_separator = |c: char| !c.is_alphanumeric();
            match *piece {
                // A sign belongs to the offset that follows.
                Piece::Text(_)
                    if rest.starts_with(['+', '-'])
                        && matches!(self.0.get(index + 1), Some(Piece::Word { name: "TZH", .. })) => {}
                Piece::Text(wanted) => {
                    rest = rest.strip_prefix(|c| is_separator(c) || !is_separator(wanted)).unwrap_or(rest)
                }
                Piece::Word { name, .. } => fields.word(name, &mut rest).ok_or_else(|| misfit(text, name))?,
                Piece::Number { name, width, tight, ordinal } => {
                    let runs_on = match self.0.get(index + 1) {
                        Some(Piece::Text(next)) => next.is_ascii_digit(),
                        next => matches!(next, Some(Piece::Number { .. })),
                    };
                    rest = rest.trim_start();
                    let count = rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(rest.len());
                    let is_fixed = runs_on && !tight && ordinal.is_none();
                    if is_fixed && count < width {
                        return Err(misfit(text, name));
                    }
                    let digits;
                    (digits, rest) = rest.split_at(if is_fixed { width } else { count });
                    fields.number(name, digits).ok_or_else(|| misfit(text, name))?;
                    if ordinal.is_some() {
                        rest = rest.get(2..).unwrap_or("");
                    }
                }
            }
            if !matches!(piece, Piece::Text(_)) {
                rest = rest.trim_start();
            }
        }
        fields.finish()
    }
}

fn is_fraction(name: &str) -> bool {
    matches!(name, "MS" | "US") || name.starts_with("FF")
}

fn clock_field(name: &str, width: usize, micros: i64) -> Result<i64> {
    Ok(match name {
        "HH24" => micros / HOUR,
        "MI" => micros % HOUR / MINUTE,
        "SS" => micros % MINUTE / SECOND,
        "SSSS" | "SSSSS" => micros / SECOND,
        _ if is_fraction(name) => micros % SECOND / 10_i64.pow(6 - width as u32),
        _ => refuse!("{name} is not a field of a clock"),
    })
}

fn misfit(text: &str, field: &str) -> Error {
    Error::invalid(format!(
        "{} does not fit the template's {field}, or that field cannot be read",
        shown(text)
    ))
}

#[derive(Default)]
struct Fields {
    year: Option<i64>,
    month: Option<i64>,
    day: Option<i64>,
    day_of_year: Option<i64>,
    iso_year: Option<i64>,
    iso_week: Option<i64>,
    iso_day: Option<i64>,
    hour: Option<i64>,
    minute: Option<i64>,
    second: Option<i64>,
    micros: Option<i64>,
    /// Set on a clock of twelve hours: 0 or 12.
    half_of_day: Option<i64>,
    zone_sign: i64,
    zone_hour: Option<i64>,
    zone_minute: Option<i64>,
}

impl Fields {
    fn number(&mut self, name: &str, digits: &str) -> Option<()> {
        let value = i64::from(digits.parse::<i32>().ok()?);
        let near_2020 = |value: i64| match value {
            _ if digits.len() >= 4 => value,
            ..70 => value + 2000,
            70..100 => value + 1900,
            100..520 => value + 2000,
            _ => value + 1000,
        };
        let (field, value) = match name {
            "YYYY" => (&mut self.year, value),
            "YYY" | "YY" | "Y" => (&mut self.year, near_2020(value)),
            "MM" => (&mut self.month, value),
            "DD" => (&mut self.day, value),
            "DDD" => (&mut self.day_of_year, value),
            "IYYY" => (&mut self.iso_year, value),
            "IW" => (&mut self.iso_week, value),
            "ID" => (&mut self.iso_day, value),
            "HH24" => (&mut self.hour, value),
            "HH12" | "HH" => {
                self.half_of_day.get_or_insert(0);
                (&mut self.hour, value)
            }
            "MI" => (&mut self.minute, value),
            "SS" => (&mut self.second, value),
            "MS" if digits.len() > 3 => return None,
            "MS" | "US" | "FF6" => {
                (&mut self.micros, value * 10_i64.pow(6_u32.checked_sub(digits.len() as u32)?))
            }
            _ if name.strip_prefix("FF")?.parse::<usize>().ok()? >= digits.len() => {
                (&mut self.micros, value * 10_i64.pow(6 - digits.len() as u32))
            }
            _ => return None,
        };
        (*field.get_or_insert(value) == value).then_some(())
    }

    fn word(&mut self, name: &str, rest: &mut &str) -> Option<()> {
        *rest = rest.trim_start();
        let mut one_of = |words: &[&str], is_short: bool| {
            words.iter().position(|word| {
                let word = if is_short { &word[..3] } else { word };
                let found =
                    rest.split_at_checked(word.len()).filter(|(start, _)| start.eq_ignore_ascii_case(word));
                found.map(|(_, after)| *rest = after).is_some()
            })
        };
        match name {
            "MONTH" | "MON" => self.month = Some(one_of(&MONTHS, name == "MON")? as i64 + 1),
            "DAY" | "DY" => _ = one_of(&DAYS, name == "DY")?,
            "AM" | "PM" => self.half_of_day = Some(12 * one_of(&["AM", "PM"], false)? as i64),
            "A.M." | "P.M." => self.half_of_day = Some(12 * one_of(&["A.M.", "P.M."], false)? as i64),
            "TZH" | "TZM" => {
                if name == "TZH" {
                    self.zone_sign = if one_of(&["-", "+"], false) == Some(0) { -1 } else { 1 };
                }
                let mut two = rest.get(..2).unwrap_or(rest);
                let digits = take(&mut two, |c| c.is_ascii_digit());
                *if name == "TZH" { &mut self.zone_hour } else { &mut self.zone_minute } =
                    Some(digits.parse().ok()?);
                *rest = &rest[digits.len()..];
            }
            _ => return None,
        }
        Some(())
    }

    fn finish(self) -> Result<(i64, Option<Zone>)> {
        let nonzero = |field: Option<i64>, default| field.filter(|value| *value != 0).unwrap_or(default);
        let year = nonzero(self.year, -1);
        let has_weeks = self.iso_year.or(self.iso_week).or(self.iso_day).is_some();
        let date = match (self.iso_year.zip(self.iso_week), self.day_of_year) {
            (Some((year, week @ 1..=53)), None) if self.year.or(self.month).or(self.day).is_none() => {
                let first = NaiveDate::from_isoywd_opt(year as i32, 1, Weekday::Mon).map(calendar::midnight);
                calendar::checked(
                    first.map(|first| {
                        first + ((week - 1) * 7 + self.iso_day.unwrap_or(1).clamp(1, 7) - 1) * DAY
                    }),
                )?
            }
            _ if has_weeks => {
                refuse!("a template with weeks needs IYYY and IW, and no field of the ordinary calendar")
            }
            (_, Some(day)) if self.year.is_some() && self.month.or(self.day).is_none() => {
                calendar::checked(NaiveDate::from_yo_opt(year as i32, day as u32).map(calendar::midnight))?
            }
            (_, Some(_)) => refuse!("a template with DDD needs a year, and no month or day"),
            _ => make_date(year, nonzero(self.month, 1), nonzero(self.day, 1))?,
        };
        let hour = match (self.hour.unwrap_or(0), self.half_of_day) {
            (hour @ 1..=12, Some(half)) => hour % 12 + half,
            (hour @ ..24, None) => hour,
            (hour, _) => {
                refuse!("the hour {hour} is not on the template's clock: HH has 12 hours, and HH24 has 24")
            }
        };
        let second = self.second.unwrap_or(0);
        if second >= 60 || self.zone_hour > Some(15) || self.zone_minute > Some(59) {
            return Err(calendar::out_of_range());
        }
        let time = make_time(hour, self.minute.unwrap_or(0), second * SECOND + self.micros.unwrap_or(0))?;
        let east =
            self.zone_hour.map(|hour| self.zone_sign * (hour * 3600 + self.zone_minute.unwrap_or(0) * 60));
        Ok((date + time, east.map(|east| Zone::Fixed(east as i32))))
    }
}
