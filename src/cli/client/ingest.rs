//! `dovetail ingest`: sends input of any length as a series of requests.
//!
//! Each request is stored whole or not at all, but the input is not: an error leaves the earlier
//! requests in place, and says up to which line.

use std::fs::File;
use std::io::{self, Read};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use dovetail_formats::HEADER_LINES;
use serde::Deserialize;

use super::http::{Client, Refusal, segment};
use super::input::{self, Input};
use super::output;
use super::splitter::Splitter;
use crate::cli::arguments::{Ingest, InputFormat};

const REQUEST_BYTES: usize = 4 << 20;
/// What the server takes in one request.
const MAX_REQUEST_BYTES: usize = 256 << 20;
/// How long a live event waits for others to share its request.
const GATHER_TIME: Duration = Duration::from_millis(50);

#[derive(Deserialize)]
struct Receipt {
    accepted: u64,
    rejected: Vec<Reject>,
    rejected_count: u64,
}

#[derive(Deserialize)]
pub struct Reject {
    pub line: u64,
    pub message: String,
}

pub fn run(arguments: &Ingest) -> Result<()> {
    let format = arguments.sending.input_format;
    let (name, input, is_live) = match arguments.file.as_ref().filter(|path| path.as_os_str() != "-") {
        Some(path) => {
            let input = File::open(path).and_then(|file| Input::open(file, format));
            (path.display().to_string(), input, !path.is_file())
        }
        None => ("standard input".to_owned(), Input::open(io::stdin(), format), true),
    };
    let input = input.with_context(|| format!("cannot read {name}"))?;
    let mut sender = Sender {
        client: Client::new(&arguments.sending.connection)?,
        path: format!("/v1/streams/{}/events", segment(&arguments.stream)),
        on_error: input::on_error(&arguments.sending),
        content_type: input.content_type(),
        name: &name,
        header: Vec::new(),
        needs_header: matches!(input.format, InputFormat::Csv | InputFormat::Tsv),
        lines_sent: 0,
        accepted: 0,
        rejected: 0,
    };
    if let Err(error) = sender.send_all(input, is_live) {
        if sender.accepted > 0 {
            let lines = count_lines(&sender.header) + sender.lines_sent;
            output::note(format_args!("the {} events up to line {lines} were stored", sender.accepted));
        }
        return Err(error.context(name.clone()));
    }
    output::report(format_args!("{} accepted, {} rejected", sender.accepted, sender.rejected))
}

struct Sender<'a> {
    client: Client,
    path: String,
    on_error: &'static str,
    content_type: &'static str,
    name: &'a str,
    /// The lines of delimited text up to its header, which every request starts with.
    header: Vec<u8>,
    needs_header: bool,
    /// The lines after the header that earlier requests held.
    lines_sent: u64,
    accepted: u64,
    rejected: u64,
}

