//! A stream's events up to a position, as a table.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;
use dovetail_shared_logic::Position;
use dovetail_shared_logic::catalog::Stream;
use dovetail_storage::Storage;
use dovetail_storage::manifest::Manifest;
use itertools::Itertools;

use crate::bounds::Times;
use crate::events::{EventReader, Piece};
use crate::scan::{Rows, projected, scan_plan};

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
        self.storage.log.check(&self.manifest, self.stream.id)?;
        let (schema, _) = projected(&self.schema, projection)?;
        let columns = schema.fields().iter().map(|field| field.name().as_str());
        let reader = EventReader::new(&self.storage, &self.manifest, self.stream.id, columns)?;
        let time = self.schema.field_with_name(self.stream.event_time());
        let times = Arc::new(time.map_or_else(|_| Times::all(), |time| Times::of(time, filters)));
        let mut pieces = reader.pieces(&Position::default(), &self.position, times.span());
        pieces.retain(|piece| match piece {
            Piece::Master { file, .. } => times.meet(&(file.min_time..=file.max_time)),
            Piece::Log { .. } => true,
        });
        let partitions = session.config().target_partitions().min(pieces.len()).max(1);
        let partition = |first| -> Rows {
            let pieces = pieces.iter().skip(first).step_by(partitions).cloned().collect_vec();
            let (reader, times) = (reader.clone(), times.clone());
            Box::new(move || {
                let (reader, times) = (reader.clone(), times.clone());
                Box::new(pieces.clone().into_iter().flat_map(move |piece| reader.read_during(&piece, &times)))
            })
        };
        scan_plan(schema, (0..partitions).map(partition).collect(), true)
    }
}
