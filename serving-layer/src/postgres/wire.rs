//! A client's socket: messages in and out, and the ways in which a client interrupts work.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use datafusion_postgres::pgwire::messages::response::ErrorResponse;
use datafusion_postgres::pgwire::messages::{PgWireBackendMessage, PgWireFrontendMessage};
use datafusion_postgres::pgwire::tokio::server::{MaybeTls, PgWireMessageServerCodec};
use futures::future::OptionFuture;
use futures::{SinkExt, StreamExt};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::codec::Framed;

use super::error::{Cause, Failure, Reply};

pub(super) type Socket = Framed<MaybeTls, PgWireMessageServerCodec<()>>;

/// A statement with its parameters.
const MAX_MESSAGE_BYTES: usize = 8 << 20;
/// How many messages are read ahead while a query works.
const READ_AHEAD: usize = 8;
/// How long a last message may wait for a client that does not read.
const FAREWELL_TIME: Duration = Duration::from_millis(500);

pub(super) struct Wire {
    socket: Socket,
    ahead: VecDeque<PgWireFrontendMessage>,
    /// Changes with each cancel request.
    cancels: watch::Receiver<()>,
    /// The end of the running statement's `statement_timeout`.
    deadline: Option<Instant>,
}

impl Wire {
    pub(super) fn new(socket: Socket, cancels: watch::Receiver<()>) -> Self {
        Self { socket, ahead: VecDeque::new(), cancels, deadline: None }
    }

    pub(super) async fn receive(&mut self) -> Reply<PgWireFrontendMessage> {
        if let Some(message) = self.ahead.pop_front() {
            return Ok(message);
        }
        let message = receive(&mut self.socket, MAX_MESSAGE_BYTES).await?;
        // A cancel request that found nothing running must not hit the next statement.
        self.cancels.mark_unchanged();
        Ok(message)
    }

    /// Queues a message. It leaves when the buffer is full, or with [`Self::flush`].
    pub(super) async fn send(&mut self, message: PgWireBackendMessage) -> Reply {
        Ok(self.socket.feed(message).await?)
    }

    pub(super) async fn flush(&mut self) -> Reply {
        Ok(self.socket.flush().await?)
    }

    pub(super) async fn close(&mut self, failure: &Failure) {
        close(&mut self.socket, failure).await;
    }

    pub(super) fn limit_time(&mut self, limit: Option<Duration>) {
        self.deadline = limit.and_then(|limit| Instant::now().checked_add(limit));
    }

    /// Waits for `work`, unless the client cancels it, leaves, or set a timeout that ends first.
    pub(super) async fn wait<T, E: Into<Failure>>(
        &mut self,
        work: impl Future<Output = Result<T, E>>,
    ) -> Reply<T> {
        tokio::pin!(work);
        loop {
            tokio::select! {
                biased;
                Ok(()) = self.cancels.changed() => {
                    return Err(Cause::Cancelled.with("canceling statement due to user request"));
                }
                Some(()) = OptionFuture::from(self.deadline.map(sleep_until)) => {
                    return Err(Cause::Cancelled.with("canceling statement due to statement timeout"));
                }
                result = &mut work => return result.map_err(Into::into),
                // Only a read shows that the client has gone.
                message = receive(&mut self.socket, MAX_MESSAGE_BYTES), if self.ahead.len() < READ_AHEAD => {
                    self.ahead.push_back(message?);
                }
            }
        }
    }
}

/// The next message. pgwire alone would buffer up to a gigabyte of one, so this gives up past `limit`.
pub(super) async fn receive(socket: &mut Socket, limit: usize) -> Reply<PgWireFrontendMessage> {
    poll_fn(|context| match socket.poll_next_unpin(context) {
        Poll::Ready(Some(message)) => {
            Poll::Ready(message.map_err(|error| Cause::Lost.with(error.to_string())))
        }
        Poll::Ready(None) => Poll::Ready(Err(Cause::Lost.with("the client has left"))),
        Poll::Pending if socket.read_buffer().len() > limit => {
            Poll::Ready(Err(Cause::Lost.with(format!("a message is longer than {limit} bytes"))))
        }
        Poll::Pending => Poll::Pending,
    })
    .await
}

/// Tells the client why the connection ends, if it still listens.
pub(super) async fn close(socket: &mut Socket, failure: &Failure) {
    tracing::debug!(reason = failure.message, "closing a Postgres connection");
    let message = PgWireBackendMessage::ErrorResponse(ErrorResponse::new(failure.fields("FATAL")));
    let _ = timeout(FAREWELL_TIME, socket.send(message)).await;
}
