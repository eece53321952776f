//! The functions that Postgres does not have: Dovetail's own, and DataFusion's, which mean what they mean there.
//!
//! A function of DataFusion's that shares its name with one of Postgres's is not reached by that name, unless a
//! topic's file has compared the two and calls it.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::logical_expr::type_coercion::functions::{UDFCoercionExt, fields_with_udf};
use datafusion::logical_expr::{ReturnFieldArgs, ScalarUDF, Volatility};
use itertools::Itertools;

use super::calls::Call;
use super::casts::{adopt, by_arrow, cast, settled};
use super::kernel::fold;
use super::types::{Class, Form, Type, Typed};
use super::{Context, refuse};
use crate::meaning::functions::built_ins;
use crate::{Error, Result};

const NAMES: &[&str] = &[
    "arrays_overlap",
    "arrays_zip",
    "cardinality",
    "contains",
    "cosine_distance",
    "decode",
    "digest",
    "dot_product",
    "element_at",
    "empty",
    "ends_with",
    "find_in_set",
    "flatten",
    "from_unixtime",
    "generate_series",
    "get_field",
    "hop",
    "inner_product",
    "isnan",
    "iszero",
    "levenshtein",
    "map",
    "named_struct",
    "nanvl",
    "rand",
    "random",
    "range",
    "row",
    "scalar_to_json",
    "session",
    "signum",
    "struct",
    "substr_index",
    "substring_index",
    "to_time",
    "to_unixtime",
    "uuid",
];
const PREFIXES: [&str; 6] = ["array_", "arrow_", "json_", "list_", "map_", "to_timestamp_"];

pub(super) fn call(call: &Call) -> Result<Option<Typed>> {
    let (context, name) = (call.context, if call.name == "gen_random_uuid" { "uuid" } else { call.name });
    match (name, call.args) {
        ("arrow_cast" | "arrow_try_cast", [value, to]) if let Some(to) = to.constant_text() => {
            let Ok(to) = to.parse::<DataType>() else { refuse!("{to:?} is not the name of an Arrow type") };
            let value = settled(context, value.clone())?;
            Ok(Some(adopt(match name {
                "arrow_cast" => by_arrow(value, Type::plain(to)),
                _ => Typed::new(datafusion::logical_expr::try_cast(value.expr, to.clone()), Type::plain(to)),
            })))
        }
        ("make_map" | "map", args)
            if args.len() % 2 == 0 && args.iter().any(|arg| arg.class() != Class::Array) =>
        {
            let every_other =
                |first| super::arrays::make(context, args.iter().skip(first).step_by(2).cloned().collect());
            named(context, "map", &[every_other(0)?, every_other(1)?]).map(Some)
        }
        ("hop" | "session", [_, intervals @ ..])
            if call.class(0).is_dated() || call.class(0) == Class::Unknown =>
        {
            let time = cast(context, call.args[0].clone(), &Type::instant())?;
            let read = |arg: &Typed| {
                if arg.class() == Class::Unknown {
                    cast(context, arg.clone(), &Type::INTERVAL)
                } else {
                    Ok(arg.clone())
                }
            };
            named(context, name, &[vec![time], intervals.iter().map(read).try_collect()?].concat()).map(Some)
        }
        _ if NAMES.contains(&name) || PREFIXES.iter().any(|prefix| name.starts_with(prefix)) => {
            built_ins().scalars.contains_key(name).then(|| named(context, name, call.args)).transpose()
        }
        _ => Ok(None),
    }
}

