//! Against the Redis in `DOVETAIL_REDIS`. Each test has its own namespace, and touches no other keys.

use std::sync::Arc;

use dovetail_shared_logic::catalog::{Share, Slots};
use dovetail_shared_logic::{ErrorKind, Position};
use redis::Commands;

use super::RedisDeltas;
use super::address::Address;
use crate::deltas::DeltaStore;
use crate::deltas::conformance::{self, Speed, eventually};
use crate::jobs::JobId;
use crate::snapshot::{Snapshot, ViewState};
use crate::{Backends, Roles, Storage};

struct Namespace {
    url: String,
    name: String,
}

impl Namespace {
    fn new() -> Self {
        let url = std::env::var("DOVETAIL_REDIS").expect("run `eval \"$(deploy/services.sh start)\"` first");
        Self { url, name: format!("test-{}", uuid::Uuid::new_v4().simple()) }
    }

    fn open(&self, storage: &Storage, process: &str, speed: bool, replica_bytes: usize) -> RedisDeltas {
        let (namespace, roles) = (self.name.clone(), Roles { batch: false, speed, serving: !speed });
        let backends =
            Backends { namespace, roles, replica_bytes, ..Backends::embedded("unused".as_ref(), 0) };
        RedisDeltas::connect(&self.url, &backends, process, &storage.manifests, &storage.run_files).unwrap()
    }

    fn writer(&self, storage: &Storage, process: &str) -> RedisDeltas {
        self.open(storage, process, true, usize::MAX)
    }

    fn follower(&self, storage: &Storage) -> RedisDeltas {
        self.open(storage, "follower", false, usize::MAX)
    }

    fn redis(&self) -> redis::Connection {
        redis::Client::open(&*self.url).unwrap().get_connection().unwrap()
    }

    fn key(&self, name: &str) -> String {
        format!("{{{}}}:{name}", self.name)
    }

    /// That of the worker `a`.
    fn epoch(&self) -> Option<u64> {
        self.redis().get(self.key("lease:a")).unwrap()
    }

    fn entries(&self, worker: &str) -> u64 {
        self.redis().xlen(self.key(&format!("deltas:{worker}"))).unwrap()
    }

    fn delete(&self, name: &str) {
        self.redis().del::<_, ()>(self.key(name)).unwrap();
    }

    /// A writer that has published ten events, and a follower that shows them.
    fn running(&self) -> (Speed, RedisDeltas, RedisDeltas) {
        let mut speed = Speed::new();
        let (writer, follower) = (self.writer(&speed.storage, "a"), self.follower(&speed.storage));
        step(&mut speed, &writer, &follower);
        (speed, writer, follower)
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            ["deltas:a", "deltas:b", "workers"].into_iter().for_each(|key| self.delete(key));
        }
    }
}

#[track_caller]
fn step(speed: &mut Speed, writer: &RedisDeltas, follower: &RedisDeltas) {
    speed.add(0..10, 1);
    speed.publish(writer);
    speed.seen_by(follower);
}

#[test]
#[ignore = "needs Redis"]
fn redis_conforms() {
    let namespaces = std::cell::RefCell::new(Vec::new());
    conformance::check(&|storage| {
        let namespace = Namespace::new();
        let (writer, follower) = (namespace.writer(storage, "a"), namespace.follower(storage));
        namespaces.borrow_mut().push(namespace);
        (Arc::new(writer), Arc::new(follower))
    });
}

#[test]
#[ignore = "needs Redis"]
fn a_late_follower_needs_no_manifest_but_the_last() {
    let namespace = Namespace::new();
    let (mut speed, writer, follower) = namespace.running();
    for _ in 0..70 {
        speed.commit(|manifest| Arc::make_mut(&mut manifest.catalog).last_id += 1);
        step(&mut speed, &writer, &follower);
    }
    speed.storage.manifests.release(std::time::Duration::ZERO);
    speed.storage.manifests.delete_released().unwrap();
    speed.seen_by(&namespace.follower(&speed.storage));
}

