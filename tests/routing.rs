//! Which view answers a query on a stream. `guarantee::routing` tries many more queries for their answers.

use chrono::{TimeDelta, Utc};
use serde_json::{Value, json};

use crate::harness::{Launch, Server, at, difference};

const SALES: &str =
    "CREATE STREAM sales (ts TIMESTAMP, shop TEXT, item TEXT, units BIGINT) WITH (event_time = 'ts')";
const HOURLY: &str = "CREATE MATERIALIZED VIEW hourly AS SELECT date_trunc('hour', ts) AS hour, shop, item,
    count(*) AS n, avg(units) AS mean, count(DISTINCT units) AS sizes FROM sales GROUP BY 1, 2, 3";

/// A sale every 20 minutes for three days.
fn sales() -> Value {
    let sale = |n: i64| {
        let (shop, item) = (["north", "south"][n as usize % 2], format!("item {}", n % 5));
        json!({"ts": at(n * 20), "shop": shop, "item": item, "units": n % 7})
    };
    (0..216).map(sale).collect()
}

/// Checks which views answer, and that the answer is that of a scan of raw events.
#[track_caller]
fn assert_from(server: &Server, views: &[&str], sql: &str) {
    let (routed, plain) = (server.post("/v1/sql", json!({"sql": sql})), server.sql(sql));
    assert_eq!(routed.ok()["views"], json!(views), "{sql}");
    assert_eq!(routed.ok()["columns"], plain.ok()["columns"], "{sql}");
    assert_eq!(difference(&routed.rows(), &plain.rows()), None, "{sql}");
}

/// The views and the logical plan that `EXPLAIN` shows.
fn explain(server: &Server, sql: &str) -> [String; 2] {
    let rows = server.post("/v1/sql", json!({"sql": format!("EXPLAIN {sql}")})).rows();
    [0, 1].map(|row| rows[row][1].as_str().unwrap().to_owned())
}

#[test]
fn the_smallest_live_view_that_fits_answers() {
    let server = Server::with(&[
        SALES,
        HOURLY,
        "CREATE MATERIALIZED VIEW daily AS SELECT ts::DATE AS day, shop, count(*) AS n FROM sales GROUP BY 1, 2",
        "CREATE MATERIALIZED VIEW top AS SELECT item, sum(units) AS total FROM sales WHERE units > 2
         GROUP BY 1 HAVING count(*) > 1000 ORDER BY 2 LIMIT 1",
        "CREATE MATERIALIZED VIEW nightly WITH (mode = 'batch') AS SELECT count(*) AS n FROM sales",
        "CREATE MATERIALIZED VIEW broken AS SELECT count(*) AS n, sum(1 / units) AS inverse FROM sales",
        "CREATE VIEW northern AS SELECT ts AS sold, units AS size FROM sales WHERE shop = 'north'",
    ]);
    server.send("sales", sales());
    assert_eq!(server.status("views", "broken")["state"], "failed");
    for (views, sql) in [
        (&["daily"][..], "SELECT count(*) FROM sales"),
        (&["daily"], "SELECT DISTINCT shop FROM sales"),
        (&["daily"], "SELECT date_trunc('week', ts), count(DISTINCT shop), count(*) FROM sales s GROUP BY 1"),
        (&["daily"], "SELECT shop, grouping(shop), count(*) FROM sales GROUP BY ROLLUP (shop)"),
        (&["hourly"], "SELECT floor(extract(epoch FROM ts) / 7200) * 7200, count(*) FROM sales GROUP BY 1"),
        (
            &["hourly"],
            "SELECT date_trunc('day', ts AT TIME ZONE 'Europe/Berlin'), count(*) FROM sales GROUP BY 1",
        ),
        (&["hourly"], "SELECT sold::DATE, avg(size), count(DISTINCT size) FROM northern GROUP BY 1"),
        (&["top"], "SELECT sum(units) FROM sales WHERE item <> 'item 1' AND 2 < units"),
        (&["daily", "top"], "SELECT count(*), (SELECT sum(units) FROM sales WHERE units > 2) FROM sales"),
        (
            &["daily"],
            "SELECT count(*) FROM sales UNION ALL
             SELECT count(*) FROM sales GROUP BY item, session(ts, INTERVAL '2 hours')",
        ),
        (&[], "SELECT sum(units) FROM sales"),
        (&[], "SELECT sum(units) FROM sales WHERE units > 3"),
        (&[], "SELECT date_bin(INTERVAL '90 minutes', ts), count(*) FROM sales GROUP BY 1"),
        (&[], "SELECT date_trunc('day', ts AT TIME ZONE 'Asia/Kolkata'), count(*) FROM sales GROUP BY 1"),
        (&[], "SELECT count(*) FROM sales WHERE random() < 2"),
        (&[], "SELECT count(*) FROM (SELECT * FROM sales LIMIT 3)"),
    ] {
        assert_from(&server, views, sql);
    }
    let archived = server.post("/v1/sql", json!({"sql": "SELECT count(*) FROM sales", "layer": "batch"}));
    assert_eq!(archived.ok()["views"], json!([]));
}

