use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use dovetail_shared_logic::ErrorKind;
use itertools::Itertools;

use super::*;
use crate::disk::RealDisk;
use crate::log::conformance::{A, all, end, keyed, numbers, read, suite, trim_everything};

suite!([] | folder | open(folder).unwrap());

fn open(folder: &Path) -> Result<EmbeddedLog> {
    EmbeddedLog::open(LocalStore::open(folder)?, Arc::default())
}

fn segment(folder: &Path, number: u64) -> PathBuf {
    folder.join(numbered_path(FOLDER, number, "log"))
}

fn assert_damaged<T>(outcome: Result<T>, number: u64) {
    let error = outcome.err().expect("the damage went unnoticed");
    let named = error.message.contains(&numbered_path(FOLDER, number, "log"));
    assert!(error.kind == ErrorKind::Damaged && named, "{error}");
}

/// Appends `count` events one by one. Returns the segment's length before and after each.
fn fill(folder: &Path, count: i64) -> Vec<usize> {
    let log = open(folder).unwrap();
    let mut lengths = vec![log.tail.lock().length as usize];
    for n in 0..count {
        log.append(keyed(A, n..n + 1, &n.to_string())).unwrap();
        lengths.push(log.tail.lock().length as usize);
    }
    lengths
}

#[derive(Default)]
struct FaultyDisk {
    full: AtomicBool,
    failing: AtomicBool,
    /// A sync waits for this lock.
    gate: Mutex<()>,
    writes: AtomicUsize,
    syncs: AtomicUsize,
}

