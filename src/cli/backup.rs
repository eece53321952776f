//! `dovetail backup` and `dovetail restore`. The first is a client; the second works on a folder, with no server.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use chrono::Utc;
use dovetail_storage::backup::{self, Summary};
use indicatif::{ProgressBar, ProgressStyle};

use crate::cli::arguments::{Backup, Restore};
use crate::cli::client::http::Client;
use crate::cli::client::output;

const EXTENSION: &str = "backup";
const BUFFER_BYTES: usize = 256 << 10;

pub fn backup(arguments: &Backup) -> Result<()> {
    let client = Client::new(&arguments.connection)?;
    let mut path = arguments.destination.clone();
    if path.as_os_str() == "-" {
        if io::stdout().is_terminal() {
            bail!("a backup is not text; name a file, or redirect standard output");
        }
        let summary = download(&client, &mut io::stdout().lock())?;
        output::note(describe("standard output", &summary));
        return Ok(());
    }
    if path.is_dir() {
        path.push(format!("dovetail-{}.{EXTENSION}", Utc::now().format("%Y%m%dT%H%M%S%.3fZ")));
    } else if path.symlink_metadata().is_ok() {
        bail!("{} exists, and a backup overwrites nothing; choose another name", path.display());
    }
    let unwritable = || format!("cannot write {}", path.display());
    let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    // Only its owner can read it, and it gets its name only once it is whole and durable.
    let mut file =
        tempfile::Builder::new().suffix(".unfinished").tempfile_in(folder).with_context(unwritable)?;
    let summary = download(&client, &mut file)?;
    file.as_file().sync_all().with_context(unwritable)?;
    file.persist_noclobber(&path).with_context(unwritable)?;
    File::open(folder).and_then(|folder| folder.sync_all()).with_context(unwritable)?;
    output::report(describe(path.display(), &summary))
}

pub fn restore(arguments: &Restore) -> Result<()> {
    let (name, source): (String, Box<dyn Read>) = if arguments.source.as_os_str() == "-" {
        ("standard input".into(), Box::new(io::stdin()))
    } else {
        let path = find(&arguments.source)?;
        let file = File::open(&path).with_context(|| format!("cannot read {}", path.display()))?;
        (path.display().to_string(), Box::new(file))
    };
    let input = with_progress(source)?;
    if arguments.dry_run {
        let summary = backup::check(input).context(name.clone())?;
        return output::report(describe(name, &summary));
    }
    let summary =
        backup::restore(input, &arguments.data).with_context(|| format!("{name} was not restored"))?;
    output::report(describe(arguments.data.display(), &summary))
}

/// Copies a backup to `copy`, and checks it on the way.
fn download(client: &Client, copy: &mut dyn Write) -> Result<Summary> {
    let source = client.get("/v1/backup", &[])?.into_reader();
    let summary = backup::check(with_progress(Tee { source, copy })?).context("the backup failed")?;
    copy.flush().context("cannot write the backup")?;
    Ok(summary)
}

fn find(source: &Path) -> Result<PathBuf> {
    if !source.is_dir() {
        return Ok(source.to_owned());
    }
    let mut found = Vec::new();
    for entry in fs::read_dir(source).with_context(|| format!("cannot read {}", source.display()))? {
        found.extend(Some(entry?.path()).filter(|path| path.extension().is_some_and(|end| end == EXTENSION)));
    }
    match <[PathBuf; 1]>::try_from(found) {
        Ok([only]) => Ok(only),
        Err(found) => bail!("{} holds {} files named *.{EXTENSION}; name one", source.display(), found.len()),
    }
}

fn with_progress(source: impl Read) -> Result<impl BufRead> {
    let style = ProgressStyle::with_template("{spinner} {bytes} {bytes_per_sec} {elapsed}")?;
    Ok(BufReader::with_capacity(BUFFER_BYTES, ProgressBar::new_spinner().with_style(style).wrap_read(source)))
}

fn describe(name: impl std::fmt::Display, summary: &Summary) -> String {
    let Summary { taken_at, manifest, position } = summary;
    format!(
        "{name}: complete as of {}, at position {manifest}/{position}",
        taken_at.format("%Y-%m-%dT%H:%M:%SZ")
    )
}

/// Writes to `copy` whatever is read from `source`.
struct Tee<'a, R> {
    source: R,
    copy: &'a mut dyn Write,
}

impl<R: Read> Read for Tee<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.source.read(buffer).map_err(|error| match error.kind() {
            io::ErrorKind::Interrupted => error,
            _ => io::Error::other(format!("the server broke it off ({error}); its log may say why")),
        })?;
        let written = self.copy.write_all(&buffer[..length]);
        written.map_err(|error| io::Error::other(format!("cannot write it: {error}")))?;
        Ok(length)
    }
}
