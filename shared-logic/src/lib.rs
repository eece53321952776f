//! The logic that every layer of Dovetail shares: schemas, the meaning of SQL, view compilation and
//! state merging. Nothing here does I/O.

pub mod catalog;
pub mod change;
mod error;
pub mod meaning;
mod operators;
pub mod plan;
mod position;
pub mod sql;
pub mod state;
pub mod statement;
pub mod view;
pub mod words;

pub use error::{Error, ErrorKind, Place, Result};
pub use meaning::functions::Functions;
pub use position::{Partition, Position};
pub use sql::Environment;
