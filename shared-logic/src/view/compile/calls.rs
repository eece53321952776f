//! Compiling one aggregate call, and choosing which rows it is given.
//!
//! Most calls take every row. Two kinds would then have to keep all of a group's values, so an operator thins their rows
//! out first: a distinct count or sum gets each value once, and where rows can be retracted, `min`, `max`, `first_value`
//! and `last_value` get only the row that wins.

use std::sync::Arc;

use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Schema};
use datafusion::common::DFSchema;
use datafusion::logical_expr::expr::{AggregateFunction, NullTreatment};
use datafusion::logical_expr::{Expr, ExprSchemable, when};
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_expr::aggregate::{AggregateExprBuilder, AggregateFunctionExpr};
use itertools::Itertools;

use super::order::options;
use crate::meaning::{canonical_float, compile};
use crate::{Error, Result};

pub(super) struct Call {
    pub written: AggregateFunction,
    pub function: Arc<AggregateFunctionExpr>,
    /// Its arguments, and then its sort keys.
    pub values: Vec<Expr>,
    pub types: Vec<DataType>,
    pub filter: Option<Expr>,
    /// `None` if it takes every row. Calls with equal ones share an operator.
    pub thinning: Option<Thinning>,
}

/// Of the rows that pass a call's filter and have a value for `known`, one for each group and value of `distinct`: the
/// first in `order`.
#[derive(Clone, PartialEq)]
pub(super) struct Thinning {
    pub filter: Option<Expr>,
    pub known: Option<Expr>,
    pub distinct: Option<Expr>,
    pub order: Vec<(Expr, SortOptions)>,
}

impl Call {
    /// `retracts` is `None` where no row may be left out, as in a session, which each of its rows can extend.
    pub fn new(expr: &Expr, schema: &DFSchema, retracts: Option<bool>) -> Result<Self> {
        let Expr::AggregateFunction(written) = expr.clone().unalias_nested().data else {
            return Err(Error::invalid(format!("{expr} is not an aggregate that a view can keep")));
        };
        let (params, name) = (&written.params, written.func.name());
        let is_thinned_to_distinct =
            params.distinct && retracts.is_some() && matches!(name, "count" | "sum" | "avg");
        let skips_nulls = params.null_treatment == Some(NullTreatment::IgnoreNulls);
        let sort_key = |key: &datafusion::logical_expr::SortExpr| {
            Ok::<_, Error>(PhysicalSortExpr::new(compile(&key.expr, schema)?, options(key)))
        };
        let arguments = params.args.iter().map(|arg| compile(arg, schema)).try_collect()?;
        let nullable = schema.fields().iter().map(|field| field.as_ref().clone().with_nullable(true));
        let function = AggregateExprBuilder::new(written.func.clone(), arguments)
            .schema(Arc::new(Schema::new(nullable.collect_vec())))
            .alias(expr.schema_name().to_string())
            .order_by(params.order_by.iter().map(sort_key).try_collect()?)
            .with_distinct(params.distinct && !is_thinned_to_distinct)
            .with_ignore_nulls(skips_nulls)
            .build()?;

        // A function that ignores order drops its sort keys.
        let sort_keys = params.order_by.iter().map(|key| &key.expr).take(function.order_bys().len());
        let (mut values, mut types) = (Vec::new(), Vec::new());
        for value in params.args.iter().chain(sort_keys).cloned() {
            types.push(value.get_type(schema)?);
            // A row that FILTER leaves out must not be able to fail the view.
            values.push(match &params.filter {
                Some(filter) if !matches!(value, Expr::Column(_) | Expr::Literal(..)) => {
                    when(*filter.clone(), value).end()?
                }
                _ => value,
            });
        }
        let filter = params.filter.clone().map(|filter| filter.is_true());
        let thinning = |known: bool, distinct: bool, order| {
            let first = |is_wanted: bool| is_wanted.then(|| values[0].clone());
            Some(Thinning { filter: filter.clone(), known: first(known), distinct: first(distinct), order })
        };
        let thinning = match name {
            _ if is_thinned_to_distinct => thinning(true, true, Vec::new()),
            _ if retracts != Some(true) || params.distinct => None,
            "min" | "max" if !types[0].is_nested() => {
                let key = if types[0].is_floating() {
                    canonical_float(values[0].clone(), &types[0])
                } else {
                    values[0].clone()
                };
                thinning(
                    true,
                    false,
                    vec![(key, SortOptions { descending: name == "max", nulls_first: false })],
                )
            }
            "first_value" | "last_value" => {
                let turned =
                    |key: &PhysicalSortExpr| if name == "last_value" { !key.options } else { key.options };
                thinning(
                    skips_nulls,
                    false,
                    values[1..].iter().cloned().zip(function.order_bys().iter().map(turned)).collect(),
                )
            }
            _ => None,
        };
        Ok(Self { function: Arc::new(function), values, types, filter, thinning, written })
    }
}
