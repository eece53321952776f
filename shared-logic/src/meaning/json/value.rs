//! A JSON value as Postgres's `jsonb` holds it: numbers are exact, and an object has each key once, shortest first.

use std::collections::BTreeMap;
use std::fmt;

use itertools::Itertools;
use jiter::{Jiter, JiterResult, Peek};

use crate::Result;
use crate::meaning::numbers::Decimal;
use crate::meaning::{refuse, shown};

const MAX_DEPTH: usize = 200;

#[derive(Clone, Debug, Default)]
pub(super) enum Json {
    #[default]
    Null,
    Text(String),
    /// Without an exponent, unless it is too long for a decimal.
    Number(String),
    Boolean(bool),
    Array(Vec<Json>),
    Object(Members),
}

/// By the length of the key, and then the key.
pub(super) type Members = BTreeMap<(usize, String), Json>;

pub(super) fn key(name: &str) -> (usize, String) {
    (name.len(), name.into())
}

/// One step of a path.
#[derive(Clone, Copy)]
pub(super) enum Step<'a> {
    Key(&'a str),
    /// From 0, or back from -1.
    Index(i64),
    /// A key of an object, or the index of an array.
    Either(&'a str),
}

impl Step<'_> {
    pub fn index(self, length: usize) -> Option<usize> {
        let index = match self {
            Self::Key(_) => return None,
            Self::Index(index) => index,
            Self::Either(text) => text.parse().ok()?,
        };
        usize::try_from(if index < 0 { index + length as i64 } else { index })
            .ok()
            .filter(|index| *index < length)
    }
}

/// The text of a member, found without building the others. `None` if there is none, or if `text` is not JSON.
pub(super) fn member<'a>(text: &'a str, step: Step) -> Option<&'a str> {
    let mut jiter = Jiter::new(text.as_bytes());
    let skip = |jiter: &mut Jiter| {
        let (peek, start) = (jiter.peek().ok()?, jiter.current_index());
        jiter.known_skip(peek).ok()?;
        text.get(start..jiter.current_index())
    };
    match (jiter.peek().ok()?, step) {
        (Peek::Object, Step::Key(wanted) | Step::Either(wanted)) => {
            // Of two members with one key, the later counts.
            let (mut found, mut next) = (None, jiter.known_object().ok()?.map(|key| key == wanted));
            while let Some(is_wanted) = next {
                found = Some(skip(&mut jiter)?).filter(|_| is_wanted).or(found);
                next = jiter.next_key().ok()?.map(|key| key == wanted);
            }
            found
        }
        (Peek::Array, _) => {
            let (mut items, mut next) = (Vec::new(), jiter.known_array().ok()?);
            while next.is_some() {
                items.push(skip(&mut jiter)?);
                next = jiter.array_step().ok()?;
            }
            Some(items[step.index(items.len())?])
        }
        // Postgres keeps a scalar as an array of one.
        (Peek::Object, _) => None,
        (_, Step::Index(0 | -1)) => skip(&mut jiter),
        _ => None,
    }
}

impl Json {
    pub fn read(text: &str) -> Result<Self> {
        let mut jiter = Jiter::new(text.as_bytes());
        match Self::next(&mut jiter, 0) {
            Ok(Some(value)) if jiter.finish().is_ok() => Ok(value),
            Ok(None) => refuse!("JSON may be nested {MAX_DEPTH} deep at most"),
            _ => refuse!("{} is not JSON", shown(text)),
        }
    }

