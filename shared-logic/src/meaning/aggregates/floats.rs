//! Aggregates of floats that follow Postgres with NaN, the infinities and large values, in any order of rows.
//!
//! Each has a state of a few floats, and a way to merge two states. Nothing is ever subtracted: a sliding window
//! keeps two stacks of states, so 1e20 leaves no trace in a sum once it has left the frame.

use std::fmt::Debug;
use std::hash::Hash;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Float64Array};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{DataType, Field, FieldRef, Float64Type};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::utils::{AggregateOrderSensitivity, format_state_name};
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, EmitTo, GroupsAccumulator, ReversedUDAF, Signature,
};
use itertools::Itertools;

use crate::meaning::functions::counted_rows;
use crate::meaning::kernel::{as_given, strict};
use crate::meaning::numbers::canonical;
use crate::meaning::types::{Type, Typed};

/// The function of this name, which takes one or two arguments of the type `DOUBLE PRECISION`.
pub(super) fn named(name: &'static str) -> Arc<AggregateUDF> {
    Arc::new(match name {
        "sum" => Floats(Sum).into(),
        "avg" => Floats(Mean).into(),
        "min" | "max" => Floats(Extreme(name)).into(),
        _ => Floats(Moments(name)).into(),
    })
}

/// The variance or the standard deviation of the items of an array.
pub(super) fn of_array(name: &'static str, values: Typed) -> Typed {
    strict(name, [values], Type::DOUBLE, move |row| {
        let state =
            of_rows(Moments(name), &[row.items(0)]).fold(None, |all, next| Moments(name).add(all, next));
        Ok(state.and_then(|state| Moments(name).finish(state)))
    })
}

