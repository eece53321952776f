//! What tenants cost: a read under a policy beside a key lookup, and a write under many open feeds.
//!
//! ```text
//! cargo bench --bench tenants
//! ```
//!
//! A view has a row for each tenant and day, and a policy on the tenant. `BENCH_FEEDS` tenants, 1,000 by default, each
//! have a feed open. Each write changes one row of one tenant, and is timed until that tenant's feed has it. If feeds
//! scanned, the figures would grow with the view.

#[allow(dead_code, unused_imports, reason = "the benchmark needs only part of the tests' harness")]
#[path = "../tests/harness/mod.rs"]
mod harness;
#[allow(dead_code, reason = "only its settings are needed")]
mod page_views;

use std::time::Instant;

use chrono::{TimeDelta, Utc};
use harness::{Client, Feed, Launch};
use serde_json::json;

const SECRET: &str = "the benchmark's secret, long enough";
const ROUNDS: usize = 2000;

fn median_ms(mut work: impl FnMut(usize)) -> f64 {
    let mut times: Vec<_> = (0..ROUNDS)
        .map(|round| {
            let start = Instant::now();
            work(round);
            start.elapsed()
        })
        .collect();
    times.sort();
    times[ROUNDS / 2].as_secs_f64() * 1e3
}

fn main() {
    let tenants = page_views::setting("BENCH_FEEDS", 1000) as usize;
    println!(
        "{:>9} {:>6} {:>10} {:>10} {:>12} {:>14}",
        "rows", "feeds", "lookup ms", "policy ms", "to feed ms", "CPU ms a write"
    );
    for (days, open) in [(10, 1), (10, tenants), (1000, tenants)] {
        let server = Launch::serve()
            .env("DOVETAIL_ADMIN_TOKEN", "admin")
            .env("DOVETAIL_JWT_SECRET", SECRET)
            .flag("--max-feeds", "100000")
            .start();
        let admin = server.with_token("admin");
        admin.define(&[
            "CREATE STREAM e (tenant TEXT, day INT, v BIGINT)",
            &format!("INSERT INTO e SELECT t::TEXT, d, 1 FROM generate_series(0, {tenants} - 1) t, generate_series(1, {days}) d"),
            "CREATE MATERIALIZED VIEW usage AS SELECT tenant, day, sum(v) FROM e GROUP BY 1, 2",
            "CREATE POLICY own ON usage USING (tenant = claim('tenant'))",
        ]);
        let client = |tenant: usize| {
            let claims = [("tenant".into(), tenant.to_string())].into();
            server
                .with_token(&dovetail::sign_token(SECRET, &claims, Utc::now() + TimeDelta::hours(1)).unwrap())
        };
        let clients: Vec<Client> = (0..tenants).map(client).collect();
        let lookup = median_ms(|round| {
            drop(admin.rows(&format!("SELECT * FROM usage WHERE tenant = '{}' AND day = 1", round % tenants)))
        });
        let policy =
            median_ms(|round| drop(clients[round % tenants].rows("SELECT * FROM usage WHERE day = 1")));
        let mut feeds: Vec<_> = clients[..open].iter().map(|client| Feed::open(client, "usage")).collect();
        feeds.iter_mut().for_each(|feed| drop(feed.advance()));
        let before = server.processor_time();
        let delivery = median_ms(|round| {
            admin.send("e", json!([{"tenant": (round % open).to_string(), "day": 1, "v": 1}]));
            feeds[round % open].advance();
        });
        let spent = (server.processor_time() - before).as_secs_f64() * 1e3 / ROUNDS as f64;
        println!(
            "{:>9} {open:>6} {lookup:>10.2} {policy:>10.2} {delivery:>12.2} {spent:>14.2}",
            days * tenants
        );
    }
}
