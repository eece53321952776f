//! Checks the pages of a Parquet file against their checksums, their footer and their own size, and learns how
//! wide a row can be. Parquet's reader takes all of that on trust.

use std::io::Read;
use std::sync::Arc;

use parquet::basic::{Compression, Encoding, Type};
use parquet::column::page::{Page, PageReader};
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData};
use parquet::file::reader::ChunkReader;
use parquet::file::serialized_reader::SerializedPageReader;

use super::thrift::{self, varint};
use super::{PARQUET, malformed, unreadable};
use crate::{MAX_DECODED_BYTES, too_large};
use dovetail_shared_logic::{Error, Result};

/// What a value takes at least once it is read, with its levels.
const VALUE_BYTES: u64 = 16;
const MAX_PAGE_VALUES: u64 = MAX_DECODED_BYTES as u64 / VALUE_BYTES;
/// The codes of `DELTA_LENGTH_BYTE_ARRAY` and `DELTA_BYTE_ARRAY`.
const DELTA_TEXT: [u64; 2] = [6, 7];

/// The claims of a page's header.
#[derive(Default)]
struct Header {
    kind: u64,
    inflated: u64,
    stored: u64,
    checksum: Option<u32>,
    values: u64,
    entries: u64,
    encoding: u64,
}

/// Returns an estimate of the bytes of one row, once it is read. It errs on the high side where many rows can
/// share one stored value.
pub fn check(file: &Arc<impl ChunkReader>, metadata: &ParquetMetaData) -> Result<u64> {
    let (mut widest, mut all_rows) = (0, 0_u64);
    for group in metadata.row_groups() {
        let rows = u64::try_from(group.num_rows()).map_err(|_| disagreement())?;
        let mut width = 0_u64;
        for chunk in group.columns().iter().filter(|_| rows > 0) {
            let within = |error: Error| error.within(format_args!("column {}", chunk.column_path()));
            width = width.saturating_add(check_chunk(file, chunk, rows).map_err(within)?);
        }
        (widest, all_rows) = (widest.max(width), all_rows.saturating_add(rows));
    }
    if Ok(all_rows) != u64::try_from(metadata.file_metadata().num_rows()) {
        return Err(disagreement());
    }
    Ok(widest)
}

/// Returns the chunk's share of a row's width.
fn check_chunk(file: &Arc<impl ChunkReader>, chunk: &ColumnChunkMetaData, rows: u64) -> Result<u64> {
    let (mut at, length) = chunk.byte_range();
    let end = at.checked_add(length).filter(|&end| end <= file.len()).ok_or_else(disagreement)?;
    let (mut values, mut has_delta_text) = (0_u64, false);
    while at < end {
        let mut input = file.get_read(at).map_err(unreadable)?.take(end - at);
        let header = read_header(&mut input)?;
        let start = end - input.limit();
        at = start.checked_add(header.stored).filter(|&next| next <= end).ok_or_else(disagreement)?;
        check_sizes(&header, chunk.compression())?;
        if let Some(checksum) = header.checksum
            && checksum
                != crc32fast::hash(&file.get_bytes(start, header.stored as usize).map_err(unreadable)?)
        {
            return Err(malformed(PARQUET, "a page does not match its checksum"));
        }
        values += if matches!(header.kind, 0 | 3) { header.values } else { 0 };
        has_delta_text |= DELTA_TEXT.contains(&header.encoding);
    }
    let column = chunk.column_descr();
    if values < rows || (values > rows && column.max_rep_level() == 0) {
        return Err(disagreement());
    }

    let mut longest = match column.physical_type() {
        Type::FIXED_LEN_BYTE_ARRAY => u64::try_from(column.type_length()).map_err(|_| disagreement())?,
        _ => 0,
    };
    if has_delta_text || column.physical_type() == Type::BYTE_ARRAY {
        let mut pages =
            SerializedPageReader::new(file.clone(), chunk, rows as usize, None).map_err(unreadable)?;
        while (has_delta_text || pages.peek_next_page().map_err(unreadable)?.is_some_and(|page| page.is_dict))
            && let Some(page) = pages.get_next_page().map_err(unreadable)?
        {
            match &page {
                Page::DictionaryPage { buf, .. } if column.physical_type() == Type::BYTE_ARRAY => {
                    longest = longest.max(longest_entry(buf));
                }
                _ => check_delta_text(&page, chunk).ok_or_else(disagreement)?,
            }
        }
    }
    Ok((VALUE_BYTES + longest).saturating_mul(values) / rows)
}

