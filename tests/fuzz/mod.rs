//! Seeded fuzzing of whatever reads users' bytes. It calls the decoders directly, to make many rounds cheap.
//!
//! `DOVETAIL_FUZZ_ROUNDS` sets the rounds of each test, and `DOVETAIL_FUZZ_SEED` the seed of the first.

mod allocations;
mod columnar;
mod compression;
mod delimited;
mod found;
mod json;
mod statements;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use bytes::Bytes;
use dovetail_formats::{Decoded, Decoder, Format, OnError};
use dovetail_shared_logic::catalog::{Stream, StreamId};
use dovetail_shared_logic::statement::{self, Definition, Statement};
use dovetail_shared_logic::{Error, ErrorKind};
use rand::prelude::*;

/// No input here has more than a few kilobytes.
const MAX_ALLOCATION: usize = 256 << 20;

/// Runs `round` once for each seed. It says whether its input was accepted, and both outcomes must occur, or
/// the test would prove little.
fn rounds(mut round: impl FnMut(&mut StdRng) -> bool) {
    let setting = |name: &str, usual: u64| std::env::var(name).map_or(usual, |text| text.parse().unwrap());
    let (first, count) = (setting("DOVETAIL_FUZZ_SEED", 0), setting("DOVETAIL_FUZZ_ROUNDS", 2000));
    let mut accepted = 0;
    for seed in first..first + count {
        let mut rng = StdRng::seed_from_u64(seed);
        let outcome = catch_unwind(AssertUnwindSafe(|| within_memory(|| round(&mut rng))));
        accepted += u64::from(outcome.unwrap_or_else(|_| panic!("replay with DOVETAIL_FUZZ_SEED={seed}")));
    }
    assert!(count < 1000 || (count / 100..count - count / 100).contains(&accepted), "{accepted} of {count}");
}

#[track_caller]
fn within_memory<T>(work: impl FnOnce() -> T) -> T {
    let (result, largest) = allocations::largest_during(work);
    assert!(largest <= MAX_ALLOCATION, "one allocation took {largest} bytes");
    result
}

/// Makes up to three changes. `pieces` are worth inserting in this kind of input.
fn mutate(rng: &mut StdRng, input: &[u8], pieces: &[&[u8]]) -> Vec<u8> {
    let mut bytes = input.to_vec();
    for _ in 0..rng.random_range(1..=3) {
        let start = rng.random_range(0..=bytes.len());
        let end = bytes.len().min(start + rng.random_range(1..8));
        let piece = pieces.choose(rng).unwrap().to_vec();
        let (place, new) = match rng.random_range(0..16) {
            0 => (start..bytes.len(), Vec::new()),
            1 | 2 => (start..end, Vec::new()),
            3 => (start..start, bytes[start..end].to_vec()),
            4..=6 => (start..start, piece),
            7..=9 => (start..bytes.len().min(start + piece.len()), piece),
            10 | 11 => (start..end.min(start + 1), vec![rng.random()]),
            _ => {
                let flipped = bytes.get(start).map(|byte| byte ^ (1 << rng.random_range(0..8)));
                (start..end.min(start + 1), flipped.into_iter().collect())
            }
        };
        bytes.splice(place, new);
    }
    bytes
}

fn stream(columns: &str) -> Arc<Stream> {
    match statement::parse(&format!("CREATE STREAM fuzzed ({columns})")).unwrap() {
        Statement::Define(Definition::CreateStream { name, columns, options, .. }) => {
            Arc::new(Stream::new(StreamId(1), name, columns, *options))
        }
        other => panic!("{other:?}"),
    }
}

fn decoder(columns: &str) -> Decoder {
    Decoder::new(stream(columns)).unwrap()
}

/// Any failure must be blamed on the input.
#[track_caller]
fn decode(decoder: &Decoder, format: Format, body: &[u8], on_error: OnError) -> Result<Decoded, Error> {
    let decoded = decoder.decode(format, Bytes::copy_from_slice(body), on_error);
    if let Err(error) = &decoded {
        assert!(matches!(error.kind, ErrorKind::Invalid | ErrorKind::TooLarge), "{error:?}");
    }
    decoded
}
