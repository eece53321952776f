//! Waiting for a condition, and keeping work going in the background.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

/// Long enough for a debug binary on a busy machine. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Returns as soon as `condition` holds.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    let mut pause = Duration::from_millis(5);
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(100));
    }
}

/// Repeats each task on its own thread, at least once, until `body` ends. A task's panic fails the test.
pub fn repeating<T>(tasks: &[&(dyn Fn() + Sync)], body: impl FnOnce() -> T) -> T {
    struct SetOnDrop<'a>(&'a AtomicBool);
    impl Drop for SetOnDrop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::SeqCst);
        }
    }

    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        let _done = SetOnDrop(&done);
        for task in tasks {
            scope.spawn(|| {
                task();
                while !done.load(Ordering::SeqCst) {
                    task();
                }
            });
        }
        body()
    })
}
