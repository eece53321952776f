//! The client commands. Each speaks the public HTTP API and nothing else.

pub mod apply;
pub mod batch;
pub mod follow;
pub mod http;
pub mod ingest;
mod input;
pub mod load;
pub mod output;
mod splitter;
pub mod sql;
pub mod status;
pub mod verify;

pub use output::is_closed_output;
