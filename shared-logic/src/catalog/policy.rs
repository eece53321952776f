//! Row policies: what a signed token sees of a stream, a table or a view.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Catalog;
use crate::{Error, ErrorKind};

/// Those of a signed token, as text.
pub type Claims = BTreeMap<String, String>;

/// A row is seen if it meets any policy of its stream or view.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    pub name: String,
    /// The user's own text.
    pub condition: String,
    /// The claims that it names.
    pub claims: BTreeSet<String>,
}

impl Policy {
    /// The same for what is closed and for what does not exist, so that names stay private too.
    pub fn refusal(name: &str) -> Error {
        Error::new(
            ErrorKind::Forbidden,
            format!("this token reads only what has a policy, and {name:?} has none"),
        )
    }
}

impl Catalog {
    /// Those of the stream or the view of this name.
    pub fn policies_on(&self, name: &str) -> &[Policy] {
        let of_stream = self.streams.get(name).map(|stream| &stream.policies);
        of_stream.or_else(|| Some(&self.views.get(name)?.policies)).map_or(&[], Vec::as_slice)
    }

    /// Each policy, after the name of what it is on.
    pub fn policies(&self) -> impl Iterator<Item = (&str, &Policy)> {
        let of_streams = self.streams.iter().map(|(name, stream)| (name, &stream.policies));
        let all = of_streams.chain(self.views.iter().map(|(name, view)| (name, &view.policies)));
        all.flat_map(|(name, policies)| policies.iter().map(move |policy| (name.as_str(), policy)))
    }

    /// Whether the policies on `name` are as they were `before`, with the functions that they may call.
    pub fn has_same_policies(&self, before: &Self, name: &str) -> bool {
        let is_kept =
            |(name, function): (&String, _)| self.functions.get(name).is_none_or(|now| now == function);
        self.policies_on(name) == before.policies_on(name)
            && (self.functions.ptr_eq(&before.functions) || before.functions.iter().all(is_kept))
    }
}
