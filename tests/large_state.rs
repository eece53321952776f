//! State of many blocks, pages and files, computed in little memory.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use crate::harness::{Launch, at};

const SCHEMA: [&str; 6] = [
    "CREATE STREAM orders (id BIGINT, ts TIMESTAMP, customer BIGINT, amount BIGINT, gone BOOLEAN)
     WITH (event_time = 'ts', primary_key = 'id', deleted_when = 'gone')",
    "CREATE STREAM clicks (ts TIMESTAMP, customer BIGINT, page TEXT) WITH (event_time = 'ts')",
    "CREATE MATERIALIZED VIEW spend AS
     SELECT customer, count(*) AS n, sum(amount) AS total, max(amount) AS top FROM orders GROUP BY 1",
    "CREATE MATERIALIZED VIEW pages AS SELECT page, count(DISTINCT customer) AS readers FROM clicks GROUP BY 1",
    "CREATE MATERIALIZED VIEW visits AS SELECT customer, min(ts) AS began, count(*) AS n
     FROM clicks GROUP BY customer, session(ts, INTERVAL '90 minutes')",
    "CREATE MATERIALIZED VIEW funnel AS SELECT c.customer % 50 AS cohort, count(*) AS n, sum(amount) AS total
     FROM clicks c LEFT JOIN orders o
     ON o.customer = c.customer AND o.ts BETWEEN c.ts AND c.ts + INTERVAL '2 hours' GROUP BY 1",
];

#[test]
fn views_stay_exact_when_runs_spill_and_stack_up() {
    let mut server = Launch::serve().flag("--memory-limit", "8MiB").start();
    server.define(&SCHEMA);
    let mut dice = StdRng::seed_from_u64(1);
    let mut send = |server: &crate::harness::Server, events: usize| {
        let mut below = |bound: i64| dice.random_range(0..bound);
        let order = |_| {
            json!({"id": below(30_000), "ts": at(below(3000)), "customer": below(12_000),
                   "amount": below(1000), "gone": below(10) == 0})
        };
        server.send("orders", (0..events).map(order).collect::<Value>());
        let click = |_| {
            let page = format!("/a/long/path/that/all/share/{}/and/more/{}", below(3), below(9000));
            json!({"ts": at(below(3000)), "customer": below(12_000), "page": page})
        };
        server.send("clicks", (0..events).map(click).collect::<Value>());
    };
    send(&server, 30_000);
    server.full_run();
    for events in [9000, 2000] {
        send(&server, events);
        server.incremental_run();
    }
    (0..10).for_each(|_| send(&server, 100));
    server.full_run();
    send(&server, 500);

    // The plain recomputation holds its joins in memory.
    server.restart_with("--memory-limit", "2GiB");
    let report = server.post("/v1/verify", json!({})).ok();
    for view in report["views"].as_array().unwrap() {
        assert!(view["differing_rows"] == 0 && view["rows"].as_u64() >= Some(50), "{view}");
    }
    for filter in ["customer = 11000", "customer BETWEEN 4000 AND 9000", "customer IN (5, 11999)"] {
        let plain = format!("SELECT count(*), sum(amount) FROM orders WHERE {filter}");
        let plain = server.post("/v1/sql", json!({"sql": plain, "routing": false})).rows();
        assert_eq!(
            server.rows(&format!("SELECT coalesce(sum(n), 0), sum(total) FROM spend WHERE {filter}")),
            plain
        );
    }
}