    /// `None` if it is nested too deeply.
    fn next(jiter: &mut Jiter, depth: usize) -> JiterResult<Option<Self>> {
        Ok(Some(match jiter.peek()? {
            _ if depth > MAX_DEPTH => return Ok(None),
            Peek::Null => jiter.known_null().map(|()| Self::Null)?,
            peek @ (Peek::True | Peek::False) => Self::Boolean(jiter.known_bool(peek)?),
            Peek::String => Self::Text(jiter.known_str()?.into()),
            Peek::Array => {
                let (mut items, mut next) = (Vec::new(), jiter.known_array()?);
                while next.is_some() {
                    let Some(item) = Self::next(jiter, depth + 1)? else { return Ok(None) };
                    items.push(item);
                    next = jiter.array_step()?;
                }
                Self::Array(items)
            }
            Peek::Object => {
                let (mut members, mut next) = (Members::new(), jiter.known_object()?.map(key));
                while let Some(name) = next {
                    let Some(value) = Self::next(jiter, depth + 1)? else { return Ok(None) };
                    members.insert(name, value);
                    next = jiter.next_key()?.map(key);
                }
                Self::Object(members)
            }
            _ => {
                let written = String::from_utf8_lossy(jiter.next_number_bytes()?);
                Self::Number(
                    Decimal::parse(&written).map_or_else(|| written.into(), |number| number.to_string()),
                )
            }
        }))
    }

