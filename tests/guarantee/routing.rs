//! Routing as a seeded property: a generated query has the same columns and rows with routing as without.

use std::collections::BTreeMap;

use chrono::{DateTime, SecondsFormat};
use itertools::Itertools;
use serde_json::{Value, json};

use super::dice::Dice;
use super::seeds;
use crate::harness::{Server, difference};

const ROUNDS: usize = 4;
const QUERIES_A_ROUND: usize = 60;

const MINUTE: i64 = 60_000_000;
const HOUR: i64 = 60 * MINUTE;
const DAY: i64 = 24 * HOUR;
/// Saturday 22 March 2025. The next three weeks hold the end of a quarter, and Europe's change of clocks.
const START: i64 = 20_169 * DAY;

const COLUMNS: &str = "id BIGINT, ts TIMESTAMP, due TIMESTAMP, k TEXT, n INT, v BIGINT, price DECIMAL(12, 2), f DOUBLE, gone BOOLEAN";

/// Every view keeps these.
const CALLS: [&str; 14] = [
    "count(*)",
    "count(v)",
    "sum(v)",
    "sum(price * n)",
    "avg(price)",
    "avg(f)",
    "min(ts)",
    "max(k)",
    "count(DISTINCT v)",
    "median(v)",
    "var_pop(f)",
    "sum(v + 1) FILTER (WHERE n > 1)",
    "last_value(v ORDER BY ts)",
    "array_agg(id ORDER BY ts)",
];
const OTHER_CALLS: [&str; 5] =
    ["count(DISTINCT k)", "min(n)", "max(upper(k))", "sum(n)", "count(DISTINCT ts::DATE)"];

/// The name, the source with its filter, and the `GROUP BY`.
const VIEWS: [(&str, &str, &str); 13] = [
    ("hourly", "events", "date_trunc('hour', ts), k, n"),
    ("daily", "events", "k, CAST(ts AS DATE)"),
    ("weekly", "events", "date_trunc('week', ts)"),
    ("monthly", "events", "date_trunc('month', ts), n"),
    ("binned", "events", "date_bin(INTERVAL '15 minutes', ts), k"),
    ("shifted", "events", "n, date_bin(INTERVAL '1 hour', ts, TIMESTAMP '2001-01-01 00:30:00')"),
    ("seconds", "events", "floor(extract(epoch FROM ts) / 600) * 600"),
    ("positive", "events WHERE v > 0", "date_trunc('hour', ts), k"),
    ("chosen", "events WHERE k IN ('a', 'b') AND n >= 1", "k, n, date_trunc('day', ts)"),
    ("due_days", "events", "date_trunc('day', due), k"),
    ("cubed", "events", "CUBE (k, n)"),
    ("stock", "items", "k, n, date_trunc('hour', ts)"),
    ("versions", "history('items')", "k, date_trunc('day', ts)"),
];

