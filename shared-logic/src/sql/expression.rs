//! Expressions over one event, which are compiled once and evaluated on many batches.

use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::sql::sqlparser::ast::{self, Expr as Sql, TimezoneInfo, Value};

use crate::catalog::{Catalog, Stream, timestamp_type};
use crate::meaning::query::Resolver;
use crate::meaning::{Context, Parameters, Type, Typed, Zone, cast, compile};
use crate::{Error, Result, statement};

/// Compiles a computed column of type `to`, which reads the columns of `schema`.
///
/// Where a time is wanted and the expression gives a number or text, the result is text. The stream then reads it as
/// it would a field that was sent, by its `epoch_unit`, `time_zone` and `timestamp_format`.
pub fn row_expression(
    text: &str,
    stream: &Stream,
    schema: &SchemaRef,
    to: &DataType,
) -> Result<Arc<dyn PhysicalExpr>> {
    let zone = stream.options.time_zone.as_deref().map_or(Ok(Zone::UTC), Zone::in_option)?;
    let (mut expr, context) = (statement::parse_expr(text)?, Context::reading_text_in(zone));
    name_instants(&mut expr);
    let is_time = *to == timestamp_type();
    while let Sql::Nested(inner)
    | Sql::Cast {
        expr: inner,
        kind: ast::CastKind::Cast | ast::CastKind::DoubleColon,
        data_type: ast::DataType::Timestamp(None, _),
        ..
    } = &expr
        && is_time
    {
        expr = (**inner).clone();
    }
    let value = resolved(&context, &expr, stream, schema)?;
    require_stable(context.unstable.take(), "a computed column must follow from the event alone")?;
    let value = match is_time {
        true if value.kind.data.is_temporal() => cast(&Context::new(zone), value, &Type::instant())?,
        true => value.into_plain_text(&context)?,
        false => cast(&context, value, &Type::plain(to.clone()))?,
    };
    compile(&value.expr, &DFSchema::try_from(schema.clone())?)
}

/// In `CREATE STREAM`, `TIMESTAMP` is an instant, in a cast too. Only `AT TIME ZONE` makes it a wall-clock time.
fn name_instants(expr: &mut Sql) {
    let change = |mut expr: &mut Sql, from: TimezoneInfo, to: TimezoneInfo| {
        while let Sql::Nested(inner) = expr {
            expr = inner;
        }
        if let Sql::Cast { data_type: ast::DataType::Timestamp(_, zone), .. } = expr
            && *zone == from
        {
            *zone = to;
        }
    };
    // The two spellings of an instant tell a cast that was changed from one that was written so.
    let _: ControlFlow<()> = ast::visit_expressions_mut(expr, |part| {
        match part {
            Sql::AtTimeZone { timestamp, .. } => change(timestamp, TimezoneInfo::Tz, TimezoneInfo::None),
            Sql::Cast { .. } => {
                change(part, TimezoneInfo::Tz, TimezoneInfo::WithTimeZone);
                change(part, TimezoneInfo::None, TimezoneInfo::Tz);
            }
            _ => {}
        }
        ControlFlow::Continue(())
    });
}

/// The condition of a `DELETE`, in which `now()` stands for one moment.
pub struct Condition {
    pub test: Arc<dyn PhysicalExpr>,
    /// The text of its text and integer constants.
    pub constants: Vec<String>,
}

impl Condition {
    pub fn new(text: &str, stream: &Stream, schema: &SchemaRef) -> Result<Self> {
        let (expr, context) = (statement::parse_expr(text)?, Context::new(Zone::UTC));
        let mut constants = Vec::new();
        let _: ControlFlow<()> = ast::visit_expressions(&expr, |part| {
            constants.extend(match part {
                Sql::Value(value) if let Value::Number(digits, _) = &value.value => {
                    digits.parse::<i64>().ok().map(|number| number.to_string())
                }
                Sql::Value(value) => value.value.clone().into_string(),
                _ => None,
            });
            ControlFlow::Continue(())
        });
        let test = resolved(&context, &expr, stream, schema)?;
        if test.kind.data != DataType::Boolean {
            return Err(Error::invalid(format!("{text} is not a condition: it must be true or false")));
        }
        if test.expr.is_volatile() {
            require_stable(Some("random".into()), "a DELETE must say which events it removes")?;
        }
        Ok(Self { test: compile(&test.expr, &DFSchema::try_from(schema.clone())?)?, constants })
    }
}

/// The text is a part of a statement, so a place in it would mislead.
fn resolved(context: &Context, expr: &Sql, stream: &Stream, schema: &SchemaRef) -> Result<Typed> {
    let catalog = Catalog::default();
    Resolver::new(None, &catalog, None, Parameters::Refused)
        .expression(context, expr, stream, schema)
        .map_err(|error| error.at(None))
}

/// Refuses a function whose value depends on when, or how often, it is computed.
pub(crate) fn require_stable(unstable: Option<String>, advice: &str) -> Result<()> {
    match unstable {
        Some(name) => {
            Err(Error::invalid(format!("{name}() gives another value each time it is computed; {advice}")))
        }
        None => Ok(()),
    }
}
