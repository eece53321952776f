//! Does an update cost what it touches? Times the same new events on a short and on a long history.
//!
//! ```text
//! cargo bench --bench history                 every workload
//! cargo bench --bench history -- order        those whose name holds a word
//! ```
//!
//! `BENCH_SHORT`, `BENCH_LONG` and `BENCH_NEW` set the numbers of events: 1,000,000, 10,000,000 and
//! 100,000 by default. Each history is loaded into a fresh server and given a full batch run. The new
//! events then go over HTTP as JSON, one request after another, each waiting until it is visible.
//!
//! Events are numbered: new ones from 0 up, and history from -1 down. An event follows from its number,
//! so a longer history reaches further into the past at the same rate, and the new events stay the same.
//! The one exception is the order that a correction names, which is drawn from the whole history.

#[allow(dead_code, unused_imports, reason = "the benchmark needs only part of the tests' harness")]
#[path = "../tests/harness/mod.rs"]
mod harness;

use std::collections::HashMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use harness::{NDJSON, Server};
use serde_json::{Value, json};
use twox_hash::XxHash3_64;

const REQUEST_EVENTS: i64 = 10_000;
const LOAD_EVENTS: i64 = 1_000_000;
/// Ten events a second, so that a million span 28 hours.
const STEP_MS: i64 = 100;
const PRESENT_MS: i64 = 1_750_000_000_000;
const MINUTE_MS: i64 = 60_000;
const LATE_PERCENT: i64 = 3;
/// A late event is up to a day late, which is within the default short history.
const MOST_LATE_MS: i64 = 24 * 60 * MINUTE_MS;

/// A number below `bound` that depends only on `number` and `salt`.
fn scatter(number: i64, salt: u64, bound: i64) -> i64 {
    (XxHash3_64::oneshot_with_seed(salt, &number.to_le_bytes()) % bound as u64) as i64
}

fn time(number: i64) -> i64 {
    let late = number >= 0 && scatter(number, 1, 100) < LATE_PERCENT;
    PRESENT_MS + number * STEP_MS - if late { scatter(number, 2, MOST_LATE_MS) } else { 0 }
}

/// One of 200,000 users, who return throughout history. About 500 are active in any ten minutes.
fn user(number: i64) -> i64 {
    let spell = time(number).div_euclid(10 * MINUTE_MS);
    scatter(spell * 500 + scatter(number, 3, 500), 4, 200_000)
}

