//! `dovetail cluster`: the scheduler and the executors of a Ballista cluster, which computes batch views.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Subcommand};
use dovetail::wiring::Runtimes;
use dovetail_batch_layer::cluster::{self, ExecutorOptions, SchedulerUrl};
use dovetail_storage::{Backends, S3Settings};
use tokio::net::TcpListener;
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};

use crate::cli::logging::{self, LogFormat};

/// Ballista logs several lines for each task.
const LOG: &str = "info,ballista=warn";
/// How long an executor gets to tell the scheduler that it stops. Its tasks then go to others.
const LEAVE_TIME: Duration = Duration::from_secs(1);
/// A busy executor calls the scheduler every five seconds.
const LEAST_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Subcommand)]
pub enum Cluster {
    /// Hand out the batch layer's tasks to executors
    Scheduler(Scheduler),
    /// Compute batch views from the master dataset in S3
    Executor(Executor),
}

#[derive(Args)]
pub struct Scheduler {
    /// The address to serve on; port 0 picks a free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:50050")]
    listen: String,
    /// Listen where other machines can connect, though whoever does can read and write files as this process
    #[arg(long)]
    allow_unauthenticated: bool,
    /// How long an executor may be silent before its tasks go to others
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = timeout)]
    executor_timeout: Duration,
    /// What to log: a level such as `debug`, or a list of `module=level`
    #[arg(long, value_name = "FILTER", default_value = LOG)]
    log: String,
    /// How to write the log
    #[arg(long, value_enum, value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
}

#[derive(Args)]
pub struct Executor {
    /// The URL of the scheduler
    #[arg(long, value_name = "URL", default_value = "http://127.0.0.1:50050", alias = "scheduler")]
    ballista: SchedulerUrl,
    /// The address at which the scheduler fetches results; port 0 picks a free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:0")]
    listen: String,
    /// Listen where other machines can connect, though whoever does can read and write files as this process
    #[arg(long)]
    allow_unauthenticated: bool,
    /// The servers' store: s3://BUCKET/PREFIX
    #[arg(long, value_name = "URL", value_parser = NonEmptyStringValueParser::new())]
    store: String,
    /// The disk space under --data for copies of files from S3
    #[arg(long, value_name = "SIZE", default_value = "10GiB")]
    store_cache: ByteSize,
    /// Without keys in the AWS_* variables, ask the cloud's metadata service for credentials
    #[arg(long)]
    store_instance_credentials: bool,
    /// A folder for copies of files, in place of a temporary one
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// How many tasks run at a time, if not one for each core
    #[arg(long, value_name = "COUNT")]
    slots: Option<NonZeroUsize>,
    /// The memory for all tasks together
    #[arg(long, value_name = "SIZE", default_value = "2GiB", value_parser = crate::cli::limits::memory_limit)]
    memory_limit: ByteSize,
    /// What to log: a level such as `debug`, or a list of `module=level`
    #[arg(long, value_name = "FILTER", default_value = LOG)]
    log: String,
    /// How to write the log
    #[arg(long, value_enum, value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
}

pub fn run(command: &Cluster) -> Result<()> {
    let (Cluster::Scheduler(Scheduler { log, log_format, .. })
    | Cluster::Executor(Executor { log, log_format, .. })) = command;
    logging::start(log, *log_format)?;

    let Runtimes { main, queries } = Runtimes::new()?;
    let ended = match command {
        Cluster::Scheduler(flags) => main.block_on(until_signal(scheduler(flags), Duration::ZERO)),
        Cluster::Executor(flags) => main.block_on(until_signal(executor(flags, &queries), LEAVE_TIME)),
    };
    queries.shutdown_background();
    main.shutdown_background();
    ended
}

/// After a signal, `role` gets `grace` to end by itself.
async fn until_signal(role: impl Future<Output = Result<()>>, grace: Duration) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut role = std::pin::pin!(role);
    tokio::select! {
        biased;
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        ended = &mut role => {
            ended?;
            bail!("Ballista stopped; the log above says why");
        }
    }
    tokio::time::timeout(grace, role).await.unwrap_or(Ok(()))
}

async fn scheduler(flags: &Scheduler) -> Result<()> {
    let listener = listen(&flags.listen, flags.allow_unauthenticated).await?;
    announce(listener.local_addr()?);
    Ok(cluster::schedule(listener, flags.executor_timeout).await?)
}

async fn executor(flags: &Executor, queries: &Runtime) -> Result<()> {
    // Ballista binds the address itself, and would not say which port it got.
    let address = listen(&flags.listen, flags.allow_unauthenticated).await?.local_addr()?;
    let temporary;
    let folder = match &flags.data {
        Some(folder) => folder.as_path(),
        None => {
            temporary = tempfile::Builder::new().prefix("dovetail-executor-").tempdir()?;
            temporary.path()
        }
    };
    let store = S3Settings {
        url: flags.store.clone(),
        instance_credentials: flags.store_instance_credentials,
        cache_bytes: flags.store_cache.as_u64(),
    };
    super::memory::watch(flags.memory_limit.as_u64())?;
    let options = ExecutorOptions {
        scheduler: flags.ballista.clone(),
        address,
        backends: Backends { store: Some(store), ..Backends::embedded(folder, 0) },
        slots: flags.slots.map_or_else(std::thread::available_parallelism, Ok)?,
        memory_bytes: usize::try_from(flags.memory_limit.as_u64())?,
        queries: queries.handle().clone(),
    };
    Ok(cluster::execute(options, || announce(address)).await?)
}

/// Checks each address before it binds, so that a port is never open to others by mistake.
async fn listen(address: &str, is_allowed: bool) -> Result<TcpListener> {
    let failed = || format!("cannot listen on {address}; choose another HOST:PORT with --listen");
    let addresses: Vec<_> = tokio::net::lookup_host(address).await.with_context(failed)?.collect();
    if !is_allowed && addresses.iter().any(|address| !address.ip().to_canonical().is_loopback()) {
        bail!(
            "Ballista has no authentication, so listening on {address} would let anyone read and write files: listen on \
             127.0.0.1, or let only Dovetail's own processes reach it and pass --allow-unauthenticated"
        );
    }
    TcpListener::bind(&addresses[..]).await.with_context(failed)
}

fn announce(address: SocketAddr) {
    // Nobody need be reading.
    let _ = writeln!(io::stdout(), "listening on http://{address}");
}

pub fn timeout(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(time) if time < LEAST_TIMEOUT => Err("a busy cluster would seem lost; give 10s or more".into()),
        parsed => parsed.map_err(|error| error.to_string()),
    }
}