#[test]
#[ignore = "needs Redis"]
fn a_lost_key_or_a_stray_entry_starts_a_later_epoch() {
    let namespace = Namespace::new();
    let (mut speed, writer, follower) = namespace.running();
    let stream = namespace.key("deltas:a");
    let faults: [&dyn Fn(); 6] = [
        &|| namespace.delete("lease:a"),
        &|| namespace.delete("deltas:a"),
        &|| namespace.delete("workers"),
        &|| ["lease:a", "deltas:a"].into_iter().for_each(|key| namespace.delete(key)),
        &|| redis::cmd("XTRIM").arg((&stream, "MAXLEN", 1)).exec(&mut namespace.redis()).unwrap(),
        &|| redis::cmd("XADD").arg((&stream, "*", "data", "stray")).exec(&mut namespace.redis()).unwrap(),
    ];
    for fault in faults {
        let epoch = namespace.epoch();
        fault();
        eventually("a later epoch starts", || namespace.epoch() > epoch);
        speed.seen_by(&namespace.follower(&speed.storage));
        step(&mut speed, &writer, &follower);
    }
}

#[test]
#[ignore = "needs Redis"]
fn a_follower_finds_an_epoch_that_is_numbered_lower() {
    let namespace = Namespace::new();
    namespace.redis().set_ex::<_, _, ()>(namespace.key("lease:a"), "8000000000000000", 600).unwrap();
    let (mut speed, writer, follower) = namespace.running();
    assert!(namespace.epoch() > Some(8_000_000_000_000_000));
    namespace.delete("lease:a");
    step(&mut speed, &writer, &follower);
}

#[test]
#[ignore = "needs Redis"]
fn a_writer_is_fenced_by_its_successor_and_a_lapsed_changelog_goes() {
    let namespace = Namespace::new();
    let address = Address::reach(&namespace.url, &namespace.name).unwrap();
    let [mut first, mut second, mut third] = [(); 3].map(|()| address.connect().unwrap());
    let (mut old, mut new) = (first.begin("a").unwrap(), second.begin("a").unwrap());
    assert!(new.id() > old.id());
    assert_eq!(old.end_message().unwrap_err().kind, ErrorKind::Conflict);
    assert_eq!(old.renew().unwrap_err().kind, ErrorKind::Conflict);
    old.resign().unwrap();
    new.end_message().unwrap();

    eventually("the lease lapses", || namespace.epoch().is_none());
    assert_eq!((namespace.entries("a"), new.renew().unwrap_err().kind), (1, ErrorKind::Conflict));
    third.begin("b").unwrap();
    assert_eq!((namespace.entries("a"), third.workers().unwrap()), (0, vec!["b".into()]));
}

#[test]
#[ignore = "needs Redis"]
fn a_follower_spills_what_outgrows_its_memory_in_increments_and_in_a_reset() {
    const MEMORY: usize = 2 << 20;
    let (namespace, mut speed) = (Namespace::new(), Speed::new());
    let follower = || namespace.open(&speed.storage, "follower", false, MEMORY);
    let (writer, early, storage) = (namespace.writer(&speed.storage, "a"), follower(), speed.storage.clone());
    let held = |snapshot: Arc<Snapshot>| snapshot.views.values().map(ViewState::memory).sum::<usize>();
    for step in 0..10 {
        speed.add(100 * step..100 * step + 100, 8_000);
        speed.publish(&writer);
        assert!(held(speed.seen_by(&early)) <= MEMORY);
    }
    assert!(held(Arc::new(speed.snapshot.clone())) > 4 * MEMORY);
    let epoch = namespace.epoch();
    namespace.delete("deltas:a");
    eventually("a later epoch starts", || namespace.epoch() > epoch);
    assert!(held(speed.seen_by(&namespace.open(&storage, "late", false, MEMORY))) <= MEMORY);
}

/// The piece of `speed` with every other slot from `first`, in which its events are those of the partition `first`.
fn half(speed: &Speed, first: u64) -> Snapshot {
    let slots = (first..Slots::COUNT).step_by(2).collect();
    let share = Arc::new(Share::new(slots, &speed.snapshot.manifest.catalog, |_| true));
    let partition = dovetail_shared_logic::Partition(1 - first as i32);
    let position: Position =
        speed.snapshot.position.iter().map(|(stream, _, offset)| (stream, partition, offset)).collect();
    Snapshot { share, position, ..speed.snapshot.clone() }
}

