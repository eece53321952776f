//! Replacing a view while it serves, and the backfills that do it.

use std::sync::atomic::{AtomicI64, Ordering};
use std::thread::{self, JoinHandle};

use serde_json::{Value, json};

use crate::harness::{Reply, Server, eventually, repeating};
use crate::shop::{SALES, numbered, sale};

/// A view whose `scaled` is `factor` times its `events`, since every sale here is of one unit.
fn tally(factor: i64) -> String {
    format!(
        "CREATE OR REPLACE MATERIALIZED VIEW tally AS
         SELECT count(*) AS events, sum(units * {factor}) AS scaled FROM sales"
    )
}

fn with_history(events: i64) -> Server {
    let server = Server::with(&[SALES, &tally(1)]);
    server.send("sales", numbered(0..events).into());
    server.full_run();
    server
}

/// Starts a throttled replacement. Returns its request, and its backfill once that is running.
fn replace_slowly(server: &Server, rate: u64) -> (JoinHandle<Option<Reply>>, Value) {
    let earlier: Vec<_> = server.jobs("backfills").iter().map(|job| job["id"].clone()).collect();
    let client = (**server).clone();
    let request = thread::spawn(move || {
        client.try_post("/v1/sql", json!({"sql": tally(2), "backfill_rate": rate})).ok()
    });
    let mut backfill = None;
    eventually("the backfill runs", || {
        let mut jobs = server.jobs("backfills").into_iter();
        backfill = jobs.find(|job| !earlier.contains(&job["id"]) && job["state"] == "running");
        backfill.is_some()
    });
    (request, backfill.unwrap())
}

#[test]
fn a_view_and_its_dependant_change_in_one_step_while_runs_land() {
    let server = with_history(500);
    server.define(&["CREATE MATERIALIZED VIEW derived AS SELECT max(scaled) AS copied FROM tally"]);
    let (acknowledged, live_factor) = (AtomicI64::new(500), AtomicI64::new(1));
    let write = || {
        server.send("sales", json!([sale("nut", 1)]));
        acknowledged.fetch_add(1, Ordering::SeqCst);
    };
    let read = || {
        let (least, least_factor) = (acknowledged.load(Ordering::SeqCst), live_factor.load(Ordering::SeqCst));
        let row = server.rows("SELECT events, scaled, copied FROM tally, derived").remove(0);
        let [events, scaled, copied] = [0, 1, 2].map(|column| row[column].as_i64().unwrap());
        assert!(events >= least, "{row:?} lacks some of {least} events");
        assert!(scaled % events == 0 && scaled / events >= least_factor && copied == scaled, "{row:?}");
    };
    let run = || drop(server.full_run());
    repeating(&[&write, &read, &run], || {
        for factor in 2..=4 {
            server.define(&[&tally(factor)]);
            live_factor.store(factor, Ordering::SeqCst);
        }
    });
    let events = acknowledged.into_inner();
    server.assert("SELECT * FROM tally, derived", json!([[events, 4 * events, 4 * events]]));
}

#[test]
fn a_backfill_cut_short_by_a_kill_finishes_after_the_restart() {
    let mut server = with_history(4000);
    let (request, backfill) = replace_slowly(&server, 1000);
    server.send("sales", json!([sale("nut", 1)]));
    server.post("/v1/batch-runs", json!({})).ok();
    server.kill();
    request.join().unwrap();

    server.restart();
    server.send("sales", json!([sale("nut", 1)]));
    eventually("the new definition takes over", || {
        let rows = server.rows("SELECT * FROM tally");
        assert!(rows == [[4002, 4002]] || rows == [[4002, 8004]], "{rows:?}");
        rows == [[4002, 8004]]
    });
    eventually("the backfill is recorded", || server.job("backfills", &backfill)["state"] == "landed");
    server.assert_in_every_layer("SELECT * FROM tally", json!([[4002, 8004]]));
}

#[test]
fn a_throttled_backfill_holds_nothing_up_and_can_be_cancelled() {
    let mut server = with_history(4000);
    let (request, backfill) = replace_slowly(&server, 5);
    eventually("it shows its size", || server.job("backfills", &backfill)["progress"]["total"] == 4000);
    server.send("sales", json!([sale("nut", 1)]));
    server.incremental_run();
    server.assert("SELECT * FROM tally", json!([[4001, 4001]]));

    let path = format!("/v1/backfills/{}", backfill["id"].as_str().unwrap());
    assert!(server.call("DELETE", &path, &[], &[]).status < 300);
    eventually("the backfill stops", || server.job("backfills", &backfill)["state"] == "failed");
    let reply = request.join().unwrap().unwrap();
    assert!(reply.status >= 400 && reply.text().contains("cancel"), "{}", reply.text());
    server.assert_in_every_layer("SELECT * FROM tally", json!([[4001, 4001]]));
}

#[test]
fn a_replacement_that_cannot_work_leaves_the_old_view_serving() {
    let mut server = with_history(3);
    server.define(&["CREATE VIEW derived AS SELECT scaled FROM tally"]);
    let replace =
        |select| server.sql(&format!("CREATE OR REPLACE MATERIALIZED VIEW tally AS {select} FROM sales"));

    let breaks_dependant = replace("SELECT count(*) AS events");
    assert!(breaks_dependant.status >= 400 && breaks_dependant.text().contains("derived"));
    replace("SELECT count(*) AS events, sum(1 / (units - 1)) AS scaled").assert_refused(400, &["zero"]);
    server.assert_in_every_layer("SELECT * FROM derived", json!([[3]]));
}
