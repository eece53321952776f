//! A URL or a key that a definition holds, and that no listing, log or error may show.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// The value itself, or `env:NAME`.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Secret(String);

impl Secret {
    pub fn new(written: String) -> Self {
        Self(written)
    }

    /// As the definition has it.
    pub fn written(&self) -> &str {
        &self.0
    }

    /// A variable is looked up in the process that asks.
    pub fn reveal(&self) -> Result<String> {
        let Some(name) = self.0.strip_prefix("env:") else { return Ok(self.0.clone()) };
        std::env::var(name).map_err(|_| {
            Error::invalid(format!("the server has no environment variable {name}: set it, and restart"))
        })
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret")
    }
}
