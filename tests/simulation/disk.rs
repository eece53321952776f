//! A disk that fails on command, and knows what a loss of power would leave of its files.
//!
//! Files are real, so reads need no simulation. A sync only notes what has become durable: a file's sync its
//! content, and a folder's sync the names in it. As on Linux, bytes whose sync has failed stay readable, yet no
//! later sync stores them unless they are written again.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, File};
use std::io::{self, ErrorKind, IoSlice};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use dovetail_storage::disk::{Disk, RealDisk};
use itertools::Itertools;
use parking_lot::Mutex;
use rand::prelude::*;
use tempfile::NamedTempFile;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The process dies before the call. If that is a write, a part of it is made.
    CrashBefore,
    CrashAfter,
    /// This call fails.
    Error,
    /// Every call fails until the step ends.
    Errors,
    /// No file can grow until space is freed.
    Full,
}

pub struct SimulatedDisk(Mutex<State>);

struct State {
    root: PathBuf,
    rng: StdRng,
    /// The fault to come, and how many calls pass before it.
    armed: Option<(Fault, usize)>,
    is_dead: bool,
    is_failing: bool,
    is_full: bool,
    failures: usize,
    removals: usize,
    files: Vec<Content>,
    /// Indexes into `files`.
    inodes: HashMap<u64, usize>,
    /// The durable names in each folder.
    folders: BTreeMap<PathBuf, Names>,
    trace: Vec<String>,
}

type Names = BTreeMap<PathBuf, Node>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Node {
    Folder,
    File(usize),
}

#[derive(Default)]
struct Content {
    synced: Vec<u8>,
    /// The places that were written since the last sync.
    dirty: Vec<std::ops::Range<usize>>,
}

impl SimulatedDisk {
    /// `root` is an empty folder.
    pub fn new(root: &Path, seed: u64) -> Self {
        Self(Mutex::new(State {
            root: root.into(),
            rng: StdRng::seed_from_u64(seed),
            armed: None,
            is_dead: false,
            is_failing: false,
            is_full: false,
            failures: 0,
            removals: 0,
            files: Vec::new(),
            inodes: HashMap::new(),
            folders: BTreeMap::new(),
            trace: Vec::new(),
        }))
    }

    /// Lets `calls` pass, and strikes the next one.
    pub fn arm(&self, fault: Fault, calls: usize) {
        self.0.lock().armed = Some((fault, calls));
    }

    /// Ends a run of errors, and says whether a fault had yet to strike.
    pub fn disarm(&self) -> bool {
        let mut state = self.0.lock();
        state.is_failing = false;
        state.armed.take().is_some()
    }

    pub fn free_space(&self) {
        self.0.lock().is_full = false;
    }

    /// Nothing that the process does from now on has any effect.
    pub fn kill(&self) {
        self.0.lock().is_dead = true;
    }

    pub fn is_dead(&self) -> bool {
        self.0.lock().is_dead
    }

    pub fn is_full(&self) -> bool {
        self.0.lock().is_full
    }

    /// How many calls have failed.
    pub fn failures(&self) -> usize {
        self.0.lock().failures
    }

    pub fn removals(&self) -> usize {
        self.0.lock().removals
    }

    /// Takes calls again, from a new process.
    pub fn revive(&self) {
        self.0.lock().is_dead = false;
    }

    /// Keeps what was synced. Of the rest it keeps all, nothing or a part, for each name and each file apart.
    pub fn lose_power(&self) {
        let mut state = self.0.lock();
        let (root, mut kept) = (state.root.clone(), Vec::new());
        state.survivors(&root, &mut kept);
        for entry in fs::read_dir(&root).unwrap() {
            fs::remove_dir_all(entry.unwrap().path()).unwrap();
        }
        (state.files, state.inodes, state.folders) = Default::default();
        for (path, content) in kept {
            let node = match content {
                None => fs::create_dir(&path).map(|()| Node::Folder).unwrap(),
                Some(bytes) => {
                    fs::write(&path, &bytes).unwrap();
                    let file = state.file(fs::metadata(&path).unwrap().ino());
                    state.files[file].synced = bytes;
                    Node::File(file)
                }
            };
            state.folders.entry(path.parent().unwrap().into()).or_default().insert(path, node);
        }
    }

