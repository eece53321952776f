//! `percentile_cont`, `percentile_disc` and `mode`, which need all of a group's values, sorted.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::{SortOptions, sort_to_indices, take};
use arrow::datatypes::Float64Type;
use datafusion::common::ScalarValue;
use itertools::Itertools;

use super::Clauses;
use crate::Result;
use crate::meaning::calls::Call;
use crate::meaning::casts::{cast, settled};
use crate::meaning::kernel::{Any, Row, strict};
use crate::meaning::time::Interval;
use crate::meaning::types::{Class, Type, Typed};
use crate::meaning::{Context, arrays, logic, refuse};

/// The values of a group that are not NULL, as an array. It is sorted, or two layers would seem to disagree on it.
pub(super) fn values(context: &Context, value: Typed, clauses: &Clauses) -> Result<Typed> {
    let known = clauses.without_nulls(context, std::slice::from_ref(&value))?;
    Clauses { order: Vec::new(), has_ties: true, ..known }.keeping_form(context, "array_agg", vec![value])
}

pub(super) fn call(call: &Call, clauses: &Clauses) -> Result<Option<Typed>> {
    let context = call.context;
    let (value, is_ascending, fraction) = match (call.name, clauses.within_group.clone(), call.args) {
        ("mode", Some((value, is_ascending)), []) => (value, is_ascending, None),
        ("mode", None, [value]) => (value.clone(), true, None),
        ("percentile_cont" | "percentile_disc", Some((value, is_ascending)), [fraction]) => {
            (value, is_ascending, Some(fraction))
        }
        ("percentile_cont" | "percentile_disc", None, [value, fraction]) => {
            (value.clone(), true, Some(fraction))
        }
        _ => return Ok(None),
    };
    let (value, interpolates) = (settled(context, value)?, call.name == "percentile_cont");
    let value = match value.class() {
        Class::Interval => value,
        class if interpolates && class.is_number() => logic::comparable(cast(context, value, &Type::DOUBLE)?),
        _ if interpolates => refuse!(
            "percentile_cont() takes numbers or intervals, and not {}: use percentile_disc()",
            value.kind
        ),
        Class::Float => logic::comparable(value),
        _ => value,
    };
    let kind = value.kind.clone();
    let values = values(context, value, clauses)?;
    let keys = arrays::map_items(context, "comparable", values.clone(), |item| Ok(logic::comparable(item)))?;
    let mut args = vec![values, keys, Typed::literal(is_ascending)];
    let Some(fraction) = fraction else { return Ok(Some(strict("mode", args, kind, mode))) };

    let name = if interpolates { "percentile_cont" } else { "percentile_disc" };
    let at = move |values: &ArrayRef, fraction: f64| match fraction {
        _ if !(0.0..=1.0).contains(&fraction) => refuse!("the fraction of {name}() must be from 0 to 1"),
        _ if values.is_empty() => Ok(Any(None)),
        _ if interpolates => between(values, fraction * (values.len() - 1) as f64),
        _ => item(values, ((fraction * values.len() as f64).ceil() as usize).max(1) - 1),
    };
    Ok(Some(if fraction.class() == Class::Array {
        args.push(cast(context, fraction.clone(), &Type::DOUBLE.array())?);
        strict(name, args, kind.array(), move |row| {
            let (values, fractions) = (sorted(row, 0)?, row.items(3));
            let each = fractions.as_primitive::<Float64Type>().iter();
            each.map(|fraction| fraction.map_or(Ok(Any(None)), |fraction| at(&values, fraction)))
                .collect::<Result<Vec<_>>>()
        })
    } else {
        args.push(cast(context, fraction.clone(), &Type::DOUBLE)?);
        strict(name, args, kind, move |row| at(&sorted(row, 0)?, row.float(3)))
    }))
}

fn sorted(row: Row, arg: usize) -> Result<ArrayRef> {
    let options = SortOptions { descending: !row.boolean(2), nulls_first: false };
    Ok(take(&row.items(arg), &sort_to_indices(&row.items(1), Some(options), None)?, None)?)
}

fn item(values: &ArrayRef, place: usize) -> Result<Any> {
    Ok(Any(Some(ScalarValue::try_from_array(values, place)?)))
}

/// Of the most frequent values, the first.
fn mode(row: Row) -> Result<Any> {
    let runs = arrow::compute::partition(&[sorted(row, 1)?])?.ranges();
    let longest = runs.iter().rev().max_by_key(|run| run.len());
    longest.map_or(Ok(Any(None)), |run| item(&sorted(row, 0)?, run.start))
}

fn between(values: &ArrayRef, place: f64) -> Result<Any> {
    let neighbours =
        [place.floor(), place.ceil()].map(|place| ScalarValue::try_from_array(values, place as usize));
    Ok(Any(Some(match &neighbours.into_iter().try_collect::<_, Vec<_>, _>()?[..] {
        [ScalarValue::Float64(Some(low)), ScalarValue::Float64(Some(high))] if place.fract() > 0.0 => {
            (low + place.fract() * (high - low)).into()
        }
        [ScalarValue::IntervalMonthDayNano(Some(low)), ScalarValue::IntervalMonthDayNano(Some(high))] => {
            let step = Interval::from(*high).plus(Interval::from(*low).negated()?)?.times(place.fract())?;
            ScalarValue::IntervalMonthDayNano(Some(step.plus((*low).into())?.stored()?))
        }
        neighbours => neighbours[0].clone(),
    })))
}