trait Workload {
    fn name(&self) -> &'static str;
    /// The streams, then the view.
    fn schema(&self) -> &'static [&'static str];
    /// The stream and the JSON text of an event, given the size of the history.
    fn event(&self, number: i64, history: i64) -> (&'static str, String);
    /// A query for totals of the view, and its answer as worked out here from the events.
    fn totals(&self, numbers: Range<i64>) -> (&'static str, Value);
}

struct Sessions;

impl Workload for Sessions {
    fn name(&self) -> &'static str {
        "sessions"
    }

    fn schema(&self) -> &'static [&'static str] {
        &[
            "CREATE STREAM page_views (ts TIMESTAMP, user_id BIGINT, bytes BIGINT) WITH (event_time = 'ts')",
            "CREATE MATERIALIZED VIEW visits AS
             SELECT user_id, min(ts) AS started, max(ts) AS ended, count(*) AS pages, sum(bytes) AS bytes
             FROM page_views GROUP BY user_id, session(ts, INTERVAL '30 minutes')",
        ]
    }

    fn event(&self, number: i64, _: i64) -> (&'static str, String) {
        let (ts, user, bytes) = (time(number), user(number), scatter(number, 5, 50_000));
        ("page_views", format!(r#"{{"ts":{ts},"user_id":{user},"bytes":{bytes}}}"#))
    }

    fn totals(&self, numbers: Range<i64>) -> (&'static str, Value) {
        let mut events: Vec<_> = numbers.map(|number| (user(number), time(number))).collect();
        events.sort_unstable();
        let sessions = events.chunk_by(|a, b| a.0 == b.0 && b.1 - a.1 <= 30 * MINUTE_MS).count();
        ("SELECT count(*), sum(pages) FROM visits", json!([[sessions, events.len()]]))
    }
}

/// History is one version of each order. Every new event corrects an order, and one in ten cancels it.
struct Orders;

impl Orders {
    /// The number of the event that placed the order which this event is a version of.
    fn placed(number: i64, history: i64) -> i64 {
        if number < 0 { number } else { -1 - scatter(number, 6, history) }
    }

    /// Hashed, so that neighbours in time are not neighbours in key order.
    fn id(placed: i64) -> i64 {
        scatter(placed, 7, i64::MAX)
    }

    fn amount(number: i64) -> i64 {
        scatter(number, 8, 100_000)
    }

    fn cancelled(number: i64) -> bool {
        number >= 0 && scatter(number, 9, 10) == 0
    }
}

impl Workload for Orders {
    fn name(&self) -> &'static str {
        "order corrections"
    }

    fn schema(&self) -> &'static [&'static str] {
        &[
            "CREATE STREAM orders (id BIGINT, ts TIMESTAMP, product BIGINT, amount BIGINT, cancelled BOOLEAN)
             WITH (event_time = 'ts', primary_key = 'id', deleted_when = 'cancelled')",
            "CREATE MATERIALIZED VIEW sales AS
             SELECT product, count(*) AS orders, sum(amount) AS revenue, max(amount) AS largest
             FROM orders GROUP BY product",
        ]
    }

    fn event(&self, number: i64, history: i64) -> (&'static str, String) {
        let placed = Self::placed(number, history);
        let (id, ts, product) = (Self::id(placed), time(number), scatter(placed, 10, 1000));
        let (amount, cancelled) = (Self::amount(number), Self::cancelled(number));
        let event = format!(
            r#"{{"id":{id},"ts":{ts},"product":{product},"amount":{amount},"cancelled":{cancelled}}}"#
        );
        ("orders", event)
    }

    fn totals(&self, numbers: Range<i64>) -> (&'static str, Value) {
        let history = -numbers.start;
        let mut winners: Vec<i64> = (numbers.start..0).collect();
        for number in 0..numbers.end {
            let winner = &mut winners[(Self::placed(number, history) + history) as usize];
            if time(number) >= time(*winner) {
                *winner = number;
            }
        }
        let (mut orders, mut revenue, mut largest) = (0, 0, HashMap::new());
        for (placed, winner) in numbers.zip(winners).filter(|&(_, winner)| !Self::cancelled(winner)) {
            orders += 1;
            revenue += Self::amount(winner);
            let top = largest.entry(scatter(placed, 10, 1000)).or_insert(0);
            *top = Self::amount(winner).max(*top);
        }
        let totals = json!([[orders, revenue, largest.values().sum::<i64>()]]);
        ("SELECT sum(orders), sum(revenue), sum(largest) FROM sales", totals)
    }
}

/// One event in five is a purchase, and the rest are clicks.
struct WindowJoin;

impl WindowJoin {
    fn is_purchase(number: i64) -> bool {
        scatter(number, 11, 5) == 0
    }
}

