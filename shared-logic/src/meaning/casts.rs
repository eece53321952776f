//! Casts, and the common type of values that meet in a `CASE`, a comparison or a `UNION`.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, new_null_array};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::Schema;
use arrow::datatypes::{DataType, Field, TimeUnit};
use datafusion::common::DFSchema;
use datafusion::logical_expr::Expr;
use datafusion::sql::sqlparser::ast::{
    self, ArrayElemTypeDef, CharacterLength, ExactNumberInfo, TimezoneInfo,
};
use itertools::Itertools;

use super::kernel::{columnar, evaluate, fold, overflow, strict};
use super::numbers::{self, Decimal, float_text};
use super::types::{Class, Form, Type, Typed};
use super::{Context, arrays, json, refuse, shown, time};
use crate::Result;

/// `CAST(value AS name)`.
pub(super) fn explicit(context: &Context, value: Typed, name: &ast::DataType) -> Result<Typed> {
    use ast::DataType::*;
    match name {
        Numeric(ExactNumberInfo::None) | Decimal(ExactNumberInfo::None) | Dec(ExactNumberInfo::None) => {
            to_numeric(context, value)
        }
        Varchar(Some(length)) | CharacterVarying(Some(length)) | CharVarying(Some(length)) => {
            shorten(cast(context, value, &Type::TEXT)?, Some(length), false)
        }
        Char(length) | Character(length) => {
            shorten(cast(context, value, &Type::TEXT)?, length.as_ref(), true)
        }
        Timestamp(Some(digits @ ..6), _) | Time(Some(digits @ ..6), _) => {
            Ok(time::round_seconds(cast(context, value, &type_named(name)?)?, *digits as u32))
        }
        Uuid => Ok(strict("uuid", [cast(context, value, &Type::TEXT)?], Type::TEXT, |row| {
            let digits = row.text(0).trim_matches(['{', '}']).replace('-', "").to_ascii_lowercase();
            if digits.len() != 32 || !digits.bytes().all(|digit| digit.is_ascii_hexdigit()) {
                refuse!("{} is not a UUID", shown(row.text(0)));
            }
            Ok([0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &digits[part]).join("-"))
        })),
        _ => match type_named(name)? {
            kind if kind.class() == value.class()
                && matches!(kind.class(), Class::Json | Class::WallClock) =>
            {
                Ok(value)
            }
            kind => cast(context, value, &kind),
        },
    }
}

/// `TRY_CAST(value AS name)`: NULL for each value that the cast refuses.
pub(super) fn try_explicit(context: &Context, value: Typed, name: &ast::DataType) -> Result<Typed> {
    let value = settled(context, value)?;
    let cast =
        explicit(context, Typed::new(datafusion::logical_expr::ident("value"), value.kind.clone()), name)?;
    let schema = Arc::new(Schema::new(vec![Field::new("value", value.kind.data.clone(), true)]));
    let (compiled, data) =
        (super::compile(&cast.expr, &DFSchema::try_from(schema.clone())?)?, cast.kind.data.clone());
    let attempt = move |values: ArrayRef| {
        compiled
            .evaluate(&RecordBatch::try_new(schema.clone(), vec![values.clone()])?)?
            .into_array(values.len())
    };
    Ok(columnar("try_cast", [value, Typed::literal(cast.expr.to_string())], cast.kind, move |args| {
        attempt(args[0].clone()).or_else(|_| {
            let each = (0..args[0].len())
                .map(|row| attempt(args[0].slice(row, 1)).unwrap_or_else(|_| new_null_array(&data, 1)));
            let each: Vec<_> = each.collect();
            Ok(arrow::compute::concat(&each.iter().map(AsRef::as_ref).collect::<Vec<_>>())?)
        })
    }))
}

impl Typed {
    /// As text, and a JSON string without its quotes.
    pub fn into_plain_text(self, context: &Context) -> Result<Self> {
        match self.class() {
            Class::Json => super::operators::binary(context, "#>>", self, Typed::unknown(Some("{}".into()))),
            _ => cast(context, self, &Type::TEXT),
        }
    }
}

