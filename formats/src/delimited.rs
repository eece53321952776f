//! Reads the rows of CSV and TSV under their header.

use csv::ByteRecord;
use memchr::{memchr, memchr2};

use super::column::{Value, refusal};
use super::header::{self, Header, Target};
use super::output::{Fault, Output};
use super::rows::Rows;
use super::window::{BOM, Lines, Parser};
use dovetail_shared_logic::{Error, Result};

pub struct Delimited<'a> {
    rows: Rows<'a>,
    usual_delimiter: u8,
    header: Option<Header>,
}

impl<'a> Delimited<'a> {
    pub fn new(output: Output<'a>, usual_delimiter: u8) -> Self {
        Self { rows: Rows::new(output), usual_delimiter, header: None }
    }
}

impl Parser for Delimited<'_> {
    fn parse(&mut self, lines: &mut Lines, stop: usize) -> Result<usize> {
        let text = lines.text;
        let (header, first) = match &mut self.header {
            Some(header) => (&*header, 0),
            None if text.strip_prefix(BOM).unwrap_or(text).trim_ascii().is_empty() => return Ok(stop),
            slot @ None => {
                let (header, end) = Header::find(self.rows.decoder, lines, self.usual_delimiter)?;
                check_quotes(&header.text, header.delimiter).map_err(|fault| fault.at(lines.at(0)))?;
                (&*slot.insert(header), end)
            }
        };
        let mut reader = header::reader(&text[first..], header.delimiter);
        let (mut record, mut scratch, mut at) = (ByteRecord::new(), Scratch::default(), first);
        while reader.read_byte_record(&mut record).map_err(|error| Error::invalid(error.to_string()))? {
            let next = first + reader.position().byte() as usize;
            let (start, end) = header::content(text, at, next);
            if start >= stop {
                return Ok(start);
            }
            at = next;
            lines.check_size(start, end)?;
            let row = &text[start..end];
            let read = match check_quotes(row, header.delimiter) {
                // The quote may have swallowed any number of good rows, so skipping would lose them.
                Err(fault) if memchr2(b'\n', b'\r', row).is_some() => return Err(fault.at(lines.at(start))),
                Err(fault) => Err(fault),
                Ok(()) if record.iter().all(|field| field.trim_ascii().is_empty()) => continue,
                // Joined files repeat their header. With one field it could as well be an event.
                Ok(()) if header.targets.len() > 1 && row == header.text => continue,
                Ok(()) if std::str::from_utf8(row).is_err() => Err(Fault::not_utf8()),
                Ok(()) if header.is_spaced => {
                    // The value may go on in the next lines, which must not pass for events.
                    split_spaced(row, header.delimiter, &mut record)
                        .map_err(|fault| fault.at(lines.at(start)))?;
                    read_row(&record, header, &mut self.rows, &mut scratch)
                }
                Ok(()) => read_row(&record, header, &mut self.rows, &mut scratch),
            };
            match read {
                Ok(()) => self.rows.accept(lines, start, end)?,
                Err(fault) => self.rows.reject(lines, start, end, fault)?,
            }
        }
        Ok(text.len())
    }

    fn finish(mut self, _line: impl FnOnce() -> u64) -> Result<()> {
        self.rows.flush()
    }
}

#[derive(Default)]
struct Scratch {
    number: String,
    json: Vec<u8>,
}

fn read_row(
    record: &ByteRecord,
    header: &Header,
    rows: &mut Rows,
    scratch: &mut Scratch,
) -> Result<(), Fault> {
    let (found, wanted) = (record.len(), header.targets.len());
    if found < wanted || record.iter().skip(wanted).any(|field| !field.trim_ascii().is_empty()) {
        return Err(Fault::new(format!(
            "the header has {wanted} fields but the row has {found}: give every field, even if it is empty, \
             and put quotes around values that hold the delimiter"
        )));
    }
    let stream = &rows.decoder.stream;
    let mark = stream.options.decimal_mark;
    for (field, target) in record.iter().zip(&header.targets) {
        let trimmed = field.trim_ascii();
        let null =
            field.is_empty() || stream.options.null_values.iter().any(|null| null.as_bytes() == trimmed);
        match *target {
            Target::Column(index) if null => rows.set(index, None)?,
            Target::Column(index) => {
                let unclear = |reason| Fault::in_column(&stream.columns[index], refusal(field, reason));
                let value = header.dialect.read(field, rows.kind(index), mark, &mut scratch.number);
                rows.set(index, value.map_err(unclear)?.map(Value::Scalar))?;
            }
            Target::Extra(ref key) if !null => {
                let text = std::str::from_utf8(field).map_err(|_| Fault::not_utf8())?;
                scratch.json.clear();
                scratch.json.extend(header.dialect.tag(text, mark, &mut scratch.number).bytes());
                serde_json::to_writer(&mut scratch.json, text).map_err(|e| Fault::new(e.to_string()))?;
                rows.extra.push(key, std::str::from_utf8(&scratch.json).map_err(|_| Fault::not_utf8())?);
            }
            Target::Extra(_) | Target::Nowhere => {}
        }
    }
    Ok(())
}

/// The csv crate reads on through any misplaced quote, which would join rows in silence.
fn check_quotes(row: &[u8], delimiter: u8) -> Result<(), Fault> {
    let mut at = 0;
    while let Some(found) = memchr(b'"', &row[at..]) {
        let opens_field = at + found == 0 || row[at + found - 1] == delimiter;
        at += found + 1;
        // A quote elsewhere, as in 12" pizza, is ordinary text.
        if opens_field {
            at += quoted_length(&row[at..], delimiter).ok_or_else(unclosed)?;
        }
    }
    Ok(())
}

/// Splits a row again, without the space after each delimiter. The csv crate cannot skip it.
fn split_spaced(mut row: &[u8], delimiter: u8, record: &mut ByteRecord) -> Result<(), Fault> {
    record.clear();
    loop {
        let length = if let Some(quoted) = row.strip_prefix(b"\"") {
            let length = quoted_length(quoted, delimiter).ok_or_else(unclosed)?;
            record
                .push_field(String::from_utf8_lossy(&quoted[..length - 1]).replace("\"\"", "\"").as_bytes());
            length + 1
        } else {
            let length = memchr(delimiter, row).unwrap_or(row.len());
            record.push_field(&row[..length]);
            length
        };
        let Some(rest) = row.get(length + 1..) else { return Ok(()) };
        row = rest.strip_prefix(b" ").unwrap_or(rest);
    }
}

fn unclosed() -> Fault {
    Fault::new(
        "a quote is not closed at the end of its field: close it, and double each quote inside a quoted value",
    )
}

/// The length of a quoted field after its first quote, if it is closed where it ends.
fn quoted_length(text: &[u8], delimiter: u8) -> Option<usize> {
    let mut at = 0;
    loop {
        at += memchr(b'"', &text[at..])? + 1;
        match text.get(at) {
            Some(b'"') => at += 1,
            next => return next.is_none_or(|&next| next == delimiter).then_some(at),
        }
    }
}
