//! `dovetail load`: one load per file, keyed by the file's content, so that a rerun adds nothing.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use anyhow::{Context, Result, bail};
use indicatif::ProgressBar;
use serde::Deserialize;
use twox_hash::XxHash3_128;
use ureq::SendBody;

use super::http::{self, Client, segment};
use super::ingest::Reject;
use super::input::{self, Input};
use super::output::{self, Progress};
use crate::cli::arguments::Load;

#[derive(Deserialize)]
struct Record {
    id: String,
    state: String,
    error: Option<String>,
    progress: Progress,
    accepted: u64,
    rejected: u64,
    rejects: Vec<Reject>,
    #[serde(default)]
    repeated: bool,
}

pub fn run(arguments: &Load) -> Result<()> {
    let client = Client::new(&arguments.sending.connection)?;
    for path in &arguments.files {
        let name = path.display();
        let record = load(&client, arguments, path).with_context(|| name.to_string())?;
        let Record { id, accepted, rejected, .. } = &record;
        if record.repeated {
            output::report(format_args!("{name}: already loaded as {id}, with {accepted} events"))?;
            continue;
        }
        for reject in &record.rejects {
            output::note(format_args!("{name}: line {}: {}", reject.line, reject.message));
        }
        output::report(format_args!("{name}: {accepted} accepted, {rejected} rejected, as load {id}"))?;
    }
    Ok(())
}

fn load(client: &Client, arguments: &Load, path: &Path) -> Result<Record> {
    let metadata = path.metadata()?;
    if !metadata.is_file() {
        bail!("a load needs a regular file, since it is read twice; `dovetail ingest` takes a pipe");
    }
    let input = Input::open(File::open(path)?, arguments.sending.input_format)?;
    let bar = output::progress_bar("")?;
    let stage = |verb: &str| {
        bar.set_message(format!("{verb} {}", path.display()));
        bar.set_position(0);
    };
    bar.set_length(metadata.len());

    stage("reading");
    let key = content_key(path, &bar)?;

    stage("sending");
    let length = metadata.len().to_string();
    let headers = [
        ("Content-Type", input.content_type()),
        ("Content-Encoding", input.compression.map_or("identity", |compression| compression.name())),
        ("Content-Length", &length),
        ("Idempotency-Key", &key),
        // A server that knows the key answers at once, and the file is never sent.
        ("Expect", "100-continue"),
    ];
    let route = format!(
        "/v1/streams/{}/loads?on_error={}",
        segment(&arguments.stream),
        input::on_error(&arguments.sending)
    );
    let file = SendBody::from_owned_reader(bar.wrap_read(File::open(path)?));
    let started: Record = http::parse(client.check(client.post(&route, &headers).send(file))?)?;

    stage("loading");
    let route = format!("/v1/loads/{}", started.id);
    let record: Record = output::with_progress(
        &bar,
        || client.read::<Record>(&route).ok().map(|record| record.progress),
        || client.read(&format!("{route}?wait=true")),
    )?;
    if record.state != "landed" {
        bail!("nothing was loaded: {}", record.error.unwrap_or(record.state));
    }
    Ok(Record { repeated: started.repeated, ..record })
}

fn content_key(path: &Path, bar: &ProgressBar) -> Result<String> {
    let mut file = BufReader::with_capacity(1 << 20, bar.wrap_read(File::open(path)?));
    let mut hasher = XxHash3_128::new();
    loop {
        let piece = file.fill_buf()?;
        let length = piece.len();
        if length == 0 {
            return Ok(format!("xxh3-{:032x}", hasher.finish_128()));
        }
        hasher.write(piece);
        file.consume(length);
    }
}
