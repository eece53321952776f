//! Reaching the servers that sources and sinks name. No error from here has a URL in it.

mod database;
mod table;

use std::time::Duration;

pub(crate) use database::{Database, failure};
use dovetail_shared_logic::catalog::{Secret, Target};
use dovetail_shared_logic::{Error, Result};
pub(crate) use table::Table;

/// How long another server gets to accept a connection, and to answer a small request.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(30);

/// Fails for settings that could never work. The target need not be up.
pub(crate) fn check(target: &Target) -> Result<()> {
    match target {
        Target::Webhook { url, secret } => {
            webhook(url).and(secret.as_ref().map(Secret::reveal).transpose()).map(drop)
        }
        Target::Postgres { url, .. } => Database::new(url).map(drop),
        Target::Redis { url, .. } => redis(url).map(drop),
    }
}

pub(crate) fn webhook(url: &Secret) -> Result<reqwest::Url> {
    let url = reqwest::Url::parse(&url.reveal()?).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| Error::invalid("the option webhook is a URL that starts with http:// or https://"))
}

#[cfg(feature = "redis")]
pub(crate) fn redis(url: &Secret) -> Result<redis::Client> {
    redis::Client::open(url.reveal()?)
        .map_err(|_| Error::invalid("the option redis is a URL such as redis://host:6379/0"))
}

#[cfg(not(feature = "redis"))]
pub(crate) fn redis(_: &Secret) -> Result<std::convert::Infallible> {
    Err(Error::invalid("this build has no Redis: turn on the Cargo feature `redis` of dovetail-lambda"))
}

/// An error with its causes.
pub(crate) fn explained(error: &(dyn std::error::Error + 'static)) -> String {
    itertools::join(std::iter::successors(Some(error), |error| error.source()), ": ")
}
