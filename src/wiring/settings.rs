//! All that the layers of one process are started with.

use std::path::Path;
use std::time::Duration;

use dovetail_batch_layer::Schedule;
use dovetail_batch_layer::cluster::Cluster;
use dovetail_serving_layer::{Limits, Resources, Tokens};
use dovetail_shared_logic::{Error, Result};
use dovetail_storage::Backends;

/// Each field has the meaning of the flag of its name, and [`Settings::new`] gives it that flag's default.
#[derive(Clone)]
pub struct Settings {
    /// Its cache gets a share of `memory_limit`.
    pub backends: Backends,
    pub cluster: Option<Cluster>,
    pub tokens: Tokens,
    pub limits: Limits,
    pub memory_limit: u64,
    pub query_timeout: Duration,
    pub slow_query: Duration,
    pub max_spill_size: usize,
    pub batch_schedule: String,
    pub batch_time_zone: String,
    pub batch_deadline: Duration,
    pub cleanup_grace: Duration,
}

impl Settings {
    pub fn new(folder: &Path) -> Self {
        Self {
            backends: Backends::embedded(folder, 0),
            cluster: None,
            tokens: Tokens::default(),
            limits: Limits::default(),
            memory_limit: 2 << 30,
            query_timeout: Duration::from_secs(60),
            slow_query: Duration::from_secs(5),
            max_spill_size: 20 << 30,
            batch_schedule: "0 2 * * *".into(),
            batch_time_zone: "UTC".into(),
            batch_deadline: Duration::from_hours(6),
            cleanup_grace: Duration::from_secs(30),
        }
    }

    /// Refuses what no service need be asked about.
    pub fn check(&self) -> Result<()> {
        if self.cluster.is_some() {
            Cluster::check_built_in()?;
            if self.backends.store.is_none() {
                return Err(Error::invalid(
                    "--ballista needs --store, since executors cannot read the data folder",
                ));
            }
        }
        self.schedule()?;
        self.tokens.check()
    }

    pub fn resources(&self) -> Resources {
        Resources { folder: self.backends.folder.clone(), memory_limit: self.memory_limit }
    }

    pub(super) fn schedule(&self) -> Result<Schedule> {
        Schedule::parse(&self.batch_schedule, &self.batch_time_zone)
    }
}

/// A namespace must be valid in a topic's name, a Redis key and a path alike.
pub fn check_namespace(name: &str) -> Result<()> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_');
    if (1..=64).contains(&name.len()) && name.bytes().all(allowed) {
        Ok(())
    } else {
        Err(Error::invalid("give 1 to 64 letters, digits, hyphens and underscores"))
    }
}
