//! Partial aggregates as DataFusion aggregate functions, with which a query merges a view's groups into coarser ones.
//!
//! A partial aggregate's state travels through a plan as one struct column. DataFusion does the grouping, so a roll-up
//! runs on every core and spills like any other aggregate.

use std::hash::{Hash, Hasher};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, RecordBatch, StructArray, UInt32Array, new_empty_array,
};
use arrow::compute::{cast, filter, take_arrays};
use arrow::datatypes::{DataType, Field, FieldRef, SchemaRef};
use datafusion::common::ScalarValue;
use datafusion::error::Result as DfResult;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::utils::format_state_name;
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, EmitTo, GroupsAccumulator, Signature, Volatility,
};
use itertools::Itertools;

use super::{Groups, Partial};
use crate::Result;
use crate::state::{Block, Merger, assemble, nullable_schema};

impl Groups {
    /// The key columns, then each partial aggregate's state.
    pub fn state_schema(&self) -> SchemaRef {
        let keys = &self.layout.schema.fields()[..self.layout.key_columns];
        let keys = keys.iter().map(|key| key.data_type().clone());
        nullable_schema(keys.chain(self.slots.iter().map(|slot| slot.partial.state_type())))
    }

    pub(super) fn live_states(&self, blocks: &[Block], columns: &[usize]) -> Result<RecordBatch> {
        // The reader merges states anyway, so only entries that retract something need merging here.
        let live = if blocks.iter().all(super::only_adds) {
            self.layout.concat(blocks)?
        } else {
            self.merge(blocks, true)?
        };
        let stored = live.entries.columns();
        let column = |&column: &usize| match column.checked_sub(self.layout.key_columns) {
            None => Ok(stored[column].clone()),
            Some(partial) => {
                self.slots[partial].partial.pack(stored[self.slots[partial].state.clone()].to_vec())
            }
        };
        let schema = Arc::new(self.state_schema().project(columns)?);
        assemble(&schema, columns.iter().map(column).try_collect()?, live.len())
    }
}

impl Partial {
    /// The aggregate that turns the partial aggregate's input columns into its state.
    pub fn to_state(&self) -> AggregateUDF {
        Staged::new(self, Stage::State).into()
    }

    /// The aggregate that merges states, and gives the partial aggregate's value.
    pub fn to_value(&self) -> AggregateUDF {
        Staged::new(self, Stage::Value).into()
    }

    fn state_type(&self) -> DataType {
        DataType::Struct(nullable_schema(self.state.clone()).fields().clone())
    }

    fn pack(&self, state: Vec<ArrayRef>) -> Result<ArrayRef> {
        let rows = state.first().map_or(0, Array::len);
        Ok(Arc::new(StructArray::from(assemble(&nullable_schema(self.state.clone()), state, rows)?)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Stage {
    /// From input rows to state.
    State,
    /// From states to the finished value.
    Value,
}

#[derive(Debug)]
struct Staged {
    partial: Partial,
    stage: Stage,
    name: String,
    signature: Signature,
}

impl Staged {
    fn new(partial: &Partial, stage: Stage) -> Self {
        let suffix = match stage {
            Stage::State => "state",
            Stage::Value => "merge",
        };
        let name = format!("{}_{suffix}", partial.function.fun().name());
        Self {
            partial: partial.clone(),
            stage,
            name,
            signature: Signature::variadic_any(Volatility::Immutable),
        }
    }

    fn start(&self) -> Result<Rolling> {
        Rolling::new(&self.partial, self.stage)
    }
}

impl PartialEq for Staged {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.partial.function, &other.partial.function) && self.stage == other.stage
    }
}

impl Eq for Staged {}

impl Hash for Staged {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.name.hash(hasher);
    }
}

impl AggregateUDFImpl for Staged {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> DfResult<DataType> {
        Ok(match self.stage {
            Stage::State => self.partial.state_type(),
            Stage::Value => self.partial.function.field().data_type().clone(),
        })
    }

    fn is_nullable(&self) -> bool {
        self.stage == Stage::State || self.partial.function.fun().is_nullable()
    }

    fn state_fields(&self, args: StateFieldsArgs) -> DfResult<Vec<FieldRef>> {
        Ok(vec![Arc::new(Field::new(format_state_name(args.name, "state"), self.partial.state_type(), true))])
    }

    fn accumulator(&self, _: AccumulatorArgs) -> DfResult<Box<dyn Accumulator>> {
        let mut rolling = self.start()?;
        rolling.add_empty_groups(1)?;
        Ok(Box::new(OneGroup(Mutex::new(rolling))))
    }

    fn groups_accumulator_supported(&self, _: AccumulatorArgs) -> bool {
        true
    }

