//! Comparisons, the three truth values, and expressions that choose.

use std::sync::Arc;

use arrow::datatypes::DataType;
use arrow::row::{RowConverter, SortField};
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{BinaryExpr, Case, Expr, Operator, binary_expr, lit};
use itertools::Itertools;

use super::calls::Call;
use super::casts::{cast, common_type, settled, to_common, to_numeric};
use super::kernel::{Any, columnar, fold, lenient, strict};
use super::types::{Class, Form, Type, Typed};
use super::{Context, json, numbers, refuse, time};
use crate::Result;

pub(super) fn call(call: &Call) -> Result<Option<Typed>> {
    let (context, args) = (call.context, call.args);
    Ok(Some(match (call.name, args) {
        ("coalesce", [_, ..]) | ("nvl" | "ifnull", [_, _]) => coalesce(context, args.to_vec())?,
        ("nvl2", [tested, known, unknown]) => case(
            context,
            vec![(not(is_null(context, tested.clone())?), known.clone())],
            Some(unknown.clone()),
        )?,
        ("nullif", [value, other]) => {
            let is_equal = compare(context, Operator::Eq, context.repeat(value)?, other.clone())?;
            // The result has the type in which the two were compared, if that is of another class.
            let kind = common_type(context, args, "nullif")?;
            let kept = match value.class() {
                Class::Integer if kind.class() == Class::Numeric => to_numeric(context, value.clone())?,
                Class::Integer | Class::Numeric if other.class() == Class::Float => {
                    cast(context, value.clone(), &Type::DOUBLE)?
                }
                Class::Unknown => cast(context, value.clone(), &kind)?,
                _ => value.clone(),
            };
            case(context, vec![(is_equal, Typed::null(&kept.kind)?)], Some(kept))?
        }
        ("greatest", [_, ..]) => extreme("greatest", std::cmp::Ordering::Greater, call)?,
        ("least", [_, ..]) => extreme("least", std::cmp::Ordering::Less, call)?,
        ("num_nulls" | "num_nonnulls", [_, ..]) => {
            let (name, wanted) =
                if call.name == "num_nulls" { ("num_nulls", true) } else { ("num_nonnulls", false) };
            let args: Vec<_> = args.iter().map(|arg| settled(context, arg.clone())).try_collect()?;
            lenient(name, args, Type::INT, move |row| {
                Ok((0..row.len()).filter(|&arg| row.is_null(arg) == wanted).count() as i64)
            })
        }
        _ => return Ok(None),
    }))
}

fn boolean(expr: Expr) -> Typed {
    Typed::new(fold(expr), Type::BOOLEAN)
}

/// `place` names what wants a condition, for the error.
pub(super) fn condition(context: &Context, value: Typed, place: &str) -> Result<Typed> {
    match value.class() {
        Class::Boolean | Class::Unknown => cast(context, value, &Type::BOOLEAN),
        _ => refuse!("{place} needs a condition that is true or false, and not {}", value.kind),
    }
}

pub(super) fn not(condition: Typed) -> Typed {
    boolean(Expr::Not(condition.expr.into()))
}

pub(super) fn and(a: Typed, b: Typed) -> Typed {
    boolean(connect(a.expr, Operator::And, b.expr))
}

pub(super) fn or(a: Typed, b: Typed) -> Typed {
    boolean(connect(a.expr, Operator::Or, b.expr))
}

fn connect(a: Expr, op: Operator, b: Expr) -> Expr {
    let neutral = lit(op == Operator::And);
    let decisive = lit(op != Operator::And);
    match (a, b) {
        (constant, other) | (other, constant) if constant == neutral => other,
        (constant, _) | (_, constant) if constant == decisive => decisive,
        (a, b) => binary_expr(a, op, b),
    }
}

/// A balanced tree, so that a long list is not a deep one.
pub(super) fn any(conditions: impl IntoIterator<Item = Typed>) -> Typed {
    conditions.into_iter().tree_reduce(or).unwrap_or_else(|| Typed::literal(false))
}

pub(super) fn all(conditions: impl IntoIterator<Item = Typed>) -> Typed {
    conditions.into_iter().tree_reduce(and).unwrap_or_else(|| Typed::literal(true))
}

pub(super) fn is_null(context: &Context, value: Typed) -> Result<Typed> {
    Ok(boolean(settled(context, value)?.expr.is_null()))
}

/// A value that Arrow compares, sorts and groups as Postgres does the given one: 24 hours equal a day, the order of
/// a JSON object's members is nothing, and NaN is the greatest float.
pub(super) fn comparable(value: Typed) -> Typed {
    match value.class() {
        Class::Float => {
            let kind = value.kind.clone();
            strict("canonical", [value], kind, |row| Ok(numbers::canonical(row.float(0))))
        }
        Class::Interval => time::span(value),
        Class::Json => json::sort_key(value),
        _ => value,
    }
}

