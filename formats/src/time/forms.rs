//! The ways of writing a time that can mean only one thing, and so need no `timestamp_format`.

use std::str::FromStr;

use chrono::{Datelike, Month, NaiveDate, Weekday};

use super::{SECOND, Written};

const HOUR: i64 = 3600 * SECOND;

/// A year-first date, then perhaps a time, then perhaps an offset. RFC 3339 is one such form.
#[inline]
pub(super) fn standard(text: &[u8]) -> Option<Written> {
    let mut text = Cursor(text);
    let year = text.year()?;
    let separator = text.take(b"-/.")?;
    let month = text.one_or_two()?;
    text.take(&[separator])?;
    let days = NaiveDate::from_ymd_opt(year, month, text.one_or_two()?)?.to_epoch_days();
    if text.0.is_empty() {
        return Some(Written { days, time: 0, offset: None });
    }
    text.take(b" Tt")?;
    let time = text.clock()?;
    let offset = if text.0.is_empty() { None } else { Some(offset(text.0.trim_ascii_start())?) };
    Some(Written { days, time, offset })
}

/// ISO 8601 without separators: `20260310T120000Z`.
#[cold]
pub(super) fn compact(text: &[u8]) -> Option<Written> {
    let mut text = Cursor(text);
    let days = NaiveDate::from_ymd_opt(text.year()?, text.two()?, text.two()?)?.to_epoch_days();
    text.take(b"Tt")?;
    let time = i64::from(seconds(text.two()?, text.two()?, text.two()?)?) * SECOND + text.fraction()?;
    let offset = if text.0.is_empty() { None } else { Some(offset(text.0)?) };
    Some(Written { days, time, offset })
}

/// A date whose month has its English name, then perhaps a time and an offset. A weekday must be the right one.
///
/// ```text
/// Tue, 10 Mar 2026 12:00:00 GMT      [10/Mar/2026:13:00:00 +0100]      March 10, 2026 1:00 PM
/// Tuesday, 10-Mar-26 12:00:00 GMT    Tue Mar 10 12:00:00 UTC 2026      2026-Mar-10
/// ```
pub(super) fn named(text: &[u8]) -> Option<Written> {
    let mut text = Cursor(text.strip_prefix(b"[").and_then(|rest| rest.strip_suffix(b"]")).unwrap_or(text));
    let weekday = text.attempt(|text| text.name::<Weekday>());
    let (mut year, month, day) = named_date(&mut text, weekday)?;
    let (mut time, mut offset) = (0, None);
    if !text.0.is_empty() {
        text.take(b":T").map(drop).or_else(|| text.gap(b", "))?;
        time = text.clock()?;
        if let Some(afternoon) = text.attempt(Cursor::meridiem) {
            let is_valid = (HOUR..13 * HOUR).contains(&time);
            time = is_valid.then_some(time % (12 * HOUR) + i64::from(afternoon) * 12 * HOUR)?;
        }
        offset = text.attempt(Cursor::zone);
        if year.is_none() {
            text.gap(b" ")?;
            year = Some(text.year()?);
            offset = offset.or_else(|| text.attempt(Cursor::zone));
        }
    }
    // JavaScript and mail headers name the zone in brackets after its offset.
    let is_remark = offset.is_some() && text.0.starts_with(b" (") && text.0.ends_with(b")");
    let date = NaiveDate::from_ymd_opt(year?, month, day)?;
    let is_valid =
        (text.0.is_empty() || is_remark) && weekday.is_none_or(|weekday| weekday == date.weekday());
    is_valid.then_some(Written { days: date.to_epoch_days(), time, offset })
}

/// The year, the month and the day. The year is `None` if it has yet to come, as in C's `asctime`.
fn named_date(text: &mut Cursor, weekday: Option<Weekday>) -> Option<(Option<i32>, u32, u32)> {
    const BETWEEN: &[u8] = b" ,-/.";
    let month = |text: &mut Cursor| {
        text.gap(BETWEEN);
        let month = text.name::<Month>()?.number_from_month();
        text.gap(BETWEEN);
        Some(month)
    };
    if let Some(month) = text.attempt(month) {
        let day = text.day()?;
        let year = text.attempt(|text| text.gap(BETWEEN).and_then(|()| text.year()));
        return Some((year, month, day));
    }
    if weekday.is_some() {
        text.gap(b", ")?;
    }
    if let Some(year) = text.attempt(Cursor::year) {
        return Some((Some(year), month(text)?, text.day()?));
    }
    let (day, month) = (text.day()?, month(text)?);
    let year = text.attempt(Cursor::year).or_else(|| {
        // Only its weekday tells the century of a short year: a date never has the same one in both.
        let (short, weekday) = (text.two()?.cast_signed(), weekday?);
        let fits = |&year: &i32| {
            NaiveDate::from_ymd_opt(year, month, day).is_some_and(|date| date.weekday() == weekday)
        };
        [2000 + short, 1900 + short].into_iter().find(fits)
    })?;
    Some((Some(year), month, day))
}

