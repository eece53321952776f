use std::time::Duration;

use dovetail_shared_logic::{Error, ErrorKind, Result};
use tempfile::TempDir;

use super::*;
use crate::store::{LocalStore, Store};

pub fn store() -> (TempDir, Arc<dyn Store>) {
    let folder = tempfile::tempdir().unwrap();
    let store = Arc::new(LocalStore::open(folder.path()).unwrap());
    (folder, store)
}

/// Each call stands for another process.
fn open(store: &Arc<dyn Store>) -> Arc<Manifests> {
    Manifests::open(store.clone(), Arc::default()).unwrap()
}

fn shared(store: &Arc<dyn Store>, identity: &str) -> Arc<Manifests> {
    super::sharing::tests::process(store, identity, Duration::ZERO)
}

pub fn count(manifest: &mut Manifest) -> Result<()> {
    Arc::make_mut(&mut manifest.catalog).last_id += 1;
    Ok(())
}

fn held(manifests: &Manifests) -> Vec<u64> {
    manifests.held().iter().map(|manifest| manifest.number).collect()
}

#[test]
fn racing_processes_lose_no_commit() {
    let (_folder, store) = store();
    std::thread::scope(|scope| {
        for manifests in [open(&store), open(&store), open(&store)] {
            scope.spawn(move || (0..10).try_for_each(|_| manifests.commit(count).map(drop)).unwrap());
        }
    });
    let latest = open(&store).latest();
    assert_eq!((latest.number, latest.catalog.last_id), (30, 30));
}

#[test]
fn a_stalled_process_that_refills_a_deleted_number_commits_again() {
    let (_folder, store) = store();
    let (stalled, busy) = (shared(&store, "a"), open(&store));
    for _ in 0..3 {
        busy.commit(count).unwrap();
    }
    busy.release(Duration::ZERO);
    busy.delete_released().unwrap();
    assert_eq!(store.list("manifests").unwrap().len(), 1);
    let manifest = stalled.commit(count).unwrap();
    assert_eq!((manifest.number, manifest.catalog.last_id), (4, 4));
}

#[test]
fn a_commit_found_already_stored_is_not_applied_twice() {
    let (_folder, store) = store();
    let (first_try, retry) = (open(&store), open(&store));
    first_try.commit_as("same", count).unwrap();
    assert_eq!(retry.commit_as("same", count).unwrap().catalog.last_id, 1);
}

#[test]
fn a_refused_or_empty_edit_stores_nothing() {
    let (_folder, store) = store();
    let manifests = open(&store);
    assert!(manifests.commit(|manifest| count(manifest).and(Err(Error::conflict("no")))).is_err());
    assert_eq!(*manifests.commit(|_| Ok(())).unwrap(), Manifest::default());
    assert!(store.list("manifests").unwrap().is_empty());
}

#[test]
fn state_of_ids_outside_the_catalog_is_dropped_and_the_rest_survives_a_restart() {
    let (_folder, store) = store();
    let manifest = open(&store).commit(|manifest| {
        manifest.archive_mut(StreamId::REJECTS).offsets.insert(Partition::LOADS, 2);
        manifest.archive_mut(StreamId(7)).offsets.insert(Partition::FIRST, 5);
        manifest.batch_views.insert(ViewId(8), Arc::default());
        Ok(())
    });
    let manifest = manifest.unwrap();
    assert_eq!(manifest.archived().to_string(), "0:-1:2");
    assert!(manifest.batch_views.is_empty());
    assert_eq!(open(&store).latest(), manifest);
}

#[test]
fn a_manifest_is_held_through_its_grace_period_and_while_leased() {
    let (_folder, store) = store();
    let manifests = open(&store);
    let lease = manifests.commit(count).unwrap();
    manifests.commit(count).unwrap();
    manifests.release(Duration::from_secs(3600));
    assert_eq!(held(&manifests), [0, 1, 2]);
    manifests.release(Duration::ZERO);
    assert_eq!(held(&manifests), [1, 2]);
    drop(lease);
    assert_eq!(held(&manifests), [2]);
}

