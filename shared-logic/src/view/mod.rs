//! The view compiler, and the one way in which any layer turns events into state.
//!
//! A view's SQL becomes three stages. *Input* is row-wise: feeds that filter, project and unnest rows on their
//! way into a part. *State* is the parts, each with its [`Keeper`]. *Finish* is a logical plan over the parts
//! that hold results, which runs at query time. Other parts are indexes, which later feeds draw on: the
//! current rows of a keyed stream, the sides of a join, the input of an aggregate that cannot subtract.

mod compile;
mod difference;
mod explain;
mod feed;
mod join;
mod key;
pub mod route;
mod update;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::logical_expr::LogicalPlan;
pub use difference::{Difference, approximate_columns};
use feed::{Feed, Origin};
use itertools::Itertools;
pub use key::key_columns;
pub use update::Events;

use crate::catalog::{Catalog, Mode, StreamId, View, ViewId};
use crate::meaning::{Audience, Output, Presenter, Resolved, Zone};
use crate::sql::{Definition, Planner};
use crate::state::{Keeper, Stack};
use crate::{Environment, Error, Result};

/// Checks a definition, and records what it depends on. Materialized SQL that cannot be kept exact is refused.
pub fn define(
    environment: &Environment,
    catalog: &Catalog,
    id: ViewId,
    name: &str,
    query: &str,
    mode: Option<Mode>,
) -> Result<View> {
    let Definition { resolved, mentions, .. } =
        Planner::inlining(environment, catalog).definition(query, &BTreeMap::new())?;
    if let Some(twice) = resolved.columns.iter().map(|column| &column.label).duplicates().next() {
        return Err(Error::invalid(format!("the view has two columns named {twice:?}; rename one with AS")));
    }
    let view = View {
        id,
        name: name.into(),
        query: query.into(),
        mode,
        streams: mentions.streams,
        views: mentions.views,
        changelog: None,
    };
    environment.check_runnable(resolved.plan)?;
    if mode.is_some() {
        CompiledView::new(environment, catalog, &Arc::new(view.clone()))?;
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
    /// For a view in batch mode, the query over raw events whose rows are its only part.
    pub plain: Option<LogicalPlan>,
    /// The columns that the view reads of each stream.
    pub inputs: BTreeMap<StreamId, BTreeSet<String>>,
    /// Stands for all that decides what its state means. State with another fingerprint is rebuilt.
    pub fingerprint: u64,
    derived: Vec<update::Derived>,
}

pub struct Part {
    pub keeper: Arc<dyn Keeper>,
    /// Set if the finish stage reads this part. Otherwise it is an index, which only updates read.
    pub result: Option<ResultColumns>,
    feeds: Vec<Feed>,
    /// The parts that its keeper needs in order to take rows back.
    support: Vec<usize>,
    explanation: explain::Explanation,
    /// Set if queries on a stream may be routed to this part.
    summary: Option<route::Summary>,
}

pub struct ResultColumns {
    pub schema: SchemaRef,
    /// What the view's SQL calls each column.
    pub names: Vec<String>,
    /// Which columns come from sketches, and so may differ between two computations.
    pub approximate: Vec<bool>,
}

impl CompiledView {
    pub fn new(environment: &Environment, catalog: &Catalog, view: &Arc<View>) -> Result<Self> {
        compile::compile(
            environment,
            Planner::inlining(environment, catalog).definition(&view.query, &view.streams)?,
            view,
        )
    }

    /// The state before any event.
    pub fn empty(&self) -> Vec<Stack> {
        self.parts.iter().map(|part| Stack::new(part.keeper.clone())).collect()
    }

    /// Whether the speed layer keeps the view current.
    pub fn is_live(&self) -> bool {
        self.plain.is_none()
    }

    /// Whether the state of later events can be computed alone and simply stacked on that of earlier ones.
    pub fn is_additive(&self) -> bool {
        self.is_live() && self.derived.is_empty()
    }

    pub fn reads(&self, stream: StreamId) -> bool {
        self.inputs.contains_key(&stream)
    }
}

impl Part {
    pub fn reads(&self, stream: StreamId) -> bool {
        self.feeds
            .iter()
            .any(|feed| matches!(feed.origin, Origin::Events { stream: read, .. } if read == stream))
    }
}