/// A float that sorts as it does in Postgres.
pub(crate) fn canonical_float(value: Expr, kind: &DataType) -> Expr {
    comparable(Typed::new(value, Type::plain(kind.clone()))).expr
}

/// The values as bytes that are never NULL, and equal where no value is distinct from its counterpart.
pub(super) fn row_key(values: Vec<Typed>) -> Typed {
    columnar("row_key", values, Type::plain(DataType::Binary), |columns| {
        let fields = columns.iter().map(|column| SortField::new(column.data_type().clone()));
        Ok(Arc::new(RowConverter::new(fields.collect())?.convert_columns(columns)?.try_into_binary()?))
    })
}

/// Gives values the type in which they compare. The first is left as it is where the others allow it, since a
/// bare column lets a scan skip what it does not need.
pub(super) fn align(context: &Context, mut values: Vec<Typed>) -> Result<Vec<Typed>> {
    // Postgres refuses to compare text with another type. Reading the text is what people mean by it.
    if let Some(other) = values.iter().map(|value| value.kind.clone()).find(|kind| !kind.class().is_textual())
    {
        for value in values.iter_mut().filter(|value| value.class() == Class::Text) {
            *value = match other.class() {
                Class::Integer | Class::Numeric => to_numeric(context, value.clone())?,
                _ => cast(context, value.clone(), &other)?,
            };
        }
    }
    let mut kind = common_type(context, &values, "a comparison")?;
    if kind.data == DataType::Float32
        && values.iter().any(|value| matches!(value.class(), Class::Integer | Class::Numeric))
    {
        kind = Type::DOUBLE;
    }
    let own = values[0].kind.clone();
    let is_exact = |class: Class| matches!(class, Class::Integer | Class::Numeric);
    let keeps_order = (is_exact(own.class()) && is_exact(kind.class()))
        || (own.class() == Class::Date && (kind.class() == Class::WallClock || context.zone.is_utc()));
    if keeps_order && own.data != kind.data {
        let narrowed = |value: &Typed| {
            value.constant()?;
            let wide = cast(context, value.clone(), &kind).ok()?;
            let narrow =
                cast(context, wide.clone(), &own).ok().filter(|narrow| narrow.constant().is_some())?;
            (cast(context, narrow.clone(), &kind).ok()?.expr == wide.expr).then_some(narrow)
        };
        if let Some(constants) = values[1..].iter().map(narrowed).collect::<Option<Vec<_>>>() {
            return Ok(values.into_iter().take(1).chain(constants).collect());
        }
    }
    values.into_iter().map(|value| Ok(comparable(cast(context, value, &kind)?))).collect()
}

pub(super) fn compare(context: &Context, op: Operator, a: Typed, b: Typed) -> Result<Typed> {
    if let (Some(_), None, Some(swapped)) = (a.constant(), b.constant(), op.swap()) {
        return compare(context, swapped, b, a);
    }
    let [a, b] = pair(align(context, vec![a, b])?);
    Ok(boolean(comparison(a.expr, op, b.expr)))
}

fn pair(values: Vec<Typed>) -> [Typed; 2] {
    values.try_into().expect("two values were aligned")
}

fn comparison(a: Expr, op: Operator, b: Expr) -> Expr {
    match (a.as_literal(), b.as_literal(), op.swap()) {
        (Some(value), ..) | (_, Some(value), _) if value.is_null() => lit(ScalarValue::Boolean(None)),
        (Some(_), None, Some(swapped)) => binary_expr(b, swapped, a),
        _ => binary_expr(a, op, b),
    }
}

/// Folds constants and puts them on the right, in an expression that was put together from others.
pub(crate) fn tidy(expr: Expr) -> datafusion::error::Result<Expr> {
    use Operator::*;
    let tidied = expr.transform_up(|expr| {
        Ok(Transformed::yes(fold(match expr {
            Expr::BinaryExpr(BinaryExpr { left, op: op @ (And | Or), right }) => connect(*left, op, *right),
            Expr::BinaryExpr(BinaryExpr { left, op: op @ (Eq | NotEq | Lt | LtEq | Gt | GtEq), right }) => {
                comparison(*left, op, *right)
            }
            other => other,
        })))
    });
    Ok(tidied?.data)
}

/// `a IS NOT DISTINCT FROM b`, as an equality on which a join can hash.
pub(super) fn is_same(context: &Context, a: Typed, b: Typed) -> Result<Typed> {
    let [a, b] = pair(align(context, vec![a, b])?);
    Ok(boolean(match a.constant().or(b.constant()) {
        Some(_) => binary_expr(a.expr, Operator::IsNotDistinctFrom, b.expr),
        None => row_key(vec![a]).expr.eq(row_key(vec![b]).expr),
    }))
}

