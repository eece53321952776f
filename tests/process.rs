//! The server as a process: starting, stopping, being killed, and who may call it.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicI64, Ordering};

use serde_json::json;

use crate::harness::{Feed, Launch, NDJSON, eventually, ndjson, repeating, stderr, stdout};
use crate::shop::{self, BY_ITEM, SALES, sale};

#[test]
fn a_started_server_is_ready_and_has_its_schema() {
    let launch = Launch::serve().file("schema.sql", &format!("{SALES};\n{BY_ITEM};\n"));
    let mut server = launch.flag("--schema", "schema.sql").start();
    for path in ["/healthz", "/readyz", "/metrics"] {
        assert_eq!(server.get(path).status, 200, "{path}");
    }
    assert_eq!(server.get("/v1/status").ok()["backends"]["log"], "embedded");
    server.send("sales", json!([sale("nut", 1)]));
    server.assert_in_every_layer("SELECT * FROM by_item", json!([["nut", 1]]));
}

#[test]
fn a_flag_beats_a_variable_which_beats_the_configuration_file() {
    let launch = || {
        let settings = "data = \"stored\"\nbatch-schedule = \"1 0 29 2 *\"\n";
        Launch::new("serve").file("dovetail.toml", settings).flag("--config", "dovetail.toml")
    };
    let with_variable = || launch().env("DOVETAIL_BATCH_SCHEDULE", "2 0 29 2 *");
    let with_flag = with_variable().flag("--batch-schedule", "3 0 29 2 *");
    for (minute, launch) in (1..).zip([launch(), with_variable(), with_flag]) {
        let server = launch.start();
        let schedule = server.get("/v1/status").ok()["batch"]["schedule"].to_string();
        assert!(schedule.contains(&format!("{minute} 0 29 2 *")), "{schedule}");
        assert!(server.folder().join("stored").is_dir());
    }
}

#[test]
fn sigterm_stops_the_server_cleanly_even_with_a_feed_open() {
    let mut server = shop::open();
    let mut feed = Feed::open(&server, "by_item");
    feed.advance();
    server.upload("sales/events?wait=durable", &[NDJSON], ndjson(&[sale("nut", 3)])).ok();
    assert_eq!(server.terminate().code(), Some(0));
    server.restart();
    server.assert("SELECT * FROM by_item", json!([["nut", 3]]));
}

#[test]
fn a_second_server_is_refused_the_same_folder() {
    let server = shop::open();
    let data = server.data().display().to_string();
    let refusal = Launch::serve().flag("--data", &data).refusal();
    assert!(refusal.contains(&data), "{refusal}");
    server.send("sales", json!([sale("nut", 1)]));
}

#[test]
fn kills_under_load_keep_each_acknowledged_request_whole_and_single() {
    let mut server = Launch::serve().flag("--cleanup-grace", "0s").start();
    server.define(&[SALES, BY_ITEM]);
    let (requests, acknowledged) = (AtomicI64::new(0), Mutex::new(BTreeSet::new()));
    for round in 0..6 {
        let client = (*server).clone();
        let write = || {
            let item = requests.fetch_add(1, Ordering::SeqCst).to_string();
            let body = ndjson(&vec![sale(&item, 1); 7]);
            let reply =
                client.try_call("POST", "/v1/streams/sales/events?wait=durable", &[NDJSON], body.as_bytes());
            if let Ok(reply) = reply {
                reply.ok();
                acknowledged.lock().unwrap().insert(item);
            }
        };
        let run =
            || drop(client.try_post("/v1/batch-runs", json!({"wait": true, "incremental": round % 2 == 0})));
        // A different amount of work in each round moves the kill to a different point of a run.
        let goal = acknowledged.lock().unwrap().len() + 10 + 25 * round;
        repeating(&[&write, &write, &run], || {
            eventually("enough is written", || acknowledged.lock().unwrap().len() >= goal);
            server.kill();
        });

        server.restart();
        let rows = server.rows("SELECT * FROM by_item ORDER BY item");
        assert!(rows.iter().all(|row| row[1] == 7), "round {round}: {rows:?}");
        let stored = rows.iter().map(|row| row[0].as_str().unwrap().to_owned()).collect();
        assert!(acknowledged.lock().unwrap().is_subset(&stored), "round {round} lost a request");
        assert_eq!(server.number("SELECT count(*) FROM sales"), 7 * rows.len() as i64);
    }
    server.full_run();
}

#[test]
fn each_token_opens_only_its_own_routes() {
    let tokens = ["admin-token-for-this-test", "write-token-for-this-test", "read-token-for-this-test"];
    let server = Launch::serve()
        .env("DOVETAIL_ADMIN_TOKEN", tokens[0])
        .env("DOVETAIL_WRITE_TOKEN", tokens[1])
        .env("DOVETAIL_READ_TOKEN", tokens[2])
        .start();
    let [admin, writer, reader] = tokens.map(|token| server.with_token(token));
    admin.define(&[SALES, BY_ITEM]);
    writer.send("sales", json!([sale("nut", 1)]));
    reader.assert("SELECT * FROM by_item", json!([["nut", 1]]));

    server.sql("SELECT 1").error(401);
    server.with_token("read-token").get("/v1/views/by_item").error(401);
    writer.get("/v1/views/by_item").error(403);
    writer.get("/v1/views/by_item/changes").error(403);
    reader.upload("sales/events", &[NDJSON], ndjson(&[sale("nut", 1)])).error(403);
    reader.upload("sales/loads", &[NDJSON], ndjson(&[sale("nut", 1)])).error(403);
    for client in [&writer, &reader] {
        client.sql("DELETE FROM sales WHERE true").error(403);
        client.sql("DROP MATERIALIZED VIEW by_item").error(403);
        client.post("/v1/schema", json!({"sql": SALES})).error(403);
        client.post("/v1/batch-runs", json!({})).error(403);
    }
    assert_eq!(server.get("/healthz").status, 200);
    admin.assert("SELECT * FROM by_item", json!([["nut", 1]]));

    assert!(stderr(server.cli(&["sql", "SELECT 1"])).to_lowercase().contains("token"));
    assert!(stdout(server.cli(&["sql", "--token", tokens[2], "SELECT * FROM by_item"])).contains("nut"));
    let log = std::fs::read_to_string(server.folder().join("stderr")).unwrap();
    assert!(!log.contains("token-for-this-test"));
}

#[test]
fn without_tokens_other_web_origins_are_refused() {
    let server = shop::open();
    let status = |origin| server.call("GET", "/v1/status", &[("Origin", origin)], &[]).status;
    assert_eq!((status(server.url()), status("http://elsewhere.example")), (200, 403));
}

#[test]
fn a_folder_is_free_once_closed_though_its_owner_starts_other_processes() {
    let server = Launch::serve().start();
    let start = || drop(stdout(server.cli(&["--version"])));
    let folder = tempfile::tempdir().unwrap();
    repeating(&[&start, &start], || {
        for _ in 0..500 {
            dovetail_storage::store::LocalStore::open(folder.path()).unwrap();
        }
    });
}
