//! A hash table that numbers packed keys, many rows at a time.
//!
//! A large table misses the processor's caches at every row. So a first pass tries one slot for each row, with no
//! branch, which lets those misses overlap. Only the rows that it did not settle are then probed one by one.
//!
//! Integers that lie close together, as ids do, need no hash: their low bits are a slot that no other key can want.
//! Nor do keys that come again in the order of their numbers, as the pages of one day do after those of the day before.

use std::hash::{BuildHasher, Hasher};

use datafusion::common::HashMap;
use foldhash::fast::RandomState;

pub(super) type Key<const WORDS: usize> = [u64; WORDS];

/// Few enough for the second pass to find in the cache what the first has fetched.
const PASS_ROWS: usize = 512;
/// So many keys in their earlier order make it likely that more follow, after the one that broke it.
const LONG_REPEAT: usize = 16;
const CACHED_SLOTS: usize = 1 << 16;
/// Integers are close together if they span at most this many for each key.
const DIRECT_SPAN: u64 = 8;

pub(super) struct Table<const WORDS: usize> {
    /// Places in `keys`, by linear probing. The length is a power of two, and 0 means empty.
    slots: Vec<u32>,
    /// A filler, and then the key of each number.
    keys: Vec<Key<WORDS>>,
    /// The indices of keys that have NULL words, by which those are. No slot leads to them.
    with_nulls: HashMap<(Key<WORDS>, u8), u32>,
    hashing: RandomState,
    /// The least and the greatest first word, if keys have no other.
    bounds: (i64, i64),
    /// Whether each integer within the bounds has a slot of its own.
    is_direct: bool,
    /// The index of the last row's key.
    last: usize,
}

