//! The header of the records that Dovetail writes: `mark.columns.quoted.request.records`.

use std::ffi::CStr;
use std::fmt;

use itertools::Itertools;

pub const NAME: &CStr = c"dovetail";

#[derive(Clone, Copy)]
pub struct Header<'a> {
    pub mark: &'a str,
    pub columns: usize,
    pub quoted: bool,
    /// A random number that the records of one request share, and how many they are.
    pub request: u64,
    pub records: usize,
}

impl<'a> Header<'a> {
    pub fn parse(value: &'a [u8]) -> Option<Self> {
        let (mark, columns, quoted, request, records) =
            str::from_utf8(value).ok()?.split('.').collect_tuple()?;
        Some(Self {
            mark,
            columns: columns.parse().ok()?,
            quoted: quoted == "1",
            request: u64::from_str_radix(request, 16).ok()?,
            records: records.parse().ok()?,
        })
    }
}

impl fmt::Display for Header<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { mark, columns, quoted, request, records } = self;
        write!(f, "{mark}.{columns}.{}.{request:x}.{records}", u8::from(*quoted))
    }
}
