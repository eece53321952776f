//! Compiling an aggregate into a part of groups, and into an operator if another one consumes its rows.
//!
//! One part holds all the calls. Those whose rows are [thinned out](super::calls) get them by a route of their own, on
//! which every other call's filter is false.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Field};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::utils::grouping_set_to_exprlist;
use datafusion::logical_expr::{Aggregate, Expr, ExprSchemable, GroupingSet, ident, lit, when};
use datafusion::physical_expr::expressions;
use itertools::Itertools;

use super::calls::{Call, Thinning};
use super::input::{column, null};
use super::{Compiler, Input, names, types, unstorable};
use crate::catalog::timestamp_type;
use crate::meaning::compile;
use crate::operators::{self, pipeline::Step};
use crate::plan::SessionWindow;
use crate::state::{Groups, Multiset, Partial, assemble, nullable_schema};
use crate::view::Role;
use crate::view::route::{Held, Summary};
use crate::{Error, Result};

/// Each event updates one group in every set.
const MAX_GROUPING_SETS: usize = 256;

pub(super) struct Grouped {
    pub part: usize,
    /// Of its finished rows, which have the aggregate's columns at `indexes`.
    pub types: Vec<DataType>,
    pub indexes: Vec<usize>,
    pub is_repeatable: bool,
}

/// Input rows: the key, and then each value that any call needs.
struct Rows {
    input: Input,
    key_columns: usize,
    values: Vec<Expr>,
}

impl Rows {
    fn index(&self, value: &Expr) -> usize {
        self.key_columns + self.values.iter().position(|known| known == value).unwrap_or_default()
    }

    /// As the part takes them, for the calls with this `thinning` alone.
    fn for_calls(self, calls: &[Call], thinning: Option<&Thinning>, is_filtered: bool) -> Result<Input> {
        let mut columns = (0..self.key_columns).map(column).collect_vec();
        let mut types = self.input.types[..self.key_columns].to_vec();
        for call in calls {
            let is_served = call.thinning.as_ref() == thinning;
            for (value, kind) in call.values.iter().zip(&call.types) {
                columns.push(if is_served { column(self.index(value)) } else { null(kind)? });
                types.push(kind.clone());
            }
            let filter = match &call.filter {
                Some(filter) if is_served && thinning.is_none() => Some(column(self.index(filter))),
                _ => is_filtered.then(|| expressions::lit(is_served)),
            };
            types.extend(filter.as_ref().map(|_| DataType::Boolean));
            columns.extend(filter);
        }
        Ok(self.input.expand(vec![columns], types))
    }
}

