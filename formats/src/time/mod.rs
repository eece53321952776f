//! Timestamps and dates, read by a stream's `time_zone`, `epoch_unit` and `timestamp_format`.

mod forms;

use std::fmt::Write;
use std::ops::RangeInclusive;

use arrow::array::timezone::Tz;
use chrono::format::{Item, Numeric, ParseErrorKind, ParseResult, Parsed, StrftimeItems};
use chrono::{DateTime, Datelike, NaiveDate, NaiveTime, Offset, TimeDelta, TimeZone, Timelike};

use self::forms::{compact, named, standard};
use super::number::Digits;
use dovetail_shared_logic::catalog::{EpochUnit, StreamOptions};
use dovetail_shared_logic::{Error, Result};

const SECOND: i64 = 1_000_000;
const DAY: i64 = 86_400 * SECOND;
/// The years 1 to 9999, in days and in microseconds since 1970.
pub const DAYS: RangeInclusive<i32> = -719_162..=2_932_896;
pub const MICROS: RangeInclusive<i64> = *DAYS.start() as i64 * DAY..=(*DAYS.end() as i64 + 1) * DAY - 1;

/// The end of a sentence that starts with the value.
type Reason = &'static str;

const OUT_OF_RANGE: Reason = "is outside the years 1 to 9999: check the value and the stream's epoch_unit";

/// A time as it was written.
#[derive(Clone, Copy, PartialEq)]
struct Written {
    days: i32,
    /// Microseconds since midnight.
    time: i64,
    /// Seconds east of UTC.
    offset: Option<i32>,
}

#[derive(Debug)]
pub struct TimeRules {
    /// `None` is UTC.
    zone: Option<Tz>,
    unit: Option<EpochUnit>,
    format: Option<Vec<Item<'static>>>,
    /// False if the format gives a standard form another meaning, as `%Y-%d-%m` and `%Y%m%d%H%M` do.
    /// A value that fails such a format must not get a second reading.
    standard_too: bool,
}

impl TimeRules {
    pub fn new(options: &StreamOptions) -> Result<Self> {
        let zone =
            options.time_zone.as_deref().filter(|zone| !zone.eq_ignore_ascii_case("UTC")).map(|zone| {
                zone.parse().map_err(|_| {
                Error::invalid(format!(
                    "time_zone '{zone}' is unknown: use a name such as 'Europe/Berlin' or an offset such as \
                     '+05:30'"
                ))
            })
            });
        let mut rules =
            Self { zone: zone.transpose()?, unit: options.epoch_unit, format: None, standard_too: true };
        if let Some(format) = &options.timestamp_format {
            let (items, standard_too) = check_format(format).ok_or_else(|| {
                Error::invalid(format!(
                    "timestamp_format '{format}' cannot be read: it needs a year, a month and a day in \
                     strftime notation, such as '%d/%m/%Y %H:%M', with %p beside %I, and %z rather than %Z"
                ))
            })?;
            (rules.format, rules.standard_too) = (Some(items), standard_too);
        }
        Ok(rules)
    }

    pub fn is_utc(&self) -> bool {
        self.zone.is_none()
    }

    /// Microseconds since 1970. Finer digits are dropped.
    #[inline]
    pub fn timestamp(&self, text: &[u8]) -> Result<i64, Reason> {
        if let Some(written) = self.written(text, false) {
            return self.instant(written);
        }
        match Digits::parse(text) {
            Ok(number) if self.standard_too || self.unit.is_some() => self.epoch(number),
            _ if self.format.is_some() => {
                Err("does not fit the stream's timestamp_format: change the value or the format")
            }
            _ => Err("is not a valid timestamp with its year first or its month by name: write it like \
                      2026-03-01 14:30:00, or set the stream's timestamp_format, such as '%d/%m/%Y %H:%M'"),
        }
    }

    /// The start of a minute such as `2026-03-01 14:30`, if any seconds that follow simply add to it.
    pub fn minute(&self, text: &[u8; 16]) -> Option<i64> {
        let is_simple =
            self.zone.is_none() && self.format.is_none() && b" Tt".contains(&text[10]) && text[13] == b':';
        self.instant(is_simple.then(|| standard(text))??).ok()
    }

    /// Days since 1970.
    pub fn date(&self, text: &[u8]) -> Result<i32, Reason> {
        midnight(self.written(text, true).ok_or(
            "is not a valid date: write it like 2026-03-01, or as the stream's timestamp_format says, \
             such as '%d/%m/%Y'",
        )?)
    }

    /// As [`Self::timestamp`], for text that Arrow printed and `timestamp_format` does not describe.
    pub fn iso_timestamp(&self, text: &[u8]) -> Result<i64, Reason> {
        self.instant(standard(text).ok_or(OUT_OF_RANGE)?)
    }

    pub fn iso_date(text: &[u8]) -> Result<i32, Reason> {
        midnight(standard(text).ok_or(OUT_OF_RANGE)?)
    }

    #[inline]
    fn written(&self, text: &[u8], date_only: bool) -> Option<Written> {
        let Some(format) = &self.format else {
            return standard(text).or_else(|| named(text)).or_else(|| compact(text));
        };
        formatted(std::str::from_utf8(text).ok()?, format, date_only)
            .or_else(|| standard(text).filter(|_| self.standard_too))
            .or_else(|| named(text))
    }

