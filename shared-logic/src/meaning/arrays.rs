//! Arrays, and the functions that give rows, each of which is an array to unnest.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, RecordBatch, make_comparator};
use arrow::buffer::OffsetBuffer;
use arrow::compute::SortOptions;
use arrow::datatypes::{Field, Schema};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::{Operator, ident};
use itertools::Itertools;

use super::calls::{Call, scalar};
use super::casts::{cast, common_type, printed, settled, to_common};
use super::kernel::{Any, Row, columnar, compile, lenient, strict};
use super::types::{Class, Form, Type, Typed};
use super::{Context, builtin, json, logic, refuse, shown, text, time};
use crate::Result;

/// `ARRAY[values]`.
pub(super) fn make(context: &Context, values: Vec<Typed>) -> Result<Typed> {
    let (values, kind) = to_common(context, values, "an array")?;
    if values.is_empty() {
        let empty = ScalarValue::List(ScalarValue::new_list_nullable(&[], &kind.data));
        return Ok(Typed::literal(empty));
    }
    let form = kind.form;
    Ok(builtin::named(context, "make_array", &values)?.with(form))
}

/// Applies a function of one value to each item. `name` must tell it from any other with the same result type.
pub(super) fn map_items(
    context: &Context,
    name: &'static str,
    array: Typed,
    function: impl FnOnce(Typed) -> Result<Typed>,
) -> Result<Typed> {
    let Some(item) = array.kind.item() else { refuse!("an array is needed, and not {}", array.kind) };
    let schema = Arc::new(Schema::new(vec![Field::new("item", item.data.clone(), true)]));
    let mapped = function(Typed::new(ident("item"), item))?;
    if mapped.expr == ident("item") {
        return Ok(array.with(mapped.kind.form));
    }
    let (each, field) = (
        compile(&mapped.expr, &DFSchema::try_from(schema.clone())?)?,
        Arc::new(Field::new_list_field(mapped.kind.data.clone(), true)),
    );
    Ok(columnar(name, [array, Typed::literal(context.zone.to_string())], mapped.kind.array(), move |args| {
        let (lists, offsets) = (args[0].as_list::<i32>(), args[0].as_list::<i32>().offsets());
        let used = lists.values().slice(offsets[0] as usize, (offsets[lists.len()] - offsets[0]) as usize);
        let rows = RecordBatch::try_new(schema.clone(), vec![used])?;
        let items = each.evaluate(&rows)?.into_array(rows.num_rows())?;
        Ok(Arc::new(ListArray::try_new(
            field.clone(),
            OffsetBuffer::from_lengths(offsets.lengths()),
            items,
            lists.nulls().cloned(),
        )?))
    }))
}

/// The items of `{a,"b c",NULL}`. `None` for other text, and for an array of arrays.
pub fn read_items(text: &str) -> Option<Vec<Option<String>>> {
    let inner = text.trim().strip_prefix('{')?.strip_suffix('}')?.trim();
    let (mut items, mut characters) = (Vec::new(), inner.chars().peekable());
    while characters.peek().is_some() {
        while characters.next_if(|c| c.is_whitespace()).is_some() {}
        let mut item = String::new();
        if characters.next_if_eq(&'"').is_some() {
            while let Some(character) = characters.next_if(|c| *c != '"') {
                item.push(if character == '\\' { characters.next()? } else { character });
            }
            characters.next()?;
            items.push(Some(item));
        } else {
            item.extend(std::iter::from_fn(|| characters.next_if(|c| !"{}\\\",".contains(*c))));
            items.push(Some(item.trim_end().to_owned()).filter(|item| !item.eq_ignore_ascii_case("null")));
        }
        if characters.find(|c| !c.is_whitespace()).is_some_and(|next| next != ',') {
            return None;
        }
    }
    Some(items)
}

pub(super) fn read(text: Typed) -> Typed {
    strict("cast", [text], Type::TEXT.array(), |row| match read_items(row.text(0)) {
        Some(items) => Ok(items),
        None => refuse!("{} is not an array: write it like '{{a,b}}' or ARRAY['a', 'b']", shown(row.text(0))),
    })
}

