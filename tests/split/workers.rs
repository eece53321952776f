//! Speed workers that share partitions and lanes, while they come and go.

use std::sync::atomic::{AtomicI64, Ordering::SeqCst};

use itertools::Itertools;
use serde_json::{Value, json};

use super::{BOTH, await_workers, begin_load};
use crate::harness::{Deployment, Feed, Listener, eventually, repeating};
use crate::kafka::Topic;

/// For each worker that has any, its partitions of `stream`.
fn partitions(workers: &[Value], stream: &str) -> Vec<Vec<i64>> {
    let own = workers
        .iter()
        .flat_map(|worker| worker["streams"].as_array().unwrap())
        .filter(|it| it["name"] == stream);
    own.map(|it| serde_json::from_value(it["partitions"].clone()).unwrap()).collect()
}

#[test]
#[ignore = "needs Kafka, Redis and MinIO"]
fn reads_stay_exact_while_workers_join_die_stall_and_leave() {
    let deployment = Deployment::new();
    let (_batch, mut speed) = (deployment.launch("batch").start(), vec![deployment.launch("speed").start()]);
    let serving = [(); 2].map(|()| deployment.launch("serving").start());
    let load = begin_load(&deployment, [&serving[0], &serving[1]], 8);
    serving[0].define(&[
        "CREATE STREAM stock (id INT, v BIGINT) WITH (primary_key = 'id')",
        "CREATE MATERIALIZED VIEW spread AS SELECT min(v) AS low, max(v) AS high FROM stock",
    ]);
    Topic::named(&deployment, serving[0].status("streams", "stock")["topic"].as_str().unwrap()).grow(4);

    // Each of these requests spans partitions, and replaces the whole of the one before.
    let version = AtomicI64::new(0);
    let restock = || {
        std::thread::sleep(std::time::Duration::from_millis(300));
        let v = version.load(SeqCst) + 1;
        let events: String = (0..20).map(|id| format!("{}\n", json!({"id": id, "v": v}))).collect();
        serving[0].upload("stock/events?wait=durable", &[], events).ok();
        version.store(v, SeqCst);
        assert_eq!(serving[0].number("SELECT coalesce(high - low, 0) FROM spread"), 0);
    };
    let mut feed = Feed::open(&serving[1], "totals");
    repeating(&[&|| load.write(), &|| load.read(0), &|| load.read(1), &restock], || {
        load.await_progress(BOTH, "the start");
        speed.extend([(); 2].map(|()| deployment.launch("speed").start()));
        eventually("three workers have the eight partitions between them", || {
            let shares = partitions(&await_workers(&serving[0], 3), "e");
            shares.len() == 3 && shares.concat().into_iter().sorted().eq(0..8)
        });
        assert_eq!(partitions(&await_workers(&serving[0], 3), "stock"), [[0, 1, 2, 3]]);
        let explain = |view| json!(serving[0].rows(&format!("EXPLAIN VIEW {view}"))).to_string();
        let (split, whole) = (explain("totals"), explain("spread"));
        assert!(
            split.contains("split its lane (e) by partition") && split.matches(" of e\"").count() == 3,
            "{split}"
        );
        assert!(whole.contains("whole lane (stock), since stream stock has a key"), "{whole}");
        let run = serving[1].full_run();
        assert!(run["views"].as_array().unwrap().iter().all(|view| view["drifted_rows"] == 0), "{run}");

        speed[0].kill();
        await_workers(&serving[0], 2);
        load.await_progress(BOTH, "a worker is killed");
        speed[1].signal("STOP");
        await_workers(&serving[0], 1);
        load.await_progress(BOTH, "a worker stalls");
        speed[1].signal("CONT");
        await_workers(&serving[0], 2);

        // A view with operators has the lane move to one worker, and back when it is dropped.
        serving[0].define(&[
            "CREATE MATERIALIZED VIEW best AS SELECT r FROM e WHERE v = 9 ORDER BY r DESC LIMIT 1",
        ]);
        assert_eq!(partitions(&await_workers(&serving[0], 2), "e").len(), 1);
        load.await_progress(BOTH, "the lane is whole");
        serving[0].define(&["DROP MATERIALIZED VIEW best"]);
        assert_eq!(partitions(&await_workers(&serving[0], 2), "e").len(), 2);
        assert!(speed[2].terminate().success());
        load.await_progress(BOTH, "a worker leaves");
    });
    serving.iter().for_each(|replica| load.assert_nothing_is_lost(replica));
    serving[1].await_rows("SELECT * FROM spread", json!([[version.load(SeqCst), version.load(SeqCst)]]));
    let expected = serving[1].rows("SELECT * FROM totals");
    while feed.rows.len() != expected.len() || !expected.iter().all(|row| feed.rows.contains(row)) {
        feed.advance();
    }
}

#[test]
#[ignore = "needs Kafka, Redis and MinIO"]
fn a_sink_and_a_load_reach_across_the_partitions_of_two_workers() {
    let (deployment, hook) = (Deployment::new(), Listener::start(|_| String::new()));
    let (topic, front) = (Topic::new(&deployment, 2), deployment.launch("batch,serving"));
    let _speed = [(); 2].map(|()| deployment.launch("speed").start());
    let front = front.start();
    front.define(&[
        &format!("CREATE STREAM e (v BIGINT) WITH (topic = '{}')", topic.name),
        "CREATE MATERIALIZED VIEW total AS SELECT sum(v) AS total FROM e",
    ]);
    await_workers(&front, 2);
    front.define(&[&format!("CREATE SINK out FROM total WITH (webhook = '{}')", hook.url)]);
    topic.send(0, &[100_000]);
    topic.send(1, &[20_000]);
    front.load("e", &[], r#"{"v": 3000}"#);
    eventually("the sum is delivered", || hook.calls().iter().any(|call| call.body.contains("123000")));
    front.assert("SELECT total FROM total", json!([[123_000]]));
}
