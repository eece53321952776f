//! The values of a window function over consecutive rows of one partition.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, TimestampMicrosecondArray};
use arrow::compute::filter;
use arrow::datatypes::TimestampMicrosecondType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::window_state::WindowFrameContext;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_plan::WindowExpr;
use itertools::Itertools;

use super::pipeline::holds;
use crate::Result;

pub(crate) enum Function {
    /// One whose values do not depend on where the rows begin.
    Exact(Arc<dyn WindowExpr>),
    /// An aggregate that rounds. A sliding state would round by where it began, so each frame is aggregated afresh.
    Rounding {
        window: Arc<dyn WindowExpr>,
        aggregate: Arc<AggregateFunctionExpr>,
        filter: Option<Arc<dyn PhysicalExpr>>,
    },
    /// The time of the first row of the session, by a column of times and a gap in microseconds.
    SessionStart { column: usize, gap: i64 },
}

impl Function {
    pub(super) fn evaluate(&self, rows: &RecordBatch) -> Result<ArrayRef> {
        match self {
            Self::Exact(window) => Ok(window.evaluate(rows)?),
            Self::Rounding { window, aggregate, filter: condition } => {
                let order = window.order_by_columns(rows)?;
                let options = window.order_by().iter().map(|key| key.options).collect();
                let mut frames = WindowFrameContext::new(window.get_window_frame().clone(), options);
                let (order, arguments) =
                    (order.into_iter().map(|key| key.values).collect_vec(), window.evaluate_args(rows)?);
                let kept = condition.as_ref().map(|condition| holds(condition, rows)).transpose()?;
                let (mut frame, mut values) = (0..0, Vec::new());
                for row in 0..rows.num_rows() {
                    frame = frames.calculate_range(&order, &frame, rows.num_rows(), row)?;
                    let framed = |column: &ArrayRef| {
                        let values = column.slice(frame.start, frame.len());
                        match &kept {
                            Some(kept) => filter(&values, &kept.slice(frame.start, frame.len())),
                            None => Ok(values),
                        }
                    };
                    let mut accumulator = aggregate.create_accumulator()?;
                    accumulator
                        .update_batch(&arguments.iter().map(framed).collect::<Result<Vec<_>, _>>()?)?;
                    values.push(accumulator.evaluate()?);
                }
                Ok(ScalarValue::iter_to_array(values)?)
            }
            Self::SessionStart { column, gap } => {
                let times = rows.column(*column);
                let starts =
                    times.as_primitive::<TimestampMicrosecondType>().iter().scan(None, |session, time| {
                        let open = session.filter(|&(_, last): &(i64, i64)| {
                            time.is_some_and(|time| time.saturating_sub(last) <= *gap)
                        });
                        *session = time.map(|time| (open.map_or(time, |(start, _)| start), time));
                        Some(session.map(|(start, _)| start))
                    });
                Ok(Arc::new(
                    starts.collect::<TimestampMicrosecondArray>().with_data_type(times.data_type().clone()),
                ))
            }
        }
    }
}
