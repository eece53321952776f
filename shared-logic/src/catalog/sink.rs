//! A sink: somewhere outside that is told of a view's changes.

use serde::{Deserialize, Serialize};

use super::Secret;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sink {
    /// It stays when the view is replaced or renamed.
    pub id: u64,
    pub name: String,
    pub target: Target,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Target {
    Webhook { url: Secret, secret: Option<Secret> },
    Postgres { url: Secret, table: String },
    Redis { url: Secret, prefix: String },
}

impl Target {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Webhook { .. } => "webhook",
            Self::Postgres { .. } => "postgres",
            Self::Redis { .. } => "redis",
        }
    }

    /// Whether it holds the view's rows by key.
    pub fn is_mirror(&self) -> bool {
        !matches!(self, Self::Webhook { .. })
    }
}
