//! What one request may ask, and what all requests together may hold.
//!
//! Nothing queues for an [`Allowance`]: a request that finds it spent is refused, so that overload cannot
//! make the server grow. Taking a share costs one atomic update.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use dovetail_formats::EventLimits;
use dovetail_shared_logic::statement::limits::{MAX_BYTES, MAX_NESTING, SqlLimits};
use dovetail_shared_logic::{Error, ErrorKind, Result};

/// `docs/reliability.md` has each one's flag and default.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// One request of events, after decompression.
    pub request_bytes: usize,
    pub event: EventLimits,
    pub sql: SqlLimits,
    /// One JSON result. Streamed results have no limit.
    pub result_rows: usize,
    pub result_bytes: usize,
    pub queries: usize,
    pub feeds: usize,
    /// For HTTP, and as many for Postgres.
    pub connections: usize,
    /// The events of all requests that are not yet in the log.
    pub ingest_memory: usize,
    /// All JSON requests and results in flight.
    pub json_memory: usize,
    /// The events that the speed layer may be behind.
    pub backlog: u64,
    /// How long a client may be silent when it is its turn to speak.
    pub idle_timeout: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            request_bytes: 256 << 20,
            event: EventLimits::HIGHEST,
            sql: SqlLimits { bytes: 1 << 20, nesting: MAX_NESTING },
            result_rows: 1_000_000,
            result_bytes: 256 << 20,
            queries: 256,
            feeds: 1024,
            connections: 4096,
            ingest_memory: 1 << 30,
            json_memory: 1 << 30,
            backlog: 4_000_000,
            idle_timeout: Duration::from_mins(5),
        }
    }
}

impl Limits {
    /// The events of a request are one record of the log.
    pub const LARGEST_REQUEST: usize = 1 << 30;

    /// Refuses limits above what the log, the decoders and the planner are built for.
    pub fn check(&self) -> Result<()> {
        let ceilings = [
            ("request_bytes", self.request_bytes, Self::LARGEST_REQUEST),
            ("event.bytes", self.event.bytes, EventLimits::HIGHEST.bytes),
            ("event.nesting", self.event.nesting, EventLimits::HIGHEST.nesting),
            ("sql.bytes", self.sql.bytes, MAX_BYTES),
            ("sql.nesting", self.sql.nesting, MAX_NESTING),
        ];
        match ceilings.into_iter().find(|(_, limit, highest)| limit > highest) {
            Some((name, _, highest)) => {
                Err(Error::invalid(format!("the limit {name} is at most {highest}; lower it")))
            }
            None => Ok(()),
        }
    }
}

pub(crate) struct Allowances {
    pub(crate) queries: Arc<Allowance>,
    pub(crate) feeds: Arc<Allowance>,
    pub(crate) http_connections: Arc<Allowance>,
    pub(crate) postgres_connections: Arc<Allowance>,
    pub(crate) ingest_memory: Arc<Allowance>,
    pub(crate) json_memory: Arc<Allowance>,
}

impl Allowances {
    pub(crate) fn new(limits: &Limits) -> Self {
        let connections = |name, what| Allowance::new(name, what, "--max-connections", limits.connections);
        Self {
            queries: Allowance::new("queries", "running queries", "--max-queries", limits.queries),
            feeds: Allowance::new("feeds", "open feeds", "--max-feeds", limits.feeds),
            http_connections: connections("http_connections", "HTTP connections"),
            postgres_connections: connections("postgres_connections", "Postgres connections"),
            ingest_memory: Allowance::new(
                "ingest_memory",
                "bytes of events in flight",
                "--max-ingest-memory",
                limits.ingest_memory,
            ),
            json_memory: Allowance::new(
                "json_memory",
                "bytes of JSON in flight",
                "--max-json-memory",
                limits.json_memory,
            ),
        }
    }

    pub(crate) fn all(&self) -> [&Allowance; 6] {
        let Self { queries, feeds, http_connections, postgres_connections, ingest_memory, json_memory } =
            self;
        [queries, feeds, http_connections, postgres_connections, ingest_memory, json_memory]
    }
}

/// An amount that requests share.
pub(crate) struct Allowance {
    /// Its label in the metrics.
    pub(crate) name: &'static str,
    what: &'static str,
    flag: &'static str,
    pub(crate) size: usize,
    used: AtomicUsize,
    refusals: AtomicU64,
}

impl Allowance {
    pub(crate) fn new(name: &'static str, what: &'static str, flag: &'static str, size: usize) -> Arc<Self> {
        Arc::new(Self { name, what, flag, size, used: AtomicUsize::new(0), refusals: AtomicU64::new(0) })
    }

    pub(crate) fn empty_share(self: &Arc<Self>) -> Share {
        Share { of: self.clone(), amount: 0 }
    }

    pub(crate) fn take(self: &Arc<Self>, amount: usize) -> Result<Share> {
        let mut share = self.empty_share();
        share.grow_to(amount)?;
        Ok(share)
    }

    pub(crate) fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub(crate) fn refusals(&self) -> u64 {
        self.refusals.load(Relaxed)
    }
}

/// A part of an allowance, which goes back when it is dropped.
pub(crate) struct Share {
    of: Arc<Allowance>,
    amount: usize,
}

impl Share {
    /// The only share may outgrow its allowance, or its request would be told to try again for ever.
    pub(crate) fn grow_to(&mut self, amount: usize) -> Result<()> {
        let Allowance { what, flag, size, used, refusals, .. } = &*self.of;
        let more = amount.saturating_sub(self.amount);
        let grown = |used: usize| (used + more <= *size || used == self.amount).then_some(used + more);
        if more > 0 && used.try_update(Relaxed, Relaxed, grown).is_err() {
            refusals.fetch_add(1, Relaxed);
            let message = format!("the server is at its limit of {size} {what} ({flag}); try again");
            return Err(Error::new(ErrorKind::Busy, message));
        }
        self.amount += more;
        Ok(())
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.of.used.fetch_sub(self.amount, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_stay_within_the_allowance_unless_there_is_only_one() {
        let allowance = Allowance::new("bytes", "bytes", "--max-bytes", 10);
        let (mut first, second) = (allowance.take(6).unwrap(), allowance.take(4).unwrap());
        assert_eq!(first.grow_to(7).unwrap_err().kind, ErrorKind::Busy);
        drop(second);
        first.grow_to(25).unwrap();
        assert!(allowance.take(1).is_err());
        drop(first);
        assert_eq!((allowance.used(), allowance.refusals()), (0, 2));
    }
}
