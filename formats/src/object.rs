//! Reads one JSON object as an event.
//!
//! Senders keep their fields in one order, so each field remembers the one that followed it last time,
//! and how that one was written. One comparison of bytes then takes the place of reading a name.

use std::collections::HashMap;

use jiter::{Jiter, JiterError, Peek};

use super::Decoder;
use super::column::Value;
use super::envelope;
use super::output::Fault;
use super::plain;
use super::rows::{Extra, Rows};
use dovetail_shared_logic::catalog::ColumnType;

/// Names are forgotten past this many bytes, since some senders put data in them.
const MAX_NAME_BYTES: usize = 256 << 10;

struct Field {
    name: String,
    column: Option<usize>,
    /// The name as `_extra` spells it.
    key: String,
    lead: Lead,
    /// The last event that had this field.
    event: u64,
    next: usize,
}

/// What stood between the last value and a field's own, such as `, "name":`.
#[derive(Default)]
struct Lead {
    bytes: Vec<u8>,
    /// Its first 16 bytes as a number, and the bits of that which they fill.
    head: u128,
    mask: u128,
}

impl Lead {
    fn set(&mut self, bytes: &[u8]) {
        bytes.clone_into(&mut self.bytes);
        let head = bytes.iter().take(16).rev();
        (self.head, self.mask) =
            head.fold((0, 0), |(head, mask), &byte| (head << 8 | u128::from(byte), mask << 8 | 0xFF));
    }

    #[inline]
    fn starts(&self, text: &[u8]) -> bool {
        match text.first_chunk() {
            Some(&head) if self.bytes.len() <= 16 => u128::from_le_bytes(head) & self.mask == self.head,
            _ => text.starts_with(&self.bytes),
        }
    }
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
    /// Gives `rows` the values of the event that `text` starts with, and returns the event's length.
    #[inline]
    pub fn event(&mut self, text: &[u8], rows: &mut Rows) -> Result<usize, Fault> {
        match rows.decoder.stream.options.takes_changes() {
            true => envelope::read(text, self, rows),
            false => self.read(text, rows),
        }
    }

    /// As [`Self::event`], for one that no envelope wraps.
    pub fn read(&mut self, text: &[u8], rows: &mut Rows) -> Result<usize, Fault> {
        if self.name_bytes > MAX_NAME_BYTES {
            *self = Self::default();
        }
        self.event += 1;
        let (mut rest, mut previous, mut matched) = (text, None, false);
        while let Some(index) = self.next_field(&mut rest, previous, rows.decoder)? {
            let field = &mut self.fields[index];
            let length = match field.column {
                Some(column) => {
                    matched = true;
                    match rows.set_plain(column, rest) {
                        Some(length) => length,
                        None => read_column(rest, column, rows)?,
                    }
                }
                None if std::mem::replace(&mut field.event, self.event) == self.event => {
                    return Err(Fault::twice(&field.name));
                }
                None => {
                    let mut jiter = Jiter::new(rest);
                    let json = raw(&mut jiter)?;
                    if rows.decoder.keeps_undeclared() {
                        rows.extra.push(&field.key, json);
                    }
                    jiter.current_index()
                }
            };
            (rest, previous) = (&rest[length..], Some(index));
        }
        if !matched {
            return Err(Fault::unmatched(rows.decoder));
        }
        Ok(text.len() - rest.len())
    }

    /// Moves `rest` to the next field's value, or past the end of the object.
    #[inline]
    fn next_field(
        &mut self,
        rest: &mut &[u8],
        previous: Option<usize>,
        decoder: &Decoder,
    ) -> Result<Option<usize>, Fault> {
        let guess = previous.map_or(self.first, |previous| self.fields[previous].next);
        // A lead starts with `{` for the first field and for no other, so one cannot stand for the other.
        if let Some(field) = self.fields.get(guess)
            && field.lead.starts(rest)
            && (rest.first() == Some(&b'{')) == previous.is_none()
        {
            *rest = &rest[field.lead.bytes.len()..];
            return Ok(Some(guess));
        }
        if let [b'}', after @ ..] = rest {
            *rest = after;
            return Ok(None);
        }
        self.unexpected_field(rest, previous, decoder)
    }

    fn unexpected_field(
        &mut self,
        rest: &mut &[u8],
        previous: Option<usize>,
        decoder: &Decoder,
    ) -> Result<Option<usize>, Fault> {
        let mut jiter = Jiter::new(rest);
        let name = if previous.is_some() { jiter.next_key() } else { jiter.known_object() }?;
        let index =
            name.map(|name| self.by_name.get(name).copied().unwrap_or_else(|| self.learn(name, decoder)));
        let lead;
        (lead, *rest) = rest.split_at(jiter.current_index());
        if let Some(index) = index {
            self.name_bytes += lead.len().saturating_sub(self.fields[index].lead.bytes.capacity());
            self.fields[index].lead.set(lead);
            match previous {
                Some(previous) => self.fields[previous].next = index,
                None => self.first = index,
            }
        }
        Ok(index)
    }

    #[cold]
    fn learn(&mut self, name: &str, decoder: &Decoder) -> usize {
        let (index, column) = (self.fields.len(), decoder.column_of(name));
        self.fields.push(Field {
            name: name.into(),
            column,
            key: Extra::key(name),
            lead: Lead::default(),
            event: 0,
            next: 0,
        });
        self.by_name.insert(name.into(), index);
        index
    }
}

/// Gives a column the value that `text` starts with, and returns the value's length.
fn read_column(text: &[u8], column: usize, rows: &mut Rows) -> Result<usize, Fault> {
    let kind = rows.kind(column);
    if kind != ColumnType::Json
        && let Some((string, length)) = plain::string(text)
    {
        rows.set(column, Some(Value::Scalar(string)))?;
        return Ok(length);
    }
    let mut jiter = Jiter::new(text);
    rows.set(column, value(&mut jiter, kind)?)?;
    Ok(jiter.current_index())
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
