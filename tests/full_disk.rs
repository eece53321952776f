//! A disk that has filled up. A limit on the size of the server's files stands in for it, as that needs no
//! privilege: a write stores what fits, and fails.
#![cfg(target_os = "linux")]

use std::fs;
use std::process::Command;

use serde_json::json;

use crate::damage::{await_rows, files, flip, last_value};
use crate::harness::{NDJSON, Server, eventually, ndjson, stdout};
use crate::shop::{self, sale};

const TOTAL: &str = "CREATE MATERIALIZED VIEW total AS SELECT sum(units) AS units FROM sales";

fn limit_files(server: &Server, bytes: impl std::fmt::Display) {
    let arguments = [format!("--pid={}", server.process_id()), format!("--fsize={bytes}:")];
    stdout(Command::new("prlimit").args(arguments).output().unwrap());
}

fn newest_size(server: &Server, folder: &str) -> u64 {
    fs::metadata(files(server, folder).pop().unwrap()).unwrap().len()
}

#[test]
fn a_full_disk_refuses_writes_serves_reads_and_recovers_without_a_restart() {
    let mut server = shop::open();
    server.send("sales", json!([sale("nut", 1)]));
    server.full_run();
    server.send("sales", json!([sale("bolt", 2)]));
    let (body, keyed) = (ndjson(&[sale("nut", 10)]), [NDJSON, ("Idempotency-Key", "tried again")]);

    // First a part of the record fits, and then nothing does.
    for bytes in [newest_size(&server, "log") + 100, 0] {
        limit_files(&server, bytes);
        server.upload("sales/events", &keyed, &body).assert_refused(503, &["cannot write", "log/"]);
    }
    server.upload("sales/loads?wait=true", &[NDJSON], &body).assert_refused(503, &["cannot write"]);
    server.post("/v1/batch-runs", json!({"wait": true})).assert_refused(503, &["cannot write"]);
    for statement in [TOTAL, "DELETE FROM sales WHERE true"] {
        server.sql(statement).assert_refused(503, &["cannot write"]);
    }
    server.assert("SELECT * FROM by_item", json!([["bolt", 2], ["nut", 1]]));
    assert_eq!(server.number("SELECT sum(units) FROM sales"), 3);
    server.get("/v1/status").ok();

    limit_files(&server, "unlimited");
    server.upload("sales/events", &keyed, &body).ok();
    server.define(&[TOTAL]);
    server.assert_in_every_layer("SELECT * FROM by_item", json!([["bolt", 2], ["nut", 11]]));
    assert_eq!(server.number("SELECT * FROM total"), 13);
}

#[test]
fn a_repair_that_lacked_space_is_tried_again() {
    let mut server = shop::open();
    server.send("sales", json!([sale("nut", 5)]));
    server.full_run();
    server.restart();
    // A job's record fits, and the next manifest does not.
    limit_files(&server, newest_size(&server, "manifests"));
    let file = files(&server, "views").pop().unwrap();
    flip(&file, last_value(&file, |_| true));
    eventually("queries are told why the repair has failed", || {
        let reply = server.sql("SELECT * FROM by_item");
        assert_ne!(reply.status, 200);
        reply.text().contains("cannot write")
    });
    limit_files(&server, "unlimited");
    await_rows(&server, "SELECT * FROM by_item", json!([["nut", 5]]));
}
