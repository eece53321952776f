//! Rows that come from no stream: `VALUES`, or a series of numbers.

use std::sync::Arc;

use datafusion::physical_plan::ExecutionPlan;

use super::{Driver, Operator, Sink, Update};
use crate::Result;
use crate::state::{Change, Stack};

/// Its plan has one partition, and never waits.
pub(crate) struct Constant(pub Arc<dyn ExecutionPlan>);

impl Operator for Constant {
    fn driver(&self) -> Option<Driver> {
        None
    }

    fn update(&self, _: Update, _: &mut dyn Sink) -> Result<()> {
        Ok(())
    }

    fn recompute(&self, _: &[Stack], sink: &mut dyn Sink) -> Result<()> {
        let plan = datafusion::physical_plan::execution_plan::reset_plan_states(self.0.clone())?;
        let mut batches = futures::executor::block_on_stream(plan.execute(0, Arc::default())?);
        batches.try_for_each(|rows| sink.give(Change::added(rows?)))
    }
}
