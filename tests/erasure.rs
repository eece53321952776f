//! `DELETE FROM`: undoing bad data, and erasing personal data from the disk.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicI64, Ordering};

use serde_json::json;

use crate::harness::{
    Cluster, Deployment, Launch, NDJSON, Server, at, eventually, files_holding, ndjson, repeating, stdout,
};
use crate::shop::{self, BY_ITEM, SALES, sale};

const NAME: &str = "Ottoline Quaxley";

fn keyed(key: &str) -> [(&str, &str); 2] {
    [NDJSON, ("Idempotency-Key", key)]
}

/// Puts the name in events, rejects, a load's rejects, and the errors of a load, a backfill, a run and a `DELETE`.
fn spread_the_name(server: &Server) -> String {
    let bad = json!({"ts": at(0), "item": NAME, "units": NAME});
    let misspelt = json!({"ts": "soon", "itme": NAME});
    let other = json!({"ts": at(0), "item": "pin", "units": "some"});
    let events = ndjson(&[sale(NAME, 1), sale("nut", 1), bad, misspelt, other]);
    let sizes = |view| {
        format!(
            "CREATE MATERIALIZED VIEW {view} AS SELECT max(CAST(nullif(item, 'nut') AS INT)) AS size FROM sales"
        )
    };
    server.define(&[SALES, BY_ITEM, &sizes("sizes")]);
    server.upload("sales/events?on_error=skip", &[NDJSON], &events).ok();
    for text in [
        server.upload("sales/loads?on_error=skip&wait=true", &keyed("loaded"), &events).text(),
        server.upload("sales/loads?wait=true", &[NDJSON], &events).text(),
        server.sql(&sizes("more_sizes")).text(),
        server.post("/v1/batch-runs", json!({"wait": true})).text(),
        server.sql(&format!("DELETE FROM sales WHERE units = '{NAME}'")).text(),
    ] {
        assert!(text.contains(NAME), "{text}");
    }
    events
}

#[track_caller]
fn await_no_holder(folder: &Path) {
    let mut reported = Vec::new();
    eventually("no file holds the name", || {
        let holders = files_holding(folder, NAME);
        if holders != reported {
            eprintln!("the name is in {holders:?}");
            reported = holders;
        }
        reported.is_empty()
    });
}

#[track_caller]
fn assert_in_no_record(server: &Server) {
    for path in ["loads", "backfills", "batch-runs", "status"] {
        eventually("no record has the name", || {
            !server.get(&format!("/v1/{path}")).ok().to_string().contains(NAME)
        });
    }
}

#[test]
fn an_erased_person_ends_up_in_no_file_record_reply_or_backup() {
    let mut server = Launch::serve().flag("--cleanup-grace", "0s").start();
    let events = spread_the_name(&server);
    let send = |server: &Server, key| server.upload("sales/events?on_error=skip", &keyed(key), &events).ok();
    assert!(send(&server, "trimmed").to_string().contains(NAME));
    server.post("/v1/batch-runs", json!({"wait": true})).ok();
    let is_key_file = |path: &PathBuf| path.extension().is_some_and(|extension| extension == "keys");
    eventually("the key has left its segment", || {
        files_holding(&server.data(), NAME).iter().any(is_key_file)
    });

    // The server is killed between the landing and its clean-up.
    server.restart_with("--cleanup-grace", "1h");
    send(&server, "logged");
    server.assert(&format!("DELETE FROM sales WHERE item = '{NAME}'"), json!([[4]]));
    let bad = ndjson(&[json!({"ts": "later"})]);
    let later = |server: &Server| {
        server.upload("sales/events?on_error=skip", &keyed("later"), &bad).ok()["rejected"].take()
    };
    let rejected_later = later(&server);
    server.restart_with("--cleanup-grace", "0s");
    await_no_holder(&server.data());

    assert_in_no_record(&server);
    for key in ["trimmed", "logged"] {
        let reply = send(&server, key);
        assert!(!reply.to_string().contains(NAME), "{reply}");
        let reject = &reply["rejected"][0];
        assert_eq!(json!([reply["accepted"], reject["line"], reject["column"]]), json!([2, 3, "units"]));
    }
    assert_eq!(later(&server), rejected_later);
    assert_eq!(server.load("sales", &keyed("loaded"), "")["rejected"], 3);
    server.assert("SELECT count(*) FROM system.rejects WHERE event LIKE '%pin%'", json!([[4]]));
    stdout(server.cli(&["backup", "saved"]));
    stdout(server.cli(&["restore", "saved", "--data", "restored"]));
    assert_eq!(files_holding(&server.folder().join("restored"), NAME), [""; 0].map(PathBuf::from));
    server.assert_in_every_layer("SELECT * FROM by_item", json!([["nut", 4]]));
}

#[test]
fn a_delete_that_meets_no_event_still_clears_the_records() {
    let server = Launch::serve().flag("--cleanup-grace", "0s").start();
    server.define(&[SALES]);
    let file = ndjson(&[json!({"ts": at(0), "item": NAME, "units": NAME})]);
    assert!(server.upload("sales/loads?wait=true", &[NDJSON], file).text().contains(NAME));
    server.assert("DELETE FROM sales WHERE item LIKE '%Quaxley'", json!([[0]]));
    await_no_holder(&server.data());
}

#[test]
#[ignore = "needs MinIO"]
fn an_erased_person_is_in_no_file_of_the_bucket_or_an_executor() {
    let deployment =
        Deployment::new().without("DOVETAIL_KAFKA").without("DOVETAIL_REDIS").with_private("minio");
    let mut cluster = Cluster::start(0);
    let endpoint = deployment.variable("AWS_ENDPOINT_URL");
    let executor = cluster.executor().env("AWS_ENDPOINT_URL", endpoint).flag("--data", "data").start();
    let launch = deployment.launch("batch,speed,serving").flag("--ballista", cluster.scheduler.url());
    let server = launch.flag("--cleanup-grace", "0s").start();
    spread_the_name(&server);
    // MinIO keeps a small object's bytes as they are.
    assert!(!files_holding(&deployment.folder().join("minio/dovetail"), NAME).is_empty());
    server.assert(&format!("DELETE FROM sales WHERE item = '{NAME}'"), json!([[2]]));
    // The executor must not rely on being told to remove its replies.
    cluster.scheduler.kill();
    for folder in [deployment.folder().join("minio/dovetail"), server.data(), executor.data()] {
        await_no_holder(&folder);
    }
    assert_in_no_record(&server);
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
