//! The values of parameters, from Postgres's text and binary forms. A value is read exactly or refused.

use arrow::array::types::IntervalMonthDayNano;
use arrow::datatypes::DataType;
use bytes::{Buf, Bytes};
use datafusion::common::ScalarValue;
use datafusion_postgres::pgwire::api::Type;
use datafusion_postgres::pgwire::api::results::FieldFormat;
use dovetail_shared_logic::meaning::{Zone, number_value, read_items, read_value};

use super::error::{Cause, Reply};
use super::numeric;
use super::rows::{EPOCH_DAYS, EPOCH_MICROSECONDS, Formats, arrow_type, wire_type};

/// The type that a `Parse` message names. `None` leaves it to the server.
pub(super) fn declared(oid: u32) -> Reply<Option<Type>> {
    match Type::from_oid(oid) {
        None if oid == 0 => Ok(None),
        Some(Type::UNKNOWN) => Ok(None),
        Some(wire) if is_known(&wire) => Ok(Some(wire)),
        other => {
            let name = other.map_or_else(|| oid.to_string(), |wire| wire.name().to_owned());
            Err(Cause::Unsupported.with(format!("parameters of type {name} are not supported; send text")))
        }
    }
}

fn is_known(wire: &Type) -> bool {
    held_as(wire).is_some()
}

pub(super) fn null(wire: &Type) -> Reply<ScalarValue> {
    Ok(ScalarValue::try_new_null(&held_as(wire).unwrap_or(DataType::Null))?)
}

pub(super) fn decode_all(
    types: &[Type],
    formats: &Formats,
    values: &[Option<Bytes>],
    zone: Zone,
) -> Reply<Vec<ScalarValue>> {
    if types.len() != values.len() {
        let message = format!("the statement takes {} parameters, but {} came", types.len(), values.len());
        return Err(Cause::Protocol.with(message));
    }
    let values = values.iter().zip(types).zip(formats.of(types.len())?).zip(1..);
    let values = values.map(|(((bytes, wire), format), number)| {
        let Some(bytes) = bytes else { return null(wire) };
        let value = match format {
            FieldFormat::Text => str::from_utf8(bytes).ok().and_then(|text| from_text(wire, text, zone)),
            FieldFormat::Binary => from_binary(wire, bytes),
        };
        value.ok_or_else(|| {
            Cause::BadValue
                .with(format!("parameter ${number} is not a {} that Dovetail can hold", wire.name()))
        })
    });
    values.collect()
}

fn held_as(wire: &Type) -> Option<DataType> {
    match *wire {
        Type::VARCHAR | Type::BPCHAR | Type::NAME | Type::CHAR | Type::UUID | Type::JSON | Type::JSONB => {
            Some(DataType::Utf8)
        }
        Type::OID => Some(DataType::Int64),
        Type::NUMERIC => Some(DataType::Decimal128(1, 0)),
        _ if let Some(item) = item_type(wire) => Some(DataType::new_list(held_as(&item)?, true)),
        _ => arrow_type(wire),
    }
}

/// The arrays that a parameter may be, each with the type of its items.
const ARRAYS: [(Type, Type); 13] = [
    (Type::BOOL_ARRAY, Type::BOOL),
    (Type::INT2_ARRAY, Type::INT2),
    (Type::INT4_ARRAY, Type::INT4),
    (Type::INT8_ARRAY, Type::INT8),
    (Type::OID_ARRAY, Type::OID),
    (Type::FLOAT8_ARRAY, Type::FLOAT8),
    (Type::NUMERIC_ARRAY, Type::NUMERIC),
    (Type::TEXT_ARRAY, Type::TEXT),
    (Type::VARCHAR_ARRAY, Type::VARCHAR),
    (Type::DATE_ARRAY, Type::DATE),
    (Type::TIME_ARRAY, Type::TIME),
    (Type::TIMESTAMP_ARRAY, Type::TIMESTAMP),
    (Type::TIMESTAMPTZ_ARRAY, Type::TIMESTAMPTZ),
];

fn item_type(wire: &Type) -> Option<Type> {
    ARRAYS.into_iter().find(|(array, _)| array == wire).map(|(_, item)| item)
}

/// The type of a parameter whose place calls for `kind`, if a parameter can have it.
pub(super) fn inferred(kind: &DataType) -> Option<Type> {
    match kind {
        DataType::List(item) => {
            let wanted = wire_type(item.data_type());
            ARRAYS.into_iter().find(|(_, item)| *item == wanted).map(|(array, _)| array)
        }
        _ => Some(wire_type(kind)).filter(is_known),
    }
}

fn from_text(wire: &Type, text: &str, zone: Zone) -> Option<ScalarValue> {
    match (wire, item_type(wire)) {
        (&Type::NUMERIC, _) => decimal(text.trim()),
        (_, Some(item)) => {
            let items = read_items(text)?.into_iter();
            list(&item, items.map(|text| text.map_or(null(&item).ok(), |text| from_text(&item, &text, zone))))
        }
        _ => read_value(text, &held_as(wire)?, zone).ok(),
    }
}

