//! Key lookups and small aggregates skip much of the planner, and their plans are kept. They must answer as if they did not.

use serde_json::{Value, json};

use crate::harness::{Launch, Server, at};
use crate::shop::{BY_ITEM, SALES, numbered, sale};

const ORDERS: [&str; 6] = [
    "CREATE STREAM orders (id BIGINT, ts TIMESTAMP, shop INT, city TEXT, amount DOUBLE, gone BOOLEAN)
     WITH (event_time = 'ts', primary_key = 'id', deleted_when = 'gone')",
    "CREATE MATERIALIZED VIEW shops AS SELECT count(*) AS n, city, shop, max(amount) AS peak FROM orders GROUP BY 3, 2",
    "CREATE MATERIALIZED VIEW busy AS SELECT shop, count(*) AS n FROM orders GROUP BY 1 HAVING count(*) > 2",
    "CREATE MATERIALIZED VIEW total AS SELECT count(*) AS n, sum(amount) AS amount FROM orders",
    "CREATE MATERIALIZED VIEW cities AS SELECT city FROM orders",
    "CREATE MATERIALIZED VIEW visits AS SELECT shop, min(ts) AS began FROM orders
     GROUP BY shop, session(ts, INTERVAL '1 minute')",
];

fn order(id: i64, shop: i64, city: Option<&str>, gone: bool) -> Value {
    json!({"id": id, "ts": at(10 * id), "shop": shop, "city": city, "amount": id as f64 / 2.0, "gone": gone})
}

/// Each query's number of rows. A `UNION` with nothing takes it through every step of planning.
#[track_caller]
fn rows_either_way(server: &Server, layer: &str, queries: &[&str]) -> Vec<usize> {
    let compare = |sql: &&str| {
        let planned = format!("SELECT * FROM (({sql}) UNION ALL SELECT * FROM ({sql}) WHERE false)");
        let [short, long] = [*sql, &planned].map(|sql| {
            let params = if sql.contains("$1") { json!(["1"]) } else { json!([]) };
            let mut answer =
                server.post("/v1/sql", json!({"sql": sql, "params": params, "layer": layer})).ok();
            answer["rows"].as_array_mut().unwrap().sort_by_key(Value::to_string);
            ["columns", "rows", "views"].map(|field| answer[field].take())
        });
        assert_eq!(short, long, "{sql}");
        short[1].as_array().unwrap().len()
    };
    queries.iter().map(compare).collect()
}

#[test]
fn a_short_plan_gives_what_a_full_one_gives() {
    let queries = [
        "SELECT * FROM shops WHERE shop = 1 AND city = 'Oslo'",
        "SELECT peak AS a, s.n, peak AS b FROM shops s WHERE 'Oslo' = city AND shop = $1 LIMIT 5",
        "SELECT * FROM shops WHERE shop = 2 AND city = 'Rome'",
        "SELECT * FROM shops WHERE shop = 1 AND city = 'Osl'",
        "SELECT * FROM shops WHERE shop = 1 AND city = NULL",
        "SELECT * FROM shops WHERE shop = 4294967297 AND city = 'Oslo'",
        "SELECT * FROM shops WHERE shop = 1 AND shop = 2",
        "SELECT * FROM shops WHERE shop = 1 AND city = 'Oslo' AND n = 2",
        "SELECT * FROM shops WHERE shop = 1 AND city = 'Oslo' LIMIT 0",
        "SELECT * FROM busy WHERE shop = 2",
        "SELECT * FROM total",
        "SELECT * FROM cities WHERE city = 'Oslo'",
        "SELECT * FROM visits WHERE shop = 1",
        "SELECT city, sum(n), max(peak) FROM shops GROUP BY 1",
        "SELECT city, shop % 2, min(peak) FROM shops WHERE city <> 'Rome' GROUP BY 1, 2",
    ];
    let server = Server::with(&ORDERS);
    assert_eq!(rows_either_way(&server, "merged", &queries), [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0]);

    let (oslo, rome) = (Some("Oslo"), Some("Rome"));
    let first = [(1, 1, oslo), (2, 1, oslo), (3, 1, None), (4, 2, rome), (5, 3, rome)];
    server.send("orders", first.map(|(id, shop, city)| order(id, shop, city, false)).into());
    server.full_run();
    server.send("orders", json!([order(4, 2, rome, true), order(6, 1, oslo, false)]));
    assert_eq!(rows_either_way(&server, "batch", &queries), [1, 1, 1, 0, 0, 0, 0, 1, 0, 0, 1, 2, 3, 3, 1]);
    assert_eq!(rows_either_way(&server, "merged", &queries), [1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 1, 3, 4, 3, 1]);
}

