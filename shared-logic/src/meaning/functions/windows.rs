//! The functions of hopping windows and sessions.

use std::sync::Arc;

use arrow::array::{ListBuilder, TimestampMicrosecondBuilder};
use arrow::datatypes::{DataType, Field, FieldRef, IntervalMonthDayNano, IntervalUnit};
use arrow::temporal_conversions::MICROSECONDS_IN_DAY;
use datafusion::common::cast::{as_interval_mdn_array, as_timestamp_microsecond_array};
use datafusion::common::{Result, ScalarValue, exec_datafusion_err, exec_err, plan_err};
use datafusion::logical_expr::{
    ColumnarValue, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDFImpl, Signature, Volatility,
};
use itertools::izip;

use crate::catalog::timestamp_type;

/// The most windows that one event may fall in: a day, by the minute.
const MAX_WINDOWS: i64 = 1440;

/// `hop(ts, slide, size)`: the starts of the windows that hold `ts`, in order. A window starts at every
/// multiple of `slide` since the Unix epoch, and holds its start but not its end.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Hop(Signature);

impl Default for Hop {
    fn default() -> Self {
        Self(Signature::user_defined(Volatility::Immutable))
    }
}

impl ScalarUDFImpl for Hop {
    fn name(&self) -> &str {
        "hop"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn coerce_types(&self, arguments: &[DataType]) -> Result<Vec<DataType>> {
        time_and_intervals(arguments, 2, "hop(ts, INTERVAL '5 minutes', INTERVAL '1 hour')")
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::new_list(timestamp_type(), true))
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> Result<FieldRef> {
        // Checked while planning, so that a view is refused when it is created and not at its first event.
        if let (Some(slide), Some(size)) = (literal_interval(&args, 1), literal_interval(&args, 2)) {
            slide_and_size(slide, size)?;
        }
        Ok(Field::new(self.name(), self.return_type(&[])?, true).into())
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let columns = ColumnarValue::values_to_arrays(&args.args)?;
        let times = as_timestamp_microsecond_array(&columns[0])?;
        let (slides, sizes) = (as_interval_mdn_array(&columns[1])?, as_interval_mdn_array(&columns[2])?);

        let starts = TimestampMicrosecondBuilder::with_capacity(times.len()).with_data_type(timestamp_type());
        let mut lists = ListBuilder::with_capacity(starts, times.len());
        for row in izip!(times, slides, sizes) {
            let (Some(time), Some(slide), Some(size)) = row else {
                lists.append_null();
                continue;
            };
            let (slide, size) = slide_and_size(slide, size)?;
            let too_early = time
                .checked_sub(size)
                .ok_or_else(|| exec_datafusion_err!("hop: the time is out of range"))?;
            for window in too_early.div_euclid(slide) + 1..=time.div_euclid(slide) {
                lists.values().append_value(window * slide);
            }
            lists.append(true);
        }
        Ok(ColumnarValue::Array(Arc::new(lists.finish())))
    }
}

/// `session(ts, gap)`: marks a grouping by sessions. The planner replaces it, so it has no value.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Session(Signature);

impl Default for Session {
    fn default() -> Self {
        Self(Signature::user_defined(Volatility::Immutable))
    }
}

impl ScalarUDFImpl for Session {
    fn name(&self) -> &str {
        "session"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn coerce_types(&self, arguments: &[DataType]) -> Result<Vec<DataType>> {
        time_and_intervals(arguments, 1, "session(ts, INTERVAL '30 minutes')")
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(timestamp_type())
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> Result<ColumnarValue> {
        exec_err!(
            "session() belongs in GROUP BY, as a term of its own: select min(ts) and max(ts) for the bounds"
        )
    }
}

fn time_and_intervals(arguments: &[DataType], intervals: usize, example: &str) -> Result<Vec<DataType>> {
    use DataType::{Date32, Interval, Null, Timestamp};
    match arguments {
        [Timestamp(..) | Date32 | Null, rest @ ..]
            if rest.len() == intervals && rest.iter().all(|kind| matches!(kind, Interval(_) | Null)) =>
        {
            let intervals = std::iter::repeat_n(Interval(IntervalUnit::MonthDayNano), intervals);
            Ok([timestamp_type()].into_iter().chain(intervals).collect())
        }
        _ => plan_err!("the arguments do not fit: call it as in {example}"),
    }
}

fn literal_interval(args: &ReturnFieldArgs, index: usize) -> Option<IntervalMonthDayNano> {
    match args.scalar_arguments.get(index)? {
        Some(ScalarValue::IntervalMonthDayNano(interval)) => *interval,
        _ => None,
    }
}

fn slide_and_size(slide: IntervalMonthDayNano, size: IntervalMonthDayNano) -> Result<(i64, i64)> {
    let (slide, size) = (microseconds(slide)?, microseconds(size)?);
    if (size - 1) / slide >= MAX_WINDOWS {
        return plan_err!(
            "hop would put each event in over {MAX_WINDOWS} windows: use a longer slide or a shorter size"
        );
    }
    Ok((slide, size))
}

/// The length of an interval, where a day is 24 hours.
fn microseconds(interval: IntervalMonthDayNano) -> Result<i64> {
    if interval.months != 0 {
        return plan_err!("hop cannot take months or years, whose length varies: give the interval in days");
    }
    let days = i64::from(interval.days).checked_mul(MICROSECONDS_IN_DAY);
    match days.and_then(|days| days.checked_add(interval.nanoseconds / 1000)) {
        Some(length) if length > 0 && interval.nanoseconds % 1000 == 0 => Ok(length),
        _ => plan_err!("the slide and size of hop must be positive, in whole microseconds"),
    }
}