pub(super) fn type_named(name: &ast::DataType) -> Result<Type> {
    use ast::DataType::*;
    Ok(match name {
        Boolean | Bool => Type::BOOLEAN,
        TinyInt(_) | TinyIntUnsigned(_) | SmallInt(_) | Int2(_) => Type::plain(DataType::Int16),
        Int(_) | Integer(_) | Int4(_) | SmallIntUnsigned(_) | Int2Unsigned(_) => Type::INT,
        BigInt(_) | Int8(_) | IntUnsigned(_) | IntegerUnsigned(_) | Int4Unsigned(_) => Type::BIGINT,
        BigIntUnsigned(_) | Int8Unsigned(_) => Type::BIGINT,
        Real | Float4 | Float(ExactNumberInfo::Precision(..=24)) => Type::plain(DataType::Float32),
        Float(_) | Float8 | Double(ExactNumberInfo::None) | DoublePrecision => Type::DOUBLE,
        Numeric(size) | Decimal(size) | Dec(size) => match *size {
            ExactNumberInfo::None => Type::NUMERIC,
            ExactNumberInfo::Precision(digits @ 1..=38) => Type::decimal(digits as i32, 0),
            ExactNumberInfo::PrecisionAndScale(digits @ 1..=76, scale @ 0..=38) if scale as u64 <= digits => {
                let (digits, scale) = (digits as u8, scale as i8);
                Type::plain(if digits <= 38 {
                    DataType::Decimal128(digits, scale)
                } else {
                    DataType::Decimal256(digits, scale)
                })
            }
            _ => {
                refuse!("{name} is not supported: a decimal has 1 to 38 digits, some of which may be places")
            }
        },
        Text | String(_) | Varchar(None) | CharacterVarying(None) | CharVarying(None) => Type::TEXT,
        JSON | JSONB => Type::JSON,
        Date => Type::DATE,
        Time(_, TimezoneInfo::None | TimezoneInfo::WithoutTimeZone) => Type::TIME,
        Timestamp(_, TimezoneInfo::Tz | TimezoneInfo::WithTimeZone) => Type::instant(),
        Timestamp(..) | Datetime(None) => Type::WALL_CLOCK,
        Interval { fields: None, precision: None } => Type::INTERVAL,
        Bytea => Type::plain(DataType::Binary),
        Array(ArrayElemTypeDef::SquareBracket(item, _) | ArrayElemTypeDef::AngleBracket(item)) => {
            type_named(item)?.array()
        }
        Struct(fields, _) => {
            let field = |(number, field): (usize, &ast::StructField)| -> Result<_> {
                let name = field.field_name.as_ref().map_or(format!("c{number}"), super::query::folded);
                Ok(Field::new(name, type_named(&field.field_type)?.data, true))
            };
            Type::plain(DataType::Struct(
                fields.iter().enumerate().map(field).collect::<Result<Vec<_>>>()?.into(),
            ))
        }
        _ => refuse!("the type {name} is not supported"),
    })
}

fn shorten(text: Typed, length: Option<&CharacterLength>, is_padded: bool) -> Result<Typed> {
    let length = match length {
        None => 1,
        Some(CharacterLength::IntegerLength { length: length @ 1.., .. }) => {
            i64::try_from(*length).unwrap_or(i64::MAX)
        }
        Some(other) => refuse!("{other} is not a length of text"),
    };
    let (name, form) = match u16::try_from(length) {
        Ok(length) if is_padded => ("to_char_type", Form::Padded(length)),
        Err(_) if is_padded => refuse!("CHAR({length}) is too long: use TEXT"),
        _ => ("to_varchar", Form::Plain),
    };
    Ok(strict(name, [text, Typed::literal(length)], Type::TEXT.with(form), move |row| {
        let kept: String = row.text(0).chars().take(length as usize).collect();
        Ok(if is_padded { kept.trim_end_matches(' ').into() } else { kept })
    }))
}

