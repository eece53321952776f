//! Which backend stands behind each seam, and which layers this process runs.

use std::path::{Path, PathBuf};

use dovetail_shared_logic::catalog::Secret;
use dovetail_shared_logic::{Environment, Error, Result};

/// `None` stands for the embedded backend. There is no `Debug`, as addresses and options may hold secrets.
#[derive(Clone)]
pub struct Backends {
    /// Holds whatever is embedded, the process's identity and its cache.
    pub folder: PathBuf,
    /// Prefixes topics, keys and paths on shared services. Embedded backends ignore it.
    pub namespace: String,
    pub roles: Roles,
    pub store: Option<S3Settings>,
    pub kafka: Option<KafkaSettings>,
    /// The URL of the registry that has the schemas of Avro records.
    pub schema_registry: Option<Secret>,
    /// A Redis URL.
    pub redis: Option<String>,
    /// The memory for pages of batch views.
    pub cache_bytes: u64,
    /// The memory for deltas that come from Redis.
    pub replica_bytes: usize,
    /// What every plan over this storage is made from.
    pub environment: Environment,
}

impl Backends {
    /// All roles in one process, on the embedded backends.
    pub fn embedded(folder: &Path, cache_bytes: u64) -> Self {
        Self {
            folder: folder.to_owned(),
            namespace: "dovetail".into(),
            roles: Roles::ALL,
            store: None,
            kafka: None,
            schema_registry: None,
            redis: None,
            cache_bytes,
            replica_bytes: usize::MAX,
            environment: Environment::default(),
        }
    }

    /// Refuses roles that would need another process to reach into this one's embedded backends.
    pub(crate) fn check_roles(&self) -> Result<()> {
        let is_split = self.roles != Roles::ALL;
        let needs = [
            (is_split && self.kafka.is_none(), "--kafka for the log"),
            (is_split && self.store.is_none(), "--store for the master dataset and the manifests"),
            (self.roles.speed != self.roles.serving && self.redis.is_none(), "--redis for the deltas"),
        ];
        let missing: Vec<_> = needs.into_iter().filter_map(|(lacks, flag)| lacks.then_some(flag)).collect();
        if missing.is_empty() {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "these --roles leave layers to other processes, which cannot share embedded backends: add {}; \
             or leave out --roles",
            missing.join(", and ")
        )))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Roles {
    pub batch: bool,
    pub speed: bool,
    pub serving: bool,
}

impl Roles {
    pub const ALL: Self = Self { batch: true, speed: true, serving: true };
}

/// The endpoint, the region and the keys come from the `AWS_*` variables.
#[derive(Clone)]
pub struct S3Settings {
    /// `s3://bucket/prefix`.
    pub url: String,
    /// Whether to ask the machine for credentials when the variables give none.
    pub instance_credentials: bool,
    /// The disk space for local copies of stored files.
    pub cache_bytes: u64,
}

#[derive(Clone)]
pub struct KafkaSettings {
    /// `HOST:PORT`, joined by commas.
    pub brokers: String,
    /// Settings of librdkafka, for every client.
    pub options: Vec<(String, String)>,
}
