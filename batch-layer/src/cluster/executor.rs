//! An executor's process. Its folder holds only copies and replies, so it may be lost at any time.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use ballista_core::config::TaskSchedulingPolicy;
use ballista_executor::executor_process::{ExecutorProcessConfig, start_executor_process};
use dovetail_shared_logic::{Error, Result};
use dovetail_storage::Backends;
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

use super::SchedulerUrl;
use super::plan::Codec;
use super::runner::Runner;

/// For the folders of replies. Their files [go sooner](super::replies).
const KEEP_REPLIES_SECONDS: u64 = 3600;
const REGISTRATION_POLL: Duration = Duration::from_millis(50);

pub struct ExecutorOptions {
    pub scheduler: SchedulerUrl,
    /// Where the scheduler fetches replies. The port must be free, and not 0.
    pub address: SocketAddr,
    /// The store and the folder. Each task brings its own namespace.
    pub backends: Backends,
    /// How many tasks run at a time, on one thread each.
    pub slots: NonZeroUsize,
    /// For all tasks together.
    pub memory_bytes: usize,
    /// Where the queries of batch-mode views run.
    pub queries: Handle,
}

/// Waits for the scheduler, calls `registered` once it has answered, and works until SIGTERM or SIGINT.
pub async fn execute(options: ExecutorOptions, registered: impl FnOnce()) -> Result<()> {
    let (address, slots) = (options.address, options.slots.get());
    let host = if address.is_ipv6() { format!("[{}]", address.ip()) } else { address.ip().to_string() };
    let replies = options.backends.folder.join("replies");
    std::fs::create_dir_all(&replies).map_err(|error| Error::from(error).within(replies.display()))?;
    let functions = Arc::new(options.backends.environment.session().into());
    let runner = Runner::new(options.backends, options.memory_bytes, slots, options.queries)?;
    let config = Arc::new(ExecutorProcessConfig {
        // Without one, the scheduler uses the address that the executor's requests come from.
        external_host: (!address.ip().is_unspecified()).then(|| host.clone()),
        bind_host: host,
        port: address.port(),
        // Nothing serves this when tasks are pulled, but the scheduler calls it on giving an executor up.
        grpc_port: address.port(),
        scheduler_host: options.scheduler.host,
        scheduler_port: options.scheduler.port,
        scheduler_connect_timeout_seconds: u16::MAX,
        task_scheduling_policy: TaskSchedulingPolicy::PullStaged,
        vcores: slots,
        work_dir: Some(replies.to_string_lossy().into_owned()),
        job_data_ttl_seconds: KEEP_REPLIES_SECONDS,
        job_data_clean_up_interval_seconds: KEEP_REPLIES_SECONDS,
        memory_pool_size: Some(options.memory_bytes as u64),
        override_function_registry: Some(functions),
        override_physical_codec: Some(Arc::new(Codec::running(runner))),
        ..ExecutorProcessConfig::default()
    });
    let announce = async {
        while !config.health.is_ready() {
            tokio::time::sleep(REGISTRATION_POLL).await;
        }
        registered();
        std::future::pending().await
    };
    let _expiry = AbortOnDropHandle::new(tokio::spawn(super::replies::expire(replies)));
    let ended = tokio::select! {
        ended = start_executor_process(config.clone()) => ended,
        ended = announce => ended,
    };
    ended.map_err(|error| Error::unavailable(format!("the executor failed: {error}")))
}
