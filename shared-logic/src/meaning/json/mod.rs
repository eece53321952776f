//! JSON, which means what `jsonb` means in Postgres. It is held as text, and read by each function.

mod value;

use arrow::array::AsArray;
use itertools::Itertools;

use self::value::{Json, Step, key, member};
use super::calls::Call;
use super::casts::{cast, settled};
use super::kernel::{Bytes, Row, lenient, strict};
use super::types::{Class, Form, Type, Typed};
use super::{Context, arrays, numbers, refuse, time};
use crate::Result;

fn json(row: Row, arg: usize) -> Result<Json> {
    Json::read(row.text(arg))
}

fn json_or_null(text: Option<&str>) -> Result<Json> {
    text.map_or(Ok(Json::Null), Json::read)
}

/// `CAST(text AS JSONB)`.
pub(super) fn read(text: Typed) -> Typed {
    strict("to_jsonb_type", [text], Type::JSON, |row| Ok(json(row, 0)?.to_string()))
}

pub(super) fn sort_key(value: Typed) -> Typed {
    strict("json_key", [value], Type::plain(arrow::datatypes::DataType::Binary), |row| {
        Ok(Bytes(json(row, 0)?.sort_key()))
    })
}

/// Only a number is cast to a number, and only a boolean to a boolean. A time is read from a string.
pub(super) fn cast_from(context: &Context, value: Typed, to: &Type) -> Result<Typed> {
    let wanted = match to.class() {
        Class::Text => return Ok(read(value).with(Form::Plain)),
        Class::Boolean => "boolean",
        class if class.is_number() => "number",
        _ => "string",
    };
    let text =
        strict("json_scalar", [value, Typed::literal(wanted)], Type::TEXT, move |row| match json(row, 0)? {
            value if value.kind() == wanted => Ok(value.into_text()),
            other => refuse!("a JSON {} is not a {wanted}: cast the text that ->> gives", other.kind()),
        });
    match to.class() {
        Class::Integer => {
            Ok(strict("round_text", [text], to.clone(), |row| numbers::read_decimal(row.text(0))))
        }
        _ => cast(context, text, to),
    }
}

/// `to_jsonb(value)`.
pub(super) fn from_value(context: &Context, value: Typed) -> Result<Typed> {
    let string = |text| {
        strict("json_string", [text], Type::JSON, |row| Ok(Json::Text(row.text(0).into()).to_string()))
    };
    Ok(match value.class() {
        Class::Json => read(value),
        Class::Boolean | Class::Integer | Class::Numeric => {
            cast(context, value, &Type::TEXT)?.with(Form::Json)
        }
        Class::Float => strict("json_number", [cast(context, value, &Type::TEXT)?], Type::JSON, |row| {
            Ok(json(row, 0).unwrap_or_else(|_| Json::Text(row.text(0).into())).to_string())
        }),
        Class::WallClock | Class::Instant => string(time::to_iso(context, value)),
        Class::Array => {
            from_items(arrays::map_items(context, "to_jsonb", value, |item| from_value(context, item))?)
        }
        _ => string(cast(context, value, &Type::TEXT)?),
    })
}

/// One JSON array from an array of JSON values.
pub(super) fn from_items(items: Typed) -> Typed {
    strict("json_array", [items], Type::JSON, |row| {
        Ok(format!(
            "[{}]",
            row.items(0).as_string::<i32>().iter().map(|item| item.unwrap_or("null")).join(", ")
        ))
    })
}

/// One JSON object from an array of them, in which a later key replaces an earlier one.
pub(super) fn merged(objects: Typed) -> Typed {
    strict("json_merged", [objects], Type::JSON, |row| {
        let items = row.items(0);
        let mut objects = items.as_string::<i32>().iter().map(json_or_null);
        Ok(objects
            .try_fold(Json::Object(Default::default()), |all, next| next.map(|next| all.joined(next)))?
            .to_string())
    })
}

/// The texts of an array, or `None` if one is NULL.
fn path(row: Row, arg: usize) -> Option<Vec<String>> {
    row.items(arg).as_string::<i32>().iter().map(|step| step.map(String::from)).collect()
}

