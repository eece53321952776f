//! Change records as Debezium wrote them. `fixtures/debezium/make.sh` captures them.

use itertools::Itertools;
use serde_json::Value;
use serde_json::json;
use serde_json::value::RawValue;

use crate::harness::{Deployment, NDJSON, Server};
use crate::kafka::Topic;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/debezium");

/// As in the source, but for its times of day and its UUIDs.
fn stock(options: &str) -> String {
    format!(
        "CREATE STREAM stock (id INT, price DECIMAL(12, 4), ratio DECIMAL(38, 12), since DATE, seen TIMESTAMP, seen_ms TIMESTAMP,
            at TIMESTAMP, opens TEXT, name TEXT, notes TEXT, tags JSON, active BOOLEAN, weight DOUBLE, big BIGINT, code TEXT)
         WITH (primary_key = 'id', envelope = 'debezium'{options})"
    )
}

/// The key and the value of each record.
fn records(name: &str) -> Vec<(String, Option<String>)> {
    #[derive(serde::Deserialize)]
    struct Record {
        key: Option<Box<RawValue>>,
        value: Option<Box<RawValue>>,
    }
    let text = std::fs::read_to_string(format!("{FOLDER}/{name}.ndjson")).unwrap();
    let records = text.lines().map(|line| serde_json::from_str::<Record>(line).unwrap());
    records
        .map(|it| {
            (it.key.map(|key| key.to_string()).unwrap_or_default(), it.value.map(|value| value.to_string()))
        })
        .collect()
}

fn values(name: &str) -> String {
    records(name).into_iter().map(|(_, value)| value.unwrap_or("null".into())).join("\n")
}

/// A query for how many rows differ, in the columns that are not `left_out`, from what Postgres had in the end.
fn differences(left_out: &[&str]) -> String {
    let expected: Vec<Vec<Value>> =
        serde_json::from_slice(&std::fs::read(format!("{FOLDER}/expected.json")).unwrap()).unwrap();
    let columns = "id::int price::numeric ratio::numeric since::date seen::timestamptz seen_ms::timestamptz at::timestamptz opens::time \
                   name::text notes::text tags::jsonb active::boolean weight::float8 big::bigint code::text";
    let columns = columns.split_whitespace().map(|column| column.split_once("::").unwrap()).collect_vec();
    let is_equal = |row: &Vec<Value>| {
        let kept = columns.iter().zip(row).filter(|((name, _), _)| !left_out.contains(name));
        let mut tests = kept.map(|((name, kind), value)| match value.as_str() {
            Some(text) => format!("{name}::{kind} = '{}'::{kind}", text.replace('\'', "''")),
            None => format!("{name} IS NULL"),
        });
        format!("({})", tests.join(" AND "))
    };
    let (all, count) = (expected.iter().map(is_equal).join(" OR "), expected.len());
    format!("SELECT count(*) - {count}, count(*) FILTER (WHERE {all}) - {count} FROM stock")
}

#[test]
fn each_encoding_gives_the_rows_of_the_source() {
    for (name, options, left_out) in [
        ("schemas", "", &[][..]),
        // This mode keeps only milliseconds, and the digits of a double.
        ("connect", "", &["ratio", "seen", "opens"]),
        // With no schema, one unit must serve for all times.
        ("plain", ", epoch_unit = 'us'", &["seen_ms", "opens"]),
    ] {
        let definition = stock(options)
            .replace("DECIMAL(38, 12)", if name == "connect" { "DOUBLE" } else { "DECIMAL(38, 12)" });
        let mut server =
            Server::with(&[&definition, "CREATE MATERIALIZED VIEW ids AS SELECT sum(id) AS ids FROM stock"]);
        server.upload("stock/events", &[NDJSON], values(name)).ok();
        server.assert_in_every_layer(
            &format!("SELECT * FROM ({}) d, ids", differences(left_out)),
            json!([[0, 0, 39]]),
        );
    }
}

#[test]
fn what_a_record_does_not_say_is_never_guessed() {
    let server = Server::with(&[&stock(", epoch_unit = 'us'")]);
    server
        .upload("stock/events", &[NDJSON], values("plain-precise"))
        .assert_refused(400, &["price", "decimal.handling.mode"]);
    server.upload("stock/events", &[NDJSON], r#"{"id": 1}"#).assert_refused(400, &["change record"]);
    let rejected = server.upload("stock/events?on_error=skip", &[NDJSON], values("unusual")).ok()["rejected"]
        .to_string();
    assert!(rejected.contains("REPLICA IDENTITY FULL") && rejected.contains("truncated"), "{rejected}");
    assert_eq!(server.number("SELECT count(*) FROM history('stock')"), 0);
}

#[test]
fn the_last_change_counts_whatever_its_time_and_a_deletion_needs_only_its_key() {
    let mut server = Server::with(&[
        "CREATE STREAM s (id INT, ts TIMESTAMP, v INT NOT NULL, inverse INT NOT NULL AS (10 / v))
         WITH (primary_key = 'id', event_time = 'ts', envelope = 'debezium')",
        "CREATE MATERIALIZED VIEW total AS SELECT sum(inverse) AS total FROM s",
    ]);
    let set = |id, ts, v| json!({"op": "u", "after": {"id": id, "ts": ts, "v": v}});
    server.send("s", json!([set(1, "2030-01-01", 1), set(2, "2030-01-01", 1), set(1, "2020-01-01", 5)]));
    server.send("s", json!([{"op": "d", "before": {"id": 2, "v": 0}}]));
    server.upload("s/events", &[NDJSON], r#"{"op": "d", "before": {"v": 1}}"#).assert_refused(400, &["id"]);
    server.assert_in_every_layer("SELECT id, total FROM s, total", json!([[1, 2]]));
}

#[test]
#[ignore = "needs Kafka"]
fn a_topic_of_changes_and_tombstones_is_read_across_a_kill() {
    let deployment = Deployment::new().without("DOVETAIL_REDIS").without("DOVETAIL_STORE");
    let (topic, mut server) = (Topic::new(&deployment, 1), deployment.launch("batch,speed,serving").start());
    server.define(&[&stock(&format!(", topic = '{}'", topic.name))]);
    for some in records("schemas").chunks(7) {
        topic.send_keyed(
            0,
            &some
                .iter()
                .map(|(key, value)| (Some(key.as_str()), value.as_deref().map(str::as_bytes)))
                .collect_vec(),
        );
        server.restart();
    }
    server.await_rows(&differences(&[]), json!([[0, 0]]));
    server.assert("SELECT message FROM system.rejects", json!([]));
}