trait Summary: Copy + Debug + Eq + Hash + Send + Sync + 'static {
    type State: Copy + Default + AsRef<[f64]> + AsMut<[f64]> + Debug + Send + Sync;

    fn name(self) -> &'static str;
    /// The state of one row. A function of one argument gets it twice.
    fn of(self, first: f64, second: f64) -> Self::State;
    /// A state that gives any other when that is merged into it.
    fn neutral(self) -> Self::State;
    fn merge(self, a: Self::State, b: Self::State) -> Self::State;
    fn finish(self, state: Self::State) -> Option<f64>;

    #[inline]
    fn add(self, a: Option<Self::State>, b: Option<Self::State>) -> Option<Self::State> {
        match (a, b) {
            (Some(a), Some(b)) => Some(self.merge(a, b)),
            _ => a.or(b),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Sum;

impl Summary for Sum {
    type State = [f64; 1];

    fn name(self) -> &'static str {
        "sum"
    }

    fn of(self, value: f64, _: f64) -> [f64; 1] {
        [value]
    }

    fn neutral(self) -> [f64; 1] {
        [-0.0]
    }

    fn merge(self, [a]: [f64; 1], [b]: [f64; 1]) -> [f64; 1] {
        [a + b]
    }

    fn finish(self, [sum]: [f64; 1]) -> Option<f64> {
        Some(sum)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Mean;

impl Summary for Mean {
    type State = [f64; 2];

    fn name(self) -> &'static str {
        "avg"
    }

    fn of(self, value: f64, _: f64) -> [f64; 2] {
        [1.0, value]
    }

    fn neutral(self) -> [f64; 2] {
        [0.0, -0.0]
    }

    fn merge(self, a: [f64; 2], b: [f64; 2]) -> [f64; 2] {
        [a[0] + b[0], a[1] + b[1]]
    }

    fn finish(self, [count, sum]: [f64; 2]) -> Option<f64> {
        Some(sum / count)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Extreme(&'static str);

impl Summary for Extreme {
    type State = [f64; 1];

    fn name(self) -> &'static str {
        self.0
    }

    fn of(self, value: f64, _: f64) -> [f64; 1] {
        [canonical(value)]
    }

    fn neutral(self) -> [f64; 1] {
        [if self.0 == "min" { f64::NAN } else { f64::NEG_INFINITY }]
    }

    fn merge(self, a: [f64; 1], b: [f64; 1]) -> [f64; 1] {
        if a[0].total_cmp(&b[0]).is_lt() == (self.0 == "min") { a } else { b }
    }

    fn finish(self, [value]: [f64; 1]) -> Option<f64> {
        Some(value)
    }
}

/// The count, the two means, and the sums of squared and of multiplied distances from them. Sums of the squares
/// themselves would lose every digit of a small spread among large values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Moments(&'static str);

impl Summary for Moments {
    type State = [f64; 8];

    fn name(self) -> &'static str {
        self.0
    }

    fn of(self, y: f64, x: f64) -> [f64; 8] {
        // Zero, or NaN for a value that is not finite.
        let (yy, xx) = (y * 0.0, x * 0.0);
        [1.0, y, x, yy.abs(), xx.abs(), (yy + xx).abs(), 0.0, 0.0]
    }

    fn neutral(self) -> [f64; 8] {
        [0.0; 8]
    }

    /// A mean is held as one row's value and a small difference from it, which keeps the digits of that difference.
    fn merge(self, a: [f64; 8], b: [f64; 8]) -> [f64; 8] {
        if a[0] == 0.0 {
            return b;
        }
        let ([n, y, x, yy, xx, xy, y_off, x_off], count) = (a, a[0] + b[0]);
        let (dy, dx) = ((b[1] - y) + (b[6] - y_off), (b[2] - x) + (b[7] - x_off));
        let (weight, share) = (n * b[0] / count, b[0] / count);
        let mean = |base: f64, other: f64, off: f64, step: f64| {
            if step.is_finite() { (base, off + step * share) } else { (base + other, 0.0) }
        };
        let ((y, y_off), (x, x_off)) = (mean(y, b[1], y_off, dy), mean(x, b[2], x_off, dx));
        [
            count,
            y,
            x,
            yy + b[3] + dy * dy * weight,
            xx + b[4] + dx * dx * weight,
            xy + b[5] + dx * dy * weight,
            y_off,
            x_off,
        ]
    }

    fn finish(self, [count, y, x, yy, xx, xy, y_off, x_off]: [f64; 8]) -> Option<f64> {
        let (mean_y, mean_x) = (y + y_off, x + x_off);
        Some(match self.0 {
            "var_pop" => yy / count,
            "stddev_pop" => (yy / count).sqrt(),
            "covar_pop" => xy / count,
            "regr_avgx" => mean_x,
            "regr_avgy" => mean_y,
            "regr_sxx" => xx,
            "regr_syy" => yy,
            "regr_sxy" => xy,
            "var_samp" | "stddev_samp" | "covar_samp" if count < 2.0 => return None,
            "var_samp" => yy / (count - 1.0),
            "stddev_samp" => (yy / (count - 1.0)).sqrt(),
            "covar_samp" => xy / (count - 1.0),
            _ if xx == 0.0 => return None,
            "regr_slope" => xy / xx,
            "regr_intercept" => mean_y - mean_x * xy / xx,
            "regr_r2" if yy == 0.0 => 1.0,
            "regr_r2" => xy * xy / (xx * yy),
            _ if yy == 0.0 => return None,
            _ => xy / (xx * yy).sqrt(),
        })
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Floats<S>(S);

impl<S: Summary> AggregateUDFImpl for Floats<S> {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn signature(&self) -> &Signature {
        as_given()
    }

    fn coerce_types(&self, arguments: &[DataType]) -> Result<Vec<DataType>> {
        Ok(arguments.to_vec())
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Float64)
    }

    fn state_fields(&self, args: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        let field = |number: usize| {
            Field::new(format_state_name(args.name, &number.to_string()), DataType::Float64, true)
        };
        Ok((0..S::State::default().as_ref().len()).map(|number| field(number).into()).collect())
    }

    fn accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(Queue {
            summary: self.0,
            slides: false,
            older: Vec::new(),
            newer: Vec::new(),
            total: None,
        }))
    }

    fn create_sliding_accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(Queue {
            summary: self.0,
            slides: true,
            older: Vec::new(),
            newer: Vec::new(),
            total: None,
        }))
    }

    fn groups_accumulator_supported(&self, _: AccumulatorArgs) -> bool {
        true
    }

    fn create_groups_accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(Box::new(Groups { summary: self.0, states: Vec::new(), has_rows: Vec::new() }))
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }

    fn reverse_expr(&self) -> ReversedUDAF {
        ReversedUDAF::Identical
    }
}

/// The state of each row, which is `None` for one that does not count.
fn of_rows<S: Summary>(summary: S, values: &[ArrayRef]) -> impl Iterator<Item = Option<S::State>> {
    let [first, second] = [0, values.len() - 1].map(|arg| values[arg].as_primitive::<Float64Type>());
    first.iter().zip(second).map(move |(first, second)| Some(summary.of(first?, second?)))
}

fn from_columns<S: Summary>(columns: &[ArrayRef]) -> impl Iterator<Item = Option<S::State>> {
    let columns = columns.iter().map(|column| column.as_primitive::<Float64Type>()).collect_vec();
    (0..columns[0].len()).map(move |row| {
        let mut state = S::State::default();
        state.as_mut().iter_mut().zip(&columns).for_each(|(part, column)| *part = column.value(row));
        columns[0].is_valid(row).then_some(state)
    })
}

fn to_columns<S: Summary>(states: &[S::State], has_rows: &[bool]) -> Vec<ArrayRef> {
    let valid = has_rows.contains(&false).then(|| NullBuffer::from(has_rows));
    let column = |part: usize| {
        Float64Array::new(states.iter().map(|state| state.as_ref()[part]).collect_vec().into(), valid.clone())
    };
    (0..S::State::default().as_ref().len()).map(|part| Arc::new(column(part)) as _).collect()
}

