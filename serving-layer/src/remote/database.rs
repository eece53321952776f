//! Connections to a Postgres database: for SQL, and for logical replication.

use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::time::Duration;

use dovetail_shared_logic::catalog::Secret;
use dovetail_shared_logic::{Error, Result};
use dovetail_storage::tls;
use pgwire_replication::{Lsn, ReplicationClient, ReplicationConfig};
use rustls::pki_types::ServerName;
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpStream, UnixListener};
use tokio_postgres::config::{Host, SslMode};
use tokio_postgres::{Client, Config};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_rustls::TlsConnector;

use super::{TIMEOUT, explained};

/// Values are written and read alike on every connection, and a policy that would hide rows is an error.
const OPTIONS: &str = "-c DateStyle=ISO -c IntervalStyle=postgres -c TimeZone=UTC -c extra_float_digits=3 \
                       -c row_security=off -c statement_timeout=0 -c idle_in_transaction_session_timeout=0";
/// Its length, and the code that asks for TLS.
const TLS_REQUEST: [u8; 8] = [0, 0, 0, 8, 4, 210, 22, 47];
const FEEDBACK: Duration = Duration::from_secs(1);

pub(crate) struct Database {
    config: Config,
    /// A name, an address, or the folder of a socket.
    host: String,
    port: u16,
}

impl Database {
    /// Unless the URL says otherwise, a connection that leaves this machine needs TLS. Certificates are always checked.
    pub(crate) fn new(url: &Secret) -> Result<Self> {
        let url = url
            .reveal()?
            .replace("sslmode=verify-full", "sslmode=require")
            .replace("sslmode=verify-ca", "sslmode=require");
        let unfit = || {
            Error::invalid(
                "the option postgres is a URL with a user and one host, such as postgres://user:password@host:5432/database",
            )
        };
        let mut config: Config = url.parse().map_err(|_| unfit())?;
        let (host, is_local) = match (config.get_hosts(), config.get_user()) {
            ([Host::Tcp(name)], Some(_)) => {
                (name.clone(), name == "localhost" || name.parse::<IpAddr>().is_ok_and(|it| it.is_loopback()))
            }
            ([Host::Unix(folder)], Some(_)) => (folder.display().to_string(), true),
            _ => return Err(unfit()),
        };
        if config.get_ssl_mode() == SslMode::Prefer {
            config.ssl_mode(if is_local { SslMode::Disable } else { SslMode::Require });
        }
        config.options(OPTIONS).keepalives_idle(TIMEOUT).tcp_user_timeout(2 * TIMEOUT);
        Ok(Self { port: config.get_ports().first().copied().unwrap_or(5432), host, config })
    }

    /// `name` is the connection's `application_name`.
    pub(crate) async fn connect(&self, name: &str) -> Result<Client> {
        let (mut config, tls) = (self.config.clone(), MakeRustlsConnect::new(tls::client()?));
        let connected = tokio::time::timeout(TIMEOUT, config.application_name(name).connect(tls)).await;
        let connected = connected
            .map_err(|_| Error::unavailable("it does not answer"))
            .and_then(|it| it.map_err(failure));
        let (client, connection) = connected
            .map_err(|error| error.within("cannot connect to the database of the option postgres"))?;
        // It ends with its client, whose calls report its failure.
        tokio::spawn(connection);
        Ok(client)
    }

    /// A connection that takes commands until it is started. It then sends the changes after `from` in the slot, by the
    /// publication of the same name.
    pub(crate) async fn replicate(&self, slot: &str, from: Lsn) -> Result<ReplicationClient> {
        let user = self.config.get_user().unwrap_or_default();
        let password = String::from_utf8_lossy(self.config.get_password().unwrap_or_default());
        let host = if self.config.get_ssl_mode() == SslMode::Disable {
            self.host.clone()
        } else {
            self.relay().await?
        };
        let mut config = ReplicationConfig::new(
            host,
            user,
            password,
            self.config.get_dbname().unwrap_or(user),
            slot,
            slot,
        );
        (config.port, config.start_lsn, config.options) = (self.port, from, Some(OPTIONS.into()));
        (config.status_interval, config.idle_wakeup_interval, config.buffer_events) =
            (FEEDBACK, FEEDBACK, 64);
        config.application_name = Some(slot.into());
        ReplicationClient::connect_gated(config).await.map_err(failure)
    }

    /// The replication client speaks no TLS. So it gets the private folder of a socket, which leads to one connection that does.
    async fn relay(&self) -> Result<String> {
        let connecting = async {
            let mut socket = TcpStream::connect((self.host.as_str(), self.port)).await?;
            socket.write_all(&TLS_REQUEST).await?;
            if socket.read_u8().await? != b'S' {
                return Err(Error::unavailable(
                    "Postgres offers no TLS: turn its ssl on, or write sslmode=disable",
                ));
            }
            let name = ServerName::try_from(self.host.clone()).map_err(failure)?;
            TlsConnector::from(Arc::new(tls::client()?)).connect(name, socket).await.map_err(failure)
        };
        let mut outer = tokio::time::timeout(TIMEOUT, connecting).await.map_err(failure)??;
        let folder = tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o700)).tempdir()?;
        let (path, listener) = (
            folder.path().display().to_string(),
            UnixListener::bind(folder.path().join(format!(".s.PGSQL.{}", self.port)))?,
        );
        tokio::spawn(async move {
            let (mut inner, _) = tokio::time::timeout(TIMEOUT, listener.accept()).await??;
            drop((listener, folder));
            copy_bidirectional(&mut inner, &mut outer).await
        });
        Ok(path)
    }
}

/// Postgres's detail is left out, since it can quote a row.
pub(crate) fn failure(error: impl std::error::Error + 'static) -> Error {
    let refusal =
        (&error as &dyn std::error::Error).downcast_ref().and_then(tokio_postgres::Error::as_db_error);
    match refusal {
        Some(refusal) => Error::invalid(format!("Postgres says: {}", refusal.message())),
        None => Error::unavailable(explained(&error)),
    }
}
