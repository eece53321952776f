//! The stable order of encoded keys.
//!
//! Keys mostly agree in most of their bytes. So only the first few at which any differ are sorted, packed into an integer
//! with the row's number. Rows that tie there are then sorted in the same way, by the next bytes at which they differ:
//!
//! ```text
//! row 0   01 80 00 07 01 'b'   →   07 62 | 0
//! row 1   01 80 00 03 01 'a'   →   03 61 | 1
//! ```

use std::ops::Range;

use arrow::array::{Array, BinaryArray};
use itertools::Itertools;

use crate::words::{WORD, leading, word};

/// Rows in key order, with equal keys in their original order.
pub(crate) struct Sorted {
    pub rows: Vec<u32>,
    /// Where in `rows` each distinct key starts, and then the length of `rows`.
    starts: Vec<u32>,
}

/// How far into the keys one round looks for bytes that differ.
const SEARCHED_BYTES: usize = 8 * WORD;
/// Keys that still tie after so many further rounds are compared whole, since each round might part only a few from the rest.
const ROUNDS: usize = 5;
/// Fewer rows are compared too.
const PACKED_ROWS: usize = 24;
/// With fewer rows, a radix sort spends its time on its tables.
const RADIX_ROWS: usize = 512;

impl Sorted {
    /// No key may be a prefix of another, since short ones count as padded with zeros.
    pub fn new(keys: &BinaryArray) -> Self {
        let mut rows = (0..keys.len() as u32).collect_vec();
        let spans = keys.value_offsets().windows(2).map(|bounds| bounds[0] as usize..bounds[1] as usize);
        let (packed, unsettled) = pack(keys, spans, 0);
        let mut starts = sort_packed(packed, &mut rows);
        if let Some(settled) = unsettled {
            let mut ties = Ties { keys, starts: Vec::with_capacity(rows.len() + 1), heads: Vec::new() };
            ties.break_all(&mut rows, &starts, 0, settled, ROUNDS);
            ties.starts.push(rows.len() as u32);
            starts = ties.starts;
        }
        Self { rows, starts }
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

/// Some bytes of each key, above room for its row's number.
struct Packed {
    entries: Vec<u64>,
    key_bytes: usize,
    row_bits: u32,
}

/// Packs the first bytes from `settled` on at which the keys at `spans` differ. Also returns from where on they may differ further.
fn pack(
    keys: &BinaryArray,
    spans: impl ExactSizeIterator<Item = Range<usize>> + Clone,
    settled: usize,
) -> (Packed, Option<usize>) {
    let (bytes, row_bits) = (keys.value_data(), usize::BITS - (keys.len() | 1).leading_zeros());
    let from_byte = |skipped: usize| spans.clone().map(move |span| rest(bytes, span, skipped));
    let (most, longest) = (
        (u64::BITS - row_bits) as usize / 8,
        spans.clone().map(|span| span.end - span.start).max().unwrap_or(0),
    );
    let (mut indices, mut searched) = (Vec::new(), settled);
    while searched < longest.min(settled + SEARCHED_BYTES) && indices.len() < most {
        let mut words = from_byte(searched).map(|(bytes, length)| word(bytes, length));
        let first = words.next().unwrap_or(0);
        let differing = words.fold(0, |bits, word| bits | (word ^ first)).to_le_bytes();
        indices.extend((searched..).zip(differing).filter(|&(_, bits)| bits != 0).map(|(index, _)| index));
        searched += WORD;
    }
    let unsettled = Some(indices.get(most).copied().unwrap_or(searched)).filter(|&index| index < longest);
    indices.truncate(most);
    let mut entries = vec![0; spans.len()];
    for stretch in indices.chunk_by(|a, b| a + 1 == *b) {
        let bits = 8 * stretch.len();
        for (entry, (bytes, length)) in entries.iter_mut().zip(from_byte(stretch[0])) {
            let own = u64::from_be_bytes(leading(bytes)) & !(u64::MAX >> (8 * length.min(7)));
            *entry = *entry << bits | own >> (64 - bits);
        }
    }
    (Packed { entries, key_bytes: indices.len(), row_bits }, unsettled)
}

/// Where the key of `row` lies among the bytes of all.
#[inline(always)]
fn span(keys: &BinaryArray, row: u32) -> Range<usize> {
    let offsets = keys.value_offsets();
    offsets[row as usize] as usize..offsets[row as usize + 1] as usize
}

/// The bytes from byte `skipped` of the key at `span` to the end of all keys, and how many of those are its own.
#[inline(always)]
fn rest(bytes: &[u8], span: Range<usize>, skipped: usize) -> (&[u8], usize) {
    let start = span.end.min(span.start + skipped);
    (&bytes[start..], span.end - start)
}

/// Orders the rising `rows` by their packed bytes, and returns the [`starts`] of those that tie.
fn sort_packed(Packed { mut entries, key_bytes, row_bits }: Packed, rows: &mut [u32]) -> Vec<u32> {
    let is_narrow = key_bytes <= size_of::<u32>();
    let row_bits = if is_narrow { u32::BITS } else { row_bits };
    entries.iter_mut().zip(&*rows).for_each(|(entry, &row)| *entry = *entry << row_bits | u64::from(row));
    if is_narrow && rows.len() >= RADIX_ROWS {
        if !entries.is_sorted() {
            radsort::sort_by_key(&mut entries, |entry| (entry >> u32::BITS) as u32);
        }
    } else if entries.windows(2).filter(|pair| pair[0] > pair[1]).count() < rows.len().isqrt() / 4 {
        // The stable sort finds sorted stretches, so on concatenated runs it merges.
        entries.sort();
    } else {
        entries.sort_unstable();
    }
    rows.iter_mut().zip(&entries).for_each(|(row, entry)| *row = (entry & !(u64::MAX << row_bits)) as u32);
    starts(rows.len(), |index| (entries[index - 1] ^ entries[index]) >> row_bits != 0)
}

/// Orders rows that tie, and notes where each distinct key starts.
struct Ties<'a> {
    keys: &'a BinaryArray,
    starts: Vec<u32>,
    /// Room for [`Self::compare`].
    heads: Vec<(u128, u32)>,
}

impl Ties<'_> {
    /// `rows` stand at `first` among all. From each of `starts` to the next, they agree in their first `settled` bytes.
    fn break_all(&mut self, rows: &mut [u32], starts: &[u32], first: u32, settled: usize, rounds: usize) {
        for (&start, &end) in starts.iter().tuple_windows() {
            let (rows, first) = (&mut rows[start as usize..end as usize], first + start);
            if rows.len() == 1 {
                self.starts.push(first);
            } else if rows.len() < PACKED_ROWS || rounds == 0 {
                self.compare(rows, first, settled);
            } else {
                let (packed, unsettled) =
                    pack(self.keys, rows.iter().map(|&row| span(self.keys, row)), settled);
                let starts = sort_packed(packed, rows);
                match unsettled {
                    Some(settled) => self.break_all(rows, &starts, first, settled, rounds - 1),
                    None => self.starts.extend(starts.iter().dropping_back(1).map(|start| first + start)),
                }
            }
        }
    }

