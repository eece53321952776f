//! `DELETE FROM`: undoing bad data, and erasing personal data from the disk.

use std::sync::atomic::{AtomicI64, Ordering};

use serde_json::json;

use crate::harness::{Launch, NDJSON, Server, at, eventually, files_holding, ndjson, repeating};
use crate::shop::{self, BY_ITEM, SALES, sale};

#[test]
fn erased_events_end_up_in_no_file() {
    const NAME: &str = "Ottoline Quaxley";
    let mut server = Launch::serve().flag("--cleanup-grace", "0s").start();
    server.define(&[SALES, BY_ITEM]);
    let bad = json!({"ts": at(0), "item": NAME, "units": "some"});
    let events = ndjson(&[sale(NAME, 1), sale("nut", 1), bad]);
    let keyed = |key| [NDJSON, ("Idempotency-Key", key)];
    server.upload("sales/events?on_error=skip", &keyed("archived"), &events).ok();
    server.upload("sales/loads?on_error=skip&wait=true", &keyed("loaded"), &events).ok();
    server.full_run();
    server.upload("sales/events?on_error=skip", &keyed("logged"), &events).ok();
    assert!(!files_holding(&server.data(), NAME).is_empty());

    // The predicate does not spell the name out, since statements may be recorded.
    server.assert("DELETE FROM sales WHERE item LIKE '%Quaxley'", json!([[3]]));
    server.sql("DELETE FROM system.rejects WHERE event LIKE '%Quaxley%'").ok();
    server.assert("SELECT count(*) FROM system.rejects", json!([[0]]));
    let mut reported = Vec::new();
    eventually("no file holds the name", || {
        let holders = files_holding(&server.data(), NAME);
        if holders != reported {
            eprintln!("the name is in {holders:?}");
            reported = holders;
        }
        reported.is_empty()
    });
    server.assert_in_every_layer("SELECT * FROM by_item", json!([["nut", 3]]));
}

#[test]
fn a_bad_load_and_a_bad_period_can_be_selected() {
    let mut server = shop::open();
    server.load("sales", &[NDJSON], ndjson(&[sale("nut", 1)]));
    let bad_load = server.load("sales", &[NDJSON], ndjson(&[sale("nut", 10), sale("pin", 10)]));
    server.send("sales", json!([sale("nut", 100)]));
    let last_good = server.rows("SELECT max(_ingested_at) FROM sales").remove(0).remove(0);
    server.send("sales", json!([sale("nut", 1000)]));

    for (column, test, value, count) in
        [("_load_id", "=", &bad_load["id"], 2), ("_ingested_at", ">", &last_good, 1)]
    {
        let statement = format!("DELETE FROM sales WHERE {column} {test} '{}'", value.as_str().unwrap());
        server.assert(&statement, json!([[count]]));
    }
    server.assert_in_every_layer("SELECT * FROM by_item", json!([["nut", 101]]));
}

#[test]
fn an_erasure_reaches_views_of_every_mode_and_spares_rows_where_it_is_null() {
    let server = Server::with(&[SALES]);
    server.send("sales", json!([sale("nut", 1), sale("pin", 50), {"ts": at(0), "units": 2}]));
    let modes = ["lambda", "kappa", "batch"];
    for mode in modes {
        server.define(&[&format!(
            "CREATE MATERIALIZED VIEW in_{mode} WITH (mode = '{mode}') AS SELECT max(units) AS top FROM sales"
        )]);
    }
    server.sql("DELETE FROM sales WHERE colour = 'red'").assert_refused(400, &["colour"]);
    server.assert("DELETE FROM sales WHERE item = 'bolt'", json!([[0]]));
    server.assert("DELETE FROM sales WHERE item = 'pin'", json!([[1]]));
    for mode in modes {
        server.assert(&format!("SELECT * FROM in_{mode}"), json!([[2]]));
    }
}

#[test]
fn an_erasure_loses_none_of_the_events_that_arrive_meanwhile() {
    let mut server = shop::open();
    let sent = AtomicI64::new(0);
    let write = || {
        server.send("sales", json!([sale("good", 1)]));
        sent.fetch_add(1, Ordering::SeqCst);
    };
    repeating(&[&write], || {
        for _ in 0..3 {
            server.send("sales", json!([sale("bad", 1), sale("bad", 1)]));
            server.assert("DELETE FROM sales WHERE item = 'bad'", json!([[2]]));
        }
    });
    server.assert_in_every_layer("SELECT * FROM by_item", json!([["good", sent.into_inner()]]));
}
