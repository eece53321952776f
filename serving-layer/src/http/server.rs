//! HTTP connections: their TLS, their time limits, and their end when the server stops.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use dovetail_shared_logic::{Error, Result};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service as _, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;

use super::guard::Crowded;
use crate::connections;
use crate::host::limits::{Allowance, Allowances, Limits};
use crate::tls::Certificate;

/// How long requests in flight get to finish once the server is told to stop.
const LAST_CALL: Duration = Duration::from_secs(2);
const HANDSHAKE_TIME: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Server {
    routes: Router,
    tls: Option<TlsAcceptor>,
    limits: Limits,
    stop: CancellationToken,
}

impl Server {
    pub fn new(
        routes: Router,
        tls: Option<Arc<Certificate>>,
        limits: &Limits,
        stop: CancellationToken,
    ) -> Result<Self> {
        Ok(Self { routes, tls: tls.map(|tls| tls.acceptor(b"http/1.1")).transpose()?, limits: *limits, stop })
    }

    pub async fn serve(self, listener: TcpListener) {
        self.serve_within(listener, &Allowances::new(&self.limits).http_connections).await;
    }

    pub(super) async fn serve_within(&self, listener: TcpListener, allowance: &Arc<Allowance>) {
        let serving = connections::accept(listener, &self.stop, allowance, |socket, refusal| {
            self.clone().converse(socket, refusal)
        });
        let overdue = async {
            self.stop.cancelled().await;
            tokio::time::sleep(LAST_CALL).await;
        };
        tokio::select! {
            () = serving => {}
            () = overdue => {}
        }
    }

    /// Serves one connection. One that is past the limit comes with its `refusal`, and gets a single reply.
    async fn converse(self, socket: TcpStream, refusal: Option<Error>) {
        let patience = self.limits.idle_timeout;
        // Without this, a client that stops reading would hold its reply's memory for ever.
        #[cfg(target_os = "linux")]
        let _ = socket2::SockRef::from(&socket).set_tcp_user_timeout(Some(patience));
        let socket = match &self.tls {
            None => Either::Left(socket),
            Some(tls) => match timeout(HANDSHAKE_TIME, tls.accept(socket)).await {
                Ok(Ok(secure)) => Either::Right(Box::new(secure)),
                _ => return,
            },
        };
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(patience);
        http.keep_alive(refusal.is_none());
        let routes = TowerToHyperService::new(self.routes);
        let answer = service_fn(move |mut request: Request<Incoming>| {
            if let Some(refusal) = &refusal {
                request.extensions_mut().insert(Crowded(refusal.clone()));
            }
            routes.call(request)
        });
        let mut connection = std::pin::pin!(http.serve_connection(TokioIo::new(socket), answer));
        // An error here is the client's: it left, fell silent or did not speak HTTP.
        if self.stop.run_until_cancelled(connection.as_mut()).await.is_none() {
            connection.as_mut().graceful_shutdown();
            let _ = connection.await;
        }
    }
}
