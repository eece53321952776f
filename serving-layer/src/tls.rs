//! A server's certificate, which can be read again while it serves.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use dovetail_shared_logic::{Error, Result};
use dovetail_storage::tls::provider;
use parking_lot::RwLock;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio_rustls::TlsAcceptor;

/// A chain of certificates and the private key of the first, known to fit each other.
#[derive(Debug)]
pub struct Certificate {
    chain: PathBuf,
    key: PathBuf,
    current: RwLock<Arc<CertifiedKey>>,
}

impl Certificate {
    /// Reads two PEM files.
    pub fn load(chain: &Path, key: &Path) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { current: RwLock::new(read(chain, key)?), chain: chain.into(), key: key.into() }))
    }

    /// New connections get what the files hold now. If that fails, they get what they did.
    pub fn reload(&self) -> Result<()> {
        *self.current.write() = read(&self.chain, &self.key)?;
        Ok(())
    }

    pub(crate) fn acceptor(self: Arc<Self>, protocol: &[u8]) -> Result<TlsAcceptor> {
        let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
        let mut config = builder
            .map_err(|error| Error::internal(error.to_string()))?
            .with_no_client_auth()
            .with_cert_resolver(self);
        config.alpn_protocols = vec![protocol.to_vec()];
        Ok(Arc::new(config).into())
    }
}

impl ResolvesServerCert for Certificate {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        Some(self.current.read().clone())
    }
}

fn read(chain: &Path, key: &Path) -> Result<Arc<CertifiedKey>> {
    let (chain_file, key_file) = (chain.display(), key.display());
    let chain = CertificateDer::pem_file_iter(chain).and_then(Iterator::collect);
    let chain = chain.map_err(|error| {
        Error::invalid(format!("cannot read a PEM certificate from {chain_file}: {error}"))
    })?;
    // The cause is left out, since it can quote a line of the key.
    let key = PrivateKeyDer::from_pem_file(key)
        .map_err(|_| Error::invalid(format!("cannot read an unencrypted PEM key from {key_file}")))?;
    let certified = CertifiedKey::from_der(chain, key, &provider());
    certified.map(Arc::new).map_err(|error| {
        Error::invalid(format!("{chain_file} is not a certificate for the key {key_file}: {error}"))
    })
}
