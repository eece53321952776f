//! Binding a plan's leaves to the data of one position.

use std::sync::Arc;

use arrow::array::{BinaryArray, RecordBatch};
use datafusion::catalog::TableProvider;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::datasource::{MemTable, provider_as_source};
use datafusion::logical_expr::{LogicalPlan, TableScan};
use dovetail_shared_logic::catalog::{SystemTable, ViewId};
use dovetail_shared_logic::plan::{self, Source, Table};
use dovetail_shared_logic::sql;
use dovetail_shared_logic::state::Stack;
use dovetail_shared_logic::{Error, Position, Result};
use dovetail_storage::Storage;
use dovetail_storage::manifest::Manifest;

use crate::event_table::EventTable;
use crate::part_table::{Form, PartTable};
use crate::pieces::takes_pieces;

pub struct Binding<'a> {
    pub storage: &'a Storage,
    pub manifest: &'a Arc<Manifest>,
    /// Streams are read up to here.
    pub position: &'a Position,
    pub stack: &'a dyn Fn(ViewId, usize) -> Result<Stack>,
    /// If set, parts are read at these keys alone.
    pub keys: Option<&'a Touched>,
    pub system: Option<&'a SystemRows>,
}

/// Makes the rows of a system table, or refuses its reader.
pub type SystemRows = Arc<dyn Fn(SystemTable) -> Result<RecordBatch> + Send + Sync>;

/// Some keys of a view's results, each with its part.
pub type Touched = [(usize, BinaryArray)];

pub struct Bound {
    pub plan: LogicalPlan,
    pub reads_events: bool,
    /// See [`sql::is_chain`].
    pub is_chain: bool,
    /// See [`crate::pieces`].
    pub in_pieces: bool,
}

impl Binding<'_> {
    /// Returns the optimized plan.
    pub fn bind(&self, plan: LogicalPlan) -> Result<Bound> {
        let mut reads_events = false;
        let plan = plan::expand(plan)?;
        let is_chain = sql::is_chain(&plan);
        let form = if is_chain && takes_pieces(&plan, self.stack) { Form::Pieces } else { Form::Finished };
        let plan = plan.transform_up(|plan| {
            let LogicalPlan::TableScan(scan) = &plan else { return Ok(Transformed::no(plan)) };
            let Some(Source { table, schema }) = Source::of(scan).cloned() else {
                return Ok(Transformed::no(plan));
            };
            let manifest = self.manifest.clone();
            let provider: Arc<dyn TableProvider> = match table {
                Table::Part { view, part } | Table::State { view, part } => Arc::new(PartTable {
                    stack: (self.stack)(view, part)?,
                    form: if matches!(table, Table::Part { .. }) { form } else { Form::States },
                    schema,
                    keys: self.keys.map(|keys| {
                        keys.iter().filter(|(of, _)| *of == part).map(|(_, keys)| keys.clone()).collect()
                    }),
                    lease: manifest,
                }),
                Table::System(table) => {
                    let refused = || Error::invalid(format!("{} cannot be read here", table.name()));
                    Arc::new(MemTable::try_new(schema, vec![vec![self.system.ok_or_else(refused)?(table)?]])?)
                }
                Table::Events(stream) | Table::Current(stream) => {
                    reads_events = true;
                    let (storage, position) = (self.storage.clone(), self.position.clone());
                    Arc::new(EventTable { storage, manifest, stream, position, schema })
                }
            };
            Ok(Transformed::yes(LogicalPlan::TableScan(TableScan {
                source: provider_as_source(provider),
                ..scan.clone()
            })))
        })?;
        let environment = &self.storage.environment;
        let plan =
            if is_chain { environment.optimize_chain(plan.data) } else { environment.optimize(plan.data) };
        Ok(Bound { plan: plan?, reads_events, is_chain, in_pieces: form == Form::Pieces })
    }
}
