//! The layers as separate processes: a batch process, speed workers and serving replicas.

mod brokers;
mod load;
mod replicas;
mod workers;

use load::Load;
use serde_json::json;

use crate::harness::{Cluster, Deployment, Feed, Proxy, Server, assert_rows, eventually, repeating};
use crate::kafka::Topic;

const BOTH: &[usize] = &[0, 1];

fn redis(deployment: &Deployment) -> redis::Connection {
    redis::Client::open(deployment.variable("DOVETAIL_REDIS")).unwrap().get_connection().unwrap()
}

/// Defines the load's stream, in a topic of so many partitions, and its views.
fn begin_load(deployment: &Deployment, serving: [&Server; 2], partitions: usize) -> Load {
    serving[0].define(load::SCHEMA);
    Topic::named(deployment, serving[0].status("streams", "e")["topic"].as_str().unwrap()).grow(partitions);
    eventually("the other replica has the views", || serving[1].sql("SELECT * FROM totals").status == 200);
    Load::new([serving[0], serving[1]])
}

/// Waits until `replica` serves the pieces of so many workers, and returns them.
#[track_caller]
fn await_workers(replica: &Server, count: usize) -> Vec<serde_json::Value> {
    let mut workers = Vec::new();
    eventually(&format!("{count} workers share the work"), || {
        workers = replica.get("/v1/status").ok()["workers"].as_array().unwrap().clone();
        workers.len() == count
    });
    workers
}

/// Waits until one of the speed processes holds the lease, and returns its index.
#[track_caller]
pub fn find_leader(deployment: &Deployment, speed: &[Server]) -> usize {
    let key = format!("{{{}}}:lease", deployment.variable("DOVETAIL_NAMESPACE"));
    let identity = |server: &Server| std::fs::read_to_string(server.data().join("process.json")).unwrap();
    let mut leader = None;
    eventually("a speed process leads", || {
        let lease: Option<String> = redis::cmd("GET").arg(&key).query(&mut redis(deployment)).unwrap();
        leader = lease.and_then(|holder| speed.iter().position(|server| identity(server).contains(&holder)));
        leader.is_some()
    });
    leader.unwrap()
}

#[test]
#[ignore = "needs Kafka, Redis and MinIO"]
fn every_read_stays_exact_through_faults_and_the_system_recovers_by_itself() {
    let deployment = Deployment::new().with_private("redis").with_private("kafka");
    let mut batch = deployment.launch("batch").start();
    let mut speed = [(); 2].map(|()| deployment.launch("speed").start());
    let mut serving = [(); 2].map(|()| deployment.launch("serving").start());
    let load = begin_load(&deployment, [&serving[0], &serving[1]], 4);

    repeating(&[&|| load.write(), &|| load.read(0), &|| load.read(1)], || {
        load.await_progress(BOTH, "the start");
        serving[1].full_run();

        serving[0].kill();
        load.await_progress(&[1], "a replica is killed");
        serving[0].restart();
        load.reconnect(0, &serving[0]);
        load.await_progress(BOTH, "a replica restarts");

        let leader = find_leader(&deployment, &speed);
        speed[leader].kill();
        load.await_progress(BOTH, "the leader is killed");
        eventually("the other leads", || find_leader(&deployment, &speed) == 1 - leader);
        speed[leader].restart();

        let run = serving[0].post("/v1/batch-runs", json!({})).ok();
        batch.kill();
        load.await_progress(BOTH, "the batch process is killed");
        batch.restart();
        eventually("the run lands", || serving[0].job("batch-runs", &run)["state"] == "landed");

        // It wakes up with the deltas of a manifest that has been superseded.
        let leader = find_leader(&deployment, &speed);
        speed[leader].signal("STOP");
        load.await_progress(BOTH, "the leader is paused");
        eventually("the other leads", || find_leader(&deployment, &speed) == 1 - leader);
        serving[0].incremental_run();
        speed[leader].signal("CONT");
        load.await_progress(BOTH, "the paused process resumes");
        assert!(speed[1 - leader].terminate().success());
        load.await_progress(BOTH, "the resumed process is left alone");
        speed[1 - leader].restart();

        redis::cmd("FLUSHALL").exec(&mut redis(&deployment)).unwrap();
        load.await_progress(BOTH, "Redis is flushed");
        deployment.control("stop", "redis");
        assert!(serving[0].number("SELECT count(*) FROM requests") > 0);
        deployment.control("start", "redis");
        load.await_progress(BOTH, "Redis restarts");
        deployment.control("restart", "kafka");
        load.await_progress(BOTH, "the broker restarts");
        serving[1].full_run();
    });
    serving.iter().for_each(|replica| load.assert_nothing_is_lost(replica));
}

#[test]
#[ignore = "needs Kafka, Redis and MinIO"]
fn runs_land_and_reads_stay_exact_when_an_executor_is_killed_under_load() {
    let (deployment, cluster) = (Deployment::new(), Cluster::start(0));
    let mut doomed = cluster.watched_executor();
    let _layers = deployment.launch("batch,speed").flag("--ballista", cluster.scheduler.url()).start();
    let serving = [(); 2].map(|()| deployment.launch("serving").start());
    let load = begin_load(&deployment, [&serving[0], &serving[1]], 4);

    // Each run must land without drift. One follows another, so the kill meets one.
    let run = || drop(serving[0].full_run());
    let mut heir = None;
    repeating(&[&|| load.write(), &|| load.read(0), &|| load.read(1), &run], || {
        load.await_progress(BOTH, "the start");
        Cluster::await_log(&doomed, "Received task", Cluster::logged(&doomed, "Received task") + 1);
        doomed.kill();
        load.await_progress(BOTH, "the only executor is killed");
        let heir = heir.insert(cluster.watched_executor());
        Cluster::await_log(heir, "Finished task", 1);
    });
    serving.iter().for_each(|replica| load.assert_nothing_is_lost(replica));
}