impl Compiler<'_> {
    /// The rows of an aggregate, for the operators above it.
    pub(super) fn consumed(&mut self, aggregate: &Aggregate) -> Result<Input> {
        let has_plain_keys = !matches!(aggregate.group_expr[..], [] | [Expr::GroupingSet(_)]);
        if aggregate.aggr_expr.is_empty() && has_plain_keys && SessionWindow::of(aggregate)?.is_none() {
            let keys =
                self.input(&aggregate.input)?.project(&aggregate.group_expr, aggregate.input.schema())?;
            let holds = format!("how often each ({}) is there", names::of_schema(&aggregate.schema));
            return Ok(self.distinct(&keys, holds)?.0);
        }
        let Grouped { part, types, indexes, is_repeatable } = self.groups(aggregate, false)?;
        let given = (!is_repeatable).then_some(self.parts.len());
        let operator = operators::Aggregate { part, given, rows: Multiset::new(types.clone(), &[])? };
        let rows = self.operator(operator, &[part], types, true);
        if given.is_some() {
            let holds =
                format!("the rows that part {part} has given, which could not be made again to the last bit");
            self.multiset(&rows, &[], holds, "one lookup for each group that changes")?;
        }
        Ok(rows.select(&indexes))
    }

    pub(super) fn groups(&mut self, aggregate: &Aggregate, is_result: bool) -> Result<Grouped> {
        let (mut input, mut schema) =
            (self.input(&aggregate.input)?, aggregate.input.schema().as_ref().clone());
        let mut finished = types(&aggregate.schema);
        let mut indexes = (0..finished.len()).collect_vec();
        let mut key_types = finished[..finished.len() - aggregate.aggr_expr.len()].to_vec();
        let mut sets = key_sets(aggregate, &key_types)?;
        let (session, mut gap) = (SessionWindow::of(aggregate)?, None);
        if let Some(session) = &session {
            let keys = &mut sets[0].keys;
            keys.remove(session.index);
            if input.retracts {
                // A lost row can split a session, so an operator finds each row's start, which is then a plain key.
                const START: &str = "session start";
                let others = keys.iter().map(|key| key.clone().unalias()).collect_vec();
                input = self.sessions(input, &schema, &others, session)?;
                let start = vec![Field::new(START, timestamp_type(), true)];
                schema =
                    schema.join(&DFSchema::from_unqualified_fields(start.into(), Default::default())?)?;
                keys.insert(session.index, ident(START));
            } else {
                // The session leaves the key, and its time follows the key.
                keys.push(session.time.clone());
                finished[session.index..key_types.len()].rotate_left(1);
                indexes[session.index..key_types.len()].rotate_right(1);
                key_types.remove(session.index);
                gap = Some(session.gap);
            }
        }

        let retracts = input.retracts;
        let call = |call| Call::new(call, &schema, gap.is_none().then_some(retracts));
        let calls: Vec<Call> = aggregate.aggr_expr.iter().map(call).try_collect()?;
        let thinnings = calls.iter().flat_map(|call| &call.thinning).fold(Vec::new(), |mut all, thinning| {
            all.extend((!all.contains(&thinning)).then_some(thinning));
            all
        });
        let sort_keys = thinnings.iter().flat_map(|thinning| &thinning.order).map(|(key, _)| key);
        let values = calls.iter().flat_map(|call| call.values.iter().chain(&call.filter)).chain(sort_keys);
        let (values, key_columns) = (values.unique().cloned().collect_vec(), sets[0].keys.len());
        let mut row_types = finished[..key_columns].to_vec();
        row_types.extend(values.iter().map(|value| value.get_type(&schema)).collect::<Result<Vec<_>, _>>()?);
        let row =
            |set: &KeySet| set.keys.iter().chain(&values).map(|value| compile(value, &schema)).try_collect();
        let rows =
            Rows { input: input.expand(sets.iter().map(row).try_collect()?, row_types), key_columns, values };

        let (is_filtered, mut thinned, mut value_parts) = (!thinnings.is_empty(), Vec::new(), Vec::new());
        for &thinning in &thinnings {
            let (rows, part) = self.thin_out(&rows, &calls, thinning)?;
            thinned.push(rows.for_calls(&calls, Some(thinning), true)?);
            value_parts.extend(thinning.distinct.as_ref().map(|_| (thinning, part)));
        }
        let input = thinned.into_iter().fold(rows.for_calls(&calls, None, is_filtered)?, Input::union);
        let partial = |call: &Call| {
            Partial::new(
                call.function.clone(),
                call.types.clone(),
                is_filtered || call.filter.is_some(),
                retracts,
            )
        };
        let partials: Vec<Partial> = calls.iter().map(partial).try_collect()?;

        let holds = format!(
            "the state of ({}) for each {} ({})",
            aggregate.aggr_expr.iter().map(names::written).format(", "),
            if session.is_some() { "session of" } else { "group of" },
            aggregate.group_expr.iter().map(names::written).format(", "),
        );
        let totals: Vec<_> =
            sets.iter().filter(|set| set.is_total).map(|set| set.constant(&key_types)).try_collect()?;
        let groups = Groups::new(key_types, gap, partials.clone(), &totals)
            .map_err(|error| unstorable(&holds, error))?;
        let (is_repeatable, states) = (groups.is_repeatable(), groups.state_schema());
        let part = self.part(Arc::new(groups), &input, holds, &cost(&calls, &partials, retracts, is_result));
        if session.is_none() {
            let held = |(call, partial): (&Call, Partial)| -> Result<Held> {
                let Some(&(_, part)) =
                    value_parts.iter().find(|(thinning, _)| call.thinning.as_ref() == Some(thinning))
                else {
                    let filter = call.filter.clone().or(is_filtered.then(|| lit(true)));
                    return Ok(Held::State(partial, call.values.iter().cloned().chain(filter).collect()));
                };
                let (mut written, value) = (call.written.clone(), call.values[0].clone());
                let filter = written.params.filter.take();
                let value = filter.map_or(Ok(value.clone()), |filter| when(*filter, value).end())?;
                Ok(Held::Values { part, call: written, value, kind: call.types[0].clone() })
            };
            let keys = sets.iter().map(|set| &set.keys[..]).collect_vec();
            self.parts[part].summary =
                Summary::new(aggregate, &keys, calls.iter().zip(partials).map(held).try_collect()?, states);
            if self.parts[part].summary.is_some() {
                let parts = value_parts.iter().map(|&(_, part)| part).chain([part]);
                parts.for_each(|part| self.parts[part].role = Role::Routed);
            }
        }
        Ok(Grouped { part, types: finished, indexes, is_repeatable })
    }

    /// Also returns the operator's part.
    fn thin_out(&mut self, rows: &Rows, calls: &[Call], thinning: &Thinning) -> Result<(Rows, usize)> {
        let calls = calls.iter().filter(|call| call.thinning.as_ref() == Some(thinning)).collect_vec();
        let mut input = rows.input.clone();
        if let Some(filter) = &thinning.filter {
            input = input.then(Step::Filter(column(rows.index(filter))));
        }
        let mut values = thinning.order.iter().map(|(key, _)| key.clone()).collect_vec();
        let others =
            calls.iter().flat_map(|call| &call.values).unique().filter(|value| !values.contains(value));
        values.extend(others.cloned().collect_vec());
        let columns = (0..rows.key_columns).chain(values.iter().map(|value| rows.index(value))).collect_vec();
        let input =
            input.without_nulls(thinning.known.iter().map(|value| rows.index(value)))?.select(&columns);
        let called = names::listed(
            calls.iter().map(|call| names::written(&Expr::AggregateFunction(call.written.clone()))),
        );
        let (input, part) = if thinning.distinct.is_some() {
            self.distinct(&input, format!("how often each group has each value, for {called}"))?
        } else {
            let order = std::iter::repeat_n(SortOptions::default(), rows.key_columns);
            let order = order.chain(thinning.order.iter().map(|&(_, options)| options)).collect_vec();
            self.first(
                &input,
                rows.key_columns,
                &order,
                format!("each group's values in order, for {called}"),
            )?
        };
        Ok((Rows { input, key_columns: rows.key_columns, values }, part))
    }
}

