//! SQL at the edges of what a view can keep, checked against plain recomputation by `verify`.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use crate::harness::{Server, at};

const STREAMS: [&str; 2] = [
    "CREATE STREAM e (ts TIMESTAMP, k TEXT, v BIGINT, f DOUBLE, b BOOLEAN) WITH (event_time = 'ts')",
    "CREATE STREAM o (id INT, ts TIMESTAMP, k TEXT, v BIGINT, f DOUBLE, b BOOLEAN, gone BOOLEAN)
     WITH (event_time = 'ts', primary_key = 'id', deleted_when = 'gone')",
];

const VIEWS: [&str; 20] = [
    "SELECT k, covar_pop(v, f) AS c, regr_count(f, v) AS n, bit_xor(v) AS x, bool_or(b) AS b FROM o GROUP BY k",
    "SELECT nth_value(v, 2 ORDER BY ts) AS second, any_value(k) AS k, sum(DISTINCT v) AS s FROM o",
    "SELECT string_agg(DISTINCT k, ',' ORDER BY k DESC) AS keys, array_agg(DISTINCT v) AS vs FROM o",
    "SELECT k, avg(ts - TIMESTAMP '2025-01-01') AS age, sum(10 % nullif(v, 0)) FILTER (WHERE b) AS s FROM o GROUP BY k",
    "SELECT k, b, grouping(k, b) AS g, count(*) AS n, max(v) AS top FROM o GROUP BY CUBE (k, b)",
    "SELECT k, count(*) AS n FROM o GROUP BY GROUPING SETS ((k), (k), ())",
    "SELECT DISTINCT ON (k) k, v FROM e ORDER BY k, ts DESC",
    "SELECT k FROM e UNION SELECT k FROM o",
    "SELECT k, v FROM e INTERSECT SELECT k, v FROM o",
    "SELECT k, v FROM o EXCEPT SELECT k, v FROM e",
    "SELECT *, _ingested_at FROM e",
    "SELECT a.*, o._offset FROM e a JOIN o ON o.id = a.v",
    "SELECT k, sum(v) AS s FROM e GROUP BY k HAVING sum(v) > (SELECT avg(v) FROM o)",
    "SELECT o.k, count(e.v) AS n FROM e RIGHT JOIN o ON e.k = o.k GROUP BY 1",
    "SELECT count(*) AS n FROM e JOIN o ON e.k IS NOT DISTINCT FROM o.k",
    "SELECT count(*) AS n FROM e a JOIN e b ON a.k = b.k AND b.ts - a.ts BETWEEN INTERVAL '0 s' AND INTERVAL '1 hour'",
    "SELECT count(*) AS n FROM e a LEFT JOIN e b ON a.k = b.k AND b.ts BETWEEN a.ts - INTERVAL '1 month' AND a.ts",
    "SELECT count(*) AS n FROM e a JOIN e b ON a.k = b.k AND date_trunc('hour', a.ts) = date_trunc('hour', b.ts)",
    "SELECT make_array(k, k) AS pair, count(*) AS n FROM o GROUP BY 1",
    "SELECT 1 AS one",
];

#[test]
fn unusual_views_equal_their_plain_sql() {
    let server = Server::with(&STREAMS);
    for (number, query) in VIEWS.iter().enumerate() {
        server.define(&[&format!("CREATE MATERIALIZED VIEW v{number} AS {query}")]);
    }
    let mut dice = StdRng::seed_from_u64(5);
    let mut event = |_| {
        let mut below = |bound: i64| dice.random_range(0..bound);
        let mut event = json!({"id": below(8), "ts": at(10 * below(30)), "k": format!("k{}", below(3)),
                               "v": below(9) - 2, "f": below(5), "b": below(2) == 0, "gone": below(4) == 0});
        event[["k", "v", "f", "b", "other"][below(5) as usize]] = Value::Null;
        event
    };
    for incremental in [false, true, false] {
        for stream in ["e", "o"].repeat(4) {
            server.send(stream, (0..3).map(&mut event).collect());
        }
        for view in server.post("/v1/verify", json!({})).ok()["views"].as_array().unwrap() {
            assert!(view["differing_rows"] == 0 && view["error"].is_null(), "{view}");
        }
        server.run(json!({"incremental": incremental}));
    }
}