    pub fn kind(&self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Text(_) => "string",
            Self::Number(_) => "number",
            Self::Boolean(_) => "boolean",
            Self::Array(_) => "array",
            Self::Object(_) => "object",
        }
    }

    /// As `->>` gives it.
    pub fn into_text(self) -> Option<String> {
        match self {
            Self::Null => None,
            Self::Text(text) | Self::Number(text) => Some(text),
            other => Some(other.to_string()),
        }
    }

    pub fn into_items(self) -> Result<Vec<Self>> {
        let Self::Array(items) = self else {
            refuse!("a JSON array is needed, and this is of the type {}", self.kind())
        };
        Ok(items)
    }

    pub fn into_members(self) -> Result<Members> {
        let Self::Object(members) = self else {
            refuse!("a JSON object is needed, and this is of the type {}", self.kind())
        };
        Ok(members)
    }

    /// `self ? name`.
    pub fn has(&self, name: &str) -> bool {
        let is_name = |value: &Self| matches!(value, Self::Text(text) if text == name);
        match self {
            Self::Object(members) => members.contains_key(&key(name)),
            Self::Array(items) => items.iter().any(is_name),
            scalar => is_name(scalar),
        }
    }

    /// `self @> other`. At the top alone, an array also contains its scalars.
    pub fn contains(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Array(items), Self::Null | Self::Text(_) | Self::Number(_) | Self::Boolean(_)) => {
                items.iter().any(|item| item.holds(other))
            }
            _ => self.holds(other),
        }
    }

    fn holds(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Object(own), Self::Object(wanted)) => {
                wanted.iter().all(|(name, wanted)| own.get(name).is_some_and(|own| own.holds(wanted)))
            }
            (Self::Array(own), Self::Array(wanted)) => {
                wanted.iter().all(|wanted| own.iter().any(|own| own.holds(wanted)))
            }
            _ => self.kind() == other.kind() && self.sort_key() == other.sort_key(),
        }
    }

    /// Bytes that compare as the values do in Postgres.
    pub fn sort_key(&self) -> Vec<u8> {
        let mut out = Vec::new();
        match self {
            // An oddity of Postgres's, which its indexes keep it from mending.
            Self::Array(items) if items.is_empty() => out.push(0),
            _ => self.write_key(&mut out),
        }
        out
    }

    fn write_key(&self, out: &mut Vec<u8>) {
        let text_key = |text: &str, out: &mut Vec<u8>| out.extend(text.bytes().chain([0]));
        match self {
            Self::Null => out.push(1),
            Self::Text(text) => {
                out.push(2);
                text_key(text, out);
            }
            Self::Number(text) => {
                let (mantissa, exponent) = text
                    .trim_start_matches('-')
                    .split_once(['e', 'E'])
                    .unwrap_or((text.trim_start_matches('-'), "0"));
                let digits = mantissa.replace('.', "");
                let leading = digits.len() - digits.trim_start_matches('0').len();
                let weight = mantissa.find('.').unwrap_or(mantissa.len()) as i64 - leading as i64;
                let weight = weight.saturating_add(exponent.parse().unwrap_or(0)).cast_unsigned() ^ 1 << 63;
                let size =
                    weight.to_be_bytes().into_iter().chain(digits.trim_matches('0').bytes()).chain([0]);
                match (leading == digits.len(), text.starts_with('-')) {
                    (true, _) => out.push(4),
                    (_, true) => out.extend([3].into_iter().chain(size.map(|byte| !byte))),
                    _ => out.extend([5].into_iter().chain(size)),
                }
            }
            Self::Boolean(value) => out.push(6 + u8::from(*value)),
            Self::Array(items) => {
                out.extend([8].into_iter().chain(items.len().to_be_bytes()));
                items.iter().for_each(|item| item.write_key(out));
            }
            Self::Object(members) => {
                out.extend([9].into_iter().chain(members.len().to_be_bytes()));
                for ((_, name), value) in members {
                    text_key(name, out);
                    value.write_key(out);
                }
            }
        }
    }

    /// `self || other`.
    pub fn joined(self, other: Self) -> Self {
        let items = |value| if let Self::Array(items) = value { items } else { vec![value] };
        match (self, other) {
            (Self::Object(own), Self::Object(more)) => Self::Object(own.into_iter().chain(more).collect()),
            (own, more) => Self::Array([items(own), items(more)].concat()),
        }
    }

    pub fn strip_nulls(&mut self) {
        match self {
            Self::Array(items) => items.iter_mut().for_each(Self::strip_nulls),
            Self::Object(members) => {
                members.retain(|_, value| !matches!(value, Self::Null));
                members.values_mut().for_each(Self::strip_nulls);
            }
            _ => {}
        }
    }

    /// Sets the value at the end of a path, or removes it. A path that leads nowhere changes nothing.
    pub fn change(&mut self, path: &[&str], value: Option<Self>, may_create: bool) -> Result<()> {
        let Some((&step, rest)) = path.split_first() else { return Ok(()) };
        match self {
            Self::Object(members) => match (members.get_mut(&key(step)), value) {
                (Some(inner), value) if !rest.is_empty() => inner.change(rest, value, may_create)?,
                (Some(inner), Some(value)) => *inner = value,
                (Some(_), None) => _ = members.remove(&key(step)),
                (None, Some(value)) if rest.is_empty() && may_create => _ = members.insert(key(step), value),
                _ => {}
            },
            Self::Array(items) => {
                let Ok(index) = step.parse::<i32>() else {
                    refuse!("{} is not an index into a JSON array", shown(step))
                };
                match (Step::Index(index.into()).index(items.len()), value) {
                    (Some(place), value) if !rest.is_empty() => {
                        items[place].change(rest, value, may_create)?
                    }
                    (Some(place), Some(value)) => items[place] = value,
                    (Some(place), None) => _ = items.remove(place),
                    (None, Some(value)) if rest.is_empty() && may_create => {
                        items.insert(if index < 0 { 0 } else { items.len() }, value)
                    }
                    _ => {}
                }
            }
            _ => {}
        }
        Ok(())
    }
}

impl fmt::Display for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quoted = |text: &str| serde_json::Value::from(text);
        match self {
            Self::Null => f.write_str("null"),
            Self::Text(text) => quoted(text).fmt(f),
            Self::Number(text) => f.write_str(text),
            Self::Boolean(value) => value.fmt(f),
            Self::Array(items) => write!(f, "[{}]", items.iter().format(", ")),
            Self::Object(members) => {
                let each = members.iter().format_with(", ", |((_, name), value), show| {
                    show(&format_args!("{}: {value}", quoted(name)))
                });
                write!(f, "{{{each}}}")
            }
        }
    }
}
