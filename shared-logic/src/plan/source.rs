//! The leaves of unbound plans.

use std::any::Any;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::logical_expr::{TableScan, TableSource};

use crate::catalog::{Stream, SystemTable, ViewId};

#[derive(Clone, Debug)]
pub enum Table {
    /// Every event of a stream.
    Events(Arc<Stream>),
    /// The events of a keyed stream that count: one for each key, deletions left out.
    Current(Arc<Stream>),
    /// The rows that one part of a view's state stands for.
    Part {
        view: ViewId,
        part: usize,
    },
    /// The keys of a part of groups, with the state of each aggregate.
    State {
        view: ViewId,
        part: usize,
    },
    System(SystemTable),
}

#[derive(Clone, Debug)]
pub struct Source {
    pub table: Table,
    pub schema: SchemaRef,
}

impl Source {
    /// What a stream's name stands for, with the chosen hidden columns.
    pub fn stream(stream: Arc<Stream>, hidden: &[&str]) -> Self {
        let schema = stream.schema_with(hidden);
        let table = if stream.key().is_empty() { Table::Events(stream) } else { Table::Current(stream) };
        Self { table, schema }
    }

    pub fn of(scan: &TableScan) -> Option<&Self> {
        (scan.source.as_ref() as &dyn Any).downcast_ref()
    }
}

impl TableSource for Source {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }
}