    pub fn note(&self, line: String) {
        self.0.lock().trace.push(line);
    }

    /// The notes and the calls so far.
    pub fn trace(&self) -> Vec<String> {
        self.0.lock().trace.clone()
    }

    fn call<T>(
        &self,
        name: &str,
        path: &Path,
        act: impl FnOnce(&mut State) -> io::Result<T>,
    ) -> io::Result<T> {
        let mut state = self.0.lock();
        state.admit(name, path)?;
        act(&mut state)
    }
}

impl State {
    /// Decides whether a call goes ahead.
    fn admit(&mut self, name: &str, path: &Path) -> io::Result<()> {
        if self.is_dead {
            return Err(self.fail(io::Error::other("the process is dead")));
        }
        let fault = self.armed.take_if(|(_, calls)| *calls == 0).map(|(fault, _)| fault);
        self.armed.iter_mut().for_each(|(_, calls)| *calls -= 1);
        // Files in these folders have random names.
        let path = path.strip_prefix(&self.root).unwrap_or(path);
        let is_numbered = ["data/log", "data/manifests"].iter().any(|folder| path.starts_with(folder));
        let shown = if is_numbered || path.extension().is_none() { path } else { path.parent().unwrap() };
        let struck = fault.map(|fault| format!(" <- {fault:?}")).unwrap_or_default();
        self.trace.push(format!("    {name} {}{struck}", shown.display()));

        self.is_dead = matches!(fault, Some(Fault::CrashBefore | Fault::CrashAfter));
        self.is_failing |= fault == Some(Fault::Errors);
        self.is_full |= fault == Some(Fault::Full);
        if self.is_failing || matches!(fault, Some(Fault::CrashBefore | Fault::Error)) {
            return Err(self.fail(io::Error::other("injected error")));
        }
        Ok(())
    }

    fn fail(&mut self, error: io::Error) -> io::Error {
        self.failures += 1;
        error
    }

    fn file(&mut self, inode: u64) -> usize {
        *self.inodes.entry(inode).or_insert_with(|| {
            self.files.push(Content::default());
            self.files.len() - 1
        })
    }

    fn content(&mut self, file: &File) -> &mut Content {
        let index = self.file(file.metadata().unwrap().ino());
        &mut self.files[index]
    }

    fn names(&mut self, folder: &Path) -> Names {
        let entries = fs::read_dir(folder).into_iter().flatten().map(Result::unwrap);
        let entries = entries.filter(|entry| entry.file_name() != "lock");
        let node = |entry: fs::DirEntry| match entry.metadata().unwrap() {
            metadata if metadata.is_dir() => (entry.path(), Node::Folder),
            metadata => (entry.path(), Node::File(self.file(metadata.ino()))),
        };
        entries.map(node).collect()
    }

    /// Adds what a loss of power leaves under `folder`: folders, and files with their bytes.
    fn survivors(&mut self, folder: &Path, kept: &mut Vec<(PathBuf, Option<Vec<u8>>)>) {
        let (present, durable) = (self.names(folder), self.folders.get(folder).cloned().unwrap_or_default());
        for path in present.keys().chain(durable.keys()).collect::<BTreeSet<_>>() {
            let (now, before) = (present.get(path), durable.get(path));
            match if now == before || self.rng.random() { before } else { now } {
                None => {}
                Some(Node::Folder) => {
                    kept.push((path.clone(), None));
                    self.survivors(path, kept);
                }
                Some(node @ Node::File(file)) => {
                    let content = &self.files[*file];
                    let bytes = match now == Some(node) && !content.dirty.is_empty() {
                        true => content.torn(&fs::read(path).unwrap(), &mut self.rng),
                        false => content.synced.clone(),
                    };
                    kept.push((path.clone(), Some(bytes)));
                }
            }
        }
    }
}

