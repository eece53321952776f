//! What Dovetail adds to DataFusion's logical plans.
//!
//! A plan is not bound to data: its leaves are [`Source`]s, which name what to read. The view compiler turns such a
//! plan into state. A query [`expand`]s it into nodes that DataFusion knows, and binds it to a snapshot.

mod as_of;
mod barrier;
mod fence;
mod plain;
mod source;

pub(crate) use as_of::AsOfJoin;
pub(crate) use barrier::Barrier;
pub(crate) use plain::{SessionWindow, fixed_length};
pub use plain::{expand, scan};
pub use source::{Source, Table};