/// `CAST(value AS NUMERIC)`, which keeps every digit.
pub(super) fn to_numeric(context: &Context, value: Typed) -> Result<Typed> {
    match value.class() {
        Class::Numeric if value.kind.data.is_decimal() => Ok(value.with(Form::Plain)),
        Class::Numeric | Class::Integer => {
            let kind = Type::decimal(value.kind.digits().0, 0);
            cast(context, value, &kind)
        }
        _ => match value
            .constant_text()
            .filter(|_| value.class().is_textual())
            .and_then(numbers::decimal_literal)
        {
            Some(literal) => Ok(literal),
            None => cast(context, value, &Type::NUMERIC),
        },
    }
}

pub(crate) fn cast(context: &Context, value: Typed, to: &Type) -> Result<Typed> {
    use Class::*;
    if let Expr::Placeholder(parameter) = &value.expr {
        let number = parameter.id[1..].parse().unwrap_or(0);
        context.parameters.borrow_mut().entry(number).or_insert_with(|| to.data.clone());
    }
    if value.is_null() || matches!(value.expr, Expr::Placeholder(_)) {
        return Typed::null(to);
    }
    let (from, kind) = (value.class(), to.clone());
    Ok(match (from, to.class()) {
        (Unknown, _) if value.constant().is_some() => {
            let read = cast(context, value.with(Form::Plain), to)?;
            Typed::new(Expr::Literal(evaluate(&read.expr)?, None), kind)
        }
        (Json, Json) => value.with(to.form),
        (Json, _) => json::cast_from(context, value, to)?,
        (Text | Unknown, Json) => json::read(value).with(to.form),
        _ if value.kind.data == to.data => value.with(to.form),
        (_, Json) => json::from_value(context, value)?,
        (_, Text) => to_text(context, value)?,
        (Text | Unknown, _) => from_text(context, value, kind)?,
        (Integer | Numeric | Float, Integer | Numeric | Float) => between_numbers(value, kind),
        (Integer, Boolean) => strict("widen", [value], kind, |row| Ok(row.int(0) != 0)),
        (Boolean, Integer) => strict("widen", [value], kind, |row| Ok(i64::from(row.boolean(0)))),
        (Array, Array) if let Some(item) = to.item() => {
            arrays::map_items(context, "cast", value, |value| cast(context, value, &item))?
        }
        _ if let Some(converted) = time::convert(context, &value, to) => converted,
        _ if arrow::compute::can_cast_types(&value.kind.data, &to.data) => by_arrow(value, kind),
        _ => refuse!("{} cannot be cast to {to}", value.kind),
    })
}

/// For the types, and the pairs of types, that Postgres does not have.
pub(super) fn by_arrow(value: Typed, to: Type) -> Typed {
    let (data, options) = (to.data.clone(), CastOptions { safe: false, ..CastOptions::default() });
    columnar(super::CONVERT, [value], to, move |args| Ok(cast_with_options(&args[0], &data, &options)?))
}

/// A value that DataFusion or a client made, in the type that SQL has for its kind.
pub(super) fn adopt(value: Typed) -> Typed {
    fn usual(data: &DataType) -> DataType {
        use DataType::*;
        match data {
            Null | LargeUtf8 | Utf8View => Utf8,
            Int8 | UInt8 => Int16,
            UInt16 => Int32,
            UInt32 | UInt64 => Int64,
            Float16 => Float32,
            Decimal32(precision, scale) | Decimal64(precision, scale) => Decimal128(*precision, *scale),
            LargeBinary | BinaryView | FixedSizeBinary(_) => Binary,
            Date64 => Date32,
            Time32(_) | Time64(_) => Type::TIME.data,
            Timestamp(_, zone) => Timestamp(TimeUnit::Microsecond, zone.as_ref().map(|_| "UTC".into())),
            Duration(_) | Interval(_) => Type::INTERVAL.data,
            Dictionary(_, values) => usual(values),
            List(item) | LargeList(item) | FixedSizeList(item, _) => {
                DataType::new_list(usual(item.data_type()), true)
            }
            other => other.clone(),
        }
    }
    let form = if value.kind.data.is_null() { Form::Unknown } else { value.kind.form };
    match usual(&value.kind.data) {
        data if data == value.kind.data => value,
        data => by_arrow(value, Type { data, form }),
    }
}

