//! Threads that give way to ingest and queries.
//!
//! A thread passes its priority on to those that it starts, and cannot take it back. So work of low priority never
//! runs in a shared pool.

use dovetail_shared_logic::statement::limits::STACK_BYTES;
use dovetail_shared_logic::{Error, Result};
use rayon::{ThreadPool, ThreadPoolBuilder};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    Normal,
    /// Where others want the core, such a thread gets about a tenth of their share. Only Linux has it.
    Low,
}

impl Priority {
    pub fn low_unless(is_urgent: bool) -> Self {
        if is_urgent { Self::Normal } else { Self::Low }
    }

    /// A new pool of `threads`, or of one for each core.
    pub fn pool(self, name: &'static str, threads: Option<usize>) -> Result<ThreadPool> {
        let pool = ThreadPoolBuilder::new().num_threads(threads.unwrap_or(0)).stack_size(STACK_BYTES);
        let pool = pool.thread_name(move |_| name.into()).start_handler(move |_| self.assume());
        pool.build().map_err(|error| Error::unavailable(error.to_string()))
    }

    /// Gives the calling thread this priority, for the rest of its life.
    pub fn assume(self) {
        // Elsewhere `nice` acts on the whole process.
        if self == Self::Low && cfg!(target_os = "linux") {
            // SAFETY: the call takes a number, and touches no memory. If it fails, the thread keeps its priority.
            unsafe { libc::nice(10) };
        }
    }
}
