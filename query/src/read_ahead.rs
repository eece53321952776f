//! Reads a table's next batch on another thread, while the query works on the last.
//!
//! That thread makes one batch and never waits for the query, so slow readers cannot use up the pool.

use arrow::array::RecordBatch;
use dovetail_shared_logic::{Error, Result};
use dovetail_storage::log::Batches;
use futures::{Stream, stream};
use tokio::task::{JoinHandle, spawn_blocking};

/// After a smaller batch, waking a thread would cost more than it saves.
const WORTHWHILE_ROWS: usize = 2048;

enum Rest {
    Unread(Batches),
    Reading(JoinHandle<(Option<Result<RecordBatch>>, Batches)>),
}

pub fn read_ahead(batches: Batches) -> impl Stream<Item = Result<RecordBatch>> + Send {
    stream::try_unfold(Rest::Unread(batches), advance)
}

async fn advance(rest: Rest) -> Result<Option<(RecordBatch, Rest)>> {
    let (batch, mut rest) = match rest {
        Rest::Unread(mut rest) => (rest.next(), rest),
        Rest::Reading(reading) => reading.await.map_err(|error| Error::internal(error.to_string()))?,
    };
    let Some(batch) = batch.transpose()? else { return Ok(None) };
    let rest = if batch.num_rows() < WORTHWHILE_ROWS {
        Rest::Unread(rest)
    } else {
        Rest::Reading(spawn_blocking(move || (rest.next(), rest)))
    };
    Ok(Some((batch, rest)))
}
