//! Queries that would work for hours, or take all memory.

use std::thread::available_parallelism;

use serde_json::json;

use super::{ENDLESS, assert_postgres_refuses, assert_too_large_on_both, begin_http, begin_postgres, shop};
use crate::harness::eventually;
use crate::monitoring::metric;
use crate::shop::sale;

/// The joins hold little, and give no row or only to an aggregate, so nothing but a time limit interrupts them.
const SLOW: [&str; 5] = [
    ENDLESS,
    "SELECT max(a.value + b.value) FROM range(3000000) a, range(3000000) b",
    "SELECT count(*) FROM range(1000000) a JOIN range(1000000) b ON a.value * b.value < 0",
    "SELECT count(*) FROM range(300000) a JOIN range(300000) b
        ON a.value % 1 = b.value % 1 AND a.value * b.value < 0",
    "WITH RECURSIVE n AS (SELECT 1 AS i UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n",
];

#[test]
fn a_slow_query_ends_at_the_timeout() {
    let mut server = shop(&[]);
    server.restart_with("--query-timeout", "1s");
    for sql in SLOW {
        assert_too_large_on_both(&server, sql, "--query-timeout");
    }
    eventually("their memory is free", || metric(&server, "dovetail_query_memory_bytes") == 0.0);
}

#[test]
fn slow_queries_stall_neither_ingest_nor_lookups_and_end_when_their_clients_leave() {
    let server = shop(&[("--query-timeout", "1h")]);
    let running = || metric(&server, "dovetail_limit_used{limit=\"queries\"}");
    for (sql, sent) in SLOW.into_iter().zip(1..) {
        // More of them than there are threads for queries.
        let clients = (0..available_parallelism().unwrap().get()).map(|_| begin_http(&server, sql));
        let clients: Vec<_> = clients.chain([begin_postgres(&server, sql)]).collect();
        eventually("they all run", || running() == clients.len() as f64);
        server.send("sales", json!([sale("nut", 1)]));
        assert_eq!(server.number("SELECT units FROM by_item WHERE item = 'nut'"), sent);
        assert_eq!(running(), clients.len() as f64);

        drop(clients);
        eventually("they end", || running() == 0.0 && metric(&server, "dovetail_query_memory_bytes") == 0.0);
    }
}

#[test]
fn a_query_ends_when_it_outgrows_memory_or_temporary_space() {
    let server = shop(&[("--memory-limit", "16MiB")]);
    for sql in [
        "SELECT count(*) FROM range(1000000000000) a JOIN range(1000000000000) b USING (value)",
        "SELECT cardinality(array_agg(value)) FROM range(1000000000000)",
        "WITH RECURSIVE t AS (SELECT 'x' AS s UNION ALL SELECT s || s FROM t) SELECT max(length(s)) FROM t",
    ] {
        assert_too_large_on_both(&server, sql, "--memory-limit");
    }
    let server = shop(&[("--memory-limit", "160MiB"), ("--max-spill-size", "1MiB")]);
    let sort = "SELECT value, repeat('x', 200 + value % 2) FROM range(1000000000000) ORDER BY -value % 1000";
    assert_too_large_on_both(&server, sort, "--max-spill-size");
}

#[test]
fn a_function_is_refused_a_huge_result() {
    let server = shop(&[("--max-result-size", "8MiB")]);
    for call in [
        "repeat('x', 2000000000)",
        "repeat('x', 1000000 + value) FROM range(10000)",
        "lpad('x', 2000000000)",
        "rpad('x', 1000000 + value, 'y') FROM range(10000)",
        "replace(repeat('x', 100000), 'x', repeat('y', 100000))",
        "array_repeat(1, 2000000000)",
        "list_resize([1], 100000000000, 0)",
        "range(100000000000)",
        "generate_series(100000000000, 1, -1)",
        "generate_series(TIMESTAMP '2000-01-01', TIMESTAMP '2030-01-01', INTERVAL '1 millisecond')",
    ] {
        assert_too_large_on_both(&server, &format!("SELECT {call}"), "a function may make");
    }
    let on_the_catalog = "SELECT version(), repeat('x', 2000000000)";
    assert_postgres_refuses(&server, on_the_catalog, "54000", "a function may make");
    let modest = "SELECT repeat('ab', 2), lpad('7', 3, '0'), replace('aXa', 'X', 'YY'), array_repeat(1, 2),
        range(5, 1, -2), repeat(NULL, 2),
        cardinality(range(DATE '2026-01-01', DATE '2027-01-01', INTERVAL '1 month'))";
    server.assert(modest, json!([["abab", "007", "aYYa", [1, 1], [5, 3], null, 12]]));
    // Copied for a whole batch of rows at once, this constant would take 8 GB.
    let wide = "SELECT repeat('x', 1000000), value FROM range(10000)";
    server.sql(wide).assert_refused(413, &["--max-result-size"]);
}

#[test]
fn a_view_is_held_to_the_limit_on_a_row_and_not_to_that_on_a_batch() {
    let server = shop(&[]);
    server.define(&[
        "CREATE MATERIALIZED VIEW long AS SELECT sum(octet_length(repeat(item, units))) FROM sales",
    ]);
    server.send("sales", json!(vec![sale("nut", 1_000_000); 100]));
    server.assert("SELECT * FROM long", json!([[300_000_000]]));

    server.send("sales", json!([sale("huge", 1 << 30)]));
    assert!(server.sql("SELECT * FROM long").text().contains("a function may make"));
    for (item, count) in [("nut", 100), ("huge", 1)] {
        server.assert(&format!("DELETE FROM sales WHERE item = '{item}'"), json!([[count]]));
    }
    server.assert("SELECT * FROM long", json!([[null]]));
}
