//! Worked cases of live views: errors as rows, indexes, as-of joins, feeds, and work within a small memory.

use serde_json::{Value, json};

use crate::harness::{Feed, Launch, Server, assert_rows, at, ndjson};

const EVENTS: &str = "CREATE STREAM e (ts TIMESTAMP, k TEXT, v BIGINT) WITH (event_time = 'ts')";
const PARTS: &str = "CREATE STREAM p (id INT, parts INT, x DOUBLE) WITH (primary_key = 'id')";

#[test]
fn an_error_lasts_as_long_as_its_row_through_runs_and_restarts() {
    let mut server = Server::with(&[
        PARTS,
        "CREATE MATERIALIZED VIEW shares AS SELECT sum(100 / parts) AS total FROM p",
        "CREATE MATERIALIZED VIEW pairs AS SELECT count(*) AS n FROM p a JOIN p b ON a.id <= b.id AND 4 / (a.parts + b.parts) >= 0",
    ]);
    let fails = |server: &Server| {
        for view in ["shares", "pairs"] {
            server.sql(&format!("SELECT * FROM {view}")).assert_refused(400, &[view, "division by zero"]);
            assert_eq!(server.status("views", view)["state"], "failed");
        }
    };
    server.send("p", json!([{"id": 1, "parts": 0}, {"id": 2, "parts": 50}, {"id": 3, "parts": 0}]));
    fails(&server);
    assert_eq!(server.post("/v1/batch-runs", json!({"wait": true})).ok()["state"], "failed");
    server.restart();
    server.send("p", json!([{"id": 1, "parts": 4}]));
    fails(&server);
    server.send("p", json!([{"id": 3, "parts": 10}]));
    server.assert("SELECT * FROM pairs", json!([[6]]));
    // The batch view alone still lacks those rows.
    let batch = json!({"sql": "SELECT * FROM shares", "layer": "batch"});
    server.post("/v1/sql", batch).assert_refused(400, &["division by zero"]);
    server.assert_in_every_layer("SELECT * FROM shares", json!([[37]]));
}

#[test]
fn a_retracted_float_leaves_no_trace_in_a_sum() {
    let mut server = Server::with(&[PARTS, "CREATE MATERIALIZED VIEW sums AS SELECT sum(x) AS total FROM p"]);
    server.send("p", json!([{"id": 1, "x": 1e300}, {"id": 2, "x": 0.25}, {"id": 3, "x": "NaN"}]));
    server.full_run();
    server.send("p", json!([{"id": 1, "x": 0.5}, {"id": 3}]));
    server.assert_in_every_layer("SELECT * FROM sums", json!([[0.75]]));
}

#[test]
fn an_index_is_read_where_it_narrows_the_search_and_leaves_dependants_alone() {
    let mut server = Server::with(&[
        EVENTS,
        "CREATE MATERIALIZED VIEW t AS SELECT ts, k, sum(v) AS total FROM e GROUP BY ts, k ORDER BY total DESC",
        "CREATE MATERIALIZED VIEW above AS SELECT max(total) AS best FROM t",
    ]);
    server.send("e", json!([{"ts": at(1), "k": "a", "v": 1}, {"ts": at(1), "k": "b", "v": 2}]));
    server.assert("CREATE INDEX by_k ON t (k)", json!([["create", "index", "by_k"]]));
    server.send("e", json!([{"ts": at(2), "k": "b", "v": 7}, {"ts": at(1), "k": "b", "v": 1}]));
    let uses_index = |server: &Server, filter: &str| {
        server.sql(&format!("EXPLAIN SELECT total FROM t WHERE {filter}")).text().contains("by_k")
    };
    assert!(uses_index(&server, "k = 'b'") && !uses_index(&server, &format!("ts = '{}' AND k > 'a'", at(1))));
    assert_eq!(server.rows("SELECT total FROM t WHERE k = 'b'"), [[7], [3]]);
    server.assert_in_every_layer("SELECT total FROM t WHERE k = 'b'", json!([[7], [3]]));

    server.sql("CREATE INDEX by_k ON above (best)").assert_refused(409, &["by_k"]);
    server.sql("CREATE INDEX other ON t (absent)").assert_refused(400, &["absent"]);
    server.sql("CREATE INDEX other ON e (k)").assert_refused(400, &["stream"]);
    let replace = "CREATE OR REPLACE MATERIALIZED VIEW t AS SELECT";
    server.sql(&format!("{replace} sum(v) AS total FROM e")).assert_refused(400, &["index", "by_k"]);
    server.define(&[&format!("{replace} ts, k, 2 * sum(v) AS total FROM e GROUP BY ts, k")]);
    server.assert("SELECT * FROM above", json!([[14]]));
    assert!(uses_index(&server, "k = 'b'"));
    server.define(&["DROP INDEX by_k", "DROP INDEX IF EXISTS by_k"]);
    assert!(!uses_index(&server, "k = 'b'"));
    server.assert("SELECT total FROM t WHERE k = 'b'", json!([[14], [6]]));
}

