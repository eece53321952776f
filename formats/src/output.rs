//! The last step for every format: computes columns, sets bad events aside and hands on the rest.

use std::collections::BTreeMap;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;

use super::{Decoded, Decoder, OnError, Reject};
use dovetail_shared_logic::catalog::{Column, hidden};
use dovetail_shared_logic::{Error, Result};

/// What is wrong with one event, and what to do about it.
#[derive(Debug)]
pub struct Fault {
    pub column: Option<String>,
    pub message: String,
}

/// The first fault of each bad row in a batch.
pub type Faults = BTreeMap<usize, Fault>;

impl Fault {
    pub fn new(message: impl Into<String>) -> Self {
        Self { column: None, message: message.into() }
    }

    pub fn in_column(column: &Column, message: impl std::fmt::Display) -> Self {
        Self { column: Some(column.name.clone()), message: format!("column \"{}\": {message}", column.name) }
    }

    pub fn missing(column: &Column, why_required: &str) -> Self {
        Self::in_column(
            column,
            format!("the value is missing or NULL, but the column {why_required}: send one"),
        )
    }

    pub fn twice(field: &str) -> Self {
        Self {
            column: Some(field.into()),
            message: format!("the field \"{field}\" is given twice: remove or rename one"),
        }
    }

    pub fn unmatched(decoder: &Decoder) -> Self {
        Self::new(format!("no field matches a column: send at least one of {}", decoder.expected_fields()))
    }

    pub fn not_utf8() -> Self {
        Self::new("the text is not UTF-8: save or convert it as UTF-8 (in a spreadsheet, \"CSV UTF-8\")")
    }

    /// The error that refuses the whole input.
    pub fn at(self, line: u64) -> Error {
        let error = Error::invalid(format!("line {line}: {}", self.message));
        Error { line: Some(line), column: self.column, ..error }
    }
}

pub struct Output<'a> {
    pub decoder: &'a Decoder,
    pub on_error: OnError,
    sink: &'a mut dyn FnMut(Decoded) -> Result<()>,
    rejects: Vec<Reject>,
}

impl<'a> Output<'a> {
    pub fn new(
        decoder: &'a Decoder,
        on_error: OnError,
        sink: &'a mut dyn FnMut(Decoded) -> Result<()>,
    ) -> Self {
        Self { decoder, on_error, sink, rejects: Vec::new() }
    }

    /// Fails unless bad events are to be skipped.
    pub fn reject(&mut self, line: u64, fault: Fault, event: &[u8]) -> Result<()> {
        if self.on_error == OnError::Refuse {
            return Err(fault.at(line));
        }
        let event = String::from_utf8_lossy(event).into_owned();
        self.rejects.push(Reject { line, column: fault.column, message: fault.message, event });
        Ok(())
    }

    /// Hands on a batch and the rejects so far. `columns` follows the decoded schema, with anything in
    /// the place of computed columns. `origin` gives the line and the text of a row with a fault.
    pub fn send(
        &mut self,
        mut columns: Vec<ArrayRef>,
        mut faults: Faults,
        mut origin: impl FnMut(usize) -> Result<(u64, Vec<u8>)>,
    ) -> Result<()> {
        let decoder = self.decoder;
        // Sent columns come first, so that a missing input is blamed rather than what is computed from it.
        for &index in itertools::sorted(decoder.sent.values()) {
            self.require(index, &columns[index], &mut faults);
        }
        for computed in &decoder.computed {
            columns[computed.index] = computed.evaluate(decoder, &columns, &mut faults)?;
            self.require(computed.index, &columns[computed.index], &mut faults);
        }
        if decoder.stream.options.takes_changes() {
            // A deletion needs only its key.
            let (extra, key) = (columns[columns.len() - 1].as_string::<i32>(), decoder.stream.key());
            let is_of_key = |fault: &Fault| fault.column.as_ref().is_some_and(|name| key.contains(name));
            faults.retain(|&row, fault| extra.value(row) != hidden::TOMBSTONE || is_of_key(fault));
        }
        let mut batch = RecordBatch::try_new(decoder.schema.clone(), columns)?;
        if !faults.is_empty() {
            let mut keep = vec![true; batch.num_rows()];
            for (row, fault) in faults {
                keep[row] = false;
                let (line, event) = origin(row)?;
                self.reject(line, fault, &event)?;
            }
            batch = filter_record_batch(&batch, &BooleanArray::from(keep))?;
        }
        let mut rejects = std::mem::take(&mut self.rejects);
        rejects.sort_by_key(|reject| reject.line);
        let events = if batch.num_rows() == 0 { Vec::new() } else { vec![batch] };
        if events.is_empty() && rejects.is_empty() {
            return Ok(());
        }
        (self.sink)(Decoded { events, rejects })
    }

    fn require(&self, index: usize, values: &ArrayRef, faults: &mut Faults) {
        if let Some(why) = self.decoder.required[index]
            && values.null_count() > 0
        {
            for row in (0..values.len()).filter(|&row| values.is_null(row)) {
                faults.entry(row).or_insert_with(|| Fault::missing(&self.decoder.stream.columns[index], why));
            }
        }
    }
}

/// The bytes of a batch's own rows, however large the buffers that it shares.
pub fn size(batch: &RecordBatch) -> usize {
    let size = |array: &ArrayRef| array.to_data().get_slice_memory_size().unwrap_or_default();
    batch.columns().iter().map(size).sum()
}
