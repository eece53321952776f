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

const POWERS: [i128; 39] = {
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
/// Returns `None` for `1,234` where the decimal mark is a point, and for `1.234` where it is a comma:
/// each could be two numbers. Text that is no such number comes back unchanged.
pub fn plain<'a>(text: &'a str, decimal_comma: bool, scratch: &'a mut String) -> Option<&'a str> {
    let (mark, separator) = if decimal_comma { (',', '.') } else { ('.', ',') };
    if !decimal_comma && !text.contains(',') {
        return Some(text);
    }
    let (whole, fraction) = text.split_once(mark).map_or((text, None), |(whole, rest)| (whole, Some(rest)));
    if let Some((first, rest)) = whole.trim_start_matches(['+', '-']).split_once(separator) {
        let group = |part: &str| part.len() <= 3 && part.bytes().all(|byte| byte.is_ascii_digit());
        let grouped = group(first)
            && first.starts_with(|digit| digit != '0')
            && rest.split(separator).all(|part| part.len() == 3 && group(part));
        if !grouped {
            return Some(text);
        }
        if fraction.is_none() && rest.len() == 3 {
            return None;
        }
    }
    scratch.clear();
    scratch.extend(whole.split(separator));
    if let Some(fraction) = fraction {
        scratch.extend([".", fraction]);
    }
    Some(if Digits::parse(scratch.as_bytes()).is_ok() { scratch } else { text })
}
