//! A function written in SQL: one expression, which takes the place of each call.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

/// Its types and its body are the user's own text.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Function {
    /// A new one whenever it, or a function that it calls, is replaced.
    pub id: u64,
    pub name: String,
    /// Each one's name and type. One with no name is called `$1`, `$2`…
    pub parameters: Vec<(String, String)>,
    pub returns: String,
    pub body: String,
    /// Whether any NULL among its arguments makes it NULL.
    pub is_strict: bool,
    /// The functions in SQL that its body names.
    pub calls: BTreeSet<String>,
}
