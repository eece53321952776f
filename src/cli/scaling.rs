//! The flags that spread a deployment over processes and services.

use std::path::Path;
use std::time::Duration;

use bytesize::ByteSize;
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, ValueEnum};
use dovetail_batch_layer::cluster::{Cluster, SchedulerUrl};
use dovetail_storage::{Backends, KafkaSettings, Roles, S3Settings};

/// The default is one process with every role, on the embedded backends.
#[derive(Args, Default)]
#[command(next_help_heading = "Scaling out")]
pub struct Scaling {
    /// The layers that this process runs, if not all
    #[arg(long, value_enum, value_name = "ROLES", value_delimiter = ',')]
    roles: Vec<Role>,
    /// Prefixes topics, keys and paths, so that deployments can share services
    #[arg(long, value_name = "NAME", default_value = "dovetail", value_parser = namespace)]
    namespace: String,
    /// Keep the master dataset, batch views, manifests and jobs in S3: s3://BUCKET/PREFIX
    #[arg(long, value_name = "URL", value_parser = NonEmptyStringValueParser::new())]
    store: Option<String>,
    /// The disk space under --data for copies of files from S3
    #[arg(long, value_name = "SIZE", default_value = "10GiB")]
    store_cache: ByteSize,
    /// Without keys in the AWS_* variables, ask the cloud's metadata service for credentials
    #[arg(long)]
    store_instance_credentials: bool,
    /// Keep the log in Kafka: HOST:PORT, joined by commas
    #[arg(long, value_name = "BROKERS", value_parser = NonEmptyStringValueParser::new())]
    kafka: Option<String>,
    /// A librdkafka setting, as for TLS or SASL; repeat the flag, or give one setting a line
    #[arg(long, value_name = "KEY=VALUE", value_delimiter = '\n', value_parser = key_and_value)]
    kafka_option: Vec<(String, String)>,
    /// Pass deltas from the speed layer to serving through Redis: redis://HOST:PORT
    #[arg(long, value_name = "URL", value_parser = NonEmptyStringValueParser::new())]
    redis: Option<String>,
    /// Compute batch views on a Ballista cluster: the URL of its scheduler
    #[arg(long, value_name = "URL")]
    pub ballista: Option<SchedulerUrl>,
    /// The most tasks into which a scan is split: a few for each slot of the cluster
    #[arg(long, value_name = "COUNT", default_value = "64", value_parser = clap::value_parser!(u16).range(1..))]
    ballista_tasks: u16,
    /// How long a job waits for a cluster that runs none of its tasks
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = crate::cli::cluster::timeout)]
    ballista_timeout: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Role {
    Batch,
    Speed,
    Serving,
}

impl Scaling {
    pub fn check_cluster(&self) -> anyhow::Result<()> {
        let is_shared = self.ballista.is_none() || self.store.is_some();
        anyhow::ensure!(is_shared, "--ballista needs --store, since executors cannot read the data folder");
        Ok(())
    }

    pub fn cluster(&self) -> Option<Cluster> {
        self.ballista.clone().map(|scheduler| Cluster {
            scheduler,
            namespace: self.namespace.clone(),
            scan_tasks: self.ballista_tasks.into(),
            timeout: self.ballista_timeout,
        })
    }

    pub fn roles(&self) -> Roles {
        let has = |role| self.roles.is_empty() || self.roles.contains(&role);
        Roles { batch: has(Role::Batch), speed: has(Role::Speed), serving: has(Role::Serving) }
    }

    pub fn backends(&self, folder: &Path, cache_bytes: u64) -> Backends {
        Backends {
            namespace: self.namespace.clone(),
            roles: self.roles(),
            store: self.store.clone().map(|url| S3Settings {
                url,
                instance_credentials: self.store_instance_credentials,
                cache_bytes: self.store_cache.as_u64(),
            }),
            kafka: (self.kafka.clone())
                .map(|brokers| KafkaSettings { brokers, options: self.kafka_option.clone() }),
            redis: self.redis.clone(),
            ..Backends::embedded(folder, cache_bytes)
        }
    }
}

/// A namespace must be valid in a topic's name, a Redis key and a path alike.
fn namespace(text: &str) -> Result<String, &'static str> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_');
    if (1..=64).contains(&text.len()) && text.bytes().all(allowed) {
        Ok(text.to_owned())
    } else {
        Err("give 1 to 64 letters, digits, hyphens and underscores")
    }
}

fn key_and_value(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("give KEY=VALUE, such as security.protocol=ssl")?;
    Ok((key.trim().to_owned(), value.to_owned()))
}
