//! `sum` and `avg` of floats from which rows can be retracted.
//!
//! In floats, `1e20 + 1 - 1e20` is 0. So the sum is kept as an integer times a power of two, which loses nothing, and is
//! rounded once, at the finish. NaN and the infinities are counted beside it.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, BooleanArray, Float64Array, Int32Array, Int64Array,
};
use arrow::compute::kernels::numeric::neg;
use arrow::datatypes::{DataType, Float64Type, Int32Type, Int64Type};
use datafusion::error::Result;
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};
use itertools::Itertools;
use num_bigint::{BigInt, Sign};

pub(super) struct ExactFloats {
    is_mean: bool,
    sums: Vec<Sum>,
}

/// `digits * 2^exponent`.
#[derive(Clone, Default)]
struct Sum {
    digits: BigInt,
    exponent: i32,
    /// How many values there are in all, and how many push the sum to +∞ and to -∞. NaN does both.
    counts: [i64; 3],
}

impl Sum {
    fn of(value: f64) -> Self {
        if !value.is_finite() {
            let counts = [1, i64::from(value != f64::NEG_INFINITY), i64::from(value != f64::INFINITY)];
            return Self { counts, ..Self::default() };
        }
        let (biased, fraction) = ((value.to_bits() >> 52 & 0x7ff) as i32, value.to_bits() & ((1 << 52) - 1));
        let digits = (fraction | u64::from(biased > 0) << 52) as i64;
        let digits = BigInt::from(if value < 0.0 { -digits } else { digits });
        Self { digits, exponent: biased.max(1) - 1075, counts: [1, 0, 0] }
    }

    fn add(&mut self, other: Self) {
        self.counts.iter_mut().zip(other.counts).for_each(|(own, more)| *own += more);
        if self.digits.sign() == Sign::NoSign {
            (self.digits, self.exponent) = (other.digits, other.exponent);
        } else if other.digits.sign() != Sign::NoSign {
            let exponent = self.exponent.min(other.exponent);
            self.digits <<= self.exponent - exponent;
            self.digits += other.digits << (other.exponent - exponent);
            self.exponent = exponent;
        }
    }

    /// The nearest float.
    fn rounded(&self) -> f64 {
        match self.counts {
            [_, 0, 0] => {}
            [_, _, 0] => return f64::INFINITY,
            [_, 0, _] => return f64::NEG_INFINITY,
            _ => return f64::NAN,
        }
        // The leading 64 bits round as the whole does, if their last tells whether any bit follows.
        let dropped = self.digits.bits().saturating_sub(64);
        let is_inexact = self.digits.trailing_zeros().is_some_and(|zeros| zeros < dropped);
        let leading = (self.digits.magnitude() >> dropped).iter_u64_digits().next().unwrap_or(0);
        let exponent = self.exponent + dropped as i32;
        let size = (leading | u64::from(is_inexact)) as f64
            * 2_f64.powi(exponent / 2)
            * 2_f64.powi(exponent - exponent / 2);
        if self.digits.sign() == Sign::Minus { -size } else { size }
    }
}

impl ExactFloats {
    pub fn new(is_mean: bool) -> Self {
        Self { is_mean, sums: Vec::new() }
    }

    pub fn state_types() -> Vec<DataType> {
        vec![DataType::Binary, DataType::Int32, DataType::Int64, DataType::Int64, DataType::Int64]
    }

    pub fn negate(states: &[ArrayRef]) -> crate::Result<Vec<ArrayRef>> {
        let negated =
            |bytes: Option<&[u8]>| Some((-BigInt::from_signed_bytes_le(bytes?)).to_signed_bytes_le());
        let digits: BinaryArray = states[0].as_binary::<i32>().iter().map(negated).collect();
        let counts = states[2..].iter().map(|counts| Ok(neg(counts)?));
        [Ok(Arc::new(digits) as ArrayRef), Ok(states[1].clone())].into_iter().chain(counts).collect()
    }
}

impl GroupsAccumulator for ExactFloats {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        keep: Option<&BooleanArray>,
        total: usize,
    ) -> Result<()> {
        self.sums.resize(total, Sum::default());
        for (row, (value, &group)) in values[0].as_primitive::<Float64Type>().iter().zip(groups).enumerate() {
            if let Some(value) =
                value.filter(|_| keep.is_none_or(|keep| keep.is_valid(row) && keep.value(row)))
            {
                self.sums[group].add(Sum::of(value));
            }
        }
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], total: usize) -> Result<()> {
        self.sums.resize(total, Sum::default());
        let (digits, exponents) = (states[0].as_binary::<i32>(), states[1].as_primitive::<Int32Type>());
        let counts = [2, 3, 4].map(|column| states[column].as_primitive::<Int64Type>());
        for (row, &group) in groups.iter().enumerate() {
            self.sums[group].add(Sum {
                digits: BigInt::from_signed_bytes_le(digits.value(row)),
                exponent: exponents.value(row),
                counts: counts.map(|counts| counts.value(row)),
            });
        }
        Ok(())
    }

    fn state(&mut self, emit: EmitTo) -> Result<Vec<ArrayRef>> {
        let sums = emit.take_needed(&mut self.sums);
        let mut columns: Vec<ArrayRef> = vec![
            Arc::new(BinaryArray::from_iter_values(sums.iter().map(|sum| sum.digits.to_signed_bytes_le()))),
            Arc::new(Int32Array::from_iter_values(sums.iter().map(|sum| sum.exponent))),
        ];
        for count in 0..3 {
            columns.push(Arc::new(Int64Array::from_iter_values(sums.iter().map(|sum| sum.counts[count]))));
        }
        Ok(columns)
    }

    fn evaluate(&mut self, emit: EmitTo) -> Result<ArrayRef> {
        let finish = |sum: Sum| {
            let count = sum.counts[0];
            (count != 0).then(|| sum.rounded() / if self.is_mean { count as f64 } else { 1.0 })
        };
        Ok(Arc::new(emit.take_needed(&mut self.sums).into_iter().map(finish).collect::<Float64Array>()))
    }

    fn convert_to_state(&self, values: &[ArrayRef], keep: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        let (mut fresh, rows) = (Self::new(self.is_mean), values[0].len());
        fresh.update_batch(values, &(0..rows).collect_vec(), keep, rows)?;
        fresh.state(EmitTo::All)
    }

    fn size(&self) -> usize {
        const USUAL_DIGITS: usize = 32;
        self.sums.capacity() * (size_of::<Sum>() + USUAL_DIGITS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sum(values: &[f64]) -> f64 {
        let mut sum = Sum::default();
        values.iter().for_each(|&value| sum.add(Sum::of(value)));
        sum.rounded()
    }

    #[test]
    fn a_sum_is_rounded_once() {
        assert_eq!(sum(&[1e20, 1.0, -1e20]), 1.0);
        assert_eq!(sum(&[f64::MAX, f64::MAX, 5e-324, -f64::MAX, -f64::MAX]), 5e-324);
        assert_eq!(sum(&[1.0, f64::EPSILON / 2.0, 1e-200]), 1.0 + f64::EPSILON);
        assert_eq!(sum(&[-0.1, -0.2]), -0.1 - 0.2);
        assert_eq!(sum(&[f64::MAX, f64::MAX]), f64::INFINITY);
        assert!(sum(&[f64::INFINITY, 1.0, f64::NEG_INFINITY]).is_nan());
    }
}
