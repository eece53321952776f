//! A bound on the functions whose result can be far larger than their arguments.
//!
//! DataFusion counts the memory of sorts, joins and aggregates, but not that of a function's result, and
//! an allocation that fails ends the process. So the size is worked out before the call.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Float64Array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, FieldRef, Float64Type, IntervalMonthDayNanoType, TimeUnit};
use datafusion::common::Result;
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::logical_expr::{
    ColumnarValue, Documentation, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
};

use crate::{Error, ErrorKind};

/// What one call may make: of one value, and of the values of a batch of rows.
const VALUE_MIB: f64 = 16.0;
const BATCH_MIB: f64 = 256.0;
const MIB: f64 = 1024.0 * 1024.0;
const DAY_SECONDS: f64 = 86_400.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Growth {
    Repeat,
    Pad,
    Replace,
    ArrayRepeat,
    ArrayResize,
    Series,
}

/// Puts the bound on the functions of a session.
pub fn bound_results(state: &mut SessionState) -> crate::Result<()> {
    for (name, growth) in [
        ("repeat", Growth::Repeat),
        ("lpad", Growth::Pad),
        ("rpad", Growth::Pad),
        ("replace", Growth::Replace),
        ("array_repeat", Growth::ArrayRepeat),
        ("array_resize", Growth::ArrayResize),
        ("range", Growth::Series),
        ("generate_series", Growth::Series),
    ] {
        let function = state.udf(name)?;
        state.register_udf(Arc::new(Bounded { function, growth }.into()))?;
    }
    Ok(())
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Bounded {
    function: Arc<ScalarUDF>,
    growth: Growth,
}

impl ScalarUDFImpl for Bounded {
    fn name(&self) -> &str {
        self.function.name()
    }

    fn aliases(&self) -> &[String] {
        self.function.aliases()
    }

    fn signature(&self) -> &Signature {
        self.function.signature()
    }

    fn coerce_types(&self, arguments: &[DataType]) -> Result<Vec<DataType>> {
        self.function.coerce_types(arguments)
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        self.function.return_type(arguments)
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> Result<FieldRef> {
        self.function.return_field_from_args(args)
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let sizes = self.growth.sizes(&args.args, args.number_rows)?;
        let (largest, all) =
            sizes.iter().fold((0.0_f64, 0.0), |(most, all), size| (most.max(*size), all + size));
        if largest > VALUE_MIB * MIB || all > BATCH_MIB * MIB {
            let message = format!(
                "{}() would make {:.0} MiB, and a function may make {VALUE_MIB} MiB for one row and \
                 {BATCH_MIB} MiB for a batch of rows: ask for less",
                self.name(),
                (all / MIB).ceil()
            );
            return Err(Error::new(ErrorKind::TooLarge, message).into());
        }
        self.function.inner().invoke_with_args(args)
    }

    fn documentation(&self) -> Option<&Documentation> {
        self.function.documentation()
    }
}

impl Growth {
    /// About how many bytes the call makes for each row.
    fn sizes(self, arguments: &[ColumnarValue], rows: usize) -> Result<Vec<f64>> {
        let arguments = arguments.iter().map(|argument| argument.to_array(1)).collect::<Result<Vec<_>>>()?;
        let rows = if arguments.iter().any(|argument| argument.is_empty()) { 0 } else { rows.max(1) };
        let each = |size: &dyn Fn(usize) -> Option<f64>| -> Result<Vec<f64>> {
            Ok((0..rows).map(|row| size(row).unwrap_or(0.0).max(0.0)).collect())
        };
        match (self, &arguments[..]) {
            (Self::Repeat, [text, count]) => {
                let count = numbers(count)?;
                each(&|row| Some(text_at(text, row)?.len() as f64 * number_at(&count, row)?))
            }
            (Self::Pad, [_, length, ..]) => {
                let length = numbers(length)?;
                each(&|row| number_at(&length, row))
            }
            (Self::Replace, [text, from, to]) => each(&|row| {
                let (from, to) = (text_at(from, row).filter(|from| !from.is_empty())?, text_at(to, row)?);
                let gain = to.len().checked_sub(from.len()).filter(|gain| *gain > 0)?;
                Some(text_at(text, row)?.matches(from).count() as f64 * gain as f64)
            }),
            (Self::ArrayRepeat, [element, count]) => {
                let (width, count) = (width(element)?, numbers(count)?);
                each(&|row| Some(width * number_at(&count, row)?))
            }
            (Self::ArrayResize, [_, count, filler @ ..]) => {
                let (width, count) = (filler.first().map_or(Ok(8.0), width)?, numbers(count)?);
                each(&|row| Some(width * number_at(&count, row)?))
            }
            (Self::Series, [stop]) => {
                let stop = numbers(stop)?;
                each(&|row| Some(8.0 * number_at(&stop, row)?))
            }
            (Self::Series, [start, stop, step @ ..]) => {
                let (start, stop) = (numbers(start)?, numbers(stop)?);
                let step = step.first().map(numbers).transpose()?;
                each(&|row| {
                    // The function itself refuses a step of zero.
                    let step = step.as_ref().map_or(Some(1.0), |step| number_at(step, row));
                    let step = step.filter(|step| *step != 0.0)?;
                    Some(8.0 * (number_at(&stop, row)? - number_at(&start, row)?) / step)
                })
            }
            _ => Ok(Vec::new()),
        }
    }
}

/// A constant is an array of one value, which stands for every row.
fn index(values: &dyn Array, row: usize) -> Option<usize> {
    Some(row.min(values.len() - 1)).filter(|&index| values.is_valid(index))
}

fn number_at(numbers: &Float64Array, row: usize) -> Option<f64> {
    index(numbers, row).map(|index| numbers.value(index))
}

fn text_at(texts: &ArrayRef, row: usize) -> Option<&str> {
    let index = index(texts, row)?;
    match texts.data_type() {
        DataType::Utf8 => Some(texts.as_string::<i32>().value(index)),
        DataType::LargeUtf8 => Some(texts.as_string::<i64>().value(index)),
        DataType::Utf8View => Some(texts.as_string_view().value(index)),
        _ => None,
    }
}

/// Integers as they are, and dates, times and intervals in seconds.
fn numbers(values: &ArrayRef) -> Result<Float64Array> {
    if let Some(intervals) = values.as_primitive_opt::<IntervalMonthDayNanoType>() {
        return Ok(intervals.unary(|interval| {
            let days = f64::from(interval.months) * 30.44 + f64::from(interval.days);
            days * DAY_SECONDS + interval.nanoseconds as f64 / 1e9
        }));
    }
    let unit = match values.data_type() {
        DataType::Date32 => DAY_SECONDS,
        DataType::Date64 | DataType::Timestamp(TimeUnit::Millisecond, _) => 1e-3,
        DataType::Timestamp(TimeUnit::Microsecond, _) => 1e-6,
        DataType::Timestamp(TimeUnit::Nanosecond, _) => 1e-9,
        _ => 1.0,
    };
    let floats = cast(&cast(values, &DataType::Int64)?, &DataType::Float64)?;
    Ok(floats.as_primitive::<Float64Type>().unary(|number| number * unit))
}

/// The bytes of an average value, and no fewer than those of the index by which it is copied.
fn width(values: &ArrayRef) -> Result<f64> {
    Ok((values.to_data().get_slice_memory_size()? / values.len().max(1)).max(8) as f64)
}