const DIMENSIONS: [&str; 7] = ["k", "k", "n", "n", "upper(k)", "n % 2", "CASE WHEN k = 'a' THEN 1 END"];
const BUCKETS: [&str; 25] = [
    "date_trunc('minute', @)",
    "date_trunc('hour', @)",
    "date_trunc('day', @)",
    "date_trunc('week', @)",
    "date_trunc('month', @)",
    "date_trunc('quarter', @)",
    "CAST(@ AS DATE)",
    "date_bin(INTERVAL '30 minutes', @)",
    "date_bin(INTERVAL '50 minutes', @)",
    "date_bin(INTERVAL '7 days', @)",
    "date_bin(INTERVAL '2 months', @)",
    "date_bin(INTERVAL '3 hours', @, TIMESTAMP '2030-01-01 01:30:00')",
    "date_bin(INTERVAL '1 day', @, TIMESTAMP '2001-01-01 06:00:00')",
    "floor(extract(epoch FROM @) / 1200) * 1200",
    "floor(extract(epoch FROM @) / 7200) * 7200",
    "to_timestamp(floor(extract(epoch FROM @) / 86400) * 86400)",
    "extract(hour FROM @)",
    "extract(dow FROM @)",
    "extract(month FROM @)",
    "date_trunc('day', @ AT TIME ZONE 'Europe/Berlin')",
    "date_trunc('day', @ AT TIME ZONE 'Asia/Kolkata')",
    "date_trunc('month', @, 'America/New_York')",
    "date_bin(INTERVAL '25 hours', @ AT TIME ZONE 'Europe/Berlin')",
    "floor(date_part('epoch', @) / 3600) * 3600",
    "extract(hour FROM @ AT TIME ZONE 'Asia/Kathmandu')",
];
const FILTERS: [&str; 20] = [
    "k = 'a'",
    "k IN ('b', 'a')",
    "k IN ('a', 'ab', 'z', '', NULL)",
    "k IS NULL",
    "k LIKE 'a%'",
    "k = 'nobody'",
    "k = 'a' AND n > 1",
    "n >= 1",
    "n <> 2",
    "(n = 0 OR k = 'b')",
    "n + 1 > 2",
    "v > 0",
    "v > 0",
    "v > 3",
    "v >= 0",
    "due IS NULL",
    "due >= TIMESTAMP '2025-03-30 00:00:00'",
    "due > TIMESTAMP '2025-03-30 00:00:00'",
    "extract(hour FROM ts) BETWEEN 9 AND 17",
    "(ts < TIMESTAMP '2025-03-25 00:00:00' OR ts >= TIMESTAMP '2025-04-02 10:00:00')",
];

/// Mostly a boundary of some bucket, or a microsecond beside one.
fn time(dice: &mut Dice) -> String {
    let step = *dice.pick(&[DAY, DAY, HOUR, 30 * MINUTE, 5 * MINUTE, 1]);
    let micros = START + dice.number(0..21 * DAY / step) * step + dice.pick(&[-1, 0, 0, 1]);
    DateTime::from_timestamp_micros(micros).unwrap().to_rfc3339_opts(SecondsFormat::Micros, true)
}

fn event(dice: &mut Dice, id: i64) -> Value {
    json!({
        "id": id,
        "ts": time(dice),
        "due": dice.nullable(time),
        "k": dice.nullable(Dice::key),
        "n": dice.nullable(|dice| dice.number(0..4)),
        "v": dice.nullable(|dice| dice.number(-3..9)),
        "price": dice.nullable(Dice::price),
        "f": dice.nullable(|dice| dice.number(-40..40) as f64 / 8.0),
        "gone": dice.chance(0.2),
    })
}

fn view(name: &str, source: &str, keys: &str) -> String {
    let calls = CALLS.iter().enumerate().map(|(number, call)| format!("{call} AS call{number}")).join(", ");
    format!("CREATE MATERIALIZED VIEW {name} AS SELECT {calls} FROM {source} GROUP BY {keys}")
}

