//! Whether a view can answer an aggregate, and from which of its columns.

use std::ops::Range;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, TableReference};
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::expr::AggregateFunction;
use itertools::Itertools;

use super::Candidate;
use super::clock::Clock;
use super::conditions::implies;
use super::grid::{ALWAYS, overlap};
use super::shape::Shape;
use super::steps::{Step, time_bound};
use crate::Result;

pub(super) struct Fit<'a> {
    pub candidate: &'a Candidate<'a>,
    /// Which of the view's groups count.
    pub conditions: Vec<Expr>,
    /// The query's keys, from the view's.
    pub keys: Vec<Expr>,
    /// For each of the query's calls, where its value comes from.
    pub calls: Vec<Call>,
    /// The event times that the query wants, but that fill no whole bucket of the view.
    pub edges: Vec<Range<i64>>,
}

pub(super) enum Call {
    /// What the view holds for its call of this number.
    Held(usize),
    /// The call itself, since it ignores repeats and its argument follows from the view's keys as shown.
    OnKeys(AggregateFunction, Box<Expr>),
}

impl Candidate<'_> {
    pub fn table(&self) -> TableReference {
        TableReference::bare(self.view.view.name.as_str())
    }

    /// A column of the view's state. It has a table's name, unlike the stream's columns.
    pub fn column(&self, index: usize) -> Expr {
        Column::new(Some(self.table()), self.summary.states.field(index).name()).into()
    }
}

impl<'a> Fit<'a> {
    pub fn new(query: &Shape, candidate: &'a Candidate<'a>) -> Result<Option<Self>> {
        let view = &candidate.summary.shape;
        if (view.stream.id, view.is_current) != (query.stream.id, query.is_current) {
            return Ok(None);
        }
        let is_implied = |kept: &Expr| query.conjuncts.iter().any(|wanted| implies(wanted, kept));
        if !view.conjuncts.iter().all(is_implied) {
            return Ok(None);
        }
        let is_open = |wanted: &&Expr| !view.conjuncts.iter().any(|kept| implies(kept, wanted));
        let open = query.conjuncts.iter().filter(is_open).collect_vec();
        let breadth = |set: &&Vec<Expr>| set.iter().filter(|key| key.as_literal().is_none()).count();
        for set in candidate.summary.sets.iter().sorted_by_key(breadth) {
            let mut keys = Keys::new(candidate, set);
            if let Some((fit, wanted)) = keys.fit(query, &open)
                && let Some(fit) = keys.bound(query, fit, wanted)?
            {
                return Ok(Some(fit));
            }
        }
        Ok(None)
    }
}

/// Restates expressions on a stream's columns as expressions on the key of one grouping set.
struct Keys<'a> {
    candidate: &'a Candidate<'a>,
    set: &'a [Expr],
    /// The finest buckets of each timestamp column that is not a key itself.
    clocks: Vec<Clock<'a>>,
}

impl<'a> Keys<'a> {
    fn new(candidate: &'a Candidate<'a>, set: &'a [Expr]) -> Self {
        let is_key = |name: &str| set.iter().filter_map(Expr::try_as_col).any(|key| key.name() == name);
        let clocks = set.iter().enumerate().filter_map(|(index, key)| {
            let Step { column, grid, trusted, is_start } = Step::of(key, &candidate.summary.shape.schema)?;
            let (key, kind) =
                (candidate.column(index), candidate.summary.states.field(index).data_type().clone());
            (is_start && !is_key(column)).then_some(Clock {
                column,
                grid,
                trusted,
                is_used: false,
                index,
                key,
                kind,
            })
        });
        let clocks =
            clocks.sorted_by_key(|clock| clock.grid.length()).unique_by(|clock| clock.column).collect();
        Self { candidate, set, clocks }
    }

