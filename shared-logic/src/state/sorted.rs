//! The stable order of encoded keys.
//!
//! Keys mostly agree in most of their bytes. So only the first few at which any differ are sorted, packed into an integer
//! with the row's number. The rest of a key is read only where those tie:
//!
//! ```text
//! row 0   01 80 00 07 01 'b'   →   07 62 | 0
//! row 1   01 80 00 03 01 'a'   →   03 61 | 1
//! ```

use std::ops::{BitOr, Range, Shl};

use arrow::array::{Array, BinaryArray};
use itertools::Itertools;

use crate::words::{WORD, leading, word};

/// Rows in key order, with equal keys in their original order.
pub(crate) struct Sorted {
    pub rows: Vec<u32>,
    /// Where in `rows` each distinct key starts, and then the length of `rows`.
    starts: Vec<u32>,
}

/// The most bytes that are packed, and how far into the keys they are looked for.
const PACKED_BYTES: usize = 12;
const SEARCHED_BYTES: usize = 8 * WORD;
/// With fewer rows, a radix sort spends its time on its tables.
const RADIX_ROWS: usize = 512;

impl Sorted {
    /// No key may be a prefix of another, since short ones count as padded with zeros.
    pub fn new(keys: &BinaryArray) -> Self {
        let longest = keys.offsets().lengths().max().unwrap_or(0);
        let (mut indices, mut searched) = (Vec::new(), 0);
        while searched < longest.min(SEARCHED_BYTES) && indices.len() < PACKED_BYTES {
            let mut words = from_byte(keys, searched).map(|(bytes, length)| word(bytes, length));
            let first = words.next().unwrap_or(0);
            let differing = words.fold(0, |bits, word| bits | (word ^ first)).to_le_bytes();
            indices
                .extend((searched..).zip(differing).filter(|&(_, bits)| bits != 0).map(|(index, _)| index));
            searched += WORD;
        }
        let settled = indices.get(PACKED_BYTES).copied().unwrap_or(searched);
        indices.truncate(PACKED_BYTES);
        let sorted = if indices.len() <= size_of::<u32>() && keys.len() >= RADIX_ROWS {
            Self::packed::<u64>(keys, &indices, |packed| {
                if !packed.is_sorted() {
                    radsort::sort_by_key(packed, |entry| (entry >> 32) as u32);
                }
            })
        } else {
            // The standard stable sort finds sorted stretches, so on concatenated runs it merges.
            Self::packed::<u128>(keys, &indices, <[_]>::sort)
        };
        if settled < longest { sorted.break_ties(keys, settled) } else { sorted }
    }

    /// By the bytes at `indices` alone.
    fn packed<N>(keys: &BinaryArray, indices: &[usize], sort: impl FnOnce(&mut [N])) -> Self
    where
        N: Copy + From<u64> + Into<u128> + Shl<usize, Output = N> + BitOr<Output = N>,
    {
        let mut packed = vec![N::from(0); keys.len()];
        for stretch in indices.chunk_by(|a, b| a + 1 == *b).flat_map(|stretch| stretch.chunks(7)) {
            let bits = 8 * stretch.len();
            for (entry, (bytes, length)) in packed.iter_mut().zip(from_byte(keys, stretch[0])) {
                let own = u64::from_be_bytes(leading(bytes)) & !(u64::MAX >> (8 * length.min(7)));
                *entry = *entry << bits | N::from(own >> (64 - bits));
            }
        }
        (0..).zip(&mut packed).for_each(|(row, entry)| *entry = *entry << 32 | N::from(row));
        sort(&mut packed);
        let key = |index: usize| packed[index].into() >> 32;
        Self {
            starts: starts(packed.len(), |index| key(index - 1) != key(index)),
            rows: packed.iter().map(|&entry| entry.into() as u32).collect(),
        }
    }

