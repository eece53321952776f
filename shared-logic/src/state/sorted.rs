//! The stable order of encoded keys.

use std::ops::Range;

use arrow::array::{Array, BinaryArray};

/// Rows in key order, with equal keys in their original order.
pub(crate) struct Sorted {
    pub rows: Vec<u32>,
    /// Where in `rows` each distinct key starts, and then the length of `rows`.
    starts: Vec<u32>,
}

const HEAD: usize = 16;

impl Sorted {
    /// Sorts on 16 bytes held inline, taken after the prefix that all keys share, and reads the rest of a key
    /// only on a tie. The standard stable sort finds sorted stretches, so on concatenated runs it merges.
    pub fn new(keys: &BinaryArray) -> Self {
        let rows = 0..keys.len();
        let lengths = keys.offsets().lengths();
        let (shortest, longest) = lengths.fold((usize::MAX, 0), |(low, high), n| (low.min(n), high.max(n)));
        let first = rows.clone().next().map_or(0, |row| head(keys, row, 0));
        let differing = rows.clone().fold(0, |bits, row| bits | (head(keys, row, 0) ^ first));
        let shared = shortest.min(differing.leading_zeros() as usize / 8);
        let mut heads: Vec<(u64, u64, u32)> = rows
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
        let opens = |&place: &usize| place == 0 || compare(&heads[place - 1], &heads[place]).is_ne();
        let starts = (0..heads.len()).filter(opens).chain([heads.len()]).map(|place| place as u32).collect();
        Self { rows: heads.iter().map(|entry| entry.2).collect(), starts }
    }

    /// The places in `rows` of each distinct key.
    pub fn spans(&self) -> impl Iterator<Item = Range<usize>> + '_ {
        self.starts.windows(2).map(|pair| pair[0] as usize..pair[1] as usize)
    }

    /// The rows of each distinct key.
    pub fn groups(&self) -> impl Iterator<Item = &[u32]> + '_ {
        self.spans().map(|span| &self.rows[span])
    }
}

/// A key's 16 bytes after the first `skipped`. Padding with zeros is safe because no key is a prefix of another.
#[inline]
fn head(keys: &BinaryArray, row: usize, skipped: usize) -> u128 {
    let offsets = keys.value_offsets();
    let (start, end) = (offsets[row] as usize + skipped, offsets[row + 1] as usize);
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

    #[test]
    fn keys_sort_stably_wherever_they_differ() {
        for shared in [0, 3, 16, 40] {
            for middle in [0, 14, 15, 16, 30] {
                let key = |n: u32| {
                    [vec![7; shared], vec![(n % 3) as u8], vec![0; middle], vec![(n * n % 5) as u8]].concat()
                };
                let keys = BinaryArray::from_iter_values((0..50).map(key));
                let mut expected: Vec<u32> = (0..50).collect();
                expected.sort_by_key(|&n| key(n));
                let sorted = Sorted::new(&keys);
                let groups: Vec<_> = expected.chunk_by(|&a, &b| key(a) == key(b)).collect();
                assert_eq!(sorted.groups().collect::<Vec<_>>(), groups);
            }
        }
    }
}