#[test]
#[ignore = "needs Redis"]
fn pieces_show_once_they_tile_and_the_leader_gets_both_sides_of_a_landing() {
    let (namespace, mut speed) = (Namespace::new(), Speed::new());
    let (follower, workers) =
        (namespace.follower(&speed.storage), ["a", "b"].map(|name| namespace.writer(&speed.storage, name)));
    let rows = |snapshot: &Snapshot| {
        (snapshot.position.to_string(), snapshot.views.values().map(ViewState::speed_rows).sum::<u64>())
    };
    let shown = || follower.subscribe().borrow().as_deref().map(rows);
    workers.iter().for_each(|worker| worker.note_assignment(true));
    speed.add(0..10, 1);
    let before = [0, 1].map(|first| half(&speed, first));
    workers[0].publish(Arc::new(before[0].clone()));
    eventually("one piece is written", || {
        namespace.entries("a") == 1 && workers.iter().all(|it| it.has_company())
    });
    assert_eq!(shown(), None);
    workers[1].publish(Arc::new(before[1].clone()));
    eventually("both pieces show", || shown() == Some(("1:0:10,1:1:10".into(), 30)));

    // A feed goes on from the keys that any worker has touched.
    let trail = || {
        follower
            .subscribe()
            .borrow()
            .as_ref()
            .unwrap()
            .views
            .values()
            .next()
            .unwrap()
            .kept
            .as_ref()
            .unwrap()
            .trail
            .clone()
    };
    let earlier = trail();
    speed.add(20..22, 1);
    let after = [0, 1].map(|first| half(&speed, first));
    workers[1].publish(Arc::new(after[1].clone()));
    eventually("one piece moves alone", || shown() == Some(("1:0:12,1:1:10".into(), 33)));
    assert_eq!(trail().since(&earlier).map(|touched| touched.len()), Some(1));

    for has_both in [true, false] {
        let run = JobId::fresh();
        workers[0].hand_in(&run, Some([&before[0], &after[0]])).unwrap();
        workers[1].hand_in(&run, Some([&before[1], &after[1]]).filter(|_| has_both)).unwrap();
        let joined = workers[0].gather(&run, [&before[0], &after[0]]).unwrap();
        assert_eq!(joined.map(|sides| sides.map(|side| rows(&side).1)), has_both.then_some([30, 36]));
    }
}

#[test]
#[ignore = "needs Redis"]
fn a_standby_that_takes_over_from_behind_moves_no_follower_back() {
    let namespace = Namespace::new();
    let (mut speed, writer, follower) = namespace.running();
    let (standby, behind) = (namespace.writer(&speed.storage, "b"), speed.snapshot.clone());
    speed.publish(&standby);
    step(&mut speed, &writer, &follower);
    assert!(standby.is_standby());

    let mut shown = follower.subscribe();
    let ahead = std::mem::replace(&mut speed.snapshot, behind).position;
    writer.resign();
    eventually("the standby writes", || !standby.is_standby() && namespace.entries("b") == 1);
    speed.seen_by(&namespace.follower(&speed.storage));
    assert_eq!(shown.borrow_and_update().as_ref().unwrap().position, ahead);
    speed.add(0..30, 1);
    step(&mut speed, &standby, &follower);
}

#[test]
#[ignore = "needs Redis"]
fn the_changelog_stays_in_proportion_to_the_deltas() {
    let namespace = Namespace::new();
    let (mut speed, writer, follower) = namespace.running();
    for _ in 0..160 {
        speed.add(0..10, 40_000);
        speed.publish(&writer);
        speed.seen_by(&follower);
    }
    let usage = redis::cmd("MEMORY").arg(("USAGE", namespace.key("deltas:a"), "SAMPLES", 0)).clone();
    // Of the 64 MB that were written.
    assert!(usage.query::<Option<u64>>(&mut namespace.redis()).unwrap() < Some(40_000_000));
}

#[test]
fn a_url_that_is_refused_keeps_its_password_out_of_the_message() {
    for url in ["ftp://user:hunter2@localhost", "redis://user:hunter2@localhost:port"] {
        let error = Address::reach(url, "n").err().unwrap();
        assert!(error.message.contains("--redis") && !error.message.contains("hunter2"), "{error}");
    }
}