fn printed_items(context: &Context, array: Typed) -> Result<Typed> {
    map_items(context, "print_items", array, |item| printed(context, item))
}

pub(super) fn to_text(context: &Context, array: Typed) -> Result<Typed> {
    let is_nested = array.kind.item().is_some_and(|item| item.class() == Class::Array);
    Ok(strict(
        "array_text",
        [printed_items(context, array)?, Typed::literal(is_nested)],
        Type::TEXT,
        move |row| {
            let is_bare = |item: &str| {
                !item.is_empty()
                    && !item.eq_ignore_ascii_case("null")
                    && !item.contains(|c: char| c.is_ascii_whitespace() || "{},\"\\".contains(c))
            };
            let show = |item: Option<&str>| match item {
                None => "NULL".into(),
                Some(item) if is_nested || is_bare(item) => item.into(),
                Some(item) => format!("\"{}\"", item.replace('\\', "\\\\").replace('"', "\\\"")),
            };
            Ok(format!("{{{}}}", row.items(0).as_string::<i32>().iter().map(show).join(",")))
        },
    ))
}

fn scalars(items: &ArrayRef) -> Result<Vec<ScalarValue>> {
    Ok((0..items.len()).map(|item| ScalarValue::try_from_array(items, item)).try_collect()?)
}

/// A NULL array has no items.
fn items_of(row: Row, arg: usize) -> Result<Vec<ScalarValue>> {
    if row.is_null(arg) { Ok(Vec::new()) } else { scalars(&row.items(arg)) }
}

fn as_array(items: impl IntoIterator<Item = ScalarValue>) -> Vec<Any> {
    items.into_iter().map(|item| Any(Some(item))).collect()
}

/// Gives the arguments one type of item. Those at `arrays` are arrays, and the others are items.
fn unify(call: &Call, arrays: &[usize]) -> Result<(Vec<Typed>, Type)> {
    let mut samples = Vec::new();
    for (place, arg) in call.args.iter().enumerate() {
        match arg.kind.item() {
            _ if !arrays.contains(&place) => samples.push(arg.clone()),
            Some(item) => samples.push(Typed::null(&item)?),
            None if arg.class() == Class::Unknown => {}
            None => return Err(call.mismatch()),
        }
    }
    let item = common_type(call.context, &samples, call.name)?;
    let kind = |place| if arrays.contains(&place) { item.clone().array() } else { item.clone() };
    let args = call.args.iter().enumerate().map(|(place, arg)| cast(call.context, arg.clone(), &kind(place)));
    Ok((args.try_collect()?, item.array()))
}

fn join(name: &'static str, call: &Call, arrays: &'static [usize]) -> Result<Typed> {
    let (args, kind) = unify(call, arrays)?;
    Ok(lenient(name, args, kind, move |row| {
        let part = |arg| if arrays.contains(&arg) { items_of(row, arg) } else { Ok(vec![row.scalar(arg)?]) };
        let is_known = arrays.len() < 2 || !row.is_null(0) || !row.is_null(1);
        is_known.then(|| Ok(as_array([part(0)?, part(1)?].concat()))).transpose()
    }))
}

pub(super) fn operator(call: &Call) -> Result<Option<Typed>> {
    let is_array = |arg| matches!(call.class(arg), Class::Array | Class::Unknown);
    if call.args.iter().all(|arg| arg.class() != Class::Array) {
        return Ok(None);
    }
    let found = |row: Row, sought: usize| -> Result<Vec<bool>> {
        let held = items_of(row, 1 - sought)?;
        Ok(items_of(row, sought)?.iter().map(|item| !item.is_null() && held.contains(item)).collect())
    };
    Ok(Some(match call.name {
        "||" if is_array(0) && is_array(1) => join("array_cat", call, &[0, 1])?,
        "||" if is_array(0) => join("array_append", call, &[0])?,
        "||" => join("array_prepend", call, &[1])?,
        "@>" | "<@" | "&&" if call.args.iter().any(is_nested) => return Err(call.mismatch()),
        "@>" => strict("array_contains", unify(call, &[0, 1])?.0, Type::BOOLEAN, move |row| {
            Ok(!found(row, 1)?.contains(&false))
        }),
        "<@" => strict("array_within", unify(call, &[0, 1])?.0, Type::BOOLEAN, move |row| {
            Ok(!found(row, 0)?.contains(&false))
        }),
        "&&" => strict("array_overlaps", unify(call, &[0, 1])?.0, Type::BOOLEAN, move |row| {
            Ok(found(row, 0)?.contains(&true))
        }),
        _ => return Ok(None),
    }))
}

