//! Weighted rows, the one form in which anything flows through a view.
//!
//! A weight says how often a row is added, or retracted if it is negative. A price that changes from 4 to 5 is
//! `(4, -1), (5, +1)`.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, Int64Array, RecordBatch, UInt32Array};
use arrow::compute::{FilterBuilder, concat_batches, take_arrays};
use arrow::datatypes::{Int64Type, SchemaRef};

use super::{BATCH_ROWS, assemble};
use crate::Result;

#[derive(Clone, Debug)]
pub struct Change {
    pub rows: RecordBatch,
    /// `None` if each row is added once, as events are.
    pub weights: Option<Int64Array>,
}

impl Change {
    pub fn added(rows: RecordBatch) -> Self {
        Self { rows, weights: None }
    }

    pub fn weighted(rows: RecordBatch, weights: impl Into<Int64Array>) -> Self {
        let weights =
            Some(weights.into()).filter(|weights| weights.values().iter().any(|&weight| weight != 1));
        Self { rows, weights }
    }

    pub fn retracted(rows: RecordBatch) -> Self {
        Self { weights: Some(Int64Array::from_value(-1, rows.num_rows())), rows }
    }

    pub fn len(&self) -> usize {
        self.rows.num_rows()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn weight(&self, row: usize) -> i64 {
        self.weights.as_ref().map_or(1, |weights| weights.value(row))
    }

    /// The rows' columns, and then their weights.
    pub fn columns(&self) -> Vec<ArrayRef> {
        let weights = self.weights.clone().unwrap_or_else(|| Int64Array::from_value(1, self.len()));
        self.rows.columns().iter().cloned().chain([Arc::new(weights) as ArrayRef]).collect()
    }

    pub fn slice(&self, rows: Range<usize>) -> Self {
        let weights = self.weights.as_ref().map(|weights| weights.slice(rows.start, rows.len()));
        Self { rows: self.rows.slice(rows.start, rows.len()), weights }
    }

    pub fn filter(&self, keep: &BooleanArray) -> Result<Self> {
        use arrow::array::AsArray;
        let filter = FilterBuilder::new(keep).optimize().build();
        let weights = self.weights.as_ref().map(|weights| filter.filter(weights)).transpose()?;
        let weights = weights.map(|weights| weights.as_primitive::<Int64Type>().clone());
        Ok(Self { rows: filter.filter_record_batch(&self.rows)?, weights })
    }

    pub(crate) fn concat(schema: &SchemaRef, changes: &[Self]) -> Result<Self> {
        let rows = concat_batches(schema, changes.iter().map(|change| &change.rows))?;
        let weights = changes.iter().flat_map(|change| (0..change.len()).map(|row| change.weight(row)));
        Ok(Self::weighted(rows, Int64Array::from_iter_values(weights)))
    }

    /// Each row as often as it is added, in batches of bounded size.
    pub fn repeated(self) -> Box<dyn Iterator<Item = Result<RecordBatch>> + Send> {
        let Self { rows, weights } = self;
        let Some(weights) = weights else { return Box::new(std::iter::once(Ok(rows))) };
        let copies = move |row: usize| std::iter::repeat_n(row as u32, weights.value(row).max(0) as usize);
        let mut numbers = (0..rows.num_rows()).flat_map(copies);
        Box::new(std::iter::from_fn(move || {
            let taken = UInt32Array::from(numbers.by_ref().take(BATCH_ROWS).collect::<Vec<_>>());
            let batch =
                || assemble(rows.schema_ref(), take_arrays(rows.columns(), &taken, None)?, taken.len());
            (!taken.is_empty()).then(batch)
        }))
    }
}
