//! Accepting connections within `--max-connections`, for HTTP and the Postgres wire alike.

use std::sync::Arc;
use std::time::Duration;

use dovetail_shared_logic::Error;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::TaskTracker;

use crate::host::limits::Allowance;
use tokio_util::sync::CancellationToken;

/// Accepting fails when file descriptors run out, and would fail again at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(200);
/// Past the limit, this many connections are kept for this long, to be told why. Any more are closed.
const SPARE_CONNECTIONS: usize = 256;
const SPARE_TIME: Duration = Duration::from_secs(5);
/// After this long a silence, the system checks that the client's machine is still there.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_secs(60));

/// Runs `serve` on each connection until the service stops, and then waits for those that are open.
/// With a connection that is past the limit, `serve` gets the error to reply with.
pub(crate) async fn accept<F: Future<Output = ()> + Send + 'static>(
    listener: TcpListener,
    stop: &CancellationToken,
    allowance: &Arc<Allowance>,
    serve: impl Fn(TcpStream, Option<Error>) -> F,
) {
    let spare = Allowance::new("spare", "refused connections", "--max-connections", SPARE_CONNECTIONS);
    let open = TaskTracker::new();
    while let Some(accepted) = stop.run_until_cancelled(listener.accept()).await {
        let socket = match accepted {
            Ok((socket, _)) => socket,
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            }
        };
        if let Err(error) = socket.set_nodelay(true).and(SockRef::from(&socket).set_tcp_keepalive(&KEEPALIVE))
        {
            tracing::debug!(%error, "cannot set a connection's options");
        }
        match allowance.take(1) {
            Ok(share) => {
                let serving = serve(socket, None);
                open.spawn(async move {
                    serving.await;
                    drop(share);
                });
            }
            Err(refusal) => {
                let Ok(share) = spare.take(1) else { continue };
                let refusing = tokio::time::timeout(SPARE_TIME, serve(socket, Some(refusal)));
                open.spawn(async move {
                    let _ = refusing.await;
                    drop(share);
                });
            }
        }
    }
    drop(listener);
    open.close();
    open.wait().await;
}