pub(super) fn call(call: &Call) -> Result<Option<Typed>> {
    let context = call.context;
    let is_flat = call.args.iter().filter_map(|arg| arg.kind.item()).all(|item| item.class() != Class::Array);
    Ok(Some(match (call.name, call.args.len()) {
        ("make_array" | "make_list", _) => make(context, call.args.to_vec())?,
        ("cardinality", 1) if is_flat && call.class(0) == Class::Array => {
            strict("cardinality", call.args.to_vec(), Type::INT, |row| Ok(row.items(0).len() as i64))
        }
        ("array_length" | "array_upper" | "array_lower", 2) if is_flat => {
            let name = if call.name == "array_lower" { "array_lower" } else { "array_length" };
            strict(name, [call.array(0)?, call.integer(1)?], Type::INT, move |row| {
                let length = Some(row.items(0).len() as i64).filter(|length| *length > 0 && row.int(1) == 1);
                Ok(length.map(|length| if name == "array_lower" { 1 } else { length }))
            })
        }
        ("array_cat", 2) => join("array_cat", call, &[0, 1])?,
        ("array_append", 2) => join("array_append", call, &[0])?,
        ("array_prepend", 2) => join("array_prepend", call, &[1])?,
        ("array_position", 2) => lenient("array_position", unify(call, &[0])?.0, Type::INT, |row| {
            let sought = row.scalar(1)?;
            Ok(items_of(row, 0)?.iter().position(|item| *item == sought).map(|place| place as i64 + 1))
        }),
        ("array_positions", 2) => {
            lenient("array_positions", unify(call, &[0])?.0, Type::INT.array(), |row| {
                let sought = row.scalar(1)?;
                let places = items_of(row, 0)?
                    .iter()
                    .positions(|item| *item == sought)
                    .map(|place| place as i64 + 1)
                    .collect_vec();
                Ok(Some(places).filter(|_| !row.is_null(0)))
            })
        }
        ("array_remove", 2) | ("array_replace", 3) => {
            let (args, kind) = unify(call, &[0])?;
            lenient("array_replace", args, kind, |row| {
                let (old, new) = (row.scalar(1)?, (row.len() > 2).then(|| row.scalar(2)).transpose()?);
                let kept = items_of(row, 0)?
                    .into_iter()
                    .filter_map(|item| if item == old { new.clone() } else { Some(item) });
                Ok(Some(as_array(kept)).filter(|_| !row.is_null(0)))
            })
        }
        ("array_to_string", 2 | 3) if is_flat => {
            let others: Vec<_> = (1..call.args.len()).map(|arg| call.text(arg)).try_collect()?;
            lenient(
                "array_to_string",
                [vec![printed_items(context, call.array(0)?)?], others].concat(),
                Type::TEXT,
                |row| {
                    let null = if row.len() > 2 { row.text_or_null(2) } else { None };
                    let separator = row.text_or_null(1).filter(|_| !row.is_null(0));
                    Ok(separator.map(|separator| {
                        row.items(0)
                            .as_string::<i32>()
                            .iter()
                            .filter_map(|item| item.or(null))
                            .join(separator)
                    }))
                },
            )
        }
        _ => return Ok(None),
    }))
}

/// `array[index]`, which is NULL outside the array.
pub(super) fn element(call: &Call) -> Result<Typed> {
    let index = strict("positive", [call.integer(1)?], Type::BIGINT, |row| Ok(row.int(0).max(0)));
    Ok(builtin::named(call.context, "array_element", &[call.args[0].clone(), index])?
        .with(call.args[0].kind.form))
}

