//! Changing a stream under its views, and renaming.

use std::sync::atomic::{AtomicI64, Ordering};

use serde_json::{Value, json};

use crate::harness::{Deployment, Launch, NDJSON, Server, at, eventually, files_holding, repeating};
use crate::kafka::Topic;

/// After each change, events of every earlier revision are in the log, in master files and in loads.
fn a_stream_is_mended(launch: Launch) {
    let mut server = launch.flag("--cleanup-grace", "0s").start();
    server.define(&[
        "CREATE STREAM sales (junk TEXT, shop TEXT, amount TEXT, loud TEXT AS (upper(shop)))",
        "CREATE MATERIALIZED VIEW t AS SELECT shop, count(*) AS n, max(amount) AS top, min(loud) AS loud FROM sales GROUP BY shop",
        "CREATE VIEW above AS SELECT sum(t.n) AS n FROM t",
    ]);
    server.load("sales", &[NDJSON], r#"{"shop": "a", "amount": "9.50", "junk": "secret-junk", "tier": 3}"#);
    let arrival = server.rows("SELECT _ingested_at FROM sales");
    let (mut stream, mut shop) = ("sales", "shop");
    for change in [
        "RENAME COLUMN shop TO store",
        "ALTER COLUMN amount TYPE DECIMAL(8, 2)",
        "SET (time_zone = 'Europe/Oslo', null_values = 'NA')",
        "DROP COLUMN junk",
        "ADD COLUMN tier INT",
        "RENAME TO orders",
        "RENAME COLUMN store TO \"Order\"",
    ] {
        server.send(stream, json!([{shop: "a", "amount": "10.25"}]));
        server.define(&[&format!("ALTER STREAM {stream} {change}")]);
        match change.split_once(" TO ") {
            Some(("RENAME", name)) => stream = name,
            Some((_, name)) => shop = name.trim_matches('"'),
            None => {}
        }
    }
    server.define(&["ALTER MATERIALIZED VIEW t RENAME TO totals"]);
    server.send(stream, json!([{shop: "a", "amount": 1}]));
    server.assert_in_every_layer("SELECT * FROM totals, above", json!([["a", 9, "10.25", "A", 9]]));
    server.assert(
        "SELECT *, _extra FROM orders WHERE amount < 10",
        json!([["a", "9.50", "A", 3, "{\"tier\":3}"], ["a", "1.00", "A", null, null]]),
    );
    assert_eq!(server.rows("SELECT _ingested_at FROM orders WHERE tier = 3"), arrival);
    eventually("the dropped values are in no file", || {
        files_holding(&server.data(), "secret-junk").is_empty()
    });
}

#[test]
fn a_stream_is_mended_under_its_views() {
    a_stream_is_mended(Launch::serve());
}

#[test]
#[ignore = "needs Kafka, Redis and MinIO"]
fn a_stream_is_mended_on_the_shared_backends() {
    a_stream_is_mended(Deployment::new().launch("batch,speed,serving"));
}

#[test]
#[ignore = "needs Kafka, Redis and MinIO"]
fn a_topics_records_are_read_by_the_definition_in_force_at_their_offset() {
    let deployment = Deployment::new();
    let (topic, mut server) = (Topic::new(&deployment, 1), deployment.launch("batch,speed,serving").start());
    server.define(&[
        &format!("CREATE STREAM e (junk INT, v TEXT) WITH (topic = '{}')", topic.name),
        "CREATE MATERIALIZED VIEW total AS SELECT sum(v::INT) AS total FROM e",
    ]);
    for (record, change) in [
        (json!({"junk": 1, "v": "1"}), "DROP COLUMN junk"),
        (json!({"junk": "no number", "v": "2"}), "ALTER COLUMN v TYPE INT"),
        (json!({"v": 4}), "RENAME COLUMN v TO w"),
        (json!({"v": 100, "w": 8}), "ADD COLUMN v INT"),
    ] {
        topic.send_keyed(0, &[(None, Some(record.to_string().as_bytes()))]);
        server.define(&[&format!("ALTER STREAM e {change}")]);
    }
    eventually("all are read", || server.number("SELECT count(*) FROM e") == 4);
    server.assert_in_every_layer(
        "SELECT total, sum(w), sum(v) FROM total, e GROUP BY 1",
        json!([[15, 15, 100]]),
    );
}

#[test]
fn views_keep_their_meaning_however_they_name_a_stream() {
    let server =
        Server::with(&["CREATE STREAM s (a INT, b INT, c INT)", "CREATE STREAM other (a INT, z INT)"]);
    server.send("s", json!([{"a": 1, "b": 2, "c": 3}, {"a": 2, "b": 5, "c": 3}]));
    server.send("other", json!([{"a": 1, "z": 2}]));
    let queries = [
        "SELECT sum(c), max(s.b) FROM public.s",
        "WITH s AS (SELECT c, b + 1 AS b FROM s), next AS (SELECT 1 AS one) SELECT * FROM s, next",
        "SELECT x.c, y.two FROM s x JOIN s AS y (one, two) ON x.b = y.two -- ü\n WHERE 'é' <> '' AND EXISTS (SELECT FROM \"s\")",
        "SELECT b, count(*) AS n FROM history('s') GROUP BY b",
        "SELECT z FROM other WHERE EXISTS (SELECT FROM s WHERE c > z)",
    ];
    let mut expected = Vec::new();
    for (number, query) in queries.iter().enumerate() {
        server.define(&[&format!("CREATE MATERIALIZED VIEW v{number} AS {query}")]);
        expected.push(server.sql(&format!("SELECT * FROM v{number} ORDER BY 1, 1")).ok());
    }
    let backfills = server.jobs("backfills").len();
    for change in ["s RENAME COLUMN b TO z", "s RENAME TO next", "next RENAME c TO b", "next DROP a"] {
        server.define(&[&format!("ALTER STREAM {change}")]);
        for (number, expected) in expected.iter().enumerate() {
            let sql = format!("SELECT * FROM v{number}");
            assert_eq!(server.sql(&sql).ok()["columns"], expected["columns"], "{change}: {sql}");
            server.assert(&sql, expected["rows"].clone());
        }
    }
    let recomputed: Vec<Value> =
        server.jobs("backfills").into_iter().map(|mut job| job["views"].take()).collect();
    assert_eq!(recomputed.iter().filter(|views| **views != json!([])).count(), backfills);
    // What is shown of each view defines it again.
    for view in server.rows("SHOW VIEWS") {
        let number: usize = view[0].as_str().unwrap()[1..].parse().unwrap();
        server.assert(view[2].as_str().unwrap(), expected[number]["rows"].clone());
    }
}

#[test]
fn a_change_that_would_lose_a_value_or_break_something_changes_nothing() {
    let server = Server::with(&[
        "CREATE STREAM e (ts TIMESTAMP, k TEXT, v DECIMAL(6, 2), n INT, twice INT AS (n * 2)) WITH (event_time = 'ts')",
        "CREATE VIEW sizes AS SELECT length(k) AS size FROM e WHERE k <> 'none'",
    ]);
    server.send("e", json!([{"ts": at(0), "k": "twelve", "v": "1.50"}]));
    let described = server.rows("DESCRIBE e");
    for (change, status, words) in [
        ("ALTER COLUMN v TYPE INT", 400, "1.50"),
        ("ALTER COLUMN v TYPE INT USING k::INT", 400, "twelve"),
        ("ALTER COLUMN k TYPE DATE", 400, "would break sizes"),
        ("ALTER COLUMN n SET NOT NULL", 400, "no value"),
        ("SET (unique_key = 'n')", 400, "no value"),
        ("DROP COLUMN k", 409, "would break sizes"),
        ("DROP COLUMN ts", 409, "event_time"),
        ("DROP COLUMN n", 400, "twice"),
        ("RENAME COLUMN k TO v", 400, "twice"),
        ("RENAME TO sizes", 409, "already exists"),
        ("SET (time_zone = 'Mars/Base')", 400, "mars"),
        ("SET (topic = 'other')", 400, "topic"),
        ("SET (retention = '6m')", 400, "90 days"),
    ] {
        server.sql(&format!("ALTER STREAM e {change}")).assert_refused(status, &[words]);
    }
    assert_eq!(server.rows("DESCRIBE e"), described);
    server.define(&["ALTER STREAM e ALTER COLUMN v TYPE INT USING v * 100"]);
    server.assert("SELECT k, v FROM e", json!([["twelve", 150]]));
}

#[test]
fn a_key_and_an_event_time_apply_to_stored_events_and_a_zone_only_to_later_ones() {
    let mut server = Server::with(&[
        "CREATE STREAM e (id INT, ts TIMESTAMP)",
        "CREATE MATERIALIZED VIEW n AS SELECT count(*) AS n FROM e",
    ]);
    let event = |id| json!({"id": id, "ts": "2025-06-01 00:00", "seen": "2025-06-01 00:00"});
    server.send("e", json!([event(1), event(1)]));
    server.incremental_run();
    server.define(&[
        "ALTER STREAM e ADD COLUMN seen TIMESTAMP",
        "ALTER STREAM e SET (time_zone = 'Asia/Tokyo')",
    ]);
    server.send("e", json!([event(2)]));
    server.define(&["ALTER STREAM e SET (unique_key = 'id', event_time = 'ts')"]);
    server.assert_in_every_layer("SELECT * FROM n", json!([[2]]));
    server.assert("SELECT id, seen FROM e WHERE ts < '2025-06-02'", json!([[1, at(0)], [2, at(-540)]]));
    server.define(&["ALTER STREAM e RESET (unique_key)"]);
    server.assert("SELECT * FROM n", json!([[3]]));
}

#[test]
fn types_change_while_events_arrive_and_every_read_is_exact() {
    let mut server = Server::with(&[
        "CREATE STREAM e (v TEXT)",
        "CREATE MATERIALIZED VIEW t AS SELECT count(v) AS n, sum(v::INT) AS total FROM e",
    ]);
    let sent = AtomicI64::new(0);
    let send = || {
        server.send("e", json!([{"v": "7"}]));
        sent.fetch_add(1, Ordering::SeqCst);
    };
    let read = || {
        let exact = "SELECT n = (SELECT count(*) FROM e) AND coalesce(total, 0) = 7 * n FROM t";
        server.assert(exact, json!([[true]]));
    };
    repeating(&[&send, &read], || {
        for kind in ["INT", "DECIMAL(4, 0)", "TEXT", "BIGINT"] {
            server.define(&[&format!("ALTER STREAM e ALTER COLUMN v TYPE {kind}")]);
        }
    });
    let sent = sent.into_inner();
    server.assert_in_every_layer("SELECT * FROM t", json!([[sent, 7 * sent]]));
}

#[test]
fn a_schema_file_does_what_is_safe_and_names_the_statement_for_the_rest() {
    let file = "CREATE STREAM e (k TEXT NOT NULL, v INT) WITH (retention = '90 days')";
    let server = Server::with(&[file]);
    let apply = |file: String| server.post("/v1/schema", json!({"sql": file}));
    for (from, to, statement) in [
        ("v INT", "v BIGINT", "alter stream e alter column v type bigint"),
        ("v INT", "w INT", "alter stream e rename column v to w"),
        (", v INT", "", "alter stream e drop column v"),
        ("90 days", "9 days", "alter stream e set (retention = '9 days')"),
        ("days'", "days', unique_key = 'k'", "alter stream e set (unique_key = 'k')"),
    ] {
        apply(file.replace(from, to)).assert_refused(409, &[statement]);
    }
    let safe = file
        .replace(" NOT NULL", "")
        .replace("'90 days'", "'2 years', null_values = 'NA,-', time_zone = 'UTC'");
    assert_eq!(apply(safe.clone()).ok()["changes"].as_array().unwrap().len(), 4);
    assert_eq!(apply(safe).ok()["changes"], json!([]));
}

#[test]
fn a_dropped_column_leaves_no_value_behind_and_a_computed_one_never_goes_stale() {
    let server = Server::with(&["CREATE STREAM e (a INT, twice BIGINT AS (a * 2))"]);
    server.send("e", json!([{"a": 1, "secret": "x", "other": 1}]));
    server.define(&[
        "ALTER STREAM e ADD COLUMN secret TEXT",
        "INSERT INTO e VALUES (2, DEFAULT)",
        "ALTER STREAM e DROP COLUMN secret",
    ]);
    server.assert("SELECT a, _extra::text FROM e", json!([[1, r#"{"other": 1}"#], [2, null]]));
    server
        .sql("ALTER STREAM e ALTER a TYPE BIGINT USING a * 100")
        .assert_refused(409, &["twice is computed from a"]);
}
