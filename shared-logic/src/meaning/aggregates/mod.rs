//! Aggregates. Many are a function of simpler ones, which a view can merge and subtract:
//!
//! ```text
//! variance(v)                               ->  f(count(v), sum(v), sum(v * v)), all exact
//! sum(an interval)                          ->  an interval of sum(months), sum(days) and sum(time)
//! percentile_disc(0.5) WITHIN GROUP (… v)   ->  f(array_agg(v), 0.5)
//! ```

mod floats;
mod ordered_set;

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Schema};
use datafusion::logical_expr::expr::{
    AggregateFunction, NullTreatment, WindowFunction, WindowFunctionParams,
};
use datafusion::logical_expr::{AggregateUDF, Expr, SortExpr, WindowFrame, lit};
use datafusion::physical_expr::aggregate::AggregateExprBuilder;
use datafusion::physical_expr::expressions::Column;
use itertools::Itertools;

use super::calls::{Call, scalar};
use super::casts::{adopt, cast, settled};
use super::kernel::strict;
use super::numbers::{Arithmetic, Decimal};
use super::types::{Class, Form, Type, Typed};
use super::{Context, builtin, cannot_fail, json, logic, refuse, time};
use crate::Result;
use crate::meaning::functions::built_ins;

/// The aggregates that DataFusion has none of, by these names.
const MORE: &[&str] = &[
    "arg_max",
    "arg_min",
    "every",
    "json_agg",
    "json_object_agg",
    "jsonb_agg",
    "jsonb_object_agg",
    "max_by",
    "min_by",
    "mode",
    "percentile_disc",
    "variance",
];
const OF_PAIRS: [&str; 11] = [
    "corr",
    "covar_pop",
    "covar_samp",
    "regr_avgx",
    "regr_avgy",
    "regr_intercept",
    "regr_r2",
    "regr_slope",
    "regr_sxx",
    "regr_sxy",
    "regr_syy",
];

pub(super) fn is_aggregate(name: &str) -> bool {
    MORE.contains(&name) || built_ins().aggregates.contains_key(name)
}

/// Whether the result depends on the order of the rows.
pub(super) fn is_order_dependent(name: &str) -> bool {
    matches!(
        name,
        "first_value"
            | "last_value"
            | "nth_value"
            | "any_value"
            | "arg_min"
            | "arg_max"
            | "min_by"
            | "max_by"
    ) || name.ends_with("_agg")
}

/// What a call says beside its arguments.
#[derive(Clone, Default)]
pub(super) struct Clauses {
    pub distinct: bool,
    pub filter: Option<Typed>,
    /// `ORDER BY`, and then what breaks its ties.
    pub order: Vec<SortExpr>,
    /// Whether `order` may still leave two rows tied. Then the value decides.
    pub has_ties: bool,
    pub within_group: Option<(Typed, bool)>,
    pub nulls: Option<NullTreatment>,
    pub window: Option<Window>,
}

#[derive(Clone)]
pub(super) struct Window {
    pub partition: Vec<Expr>,
    pub order: Vec<SortExpr>,
    pub frame: WindowFrame,
}

impl Window {
    pub fn call(
        &self,
        function: impl Into<datafusion::logical_expr::WindowFunctionDefinition>,
        args: Vec<Expr>,
    ) -> WindowFunction {
        let Self { partition: partition_by, order: order_by, frame: window_frame } = self.clone();
        let params = WindowFunctionParams {
            args,
            partition_by,
            order_by,
            window_frame,
            filter: None,
            null_treatment: None,
            distinct: false,
        };
        WindowFunction { fun: function.into(), params }
    }
}

