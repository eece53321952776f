//! Gathers events of text into batches. Each event ends in `accept` or `reject`, and only an accepted
//! one leaves anything behind.

use super::column::{Builder, Value};
use super::output::{Fault, Faults, Output};
use super::window::Lines;
use super::{BATCH_ROWS, Decoder, OnError};
use dovetail_shared_logic::Result;
use dovetail_shared_logic::catalog::{ColumnType, hidden};

/// A batch also ends after this much input, which keeps batches of large events small.
const BATCH_BYTES: usize = 32 << 20;
/// So many events tell how large the columns will be.
const SAMPLE_ROWS: usize = 256;

/// The object of one event's undeclared fields.
#[derive(Default)]
pub struct Extra(String);

impl Extra {
    /// What stands before a field's value.
    pub fn key(name: &str) -> String {
        format!("{}:", serde_json::Value::from(name))
    }

    pub fn push(&mut self, key: &str, json: &str) {
        self.0.push(if self.0.is_empty() { '{' } else { ',' });
        self.0.push_str(key);
        self.0.push_str(json);
    }

    /// Makes the event a tombstone, which has no fields.
    pub fn mark_deletion(&mut self) {
        hidden::TOMBSTONE.clone_into(&mut self.0);
    }

    /// Moves the object to `column`, or appends NULL if it has no fields.
    #[inline]
    pub fn close(&mut self, column: &mut Builder) -> Result<(), Fault> {
        if self.0.is_empty() {
            column.push_null();
            return Ok(());
        }
        self.0.extend(self.0.starts_with('{').then_some('}'));
        let pushed = column.push(Value::Json(&self.0));
        self.0.clear();
        pushed.map_err(Fault::new)
    }
}

pub struct Rows<'a> {
    pub decoder: &'a Decoder,
    pub extra: Extra,
    output: Output<'a>,
    columns: Vec<Builder<'a>>,
    extras: Builder<'a>,
    accepted: usize,
    /// The events and the bytes seen since the last batch, rejects included.
    seen: (usize, usize),
    /// The line of each row and its text in `texts`, kept while a computed column may yet reject it.
    origins: Vec<(u64, std::ops::Range<usize>)>,
    texts: Vec<u8>,
}

impl<'a> Rows<'a> {
    pub fn new(output: Output<'a>) -> Self {
        let decoder = output.decoder;
        Self {
            decoder,
            extra: Extra::default(),
            output,
            columns: decoder.stream.columns.iter().map(|c| Builder::new(c.kind, &decoder.time)).collect(),
            extras: Builder::new(ColumnType::Json, &decoder.time),
            accepted: 0,
            seen: (0, 0),
            origins: Vec::new(),
            texts: Vec::new(),
        }
    }

    #[inline]
    pub fn kind(&self, index: usize) -> ColumnType {
        self.columns[index].kind()
    }

    /// As [`Builder::push_plain`], for a column that the current event has not set.
    #[inline(always)]
    pub fn set_plain(&mut self, index: usize, json: &[u8]) -> Option<usize> {
        let builder = &mut self.columns[index];
        if builder.len() > self.accepted { None } else { builder.push_plain(json) }
    }

    /// Gives the current event its value for a column.
    #[inline]
    pub fn set(&mut self, index: usize, value: Option<Value>) -> Result<(), Fault> {
        let (builder, column) = (&mut self.columns[index], &self.decoder.stream.columns[index]);
        if builder.len() > self.accepted {
            return Err(Fault::twice(&column.name));
        }
        match (value, self.decoder.required[index]) {
            (Some(value), _) => builder.push(value).map_err(|message| Fault::in_column(column, message)),
            (None, Some(why)) if self.extra.0 != hidden::TOMBSTONE => Err(Fault::missing(column, why)),
            (None, _) => {
                builder.push_null();
                Ok(())
            }
        }
    }

    /// Ends the event whose text is `lines.text[start..end]`. It is still rejected if it lacks a value.
    #[inline]
    pub fn accept(&mut self, lines: &mut Lines, start: usize, end: usize) -> Result<()> {
        if let Err(fault) = self.fill() {
            return self.reject(lines, start, end, fault);
        }
        self.accepted += 1;
        if !self.decoder.computed.is_empty() {
            self.origins.push((lines.at(start), self.texts.len()..self.texts.len() + end - start));
            self.texts.extend_from_slice(&lines.text[start..end]);
        }
        if self.accepted == SAMPLE_ROWS {
            let coming = (lines.text.len() - end).min(BATCH_BYTES).div_ceil(self.seen.1.max(1));
            let builders = self.columns.iter_mut().chain([&mut self.extras]);
            builders.for_each(|builder| builder.expect(coming.min(BATCH_ROWS / SAMPLE_ROWS)));
        }
        self.count(end - start)
    }

    pub fn reject(&mut self, lines: &mut Lines, start: usize, end: usize, fault: Fault) -> Result<()> {
        self.columns.iter_mut().for_each(|builder| builder.truncate(self.accepted));
        self.extra.0.clear();
        if self.output.on_error == OnError::Refuse && !self.origins.is_empty() {
            // An earlier event may fail in a computed column, and the first fault is the one to report.
            self.flush()?;
        }
        self.output.reject(lines.at(start), fault, &lines.text[start..end])?;
        self.count(end - start)
    }

    pub fn flush(&mut self) -> Result<()> {
        let builders = self.columns.iter_mut().chain([&mut self.extras]);
        let columns = builders.map(Builder::finish).collect::<Result<_>>()?;
        (self.accepted, self.seen) = (0, (0, 0));
        self.output.send(columns, Faults::new(), |row| {
            let (line, text) = self.origins.get(row).cloned().unwrap_or_default();
            Ok((line, self.texts[text].to_vec()))
        })?;
        self.origins.clear();
        self.texts.clear();
        Ok(())
    }

    #[inline]
    fn fill(&mut self) -> Result<(), Fault> {
        for index in 0..self.columns.len() {
            if self.columns[index].len() > self.accepted {
                continue;
            }
            match self.decoder.stream.columns[index].computed {
                Some(_) => self.columns[index].push_null(),
                None => self.set(index, None)?,
            }
        }
        self.extra.close(&mut self.extras)
    }

    #[inline]
    fn count(&mut self, bytes: usize) -> Result<()> {
        self.seen = (self.seen.0 + 1, self.seen.1 + bytes);
        if self.seen.0 >= BATCH_ROWS || self.seen.1 >= BATCH_BYTES { self.flush() } else { Ok(()) }
    }
}
