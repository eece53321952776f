//! The start of a connection: TLS, the password and the first settings; or a request to cancel a query.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use datafusion_postgres::pgwire::api::auth::protocol_negotiation;
use datafusion_postgres::pgwire::api::{
    ClientInfo, PgWireConnectionState, PidSecretKeyGenerator, RandomPidSecretKeyGenerator,
};
use datafusion_postgres::pgwire::messages::cancel::CancelRequest;
use datafusion_postgres::pgwire::messages::startup::{Authentication, BackendKeyData};
use datafusion_postgres::pgwire::messages::{PgWireBackendMessage as Out, PgWireFrontendMessage as In};
use datafusion_postgres::pgwire::tokio::TlsAcceptor;
use datafusion_postgres::pgwire::tokio::server::negotiate_tls;
use dovetail_shared_logic::Error;
use futures::SinkExt;
use parking_lot::Mutex;
use subtle::ConstantTimeEq;
use tokio::net::TcpStream;
use tokio::sync::watch;

use super::connection::Connection;
use super::error::{Cause, Reply};
use super::settings::Settings;
use super::wire::{self, Socket, Wire};
use crate::access::Caller;
use crate::host::quotas::Held;
use crate::service::Service;

/// What a client gets before it has shown a token: for each of the two steps, and for each message.
const STARTUP_TIME: Duration = Duration::from_secs(30);
const STARTUP_BYTES: usize = 16 << 10;

/// What all connections to one address share.
pub(super) struct Door {
    service: Arc<Service>,
    tls: Option<TlsAcceptor>,
    keys: RandomPidSecretKeyGenerator,
    /// The secret and the signal that cancel each connection's query, by its process id.
    cancels: Mutex<HashMap<i32, (Bytes, watch::Sender<()>)>>,
}

/// Keeps a connection in [`Door::cancels`].
struct Registration<'a>(&'a Door, i32);

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        self.0.cancels.lock().remove(&self.1);
    }
}

impl Door {
    pub(super) fn new(service: Arc<Service>, tls: Option<TlsAcceptor>) -> Self {
        Self { service, tls, keys: RandomPidSecretKeyGenerator::default(), cancels: Mutex::default() }
    }

    /// Serves one connection to its end. One that comes with a `refusal` can only cancel a query.
    pub(super) async fn serve(self: Arc<Self>, tcp: TcpStream, refusal: Option<Error>) {
        let Some(Ok(Some(mut socket))) = self.in_time(negotiate_tls(tcp, self.tls.clone())).await else {
            return;
        };
        let (settings, _held) = match self.in_time(self.admit(&mut socket, refusal)).await {
            Some(Ok(Some(admitted))) => admitted,
            Some(Err(failure)) => return wire::close(&mut socket, &failure).await,
            Some(Ok(None)) | None => return,
        };
        let (process, secret) = socket.pid_and_secret_key();
        let (cancel, cancelled) = watch::channel(());
        self.cancels.lock().insert(process, (secret.to_bytes(), cancel));
        let _registration = Registration(&self, process);
        Connection::new(self.service.clone(), Wire::new(socket, cancelled), settings).serve().await;
    }

    async fn in_time<T>(&self, step: impl Future<Output = T>) -> Option<T> {
        self.service.host.stop.run_until_cancelled(tokio::time::timeout(STARTUP_TIME, step)).await?.ok()
    }

    /// Returns `None` after a cancel request, which has no reply.
    async fn admit(&self, socket: &mut Socket, refusal: Option<Error>) -> Reply<Option<(Settings, Held)>> {
        let startup = match wire::receive(socket, STARTUP_BYTES).await? {
            In::Startup(startup) => startup,
            // Taken without TLS too: most clients send it so, and its secret can only cancel.
            In::CancelRequest(request) => {
                self.cancel(&request);
                return Ok(None);
            }
            _ => return Err(Cause::Protocol.with("a connection begins with a startup message")),
        };
        if let Some(refusal) = refusal {
            return Err(Cause::TooManyConnections.with(refusal.message));
        }
        if self.tls.is_some() && !socket.is_secure() {
            return Err(Cause::TlsRequired.with("this server only takes TLS: connect with sslmode=require"));
        }
        protocol_negotiation(socket, &startup).await?;
        socket.set_state(PgWireConnectionState::AuthenticationInProgress);
        let caller = self.authenticate(socket).await?;
        let held = self
            .service
            .host
            .hold_connection(&caller)
            .map_err(|refusal| Cause::TooManyConnections.with(refusal.message))?;

        let (process, secret) = self.keys.generate(socket);
        socket.set_pid_and_secret_key(process, secret.clone());
        let settings = Settings::at_startup(&startup.parameters, process, caller)?;
        socket.feed(Out::Authentication(Authentication::Ok)).await?;
        socket.feed(Out::BackendKeyData(BackendKeyData::new(process, secret))).await?;
        Ok(Some((settings, held)))
    }

    async fn authenticate(&self, socket: &mut Socket) -> Reply<Caller> {
        let tokens = &self.service.host.options.tokens;
        if tokens.is_empty() {
            return Ok(Caller::ADMIN);
        }
        socket.send(Out::Authentication(Authentication::CleartextPassword)).await?;
        let In::PasswordMessageFamily(message) = wire::receive(socket, STARTUP_BYTES).await? else {
            return Err(Cause::Protocol.with("this server needs a token as the password"));
        };
        let caller = tokens.caller(Some(&message.into_password()?.password));
        Ok(caller.map_err(|error| error.within("password authentication failed"))?)
    }

    fn cancel(&self, request: &CancelRequest) {
        if let Some((secret, cancel)) = self.cancels.lock().get(&request.pid)
            && secret.ct_eq(&request.secret_key.to_bytes()).into()
        {
            cancel.send_replace(());
        }
    }
}