#[test]
fn an_as_of_join_says_what_form_it_needs() {
    let server = Server::with(&[EVENTS]);
    for join in [
        "ASOF JOIN e b ON a.k = b.k",
        "ASOF JOIN e b ON a.ts >= b.ts AND a.v < b.v",
        "ASOF JOIN e b ON a.ts >= b.ts OR a.k = b.k",
        "ASOF FULL JOIN e b ON a.ts >= b.ts",
    ] {
        server
            .sql(&format!("SELECT 1 FROM e a {join}"))
            .assert_refused(400, &["asof join", "a.ts >= b.since"]);
    }
    server.assert("SELECT count(global.k) AS asof FROM e global JOIN e b ON true", json!([[0]]));
}

#[test]
fn a_feed_tells_only_the_rows_that_an_operator_changes() {
    let server = Server::with(&[
        EVENTS,
        "CREATE MATERIALIZED VIEW best AS SELECT k, sum(v) AS total FROM e GROUP BY k ORDER BY total DESC LIMIT 2",
    ]);
    let send = |k: &str, v: i64| server.send("e", json!([{"ts": at(0), "k": k, "v": v}]));
    [("a", 9), ("b", 7), ("c", 4)].into_iter().for_each(|(k, v)| drop(send(k, v)));
    let mut feed = Feed::open(&server, "best");
    feed.advance();
    for (k, v, removed, added) in
        [("c", 4, json!(["b", 7]), json!(["c", 8])), ("a", -5, json!(["a", 9]), json!(["b", 7]))]
    {
        send("unseen", -1);
        send(k, v);
        let (_, change) = feed.advance();
        assert_eq!((&change["removed"], &change["added"]), (&json!([removed]), &json!([added])));
    }
    assert_rows(&feed.rows, &json!([["c", 8], ["b", 7]]), "the feed");
}

#[test]
fn one_event_restates_more_rows_than_memory_holds() {
    const FACTS: i64 = 60_000;
    let mut server = Launch::serve().flag("--memory-limit", "8MiB").start();
    server.define(&[
        EVENTS,
        "CREATE STREAM kinds (k TEXT, kind TEXT) WITH (primary_key = 'k')",
        "CREATE MATERIALIZED VIEW labelled AS SELECT kind, v FROM e JOIN kinds USING (k)",
        "CREATE MATERIALIZED VIEW tops AS SELECT kind, count(DISTINCT v) AS n, max(v) AS top FROM labelled GROUP BY kind",
    ]);
    let facts: Vec<Value> = (0..FACTS).map(|v| json!({"ts": at(0), "k": "hot", "v": v})).collect();
    server.load("e", &[], ndjson(&facts));
    for kind in ["old", "new"] {
        server.send("kinds", json!([{"k": "hot", "kind": kind}]));
        server.assert(
            "SELECT kind, count(*), sum(v) FROM labelled GROUP BY 1",
            json!([[kind, FACTS, FACTS * (FACTS - 1) / 2]]),
        );
    }
    server.assert_in_every_layer("SELECT * FROM tops", json!([["new", FACTS, FACTS - 1]]));
}

#[test]
fn copies_of_a_row_are_weighed_and_never_repeated() {
    const COPIES: i64 = 100_000;
    let mut server = Server::with(&[
        EVENTS,
        "CREATE MATERIALIZED VIEW cubed AS SELECT count(*) AS n, sum(a.v) AS total, avg(b.v::DOUBLE) AS mean
         FROM e a JOIN e b USING (k) JOIN e c USING (k)",
    ]);
    server.send("e", vec![json!({"ts": at(0), "k": "hot", "v": 2}); COPIES as usize].into());
    for _ in 0..2 {
        server.assert("SELECT * FROM cubed", json!([[COPIES.pow(3), 2 * COPIES.pow(3), 2.0]]));
        server.full_run();
        server.restart();
    }
}

#[test]
fn a_filter_on_a_row_s_number_or_rank_is_kept_and_not_left_to_reads() {
    let server = Server::with(&["CREATE STREAM s (k TEXT, v BIGINT)"]);
    for (function, test) in
        [("row_number", "= 1"), ("rank", "<= 3"), ("dense_rank", "< 3"), ("row_number", "BETWEEN 2 AND 4")]
    {
        server.define(&[&format!(
            "CREATE OR REPLACE MATERIALIZED VIEW best AS
             SELECT k, v FROM (SELECT *, {function}() OVER (PARTITION BY k ORDER BY v) AS n FROM s) ranked WHERE n {test}"
        )]);
        let plan = server.sql("EXPLAIN VIEW best").text();
        assert!(plan.contains("for the first") && !plan.contains("WindowAggr"), "{test}: {plan}");
    }
}
