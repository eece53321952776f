//! Derived state that has gone wrong is noticed and repaired from the master dataset.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::harness::{Server, eventually, stderr};
use crate::shop::{self, sale};

fn files_in(folder: PathBuf) -> Vec<PathBuf> {
    let mut files: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files
}

/// Stops the server, edits the batch view of its only view in the newest manifest, and starts it again.
fn tamper(server: &mut Server, edit: impl FnOnce(&mut Value, PathBuf)) {
    server.kill();
    let path = files_in(server.data().join("manifests")).pop().unwrap();
    let mut document: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    let entries = document["content"]["entries"]["recent"].as_array_mut().unwrap();
    edit(
        entries.iter_mut().rev().find_map(|entry| entry.pointer_mut("/batch_view/1")).unwrap(),
        server.data(),
    );
    document["checksum"] = crc32fast::hash(document["content"].to_string().as_bytes()).into();
    fs::write(path, document.to_string()).unwrap();
    server.restart();
}

#[test]
fn a_corrupt_delta_is_reported_as_drift_and_repaired_by_the_landing() {
    let mut server = shop::open();
    server.send("sales", json!([sale("bolt", 1), sale("nut", 5)]));
    server.full_run();
    // With its cut one event too early, the delta is built with a sale that the batch view already has.
    tamper(&mut server, |view, _| view["cut"] = view["cut"].as_str().unwrap().replace(":2", ":1").into());
    server.assert("SELECT * FROM by_item", json!([["bolt", 1], ["nut", 10]]));
    assert!(stderr(server.cli(&["verify"])).contains("by_item"));

    let run = server.post("/v1/batch-runs", json!({"wait": true})).ok();
    let report = &run["views"][0];
    assert_eq!(report["drifted_rows"], 1, "{run}");
    let values =
        |side: &str| report["drift_samples"][0][side].as_object().unwrap().values().cloned().collect();
    let [served, recomputed]: [Value; 2] = ["served", "recomputed"].map(values);
    assert_eq!((served, recomputed), (json!(["nut", "10"]), json!(["nut", "5"])));
    assert!(server.get("/metrics").text().contains("dovetail_drifted_rows{view=\"by_item\"} 1"));
    assert!(crate::monitoring::problems(&server).contains("1 wrong rows in the view by_item"));

    server.assert("SELECT * FROM by_item", json!([["bolt", 1], ["nut", 5]]));
    assert!(server.cli(&["verify"]).status.success());

    // More runs than there are records kept, none of which recomputes the view.
    let extension = server.incremental_run();
    for _ in 0..200 {
        server.post("/v1/batch-runs", json!({"incremental": true})).ok();
    }
    server.incremental_run();
    let record = format!("/v1/batch-runs/{}", extension["id"].as_str().unwrap());
    eventually("old records are deleted", || server.get(&record).status == 404);
    server.restart();
    assert!(crate::monitoring::problems(&server).contains("1 wrong rows in the view by_item"));
    assert_eq!(server.full_run()["views"][0]["drifted_rows"], 0);
    assert_eq!(server.get("/v1/status").ok()["problems"].to_string().matches("drift").count(), 0);
}

#[test]
fn a_batch_view_that_is_damaged_or_of_another_layout_is_rebuilt() {
    let flip_a_bit = |view: &mut Value, data: PathBuf| {
        let path = data.join(view["parts"][0][0]["path"].as_str().unwrap());
        let mut bytes = fs::read(&path).unwrap();
        bytes[10] ^= 1;
        fs::write(path, bytes).unwrap();
    };
    let lose_the_file = |view: &mut Value, data: PathBuf| {
        fs::remove_file(data.join(view["parts"][0][0]["path"].as_str().unwrap())).unwrap();
    };
    let change_layout = |view: &mut Value, _| view["layout"] = 0.into();
    let mut server = shop::open();
    server.send("sales", json!([sale("nut", 5)]));
    server.full_run();
    for (fault, repairs) in [flip_a_bit, lose_the_file, change_layout].into_iter().zip(1..) {
        tamper(&mut server, fault);
        eventually("the view is live again", || server.status("views", "by_item")["state"] == "live");
        server.assert("SELECT * FROM by_item", json!([["nut", 5]]));
        assert_eq!(
            server.jobs("batch-runs").iter().filter(|run| run["trigger"] == "repair").count(),
            repairs
        );
    }
}

#[test]
fn a_view_that_failed_for_want_of_storage_comes_back_by_itself() {
    let mut server = shop::open();
    server.send("sales", json!([sale("nut", 5)]));
    server.full_run();
    let (aside, mut file) = (server.folder().join("aside"), PathBuf::new());
    // A link to itself cannot be opened, yet is neither missing nor damaged.
    tamper(&mut server, |view, data| {
        file = data.join(view["parts"][0][0]["path"].as_str().unwrap());
        fs::rename(&file, &aside).unwrap();
        std::os::unix::fs::symlink(&file, &file).unwrap();
    });
    server.send("sales", json!([sale("nut", 2)]));
    server.sql("SELECT * FROM by_item").error(503);

    fs::rename(&aside, &file).unwrap();
    eventually("the view is live again", || server.status("views", "by_item")["state"] == "live");
    server.assert("SELECT * FROM by_item", json!([["nut", 7]]));
    assert_eq!(server.jobs("batch-runs").len(), 1);
}