/// Adding a row takes no branch, so the cache misses of many rows overlap.
struct Groups<S: Summary> {
    summary: S,
    states: Vec<S::State>,
    has_rows: Vec<bool>,
}

impl<S: Summary> Groups<S> {
    /// Adds the `state` of each row that is `counted`.
    fn add(
        &mut self,
        groups: &[usize],
        total: usize,
        counted: Option<&NullBuffer>,
        state: impl Fn(usize) -> S::State,
    ) {
        self.states.resize(total, self.summary.neutral());
        self.has_rows.resize(total, false);
        let (summary, states, has_rows) = (self.summary, &mut self.states[..], &mut self.has_rows[..]);
        let mut add = |row: usize, group: usize| {
            (states[group], has_rows[group]) = (summary.merge(states[group], state(row)), true);
        };
        match counted {
            None => groups.iter().enumerate().for_each(|(row, &group)| add(row, group)),
            Some(rows) => rows.valid_indices().for_each(|row| add(row, groups[row])),
        }
    }
}

fn doubles(column: &ArrayRef) -> &[f64] {
    column.as_primitive::<Float64Type>().values()
}

impl<S: Summary> GroupsAccumulator for Groups<S> {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        total: usize,
    ) -> Result<()> {
        let (first, second, summary) = (&values[0], &values[values.len() - 1], self.summary);
        let counted = NullBuffer::union(counted_rows(first, filter).as_ref(), second.nulls());
        let (first, second) = (doubles(first), doubles(second));
        self.add(groups, total, counted.as_ref(), |row| summary.of(first[row], second[row]));
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], total: usize) -> Result<()> {
        let parts = states.iter().map(doubles).collect_vec();
        self.add(groups, total, states[0].nulls(), |row| {
            let mut state = S::State::default();
            state.as_mut().iter_mut().enumerate().for_each(|(index, part)| *part = parts[index][row]);
            state
        });
        Ok(())
    }

    fn evaluate(&mut self, emit: EmitTo) -> Result<ArrayRef> {
        let states = emit.take_needed(&mut self.states).into_iter().zip(emit.take_needed(&mut self.has_rows));
        let finish = |(state, has_rows)| self.summary.finish(state).filter(|_| has_rows).map(canonical);
        Ok(Arc::new(states.map(finish).collect::<Float64Array>()))
    }

    fn state(&mut self, emit: EmitTo) -> Result<Vec<ArrayRef>> {
        Ok(to_columns::<S>(&emit.take_needed(&mut self.states), &emit.take_needed(&mut self.has_rows)))
    }

    fn convert_to_state(&self, values: &[ArrayRef], filter: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        let (mut fresh, rows) =
            (Self { summary: self.summary, states: Vec::new(), has_rows: Vec::new() }, values[0].len());
        fresh.update_batch(values, &(0..rows).collect_vec(), filter, rows)?;
        fresh.state(EmitTo::All)
    }

    fn size(&self) -> usize {
        self.states.capacity() * size_of::<S::State>() + self.has_rows.capacity()
    }
}

/// The rows of one group, or of a window's frame.
#[derive(Debug)]
struct Queue<S: Summary> {
    summary: S,
    slides: bool,
    /// The rows that leave first, the oldest on top. Each entry merges its row with those under it.
    older: Vec<Option<S::State>>,
    newer: Vec<Option<S::State>>,
    /// Of the rows that are not in `older`.
    total: Option<S::State>,
}

impl<S: Summary> Queue<S> {
    fn whole(&self) -> Option<S::State> {
        self.summary.add(self.older.last().copied().flatten(), self.total)
    }
}

impl<S: Summary> Accumulator for Queue<S> {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        for state in of_rows(self.summary, values) {
            self.total = self.summary.add(self.total, state);
            self.newer.extend(self.slides.then_some(state));
        }
        Ok(())
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        for _ in 0..values[0].len() {
            if self.older.is_empty() {
                for state in self.newer.drain(..).rev() {
                    self.older.push(self.summary.add(state, self.older.last().copied().flatten()));
                }
                self.total = None;
            }
            self.older.pop();
        }
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        self.slides
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.total =
            from_columns::<S>(states).fold(self.total, |total, state| self.summary.add(total, state));
        Ok(())
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        Ok(self.whole().and_then(|state| self.summary.finish(state)).map(canonical).into())
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        let whole = self.whole();
        to_columns::<S>(&[whole.unwrap_or_default()], &[whole.is_some()])
            .iter()
            .map(|column| ScalarValue::try_from_array(column, 0))
            .collect()
    }

    fn size(&self) -> usize {
        size_of_val(self) + (self.older.capacity() + self.newer.capacity()) * size_of::<Option<S::State>>()
    }
}