#[test]
fn a_wildcard_leaves_out_a_hidden_column_that_the_query_names() {
    let server = Server::with(&STREAMS);
    let columns = |sql: &str| server.sql(sql).ok()["columns"].as_array().unwrap().len();
    assert_eq!(columns("SELECT *, _ingested_at FROM e"), 6);
    assert_eq!(columns("SELECT * FROM history('o') WHERE _load_id IS NULL"), 7);
    assert_eq!(columns("SELECT * FROM system.rejects ORDER BY _ingested_at"), 7);
    assert_eq!(columns("SELECT e.*, o.* FROM e JOIN o ON o.id = e.v WHERE e._offset > 0"), 12);
    assert_eq!(columns("SELECT * FROM e JOIN o ON o.id = e.v WHERE e._offset > 0"), 12);
}

#[test]
fn an_aggregate_that_could_not_be_served_is_refused_at_once() {
    let server = Server::with(&STREAMS);
    for (aggregate, reason) in [("count(DISTINCT k, v)", "multiple"), ("max(struct(v, k))", "first_value")] {
        server
            .sql(&format!("CREATE MATERIALIZED VIEW bad AS SELECT {aggregate} FROM e"))
            .assert_refused(400, &[reason]);
    }
}

#[test]
fn date_bin_takes_every_year_that_an_event_can_have() {
    let bins = "SELECT date_bin(INTERVAL '15 minutes', ts) AS opens,
        date_bin(INTERVAL '3 months', ts, TIMESTAMP '2001-01-20') AS season, count(*) AS n FROM e GROUP BY 1, 2";
    let server = Server::with(&STREAMS);
    server.send("e", json!([{"ts": "1500-01-10T12:20:00Z"}, {"ts": "9999-12-31T23:59:59Z"}]));
    let expected = json!([
        ["1500-01-10T12:15:00Z", "1499-10-20T00:00:00Z", 1],
        ["9999-12-31T23:45:00Z", "9999-10-20T00:00:00Z", 1]
    ]);
    server.assert(bins, expected.clone());
    server.define(&[&format!("CREATE MATERIALIZED VIEW bins AS {bins}")]);
    server.assert("SELECT * FROM bins", expected);
}

#[test]
fn the_two_zeros_are_one_distinct_value() {
    let totals = "SELECT count(DISTINCT f) AS n, avg(DISTINCT f) AS mean, count(DISTINCT k) AS keys,
        cardinality(array_agg(DISTINCT f)) AS listed FROM e";
    let server = Server::with(&STREAMS);
    server.send("e", [-0.0, 0.0, 3.0].map(|f| json!({"ts": at(0), "k": "a", "f": f})).into());
    server.assert(totals, json!([[2, 1.5, 1, 2]]));
    server.define(&[&format!("CREATE MATERIALIZED VIEW totals AS {totals}")]);
    server.assert("SELECT * FROM totals", json!([[2, 1.5, 1, 2]]));
}

#[test]
fn a_filter_meets_only_the_versions_that_count() {
    let server = Server::with(&STREAMS);
    server.define(&["CREATE MATERIALIZED VIEW by_v AS SELECT v, count(*) AS n FROM o GROUP BY v"]);
    let version = |id, v, gone| json!({"id": id, "ts": at(0), "v": v, "gone": gone});
    server.send("o", json!([version(1, 0, false), version(2, 5, false), version(3, 1, false)]));
    server.full_run();
    server.send("o", json!([version(1, 2, false), version(2, 20, false), version(3, 0, true)]));
    server.assert("SELECT v FROM by_v WHERE 10 / v > 1", json!([[2]]));
    server.assert("SELECT id FROM o WHERE 10 / v > 1", json!([[1]]));
    server.assert("SELECT count(*) FROM o WHERE id < 9 AND 10 / coalesce(v, 0) > 1", json!([[1]]));
    server.assert("SELECT b.v FROM o a JOIN o b ON a.id = b.id AND 10 / b.v > 1", json!([[2]]));
}
