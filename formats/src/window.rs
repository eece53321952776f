//! Shows text of any length to a parser, one window at a time.
//!
//! A parser starts an event only where the window is sure to hold all of it, so no parser has to
//! resume inside an event, and a body gives the same result whole or in windows.

use std::io::{self, Read};

use super::{EventLimits, MAX_EVENT_BYTES, too_large};
use dovetail_shared_logic::{Error, Result};

pub const BOM: &[u8] = "\u{feff}".as_bytes();

/// What a window holds past the start of its last event: the largest event, and room to look beyond.
const MARGIN: usize = MAX_EVENT_BYTES + 4096;

pub trait Parser {
    /// Decodes the events that start before `stop`, and returns where the next window must begin.
    fn parse(&mut self, lines: &mut Lines, stop: usize) -> Result<usize>;

    /// Ends the input, whose last line is `line`.
    fn finish(self, line: impl FnOnce() -> u64) -> Result<()>;
}

/// A window, with line numbers counted only when they are asked for.
pub struct Lines<'a> {
    pub text: &'a [u8],
    pub limits: EventLimits,
    counted: usize,
    line: u64,
}

impl<'a> Lines<'a> {
    pub fn from_line(text: &'a [u8], line: u64) -> Self {
        Self { text, limits: EventLimits::HIGHEST, counted: 0, line }
    }

    /// The line of a byte. Calls must go from the start of the window to its end.
    pub fn at(&mut self, offset: usize) -> u64 {
        let (text, from) = (self.text, self.counted);
        let part = &text[from..offset.max(from)];
        let lone_returns =
            memchr::memchr_iter(b'\r', part).filter(|at| text.get(from + at + 1) != Some(&b'\n'));
        self.line += (memchr::memchr_iter(b'\n', part).count() + lone_returns.count()) as u64;
        self.counted += part.len();
        self.line
    }

    /// An event past the limit cannot be kept as a reject either, so it refuses the whole input.
    #[inline]
    pub fn check_size(&mut self, start: usize, end: usize) -> Result<()> {
        if end - start <= self.limits.bytes.min(MAX_EVENT_BYTES) {
            return Ok(());
        }
        let line = self.at(start);
        let message = format!("line {line}: {}", self.limits.too_long());
        Err(Error { line: Some(line), ..too_large(message) })
    }
}

pub fn whole(parser: impl Parser, text: &[u8], limits: EventLimits) -> Result<()> {
    last(parser, Lines { text, limits, counted: 0, line: 1 })
}

pub fn slide(mut parser: impl Parser, reader: &mut dyn Read, limits: EventLimits) -> Result<()> {
    const WINDOW: usize = 2 * MARGIN;
    let (mut text, mut line) = (Vec::new(), 1);
    loop {
        reader.take((WINDOW - text.len()) as u64).read_to_end(&mut text).map_err(unreadable)?;
        let mut lines = Lines { text: &text, limits, counted: 0, line };
        if text.len() < WINDOW {
            return last(parser, lines);
        }
        let used = parser.parse(&mut lines, WINDOW - MARGIN)?;
        line = lines.at(used);
        text.drain(..used);
    }
}

fn last(mut parser: impl Parser, mut lines: Lines) -> Result<()> {
    let text = lines.text;
    parser.parse(&mut lines, text.len())?;
    parser.finish(|| lines.at(text.trim_ascii_end().len()))
}

/// Tells damaged compression, which is the sender's to mend, from a failure of storage.
pub fn unreadable(error: io::Error) -> Error {
    // zstd reports damage as `Other`, which the operating system never does.
    use io::ErrorKind::{InvalidData, InvalidInput, Other, UnexpectedEof};
    match error.downcast::<Error>() {
        Ok(ours) => ours,
        Err(error) if matches!(error.kind(), InvalidData | InvalidInput | Other | UnexpectedEof) => {
            Error::invalid(format!("the input is damaged or cut off ({error}): send it again"))
        }
        Err(error) => error.into(),
    }
}
