//! Exact decimal arithmetic, in 256 bits.
//!
//! A quotient is rounded where Postgres rounds it, which depends on the operands' values: 1 / 3 gets 20 places,
//! and 42.50 / 3 gets 16. That always leaves 16 significant digits or more.

use std::cmp::Ordering;
use std::fmt;
use std::sync::LazyLock;

use arrow::datatypes::i256;
use num_bigint::BigInt;

use crate::meaning::kernel::overflow;
use crate::meaning::refuse;
use crate::meaning::types::Type;
use crate::{Error, Result};

const MAX_DIGITS: i32 = 76;
/// The least that Postgres keeps of an inexact result.
const SIGNIFICANT: i32 = 16;

/// `units / 10^scale`. The scale is never negative.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Decimal {
    units: i256,
    scale: i32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::meaning) enum Rounding {
    HalfAwayFromZero,
    TowardZero,
    Down,
    Up,
}

fn power_of_ten(exponent: i32) -> Option<i256> {
    powers().get(usize::try_from(exponent).ok()?).copied()
}

fn powers() -> &'static [i256] {
    static POWERS: LazyLock<Vec<i256>> = LazyLock::new(|| {
        (0..=MAX_DIGITS).map(|exponent| i256::from(10).wrapping_pow(exponent as u32)).collect()
    });
    &POWERS
}

fn too_long() -> Error {
    Error::invalid("overflow: a decimal has more than 76 digits. Round it, or cast it to DOUBLE PRECISION")
}

pub(in crate::meaning) fn division_by_zero() -> Error {
    Error::invalid("division by zero: divide by nullif(x, 0) to get NULL instead")
}

fn big(value: i256) -> BigInt {
    BigInt::from_signed_bytes_le(&value.to_le_bytes())
}

fn big_power_of_ten(exponent: i32) -> BigInt {
    BigInt::from(10).pow(exponent.unsigned_abs())
}

/// `numerator * 10^shift / denominator`, rounded, for operands of any length.
fn big_ratio(mut numerator: BigInt, shift: i32, mut denominator: BigInt) -> Result<i256> {
    *if shift >= 0 { &mut numerator } else { &mut denominator } *= big_power_of_ten(shift);
    let doubled: BigInt = numerator * 2 / denominator;
    let rounded = &doubled / 2 + &doubled % 2;
    i256::from_string(&BigInt::to_string(&rounded)).ok_or_else(too_long)
}

#[inline]
fn product(a: i256, b: i256) -> Option<i256> {
    let small = |value: i256| i64::try_from(value.to_i128()?).ok();
    match small(a).zip(small(b)) {
        Some((a, b)) => Some(i256::from_i128(i128::from(a) * i128::from(b))),
        None => a.checked_mul(b),
    }
}

#[inline]
fn divide(numerator: i256, denominator: i256) -> (i256, i256) {
    let small = numerator.to_i128().zip(denominator.to_i128());
    let quotient = small.and_then(|(a, b)| a.checked_div(b)).map(i256::from_i128);
    let quotient = quotient.unwrap_or_else(|| numerator.wrapping_div(denominator));
    (quotient, numerator.wrapping_sub(quotient.wrapping_mul(denominator)))
}

fn rounded_ratio(numerator: i256, denominator: i256, rounding: Rounding) -> i256 {
    let (quotient, rest) = divide(numerator, denominator);
    let is_negative = numerator.is_negative() != denominator.is_negative();
    let goes_out = match rounding {
        _ if rest == i256::ZERO => false,
        Rounding::HalfAwayFromZero => rest.wrapping_abs() >= denominator.wrapping_abs() - rest.wrapping_abs(),
        Rounding::TowardZero => false,
        Rounding::Down => is_negative,
        Rounding::Up => !is_negative,
    };
    quotient + i256::from(if is_negative { -1 } else { 1 } * i32::from(goes_out))
}

impl From<i64> for Decimal {
    #[inline]
    fn from(value: i64) -> Self {
        Self::new(value.into(), 0)
    }
}

impl Decimal {
    #[inline]
    pub fn new(units: i256, scale: i32) -> Self {
        Self { units, scale }
    }

