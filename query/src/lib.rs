//! The query engine, and storage as its tables: the events between two positions, and the merged
//! state of views.
//!
//! [`Engine`] runs queries over them. [`events`] and [`update`] are what the batch and speed layers share:
//! one reader of events, wherever they are stored, and one way of adding them to views.

mod as_of;
mod bind;
mod bounds;
pub mod changes;
pub mod compare;
mod cuts;
mod describe;
mod engine;
mod event_table;
pub mod events;
mod indexes;
mod key_filter;
mod pacing;
mod part_read;
mod part_table;
mod picked;
mod pieces;
mod prepared;
mod priority;
mod read_ahead;
mod rebuild;
mod routing;
mod scan;
mod tenant;
pub mod update;

pub use as_of::AsOf;
pub use bind::SystemRows;
pub use compare::Comparison;
pub use describe::Description;
pub use engine::{Answer, Engine, Layer, Request};
pub use pacing::paced;
pub use priority::Priority;
pub use tenant::{Tenant, discreet};
