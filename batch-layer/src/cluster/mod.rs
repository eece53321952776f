//! Ballista as the batch engine.
//!
//! A computation becomes *tasks*: first scans, each of a share of the master files, and then one finish for
//! each view, or for a large one `rounds` of tasks by key range. Executors run them with the code in [`crate::compute`], and write runs to the store under the
//! job's writer. Only the job commits, so an executor can fail at any point and leave nothing but garbage.
//!
//! ```text
//! job ── order ──► store ◄── runs, pulse ── executor
//!  └─── ticket ──► scheduler ── ticket ───────┘        (the reply goes back this way)
//! ```
//!
//! Each task is a Ballista job of its own, so that it is counted, retried and withdrawn alone. Its plan holds
//! only a ticket, which names its order: no data, and no keys.

#[cfg(feature = "ballista")]
mod dispatch;
#[cfg(feature = "ballista")]
mod executor;
#[cfg(feature = "ballista")]
mod plan;
#[cfg(feature = "ballista")]
mod replies;
#[cfg(feature = "ballista")]
mod rounds;
#[cfg(feature = "ballista")]
mod runner;
#[cfg(feature = "ballista")]
mod scheduler;
#[cfg(feature = "ballista")]
mod split;
#[cfg(feature = "ballista")]
mod steps;
#[cfg(feature = "ballista")]
mod task;

use std::time::Duration;

use dovetail_shared_logic::{Error, Result};
#[cfg(feature = "ballista")]
pub use executor::{ExecutorOptions, execute};
#[cfg(feature = "ballista")]
pub use scheduler::schedule;
#[cfg(feature = "ballista")]
pub(crate) use split::compute;

/// How the batch layer uses a cluster.
#[derive(Clone)]
pub struct Cluster {
    pub scheduler: SchedulerUrl,
    /// Executors serve any namespace of their store.
    pub namespace: String,
    /// The most tasks into which a scan, a merge or an operator is split.
    pub most_tasks: usize,
    /// About how many entries one task merges, or takes through an operator.
    pub task_rows: u64,
    /// A job fails when none of its tasks has run for this long.
    pub timeout: Duration,
}

impl Cluster {
    /// Fails in a build that has no Ballista.
    pub fn check_built_in() -> Result<()> {
        if cfg!(feature = "ballista") {
            return Ok(());
        }
        Err(Error::invalid(
            "this build has no Ballista: turn on the Cargo feature `ballista` of dovetail-lambda",
        ))
    }
}

/// `df://HOST:PORT`, as Ballista's own clients write it, or `http://HOST:PORT`, or `HOST:PORT`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SchedulerUrl {
    host: String,
    port: u16,
}

impl std::str::FromStr for SchedulerUrl {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let address =
            ["df://", "http://"].iter().find_map(|scheme| text.strip_prefix(scheme)).unwrap_or(text);
        let parse = || {
            let (host, port) = address.trim_end_matches('/').rsplit_once(':')?;
            let allowed = |c: char| c.is_ascii_alphanumeric() || ".-_[]:".contains(c);
            let is_host = !host.is_empty() && host.chars().all(allowed);
            Some(Self { host: is_host.then(|| host.to_owned())?, port: port.parse().ok()? })
        };
        parse().ok_or_else(|| Error::invalid("give the scheduler's address as http://HOST:PORT"))
    }
}

impl std::fmt::Display for SchedulerUrl {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "http://{}:{}", self.host, self.port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scheduler_is_named_by_host_and_port() {
        for text in ["df://a.b:7", "http://a.b:7/", "a.b:7"] {
            assert_eq!(text.parse::<SchedulerUrl>().unwrap().to_string(), "http://a.b:7");
        }
        assert_eq!("[::1]:7".parse::<SchedulerUrl>().unwrap().host, "[::1]");
        for text in ["a.b", ":7", "https://a.b:7", "http://user@a.b:7", "a.b:70000"] {
            assert!(text.parse::<SchedulerUrl>().is_err(), "{text}");
        }
    }
}
