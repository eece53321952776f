//! Seeded fuzzing of the readers of log segments, master files and batch view files.
//!
//! A reader gives what was written, or names the damaged file. `DOVETAIL_TEST_SEEDS` chooses the seeds.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch, StringArray};
use arrow::datatypes::Int64Type;
use dovetail_shared_logic::catalog::StreamId;
use dovetail_shared_logic::state::{KeyRange, Run};
use dovetail_shared_logic::view::CompiledView;
use dovetail_shared_logic::{Error, ErrorKind, Partition, Result};
use dovetail_storage::disk::Disk;
use dovetail_storage::log::Append;
use dovetail_storage::manifest::Manifest;
use dovetail_storage::master::MasterReader;
use dovetail_storage::runs::RunFiles;
use dovetail_storage::{Backends, Storage};
use itertools::Itertools;
use memchr::memmem;
use rand::prelude::*;
use serde_json::json;

use super::{PRICES, TAKINGS};
use crate::harness::Server;
use crate::shop::{SALES, numbered};
use crate::simulation::seeds;

const STREAM: StreamId = StreamId::REJECTS;

/// Nothing here crashes, so nothing need wait for a sync.
struct Unsynced;

impl Disk for Unsynced {
    fn sync(&self, _: &File) -> io::Result<()> {
        Ok(())
    }

    fn sync_folder(&self, _: &Path) -> io::Result<()> {
        Ok(())
    }
}

fn open(folder: &Path) -> Result<Storage> {
    Storage::connect_on(Arc::new(Unsynced), &Backends::embedded(folder, 0))
}

/// Makes up to three changes, of the kinds that disks and careless copies make.
fn mutated(bytes: &[u8], rng: &mut StdRng) -> Vec<u8> {
    let mut changed = bytes.to_vec();
    for _ in 0..rng.random_range(1..4) {
        let at = rng.random_range(0..=changed.len());
        let end = changed.len().min(at + *[1, 4, 8, 64, 512, 4096].choose(rng).unwrap());
        let from = rng.random_range(0..bytes.len());
        let copied = bytes[from..].iter().copied().take(end - at);
        match rng.random_range(0..8) {
            0 | 1 => changed.get_mut(at).into_iter().for_each(|byte| *byte ^= 1 << rng.random_range(0..8)),
            2 => changed[at..end].fill(*[0, 0xff, b'9', b'\n'].choose(rng).unwrap()),
            3 => rng.fill(&mut changed[at..end]),
            4 => changed.truncate(at),
            5 => drop(changed.drain(at..end)),
            6 => drop(changed.splice(at..end, copied)),
            _ => drop(changed.splice(at..at, copied)),
        }
    }
    changed
}

#[track_caller]
fn assert_names(error: &Error, path: &str, seed: u64) {
    assert!(error.kind == ErrorKind::Damaged && error.message.contains(path), "seed {seed}, {path}: {error}");
}

fn logged(storage: &Storage) -> Result<Vec<i64>> {
    let end = storage.log.end().borrow().offset(STREAM, Partition::FIRST);
    let stretches = storage.log.read(&storage.manifests.latest(), STREAM, Partition::FIRST, 0..end)?;
    let numbers = stretches.map_ok(|read| read.events["n"].as_primitive::<Int64Type>().values().to_vec());
    numbers.flatten_ok().collect()
}

/// A record, as the test wrote it.
struct Record {
    path: String,
    bytes: std::ops::Range<usize>,
    events_before: usize,
}

fn fill(storage: &Storage, folder: &Path, rng: &mut StdRng) -> Vec<Record> {
    let mut records = Vec::new();
    let mut next = 0;
    for number in 0..rng.random_range(2..8) {
        if rng.random_bool(0.3) {
            storage.log.seal().unwrap();
        }
        let path = storage.store.list("log").unwrap().pop().unwrap();
        let length = || fs::metadata(folder.join(&path)).unwrap().len() as usize;
        let (start, values) = (length(), next..next + rng.random_range(1..40));
        // Events may hold the bytes with which a record begins.
        let columns: [(_, ArrayRef); 2] = [
            ("n", Arc::new(Int64Array::from_iter_values(values.clone()))),
            ("text", Arc::new(StringArray::from_iter_values(values.clone().map(|_| "DREC\n")))),
        ];
        let events = vec![RecordBatch::try_from_iter(columns).unwrap()];
        let key = rng.random_bool(0.5).then(|| format!("key {number}"));
        storage
            .log
            .append(Append { stream: STREAM, events, rejects: None, key, reply: json!(number) })
            .unwrap();
        records.push(Record { bytes: start..length(), path, events_before: next as usize });
        next = values.end;
    }
    records
}

