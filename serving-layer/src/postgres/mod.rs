//! The Postgres wire: SQL for dashboards, drivers and dbt.
//!
//! A query on streams and views goes through [`crate::Statements::execute`], as over HTTP. A query on `pg_catalog`
//! or `information_schema` is answered by [`catalog`], and `SET` or `BEGIN` by the connection's [`session`].
//!
//! pgwire frames the messages and negotiates TLS. The conversation is ours, because pgwire's own collects
//! a portal's whole result before it sends a row, and cannot cancel a query whose rows have begun.

mod catalog;
mod command;
mod connection;
mod copy;
mod error;
mod numeric;
mod parameters;
mod portal;
mod query;
mod rows;
mod session;
mod settings;
mod startup;
mod wire;
mod writing;

use std::path::Path;
use std::sync::Arc;

use datafusion_postgres::pgwire::tokio::TlsAcceptor;
use datafusion_postgres::pgwire::tokio::tokio_rustls::rustls::ServerConfig;
use datafusion_postgres::pgwire::tokio::tokio_rustls::rustls::crypto::ring;
use datafusion_postgres::pgwire::tokio::tokio_rustls::rustls::pki_types::pem::PemObject;
use datafusion_postgres::pgwire::tokio::tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use dovetail_shared_logic::{Error, Result};
use tokio::net::TcpListener;

use self::startup::Door;
use crate::connections;
use crate::service::Service;

/// A certificate and its key, known to fit each other.
pub struct PostgresTls(TlsAcceptor);

impl PostgresTls {
    /// Reads two PEM files: a chain of certificates, and the private key of the first.
    pub fn load(certificate: &Path, key: &Path) -> Result<Self> {
        let (chain_file, key_file) = (certificate.display(), key.display());
        let chain = CertificateDer::pem_file_iter(certificate).and_then(Iterator::collect);
        let chain = chain.map_err(|error| {
            Error::invalid(format!("cannot read a PEM certificate from {chain_file}: {error}"))
        })?;
        // The cause is left out, since it can quote a line of the key.
        let key = PrivateKeyDer::from_pem_file(key)
            .map_err(|_| Error::invalid(format!("cannot read an unencrypted PEM key from {key_file}")))?;
        #[expect(deprecated, reason = "it is the only provider that datafusion-postgres builds")]
        let provider = Arc::new(ring::default_provider());
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
            .map_err(|error| {
                Error::invalid(format!("{chain_file} is not a certificate for the key {key_file}: {error}"))
            })?;
        config.alpn_protocols = vec![b"postgresql".to_vec()];
        Ok(Self(Arc::new(config).into()))
    }
}

/// Serves Postgres clients until the service stops. With `tls`, plain connections are refused.
pub async fn serve_postgres(listener: TcpListener, tls: Option<PostgresTls>, service: Arc<Service>) {
    let door = Arc::new(Door::new(service.clone(), tls.map(|tls| tls.0)));
    let serve = |socket, refusal| door.clone().serve(socket, refusal);
    connections::accept(listener, &service.host.stop, &service.host.allowances.postgres_connections, serve)
        .await;
}