    /// Orders each group, whose keys agree in their first `settled` bytes, by the rest.
    fn break_ties(mut self, keys: &BinaryArray, settled: usize) -> Self {
        let tail = |row: u32| keys.value(row as usize).get(settled..).unwrap_or_default();
        let (mut starts, mut tied) = (Vec::with_capacity(self.rows.len() + 1), Vec::new());
        for (&start, &end) in self.starts.iter().tuple_windows() {
            starts.push(start);
            if let rows @ [_, _, ..] = &mut self.rows[start as usize..end as usize] {
                // The next bytes are held inline, since they decide most comparisons.
                let head = |row: u32| word(tail(row), WORD).swap_bytes();
                tied.clear();
                tied.extend(rows.iter().map(|&row| (head(row), row)));
                let order =
                    |a: &(u128, u32), b: &(u128, u32)| a.0.cmp(&b.0).then_with(|| tail(a.1).cmp(tail(b.1)));
                tied.sort_by(order);
                rows.iter_mut().zip(&tied).for_each(|(row, entry)| *row = entry.1);
                let opening = tied.windows(2).positions(|pair| order(&pair[0], &pair[1]).is_ne());
                starts.extend(opening.map(|index| start + 1 + index as u32));
            }
        }
        starts.push(self.rows.len() as u32);
        Self { rows: self.rows, starts }
    }

    /// The indices in `rows` of each distinct key.
    pub fn spans(&self) -> impl Iterator<Item = Range<usize>> + '_ {
        self.starts.windows(2).map(|pair| pair[0] as usize..pair[1] as usize)
    }

    /// The rows of each distinct key.
    pub fn groups(&self) -> impl Iterator<Item = &[u32]> + '_ {
        self.spans().map(|span| &self.rows[span])
    }
}

/// The indices among `rows` sorted keys that open a group, and then `rows`. The first always does.
fn starts(rows: usize, opens: impl Fn(usize) -> bool) -> Vec<u32> {
    // Writing every index and keeping some has no branch, which would be a poor guess here.
    let (mut starts, mut groups) = (vec![0; rows + 1], rows.min(1));
    for index in 1..rows {
        starts[groups] = index as u32;
        groups += usize::from(opens(index));
    }
    starts[groups] = rows as u32;
    starts.truncate(groups + 1);
    starts
}

/// For each key, the bytes from its byte `skipped` to the end of all keys, and how many of those are its own.
#[inline(always)]
fn from_byte(keys: &BinaryArray, skipped: usize) -> impl Iterator<Item = (&[u8], usize)> {
    let bytes = keys.value_data();
    keys.value_offsets().windows(2).map(move |bounds| {
        let end = bounds[1] as usize;
        let start = end.min(bounds[0] as usize + skipped);
        (&bytes[start..], end - start)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn assert_sorts(key: impl Fn(u32) -> Vec<u8>, rows: u32) {
        let mut expected: Vec<u32> = (0..rows).collect();
        expected.sort_by_key(|&n| key(n));
        let groups: Vec<_> = expected.chunk_by(|&a, &b| key(a) == key(b)).collect();
        let sorted = Sorted::new(&BinaryArray::from_iter_values((0..rows).map(&key)));
        assert_eq!(sorted.groups().collect_vec(), groups);
    }

    #[test]
    fn keys_sort_stably_wherever_and_however_much_they_differ() {
        let shapes = itertools::iproduct!([0, 3, 16, 40, 130], [0, 14, 15, 16, 30], [1, 3, 4, 11, 12, 20]);
        for (shared, middle, varying) in shapes {
            let key = |n: u32| {
                [vec![7; shared], vec![(n % 3) as u8; varying], vec![0; middle], vec![(n * n % 5) as u8]]
                    .concat()
            };
            [0, 1, 50, 600].into_iter().for_each(|rows| assert_sorts(key, rows));
        }
    }

    #[test]
    fn keys_of_unequal_length_sort_by_their_bytes() {
        for longest in [3, 10, 20, 70] {
            assert_sorts(|n| [vec![9; (n * 7 % longest) as usize], vec![(n % 2) as u8]].concat(), 200);
        }
    }
}