impl<const WORDS: usize> Default for Table<WORDS> {
    fn default() -> Self {
        let (slots, with_nulls, hashing, is_direct, last) = Default::default();
        let (keys, bounds) = (vec![[0; WORDS]], (i64::MAX, i64::MIN));
        Self { slots, keys, with_nulls, hashing, bounds, is_direct, last }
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

    /// Sizes a new table for its first batch, in which it would otherwise be rebuilt many times.
    pub fn expect(&mut self, rows: usize) {
        if self.slots.is_empty() {
            self.slots = vec![0; (2 * rows).next_power_of_two()];
        }
    }

    /// Sets `groups` to the number of each row's key, and tells `first` the rows that bring new keys. `nulls` has a bit
    /// for each word of a row that is NULL.
    pub fn number(
        &mut self,
        keys: &[Key<WORDS>],
        nulls: &[u8],
        groups: &mut [usize],
        mut first: impl FnMut(usize),
    ) {
        let mut start = 0;
        while start < keys.len() {
            let repeated = self.repeat(&keys[start..], &nulls[start..], &mut groups[start..]);
            start += repeated;
            let end = keys.len().min(start + if repeated >= LONG_REPEAT { 2 } else { PASS_ROWS });
            self.pass(&keys[start..end], &nulls[start..end], &mut groups[start..end], |row| {
                first(start + row)
            });
            (start, self.last) = (end, groups[end - 1] + 1);
        }
    }

    /// Numbers the first rows for as long as each has the key after the last one's, and returns how many those are.
    fn repeat(&self, keys: &[Key<WORDS>], nulls: &[u8], groups: &mut [usize]) -> usize {
        // A key with NULL words is kept with zeros for them.
        let known = if self.with_nulls.is_empty() { &self.keys[self.last + 1..] } else { &[] };
        let rows = itertools::izip!(keys, nulls, known);
        let count = rows.take_while(|&(key, &nulls, known)| (nulls == 0) & !differ(key, known)).count();
        groups[..count].iter_mut().zip(self.last..).for_each(|(group, number)| *group = number);
        count
    }

    fn pass(
        &mut self,
        keys: &[Key<WORDS>],
        nulls: &[u8],
        groups: &mut [usize],
        mut first: impl FnMut(usize),
    ) {
        self.make_room(keys);
        groups.iter_mut().zip(keys).for_each(|(home, key)| *home = self.home(key));
        groups.iter_mut().for_each(|group| *group = self.slots[*group] as usize);
        let (mut unsettled, mut count) = ([0_u16; PASS_ROWS], 0);
        let may_collide = WORDS > 1 || !self.is_direct;
        for (row, (key, &nulls, group)) in itertools::izip!(keys, nulls, &mut *groups).enumerate() {
            unsettled[count] = row as u16;
            let collides = may_collide && differ(&self.keys[*group], key);
            count += usize::from((*group == 0) | (nulls != 0) | collides);
            *group = group.wrapping_sub(1);
        }
        for row in unsettled[..count].iter().map(|&row| usize::from(row)) {
            let (key, next) = (&keys[row], self.keys.len() as u32);
            let index = match nulls[row] {
                0 => self.probe(key, self.home(key), next),
                nulls => *self.with_nulls.entry((*key, nulls)).or_insert(next),
            };
            if index == next {
                self.keys.push(*key);
                first(row);
            }
            groups[row] = index as usize - 1;
        }
    }

    #[inline]
    fn home(&self, key: &Key<WORDS>) -> usize {
        if WORDS == 1 && self.is_direct {
            return key[0] as usize & (self.slots.len() - 1);
        }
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

    fn make_room(&mut self, coming: &[Key<WORDS>]) {
        let (most, mut span) = (self.keys.len() + coming.len(), u64::MAX);
        if WORDS == 1 {
            let integers = coming.iter().map(|key| key[0].cast_signed());
            self.bounds = integers.fold(self.bounds, |(low, high), key| (low.min(key), high.max(key)));
            span = self.bounds.1.abs_diff(self.bounds.0).saturating_add(1);
        }
        // Each collision costs a wrong guess of the processor, so a table that fits its cache is kept emptier.
        let hashed = (2 * most).max((8 * self.keys.len()).min(CACHED_SLOTS)) as u64;
        let needed = |is_direct: bool| if is_direct { span } else { hashed };
        if needed(self.is_direct) <= self.slots.len() as u64 {
            return;
        }
        self.is_direct = span <= DIRECT_SPAN * most as u64;
        self.slots = vec![0; needed(self.is_direct).next_power_of_two() as usize];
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

    /// Numbers the key of each row in batches. From `first_null` on, each fifth row has a NULL.
    fn assert_numbers<const WORDS: usize>(first_null: u64, key: impl Fn(u64) -> Key<WORDS>) -> Vec<bool> {
        let (mut table, mut expected, mut were_direct) = (Table::default(), HashMap::new(), Vec::new());
        for rows in [0..1, 1..3, 3..700, 700..30_000, 30_000..31_000_u64] {
            let keys: Vec<_> = rows.clone().map(&key).collect();
            let nulls: Vec<_> = rows.map(|row| u8::from(row >= first_null && row % 5 == 1)).collect();
            let (mut groups, mut firsts, mut new) = (vec![0; keys.len()], Vec::new(), Vec::new());
            table.number(&keys, &nulls, &mut groups, |row| firsts.push(row));
            for (row, key) in keys.iter().zip(nulls).enumerate() {
                let next = expected.len();
                let number = *expected.entry((*key.0, key.1)).or_insert(next);
                new.extend((number == next).then_some(row));
                assert_eq!(groups[row], number);
            }
            assert_eq!((firsts, table.len()), (new, expected.len()));
            were_direct.push(table.is_direct);
        }
        were_direct
    }

    #[test]
    fn keys_keep_their_numbers_as_the_table_grows() {
        // The key of zeros, which the filler equals, comes both with and without NULLs.
        assert_numbers(0, |row| [row * row % 9973, row % 2]);
    }

    #[test]
    fn keys_keep_their_numbers_when_they_come_again_in_order_with_gaps_and_strangers() {
        assert_numbers(20_000, |row| [(row + row / 97) % 1_500, u64::from(row % 211 == 0)]);
        assert_numbers(20_000, |row| [(row + row / 97) % 1_500]);
    }

    #[test]
    fn integers_keep_their_numbers_as_they_fill_a_range_and_leave_it() {
        let key = |row: u64| match row {
            ..30_500 => [(row * 7919 % 20_011).wrapping_sub(10_000)],
            _ => [(row % 3) << 63 | (row % 7) << 15],
        };
        assert_eq!(assert_numbers(0, key), [true, false, false, true, false]);
    }
}
