//! The server as a process: it listens, starts the layers of its roles, and stops them on a signal or when one dies.

use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, future};

use anyhow::{Context, Result, bail};
use dovetail::wiring::{self, Layers, Runtimes};
use dovetail_serving_layer::{Certificate, SchemaRequest, Server, Service, Tokens, serve_postgres};
use futures::FutureExt;
use futures::future::{FusedFuture, OptionFuture, join};
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::cli::arguments::{Serve, Settings};
use crate::cli::{logging, probes};

/// How long blocking threads get once the layers have stopped.
const THREAD_STOP_TIME: Duration = Duration::from_secs(1);
const SIGXFSZ: i32 = 25;

/// What a server does besides serving.
pub trait Program {
    /// Runs after recovery, and before the first request is answered.
    async fn prepare(&mut self, service: &Arc<Service>) -> Result<()>;

    /// Runs while requests are answered. If it ends, so does the server.
    async fn accompany(&mut self, _service: &Arc<Service>, _url: &str) -> Result<()> {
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
    let layers =
        arguments.scaling.spread(arguments.settings.of_layers(&arguments.data, &arguments.batch_schedule));
    if arguments.schema.is_some() && !layers.backends.roles.serving {
        bail!("--schema is applied by the serving layer: pass it to a process with that role");
    }
    let read =
        |path: &Path| fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()));
    let schema = Schema(arguments.schema.as_deref().map(read).transpose()?);
    run(&layers, &arguments.settings, schema)
}

/// Serves until a signal comes or something fails.
pub fn run(layers: &wiring::Settings, flags: &Settings, program: impl Program) -> Result<()> {
    // Ballista logs several lines for each task.
    logging::start(&format!("ballista=warn,{}", flags.log), flags.log_format)?;
    layers.check()?;
    super::memory::watch(layers.memory_limit)?;
    let Runtimes { main, queries } = Runtimes::new()?;
    let served = main.block_on(supervise(layers, flags, queries.handle(), program));
    queries.shutdown_background();
    main.shutdown_timeout(THREAD_STOP_TIME);
    served
}

async fn supervise(
    settings: &wiring::Settings,
    flags: &Settings,
    queries: &Handle,
    mut program: impl Program,
) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    // Once this has a handler, a write past `ulimit -f` fails like one to a full disk, and kills nothing.
    drop(signal(SignalKind::from_raw(SIGXFSZ))?);
    let tokens = &settings.tokens;
    let listener = listen(&flags.listen, "--listen", tokens).await?;
    let address = listener.local_addr()?;
    let tls = certificate("--tls", flags.tls_cert.as_deref(), flags.tls_key.as_deref())?;
    let wire_tls = certificate("--pg-tls", flags.pg_tls_cert.as_deref(), flags.pg_tls_key.as_deref())?;
    let certificates: Vec<_> = tls.iter().chain(&wire_tls).cloned().collect();
    // With no certificate, a hang-up ends the server as it does any program.
    if !certificates.is_empty() {
        tokio::spawn(reload_on_hangup(signal(SignalKind::hangup())?, certificates));
    }
    let url = format!("{}://{address}", if tls.is_some() { "https" } else { "http" });
    let postgres = flags.pg_listen.as_ref().filter(|_| settings.backends.roles.serving);
    let postgres = OptionFuture::from(postgres.map(|address| listen(address, "--pg-listen", tokens)))
        .await
        .transpose()?;

    let mut layers = Layers::start(settings, queries)?;
    let (storage, service, stopping) =
        (layers.storage.clone(), layers.service.clone(), layers.stopping.clone());
    let (mut http, mut wire) = (None, None);
    let life = async {
        let Some(service) = service else {
            let routes = probes::routes(storage, tokens.clone(), settings.resources());
            let server = Server::new(routes, tls, &settings.limits, stopping)?;
            announce(&url);
            server.serve(listener).await;
            return Ok(());
        };
        service.host.ready().await?;
        program.prepare(&service).await?;
        let http =
            http.insert(tokio::spawn(dovetail_serving_layer::serve(listener, tls, service.clone())).fuse());
        announce(&url);
        if let Some(listener) = postgres {
            let _ = writeln!(io::stdout(), "listening on postgres://{}", listener.local_addr()?);
            wire = Some(tokio::spawn(serve_postgres(listener, wire_tls, service.clone())));
        }
        tokio::select! {
            ended = program.accompany(&service, &url) => ended,
            ended = http => ended?.context("the serving layer died"),
        }
    };
    let ended = tokio::select! {
        biased;
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
        death = layers.death() => Err(death.into()),
        ended = life => ended,
    };
    let http = OptionFuture::from(http.filter(|http| !http.is_terminated()));
    layers.stop(join(http, OptionFuture::from(wire))).await;
    ended
}

fn announce(url: &str) {
    // Nobody need be reading: a server with a closed output still serves.
    let _ = writeln!(io::stdout(), "listening on {url}");
}

/// Checks each address before it binds, so that a port is never open to others by mistake.
async fn listen(address: &str, flag: &str, tokens: &Tokens) -> Result<TcpListener> {
    let failed = || format!("cannot listen on {address}; choose another HOST:PORT with {flag}");
    let addresses: Vec<_> = tokio::net::lookup_host(address).await.with_context(failed)?.collect();
    addresses.iter().try_for_each(|address| tokens.check_address(address.ip()))?;
    TcpListener::bind(&addresses[..]).await.with_context(failed)
}

/// `flags` is what the names of the two flags start with.
fn certificate(flags: &str, chain: Option<&Path>, key: Option<&Path>) -> Result<Option<Arc<Certificate>>> {
    match (chain, key) {
        (Some(chain), Some(key)) => Ok(Some(Certificate::load(chain, key)?)),
        (None, None) => Ok(None),
        _ => bail!("{flags}-cert and {flags}-key go together; give both"),
    }
}

async fn reload_on_hangup(mut hangups: Signal, certificates: Vec<Arc<Certificate>>) {
    while hangups.recv().await.is_some() {
        for certificate in &certificates {
            match certificate.reload() {
                Ok(()) => tracing::info!("reloaded a certificate"),
                Err(error) => tracing::error!("the old certificate stays in use: {error}"),
            }
        }
    }
}
