//! The results of a kernel, gathered into a column.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, BinaryArray, BooleanArray, ListArray, PrimitiveArray, StringArray, make_array,
    new_empty_array,
};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::*;
use datafusion::common::ScalarValue;
use itertools::Itertools;

use crate::meaning::numbers::Decimal;
use crate::meaning::refuse;
use crate::meaning::time::Interval;
use crate::meaning::types::Type;
use crate::{Error, Result};

/// What a kernel gives for a row. Making a column of them checks that each fits the column's type.
pub(in crate::meaning) trait Value: Default + 'static {
    fn column(values: Vec<Self>, nulls: Option<NullBuffer>, kind: &Type) -> Result<ArrayRef>;

    #[inline]
    fn heap_bytes(&self) -> usize {
        0
    }
}

fn primitives<T: ArrowPrimitiveType, V>(
    values: Vec<V>,
    nulls: Option<NullBuffer>,
    kind: &Type,
    fit: impl FnMut(V) -> Result<T::Native>,
) -> Result<ArrayRef> {
    let values: Vec<_> = values.into_iter().map(fit).try_collect()?;
    Ok(Arc::new(PrimitiveArray::<T>::new(values.into(), nulls).with_data_type(kind.data.clone())))
}

pub(in crate::meaning) fn overflow(kind: &Type) -> Error {
    Error::invalid(format!(
        "overflow: a value does not fit {kind}. Cast to a wider type, such as DECIMAL(38, 0)"
    ))
}

impl Value for i64 {
    fn column(values: Vec<Self>, nulls: Option<NullBuffer>, kind: &Type) -> Result<ArrayRef> {
        fn fit<N: TryFrom<i64>>(kind: &Type) -> impl Fn(i64) -> Result<N> {
            move |value| value.try_into().map_err(|_| overflow(kind))
        }
        match kind.data {
            DataType::Int16 => primitives::<Int16Type, _>(values, nulls, kind, fit(kind)),
            DataType::Int32 => primitives::<Int32Type, _>(values, nulls, kind, fit(kind)),
            DataType::Date32 => primitives::<Date32Type, _>(values, nulls, kind, fit(kind)),
            DataType::Float64 => primitives::<Float64Type, _>(values, nulls, kind, |value| Ok(value as f64)),
            // Timestamps and times are 64-bit integers too.
            _ => {
                let integers = PrimitiveArray::<Int64Type>::new(values.into(), nulls).into_data();
                Ok(make_array(integers.into_builder().data_type(kind.data.clone()).build()?))
            }
        }
    }
}

impl Value for f64 {
    fn column(values: Vec<Self>, nulls: Option<NullBuffer>, kind: &Type) -> Result<ArrayRef> {
        if kind.data == DataType::Float64 {
            return Ok(Arc::new(PrimitiveArray::<Float64Type>::new(values.into(), nulls)));
        }
        primitives::<Float32Type, _>(values, nulls, kind, |value| match value as f32 {
            real if real.is_infinite() == value.is_infinite() && (real == 0.0) == (value == 0.0) => Ok(real),
            _ => refuse!("{value:e} is out of range for REAL: use DOUBLE PRECISION"),
        })
    }
}

impl Value for Decimal {
    fn column(values: Vec<Self>, nulls: Option<NullBuffer>, kind: &Type) -> Result<ArrayRef> {
        match kind.data {
            DataType::Decimal128(..) => primitives::<Decimal128Type, _>(values, nulls, kind, |value| {
                Ok(value.units_in(kind)?.as_i128())
            }),
            DataType::Decimal256(..) => {
                primitives::<Decimal256Type, _>(values, nulls, kind, |value| value.units_in(kind))
            }
            DataType::Float32 | DataType::Float64 => {
                f64::column(values.into_iter().map(Decimal::to_float).collect(), nulls, kind)
            }
            _ => {
                let integers =
                    values.into_iter().map(|value| value.to_integer().ok_or_else(|| overflow(kind)));
                i64::column(integers.try_collect()?, nulls, kind)
            }
        }
    }
}

impl Value for Interval {
    fn column(values: Vec<Self>, nulls: Option<NullBuffer>, kind: &Type) -> Result<ArrayRef> {
        primitives::<IntervalMonthDayNanoType, _>(values, nulls, kind, Interval::stored)
    }
}

impl Value for bool {
    fn column(values: Vec<Self>, nulls: Option<NullBuffer>, _: &Type) -> Result<ArrayRef> {
        Ok(Arc::new(BooleanArray::new(values.into(), nulls)))
    }
}

impl Value for String {
    fn column(values: Vec<Self>, nulls: Option<NullBuffer>, _: &Type) -> Result<ArrayRef> {
        let (offsets, bytes, _) = StringArray::from_iter_values(values).into_parts();
        Ok(Arc::new(StringArray::try_new(offsets, bytes, nulls)?))
    }

    fn heap_bytes(&self) -> usize {
        self.len()
    }
}

/// Bytes, as opposed to an array of small integers.
#[derive(Default)]
pub(in crate::meaning) struct Bytes(pub Vec<u8>);

impl Value for Bytes {
    fn column(values: Vec<Self>, nulls: Option<NullBuffer>, _: &Type) -> Result<ArrayRef> {
        let (offsets, bytes, _) =
            BinaryArray::from_iter_values(values.iter().map(|value| &value.0)).into_parts();
        Ok(Arc::new(BinaryArray::try_new(offsets, bytes, nulls)?))
    }

    fn heap_bytes(&self) -> usize {
        self.0.len()
    }
}

/// A value of any type. It is slow, and meant for the items of arrays.
#[derive(Default)]
pub(in crate::meaning) struct Any(pub Option<ScalarValue>);

impl Value for Any {
    fn column(values: Vec<Self>, _: Option<NullBuffer>, kind: &Type) -> Result<ArrayRef> {
        if values.is_empty() {
            return Ok(new_empty_array(&kind.data));
        }
        let null = ScalarValue::try_new_null(&kind.data)?;
        Ok(ScalarValue::iter_to_array(
            values.into_iter().map(|value| value.0.unwrap_or_else(|| null.clone())),
        )?)
    }

    fn heap_bytes(&self) -> usize {
        self.0.as_ref().map_or(0, |value| value.size() - size_of::<ScalarValue>())
    }
}

impl<T: Value> Value for Option<T> {
    fn column(values: Vec<Self>, _: Option<NullBuffer>, kind: &Type) -> Result<ArrayRef> {
        let nulls: NullBuffer = values.iter().map(Option::is_some).collect();
        let nulls = Some(nulls).filter(|nulls| nulls.null_count() > 0);
        T::column(values.into_iter().map(Option::unwrap_or_default).collect(), nulls, kind)
    }

    #[inline]
    fn heap_bytes(&self) -> usize {
        self.as_ref().map_or(0, T::heap_bytes)
    }
}

impl<T: Value> Value for Vec<T> {
    fn column(values: Vec<Self>, nulls: Option<NullBuffer>, kind: &Type) -> Result<ArrayRef> {
        let item = kind.item().ok_or_else(|| Error::internal(format!("{kind} is not an array")))?;
        let offsets = OffsetBuffer::from_lengths(values.iter().map(Vec::len));
        let items = T::column(values.into_iter().flatten().collect(), None, &item)?;
        Ok(Arc::new(ListArray::try_new(
            Field::new_list_field(item.data, true).into(),
            offsets,
            items,
            nulls,
        )?))
    }

    fn heap_bytes(&self) -> usize {
        self.iter().map(|item| size_of::<T>() + item.heap_bytes()).sum()
    }
}
