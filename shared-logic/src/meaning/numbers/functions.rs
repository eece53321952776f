//! Mathematical functions. As in Postgres, most have one form for decimals and one for floats, and an integer
//! takes the form for floats.

use super::{Arithmetic, Decimal, Rounding, form_of, in_range};
use crate::Result;
use crate::meaning::calls::Call;
use crate::meaning::kernel::{Row, strict};
use crate::meaning::refuse;
use crate::meaning::types::{Class, Form, Type, Typed};

/// A logarithm or a fractional power of a decimal is computed as a float, and keeps the digits that are sure.
const SURE_DIGITS: usize = 15;

type OfFloat = fn(f64) -> f64;

const OF_FLOATS: [(&str, OfFloat); 16] = [
    ("sin", f64::sin),
    ("cos", f64::cos),
    ("tan", f64::tan),
    ("cot", |x| 1.0 / x.tan()),
    ("asin", f64::asin),
    ("acos", f64::acos),
    ("atan", f64::atan),
    ("sinh", f64::sinh),
    ("cosh", f64::cosh),
    ("tanh", f64::tanh),
    ("asinh", f64::asinh),
    ("acosh", f64::acosh),
    ("atanh", f64::atanh),
    ("cbrt", f64::cbrt),
    ("degrees", |x| x / (std::f64::consts::PI / 180.0)),
    ("radians", f64::to_radians),
];

pub(in crate::meaning) fn call(call: &Call) -> Result<Option<Typed>> {
    Ok(Some(match (call.name, call.args.len()) {
        ("abs", 1) => {
            let value = call.number(0)?;
            let kind = value.kind.clone();
            match value.class() {
                Class::Float => strict("abs", [value], kind, |row| Ok(row.float(0).abs())),
                _ => strict("abs", [value], kind, |row| Ok(row.decimal(0).absolute())),
            }
        }
        ("sign", 1) => match call.number(0)? {
            value if value.class() == Class::Numeric => {
                let kind = Type::decimal(1, 0).with(form_of(&[&value]));
                strict("sign", [value], kind, |row| Ok(Decimal::from(row.decimal(0).sign())))
            }
            value => strict("sign", [value], Type::DOUBLE, |row| {
                Ok(i64::from(row.float(0) > 0.0) - i64::from(row.float(0) < 0.0))
            }),
        },
        ("round", 1 | 2) => round("round", Rounding::HalfAwayFromZero, call)?,
        ("trunc", 1 | 2) => round("trunc", Rounding::TowardZero, call)?,
        ("floor", 1) => round("floor", Rounding::Down, call)?,
        ("ceil" | "ceiling", 1) => round("ceil", Rounding::Up, call)?,
        ("mod", 2) => Arithmetic::Modulo.of(call.exact_or_float(0)?, call.exact_or_float(1)?),
        ("div", 2) => strict("div", [call.exact(0)?, call.exact(1)?], Type::decimal(38, 0), |row| {
            Ok(row.decimal(0).divided_whole(row.decimal(1))?.0)
        }),
        ("power" | "pow", 2) => power(call.number(0)?, call.number(1)?),
        ("sqrt", 1) => match call.number(0)? {
            value if value.class() == Class::Numeric => {
                let kind = Type::NUMERIC.with(form_of(&[&value]));
                strict("sqrt", [value], kind, |row| row.decimal(0).square_root())
            }
            value => strict("sqrt", [value], Type::DOUBLE, |row| match row.float(0) {
                value if value < 0.0 => refuse!("a negative number has no square root"),
                value => Ok(value.sqrt()),
            }),
        },
        ("exp", 1) => inexact("exp", vec![call.number(0)?], |row| {
            in_range(row.float(0).exp(), row.float(0).is_infinite(), row.float(0).is_infinite())
        }),
        ("ln", 1) => inexact("ln", vec![call.number(0)?], |row| natural_logarithm(row, 0)),
        ("log" | "log10", 1) => inexact("log", vec![call.number(0)?], |row| match positive(row, 0)? {
            0.5..2.0 => Ok(natural_logarithm(row, 0)? / std::f64::consts::LN_10),
            value => Ok(value.log10()),
        }),
        ("log", 2) => {
            let as_numeric =
                |value: Typed| if value.class() == Class::Integer { value.with(Form::Whole) } else { value };
            inexact("log", vec![as_numeric(call.number(0)?), as_numeric(call.number(1)?)], |row| {
                match natural_logarithm(row, 0)? {
                    0.0 => Err(super::division_by_zero()),
                    base => Ok(natural_logarithm(row, 1)? / base),
                }
            })
        }
        ("atan2", 2) => strict("atan2", [call.number(0)?, call.number(1)?], Type::DOUBLE, |row| {
            Ok(row.float(0).atan2(row.float(1)))
        }),
        ("pi", 0) => Typed::literal(std::f64::consts::PI),
        ("width_bucket", 4) => width_bucket(call)?,
        ("gcd" | "lcm", 2) => divisors(call)?,
        ("trim_scale", 1) => strict("trim_scale", [call.exact(0)?], Type::NUMERIC, |row| Ok(row.decimal(0))),
        ("factorial", 1) => strict("factorial", [call.integer(0)?], Type::BIGINT.with(Form::Whole), |row| {
            if row.int(0) < 0 {
                refuse!("a negative number has no factorial");
            }
            (1..=row.int(0)).try_fold(Decimal::from(1), |product, factor| product.times(factor.into()))
        }),
        (name, 1) if let Some(&(name, function)) = OF_FLOATS.iter().find(|(known, _)| *known == name) => {
            strict(name, [call.number(0)?], Type::DOUBLE, move |row| match function(row.float(0)) {
                result if result.is_nan() && !row.float(0).is_nan() => {
                    refuse!("{name}() is not defined for {}", super::float_text(row.float(0)))
                }
                result => Ok(result),
            })
        }
        _ => return Ok(None),
    }))
}