/// `->` and `#>`, or with `as_text`, `->>` and `#>>`.
fn extract(document: Typed, step: Typed, as_text: bool) -> Typed {
    let (class, (name, kind)) =
        (step.class(), if as_text { ("json_text", Type::TEXT) } else { ("json_member", Type::JSON) });
    strict(name, [document, step], kind, move |row| {
        let found = match class {
            Class::Text => member(row.text(0), Step::Key(row.text(1))),
            Class::Array => path(row, 1).and_then(|path| {
                path.iter().try_fold(row.text(0), |text, step| member(text, Step::Either(step)))
            }),
            _ => member(row.text(0), Step::Index(row.int(1))),
        };
        let found = found.and_then(|text| Json::read(text).ok());
        Ok(found.and_then(|value| if as_text { value.into_text() } else { Some(value.to_string()) }))
    })
}

pub(super) fn subscript(call: &Call) -> Result<Typed> {
    Ok(extract(call.json(0)?, arrays::make(call.context, vec![call.text(1)?])?, false))
}

pub(super) fn operator(call: &Call) -> Result<Option<Typed>> {
    let both = || Ok::<_, crate::Error>([call.json(0)?, call.json(1)?]);
    let is_json = call.args.iter().any(|arg| arg.class() == Class::Json);
    Ok(Some(match call.name {
        "->" | "->>" => {
            let step =
                if call.class(1).is_number() { call.integer(1)? } else { call.of_type(1, &Type::TEXT)? };
            extract(call.json(0)?, step, call.name == "->>")
        }
        "#>" | "#>>" => extract(call.json(0)?, call.text_array(1)?, call.name == "#>>"),
        "?" => strict("json_has", [call.json(0)?, call.text(1)?], Type::BOOLEAN, |row| {
            Ok(json(row, 0)?.has(row.text(1)))
        }),
        "?|" | "?&" => {
            let needs_all = call.name == "?&";
            let name = if needs_all { "json_has_all" } else { "json_has_any" };
            strict(name, [call.json(0)?, call.text_array(1)?], Type::BOOLEAN, move |row| {
                let (value, names) = (json(row, 0)?, row.items(1));
                let mut found = names.as_string::<i32>().iter().flatten().map(|name| value.has(name));
                Ok(if needs_all { found.all(|has| has) } else { found.any(|has| has) })
            })
        }
        "@>" | "<@" if call.args.iter().all(|arg| arg.class() != Class::Array) => {
            let mut args = both()?;
            args.rotate_left(usize::from(call.name == "<@"));
            strict("json_contains", args, Type::BOOLEAN, |row| Ok(json(row, 0)?.contains(&json(row, 1)?)))
        }
        // Beside text that is not JSON, a JSON value is text.
        "||" if is_json
            && call.args.iter().all(|arg| matches!(arg.class(), Class::Json | Class::Unknown)) =>
        {
            let Ok(args) = both() else { return Ok(None) };
            strict("json_join", args, Type::JSON, |row| Ok(json(row, 0)?.joined(json(row, 1)?).to_string()))
        }
        "-" if call.class(0) == Class::Json => remove(call)?,
        "#-" => change("json_remove_path", vec![call.json(0)?, call.text_array(1)?]),
        _ => return Ok(None),
    }))
}

fn remove(call: &Call) -> Result<Typed> {
    let unwanted = match call.class(1) {
        Class::Integer => call.integer(1)?,
        Class::Array => call.text_array(1)?,
        _ => arrays::make(call.context, vec![call.of_type(1, &Type::TEXT)?])?,
    };
    let (is_index, is_one) = (call.class(1) == Class::Integer, call.class(1) != Class::Array);
    Ok(strict("json_remove", [call.json(0)?, unwanted], Type::JSON, move |row| {
        let mut value = json(row, 0)?;
        if is_index {
            let mut items = value.into_items()?;
            Step::Index(row.int(1)).index(items.len()).map(|index| items.remove(index));
            return Ok(Some(Json::Array(items).to_string()));
        }
        for name in row.items(1).as_string::<i32>() {
            match (name, &mut value) {
                (None, _) if is_one => return Ok(None),
                (Some(name), Json::Object(members)) => _ = members.remove(&key(name)),
                (Some(name), Json::Array(items)) => {
                    items.retain(|item| !matches!(item, Json::Text(text) if text == name))
                }
                (None, _) => {}
                _ => refuse!("nothing can be removed from a JSON {}", value.kind()),
            }
        }
        Ok(Some(value.to_string()))
    }))
}

/// Takes a document and a path; then, to set a value and not remove one, that value and whether it may be new.
fn change(name: &'static str, args: Vec<Typed>) -> Typed {
    strict(name, args, Type::JSON, |row| {
        let mut document = json(row, 0)?;
        let (Some(path), Json::Array(_) | Json::Object(_)) = (path(row, 1), &document) else {
            refuse!("a path must have no NULL, and lead into a JSON object or array");
        };
        let value = (row.len() > 2).then(|| json(row, 2)).transpose()?;
        document.change(
            &path.iter().map(String::as_str).collect_vec(),
            value,
            row.len() < 4 || row.boolean(3),
        )?;
        Ok(document.to_string())
    })
}

