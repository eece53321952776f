//! The streams that histories write to: their definitions, their events and what they read as.

use serde_json::{Value, json};

use super::dice::Dice;

pub struct Stream {
    pub name: &'static str,
    /// Names and SQL types.
    pub columns: &'static [(&'static str, &'static str)],
    pub options: &'static str,
    /// The rows that count, as plain SQL over the table `sent`.
    pub rows: &'static str,
    pub event: fn(&mut Dice) -> Value,
    /// Conditions for `DELETE`.
    pub erasures: &'static [&'static str],
}

impl Stream {
    pub fn definition(&self) -> String {
        let columns: Vec<_> = self.columns.iter().map(|(name, kind)| format!("{name} {kind}")).collect();
        format!("CREATE STREAM {} ({}) WITH ({})", self.name, columns.join(", "), self.options)
    }
}

/// Appended events with a column of each common type.
pub const CLICKS: Stream = Stream {
    name: "clicks",
    columns: &[
        ("ts", "TIMESTAMP"),
        ("k", "TEXT"),
        ("shop", "INT"),
        ("v", "BIGINT"),
        ("price", "DECIMAL(12, 2)"),
        ("score", "DOUBLE"),
        ("ok", "BOOLEAN"),
        ("tags", "TEXT"),
    ],
    options: "event_time = 'ts'",
    rows: "SELECT * FROM sent",
    event: |dice| {
        json!({
            "ts": dice.time(),
            "k": dice.nullable(Dice::key),
            "shop": dice.nullable(|dice| dice.number(-1..4)),
            "v": dice.nullable(|dice| dice.number(-9..16)),
            "price": dice.nullable(Dice::price),
            "score": dice.nullable(|dice| dice.number(-500..500) as f64 / 7.0),
            "ok": dice.nullable(|dice| dice.chance(0.85)),
            "tags": dice.nullable(|dice| *dice.pick(&["red", "red green", "blue red blue", "green"])),
        })
    },
    erasures: &["k = 'a'", "v > 9", "shop IS NULL OR NOT ok"],
};

/// Appended events that follow clicks, or do not.
pub const BUYS: Stream = Stream {
    name: "buys",
    columns: &[("ts", "TIMESTAMP"), ("k", "TEXT"), ("paid", "BIGINT")],
    options: "event_time = 'ts'",
    rows: "SELECT * FROM sent",
    event: |dice| {
        json!({
            "ts": dice.time(),
            "k": dice.nullable(Dice::key),
            "paid": dice.nullable(|dice| dice.number(0..40)),
        })
    },
    erasures: &["k = 'b'", "paid < 12"],
};

/// Rows with explicit versions, which arrive in any order and often tie.
pub const ORDERS: Stream = Stream {
    name: "orders",
    columns: &[
        ("id", "BIGINT"),
        ("rev", "INT"),
        ("ts", "TIMESTAMP"),
        ("sku", "TEXT"),
        ("quantity", "BIGINT"),
        ("price", "DECIMAL(12, 2)"),
        ("cancelled", "BOOLEAN"),
    ],
    options: "event_time = 'ts', primary_key = 'id', version = 'rev', deleted_when = 'cancelled'",
    rows:
        "SELECT * FROM (SELECT *, row_number() OVER (PARTITION BY id ORDER BY rev DESC, arrival DESC) AS place
           FROM sent) ranked WHERE place = 1 AND cancelled IS NOT TRUE",
    event: |dice| {
        json!({
            "id": dice.number(0..24),
            "rev": dice.rising(),
            "ts": dice.time(),
            "sku": dice.nullable(Dice::key),
            "quantity": dice.nullable(|dice| dice.number(-3..12)),
            "price": dice.nullable(Dice::price),
            "cancelled": dice.nullable(|dice| dice.chance(0.25)),
        })
    },
    erasures: &["id % 4 = 1", "quantity > 7", "cancelled"],
};

/// A dimension whose version is its event time.
pub const PRODUCTS: Stream = Stream {
    name: "products",
    columns: &[
        ("sku", "TEXT"),
        ("ts", "TIMESTAMP"),
        ("category", "TEXT"),
        ("maker", "INT"),
        ("retired", "BOOLEAN"),
    ],
    options: "event_time = 'ts', primary_key = 'sku', deleted_when = 'retired'",
    rows:
        "SELECT * FROM (SELECT *, row_number() OVER (PARTITION BY sku ORDER BY ts DESC, arrival DESC) AS place
           FROM sent) ranked WHERE place = 1 AND retired IS NOT TRUE",
    event: |dice| {
        json!({
            "sku": dice.key(),
            "ts": dice.time(),
            "category": dice.nullable(|dice| *dice.pick(&["tools", "toys", "food"])),
            "maker": dice.nullable(|dice| dice.number(0..4)),
            "retired": dice.chance(0.2),
        })
    },
    erasures: &["sku = 'ab'", "category = 'toys'"],
};

/// A dimension without an event time, so that the last arrival wins.
pub const MAKERS: Stream = Stream {
    name: "makers",
    columns: &[("maker", "INT"), ("country", "TEXT")],
    options: "primary_key = 'maker'",
    rows: "SELECT * FROM (SELECT *, row_number() OVER (PARTITION BY maker ORDER BY arrival DESC) AS place
           FROM sent) ranked WHERE place = 1",
    event: |dice| {
        json!({
            "maker": dice.number(0..3),
            "country": dice.nullable(|dice| *dice.pick(&["NO", "PE", "VN"])),
        })
    },
    erasures: &["country = 'PE'"],
};

/// Events that are delivered more than once, with a key of two columns.
pub const PAYMENTS: Stream = Stream {
    name: "payments",
    columns: &[("till", "TEXT"), ("serial", "INT"), ("ts", "TIMESTAMP"), ("k", "TEXT"), ("paid", "BIGINT")],
    options: "event_time = 'ts', unique_key = 'till, serial'",
    rows: "SELECT * FROM (SELECT *, row_number() OVER (PARTITION BY till, serial ORDER BY arrival) AS place
           FROM sent) ranked WHERE place = 1",
    event: |dice| {
        json!({
            "till": *dice.pick(&["north", "south", ""]),
            "serial": dice.rising() * 3 + dice.number(0..3),
            "ts": dice.time(),
            "k": dice.nullable(Dice::key),
            "paid": dice.nullable(|dice| dice.number(0..40)),
        })
    },
    erasures: &["paid > 25", "till = 'north'"],
};
