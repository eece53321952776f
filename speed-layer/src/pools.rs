//! Threads for the parallel parts of a job. In a pool that all jobs shared, a quick one would queue behind a slow
//! one. Rayon's global pool is the host program's besides, and its stacks may be too small.

use dovetail_query::Priority;

/// Runs `work` in a new pool, or here if there are no threads to be had.
pub fn apart<T: Send>(
    name: &'static str,
    priority: Priority,
    threads: Option<usize>,
    work: impl FnOnce() -> T + Send,
) -> T {
    match priority.pool(name, threads) {
        Ok(pool) => pool.install(work),
        Err(_) => work(),
    }
}