fn query(dice: &mut Dice) -> Value {
    let mut keys = Vec::new();
    if dice.chance(0.6) {
        keys.push(dice.pick(&BUCKETS).replace('@', if dice.chance(0.9) { "ts" } else { "due" }));
    }
    if dice.chance(0.5) {
        keys.push(dice.pick(&DIMENSIONS).to_string());
    }
    let mut filters =
        (0..*dice.pick(&[0, 0, 1, 1, 2])).map(|_| dice.pick(&FILTERS).to_string()).collect_vec();
    let mut params = Vec::new();
    let mut bounds = [time(dice), time(dice)];
    bounds.sort();
    for (bound, operators) in bounds.into_iter().zip([[">=", ">"], ["<", "<="]]) {
        let operator = dice.pick(&operators);
        match dice.index(6) {
            0 => filters.push(format!("ts {operator} TIMESTAMP '{bound}'")),
            1 => filters.push(format!("ts {operator} '{bound}'")),
            2 => {
                params.push(bound);
                filters.push(format!("ts {operator} ${}", params.len()));
            }
            _ => {}
        }
    }
    let call = |dice: &mut Dice| if dice.chance(0.9) { *dice.pick(&CALLS) } else { *dice.pick(&OTHER_CALLS) };
    let calls = (0..dice.number(1..4)).map(|_| call(dice).to_owned()).collect_vec();
    let mut source =
        dice.pick(&["events", "events", "events", "events", "items", "history('items')"]).to_string();
    if dice.chance(0.15) {
        source = format!("(SELECT price, f, n, k, v, id, due, ts FROM {source}) AS inner_rows");
    }
    let rows = match filters.is_empty() {
        true => source,
        false => format!("{source} WHERE {}", filters.join(" AND ")),
    };
    let named = |columns: &[String]| columns.iter().zip(0..).map(|(c, n)| format!("{c} AS c{n}")).join(", ");
    let (columns, by) = (named(&[&keys[..], &calls[..]].concat()), keys.join(", "));
    let sql = match dice.index(10) {
        _ if keys.is_empty() => format!("SELECT {columns} FROM {rows}"),
        0 => format!("SELECT DISTINCT {} FROM {rows}", named(&keys)),
        1 => format!("SELECT {columns} FROM {rows} GROUP BY ROLLUP ({by})"),
        2 => format!("SELECT {columns} FROM {rows} GROUP BY {by} HAVING count(*) > 1"),
        _ => format!("SELECT {columns} FROM {rows} GROUP BY {by}"),
    };
    let zone = dice.pick(&["UTC", "UTC", "UTC", "UTC", "Europe/Berlin", "Asia/Kolkata", "-03:00"]);
    json!({"sql": sql, "params": params, "time_zone": zone})
}

/// Returns the view that answered, if one did.
fn compare(server: &Server, mut request: Value, seed: u64) -> Option<String> {
    let routed = server.post("/v1/sql", request.clone());
    request["routing"] = false.into();
    let plain = server.post("/v1/sql", request.clone());
    let (answer, expected) = (routed.ok(), plain.ok());
    let what = format!("seed {seed}, from {}: {request}", answer["views"]);
    assert_eq!(expected["views"], json!([]), "{what}");
    assert_eq!(answer["columns"], expected["columns"], "{what}");
    if let Some(difference) = difference(&routed.rows(), &plain.rows()) {
        panic!("{what}\n{difference}");
    }
    answer["views"][0].as_str().map(String::from)
}

#[test]
fn routing_never_changes_the_answer_to_a_generated_query() {
    for seed in seeds(6..7) {
        let dice = &mut Dice::new(seed);
        let server = Server::with(&[
            &format!("CREATE STREAM events ({COLUMNS}) WITH (event_time = 'ts')"),
            &format!(
                "CREATE STREAM items ({COLUMNS}) WITH (event_time = 'ts', primary_key = 'id', deleted_when = 'gone')"
            ),
        ]);
        for (name, source, keys) in VIEWS {
            server.define(&[&view(name, source, keys)]);
        }
        let mut answered = BTreeMap::<String, usize>::new();
        // The first round has no events. Later ones find state in deltas, in batch views, and in both.
        for round in 0..ROUNDS {
            if round == 2 {
                server.full_run();
            }
            for send in (0..2).filter(|_| round > 0) {
                let first = (2 * round as i64 + send) * 100;
                server.send("events", (first..first + 100).map(|id| event(dice, id)).collect());
                server.send("items", (0..60).map(|id| event(dice, id * (send + 1) % 45)).collect());
            }
            for _ in 0..QUERIES_A_ROUND {
                if let Some(view) = compare(&server, query(dice), seed) {
                    *answered.entry(view).or_default() += 1;
                }
            }
        }
        let routed: usize = answered.values().sum();
        println!("seed {seed}: {routed} routed, to {answered:?}");
        assert!(3 * routed >= ROUNDS * QUERIES_A_ROUND, "seed {seed}: few were routed: {answered:?}");
        assert!(3 * answered.len() >= 2 * VIEWS.len(), "seed {seed}: few views were used: {answered:?}");
    }
}
