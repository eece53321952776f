//! `sum` and `avg` that are right or fail.
//!
//! Integers are summed in 128 bits and decimals in 256, beside a count. Only the final value must fit
//! the result type, so the order of merging cannot matter. Both state columns are additive and signed:
//! merging a negated state takes its rows out again. Other types go to DataFusion's functions.
//!
//! DataFusion's shortcuts (`sum(x + c)` as `sum(x) + c * count(x)`, sums from statistics) are not
//! forwarded, because they compute in the narrow type.

mod accumulators;
mod finish;

use std::sync::Arc;

use arrow::datatypes::{
    DECIMAL128_MAX_PRECISION, DECIMAL256_MAX_PRECISION, DataType, Decimal32Type, Decimal64Type,
    Decimal128Type, Decimal256Type, Field, FieldRef, Int64Type, UInt64Type,
};
use datafusion::common::Result;
use datafusion::common::types::{NativeType, logical_float64, logical_int64, logical_uint64};
use datafusion::common::utils::take_function_args;
use datafusion::functions_aggregate::average::avg_udaf;
use datafusion::functions_aggregate::sum::sum_udaf;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::utils::{AggregateOrderSensitivity, format_state_name};
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, Coercion, Documentation, GroupsAccumulator, ReversedUDAF,
    Signature, TypeSignature, TypeSignatureClass, Volatility,
};
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;

use self::accumulators::{DistinctSum, GroupSums, Sum};
use self::finish::Finish;
use crate::meaning::Type;

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Exact {
    /// DataFusion's function of the same name.
    builtin: Arc<AggregateUDF>,
    signature: Signature,
    averages: bool,
}

impl Exact {
    pub fn sum() -> Self {
        let builtin = sum_udaf();
        Self { signature: builtin.signature().clone(), builtin, averages: false }
    }

    /// Unlike DataFusion's, it does not turn integers into floats before it adds them.
    pub fn avg() -> Self {
        use TypeSignatureClass::{Decimal, Duration, Float, Integer, Native};
        let coercions = [
            Coercion::new_implicit(Native(logical_float64()), vec![Float], NativeType::Float64),
            Coercion::new_exact(Native(logical_uint64())),
            Coercion::new_implicit(Native(logical_int64()), vec![Integer], NativeType::Int64),
            Coercion::new_exact(Decimal),
            Coercion::new_exact(Duration),
        ];
        let choices = coercions.map(|coercion| TypeSignature::Coercible(vec![coercion]));
        let signature = Signature::one_of(choices.into(), Volatility::Immutable);
        Self { builtin: avg_udaf(), signature, averages: true }
    }

    /// `None` for the types that are left to DataFusion.
    fn finish(&self, inputs: &[FieldRef], result: &DataType) -> Option<Finish> {
        let input = inputs.first()?.data_type();
        let (wide, scale) = match *input {
            DataType::Int64 | DataType::UInt64 => (DataType::Decimal128(DECIMAL128_MAX_PRECISION, 0), 0),
            DataType::Decimal32(_, scale)
            | DataType::Decimal64(_, scale)
            | DataType::Decimal128(_, scale)
            | DataType::Decimal256(_, scale) => {
                (DataType::Decimal256(DECIMAL256_MAX_PRECISION, scale), scale)
            }
            _ => return None,
        };
        Some(Finish { input: input.clone(), wide, scale, result: result.clone(), averages: self.averages })
    }

    fn exact_accumulator(&self, args: &AccumulatorArgs) -> Option<Box<dyn Accumulator>> {
        let finish = self.finish(args.expr_fields, args.return_type())?;
        Some(if args.is_distinct { for_input!(DistinctSum, finish) } else { for_input!(Sum, finish) })
    }
}

/// Boxes the accumulator for the input type of a [`Finish`].
macro_rules! for_input {
    ($accumulator:ident, $finish:ident) => {
        match $finish.input {
            DataType::Int64 => Box::new($accumulator::<Int64Type>::new($finish)),
            DataType::UInt64 => Box::new($accumulator::<UInt64Type>::new($finish)),
            DataType::Decimal32(..) => Box::new($accumulator::<Decimal32Type>::new($finish)),
            DataType::Decimal64(..) => Box::new($accumulator::<Decimal64Type>::new($finish)),
            DataType::Decimal128(..) => Box::new($accumulator::<Decimal128Type>::new($finish)),
            _ => Box::new($accumulator::<Decimal256Type>::new($finish)),
        }
    };
}
use for_input;

impl AggregateUDFImpl for Exact {
    fn name(&self) -> &str {
        self.builtin.name()
    }

    fn aliases(&self) -> &[String] {
        self.builtin.aliases()
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        match take_function_args(self.name(), arguments)? {
            [input] if self.averages && (input.is_integer() || input.is_decimal()) => Ok(Type::NUMERIC.data),
            _ => self.builtin.return_type(arguments),
        }
    }

    fn state_fields(&self, args: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        let field = |name, kind| Arc::new(Field::new(format_state_name(args.name, name), kind, true));
        match self.finish(args.input_fields, args.return_type()) {
            None => self.builtin.state_fields(args),
            Some(finish) if args.is_distinct => {
                Ok(vec![field("values", DataType::new_list(finish.input, true))])
            }
            Some(finish) => Ok(vec![field("sum", finish.wide), field("count", DataType::Int64)]),
        }
    }

    fn accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        self.exact_accumulator(&args).map_or_else(|| self.builtin.accumulator(args), Ok)
    }

    fn create_sliding_accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        self.exact_accumulator(&args).map_or_else(|| self.builtin.create_sliding_accumulator(args), Ok)
    }

    fn groups_accumulator_supported(&self, args: AccumulatorArgs) -> bool {
        match self.finish(args.expr_fields, args.return_type()) {
            Some(_) => !args.is_distinct,
            None => self.builtin.groups_accumulator_supported(args),
        }
    }

    fn create_groups_accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn GroupsAccumulator>> {
        match self.finish(args.expr_fields, args.return_type()) {
            Some(finish) => Ok(for_input!(GroupSums, finish)),
            None => self.builtin.create_groups_accumulator(args),
        }
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }

    fn reverse_expr(&self) -> ReversedUDAF {
        ReversedUDAF::Identical
    }

    fn documentation(&self) -> Option<&Documentation> {
        self.builtin.documentation()
    }
}

/// Whether this is a `sum` or an `avg` whose state is a widened sum and a count.
pub(super) fn is_widened(aggregate: &AggregateFunctionExpr) -> bool {
    let starts_with_sum =
        |state: Vec<FieldRef>| state.first().is_some_and(|sum| sum.data_type().is_decimal());
    aggregate.fun().inner().is::<Exact>() && aggregate.state_fields().is_ok_and(starts_with_sum)
}