/// The `json_` functions are the `jsonb_` ones.
fn plain_name(name: &str) -> Option<&str> {
    name.strip_prefix("jsonb_").or(name.strip_prefix("json_"))
}

pub(super) fn call(call: &Call) -> Result<Option<Typed>> {
    let context = call.context;
    let as_json = |arg: &Typed| from_value(context, settled(context, arg.clone())?);
    if let ("to_jsonb" | "to_json" | "array_to_json", [value]) = (call.name, call.args) {
        return as_json(value).map(Some);
    }
    let Some(name) = plain_name(call.name) else { return Ok(None) };
    Ok(Some(match (name, call.args.len()) {
        ("typeof", 1) => {
            strict("jsonb_typeof", [call.json(0)?], Type::TEXT, |row| Ok(json(row, 0)?.kind().to_owned()))
        }
        ("array_length", 1) => strict("jsonb_array_length", [call.json(0)?], Type::INT, |row| {
            Ok(json(row, 0)?.into_items()?.len() as i64)
        }),
        ("extract_path" | "extract_path_text", 2..) => {
            extract(call.json(0)?, arrays::make(context, call.texts()?.split_off(1))?, name.ends_with("text"))
        }
        ("exists", 2) => return operator(&Call { name: "?", ..*call }),
        ("strip_nulls", 1) => strict("jsonb_strip_nulls", [call.json(0)?], Type::JSON, |row| {
            let mut value = json(row, 0)?;
            value.strip_nulls();
            Ok(value.to_string())
        }),
        ("set", 3 | 4) => {
            let may_create = (call.args.len() > 3).then(|| call.of_type(3, &Type::BOOLEAN)).transpose()?;
            change(
                "jsonb_set",
                [call.json(0)?, call.text_array(1)?, call.json(2)?].into_iter().chain(may_create).collect(),
            )
        }
        ("build_array", 0) => Typed::literal("[]").with(Form::Json),
        ("build_array", _) => {
            from_items(arrays::make(context, call.args.iter().map(as_json).try_collect()?)?)
        }
        ("build_object", 0) => Typed::literal("{}").with(Form::Json),
        ("build_object", count) if count % 2 == 0 => {
            let args =
                (0..count).map(|arg| if arg % 2 == 0 { call.text(arg) } else { as_json(&call.args[arg]) });
            lenient("jsonb_build_object", args.collect::<Result<Vec<_>>>()?, Type::JSON, |row| {
                let members = (0..row.len()).step_by(2).map(|arg| match row.text_or_null(arg) {
                    Some(name) => Ok((key(name), json_or_null(row.text_or_null(arg + 1))?)),
                    None => refuse!("the key of a JSON object cannot be NULL"),
                });
                Ok(Json::Object(members.collect::<Result<_>>()?).to_string())
            })
        }
        _ => return Ok(None),
    }))
}

pub(super) fn rows(call: &Call) -> Result<Option<super::arrays::RowArrays>> {
    let (Some(name), [_]) = (plain_name(call.name), call.args) else { return Ok(None) };
    let as_text = name.ends_with("_text");
    let kind = if as_text { Type::TEXT } else { Type::JSON }.array();
    let show = move |value: Json| if as_text { value.into_text() } else { Some(value.to_string()) };
    let keys = || {
        Ok::<_, crate::Error>(strict("json_keys", [call.json(0)?], Type::TEXT.array(), |row| {
            Ok(json(row, 0)?.into_members()?.into_keys().map(|(_, name)| name).collect_vec())
        }))
    };
    Ok(Some(match name {
        "array_elements" | "array_elements_text" => {
            let name = if as_text { "json_item_texts" } else { "json_items" };
            let items = strict(name, [call.json(0)?], kind, move |row| {
                Ok(json(row, 0)?.into_items()?.into_iter().map(show).collect_vec())
            });
            vec![(Some("value"), items)]
        }
        "each" | "each_text" => {
            let name = if as_text { "json_value_texts" } else { "json_values" };
            let values = strict(name, [call.json(0)?], kind, move |row| {
                Ok(json(row, 0)?.into_members()?.into_values().map(show).collect_vec())
            });
            vec![(Some("key"), keys()?), (Some("value"), values)]
        }
        "object_keys" => vec![(None, keys()?)],
        _ => return Ok(None),
    }))
}
