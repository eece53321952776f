//! The stable order of encoded keys.

use std::ops::{BitOr, Range, Shl};

use arrow::array::{Array, BinaryArray};
use itertools::Itertools;

/// Rows in key order, with equal keys in their original order.
pub(crate) struct Sorted {
    pub rows: Vec<u32>,
    /// Where in `rows` each distinct key starts, and then the length of `rows`.
    starts: Vec<u32>,
}

const HEAD: usize = 16;
/// Longer keys seldom differ in so few bytes that they could be packed.
const PACKED_KEY: usize = 4 * HEAD;

impl Sorted {
    /// The standard stable sort finds sorted stretches, so on concatenated runs it merges.
    pub fn new(keys: &BinaryArray) -> Self {
        let lengths = keys.offsets().lengths();
        let (shortest, longest) = lengths.fold((usize::MAX, 0), |(low, high), n| (low.min(n), high.max(n)));
        let differing = |skipped: usize| {
            let mut heads = (0..keys.len()).map(|row| head(keys, row, skipped));
            let first = heads.next().unwrap_or(0);
            heads.fold(0, |bits, head| bits | (head ^ first))
        };
        let first = differing(0);
        if longest <= PACKED_KEY {
            let bits = [first].into_iter().chain((HEAD..longest).step_by(HEAD).map(differing));
            let indices: Vec<usize> = bits.flat_map(u128::to_be_bytes).positions(|bits| bits != 0).collect();
            match indices.len() {
                0..=4 => return Self::packed::<u64>(keys, &indices),
                5..=12 => return Self::packed::<u128>(keys, &indices),
                _ => {}
            }
        }
        Self::by_heads(keys, shortest.min(first.leading_zeros() as usize / 8), longest)
    }

    /// Sorts integers that hold a key's bytes at the only `indices` where keys differ, and then its row.
    fn packed<N>(keys: &BinaryArray, indices: &[usize]) -> Self
    where
        N: Copy + Ord + From<u32> + Into<u128> + Shl<u32, Output = N> + BitOr<Output = N>,
    {
        let pack = |row: usize| {
            let key = keys.value(row);
            let bytes = indices.iter().map(|&index| key.get(index).map_or(0, |&byte| u32::from(byte)));
            bytes.fold(N::from(0), |packed, byte| packed << 8 | N::from(byte)) << 32 | N::from(row as u32)
        };
        let mut packed: Vec<N> = (0..keys.len()).map(pack).collect();
        packed.sort();
        let key = |index: usize| packed[index].into() >> 32;
        Self {
            starts: starts(packed.len(), |index| key(index - 1) != key(index)),
            rows: packed.iter().map(|&entry| entry.into() as u32).collect(),
        }
    }

    /// Sorts on 16 bytes held inline, taken after the `shared` ones, and reads the rest of a key only on a tie.
    fn by_heads(keys: &BinaryArray, shared: usize, longest: usize) -> Self {
        let mut heads: Vec<(u64, u64, u32)> = (0..keys.len())
            .map(|row| {
                let head = head(keys, row, shared);
                ((head >> 64) as u64, head as u64, row as u32)
            })
            .collect();
        let tail = |row: u32| keys.value(row as usize).get(shared + HEAD..).unwrap_or_default();
        let has_tails = longest > shared + HEAD;
        let compare = |a: &(u64, u64, u32), b: &(u64, u64, u32)| {
            let wide = |entry: &(u64, u64, u32)| u128::from(entry.0) << 64 | u128::from(entry.1);
            let order = wide(a).cmp(&wide(b));
            if has_tails && order.is_eq() { tail(a.2).cmp(tail(b.2)) } else { order }
        };
        heads.sort_by(compare);
        let starts = starts(heads.len(), |index| compare(&heads[index - 1], &heads[index]).is_ne());
        Self { rows: heads.iter().map(|entry| entry.2).collect(), starts }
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

/// A key's 16 bytes after the first `skipped`. Padding with zeros is safe because no key is a prefix of another.
#[inline(always)]
fn head(keys: &BinaryArray, row: usize, skipped: usize) -> u128 {
    let offsets = keys.value_offsets();
    let end = offsets[row + 1] as usize;
    let start = end.min(offsets[row] as usize + skipped);
    // Reading on into the next key and masking it off is faster than a copy of varying length.
    let rest = &keys.value_data()[start..];
    let bytes = rest.first_chunk().copied().unwrap_or_else(|| {
        let mut padded = [0; HEAD];
        padded[..rest.len()].copy_from_slice(rest);
        padded
    });
    u128::from_be_bytes(bytes) & !u128::MAX.unbounded_shr(8 * (end - start).min(HEAD) as u32)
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
        let shapes = itertools::iproduct!([0, 3, 16, 40], [0, 14, 15, 16, 30], [1, 3, 4, 11, 12, 20]);
        for (shared, middle, varying) in shapes {
            let key = |n: u32| {
                [vec![7; shared], vec![(n % 3) as u8; varying], vec![0; middle], vec![(n * n % 5) as u8]]
                    .concat()
            };
            [0, 1, 50].into_iter().for_each(|rows| assert_sorts(key, rows));
        }
    }

    #[test]
    fn keys_of_unequal_length_sort_by_their_bytes() {
        for longest in [3, 10, 20, 70] {
            assert_sorts(|n| [vec![9; (n * 7 % longest) as usize], vec![(n % 2) as u8]].concat(), 200);
        }
    }
}