    fn create_groups_accumulator(&self, _: AccumulatorArgs) -> DfResult<Box<dyn GroupsAccumulator>> {
        Ok(Box::new(self.start()?))
    }
}

struct Rolling {
    partial: Partial,
    stage: Stage,
    inner: Box<dyn GroupsAccumulator>,
    /// The number of groups that `inner` holds.
    total: usize,
}

impl Rolling {
    fn new(partial: &Partial, stage: Stage) -> Result<Self> {
        Ok(Self { partial: partial.clone(), stage, inner: partial.accumulator()?, total: 0 })
    }

    fn add_empty_groups(&mut self, total: usize) -> DfResult<()> {
        let groups = (self.total..total).collect_vec();
        let empty =
            take_arrays(&self.partial.empty_state()?, &UInt32Array::from_value(0, groups.len()), None)?;
        self.merge_batch(&[self.partial.pack(empty)?], &groups, total)
    }

    /// Splits off the groups to emit. Not every accumulator can emit only its first groups, so those go by way of
    /// their state.
    fn split(&mut self, emit: EmitTo) -> DfResult<Self> {
        let mut all = std::mem::replace(self, Self::new(&self.partial, self.stage)?);
        let count = match emit {
            EmitTo::First(count) if count < all.total => count,
            _ => return Ok(all),
        };
        let (states, mut first) = (all.packed()?, Self::new(&self.partial, self.stage)?);
        for (target, start, groups) in [(&mut first, 0, count), (self, count, all.total - count)] {
            target.merge_batch(&[states.slice(start, groups)], &(0..groups).collect_vec(), groups)?;
        }
        Ok(first)
    }

    fn packed(&mut self) -> DfResult<ArrayRef> {
        if self.total == 0 {
            return Ok(new_empty_array(&self.partial.state_type()));
        }
        Ok(self.partial.pack(self.inner.state(EmitTo::All)?)?)
    }
}

impl GroupsAccumulator for Rolling {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        keep: Option<&BooleanArray>,
        total: usize,
    ) -> DfResult<()> {
        // The total of a ROLLUP over no rows is opened by a row that a filter leaves out.
        if let Some(keep) = keep {
            self.add_empty_groups(total)?;
            let values: Vec<_> = values.iter().map(|column| filter(column, keep)).try_collect()?;
            let kept = groups.iter().zip(keep).filter(|(_, keep)| *keep == Some(true));
            return self.update_batch(&values, &kept.map(|(&group, _)| group).collect_vec(), None, total);
        }
        if self.stage == Stage::Value {
            return self.merge_batch(values, groups, total);
        }
        if !groups.is_empty() {
            self.partial.update(self.inner.as_mut(), values, None, groups, total)?;
            self.total = total;
        }
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], total: usize) -> DfResult<()> {
        if !groups.is_empty() {
            self.inner.merge_batch(states[0].as_struct().columns(), groups, total)?;
            self.total = total;
        }
        Ok(())
    }

    fn state(&mut self, emit: EmitTo) -> DfResult<Vec<ArrayRef>> {
        Ok(vec![self.split(emit)?.packed()?])
    }

    fn evaluate(&mut self, emit: EmitTo) -> DfResult<ArrayRef> {
        let mut emitted = self.split(emit)?;
        let field = self.partial.function.field();
        match self.stage {
            Stage::State => emitted.packed(),
            Stage::Value if emitted.total == 0 => Ok(new_empty_array(field.data_type())),
            // Functions may return a list whose item field differs from the declared one.
            Stage::Value => Ok(cast(&emitted.inner.evaluate(EmitTo::All)?, field.data_type())?),
        }
    }

    fn convert_to_state(&self, values: &[ArrayRef], keep: Option<&BooleanArray>) -> DfResult<Vec<ArrayRef>> {
        if self.stage == Stage::Value && keep.is_none() {
            return Ok(values.to_vec());
        }
        let (mut fresh, rows) = (Self::new(&self.partial, self.stage)?, values[0].len());
        fresh.update_batch(values, &(0..rows).collect_vec(), keep, rows)?;
        fresh.state(EmitTo::All)
    }

    fn size(&self) -> usize {
        self.inner.size()
    }
}

/// For an aggregate without `GROUP BY`. The lock only makes it `Sync`, as DataFusion demands.
struct OneGroup(Mutex<Rolling>);

impl OneGroup {
    fn rolling(&self) -> MutexGuard<'_, Rolling> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl std::fmt::Debug for OneGroup {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("OneGroup")
    }
}

impl Accumulator for OneGroup {
    fn update_batch(&mut self, values: &[ArrayRef]) -> DfResult<()> {
        self.rolling().update_batch(values, &vec![0; values[0].len()], None, 1)
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> DfResult<()> {
        self.rolling().merge_batch(states, &vec![0; states[0].len()], 1)
    }

    fn state(&mut self) -> DfResult<Vec<ScalarValue>> {
        Ok(vec![ScalarValue::try_from_array(&self.rolling().packed()?, 0)?])
    }

    fn evaluate(&mut self) -> DfResult<ScalarValue> {
        ScalarValue::try_from_array(&self.rolling().evaluate(EmitTo::All)?, 0)
    }

    fn size(&self) -> usize {
        self.rolling().size()
    }
}
