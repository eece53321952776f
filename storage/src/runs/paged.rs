//! A run as small pages of rows, for looking up keys.
//!
//! ```text
//! file   = page… index (start of index: u64)     the manifest holds the CRC-32 of what follows the pages
//! page   = entry… (CRC-32 of the entries: u32)   a key never spans two pages
//! entry  = (key: bytes) (other columns: bytes)   both in Arrow's row format
//! index  = ((start of page: u64) (first key: bytes))…
//! bytes  = (length: u32) byte…                   numbers are little-endian
//! ```

use std::io::Write;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{BinaryArray, BinaryBuilder};
use arrow::row::{RowConverter, SortField};
use bytes::{Buf, BufMut};
use dovetail_shared_logic::Result;
use dovetail_shared_logic::state::{Block, Blocks, KeyRange, Layout, Leaf, Merger, Run, seek};
use rayon::prelude::*;

use super::{Checksummed, Damage};
use crate::damage;
use crate::manifest::RunFile;
use crate::store::Blob;

pub const EXTENSION: &str = "pages";
/// A lookup reads one page, and memory holds one key for each.
const PAGE_BYTES: usize = 2048;
/// The most pages that one read takes.
const STRETCH: usize = 192;
/// Lookups wait on the kernel for most of their time, so they are shared among the cores.
const LOOKUPS_PER_TASK: usize = 1024;

fn value_converter(layout: &Layout) -> Result<RowConverter> {
    let fields = &layout.schema.fields()[layout.key_columns..];
    Ok(RowConverter::new(fields.iter().map(|field| SortField::new(field.data_type().clone())).collect())?)
}

fn put_bytes(buffer: &mut Vec<u8>, bytes: &[u8]) {
    buffer.put_u32_le(bytes.len() as u32);
    buffer.put_slice(bytes);
}

fn get_bytes<'a>(buffer: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = buffer.try_get_u32_le().ok()?;
    buffer.split_off(..length as usize)
}

pub fn write(
    file: &mut Checksummed,
    layout: &Layout,
    blocks: impl Iterator<Item = Result<Block>>,
) -> Result<u64> {
    let converter = value_converter(layout)?;
    let (mut rows, mut written, mut index, mut pages) = (0, 0, Vec::new(), Vec::new());
    for block in blocks {
        let block = block?;
        let values = converter.convert_columns(&block.entries.columns()[layout.key_columns..])?;
        let mut page = 0;
        for row in 0..block.len() {
            let key = block.keys.value(row);
            if pages.len() == page {
                index.put_u64_le(written + page as u64);
                put_bytes(&mut index, key);
            }
            put_bytes(&mut pages, key);
            put_bytes(&mut pages, values.row(row).data());
            if row + 1 == block.len() || pages.len() - page >= PAGE_BYTES && block.keys.value(row + 1) != key
            {
                pages.put_u32_le(crc32fast::hash(&pages[page..]));
                page = pages.len();
            }
        }
        file.upload.write_all(&pages)?;
        (rows, written) = (rows + block.len() as u64, written + pages.len() as u64);
        pages.clear();
    }
    index.put_u64_le(written);
    file.write_all(&index)?;
    Ok(rows)
}

pub struct PagedRun {
    file: Box<dyn Blob>,
    entry: RunFile,
    damage: Damage,
    /// Where each page starts, and then where the last ends.
    starts: Vec<u64>,
    first_keys: BinaryArray,
    merger: Arc<dyn Merger>,
    values: RowConverter,
}

/// Entries gathered from pages, still encoded.
#[derive(Default)]
struct Found {
    keys: BinaryBuilder,
    values: BinaryBuilder,
}

impl Found {
    fn push(&mut self, key: &[u8], value: &[u8]) {
        self.keys.append_value(key);
        self.values.append_value(value);
    }
}

impl PagedRun {
    pub fn open(
        file: Box<dyn Blob>,
        entry: &RunFile,
        merger: Arc<dyn Merger>,
        found: Damage,
    ) -> Result<Self> {
        let bad_index = || damage(&entry.path, "its index does not match its checksum");
        let index = file.checked(|| {
            let end = file.read(entry.bytes.saturating_sub(8), 8)?.get_u64_le();
            let index = file.read(end, entry.bytes.checked_sub(end).ok_or_else(bad_index)?)?;
            Some(index).filter(|index| crc32fast::hash(index) == entry.checksum).ok_or_else(bad_index)
        })?;
        let (mut rest, mut starts, mut first_keys) = (&index[..], Vec::new(), BinaryBuilder::new());
        while let Ok(start) = rest.try_get_u64_le() {
            starts.push(start);
            first_keys.extend(get_bytes(&mut rest).map(Some));
        }
        let values = value_converter(merger.layout())?;
        let first_keys = first_keys.finish();
        Ok(Self { file, entry: entry.clone(), damage: found, starts, first_keys, merger, values })
    }