/// Gives the arguments the types that a function of DataFusion's takes.
pub(super) fn coerce(call: &Call, function: &impl UDFCoercionExt) -> Result<(Vec<Typed>, Vec<FieldRef>)> {
    let context = call.context;
    let fields = |args: &[Typed]| {
        let kind = |arg: &Typed| {
            if arg.class() == Class::Unknown && arg.is_null() {
                DataType::Null
            } else {
                arg.kind.data.clone()
            }
        };
        args.iter().map(|arg| Arc::new(Field::new("", kind(arg), true))).collect_vec()
    };
    let widened = |arg: &Typed| match arg.kind.data {
        DataType::Int16 | DataType::Int32 => cast(context, arg.clone(), &Type::BIGINT),
        _ if arg.kind.data.is_decimal() => cast(context, arg.clone(), &Type::DOUBLE),
        _ => Ok(arg.clone()),
    };
    // The functions of JSON claim to take any type, but an index must have 64 bits.
    let must_widen = |arg: &Typed| {
        arg.kind.is_unconstrained() || (call.name.starts_with("json_") && arg.class() == Class::Integer)
    };
    let mut args = call
        .args
        .iter()
        .map(|arg| if must_widen(arg) { widened(arg) } else { Ok(arg.clone()) })
        .try_collect::<_, Vec<_>, _>()?;
    let mut wanted = fields_with_udf(&fields(&args), function);
    if wanted.is_err() {
        args = args.iter().map(widened).try_collect()?;
        wanted = fields_with_udf(&fields(&args), function);
    }
    let wanted = wanted.map_err(|_| match call.name {
        "hop" => Error::invalid("call it as in hop(ts, INTERVAL '5 minutes', INTERVAL '1 hour')"),
        "session" => Error::invalid("call it as in session(ts, INTERVAL '30 minutes')"),
        _ => call.mismatch(),
    })?;
    let convert = |(arg, field): (Typed, &FieldRef)| match Type::plain(field.data_type().clone()) {
        to if to.data == arg.kind.data => settled(context, arg),
        to if arg.is_null() => Typed::null(&to),
        to if to.class() == Class::Other || to.class() == Class::Array => {
            Ok(by_arrow(settled(context, arg)?, to))
        }
        to => cast(context, arg, &to),
    };
    Ok((args.into_iter().zip(&wanted).map(convert).try_collect()?, wanted))
}

/// Calls a function of DataFusion's.
pub(super) fn named(context: &Context, name: &str, args: &[Typed]) -> Result<Typed> {
    let call = Call { context, name, args };
    invoke(&call, built_ins().scalars.get(name).ok_or_else(|| call.mismatch())?)
}

/// Calls a function that DataFusion's rules give its types.
pub(super) fn invoke(call: &Call, function: &ScalarUDF) -> Result<Typed> {
    let Call { context, name, args } = *call;
    if function.signature().volatility != Volatility::Immutable {
        context.note_unstable(name);
    }
    // An array keeps the type of its items, however inexact.
    let (args, fields) = match name {
        "make_array" | "array_element" | "struct" | "row" | "named_struct" | "get_field" => {
            let args: Vec<_> = args.iter().map(|arg| settled(context, arg.clone())).try_collect()?;
            let fields =
                args.iter().map(|arg| Arc::new(Field::new("", arg.kind.data.clone(), true))).collect_vec();
            fields_with_udf(&fields, function).map_err(|_| call.mismatch())?;
            (args, fields)
        }
        _ => coerce(call, function)?,
    };
    let constants = args.iter().map(Typed::constant).collect_vec();
    let returned = function
        .return_field_from_args(ReturnFieldArgs { arg_fields: &fields, scalar_arguments: &constants })?;
    let expr = function.call(args.into_iter().map(|arg| arg.expr).collect());
    let result = Typed::new(fold(expr), Type::plain(returned.data_type().clone()));
    Ok(match returned.data_type() {
        DataType::Union(..) => {
            let text = built_ins().scalars["json_union_to_text"].call(vec![result.expr]);
            let kind = built_ins().scalars["json_union_to_text"].return_type(&[result.kind.data])?;
            adopt(Typed::new(text, Type::plain(kind))).with(Form::Json)
        }
        // These count from 1970 in UTC, whatever their type says.
        DataType::Timestamp(unit, None) if name == "from_unixtime" => {
            adopt(by_arrow(result, Type::plain(DataType::Timestamp(*unit, Some("UTC".into())))))
        }
        _ => adopt(result),
    })
}
