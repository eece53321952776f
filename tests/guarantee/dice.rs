//! Random values from small domains, so that ties, repeats and exact window bounds are common.

use std::ops::Range;

use rand::prelude::*;
use serde_json::Value;

use crate::harness::at;

pub struct Dice {
    rng: StdRng,
    /// The newest event time, in steps of five minutes.
    clock: i64,
}

impl Dice {
    pub fn new(seed: u64) -> Self {
        // Starting at 21:00 makes histories cross midnight, and so a partition of the master dataset.
        Self { rng: StdRng::seed_from_u64(seed), clock: 21 * 12 }
    }

    pub fn chance(&mut self, probability: f64) -> bool {
        self.rng.random_bool(probability)
    }

    pub fn number(&mut self, range: Range<i64>) -> i64 {
        self.rng.random_range(range)
    }

    pub fn index(&mut self, length: usize) -> usize {
        self.rng.random_range(0..length)
    }

    pub fn pick<'a, T>(&mut self, choices: &'a [T]) -> &'a T {
        &choices[self.index(choices.len())]
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        items.shuffle(&mut self.rng);
    }

    /// Mostly the present, often a little late, and now and then days late.
    pub fn time(&mut self) -> String {
        self.clock += i64::from(self.chance(0.4));
        let lateness = match self.number(0..20) {
            0 => self.number(200..900),
            1..=7 => self.number(1..60),
            _ => 0,
        };
        at((self.clock - lateness) * 5)
    }

    /// A number that tends to rise through a history, so that it never stops beating earlier ones.
    pub fn rising(&mut self) -> i64 {
        self.clock / 8 - self.number(0..4)
    }

    pub fn key(&mut self) -> &'static str {
        const KEYS: [&str; 7] = ["", "a", "ab", "b", "é", "a key too long to be inlined", "z"];
        // One busy key makes long sessions and many join matches; the others stay sparse.
        if self.chance(0.25) { "a" } else { KEYS[self.index(KEYS.len())] }
    }

    /// A value of `DECIMAL(12, 2)`.
    pub fn price(&mut self) -> String {
        format!("{}.{:02}", self.number(-20..300), self.number(1..100))
    }

    /// A value, or sometimes NULL.
    pub fn nullable<T: Into<Value>>(&mut self, value: impl FnOnce(&mut Self) -> T) -> Value {
        if self.chance(0.15) { Value::Null } else { value(self).into() }
    }
}
