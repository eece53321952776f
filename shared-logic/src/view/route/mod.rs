//! Routing: answering an aggregate on a stream from the state of a view that the query does not name.
//!
//! The aggregate and each view are described in terms of the stream's columns ([`shape`]). A view fits if it
//! holds all the rows that the query wants, in groups that the query's filters and keys never split ([`fit`]).
//! The aggregate then merges those groups' states, with the events of any bucket that a time bound cuts
//! ([`plan`]). Whatever cannot be shown to give the same answer is left to scan raw events.

mod clock;
mod conditions;
mod fit;
mod grid;
mod plan;
mod shape;
mod steps;

use std::collections::BTreeSet;
use std::ops::Range;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, LogicalPlan};
use fit::Fit;
use shape::Shape;
pub(super) use shape::{Held, Summary};

use super::CompiledView;
use crate::Result;
use crate::catalog::{Stream, StreamId};
use crate::plan::{SessionWindow, Source, Table};
use crate::state::Stack;

/// What one snapshot offers to a query.
pub struct Router<'a> {
    /// The views that have not failed, each with its state.
    pub views: Vec<(&'a CompiledView, &'a [Stack])>,
    /// About how many events of a stream have their time in a range.
    pub events: &'a dyn Fn(StreamId, &Range<i64>) -> u64,
    /// Whether a view holds any expired event that meets some conditions on a stream. A query must not see those.
    pub holds_expired: &'a dyn Fn(&CompiledView, &Stream, &[Expr]) -> bool,
}

pub struct Routed {
    pub plan: LogicalPlan,
    /// The names of the views that stand in for streams.
    pub views: BTreeSet<String>,
}

/// One part of a view that a query might read.
struct Candidate<'a> {
    view: &'a CompiledView,
    part: usize,
    summary: &'a Summary,
    stack: &'a Stack,
}

/// Whether `plan` aggregates and reads a stream. This test is all that routing costs any other plan.
pub fn may_route(plan: &LogicalPlan) -> bool {
    let (mut aggregates, mut reads_stream) = (false, false);
    let walked = plan.apply(|plan| {
        aggregates |= matches!(plan, LogicalPlan::Aggregate(_));
        reads_stream |= matches!(plan, LogicalPlan::TableScan(scan)
            if matches!(Source::of(scan), Some(Source { table: Table::Events(_) | Table::Current(_), .. })));
        Ok(TreeNodeRecursion::Continue)
    });
    walked.is_ok() && aggregates && reads_stream
}

impl Router<'_> {
    /// Returns `None` if no view can answer any of it.
    pub fn route(&self, environment: &crate::Environment, plan: &LogicalPlan) -> Result<Option<Routed>> {
        let candidates = self.candidates();
        if candidates.is_empty() {
            return Ok(None);
        }
        let mut views = BTreeSet::new();
        let plan = environment.analyze(plan.clone())?.transform_down(|plan| {
            let LogicalPlan::Aggregate(aggregate) = &plan else { return Ok(Transformed::no(plan)) };
            // Sessions are not made of a view's groups.
            let (Some(query), None) = (Shape::of(aggregate)?, SessionWindow::of(aggregate)?) else {
                return Ok(Transformed::no(plan));
            };
            let Some(fit) = self.cheapest(&query, &candidates)? else { return Ok(Transformed::no(plan)) };
            views.insert(fit.candidate.view.view.name.clone());
            Ok(Transformed::new(plan::roll_up(aggregate, &query, &fit)?, true, TreeNodeRecursion::Jump))
        })?;
        Ok(plan.transformed.then_some(Routed { plan: plan.data, views }))
    }

    /// Smallest first. A view in batch mode has no summaries.
    fn candidates(&self) -> Vec<Candidate<'_>> {
        let mut candidates = Vec::new();
        for &(view, stacks) in &self.views {
            for (part, stack) in stacks.iter().enumerate() {
                let summary = view.parts[part].summary.as_ref();
                candidates.extend(summary.map(|summary| Candidate { view, part, summary, stack }));
            }
        }
        candidates.sort_by_cached_key(|candidate| candidate.stack.entries());
        candidates
    }

    /// The fit that reads least. Raw events count too, or a view by month would win with weeks of edges.
    fn cheapest<'a>(&self, query: &Shape, candidates: &'a [Candidate]) -> Result<Option<Fit<'a>>> {
        let mut best: Option<(u64, Fit)> = None;
        for candidate in candidates {
            let is_better = |cost| best.as_ref().is_none_or(|(least, _)| cost < *least);
            let entries = candidate.stack.entries();
            if !is_better(entries) {
                break;
            }
            if (self.holds_expired)(candidate.view, &query.stream, &query.conjuncts) {
                continue;
            }
            let Some(fit) = Fit::new(query, candidate)? else { continue };
            let edges = fit.edges.iter().map(|edge| (self.events)(query.stream.id, edge));
            let cost = entries + edges.sum::<u64>();
            if is_better(cost) {
                best = Some((cost, fit));
            }
        }
        Ok(best.map(|(_, fit)| fit))
    }
}
