use std::path::Path;

use dovetail_shared_logic::statement::{self, Statement};
use itertools::Itertools;

use super::*;
use crate::log::conformance::{A, all, end, numbers, suite};
use crate::store::LocalStore;

suite!([ignore = "needs Kafka"] | folder | open(folder, 1 << 24));

fn open(folder: &Path, cache_bytes: u64) -> KafkaLog {
    let brokers = std::env::var("DOVETAIL_KAFKA").expect("run eval \"$(deploy/services.sh start)\" first");
    let clock = Arc::new(Clock::default());
    let manifests = Manifests::open(Arc::new(LocalStore::open(folder).unwrap()), clock.clone()).unwrap();
    for name in ["a", "b"] {
        let sql = format!("CREATE STREAM IF NOT EXISTS {name} (n BIGINT, added BIGINT)");
        let Ok(Statement::Define(definition)) = statement::parse(&sql) else {
            panic!("{sql} does not parse")
        };
        let define = |manifest: &mut Manifest| {
            manifest.catalog =
                Arc::new(manifest.catalog.apply(&manifest.catalog.plan(&Default::default(), &definition)?)?);
            Ok(())
        };
        manifests.commit(define).unwrap();
    }
    let namespace = format!("t{}", folder.file_name().unwrap().to_str().unwrap());
    let backends = Backends { namespace, ..Backends::embedded(folder, cache_bytes) };
    KafkaLog::open(&KafkaSettings { brokers, options: Vec::new() }, &backends, "test", manifests, clock)
        .unwrap()
}

#[test]
#[ignore = "needs Kafka"]
fn a_large_request_appears_whole_and_reads_back_without_the_cache() {
    const EVENTS: i64 = 150_000;
    let folder = tempfile::tempdir().unwrap();
    let log = open(folder.path(), 0);
    std::thread::scope(|scope| {
        let appending = scope.spawn(|| log.append(numbers(A, 0..EVENTS)).unwrap());
        while !appending.is_finished() {
            let end = end(&log, A).cast_signed();
            assert!(end == 0 || end >= EVENTS, "{end}");
            log.shared.cached.wait_for(&mut log.shared.cache.lock(), Duration::from_millis(100));
        }
    });
    assert_eq!(all(&log, A), (0..EVENTS).collect_vec());
}

#[test]
fn options_that_would_break_the_guarantee_are_refused_and_values_are_not_repeated() {
    for (name, value) in
        [("isolation.level", "read_uncommitted"), ("check.crcs", "false"), ("sasl.pasword", "hunter2")]
    {
        let settings = KafkaSettings { brokers: String::new(), options: vec![(name.into(), value.into())] };
        let message = Cluster::connect(&settings).err().unwrap().message;
        assert!(message.contains(name) && !message.contains(value), "{message}");
    }
}
