//! The id of a job, which both its record and the manifest hold.

use std::fmt;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// The text of a version 7 UUID, so that ids sort by age.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct JobId(pub String);

impl JobId {
    pub fn fresh() -> Self {
        Self(Uuid::now_v7().to_string())
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
