//! One server with its files in S3, and the settings that are refused.

use serde_json::json;

use crate::harness::{Deployment, Launch, eventually, files_holding};

const STREAM: &str = "CREATE STREAM clicks (who TEXT, n BIGINT)";
const VIEW: &str = "CREATE MATERIALIZED VIEW totals AS SELECT who, sum(n) AS n FROM clicks GROUP BY who";
const ALL: &str = "batch,speed,serving";

fn store_alone() -> Deployment {
    Deployment::new().without("DOVETAIL_KAFKA").without("DOVETAIL_REDIS")
}

#[test]
#[ignore = "needs MinIO"]
fn events_loads_and_erasures_last_in_the_bucket_even_with_no_room_for_copies() {
    let mut server = store_alone().launch(ALL).flag("--store-cache", "0").start();
    assert_eq!(server.get("/v1/status").ok()["backends"]["store"], "s3");
    server.define(&[STREAM, VIEW]);
    server.send("clicks", json!([{"who": "ann", "n": 1}, {"who": "bob", "n": 2}]));
    server.load("clicks", &[], r#"{"who": "ann", "n": 10}"#);
    server.define(&["DELETE FROM clicks WHERE who = 'bob'"]);
    server.assert_in_every_layer("SELECT * FROM totals", json!([["ann", 11]]));
    for folder in ["master", "views", "manifests", "jobs"] {
        assert!(!server.data().join(folder).exists(), "{folder}");
    }
}

#[test]
#[ignore = "needs MinIO"]
fn a_local_copy_goes_when_its_file_is_no_longer_needed() {
    let server = store_alone().launch(ALL).flag("--cleanup-grace", "0s").start();
    let copies = || files_holding(&server.data().join("copies"), "PAR1").len();
    server.define(&[STREAM]);
    server.load("clicks", &[], r#"{"who": "ann", "n": 1}"#);
    server.assert("SELECT sum(n) FROM clicks", json!([[1]]));
    assert!(copies() > 0);
    server.define(&["DROP STREAM clicks"]);
    eventually("the copies are gone", || copies() == 0);
}

#[test]
#[ignore = "needs MinIO"]
fn an_outage_of_the_store_loses_no_event_and_ends_by_itself() {
    let deployment = store_alone().with_private("minio");
    let server = deployment.launch(ALL).start();
    server.define(&[STREAM, VIEW]);
    deployment.control("stop", "minio");
    server.send("clicks", json!([{"who": "ann", "n": 1}]));
    server.assert("SELECT * FROM totals", json!([["ann", 1]]));
    server.post("/v1/batch-runs", json!({})).assert_refused(503, &["s3://"]);
    deployment.control("start", "minio");
    server.full_run();
    assert_eq!(server.batch_rows("SELECT n FROM totals"), [[1]]);
}

#[test]
#[ignore = "needs MinIO"]
fn a_namespace_or_a_folder_is_refused_with_other_backends() {
    let deployment = store_alone();
    let mut server = deployment.launch(ALL).start();
    let refusal = deployment.launch(ALL).refusal();
    assert!(refusal.contains("another data folder") && refusal.contains("--namespace"), "{refusal}");

    server.kill();
    let refusal = Launch::serve().flag("--data", server.data().to_str().unwrap()).refusal();
    assert!(refusal.contains("was made without --kafka and with --store s3://"), "{refusal}");
}

#[test]
#[ignore = "needs MinIO"]
fn a_missing_bucket_or_a_wrong_key_is_reported_without_the_key() {
    let refusal = store_alone().launch(ALL).flag("--store", "s3://no-such-bucket").refusal();
    assert!(refusal.contains("no-such-bucket") && refusal.contains("exists"), "{refusal}");
    let refusal = store_alone().launch(ALL).env("AWS_SECRET_ACCESS_KEY", "mistaken-s3cret").refusal();
    assert!(refusal.contains("AWS_*") && !refusal.contains("s3cret"), "{refusal}");
}
