//! The view compiler, and the one way in which any layer turns events into state.
//!
//! A view's SQL becomes *parts* of state, with pipelines and [operators](crate::operators) between them, and a *finish*:
//! a plan over the parts that hold results, which runs at query time.
//!
//! ```text
//! SELECT kind, sum(v) / 2 FROM facts JOIN kinds USING (k) GROUP BY kind
//!
//! facts ─► part 0, by k ─┐
//!                        ├─ Join ─► part 2, sum(v) by kind ─► finish: sum / 2
//! kinds ─► part 1, by k ─┘
//! ```
//!
//! The last part holds the errors of rows on which the SQL fails. The view fails for as long as it holds any.

mod collectors;
mod compile;
mod difference;
mod explain;
mod key;
mod lineage;
mod recipe;
pub mod route;
mod winners;
mod work;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::SchemaRef;
pub use collectors::{Collectors, Events, Room, Spill, Stage};
use datafusion::logical_expr::LogicalPlan;
pub use difference::{Difference, approximate_columns};
use itertools::Itertools;
pub use key::key_columns;
pub use lineage::Tests;
pub use recipe::Intake;
pub use winners::Winners;
pub use work::Work;

use crate::catalog::{Catalog, Mode, StreamId, View, ViewId};
use crate::meaning::{Audience, Output, Presenter, Resolved, Zone};
use crate::operators::Operator;
use crate::operators::pipeline::{Pipeline, Route};
use crate::sql::{Definition, Planner};
use crate::state::{Cursor, Encoded, Merger, Stack};
use crate::{Environment, Error, Result};

/// Checks a definition, and records what it depends on.
pub fn define(
    environment: &Environment,
    catalog: &Catalog,
    id: ViewId,
    name: &str,
    query: &str,
    mode: Option<Mode>,
) -> Result<View> {
    let mut definition = Planner::inlining(environment, catalog).definition(query, &BTreeMap::new())?;
    let Definition { resolved, mentions, .. } = &mut definition;
    if let Some(twice) = resolved.columns.iter().map(|column| &column.label).duplicates().next() {
        return Err(Error::invalid(format!("the view has two columns named {twice:?}; rename one with AS")));
    }
    let mut view = View {
        id,
        name: name.into(),
        query: query.into(),
        mode,
        streams: std::mem::take(&mut mentions.streams),
        views: std::mem::take(&mut mentions.views),
        functions: std::mem::take(&mut mentions.functions),
        sinks: Vec::new(),
        policies: Vec::new(),
        changelog: None,
        indexes: Vec::new(),
        reads_whole_views: false,
    };
    let expires =
        |id: &StreamId| catalog.stream(*id).is_some_and(|stream| stream.options.retention.is_some());
    let lower = catalog.below(&view).into_iter().skip(1).filter(|lower| lower.mode.is_some());
    view.reads_whole_views = lower.flat_map(|lower| catalog.read_by(lower)).any(|stream| expires(&stream));
    environment.check_runnable(resolved.plan.clone())?;
    if mode.is_some() {
        let view = Arc::new(view.clone());
        let compiled = match view.reads_whole_views {
            true => CompiledView::new(environment, catalog, &view),
            false => compile::compile(environment, definition, &view),
        };
        environment.check_runnable(compiled?.finish.plan)?;
    }
    Ok(view)
}

/// The columns of a view.
pub fn schema(
    environment: &Environment,
    catalog: &Catalog,
    view: &View,
    audience: Audience,
) -> Result<SchemaRef> {
    let columns = Planner::inlining(environment, catalog).view(view)?.columns.into_iter();
    let columns = columns.map(|column| Output { name: column.label.clone(), ..column }).collect_vec();
    Ok(Presenter::new(&columns, audience, Zone::UTC)?.schema)
}

