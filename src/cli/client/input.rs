//! Input of events: its compression and its format are told from its first bytes, not from a name.

use std::io::{self, BufRead, BufReader, Read};

use dovetail_formats::Compression;

use crate::cli::arguments::{InputFormat, Sending};

pub const BOM: &[u8] = b"\xef\xbb\xbf";

pub struct Input {
    /// The events, decompressed.
    pub events: Box<dyn Read + Send>,
    pub format: InputFormat,
    pub compression: Option<Compression>,
}

impl Input {
    pub fn open(source: impl Read + Send + 'static, format: Option<InputFormat>) -> io::Result<Self> {
        let (head, source) = peek(Box::new(source))?;
        let compression = Compression::of(&head);
        let (head, events) = match compression {
            Some(compression) => peek(compression.reader(BufReader::new(source))?)?,
            None => (head, source),
        };
        Ok(Self { events, format: format.unwrap_or_else(|| recognize(&head)), compression })
    }

    pub fn content_type(&self) -> &'static str {
        match self.format {
            InputFormat::Json => "application/x-ndjson",
            InputFormat::Csv => "text/csv",
            InputFormat::Tsv => "text/tab-separated-values",
            InputFormat::Arrow => "application/vnd.apache.arrow.stream",
            InputFormat::Parquet => "application/vnd.apache.parquet",
        }
    }
}

pub fn on_error(sending: &Sending) -> &'static str {
    if sending.skip_errors { "skip" } else { "refuse" }
}

/// Reads just enough to tell a format, since live input may send no more for a long time. The returned
/// reader starts from the beginning.
fn peek(source: Box<dyn Read + Send>) -> io::Result<(Vec<u8>, Box<dyn Read + Send>)> {
    let mut source = BufReader::new(source);
    let mut head = Vec::new();
    while content(&head).len() < 4 {
        let more = source.fill_buf()?;
        let length = more.len();
        if length == 0 {
            break;
        }
        head.extend_from_slice(more);
        source.consume(length);
    }
    Ok((head.clone(), Box::new(io::Cursor::new(head).chain(source))))
}

fn content(head: &[u8]) -> &[u8] {
    head.strip_prefix(BOM).unwrap_or(head).trim_ascii_start()
}

/// The server finds the delimiter of delimited text by itself.
fn recognize(head: &[u8]) -> InputFormat {
    match content(head) {
        [b'P', b'A', b'R', b'1', ..] => InputFormat::Parquet,
        [0xff, 0xff, 0xff, 0xff, ..] => InputFormat::Arrow,
        [] | [b'{' | b'[', ..] => InputFormat::Json,
        _ => InputFormat::Csv,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_format_shows_through_compression_and_nothing_is_lost() {
        for (plain, format) in [("\u{feff}\n {\"v\": 1}", InputFormat::Json), ("v\n1", InputFormat::Csv)] {
            for sent in [plain.as_bytes().to_vec(), zstd::encode_all(plain.as_bytes(), 1).unwrap()] {
                let input = Input::open(io::Cursor::new(sent), None).unwrap();
                assert_eq!(input.format, format);
                assert_eq!(io::read_to_string(input.events).unwrap(), plain);
            }
        }
    }
}
