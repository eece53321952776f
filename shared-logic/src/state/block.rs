//! Blocks of entries, and the bytes by which their keys are compared.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, BooleanArray, RecordBatch, RecordBatchOptions, UInt32Array,
};
use arrow::buffer::{Buffer, OffsetBuffer};
use arrow::compute::{
    SortOptions, cast, concat, concat_batches, filter, filter_record_batch, take, take_arrays,
};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use arrow::row::{RowConverter, SortField};
use datafusion::common::utils::normalize_float_zero;

use crate::Result;

/// A schema of nullable columns named by their index.
pub(crate) fn nullable_schema(types: impl IntoIterator<Item = DataType>) -> SchemaRef {
    let fields =
        types.into_iter().enumerate().map(|(index, kind)| Field::new(format!("c{index}"), kind, true));
    Arc::new(Schema::new(fields.collect::<Vec<_>>()))
}

/// Makes a batch of `schema`. Functions may return a list whose item field differs from the declared one.
pub(crate) fn assemble(schema: &SchemaRef, columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    let columns = columns.into_iter().zip(schema.fields()).map(|(column, field)| {
        if column.data_type() == field.data_type() { Ok(column) } else { cast(&column, field.data_type()) }
    });
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(schema.clone(), columns.collect::<Result<_, _>>()?, &options)?)
}

/// The bytes that the columns' own rows take, leaving out the rest of any buffer that they share.
pub fn used_bytes(columns: &[ArrayRef]) -> usize {
    let used = |column: &ArrayRef| column.to_data().get_slice_memory_size();
    columns.iter().map(|column| used(column).unwrap_or_else(|_| column.get_buffer_memory_size())).sum()
}

/// The columns of a part's entries. The first `key_columns` are the key.
#[derive(Debug)]
pub struct Layout {
    pub schema: SchemaRef,
    pub key_columns: usize,
    pub key_schema: SchemaRef,
    /// Encodes the first `n + 1` key columns.
    prefixes: Vec<RowConverter>,
}

impl Layout {
    pub(crate) fn new(types: Vec<DataType>, key_columns: usize) -> Result<Self> {
        Self::ordered(types, key_columns, &[])
    }

    /// The leading columns sort as `order` says, and the others upwards with NULL first.
    pub(crate) fn ordered(types: Vec<DataType>, key_columns: usize, order: &[SortOptions]) -> Result<Self> {
        let field = |index: usize| {
            SortField::new_with_options(types[index].clone(), order.get(index).copied().unwrap_or_default())
        };
        let converter = |last: usize| RowConverter::new((0..=last).map(field).collect());
        let prefixes = (0..key_columns).map(converter).collect::<Result<_, _>>()?;
        let key_schema = nullable_schema(types[..key_columns].to_vec());
        Ok(Self { schema: nullable_schema(types), key_columns, key_schema, prefixes })
    }

    /// The bytes of each entry's first key columns.
    pub(crate) fn prefixes(&self, block: &Block, columns: usize) -> Result<BinaryArray> {
        if columns == self.key_columns {
            return Ok(block.keys.clone());
        }
        self.encode(&block.entries.columns()[..columns], block.len())
    }

    /// The same from keys alone.
    pub(crate) fn prefixes_of(&self, keys: &BinaryArray, columns: usize) -> Result<BinaryArray> {
        // A value of fixed width is encoded as one byte that tells NULL, and then its own.
        let widths = self.key_schema.fields()[..columns]
            .iter()
            .map(|field| Some(1 + field.data_type().primitive_width()?));
        match widths.sum::<Option<usize>>() {
            Some(width) => {
                Ok(BinaryArray::from_iter_values((0..keys.len()).map(|row| &keys.value(row)[..width])))
            }
            None => {
                let rows = assemble(&self.key_schema, self.decode(keys)?, keys.len())?;
                self.encode(&rows.columns()[..columns], keys.len())
            }
        }
    }

    /// The bytes of one key's first columns.
    pub(crate) fn prefix(&self, key: &[u8], columns: usize) -> Result<Vec<u8>> {
        Ok(self.prefixes_of(&BinaryArray::from_iter_values([key]), columns)?.value(0).to_vec())
    }

    /// Encodes the leading key columns as bytes that sort as they do. The bytes of some leading columns are
    /// a prefix of the bytes of the whole key.
    pub fn encode(&self, leading: &[ArrayRef], rows: usize) -> Result<BinaryArray> {
        let Some(last) = leading.len().checked_sub(1) else {
            return Ok(BinaryArray::new(OffsetBuffer::new_zeroed(rows), Buffer::default(), None));
        };
        let leading: Vec<_> = leading.iter().map(normalize_float_zero).collect();
        Ok(self.prefixes[last].convert_columns(&leading)?.try_into_binary()?)
    }

    /// The key columns behind whole encoded keys.
    pub fn decode(&self, keys: &BinaryArray) -> Result<Vec<ArrayRef>> {
        let Some(converter) = self.prefixes.last() else { return Ok(Vec::new()) };
        Ok(converter.convert_rows(&converter.from_binary(keys.clone()))?)
    }

    /// Entries of these columns, in the order given.
    pub fn block(&self, columns: Vec<ArrayRef>, rows: usize) -> Result<Block> {
        let entries = assemble(&self.schema, columns, rows)?;
        Ok(Block { keys: self.encode(&entries.columns()[..self.key_columns], rows)?, entries })
    }

    /// Entries whose keys are already encoded.
    pub fn keyed(&self, keys: BinaryArray, columns: Vec<ArrayRef>) -> Result<Block> {
        Ok(Block { entries: assemble(&self.schema, columns, keys.len())?, keys })
    }

