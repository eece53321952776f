//! The route that streams a backup.

use std::io::{self, BufWriter, Write};
use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use bytes::Bytes;
use dovetail_shared_logic::Error;
use dovetail_storage::backup::Backup;
use futures::{StreamExt, stream};
use tokio::runtime::Handle;
use tokio::sync::mpsc;

use super::{Reply, Shared};
use crate::host::position::ReplyPosition;

const PIECE_BYTES: usize = 256 << 10;
const QUEUED_PIECES: usize = 8;
/// A backup holds back clean-up, so a client that stops reading is given up after this long.
const STALL_TIME: Duration = Duration::from_secs(300);

/// Stream a backup
///
/// It holds everything that was acknowledged before the request. `dovetail restore` reads it.
#[utoipa::path(get, path = "/v1/backup", tag = "backups",
    responses((status = OK, description = "The backup; if it fails on the way, the connection is broken off",
        content_type = "application/octet-stream")))]
pub(super) async fn backup(State(service): Shared) -> Reply {
    let backup = crate::host::blocking(&service.host, |host| Backup::take(&host.storage)).await?;
    let position =
        ReplyPosition { manifest: backup.summary.manifest, position: backup.summary.position.clone() };
    let (sender, mut pieces) = mpsc::channel(QUEUED_PIECES);
    let output =
        BufWriter::with_capacity(PIECE_BYTES, Pipe { sender: Some(sender), runtime: Handle::current() });
    let writing = tokio::task::spawn_blocking(move || {
        backup.write(output).inspect_err(|error| tracing::warn!(%error, "a backup was not finished"))
    });
    let end = stream::once(async {
        let written = writing.await.unwrap_or_else(|error| Err(Error::internal(error.to_string())));
        // Lets the connection send the last piece, which says why, before an error breaks it off.
        tokio::task::yield_now().await;
        written.map(|()| Bytes::new())
    });
    let body = stream::poll_fn(move |context| pieces.poll_recv(context)).map(Ok).chain(end);
    let headers = [
        (CONTENT_TYPE.as_str(), "application/octet-stream".to_owned()),
        ("dovetail-position", position.to_string()),
    ];
    Ok((headers, Body::from_stream(body)).into_response())
}

/// Hands the bytes of a blocking thread to a reply. After one failure it takes no more.
struct Pipe {
    sender: Option<mpsc::Sender<Bytes>>,
    runtime: Handle,
}

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let gone = || io::Error::other("the client has left or stopped reading");
        let sender = self.sender.take().ok_or_else(gone)?;
        let piece = Bytes::copy_from_slice(&bytes[..bytes.len().min(PIECE_BYTES)]);
        let length = piece.len();
        self.runtime.block_on(sender.send_timeout(piece, STALL_TIME)).map_err(|_| gone())?;
        self.sender = Some(sender);
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
