//! The physical scan that both kinds of table share: partitions that are read by iterators.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::error::Result as DfResult;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use dovetail_storage::log::Batches;
use futures::{StreamExt, TryStreamExt, stream};

use crate::read_ahead::read_ahead;

pub fn projected(schema: &SchemaRef, projection: Option<&Vec<usize>>) -> DfResult<(SchemaRef, Vec<usize>)> {
    let columns = projection.cloned().unwrap_or_else(|| (0..schema.fields().len()).collect());
    Ok((Arc::new(schema.project(&columns)?), columns))
}

/// Starts reading one partition of a table.
pub type Rows = Box<dyn Fn() -> Batches + Send + Sync>;

/// Reading blocks the thread that polls it, which is why queries have a runtime of their own.
pub fn scan_plan(
    schema: SchemaRef,
    partitions: Vec<Rows>,
    is_costly: bool,
) -> DfResult<Arc<dyn ExecutionPlan>> {
    let reads_ahead = is_costly && partitions.len() == 1;
    let partition =
        |rows| Arc::new(Partition { schema: schema.clone(), rows, reads_ahead }) as Arc<dyn PartitionStream>;
    let partitions = partitions.into_iter().map(partition).collect();
    Ok(Arc::new(StreamingTableExec::try_new(schema, partitions, None, [], false, None)?))
}

struct Partition {
    schema: SchemaRef,
    rows: Rows,
    /// Set if it is costly to read and the only one of its table, which leaves other cores idle.
    reads_ahead: bool,
}

impl std::fmt::Debug for Partition {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Partition")
    }
}

impl PartitionStream for Partition {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let rows = (self.rows)();
        let batches = if self.reads_ahead { read_ahead(rows).boxed() } else { stream::iter(rows).boxed() };
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), batches.err_into()))
    }
}