#[test]
fn only_the_edges_of_a_time_range_come_from_raw_events() {
    let server = Server::with(&[
        SALES,
        HOURLY,
        "CREATE MATERIALIZED VIEW daily AS SELECT date_trunc('day', ts) AS day, count(*) AS n FROM sales GROUP BY 1",
    ]);
    let beside = |time: &str| json!({"ts": format!("2025-06-01T{time}Z"), "units": 100});
    server
        .send("sales", ["01:59:59.999999", "02:00:00.000001", "04:59:59.999999"].map(beside).to_vec().into());
    server.send("sales", sales());
    server.full_run();
    server.send("sales", sales());
    for (from, until, reads_events) in [
        (">= '2025-06-01T02:00:00Z'", "< '2025-06-01T05:00:00Z'", false),
        ("> '2025-06-01T01:59:59.999999Z'", "<= '2025-06-01T04:59:59.999999Z'", false),
        ("> '2025-06-01T02:00:00Z'", "< '2025-06-01T05:00:00Z'", true),
        (">= '2025-06-01T02:00:00Z'", "<= '2025-06-01T05:00:00Z'", true),
        (">= '2025-06-01T01:59:59.999999Z'", "< '2025-06-01T04:59:59.999999Z'", true),
    ] {
        let sql = format!("SELECT count(*), avg(units) FROM sales WHERE ts {from} AND ts {until}");
        assert_from(&server, &["hourly"], &sql);
        let [views, plan] = explain(&server, &sql);
        assert_eq!(views, "hourly");
        assert_eq!(plan.contains("TableScan: sales"), reads_events, "{plan}");
    }
    let within_an_hour = format!("SELECT count(*) FROM sales WHERE ts BETWEEN '{}' AND '{}'", at(10), at(50));
    assert_from(&server, &[], &within_an_hour);

    let ago = |hours| json!({"ts": (Utc::now() - TimeDelta::hours(hours)).to_rfc3339(), "units": hours});
    server.send("sales", [1, 3, 9].map(ago).to_vec().into());
    assert_from(&server, &["hourly"], "SELECT avg(units) FROM sales WHERE ts > now() - INTERVAL '6 hours'");
}

#[test]
fn a_view_with_wide_edges_loses_to_a_finer_one() {
    let by = |unit| {
        format!(
            "CREATE MATERIALIZED VIEW by_{unit} AS
             SELECT date_trunc('{unit}', ts) AS start, count(*) AS n FROM sales GROUP BY 1"
        )
    };
    let server = Server::with(&[SALES, &by("hour"), &by("day")]);
    server.send("sales", sales());
    server.send("sales", sales());
    server.full_run();
    assert_from(&server, &["by_day"], &format!("SELECT count(*) FROM sales WHERE ts >= '{}'", at(1430)));
    assert_from(&server, &["by_hour"], &format!("SELECT count(*) FROM sales WHERE ts >= '{}'", at(10)));
}

