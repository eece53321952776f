//! The server as a process: it listens, starts the layers of its roles, and stops them on a signal or when one dies.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, future};

use anyhow::{Context, Result, anyhow, bail};
use dovetail::wiring::{self, Layers, Runtimes};
use dovetail_serving_layer::{PostgresTls, SchemaRequest, Service, Tokens, serve_postgres};
use futures::FutureExt;
use futures::future::{FusedFuture, OptionFuture, join};
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::signal::unix::{SignalKind, signal};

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
    let postgres =
        if settings.backends.roles.serving { listen_for_postgres(flags, tokens).await? } else { None };

    let mut layers = Layers::start(settings, queries)?;
    let (storage, service, stopping) =
        (layers.storage.clone(), layers.service.clone(), layers.stopping.clone());
    let (mut http, mut wire) = (None, None);
    let life = async {
        let Some(service) = service else {
            announce(address);
            return Ok(
                probes::serve(listener, storage, tokens.clone(), settings.resources(), stopping).await?
            );
        };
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
        death = layers.death() => Err(death.into()),
        ended = life => ended,
    };
    let http = OptionFuture::from(http.filter(|http| !http.is_terminated()));
    layers.stop(join(http, OptionFuture::from(wire))).await;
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
