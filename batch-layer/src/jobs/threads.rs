//! The threads of one job.

use dovetail_query::Priority;
use dovetail_shared_logic::Result;
use dovetail_shared_logic::statement::limits::STACK_BYTES;
use dovetail_storage::jobs::{Task, Trigger};
use tokio::runtime::{Builder, Handle};

/// Runs `work` in a pool of its own, beside a runtime of its own for plans. `count` is the threads of each, or
/// `None` for one on each core.
pub(super) fn run<T: Send>(
    task: &Task,
    count: Option<usize>,
    work: impl FnOnce(&Handle) -> Result<T> + Send,
) -> Result<T> {
    // The speed layer waits for these runs: its deltas are growing, or a view has no answer.
    let is_urgent =
        matches!(task, Task::Run(run) if matches!(run.trigger, Trigger::Budget | Trigger::Repair));
    let priority = Priority::low_unless(is_urgent);
    let pool = priority.pool("batch", count)?;
    let runtime = Builder::new_multi_thread()
        .worker_threads(pool.current_num_threads())
        .thread_name("batch-plan")
        .thread_stack_size(STACK_BYTES)
        .on_thread_start(move || priority.assume())
        .enable_all()
        .build()?;
    let outcome = pool.install(|| work(runtime.handle()));
    runtime.shutdown_background();
    outcome
}
