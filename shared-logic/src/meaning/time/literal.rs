//! Dates and times as SQL text writes them: `2026-03-10 21:00+09`, `10 Mar 2026 9:00 PM`, `03/10/2026`.

use super::Zone;
use super::calendar::{MINUTE, SECOND, make_date, make_time};
use super::interval::take;
use super::template::{DAYS, MONTHS};
use super::zone::offset;
use crate::Result;
use crate::meaning::{refuse, shown};

/// What the text says. A type takes the parts that it has, and drops the others.
#[derive(Default)]
pub(super) struct Written {
    /// The date's midnight.
    pub date: Option<i64>,
    /// Since midnight.
    pub time: Option<i64>,
    pub zone: Option<Zone>,
}

impl Written {
    pub fn read(text: &str) -> Result<Self> {
        match Self::parts(text.trim()) {
            Some(written) => written,
            None => refuse!("{} is not a date or a time: write it like '2026-03-10 14:30:00'", shown(text)),
        }
    }

    pub fn dated(text: &str) -> Result<(i64, i64, Option<Zone>)> {
        let Self { date: Some(date), time, zone } = Self::read(text)? else {
            refuse!("{} has no date: write it like '2026-03-10 14:30:00'", shown(text));
        };
        Ok((date, time.unwrap_or(0), zone))
    }

    /// `None` if the text has no known form, and an error if a field of a known form is out of range.
    fn parts(mut rest: &str) -> Option<Result<Self>> {
        if rest.eq_ignore_ascii_case("epoch") {
            return Some(Ok(Self { date: Some(0), time: None, zone: Some(Zone::UTC) }));
        }
        let (mut numbers, mut month, mut clock, mut zone) = (Vec::new(), None, None, None);
        let (mut half_of_day, mut is_before_christ) = (None, false);
        while !rest.is_empty() {
            let is_dated = numbers.len() + usize::from(month.is_some()) >= 3;
            if rest.starts_with(['+', '-']) && (clock.is_some() || is_dated) {
                let east = offset(take(&mut rest, |c| c.is_ascii_digit() || "+-:".contains(c)))?;
                zone.replace(Zone::Fixed(east)).is_none().then_some(())?;
            } else if rest.starts_with(|c: char| c.is_ascii_digit()) {
                let digits = rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(rest.len());
                if rest[digits..].starts_with(':') {
                    let read = read_clock(take(&mut rest, |c| c.is_ascii_digit() || ":.".contains(c)))?;
                    clock.replace(read).is_none().then_some(())?;
                    continue;
                }
                match take(&mut rest, |c| c.is_ascii_digit()) {
                    packed if packed.len() == 8 && numbers.is_empty() => {
                        numbers.extend([&packed[..4], &packed[4..6], &packed[6..]])
                    }
                    packed if packed.len() == 6 && is_dated && clock.is_none() => {
                        clock = Some(read_clock(&format!(
                            "{}:{}:{}",
                            &packed[..2],
                            &packed[2..4],
                            &packed[4..]
                        ))?);
                    }
                    number => numbers.push(number),
                }
            } else if rest.starts_with(|c: char| c.is_ascii_alphabetic()) {
                let whole = rest;
                let word = take(&mut rest, |c| c.is_ascii_alphabetic()).to_ascii_lowercase();
                let names =
                    |name: &str| name.eq_ignore_ascii_case(&word) || name[..3].eq_ignore_ascii_case(&word);
                match word.as_str() {
                    "t" | "ad" | "at" | "on" => {}
                    "bc" => is_before_christ = true,
                    "am" | "pm" => half_of_day = Some(if word == "pm" { 12 } else { 0 }),
                    _ if DAYS.into_iter().any(names) => {}
                    _ if let Some(number) = MONTHS.into_iter().position(names) => {
                        month.replace(number as i64 + 1).is_none().then_some(())?
                    }
                    _ => {
                        rest = whole;
                        zone.replace(Zone::in_sql(take(&mut rest, |c| c != ' ')).ok()?)
                            .is_none()
                            .then_some(())?;
                    }
                }
            } else {
                rest = rest.strip_prefix([' ', ',', '-', '/', '.'])?;
            }
        }
        let number = |digits: &str| digits.parse::<i32>().ok().map(i64::from);
        // Without a year first, the order is month, day, year. A year of two digits is near 2020.
        let year = |digits: &str| match number(digits)? {
            year if is_before_christ => Some(-year),
            year if digits.len() <= 2 => Some(year + if year < 70 { 2000 } else { 1900 }),
            year => Some(year),
        };
        let date = match (&numbers[..], month) {
            ([], None) => None,
            ([y, m, d], None) if y.len() > 2 => Some(make_date(year(y)?, number(m)?, number(d)?)),
            ([m, d, y], None) => Some(make_date(year(y)?, number(m)?, number(d)?)),
            ([y, d], Some(month)) if y.len() > 2 => Some(make_date(year(y)?, month, number(d)?)),
            ([d, y], Some(month)) => Some(make_date(year(y)?, month, number(d)?)),
            _ => return None,
        };
        let time = match (clock, half_of_day) {
            (None, None) => None,
            (Some((hour, minute, micros)), None) => Some(make_time(hour, minute, micros)),
            (Some((hour @ ..=12, minute, micros)), Some(half)) => {
                Some(make_time(hour % 12 + half, minute, micros))
            }
            _ => return None,
        };
        (date.is_some() || time.is_some())
            .then(|| Ok(Self { date: date.transpose()?, time: time.transpose()?, zone }))
    }
}

/// The hours, minutes and microseconds of `9:05` or `09:05:07.25`.
fn read_clock(text: &str) -> Option<(i64, i64, i64)> {
    let mut parts = text.split(':');
    let (hour, minute) = (parts.next()?.parse().ok()?, parts.next()?.parse().ok()?);
    let seconds = parts.next().unwrap_or("0");
    let (whole, fraction) = seconds.split_once('.').unwrap_or((seconds, ""));
    let fraction = (format!("0.{fraction}0").parse::<f64>().ok()? * 1e6).round_ties_even() as i64;
    let micros = i64::from(whole.parse::<u8>().ok()?) * SECOND + fraction;
    (parts.next().is_none() && micros <= MINUTE).then_some((hour, minute, micros))
}
