//! Keeping freed memory from counting against `--memory-limit`.
//!
//! The allocator holds on to freed pages for a second, since reusing one is far cheaper than asking for a new one. Work that
//! spills frees hundreds of megabytes in that time. So near the limit, freed pages go back to the system at once.

use std::time::Duration;
use std::{io, thread};

use dovetail_serving_layer::resident_bytes;

/// How fast a process can fill memory, which tells how long it needs no watching.
const BYTES_A_SECOND: f64 = 2e9;
const PAUSES: [Duration; 2] = [Duration::from_millis(10), Duration::from_secs(1)];

/// Watches for as long as the process runs.
pub fn watch(limit: u64) -> io::Result<()> {
    let watching = move || {
        while let Some(resident) = resident_bytes() {
            let room = (limit / 4 * 3).saturating_sub(resident);
            if room == 0 {
                // SAFETY: it frees only what no allocation holds, and any thread may call it.
                unsafe { libmimalloc_sys::mi_collect(true) };
            }
            thread::sleep(Duration::from_secs_f64(room as f64 / BYTES_A_SECOND).clamp(PAUSES[0], PAUSES[1]));
        }
    };
    thread::Builder::new().name("memory".into()).spawn(watching).map(drop)
}
