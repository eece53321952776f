//! Keeping freed memory from counting against `--memory-limit`.
//!
//! The allocator holds on to freed pages for ten seconds, since reusing one is far cheaper than asking for a new one. A virtual
//! machine may also stall, disk and all, while it hands them on to its host. But batch work frees hundreds of megabytes in
//! that time. So the more of the limit is in use, the sooner freed pages go back to the system:
//!
//! ```text
//! resident    0 ─────────────── 2/5 ─────────────────────────── 3/4 ───────── limit
//!             after ten seconds  when it has grown by 1/32       at once
//! ```

use std::ffi::c_long;
use std::time::Duration;
use std::{io, thread};

use dovetail_serving_layer::resident_bytes;

/// How fast a process can fill memory, which tells how long it needs no watching.
const BYTES_A_SECOND: f64 = 2e9;
const PAUSES: [Duration; 2] = [Duration::from_millis(10), Duration::from_secs(1)];
/// `mi_option_purge_delay`, for which the bindings have no name, and its value.
const PURGE_DELAY: libmimalloc_sys::mi_option_t = 15;
const HELD_MILLISECONDS: c_long = 10_000;

/// Call it before other threads start.
pub fn hold_freed_pages() {
    // SAFETY: it stores a number, which no other thread reads yet. `MIMALLOC_PURGE_DELAY` outranks it.
    unsafe { libmimalloc_sys::mi_option_set_default(PURGE_DELAY, HELD_MILLISECONDS) };
}

/// Watches for as long as the process runs.
pub fn watch(limit: u64) -> io::Result<()> {
    let watching = move || {
        // The least since freed pages last went back.
        let mut floor = 0;
        while let Some(resident) = resident_bytes() {
            floor = resident.min(floor);
            let room = (floor + limit / 32).clamp(limit / 5 * 2, limit / 4 * 3).saturating_sub(resident);
            // SAFETY: it frees only what no allocation holds, and any thread may call it. Without force it frees the
            // pages whose time is over, which an idle process would otherwise keep.
            unsafe { libmimalloc_sys::mi_collect(room == 0) };
            if room == 0 {
                floor = resident_bytes().unwrap_or(resident);
            }
            thread::sleep(Duration::from_secs_f64(room as f64 / BYTES_A_SECOND).clamp(PAUSES[0], PAUSES[1]));
        }
    };
    thread::Builder::new().name("memory".into()).spawn(watching).map(drop)
}

#[cfg(test)]
mod tests {
    /// No other option of mimalloc has this default.
    #[test]
    fn the_number_of_the_purge_delay_still_names_it() {
        // SAFETY: it reads a number, which no test sets.
        assert_eq!(unsafe { libmimalloc_sys::mi_option_get(super::PURGE_DELAY) }, 1000);
    }
}
