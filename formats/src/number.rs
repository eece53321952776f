//! Numbers read from their digits. Only `DOUBLE` ever passes through floating point.

/// The number `mantissa × 10^exponent`. The mantissa has no trailing zeros.
#[derive(Clone, Copy, Debug)]
pub struct Digits {
    mantissa: i128,
    exponent: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unfit {
    NotANumber,
    /// It has more decimal places than were asked for.
    Fraction,
    Range,
}

impl Digits {
    /// Reads an optional sign, digits with an optional point, and an optional exponent.
    pub fn parse(text: &[u8]) -> Result<Self, Unfit> {
        let (negative, text) = sign(text);
        let (mut mantissa, mut exponent, mut zeros) = (Some(0_i128), 0_i64, 0);
        let (mut any, mut point) = (false, false);
        for (at, &byte) in text.iter().enumerate() {
            match byte {
                b'0'..=b'9' => {
                    any = true;
                    exponent -= i64::from(point);
                    // Zeros wait for a digit after them, so that trailing ones cannot overflow.
                    zeros += 1;
                    if byte != b'0' {
                        mantissa = mantissa.and_then(|m| shift(m, zeros)?.checked_add((byte - b'0').into()));
                        zeros = 0;
                    }
                }
                b'.' if !point => point = true,
                b'e' | b'E' => {
                    exponent += short_integer(&text[at + 1..]).ok_or(Unfit::NotANumber)?;
                    break;
                }
                _ => return Err(Unfit::NotANumber),
            }
        }
        if !any {
            return Err(Unfit::NotANumber);
        }
        let mantissa = mantissa.ok_or(Unfit::Range)?;
        let exponent = if mantissa == 0 { 0 } else { exponent + zeros };
        Ok(Self { mantissa: if negative { -mantissa } else { mantissa }, exponent })
    }

    /// The number times `10^scale`, if that is whole.
    pub fn exact(self, scale: i64) -> Result<i128, Unfit> {
        if self.mantissa != 0 && self.exponent + scale < 0 {
            return Err(Unfit::Fraction);
        }
        shift(self.mantissa, self.exponent + scale).ok_or(Unfit::Range)
    }

    /// The number times `10^scale`, rounded down.
    pub fn floor(self, scale: i64) -> Option<i128> {
        match self.exponent + scale {
            places @ 0.. => shift(self.mantissa, places),
            places => Some(self.mantissa.div_euclid(shift(1, -places).unwrap_or(i128::MAX))),
        }
    }

