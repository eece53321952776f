//! An aggregate in terms of its stream's columns, in a form in which equal meanings tend to be equal.
//!
//! Projections and aliases are seen through, columns lose their table's name, and constants are folded.

use std::sync::Arc;

use arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, DFSchemaRef};
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::utils::{grouping_set_to_exprlist, split_conjunction_owned};
use datafusion::logical_expr::{Aggregate, Expr, LogicalPlan, Projection, ident, lit};

use crate::Result;
use crate::catalog::{Stream, hidden};
use crate::meaning::{count_nodes, tidy};
use crate::plan::{Source, Table};
use crate::state::Partial;

/// Nested projections can double an expression at each level, so it may gain only this many nodes.
const MAX_INLINED_NODES: usize = 512;

pub(super) struct Shape {
    pub stream: Arc<Stream>,
    /// Whether the rows are a keyed stream's current ones.
    pub is_current: bool,
    /// The stream's columns, the hidden ones included.
    pub schema: DFSchemaRef,
    /// What all rows satisfy.
    pub conjuncts: Vec<Expr>,
    /// The distinct expressions of `GROUP BY`.
    pub keys: Vec<Expr>,
    pub calls: Vec<Expr>,
}

/// What one part of groups holds.
pub(in crate::view) struct Summary {
    pub(super) shape: Shape,
    pub(super) calls: Vec<Held>,
    /// The key of each grouping set. With several sets, a key ends in a constant that names its set.
    pub(super) sets: Vec<Vec<Expr>>,
    /// The key columns, then each call's state.
    pub(super) states: SchemaRef,
}

/// Where a view has what it knows of one aggregate call.
pub(in crate::view) enum Held {
    /// In the call's state, which is made from these columns.
    State(Partial, Vec<Expr>),
    /// In a part that holds each group's key with each distinct `value`. The call has no `FILTER`: where that fails, the
    /// value is NULL.
    Values { part: usize, call: AggregateFunction, value: Expr, kind: DataType },
}

impl Summary {
    /// `sets` and `calls` have expressions on the aggregate's input.
    pub fn new(
        aggregate: &Aggregate,
        sets: &[&[Expr]],
        mut calls: Vec<Held>,
        states: SchemaRef,
    ) -> Option<Self> {
        let shape = Shape::of(aggregate).ok()??;
        let chain = Chain::under(aggregate).ok()??;
        let sets = sets.iter().map(|keys| chain.resolve_all(*keys, 0).ok()?).collect::<Option<_>>()?;
        for call in &mut calls {
            match call {
                Held::State(_, input) => *input = chain.resolve_all(&*input, 0).ok()??,
                Held::Values { value, .. } => *value = chain.resolve(value.clone(), 0).ok()??,
            }
        }
        Some(Self { shape, calls, sets, states })
    }
}

impl Shape {
    /// `None` unless the aggregate reads one stream through filters and projections, and all of it follows
    /// from single events.
    pub fn of(aggregate: &Aggregate) -> Result<Option<Self>> {
        let Some(chain) = Chain::under(aggregate)? else { return Ok(None) };
        let mut conjuncts = Vec::new();
        for (depth, node) in chain.nodes.iter().enumerate() {
            if let LogicalPlan::Filter(filter) = node {
                // One at a time, so that the form of a condition does not depend on its neighbours.
                let written = split_conjunction_owned(filter.predicate.clone());
                let Some(resolved) = chain.resolve_all(&written, depth)? else { return Ok(None) };
                conjuncts.extend(resolved.into_iter().flat_map(split_conjunction_owned));
            }
        }
        conjuncts.retain(|conjunct| *conjunct != lit(true));
        let keys = chain.resolve_all(grouping_set_to_exprlist(&aggregate.group_expr)?, 0)?;
        let calls = chain.resolve_all(&aggregate.aggr_expr, 0)?;
        let Chain { stream, is_current, schema, .. } = chain;
        Ok(keys.zip(calls).map(|(keys, calls)| Self { stream, is_current, schema, conjuncts, keys, calls }))
    }
}

/// The filters and projections between an aggregate and the scan of a stream.
struct Chain<'a> {
    /// From the aggregate's input down to the scan.
    nodes: Vec<&'a LogicalPlan>,
    stream: Arc<Stream>,
    is_current: bool,
    schema: DFSchemaRef,
}

impl<'a> Chain<'a> {
    fn under(aggregate: &'a Aggregate) -> Result<Option<Self>> {
        let (mut node, mut nodes) = (aggregate.input.as_ref(), Vec::new());
        let scan = loop {
            nodes.push(node);
            node = match node {
                LogicalPlan::Filter(filter) => &filter.input,
                LogicalPlan::Projection(projection) => &projection.input,
                LogicalPlan::TableScan(scan) if scan.filters.is_empty() && scan.fetch.is_none() => {
                    break scan;
                }
                _ => return Ok(None),
            };
        };
        let (stream, is_current) = match Source::of(scan).map(|source| &source.table) {
            Some(Table::Events(stream)) => (stream.clone(), false),
            Some(Table::Current(stream)) => (stream.clone(), true),
            _ => return Ok(None),
        };
        let schema = Arc::new(DFSchema::try_from(stream.schema_with(&hidden::ALL))?);
        Ok(Some(Self { nodes, stream, is_current, schema }))
    }

    fn resolve_all<'e>(
        &self,
        exprs: impl IntoIterator<Item = &'e Expr>,
        depth: usize,
    ) -> Result<Option<Vec<Expr>>> {
        exprs.into_iter().map(|expr| self.resolve(expr.clone(), depth)).collect()
    }

    /// Restates an expression on the output of the node at `depth`.
    fn resolve(&self, mut expr: Expr, depth: usize) -> Result<Option<Expr>> {
        let mut room = MAX_INLINED_NODES;
        for node in &self.nodes[depth..] {
            let mut fits = true;
            let below = expr.transform_up(|expr| {
                let Expr::Column(column) = &expr else { return Ok(Transformed::no(expr)) };
                let index = node.schema().index_of_column(column)?;
                Ok(Transformed::yes(match node {
                    LogicalPlan::Projection(Projection { expr: outputs, .. }) => {
                        let output = outputs[index].clone().unalias();
                        let Some(left) = room.checked_sub(count_nodes(&output) - 1) else {
                            fits = false;
                            return Ok(Transformed::new(expr, false, TreeNodeRecursion::Stop));
                        };
                        room = left;
                        output
                    }
                    LogicalPlan::TableScan(_) => ident(column.name()),
                    _ => expr,
                }))
            })?;
            if !fits {
                return Ok(None);
            }
            expr = below.data;
        }
        let folded = expr
            .unalias_nested()
            .data
            .transform_up(|part| Ok(Transformed::yes(crate::meaning::fold(part))))?
            .data;
        Ok(Some(tidy(folded)?).filter(|expr| !expr.is_volatile()))
    }
}