impl Content {
    /// The synced bytes at the length of `cached`, with those of its writes that `is_stored` picks.
    fn stored(&self, cached: &[u8], is_stored: impl Fn(usize) -> bool) -> Vec<u8> {
        let mut bytes = self.synced.clone();
        bytes.resize(cached.len(), 0);
        for range in &self.dirty {
            let places = (range.start..range.end.min(cached.len())).filter(|&at| is_stored(at));
            places.for_each(|at| bytes[at] = cached[at]);
        }
        bytes
    }

    fn torn(&self, cached: &[u8], rng: &mut StdRng) -> Vec<u8> {
        let start = self.synced.len().min(cached.len());
        // Fractions, so that the draws do not depend on how many digits a checksum has.
        let [a, b] = [(); 2].map(|()| start + (rng.random::<f64>() * (cached.len() - start) as f64) as usize);
        match rng.random_range(0..4) {
            0 => self.synced.clone(),
            1 => self.stored(cached, |_| true),
            2 => self.stored(&cached[..a], |_| true),
            _ => self.stored(cached, |at| at < a.min(b) || a.max(b) < at),
        }
    }
}

impl Disk for SimulatedDisk {
    fn create(&self, folder: &Path) -> io::Result<NamedTempFile> {
        self.call("create in", folder, |state| {
            let file = RealDisk.create(folder)?;
            // The number may have been that of a deleted file.
            state.inodes.remove(&file.as_file().metadata()?.ino());
            Ok(file)
        })
    }

    fn write(&self, file: &File, position: u64, slices: &mut [IoSlice<'_>]) -> io::Result<()> {
        let mut state = self.0.lock();
        let was_dead = state.is_dead;
        let mut outcome = state.admit("write", Path::new(""));
        let mut bytes = slices.iter().flat_map(|slice| slice.iter().copied()).collect_vec();
        if outcome.is_ok() && state.is_full && position + bytes.len() as u64 > file.metadata()?.len() {
            outcome = Err(state.fail(ErrorKind::StorageFull.into()));
        }
        if !was_dead {
            if outcome.is_err() {
                bytes.truncate((state.rng.random::<f64>() * bytes.len() as f64) as usize);
            }
            file.write_all_at(&bytes, position)?;
            state.content(file).dirty.push(position as usize..position as usize + bytes.len());
        }
        outcome
    }

    fn truncate(&self, file: &File, length: u64) -> io::Result<()> {
        self.call("truncate", Path::new(""), |state| {
            state.content(file).dirty.push(0..0);
            file.set_len(length)
        })
    }

    fn sync(&self, file: &File) -> io::Result<()> {
        let mut state = self.0.lock();
        let outcome = state.admit("sync", Path::new(""));
        let is_crash = state.is_dead && outcome.is_err();
        let content = state.content(file);
        if outcome.is_ok() {
            let mut cached = vec![0; file.metadata()?.len() as usize];
            file.read_exact_at(&mut cached, 0)?;
            content.synced = content.stored(&cached, |_| true);
        }
        if !is_crash {
            content.dirty.clear();
        }
        outcome
    }

    fn rename(&self, file: NamedTempFile, target: &Path, replace: bool) -> io::Result<()> {
        self.call("rename to", target, |_| RealDisk.rename(file, target, replace))
    }

    fn remove(&self, file: &Path) -> io::Result<()> {
        self.call("remove", file, |state| {
            state.removals += 1;
            RealDisk.remove(file)
        })
    }

    fn remove_folder(&self, folder: &Path) -> io::Result<()> {
        self.call("remove folder", folder, |_| RealDisk.remove_folder(folder))
    }

    fn sync_folder(&self, folder: &Path) -> io::Result<()> {
        self.call("sync folder", folder, |state| {
            fs::metadata(folder)?;
            let names = state.names(folder);
            state.folders.insert(folder.into(), names);
            Ok(())
        })
    }
}
