//! Compiling an aggregate on row-wise input into a part of groups.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::DataType;
use datafusion::common::{DFSchemaRef, ScalarValue};
use datafusion::logical_expr::expr::NullTreatment;
use datafusion::logical_expr::utils::grouping_set_to_exprlist;
use datafusion::logical_expr::{Aggregate, Expr, ExprSchemable, GroupingSet, LogicalPlan, lit, when};
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_expr::aggregate::AggregateExprBuilder;
use itertools::Itertools;

use super::{Compiler, types, unstorable};
use crate::sql::SessionWindow;
use crate::state::{Fold, Groups, Retraction, assemble, nullable_schema};
use crate::view::route::Summary;
use crate::{Error, Result};

/// Each event updates one group in every set.
const MAX_GROUPING_SETS: usize = 256;

impl Compiler {
    pub(super) fn groups(&mut self, aggregate: &Aggregate, plan: &LogicalPlan) -> Result<LogicalPlan> {
        let schema = aggregate.input.schema();
        let mut finished = types(&aggregate.schema);
        let mut places = (0..finished.len()).collect_vec();
        let mut key_types = finished[..finished.len() - aggregate.aggr_expr.len()].to_vec();
        let mut sets = key_sets(aggregate, &key_types)?;
        let session = SessionWindow::of(aggregate)?;
        if let Some(session) = &session {
            // The session leaves the key, and its time follows the key.
            sets[0].keys.remove(session.place);
            sets[0].keys.push(session.time.clone());
            finished[session.place..key_types.len()].rotate_left(1);
            places[session.place..key_types.len()].rotate_right(1);
            key_types.remove(session.place);
        }

        let (mut folds, mut arguments) = (Vec::new(), Vec::new());
        for call in &aggregate.aggr_expr {
            folds.push(fold(call, schema, &mut arguments)?);
        }
        let row = |set: &KeySet| {
            set.keys.iter().chain(&arguments).map(|e| crate::meaning::compile(e, schema)).try_collect()
        };
        let mut input_types = finished[..sets[0].keys.len()].to_vec();
        input_types
            .extend(arguments.iter().map(|expr| expr.get_type(schema)).collect::<Result<Vec<_>, _>>()?);
        let input = self.input(&aggregate.input)?.expand(sets.iter().map(row).try_collect()?, input_types);

        let cost = cost(&folds, input.retracts, session.is_some());
        let holds = format!(
            "the state of ({}) for each {} ({})",
            aggregate.aggr_expr.iter().map(super::written).format(", "),
            if session.is_some() { "session of" } else { "group of" },
            aggregate.group_expr.iter().map(super::written).format(", "),
        );
        let totals: Vec<_> =
            sets.iter().filter(|set| set.is_total).map(|set| set.constant(&key_types)).try_collect()?;
        let gap = session.map(|session| session.gap);
        let groups =
            Groups::new(key_types, gap, folds.clone(), &totals).map_err(|error| unstorable(&holds, error))?;
        let keys = sets.iter().map(|set| &set.keys[..]).collect_vec();
        let summary = match gap {
            None => Summary::new(aggregate, &keys, folds, &arguments, groups.state_schema()),
            Some(_) => None,
        };
        let mut support = Vec::new();
        for columns in groups.support().into_iter().filter(|_| input.retracts) {
            let holds = "aggregate input by group, from which groups that lose rows are recomputed".into();
            support.push(self.bag(input.clone().select(&columns), holds, "follows the rows that change")?);
        }
        let part = self.add(Arc::new(groups), input, holds, &cost);
        self.parts[part].support = support;
        self.parts[part].summary = summary;
        self.read(part, finished, plan, places)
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

/// Compiles one aggregate call, and appends the expressions of its input columns to `input`.
fn fold(expr: &Expr, schema: &DFSchemaRef, input: &mut Vec<Expr>) -> Result<Fold> {
    let Expr::AggregateFunction(call) = expr.clone().unalias_nested().data else {
        return Err(Error::invalid(format!("{expr} is not an aggregate that a view can keep")));
    };
    let params = call.params;
    let sort_key = |sort: &datafusion::logical_expr::SortExpr| -> Result<_> {
        let options = arrow::compute::SortOptions { descending: !sort.asc, nulls_first: sort.nulls_first };
        Ok(PhysicalSortExpr::new(crate::meaning::compile(&sort.expr, schema)?, options))
    };
    let arguments = params.args.iter().map(|arg| crate::meaning::compile(arg, schema)).try_collect()?;
    let nullable = schema.fields().iter().map(|field| field.as_ref().clone().with_nullable(true));
    let function = AggregateExprBuilder::new(call.func, arguments)
        .schema(Arc::new(arrow::datatypes::Schema::new(nullable.collect_vec())))
        .alias(expr.schema_name().to_string())
        .order_by(params.order_by.iter().map(sort_key).try_collect()?)
        .with_distinct(params.distinct)
        .with_ignore_nulls(params.null_treatment == Some(NullTreatment::IgnoreNulls))
        .build()?;

    // A function that ignores order drops its sort keys.
    let sort_keys = params.order_by.into_iter().map(|sort| sort.expr).take(function.order_bys().len());
    let mut types = Vec::new();
    for value in params.args.into_iter().chain(sort_keys) {
        types.push(value.get_type(schema)?);
        // A row that FILTER leaves out must not be able to fail the view.
        input.push(match &params.filter {
            Some(filter) if !matches!(value, Expr::Column(_) | Expr::Literal(..)) => {
                when(*filter.clone(), value).end()?
            }
            _ => value,
        });
    }
    let filtered = params.filter.is_some();
    input.extend(params.filter.map(|filter| filter.is_true()));
    Fold::new(Arc::new(function), types, filtered)
}

fn cost(folds: &[Fold], retracts: bool, sessions: bool) -> String {
    let mut cost = "new rows are aggregated and appended, and no history is read".to_owned();
    if retracts && sessions {
        cost += "; a changed or deleted row rereads all rows of its key";
    } else if retracts {
        for (retraction, effect) in [
            (Retraction::Subtract, "is subtracted from"),
            (
                Retraction::RecomputeIfChosen,
                "rereads its group's distinct values only if it gave the result of",
            ),
            (Retraction::Recompute, "rereads its group's distinct values for"),
        ] {
            let names = folds
                .iter()
                .filter(|fold| fold.retraction() == retraction)
                .map(|fold| fold.function.name())
                .join(", ");
            if !names.is_empty() {
                cost += &format!("; a changed or deleted row {effect} {names}");
            }
        }
    }
    cost
}