/// Whether it is an array of arrays, which Postgres takes for one array of several dimensions.
pub(super) fn is_nested(array: &Typed) -> bool {
    array.kind.item().is_some_and(|item| item.class() == Class::Array)
}

/// `array[first:last]`, perhaps with a stride.
pub(super) fn slice(call: &Call) -> Result<Typed> {
    let array = call.array(0)?;
    let (kind, bounds) =
        (array.kind.clone(), (1..call.args.len()).map(|arg| call.integer(arg)).collect::<Result<Vec<_>>>()?);
    Ok(strict("slice", [vec![array], bounds].concat(), kind, |row| {
        let [first, last, stride] =
            [row.int(1).max(1) - 1, row.int(2).max(0), if row.len() > 3 { row.int(3).max(1) } else { 1 }];
        Ok(as_array(
            items_of(row, 0)?.into_iter().take(last as usize).skip(first as usize).step_by(stride as usize),
        ))
    }))
}

/// `value op ANY (array)`.
pub(super) fn any(context: &Context, value: Typed, op: Operator, array: Typed) -> Result<Typed> {
    let array = match array.class() {
        Class::Unknown => cast(context, array, &widest(settled(context, value.clone())?.kind).array())?,
        _ => array,
    };
    let Some(item) = array.kind.item() else {
        refuse!("ANY and ALL need an array or a subquery, and not {}", array.kind)
    };
    if let (Operator::Eq, Some(ScalarValue::List(constant))) =
        (op, array.constant().filter(|array| !array.is_null()))
    {
        let items =
            scalars(&constant.value(0))?.into_iter().map(|value| Typed::literal(value).with(item.form));
        return logic::is_in(context, value, items.collect());
    }
    let kind = common_type(context, &[value.clone(), Typed::null(&item)?], "ANY or ALL")?;
    let value = logic::comparable(cast(context, value, &kind)?);
    let array = map_items(context, "comparable", cast(context, array, &kind.array())?, |item| {
        Ok(logic::comparable(item))
    })?;
    Ok(lenient("any", [value, array, Typed::literal(op.to_string())], Type::BOOLEAN, move |row| {
        if row.is_null(1) {
            return Ok(None);
        }
        let (value, items) = (row.scalar(0)?.to_array()?, row.items(1));
        let order = make_comparator(&value, &items, SortOptions::default())?;
        let passes = |item: usize| match op {
            _ if value.is_null(0) || items.is_null(item) => None,
            Operator::Eq => Some(order(0, item).is_eq()),
            Operator::NotEq => Some(order(0, item).is_ne()),
            Operator::Lt => Some(order(0, item).is_lt()),
            Operator::LtEq => Some(order(0, item).is_le()),
            Operator::Gt => Some(order(0, item).is_gt()),
            _ => Some(order(0, item).is_ge()),
        };
        let results = (0..items.len()).map(passes).collect_vec();
        Ok(if results.contains(&Some(true)) {
            Some(true)
        } else {
            Some(false).filter(|_| !results.contains(&None))
        })
    }))
}

/// Text read at a column's scale would be rounded.
fn widest(kind: Type) -> Type {
    if kind.class() == Class::Numeric { Type::NUMERIC } else { kind }
}

/// The place of each item, from 1.
pub(super) fn places(array: Typed) -> Typed {
    strict("places", [array], Type::BIGINT.array(), |row| Ok((1..=row.items(0).len() as i64).collect_vec()))
}

