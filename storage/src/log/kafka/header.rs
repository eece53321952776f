//! The header of the records that Dovetail writes: `mark.columns[r<revision>].quoted.request.records[.arrival]`.

use std::ffi::CStr;
use std::fmt;

use itertools::Itertools;

pub const NAME: &CStr = c"dovetail";

#[derive(Clone, Copy)]
pub struct Header<'a> {
    pub mark: &'a str,
    pub revision: usize,
    pub columns: usize,
    pub quoted: bool,
    /// A random number that the records of one request share, and how many they are.
    pub request: u64,
    pub records: usize,
    /// The time of arrival in milliseconds, if it is not the record's timestamp.
    pub arrival: Option<i64>,
}

impl<'a> Header<'a> {
    pub fn parse(value: &'a [u8]) -> Option<Self> {
        let mut fields = str::from_utf8(value).ok()?.split('.');
        let (mark, columns, quoted, request, records) = fields.next_tuple()?;
        let (columns, revision) = columns.split_once('r').unwrap_or((columns, "0"));
        Some(Self {
            mark,
            revision: revision.parse().ok()?,
            columns: columns.parse().ok()?,
            quoted: quoted == "1",
            request: u64::from_str_radix(request, 16).ok()?,
            records: records.parse().ok()?,
            arrival: fields.next().map(str::parse).transpose().ok()?,
        })
    }
}

impl fmt::Display for Header<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { mark, revision, columns, quoted, request, records, arrival } = self;
        let revision = if *revision == 0 { String::new() } else { format!("r{revision}") };
        write!(f, "{mark}.{columns}{revision}.{}.{request:x}.{records}", u8::from(*quoted))?;
        arrival.map_or(Ok(()), |arrival| write!(f, ".{arrival}"))
    }
}
