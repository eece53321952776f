//! What SQL means: Postgres's answer or a clear refusal, never another answer.
//!
//! DataFusion runs the plans, but it does not read the SQL. [`query`] resolves names and types by Postgres's
//! rules, and the other files give each operator, cast and function its Postgres behaviour. With `amount` a
//! `DECIMAL(12, 2)`:
//!
//! ```text
//! SELECT round(amount * 0.19, 2) FROM s WHERE v <> 0 AND 100 / v > 1
//!
//! Projection: round(multiply(s.amount, 0.19), 2)      0.19 is a decimal, and a half goes away from zero
//!   Filter: s.v != 0 AND divide(100, s.v) > 1         `guards` runs the division only where v != 0
//!     TableScan: s
//! ```
//!
//! Queries, views, routing, computed columns and `DELETE` all get their plans here, so they cannot disagree.

mod aggregates;
mod arrays;
mod builtin;
mod calls;
mod casts;
pub mod functions;
mod guards;
mod json;
mod kernel;
mod logic;
mod numbers;
mod operators;
mod output;
pub(crate) mod query;
pub(crate) mod rules;
mod text;
mod time;
mod type_names;
mod types;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

pub use arrays::read_items;
use arrow::datatypes::DataType;
pub(crate) use casts::cast;
pub use guards::cannot_fail;
pub(crate) use guards::{guard, guarded};
pub use kernel::compile;
pub(crate) use kernel::fold;
pub(crate) use logic::{canonical_float, tidy};
pub(crate) use numbers::Decimal;
pub use numbers::{float_text, number_value};
pub use output::{Audience, Output, Presenter, equals, is_json};
pub use query::{Filterable, Parameters, Resolved, Served};
pub use time::{Zone, date_text, instant_text, interval_text, read_value, wall_clock_text};
pub use type_names::{column_type, type_name};
pub use types::is_unconstrained;
pub(crate) use types::{Type, Typed};

/// What the expressions of one statement share.
pub(crate) struct Context {
    /// Where a wall-clock time meets an instant, this zone decides.
    pub zone: Zone,
    /// The zone of text that names none. A computed column has its stream's.
    pub zone_of_text: Zone,
    /// The value of `now()`, in microseconds.
    pub now: i64,
    /// The first function met whose value depends on when it is computed.
    pub unstable: RefCell<Option<String>>,
    /// For each parameter without a value, the type that its place calls for.
    pub parameters: RefCell<BTreeMap<usize, DataType>>,
    /// How many more nodes may be made by repeating an expression, as `coalesce` and `BETWEEN` do.
    room: Cell<usize>,
}

impl Context {
    const MAX_REPEATED_NODES: usize = 200_000;

    pub fn new(zone: Zone) -> Self {
        Self {
            zone,
            zone_of_text: zone,
            now: chrono::Utc::now().timestamp_micros(),
            unstable: RefCell::default(),
            parameters: RefCell::default(),
            room: Cell::new(Self::MAX_REPEATED_NODES),
        }
    }

    /// In UTC, but for text that names no zone.
    pub fn reading_text_in(zone_of_text: Zone) -> Self {
        Self { zone_of_text, ..Self::new(Zone::UTC) }
    }

    /// For a view that a query names, which means the same in every session.
    fn in_utc<T>(&self, resolve: impl FnOnce(&Self) -> T) -> T {
        let inner = Self { now: self.now, room: self.room.clone(), ..Self::new(Zone::UTC) };
        let resolved = resolve(&inner);
        self.room.set(inner.room.get());
        if let Some(function) = inner.unstable.take() {
            self.note_unstable(&function);
        }
        resolved
    }

    fn note_unstable(&self, function: &str) {
        self.unstable.borrow_mut().get_or_insert_with(|| function.into());
    }

    /// A second copy of a value. Copies of copies would grow exponentially, so there is a limit on them.
    fn repeat(&self, value: &Typed) -> crate::Result<Typed> {
        self.spend(count_nodes(&value.expr) - 1)?;
        Ok(value.clone())
    }

    fn spend(&self, nodes: usize) -> crate::Result<()> {
        let left = self.room.get().checked_sub(nodes).ok_or_else(|| {
            let message = "the SQL nests too many subqueries, or calls such as coalesce and nullif, inside one \
                another: move the inner ones into a WITH query or a view";
            crate::Error::new(crate::ErrorKind::TooLarge, message)
        })?;
        self.room.set(left);
        Ok(())
    }
}

pub(crate) fn count_nodes(tree: &impl datafusion::common::tree_node::TreeNode) -> usize {
    let mut nodes = 0;
    let _ = tree.apply(|_| {
        nodes += 1;
        Ok(datafusion::common::tree_node::TreeNodeRecursion::Continue)
    });
    nodes
}

/// Returns early with an error that blames the SQL or its data.
macro_rules! refuse {
    ($($message:tt)*) => { return Err($crate::Error::invalid(format!($($message)*))) };
}
use refuse;

/// A value for a message: in quotes, and cut short.
fn shown(text: &str) -> String {
    let start: String = text.chars().take(60).collect();
    format!("'{start}{}'", if start.len() < text.len() { "…" } else { "" })
}

/// The name of the function by which Arrow converts a value.
pub(crate) const CONVERT: &str = "convert";
