//! The threads of a process. Their stacks have room for the deepest statement that is admitted.

use std::io;

use dovetail_shared_logic::statement::limits::STACK_BYTES;
use tokio::runtime::{Builder, Runtime};

pub struct Runtimes {
    /// For the layers, and for connections.
    pub main: Runtime,
    /// For queries, so that none can stall the others.
    pub queries: Runtime,
}

impl Runtimes {
    pub fn new() -> io::Result<Self> {
        let runtime = |name| {
            Builder::new_multi_thread().thread_name(name).thread_stack_size(STACK_BYTES).enable_all().build()
        };
        Ok(Self { main: runtime("main")?, queries: runtime("query")? })
    }
}
