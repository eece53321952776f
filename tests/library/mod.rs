//! The library, as a program that embeds it would use it.

mod calls;
mod functions;
mod lifecycle;
mod mounted;

use dovetail::{Builder, Dovetail, Error, ErrorKind};
use serde::Serialize;
use tempfile::TempDir;

use crate::harness::PATIENCE;

const SCHEMA: &str = "
    CREATE STREAM sales (shop TEXT, units INT);
    CREATE MATERIALIZED VIEW totals AS SELECT shop, sum(units) AS units FROM sales GROUP BY shop;";

#[derive(Serialize)]
struct Sale {
    shop: &'static str,
    units: i32,
}

/// With a schedule that stays out of the way of a test's own runs.
fn builder(folder: &TempDir) -> Builder {
    Dovetail::builder(folder).batch_schedule("0 0 29 2 *", "UTC")
}

async fn shop(builder: Builder) -> Dovetail {
    let dovetail = builder.open().await.unwrap();
    dovetail.apply(SCHEMA).await.unwrap();
    dovetail
}

async fn sell(dovetail: &Dovetail, sales: &[(&'static str, i32)]) {
    let sales: Vec<_> = sales.iter().map(|&(shop, units)| Sale { shop, units }).collect();
    dovetail.ingest("sales").values(&sales).await.unwrap();
}

/// The rows of a view of a text and a number, as `a=1 b=2`.
async fn pairs(dovetail: &Dovetail, view: &str) -> String {
    let rows =
        dovetail.query(&format!("SELECT * FROM {view} ORDER BY 1")).rows::<(String, i64)>().await.unwrap();
    rows.iter().map(|(text, number)| format!("{text}={number}")).collect::<Vec<_>>().join(" ")
}

async fn patiently<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, work).await.expect("gave up waiting")
}

#[track_caller]
fn assert_fails<T>(outcome: Result<T, Error>, kind: ErrorKind, words: &[&str]) {
    let error = outcome.err().expect("the call succeeded");
    assert!(error.kind == kind && words.iter().all(|word| error.message.contains(word)), "{error:?}");
}
