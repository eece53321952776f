//! Numbering the distinct keys of input rows.
//!
//! Most keys are a few numbers and short strings. Packed into words, one comparison settles a match.
//! DataFusion's tables, which take any type, look each column up apart.

use std::ops::Range;

use arrow::array::{Array, ArrayRef, AsArray, StringArray, UInt32Array};
use arrow::compute::{concat, take, take_arrays};
use arrow::datatypes::{ArrowNativeType, DataType, Schema, SchemaRef};
use datafusion::logical_expr::EmitTo;
use datafusion::physical_plan::aggregates::group_values::{GroupValues, new_group_values};
use datafusion::physical_plan::aggregates::order::GroupOrdering;
use itertools::Itertools;

use super::table::{Key, Table};
use crate::Result;
use crate::state::block::used_bytes;
use crate::state::nullable_schema;
use crate::words::{WORD, word};

/// The last byte of a packed string is its length, or one of these.
const LONG_TEXT: u128 = 0xFE << 120;
const NULL_TEXT: u128 = 0xFF << 120;
/// Few enough for their packed keys to stay in the nearest cache.
const PACKED_ROWS: usize = 1024;

pub(crate) trait Numbering: Send {
    /// Sets `groups` to the number of each row's key, and returns how many keys there are so far.
    fn number(&mut self, columns: &[ArrayRef], groups: &mut Vec<usize>) -> Result<usize>;

    fn memory(&self) -> usize;

    /// The key columns, in the order of their numbers. There must have been a row.
    fn keys(self: Box<Self>) -> Result<Vec<ArrayRef>>;
}

/// `key` has at least one column.
pub(crate) fn numbering(key: SchemaRef) -> Result<Box<dyn Numbering>> {
    Ok(match packed(&key) {
        Some(packed) => packed,
        None => Box::new(General(new_group_values(key, &GroupOrdering::None)?)),
    })
}

/// A numbering that is faster than DataFusion's, if `key` allows one.
pub(crate) fn packed(key: &Schema) -> Option<Box<dyn Numbering>> {
    Some(match key.fields().iter().map(|field| words(field.data_type())).sum::<Option<usize>>()? {
        1 => Box::new(Packed::<1>::default()),
        2 => Box::new(Packed::<2>::default()),
        3 => Box::new(Packed::<3>::default()),
        4..=5 => Box::new(Packed::<5>::default()),
        6..=8 => Box::new(Packed::<8>::default()),
        _ => return None,
    })
}

/// The words that a value takes. Floats have none, since equal ones may differ in their bits.
fn words(kind: &DataType) -> Option<usize> {
    match kind {
        DataType::Utf8 => Some(2),
        _ if kind.is_floating() => None,
        _ => matches!(kind.primitive_width(), Some(4 | 8)).then_some(1),
    }
}

struct General(Box<dyn GroupValues>);

impl Numbering for General {
    fn number(&mut self, columns: &[ArrayRef], groups: &mut Vec<usize>) -> Result<usize> {
        self.0.intern(columns, groups)?;
        Ok(self.0.len())
    }

    fn memory(&self) -> usize {
        self.0.size()
    }

    fn keys(mut self: Box<Self>) -> Result<Vec<ArrayRef>> {
        Ok(self.0.emit(EmitTo::All)?)
    }
}

#[derive(Default)]
struct Packed<const WORDS: usize> {
    table: Table<WORDS>,
    /// Strings that do not fit two words stand in a key as their number here.
    long_texts: Option<Box<dyn GroupValues>>,
    /// The key columns of the rows that brought new keys, batch by batch.
    firsts: Vec<Vec<ArrayRef>>,
    firsts_memory: usize,
}

impl<const WORDS: usize> Packed<WORDS> {
    /// Sets the `keys` of some rows, and for each a bit of `nulls` for every word that is a NULL number.
    fn pack(
        &mut self,
        columns: &[ArrayRef],
        rows: Range<usize>,
        keys: &mut [Key<WORDS>],
        nulls: &mut [u8],
    ) -> Result<()> {
        nulls.fill(0);
        let mut index = 0;
        for column in columns.iter().map(|column| column.slice(rows.start, rows.len())) {
            if let Some(texts) = column.as_string_opt() {
                self.pack_texts(texts, keys, index)?;
                index += 2;
                continue;
            }
            match column.data_type().primitive_width() {
                Some(4) => pack_numbers::<u32, WORDS>(&column, keys, index),
                _ => pack_numbers::<u64, WORDS>(&column, keys, index),
            }
            for row in null_rows(&column) {
                keys[row][index] = 0;
                nulls[row] |= 1 << index;
            }
            index += 1;
        }
        Ok(())
    }