impl Clauses {
    /// Calls a function whose arguments have the types that it takes.
    fn apply(&self, context: &Context, function: Arc<AggregateUDF>, args: Vec<Typed>) -> Result<Typed> {
        let fields =
            args.iter().map(|arg| Arc::new(Field::new("", arg.kind.data.clone(), true))).collect_vec();
        let kind = Type::plain(function.return_field(&fields)?.data_type().clone());
        // A row that FILTER leaves out must not be able to fail the query.
        let protect = |arg: Typed| match &self.filter {
            Some(filter) if !cannot_fail(&arg.expr) => {
                Ok(logic::case(context, vec![(context.repeat(filter)?, arg)], None)?.expr)
            }
            _ => Ok::<_, crate::Error>(arg.expr),
        };
        let args: Vec<Expr> = args.into_iter().map(protect).try_collect()?;
        let filter = self.filter.clone().map(|filter| Box::new(filter.expr));
        if let Some(window) = &self.window {
            if !window.frame.start_bound.is_unbounded() && !can_slide(&function, &fields, self.distinct) {
                refuse!(
                    "this call of {}() needs a frame that starts at UNBOUNDED PRECEDING",
                    function.name()
                );
            }
            let mut call = window.call(function, args);
            (call.params.filter, call.params.distinct) = (filter, self.distinct);
            return Ok(Typed::new(call.into(), kind));
        }
        let mut order = Vec::new();
        if is_order_dependent(function.name()) || function.supports_within_group_clause() {
            order.clone_from(&self.order);
            if self.distinct {
                // Distinct values may be sorted by themselves alone.
                order = vec![order.first().map_or_else(
                    || args[0].clone().sort(true, false),
                    |first| first.with_expr(args[0].clone()),
                )];
            } else if self.has_ties && is_order_dependent(function.name()) {
                order.push(args[0].clone().sort(true, false));
            }
            order = order
                .into_iter()
                .filter(|key| key.expr.as_literal().is_none())
                .unique_by(|key| key.expr.clone())
                .collect();
        }
        Ok(Typed::new(
            Expr::AggregateFunction(AggregateFunction::new_udf(
                function,
                args,
                self.distinct,
                filter,
                order,
                self.nulls,
            )),
            kind,
        ))
    }

    fn builtin(&self, context: &Context, name: &str, args: Vec<Typed>) -> Result<Typed> {
        self.apply(context, built_ins().aggregates[name].clone(), args)
    }

    /// The same, for a function that gives back values of its first argument.
    fn keeping_form(&self, context: &Context, name: &str, args: Vec<Typed>) -> Result<Typed> {
        let form = args[0].kind.form;
        Ok(self.builtin(context, name, args)?.with(form))
    }

    /// Only the rows in which no value is NULL.
    fn without_nulls(&self, context: &Context, values: &[Typed]) -> Result<Self> {
        let known =
            values.iter().map(|value| Ok(logic::not(logic::is_null(context, context.repeat(value)?)?)));
        let known = known.collect::<Result<Vec<_>>>()?;
        Ok(Self { filter: Some(logic::all(self.filter.iter().cloned().chain(known))), ..self.clone() })
    }
}

/// Whether rows can leave the aggregate, as they do a frame that moves.
fn can_slide(function: &Arc<AggregateUDF>, fields: &[FieldRef], is_distinct: bool) -> bool {
    let args = (0..fields.len()).map(|index| Arc::new(Column::new("", index)) as _).collect();
    let call =
        AggregateExprBuilder::new(function.clone(), args).schema(Arc::new(Schema::new(fields))).alias("");
    call.with_distinct(is_distinct).build().and_then(|call| call.create_sliding_accumulator()).is_ok()
}