#[test]
fn a_mutated_log_reads_as_written_or_loses_only_a_torn_tail_or_is_named() {
    for seed in seeds(0..1000) {
        let (folder, mut rng) = (tempfile::tempdir().unwrap(), StdRng::seed_from_u64(seed));
        let storage = open(folder.path()).unwrap();
        let reserve_an_id = |manifest: &mut Manifest| {
            Arc::make_mut(&mut manifest.catalog).last_id += 1;
            Ok(())
        };
        storage.manifests.commit(reserve_an_id).unwrap();
        let records = fill(&storage, folder.path(), &mut rng);
        let (written, path) = (logged(&storage).unwrap(), &records.choose(&mut rng).unwrap().path);
        let bytes = fs::read(folder.path().join(path)).unwrap();
        let changed = mutated(&bytes, &mut rng);
        fs::write(folder.path().join(path), &changed).unwrap();

        match logged(&storage) {
            Ok(events) => assert_eq!(events, written, "seed {seed}"),
            Err(error) => assert_names(&error, path, seed),
        }
        drop(storage);
        match open(folder.path()).and_then(|storage| logged(&storage)) {
            Ok(events) => {
                assert!(written.starts_with(&events), "seed {seed}: {events:?}");
                assert!(
                    events == written || records.iter().any(|record| record.events_before == events.len())
                );
                for lost in records.iter().filter(|record| record.events_before >= events.len()) {
                    let is_intact = bytes
                        .get(lost.bytes.clone())
                        .is_some_and(|record| memmem::find(&changed, record).is_some());
                    assert!(lost.path == *path && !is_intact, "seed {seed}: an intact record was dropped");
                }
            }
            Err(error) => assert_names(&error, path, seed),
        }
    }
}

#[test]
fn a_mutated_master_file_or_batch_view_reads_as_written_or_is_named() {
    let mut server = Server::with(&[SALES, PRICES, TAKINGS]);
    let price = |number| json!({"item": format!("item {number}"), "cents": number});
    server.send("prices", (0..200).map(price).collect());
    server.send("sales", numbered(0..200).into());
    server.full_run();
    server.kill();
    let storage = open(&server.data()).unwrap();
    let manifest = storage.manifests.latest();
    let view = CompiledView::new(&Default::default(), &manifest.catalog, &manifest.catalog.views["takings"])
        .unwrap();

    // Each reader opens its file, lets the fuzzer at it, and reads all of it.
    type Reader<'a> = Box<dyn Fn(&dyn Fn()) -> Result<Vec<RecordBatch>> + 'a>;
    let mut readers: Vec<(&str, Reader)> = Vec::new();
    let store = &storage.store;
    for file in manifest.archives.values().flat_map(|archive| archive.files.iter()) {
        let read = move |meanwhile: &dyn Fn()| -> Result<Vec<RecordBatch>> {
            let reader = MasterReader::open(store, file)?;
            meanwhile();
            let schema = reader.schema();
            reader
                .read(0, &schema.fields().iter().map(|field| field.name().as_str()).collect_vec())?
                .collect()
        };
        readers.push((&file.path, Box::new(read)));
    }
    for (part, files) in view.parts.iter().zip(&manifest.batch_views[&view.view.id].parts) {
        for file in files {
            let read = move |meanwhile: &dyn Fn()| -> Result<Vec<RecordBatch>> {
                let run = RunFiles::new(store.clone(), 0).open(file, part)?;
                meanwhile();
                Run::scan(run, &KeyRange::default()).map_ok(|block| block.entries).collect()
            };
            readers.push((&file.path, Box::new(read)));
        }
    }
    let kinds = readers.iter().map(|(path, _)| (path.starts_with("master"), path.ends_with(".pages")));
    assert_eq!(kinds.unique().count(), 3);

    let written = readers.iter().map(|(_, read)| read(&|| ()).unwrap()).collect_vec();
    for seed in seeds(0..1000) {
        let mut rng = StdRng::seed_from_u64(seed);
        let ((path, read), written) = readers.iter().zip(&written).choose(&mut rng).unwrap();
        let place = server.data().join(path);
        let bytes = fs::read(&place).unwrap();
        let changed = mutated(&bytes, &mut rng);
        let damage = || fs::write(&place, &changed).unwrap();
        if rng.random() {
            damage();
        }
        match read(&damage) {
            Ok(rows) => assert!(rows == *written, "seed {seed}: {path} was misread"),
            Err(error) => assert_names(&error, path, seed),
        }
        fs::write(&place, bytes).unwrap();
    }
}
