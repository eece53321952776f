//! Values that have a syntax of their own: casts, `CASE`, arrays, subscripts, and calls such as `extract(… FROM …)`.

use datafusion::logical_expr::Operator;
use datafusion::sql::sqlparser::ast::{self, Expr as Sql};

use super::folded;
use super::scope::Scope;
use super::values::unsupported;
use crate::Result;
use crate::meaning::calls::{Call, scalar};
use crate::meaning::casts::{explicit, try_explicit};
use crate::meaning::types::Class;
use crate::meaning::{Type, Typed, arrays, builtin, json, logic, operators, refuse, time};

impl Scope<'_> {
    /// Functions that have a syntax of their own. Others go on to [`Self::constructed`].
    pub fn special_call(&self, expr: &Sql) -> Result<Typed> {
        use ast::{CeilFloorKind::DateTimeField, DateTimeField::NoDateTime, TrimWhereField};
        let (name, args): (_, Vec<&Sql>) = match expr {
            Sql::AtTimeZone { timestamp, time_zone } => ("timezone", vec![time_zone, timestamp]),
            Sql::Ceil { expr, field: DateTimeField(NoDateTime) } => ("ceil", vec![expr]),
            Sql::Floor { expr, field: DateTimeField(NoDateTime) } => ("floor", vec![expr]),
            Sql::Position { expr, r#in } => ("strpos", vec![r#in, expr]),
            Sql::Overlay { expr, overlay_what, overlay_from, overlay_for } => (
                "overlay",
                [expr, overlay_what, overlay_from].into_iter().chain(overlay_for).map(|arg| &**arg).collect(),
            ),
            Sql::Trim { trim_where, trim_what, expr, trim_characters } => {
                let name = match trim_where {
                    Some(TrimWhereField::Leading) => "ltrim",
                    Some(TrimWhereField::Trailing) => "rtrim",
                    _ => "btrim",
                };
                (
                    name,
                    [&**expr]
                        .into_iter()
                        .chain(trim_what.as_deref())
                        .chain(trim_characters.iter().flatten())
                        .collect(),
                )
            }
            Sql::Substring { expr, substring_from, substring_for, shorthand, .. } => {
                let from = substring_from.as_ref().map_or(Ok(Typed::literal(1)), |from| self.value(from))?;
                let args = [vec![self.value(expr)?, from], self.all_of(substring_for.as_deref())?].concat();
                return scalar(self.context, if *shorthand { "substr" } else { "substring" }, &args);
            }
            Sql::Extract { field, expr, .. } => {
                let unit = Typed::unknown(Some(field.to_string().trim_matches(['\'', '"']).to_lowercase()));
                return time::extract(self.context, unit, self.value(expr)?, false);
            }
            _ => return self.constructed(expr),
        };
        scalar(self.context, name, &self.all_of(args)?)
    }

    fn constructed(&self, expr: &Sql) -> Result<Typed> {
        let context = self.context;
        match expr {
            Sql::Cast { kind, expr, data_type, array: false, format: None } => match kind {
                ast::CastKind::Cast | ast::CastKind::DoubleColon => {
                    explicit(context, self.value(expr)?, data_type)
                }
                ast::CastKind::TryCast | ast::CastKind::SafeCast => {
                    try_explicit(context, self.value(expr)?, data_type)
                }
            },
            Sql::TypedString(typed) => {
                explicit(context, self.constant(&typed.value.value)?, &typed.data_type)
            }
            Sql::Interval(interval) => self.interval(interval),
            Sql::Case { operand, conditions, else_result, .. } => {
                self.case(operand.as_deref(), conditions, else_result.as_deref())
            }
            Sql::Collate { expr, collation } => {
                match super::names::parts(collation).last().map(String::as_str) {
                    Some("C" | "POSIX" | "default" | "ucs_basic") => self.value(expr),
                    _ => refuse!(
                        "there is no collation {collation}: text is sorted by its bytes, as with COLLATE \"C\""
                    ),
                }
            }
            Sql::Array(array) => arrays::make(context, self.all_of(&array.elem)?),
            Sql::CompoundFieldAccess { root, access_chain } => self.accessed(root, access_chain),
            Sql::Tuple(fields) => builtin::named(context, "struct", &self.all_of(fields)?),
            Sql::Struct { values, fields } if fields.is_empty() => {
                self.structure(values.iter().map(|value| match value {
                    Sql::Named { expr, name } => (Some(name), &**expr),
                    _ => (None, value),
                }))
            }
            Sql::Dictionary(fields) => {
                self.structure(fields.iter().map(|field| (Some(&field.key), &*field.value)))
            }
            Sql::Map(map) => {
                let keys = arrays::make(context, self.all_of(map.entries.iter().map(|entry| &*entry.key))?)?;
                let values =
                    arrays::make(context, self.all_of(map.entries.iter().map(|entry| &*entry.value))?)?;
                builtin::named(context, "map", &[keys, values])
            }
            _ => Err(unsupported(expr)),
        }
    }

    fn structure<'e>(
        &self,
        fields: impl Iterator<Item = (Option<&'e ast::Ident>, &'e Sql)>,
    ) -> Result<Typed> {
        let mut args = Vec::new();
        for (index, (name, value)) in fields.enumerate() {
            let name = name.map_or_else(|| format!("c{index}"), |name| name.value.clone());
            args.extend([Typed::literal(name.as_str()), self.value(value)?]);
        }
        builtin::named(self.context, "named_struct", &args)
    }

    fn case(
        &self,
        operand: Option<&Sql>,
        branches: &[ast::CaseWhen],
        otherwise: Option<&Sql>,
    ) -> Result<Typed> {
        let operand = operand.map(|operand| self.row(operand)).transpose()?;
        let branches = branches.iter().map(|branch| {
            let when = match &operand {
                Some(row) => logic::compare_rows(
                    self.context,
                    Operator::Eq,
                    self.again(row)?,
                    self.row(&branch.condition)?,
                )?,
                None => self.condition(&branch.condition, "WHEN")?,
            };
            Ok((when, self.value(&branch.result)?))
        });
        logic::case(self.context, branches.collect::<Result<_>>()?, self.all_of(otherwise)?.pop())
    }

    fn interval(&self, interval: &ast::Interval) -> Result<Typed> {
        let ast::Interval {
            value,
            leading_field,
            leading_precision: None,
            last_field: None,
            fractional_seconds_precision: None,
        } = interval
        else {
            refuse!(
                "an interval with TO or a precision is not supported: write its parts, as in INTERVAL '1 day 2 hours'"
            );
        };
        let (unit, value) =
            (leading_field.as_ref().map(|unit| unit.to_string().to_lowercase()), self.value(value)?);
        match (value.constant().filter(|value| !value.is_null()), unit) {
            (Some(text), unit) => time::interval_literal(&text.to_string(), unit.as_deref()),
            (None, None) => crate::meaning::casts::cast(self.context, value, &Type::INTERVAL),
            (None, Some(unit)) => {
                operators::binary(self.context, "*", value, time::interval_literal("1", Some(&unit))?)
            }
        }
    }

    fn accessed(&self, root: &Sql, mut steps: &[ast::AccessExpr]) -> Result<Typed> {
        use ast::{AccessExpr, Subscript};
        let context = self.context;
        let mut value = match (root, steps) {
            (Sql::Identifier(table), [AccessExpr::Dot(Sql::Identifier(name)), rest @ ..]) => {
                steps = rest;
                self.column(&[table.clone(), name.clone()])?
            }
            _ => self.value(root)?,
        };
        let dimensions = std::iter::successors(value.kind.item(), Type::item).count();
        let is_index = |step: &&AccessExpr| matches!(step, AccessExpr::Subscript(Subscript::Index { .. }));
        if dimensions > 1 && steps.iter().take_while(is_index).count() < dimensions {
            refuse!(
                "an array of arrays takes an index for each dimension; array_element(a, i) gives an inner array"
            );
        }
        for step in steps {
            value = match step {
                AccessExpr::Dot(Sql::Identifier(name)) => self.field(value, &folded(name))?,
                AccessExpr::Dot(other) => return Err(unsupported(other)),
                AccessExpr::Subscript(Subscript::Index { index }) => {
                    let call = Call { context, name: "[]", args: &[value, self.value(index)?] };
                    match call.class(0) {
                        Class::Json => json::subscript(&call)?,
                        Class::Array => arrays::element(&call)?,
                        _ => builtin::named(context, "get_field", call.args)?,
                    }
                }
                AccessExpr::Subscript(Subscript::Slice { lower_bound, upper_bound, stride }) => {
                    let bound = |bound: &Option<Sql>, open: i32| {
                        bound.as_ref().map_or(Ok(Typed::literal(open)), |bound| self.value(bound))
                    };
                    let args = [
                        vec![value, bound(lower_bound, 1)?, bound(upper_bound, i32::MAX)?],
                        self.all_of(stride)?,
                    ]
                    .concat();
                    arrays::slice(&Call { context, name: "[:]", args: &args })?
                }
            };
        }
        Ok(value)
    }
}
