//! The settings with which a program opens Dovetail.

use std::path::Path;
use std::time::Duration;

use datafusion::logical_expr::{AggregateUDF, ScalarUDF};
use dovetail_batch_layer::cluster::Cluster;
use dovetail_shared_logic::catalog::Secret;
use dovetail_shared_logic::{Environment, Functions};

use crate::instance::Instance;
use crate::wiring::{Settings, check_namespace};
use crate::{Dovetail, Error, KafkaSettings, Limits, Result, Roles, S3Settings, Tokens};

const LEAST_MEMORY: u64 = 1 << 20;
const LONGEST_TIMEOUT: Duration = Duration::from_hours(365 * 24);
/// The defaults of `--ballista-tasks`, `--ballista-task-rows` and `--ballista-timeout`.
const BALLISTA_TASKS: usize = 64;
const BALLISTA_TASK_ROWS: u64 = 500_000;
const BALLISTA_TIMEOUT: Duration = Duration::from_mins(2);

impl Dovetail {
    /// Settings for the data in `folder`, which only one Dovetail can have open at a time.
    pub fn builder(folder: impl AsRef<Path>) -> Builder {
        Builder {
            settings: Settings::new(folder.as_ref()),
            ballista: None,
            functions: Ok(Functions::default()),
        }
    }
}

/// Made by [`Dovetail::builder`].
///
/// A setting has the meaning and the default of the `dovetail serve` flag of its name, and errors call it by that
/// flag. No `DOVETAIL_*` variable is read.
#[must_use = "nothing starts until `open`"]
pub struct Builder {
    settings: Settings,
    ballista: Option<String>,
    /// Or the first refusal of one, which `open` reports.
    functions: Result<Functions>,
}

impl Builder {
    /// Lets SQL call `function`. [`crate::function`] has an example, and the rules for `version`.
    pub fn scalar_function(self, function: ScalarUDF, version: &str) -> Self {
        self.register(|functions| functions.add_scalar(function, version))
    }

    /// As [`Self::scalar_function`], for an aggregate. Its states must merge to the same result in any order.
    pub fn aggregate_function(self, function: AggregateUDF, version: &str) -> Self {
        self.register(|functions| functions.add_aggregate(function, version))
    }

    fn register(mut self, add: impl FnOnce(&mut Functions) -> Result<()>) -> Self {
        self.functions = self.functions.and_then(|mut functions| add(&mut functions).map(|()| functions));
        self
    }

    /// The bytes for deltas, batch work, cached batch views and queries together.
    pub fn memory_limit(mut self, bytes: u64) -> Self {
        self.settings.memory_limit = bytes;
        self
    }

    /// The longest that a query may work, and that a call waits for a position.
    pub fn query_timeout(mut self, time: Duration) -> Self {
        self.settings.query_timeout = time;
        self
    }

    /// The bytes of temporary disk space for queries that outgrow their memory.
    pub fn max_spill_size(mut self, bytes: usize) -> Self {
        self.settings.max_spill_size = bytes;
        self
    }

    /// What one request may ask, and what all together may hold.
    pub fn limits(mut self, limits: Limits) -> Self {
        self.settings.limits = limits;
        self
    }

    /// When full runs start: a crontab line, and a time zone such as `UTC`.
    pub fn batch_schedule(mut self, line: &str, time_zone: &str) -> Self {
        (self.settings.batch_schedule, self.settings.batch_time_zone) = (line.into(), time_zone.into());
        self
    }

    /// Who may use [`Dovetail::router`]. Calls from your program need no token.
    pub fn tokens(mut self, tokens: Tokens) -> Self {
        self.settings.tokens = tokens;
        self
    }

    /// The layers that this process runs, if not all. Only one with the serving role takes calls.
    pub fn roles(mut self, roles: Roles) -> Self {
        self.settings.backends.roles = roles;
        self
    }

    /// Prefixes topics, keys and paths, so that deployments can share services.
    pub fn namespace(mut self, name: &str) -> Self {
        self.settings.backends.namespace = name.into();
        self
    }

    /// Keeps the master dataset, batch views, manifests and jobs in S3.
    pub fn store(mut self, store: S3Settings) -> Self {
        self.settings.backends.store = Some(store);
        self
    }

    /// Keeps the log in Kafka.
    pub fn kafka(mut self, kafka: KafkaSettings) -> Self {
        self.settings.backends.kafka = Some(kafka);
        self
    }

    /// Reads the schemas of Avro records from the registry at `url`.
    pub fn schema_registry(mut self, url: &str) -> Self {
        self.settings.backends.schema_registry = Some(Secret::new(url.into()));
        self
    }

    /// Passes deltas from the speed layer to serving through the Redis at `url`.
    pub fn redis(mut self, url: &str) -> Self {
        self.settings.backends.redis = Some(url.into());
        self
    }

    /// Computes batch views on the Ballista cluster whose scheduler is at `url`. Its executors have none of your
    /// functions.
    pub fn ballista(mut self, url: &str) -> Self {
        self.ballista = Some(url.into());
        self
    }

    /// Locks the folder, which it makes if need be, and starts the layers. With the serving role, it returns once
    /// every view has caught up with the log, but for those that have failed or must be rebuilt.
    pub async fn open(self) -> Result<Dovetail> {
        let Self { mut settings, ballista, functions } = self;
        check_ranges(&settings)?;
        settings.backends.environment = Environment::new(functions?);
        if let Some(url) = ballista {
            settings.cluster = Some(Cluster {
                scheduler: url.parse()?,
                namespace: settings.backends.namespace.clone(),
                most_tasks: BALLISTA_TASKS,
                task_rows: BALLISTA_TASK_ROWS,
                timeout: BALLISTA_TIMEOUT,
            });
        }
        settings.check()?;
        let tokens = &settings.tokens;
        let has_access_rule = tokens.allow_anonymous || !tokens.is_empty();
        Ok(Dovetail { instance: Instance::start(settings).await?.into(), has_access_rule })
    }
}

/// The command line refuses the same as it parses its flags.
fn check_ranges(settings: &Settings) -> Result<()> {
    check_namespace(&settings.backends.namespace).map_err(|error| error.within("the namespace"))?;
    settings.limits.check()?;
    let Tokens { admin, write, read, .. } = &settings.tokens;
    let fault = if settings.memory_limit < LEAST_MEMORY {
        "the memory limit is in bytes; give 1 MiB or more"
    } else if settings.query_timeout.is_zero() || settings.query_timeout > LONGEST_TIMEOUT {
        "the query timeout must be above zero, and at most a year"
    } else if [admin, write, read]
        .into_iter()
        .flatten()
        .any(|token| token.is_empty() || token != token.trim())
    {
        "a token may not be empty, or begin or end with a space or a line break"
    } else {
        return Ok(());
    };
    Err(Error::invalid(fault))
}