    fn pack_texts(&mut self, texts: &StringArray, keys: &mut [Key<WORDS>], index: usize) -> Result<()> {
        let set = |key: &mut Key<WORDS>, text: u128| {
            (key[index], key[index + 1]) = (text as u64, (text >> 64) as u64)
        };
        let (bytes, mut longest) = (texts.value_data(), 0);
        for (key, bounds) in keys.iter_mut().zip(texts.value_offsets().windows(2)) {
            let length = (bounds[1] - bounds[0]) as usize;
            longest = longest.max(length);
            set(key, word(&bytes[bounds[0] as usize..], length) | (length as u128) << 120);
        }
        if longest >= WORD {
            let known = match self.long_texts.take() {
                Some(known) => known,
                None => new_group_values(nullable_schema([DataType::Utf8]), &GroupOrdering::None)?,
            };
            let long = texts.offsets().lengths().positions(|length| length >= WORD).map(|row| row as u32);
            let (long, mut numbers) = (UInt32Array::from(long.collect_vec()), Vec::new());
            let chosen = if long.len() == texts.len() {
                Array::slice(texts, 0, long.len())
            } else {
                take(texts, &long, None)?
            };
            self.long_texts.insert(known).intern(&[chosen], &mut numbers)?;
            for (&row, number) in long.values().iter().zip(numbers) {
                set(&mut keys[row as usize], LONG_TEXT | number as u128);
            }
        }
        null_rows(texts).for_each(|row| set(&mut keys[row], NULL_TEXT));
        Ok(())
    }
}

fn null_rows(column: &dyn Array) -> impl Iterator<Item = usize> {
    let valid = column.nulls().filter(|valid| valid.null_count() > 0);
    valid.into_iter().flat_map(|valid| valid.iter().positions(|valid| !valid))
}

fn pack_numbers<T: ArrowNativeType + Into<u64>, const WORDS: usize>(
    column: &ArrayRef,
    keys: &mut [Key<WORDS>],
    index: usize,
) {
    for (key, &value) in keys.iter_mut().zip(column.to_data().buffer::<T>(0)) {
        key[index] = value.into();
    }
}

impl<const WORDS: usize> Numbering for Packed<WORDS> {
    fn number(&mut self, columns: &[ArrayRef], groups: &mut Vec<usize>) -> Result<usize> {
        let (rows, mut firsts) = (columns[0].len(), Vec::new());
        let (mut keys, mut nulls) = (vec![[0; WORDS]; rows.min(PACKED_ROWS)], [0; PACKED_ROWS]);
        groups.resize(rows, 0);
        self.table.expect(rows);
        for (start, groups) in (0..).step_by(PACKED_ROWS).zip(groups.chunks_mut(PACKED_ROWS)) {
            let (keys, nulls) = (&mut keys[..groups.len()], &mut nulls[..groups.len()]);
            self.pack(columns, start..start + groups.len(), keys, nulls)?;
            self.table.number(keys, nulls, groups, |row| firsts.push((start + row) as u32));
        }
        if !firsts.is_empty() {
            let firsts = take_arrays(columns, &UInt32Array::from(firsts), None)?;
            self.firsts_memory += used_bytes(&firsts);
            self.firsts.push(firsts);
        }
        Ok(self.table.len())
    }

    fn memory(&self) -> usize {
        let long_texts = self.long_texts.as_ref().map_or(0, |texts| texts.size());
        self.table.memory() + long_texts + self.firsts_memory
    }

    fn keys(self: Box<Self>) -> Result<Vec<ArrayRef>> {
        let column = |index: usize| concat(&self.firsts.iter().map(|batch| &*batch[index]).collect_vec());
        Ok((0..self.firsts.first().map_or(0, Vec::len)).map(column).try_collect()?)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{Int32Array, Int64Array};
    use arrow::buffer::NullBuffer;

    use super::*;

    #[test]
    fn packed_keys_make_the_same_groups_as_datafusion() {
        let texts = ["", "\0", "a", "a\0", "fifteen bytes..", "sixteen bytes...", "sixteen bytes..!", "é"];
        let text = |step: usize| -> ArrayRef {
            Arc::new(StringArray::from_iter((0..3000).map(|row| texts.get(row / step % 9))))
        };
        // A NULL may lie on any value.
        let valid = || Some(NullBuffer::from_iter((0..3000).map(|row| row % 7 != 0)));
        let big: ArrayRef = Arc::new(Int64Array::new((0..3000).map(|row| row % 4 - 1).collect(), valid()));
        let small: ArrayRef = Arc::new(Int32Array::new((0..3000).map(|row| row % 3 - 1).collect(), valid()));
        for columns in [big, small, text(1), text(11), text(50)].into_iter().powerset().skip(1) {
            let key = nullable_schema(columns.iter().map(|column| column.data_type().clone()));
            let general = Box::new(General(new_group_values(key.clone(), &GroupOrdering::None).unwrap()));
            let [ours, theirs] = [numbering(key).unwrap(), general].map(|mut numbering| {
                let (mut groups, mut all, mut total) = (Vec::new(), Vec::new(), 0);
                for (start, rows) in [(0, 1), (1, 500), (501, 2499)] {
                    let batch = columns.iter().map(|column| column.slice(start, rows)).collect_vec();
                    total = numbering.number(&batch, &mut groups).unwrap();
                    all.extend(groups.iter().map(|&group| group as u32));
                }
                (total, take_arrays(&numbering.keys().unwrap(), &UInt32Array::from(all), None).unwrap())
            });
            assert_eq!(ours, (theirs.0, columns));
        }
    }
}