/// A decimal's half goes away from zero, and a float's to the even neighbour. With places, which Postgres does not
/// allow for a float, a float's half goes away from zero too.
fn round(name: &'static str, rounding: Rounding, call: &Call) -> Result<Typed> {
    let value = call.number(0)?;
    let places = if call.args.len() > 1 { Some(call.integer(1)?) } else { None };
    let count = |row: Row| if row.len() > 1 { row.int(1).clamp(-300, 300) as i32 } else { 0 };
    if value.class() == Class::Float || (value.class() == Class::Integer && places.is_none()) {
        return Ok(strict(name, [value].into_iter().chain(places), Type::DOUBLE, move |row| {
            let factor = 10_f64.powi(count(row));
            let shifted = row.float(0) * factor;
            Ok(match rounding {
                _ if shifted.is_infinite() => row.float(0),
                Rounding::HalfAwayFromZero if row.len() == 1 => shifted.round_ties_even(),
                Rounding::HalfAwayFromZero => shifted.round() / factor,
                Rounding::TowardZero => shifted.trunc() / factor,
                Rounding::Down => shifted.floor(),
                Rounding::Up => shifted.ceil(),
            })
        }));
    }
    let whole_digits = value.kind.digits().0;
    let kind = match places.as_ref().map_or(Some(0), Typed::constant_integer) {
        Some(..=0) if value.kind.form == Form::Whole => Type::BIGINT.with(Form::Whole),
        Some(scale @ ..38) => {
            let scale = scale.max(0) as i32;
            let room =
                if scale <= 18 && value.kind.is_unconstrained() { 38 - scale } else { whole_digits + 1 };
            Type::decimal(room, scale).with(form_of(&[&value]))
        }
        _ => Type::NUMERIC.with(form_of(&[&value])),
    };
    Ok(strict(name, [value].into_iter().chain(places), kind, move |row| {
        row.decimal(0).round(count(row), rounding)
    }))
}

fn is_exact(args: &[Typed]) -> bool {
    args.iter().any(|arg| arg.class() == Class::Numeric) && args.iter().all(|arg| arg.class() != Class::Float)
}

fn inexact(name: &'static str, args: Vec<Typed>, function: fn(Row) -> Result<f64>) -> Typed {
    if !is_exact(&args) {
        return strict(name, args, Type::DOUBLE, function);
    }
    let kind = Type::NUMERIC.with(form_of(&args.iter().collect::<Vec<_>>()));
    strict(name, args, kind, move |row| Decimal::from_float(function(row)?, SURE_DIGITS))
}

