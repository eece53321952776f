//! What earlier releases stored, and what later ones may. See `fixtures/format-1/README.md`.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{Launch, NDJSON, Server, eventually, stderr, stdout};

fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/format-1").join(path)
}

fn copy(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let target = to.join(entry.file_name());
        if entry.path().is_dir() {
            copy(&entry.path(), &target);
        } else {
            fs::write(target, fs::read(entry.path()).unwrap()).unwrap();
        }
    }
}

fn copy_of_folder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    copy(&fixture("data"), folder.path());
    folder
}

fn launch(folder: &Path) -> Launch {
    Launch::serve().flag("--data", folder.to_str().unwrap())
}

fn assert_views(server: &Server, expected: &Value) {
    for (view, rows) in expected.as_object().unwrap() {
        // A release with another layout of state first rebuilds the batch views.
        let sql = format!("SELECT * FROM {view}");
        eventually("the view is served", || server.sql(&sql).status == 200);
        server.assert(&sql, rows.clone());
    }
}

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
    let input = |name: &str| fs::read(fixture("inputs").join(name)).unwrap();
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
    let folder = copy_of_folder();
    assert_holds_the_fixture(&mut launch(folder.path()).start());
}

#[test]
fn a_backup_of_format_1_restores_and_goes_on() {
    let other = Server::with(&[]);
    stdout(other.cli(&["restore", fixture("data.backup").to_str().unwrap(), "--data", "restored"]));
    assert_holds_the_fixture(&mut launch(&other.folder().join("restored")).start());
}

/// Raises the version of the first document in `content`.
fn from_the_future(mut content: Vec<u8>) -> Vec<u8> {
    let at = memchr::memmem::find(&content, b"{\"format\":1").unwrap();
    content.splice(at..at + 11, *b"{\"format\":999");
    content
}

#[test]
fn a_newer_format_is_refused_with_a_request_to_upgrade() {
    for part in ["manifests", "jobs", "log"] {
        let folder = copy_of_folder();
        let path =
            fs::read_dir(folder.path().join(part)).unwrap().map(|entry| entry.unwrap().path()).max().unwrap();
        let content = from_the_future(fs::read(&path).unwrap());
        fs::write(&path, &content).unwrap();
        let refusal = launch(folder.path()).refusal();
        let words = [path.file_name().unwrap().to_str().unwrap(), "format version 999", "upgrade"];
        assert!(words.iter().all(|word| refusal.contains(word)), "{refusal}");
        assert_eq!(fs::read(&path).unwrap(), content);
    }
    let other = Server::with(&[]);
    other.write("newer", from_the_future(fs::read(fixture("data.backup")).unwrap()));
    let refusal = stderr(other.cli(&["restore", "newer", "--data", "restored"]));
    assert!(refusal.contains("format version 999") && refusal.contains("upgrade"), "{refusal}");
}
