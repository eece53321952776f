//! Walks the Thrift structures of a Parquet file, allocating nothing that they claim.
//!
//! Parquet's reader takes a field for what its id says, whatever type is written beside it. So the walk insists
//! on the type that the format gives each field: only then do both read the same bytes in the same way.

use std::io::{self, Read};

use Shape::{Bytes, Double, Flag, List, Number, Struct, Tiny, Unknown};

use super::{PARQUET, malformed};
use dovetail_shared_logic::{Error, Result};

/// The most that Parquet's reader takes of row groups, and more than any file has of columns.
const MAX_LIST: u64 = i16::MAX as u64;
const MAX_DEPTH: usize = 32;

#[derive(Clone, Copy)]
pub enum Shape {
    Flag,
    Tiny,
    Number,
    Double,
    Bytes,
    List(&'static Shape),
    /// The fields in the order of their ids, from 1.
    Struct(&'static [Shape]),
    Unknown,
}

const EMPTY: Shape = Struct(&[]);
const NUMBERS: Shape = List(&Number);
const PAIRS: Shape = List(&Struct(&[Bytes, Bytes]));
const STATISTICS: Shape = Struct(&[Bytes, Bytes, Number, Number, Bytes, Bytes, Flag, Flag, Number]);
const TIME: Shape = Struct(&[Flag, Struct(&[EMPTY; 3])]);
#[rustfmt::skip]
const LOGICAL_TYPE: Shape = Struct(&[
    EMPTY, EMPTY, EMPTY, EMPTY, Struct(&[Number; 2]), EMPTY, TIME, TIME, Unknown, Struct(&[Tiny, Flag]),
    EMPTY, EMPTY, EMPTY, EMPTY, EMPTY, Struct(&[Tiny]), Struct(&[Bytes]), Struct(&[Bytes, Number]),
]);
const SCHEMA_ELEMENT: Shape =
    Struct(&[Number, Number, Number, Bytes, Number, Number, Number, Number, Number, LOGICAL_TYPE]);
#[rustfmt::skip]
const COLUMN: Shape = Struct(&[
    Number, NUMBERS, List(&Bytes), Number, Number, Number, Number, PAIRS, Number, Number, Number, STATISTICS,
    List(&Struct(&[Number; 3])), Number, Number, Struct(&[Number, NUMBERS, NUMBERS]),
    Struct(&[Struct(&[Double; 8]), NUMBERS]),
]);
const CHUNK: Shape = Struct(&[Bytes, Number, COLUMN, Number, Number, Number, Number]);
const ROW_GROUP: Shape =
    Struct(&[List(&CHUNK), Number, Number, List(&Struct(&[Number, Flag, Flag])), Number, Number, Number]);
pub const FOOTER: Shape =
    Struct(&[Number, List(&SCHEMA_ELEMENT), Number, List(&ROW_GROUP), PAIRS, Bytes, List(&Struct(&[EMPTY]))]);
#[rustfmt::skip]
pub const PAGE_HEADER: Shape = Struct(&[
    Number, Number, Number, Number, Struct(&[Number, Number, Number, Number, STATISTICS]), EMPTY,
    Struct(&[Number, Number, Flag]), Struct(&[Number, Number, Number, Number, Number, Number, Flag, STATISTICS]),
]);

/// Reads one structure. `visit` gets each number, and 0 for the start of each structure, with the ids of the
/// fields that lead to it.
pub fn walk(input: &mut impl Read, shape: Shape, visit: &mut dyn FnMut(&[i64], i64)) -> Result<()> {
    Walk { input, visit, path: Vec::new() }.value(STRUCT, shape, 0)
}

/// An unsigned number in groups of seven bits.
pub fn varint(input: &mut impl Read) -> Result<u64> {
    let mut value = 0;
    for shift in (0..u64::BITS).step_by(7) {
        let byte = byte(input)?;
        value |= u64::from(byte & 0x7F) << shift;
        if byte < 0x80 {
            return Ok(value);
        }
    }
    Err(broken())
}

const STRUCT: u8 = 12;

struct Walk<'a, R> {
    input: &'a mut R,
    visit: &'a mut dyn FnMut(&[i64], i64),
    path: Vec<i64>,
}

impl<R: Read> Walk<'_, R> {
    /// `written` is the type's code in Thrift's compact protocol.
    fn value(&mut self, written: u8, shape: Shape, depth: usize) -> Result<()> {
        match (written, shape) {
            _ if depth > MAX_DEPTH => Err(broken()),
            (1 | 2, Flag | Unknown) => Ok(()),
            (3, Tiny | Unknown) => self.skip(1),
            (4..=6, Number | Unknown) => {
                let number = self.signed()?;
                (self.visit)(&self.path, number);
                Ok(())
            }
            (7, Double | Unknown) => self.skip(8),
            (8, Bytes | Unknown) => varint(self.input).and_then(|length| self.skip(length)),
            (9, List(element)) => self.list(*element, depth),
            (9 | 10, Unknown) => self.list(Unknown, depth),
            (STRUCT, Struct(fields)) => self.fields(fields, depth),
            (STRUCT, Unknown) => self.fields(&[], depth),
            _ => Err(broken()),
        }
    }

    fn list(&mut self, element: Shape, depth: usize) -> Result<()> {
        let head = byte(self.input)?;
        let length = if head >> 4 == 15 { varint(self.input)? } else { (head >> 4).into() };
        // No list of the footer holds flags, and Parquet's reader would skip one wrongly.
        if length > MAX_LIST || (length > 0 && matches!(head & 15, 1 | 2)) {
            return Err(broken());
        }
        (0..length).try_for_each(|_| self.value(head & 15, element, depth + 1))
    }

    fn fields(&mut self, fields: &[Shape], depth: usize) -> Result<()> {
        (self.visit)(&self.path, 0);
        let mut id = 0;
        loop {
            let head = byte(self.input)?;
            if head & 15 == 0 {
                return Ok(());
            }
            id = if head >> 4 == 0 { self.signed()? } else { id + i64::from(head >> 4) };
            if !(1..=i16::MAX.into()).contains(&id) {
                return Err(broken());
            }
            self.path.push(id);
            self.value(head & 15, fields.get(id as usize - 1).copied().unwrap_or(Unknown), depth + 1)?;
            self.path.pop();
        }
    }

    fn signed(&mut self) -> Result<i64> {
        varint(self.input).map(|zigzag| (zigzag >> 1).cast_signed() ^ -(zigzag & 1).cast_signed())
    }

    fn skip(&mut self, length: u64) -> Result<()> {
        let skipped = io::copy(&mut self.input.by_ref().take(length), &mut io::sink())?;
        if skipped == length { Ok(()) } else { Err(broken()) }
    }
}

fn byte(input: &mut impl Read) -> Result<u8> {
    let mut byte = [0];
    input.read_exact(&mut byte).map_err(|_| broken())?;
    Ok(byte[0])
}

fn broken() -> Error {
    malformed(PARQUET, "its metadata is damaged")
}
