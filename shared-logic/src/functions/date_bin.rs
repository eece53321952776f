//! `date_bin` in microseconds, the unit of every stored time.
//!
//! DataFusion's counts in nanoseconds, which reach only from 1677 to 2262.

use std::sync::Arc;

use arrow::array::{AsArray, TimestampMicrosecondArray};
use arrow::datatypes::{DataType, Field, FieldRef, TimeUnit, TimestampMicrosecondType};
use arrow::temporal_conversions::MICROSECONDS_IN_DAY;
use chrono::{DateTime, Datelike, Months, Utc};
use datafusion::common::{Result, ScalarValue, exec_datafusion_err};
use datafusion::functions::datetime::date_bin;
use datafusion::logical_expr::sort_properties::{ExprProperties, SortProperties};
use datafusion::logical_expr::type_coercion::functions::fields_with_udf;
use datafusion::logical_expr::{
    ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct DateBin {
    builtin: Arc<ScalarUDF>,
    signature: Signature,
}

impl Default for DateBin {
    fn default() -> Self {
        Self { builtin: date_bin(), signature: Signature::user_defined(Volatility::Immutable) }
    }
}

impl ScalarUDFImpl for DateBin {
    fn name(&self) -> &str {
        self.builtin.name()
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, arguments: &[DataType]) -> Result<Vec<DataType>> {
        let fields: Vec<FieldRef> =
            arguments.iter().map(|kind| Field::new("", kind.clone(), true).into()).collect();
        let coerced = fields_with_udf(&fields, self.builtin.as_ref())?;
        let mut types: Vec<DataType> = coerced.iter().map(|field| field.data_type().clone()).collect();
        if let Some(DataType::Timestamp(unit, _)) = types.get_mut(1)
            && !matches!(arguments[1], DataType::Timestamp(TimeUnit::Nanosecond, _))
        {
            *unit = TimeUnit::Microsecond;
        }
        Ok(types)
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        self.builtin.return_type(arguments)
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let (DataType::Timestamp(TimeUnit::Microsecond, zone), Some(bins)) =
            (args.return_type(), Bins::of(&args.args))
        else {
            return self.builtin.inner().invoke_with_args(args);
        };
        let times = args.args[1].to_array(args.number_rows)?;
        let starts: TimestampMicrosecondArray =
            times.as_primitive::<TimestampMicrosecondType>().try_unary(|time| {
                bins.start(time).ok_or_else(|| exec_datafusion_err!("date_bin: the time is out of range"))
            })?;
        Ok(ColumnarValue::Array(Arc::new(starts.with_timezone_opt(zone.clone()))))
    }

    fn output_ordering(&self, inputs: &[ExprProperties]) -> Result<SortProperties> {
        self.builtin.output_ordering(inputs)
    }
}

enum Bins {
    Fixed { width: i64, origin: i64 },
    Months { width: i32, origin: DateTime<Utc> },
}

impl Bins {
    /// `None` unless the width is positive, and it and the origin are constants in whole microseconds.
    fn of(arguments: &[ColumnarValue]) -> Option<Self> {
        let micros = |nanos: i64| (nanos % 1000 == 0).then_some(nanos / 1000);
        let origin = match arguments.get(2) {
            None => 0,
            Some(ColumnarValue::Scalar(ScalarValue::TimestampNanosecond(origin, _))) => micros((*origin)?)?,
            Some(_) => return None,
        };
        let ColumnarValue::Scalar(ScalarValue::IntervalMonthDayNano(Some(width))) = arguments.first()? else {
            return None;
        };
        match (width.months, width.days, width.nanoseconds) {
            (width @ 1.., 0, 0) => {
                Some(Self::Months { width, origin: DateTime::from_timestamp_micros(origin)? })
            }
            (0, days, nanos) => {
                let width = i64::from(days).checked_mul(MICROSECONDS_IN_DAY)?.checked_add(micros(nanos)?)?;
                (width > 0).then_some(Self::Fixed { width, origin })
            }
            _ => None,
        }
    }

    /// The start of the bin that holds `time`.
    fn start(&self, time: i64) -> Option<i64> {
        match *self {
            Self::Fixed { width, origin } => time.checked_sub(time.checked_sub(origin)?.rem_euclid(width)),
            Self::Months { width, origin } => {
                let month = |date: DateTime<Utc>| date.year() * 12 + date.month0() as i32;
                let months = month(DateTime::from_timestamp_micros(time)?) - month(origin);
                let months = months.checked_sub(months.rem_euclid(width))?;
                // The origin may lie later in its month than the time does in its own.
                let start = shifted(origin, months)?;
                if start <= time { Some(start) } else { shifted(origin, months.checked_sub(width)?) }
            }
        }
    }
}

fn shifted(origin: DateTime<Utc>, months: i32) -> Option<i64> {
    let span = Months::new(months.unsigned_abs());
    let date = if months < 0 { origin.checked_sub_months(span) } else { origin.checked_add_months(span) };
    Some(date?.timestamp_micros())
}
