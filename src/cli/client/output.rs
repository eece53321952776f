//! Results go to standard output; notes and progress go to standard error. Either may be closed.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::util::pretty::pretty_format_batches;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Deserialize;
use serde_json::Value;

/// Tells a closed standard output from a closed connection, which has the same error code.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
struct ClosedOutput;

pub fn is_closed_output(error: &anyhow::Error) -> bool {
    error.is::<ClosedOutput>()
}

pub fn write(bytes: &[u8]) -> Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(bytes).and_then(|()| out.flush()).map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => ClosedOutput.into(),
        _ => anyhow::Error::new(error).context("cannot write the output"),
    })
}

pub fn line(text: impl Display) -> Result<()> {
    write(format!("{text}\n").as_bytes())
}

/// As [`line`], for a command whose work or exit status must not depend on having a reader.
pub fn report(text: impl Display) -> Result<()> {
    line(text).or_else(|error| if is_closed_output(&error) { Ok(()) } else { Err(error) })
}

pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "{text}");
}

/// The named fields of JSON objects, as a table.
pub fn table(fields: &[&str], objects: &[Value]) -> Result<String> {
    let columns = fields.iter().map(|&field| {
        let cells = objects.iter().map(|object| text(&object[field]));
        (field, Arc::new(StringArray::from_iter_values(cells)) as ArrayRef)
    });
    Ok(pretty_format_batches(&[RecordBatch::try_from_iter(columns)?])?.to_string())
}

pub fn text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

/// A job's progress, as its record has it.
#[derive(Clone, Copy, Deserialize)]
pub struct Progress {
    pub done: u64,
    pub total: u64,
}

/// A bar that is drawn only on a terminal, and that leaves no trace.
pub fn progress_bar(label: impl Into<String>) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {percent:>3}% {elapsed}")?;
    Ok(ProgressBar::new(1).with_style(style).with_message(label.into()))
}

/// Runs `work`, and meanwhile moves `bar` to what `probe` reports. The bar is a nicety: a probe may fail.
pub fn with_progress<T>(
    bar: &ProgressBar,
    probe: impl Fn() -> Option<Progress> + Sync,
    work: impl FnOnce() -> T,
) -> T {
    if bar.is_hidden() {
        return work();
    }
    thread::scope(|scope| {
        let (working, ended) = mpsc::channel::<()>();
        let probe = &probe;
        scope.spawn(move || {
            while ended.recv_timeout(Duration::from_millis(250)) == Err(RecvTimeoutError::Timeout) {
                if let Some(progress) = probe() {
                    bar.set_length(progress.total.max(1));
                    bar.set_position(progress.done);
                }
            }
        });
        let result = work();
        drop(working);
        result
    })
}
