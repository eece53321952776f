//! Rows as bytes: a JSON list for small results, and streamed formats for any size.

mod cells;
mod export;
mod list;

pub(crate) use cells::Exceptions;
pub use cells::{Cells, Text, write_value};
pub use export::{Export, ExportFormat};
pub use list::{Rows, objects};
