//! A stream's events up to a position, as a table.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::ScalarValue;
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;
use dovetail_shared_logic::Position;
use dovetail_shared_logic::catalog::Stream;
use dovetail_storage::Storage;
use dovetail_storage::manifest::Manifest;
use itertools::Itertools;

use crate::bind::{Rows, projected, scan_plan};
use crate::bounds::Bounds;
use crate::events::EventReader;

pub struct EventTable {
    pub storage: Storage,
    pub manifest: Arc<Manifest>,
    pub stream: Arc<Stream>,
    pub position: Position,
    pub schema: SchemaRef,
}

impl std::fmt::Debug for EventTable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "events of {}", self.stream.name)
    }
}

#[async_trait]
impl TableProvider for EventTable {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        _limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let (schema, _) = projected(&self.schema, projection)?;
        let columns = schema.fields().iter().map(|field| field.name().as_str());
        let reader = EventReader::new(&self.storage, &self.manifest, self.stream.id, columns)?;
        let time = self.schema.field_with_name(self.stream.event_time());
        let bounds = time.map(|time| Bounds::of(time, filters)).unwrap_or_default();
        let micros = |bound, open| match bound {
            Some(ScalarValue::TimestampMicrosecond(Some(micros), _)) => micros,
            _ => open,
        };
        let times = micros(bounds.low, i64::MIN)..=micros(bounds.high, i64::MAX);
        let pieces = reader.pieces(&Position::default(), &self.position, times);
        let partitions = session.config().target_partitions().min(pieces.len()).max(1);
        let partition = |first| -> Rows {
            let (reader, pieces) =
                (reader.clone(), pieces.iter().skip(first).step_by(partitions).cloned().collect_vec());
            Box::new(move || {
                let reader = reader.clone();
                Box::new(pieces.clone().into_iter().flat_map(move |piece| reader.read(&piece)))
            })
        };
        scan_plan(schema, (0..partitions).map(partition).collect())
    }
}
