//! Window functions: their frames, their types, and the order of rows that tie.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::{
    Expr, ExprSchemable, LogicalPlan, SortExpr, WindowFrame, WindowFrameBound as Bound,
    WindowFrameUnits as Units, ident,
};
use datafusion::sql::sqlparser::ast;
use itertools::Itertools;

use super::folded;
use super::relation::useful;
use super::scope::Scope;
use crate::meaning::aggregates::{self, Clauses, Window};
use crate::meaning::calls::Call;
use crate::meaning::casts::{by_arrow, cast, settled, to_common};
use crate::meaning::functions::built_ins;
use crate::meaning::types::Class;
use crate::meaning::{Type, Typed, logic, refuse};
use crate::{Error, Result};

pub(super) fn is_window_function(name: &str) -> bool {
    built_ins().windows.contains_key(name)
}

pub(super) fn call(call: &Call, clauses: &Clauses) -> Result<Typed> {
    let (context, name) = (call.context, call.name);
    let (Some(function), Some(window)) = (built_ins().windows.get(name), &clauses.window) else {
        if !aggregates::is_aggregate(name) {
            refuse!("{name}() is no window function and no aggregate, so it takes no OVER");
        }
        return aggregates::call(call, clauses);
    };
    if clauses.filter.is_some() || clauses.distinct {
        refuse!("{name}() takes no FILTER and no DISTINCT");
    }
    let apply = |args: Vec<Typed>, kind: Type| {
        let mut call = window.call(function.clone(), args.into_iter().map(|arg| arg.expr).collect());
        call.params.null_treatment = clauses.nulls;
        Typed::new(call.into(), kind)
    };
    let rank = |args| by_arrow(apply(args, Type::plain(DataType::UInt64)), Type::BIGINT);
    let constant = |arg: usize| {
        let number = call.integer(arg)?;
        match number.constant() {
            Some(_) => Ok(number.constant_integer()),
            None => refuse!("the number that {name}() takes must be a constant"),
        }
    };
    let positive = |arg: usize| match constant(arg)? {
        Some(..=0) => refuse!("the number that {name}() takes must be greater than zero"),
        number => Ok(number),
    };
    let value = || settled(context, call.args[0].clone());
    match (name, call.args.len()) {
        ("row_number" | "rank" | "dense_rank", 0) => Ok(rank(Vec::new())),
        ("percent_rank" | "cume_dist", 0) => Ok(apply(Vec::new(), Type::DOUBLE)),
        ("ntile", 1) => match positive(0)? {
            Some(tiles) => cast(context, rank(vec![Typed::literal(tiles)]), &Type::INT),
            None => Typed::null(&Type::INT),
        },
        ("first_value" | "last_value", 1) => Ok(apply(vec![value()?], value()?.kind)),
        ("nth_value", 2) => match positive(1)? {
            Some(index) => Ok(apply(vec![value()?, Typed::literal(index)], value()?.kind)),
            None => Typed::null(&value()?.kind),
        },
        ("lag" | "lead", 1..=3) => {
            let (mut values, kind) =
                to_common(context, call.args.iter().step_by(2).cloned().collect(), name)?;
            let offset = if call.args.len() > 1 { constant(1)? } else { Some(1) };
            let Some(offset) = offset.map(|offset| offset.clamp(-i64::from(i32::MAX), i32::MAX.into()))
            else {
                return Typed::null(&kind);
            };
            let value = values.remove(0);
            // With IGNORE NULLS, a NULL can only mean that there is no such row.
            let witness =
                if clauses.nulls.is_some() { context.repeat(&value)? } else { Typed::literal(true) };
            let shifted = |value: Typed| apply(vec![value.clone(), Typed::literal(offset)], value.kind);
            let Some(default) = values.pop() else { return Ok(shifted(value)) };
            logic::case(
                context,
                vec![(logic::is_null(context, shifted(witness))?, default)],
                Some(shifted(value)),
            )
        }
        _ => Err(call.mismatch()),
    }
}