pub struct CompiledView {
    pub view: Arc<View>,
    /// A part draws only on earlier ones.
    pub parts: Vec<Part>,
    /// The view's rows, from the parts that hold results.
    pub finish: Resolved,
    /// The same rows from each of its indexes.
    pub indexes: Vec<Resolved>,
    /// For a view in batch mode, the query over raw events whose rows are its first part.
    pub plain: Option<LogicalPlan>,
    /// The columns that the view reads of each stream.
    pub inputs: BTreeMap<StreamId, BTreeSet<String>>,
    /// Stands for all that decides what its state means. State with another fingerprint is rebuilt.
    pub fingerprint: u64,
    /// Where what expired events have added is kept.
    pub intakes: Vec<Intake>,
    pub work: Work,
    events: BTreeMap<StreamId, Pipeline>,
    nodes: Vec<Node>,
}

/// An operator, and where its rows go.
struct Node {
    operator: Box<dyn Operator>,
    /// The parts that it reads.
    inputs: Vec<usize>,
    pipeline: Pipeline,
    /// The first part that its rows reach. It runs just before that is closed.
    first_reached: Option<usize>,
}

pub struct Part {
    pub merger: Arc<dyn Merger>,
    pub role: Role,
    explanation: explain::Explanation,
    /// Set if queries on a stream may be routed to this part.
    summary: Option<route::Summary>,
    routes: Vec<Route>,
}

/// Who reads a part.
pub enum Role {
    /// Only operators.
    Internal,
    /// The finish.
    Result(ResultColumns),
    /// The finish of one of the view's indexes.
    Index,
    /// Operators, and routed queries, which roll up its groups or its distinct values.
    Routed,
    Errors,
}

pub struct ResultColumns {
    /// What the view's SQL calls each column.
    pub names: Vec<String>,
    /// Which columns may differ between two computations, since they come from sketches.
    pub approximate: Vec<bool>,
    /// Whether sketches also decide which rows there are.
    pub has_approximate_rows: bool,
    /// Whether its values keep every bit when its entries merge.
    pub is_repeatable: bool,
}

impl Part {
    pub fn result(&self) -> Option<&ResultColumns> {
        match &self.role {
            Role::Result(columns) => Some(columns),
            _ => None,
        }
    }

    /// Whether any query reads it, so that replicas need it.
    pub fn is_served(&self) -> bool {
        !matches!(self.role, Role::Internal)
    }

    /// Whether it is read by ranges and columns, and never by scattered keys.
    pub fn is_scanned(&self) -> bool {
        matches!(self.role, Role::Result(_) | Role::Index)
    }
}

impl CompiledView {
    pub fn new(environment: &Environment, catalog: &Catalog, view: &Arc<View>) -> Result<Self> {
        let planner = Planner::inlining(environment, catalog).compiling(view);
        compile::compile(environment, planner.definition(&view.query, &view.streams)?, view)
    }

    /// The view as operators would keep it, even in batch mode. Only that form can hold expired history.
    pub fn live(environment: &Environment, catalog: &Catalog, view: &Arc<View>) -> Result<Self> {
        Self::new(environment, catalog, &Arc::new(View { mode: Some(Mode::Lambda), ..View::clone(view) }))
    }

    /// A stack for each part, with no runs.
    pub fn empty(&self) -> Vec<Stack> {
        self.parts.iter().map(|part| Stack::new(part.merger.clone())).collect()
    }

    /// Whether the speed layer keeps the view current.
    pub fn is_live(&self) -> bool {
        self.plain.is_none()
    }

    /// Whether the state of later events can be computed alone and simply stacked on that of earlier ones.
    pub fn is_additive(&self) -> bool {
        self.is_live() && self.nodes.is_empty()
    }

    pub fn reads(&self, stream: StreamId) -> bool {
        self.inputs.contains_key(&stream)
    }

    pub fn errors_part(&self) -> usize {
        self.parts.len() - 1
    }

    /// Fails with the first error that the stack of the last part holds.
    pub fn check(errors: &Stack) -> Result<()> {
        let (mut cursor, mut first) = (Cursor::new(&[errors], None), Encoded::default());
        let Some(key) = cursor.first(&[], &[])? else { return Ok(()) };
        first.push(key, 1);
        let rows = first.decode(errors.merger.layout())?.1.rows;
        Err(Error::invalid(rows.column(0).as_string::<i32>().value(0)))
    }
}
