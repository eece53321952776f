//! Functions in SQL.

use serde_json::json;

use crate::harness::{Postgres, Server};

const GROSS: &str = "CREATE OR REPLACE FUNCTION gross(net DECIMAL(12, 2)) RETURNS DECIMAL(12, 2) RETURN round(net * rate(), 2)";

fn rate(rate: &str) -> String {
    format!("CREATE OR REPLACE FUNCTION rate() RETURNS NUMERIC RETURN {rate}")
}

#[test]
#[ignore = "needs Postgres"]
fn a_call_gives_what_it_gives_in_postgres() {
    let functions = [
        "CREATE FUNCTION third(x NUMERIC(4, 1)) RETURNS NUMERIC(4, 1) RETURN round(x / 3, 5)",
        "CREATE FUNCTION whole(NUMERIC, DOUBLE PRECISION) RETURNS INT AS $$ SELECT $1 * 2 $$ LANGUAGE SQL IMMUTABLE",
        "CREATE FUNCTION tier(n BIGINT, label VARCHAR(1)) RETURNS TEXT RETURN CASE WHEN n > 5 THEN label || '+' ELSE label END",
        "CREATE FUNCTION known(v BIGINT) RETURNS BIGINT STRICT RETURN coalesce(v, 0) + whole(v, 1)",
        "CREATE FUNCTION share(part INT, v INT) RETURNS INT RETURN CASE WHEN v <> 0 THEN part / v END",
    ];
    let (server, postgres) = (Server::with(&["CREATE STREAM e (v INT)"]), Postgres::start());
    postgres.run("CREATE TABLE e (v INT)");
    for statement in functions.into_iter().chain(["INSERT INTO e VALUES (0), (7), (NULL)"]) {
        server.define(&[statement]);
        postgres.run(statement);
    }
    for value in [
        "third(1.25)",
        "whole(v + 0.25, 1)",
        "tier(v, 'gold')",
        "known(v)",
        "share(14, v)",
        "public.known(count(*))",
        "tier(sum(v) OVER (), 'x')",
    ] {
        let sql = format!("SELECT ({value})::text FROM e GROUP BY v ORDER BY v");
        assert_eq!(server.sql(&sql).ok()["rows"], postgres.rows(&sql), "{sql}");
    }
    for sql in ["SELECT share(1.5, 1)", "SELECT share(1::bigint, 1)", "SELECT tier(1, 2)", "SELECT third()"] {
        assert!(postgres.connect().batch_execute(sql).is_err(), "{sql}");
        server.sql(sql).error(400);
    }
}

#[test]
fn views_follow_a_function_through_those_that_call_it() {
    let mut server = Server::with(&["CREATE STREAM e (v BIGINT)", &rate("1.19"), GROSS]);
    server.define(&[
        "CREATE VIEW each AS SELECT gross(v) AS g FROM e",
        "CREATE MATERIALIZED VIEW due AS SELECT sum(g) AS due FROM each",
    ]);
    server.send("e", json!([{"v": 100}]));
    server.assert("SELECT * FROM due", json!([["119.00"]]));
    assert_eq!(server.rows(&rate("1.07")).len(), 4);
    server.assert_in_every_layer("SELECT * FROM due", json!([["107.00"]]));

    server.sql("DROP FUNCTION rate()").assert_refused(409, &["first drop gross"]);
    server.sql(&rate("gross(1)")).assert_refused(400, &["calls itself"]);
    server.sql(&rate("random()")).assert_refused(400, &["would break due"]);
    server.sql(&rate("(SELECT 1)")).assert_refused(400, &["cannot have"]);
    server
        .sql("CREATE FUNCTION abs(x INT) RETURNS INT RETURN 1")
        .assert_refused(400, &["choose another name"]);

    let file = |value| json!({"sql": format!("{};\n{GROSS}", rate(value)).replace(" OR REPLACE", "")});
    assert_eq!(server.post("/v1/schema", file("1.07")).ok()["changes"], json!([]));
    server.post("/v1/schema", file("2")).ok();
    server.assert("SELECT * FROM due", json!([["200.00"]]));
    server.define(&["DROP VIEW each CASCADE", "DROP FUNCTION gross(NUMERIC)"]);
    server.assert("SHOW FUNCTIONS", json!([["rate", "", "NUMERIC", "2"]]));
}

#[test]
fn calls_that_double_at_each_level_are_refused_quickly() {
    let server = Server::with(&["CREATE FUNCTION f0(x INT) RETURNS INT RETURN x + x"]);
    let define = |level: u32| {
        format!("CREATE FUNCTION f{}(x INT) RETURNS INT RETURN f{level}(f{level}(x))", level + 1)
    };
    let refused = (0..8).map(|level| server.sql(&define(level))).find(|reply| reply.status != 200);
    refused.unwrap().assert_refused(413, &["nests too many"]);
}
