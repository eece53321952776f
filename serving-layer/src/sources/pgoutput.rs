//! The messages of Postgres's `pgoutput`, in version 1 of its protocol, that lie between a transaction's start and end.

use bytes::Buf;
use dovetail_shared_logic::{Error, Result};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Cell {
    Null,
    /// A long value that an update has left as it was.
    Unchanged,
    Text(String),
}

pub(super) type Tuple = Vec<Cell>;

pub(super) enum Message {
    /// The names of a table's columns, for the tuples that follow.
    Relation(Vec<String>),
    /// An insert has no old row, and nor has an update of the default kind that keeps its key. A deletion has no new one.
    Row {
        old: Option<Tuple>,
        new: Option<Tuple>,
    },
    Truncate,
    Other,
}

/// Returns the message, and the id of its table.
pub(super) fn parse(mut bytes: &[u8]) -> Result<(u32, Message)> {
    message(&mut bytes)
        .ok_or_else(|| Error::unavailable("Postgres sent a change that cannot be read, or is not UTF-8"))
}

fn message(bytes: &mut &[u8]) -> Option<(u32, Message)> {
    let (tag, table) = (bytes.try_get_u8().ok()?, bytes.try_get_u32().ok()?);
    let message = match tag {
        b'R' => {
            let (_schema, _name, _identity) = (name(bytes)?, name(bytes)?, bytes.try_get_u8().ok()?);
            let count = bytes.try_get_u16().ok()?;
            let column = |_| {
                let (_flags, name, _type) =
                    (bytes.try_get_u8().ok()?, name(bytes)?, bytes.try_get_u64().ok()?);
                Some(name)
            };
            Message::Relation((0..count).map(column).collect::<Option<_>>()?)
        }
        b'I' | b'U' | b'D' => {
            let (mut old, mut new) = (None, None);
            while let Ok(kind) = bytes.try_get_u8() {
                *(if kind == b'N' { &mut new } else { &mut old }) = Some(tuple(bytes)?);
            }
            Message::Row { old, new }
        }
        b'T' => Message::Truncate,
        _ => Message::Other,
    };
    Some((table, message))
}

fn name(bytes: &mut &[u8]) -> Option<String> {
    let name = bytes.split_off(..=bytes.iter().position(|&byte| byte == 0)?)?;
    String::from_utf8(name[..name.len() - 1].into()).ok()
}

fn tuple(bytes: &mut &[u8]) -> Option<Tuple> {
    let count = bytes.try_get_u16().ok()?;
    let cell = |_| match bytes.try_get_u8().ok()? {
        b'n' => Some(Cell::Null),
        b'u' => Some(Cell::Unchanged),
        b't' => {
            let length = bytes.try_get_u32().ok()? as usize;
            String::from_utf8(bytes.split_off(..length)?.into()).ok().map(Cell::Text)
        }
        _ => None,
    };
    (0..count).map(cell).collect()
}
