//! The logic that every layer of Dovetail shares: schemas, the meaning of SQL, view compilation and
//! state merging. Nothing here does I/O.

pub mod catalog;
mod environment;
mod error;
pub mod functions;
pub mod meaning;
mod operators;
mod position;
pub mod sql;
pub mod state;
pub mod statement;
pub mod view;

pub use environment::Environment;
pub use error::{Error, ErrorKind, Place, Result};
pub use functions::Functions;
pub use position::{Partition, Position};