fn read_header(input: &mut impl Read) -> Result<Header> {
    let mut header = Header::default();
    thrift::walk(input, thrift::PAGE_HEADER, &mut |path, number| {
        // A negative number becomes one that is too large.
        let size = number.cast_unsigned();
        match path {
            [1] => header.kind = size,
            [2] => header.inflated = size,
            [3] => header.stored = size,
            [4] => header.checksum = Some(number as u32),
            [5 | 8, 1] => header.values = header.values.max(size),
            [5, 2] | [8, 4] if !DELTA_TEXT.contains(&header.encoding) => {
                header.encoding = u64::from(size as u32)
            }
            [7, 1] => header.entries = size,
            _ => {}
        }
    })?;
    Ok(header)
}

fn check_sizes(header: &Header, compression: Compression) -> Result<()> {
    if header.inflated.max(header.stored) > MAX_DECODED_BYTES as u64
        || header.values.max(header.entries) > MAX_PAGE_VALUES
    {
        return Err(too_large(
            "a Parquet page is damaged or larger than 1 GiB: write the file with smaller pages",
        ));
    }
    // More than each codec can make of a byte.
    let growth = match compression {
        Compression::UNCOMPRESSED => 1,
        Compression::SNAPPY => 32,
        Compression::LZ4 | Compression::LZ4_RAW => 256,
        Compression::GZIP(_) => 1 << 11,
        Compression::ZSTD(_) => 1 << 16,
        _ => 1 << 22,
    };
    if header.inflated > header.stored * growth || header.entries > header.inflated {
        return Err(disagreement());
    }
    Ok(())
}

/// A dictionary of byte arrays holds each after its length.
fn longest_entry(mut entries: &[u8]) -> u64 {
    let mut longest = 0;
    while let Some((entry, rest)) = prefixed(entries) {
        (longest, entries) = (longest.max(entry.len() as u64), rest);
    }
    longest
}

fn prefixed(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = bytes.split_first_chunk()?;
    rest.split_at_checked(u32::from_le_bytes(*length) as usize)
}

/// These encodings start with one or two runs of lengths, each of which states a count of its own.
fn check_delta_text(page: &Page, chunk: &ColumnChunkMetaData) -> Option<()> {
    let runs = match page.encoding() {
        Encoding::DELTA_LENGTH_BYTE_ARRAY => 1,
        Encoding::DELTA_BYTE_ARRAY => 2,
        _ => return Some(()),
    };
    let mut rest = &page.buffer()[..];
    match *page {
        Page::DataPage { rep_level_encoding, def_level_encoding, .. } => {
            let column = chunk.column_descr();
            let levels =
                [(column.max_rep_level(), rep_level_encoding), (column.max_def_level(), def_level_encoding)];
            for (_, encoding) in levels.into_iter().filter(|&(highest, _)| highest > 0) {
                (_, rest) = prefixed(rest).filter(|_| encoding == Encoding::RLE)?;
            }
        }
        Page::DataPageV2 { rep_levels_byte_len, def_levels_byte_len, .. } => {
            rest = rest.get(rep_levels_byte_len as usize + def_levels_byte_len as usize..)?;
        }
        Page::DictionaryPage { .. } => return None,
    }
    // A page of NULLs may have no values at all.
    (0..runs)
        .try_for_each(|_| if rest.is_empty() { Some(()) } else { skip_run(&mut rest, page.num_values()) })
}

/// Skips integers in `DELTA_BINARY_PACKED`, if there are no more than `most`.
fn skip_run(rest: &mut &[u8], most: u32) -> Option<()> {
    let mut number = || varint(rest).ok();
    let (block, miniblocks, count, _first) = (number()?, number()?, number()?, number()?);
    let each = block.checked_div(miniblocks).filter(|&each| each > 0 && count <= most.into())?;
    let mut left = count.saturating_sub(1);
    while left > 0 {
        varint(rest).ok()?;
        for &bits in rest.split_off(..usize::try_from(miniblocks).ok()?)? {
            if left > 0 {
                // Some writers leave out the padding of the very last miniblock.
                let bytes = usize::try_from(each.checked_mul(bits.into())? / 8).ok()?;
                rest.split_off(..bytes.min(rest.len()))?;
                left = left.saturating_sub(each);
            }
        }
    }
    Some(())
}

fn disagreement() -> Error {
    malformed(PARQUET, "its sizes and counts do not agree")
}
