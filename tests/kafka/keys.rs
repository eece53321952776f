//! Which record of a key counts.

use chrono::Utc;
use serde_json::{Value, json};

use super::{Topic, deployment, start};
use crate::harness::{Server, ndjson};

const MINUTE: i64 = 60_000;

fn record(k: &str, v: i64, time: i64) -> (&str, Option<Value>, i64) {
    (k, Some(json!({"k": k, "v": v, "revision": 1})), time)
}

/// Defines a stream on `topic`, and a view that keeps its rows.
fn define(server: &Server, topic: &Topic, name: &str, options: &str) {
    server.define(&[
        &format!(
            "CREATE STREAM {name} (k TEXT, v INT, revision INT) WITH (topic = '{}', {options})",
            topic.name
        ),
        &format!("CREATE MATERIALIZED VIEW {name}_rows AS SELECT k, v FROM {name}"),
    ]);
}

#[track_caller]
fn assert_current(server: &Server, name: &str, versions: i64, rows: Value) {
    server.await_rows(&format!("SELECT count(*) FROM history('{name}')"), json!([[versions]]));
    server.assert(&format!("SELECT k, v FROM {name}"), rows.clone());
    server.assert(&format!("SELECT * FROM {name}_rows"), rows);
}

#[test]
#[ignore = "needs Kafka"]
fn within_a_partition_the_offset_decides_whatever_the_timestamps_say() {
    let deployment = deployment();
    let (topic, mut server) = (Topic::new(&deployment, 1), start(&deployment));
    define(&server, &topic, "latest", "primary_key = 'k'");
    define(&server, &topic, "tied", "primary_key = 'k', version = 'revision'");
    define(&server, &topic, "earliest", "unique_key = 'k'");
    let now = Utc::now().timestamp_millis();
    topic.send_stamped(0, &[record("a", 1, now), record("b", 1, now + 10 * MINUTE)]);
    assert_current(&server, "latest", 2, json!([["a", 1], ["b", 1]]));
    server.full_run();

    topic.send_stamped(0, &[("a", None, now - 1), record("b", 2, now), record("b", 3, now - MINUTE)]);
    assert_current(&server, "latest", 5, json!([["b", 3]]));
    assert_current(&server, "tied", 4, json!([["a", 1], ["b", 3]]));
    assert_current(&server, "earliest", 4, json!([["a", 1], ["b", 1]]));
    server.assert_in_every_layer("SELECT * FROM latest_rows", json!([["b", 3]]));
}

#[test]
#[ignore = "needs Kafka"]
fn between_partitions_and_loads_the_times_of_their_last_records_decide() {
    let deployment = deployment();
    let (topic, mut server) = (Topic::new(&deployment, 2), start(&deployment));
    define(&server, &topic, "e", "primary_key = 'k'");
    let past = Utc::now().timestamp_millis() - 60 * MINUTE;
    topic.send_stamped(1, &[record("a", 1, past + 5), record("b", 1, past)]);
    topic.send_stamped(0, &[record("a", 2, past + 10), record("b", 2, past + 10)]);
    assert_current(&server, "e", 4, json!([["a", 2], ["b", 2]]));
    server.full_run();
    topic.send_stamped(0, &[record("a", 3, past)]);
    assert_current(&server, "e", 5, json!([["a", 1], ["b", 2]]));

    server.load("e", &[], ndjson(&[json!({"k": "c", "v": 4}), json!({"k": "b", "v": 4})]));
    server.load("e", &[], ndjson(&[json!({"k": "b", "v": 5})]));
    server.send("e", json!([{"k": "c", "v": 6}]));
    assert_current(&server, "e", 9, json!([["a", 1], ["b", 5], ["c", 6]]));
    server.assert_in_every_layer("SELECT * FROM e_rows", json!([["a", 1], ["b", 5], ["c", 6]]));
}
