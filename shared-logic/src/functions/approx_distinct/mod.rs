//! `approx_distinct` over the HyperLogLog sketch of Apache DataSketches.
//!
//! The state is the sketch in that project's portable format. The estimate depends only on the set of
//! values, never on their order or on how they were split among states.

mod encoding;

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryBuilder, BooleanArray, Int64Array};
use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::cast::as_binary_array;
use datafusion::common::{Result, ScalarValue, internal_datafusion_err, resources_err};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::utils::{AggregateOrderSensitivity, format_state_name};
use datafusion::logical_expr::{
    Accumulator, AggregateUDFImpl, EmitTo, GroupsAccumulator, ReversedUDAF, Signature, Volatility,
};
use datasketches::hll::{HllSketch, HllType, HllUnion};

use super::counted_rows;
use crate::Error;

/// 2^14 registers: a standard error of 0.8%, in at most 16 KiB.
const LG_K: u8 = 14;

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct ApproxDistinct(Signature);

impl Default for ApproxDistinct {
    fn default() -> Self {
        Self(Signature::any(1, Volatility::Immutable))
    }
}

impl AggregateUDFImpl for ApproxDistinct {
    fn name(&self) -> &str {
        "approx_distinct"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Int64)
    }

    fn is_nullable(&self) -> bool {
        false
    }

    fn default_value(&self, _: &DataType) -> Result<ScalarValue> {
        Ok(ScalarValue::Int64(Some(0)))
    }

    fn state_fields(&self, args: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        Ok(vec![Arc::new(Field::new(format_state_name(args.name, "sketch"), DataType::Binary, true))])
    }

    fn accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        let mut sketches = Sketches::default();
        sketches.grow(1)?;
        Ok(Box::new(Sketch(sketches)))
    }

    fn groups_accumulator_supported(&self, _: AccumulatorArgs) -> bool {
        true
    }

    fn create_groups_accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(Box::<Sketches>::default())
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }

    fn reverse_expr(&self) -> ReversedUDAF {
        ReversedUDAF::Identical
    }
}

/// Feeds a hasher these bytes and no others. What `Hash` adds for a slice may change with the compiler.
struct Bytes<'a>(&'a [u8]);

impl Hash for Bytes<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write(self.0);
    }
}

/// A sketch for each group.
#[derive(Debug, Default)]
struct Sketches {
    groups: Vec<HllUnion>,
    /// The heap memory behind `groups`, kept current because `size` is called for every batch.
    heap_bytes: usize,
}

impl Sketches {
    fn grow(&mut self, groups: usize) -> Result<()> {
        let empty = HllUnion::new(LG_K).map_err(|error| internal_datafusion_err!("{error}"))?;
        self.heap_bytes += groups.saturating_sub(self.groups.len()) * empty.estimated_size();
        self.groups.resize(groups, empty);
        Ok(())
    }

    fn change(&mut self, group: usize, change: impl FnOnce(&mut HllUnion)) {
        let sketch = &mut self.groups[group];
        self.heap_bytes -= sketch.estimated_size();
        change(sketch);
        self.heap_bytes += sketch.estimated_size();
    }

    fn insert(
        &mut self,
        values: &ArrayRef,
        filter: Option<&BooleanArray>,
        group_of: impl Fn(usize) -> usize,
    ) -> Result<()> {
        let encode = encoding::encoder(values)?;
        let mut bytes = Vec::new();
        let insert = |row| {
            bytes.clear();
            encode(row, &mut bytes);
            self.change(group_of(row), |sketch| sketch.update_value(Bytes(&bytes)));
        };
        match counted_rows(values, filter) {
            None => (0..values.len()).for_each(insert),
            Some(rows) => rows.valid_indices().for_each(insert),
        }
        Ok(())
    }

    fn merge(&mut self, states: &ArrayRef, group_of: impl Fn(usize) -> usize) -> Result<()> {
        for (row, state) in as_binary_array(states)?.iter().enumerate() {
            let Some(state) = state else { continue };
            let other = HllSketch::deserialize(state)
                .map_err(|error| Error::damaged(format!("a state of approx_distinct is damaged: {error}")))?;
            self.change(group_of(row), |sketch| sketch.update(&other));
        }
        Ok(())
    }

    fn take(&mut self, emit: EmitTo) -> Vec<HllUnion> {
        let taken = emit.take_needed(&mut self.groups);
        self.heap_bytes -= taken.iter().map(HllUnion::estimated_size).sum::<usize>();
        taken
    }
}

/// The sketch's default estimate is a little tighter, but depends on the order of the values.
fn estimate(sketch: &HllUnion) -> i64 {
    sketch.composite_estimate().round() as i64
}

/// A byte per register, which merges several times faster than the packed forms.
fn serialize(sketch: &HllUnion) -> Vec<u8> {
    sketch.serialize(HllType::Hll8)
}

impl GroupsAccumulator for Sketches {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        group_indices: &[usize],
        filter: Option<&BooleanArray>,
        groups: usize,
    ) -> Result<()> {
        self.grow(groups)?;
        self.insert(&values[0], filter, |row| group_indices[row])
    }

    fn merge_batch(&mut self, states: &[ArrayRef], group_indices: &[usize], groups: usize) -> Result<()> {
        self.grow(groups)?;
        self.merge(&states[0], |row| group_indices[row])
    }

    fn evaluate(&mut self, emit: EmitTo) -> Result<ArrayRef> {
        Ok(Arc::new(Int64Array::from_iter_values(self.take(emit).iter().map(estimate))))
    }

    fn state(&mut self, emit: EmitTo) -> Result<Vec<ArrayRef>> {
        let sketches = self.take(emit);
        let mut states = BinaryBuilder::with_capacity(sketches.len(), 0);
        for sketch in sketches {
            let state = serialize(&sketch);
            if i32::try_from(states.values_slice().len() + state.len()).is_err() {
                return resources_err!("the sketches of approx_distinct exceed 2 GiB: use fewer groups");
            }
            states.append_value(state);
        }
        Ok(vec![Arc::new(states.finish())])
    }

    fn convert_to_state(&self, values: &[ArrayRef], filter: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        let mut rows = Self::default();
        rows.grow(values[0].len())?;
        rows.insert(&values[0], filter, |row| row)?;
        rows.state(EmitTo::All)
    }

    fn size(&self) -> usize {
        self.groups.capacity() * size_of::<HllUnion>() + self.heap_bytes
    }
}

/// The sketch of a single group.
#[derive(Debug)]
struct Sketch(Sketches);

impl Accumulator for Sketch {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.0.insert(&values[0], None, |_| 0)
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.0.merge(&states[0], |_| 0)
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        Ok(ScalarValue::Int64(self.0.groups.first().map(estimate)))
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![ScalarValue::Binary(self.0.groups.first().map(serialize))])
    }

    fn size(&self) -> usize {
        size_of_val(self) + self.0.size()
    }
}