    /// Reads `-12.50` or `1.5e3`. `None` for other text, and for more than 76 digits.
    pub fn parse(text: &str) -> Option<Self> {
        let (digits, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let unsigned = digits.strip_prefix(['-', '+']).unwrap_or(digits);
        let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
        if whole.len() + fraction.len() == 0 {
            return None;
        }
        let mut units = i256::ZERO;
        for digit in whole.chars().chain(fraction.chars()) {
            units = product(units, 10.into())?.checked_add(i64::from(digit.to_digit(10)?).into())?;
        }
        let scale = i32::from(i16::try_from(fraction.len()).ok()?) - i32::from(exponent.parse::<i16>().ok()?);
        let units = product(units, power_of_ten((-scale).max(0))?).filter(|units| *units < powers()[76])?;
        Some(Self::new(if digits.starts_with('-') { -units } else { units }, scale.max(0)))
    }

    /// The nearest decimal with so many significant digits.
    pub fn from_float(value: f64, digits: usize) -> Result<Self> {
        match Self::parse(&format!("{value:.*e}", digits - 1)) {
            Some(decimal) => Ok(decimal.trimmed()),
            None => refuse!("a decimal cannot hold {}: use DOUBLE PRECISION", super::float_text(value)),
        }
    }

    pub fn to_float(self) -> f64 {
        match self.units.to_i128() {
            // Both are exact as floats, so the division rounds once.
            Some(units) if units.unsigned_abs() < 1 << 53 && self.scale <= 22 => {
                units as f64 / powers()[self.scale as usize].as_i128() as f64
            }
            _ => format!("{}e-{}", self.units, self.scale).parse().unwrap_or(f64::NAN),
        }
    }

    /// The nearest integer.
    pub fn to_integer(self) -> Option<i64> {
        self.round(0, Rounding::HalfAwayFromZero).ok()?.units.to_i128()?.try_into().ok()
    }

    pub fn units(self) -> i256 {
        self.units
    }

    pub fn scale(self) -> i32 {
        self.scale
    }

    /// -1, 0 or 1.
    pub fn sign(self) -> i64 {
        self.units.cmp(&i256::ZERO) as i64
    }

    /// The count of significant digits, which is 0 for zero.
    pub fn digits(self) -> i32 {
        let size = self.units.wrapping_abs();
        powers().partition_point(|power| *power <= size) as i32
    }

    pub fn is_whole(self) -> bool {
        self.trimmed().scale == 0
    }

    /// The same number without trailing zeros.
    pub fn trimmed(self) -> Self {
        if self.units == i256::ZERO {
            return Self::default();
        }
        // Each factor of ten holds a factor of two.
        for zeros in (1..=self.scale.min(self.units.trailing_zeros() as i32).min(MAX_DIGITS)).rev() {
            if let (units, i256::ZERO) = divide(self.units, powers()[zeros as usize]) {
                return Self::new(units, self.scale - zeros);
            }
        }
        self
    }

    /// The number at `scale`, which is at least its own.
    #[inline]
    fn widened(self, scale: i32) -> Option<i256> {
        if scale == self.scale {
            Some(self.units)
        } else {
            product(self.units, power_of_ten(scale - self.scale)?)
        }
    }

    /// What a column of the decimal type `kind` stores for this number.
    #[inline]
    pub fn units_in(self, kind: &Type) -> Result<i256> {
        let (whole_digits, scale) = kind.digits();
        let rounded = self.round(scale, Rounding::HalfAwayFromZero)?;
        if self.scale > scale
            && kind.is_unconstrained()
            && rounded.digits() < SIGNIFICANT
            && rounded.compare(self).is_ne()
        {
            refuse!(
                "{:e} is too small for a decimal to keep its digits: use DOUBLE PRECISION",
                self.to_float()
            );
        }
        let limit = powers()[(whole_digits + scale) as usize];
        rounded.widened(scale).filter(|units| units.wrapping_abs() < limit).ok_or_else(|| overflow(kind))
    }

    /// Drops the digits after so many places, which may be negative.
    #[inline]
    pub(in crate::meaning) fn round(self, places: i32, rounding: Rounding) -> Result<Self> {
        if places >= self.scale {
            return Ok(self);
        }
        let divisor = power_of_ten(self.scale - places).unwrap_or(i256::MAX);
        match rounded_ratio(self.units, divisor, rounding) {
            units if places >= 0 || units == i256::ZERO => Ok(Self::new(units, places.max(0))),
            units => Ok(Self::new(Self::new(units, places).widened(0).ok_or_else(too_long)?, 0)),
        }
    }

    pub fn compare(self, other: Self) -> Ordering {
        let scale = self.scale.max(other.scale);
        let at_scale = |value: Self| big(value.units) * big_power_of_ten(scale - value.scale);
        at_scale(self).cmp(&at_scale(other))
    }

    pub fn negated(self) -> Self {
        Self::new(self.units.wrapping_neg(), self.scale)
    }

    pub fn absolute(self) -> Self {
        Self::new(self.units.wrapping_abs(), self.scale)
    }

    #[inline]
    fn aligned(self, other: Self) -> Result<(i256, i256, i32)> {
        let scale = self.scale.max(other.scale);
        let (a, b) = self.widened(scale).zip(other.widened(scale)).ok_or_else(too_long)?;
        Ok((a, b, scale))
    }

    #[inline]
    pub fn plus(self, other: Self) -> Result<Self> {
        let (a, b, scale) = self.aligned(other)?;
        Ok(Self::new(a.checked_add(b).ok_or_else(too_long)?, scale))
    }

    #[inline]
    pub fn minus(self, other: Self) -> Result<Self> {
        self.plus(other.negated())
    }

    /// Exact, unless it has both more than 76 digits and more than the 38 places that a column keeps.
    #[inline]
    pub fn times(self, other: Self) -> Result<Self> {
        let scale = self.scale + other.scale;
        if let Some(units) = product(self.units, other.units) {
            return Ok(Self::new(units, scale));
        }
        let kept = scale.min(38);
        Ok(Self::new(big_ratio(big(self.units) * big(other.units), kept - scale, 1.into())?, kept))
    }

    pub fn divided_by(self, divisor: Self) -> Result<Self> {
        let ((weight, first), (other_weight, other_first)) = (self.leading_group(), divisor.leading_group());
        let weight = weight - other_weight - i32::from(first <= other_first);
        self.divided_to((SIGNIFICANT - 4 * weight).max(self.scale).max(divisor.scale), divisor)
    }

    fn divided_to(self, scale: i32, divisor: Self) -> Result<Self> {
        if divisor.units == i256::ZERO {
            return Err(division_by_zero());
        }
        let units = match self.widened(scale + divisor.scale) {
            Some(units) => rounded_ratio(units, divisor.units, Rounding::HalfAwayFromZero),
            None => big_ratio(big(self.units), scale + divisor.scale - self.scale, big(divisor.units))?,
        };
        Ok(Self::new(units, scale))
    }

    /// The quotient without its fraction, and what is left.
    pub fn divided_whole(self, divisor: Self) -> Result<(Self, Self)> {
        let (a, b, scale) = self.aligned(divisor)?;
        if b == i256::ZERO {
            return Err(division_by_zero());
        }
        let (quotient, rest) = divide(a, b);
        Ok((Self::new(quotient, 0), Self::new(rest, scale)))
    }

    /// Postgres holds digits in groups of four. This is the first group's power of 10,000, and its value.
    fn leading_group(self) -> (i32, i256) {
        if self.units == i256::ZERO {
            return (0, i256::ZERO);
        }
        let weight = (self.digits() - 1 - self.scale).div_euclid(4);
        let (size, below) = (self.units.wrapping_abs(), self.scale + 4 * weight);
        let factor = powers()[below.unsigned_abs() as usize];
        (weight, if below < 0 { size * factor } else { divide(size, factor).0 })
    }

    pub fn square_root(self) -> Result<Self> {
        self.square_root_to((SIGNIFICANT - (2 * self.leading_group().0 + 1)).max(self.scale))
    }

    /// `scale` is at least the number's own.
    pub fn square_root_to(self, scale: i32) -> Result<Self> {
        if self.units.is_negative() {
            refuse!("a negative number has no square root");
        }
        let root = (big(self.units) * big_power_of_ten(2 * scale + 2 - self.scale)).sqrt();
        Ok(Self::new(big_ratio(root, -1, 1.into())?, scale))
    }

    /// With at least so many `places`. `None` if the exact power is too long to work out.
    pub fn to_the(self, exponent: i64, places: i32) -> Option<Result<Self>> {
        let count = u32::try_from(exponent.unsigned_abs()).ok()?;
        let (base, scale) = (self.trimmed(), self.scale.max(SIGNIFICANT).max(places));
        if u64::from(count) * base.digits().max(base.scale) as u64 > 20_000 {
            return None;
        }
        let (power, places) = (big(base.units).pow(count), base.scale * count as i32);
        let units = match exponent {
            0.. => big_ratio(power, scale - places, 1.into()),
            _ => big_ratio(1.into(), scale + places, power),
        };
        Some(units.map(|units| Self::new(units, scale)))
    }
}

impl fmt::Display for Decimal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let places = self.scale as usize;
        let digits = format!("{:0>1$}", self.units.wrapping_abs().to_string(), places + 1);
        let (whole, fraction) = digits.split_at(digits.len() - places);
        let (sign, point) =
            (if self.units.is_negative() { "-" } else { "" }, if places > 0 { "." } else { "" });
        write!(f, "{sign}{whole}{point}{fraction}")
    }
}
