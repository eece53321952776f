//! A reader with a signed token: its claims, its share of the queries' memory, and what its errors may say.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use datafusion::error::{DataFusionError, Result};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation};
use dovetail_shared_logic::catalog::Claims;
use dovetail_shared_logic::{Error, ErrorKind};

#[derive(Clone)]
pub struct Tenant {
    pub claims: Arc<Claims>,
    /// The bytes that all its queries hold.
    pub memory: Arc<AtomicUsize>,
}

/// An error that came from rows may quote one that the tenant may not see: a view's own expressions meet them all.
pub fn discreet(error: Error) -> Error {
    match error.kind {
        ErrorKind::Invalid
        | ErrorKind::Conflict
        | ErrorKind::Damaged
        | ErrorKind::Internal
        | ErrorKind::Unavailable => {
            let message = "the rows could not be computed, and a signed token is not told why: check the query's casts and \
                           divisions, or run it with the read token";
            Error::new(error.kind, message)
        }
        _ => error,
    }
}

/// All queries' pool, of which one tenant may hold only `limit`.
#[derive(Debug)]
pub(crate) struct Capped {
    pub pool: Arc<dyn MemoryPool>,
    pub held: Arc<AtomicUsize>,
    pub limit: usize,
}

impl fmt::Display for Capped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl MemoryPool for Capped {
    fn name(&self) -> &str {
        "a tenant's share"
    }

    fn register(&self, consumer: &MemoryConsumer) {
        self.pool.register(consumer);
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.pool.unregister(consumer);
    }

    fn grow(&self, reservation: &MemoryReservation, bytes: usize) {
        self.held.fetch_add(bytes, Relaxed);
        self.pool.grow(reservation, bytes);
    }

    fn shrink(&self, reservation: &MemoryReservation, bytes: usize) {
        self.held.fetch_sub(bytes, Relaxed);
        self.pool.shrink(reservation, bytes);
    }

    fn try_grow(&self, reservation: &MemoryReservation, bytes: usize) -> Result<()> {
        let grown = self
            .held
            .try_update(Relaxed, Relaxed, |held| Some(held + bytes).filter(|&held| held <= self.limit));
        grown.map_err(|_| {
            DataFusionError::ResourcesExhausted("a tenant's queries hold a quarter of it at most".into())
        })?;
        self.pool.try_grow(reservation, bytes).inspect_err(|_| _ = self.held.fetch_sub(bytes, Relaxed))
    }

    fn reserved(&self) -> usize {
        self.held.load(Relaxed)
    }

    fn memory_limit(&self) -> MemoryLimit {
        MemoryLimit::Finite(self.limit)
    }
}