impl Workload for WindowJoin {
    fn name(&self) -> &'static str {
        "window join"
    }

    fn schema(&self) -> &'static [&'static str] {
        &[
            "CREATE STREAM clicks (ts TIMESTAMP, user_id BIGINT, campaign BIGINT) WITH (event_time = 'ts')",
            "CREATE STREAM purchases (ts TIMESTAMP, user_id BIGINT, amount BIGINT) WITH (event_time = 'ts')",
            "CREATE MATERIALIZED VIEW attribution AS
             SELECT c.campaign, count(*) AS pairs, sum(p.amount) AS revenue FROM clicks c JOIN purchases p
             ON p.user_id = c.user_id AND p.ts BETWEEN c.ts AND c.ts + INTERVAL '10 minutes'
             GROUP BY c.campaign",
        ]
    }

    fn event(&self, number: i64, _: i64) -> (&'static str, String) {
        let (stream, field) =
            if Self::is_purchase(number) { ("purchases", "amount") } else { ("clicks", "campaign") };
        let (ts, user, value) = (time(number), user(number), scatter(number, 12, 500));
        (stream, format!(r#"{{"ts":{ts},"user_id":{user},"{field}":{value}}}"#))
    }

    fn totals(&self, numbers: Range<i64>) -> (&'static str, Value) {
        let (purchases, clicks): (Vec<_>, Vec<_>) = numbers.partition(|&number| Self::is_purchase(number));
        let mut clicks: Vec<_> = clicks.into_iter().map(|number| (user(number), time(number))).collect();
        clicks.sort_unstable();
        let matches = |number| {
            let (user, time) = (user(number), time(number));
            clicks.partition_point(|&click| click <= (user, time))
                - clicks.partition_point(|&click| click < (user, time - 10 * MINUTE_MS))
        };
        ("SELECT sum(pairs) FROM attribution", json!([[purchases.into_iter().map(matches).sum::<usize>()]]))
    }
}

/// The events as bodies of `size` events for one stream each, in the order in which they fill up.
fn bodies(
    workload: &dyn Workload,
    numbers: Range<i64>,
    history: i64,
    size: i64,
) -> Vec<(&'static str, String)> {
    let mut bodies: Vec<(&str, String)> = Vec::new();
    let mut open: HashMap<&str, (i64, String)> = HashMap::new();
    for number in numbers {
        let (stream, event) = workload.event(number, history);
        let (count, body) = open.entry(stream).or_default();
        body.push_str(&event);
        body.push('\n');
        *count += 1;
        if *count == size {
            bodies.push((stream, std::mem::take(body)));
            open.remove(stream);
        }
    }
    let mut rest: Vec<_> = open.into_iter().map(|(stream, (_, body))| (stream, body)).collect();
    rest.sort();
    bodies.extend(rest);
    bodies
}

fn measure(workload: &dyn Workload, history: i64, new: i64) -> Duration {
    eprintln!("{}: loading {history} events", workload.name());
    let (view, streams) = workload.schema().split_last().unwrap();
    let server = Server::with(streams);
    for start in (-history..0).step_by(LOAD_EVENTS as usize) {
        for (stream, body) in bodies(workload, start..(start + LOAD_EVENTS).min(0), history, LOAD_EVENTS) {
            server.load(stream, &[NDJSON], body);
        }
    }
    server.define(&[view]);
    server.full_run();

    let requests = bodies(workload, 0..new, history, REQUEST_EVENTS);
    let start = Instant::now();
    for (stream, body) in &requests {
        let reply = server.upload(&format!("{stream}/events?wait=visible"), &[NDJSON], body);
        assert_eq!(reply.status, 200, "{}", reply.text());
    }
    let elapsed = start.elapsed();

    let (sql, totals) = workload.totals(-history..new);
    server.assert(sql, totals);
    elapsed
}

fn setting(name: &str, default: i64) -> i64 {
    let Ok(text) = std::env::var(name) else { return default };
    text.parse()
        .ok()
        .filter(|&events| events > 0)
        .unwrap_or_else(|| panic!("{name} must be a positive number"))
}

fn main() {
    // `cargo test --all-targets` runs this too, but without the flag.
    if !std::env::args().any(|argument| argument == "--bench") {
        return;
    }
    let (short, long) = (setting("BENCH_SHORT", 1_000_000), setting("BENCH_LONG", 10_000_000));
    let new = setting("BENCH_NEW", 100_000);
    let words: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let workloads: [&dyn Workload; 3] = [&Sessions, &Orders, &WindowJoin];

    let mut table = format!("| {new} new events | on {short} | events/s | on {long} | events/s | ratio |\n");
    table.push_str("| --- | ---: | ---: | ---: | ---: | ---: |\n");
    for workload in workloads {
        let name = workload.name();
        if words.is_empty() || words.iter().any(|word| name.contains(word)) {
            let [short, long] = [short, long].map(|history| measure(workload, history, new).as_secs_f64());
            let cells = |seconds: f64| format!("{seconds:.3} s | {:.0}", new as f64 / seconds);
            table.push_str(&format!(
                "| {name} | {} | {} | {:.2} |\n",
                cells(short),
                cells(long),
                long / short
            ));
        }
    }
    print!("{table}");
}
