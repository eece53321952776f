//! Checks the footer of a Parquet file before Parquet's reader sees it.
//!
//! That reader allocates whatever a count claims, and recurses as deeply as a schema nests. Neither a failed
//! allocation nor a full stack can be caught: they end the process.

use parquet::file::reader::ChunkReader;

use super::{PARQUET, malformed, thrift, unreadable};
use crate::too_large;
use dovetail_shared_logic::Result;

/// The length of the footer, then the magic bytes.
const TRAILER_BYTES: u64 = 8;
const MAX_FOOTER_BYTES: u64 = 256 << 20;
/// A list or a map takes two levels.
const MAX_SCHEMA_DEPTH: usize = 64;

pub fn check(file: &impl ChunkReader) -> Result<()> {
    let cut_off = || malformed(PARQUET, "it is cut off, or in another format");
    let end = file.len().checked_sub(TRAILER_BYTES).ok_or_else(cut_off)?;
    let length = match *file.get_bytes(end, TRAILER_BYTES as usize).map_err(unreadable)? {
        [a, b, c, d, b'P', b'A', b'R', b'1'] => u64::from(u32::from_le_bytes([a, b, c, d])),
        [.., b'P', b'A', b'R', b'E'] => return Err(malformed(PARQUET, "it is encrypted")),
        _ => return Err(cut_off()),
    };
    let start = end.checked_sub(length).ok_or_else(cut_off)?;
    if length > MAX_FOOTER_BYTES {
        return Err(too_large("the Parquet footer is over 256 MiB: write the file with fewer row groups"));
    }
    let footer = file.get_bytes(start, length as usize).map_err(unreadable)?;
    let mut children = Vec::new();
    thrift::walk(&mut &footer[..], thrift::FOOTER, &mut |path, number| match (path, children.last_mut()) {
        ([2], _) => children.push(0),
        ([2, 5], Some(last)) => *last = number,
        _ => {}
    })?;
    check_tree(&children)
}

/// The schema is a tree in depth-first order, in which each element says how many children it has.
fn check_tree(children: &[i64]) -> Result<()> {
    // For each open group, the children that are still to come.
    let mut open: Vec<i64> = Vec::new();
    for &count in children {
        if !(0..children.len() as i64).contains(&count) {
            return Err(malformed(PARQUET, "its schema is damaged"));
        }
        if let Some(remaining) = open.last_mut() {
            *remaining -= 1;
        }
        open.push(count);
        if open.len() > MAX_SCHEMA_DEPTH {
            return Err(too_large(format!(
                "the Parquet schema is nested more than {MAX_SCHEMA_DEPTH} levels deep: write such values as JSON"
            )));
        }
        while open.pop_if(|remaining| *remaining == 0).is_some() {}
    }
    Ok(())
}