fn positive(row: Row, arg: usize) -> Result<f64> {
    match row.float(arg) {
        value if value <= 0.0 => refuse!("zero and negative numbers have no logarithm"),
        value => Ok(value),
    }
}

fn natural_logarithm(row: Row, arg: usize) -> Result<f64> {
    match positive(row, arg)? {
        // As a float, 1.000001 has lost the digits that make its logarithm.
        0.5..2.0 if row.is_exact(arg) => Ok(row.decimal(arg).minus(1.into())?.to_float().ln_1p()),
        value => Ok(value.ln()),
    }
}

pub(in crate::meaning) fn power(base: Typed, exponent: Typed) -> Typed {
    let of_floats = |row: Row| match (row.float(0), row.float(1)) {
        (0.0, exponent) if exponent < 0.0 => refuse!("zero has no negative power"),
        (base, exponent) if base < 0.0 && exponent.floor() != exponent && !exponent.is_nan() => {
            refuse!("a negative number has no fractional power")
        }
        (base, exponent) => {
            let is_extreme = base.is_infinite() || exponent.is_infinite();
            in_range(base.powf(exponent), is_extreme, is_extreme || base == 0.0)
        }
    };
    let kind = Type::NUMERIC.with(form_of(&[&base, &exponent]));
    let is_quotient = base.kind.is_unconstrained();
    let args = [base, exponent];
    if !is_exact(&args) {
        return strict("power", args, Type::DOUBLE, of_floats);
    }
    strict("power", args, kind, move |row| {
        let (base, exponent) = (row.decimal(0), row.decimal(1));
        let whole = exponent.to_integer().filter(|_| exponent.is_whole() && base.sign() != 0);
        // In Postgres a small quotient has trailing zeros, and its power as many places.
        let is_small = is_quotient && base.digits() <= base.scale() && exponent.sign() > 0;
        let exact = whole.and_then(|exponent| base.to_the(exponent, if is_small { 38 } else { 0 }));
        exact.unwrap_or_else(|| Decimal::from_float(of_floats(row)?, SURE_DIGITS))
    })
}

fn width_bucket(call: &Call) -> Result<Typed> {
    let mut args = vec![call.number(0)?, call.number(1)?, call.number(2)?];
    let is_exact = is_exact(&args);
    args.push(call.integer(3)?);
    Ok(strict("width_bucket", args, Type::INT, move |row| {
        let ([value, low, high], count) = ([0, 1, 2].map(|arg| row.float(arg)), row.int(3));
        if count <= 0 || low == high || value.is_nan() || !(high - low).is_finite() {
            refuse!("width_bucket() needs a number, two different finite bounds, and a count above zero");
        }
        let bucket = if is_exact {
            let [value, low, high] = [0, 1, 2].map(|arg| row.decimal(arg));
            let (above, width) = (value.minus(low)?, high.minus(low)?);
            let whole = above.times(count.into())?.divided_whole(width)?.0;
            if above.sign() * width.sign() < 0 { -1 } else { whole.to_integer().unwrap_or(count) }
        } else {
            (count as f64 * ((value - low) / (high - low))).floor() as i64
        };
        Ok(bucket.clamp(-1, count).saturating_add(1))
    }))
}

fn divisors(call: &Call) -> Result<Typed> {
    let (a, b, is_multiple) = (call.exact(0)?, call.exact(1)?, call.name == "lcm");
    let kind = super::common(&a.kind, &b.kind);
    let kind = if kind.data.is_decimal() { Type::decimal(38, kind.digits().1) } else { kind };
    Ok(strict(if is_multiple { "lcm" } else { "gcd" }, [a, b], kind, move |row| {
        let (a, b) = (row.decimal(0).absolute(), row.decimal(1).absolute());
        let (mut divisor, mut rest) = (a, b);
        while rest.sign() != 0 {
            (divisor, rest) = (rest, divisor.divided_whole(rest)?.1);
        }
        if is_multiple && divisor.sign() != 0 { a.divided_whole(divisor)?.0.times(b) } else { Ok(divisor) }
    }))
}
