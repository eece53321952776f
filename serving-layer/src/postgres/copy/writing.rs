//! Rows in the formats of `COPY`, byte for byte as Postgres writes them.

use datafusion_postgres::pgwire::messages::data::DataRow;
use dovetail_shared_logic::statement::{CopyFormat, CopyOptions};

pub(super) fn row(row: &DataRow, options: &CopyOptions, out: &mut Vec<u8>) {
    let mut values = &row.data[..];
    if options.format == CopyFormat::Binary {
        out.extend_from_slice(&row.field_count.to_be_bytes());
        out.extend_from_slice(values);
    } else {
        out.extend(line(std::iter::from_fn(|| super::field(&mut values)), options));
    }
}

pub(super) fn line<'a>(values: impl Iterator<Item = Option<&'a [u8]>>, options: &CopyOptions) -> Vec<u8> {
    let (values, mut line) = (values.collect::<Vec<_>>(), Vec::new());
    for &value in &values {
        match value {
            // Alone on a line, it would mark the end of the data.
            Some(b"\\.") if options.format == CopyFormat::Csv && values.len() == 1 => {
                line.extend([options.quote, b'\\', b'.', options.quote]);
            }
            None => line.extend_from_slice(options.null.as_bytes()),
            Some(value) if options.format == CopyFormat::Csv => quoted(value, options, &mut line),
            Some(value) => value.iter().for_each(|&byte| escaped(byte, options.delimiter, &mut line)),
        }
        line.push(options.delimiter);
    }
    line.pop();
    line.push(b'\n');
    line
}

fn quoted(value: &[u8], options: &CopyOptions, out: &mut Vec<u8>) {
    let CopyOptions { delimiter, quote, escape, ref null, .. } = *options;
    let is_special = |byte: &u8| [delimiter, quote, b'\n', b'\r'].contains(byte);
    if value != null.as_bytes() && !value.iter().any(is_special) {
        return out.extend_from_slice(value);
    }
    out.push(quote);
    for &byte in value {
        out.extend((byte == quote || byte == escape).then_some(escape));
        out.push(byte);
    }
    out.push(quote);
}

fn escaped(byte: u8, delimiter: u8, out: &mut Vec<u8>) {
    match byte {
        8..=13 => out.extend([b'\\', b"btnvfr"[usize::from(byte - 8)]]),
        _ if byte == b'\\' || byte == delimiter => out.extend([b'\\', byte]),
        _ => out.push(byte),
    }
}
