//! A Bloom filter of a sorted run's keys.
//!
//! A key that is looked up is in few of a delta's runs, or in none. A search takes a dozen comparisons to tell that, and
//! the filter one or two bits.

use std::hash::BuildHasher;

use fastbloom::BloomFilter;
use foldhash::fast::FixedState;

use super::Block;

const PROBES: u32 = 3;

pub struct Bloom(BloomFilter<FixedState>);

impl Bloom {
    /// With so many, one absent key in 200 passes.
    pub(super) const BYTES_FOR_A_KEY: usize = 2;

    pub(super) fn of(blocks: &[Block]) -> Self {
        let bits = 8 * Self::BYTES_FOR_A_KEY * blocks.iter().map(Block::len).sum::<usize>().max(1);
        let mut filter = BloomFilter::with_num_bits(bits).hasher(FixedState::default()).hashes(PROBES);
        for key in blocks.iter().flat_map(|block| block.keys.iter().flatten()) {
            filter.insert_hash(Self::hash(key));
        }
        Self(filter)
    }

    /// The same for every filter. Keys that were chosen to collide cost only the searches that no filter would spare.
    pub(super) fn hash(key: &[u8]) -> u64 {
        FixedState::default().hash_one(key)
    }

    #[inline]
    pub(super) fn may_hold(&self, hash: u64) -> bool {
        self.0.contains_hash(hash)
    }
}
