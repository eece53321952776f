//! Sinks that keep a Postgres table, or hashes in Redis, equal to a view.

use std::collections::BTreeMap;

use redis::Commands;
use serde_json::{Value, json};

use super::await_error;
use crate::harness::{Deployment, Postgres, Server, eventually};

const HOSTILE: &str = "'); DROP TABLE totals; -- \"a:b%\" \\ é";

fn totals(sink: &str) -> Server {
    let server = Server::with(&[
        "CREATE STREAM e (k TEXT, ts TIMESTAMP, v DECIMAL(20, 2))",
        r#"CREATE MATERIALIZED VIEW t AS SELECT k, ts, sum(v) AS "the ""sum""" FROM e GROUP BY 1, 2"#,
        &format!("CREATE SINK mirror FROM t WITH ({sink})"),
    ]);
    server.send(
        "e",
        json!([
            event(json!(HOSTILE), "123456789012345678.91"),
            event(Value::Null, "1"),
            event(json!("a"), "2")
        ]),
    );
    server
}

fn event(k: Value, v: &str) -> Value {
    json!({"k": k, "ts": "2026-03-10T12:00:00.5Z", "v": v})
}

#[test]
#[ignore = "needs Postgres"]
fn a_table_ends_equal_to_its_view_through_kills_on_both_sides() {
    let postgres = Postgres::start();
    let mut server = totals(&format!(r#"postgres = '{}', table = 'public."My totals"'"#, postgres.url()));
    let await_equal = |server: &Server| {
        let select = |table| format!(r#"SELECT k, ts::text, "the ""sum"""::text FROM {table} ORDER BY 1"#);
        let rows = server.sql(&select("t")).ok()["rows"].take();
        let exists = || postgres.rows(r#"SELECT to_regclass('"My totals"') IS NULL"#) == json!([["f"]]);
        eventually("the table is equal", || exists() && postgres.rows(&select(r#""My totals""#)) == rows);
    };
    await_equal(&server);
    server.send("e", json!([event(Value::Null, "1"), event(json!(HOSTILE), "1")]));
    await_equal(&server);

    postgres.crash();
    server.send("e", json!([event(json!("b"), "3")]));
    await_error(&server, "sinks", "option postgres");
    server.define(&["DELETE FROM e WHERE k = 'a'"]);
    server.restart();
    postgres.resume();
    await_equal(&server);
    postgres.run(r#"DROP TABLE "My totals""#);
    await_equal(&server);
}

#[test]
#[ignore = "needs Redis"]
fn hashes_end_equal_to_their_view_through_kills_on_both_sides() {
    let deployment = Deployment::new().with_private("redis");
    let url = deployment.variable("DOVETAIL_REDIS");
    let redis = || redis::Client::open(url).unwrap().get_connection().unwrap();
    let await_sums = |sums: Value| {
        eventually(&format!("Redis has {sums}"), || {
            let mut redis = redis();
            let names: Vec<String> = redis.keys("t:*:2026-03-10T12%3A00%3A00.500Z").unwrap();
            let sum = |name: &String| {
                (name.split(':').nth(1).unwrap().to_owned(), redis.hget(name, "the \"sum\"").unwrap())
            };
            json!(names.iter().map(sum).collect::<BTreeMap<_, Option<String>>>()) == sums
        });
    };
    let mut server = totals(&format!("redis = '{url}', prefix = 't:'"));
    let hostile = HOSTILE.replace('%', "%25").replace(':', "%3A");
    await_sums(json!({&hostile: "123456789012345678.91", "%00": "1.00", "a": "2.00"}));

    redis().set::<_, _, ()>("t:someone else's", 1).unwrap();
    server.define(&["DELETE FROM e WHERE k <> 'a'"]);
    server.restart();
    server.send("e", json!([event(json!("a"), "3")]));
    await_sums(json!({"%00": "1.00", "a": "5.00"}));
    assert_eq!(redis().get("t:someone else's"), Ok(1));

    deployment.control("stop", "redis");
    await_error(&server, "sinks", "Redis");
    deployment.control("start", "redis");
    await_sums(json!({"%00": "1.00", "a": "5.00"}));
    redis::cmd("FLUSHALL").exec(&mut redis()).unwrap();
    await_sums(json!({"%00": "1.00", "a": "5.00"}));
}