#[test]
fn times_beyond_the_reach_of_a_views_buckets_are_still_counted() {
    for keys in ["date_bin(INTERVAL '1 hour', ts), shop", "shop, floor(extract(epoch FROM ts) / 3600) * 3600"]
    {
        let view =
            format!("CREATE MATERIALIZED VIEW binned AS SELECT count(*) AS n FROM sales GROUP BY {keys}");
        let server = Server::with(&[SALES, &view]);
        let daily = "SELECT date_trunc('day', ts), count(*) FROM sales GROUP BY 1";
        server.send("sales", sales());
        assert!(!explain(&server, daily)[1].contains("TableScan: sales"));
        server.send("sales", json!([{"ts": "2250-01-01T23:59:59.999999Z"}, {"ts": "1789-07-14T09:00:00Z"}]));
        assert_from(&server, &["binned"], daily);
        assert_from(&server, &["binned"], &format!("SELECT count(*) FROM sales WHERE ts >= '{}'", at(60)));
    }
}

#[test]
fn groups_that_hold_no_rows_neither_show_nor_fail() {
    let server = Server::with(&[
        "CREATE STREAM stock (id BIGINT, size BIGINT) WITH (primary_key = 'id')",
        "CREATE MATERIALIZED VIEW total AS SELECT max(id) AS newest FROM stock",
        "CREATE MATERIALIZED VIEW sizes AS SELECT size, count(*) AS n FROM stock GROUP BY 1",
    ]);
    assert_from(&server, &["total"], "SELECT max(id) FROM stock");
    assert_from(&server, &["total"], "SELECT 'all', max(id) FROM stock GROUP BY 1");
    server.send("stock", json!([{"id": 1, "size": 0}, {"id": 2, "size": 5}]));
    server.full_run();
    server.send("stock", json!([{"id": 1, "size": 2}]));
    assert_from(&server, &["sizes"], "SELECT DISTINCT size FROM stock");
    for sql in [
        "SELECT min(size), count(*) FROM stock WHERE 10 / size > 2",
        "SELECT size, count(*) FROM stock GROUP BY 1 HAVING 10 / size > 2",
    ] {
        let answer = server.post("/v1/sql", json!({"sql": sql})).ok();
        assert_eq!([&answer["views"], &answer["rows"]], [&json!(["sizes"]), &json!([[2, 1]])], "{sql}");
    }
    assert_from(&server, &[], "SELECT count(*) FROM history('stock')");
}

#[test]
fn a_roll_up_spills_when_memory_is_short() {
    let server = Launch::serve().flag("--memory-limit", "32MiB").start();
    server.define(&[SALES, HOURLY]);
    let sale = |n: i64| json!({"ts": at(n % 2 * 60), "item": format!("item {}", n / 2), "units": n % 3});
    server.send("sales", (0..200_000).map(sale).collect());
    let sql =
        "SELECT count(*), sum(sizes) FROM (SELECT count(DISTINCT units) AS sizes FROM sales GROUP BY item)";
    let answer = server.post("/v1/sql", json!({"sql": sql})).ok();
    assert_eq!([&answer["views"], &answer["rows"]], [&json!(["hourly"]), &json!([[100_000, 200_000]])]);
    let plan = server.post("/v1/sql", json!({"sql": format!("EXPLAIN ANALYZE {sql}")})).text();
    assert!(plan.split("spill_count=").skip(1).any(|count| !count.starts_with('0')), "{plan}");
}

#[test]
fn a_raw_scan_skips_row_groups_outside_its_times() {
    let server = Server::with(&[SALES]);
    // Five events a second, all on one day, so in one file of two row groups.
    let lines = (0..300_000_i64).map(|n| format!("{}\n", 1_748_736_000_000 + n * 200));
    server.load("sales", &[("Content-Type", "text/csv")], format!("ts\n{}", lines.collect::<String>()));
    let sql = format!("SELECT count(*) FROM sales WHERE ts >= '{}'", at(990));
    server.assert(&sql, json!([[3000]]));
    let plan = server.sql(&format!("EXPLAIN ANALYZE {sql}")).text();
    let (_, after) = plan.split_once("selectivity=").unwrap();
    let percent: f64 = after.split('%').next().unwrap().parse().unwrap();
    assert!(percent > 5.0, "the filter saw the whole file: {plan}");
}
