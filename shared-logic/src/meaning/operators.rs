//! Operators other than comparisons, found by their symbols and the types of their operands.

use super::calls::{Call, scalar};
use super::casts::{cast, to_numeric};
use super::kernel::strict;
use super::numbers::{self, Arithmetic};
use super::types::{Class, Type, Typed};
use super::{Context, arrays, json, logic, text, time};
use crate::Result;

pub(super) fn binary(context: &Context, symbol: &str, a: Typed, b: Typed) -> Result<Typed> {
    let call = Call { context, name: symbol, args: &[a, b] };
    if let Some(result) = json::operator(&call)? {
        return Ok(result);
    }
    if let Some(result) = arrays::operator(&call)? {
        return Ok(result);
    }
    let negated = |result: Typed| if symbol.starts_with('!') { logic::not(result) } else { result };
    match symbol {
        "+" => arithmetic(&call, Arithmetic::Add),
        "-" => arithmetic(&call, Arithmetic::Subtract),
        "*" => arithmetic(&call, Arithmetic::Multiply),
        "/" | "//" => arithmetic(&call, Arithmetic::Divide),
        "%" => arithmetic(&call, Arithmetic::Modulo),
        "^" => Ok(numbers::power(call.number(0)?, call.number(1)?)),
        "||" => text::concatenate(&call),
        "^@" => scalar(context, "starts_with", call.args),
        "~" | "!~" => scalar(context, "regexp_like", call.args).map(negated),
        "~*" | "!~*" => {
            scalar(context, "regexp_like", &[call.text(0)?, call.text(1)?, Typed::literal("i")]).map(negated)
        }
        "~~" | "!~~" | "~~*" | "!~~*" => text::like(&call, None, symbol.ends_with('*')).map(negated),
        "&" => bitwise(&call, "bit_and", |a, b| a & b),
        "|" => bitwise(&call, "bit_or", |a, b| a | b),
        "#" | "XOR" => bitwise(&call, "bit_xor", |a, b| a ^ b),
        "<<" | ">>" => shift(&call),
        _ => Err(call.mismatch()),
    }
}

pub(super) fn unary(context: &Context, symbol: &str, operand: Typed) -> Result<Typed> {
    let call = Call { context, name: symbol, args: &[operand] };
    match (symbol, call.class(0)) {
        ("-", Class::Interval) => Ok(time::negate(call.args[0].clone())),
        ("+", Class::Interval) => Ok(call.args[0].clone()),
        ("-", _) => Ok(numbers::negate(call.exact_or_float(0)?)),
        ("+", _) => call.number(0),
        ("~", Class::Integer) => {
            Ok(strict("bit_not", call.args.to_vec(), call.args[0].kind.clone(), |row| Ok(!row.int(0))))
        }
        _ => Err(call.mismatch()),
    }
}

fn arithmetic(call: &Call, op: Arithmetic) -> Result<Typed> {
    let (a, b) = (call.args[0].clone(), call.args[1].clone());
    if call
        .args
        .iter()
        .any(|arg| arg.class().is_dated() || matches!(arg.class(), Class::Time | Class::Interval))
    {
        return time::arithmetic(call, op, a, b);
    }
    // A quoted number has the type of the other operand, with its own scale.
    let read = |value: Typed, other: &Typed| match (value.class(), other.class()) {
        (own, _) if own.is_number() => Ok(value),
        (Class::Unknown, Class::Integer | Class::Float) => {
            cast(call.context, value, &Type::plain(other.kind.data.clone()))
        }
        (Class::Unknown, Class::Numeric | Class::Unknown) => to_numeric(call.context, value),
        _ => Err(call.mismatch()),
    };
    Ok(op.of(read(a.clone(), &b)?, read(b, &a)?))
}

fn bitwise(call: &Call, name: &'static str, combine: fn(i64, i64) -> i64) -> Result<Typed> {
    let (a, b) = (call.integer(0)?, call.integer(1)?);
    let kind = numbers::common(&a.kind, &b.kind);
    Ok(strict(name, [a, b], kind, move |row| Ok(combine(row.int(0), row.int(1)))))
}

/// Bits that leave the left operand's type are lost, and the count is taken modulo its width.
fn shift(call: &Call) -> Result<Typed> {
    let (value, is_left) = (call.integer(0)?, call.name == "<<");
    let kind = value.kind.clone();
    let bits = 8 * kind.data.primitive_width().unwrap_or(8) as u32;
    Ok(strict(
        if is_left { "shift_left" } else { "shift_right" },
        [value, call.integer(1)?],
        kind,
        move |row| {
            let count = row.int(1) as u32 % bits.max(32);
            Ok(if is_left { row.int(0) << count << (64 - bits) >> (64 - bits) } else { row.int(0) >> count })
        },
    ))
}