impl Scope<'_> {
    pub fn window(&self, window: &ast::WindowType) -> Result<Window> {
        let spec = match window {
            ast::WindowType::WindowSpec(spec) => self.inherited(spec, self.windows)?,
            ast::WindowType::NamedWindow(name) => self.named_window(name, self.windows)?,
        };
        let key = |expr| Ok(logic::comparable(settled(self.context, self.value(expr)?)?).expr);
        let partition: Vec<Expr> = spec.partition_by.iter().map(key).collect::<Result<_>>()?;
        let partition = partition.into_iter().filter(|key| key.as_literal().is_none()).unique().collect();
        let mut order = useful(self.sort_keys(&spec.order_by)?);
        let Some(frame) = &spec.window_frame else {
            let frame = WindowFrame::new((!order.is_empty()).then_some(false));
            return Ok(Window { partition, order, frame });
        };
        let units = match frame.units {
            ast::WindowFrameUnits::Rows => Units::Rows,
            ast::WindowFrameUnits::Range => Units::Range,
            ast::WindowFrameUnits::Groups => Units::Groups,
        };
        let mut bound = |bound: &ast::WindowFrameBound| {
            let mut distance = |distance: &Option<Box<ast::Expr>>| match distance {
                None => Ok(ScalarValue::UInt64(None)),
                Some(distance) if units == Units::Range => {
                    self.range(&spec, &mut order, self.value(distance)?)
                }
                Some(count) => Ok(ScalarValue::UInt64(Some(
                    self.count(count, "a frame")?.ok_or_else(bad_distance)? as u64,
                ))),
            };
            Ok::<_, Error>(match bound {
                ast::WindowFrameBound::CurrentRow => Bound::CurrentRow,
                ast::WindowFrameBound::Preceding(rows) => Bound::Preceding(distance(rows)?),
                ast::WindowFrameBound::Following(rows) => Bound::Following(distance(rows)?),
            })
        };
        let (start, end) =
            (bound(&frame.start_bound)?, frame.end_bound.as_ref().map_or(Ok(Bound::CurrentRow), bound)?);
        let side = |bound: &Bound| match bound {
            Bound::Preceding(distance) => -1 - i32::from(distance.is_null()),
            Bound::CurrentRow => 0,
            Bound::Following(distance) => 1 + i32::from(distance.is_null()),
        };
        if side(&start) > side(&end) || side(&start) == 2 || side(&end) == -2 {
            refuse!("the window's frame starts after it ends");
        }
        let frame = match units {
            Units::Range | Units::Groups if order.is_empty() => {
                if side(&start).abs() == 1 || side(&end).abs() == 1 {
                    refuse!("a frame of {units} with a distance needs ORDER BY");
                }
                WindowFrame::new(None)
            }
            _ => WindowFrame::new_bounds(units, start, end),
        };
        Ok(Window { partition, order, frame })
    }

    /// The distance of a `RANGE` frame. Its sort key gets a type to which the distance can be added.
    fn range(
        &self,
        spec: &ast::WindowSpec,
        order: &mut Vec<SortExpr>,
        distance: Typed,
    ) -> Result<ScalarValue> {
        let [key] = &spec.order_by[..] else {
            refuse!("RANGE with a distance needs exactly one value in ORDER BY")
        };
        let value = self.value(&key.expr)?;
        let (key_type, distance_type) = match value.class() {
            Class::Date | Class::WallClock => (Type::WALL_CLOCK, Type::INTERVAL),
            Class::Instant => (Type::instant(), Type::INTERVAL),
            Class::Float => (Type::DOUBLE, Type::DOUBLE),
            Class::Integer if distance.class() != Class::Numeric => {
                (Type::decimal(38, 0), Type::decimal(38, 0))
            }
            Class::Numeric => (Type::NUMERIC, Type::NUMERIC),
            _ => refuse!(
                "RANGE cannot measure a distance of {} between values of {}",
                distance.kind,
                value.kind
            ),
        };
        let distance = cast(self.context, distance, &distance_type)?;
        let zero = cast(self.context, Typed::unknown(Some("0".into())), &distance_type)?;
        let is_usable =
            logic::compare(self.context, datafusion::logical_expr::Operator::GtEq, distance.clone(), zero)?;
        let distance =
            distance.constant().filter(|_| is_usable == Typed::literal(true)).ok_or_else(bad_distance)?;
        if let ScalarValue::IntervalMonthDayNano(Some(length)) = distance
            && (length.months, length.days) != (0, 0)
            && value.class() == Class::Instant
            && !self.context.zone.is_utc()
        {
            refuse!(
                "RANGE counts days and months in UTC only: order by the time AT TIME ZONE, or give the distance in hours"
            );
        }
        *order = vec![self.sort_key(cast(self.context, value, &key_type)?, &key.options)?];
        Ok(distance.clone())
    }

    fn named_window(
        &self,
        name: &ast::Ident,
        known: &[ast::NamedWindowDefinition],
    ) -> Result<ast::WindowSpec> {
        let Some(index) = known.iter().position(|window| folded(&window.0) == folded(name)) else {
            refuse!("there is no window \"{}\"", folded(name));
        };
        match &known[index].1 {
            ast::NamedWindowExpr::NamedWindow(other) => self.named_window(other, &known[..index]),
            ast::NamedWindowExpr::WindowSpec(spec) => self.inherited(spec, &known[..index]),
        }
    }

    #[recursive::recursive]
    fn inherited(
        &self,
        spec: &ast::WindowSpec,
        known: &[ast::NamedWindowDefinition],
    ) -> Result<ast::WindowSpec> {
        let Some(name) = &spec.window_name else { return Ok(spec.clone()) };
        let mut base = self.named_window(name, known)?;
        if !spec.partition_by.is_empty()
            || base.window_frame.is_some()
            || !(spec.order_by.is_empty() || base.order_by.is_empty())
        {
            refuse!(
                "a window can only add ORDER BY and a frame to the window {name}, and only if that has none"
            );
        }
        base.order_by.extend(spec.order_by.iter().cloned());
        Ok(ast::WindowSpec { window_frame: spec.window_frame.clone(), ..base })
    }

    /// Adds a call to a plan, and gives its column. Where the order of tied rows shows, `ties` decide it.
    pub fn add_window(
        &self,
        plan: &mut LogicalPlan,
        mut call: WindowFunction,
        ties: &[SortExpr],
    ) -> Result<Expr> {
        let name = call.fun.name().to_owned();
        let params = &mut call.params;
        let WindowFrame { units, start_bound: start, end_bound: end, .. } = params.window_frame.clone();
        let is_whole = start.is_unbounded() && end.is_unbounded();
        let picks = params.null_treatment.is_none() && start.is_unbounded() && end == Bound::CurrentRow;
        let frame = match &*name {
            "rank" | "dense_rank" | "percent_rank" | "cume_dist" => None,
            "row_number" | "ntile" | "lag" | "lead" => Some(WindowFrame::new(Some(true))),
            _ if is_whole => aggregates::is_order_dependent(&name).then(|| WindowFrame::new(None)),
            _ if units == Units::Rows => Some(params.window_frame.clone()),
            "first_value" if picks => Some(WindowFrame::new(Some(true))),
            // The frame ends with the last of the row's peers.
            "last_value" if picks => {
                params.partition_by.extend(params.order_by.drain(..).map(|key| key.expr));
                Some(WindowFrame::new(None))
            }
            _ => None,
        };
        if let Some(frame) = frame {
            self.resolver.wants_arrival.set(true);
            params.window_frame = frame;
            params.order_by = useful(params.order_by.drain(..).chain(ties.iter().cloned()));
        }
        // DataFusion loses track of an order by a comparison, unless that is a column.
        let keys = params.partition_by.iter_mut().chain(params.order_by.iter_mut().map(|key| &mut key.expr));
        for key in keys.filter(|key| matches!(key, Expr::BinaryExpr(_) | Expr::Not(_))) {
            *key = self.extend(plan, "key", key.clone())?;
        }
        // DataFusion has no RANGE over bytes, such as the sort key of JSON. With no distance, GROUPS is the same.
        let is_bytes = |key: &SortExpr| key.expr.get_type(plan.schema()).is_ok_and(|kind| kind.is_binary());
        if params.window_frame.units == Units::Range && params.order_by.first().is_some_and(is_bytes) {
            params.window_frame.units = Units::Groups;
        }
        let name = self.resolver.fresh(&name);
        let input = Arc::new(std::mem::take(plan));
        *plan = LogicalPlan::Window(datafusion::logical_expr::Window::try_new(
            vec![Expr::from(call).alias(&name)],
            input,
        )?);
        Ok(ident(name))
    }

    /// Adds a column that numbers the rows of each partition, from 1. `function` is `row_number` or `rank`.
    pub fn number_rows(
        &self,
        plan: &mut LogicalPlan,
        function: &str,
        partition: Vec<Expr>,
        order: Vec<SortExpr>,
    ) -> Result<Expr> {
        let window = Window { partition, order, frame: WindowFrame::new(Some(true)) };
        self.add_window(plan, window.call(built_ins().windows[function].clone(), Vec::new()), &[])
    }
}

fn bad_distance() -> Error {
    Error::invalid("the distance of a window's frame must be a constant, not NULL and not negative")
}