pub(super) fn call(call: &Call, clauses: &Clauses) -> Result<Typed> {
    let context = call.context;
    let name = built_ins().aggregates.get(call.name).map_or(call.name, |function| function.name());
    if let Some(result) = ordered_set::call(&Call { name, ..*call }, clauses)? {
        return Ok(result);
    }
    if clauses.within_group.is_some() && !name.starts_with("approx_percentile") {
        refuse!("{name}() takes no WITHIN GROUP");
    }
    let value = |arg: usize| {
        let value = settled(context, call.args[arg].clone())?;
        Ok::<_, crate::Error>(if clauses.distinct && value.class() == Class::Float {
            logic::comparable(value)
        } else {
            value
        })
    };
    let double = |arg: usize| cast(context, call.number(arg)?, &Type::DOUBLE);
    let every = Clauses { distinct: false, ..clauses.clone() };
    match (name, call.args.len()) {
        ("count", 0) => clauses.builtin(context, "count", vec![Typed::new(lit(1_i64), Type::BIGINT)]),
        ("count", 1) if clauses.distinct => clauses.builtin(
            context,
            "count",
            vec![logic::comparable(settled(context, call.args[0].clone())?)],
        ),
        ("count", 1) => clauses.builtin(context, "count", vec![value(0)?]),
        ("count", _) if clauses.distinct => {
            refuse!("count(DISTINCT …) does not take multiple values: count a row, as in (a, b)")
        }
        ("count", _) | ("regr_count", 2) => self::call(
            &Call { name: "count", args: &[], ..*call },
            &clauses.without_nulls(context, call.args)?,
        ),
        ("sum" | "avg", 1) if call.class(0) == Class::Interval && !clauses.distinct => {
            let sums = time::parts(&context.repeat(&call.args[0])?)
                .map(|part| clauses.builtin(context, "sum", vec![part]));
            let sum = time::from_parts(sums.into_iter().try_collect()?);
            if name == "sum" {
                Ok(sum)
            } else {
                time::arithmetic(
                    call,
                    Arithmetic::Divide,
                    sum,
                    clauses.builtin(context, "count", vec![value(0)?])?,
                )
            }
        }
        ("sum" | "avg", 1) => sum_or_mean(call, name == "sum", clauses),
        ("min" | "max", 1) => extreme(context, if name == "min" { "min" } else { "max" }, value(0)?, &every),
        ("bool_and" | "every" | "bool_or", 1) => {
            // Over a sliding window, DataFusion has only `min` and `max`.
            let names = if clauses.window.is_some() { ["min", "max"] } else { ["bool_and", "bool_or"] };
            every.builtin(
                context,
                names[usize::from(name == "bool_or")],
                vec![call.of_type(0, &Type::BOOLEAN)?],
            )
        }
        ("var" | "variance", 1) => spread(call, "var_samp", clauses),
        ("var_pop", 1) => spread(call, "var_pop", clauses),
        ("stddev", 1) => spread(call, "stddev_samp", clauses),
        ("stddev_pop", 1) => spread(call, "stddev_pop", clauses),
        (_, 2)
            if !clauses.distinct
                && let Some(name) = OF_PAIRS.iter().find(|known| **known == name) =>
        {
            clauses.apply(context, floats::named(name), vec![double(0)?, double(1)?])
        }
        ("array_agg" | "first_value" | "last_value", 1) => {
            clauses.keeping_form(context, name, vec![value(0)?])
        }
        ("any_value", 1) => Clauses { nulls: Some(NullTreatment::IgnoreNulls), ..every }.keeping_form(
            context,
            "first_value",
            vec![value(0)?],
        ),
        ("nth_value", 2) if let Some(index) = call.args[1].constant_integer().filter(|index| *index != 0) => {
            let all = clauses.keeping_form(context, "array_agg", vec![value(0)?])?;
            let form = all.kind.form;
            Ok(builtin::named(context, "array_element", &[all, Typed::literal(index)])?.with(form))
        }
        ("arg_min" | "min_by" | "arg_max" | "max_by", 2) if clauses.window.is_none() => {
            let mut known = every.without_nulls(context, call.args)?;
            known.order.insert(0, logic::comparable(value(1)?).expr.sort(name.contains("min"), false));
            known.keeping_form(context, "first_value", vec![value(0)?])
        }
        ("string_agg", 2) => {
            if call.args[1].constant().is_none() {
                refuse!("the separator of string_agg() must be a constant");
            }
            let texts = clauses.without_nulls(context, &call.args[..1])?.builtin(
                context,
                "array_agg",
                vec![call.text(0)?],
            )?;
            scalar(
                context,
                "array_to_string",
                &[texts, logic::coalesce(context, vec![call.text(1)?, Typed::literal("")])?],
            )
        }
        ("json_agg" | "jsonb_agg", 1) => {
            json::from_value(context, clauses.keeping_form(context, "array_agg", vec![value(0)?])?)
        }
        ("json_object_agg" | "jsonb_object_agg", 2) => Ok(json::merged(clauses.builtin(
            context,
            "array_agg",
            vec![scalar(context, "jsonb_build_object", call.args)?],
        )?)),
        ("bit_xor", 1) if clauses.distinct => refuse!("bit_xor() does not take DISTINCT"),
        ("bit_and" | "bit_or" | "bit_xor", 1) => every.builtin(context, name, vec![call.integer(0)?]),
        ("approx_distinct", 1) => every.builtin(context, name, vec![value(0)?]).map(adopt),
        ("median" | "approx_median" | "approx_percentile_cont" | "approx_percentile_cont_with_weight", _) => {
            let (mut clauses, mut args) = (clauses.clone(), call.args.to_vec());
            clauses.order.clear();
            if let Some((value, is_ascending)) = clauses.within_group.take() {
                clauses.order.push(value.expr.clone().sort(is_ascending, !is_ascending));
                args.insert(0, value);
            }
            let function = built_ins().aggregates[name].clone();
            let (args, _) = builtin::coerce(&Call { args: &args, ..*call }, function.as_ref())?;
            clauses.apply(context, function, args).map(adopt)
        }
        _ => Err(call.mismatch()),
    }
}

