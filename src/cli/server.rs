//! The server: opens storage, starts the layers of its roles, and stops them on a signal or when one dies.
//!
//! Nothing depends on a clean stop, since every acknowledged step is durable. So stopping only gives
//! work in flight a moment to end.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, future};

use anyhow::{Context, Result, anyhow, bail};
use dovetail_batch_layer::{BatchLayer, Schedule};
use dovetail_query::Engine;
use dovetail_serving_layer::{PostgresTls, Resources, SchemaRequest, Service, Tokens, serve_postgres};
use dovetail_shared_logic::statement::limits::STACK_BYTES;
use dovetail_speed_layer::SpeedLayer;
use dovetail_storage::Storage;
use futures::future::{FusedFuture, OptionFuture, join3};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::cli::arguments::{Serve, Settings};
use crate::cli::scaling::Scaling;
use crate::cli::{logging, probes};

/// How long the layers get to stop, and then how long their blocking threads get.
const STOP_TIME: Duration = Duration::from_secs(3);
const THREAD_STOP_TIME: Duration = Duration::from_secs(1);
const SIGXFSZ: i32 = 25;

/// What a server does besides serving.
pub trait Program {
    /// Runs after recovery, and before the first request is answered.
    async fn prepare(&mut self, service: &Arc<Service>) -> Result<()>;

    /// Runs while requests are answered. If it ends, so does the server.
    async fn accompany(&mut self, _service: &Arc<Service>, _address: SocketAddr) -> Result<()> {
        future::pending().await
    }
}

/// Applies a schema file, if there is one.
struct Schema(Option<String>);

impl Program for Schema {
    async fn prepare(&mut self, service: &Arc<Service>) -> Result<()> {
        let Some(sql) = self.0.take() else { return Ok(()) };
        let request = SchemaRequest { sql, ..SchemaRequest::default() };
        for altered in service.definitions.apply_schema(request).await.context("cannot apply the schema")? {
            tracing::info!("schema: {} {} {}", altered.action, altered.kind, altered.name);
        }
        Ok(())
    }
}

pub fn serve(arguments: &Serve) -> Result<()> {
    arguments.scaling.check_cluster()?;
    if arguments.schema.is_some() && !arguments.scaling.roles().serving {
        bail!("--schema is applied by the serving layer: pass it to a process with that role");
    }
    let read =
        |path: &Path| fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()));
    let schema = Schema(arguments.schema.as_deref().map(read).transpose()?);
    run_scaled(&arguments.data, &arguments.batch_schedule, &arguments.settings, &arguments.scaling, schema)
}

/// Serves from the embedded backends until a signal comes or something fails.
pub fn run(data: &Path, schedule: &str, settings: &Settings, program: impl Program) -> Result<()> {
    run_scaled(data, schedule, settings, &Scaling::default(), program)
}

fn run_scaled(
    data: &Path,
    schedule: &str,
    settings: &Settings,
    scaling: &Scaling,
    program: impl Program,
) -> Result<()> {
    // Ballista logs several lines for each task.
    logging::start(&format!("ballista=warn,{}", settings.log), settings.log_format)?;
    let workers = rayon::ThreadPoolBuilder::new().stack_size(STACK_BYTES);
    workers.thread_name(|index| format!("worker-{index}")).build_global()?;

    let (main, queries) = (runtime("main")?, runtime("query")?);
    let served = main.block_on(supervise(data, schedule, settings, scaling, queries.handle(), program));
    queries.shutdown_background();
    main.shutdown_timeout(THREAD_STOP_TIME);
    served
}

fn runtime(name: &str) -> io::Result<Runtime> {
    Builder::new_multi_thread().thread_name(name).thread_stack_size(STACK_BYTES).enable_all().build()
}