/// Compares two rows. For an order, the first pair that is not equal decides.
pub(super) fn compare_rows(context: &Context, op: Operator, a: Vec<Typed>, b: Vec<Typed>) -> Result<Typed> {
    if a.len() != b.len() {
        refuse!("a row of {} values cannot be compared with one of {}", a.len(), b.len());
    }
    let pairs = a.into_iter().zip(b);
    let decisive = match op {
        Operator::Lt | Operator::LtEq => Operator::Lt,
        Operator::Gt | Operator::GtEq => Operator::Gt,
        _ => {
            let each: Vec<_> = pairs.map(|(a, b)| compare(context, op, a, b)).try_collect()?;
            return Ok(if op == Operator::Eq { all(each) } else { any(each) });
        }
    };
    let mut rest = None;
    for (a, b) in pairs.rev() {
        rest = Some(match rest {
            None => compare(context, op, a, b)?,
            Some(rest) => {
                let differs = compare(context, decisive, context.repeat(&a)?, context.repeat(&b)?)?;
                or(differs, and(compare(context, Operator::Eq, a, b)?, rest))
            }
        });
    }
    Ok(rest.unwrap_or_else(|| Typed::literal(true)))
}

pub(super) fn is_in(context: &Context, value: Typed, list: Vec<Typed>) -> Result<Typed> {
    if list.len() < 2 || list.iter().any(|item| item.constant().is_none()) || value.kind.data.is_nested() {
        let each = list.into_iter().map(|item| compare(context, Operator::Eq, context.repeat(&value)?, item));
        return Ok(any(each.collect::<Result<Vec<_>>>()?));
    }
    let mut values =
        align(context, [vec![value], list].concat())?.into_iter().map(|value| value.expr).collect_vec();
    Ok(boolean(values.remove(0).in_list(values, false)))
}

pub(super) fn case(
    context: &Context,
    branches: Vec<(Typed, Typed)>,
    otherwise: Option<Typed>,
) -> Result<Typed> {
    let (tests, mut results): (Vec<_>, Vec<_>) = branches.into_iter().unzip();
    results.push(otherwise.unwrap_or_else(|| Typed::unknown(None)));
    let (mut results, kind) = to_common(context, results, "CASE or coalesce")?;
    let (mut otherwise, mut kept) = (results.pop(), Vec::new());
    for (test, result) in tests.into_iter().zip(results) {
        match condition(context, test, "WHEN")? {
            test if test.expr == lit(true) => {
                otherwise = Some(result);
                break;
            }
            test if test.constant().is_some() => {}
            test => kept.push((test.expr.into(), result.expr.into())),
        }
    }
    Ok(match otherwise {
        Some(only) if kept.is_empty() => only,
        _ => Typed::new(Expr::Case(Case::new(None, kept, otherwise.map(|value| value.expr.into()))), kind),
    })
}

pub(super) fn coalesce(context: &Context, values: Vec<Typed>) -> Result<Typed> {
    let (mut values, _) = to_common(context, values, "coalesce")?;
    let last = values.pop();
    let branch = |value: Typed| Ok((boolean(context.repeat(&value)?.expr.is_not_null()), value));
    case(context, values.into_iter().map(branch).collect::<Result<_>>()?, last)
}

/// `greatest` or `least`, which pass over NULLs.
fn extreme(name: &'static str, better: std::cmp::Ordering, call: &Call) -> Result<Typed> {
    let (values, kind) = to_common(call.context, call.args.to_vec(), name)?;
    let (count, class) = (values.len(), kind.class());
    let known = move |row: super::kernel::Row<'_>| (0..count).filter(|&arg| !row.is_null(arg)).collect_vec();
    fn best<T>(values: impl Iterator<Item = T>, beats: impl Fn(&T, &T) -> bool) -> Option<T> {
        values.reduce(|best, next| if beats(&next, &best) { next } else { best })
    }
    let is_plain = kind.data.is_integer() || class.is_dated() || class == Class::Time;
    if is_plain {
        return Ok(lenient(name, values, kind, move |row| {
            Ok(best((0..count).filter(|&arg| !row.is_null(arg)).map(|arg| row.int(arg)), |a, b| {
                a.cmp(b) == better
            }))
        }));
    }
    let keys =
        values.iter().map(|value| Ok(comparable(call.context.repeat(value)?))).collect::<Result<Vec<_>>>()?;
    let form = if kind.form == Form::Unknown { Form::Plain } else { kind.form };
    Ok(lenient(name, [values, keys].concat(), kind.with(form), move |row| {
        let keys: Vec<_> =
            known(row).into_iter().map(|arg| Ok((arg, row.scalar(count + arg)?))).collect::<Result<_>>()?;
        let chosen = best(keys.into_iter(), |a, b| a.1.partial_cmp(&b.1) == Some(better));
        Ok(Any(chosen.map(|(arg, _)| row.scalar(arg)).transpose()?))
    }))
}