    /// The pages, from `low` on, that may hold keys from those that begin with `first` until `reaches` fails.
    fn pages(&self, low: usize, first: &[u8], reaches: impl Fn(&[u8]) -> bool) -> Range<usize> {
        let start = seek(&self.first_keys, low, |key| key <= first).saturating_sub(1);
        start..seek(&self.first_keys, start, reaches)
    }

    /// Gives the key and the other columns of each entry of `pages`.
    fn read(&self, pages: Range<usize>, mut entry: impl FnMut(&[u8], &[u8])) -> Result<()> {
        let start = self.starts[pages.start];
        let place =
            |page: usize| (self.starts[page] - start) as usize..(self.starts[page + 1] - start) as usize;
        let is_whole = |page: &[u8]| {
            page.split_last_chunk()
                .is_some_and(|(entries, crc)| crc32fast::hash(entries) == u32::from_le_bytes(*crc))
        };
        let bytes = self.file.checked(|| {
            let bytes = self.file.read(start, self.starts[pages.end] - start)?;
            let bytes = Some(bytes).filter(|bytes| pages.clone().all(|page| is_whole(&bytes[place(page)])));
            bytes.ok_or_else(|| damage(&self.entry.path, "a page does not match its checksum"))
        });
        let bytes = bytes.inspect_err(|error| self.damage.note(&self.entry.path, error))?;
        for page in pages.map(place) {
            let mut entries = &bytes[page.start..page.end - size_of::<u32>()];
            while let Some((key, value)) = get_bytes(&mut entries).zip(get_bytes(&mut entries)) {
                entry(key, value);
            }
        }
        Ok(())
    }

    fn look_up(&self, prefixes: &[&[u8]]) -> Result<Block> {
        // Neighbouring pages are read together.
        let mut stretches: Vec<Range<usize>> = Vec::new();
        let mut low = 0;
        for prefix in prefixes {
            let pages = self.pages(low, prefix, |key| key < *prefix || key.starts_with(prefix));
            low = pages.start;
            for page in pages {
                match stretches.last_mut() {
                    Some(last) if page < last.end => {}
                    Some(last) if page == last.end && last.len() < STRETCH => last.end += 1,
                    _ => stretches.push(page..page + 1),
                }
            }
        }
        let (mut found, mut rest) = (Found::default(), prefixes);
        for pages in stretches {
            self.read(pages, |key, value| {
                while let [prefix, later @ ..] = rest {
                    match key[..key.len().min(prefix.len())].cmp(prefix) {
                        std::cmp::Ordering::Greater => rest = later,
                        std::cmp::Ordering::Equal => return found.push(key, value),
                        std::cmp::Ordering::Less => return,
                    }
                }
            })?;
        }
        self.decode(found)
    }

    fn decode(&self, mut found: Found) -> Result<Block> {
        let (layout, keys) = (self.merger.layout(), found.keys.finish());
        let mut columns = layout.decode(&keys)?;
        columns.extend(self.values.convert_rows(&self.values.from_binary(found.values.finish()))?);
        layout.keyed(keys, columns)
    }
}

impl Run for PagedRun {
    fn entries(&self) -> u64 {
        self.entry.rows
    }

    fn memory(&self) -> usize {
        0
    }

    fn scan(self: Arc<Self>, range: &KeyRange) -> Blocks {
        let (pages, range) = (self.pages(0, &range.low, |key| range.reaches(key)), range.clone());
        Box::new(pages.clone().step_by(STRETCH).map(move |first| {
            let mut found = Found::default();
            self.read(first..pages.end.min(first + STRETCH), |key, value| found.push(key, value))?;
            Ok(self.decode(found)?.within(&range))
        }))
    }

    fn fetch(&self, prefixes: &[&[u8]]) -> Result<Vec<Block>> {
        prefixes.par_chunks(LOOKUPS_PER_TASK).map(|prefixes| self.look_up(prefixes)).collect()
    }

    fn leaves(&self) -> usize {
        self.starts.len() - 1
    }

    fn first_key(&self, leaf: usize) -> &[u8] {
        self.first_keys.value(leaf)
    }

    fn leaves_behind(&self, behind: &dyn Fn(&[u8]) -> bool) -> usize {
        seek(&self.first_keys, 0, behind)
    }

    fn leaf(&self, number: usize) -> Result<Leaf> {
        const USUAL_ENTRIES: usize = 64;
        let (mut keys, mut weights) =
            (BinaryBuilder::with_capacity(USUAL_ENTRIES, PAGE_BYTES), Vec::with_capacity(USUAL_ENTRIES));
        self.read(number..number + 1, |key, value| {
            keys.append_value(key);
            // In the row format, an integer is big-endian with its sign flipped.
            weights.push(value.last_chunk().map_or(0, |&bytes| i64::from_be_bytes(bytes) ^ i64::MIN));
        })?;
        Ok(Leaf { keys: keys.finish(), weights: weights.into() })
    }
}
