//! The small schema that most behaviour tests share.

use std::ops::Range;

use serde_json::{Value, json};

use crate::harness::{Server, at};

pub const SALES: &str =
    "CREATE STREAM sales (ts TIMESTAMP NOT NULL, item TEXT, units BIGINT) WITH (event_time = 'ts')";
pub const BY_ITEM: &str =
    "CREATE MATERIALIZED VIEW by_item AS SELECT item, sum(units) AS units FROM sales GROUP BY item";

/// A server with the stream `sales` and the view `by_item`.
pub fn open() -> Server {
    Server::with(&[SALES, BY_ITEM])
}

pub fn sale(item: &str, units: i64) -> Value {
    json!({"ts": at(0), "item": item, "units": units})
}

/// One sale of one unit for each number, each of a different item.
pub fn numbered(numbers: Range<i64>) -> Vec<Value> {
    numbers.map(|number| sale(&format!("item {number}"), 1)).collect()
}
