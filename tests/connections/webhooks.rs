//! A sink that POSTs a view's changes.

use std::collections::BTreeSet;

use itertools::Itertools;
use ring::hmac;
use serde_json::{Value, json};

use super::await_error;
use crate::harness::{Client, Deployment, Launch, Listener, Server, eventually, files_holding};
use crate::split::find_leader;

const VIEW: &str = "CREATE OR REPLACE MATERIALIZED VIEW t AS SELECT k, sum(v) AS total, stddev(v / 7.0::float8) AS spread FROM e GROUP BY k";

fn hooked(server: &Client) -> Listener {
    let hook = Listener::start(|_| String::new());
    let sink =
        format!("CREATE SINK alerts FROM t WITH (webhook = '{}/s3cret', secret = 'the s3cret')", hook.url);
    server.define(&["CREATE STREAM e (k TEXT, v BIGINT)", VIEW, &sink]);
    hook
}

/// The keys and totals that a receiver holds which takes each id once.
fn received(hook: &Listener) -> Value {
    let (mut rows, mut ids) = (Vec::new(), BTreeSet::new());
    for call in hook.calls().into_iter().filter(|call| call.status == 200) {
        let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, b"the s3cret"), call.body.as_bytes());
        assert_eq!(call.headers["dovetail-signature"], format!("sha256={}", hex::encode(signature)));
        let message: Value = serde_json::from_str(&call.body).unwrap();
        if ids.insert(message["id"].to_string()) {
            for row in message["removed"].as_array().unwrap() {
                rows.remove(
                    rows.iter().position(|held| held == row).expect("only what was added is removed"),
                );
            }
            rows.extend(message["added"].as_array().unwrap().clone());
        }
    }
    rows.iter().map(|row| json!([row["k"], row["total"]])).sorted_by_key(Value::to_string).collect()
}

#[track_caller]
fn await_delivery(server: &Client, hook: &Listener, view: &str) {
    let rows = server.rows(&format!("SELECT k, total FROM {view}")).into_iter().map(|row| json!(row));
    let rows: Value = rows.sorted_by_key(Value::to_string).collect();
    eventually("the receiver has the view", || received(hook) == rows);
}

#[test]
fn a_receiver_ends_equal_to_the_view_through_outages_kills_landings_and_changes() {
    let mut server = Launch::serve().flag("--cleanup-grace", "0s").start();
    let hook = hooked(&server);
    server.send("e", (0..2500).map(|n| json!({"k": format!("key {}", n % 1200), "v": n})).collect());
    await_delivery(&server, &hook, "t");

    hook.answer_with(307);
    server.send("e", json!([{"k": "key 1", "v": 5}, {"k": "a-person", "v": 1}]));
    await_error(&server, "sinks", "no redirect is followed");
    server.send("e", json!([{"k": "key 2", "v": 5}]));
    server.restart();
    await_error(&server, "sinks", "307");
    assert!(server.rows("SHOW SINKS")[0][3].as_u64().unwrap() > 0);
    assert!(server.get("/metrics").text().contains("dovetail_sink_failing{sink=\"alerts\"} 1"));
    hook.answer_with(200);
    await_delivery(&server, &hook, "t");

    server.full_run();
    server.define(&[&VIEW.replace("sum(v)", "max(v)"), "ALTER VIEW t RENAME TO u"]);
    await_delivery(&server, &hook, "u");
    server.define(&["DELETE FROM e WHERE k = 'a-person'"]);
    await_delivery(&server, &hook, "u");
    eventually("the journal forgets", || files_holding(&server.data().join("sinks"), "a-person").is_empty());
    server.await_rows("SHOW SINKS", json!([["alerts", "u", "webhook", 0, null]]));

    assert!(hook.calls().iter().all(|call| call.path == "/s3cret"));
    let told = [
        server.log(),
        server.get("/v1/backfills").text(),
        json!(server.rows("SELECT * FROM system.queries")).to_string(),
    ];
    assert!(!told.concat().contains("s3cret"));
    server.sql("DROP VIEW u CASCADE").assert_refused(409, &["drop sink alerts"]);
    server.define(&["DROP SINK alerts"]);
    eventually("its journal goes", || files_holding(&server.data().join("sinks"), "format").is_empty());
}

#[test]
#[ignore = "needs Kafka, Redis and MinIO"]
fn a_standby_goes_on_where_the_leader_stopped() {
    let deployment = Deployment::new();
    let (mut speed, serving) =
        ([(); 2].map(|()| deployment.launch("speed").start()), deployment.launch("batch,serving").start());
    let hook = hooked(&serving);
    serving.send("e", json!([{"k": "a", "v": 1}, {"k": "b", "v": 1}]));
    await_delivery(&serving, &hook, "t");
    hook.answer_with(503);
    serving.send("e", json!([{"k": "a", "v": 2}]));
    await_error(&serving, "sinks", "503");
    speed[find_leader(&deployment, &speed)].kill();
    hook.answer_with(200);
    serving.send("e", json!([{"k": "c", "v": 4}]));
    await_delivery(&serving, &hook, "t");
}

#[test]
fn a_sink_that_could_never_work_is_refused() {
    let server = Server::with(&[
        "CREATE STREAM e (k TEXT, v BIGINT)",
        "CREATE MATERIALIZED VIEW copy AS SELECT * FROM e",
        "CREATE VIEW plain AS SELECT 1",
    ]);
    for (rest, words) in [
        ("copy WITH (webhook = 'file:///s3cret')", "http://"),
        ("copy WITH (webhook = 'http://127.0.0.1:1' 's3cret')", "found a string"),
        ("copy WITH (webhook = 'http://127.0.0.1:1', table = 't')", "a sink takes"),
        ("copy WITH (redis = 'redis://127.0.0.1:1', prefix = 'p')", "have no key"),
        ("plain WITH (webhook = 'http://127.0.0.1:1')", "materialized view"),
    ] {
        let reply = server.sql(&format!("CREATE SINK s FROM {rest}"));
        reply.assert_refused(400, &[words]);
        assert!(!reply.text().contains("s3cret"));
    }
}
