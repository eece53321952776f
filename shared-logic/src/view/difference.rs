//! Comparing two computations of the same rows, where float rounding and sketch error are no difference.

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, Float64Array, RecordBatch, UInt32Array};
use arrow::compute::{cast, concat_batches, take_record_batch};
use arrow::datatypes::DataType;
use arrow::row::{RowConverter, SortField};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::utils::normalize_float_zero;
use datafusion::logical_expr::{Expr, LogicalPlan};
use itertools::Itertools;

use crate::Result;
use crate::state::{Sorted, assemble};

/// Two floats agree if they are this close, relative to the larger one or to 1.
const TOLERANCE: f64 = 1e-9;

/// The rows that only one side has.
pub struct Difference {
    pub left: RecordBatch,
    pub right: RecordBatch,
}

impl Difference {
    /// Compares as multisets, leaving out the `approximate` columns.
    pub fn between(left: &RecordBatch, right: &RecordBatch, approximate: &[bool]) -> Result<Self> {
        let compared = |column: &usize| !approximate.get(*column).is_some_and(|&skip| skip);
        let is_float = |column: &usize| left.column(*column).data_type().is_floating();
        let (floats, exact): (Vec<_>, Vec<_>) = (0..left.num_columns()).filter(compared).partition(is_float);
        Self::new(left, right, &exact, &floats)
    }

    /// Compares as multisets, to the last bit.
    pub fn exactly(left: &RecordBatch, right: &RecordBatch) -> Result<Self> {
        Self::new(left, right, &(0..left.num_columns()).collect_vec(), &[])
    }

    /// The number of rows that differ. A changed row is on both sides, and counts once.
    pub fn rows(&self) -> usize {
        self.left.num_rows().max(self.right.num_rows())
    }

    fn new(left: &RecordBatch, right: &RecordBatch, exact: &[usize], floats: &[usize]) -> Result<Self> {
        let right = assemble(left.schema_ref(), right.columns().to_vec(), right.num_rows())?;
        if agree_row_by_row(left, &right, exact, floats)? {
            return Ok(Self { left: left.slice(0, 0), right: right.slice(0, 0) });
        }
        let both = concat_batches(left.schema_ref(), [left, &right])?;
        let floats: Vec<_> = floats.iter().map(|&column| doubles(&both, column)).try_collect()?;
        let values =
            |row: u32| floats.iter().map(move |c| c.is_valid(row as usize).then(|| c.value(row as usize)));
        let order = |a: &u32, b: &u32| {
            let mut differing = values(*a).zip(values(*b)).filter(|&(a, b)| !agree(a, b));
            differing.next().map_or(std::cmp::Ordering::Equal, |(a, b)| total_order(a, b))
        };
        let (mut only_left, mut only_right, mut sorted) = (Vec::new(), Vec::new(), Vec::new());
        for rows in Sorted::new(&encode(&both, exact)?).groups() {
            sorted.clear();
            sorted.extend_from_slice(rows);
            let (ours, theirs) =
                sorted.split_at_mut(rows.partition_point(|&row| (row as usize) < left.num_rows()));
            for side in [&mut *ours, &mut *theirs] {
                let by_value = |a: &u32, b: &u32| {
                    values(*a).zip(values(*b)).map(|(a, b)| total_order(a, b)).find(|o| o.is_ne())
                };
                side.sort_by(|a, b| by_value(a, b).unwrap_or(std::cmp::Ordering::Equal));
            }
            for pair in ours.iter().merge_join_by(theirs.iter(), |a, b| order(a, b)) {
                match pair {
                    itertools::EitherOrBoth::Left(&row) => only_left.push(row),
                    itertools::EitherOrBoth::Right(&row) => only_right.push(row),
                    itertools::EitherOrBoth::Both(..) => {}
                }
            }
        }
        let take = |rows: Vec<u32>| take_record_batch(&both, &UInt32Array::from(rows));
        Ok(Self { left: take(only_left)?, right: take(only_right)? })
    }
}

/// Rows from two states of one view come in the same order, and nearly always agree.
fn agree_row_by_row(
    left: &RecordBatch,
    right: &RecordBatch,
    exact: &[usize],
    floats: &[usize],
) -> Result<bool> {
    let mut same = left.num_rows() == right.num_rows()
        && exact.iter().all(|&column| left.column(column) == right.column(column));
    for &column in floats {
        same = same && doubles(left, column)?.iter().zip(&doubles(right, column)?).all(|(a, b)| agree(a, b));
    }
    Ok(same)
}

fn doubles(rows: &RecordBatch, column: usize) -> Result<Float64Array> {
    Ok(cast(rows.column(column), &DataType::Float64)?.as_primitive().clone())
}

fn encode(rows: &RecordBatch, columns: &[usize]) -> Result<BinaryArray> {
    if columns.is_empty() {
        return Ok(BinaryArray::from_iter_values(std::iter::repeat_n([], rows.num_rows())));
    }
    let columns: Vec<ArrayRef> =
        columns.iter().map(|&column| normalize_float_zero(rows.column(column))).collect();
    let fields = columns.iter().map(|column| SortField::new(column.data_type().clone())).collect();
    Ok(RowConverter::new(fields)?.convert_columns(&columns)?.try_into_binary()?)
}

fn agree(a: Option<f64>, b: Option<f64>) -> bool {
    match (a, b) {
        (Some(a), Some(b)) if a.is_finite() && b.is_finite() => {
            (a - b).abs() <= TOLERANCE * a.abs().max(b.abs()).max(1.0)
        }
        (Some(a), Some(b)) => a == b || a.is_nan() && b.is_nan(),
        _ => a == b,
    }
}

fn total_order(a: Option<f64>, b: Option<f64>) -> std::cmp::Ordering {
    a.zip(b).map_or(a.is_some().cmp(&b.is_some()), |(a, b)| a.total_cmp(&b))
}

/// Which columns of a plan's rows are computed from an `approx_*` aggregate.
pub fn approximate_columns(plan: &LogicalPlan) -> Vec<bool> {
    let inputs = plan.inputs();
    let below: Vec<Vec<bool>> = inputs.iter().map(|input| approximate_columns(input)).collect();
    let of = |expr: &Expr, schema: &DFSchema| {
        let found = expr.exists(|expr| {
            Ok(match expr {
                Expr::AggregateFunction(call) => call.func.name().starts_with("approx_"),
                Expr::Column(column) => {
                    schema.maybe_index_of_column(column).is_some_and(|index| below[0][index])
                }
                _ => false,
            })
        });
        found.unwrap_or(false)
    };
    let width = plan.schema().fields().len();
    match plan {
        LogicalPlan::Projection(projection) => {
            projection.expr.iter().map(|e| of(e, inputs[0].schema())).collect()
        }
        LogicalPlan::Aggregate(aggregate) => {
            let mut columns = vec![false; width - aggregate.aggr_expr.len()];
            columns.extend(aggregate.aggr_expr.iter().map(|expr| of(expr, inputs[0].schema())));
            columns
        }
        LogicalPlan::Union(_) => (0..width).map(|column| below.iter().any(|input| input[column])).collect(),
        _ if below.iter().map(Vec::len).sum::<usize>() == width => below.concat(),
        _ => vec![below.concat().contains(&true); width],
    }
}