fn between_numbers(value: Typed, to: Type) -> Typed {
    let (from, is_to_float) = (value.kind.clone(), to.class() == Class::Float);
    if from.class() == Class::Float {
        let digits = if from.data == DataType::Float32 { 6 } else { 15 };
        return match &to.data {
            DataType::Float64 => strict("widen", [value], to, |row| Ok(row.float(0))),
            DataType::Float32 => strict("cast", [value], to, |row| Ok(row.float(0))),
            data if data.is_decimal() => {
                strict("cast", [value], to, move |row| Decimal::from_float(row.float(0), digits))
            }
            _ => strict("cast", [value], to, |row| match row.float(0).round_ties_even() {
                whole if whole >= i64::MIN as f64 && whole < i64::MAX as f64 => Ok(whole as i64),
                _ => Err(overflow(&Type::BIGINT)),
            }),
        };
    }
    let ((whole, scale), (room, places)) = (from.digits(), to.digits());
    let always_fits = match to.data {
        DataType::Float64 => true,
        _ if to.data.is_integer() => from.data.is_integer() && whole <= room,
        _ => !is_to_float && whole <= room && scale <= places,
    };
    let name = if always_fits { "widen" } else { "cast" };
    match from.data.is_integer() && to.data.is_integer() {
        true if always_fits => {
            Typed::new(fold(datafusion::logical_expr::cast(value.expr, to.data.clone())), to)
        }
        true => strict(name, [value], to, |row| Ok(row.int(0))),
        false if is_to_float => strict(name, [value], to, |row| Ok(row.float(0))),
        false => strict(name, [value], to, |row| Ok(row.decimal(0))),
    }
}

fn to_text(context: &Context, value: Typed) -> Result<Typed> {
    let kind = Type::TEXT;
    Ok(match value.class() {
        Class::Boolean => strict("to_text", [value], kind, |row| Ok(row.boolean(0).to_string())),
        Class::Integer => strict("to_text", [value], kind, |row| Ok(row.int(0).to_string())),
        Class::Numeric => strict("to_text", [value], kind, |row| Ok(row.decimal(0).to_string())),
        Class::Float if value.kind.data == DataType::Float32 => {
            strict("to_text", [value], kind, |row| Ok(float_text(row.float(0) as f32)))
        }
        Class::Float => strict("to_text", [value], kind, |row| Ok(float_text(row.float(0)))),
        Class::Array => arrays::to_text(context, value)?,
        Class::Other if value.kind.data == DataType::Binary => strict("to_text", [value], kind, |row| {
            Ok(format!(
                "\\x{:02x}",
                arrow::array::AsArray::as_binary::<i32>(&row.scalar(0)?.to_array()?)
                    .value(0)
                    .iter()
                    .format("")
            ))
        }),
        Class::Other => refuse!("{} cannot be cast to TEXT: cast its parts", value.kind),
        _ => time::to_text(context, value),
    })
}

/// As `concat`, `format` and arrays show a value, which differs from a cast only for booleans.
pub(super) fn printed(context: &Context, value: Typed) -> Result<Typed> {
    match value.class() {
        Class::Boolean => Ok(strict("to_letter", [value], Type::TEXT, |row| {
            Ok(String::from(if row.boolean(0) { "t" } else { "f" }))
        })),
        _ => cast(context, value, &Type::TEXT),
    }
}

