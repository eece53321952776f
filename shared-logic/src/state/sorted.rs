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
        let all = || (0..keys.len()).map(|row| keys.value(row));
        let first = all().next().unwrap_or_default();
        let (mut shared, mut longest) = (first.len(), 0);
        for key in all() {
            longest = longest.max(key.len());
            if !key.starts_with(&first[..shared]) {
                shared = first[..shared].iter().zip(key).take_while(|(a, b)| a == b).count();
            }
        }
        let mut heads: Vec<(u64, u64, u32)> = all()
            .zip(0..)
            .map(|(key, row)| {
                let head = head(&key[shared..]);
                ((head >> 64) as u64, head as u64, row)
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

/// Padding with zeros is safe because no whole key is a prefix of another.
fn head(key: &[u8]) -> u128 {
    match key.first_chunk() {
        Some(bytes) => u128::from_be_bytes(*bytes),
        None => key
            .iter()
            .fold(0, |head, &byte| head << 8 | u128::from(byte))
            .unbounded_shl(8 * (HEAD - key.len()) as u32),
    }
}
