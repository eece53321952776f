//! Format 1, and its migration.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use dovetail_storage::S3Settings;
use dovetail_storage::store::{S3Store, Store, document};
use serde_json::{Value, json};

use super::{assert_views, copy, copy_of_folder, fixture, launch, restored};
use crate::harness::{Deployment, NDJSON, Server, eventually};

fn assert_holds_the_fixture(server: &mut Server) {
    let mut views = json!({
        "totals": [["a", 3, 90, 30.0, 50], ["b", 1, 30, 30.0, 30], ["c", 1, 40, 40.0, 40]],
        "stays": [["a", 3], ["b", 1], ["c", 1]],
        "plans": [["gold", "12.50"], ["free", "7.00"]],
        "followed": [[1, 3], [2, 0]],
        "long_visits": [["a", 50], ["c", 40]],
        "nightly": [[2]],
        "everyone": [[5]],
        "members": [["a", 2, "gold", null], ["b", 1, "free", null]],
        "payments": [
            [1, "2025-06-01T08:30:00Z", "a", "12.50", 0.25, "{\"card\":true}", "2025-06-01"],
            [2, "2025-06-01T10:00:00Z", "b", "7.00", null, null, "2025-06-01"],
        ],
    });
    let sketches = "SELECT people, exactly, middle BETWEEN 25 AND 40 FROM sketches";
    assert_views(server, &views);
    server.assert(sketches, json!([[3, 3, true]]));
    server.assert(
        "SELECT page, seconds FROM visits WHERE page IS NOT NULL",
        json!([["home", 10], ["cart", 30]]),
    );
    server.assert(
        r#"SELECT stream, line, "column" FROM system.rejects"#,
        json!([["visits", 5, "ts"], ["visits", 3, "seconds"], ["payments", 5, "amount"]]),
    );
    let input = |name: &str| fs::read(fixture(1, "inputs").join(name)).unwrap();
    let dashboard: Value = serde_json::from_slice(&input("dashboard.json")).unwrap();
    assert_eq!(server.get("/v1/dashboards/visits").ok()["panels"], dashboard["panels"]);

    for (name, accepted) in [("visits.ndjson", 4), ("visits-tail.ndjson", 2)] {
        let reply =
            server.upload("visits/events?on_error=skip", &[NDJSON, ("Idempotency-Key", name)], input(name));
        assert_eq!(reply.ok()["accepted"], accepted);
    }
    let load = server.load("payments", &[("Idempotency-Key", "payments.csv")], "");
    assert_eq!((&load["repeated"], &load["accepted"]), (&json!(true), &json!(3)));
    assert_views(server, &views);

    // Each of these meets stored state: a session, a join's other side, a key that is taken, a deletion.
    server.send("visits", json!([{"ts": "2025-06-01T08:14:00Z", "who": "b", "seconds": 20}]));
    server.send("members", json!([{"who": "b", "revision": 2, "plan": "gold"}, {"who": "c", "revision": 1}]));
    server.send(
        "payments",
        json!([{"id": 2, "ts": 0, "who": "a", "amount": 1}, {"id": 4, "ts": "01.06.2025 10:20", "who": "b", "amount": 1}]),
    );
    views["totals"][1] = json!(["b", 2, 50, 25.0, 30]);
    views["stays"][1] = json!(["b", 2]);
    views["plans"] = json!([["gold", "20.50"]]);
    views["followed"] = json!([[1, 3], [2, 0], [4, 2]]);
    views["everyone"] = json!([[6]]);
    views["members"][1] = json!(["b", 2, "gold", null]);
    views.as_object_mut().unwrap().retain(|name, _| name != "nightly" && name != "payments");
    assert_views(server, &views);
    server.incremental_run();
    server.restart();
    assert_views(server, &views);
    server.full_run();
    assert_views(server, &views);
    server.assert(sketches, json!([[3, 3, true]]));
    server.assert("SELECT * FROM nightly", json!([[3]]));
}

#[test]
fn a_data_folder_of_format_1_opens_and_goes_on() {
    let folder = copy_of_folder(1);
    // As a writer that crashed would have left it.
    let orphan =
        folder.path().join("master/stream=1/date=2025-06-01").join(format!("{}-0.parquet", "a".repeat(32)));
    fs::write(&orphan, "").unwrap();
    assert_holds_the_fixture(&mut launch(folder.path()).flag("--cleanup-grace", "0s").start());
    assert!(!orphan.exists());
}

#[test]
fn a_backup_of_format_1_restores_and_goes_on() {
    assert_holds_the_fixture(&mut restored(1));
}

/// The migration is the first commit, and the rebuilding of the batch views takes the next few.
#[test]
fn a_kill_after_each_commit_of_the_migration_loses_nothing() {
    let folder = copy_of_folder(1);
    let newest = || fs::read_dir(folder.path().join("manifests")).unwrap().map(|it| it.unwrap().path()).max();
    let mut server = launch(folder.path()).flag("--cleanup-grace", "0s").start();
    server.skip_readiness();
    for _ in 0..4 {
        let before = newest();
        server.kill();
        server.restart();
        server.post("/v1/batch-runs", json!({"views": ["totals"]})).ok();
        eventually("there is a commit", || newest() > before);
    }
    server.restart();
    assert_holds_the_fixture(&mut server);
}

fn upload(store: &dyn Store, folder: &Path, prefix: &str) {
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let path = format!("{prefix}/{}", entry.file_name().to_str().unwrap());
        match entry.path().is_dir() {
            true => upload(store, &entry.path(), &path),
            false => store.put(&path, &fs::read(entry.path()).unwrap()).unwrap(),
        }
    }
}

/// A namespace has the same files as a folder.
#[test]
#[ignore = "needs MinIO"]
fn a_namespace_of_format_1_opens_and_goes_on() {
    let deployment = Deployment::new().without("DOVETAIL_KAFKA").without("DOVETAIL_REDIS");
    let mut server = deployment.launch("batch,speed,serving").start();
    server.terminate();
    let settings = S3Settings {
        url: deployment.variable("DOVETAIL_STORE").into(),
        instance_credentials: false,
        cache_bytes: 0,
    };
    let copies = server.folder().join("copies");
    let store =
        Arc::new(S3Store::connect(&settings, deployment.variable("DOVETAIL_NAMESPACE"), &copies).unwrap());
    for part in ["dashboards", "jobs", "manifests", "master", "views"] {
        upload(&*store, &fixture(1, "data").join(part), part);
    }
    fs::remove_dir_all(server.data().join("log")).unwrap();
    copy(&fixture(1, "data/log"), &server.data().join("log"));
    server.restart();
    assert_holds_the_fixture(&mut server);
    let newest = store.list("manifests").unwrap().pop().unwrap();
    assert!(document::read::<Value>(&*store, &newest).unwrap().unwrap()["entries"].is_object());
}