#[test]
fn a_range_of_keys_has_its_ends_and_no_null() {
    let server = Server::with(&ORDERS);
    let orders =
        [(1, 1, None), (2, 1, Some("Oslo")), (3, 1, Some("Oslob")), (4, 1, Some("Rome")), (5, 2, None)];
    server.send("orders", orders.map(|(id, shop, city)| order(id, shop, city, false)).into());
    for (condition, expected) in [
        ("shop = 1 AND city <= 'Oslo'", json!([["Oslo"]])),
        ("shop = 1 AND city >= 'Oslob'", json!([["Oslob"], ["Rome"]])),
        ("shop = 1 AND city > 'Oslo' AND 'Rome' >= city", json!([["Oslob"], ["Rome"]])),
        ("shop = 1 AND city >= 'Oslo' AND city <= 'Oslo'", json!([["Oslo"]])),
        ("shop = 1 AND city >= 'Rome' AND city <= 'Oslo'", json!([])),
        ("shop >= 1 AND city >= 'Rome'", json!([["Rome"]])),
        ("shop >= 2", json!([[null]])),
    ] {
        server.assert(&format!("SELECT city FROM shops WHERE {condition} ORDER BY 1"), expected);
    }
}

#[test]
fn an_aggregate_on_a_view_gives_the_same_whether_or_not_its_groups_are_merged() {
    let view = "CREATE MATERIALIZED VIEW tally AS SELECT item, units % 2 AS odd, count(*) AS n, min(units) AS least,
        max(units) AS most, sum(units / 4.0::DOUBLE) AS quarters, count(DISTINCT units) AS kinds FROM sales GROUP BY 1, 2";
    let server = Server::with(&[SALES, view]);
    let sales =
        |units: [i64; 3]| json!([sale("nut", units[0]), sale("nut", units[1]), sale("bolt", units[2])]);
    server.send("sales", sales([1, 2, 5]));
    server.full_run();
    server.send("sales", sales([1, 8, 3]));
    for (sql, expected) in [
        ("sum(n), min(least), max(most), sum(quarters) FROM tally", json!([[6, 1, 8, 5.0]])),
        ("odd, sum(n) FROM tally WHERE item <> 'bolt' GROUP BY 1", json!([[0, 2], [1, 2]])),
        ("item FROM tally GROUP BY 1", json!([["bolt"], ["nut"]])),
        // Each of these would be wrong on groups in pieces.
        ("sum(n), count(*) FROM tally", json!([[6, 3]])),
        ("max(n) FROM tally", json!([[2]])),
        ("min(most) FROM tally", json!([[1]])),
        ("max(least) FROM tally", json!([[3]])),
        ("sum(kinds) FROM tally", json!([[5]])),
        ("sum(odd) FROM tally", json!([[2]])),
        ("sum(n * n) FROM tally", json!([[12]])),
        ("sum(n) FROM tally WHERE n = 2", json!([[6]])),
        ("sum(n) FROM tally WHERE most > 4", json!([[4]])),
        ("sum(n) FILTER (WHERE n > 1) FROM tally", json!([[6]])),
        ("n, sum(n) FROM tally GROUP BY 1", json!([[2, 6]])),
        ("sum(n) FROM (SELECT n FROM tally LIMIT 3)", json!([[6]])),
    ] {
        server.assert(&format!("SELECT {sql}"), expected);
    }
    let in_pieces = |sql: &str| server.sql(&format!("EXPLAIN SELECT {sql}")).text().contains("in pieces");
    assert!(in_pieces(
        "odd, sum(n), min(least), max(most), sum(quarters) FROM tally WHERE item > 'a' GROUP BY 1"
    ));
    assert!(!in_pieces("odd, max(n) FROM tally GROUP BY 1"));
}

