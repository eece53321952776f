//! From a widened sum and its count to the result, or to an overflow error.

use std::sync::Arc;

use arrow::array::{ArrayRef, NullBufferBuilder, PrimitiveArray};
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Decimal32Type, Decimal64Type, Decimal128Type, Decimal256Type, DecimalType,
    Int64Type, UInt64Type, i256,
};
use datafusion::common::{DataFusionError, Result, exec_datafusion_err, internal_err};

use crate::meaning::{Decimal, Type};

/// The types of one call of `sum` or `avg`.
#[derive(Debug)]
pub(super) struct Finish {
    pub input: DataType,
    /// The type of the sum in the state.
    pub wide: DataType,
    /// The scale of `input` and of `wide`.
    pub scale: i8,
    pub result: DataType,
    pub averages: bool,
}

impl Finish {
    /// One result for each `(sum, count)`: NULL where the count is 0.
    pub fn results(&self, totals: impl ExactSizeIterator<Item = (i256, i64)>) -> Result<ArrayRef> {
        fn narrow<N: TryFrom<i128>>(value: i256) -> Option<N> {
            value.to_i128()?.try_into().ok()
        }
        match self.result {
            _ if self.averages => self.array::<Decimal256Type>(totals, |sum, count| {
                let mean = Decimal::new(sum, self.scale.into()).divided_by(count.into());
                mean.and_then(|mean| mean.units_in(&Type::NUMERIC)).ok()
            }),
            DataType::Int64 => self.array::<Int64Type>(totals, |sum, _| narrow(sum)),
            DataType::UInt64 => self.array::<UInt64Type>(totals, |sum, _| narrow(sum)),
            DataType::Decimal32(p, _) => self.decimals::<Decimal32Type>(totals, p, narrow),
            DataType::Decimal64(p, _) => self.decimals::<Decimal64Type>(totals, p, narrow),
            DataType::Decimal128(p, _) => self.decimals::<Decimal128Type>(totals, p, narrow),
            DataType::Decimal256(p, _) => self.decimals::<Decimal256Type>(totals, p, Some),
            _ => internal_err!("a sum of {} cannot give {}", self.input, self.result),
        }
    }

    pub fn overflow(&self) -> DataFusionError {
        let function = if self.averages { "avg" } else { "sum" };
        let (result, remedy) = match self.result {
            DataType::Decimal32(p, s)
            | DataType::Decimal64(p, s)
            | DataType::Decimal128(p, s)
            | DataType::Decimal256(p, s) => (format!("DECIMAL({p}, {s})"), "a wider DECIMAL or to DOUBLE"),
            _ => ("64 bits".into(), "DECIMAL(38, 0)"),
        };
        exec_datafusion_err!(
            "overflow in {function}: the result does not fit {result}. Cast the argument to {remedy}"
        )
    }

    fn decimals<T: DecimalType>(
        &self,
        totals: impl ExactSizeIterator<Item = (i256, i64)>,
        precision: u8,
        narrow: impl Fn(i256) -> Option<T::Native>,
    ) -> Result<ArrayRef> {
        self.array::<T>(totals, |sum, _| {
            narrow(sum).filter(|sum| T::is_valid_decimal_precision(*sum, precision))
        })
    }

    fn array<T: ArrowPrimitiveType>(
        &self,
        totals: impl ExactSizeIterator<Item = (i256, i64)>,
        result: impl Fn(i256, i64) -> Option<T::Native>,
    ) -> Result<ArrayRef> {
        let (mut results, mut valid) =
            (Vec::with_capacity(totals.len()), NullBufferBuilder::new(totals.len()));
        for (sum, count) in totals {
            valid.append(count != 0);
            results.push(match count {
                0 => T::Native::default(),
                _ => result(sum, count).ok_or_else(|| self.overflow())?,
            });
        }
        let results = PrimitiveArray::<T>::new(results.into(), valid.finish());
        Ok(Arc::new(results.with_data_type(self.result.clone())))
    }
}
