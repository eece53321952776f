//! The flags that spread a deployment over processes and services.

use std::time::Duration;

use bytesize::ByteSize;
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, ValueEnum};
use dovetail::wiring::{Settings, check_namespace};
use dovetail_batch_layer::cluster::{Cluster, SchedulerUrl};
use dovetail_shared_logic::catalog::Secret;
use dovetail_storage::{Backends, KafkaSettings, Roles, S3Settings};

/// The default is one process with every role, on the embedded backends.
#[derive(Args)]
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
    /// The registry that has the schemas of Avro records: http[s]://[USER:PASSWORD@]HOST:PORT
    #[arg(long, value_name = "URL", value_parser = NonEmptyStringValueParser::new())]
    schema_registry: Option<String>,
    /// Pass deltas from the speed layer to serving through Redis: redis[s]://HOST:PORT
    #[arg(long, value_name = "URL", value_parser = NonEmptyStringValueParser::new())]
    redis: Option<String>,
    /// Compute batch views on a Ballista cluster: the URL of its scheduler
    #[arg(long, value_name = "URL")]
    ballista: Option<SchedulerUrl>,
    /// The most tasks into which a scan, a merge or an operator is split: a few for each slot of the cluster
    #[arg(long, value_name = "COUNT", default_value = "64", value_parser = clap::value_parser!(u16).range(1..))]
    ballista_tasks: u16,
    /// A view with more entries than this is finished by several tasks, each with about as many
    #[arg(long, value_name = "COUNT", default_value = "500000", value_parser = clap::value_parser!(u64).range(1..))]
    ballista_task_rows: u64,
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
    /// `settings` with these roles and backends.
    pub fn spread(&self, settings: Settings) -> Settings {
        let has = |role| self.roles.is_empty() || self.roles.contains(&role);
        let backends = Backends {
            namespace: self.namespace.clone(),
            roles: Roles { batch: has(Role::Batch), speed: has(Role::Speed), serving: has(Role::Serving) },
            store: self.store.clone().map(|url| S3Settings {
                url,
                instance_credentials: self.store_instance_credentials,
                cache_bytes: self.store_cache.as_u64(),
            }),
            kafka: (self.kafka.clone())
                .map(|brokers| KafkaSettings { brokers, options: self.kafka_option.clone() }),
            schema_registry: self.schema_registry.clone().map(Secret::new),
            redis: self.redis.clone(),
            ..settings.backends
        };
        let cluster = self.ballista.clone().map(|scheduler| Cluster {
            scheduler,
            namespace: self.namespace.clone(),
            most_tasks: self.ballista_tasks.into(),
            task_rows: self.ballista_task_rows,
            timeout: self.ballista_timeout,
        });
        Settings { backends, cluster, ..settings }
    }
}

fn namespace(text: &str) -> dovetail::Result<String> {
    check_namespace(text).map(|()| text.to_owned())
}

fn key_and_value(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("give KEY=VALUE, such as security.protocol=ssl")?;
    Ok((key.trim().to_owned(), value.to_owned()))
}
