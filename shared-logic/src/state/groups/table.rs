//! A hash table that numbers packed keys, many rows at a time.
//!
//! A large table misses the processor's caches at every row. So a first pass tries one slot for each row, with no
//! branch, which lets those misses overlap. Only the rows that it did not settle are then probed one by one.

use std::hash::{BuildHasher, Hasher};

use datafusion::common::HashMap;
use foldhash::fast::RandomState;

pub(super) type Key<const WORDS: usize> = [u64; WORDS];

/// Few enough for the second pass to find in the cache what the first has fetched.
const PASS_ROWS: usize = 512;
const CACHED_SLOTS: usize = 1 << 16;

pub(super) struct Table<const WORDS: usize> {
    /// Places in `keys`, by linear probing. The length is a power of two, and at least half hold 0 for empty.
    slots: Vec<u32>,
    /// A filler, and then the key of each number.
    keys: Vec<Key<WORDS>>,
    /// The indices of keys that have NULL words, by which those are. No slot leads to them.
    with_nulls: HashMap<(Key<WORDS>, u8), u32>,
    hashing: RandomState,
}

impl<const WORDS: usize> Default for Table<WORDS> {
    fn default() -> Self {
        let (with_nulls, hashing) = Default::default();
        Self { slots: Vec::new(), keys: vec![[0; WORDS]], with_nulls, hashing }
    }
}

impl<const WORDS: usize> Table<WORDS> {
    pub fn len(&self) -> usize {
        self.keys.len() - 1
    }

    pub fn memory(&self) -> usize {
        size_of_val(&self.slots[..])
            + self.keys.capacity() * size_of::<Key<WORDS>>()
            + self.with_nulls.allocation_size()
    }

    /// Sets `groups` to the number of each row's key, and returns the rows that brought new keys. `nulls` has a bit
    /// for each word of a row that is NULL.
    pub fn number(&mut self, keys: &[Key<WORDS>], nulls: &[u8], groups: &mut Vec<usize>) -> Vec<u32> {
        if self.slots.is_empty() {
            // Growing from nothing would rebuild the table many times in one batch.
            self.make_room(keys.len());
        }
        groups.resize(keys.len(), 0);
        let (mut firsts, mut homes, mut unsettled) = (Vec::new(), [0; PASS_ROWS], [0; PASS_ROWS]);
        let passes =
            itertools::izip!(keys.chunks(PASS_ROWS), nulls.chunks(PASS_ROWS), groups.chunks_mut(PASS_ROWS));
        for (pass, (keys, nulls, groups)) in passes.enumerate() {
            self.make_room(keys.len());
            homes.iter_mut().zip(keys).for_each(|(home, key)| *home = self.home(key));
            groups.iter_mut().zip(&homes).for_each(|(index, &home)| *index = self.slots[home] as usize);
            let mut count = 0;
            for (row, (key, &nulls, group)) in itertools::izip!(keys, nulls, &mut *groups).enumerate() {
                unsettled[count] = row;
                count += usize::from((*group == 0) | (nulls != 0) | differ(&self.keys[*group], key));
                *group = group.wrapping_sub(1);
            }
            for &row in &unsettled[..count] {
                let (key, next) = (&keys[row], self.keys.len() as u32);
                let index = match nulls[row] {
                    0 => self.probe(key, homes[row], next),
                    nulls => *self.with_nulls.entry((*key, nulls)).or_insert(next),
                };
                if index == next {
                    self.keys.push(*key);
                    firsts.push((pass * PASS_ROWS + row) as u32);
                }
                groups[row] = index as usize - 1;
            }
        }
        firsts
    }

    #[inline]
    fn home(&self, key: &Key<WORDS>) -> usize {
        let mut hasher = self.hashing.build_hasher();
        key.iter().for_each(|&word| hasher.write_u64(word));
        // The hash leaves patterns in the low bits of evenly spaced keys, and linear probing suffers from those.
        (hasher.finish().wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32) as usize & (self.slots.len() - 1)
    }

    /// The index of `key`. If it has none, it is given `next`.
    #[inline]
    fn probe(&mut self, key: &Key<WORDS>, mut slot: usize, next: u32) -> u32 {
        while self.slots[slot] != 0 {
            if !differ(&self.keys[self.slots[slot] as usize], key) {
                return self.slots[slot];
            }
            slot = (slot + 1) & (self.slots.len() - 1);
        }
        self.slots[slot] = next;
        next
    }

    fn make_room(&mut self, more: usize) {
        // Each collision costs a wrong guess of the processor, so a table that fits its cache is kept emptier.
        let needed = (2 * (self.keys.len() + more)).max((8 * self.keys.len()).min(CACHED_SLOTS));
        if needed <= self.slots.len() {
            return;
        }
        self.slots = vec![0; needed.next_power_of_two()];
        let mut with_nulls = itertools::sorted(self.with_nulls.values().copied()).peekable();
        for index in (1..self.keys.len() as u32).filter(|index| with_nulls.next_if_eq(index).is_none()) {
            // The keys are distinct, so none need be compared.
            let mut slot = self.home(&self.keys[index as usize]);
            while self.slots[slot] != 0 {
                slot = (slot + 1) & (self.slots.len() - 1);
            }
            self.slots[slot] = index;
        }
    }
}

/// Without the branches, or the call, of `!=`.
#[inline]
fn differ<const WORDS: usize>(a: &Key<WORDS>, b: &Key<WORDS>) -> bool {
    a.iter().zip(b).fold(0, |bits, (a, b)| bits | (a ^ b)) != 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_keep_their_numbers_as_the_table_grows() {
        let (mut table, mut expected, mut groups) = (Table::<2>::default(), HashMap::new(), Vec::new());
        for rows in [0..1, 1..3, 3..700, 700..30_000_u64] {
            // The key of zeros, which the filler equals, comes both with and without NULLs.
            let keys: Vec<_> = rows.clone().map(|row| [row * row % 9973, row % 2]).collect();
            let nulls: Vec<_> = rows.map(|row| u8::from(row % 5 == 1)).collect();
            let firsts = table.number(&keys, &nulls, &mut groups);
            let mut new = Vec::new();
            for (row, key) in keys.iter().zip(nulls).enumerate() {
                let next = expected.len();
                let number = *expected.entry((*key.0, key.1)).or_insert(next);
                new.extend((number == next).then_some(row as u32));
                assert_eq!(groups[row], number);
            }
            assert_eq!((firsts, table.len()), (new, expected.len()));
        }
    }
}
