//! Views and queries that call functions written in Rust.

use std::sync::Arc;

use dovetail::arrow::array::{ArrayRef, AsArray};
use dovetail::arrow::datatypes::{DataType, Int64Type};
use dovetail::datafusion::common::Result;
use dovetail::function::{Accumulator, AggregateUDF, ScalarValue, Volatility, create_udaf, from_fn};
use dovetail::{Builder, Dovetail, ErrorKind};
use futures::executor::block_on;
use tempfile::TempDir;

use super::{assert_fails, builder, pairs, patiently, sell, shop};
use crate::harness::eventually;

const VIEWS: &str = "
    CREATE MATERIALIZED VIEW scaled AS SELECT shop, sum(scale_up(units)) AS n FROM sales GROUP BY shop;
    CREATE MATERIALIZED VIEW powers AS SELECT shop, power_sum(units) AS n FROM sales GROUP BY shop;";

/// The sum of each value to a power. Its state is that sum.
#[derive(Debug)]
struct PowerSum {
    power: u32,
    sum: i64,
}

impl PowerSum {
    fn function(power: u32) -> AggregateUDF {
        let start = Arc::new(move |_: datafusion::logical_expr::function::AccumulatorArgs| {
            Ok(Box::new(Self { power, sum: 0 }) as Box<dyn Accumulator>)
        });
        let number = || vec![DataType::Int64];
        create_udaf(
            "power_sum",
            number(),
            DataType::Int64.into(),
            Volatility::Immutable,
            start,
            number().into(),
        )
    }

    fn add(&mut self, values: &ArrayRef, power: u32) -> Result<()> {
        self.sum +=
            values.as_primitive::<Int64Type>().iter().flatten().map(|value| value.pow(power)).sum::<i64>();
        Ok(())
    }
}

impl Accumulator for PowerSum {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.add(&values[0], self.power)
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.add(&states[0], 1)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![self.sum.into()])
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        Ok(self.sum.into())
    }

    fn size(&self) -> usize {
        size_of::<Self>()
    }
}

/// `scale_up` multiplies by `n`, and `power_sum` raises to it.
fn with_functions(folder: &TempDir, n: u32, version: &str) -> Builder {
    builder(folder)
        .scalar_function(from_fn("scale_up", move |value: i64| value * i64::from(n)), version)
        .aggregate_function(PowerSum::function(n), version)
}

async fn both(dovetail: &Dovetail) -> [String; 2] {
    [pairs(dovetail, "scaled").await, pairs(dovetail, "powers").await]
}

/// A closed folder in which both views have a batch view, and an event after it.
async fn folder_with_state() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let dovetail = shop(with_functions(&folder, 2, "1")).await;
    dovetail.apply(VIEWS).await.unwrap();
    sell(&dovetail, &[("a", 1), ("b", 3)]).await;
    sell(&dovetail, &[("a", 2)]).await;
    assert_eq!(both(&dovetail).await, ["a=6 b=6", "a=5 b=9"]);

    let report = patiently(dovetail.batch_run().start().await.unwrap().wait()).await.unwrap();
    assert!(report.views.iter().all(|view| view.drifted_rows == Some(0)), "{report:?}");
    sell(&dovetail, &[("b", 1)]).await;
    assert_eq!(both(&dovetail).await, ["a=6 b=8", "a=5 b=10"]);
    dovetail.shutdown().await.unwrap();
    folder
}

#[tokio::test]
async fn state_is_kept_until_the_version_changes_and_is_then_rebuilt() {
    let folder = folder_with_state().await;
    // Only a function that breaks the rule can show that the batch views were kept.
    let unchanged = with_functions(&folder, 3, "1").open().await.unwrap();
    assert_eq!(both(&unchanged).await[0].split(' ').next(), Some("a=6"));
    unchanged.shutdown().await.unwrap();

    let changed = with_functions(&folder, 3, "2").open().await.unwrap();
    eventually("the views are rebuilt", || {
        match block_on(changed.query("SELECT * FROM scaled, powers").batches()) {
            Err(error) if error.kind == ErrorKind::Busy => false,
            answer => answer.map(|_| true).unwrap(),
        }
    });
    assert_eq!(both(&changed).await, ["a=9 b=12", "a=9 b=28"]);
    patiently(changed.batch_run().incremental().start().await.unwrap().wait()).await.unwrap();
    assert_eq!(both(&changed).await, ["a=9 b=12", "a=9 b=28"]);
}

#[tokio::test]
async fn without_its_function_a_view_fails_alone_and_can_be_dropped() {
    let folder = folder_with_state().await;
    let dovetail = builder(&folder).open().await.unwrap();
    sell(&dovetail, &[("a", 1)]).await;
    assert_eq!(pairs(&dovetail, "totals").await, "a=4 b=4");
    for (view, function) in [("scaled", "scale_up"), ("powers", "power_sum")] {
        let error = dovetail.query(&format!("SELECT * FROM {view}")).batches().await.unwrap_err();
        assert!([view, function].iter().all(|word| error.message.contains(word)), "{error}");
    }
    dovetail.execute("DROP MATERIALIZED VIEW scaled").await.unwrap();
    dovetail
        .execute("CREATE MATERIALIZED VIEW counts AS SELECT shop, count(*) FROM sales GROUP BY 1")
        .await
        .unwrap();
    assert_eq!(pairs(&dovetail, "counts").await, "a=3 b=2");
    dovetail.shutdown().await.unwrap();

    let mended = with_functions(&folder, 2, "1").open().await.unwrap();
    assert_eq!(pairs(&mended, "powers").await, "a=6 b=10");
    assert!(mended.query("SELECT * FROM scaled").batches().await.unwrap_err().message.contains("scaled"));
}

#[tokio::test]
async fn a_closure_gets_nulls_only_as_options_and_its_failure_is_the_query_s() {
    let folder = tempfile::tempdir().unwrap();
    let greet = from_fn("greet", |name: String, title: Option<String>| {
        format!("{} {name}", title.as_deref().unwrap_or("Hi"))
    });
    let dovetail = builder(&folder)
        .scalar_function(greet, "1")
        .scalar_function(from_fn("parsed", |text: String| text.parse::<i32>()), "1")
        .scalar_function(from_fn("share", |parts: i32| 100 / parts), "1")
        .open()
        .await
        .unwrap();
    let sql = "SELECT greet(name, title), parsed('7') FROM (VALUES ('Ada', 'Dr'), ('Bo', NULL), (NULL, 'Dr')) t (name, title)";
    let rows: Vec<(Option<String>, i32)> = dovetail.query(sql).rows().await.unwrap();
    assert_eq!(rows, [(Some("Dr Ada".into()), 7), (Some("Hi Bo".into()), 7), (None, 7)]);
    for (call, cause) in
        [("parsed('x')", "parsed() failed: invalid digit"), ("share(0)", "share() failed: it panicked")]
    {
        assert_fails(dovetail.query(&format!("SELECT {call}")).batches().await, ErrorKind::Invalid, &[cause]);
    }
}

#[tokio::test]
async fn a_name_is_registered_once() {
    let folder = tempfile::tempdir().unwrap();
    let twice = with_functions(&folder, 2, "1").aggregate_function(PowerSum::function(3), "2");
    assert_fails(twice.open().await, ErrorKind::Invalid, &["power_sum", "twice"]);
}
