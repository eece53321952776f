//! Defining, ingesting, querying, following and running.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use dovetail::arrow::array::{ArrayRef, AsArray, Int32Array, RecordBatch, StringArray};
use dovetail::arrow::datatypes::Int64Type;
use dovetail::{ErrorKind, Limits, Update};
use futures::StreamExt;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{SCHEMA, Sale, assert_fails, builder, pairs, patiently, sell, shop};

#[tokio::test]
async fn a_value_comes_back_as_it_was_sent() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Order {
        at: DateTime<Utc>,
        id: i64,
        price: String,
        note: Option<String>,
    }
    let folder = tempfile::tempdir().unwrap();
    let dovetail = builder(&folder).open().await.unwrap();
    let stream = "CREATE STREAM orders (at TIMESTAMP, id BIGINT, price DECIMAL(20, 2), note TEXT)";
    dovetail.execute(stream).await.unwrap();
    let at = "2026-03-10T12:00:00.25Z".parse().unwrap();
    let orders = [Order { at, id: i64::MAX, price: "90071992547409.93".into(), note: None }];
    dovetail.ingest("orders").values(&orders).await.unwrap();

    let query =
        || dovetail.query("SELECT * FROM orders WHERE at > $1 AND id = $2").bind("2026-03-10").bind(i64::MAX);
    assert_eq!(query().rows::<Order>().await.unwrap(), orders);
    assert_fails(query().rows::<(i64,)>().await, ErrorKind::Invalid, &["at, id, price", "(i64,)"]);
    let day = dovetail.query("SELECT (at + INTERVAL '4 hours')::DATE FROM orders").time_zone("Asia/Tokyo");
    assert_eq!(day.rows::<(String,)>().await.unwrap(), [("2026-03-11".to_owned(),)]);
}

#[tokio::test]
async fn arrow_goes_in_and_comes_out_and_a_position_shows_a_write() {
    let folder = tempfile::tempdir().unwrap();
    let dovetail = shop(builder(&folder)).await;
    let units: ArrayRef = Arc::new(Int32Array::from(vec![2, 3]));
    let shops: ArrayRef = Arc::new(StringArray::from(vec!["Oslo", "Oslo"]));
    let batch = RecordBatch::try_from_iter([("units", units), ("shop", shops)]).unwrap();
    let receipt =
        dovetail.ingest("sales").without_waiting().batches(&[batch.clone(), batch.clone()]).await.unwrap();
    assert_eq!(receipt.accepted, 4);

    let answer = dovetail.query("SELECT units FROM totals").after(receipt.position).batches().await.unwrap();
    assert_eq!(answer.batches[0].column(0).as_primitive::<Int64Type>().values(), &[10]);
    assert_eq!(answer.views, ["totals"]);
    assert_eq!(dovetail.ingest("sales").batches(&[]).await.unwrap().accepted, 0);
    let mixed = [batch.project(&[0]).unwrap(), batch];
    assert_fails(dovetail.ingest("sales").batches(&mixed).await, ErrorKind::Invalid, &["different columns"]);
}

#[tokio::test]
async fn bad_repeated_and_oversized_events_add_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let dovetail = shop(builder(&folder).limits(Limits { request_bytes: 1000, ..Limits::default() })).await;
    let events = [json!({"shop": "Oslo", "units": 1}), json!({"shop": "Oslo", "units": "many"})];
    let error = dovetail.ingest("sales").values(&events).await.unwrap_err();
    assert_eq!((error.line, error.column.as_deref()), (Some(2), Some("units")));
    for _ in 0..2 {
        let receipt =
            dovetail.ingest("sales").skip_errors().idempotency_key("k").values(&events).await.unwrap();
        assert_eq!((receipt.accepted, receipt.rejected), (1, 1));
    }
    let many: Vec<_> = (0..100).map(|units| Sale { shop: "Oslo", units }).collect();
    assert_fails(dovetail.ingest("sales").values(&many).await, ErrorKind::TooLarge, &["max-request-size"]);
    assert_fails(dovetail.ingest("sails").values(&events).await, ErrorKind::NotFound, &["sails"]);
    assert_eq!(pairs(&dovetail, "totals").await, "Oslo=1");
}

#[tokio::test]
async fn only_execute_and_apply_change_anything() {
    let folder = tempfile::tempdir().unwrap();
    let dovetail = shop(builder(&folder)).await;
    sell(&dovetail, &[("Oslo", 1), ("Rome", 2)]).await;
    assert!(dovetail.apply(SCHEMA).await.unwrap().is_empty());
    let delete = "DELETE FROM sales WHERE shop = 'Oslo'";
    assert_fails(dovetail.query(delete).batches().await, ErrorKind::Invalid, &["execute"]);
    dovetail.execute(delete).await.unwrap();
    assert_eq!(pairs(&dovetail, "totals").await, "Rome=2");
}

#[tokio::test]
async fn a_feed_gives_its_rows_then_their_changes_and_ends_with_its_view() {
    #[derive(Debug, PartialEq, Deserialize)]
    struct Total {
        units: i64,
    }
    let folder = tempfile::tempdir().unwrap();
    let dovetail = shop(builder(&folder)).await;
    sell(&dovetail, &[("Oslo", 1), ("Rome", 2)]).await;
    let mut feed = dovetail.follow("totals").filter("shop", "Oslo").rows::<Total>().await.unwrap();
    let Some(Ok(Update::Snapshot { rows, .. })) = patiently(feed.next()).await else { panic!("no snapshot") };
    assert_eq!(rows, [Total { units: 1 }]);

    sell(&dovetail, &[("Oslo", 4), ("Rome", 8)]).await;
    let Some(Ok(Update::Change { removed, added, .. })) = patiently(feed.next()).await else {
        panic!("no change")
    };
    assert_eq!((removed, added), (vec![Total { units: 1 }], vec![Total { units: 5 }]));

    dovetail.execute("DROP MATERIALIZED VIEW totals").await.unwrap();
    assert_fails(patiently(feed.next()).await.unwrap(), ErrorKind::NotFound, &["totals"]);
    assert!(patiently(feed.next()).await.is_none());
    assert_fails(dovetail.follow("totals").rows::<Total>().await, ErrorKind::NotFound, &["totals"]);
}

#[tokio::test]
async fn a_run_lands_and_reports_its_views() {
    let folder = tempfile::tempdir().unwrap();
    let dovetail = shop(builder(&folder)).await;
    sell(&dovetail, &[("Oslo", 1), ("Rome", 2)]).await;
    let report = patiently(dovetail.batch_run().start().await.unwrap().wait()).await.unwrap();
    let [view] = &report.views[..] else { panic!("{report:?}") };
    assert_eq!((&*view.name, view.rows, view.drifted_rows), ("totals", 2, Some(0)));

    sell(&dovetail, &[("Oslo", 4)]).await;
    let running = dovetail.batch_run().incremental().view("totals").start().await.unwrap();
    patiently(running.wait()).await.unwrap();
    assert_eq!(pairs(&dovetail, "totals").await, "Oslo=5 Rome=2");
    assert_fails(dovetail.batch_run().view("none").start().await, ErrorKind::NotFound, &["none"]);
}
