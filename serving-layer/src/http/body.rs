//! Reading request bodies: within a limit, with one copy at most, and to their end even when refused.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::extract::Request;
use axum::http::HeaderMap;
use axum::http::header::{CONTENT_LENGTH, EXPECT};
use bytes::Bytes;
use dovetail_shared_logic::{Error, ErrorKind, Result};
use futures::{Stream, StreamExt, TryStreamExt};
use tokio::runtime::Handle;

/// How long the rest of a refused body is read and thrown away.
const DISCARD_TIME: Duration = Duration::from_secs(30);
/// A `Content-Length` is only a claim, so no more than this is set aside on its word.
const MAX_RESERVED_BYTES: usize = 32 << 20;

pub(super) fn chunks(body: Body) -> impl Stream<Item = Result<Bytes>> + Send + Unpin {
    body.into_data_stream().map_err(|error| Error::invalid(format!("the body was cut off: {error}")))
}

pub(super) async fn read(headers: &HeaderMap, body: Body, limit: usize) -> Result<Bytes> {
    let too_large = || {
        let message =
            format!("the body is over {} MiB; send smaller requests, or a file as a load", limit >> 20);
        Error::new(ErrorKind::TooLarge, message)
    };
    let declared = headers.get(CONTENT_LENGTH).and_then(|value| value.to_str().ok()?.parse::<usize>().ok());
    if declared.is_some_and(|length| length > limit) {
        return Err(too_large());
    }
    let mut chunks = chunks(body);
    let Some(first) = chunks.try_next().await? else { return Ok(Bytes::new()) };
    let mut whole = Vec::new();
    while let Some(chunk) = chunks.try_next().await? {
        if whole.is_empty() {
            whole.reserve_exact(declared.unwrap_or(0).min(MAX_RESERVED_BYTES));
            whole.extend_from_slice(&first);
        }
        if whole.len() + chunk.len() > limit {
            return Err(too_large());
        }
        whole.extend_from_slice(&chunk);
    }
    Ok(if whole.is_empty() { first } else { whole.into() })
}

/// Whether the client holds its body back until the server asks for it.
pub(super) fn awaits_consent(headers: &HeaderMap) -> bool {
    headers.contains_key(EXPECT)
}

/// Makes sure that the body is read to its end, even if the handler drops it.
///
/// Most clients read no reply until they have sent everything. If the connection closed under them,
/// they would report a broken pipe in place of the reason for the refusal.
pub(super) fn read_out_if_dropped(request: Request) -> Request {
    if request.body().is_end_stream() {
        return request;
    }
    let arriving = !awaits_consent(request.headers());
    request.map(|body| Body::from_stream(ReadOut { rest: Some(body.into_data_stream()), arriving }))
}

struct ReadOut {
    rest: Option<BodyDataStream>,
    arriving: bool,
}

impl Stream for ReadOut {
    type Item = Result<Bytes, axum::Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.arriving = true;
        let Some(rest) = &mut self.rest else { return Poll::Ready(None) };
        let next = ready!(rest.poll_next_unpin(context));
        if !matches!(next, Some(Ok(_))) {
            self.rest = None;
        }
        Poll::Ready(next)
    }
}

impl Drop for ReadOut {
    fn drop(&mut self) {
        if self.arriving
            && let Some(rest) = self.rest.take()
            && let Ok(runtime) = Handle::try_current()
        {
            runtime.spawn(tokio::time::timeout(DISCARD_TIME, rest.try_for_each(async |_| Ok(()))));
        }
    }
}
