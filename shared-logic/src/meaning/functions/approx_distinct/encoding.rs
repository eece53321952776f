//! The bytes that stand for a value in a sketch.
//!
//! They depend on the value alone, not on its Arrow layout: all kinds of string agree, and so do all
//! widths of integer. Stored sketches rest on this encoding, so changing it needs a new state layout.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, PrimitiveArray};
use arrow::compute::cast;
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Decimal256Type, Float64Type, Int64Type, IntervalMonthDayNanoType,
    IntervalUnit, UInt64Type,
};
use datafusion::common::{Result, not_impl_err};
use datasketches::hll::Coupon;
use itertools::Itertools;

/// Appends the bytes of one row, which is not NULL.
type Encoder = Box<dyn Fn(usize, &mut Vec<u8>)>;

/// Feeds a hasher these bytes and no others. What `Hash` adds for a slice may change with the compiler.
struct Bytes<'a>(&'a [u8]);

impl Hash for Bytes<'_> {
    #[inline(always)]
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write(self.0);
    }
}

/// The hashed value of each of `rows`, none of which is NULL.
pub(super) fn coupons(array: &ArrayRef, rows: impl Iterator<Item = usize>) -> Result<Vec<Coupon>> {
    // With a known length, most of the hash function folds away.
    if let Some(ids) = array.as_primitive_opt::<Int64Type>() {
        return Ok(rows.map(|row| Coupon::from_value(Bytes(&ids.value(row).to_le_bytes()))).collect());
    }
    let (encode, mut bytes) = (encoder(array)?, Vec::new());
    let hash = |row| {
        bytes.clear();
        encode(row, &mut bytes);
        Coupon::from_value(Bytes(&bytes))
    };
    Ok(rows.map(hash).collect())
}

fn encoder(array: &ArrayRef) -> Result<Encoder> {
    macro_rules! bytes {
        ($array:expr) => {{
            let array = $array.clone();
            Box::new(move |row, out| out.extend_from_slice(array.value(row).as_ref()))
        }};
    }
    Ok(match array.data_type() {
        DataType::Null => Box::new(|_, _| {}),
        DataType::Utf8 => bytes!(array.as_string::<i32>()),
        DataType::LargeUtf8 => bytes!(array.as_string::<i64>()),
        DataType::Utf8View => bytes!(array.as_string_view()),
        DataType::Binary => bytes!(array.as_binary::<i32>()),
        DataType::LargeBinary => bytes!(array.as_binary::<i64>()),
        DataType::BinaryView => bytes!(array.as_binary_view()),
        DataType::FixedSizeBinary(_) => bytes!(array.as_fixed_size_binary()),
        DataType::UInt64 => fixed::<UInt64Type, 8>(array, &DataType::UInt64, u64::to_le_bytes)?,
        DataType::Float16 | DataType::Float32 | DataType::Float64 => {
            // Adding zero turns -0 into 0, and all NaNs are one value.
            let canonical = |value: f64| if value.is_nan() { u64::MAX } else { (value + 0.0).to_bits() };
            fixed::<Float64Type, 8>(array, &DataType::Float64, move |value| canonical(value).to_le_bytes())?
        }
        DataType::Decimal32(_, scale)
        | DataType::Decimal64(_, scale)
        | DataType::Decimal128(_, scale)
        | DataType::Decimal256(_, scale) => {
            fixed::<Decimal256Type, 32>(array, &DataType::Decimal256(76, *scale), |value| {
                value.to_le_bytes()
            })?
        }
        DataType::Interval(_) => fixed::<IntervalMonthDayNanoType, 16>(
            array,
            &DataType::Interval(IntervalUnit::MonthDayNano),
            |value| {
                let (months, days, nanoseconds) =
                    (value.months as u32, value.days as u32, value.nanoseconds as u64);
                (u128::from(months) << 96 | u128::from(days) << 64 | u128::from(nanoseconds)).to_le_bytes()
            },
        )?,
        kind if kind.is_integer() || kind.is_temporal() || *kind == DataType::Boolean => {
            fixed::<Int64Type, 8>(array, &DataType::Int64, i64::to_le_bytes)?
        }
        DataType::Dictionary(_, values) => encoder(&cast(array, values)?)?,
        DataType::RunEndEncoded(_, values) => encoder(&cast(array, values.data_type())?)?,
        DataType::List(item)
        | DataType::LargeList(item)
        | DataType::ListView(item)
        | DataType::LargeListView(item)
        | DataType::FixedSizeList(item, _) => {
            let lists = cast(array, &DataType::LargeList(item.clone()))?;
            let lists = lists.as_list::<i64>();
            sequences(lists.values(), lists.offsets().iter().map(|offset| *offset as usize).collect())?
        }
        DataType::Map(..) => {
            let maps = array.as_map();
            let entries: ArrayRef = Arc::new(maps.entries().clone());
            sequences(&entries, maps.offsets().iter().map(|offset| *offset as usize).collect())?
        }
        DataType::Struct(_) => {
            let fields: Vec<_> = array.as_struct().columns().iter().map(member).try_collect()?;
            Box::new(move |row, out| fields.iter().for_each(|field| field(row, out)))
        }
        DataType::Union(fields, _) => {
            let unions = array.as_union().clone();
            let variants = fields.iter().map(|(id, _)| member(unions.child(id)).map(|encode| (id, encode)));
            let variants: BTreeMap<_, _> = variants.try_collect()?;
            Box::new(move |row, out| {
                let id = unions.type_id(row);
                out.extend(id.to_le_bytes());
                variants[&id](unions.value_offset(row), out);
            })
        }
        other => return not_impl_err!("approx_distinct cannot count values of type {other}"),
    })
}

fn fixed<T: ArrowPrimitiveType, const WIDTH: usize>(
    array: &ArrayRef,
    widest: &DataType,
    bytes: impl Fn(T::Native) -> [u8; WIDTH] + 'static,
) -> Result<Encoder> {
    let values: PrimitiveArray<T> = cast(array, widest)?.as_primitive().clone();
    Ok(Box::new(move |row, out| out.extend_from_slice(&bytes(values.value(row)))))
}

fn sequences(items: &ArrayRef, offsets: Vec<usize>) -> Result<Encoder> {
    let item = member(items)?;
    Ok(Box::new(move |row, out| (offsets[row]..offsets[row + 1]).for_each(|index| item(index, out))))
}

/// Encodes a part of a larger value. It may be NULL, and its length follows it, so that neighbours
/// cannot run together.
fn member(array: &ArrayRef) -> Result<Encoder> {
    let (encode, nulls) = (encoder(array)?, array.logical_nulls());
    Ok(Box::new(move |row, out| {
        let start = out.len();
        let length = if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
            u64::MAX
        } else {
            encode(row, out);
            (out.len() - start) as u64
        };
        out.extend(length.to_le_bytes());
    }))
}