    fn clock(&mut self, column: &str) -> Option<&mut Clock<'a>> {
        self.clocks.iter_mut().find(|clock| clock.column == column)
    }

    /// The fit apart from the bounds on event time, and the times that those let through.
    fn fit(&mut self, query: &Shape, open: &[&Expr]) -> Option<(Fit<'a>, Range<i64>)> {
        let candidate = self.candidate;
        let (mut conditions, mut wanted) = (Vec::new(), ALWAYS);
        for condition in open {
            if let Some((column, range)) = time_bound(condition)
                && column == query.stream.event_time()
                && let Some(clock) = self.clock(column)
            {
                clock.is_used = true;
                wanted = overlap(&wanted, &range);
            } else {
                conditions.push(self.restate(condition)?);
            }
        }
        if candidate.summary.sets.len() > 1 {
            conditions.push(candidate.column(self.set.len() - 1).eq(self.set.last()?.clone()));
        }
        let keys = query.keys.iter().map(|key| self.group_key(key)).collect::<Option<_>>()?;
        let calls = query.calls.iter().map(|call| self.call(call)).collect::<Option<_>>()?;
        Some((Fit { candidate, conditions, keys, calls, edges: Vec::new() }, wanted))
    }

    /// Splits the `wanted` event times into the view's whole buckets and the edges beside them.
    fn bound(&self, query: &Shape, mut fit: Fit<'a>, wanted: Range<i64>) -> Result<Option<Fit<'a>>> {
        for clock in self.clocks.iter().filter(|clock| clock.is_used) {
            // Only event time prunes a scan, and only it is never NULL.
            if clock.column != query.stream.event_time() {
                if clock.covers(&ALWAYS, self.candidate.stack)? {
                    continue;
                }
                return Ok(None);
            }
            let is_covered = clock.covers(&wanted, self.candidate.stack)?;
            let usable = if is_covered { wanted.clone() } else { overlap(&wanted, &clock.trusted) };
            let Some(whole) = clock.grid.within(&usable) else { return Ok(None) };
            let Some(conditions) = clock.select(&whole) else { return Ok(None) };
            fit.conditions.extend(conditions);
            fit.edges = vec![wanted.start..whole.start, whole.end..wanted.end];
            fit.edges.retain(|edge| !edge.is_empty());
        }
        // Finding the current rows of an edge would take a scan of all history.
        Ok((fit.edges.is_empty() || !query.is_current).then_some(fit))
    }

    fn call(&mut self, call: &Expr) -> Option<Call> {
        if let Some(number) = self.candidate.summary.shape.calls.iter().position(|kept| kept == call) {
            return Some(Call::Held(number));
        }
        let Expr::AggregateFunction(call) = call else { return None };
        let params = &call.params;
        let ignores_repeats =
            params.distinct || matches!(call.func.name(), "min" | "max" | "approx_distinct");
        match &params.args[..] {
            [argument] if ignores_repeats && params.filter.is_none() && params.order_by.is_empty() => {
                Some(Call::OnKeys(call.clone(), Box::new(self.restate(argument)?)))
            }
            _ => None,
        }
    }

    fn group_key(&mut self, key: &Expr) -> Option<Expr> {
        match self.set.iter().position(|kept| kept == key) {
            Some(index) => Some(self.candidate.column(index)),
            None => self.restate(key),
        }
    }

    /// `None` if the value of `expr` may differ between two events of one group.
    fn restate(&mut self, expr: &Expr) -> Option<Expr> {
        let mut is_whole = true;
        let restated = expr.clone().transform_down(|expr| {
            if let Some(restated) = self.key(&expr).or_else(|| self.step(&expr)) {
                return Ok(Transformed::new(restated, true, TreeNodeRecursion::Jump));
            }
            is_whole &= !matches!(expr, Expr::Column(_));
            Ok(Transformed::no(expr))
        });
        restated.ok().filter(|_| is_whole).map(|restated| restated.data)
    }

    /// A group of floats holds both zeros, which an expression could tell apart.
    fn key(&self, expr: &Expr) -> Option<Expr> {
        let index = self.set.iter().position(|key| key == expr && key.as_literal().is_none())?;
        let kind = self.candidate.summary.states.field(index).data_type();
        (!kind.is_floating() && !kind.is_nested()).then(|| self.candidate.column(index))
    }

    /// An expression that is the same throughout each bucket can be computed from the bucket's start.
    fn step(&mut self, expr: &Expr) -> Option<Expr> {
        let clock = if let Some(step) = Step::of(expr, &self.candidate.summary.shape.schema) {
            let clock = self.clock(step.column).filter(|clock| clock.grid.nests_in(step.grid))?;
            clock.trusted = overlap(&clock.trusted, &step.trusted);
            clock
        } else if let Some((column, range)) = time_bound(expr) {
            let bound = if range.start == ALWAYS.start { range.end } else { range.start };
            self.clock(column).filter(|clock| clock.grid.starts_at(bound))?
        } else if let Expr::IsNull(time) | Expr::IsNotNull(time) = expr {
            self.clock(time.try_as_col()?.name())?
        } else {
            return None;
        };
        clock.is_used = true;
        let restated = expr.clone().transform_up(|expr| match expr {
            Expr::Column(_) => Ok(Transformed::yes(clock.start())),
            _ => Ok(Transformed::no(expr)),
        });
        restated.ok().map(|restated| restated.data)
    }
}
