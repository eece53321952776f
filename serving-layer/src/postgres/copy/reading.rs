//! Rows from the formats of `COPY`. Its CSV is not that of a request: there is no header to go by, and quotes tell an empty
//! text from NULL.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringBuilder};
use bytes::Buf;
use datafusion::common::ScalarValue;
use dovetail_formats::results::Text;
use dovetail_shared_logic::Error;
use dovetail_shared_logic::catalog::Column;
use dovetail_shared_logic::statement::{CopyFormat, CopyOptions};

use crate::postgres::error::{Cause, Reply};
use crate::postgres::parameters;
use crate::postgres::rows::wire_type;

type Row = Vec<Option<Vec<u8>>>;
type Read<T> = Result<T, &'static str>;

const CUT_OFF: &str = "the data breaks off";

pub(super) fn rows(mut data: &[u8], columns: &[Column], options: &CopyOptions) -> Reply<RecordBatch> {
    let is_binary = options.format == CopyFormat::Binary;
    data = match is_binary {
        true => after_signature(data)
            .ok_or_else(|| Cause::BadCopy.with("the data is not in COPY's binary format"))?,
        false => data.strip_prefix("\u{feff}".as_bytes()).unwrap_or(data),
    };
    let mut builders: Vec<_> = columns.iter().map(|_| StringBuilder::with_capacity(0, 0)).collect();
    for number in usize::from(is_binary || !options.has_header).. {
        let fault = |fault: &str| Cause::BadCopy.with(format!("row {number}: {fault}"));
        let row =
            if is_binary { binary_row(&mut data, columns) } else { line(&mut data, options, columns.len()) };
        let Some(row) = row.map_err(fault)? else { break };
        if row.len() != columns.len() {
            return Err(fault(&format!("it does not have {} values, one for each column", columns.len())));
        }
        for (builder, value) in builders.iter_mut().zip(row).filter(|_| number > 0) {
            builder.append_option(
                value.map(String::from_utf8).transpose().map_err(|_| fault("the text is not UTF-8"))?,
            );
        }
    }
    let texts = columns
        .iter()
        .zip(&mut builders)
        .map(|(column, texts)| (&column.name, Arc::new(texts.finish()) as ArrayRef));
    Ok(RecordBatch::try_from_iter(texts).map_err(Error::from)?)
}

fn after_signature(data: &[u8]) -> Option<&[u8]> {
    let mut rest = data.strip_prefix(super::SIGNATURE)?.strip_prefix(&[0; 4])?;
    super::field(&mut rest).map(|_| rest)
}

fn binary_row(data: &mut &[u8], columns: &[Column]) -> Read<Option<Row>> {
    if data.is_empty() || *data == [0xFF; 2] {
        return Ok(None);
    } else if usize::try_from(data.try_get_i16().or(Err(CUT_OFF))?) != Ok(columns.len()) {
        return Ok(Some(Vec::new()));
    }
    let text = |value: ScalarValue| Some(Text::new(&value.to_array().ok()?).ok()?.of(0).into());
    let value = |column: &Column| {
        let Some(bytes) = super::field(data).ok_or(CUT_OFF)? else { return Ok(None) };
        let value = parameters::from_binary(&wire_type(&column.kind.data_type()), bytes);
        value.and_then(text).map(Some).ok_or("a value does not have the binary form of its column's type")
    };
    columns.iter().map(value).collect::<Read<_>>().map(Some)
}

/// It stops one value past `columns`.
fn line(data: &mut &[u8], options: &CopyOptions, columns: usize) -> Read<Option<Row>> {
    if matches!(*data, b"" | b"\\." | b"\\.\n" | b"\\.\r\n") {
        return Ok(None);
    }
    let mut row = Vec::new();
    while row.len() <= columns {
        let (start, mut value) = (*data, Vec::new());
        while let Some((&byte, rest)) =
            data.split_first().filter(|(byte, _)| ![options.delimiter, b'\n', b'\r'].contains(byte))
        {
            *data = rest;
            match options.format {
                CopyFormat::Csv if byte == options.quote => quoted(data, options, &mut value)?,
                CopyFormat::Text if byte == b'\\' => value.push(escaped(data)?),
                _ => value.push(byte),
            }
        }
        row.push((start[..start.len() - data.len()] != *options.null.as_bytes()).then_some(value));
        if data.starts_with(b"\r\n") {
            data.advance(1);
        }
        if data.split_off_first() != Some(&options.delimiter) {
            break;
        }
    }
    Ok(Some(row))
}

/// Reads on from an opening quote to the closing one.
fn quoted(data: &mut &[u8], options: &CopyOptions, value: &mut Vec<u8>) -> Read<()> {
    loop {
        let &byte = data.split_off_first().ok_or("a quote is never closed")?;
        if byte == options.escape
            && data.first().is_some_and(|next| [options.quote, options.escape].contains(next))
        {
            value.push(data.get_u8());
        } else if byte == options.quote {
            return Ok(());
        } else {
            value.push(byte);
        }
    }
}

/// Reads on from a backslash.
fn escaped(data: &mut &[u8]) -> Read<u8> {
    let mut digits = |skipped: usize, radix: u32, most: usize| {
        let digits = data.iter().skip(skipped).take(most).map_while(|&byte| char::from(byte).to_digit(radix));
        let (count, value) = digits.fold((0, 0), |(count, value), digit| (count + 1, value * radix + digit));
        let is_number = count > 0 && (skipped == 0 || data[0] == b'x');
        is_number.then(|| data.advance(skipped + count)).map(|()| value as u8)
    };
    if let Some(byte) = digits(0, 8, 3).or_else(|| digits(1, 16, 2)) {
        return Ok(byte);
    }
    let &byte = data.split_off_first().ok_or(CUT_OFF)?;
    Ok(b"btnvfr".iter().position(|&letter| letter == byte).map_or(byte, |index| 8 + index as u8))
}