fn from_text(context: &Context, text: Typed, to: Type) -> Result<Typed> {
    Ok(match to.class() {
        Class::Boolean => strict("cast", [text], to, |row| {
            let word = row.text(0).trim().to_ascii_lowercase();
            let starts = |whole: &str| !word.is_empty() && whole.starts_with(&word);
            match word.as_str() {
                _ if starts("true") || starts("yes") => Ok(true),
                _ if starts("false") || starts("no") => Ok(false),
                "1" | "on" => Ok(true),
                "0" | "of" | "off" => Ok(false),
                _ => refuse!("{} is not a boolean", shown(row.text(0))),
            }
        }),
        Class::Integer => strict("cast", [text], to, |row| match row.text(0).trim().parse::<i64>() {
            Ok(integer) => Ok(integer),
            Err(_) => refuse!("{} is not an integer of 64 bits or fewer", shown(row.text(0))),
        }),
        Class::Numeric => strict("cast", [text], to, |row| numbers::read_decimal(row.text(0))),
        Class::Float => strict("cast", [text], to, |row| numbers::read_float(row.text(0))),
        Class::Array => cast(context, arrays::read(text), &to)?,
        Class::Other if to.data == DataType::Binary => strict("cast", [text], to, |row| {
            let Some(digits) = row.text(0).strip_prefix("\\x") else {
                if row.text(0).contains('\\') {
                    refuse!("write bytes in hex, as '\\x0a1b', and not with other escapes");
                }
                return Ok(super::kernel::Bytes(row.text(0).into()));
            };
            read_hex(digits).map(super::kernel::Bytes)
        }),
        Class::Other => by_arrow(text, to),
        _ => time::from_text(context, text, to),
    })
}

pub(super) fn read_hex(digits: &str) -> Result<Vec<u8>> {
    let digit = |byte: u8| char::from(byte).to_digit(16);
    let (pairs, rest) = digits.as_bytes().as_chunks();
    match pairs.iter().map(|[high, low]| Some((digit(*high)? * 16 + digit(*low)?) as u8)).collect() {
        Some(bytes) if rest.is_empty() => Ok(bytes),
        _ => refuse!("{} is not bytes in hex", shown(digits)),
    }
}

/// The type that holds all the values. `place` names where they meet, for the error.
pub(super) fn common_type(context: &Context, values: &[Typed], place: &str) -> Result<Type> {
    let known = values.iter().filter(|value| value.class() != Class::Unknown).map(|value| value.kind.clone());
    let Some(mut kind) = known.map(Ok).reduce(|a, b| common_of(&a?, &b?, place)).transpose()? else {
        return Ok(Type::TEXT);
    };
    // A quoted number keeps its own digits: at a column's scale, it would be rounded.
    for quoted in values.iter().filter(|value| value.class() == Class::Unknown && !value.is_null()) {
        if kind.class() == Class::Numeric {
            kind = numbers::common(&kind, &to_numeric(context, quoted.clone())?.kind);
        }
    }
    Ok(kind)
}

fn common_of(a: &Type, b: &Type, place: &str) -> Result<Type> {
    use Class::*;
    Ok(match (a.class(), b.class()) {
        _ if a == b => a.clone(),
        (x, y) if x.is_number() && y.is_number() => numbers::common(a, b),
        (Instant, other) | (other, Instant) if other.is_dated() => Type::instant(),
        (WallClock, WallClock) => a.clone().with(Form::Local),
        (WallClock, Date) => a.clone(),
        (Date, WallClock) => b.clone(),
        (Json, Json) => Type::JSON,
        (Array, Array) if let Some((a, b)) = a.item().zip(b.item()) => common_of(&a, &b, place)?.array(),
        (Text, other) | (other, Text) if !matches!(other, Array | Other) => Type::TEXT,
        _ => match datafusion::logical_expr::binary::comparison_coercion(&a.data, &b.data) {
            Some(data) if a.class() == Other && b.class() == Other => Type::plain(data),
            _ => refuse!("{place} cannot mix {a} and {b}: cast one of them"),
        },
    })
}

pub(super) fn to_common(context: &Context, values: Vec<Typed>, place: &str) -> Result<(Vec<Typed>, Type)> {
    let kind = common_type(context, &values, place)?;
    Ok((values.into_iter().map(|value| cast(context, value, &kind)).try_collect()?, kind))
}

/// A value whose place gives it no type is text.
pub(super) fn settled(context: &Context, value: Typed) -> Result<Typed> {
    if value.class() == Class::Unknown { cast(context, value, &Type::TEXT) } else { Ok(value) }
}