/// Calls an aggregate that the host program has registered.
pub(super) fn registered(call: &Call, function: &Arc<AggregateUDF>, clauses: &Clauses) -> Result<Typed> {
    if clauses.within_group.is_some() || !clauses.order.is_empty() {
        refuse!("{}() takes no ORDER BY", call.name);
    }
    let (args, _) = builtin::coerce(call, function.as_ref())?;
    clauses.apply(call.context, function.clone(), args).map(adopt)
}

/// `sum` of an `INT` is a `BIGINT`, and of a `BIGINT` a `NUMERIC`. `avg` of either is a `NUMERIC`.
fn sum_or_mean(call: &Call, is_sum: bool, clauses: &Clauses) -> Result<Typed> {
    let (context, name) = (call.context, if is_sum { "sum" } else { "avg" });
    let value = call
        .or_read(0, Class::is_number, &Type::DOUBLE)
        .and_then(|value| if call.class(0) == Class::Text { Err(call.mismatch()) } else { Ok(value) })?;
    let Type { data, form } = value.kind.clone();
    if value.class() == Class::Float {
        let value = cast(context, value, &Type::DOUBLE)?;
        let result = match clauses.distinct {
            true => clauses.builtin(context, name, vec![logic::comparable(value)])?,
            false => clauses.apply(context, floats::named(name), vec![value])?,
        };
        return if is_sum { cast(context, result, &Type::plain(data)) } else { Ok(result) };
    }
    let form = match data {
        _ if data.is_decimal() => form,
        _ if !is_sum => Form::Float,
        DataType::Int64 => Form::Whole,
        _ => form,
    };
    let value = if data.is_integer() { cast(context, value, &Type::BIGINT)? } else { value };
    Ok(clauses.builtin(context, name, vec![value])?.with(form))
}

fn extreme(context: &Context, name: &'static str, value: Typed, clauses: &Clauses) -> Result<Typed> {
    let kind = value.kind.clone();
    match value.class() {
        Class::Float => cast(
            context,
            clauses.apply(context, floats::named(name), vec![cast(context, value, &Type::DOUBLE)?])?,
            &kind,
        ),
        Class::Interval => Ok(time::unpacked(clauses.builtin(context, name, vec![time::packed(value)])?)),
        _ if matches!(kind.data, DataType::Struct(_)) => refuse!(
            "min and max of a struct depend on the order of events where a field is NULL; write first_value(x ORDER BY …) instead"
        ),
        _ => clauses.keeping_form(context, name, vec![value]),
    }
}

/// The variance or the standard deviation. That of integers or decimals comes from exact sums.
fn spread(call: &Call, name: &'static str, clauses: &Clauses) -> Result<Typed> {
    let (context, value) = (call.context, call.number(0)?);
    if clauses.distinct {
        let values =
            ordered_set::values(context, logic::comparable(cast(context, value, &Type::DOUBLE)?), clauses)?;
        return Ok(floats::of_array(name, values));
    }
    let (whole_digits, scale) = value.kind.digits();
    if value.class() == Class::Float || scale > 12 {
        return clauses.apply(context, floats::named(name), vec![cast(context, value, &Type::DOUBLE)?]);
    }
    let square = strict("square", [context.repeat(&value)?], Type::decimal(76, 2 * scale), |row| {
        row.decimal(0).times(row.decimal(0))
    });
    let sums = [
        ("count", context.repeat(&value)?),
        ("sum", cast(context, value, &Type::decimal(whole_digits.max(39), scale))?),
        ("sum", square),
    ];
    let sums: Vec<_> =
        sums.into_iter().map(|(name, arg)| clauses.builtin(context, name, vec![arg])).try_collect()?;
    Ok(strict(name, sums, Type::NUMERIC.with(Form::Float), move |row| {
        let (count, sum) = (row.decimal(0), row.decimal(1));
        let others = Decimal::from(row.int(0) - i64::from(name.ends_with("samp")));
        if others.sign() == 0 {
            return Ok(None);
        }
        let variance =
            count.times(row.decimal(2))?.minus(sum.times(sum)?)?.divided_by(count.times(others)?)?;
        if name.starts_with("var") { Ok(variance) } else { variance.square_root_to(variance.scale()) }
            .map(Some)
    }))
}
