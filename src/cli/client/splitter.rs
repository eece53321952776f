//! Cuts input that arrives in arbitrary pieces into parts that hold whole events.

use std::mem;

use super::input::BOM;
use crate::cli::arguments::InputFormat;

/// After which lines a part may end.
#[derive(Clone, Copy)]
enum Rule {
    /// JSON, until its first line shows how it is laid out.
    Undecided,
    EveryLine,
    /// Pretty-printed objects: after a brace that is not indented.
    OuterBrace,
    /// Delimited text: after a line break that is not inside quotes.
    Record {
        quoted: bool,
    },
    /// A JSON array, Arrow or Parquet: only the whole makes sense.
    Never,
}

pub struct Splitter {
    rule: Rule,
    buffer: Vec<u8>,
    /// The bytes of `buffer` that are whole lines, and those that are whole events.
    scanned: usize,
    whole: usize,
}

impl Splitter {
    pub fn new(format: InputFormat) -> Self {
        let rule = match format {
            InputFormat::Json => Rule::Undecided,
            InputFormat::Csv | InputFormat::Tsv => Rule::Record { quoted: false },
            InputFormat::Arrow | InputFormat::Parquet => Rule::Never,
        };
        Self { rule, buffer: Vec::new(), scanned: 0, whole: 0 }
    }

    pub fn push(&mut self, piece: &[u8]) {
        let offset = self.buffer.len();
        self.buffer.extend_from_slice(piece);
        for end in memchr::memchr_iter(b'\n', piece).map(|at| offset + at + 1) {
            if self.rule.ends_event(&self.buffer[self.scanned..end]) {
                self.whole = end;
            }
            self.scanned = end;
        }
    }

    pub fn whole_bytes(&self) -> usize {
        self.whole
    }

    pub fn held_bytes(&self) -> usize {
        self.buffer.len()
    }

    /// The whole events so far.
    pub fn take(&mut self) -> Vec<u8> {
        let rest = self.buffer.split_off(self.whole);
        self.scanned -= mem::take(&mut self.whole);
        mem::replace(&mut self.buffer, rest)
    }

    /// All that is left when the input has ended.
    pub fn finish(self) -> Vec<u8> {
        self.buffer
    }
}

impl Rule {
    fn ends_event(&mut self, line: &[u8]) -> bool {
        let line = line.strip_prefix(BOM).unwrap_or(line);
        match self {
            Self::Undecided => {
                *self = match line.trim_ascii() {
                    [] => return false,
                    [b'[', ..] => Self::Never,
                    [b'{', .., b'}'] => Self::EveryLine,
                    _ => Self::OuterBrace,
                };
                self.ends_event(line)
            }
            Self::EveryLine => true,
            Self::OuterBrace => matches!(line.trim_ascii_end(), [b'}'] | [b'{', .., b'}']),
            Self::Record { quoted } => {
                *quoted = ends_in_quotes(line, *quoted);
                !*quoted
            }
            Self::Never => false,
        }
    }
}

/// A quote opens a field only at the field's start, so that `5" nail` opens nothing. The second quote
/// of a doubled one counts as opening again.
fn ends_in_quotes(line: &[u8], mut quoted: bool) -> bool {
    let mut closed_at = None;
    for at in memchr::memchr_iter(b'"', line) {
        if quoted {
            (quoted, closed_at) = (false, Some(at));
        } else {
            quoted = at == 0 || closed_at == Some(at - 1) || matches!(line[at - 1], b',' | b';' | b'\t');
        }
    }
    quoted
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The parts of `text` when it arrives a byte at a time.
    fn parts(format: InputFormat, text: &str) -> Vec<String> {
        let mut splitter = Splitter::new(format);
        let mut parts = Vec::new();
        for byte in text.bytes() {
            splitter.push(&[byte]);
            parts.push(splitter.take());
        }
        parts.push(splitter.finish());
        parts
            .into_iter()
            .filter(|part| !part.is_empty())
            .map(|part| String::from_utf8(part).unwrap())
            .collect()
    }

    #[test]
    fn no_event_is_cut_in_two() {
        let cases: [(InputFormat, &[&str]); 4] = [
            (InputFormat::Json, &["\n{\"a\": 1}\n", "{\"broken\n", "{\"a\": 2}"]),
            (InputFormat::Json, &["{\n \"a\": {\n }\n}\n", "{\n}\n"]),
            (InputFormat::Json, &["[\n{\"a\": 1}\n,\n{\"a\": 2}\n]\n"]),
            (InputFormat::Csv, &["a,b\n", "1,\"two \"\"\n lines\"\n", "2,5\" nail\n", "3,\"\"\n", "4,x"]),
        ];
        for (format, expected) in cases {
            assert_eq!(parts(format, &expected.concat()), expected);
        }
    }
}
