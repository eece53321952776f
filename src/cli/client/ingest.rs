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
use dovetail_formats::{HEADER_LINES, NO_HEADER};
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
    #[serde(default)]
    header_bytes: usize,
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
    /// The lines of delimited text up to its header, which every request starts with. Until the server has found an
    /// event, all lines so far.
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
            self.send(&splitter.take(), false)?;
        }
        self.send(&splitter.finish(), true)
    }

    fn send(&mut self, part: &[u8], is_last: bool) -> Result<()> {
        let body = [&self.header, part].concat();
        let receipt = match self.post(&body) {
            Err(error) if self.needs_header && !is_last && header_may_follow(&body, &error) => {
                self.header = body;
                return Ok(());
            }
            reply => reply.map_err(|error| self.locate(error))?,
        };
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
        if !self.needs_header {
            self.lines_sent += count_lines(part);
        } else if receipt.accepted + receipt.rejected_count == 0 {
            // What passes for the header so far may be a title that names a column.
            self.header = body;
        } else {
            let (header, events) = body.split_at(receipt.header_bytes.min(body.len()));
            (self.header, self.lines_sent, self.needs_header) = (header.to_vec(), count_lines(events), false);
        }
        Ok(())
    }

    fn post(&self, body: &[u8]) -> Result<Receipt> {
        self.client.insist(
            &format!("{}?on_error={}", self.path, self.on_error),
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

/// A title may stand above the header, and live input may pause between the two.
fn header_may_follow(sent: &[u8], error: &anyhow::Error) -> bool {
    let lines = sent.split(|&byte| byte == b'\n').filter(|line| !line.trim_ascii().is_empty());
    error.downcast_ref::<Refusal>().is_some_and(|refusal| refusal.message.contains(NO_HEADER))
        && lines.count() < HEADER_LINES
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
