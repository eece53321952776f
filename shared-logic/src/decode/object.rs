//! Reads one JSON object as an event.
//!
//! Senders keep their fields in one order, so each field remembers the one that followed it last time,
//! and nearly every name is resolved by a single comparison.

use std::collections::HashMap;

use jiter::{Jiter, JiterError, Peek};

use super::Decoder;
use super::column::Value;
use super::output::Fault;
use super::rows::{Extra, Rows};
use crate::catalog::ColumnType;

/// Names are forgotten past this many bytes, since some senders put data in them.
const MAX_NAME_BYTES: usize = 256 << 10;

struct Field {
    name: String,
    column: Option<usize>,
    /// The name as `_extra` spells it.
    key: String,
    /// The last event that had this field.
    event: u64,
    next: usize,
}

#[derive(Default)]
pub struct Objects {
    fields: Vec<Field>,
    by_name: HashMap<String, usize>,
    name_bytes: usize,
    /// The first field of the last event.
    first: usize,
    event: u64,
}

impl Objects {
    /// Gives `rows` the values of the object that `text` starts with, and returns the object's length.
    pub fn read(&mut self, text: &[u8], rows: &mut Rows) -> Result<usize, Fault> {
        if self.name_bytes > MAX_NAME_BYTES {
            *self = Self::default();
        }
        self.event += 1;
        let mut jiter = Jiter::new(text);
        let (mut previous, mut matched) = (None, false);
        let mut name = jiter.known_object()?;
        while let Some(known) = name {
            let index = self.find(known, previous, rows.decoder);
            let field = &mut self.fields[index];
            if let Some(column) = field.column {
                let value = value(&mut jiter, rows.kind(column))?;
                rows.set(column, value)?;
                matched = true;
            } else if std::mem::replace(&mut field.event, self.event) == self.event {
                return Err(Fault::twice(&field.name));
            } else {
                let json = raw(&mut jiter)?;
                if rows.decoder.keeps_undeclared() {
                    rows.extra.push(&field.key, json);
                }
            }
            previous = Some(index);
            name = jiter.next_key()?;
        }
        if !matched {
            return Err(Fault::unmatched(rows.decoder));
        }
        Ok(jiter.current_index())
    }

    #[inline]
    fn find(&mut self, name: &str, previous: Option<usize>, decoder: &Decoder) -> usize {
        let guess = previous.map_or(self.first, |previous| self.fields[previous].next);
        if self.fields.get(guess).is_some_and(|field| field.name == name) {
            return guess;
        }
        let index = self.by_name.get(name).copied().unwrap_or_else(|| self.learn(name, decoder));
        match previous {
            Some(previous) => self.fields[previous].next = index,
            None => self.first = index,
        }
        index
    }

    #[cold]
    fn learn(&mut self, name: &str, decoder: &Decoder) -> usize {
        let (index, column) = (self.fields.len(), decoder.column_of(name));
        self.fields.push(Field { name: name.into(), column, key: Extra::key(name), event: 0, next: 0 });
        self.by_name.insert(name.into(), index);
        self.name_bytes += name.len();
        index
    }
}

impl From<JiterError> for Fault {
    #[cold]
    fn from(error: JiterError) -> Self {
        Self::new(format!("the JSON is not valid ({}): mend the event", error.error_type))
    }
}

/// The next value, in the form that a column of type `kind` takes. `None` is JSON's null.
#[inline]
pub fn value<'a>(jiter: &'a mut Jiter, kind: ColumnType) -> Result<Option<Value<'a>>, Fault> {
    Ok(Some(match jiter.peek()? {
        Peek::Null => return Ok(jiter.known_null().map(|()| None)?),
        _ if kind == ColumnType::Json => Value::Json(raw(jiter)?),
        Peek::String => Value::Scalar(jiter.known_str()?.as_bytes()),
        Peek::Object | Peek::Array => Value::Json(raw(jiter)?),
        peek @ (Peek::True | Peek::False) => {
            Value::Scalar(if jiter.known_bool(peek)? { b"true" } else { b"false" })
        }
        peek => Value::Scalar(jiter.known_number_bytes(peek)?),
    }))
}

/// The text of the next value, unchanged.
pub fn raw<'a>(jiter: &mut Jiter<'a>) -> Result<&'a str, Fault> {
    let peek = jiter.peek()?;
    let start = jiter.current_index();
    jiter.known_skip(peek)?;
    std::str::from_utf8(jiter.slice_to_current(start)).map_err(|_| Fault::not_utf8())
}