    #[inline]
    fn instant(&self, written: Written) -> Result<i64, Reason> {
        let local = i64::from(written.days) * DAY + written.time;
        let offset = match (written.offset, &self.zone) {
            (Some(offset), _) => offset,
            (None, None) => 0,
            (None, Some(zone)) => offset_in(zone, local).ok_or(OUT_OF_RANGE)?,
        };
        Some(local - i64::from(offset) * SECOND).filter(|micros| MICROS.contains(micros)).ok_or(OUT_OF_RANGE)
    }

    fn epoch(&self, number: Digits) -> Result<i64, Reason> {
        // Each unit is guessed for 1973 to 2286 only, so 20260301 or a spreadsheet's day count is refused.
        let scale = match (self.unit, number.magnitude()) {
            (Some(EpochUnit::S), _) | (None, None | Some(8..=9)) => 6,
            (Some(EpochUnit::Ms), _) | (None, Some(11..=12)) => 3,
            (Some(EpochUnit::Us), _) | (None, Some(14..=15)) => 0,
            (Some(EpochUnit::Ns), _) | (None, Some(17..=18)) => -3,
            (None, _) => {
                return Err("is a number whose unit is unclear: set the stream's epoch_unit to 's', 'ms', \
                            'us' or 'ns', or its timestamp_format, such as '%Y%m%d'. A spreadsheet's count of \
                            days must be saved as a date");
            }
        };
        let micros = number.floor(scale).and_then(|micros| i64::try_from(micros).ok());
        micros.filter(|micros| MICROS.contains(micros)).ok_or(OUT_OF_RANGE)
    }
}

fn midnight(written: Written) -> Result<i32, Reason> {
    if written.time != 0 {
        return Err("has a time of day: send the date alone, or declare the column TIMESTAMP");
    }
    Some(written.days).filter(|days| DAYS.contains(days)).ok_or(OUT_OF_RANGE)
}

/// A local time that a clock change repeats or skips takes the offset from before the change.
fn offset_in(zone: &Tz, local: i64) -> Option<i32> {
    let local = DateTime::from_timestamp_micros(local)?.naive_utc();
    let offset = match zone.offset_from_local_datetime(&local).earliest() {
        Some(offset) => offset,
        None => zone.offset_from_utc_datetime(&local.checked_sub_signed(TimeDelta::days(1))?),
    };
    Some(offset.fix().local_minus_utc())
}

/// Compiles a format that can read back what it writes, and tells whether standard forms are safe
/// beside it.
fn check_format(format: &str) -> Option<(Vec<Item<'static>>, bool)> {
    let items = StrftimeItems::new(format).parse_to_owned().ok()?;
    // chrono skips a zone's name without applying it.
    if StrftimeItems::new("%Z").any(|name| items.contains(&name)) {
        return None;
    }
    let mut sample = String::new();
    let moment = NaiveDate::from_ymd_opt(2026, 3, 4)?.and_hms_opt(17, 6, 7)?.and_utc();
    write!(sample, "{}", moment.format(&format.replace("%#z", "%z"))).ok()?;
    let read = formatted(&sample, &items, false)?;
    let standard_too = Digits::parse(sample.as_bytes()).is_err()
        && standard(sample.as_bytes()).is_none_or(|other| other == read);
    Some((items, standard_too))
}

/// As chrono's own, but `%f` is a fraction of a second. chrono would read the `5` of `07.5` as nanoseconds.
fn parse(parsed: &mut Parsed, text: &str, format: &[Item<'static>]) -> ParseResult<()> {
    let Some(index) = format.iter().position(|item| matches!(item, Item::Numeric(Numeric::Nanosecond, _)))
    else {
        return chrono::format::parse(parsed, text, format.iter());
    };
    let rest = chrono::format::parse_and_remainder(parsed, text, format[..index].iter())?;
    let (digits, rest) = rest.split_at(rest.bytes().take_while(u8::is_ascii_digit).count());
    chrono::format::parse(parsed, &format!(".{digits}"), StrftimeItems::new("%.f"))?;
    chrono::format::parse(parsed, rest, format[index + 1..].iter())
}

/// With `date_only`, the text may end where the format's time of day begins.
fn formatted(text: &str, format: &[Item<'static>], date_only: bool) -> Option<Written> {
    let mut parsed = Parsed::new();
    match parse(&mut parsed, text, format) {
        Err(error) if !(date_only && error.kind() == ParseErrorKind::TooShort) => return None,
        _ => {}
    }
    let mut offset = parsed.offset();
    let (date, time) = if parsed.timestamp().is_some() {
        let moment = parsed.to_naive_datetime_with_offset(*offset.get_or_insert(0)).ok()?;
        (moment.date(), moment.time())
    } else if parsed.hour_mod_12().is_none() && parsed.minute().is_none() {
        (parsed.to_naive_date().ok()?, NaiveTime::MIN)
    } else {
        parsed.set_minute(parsed.minute().unwrap_or(0).into()).ok()?;
        (parsed.to_naive_date().ok()?, parsed.to_naive_time().ok()?)
    };
    // chrono's %Y would take the 26 of 03/04/26 for the year 26.
    let short_year = date.year() < 1000 && !text.contains(&format!("{:04}", date.year()));
    let micros = i64::from(time.nanosecond() / 1000);
    let time = i64::from(time.num_seconds_from_midnight()) * SECOND + micros;
    (!short_year && micros < SECOND).then_some(Written { days: date.to_epoch_days(), time, offset })
}
