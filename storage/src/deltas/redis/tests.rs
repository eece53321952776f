//! Against the Redis in `DOVETAIL_REDIS`. Each test has its own namespace, and touches no other keys.

use std::sync::Arc;

use dovetail_shared_logic::ErrorKind;
use redis::Commands;

use super::RedisDeltas;
use super::changelog::Address;
use crate::Storage;
use crate::deltas::DeltaStore;
use crate::deltas::conformance::{self, Speed, eventually};

struct Namespace {
    url: String,
    name: String,
}

impl Namespace {
    fn new() -> Self {
        let url = std::env::var("DOVETAIL_REDIS").expect("run `eval \"$(deploy/services.sh start)\"` first");
        Self { url, name: format!("test-{}", uuid::Uuid::new_v4().simple()) }
    }

    fn writer(&self, process: &str) -> RedisDeltas {
        RedisDeltas::writing(&self.url, &self.name, process).unwrap()
    }

    fn follower(&self, storage: &Storage) -> RedisDeltas {
        RedisDeltas::following(
            &self.url,
            &self.name,
            storage.environment.clone(),
            storage.manifests.clone(),
            storage.run_files.clone(),
        )
        .unwrap()
    }

    fn redis(&self) -> redis::Connection {
        redis::Client::open(&*self.url).unwrap().get_connection().unwrap()
    }

    fn key(&self, name: &str) -> String {
        format!("{{{}}}:{name}", self.name)
    }

    fn lease(&self) -> Option<(u64, String)> {
        let lease: Option<String> = self.redis().get(self.key("lease")).unwrap();
        let (epoch, process) = lease.as_ref()?.split_once(' ')?;
        Some((epoch.parse().unwrap(), process.into()))
    }

    fn entries(&self) -> u64 {
        self.redis().xlen(self.key("deltas")).unwrap()
    }

    fn delete(&self, name: &str) {
        self.redis().del::<_, ()>(self.key(name)).unwrap();
    }

    /// A writer that has published ten events, and a follower that shows them.
    fn running(&self) -> (Speed, RedisDeltas, RedisDeltas) {
        let mut speed = Speed::new();
        let (writer, follower) = (self.writer("a"), self.follower(&speed.storage));
        step(&mut speed, &writer, &follower);
        (speed, writer, follower)
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.delete("deltas");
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
        let (writer, follower) = (namespace.writer("a"), namespace.follower(storage));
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
    let stream = namespace.key("deltas");
    let faults: [&dyn Fn(); 5] = [
        &|| namespace.delete("lease"),
        &|| namespace.delete("deltas"),
        &|| ["lease", "deltas"].into_iter().for_each(|key| namespace.delete(key)),
        &|| redis::cmd("XTRIM").arg((&stream, "MAXLEN", 1)).exec(&mut namespace.redis()).unwrap(),
        &|| redis::cmd("XADD").arg((&stream, "*", "data", "stray")).exec(&mut namespace.redis()).unwrap(),
    ];
    for fault in faults {
        let epoch = namespace.lease().unwrap().0;
        fault();
        eventually("a later epoch starts", || namespace.lease().is_some_and(|lease| lease.0 > epoch));
        speed.seen_by(&namespace.follower(&speed.storage));
        step(&mut speed, &writer, &follower);
    }
}

#[test]
#[ignore = "needs Redis"]
fn a_follower_finds_an_epoch_that_is_numbered_lower() {
    let namespace = Namespace::new();
    namespace.redis().set_ex::<_, _, ()>(namespace.key("lease"), "8000000000000000 a", 600).unwrap();
    let (mut speed, writer, follower) = namespace.running();
    assert!(namespace.lease().unwrap().0 > 8_000_000_000_000_000);
    namespace.delete("lease");
    step(&mut speed, &writer, &follower);
}

#[test]
#[ignore = "needs Redis"]
fn a_writer_is_fenced_once_its_lease_has_passed_on() {
    let namespace = Namespace::new();
    let address = Address::reach(&namespace.url, &namespace.name).unwrap();
    let (mut first, mut second) = (address.connect().unwrap(), address.connect().unwrap());
    let mut old = first.begin("a").unwrap().unwrap();
    assert!(second.begin("b").unwrap().is_none());
    eventually("the lease lapses", || namespace.lease().is_none());
    assert!(second.begin("b").unwrap().unwrap().id() > old.id());

    assert_eq!(old.end_message().unwrap_err().kind, ErrorKind::Conflict);
    assert_eq!(old.renew().unwrap_err().kind, ErrorKind::Conflict);
    old.resign().unwrap();
    assert_eq!((namespace.entries(), namespace.lease().unwrap().1), (0, "b".into()));
    // A restarted process need not wait for its own lease.
    assert!(first.begin("b").unwrap().is_some());
}

#[test]
#[ignore = "needs Redis"]
fn a_standby_that_takes_over_from_behind_moves_no_follower_back() {
    let namespace = Namespace::new();
    let (mut speed, writer, follower) = namespace.running();
    let (standby, behind) = (namespace.writer("b"), speed.snapshot.clone());
    speed.publish(&standby);
    step(&mut speed, &writer, &follower);
    assert!(standby.is_standby());

    let mut shown = follower.subscribe();
    let ahead = std::mem::replace(&mut speed.snapshot, behind).position;
    writer.resign();
    eventually("the standby writes", || !standby.is_standby() && namespace.entries() == 1);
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
    let usage = redis::cmd("MEMORY").arg(("USAGE", namespace.key("deltas"), "SAMPLES", 0)).clone();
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
