//! Numbers: their literals, their common type, and arithmetic that is right or fails.
//!
//! | Operands                | `+`, `-`, `*`                    | `/`                                  |
//! |-------------------------|----------------------------------|--------------------------------------|
//! | Integers                | The wider type, or an overflow   | The fraction is dropped              |
//! | A decimal, and no float | Exact, with the scale that needs | Rounded as in Postgres, with no scale |
//! | A float                 | A float, or an overflow          | The same                             |

mod decimal;
mod functions;
mod template;

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
pub(crate) use decimal::Decimal;
pub(super) use decimal::{Rounding, division_by_zero};
pub(super) use functions::{call, power};
pub(super) use template::to_char;

use super::kernel::{overflow, strict};
use super::types::{Class, Form, Type, Typed};
use super::{refuse, shown};
use crate::Result;

/// The value of a literal: an `INT` or a `BIGINT` if it is one, or else a decimal with its own digits. Only a
/// number that no decimal can hold is a float.
pub fn number_value(text: &str) -> Result<ScalarValue> {
    if let Ok(integer) = text.parse::<i64>() {
        return Ok(i32::try_from(integer).map_or(integer.into(), ScalarValue::from));
    }
    match decimal_literal(text).as_ref().and_then(Typed::constant) {
        Some(value) => Ok(value.clone()),
        None => Ok(read_float(text)?.into()),
    }
}

pub(super) fn decimal_literal(text: &str) -> Option<Typed> {
    let value = Decimal::parse(text.trim())?;
    let kind = Type::decimal((value.digits() - value.scale()).max(0), value.scale());
    let units = value.units_in(&kind).ok()?;
    Some(Typed::literal(match kind.data {
        DataType::Decimal128(precision, scale) => ScalarValue::Decimal128(units.to_i128(), precision, scale),
        _ => ScalarValue::Decimal256(Some(units), 76, kind.digits().1 as i8),
    }))
}

pub(super) fn read_decimal(text: &str) -> Result<Decimal> {
    let Some(value) = Decimal::parse(text.trim()) else {
        refuse!("{} is not a number that a decimal can hold", shown(text));
    };
    Ok(value)
}

pub(super) fn read_float(text: &str) -> Result<f64> {
    let Ok(value) = text.trim().parse::<f64>() else { refuse!("{} is not a number", shown(text)) };
    let digits = text.split(['e', 'E']).next().unwrap_or(text);
    if (value.is_infinite() || value == 0.0) && digits.contains(|digit| ('1'..='9').contains(&digit)) {
        refuse!("{} is out of range for DOUBLE PRECISION", shown(text));
    }
    Ok(value)
}

/// The shortest digits that read back as the same float, laid out as Postgres does.
pub fn float_text<F: Into<f64> + Copy + std::fmt::Display + std::fmt::LowerExp>(value: F) -> String {
    match value.into() {
        f64::INFINITY => return "Infinity".into(),
        f64::NEG_INFINITY => return "-Infinity".into(),
        _ => {}
    }
    let plain_digits = if size_of::<F>() == 4 { 6 } else { 15 };
    let scientific = format!("{value:e}");
    match scientific.split_once('e').and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?))) {
        Some((digits, power)) if !(-4..plain_digits).contains(&power) => format!("{digits}e{power:+03}"),
        _ => value.to_string(),
    }
}

/// The type that holds the values of both.
pub(super) fn common(a: &Type, b: &Type) -> Type {
    let ((a_whole, a_scale), (b_whole, b_scale)) = (a.digits(), b.digits());
    match (a.class(), b.class()) {
        _ if a == b => a.clone(),
        (Class::Float, Class::Float) => Type::DOUBLE,
        (Class::Float, _) => Type::plain(a.data.clone()),
        (_, Class::Float) => Type::plain(b.data.clone()),
        _ if a.data.is_integer() && b.data.is_integer() => {
            let is_whole = a.form == Form::Whole || b.form == Form::Whole;
            if a_whole >= b_whole { a } else { b }.clone().with(if is_whole {
                Form::Whole
            } else {
                Form::Plain
            })
        }
        _ => {
            let form = if a.form == Form::Float || b.form == Form::Float { Form::Float } else { Form::Plain };
            Type::decimal(a_whole.max(b_whole), a_scale.max(b_scale)).with(form)
        }
    }
}

/// What comes of a decimal that is shown as a float is shown as one too, unless a decimal column has a part in it.
fn form_of(operands: &[&Typed]) -> Form {
    let is_money = |operand: &&Typed| {
        operand.kind.data.is_decimal() && operand.kind.form == Form::Plain && operand.constant().is_none()
    };
    let is_float = operands.iter().any(|operand| operand.kind.form == Form::Float);
    if is_float && !operands.iter().any(is_money) { Form::Float } else { Form::Plain }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
    Modulo,
}