#[test]
fn only_abandoned_writers_are_revoked() {
    let (_folder, store) = store();
    let manifests = open(&store);
    let (kept, dropped) = (manifests.writer().unwrap(), manifests.writer().unwrap());
    let paths = [kept.path("views/a-b", "run"), dropped.path("views/a-b", "run")];
    drop(dropped);
    manifests.revoke_abandoned_writers().unwrap();
    assert_eq!(paths.map(|path| manifests.latest().is_being_written(&path)), [true, false]);
    let id = kept.id();
    let manifest = kept.commit(count).unwrap();
    assert!(manifest.writers.is_empty() && manifest.has_commit(&id));
}

#[test]
fn a_revoked_writer_cannot_commit() {
    let (_folder, store) = store();
    let writer = open(&store).writer().unwrap();
    open(&store).revoke_abandoned_writers().unwrap();
    assert!(writer.commit(count).unwrap_err().message.contains("revoked"));
    assert_eq!(open(&store).latest().catalog.last_id, 0);
}

#[test]
fn a_damaged_manifest_is_reported_not_skipped() {
    let (_folder, store) = store();
    open(&store).commit(count).unwrap();
    open(&store).commit(count).unwrap();
    let path = store.list("manifests").unwrap().pop().unwrap();
    store.put(&path, b"{").unwrap();
    let error = Manifests::open(store, Arc::default()).err().unwrap();
    assert!(error.kind == ErrorKind::Damaged && error.message.contains(&path), "{error}");
}

#[test]
fn a_commit_passes_on_the_readings_of_the_arrival_clock_and_not_the_time_of_its_host() {
    let (_folder, store) = store();
    let clock = Arc::new(crate::clock::Clock::default());
    let manifests = Manifests::open(store, clock.clone()).unwrap();
    assert_eq!(manifests.commit(count).unwrap().committed_at, 0);
    let arrival = clock.now();
    assert_eq!(manifests.commit(count).unwrap().committed_at, arrival);
}

fn file(number: u64) -> MasterFile {
    MasterFile {
        path: format!("master/stream=0/date=mixed/{number}.parquet"),
        partition: Partition::FIRST,
        offsets: number..number + 1,
        rows: 1,
        bytes: 1,
        checksum: 0,
        min_time: 0,
        max_time: 0,
        date: None,
    }
}

#[test]
fn followers_at_any_distance_and_a_restart_find_what_was_committed() {
    let (_folder, store) = store();
    let (writer, followers) =
        (open(&store), [(1, shared(&store, "a")), (7, shared(&store, "b")), (90, shared(&store, "c"))]);
    let mut model = BTreeSet::new();
    for round in 0..400_u64 {
        let (added, removed) = (round * 3..round * 3 + 3, round * round % (round * 3 + 1));
        model.extend(added.clone());
        model.remove(&removed);
        let latest = writer.commit(|manifest| {
            let files = &mut manifest.archive_mut(StreamId::REJECTS).files;
            files.extend(added.clone().map(file));
            files.remove(&file(removed).path);
            if round % 5 == 0 {
                manifest.freed.clear();
            }
            Ok(())
        });
        let latest = latest.unwrap();
        assert_eq!(
            BTreeSet::from_iter(latest.files(StreamId::REJECTS).map(|file| file.offsets.start)),
            model
        );
        writer.release(Duration::ZERO);
        writer.delete_released().unwrap();
        for (_, follower) in followers.iter().filter(|(every, _)| round % every == 0) {
            assert_eq!(follower.refresh().unwrap(), latest, "round {round}");
        }
    }
    assert_eq!(open(&store).latest(), writer.latest());
    assert!((2..8).contains(&store.list(LISTS).unwrap().len()));
    assert!(store.get(&path(400)).unwrap().unwrap().len() < 16 << 10);
}

#[test]
fn a_missing_list_is_reported_by_name() {
    let (_folder, store) = store();
    let manifests = open(&store);
    let add = |manifest: &mut Manifest| {
        manifest.archive_mut(StreamId::REJECTS).files.extend((0..100).map(file));
        Ok(())
    };
    manifests.commit(add).and_then(|_| manifests.commit(count)).unwrap();
    let list = store.list(LISTS).unwrap().pop().unwrap();
    store.delete(&list).unwrap();
    let error = Manifests::open(store, Arc::default()).err().unwrap();
    assert!(error.kind == ErrorKind::Damaged && error.message.contains(&list), "{error}");
}