    /// The power of ten of the first digit. Zero has none.
    pub fn magnitude(self) -> Option<i64> {
        Some(i64::from(self.mantissa.unsigned_abs().checked_ilog10()?) + self.exponent)
    }
}

pub const POWERS: [i128; 39] = {
    let (mut powers, mut at) = ([1; 39], 1);
    while at < powers.len() {
        powers[at] = powers[at - 1] * 10;
        at += 1;
    }
    powers
};

fn shift(value: i128, places: i64) -> Option<i128> {
    if value == 0 { Some(0) } else { value.checked_mul(*POWERS.get(usize::try_from(places).ok()?)?) }
}

fn sign(text: &[u8]) -> (bool, &[u8]) {
    match text {
        [b'-', rest @ ..] => (true, rest),
        [b'+', rest @ ..] => (false, rest),
        _ => (false, text),
    }
}

/// A sign and up to 18 digits, which cannot overflow.
#[inline]
fn short_integer(text: &[u8]) -> Option<i64> {
    let (negative, digits) = sign(text);
    if !(1..=18).contains(&digits.len()) {
        return None;
    }
    let mut value = 0;
    for &digit in digits {
        value = value * 10 + i64::from(digit.is_ascii_digit().then(|| digit - b'0')?);
    }
    Some(if negative { -value } else { value })
}

#[inline]
pub fn integer<T: TryFrom<i128>>(text: &[u8]) -> Result<T, Unfit> {
    let value = match short_integer(text) {
        Some(value) => value.into(),
        None => Digits::parse(text)?.exact(0)?,
    };
    T::try_from(value).map_err(|_| Unfit::Range)
}

pub fn decimal(text: &[u8], precision: u8, scale: i8) -> Result<i128, Unfit> {
    let value = Digits::parse(text)?.exact(scale.into())?;
    let fits = POWERS.get(usize::from(precision)).is_some_and(|limit| value.abs() < *limit);
    if fits { Ok(value) } else { Err(Unfit::Range) }
}

/// The nearest double. Refuses a number that would become infinite or zero, and an integer that
/// would become another integer.
#[inline]
pub fn double(text: &[u8]) -> Result<f64, Unfit> {
    const EXACT: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;
    let text = std::str::from_utf8(text).map_err(|_| Unfit::NotANumber)?;
    let value: f64 = text.parse().map_err(|_| Unfit::NotANumber)?;
    let kept = if value == 0.0 {
        !text.bytes().take_while(|byte| !matches!(byte, b'e' | b'E')).any(|byte| matches!(byte, b'1'..=b'9'))
    } else if value.abs() < EXACT {
        true
    } else if !value.is_finite() {
        !text.bytes().any(|byte| byte.is_ascii_digit())
    } else {
        // Programs print a large double either in full or as its shortest digits padded with zeros.
        let digits = text.trim_start_matches(['+', '-', '0']);
        let size = value.abs();
        digits.contains(['.', 'e', 'E']) || digits == format!("{size:.0}") || digits == size.to_string()
    };
    if kept { Ok(value) } else { Err(Unfit::Range) }
}

/// Rewrites a number from a spreadsheet with a decimal point and without thousands separators.
/// Text that is no such number comes back unchanged.
///
/// Returns `None` where the other mark may be the decimal one. If the mark is only presumed, that is `1,234`
/// beside a point and `1.234` beside a comma. If it `is_declared`, those are thousands, and `2.55` is wrong.
pub fn plain<'a>(
    text: &'a str,
    decimal_comma: bool,
    is_declared: bool,
    scratch: &'a mut String,
) -> Option<&'a str> {
    let (mark, separator) = if decimal_comma { (',', '.') } else { ('.', ',') };
    if text.bytes().any(|byte| matches!(byte, b' ' | b'\'' | 0x80..)) {
        return Some(typeset(text, is_declared.then_some(mark), scratch).unwrap_or(text));
    }
    if !decimal_comma && !text.contains(',') {
        return Some(text);
    }
    let is_numeric = || text.bytes().all(|byte| byte.is_ascii_digit() || b"+-.,eE".contains(&byte));
    let (whole, fraction) = text.split_once(mark).map_or((text, None), |(whole, rest)| (whole, Some(rest)));
    if let Some((first, rest)) = whole.trim_start_matches(['+', '-']).split_once(separator) {
        let group = |part: &str| part.len() <= 3 && part.bytes().all(|byte| byte.is_ascii_digit());
        let grouped = group(first)
            && first.starts_with(|digit| digit != '0')
            && rest.split(separator).all(|part| part.len() == 3 && group(part));
        if !grouped {
            let is_plain = !is_declared && !text.contains(',');
            return (is_plain || !is_numeric()).then_some(text);
        }
        if !is_declared && fraction.is_none() && rest.len() == 3 {
            return None;
        }
    }
    scratch.clear();
    scratch.extend(whole.split(separator));
    if let Some(fraction) = fraction {
        scratch.extend([".", fraction]);
    }
    if Digits::parse(scratch.as_bytes()).is_ok() {
        return Some(scratch);
    }
    (!text.contains(',') || !is_numeric()).then_some(text)
}

/// Reads what some locales write: a true minus sign, and spaces or apostrophes between thousands. Beside those,
/// a point or a comma can only be the decimal mark.
fn typeset<'a>(text: &str, mark: Option<char>, scratch: &'a mut String) -> Option<&'a str> {
    let unsigned = text.strip_prefix(['\u{2212}', '-']);
    let digits = unsigned.unwrap_or(text);
    let is_mark = |found: char| mark.map_or(matches!(found, '.' | ','), |mark| found == mark);
    let (whole, fraction) = digits.split_once(is_mark).unwrap_or((digits, ""));
    let mut groups = whole.split([' ', '\u{a0}', '\u{202f}', '\'', '\u{2019}']);
    let first = groups.next()?;
    let is_clear = if first == whole {
        // With only the sign to go by, 1,234 is as unclear as ever.
        mark.is_some() || fraction.len() != 3 || whole.len() > 3 || whole == "0"
    } else {
        (1..=3).contains(&first.len()) && groups.clone().all(|group| group.len() == 3)
    };
    scratch.clear();
    scratch.extend([if unsigned.is_some() { "-" } else { "" }, first].into_iter().chain(groups));
    let is_whole = scratch.trim_start_matches('-').bytes().all(|byte| byte.is_ascii_digit());
    if !fraction.is_empty() {
        scratch.extend([".", fraction]);
    }
    (is_clear && is_whole && Digits::parse(scratch.as_bytes()).is_ok()).then_some(scratch)
}