/// For each column of a function that gives rows, the name if it has one, and an array of the values.
pub(super) type RowArrays = Vec<(Option<&'static str>, Typed)>;

pub(super) fn rows(call: &Call) -> Result<Option<RowArrays>> {
    let context = call.context;
    let array = match (call.name, call.args.len()) {
        ("unnest", 1..) => {
            let items = |arg: &Typed| {
                let mut array = Some(arg.clone())
                    .filter(|arg| arg.class() == Class::Array)
                    .ok_or_else(|| call.mismatch())?;
                while is_nested(&array) {
                    array = builtin::named(context, "flatten", &[array])?.with(arg.kind.form);
                }
                Ok((None, array))
            };
            return call.args.iter().map(items).collect::<Result<_>>().map(Some);
        }
        ("generate_series", 2 | 3) => series(call)?,
        ("generate_series", 1) => {
            series(&Call { args: &[Typed::literal(0), call.args[0].clone()], ..*call })?
        }
        ("generate_subscripts", 2) if call.args[1].constant_integer() == Some(1) => {
            cast(context, places(call.array(0)?), &Type::INT.array())?
        }
        ("string_to_table", 2 | 3) => scalar(context, "string_to_array", call.args)?,
        ("regexp_split_to_table", 2 | 3) => scalar(context, "regexp_split_to_array", call.args)?,
        ("regexp_matches", 2 | 3) => text::all_matches(call)?,
        _ => return json::rows(call),
    };
    Ok(Some(vec![(None, array)]))
}

/// Each value from the first, until one is past the last.
fn steps<T: Copy>(
    first: T,
    direction: i64,
    past: impl Fn(T) -> std::cmp::Ordering,
    next: impl Fn(T) -> Result<Option<T>>,
) -> Result<Vec<T>> {
    if direction == 0 {
        refuse!("the step of generate_series() cannot be zero");
    }
    let (mut values, mut value) = (Vec::new(), Some(first));
    while let Some(current) = value.filter(|value| past(*value) as i64 != direction) {
        values.push(current);
        text::bounded("generate_series", values.len() * 8)?;
        value = next(current)?;
    }
    Ok(values)
}

fn series(call: &Call) -> Result<Typed> {
    let context = call.context;
    let is_timed = call.args.iter().any(|arg| arg.class().is_dated() || arg.class() == Class::Interval);
    if is_timed && call.args.len() == 3 {
        let kind = match common_type(context, &call.args[..2], "generate_series")? {
            kind if kind.class() == Class::WallClock => kind,
            _ => Type::instant(),
        };
        let mut args: Vec<_> = (0..2)
            .map(|arg| cast(context, call.or_read(arg, Class::is_dated, &kind)?, &kind))
            .try_collect()?;
        let (zone, zone_name) = time::calendar_of(context, &args[0]);
        args.extend([call.of_type(2, &Type::INTERVAL)?].into_iter().chain(zone_name));
        return Ok(strict("generate_series", args, kind.array(), move |row| {
            let (step, last) = (row.interval(2), row.int(1));
            steps(
                row.int(0),
                step.span().signum() as i64,
                |time| time.cmp(&last),
                |time| time::shifted(time, step, zone).map(Some),
            )
        }));
    }
    let mut args: Vec<_> = (0..call.args.len())
        .map(|arg| if call.class(arg) == Class::Unknown { call.integer(arg) } else { call.exact(arg) })
        .try_collect()?;
    args.resize(3, Typed::literal(1));
    let kind = common_type(context, &args, "generate_series")?;
    Ok(match kind.data.is_integer() {
        true => strict("generate_series", args, kind.array(), |row| {
            steps(
                row.int(0),
                row.int(2).signum(),
                |value| value.cmp(&row.int(1)),
                |value| Ok(value.checked_add(row.int(2))),
            )
        }),
        false => strict("generate_series", args, kind.with(Form::Plain).array(), |row| {
            let step = row.decimal(2);
            steps(
                row.decimal(0),
                step.sign(),
                |value| value.compare(row.decimal(1)),
                |value| value.plus(step).map(Some),
            )
        }),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_tell_text_from_null_in_an_array() {
        let items = [Some("a b"), Some("NULL"), None, Some("\",\\"), Some("")];
        let expected = items.map(|item| item.map(str::to_owned)).to_vec();
        assert_eq!(read_items(r#"{a b, "NULL",NULL,"\",\\",""}"#), Some(expected));
        assert_eq!(read_items("{}"), Some(Vec::new()));
        for text in ["a", "{{a}}", "{\"a}", "{\"a\"b}"] {
            assert_eq!(read_items(text), None, "{text}");
        }
    }
}
