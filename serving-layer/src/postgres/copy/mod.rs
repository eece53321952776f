//! `COPY`: its exchange of messages. [`reading`] and [`writing`] have its three formats.

mod reading;
mod writing;

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion_postgres::pgwire::messages::copy::{CopyData, CopyDone, CopyInResponse, CopyOutResponse};
use datafusion_postgres::pgwire::messages::{PgWireBackendMessage as Out, PgWireFrontendMessage as In};
use dovetail_shared_logic::catalog::Column;
use dovetail_shared_logic::statement::{CopyFormat, CopyOptions};

use super::error::{Cause, Reply};
use super::query::Running;
use super::wire::Wire;
use crate::host::{Host, blocking};
use crate::writes::staging;

/// The start of the binary format. Its flags and the length of an extension follow.
const SIGNATURE: &[u8] = b"PGCOPY\n\xFF\r\n\0";

/// The format's code, the number of columns, and each one's code.
fn codes(options: &CopyOptions, columns: usize) -> (i8, i16, Vec<i16>) {
    let is_binary = options.format == CopyFormat::Binary;
    (is_binary.into(), columns as i16, vec![is_binary.into(); columns])
}

/// Takes a client's rows, as a column of text for each of `columns`.
pub(super) async fn receive(
    wire: &mut Wire,
    host: &Arc<Host>,
    columns: &[Column],
    options: &CopyOptions,
) -> Reply<RecordBatch> {
    let (format, count, formats) = codes(options, columns.len());
    wire.send(Out::CopyInResponse(CopyInResponse::new(format, count, formats))).await?;
    wire.flush().await?;
    let (mut data, mut memory, limits) =
        (Vec::new(), host.allowances.ingest_memory.empty_share(), host.options.limits);
    loop {
        let silent = |_| Cause::Lost.with("the client fell silent during a COPY (--idle-timeout)");
        match tokio::time::timeout(limits.idle_timeout, wire.receive()).await.map_err(silent)?? {
            In::CopyData(more) if data.len() + more.data.len() > limits.request_bytes => {
                return Err(staging::too_large(limits.request_bytes).into());
            }
            In::CopyData(more) => {
                memory.grow_to(data.len() + more.data.len())?;
                data.extend_from_slice(&more.data);
            }
            In::CopyDone(_) => break,
            In::CopyFail(_) => {
                return Err(Cause::Cancelled.with("the client gave up the COPY, so nothing was stored"));
            }
            In::Flush(_) | In::Sync(_) => {}
            _ => return Err(Cause::Lost.with("the client sent a message that has no place in a COPY")),
        }
    }
    let (columns, options) = (columns.to_vec(), options.clone());
    blocking(host, move |_| Ok(reading::rows(&data, &columns, &options))).await?
}

/// Sends all rows of a query that has the formats of `options`, and returns their number.
pub(super) async fn send(wire: &mut Wire, running: &mut Running, options: &CopyOptions) -> Reply<usize> {
    let (names, mut rows) = (running.columns.names(), 0);
    let (format, count, formats) = codes(options, names.len());
    wire.send(Out::CopyOutResponse(CopyOutResponse::new(format, count, formats))).await?;
    let data = |bytes: Vec<u8>| Out::CopyData(CopyData::new(bytes.into()));
    // Clients expect the start of the binary format in one message with the first row.
    let mut next = Vec::new();
    if options.format == CopyFormat::Binary {
        next = [SIGNATURE, &[0; 8]].concat();
    } else if options.has_header {
        wire.send(data(writing::line(names.iter().map(|name| Some(name.as_bytes())), options))).await?;
    }
    while let Some(row) = running.next(wire).await? {
        writing::row(&row, options, &mut next);
        wire.send(data(std::mem::take(&mut next))).await?;
        rows += 1;
    }
    if options.format == CopyFormat::Binary {
        next.extend_from_slice(&(-1_i16).to_be_bytes());
        wire.send(data(next)).await?;
    }
    wire.send(Out::CopyDone(CopyDone::new())).await?;
    Ok(rows)
}

/// Takes a value off `bytes`, where its length stands before it. `None` if they end too soon.
fn field<'a>(bytes: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match usize::try_from(bytes::Buf::try_get_i32(bytes).ok()?) {
        Ok(length) => bytes.split_off(..length).map(Some),
        Err(_) => Some(None),
    }
}
