//! From SQL to plans that are ready to run: the planner, and the environment that optimizes what it makes.
//!
//! ```text
//! SELECT country, n FROM by_country WHERE n > 5
//!
//! Planner::query           Projection ◄ Filter ◄ the view's finish ◄ a Source for each part of its state
//! (the query crate)        binds each Source to a snapshot
//! Environment::optimize    pushes the filter down, and guards what may fail
//! ```

mod chain;
mod environment;
mod expression;
mod packed;
mod planner;
mod shape;

pub use chain::is_chain;
pub use environment::Environment;
pub(crate) use expression::require_stable;
pub use expression::{Condition, row_expression};
pub(crate) use planner::Definition;
pub use planner::Planner;
pub use shape::Shape;
