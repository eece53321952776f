//! The arguments of a kernel, read a row at a time.

use arrow::array::{Array, ArrayRef, AsArray, StringArray};
use arrow::datatypes::*;
use datafusion::common::ScalarValue;

use crate::Result;
use crate::meaning::numbers::Decimal;
use crate::meaning::time::Interval;
use crate::meaning::types::is_unconstrained;

pub(super) struct Column<'a> {
    array: &'a ArrayRef,
    values: Values<'a>,
    /// 0 for a constant.
    stride: usize,
}

enum Values<'a> {
    I16(&'a [i16]),
    I32(&'a [i32]),
    I64(&'a [i64]),
    F32(&'a [f32]),
    F64(&'a [f64]),
    Narrow(&'a [i128], i8),
    Wide(&'a [i256], i8),
    Unconstrained(&'a [i256]),
    Text(&'a StringArray),
    Other,
}

impl<'a> Column<'a> {
    pub fn new(array: &'a ArrayRef) -> Self {
        fn of<T: ArrowPrimitiveType>(array: &ArrayRef) -> &[T::Native] {
            array.as_primitive::<T>().values()
        }
        let values = match *array.data_type() {
            DataType::Int16 => Values::I16(of::<Int16Type>(array)),
            DataType::Int32 => Values::I32(of::<Int32Type>(array)),
            DataType::Date32 => Values::I32(of::<Date32Type>(array)),
            DataType::Int64 => Values::I64(of::<Int64Type>(array)),
            DataType::Time64(TimeUnit::Microsecond) => Values::I64(of::<Time64MicrosecondType>(array)),
            DataType::Timestamp(TimeUnit::Microsecond, _) => {
                Values::I64(of::<TimestampMicrosecondType>(array))
            }
            DataType::Float32 => Values::F32(of::<Float32Type>(array)),
            DataType::Float64 => Values::F64(of::<Float64Type>(array)),
            ref wide if is_unconstrained(wide) => Values::Unconstrained(of::<Decimal256Type>(array)),
            DataType::Decimal128(_, scale) => Values::Narrow(of::<Decimal128Type>(array), scale),
            DataType::Decimal256(_, scale) => Values::Wide(of::<Decimal256Type>(array), scale),
            DataType::Utf8 => Values::Text(array.as_string()),
            _ => Values::Other,
        };
        Self { array, values, stride: usize::from(array.len() > 1) }
    }

    #[cold]
    fn misread(&self, kind: &str) -> ! {
        unreachable!("a kernel read {} as {kind}", self.array.data_type())
    }
}

/// The arguments of a kernel in one row. Each is read as the type that the kernel was made for.
#[derive(Clone, Copy)]
pub(in crate::meaning) struct Row<'a> {
    columns: &'a [Column<'a>],
    row: usize,
}

impl<'a> Row<'a> {
    #[inline]
    pub(super) fn new(columns: &'a [Column<'a>], row: usize) -> Self {
        Self { columns, row }
    }

    #[inline(always)]
    fn at(self, arg: usize) -> (&'a Column<'a>, usize) {
        let column = &self.columns[arg];
        (column, self.row * column.stride)
    }

    #[inline]
    pub fn len(self) -> usize {
        self.columns.len()
    }

    pub fn is_null(self, arg: usize) -> bool {
        let (column, row) = self.at(arg);
        column.array.is_null(row)
    }

    /// An integer, the days of a date, or the microseconds of a time.
    #[inline(always)]
    pub fn int(self, arg: usize) -> i64 {
        let (column, row) = self.at(arg);
        match column.values {
            Values::I64(values) => values[row],
            Values::I32(values) => values[row].into(),
            Values::I16(values) => values[row].into(),
            _ => column.misread("an integer"),
        }
    }

    /// Any number.
    #[inline]
    pub fn float(self, arg: usize) -> f64 {
        let (column, row) = self.at(arg);
        match column.values {
            Values::F64(values) => values[row],
            Values::F32(values) => values[row].into(),
            Values::I16(_) | Values::I32(_) | Values::I64(_) => self.int(arg) as f64,
            _ => self.decimal(arg).to_float(),
        }
    }

    pub fn is_exact(self, arg: usize) -> bool {
        !self.columns[arg].array.data_type().is_floating()
    }

    /// A decimal or an integer.
    #[inline]
    pub fn decimal(self, arg: usize) -> Decimal {
        let (column, row) = self.at(arg);
        match column.values {
            Values::Narrow(units, scale) => Decimal::new(i256::from_i128(units[row]), scale.into()),
            Values::Wide(units, scale) => Decimal::new(units[row], scale.into()),
            Values::Unconstrained(units) => Decimal::new(units[row], 38).trimmed(),
            _ => self.int(arg).into(),
        }
    }

    #[inline(always)]
    pub fn text(self, arg: usize) -> &'a str {
        let (column, row) = self.at(arg);
        match column.values {
            Values::Text(texts) => texts.value(row),
            _ => column.misread("text"),
        }
    }

    pub fn text_or_null(self, arg: usize) -> Option<&'a str> {
        (!self.is_null(arg)).then(|| self.text(arg))
    }

    pub fn boolean(self, arg: usize) -> bool {
        let (column, row) = self.at(arg);
        column.array.as_boolean().value(row)
    }

    pub fn interval(self, arg: usize) -> Interval {
        let (column, row) = self.at(arg);
        column.array.as_primitive::<IntervalMonthDayNanoType>().value(row).into()
    }

    pub fn items(self, arg: usize) -> ArrayRef {
        let (column, row) = self.at(arg);
        column.array.as_list::<i32>().value(row)
    }

    pub fn scalar(self, arg: usize) -> Result<ScalarValue> {
        let (column, row) = self.at(arg);
        Ok(ScalarValue::try_from_array(column.array, row)?)
    }
}
