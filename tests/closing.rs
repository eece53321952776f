//! Closing a period: frozen tables, queries that look back, and copies between streams.

use chrono::{TimeDelta, Utc};
use serde_json::{Value, json};

use crate::harness::{Deployment, Launch, NDJSON, Server, at};

fn start(launch: Launch) -> Server {
    let server = launch.start();
    server.define(&[
        "CREATE STREAM e (ts TIMESTAMP, k TEXT, v BIGINT, price DECIMAL(8, 2)) WITH (event_time = 'ts')",
        "CREATE MATERIALIZED VIEW usage AS SELECT k, sum(v) AS total FROM e GROUP BY k",
    ]);
    server.send("e", json!([{"ts": at(0), "k": "a", "v": 5, "price": "0.10"}]));
    server
}

fn a_table_stays(launch: Launch) {
    let mut server = start(launch);
    server.assert("CREATE TABLE june AS SELECT * FROM usage", json!([[1]]));
    server.define(&["CREATE MATERIALIZED VIEW owed AS SELECT k, u.total - june.total AS owed FROM usage u JOIN june USING (k)"]);
    server.send("e", json!([{"ts": at(0), "k": "a", "v": 2}]));
    server.define(&[
        "ALTER TABLE june RENAME TO closed",
        "CREATE TABLE IF NOT EXISTS closed AS SELECT 1 AS one",
    ]);
    server
        .assert_in_every_layer("SELECT closed.total, owed FROM closed JOIN owed USING (k)", json!([[5, 2]]));

    let position = server.rows("SHOW TABLES")[0][1].clone();
    assert_eq!(
        server.post("/v1/sql", json!({"sql": "SELECT total FROM usage", "as_of": position})).ok()["rows"],
        json!([[5]])
    );
    server.upload("closed/events", &[NDJSON], r#"{"k": "b"}"#).assert_refused(400, &["is a table"]);
    for (statement, status, words) in [
        ("INSERT INTO closed VALUES ('b', 1)", 400, "is a table"),
        ("ALTER STREAM closed ADD COLUMN x INT", 400, "is a table"),
        ("CREATE TABLE closed AS SELECT 1 AS one", 409, "already exists"),
        ("DROP TABLE closed", 409, "first drop owed"),
        ("DROP TABLE e", 400, "is a stream"),
    ] {
        server.sql(statement).assert_refused(status, &[words]);
    }
    server.assert("DELETE FROM closed WHERE k = 'a'", json!([[1]]));
    server.assert("SELECT * FROM owed", json!([]));
    server.define(&["DROP VIEW owed", "DROP TABLE closed"]);
    server.assert("SHOW TABLES", json!([]));
}

#[test]
fn a_table_stays_as_it_was_and_views_can_join_it() {
    a_table_stays(Launch::serve());
}

#[test]
#[ignore = "needs Kafka, Redis and MinIO"]
fn a_table_stays_on_the_shared_backends() {
    a_table_stays(Deployment::new().launch("batch,speed,serving"));
}

#[test]
fn a_table_answers_as_its_query_did_or_is_not_made() {
    let server = start(Launch::serve());
    let query = "SELECT k, sum(v) AS whole, avg(v) AS mean, sum(price * v) AS due, min(ts) AS first, NULL AS nothing,
        min(ts AT TIME ZONE 'Asia/Tokyo') AS clock, min(ts)::DATE AS day, bool_or(v > 1) AS any_large FROM e GROUP BY k";
    server.define(&[
        &format!("CREATE TABLE t AS {query}"),
        "CREATE TABLE empty AS SELECT k FROM e WHERE false",
    ]);
    let read = |from: &str| {
        let sql = format!("SELECT *, whole / 2, clock::TEXT FROM {from}");
        server.post("/v1/sql", json!({"sql": sql, "time_zone": "America/Lima"})).ok()["rows"].take()
    };
    server.define(&[&format!("CREATE VIEW live AS {query}")]);
    assert_eq!(read("t"), read("live"));
    server.assert("SELECT count(*) FROM empty", json!([[0]]));

    server.sql("CREATE TABLE bad AS SELECT ARRAY[v] AS list FROM e").assert_refused(400, &["list", "cast"]);
    server
        .sql("CREATE TABLE bad AS SELECT 1 / (v - 5) AS r FROM e")
        .assert_refused(400, &["division by zero"]);
    server.sql("CREATE TABLE bad AS SELECT k, k FROM e").assert_refused(400, &["twice"]);
    assert_eq!(server.rows("SHOW TABLES").len(), 2);
}

#[test]
fn a_query_looks_back_to_a_position_or_a_time_across_loads_runs_and_keys() {
    let server = start(Launch::serve());
    server.define(&["CREATE STREAM plans (k TEXT, plan TEXT) WITH (primary_key = 'k')"]);
    let sql = "SELECT plan, total FROM usage JOIN plans USING (k)";
    let mut points: Vec<(Value, Value)> = Vec::new();
    for (round, plan) in ["free", "gold", "free", "team"].into_iter().enumerate() {
        server.send("plans", json!([{"k": "a", "plan": plan}]));
        let event = json!({"ts": at(0), "k": "a", "v": 10});
        match round % 2 {
            0 => server.send("e", json!([event])),
            _ => server.load("e", &[NDJSON], event.to_string()),
        };
        let expected = json!([[plan, 15 + 10 * round]]);
        let time = server.rows("SELECT max(_ingested_at) FROM e")[0][0].clone();
        points.extend([server.sql(sql).ok()["position"].take(), time].map(|point| (point, expected.clone())));
        if round == 1 {
            server.full_run();
        }
    }
    for (point, expected) in points {
        let reply = server.post("/v1/sql", json!({"sql": sql, "as_of": point})).ok();
        assert_eq!(reply["rows"], expected, "as of {point}");
        let again = server.post("/v1/sql", json!({"sql": sql, "as_of": reply["position"]})).ok();
        assert_eq!(again["rows"], expected, "at the position for {point}");
    }

    let ask = |point: String| server.post("/v1/sql", json!({"sql": sql, "as_of": point}));
    ask((Utc::now() + TimeDelta::hours(1)).to_rfc3339()).assert_refused(400, &["future"]);
    ask("last week".into()).assert_refused(400, &["as_of is a position"]);
    server.define(&["ALTER STREAM e SET (retention = '1 day')"]);
    server.full_run();
    ask(at(0)).assert_refused(409, &["events of e", "expired"]);
}

#[test]
fn insert_copies_all_of_a_query_or_nothing() {
    let server = start(Launch::serve());
    server.define(&[
        "CREATE STREAM copy (who TEXT NOT NULL, twice INT AS (n * 2), n INT, at TIMESTAMP)",
        "CREATE MATERIALIZED VIEW total AS SELECT sum(twice) AS total FROM copy",
    ]);
    server.assert("INSERT INTO copy SELECT k, v, ts FROM e", json!([[1]]));
    server.assert("INSERT INTO copy (n, who) VALUES (1, 'b'), (NULL, 'c')", json!([[2]]));
    server.post("/v1/sql", json!({"sql": "INSERT INTO copy (SELECT $1)", "params": ["d"]})).ok();
    server.assert("INSERT INTO copy SELECT k FROM e WHERE false", json!([[0]]));
    for (statement, words) in [
        ("INSERT INTO copy VALUES ('x', 1), (NULL, 2)", "not null"),
        ("INSERT INTO copy (who, twice) VALUES ('x', 1)", "cannot fill twice"),
        ("INSERT INTO copy (who) SELECT k, v FROM e", "2 values"),
    ] {
        server.sql(statement).assert_refused(400, &[words]);
    }
    let rows =
        json!([["a", 10, 5, at(0)], ["b", 2, 1, null], ["c", null, null, null], ["d", null, null, null]]);
    server.assert("SELECT * FROM copy", rows);
    server.assert("SELECT * FROM total", json!([[12]]));
}