pub(super) fn from_binary(wire: &Type, mut bytes: &[u8]) -> Option<ScalarValue> {
    let text = |bytes| str::from_utf8(bytes).ok().map(ScalarValue::from);
    let (int4, int8) =
        (bytes.try_into().map(i32::from_be_bytes).ok(), bytes.try_into().map(i64::from_be_bytes).ok());
    Some(match *wire {
        Type::BOOL => (u8::from_be_bytes(bytes.try_into().ok()?) != 0).into(),
        Type::INT2 => i16::from_be_bytes(bytes.try_into().ok()?).into(),
        Type::INT4 => int4?.into(),
        Type::INT8 => int8?.into(),
        Type::OID => i64::from(int4?.cast_unsigned()).into(),
        Type::FLOAT4 => f32::from_bits(int4?.cast_unsigned()).into(),
        Type::FLOAT8 => f64::from_bits(int8?.cast_unsigned()).into(),
        Type::NUMERIC => decimal(&numeric::decode(bytes)?)?,
        Type::BYTEA => ScalarValue::Binary(Some(bytes.to_vec())),
        Type::UUID => uuid::Uuid::from_slice(bytes).ok()?.to_string().into(),
        Type::JSONB => text(bytes.strip_prefix(&[1])?)?,
        Type::DATE => ScalarValue::Date32(Some(int4?.checked_add(EPOCH_DAYS)?)),
        Type::TIME => ScalarValue::Time64Microsecond(Some(int8?)),
        Type::TIMESTAMP | Type::TIMESTAMPTZ => ScalarValue::TimestampMicrosecond(
            Some(int8?.checked_add(EPOCH_MICROSECONDS)?),
            (*wire == Type::TIMESTAMPTZ).then(|| "UTC".into()),
        ),
        Type::INTERVAL => {
            let nanoseconds = bytes.try_get_i64().ok()?.checked_mul(1000)?;
            let (days, months) = (bytes.try_get_i32().ok()?, bytes.try_get_i32().ok()?);
            ScalarValue::IntervalMonthDayNano(Some(IntervalMonthDayNano::new(months, days, nanoseconds)))
        }
        _ => match item_type(wire) {
            Some(item) => binary_array(&item, bytes)?,
            None => text(bytes)?,
        },
    })
}

/// The count of dimensions, flags and the items' type; the length and lower bound; then each item.
fn binary_array(item: &Type, mut bytes: &[u8]) -> Option<ScalarValue> {
    let count = match (bytes.try_get_i32().ok()?, bytes.try_get_u64().ok()?) {
        (0, _) => 0,
        (1, _) => (bytes.try_get_u32().ok()?, bytes.try_get_i32().ok()?).0,
        _ => return None,
    };
    let items = (0..count).map(|_| match usize::try_from(bytes.try_get_i32().ok()?) {
        Ok(length) => from_binary(item, bytes.split_off(..length)?),
        Err(_) => null(item).ok(),
    });
    list(item, items)
}

fn list(item: &Type, items: impl Iterator<Item = Option<ScalarValue>>) -> Option<ScalarValue> {
    let (mut items, mut kind) = (items.collect::<Option<Vec<_>>>()?, held_as(item)?);
    if *item == Type::NUMERIC {
        // The finest scale among them rounds none.
        let scales =
            items.iter().map(|item| if let ScalarValue::Decimal128(.., scale) = item { *scale } else { 0 });
        kind = DataType::Decimal128(38, scales.max().unwrap_or(0));
        items = items.iter().map(|item| item.cast_to(&kind).ok()).collect::<Option<_>>()?;
    }
    Some(ScalarValue::List(ScalarValue::new_list_nullable(&items, &kind)))
}

/// A decimal with the scale that the text has, so that nothing is rounded.
fn decimal(text: &str) -> Option<ScalarValue> {
    // With an exponent, a whole number is a decimal too.
    let number =
        if text.contains(['e', 'E']) { number_value(text) } else { number_value(&format!("{text}e0")) };
    number.ok().filter(|number| matches!(number, ScalarValue::Decimal128(..)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_decimal_keeps_every_digit_or_is_refused() {
        assert_eq!(decimal("-0012.50"), Some(ScalarValue::Decimal128(Some(-1250), 4, 2)));
        assert_eq!(decimal("1.5E+3"), Some(ScalarValue::Decimal128(Some(1500), 4, 0)));
        assert_eq!(decimal("120"), Some(ScalarValue::Decimal128(Some(120), 3, 0)));
        assert_eq!(decimal("0"), Some(ScalarValue::Decimal128(Some(0), 1, 0)));
        assert_eq!(decimal("1e-5"), Some(ScalarValue::Decimal128(Some(1), 5, 5)));
        for text in ["", "NaN", "1e38", "1e-39", "1.2.3", "1e99999"] {
            assert_eq!(decimal(text), None, "{text}");
        }
    }

    #[test]
    fn binary_values_that_are_cut_short_are_refused() {
        let words: [i32; 7] = [1, 0, 23, 1, 1, 4, 7];
        let array: Vec<u8> = words.iter().flat_map(|word| word.to_be_bytes()).collect();
        assert_eq!(from_binary(&Type::INT4_ARRAY, &array), list(&Type::INT4, [Some(7.into())].into_iter()));
        for (wire, bytes) in
            [(Type::INT4_ARRAY, &array[..]), (Type::INTERVAL, &[0; 16]), (Type::INT8, &[0; 8])]
        {
            for length in 0..bytes.len() {
                assert_eq!(from_binary(&wire, &bytes[..length]), None, "{length} bytes of {wire}");
            }
        }
    }
}
