//! Events sent over HTTP, on topics that Dovetail makes.

use std::fs;

use chrono::{TimeDelta, Utc};
use serde_json::{Value, json};

use super::{Topic, deployment, start};
use crate::harness::{Deployment, Server, eventually, repeating};

fn topic_of(deployment: &Deployment, server: &Server, stream: &str) -> Topic {
    Topic::named(deployment, server.status("streams", stream)["topic"].as_str().unwrap())
}

#[test]
#[ignore = "needs Kafka"]
fn an_event_is_one_json_record_and_a_key_is_refused_with_advice() {
    let deployment = deployment();
    let mut server = start(&deployment);
    server.define(&["CREATE STREAM e (id TEXT, ts TIMESTAMP, d DECIMAL(20, 2))
        WITH (unique_key = 'id', time_zone = 'Asia/Tokyo')"]);
    let body = "{\"id\": \"a\", \"ts\": \"2026-03-01 09:00:00.000001\", \"d\": 90071992547409.93, \"x\": [1]}\n{\"d\": 1}";
    server
        .upload("e/events", &[("Idempotency-Key", "k")], "{\"id\": \"b\"}")
        .assert_refused(400, &["unique_key"]);
    assert_eq!(server.upload("e/events?on_error=skip", &[], body).ok()["accepted"], 1);

    let (ts, d) = ("2026-03-01T00:00:00.000001Z", "90071992547409.93");
    let record = json!({"id": "a", "ts": ts, "d": d, "_extra": {"x": [1]}});
    assert_eq!(topic_of(&deployment, &server, "e").records(), [("a".into(), Some(record))]);
    server.assert("SELECT line FROM system.rejects", json!([[2]]));
    server.assert_in_every_layer("SELECT *, _extra FROM e", json!([["a", ts, d, "{\"x\":[1]}"]]));
}

#[test]
#[ignore = "needs Kafka"]
fn a_request_across_partitions_appears_whole_and_the_later_one_wins() {
    let deployment = deployment();
    let server = start(&deployment);
    server.define(&[
        "CREATE STREAM e (id INT, v BIGINT) WITH (primary_key = 'id')",
        "CREATE MATERIALIZED VIEW spread AS SELECT min(v) AS low, max(v) AS high FROM e",
    ]);
    let write = |v: i64| server.send("e", (0..40).map(|id| json!({"id": id, "v": v})).collect());
    write(0);
    topic_of(&deployment, &server, "e").grow(4);
    repeating(&[&|| server.assert("SELECT high - low FROM spread", json!([[0]]))], || {
        for v in 1..=15 {
            write(v);
            server.assert("SELECT * FROM spread", json!([[v, v]]));
        }
    });
    server.assert("SELECT count(DISTINCT _partition) FROM history('e')", json!([[4]]));
}

#[test]
#[ignore = "needs Kafka"]
fn an_erasure_empties_an_own_topic_and_a_drop_deletes_it() {
    let deployment = deployment();
    let server = deployment.launch("batch,speed,serving").flag("--cleanup-grace", "0s").start();
    server.define(&["CREATE STREAM e (name TEXT)"]);
    let topic = topic_of(&deployment, &server, "e");
    server.send("e", json!([{"name": "Quaxley"}, {"name": "kept"}]));
    server.assert("DELETE FROM e WHERE name = 'Quaxley'", json!([[1]]));
    eventually("the records are gone", || topic.records().is_empty());
    server.assert("SELECT name FROM e", json!([["kept"]]));

    server.define(&["DROP STREAM e"]);
    eventually("the topic is gone", || topic.partitions() == 0);
}

#[test]
#[ignore = "needs Kafka"]
fn a_commit_from_the_future_blocks_no_request_and_the_later_write_still_wins() {
    let deployment = deployment();
    let mut server = start(&deployment);
    server.define(&["CREATE STREAM e (id INT, v INT) WITH (primary_key = 'id')"]);
    server.kill();
    let manifests = fs::read_dir(server.data().join("manifests")).unwrap();
    let newest = manifests.map(|entry| entry.unwrap().path()).max().unwrap();
    let mut document: Value = serde_json::from_slice(&fs::read(&newest).unwrap()).unwrap();
    document["content"]["committed_at"] = json!((Utc::now() + TimeDelta::days(1)).timestamp_micros());
    document["checksum"] = json!(crc32fast::hash(document["content"].to_string().as_bytes()));
    fs::write(newest, document.to_string()).unwrap();
    server.restart();

    server.send("e", json!([{"id": 1, "v": 1}]));
    server.load("e", &[], r#"{"id": 1, "v": 2} {"id": 2, "v": 2}"#);
    server.send("e", json!([{"id": 2, "v": 3}]));
    server.assert_in_every_layer("SELECT * FROM e", json!([[1, 2], [2, 3]]));
}