#[test]
fn groups_that_outgrow_a_short_plan_are_still_counted() {
    let server = Launch::serve().flag("--memory-limit", "32MiB").start();
    server.define(&[SALES, BY_ITEM]);
    server.send("sales", numbered(0..60_000).into());
    // The keys alone take 18 MB, against 12 MiB for all queries.
    let groups = "SELECT rpad(item, 300) AS wide, sum(units) AS units FROM by_item GROUP BY 1";
    let sql = format!("SELECT count(wide), sum(units) FROM ({groups})");
    assert!(server.sql(&format!("EXPLAIN {sql}")).text().contains("PackedAggregateExec"));
    server.assert(&sql, json!([[60_000, 60_000]]));
}

#[test]
fn a_shape_that_is_asked_again_follows_its_constants_its_events_and_its_view() {
    let server = Server::with(&ORDERS);
    server.send("orders", (1..=6).map(|id| order(id, id % 3, Some("Oslo"), false)).collect());
    let lookup = |shop: &str| format!("SELECT peak FROM shops WHERE shop = {shop} AND city = 'Oslo'");
    for (shop, rows) in [
        ("1", json!([[2.0]])),
        ("2", json!([[2.5]])),
        ("'0'", json!([[3.0]])),
        ("1.0", json!([[2.0]])),
        ("1.5", json!([])),
        ("4294967297", json!([])),
        ("NULL", json!([])),
        ("peak", json!([])),
        ("n", json!([[2.5]])),
    ] {
        server.assert(&lookup(shop), rows);
    }
    server.sql(&lookup("'one'")).assert_refused(400, &["one"]);

    // A top-N remembers its threshold, which must not reach the next call.
    let best = |shop| {
        format!("SELECT shop, max(peak) FROM shops WHERE shop <> {shop} GROUP BY 1 ORDER BY 2 DESC LIMIT 1")
    };
    server.assert(&best(1), json!([[0, 3.0]]));
    server.assert(&best(0), json!([[2, 2.5]]));

    server.send("orders", json!([order(10, 1, Some("Oslo"), false)]));
    server.assert(&lookup("1"), json!([[5.0]]));
    server.full_run();
    server.assert(&lookup("1"), json!([[5.0]]));
    server.define(&["CREATE INDEX by_city ON shops (city)"]);
    server.assert(&lookup("1"), json!([[5.0]]));
    server.define(&[
        "CREATE OR REPLACE MATERIALIZED VIEW shops AS SELECT city, shop, min(amount) AS peak FROM orders GROUP BY 1, 2",
    ]);
    server.assert(&lookup("1"), json!([[0.5]]));
    server.define(&["DROP VIEW shops"]);
    server.sql(&lookup("1")).assert_refused(400, &["shops"]);
}

#[test]
fn a_kept_plan_holds_no_moment_and_no_time_zone() {
    let server = Server::with(&ORDERS);
    let clock = || server.rows("SELECT now()::TEXT, n FROM total");
    assert_ne!(clock(), clock());
    server.send("orders", json!([{"id": 1, "ts": "2026-03-31T20:00:00Z", "shop": 1}]));
    for (zone, day) in [("UTC", "2026-03-31"), ("Asia/Tokyo", "2026-04-01"), ("UTC", "2026-03-31")] {
        let request = json!({"sql": "SELECT began::DATE FROM visits WHERE shop = 1", "time_zone": zone});
        assert_eq!(server.post("/v1/sql", request).ok()["rows"], json!([[day]]));
    }
}

#[test]
fn a_lookup_of_a_known_shape_fails_while_its_view_does() {
    let server = Server::with(&[
        "CREATE STREAM parts (id INT, size INT) WITH (primary_key = 'id')",
        "CREATE MATERIALIZED VIEW fits AS SELECT id, sum(12 / size) AS n FROM parts GROUP BY 1",
        "INSERT INTO parts VALUES (1, 4)",
    ]);
    let lookup = "SELECT n FROM fits WHERE id = 1";
    server.assert(lookup, json!([[3]]));
    server.define(&["INSERT INTO parts VALUES (2, 0)"]);
    server.sql(lookup).assert_refused(400, &["division by zero"]);
    server.define(&["INSERT INTO parts VALUES (2, 1)"]);
    server.assert(lookup, json!([[3]]));
}