    fn compare(&mut self, rows: &mut [u32], first: u32, settled: usize) {
        let from_byte = |row: u32, skipped| rest(self.keys.value_data(), span(self.keys, row), skipped);
        // The next bytes are held inline, since they decide most comparisons.
        let head = |row: u32| {
            let (bytes, length) = from_byte(row, settled);
            word(bytes, length).swap_bytes()
        };
        let tail = |row: u32| {
            let (bytes, length) = from_byte(row, settled + WORD);
            &bytes[..length]
        };
        self.heads.clear();
        self.heads.extend(rows.iter().map(|&row| (head(row), row)));
        let order = |a: &(u128, u32), b: &(u128, u32)| a.0.cmp(&b.0).then_with(|| tail(a.1).cmp(tail(b.1)));
        self.heads.sort_by(order);
        rows.iter_mut().zip(&self.heads).for_each(|(row, entry)| *row = entry.1);
        let opening = self.heads.windows(2).positions(|pair| order(&pair[0], &pair[1]).is_ne());
        self.starts.push(first);
        self.starts.extend(opening.map(|index| first + 1 + index as u32));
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
    fn keys_sort_when_each_round_parts_only_a_few_from_the_rest() {
        for rows in [30, 300, 3000] {
            assert_sorts(|n| (0..120).map(|index| u8::from(index == n * 7 % 150)).collect(), rows);
        }
    }

    #[test]
    fn keys_of_unequal_length_sort_by_their_bytes() {
        for longest in [3, 10, 20, 70] {
            assert_sorts(|n| [vec![9; (n * 7 % longest) as usize], vec![(n % 2) as u8]].concat(), 200);
        }
    }
}
