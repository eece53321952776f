//! Reading request bodies: within a limit, with one copy at most, and to their end even when refused.

use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::extract::Request;
use axum::http::HeaderMap;
use axum::http::header::{CONTENT_LENGTH, EXPECT};
use bytes::Bytes;
use bytesize::ByteSize;
use dovetail_shared_logic::{Error, ErrorKind, Result};
use futures::{Stream, StreamExt, TryStreamExt};
use tokio::runtime::Handle;

use crate::host::limits::Share;

/// How long the rest of a refused body is read and thrown away.
const DISCARD_TIME: Duration = Duration::from_secs(30);
/// A `Content-Length` is only a claim, so no more than this is set aside on its word.
const MAX_RESERVED_BYTES: usize = 32 << 20;

/// The most that a route takes, and what to tell a client who sends more.
pub(super) struct Limit {
    pub(super) bytes: usize,
    pub(super) advice: &'static str,
}

/// A body that pauses for `patience` ends with an error, so that it gives back what it holds.
pub(super) fn chunks(body: Body, patience: Duration) -> impl Stream<Item = Result<Bytes>> + Send {
    futures::stream::try_unfold(body.into_data_stream(), move |mut rest| async move {
        let next = tokio::time::timeout(patience, rest.try_next()).await.map_err(|_| {
            Error::invalid(format!(
                "no more of the body came for {patience:?} (--idle-timeout); send it again"
            ))
        })?;
        let chunk = next.map_err(|error| Error::invalid(format!("the body was cut off: {error}")))?;
        Ok::<_, Error>(chunk.map(|chunk| (chunk, rest)))
    })
}

/// `memory` grows as the body arrives.
pub(super) async fn read(
    headers: &HeaderMap,
    chunks: impl Stream<Item = Result<Bytes>>,
    Limit { bytes: limit, advice }: Limit,
    memory: &mut Share,
) -> Result<Bytes> {
    let too_large =
        || Error::new(ErrorKind::TooLarge, format!("the body is over {}{advice}", ByteSize::b(limit as u64)));
    let mut admit = |length: usize| if length > limit { Err(too_large()) } else { memory.grow_to(length) };
    let declared = headers.get(CONTENT_LENGTH).and_then(|value| value.to_str().ok()?.parse::<usize>().ok());
    if declared.is_some_and(|length| length > limit) {
        return Err(too_large());
    }
    let mut chunks = pin!(chunks);
    let Some(first) = chunks.try_next().await? else { return Ok(Bytes::new()) };
    admit(first.len())?;
    let mut whole = Vec::new();
    while let Some(chunk) = chunks.try_next().await? {
        if whole.is_empty() {
            whole.reserve_exact(declared.unwrap_or(0).min(MAX_RESERVED_BYTES));
            whole.extend_from_slice(&first);
        }
        admit(whole.len() + chunk.len())?;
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
