//! Query results as bytes: one JSON document for small answers, and streamed formats for any size.

mod cells;
mod export;
mod json;

pub(crate) use cells::{Cells, Text};
pub(crate) use export::{Export, ExportFormat};
pub(crate) use json::{Answer, Rows, document};
