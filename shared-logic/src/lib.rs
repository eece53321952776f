//! The logic that every layer of Dovetail shares: schemas, event decoding, view compilation and state
//! merging. Nothing here does I/O.

pub mod catalog;
mod error;
mod position;

pub use error::{Error, ErrorKind, Result};
pub use position::{Partition, Position};