    pub fn empty(&self) -> Block {
        Block { keys: BinaryArray::new_null(0), entries: RecordBatch::new_empty(self.schema.clone()) }
    }

    pub fn concat(&self, blocks: &[Block]) -> Result<Block> {
        if blocks.is_empty() { Ok(self.empty()) } else { Block::concat(blocks) }
    }
}

/// Entries with their encoded keys. In a run they are sorted by key, and no key spans two blocks.
#[derive(Clone, Debug)]
pub struct Block {
    pub keys: BinaryArray,
    pub entries: RecordBatch,
}

impl Block {
    /// There must be at least one block.
    pub(super) fn concat(blocks: &[Self]) -> Result<Self> {
        if let [only] = blocks {
            return Ok(only.clone());
        }
        let keys: Vec<&dyn Array> = blocks.iter().map(|block| &block.keys as &dyn Array).collect();
        let keys = concat(&keys)?.as_binary().clone();
        let entries = blocks.iter().map(|block| &block.entries);
        Ok(Self { keys, entries: concat_batches(blocks[0].entries.schema_ref(), entries)? })
    }

    pub fn len(&self) -> usize {
        self.keys.len()
    }

    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    pub fn memory(&self) -> usize {
        self.keys.get_array_memory_size() + self.entries.get_array_memory_size()
    }

    /// Itself, or a copy of it if it is a slice, which would keep the whole alive.
    pub(super) fn owned(self) -> Result<Self> {
        let offsets = self.keys.value_offsets();
        let is_whole = (offsets[self.len()] - offsets[0]) as usize == self.keys.values().len();
        if is_whole { Ok(self) } else { Self::concat(&[self.slice(0..0), self]) }
    }

    pub fn slice(&self, rows: Range<usize>) -> Self {
        Self {
            keys: self.keys.slice(rows.start, rows.len()),
            entries: self.entries.slice(rows.start, rows.len()),
        }
    }

    /// Slices of about so many bytes, if entries are alike in size. No key spans two.
    pub fn split(&self, bytes: usize) -> impl Iterator<Item = Self> {
        let rows = self.len().div_ceil(used_bytes(self.entries.columns()).div_ceil(bytes).max(1));
        let mut end = 0;
        std::iter::from_fn(move || {
            let start = Some(end).filter(|&start| start < self.len())?;
            let last = self.keys.value(self.len().min(start + rows) - 1);
            end = self.seek(start, |key| key <= last);
            Some(self.slice(start..end))
        })
    }

    pub fn take(&self, rows: &UInt32Array) -> Result<Self> {
        let columns = take_arrays(self.entries.columns(), rows, None)?;
        let entries = assemble(self.entries.schema_ref(), columns, rows.len())?;
        Ok(Self { keys: take(&self.keys, rows, None)?.as_binary().clone(), entries })
    }

    pub fn filter(&self, keep: &BooleanArray) -> Result<Self> {
        Ok(Self {
            keys: filter(&self.keys, keep)?.as_binary().clone(),
            entries: filter_record_batch(&self.entries, keep)?,
        })
    }

    pub fn seek(&self, start: usize, before: impl Fn(&[u8]) -> bool) -> usize {
        seek(&self.keys, start, before)
    }

    /// The entries from `start` on whose keys begin with `prefix`.
    pub fn find(&self, start: usize, prefix: &[u8]) -> Range<usize> {
        let first = self.seek(start, |key| key < prefix);
        first..self.seek(first, |key| key.starts_with(prefix))
    }

    /// The entries under any of the sorted, distinct `prefixes`.
    pub fn select(&self, prefixes: &[&[u8]]) -> Result<Self> {
        let (mut rows, mut next) = (Vec::new(), 0);
        for prefix in prefixes {
            let found = self.find(next, prefix);
            next = found.end;
            rows.extend(found.start as u32..found.end as u32);
        }
        self.take(&rows.into())
    }

    pub fn within(&self, range: &KeyRange) -> Self {
        let first = self.seek(0, |key| key < &range.low[..]);
        self.slice(first..self.seek(first, |key| range.reaches(key)))
    }

    /// The distinct keys of a sorted block.
    pub fn distinct_keys(&self) -> Vec<&[u8]> {
        let mut keys: Vec<_> = (0..self.len()).map(|row| self.keys.value(row)).collect();
        keys.dedup();
        keys
    }
}

/// The first of the sorted `keys` from `start` on that is not `before`. It gallops, so that a walk through sorted
/// keys costs the logarithm of each stride.
pub fn seek(keys: &BinaryArray, start: usize, before: impl Fn(&[u8]) -> bool) -> usize {
    let (mut low, mut high, mut stride) = (start, start, 1);
    while high < keys.len() && before(keys.value(high)) {
        (low, high, stride) = (high + 1, high + stride, stride * 2);
    }
    high = high.min(keys.len());
    while low < high {
        let middle = low.midpoint(high);
        if before(keys.value(middle)) { low = middle + 1 } else { high = middle }
    }
    low
}

/// The keys from those that begin with `low` to those that begin with `high`. The default holds every key.
#[derive(Clone, Debug, Default)]
pub struct KeyRange {
    pub low: Vec<u8>,
    pub high: Vec<u8>,
}

impl KeyRange {
    /// Whether `key` is not past the end.
    pub fn reaches(&self, key: &[u8]) -> bool {
        reaches(&self.high, key)
    }
}

/// Whether `key` begins with `high`, or sorts before it.
pub(crate) fn reaches(high: &[u8], key: &[u8]) -> bool {
    key[..key.len().min(high.len())] <= *high
}