impl Arithmetic {
    pub fn name(self) -> &'static str {
        match self {
            Self::Add => "add",
            Self::Subtract => "subtract",
            Self::Multiply => "multiply",
            Self::Divide => "divide",
            Self::Modulo => "modulo",
        }
    }

    /// Both operands are numbers.
    pub fn of(self, a: Typed, b: Typed) -> Typed {
        match (a.class(), b.class()) {
            (Class::Float, _) | (_, Class::Float) => self.of_floats(a, b),
            (Class::Integer, Class::Integer) => self.of_integers(common(&a.kind, &b.kind), a, b),
            _ if a.kind.data.is_integer() && b.kind.data.is_integer() && self != Self::Divide => {
                self.of_integers(Type::BIGINT.with(Form::Whole), a, b)
            }
            _ => self.of_decimals(a, b),
        }
    }

    fn of_integers(self, kind: Type, a: Typed, b: Typed) -> Typed {
        strict(self.name(), [a, b], kind, move |row| {
            let (a, b) = (row.int(0), row.int(1));
            let result = match self {
                Self::Add => a.checked_add(b),
                Self::Subtract => a.checked_sub(b),
                Self::Multiply => a.checked_mul(b),
                _ if b == 0 => return Err(division_by_zero()),
                Self::Divide => a.checked_div(b),
                Self::Modulo => Some(a.wrapping_rem(b)),
            };
            result.ok_or_else(|| overflow(&Type::BIGINT))
        })
    }

    fn of_decimals(self, a: Typed, b: Typed) -> Typed {
        let ((a_whole, a_scale), (b_whole, b_scale)) = (a.kind.digits(), b.kind.digits());
        let (whole, scale) = match self {
            Self::Add | Self::Subtract => (a_whole.max(b_whole) + 1, a_scale.max(b_scale)),
            Self::Multiply => (a_whole + b_whole, a_scale + b_scale),
            Self::Divide => (38, 38),
            Self::Modulo => (a_whole.min(b_whole), a_scale.max(b_scale)),
        };
        // While 26 digits are left before the point, 128 bits are enough for any real amount.
        let whole = if scale <= 12 && a_whole.max(b_whole) <= 38 { whole.min(38 - scale) } else { whole };
        let kind = Type::decimal(whole, scale).with(form_of(&[&a, &b]));
        strict(self.name(), [a, b], kind, move |row| {
            let (a, b) = (row.decimal(0), row.decimal(1));
            match self {
                Self::Add => a.plus(b),
                Self::Subtract => a.minus(b),
                Self::Multiply => a.times(b),
                Self::Divide => a.divided_by(b),
                Self::Modulo => Ok(a.divided_whole(b)?.1),
            }
        })
    }

    fn of_floats(self, a: Typed, b: Typed) -> Typed {
        let kind = if a.kind.data == b.kind.data { Type::plain(a.kind.data.clone()) } else { Type::DOUBLE };
        strict(self.name(), [a, b], kind, move |row| {
            let (a, b) = (row.float(0), row.float(1));
            let result = match self {
                Self::Add => a + b,
                Self::Subtract => a - b,
                Self::Multiply => a * b,
                _ if b == 0.0 && !a.is_nan() => return Err(division_by_zero()),
                Self::Divide => a / b,
                Self::Modulo => a % b,
            };
            let may_vanish = !matches!(self, Self::Multiply | Self::Divide) || a == 0.0 || b == 0.0;
            in_range(result, a.is_infinite() || b.is_infinite(), may_vanish || b.is_infinite())
        })
    }
}

/// Refuses an infinity or a zero that only stands for a result too large or too small for a float.
#[inline]
fn in_range(result: f64, may_be_infinite: bool, may_be_zero: bool) -> Result<f64> {
    if result.is_infinite() && !may_be_infinite {
        refuse!("overflow: a value is too large for DOUBLE PRECISION");
    }
    if result == 0.0 && !may_be_zero {
        refuse!("underflow: a value is too small for DOUBLE PRECISION");
    }
    Ok(result)
}

pub(super) fn negate(value: Typed) -> Typed {
    let kind = value.kind.clone();
    match value.class() {
        Class::Float => strict("negate", [value], kind, |row| Ok(-row.float(0))),
        _ => strict("negate", [value], kind, |row| Ok(row.decimal(0).negated())),
    }
}

/// One NaN and one zero, so that comparing bits compares as Postgres does: NaN equals itself, above all else.
#[inline]
pub(super) fn canonical(value: f64) -> f64 {
    if value.is_nan() { f64::NAN } else { value + 0.0 }
}