#[test]
#[ignore = "needs Kafka, Redis and MinIO"]
fn a_replica_serves_every_kind_of_view_and_its_feed_as_one_process_does() {
    const VIEWS: &[(&str, &str)] = &[
        (
            "spread",
            "SELECT k, avg(v) AS a, count(DISTINCT v) AS d, approx_distinct(v) AS h, median(v) AS m FROM e GROUP BY k",
        ),
        ("large", "SELECT k, CAST(v AS VARCHAR) AS text FROM e WHERE v > 2"),
        (
            "visits",
            "SELECT k, min(ts) AS first, count(*) AS n FROM e GROUP BY k, session(ts, INTERVAL '10 minutes')",
        ),
        (
            "by_label",
            "SELECT label, max(v) AS most, count(*) AS n FROM e LEFT JOIN labels USING (k) GROUP BY label",
        ),
    ];
    let deployment = Deployment::new();
    let _layers = deployment.launch("batch,speed").start();
    let [front, replica] = [(); 2].map(|()| deployment.launch("serving").start());
    let alone = Server::with(&[]);
    let both = |work: &dyn Fn(&Server) -> serde_json::Value| {
        work(&alone);
        work(&front)["position"].take()
    };
    both(&|server| {
        server.sql("CREATE STREAM e (ts TIMESTAMP, k TEXT, v BIGINT) WITH (event_time = 'ts')").ok()
    });
    both(&|server| server.sql("CREATE STREAM labels (k TEXT, label TEXT) WITH (primary_key = 'k')").ok());
    for (name, query) in VIEWS {
        both(&|server| server.sql(&format!("CREATE MATERIALIZED VIEW {name} AS {query}")).ok());
    }

    let mut feed = None;
    for round in 0..6 {
        let event = |v: i64| {
            let ts = format!("2026-03-01T10:{:02}:00Z", (v * 17 + round * 7) % 60);
            json!({"ts": ts, "k": format!("k{}", v % 3), "v": v + round})
        };
        both(&|server| server.send("e", (0..5).map(event).collect()));
        let label = json!([{"k": format!("k{}", round % 3), "label": format!("l{}", round % 2)}]);
        let mut after = both(&|server| server.send("labels", label.clone()));
        match round {
            2 => drop(front.full_run()),
            4 => after = both(&|server| server.sql("DELETE FROM e WHERE v = 3").ok()),
            _ => {}
        }
        for (name, _) in VIEWS {
            let sql = format!("SELECT * FROM {name}");
            let rows = replica.post("/v1/sql", json!({"sql": sql, "after": after})).rows();
            assert_rows(&rows, &json!(alone.rows(&sql)), &format!("{name} in round {round}"));
        }
        let feed = feed.get_or_insert_with(|| Feed::open(&replica, "by_label"));
        let expected = alone.rows("SELECT * FROM by_label");
        while feed.rows.len() != expected.len() || !expected.iter().all(|row| feed.rows.contains(row)) {
            feed.advance();
        }
    }
    assert_eq!(replica.get("/v1/status").ok()["backends"]["deltas"], "redis");
}

#[test]
#[ignore = "needs Kafka, Redis and MinIO"]
fn a_leader_that_is_cut_off_from_redis_leaves_the_changelog_to_its_successor() {
    let deployment = Deployment::new();
    let (proxy, topic) =
        (Proxy::to(deployment.variable("DOVETAIL_REDIS")), Topic::absent(&deployment, "out"));
    let first = deployment.launch("batch,speed,serving").env("DOVETAIL_REDIS", &proxy.url("redis")).start();
    first.define(&[
        "CREATE STREAM e (v BIGINT)",
        &format!(
            "CREATE MATERIALIZED VIEW n WITH (changelog = '{}') AS SELECT count(*) AS n FROM e",
            topic.name
        ),
    ]);
    let counts = || {
        topic.records().into_iter().map(|(_, row)| row.unwrap()["n"].as_i64().unwrap()).collect::<Vec<_>>()
    };
    let publish_one = |server: &Server| {
        server.send("e", json!([{"v": 1}]));
        let count = server.number("SELECT n FROM n");
        eventually("the count is published", || counts().last() == Some(&count));
    };
    publish_one(&first);

    // Without a rival, the leader goes on.
    proxy.cut(true);
    publish_one(&first);
    let speed = [first, deployment.launch("speed").start()];
    eventually("the standby leads", || find_leader(&deployment, &speed) == 1);
    eventually("the old leader gives way", || {
        publish_one(&speed[0]);
        speed[0].log().contains("has no lease in Redis")
    });
    publish_one(&speed[0]);
    assert!(!speed[1].log().contains("is held up: Kafka"), "{}", speed[1].log());
    assert!(counts().is_sorted(), "{:?}", counts());
}