fn offset(text: &[u8]) -> Option<i32> {
    if matches!(text, b"Z" | b"z" | b"UTC" | b"GMT") {
        return Some(0);
    }
    let mut text = Cursor(text);
    let sign = if text.take(b"+-")? == b'-' { -1 } else { 1 };
    let mut parts = [text.two()?, 0, 0];
    for part in &mut parts[1..] {
        if text.take(b":").is_some() || !text.0.is_empty() {
            *part = text.two()?;
        }
    }
    text.0.is_empty().then_some(sign * seconds(parts[0], parts[1], parts[2])?.cast_signed())
}

fn seconds(hour: u32, minute: u32, second: u32) -> Option<u32> {
    (hour < 24 && minute < 60 && second < 60).then_some(hour * 3600 + minute * 60 + second)
}

/// The text that is still to be read.
#[derive(Clone, Copy)]
struct Cursor<'a>(&'a [u8]);

impl<'a> Cursor<'a> {
    #[inline]
    fn take_if(&mut self, wanted: impl Fn(u8) -> bool) -> Option<u8> {
        let (&first, rest) = self.0.split_first().filter(|(first, _)| wanted(**first))?;
        self.0 = rest;
        Some(first)
    }

    #[inline]
    fn take<const N: usize>(&mut self, any_of: &[u8; N]) -> Option<u8> {
        self.take_if(|byte| any_of.map(|wanted| wanted == byte) != [false; N])
    }

    #[inline(always)]
    fn digit(&mut self) -> Option<u32> {
        self.take_if(|byte| byte.is_ascii_digit()).map(|byte| (byte - b'0').into())
    }

    #[inline(always)]
    fn two(&mut self) -> Option<u32> {
        Some(self.digit()? * 10 + self.digit()?)
    }

    #[inline(always)]
    fn one_or_two(&mut self) -> Option<u32> {
        let first = self.digit()?;
        Some(self.digit().map_or(first, |second| first * 10 + second))
    }

    #[inline(always)]
    fn year(&mut self) -> Option<i32> {
        Some((self.two()? * 100 + self.two()?).cast_signed())
    }

    /// `14:30`, `14:30:00` or `14:30:00.123`, as microseconds since midnight.
    #[inline(always)]
    fn clock(&mut self) -> Option<i64> {
        let hour = self.one_or_two()?;
        self.take(b":")?;
        let minute = self.two()?;
        let (second, micros) =
            if self.take(b":").is_some() { (self.two()?, self.fraction()?) } else { (0, 0) };
        Some(i64::from(seconds(hour, minute, second)?) * SECOND + micros)
    }

    /// The microseconds after a decimal mark, or 0 if none follows.
    #[inline(always)]
    fn fraction(&mut self) -> Option<i64> {
        if self.take(b".,").is_none() {
            return Some(0);
        }
        let mut weight = 100_000;
        let mut micros = self.digit()? * weight;
        while let Some(digit) = self.digit() {
            weight /= 10;
            micros += digit * weight;
        }
        Some(micros.into())
    }

    /// Moves on only if `read` succeeds.
    fn attempt<T>(&mut self, read: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let mut ahead = *self;
        read(&mut ahead).inspect(|_| *self = ahead)
    }

    fn take_while(&mut self, wanted: impl Fn(&u8) -> bool) -> &'a [u8] {
        let taken;
        (taken, self.0) = self.0.split_at(self.0.iter().take_while(|byte| wanted(byte)).count());
        taken
    }

    /// One or more separators.
    fn gap(&mut self, any_of: &[u8]) -> Option<()> {
        self.take_while(|byte| any_of.contains(byte)).first().map(drop)
    }

    fn name<T: FromStr>(&mut self) -> Option<T> {
        let word = self.take_while(u8::is_ascii_alphabetic);
        std::str::from_utf8(if word.eq_ignore_ascii_case(b"Sept") { &word[..3] } else { word })
            .ok()?
            .parse()
            .ok()
    }

    /// `3` or `3rd`.
    fn day(&mut self) -> Option<u32> {
        let day = self.one_or_two()?;
        if let [b's', b't', rest @ ..] | [b'n' | b'r', b'd', rest @ ..] | [b't', b'h', rest @ ..] = self.0 {
            self.0 = rest;
        }
        Some(day)
    }

    /// Whether it says `PM` rather than `AM`.
    fn meridiem(&mut self) -> Option<bool> {
        self.gap(b" ");
        let half = self.take(b"AaPp")?;
        self.take(b"Mm").map(|_| half.eq_ignore_ascii_case(&b'p'))
    }

    /// An offset, which may follow `GMT` or `UTC`.
    fn zone(&mut self) -> Option<i32> {
        self.gap(b" ");
        match self.take_while(|&byte| byte != b' ') {
            [b'G', b'M', b'T', rest @ ..] | [b'U', b'T', b'C', rest @ ..] if !rest.is_empty() => offset(rest),
            word => offset(word),
        }
    }
}
