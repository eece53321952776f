//! Making a data folder from a backup.
//!
//! The folder may be a mount point, so it cannot be built elsewhere and renamed. Instead it holds a mark until
//! the restore is complete, and no server starts on a folder with that mark.

use std::io::{self, BufRead};
use std::path::{Component, Path};
use std::sync::Arc;
use std::{fs, iter};

use dovetail_shared_logic::{Error, Result};

use super::format::{Decoder, damaged};
use super::{DASHBOARDS, Summary};
use crate::log::{EmbeddedLog, Log};
use crate::manifest::Manifests;
use crate::store::{LocalStore, Store};
use crate::{master, runs};

const MARK: &str = "restoring";
/// All that a backup may write to.
const FOLDERS: [&str; 7] =
    [DASHBOARDS, "jobs", "log", "manifests", master::FOLDER, runs::FOLDER, runs::history::FOLDER];
/// What a new file system holds, and what opening a folder leaves in it.
const NO_DATA: [&str; 3] = ["lost+found", "lock", "tmp"];

/// Reads a backup to its end, and checks every byte.
pub fn check(input: impl BufRead) -> Result<Summary> {
    let (mut decoder, summary) = Decoder::new(input)?;
    while let Some((path, bytes)) = decoder.next_file()? {
        check_path(&path)?;
        decoder.content(&path, bytes, &mut io::sink())?;
    }
    Ok(summary)
}

/// Fills `folder`, which must be new or empty. When this returns, the data is durable; if it fails, what it
/// wrote is gone again.
pub fn restore(input: impl BufRead, folder: &Path) -> Result<Summary> {
    let (decoder, summary) = Decoder::new(input)?;
    let existed = folder.exists();
    // Once before the folder is touched, and once when no server can be filling it.
    check_empty(folder, &NO_DATA[..1])?;
    let files = LocalStore::open(folder)?;
    check_empty(folder, &NO_DATA)?;
    let restored = files
        .put(MARK, b"")
        .and_then(|()| unpack(decoder, &files))
        .and_then(|()| check_position(&files, &summary))
        .and_then(|()| files.delete(MARK));
    if restored.is_err()
        && let Err(error) = undo(folder, existed)
    {
        tracing::warn!(%error, "could not remove an unfinished restore");
    }
    restored.map(|()| summary)
}

/// Refuses a folder whose restore was interrupted.
pub(crate) fn check_finished(files: &LocalStore, folder: &Path) -> Result<()> {
    if files.get(MARK)?.is_some() {
        return Err(unfinished(folder));
    }
    Ok(())
}

fn unfinished(folder: &Path) -> Error {
    Error::conflict(format!(
        "the data folder {} holds a restore that did not finish; remove it, and restore again",
        folder.display()
    ))
}

fn check_empty(folder: &Path, ignored: &[&str]) -> Result<()> {
    if folder.join(MARK).exists() {
        return Err(unfinished(folder));
    }
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        entries => entries.map_err(|error| Error::from(error).within(folder.display()))?,
    };
    for entry in entries {
        let name = entry?.file_name();
        if !ignored.iter().any(|ignored| name == *ignored) {
            return Err(Error::conflict(format!(
                "{} is not empty, and a restore overwrites nothing; move it away, or name a new folder with --data",
                folder.display()
            )));
        }
    }
    Ok(())
}

fn check_path(path: &str) -> Result<()> {
    let is_plain = Path::new(path).components().all(|part| matches!(part, Component::Normal(_)));
    if is_plain && path.split_once('/').is_some_and(|(folder, _)| FOLDERS.contains(&folder)) {
        return Ok(());
    }
    Err(damaged(format_args!("{path:?} is not a path of a data folder")))
}

fn unpack(mut decoder: Decoder<impl BufRead>, files: &LocalStore) -> Result<()> {
    while let Some((path, bytes)) = decoder.next_file()? {
        check_path(&path)?;
        let mut upload = files.create(&path)?;
        decoder.content(&path, bytes, &mut upload)?;
        upload.finish()?;
    }
    Ok(())
}

/// Recovers as a server would, and checks that this ends where the backup says.
fn check_position(files: &LocalStore, summary: &Summary) -> Result<()> {
    let manifest = Manifests::open(Arc::new(files.clone()), Arc::default())?.latest();
    let log = EmbeddedLog::open(files.clone(), Arc::default())?;
    crate::check_log(&manifest, &log)?;
    let end = log.end().borrow().clone();
    let position = end.latest(&manifest.archived()).only(|id| manifest.catalog.stream(id).is_some());
    if (manifest.number, &position) != (summary.manifest, &summary.position) {
        return Err(damaged(format_args!("it reaches {}/{position}, not its own position", manifest.number)));
    }
    Ok(())
}

/// The mark goes after the data, so that a failure on the way leaves a folder that is still refused.
fn undo(folder: &Path, existed: bool) -> io::Result<()> {
    let present = |name: &str| Some(folder.join(name)).filter(|path| path.exists());
    FOLDERS.into_iter().chain(iter::once("tmp")).filter_map(present).try_for_each(fs::remove_dir_all)?;
    [MARK, "lock"].into_iter().filter_map(present).try_for_each(fs::remove_file)?;
    if existed { Ok(()) } else { fs::remove_dir(folder) }
}
