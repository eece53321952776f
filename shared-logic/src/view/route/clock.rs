//! A key column of a view that holds the start of a bucket of time.

use std::ops::Range;

use arrow::array::{Array, BooleanArray};
use arrow::compute::kernels::cmp::{gt_eq, lt};
use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Expr, cast, lit, try_cast};

use super::grid::{ALWAYS, DAY, Grid, SECOND};
use crate::Result;
use crate::catalog::timestamp_type;
use crate::state::{KeyRange, Stack};

pub(super) struct Clock<'a> {
    /// The stream's timestamp column.
    pub column: &'a str,
    pub grid: Grid,
    /// The times for which the key, and all that a query derives from it, are certain to follow the grid.
    pub trusted: Range<i64>,
    /// Whether the query reads the timestamp through this key.
    pub is_used: bool,
    /// The key's index, its column in the scan of the view, and its type.
    pub index: usize,
    pub key: Expr,
    pub kind: DataType,
}

impl Clock<'_> {
    /// The bucket's start as a timestamp, which can stand for the time of any event in it.
    pub fn start(&self) -> Expr {
        let key = self.key.clone();
        match &self.kind {
            kind if *kind == timestamp_type() => key,
            kind if kind.is_numeric() => {
                let micros = cast(key, DataType::Float64) * lit(SECOND as f64);
                try_cast(try_cast(micros, DataType::Int64), timestamp_type())
            }
            _ => try_cast(key, timestamp_type()),
        }
    }

    /// The key of the bucket that starts at `time`.
    fn key_at(&self, time: i64) -> Option<ScalarValue> {
        Some(match &self.kind {
            DataType::Timestamp(TimeUnit::Microsecond, zone) => {
                ScalarValue::TimestampMicrosecond(Some(time), zone.clone())
            }
            DataType::Date32 => ScalarValue::Date32(Some((time / DAY).try_into().ok()?)),
            kind if kind.is_numeric() => ScalarValue::from(time / SECOND).cast_to(kind).ok()?,
            _ => return None,
        })
    }

    /// The conditions that select a stretch of whole buckets. They compare the bare key, so that they prune.
    pub fn select(&self, buckets: &Range<i64>) -> Option<Vec<Expr>> {
        let mut conditions = Vec::new();
        if buckets.start != ALWAYS.start {
            conditions.push(self.key.clone().gt_eq(lit(self.key_at(buckets.start)?)));
        }
        if buckets.end != ALWAYS.end {
            conditions.push(self.key.clone().lt(lit(self.key_at(buckets.end)?)));
        }
        Some(conditions)
    }

    /// Whether nothing in `wanted` needs a time that is not trusted. If `wanted` reaches further, the view's
    /// keys tell: it is rare for a stream to have such times at all.
    pub fn covers(&self, wanted: &Range<i64>, stack: &Stack) -> Result<bool> {
        if self.trusted.start <= wanted.start && wanted.end <= self.trusted.end {
            return Ok(true);
        }
        let keys = |buckets: Range<i64>| self.key_at(buckets.start).zip(self.key_at(buckets.end));
        let Some((first, end)) = self.grid.within(&self.trusted).and_then(keys) else { return Ok(false) };
        let encode = |key: &ScalarValue| -> Result<Vec<u8>> {
            Ok(stack.merger.layout().encode(&[key.to_array()?], 1)?.value(0).to_vec())
        };
        // NULL sorts first, so a leading key needs a look only at the two ends.
        let ranges = match self.index {
            0 => vec![
                KeyRange { low: Vec::new(), high: encode(&first)? },
                KeyRange { low: encode(&end)?, high: Vec::new() },
            ],
            _ => vec![KeyRange::default()],
        };
        let (first, end) = (first.to_scalar()?, end.to_scalar()?);
        let any = |found: BooleanArray| found.true_count() > 0;
        for block in ranges.iter().flat_map(|range| stack.scans(range)).flatten() {
            let keys = block?.entries.column(self.index).clone();
            if keys.null_count() > 0 || any(lt(&keys, &first)?) || any(gt_eq(&keys, &end)?) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
