//! `approx_distinct` over the HyperLogLog sketch of Apache DataSketches.
//!
//! The state is the sketch in that project's portable format. The estimate depends only on the set of
//! values, never on their order or on how they were split among states.

mod encoding;

use std::borrow::Cow;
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
use itertools::Itertools;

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

/// The sketch of one group. Only a plain sketch takes values that are already hashed, and only a union merges.
#[derive(Clone, Debug)]
struct Group {
    inserted: HllSketch,
    merged: Option<Box<HllUnion>>,
}

impl Group {
    fn size(&self) -> usize {
        self.inserted.estimated_size()
            + self.merged.as_ref().map_or(0, |merged| size_of::<HllUnion>() + merged.estimated_size())
    }

    fn whole(&self) -> Option<Cow<'_, HllUnion>> {
        let mut whole = Cow::Borrowed(self.merged.as_deref()?);
        if !self.inserted.is_empty() {
            whole.to_mut().update(&self.inserted);
        }
        Some(whole)
    }

    /// The sketch's default estimate is a little tighter, but depends on the order of the values.
    fn estimate(&self) -> i64 {
        self.whole()
            .map_or_else(|| self.inserted.composite_estimate(), |whole| whole.composite_estimate())
            .round() as i64
    }

    /// A byte per register, which merges several times faster than the packed forms.
    fn serialize(&self) -> Vec<u8> {
        self.whole().map_or_else(|| self.inserted.serialize(), |whole| whole.serialize(HllType::Hll8))
    }
}

#[derive(Debug, Default)]
struct Sketches {
    groups: Vec<Group>,
    /// The memory behind `groups`, kept current because `size` is called for every batch.
    heap_bytes: usize,
}

impl Sketches {
    fn grow(&mut self, groups: usize) -> Result<()> {
        let inserted =
            HllSketch::new(LG_K, HllType::Hll8).map_err(|error| internal_datafusion_err!("{error}"))?;
        let empty = Group { inserted, merged: None };
        self.heap_bytes += groups.saturating_sub(self.groups.len()) * empty.size();
        self.groups.resize(groups, empty);
        Ok(())
    }

    fn change(&mut self, group: usize, change: impl FnOnce(&mut Group)) {
        let group = &mut self.groups[group];
        self.heap_bytes -= group.size();
        change(group);
        self.heap_bytes += group.size();
    }

    fn insert(
        &mut self,
        values: &ArrayRef,
        filter: Option<&BooleanArray>,
        group_of: impl Fn(usize) -> usize,
    ) -> Result<()> {
        match counted_rows(values, filter) {
            None => self.insert_rows(values, || 0..values.len(), group_of),
            Some(rows) => self.insert_rows(values, || rows.valid_indices(), group_of),
        }
    }

    fn insert_rows<Rows: Iterator<Item = usize>>(
        &mut self,
        values: &ArrayRef,
        rows: impl Fn() -> Rows,
        group_of: impl Fn(usize) -> usize,
    ) -> Result<()> {
        let (coupons, groups) = (encoding::coupons(values, rows())?, || rows().map(&group_of));
        if coupons.len() < self.groups.len() {
            for (group, coupon) in groups().zip(coupons) {
                self.change(group, |group| group.inserted.update_with_coupon(coupon));
            }
            return Ok(());
        }
        // A counting sort lets each sketch take its values at one go, while it is in the nearest cache.
        let (mut sorted, mut places) = (coupons.clone(), vec![0; self.groups.len()]);
        groups().for_each(|group| places[group] += 1);
        places.iter_mut().fold(0, |start, place| start + std::mem::replace(place, start));
        for (group, coupon) in groups().zip(coupons) {
            sorted[places[group]] = coupon;
            places[group] += 1;
        }
        for (group, (start, end)) in [0].into_iter().chain(places).tuple_windows().enumerate() {
            if start < end {
                let coupons = sorted[start..end].iter().copied();
                self.change(group, |group| group.inserted.update_with_coupons(coupons));
            }
        }
        Ok(())
    }

    fn merge(&mut self, states: &ArrayRef, group_of: impl Fn(usize) -> usize) -> Result<()> {
        let empty = HllUnion::new(LG_K).map_err(|error| internal_datafusion_err!("{error}"))?;
        for (row, state) in as_binary_array(states)?.iter().enumerate() {
            let Some(state) = state else { continue };
            let other = HllSketch::deserialize(state)
                .map_err(|error| Error::damaged(format!("a state of approx_distinct is damaged: {error}")))?;
            self.change(group_of(row), |group| {
                group.merged.get_or_insert_with(|| empty.clone().into()).update(&other)
            });
        }
        Ok(())
    }

    fn take(&mut self, emit: EmitTo) -> Vec<Group> {
        let taken = emit.take_needed(&mut self.groups);
        self.heap_bytes -= taken.iter().map(Group::size).sum::<usize>();
        taken
    }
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
        Ok(Arc::new(Int64Array::from_iter_values(self.take(emit).iter().map(Group::estimate))))
    }

    fn state(&mut self, emit: EmitTo) -> Result<Vec<ArrayRef>> {
        let sketches = self.take(emit);
        let mut states = BinaryBuilder::with_capacity(sketches.len(), 0);
        for sketch in sketches {
            let state = sketch.serialize();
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
        self.groups.capacity() * size_of::<Group>() + self.heap_bytes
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
        Ok(ScalarValue::Int64(self.0.groups.first().map(Group::estimate)))
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![ScalarValue::Binary(self.0.groups.first().map(Group::serialize))])
    }

    fn size(&self) -> usize {
        size_of_val(self) + self.0.size()
    }
}