impl Sender<'_> {
    fn send_all(&mut self, input: Input, is_live: bool) -> Result<()> {
        let mut splitter = Splitter::new(input.format);
        let pieces = read_in_background(input.events);
        while gather(&pieces, &mut splitter, is_live)? {
            let part = splitter.take();
            let events = self.learn_header(&part)?;
            if !events.is_empty() {
                self.send(events)?;
            }
        }
        self.send(&splitter.finish())
    }

    /// Moves lines from `part` to the header until it is complete, and returns the rest.
    ///
    /// A title may stand above the header, and only the server knows the columns that tell the two apart.
    /// So the header is the shortest run of lines that it takes, which holds no event.
    fn learn_header<'p>(&mut self, mut part: &'p [u8]) -> Result<&'p [u8]> {
        while self.needs_header
            && let Some(end) = memchr::memchr(b'\n', part)
        {
            let line;
            (line, part) = part.split_at(end + 1);
            self.header.extend_from_slice(line);
            if line.strip_prefix(input::BOM).unwrap_or(line).trim_ascii().is_empty() {
                continue;
            }
            let tried =
                self.header.split(|&byte| byte == b'\n').filter(|line| !line.trim_ascii().is_empty()).count();
            match self.post(&self.header, "on_error=refuse&wait=durable") {
                Ok(_) => {
                    self.needs_header = false;
                    return self.find_wider_header(line, part);
                }
                Err(error)
                    if tried < HEADER_LINES
                        && matches!(error.downcast_ref(), Some(Refusal { status: 400, .. })) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(part)
    }

    /// A line of a title may name a column too, as `Date,2026-03-01` does. The true header is then a wider line
    /// below it, which the server takes on its own. Returns what is left of `part`.
    fn find_wider_header<'p>(&mut self, found: &[u8], mut part: &'p [u8]) -> Result<&'p [u8]> {
        let width = |line: &[u8]| {
            line.split(|byte| b",;\t".contains(byte)).filter(|field| !field.trim_ascii().is_empty()).count()
        };
        let (mut widest, mut end) = (width(found), 0);
        for line in part.split_inclusive(|&byte| byte == b'\n').take(HEADER_LINES) {
            end += line.len();
            if width(line) <= widest || self.probe(line)?.is_none() {
                continue;
            }
            let lines = &part[..end];
            let Some(receipt) = self.probe(&[&self.header, lines].concat())? else { continue };
            if receipt.accepted > 0 {
                (self.accepted, self.lines_sent) = (receipt.accepted, count_lines(lines));
                return Ok(&part[end..]);
            }
            self.header.extend_from_slice(lines);
            (part, widest, end) = (&part[end..], width(line), 0);
        }
        Ok(part)
    }

    /// Sends lines that may be no more than a header. `None` means that they are not well-formed.
    fn probe(&self, lines: &[u8]) -> Result<Option<Receipt>> {
        match self.post(lines, "on_error=refuse") {
            Err(error) if matches!(error.downcast_ref(), Some(Refusal { status: 400, .. })) => Ok(None),
            reply => reply.map(Some),
        }
    }

    fn send(&mut self, events: &[u8]) -> Result<()> {
        let parameters = format!("on_error={}", self.on_error);
        let receipt =
            self.post(&[&self.header, events].concat(), &parameters).map_err(|error| self.locate(error))?;
        for reject in &receipt.rejected {
            output::note(format_args!(
                "{}: line {}: {}",
                self.name,
                reject.line + self.lines_sent,
                reject.message
            ));
        }
        self.accepted += receipt.accepted;
        self.rejected += receipt.rejected_count;
        self.lines_sent += count_lines(events);
        Ok(())
    }

    fn post(&self, body: &[u8], parameters: &str) -> Result<Receipt> {
        self.client.insist(
            &format!("{}?{parameters}", self.path),
            &[("Content-Type", self.content_type)],
            body,
        )
    }

    /// Turns a line of the request into a line of the input.
    fn locate(&self, error: anyhow::Error) -> anyhow::Error {
        let Some(Refusal { line: Some(line), message, .. }) = error.downcast_ref() else { return error };
        let reason = message.strip_prefix(&format!("line {line}: ")).unwrap_or(message);
        anyhow!("line {}: {reason}", line + self.lines_sent)
    }
}

fn read_in_background(mut events: Box<dyn Read + Send>) -> Receiver<io::Result<Vec<u8>>> {
    let (sender, pieces) = mpsc::sync_channel(32);
    thread::spawn(move || {
        let mut buffer = vec![0; 256 << 10];
        loop {
            let piece = match events.read(&mut buffer) {
                Ok(0) => return,
                read => read.map(|length| buffer[..length].to_vec()),
            };
            if sender.send(piece).is_err() {
                return;
            }
        }
    });
    pieces
}

/// Reads until there is a request's worth of events, or a live one has waited enough. False at the end.
fn gather(pieces: &Receiver<io::Result<Vec<u8>>>, splitter: &mut Splitter, is_live: bool) -> Result<bool> {
    let mut deadline = None;
    while splitter.whole_bytes() < REQUEST_BYTES {
        if is_live && splitter.whole_bytes() > 0 {
            deadline.get_or_insert_with(|| Instant::now() + GATHER_TIME);
        }
        let piece = match deadline {
            Some(deadline) => pieces.recv_timeout(deadline.saturating_duration_since(Instant::now())),
            None => pieces.recv().map_err(RecvTimeoutError::from),
        };
        match piece {
            Ok(piece) => splitter.push(&piece?),
            Err(RecvTimeoutError::Timeout) => break,
            Err(RecvTimeoutError::Disconnected) => return Ok(false),
        }
        if splitter.held_bytes() > MAX_REQUEST_BYTES {
            bail!("this input cannot be cut into requests and is too large for one; use `dovetail load`");
        }
    }
    Ok(true)
}

fn count_lines(text: &[u8]) -> u64 {
    memchr::memchr_iter(b'\n', text).count() as u64
}
