//! SQL means what it means in Postgres: the same text goes to a real one, and to Dovetail over the same wire.
//!
//! The tests start Postgres themselves, from `pg_config --bindir` or Debian's folder for it.

mod generated;
mod grammar;
mod scripts;
mod streams;

use postgres::{Client, NoTls, SimpleQueryMessage};
use serde_json::{Value, json};

use crate::harness::{Launch, Postgres, Server};

/// Each value as its text. NULL is `None`.
type Rows = Vec<Vec<Option<String>>>;

const EVENTS: &str =
    "id INT, ts TIMESTAMPTZ NOT NULL, k TEXT, i INT, v BIGINT, amount DECIMAL(12, 2), rate DECIMAL(18, 6),
    x DOUBLE PRECISION, d DATE, ok BOOLEAN, j JSONB";
const PLACES: &str = "k TEXT, ts TIMESTAMPTZ NOT NULL, zone TEXT, w INT";

/// Halves, NULLs, NaN, large values, month ends, and times at which clocks change.
fn events() -> Value {
    json!([
        {"id": 1, "ts": "2026-03-08T06:59:59.5Z", "k": "a", "i": 7, "v": 5, "amount": "42.50", "rate": "0.19", "x": 2.5, "d": "2026-01-31", "ok": true,
            "j": {"a": {"b": 1}, "n": 2.5, "t": "x", "l": [1, 2, 3]}},
        {"id": 2, "ts": "2026-03-08T07:00:00Z", "k": "a", "i": -7, "v": 0, "amount": "-0.05", "rate": "0.000001", "x": -0.5, "d": "2024-02-29", "ok": false,
            "j": {"a": null, "n": -3, "l": []}},
        {"id": 3, "ts": "2026-03-10T15:00:00Z", "k": "b", "i": 0, "v": 4_000_000, "amount": "2.50", "rate": "1.5", "x": "NaN", "d": "2026-03-11", "ok": true,
            "j": [1, "two", null, {"a": 4}]},
        {"id": 4, "ts": "2026-03-29T01:30:00Z", "k": "B c", "i": 2_147_483_647, "v": 9_007_199_254_740_993_i64, "amount": "9999999999.99", "x": 1e15, "d": "1999-12-31"},
        {"id": 5, "ts": "2026-10-25T00:30:00Z", "i": 2, "v": -3, "amount": "0.00", "rate": "-2.5", "x": 0, "ok": false, "j": {"t": "é \"q\"", "a": {"b": [5]}}},
        {"id": 6, "ts": "2026-11-01T05:30:00.000001Z", "k": "", "v": 5, "rate": "999999.999999", "d": "2026-11-01", "j": {}},
        {"id": 7, "ts": "2026-12-31T23:59:59.999999Z", "k": "b", "i": 2, "amount": "19.99", "rate": "0.075", "x": 0.1, "d": "2026-12-31", "ok": true,
            "j": {"n": 10, "t": "12"}},
        {"id": 8, "ts": "1969-12-31T23:30:00Z", "k": "é_%", "i": 1, "v": 1, "amount": "1.15", "rate": "0", "x": "-Infinity", "d": "1970-01-01"},
    ])
}

fn places() -> Value {
    json!([
        {"k": "a", "ts": "2026-01-01T00:00:00Z", "zone": "America/New_York", "w": 5},
        {"k": "b", "ts": "2026-02-01T00:00:00Z", "zone": "Asia/Tokyo", "w": 2},
        {"k": "z", "ts": "2026-03-01T00:00:00Z", "zone": "Europe/Berlin"},
        {"k": "", "ts": "2026-04-01T00:00:00Z", "zone": "Asia/Kathmandu", "w": 0},
    ])
}

/// Both databases, with the same rows in the tables `s` and `p`.
struct Pair {
    server: Server,
    postgres: Postgres,
}

impl Pair {
    fn start() -> Self {
        let (server, postgres) =
            (Launch::serve().flag("--pg-listen", "127.0.0.1:0").start(), Postgres::start());
        let mut theirs = postgres.connect();
        for (table, columns, key, rows) in
            [("s", EVENTS, "", events()), ("p", PLACES, ", primary_key = 'k'", places())]
        {
            server.define(&[&format!("CREATE STREAM {table} ({columns}) WITH (event_time = 'ts'{key})")]);
            let fill = format!(
                "INSERT INTO {table} SELECT * FROM jsonb_populate_recordset(NULL::{table}, $rows${rows}$rows$)"
            );
            theirs.batch_execute(&format!("CREATE TABLE {table} ({columns}); {fill}")).unwrap();
            // Half of the rows are archived, and half are in the log.
            let (old, new) = rows.as_array().unwrap().split_at(rows.as_array().unwrap().len() / 2);
            server.send(table, old.into());
            server.full_run();
            server.send(table, new.into());
        }
        Self { server, postgres }
    }

    fn connect(&self) -> Client {
        Client::connect(&format!("host=127.0.0.1 port={} user=anyone", self.server.postgres_port()), NoTls)
            .unwrap()
    }
}

fn ask(client: &mut Client, sql: &str) -> Result<Rows, String> {
    let messages = client.simple_query(sql).map_err(|error| match error.as_db_error() {
        Some(refusal) => refusal.message().to_owned(),
        None => panic!("{sql}: {error}"),
    })?;
    let rows = messages.iter().filter_map(|message| match message {
        SimpleQueryMessage::Row(row) => {
            Some((0..row.len()).map(|column| row.get(column).map(plain_number)).collect())
        }
        _ => None,
    });
    Ok(rows.collect())
}

/// A column has one scale, where Postgres has one for each value. So trailing zeros are not compared.
fn plain_number(text: &str) -> String {
    let is_decimal =
        text.contains('.') && text.trim_start_matches('-').chars().all(|c| c.is_ascii_digit() || c == '.');
    if is_decimal { text.trim_end_matches('0').trim_end_matches('.') } else { text }.into()
}