async fn supervise(
    data: &Path,
    schedule_text: &str,
    settings: &Settings,
    scaling: &Scaling,
    queries: &Handle,
    mut program: impl Program,
) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    // Once this has a handler, a write past `ulimit -f` fails like one to a full disk, and kills nothing.
    drop(signal(SignalKind::from_raw(SIGXFSZ))?);
    let schedule = Schedule::parse(schedule_text, &settings.batch_time_zone)?;
    let tokens = Tokens {
        admin: settings.admin_token.clone(),
        write: settings.write_token.clone(),
        read: settings.read_token.clone(),
        allow_anonymous: settings.allow_anonymous,
    };
    tokens.check()?;
    let listener = listen(&settings.listen, "--listen", &tokens).await?;
    let address = listener.local_addr()?;

    let resources =
        Resources { folder: data.to_owned(), memory_limit: settings.limits.memory_limit.as_u64() };
    let eighth = usize::try_from(resources.memory_limit / 8)?;
    let backends = scaling.backends(data, eighth as u64);
    let postgres = if backends.roles.serving { listen_for_postgres(settings, &tokens).await? } else { None };
    let storage = tokio::task::block_in_place(|| Storage::connect(&backends))?;
    let engine = Engine::new(storage.clone(), 3 * eighth)?;
    engine.limit_spilling(settings.limits.max_spill_size)?;
    let stop = CancellationToken::new();
    let batch = dovetail_batch_layer::Options {
        schedule: schedule.clone(),
        memory_bytes: 2 * eighth,
        cleanup_grace: settings.cleanup_grace,
        cluster: scaling.cluster(),
    };
    let mut layers = FuturesUnordered::new();
    if backends.roles.batch {
        layers.push(death("batch", BatchLayer::start(storage.clone(), engine.clone(), batch, stop.clone())));
    }
    let speed = dovetail_speed_layer::Options { memory_bytes: 2 * eighth };
    if backends.roles.speed {
        layers.push(death("speed", SpeedLayer::start(storage.clone(), speed, stop.clone())));
        if backends.kafka.is_some() {
            queries.spawn(dovetail_serving_layer::publish_changelogs(
                storage.clone(),
                engine.clone(),
                stop.clone(),
            ));
        }
    }
    let serving = dovetail_serving_layer::Options {
        tokens: tokens.clone(),
        limits: settings.limits.of_serving(),
        resources: resources.clone(),
        query_timeout: settings.limits.query_timeout,
        schedule: schedule_text.to_owned(),
        run_after: Arc::new(move |time| schedule.next_after(time)),
        batch_deadline: settings.batch_deadline,
        queries: queries.clone(),
        batch_engine: if scaling.ballista.is_some() { "ballista" } else { "embedded" },
    };

    let (mut http, mut wire) = (None, None);
    let life = async {
        if !backends.roles.serving {
            announce(address);
            return Ok(probes::serve(listener, storage.clone(), tokens, resources, stop.clone()).await?);
        }
        if !backends.roles.speed {
            tracing::info!("serving begins with the first snapshot from a process with the speed role");
        }
        let service = Service::new(storage.clone(), engine, serving, stop.clone());
        service.host.ready().await?;
        program.prepare(&service).await?;
        let http = http.insert(tokio::spawn(dovetail_serving_layer::serve(listener, service.clone())).fuse());
        announce(address);
        if let Some((listener, tls)) = postgres {
            let _ = writeln!(io::stdout(), "listening on postgres://{}", listener.local_addr()?);
            wire = Some(tokio::spawn(serve_postgres(listener, tls, service.clone())));
        }
        tokio::select! {
            ended = program.accompany(&service, address) => ended,
            ended = http => ended?.context("the serving layer died"),
        }
    };
    let ended = tokio::select! {
        biased;
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
        Some(death) = layers.next() => Err(death),
        ended = life => ended,
    };

    tracing::info!("stopping");
    stop.cancel();
    let http = OptionFuture::from(http.filter(|http| !http.is_terminated()));
    if tokio::time::timeout(STOP_TIME, join3(layers.count(), http, OptionFuture::from(wire))).await.is_err() {
        tracing::warn!("leaving unfinished work to the next start");
    }
    if let Some(peers) = storage.peers.clone() {
        let leaving = tokio::task::spawn_blocking(move || peers.leave());
        if !matches!(tokio::time::timeout(STOP_TIME, leaving).await, Ok(Ok(Ok(())))) {
            tracing::warn!("the store did not answer, so this process's leases are left to lapse");
        }
    }
    ended
}

fn announce(address: SocketAddr) {
    // Nobody need be reading: a server with a closed output still serves.
    let _ = writeln!(io::stdout(), "listening on http://{address}");
}

/// Checks each address before it binds, so that a port is never open to others by mistake.
async fn listen(address: &str, flag: &str, tokens: &Tokens) -> Result<TcpListener> {
    let failed = || format!("cannot listen on {address}; choose another HOST:PORT with {flag}");
    let addresses: Vec<_> = tokio::net::lookup_host(address).await.with_context(failed)?.collect();
    addresses.iter().try_for_each(|address| tokens.check_address(address.ip()))?;
    TcpListener::bind(&addresses[..]).await.with_context(failed)
}

async fn listen_for_postgres(
    settings: &Settings,
    tokens: &Tokens,
) -> Result<Option<(TcpListener, Option<PostgresTls>)>> {
    let tls = match (&settings.pg_tls_cert, &settings.pg_tls_key) {
        (Some(certificate), Some(key)) => Some(PostgresTls::load(certificate, key)?),
        (None, None) => None,
        _ => return Err(anyhow!("--pg-tls-cert and --pg-tls-key go together; give both")),
    };
    let Some(address) = &settings.pg_listen else { return Ok(None) };
    Ok(Some((listen(address, "--pg-listen", tokens).await?, tls)))
}

/// A layer runs until it is stopped, so its end at any other time is an error.
async fn death(name: &'static str, layer: JoinHandle<()>) -> anyhow::Error {
    match layer.await {
        Ok(()) => anyhow!("the {name} layer stopped; the log above says why"),
        Err(error) => anyhow!("the {name} layer died: {error}"),
    }
}