/// The key of one grouping set.
struct KeySet {
    keys: Vec<Expr>,
    /// Whether the set groups by nothing, and so has its one row even with no input.
    is_total: bool,
}

impl KeySet {
    fn constant(&self, types: &[DataType]) -> Result<RecordBatch> {
        let values =
            self.keys.iter().filter_map(Expr::as_literal).map(ScalarValue::to_array).try_collect()?;
        assemble(&nullable_schema(types.to_vec()), values, 1)
    }
}

/// With grouping sets, a key is every set's expressions, NULL where this set lacks them, and then
/// DataFusion's grouping id: a bit for each lacking expression, under the number of equal sets before it.
fn key_sets(aggregate: &Aggregate, types: &[DataType]) -> Result<Vec<KeySet>> {
    let all = grouping_set_to_exprlist(&aggregate.group_expr)?;
    let sets: Vec<Vec<&Expr>> = match aggregate.group_expr.first() {
        Some(Expr::GroupingSet(GroupingSet::GroupingSets(sets))) => {
            sets.iter().map(|set| set.iter().collect()).collect()
        }
        _ => return Ok(vec![KeySet { is_total: all.is_empty(), keys: all.into_iter().cloned().collect() }]),
    };
    if sets.len() > MAX_GROUPING_SETS || all.len() > 32 {
        let limit = format!("a view may have {MAX_GROUPING_SETS} grouping sets over 32 expressions at most");
        return Err(Error::invalid(limit));
    }
    let mut earlier = Vec::new();
    let key_set = |set: Vec<&Expr>| {
        let lacking = all.iter().fold(0, |bits, key| bits << 1 | u64::from(!set.contains(key)));
        let id = lacking | (earlier.iter().filter(|&&bits| bits == lacking).count() as u64) << all.len();
        earlier.push(lacking);
        let mut keys = Vec::new();
        for (&key, kind) in all.iter().zip(types) {
            keys.push(if set.contains(&key) { key.clone() } else { lit(ScalarValue::try_new_null(kind)?) });
        }
        keys.push(lit(ScalarValue::from(id).cast_to(&types[all.len()])?));
        Ok(KeySet { keys, is_total: set.is_empty() })
    };
    sets.into_iter().map(key_set).collect()
}

fn cost(calls: &[Call], partials: &[Partial], retracts: bool, is_result: bool) -> String {
    let mut cost = match (is_result, retracts) {
        (true, false) => "new rows are aggregated and appended, and no history is read",
        (true, true) => "rows that come or go are aggregated and appended, and no history is read",
        (false, _) => "one lookup for each group that changes",
    }
    .to_owned();
    let kept = calls
        .iter()
        .zip(partials)
        .filter(|(call, partial)| call.thinning.is_none() && partial.keeps_values());
    let kept =
        names::listed(kept.map(|(call, _)| names::written(&Expr::AggregateFunction(call.written.clone()))));
    if !kept.is_empty() {
        cost += &format!("; finishing a group reads all its values for {kept}");
    }
    cost
}