impl Disk for FaultyDisk {
    fn write(&self, file: &File, position: u64, slices: &mut [IoSlice<'_>]) -> io::Result<()> {
        if self.full.load(SeqCst) {
            let half = slices.len() / 2;
            return RealDisk
                .write(file, position, &mut slices[..half])
                .and(Err(io::ErrorKind::StorageFull.into()));
        }
        self.writes.fetch_add(1, SeqCst);
        RealDisk.write(file, position, slices)
    }

    fn sync(&self, file: &File) -> io::Result<()> {
        self.syncs.fetch_add(1, SeqCst);
        drop(self.gate.lock());
        if self.failing.load(SeqCst) { Err(io::Error::other("injected")) } else { RealDisk.sync(file) }
    }
}

fn open_faulty(folder: &Path) -> (EmbeddedLog, Arc<FaultyDisk>) {
    let disk = Arc::new(FaultyDisk::default());
    (EmbeddedLog { disk: disk.clone(), ..open(folder).unwrap() }, disk)
}

/// Appends events `0..count` while the first sync is held up, and runs `meanwhile` once all are written.
fn append_in_one_group(log: &EmbeddedLog, disk: &FaultyDisk, count: usize, meanwhile: impl FnOnce()) {
    std::thread::scope(|scope| {
        let gate = disk.gate.lock();
        for n in 0..count {
            scope.spawn(move || log.append(numbers(A, n as i64..n as i64 + 1)).unwrap());
            while disk.writes.load(SeqCst) <= n {
                std::thread::yield_now();
            }
        }
        meanwhile();
        drop(gate);
    });
}

#[test]
fn a_tail_cut_at_any_byte_keeps_the_whole_records_and_takes_new_ones() {
    let folder = tempfile::tempdir().unwrap();
    let (lengths, path) = (fill(folder.path(), 2), segment(folder.path(), 1));
    let bytes = fs::read(&path).unwrap();
    for cut in lengths[0]..=bytes.len() {
        fs::write(&path, &bytes[..cut]).unwrap();
        let whole = lengths.iter().rposition(|&length| length <= cut).unwrap() as i64;
        let log = open(folder.path()).unwrap();
        assert_eq!(fs::metadata(&path).unwrap().len() as usize, lengths[whole as usize], "cut at {cut}");
        // The key of a lost record is lost with it, so that its sender can try again.
        assert!(!log.append(keyed(A, whole..whole + 1, &whole.to_string())).unwrap().repeated);
        assert_eq!(all(&log, A), (0..=whole).collect_vec(), "cut at {cut}");
    }
}

#[test]
fn a_change_to_any_byte_before_the_tail_is_damage() {
    let folder = tempfile::tempdir().unwrap();
    let (lengths, path) = (fill(folder.path(), 2), segment(folder.path(), 1));
    let bytes = fs::read(&path).unwrap();
    for at in 0..lengths[1] {
        let mut changed = bytes.clone();
        changed[at] ^= 1;
        fs::write(&path, &changed).unwrap();
        assert_damaged(open(folder.path()), 1);
    }
}

#[test]
fn a_byte_that_is_added_or_removed_before_the_last_record_is_damage() {
    let folder = tempfile::tempdir().unwrap();
    let (lengths, path) = (fill(folder.path(), 3), segment(folder.path(), 1));
    let bytes = fs::read(&path).unwrap();
    for at in [lengths[0], lengths[0] + 100, lengths[1], lengths[2] - 20] {
        let (before, after) = bytes.split_at(at);
        for changed in [[before, b"\r", after].concat(), [before, &after[1..]].concat()] {
            fs::write(&path, changed).unwrap();
            assert_damaged(open(folder.path()), 1);
        }
    }
}

#[test]
fn a_hole_among_records_that_were_never_synced_is_a_torn_tail() {
    let folder = tempfile::tempdir().unwrap();
    let (log, disk) = open_faulty(folder.path());
    let (start, path) = (log.tail.lock().length as usize, segment(folder.path(), 1));
    append_in_one_group(&log, &disk, 3, || {});
    drop(log);
    let mut bytes = fs::read(&path).unwrap();
    bytes[start..start + 100].fill(0);
    fs::write(&path, bytes).unwrap();
    assert_eq!(end(&open(folder.path()).unwrap(), A), 0);
}

#[test]
fn a_sealed_segment_that_is_cut_or_missing_is_damage() {
    let folder = tempfile::tempdir().unwrap();
    let log = EmbeddedLog { segment_bytes: 1, ..open(folder.path()).unwrap() };
    for n in 0..3 {
        log.append(numbers(A, n..n + 1)).unwrap();
    }
    let path = segment(folder.path(), 2);
    let bytes = fs::read(&path).unwrap();
    fs::write(&path, &bytes[..bytes.len() - 1]).unwrap();
    assert_damaged(read(&log, A, 0..3), 2);
    drop(log);
    assert_damaged(open(folder.path()), 2);
    fs::remove_file(path).unwrap();
    assert_damaged(open(folder.path()), 3);
}

#[test]
fn waiting_appends_share_a_sync_and_are_unreadable_until_it_ends() {
    let folder = tempfile::tempdir().unwrap();
    let (log, disk) = open_faulty(folder.path());
    append_in_one_group(&log, &disk, 8, || assert!(end(&log, A) == 0 && read(&log, A, 0..1).is_err()));
    assert_eq!((all(&log, A), disk.syncs.load(SeqCst)), ((0..8).collect(), 2));
}

#[test]
fn a_failed_write_stores_nothing_and_the_log_goes_on() {
    let folder = tempfile::tempdir().unwrap();
    let (log, disk) = open_faulty(folder.path());
    log.append(numbers(A, 0..1)).unwrap();
    disk.full.store(true, SeqCst);
    assert_eq!(log.append(keyed(A, 5..900, "key")).unwrap_err().kind, ErrorKind::Unavailable);
    disk.full.store(false, SeqCst);
    log.seal().unwrap();
    log.append(keyed(A, 1..2, "key")).unwrap();
    drop(log);
    assert_eq!(all(&open(folder.path()).unwrap(), A), [0, 1]);
}

#[test]
fn a_failed_sync_stops_writes_but_not_reads() {
    let folder = tempfile::tempdir().unwrap();
    let (log, disk) = open_faulty(folder.path());
    log.append(numbers(A, 0..1)).unwrap();
    disk.failing.store(true, SeqCst);
    assert!(log.append(keyed(A, 1..2, "key")).unwrap_err().message.contains("may or may not"));
    disk.failing.store(false, SeqCst);
    assert!(log.append(keyed(A, 1..2, "key")).unwrap_err().message.contains("restart"));
    assert_eq!(all(&log, A), [0]);
}

#[test]
fn keys_and_their_files_go_after_a_day() {
    let folder = tempfile::tempdir().unwrap();
    let log = open(folder.path()).unwrap();
    let start = log.now();
    log.append(keyed(A, 0..1, "key")).unwrap();
    trim_everything(&log);
    log.clock.raise(start + keys::LIFETIME - 10);
    assert!(log.append(keyed(A, 1..2, "key")).unwrap().repeated);
    log.clock.raise(start + 2 * keys::LIFETIME);
    trim_everything(&log);
    assert_eq!(log.files.list(FOLDER).unwrap(), [numbered_path(FOLDER, 2, "log")]);
    assert!(!log.append(keyed(A, 1..2, "key")).unwrap().repeated);
}

#[test]
fn the_clock_never_runs_back_across_a_restart() {
    let folder = tempfile::tempdir().unwrap();
    let log = open(folder.path()).unwrap();
    let future = log.now() + keys::LIFETIME;
    log.clock.raise(future);
    log.append(numbers(A, 0..1)).unwrap();
    drop(log);
    trim_everything(&open(folder.path()).unwrap());
    assert!(open(folder.path()).unwrap().now() > future + 1);
}
