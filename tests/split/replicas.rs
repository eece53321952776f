//! What a replica fetches from the store.

use std::fs;

use serde_json::json;

use crate::harness::{Deployment, NDJSON, eventually, ndjson};

#[test]
#[ignore = "needs Kafka, Redis and MinIO"]
fn a_replica_fetches_the_ranges_that_it_reads_and_fetches_damaged_ones_again() {
    const ROWS: u64 = 50_000;
    /// The random digits take more than this in the view's file, and again in the master dataset.
    const FILE_BYTES: u64 = ROWS * 120;
    let deployment = Deployment::new();
    let layers = deployment.launch("batch,speed,serving").start();
    let text = |_| (0..8).map(|_| uuid::Uuid::new_v4().simple().to_string()).collect::<String>();
    let texts: Vec<_> = (0..ROWS).map(text).collect();
    layers.define(&["CREATE STREAM e (k BIGINT, text TEXT)"]);
    let events: Vec<_> = texts.iter().enumerate().map(|(k, text)| json!({"k": k, "text": text})).collect();
    layers.load("e", &[NDJSON], ndjson(&events));
    layers.define(&["CREATE MATERIALIZED VIEW texts AS SELECT k, text FROM e"]);

    let replica = deployment.launch("serving").start();
    eventually("the replica has the view", || replica.sql("SELECT k FROM texts WHERE k = 7").status == 200);
    let check = |k: usize| {
        replica.assert(&format!("SELECT text FROM texts WHERE k = {k}"), json!([[texts[k]]]));
        replica.assert("SELECT sum(k) FROM e", json!([[ROWS * (ROWS - 1) / 2]]));
    };
    check(7);
    let copies = || fs::read_dir(replica.data().join("copies")).unwrap().map(|entry| entry.unwrap().path());
    let fetched: u64 = copies().map(|path| fs::metadata(path).unwrap().len()).sum();
    assert!(fetched < FILE_BYTES / 2, "{fetched}");

    copies().for_each(|path| fs::write(&path, vec![7; fs::read(&path).unwrap().len()]).unwrap());
    check(49_999);
    assert_eq!(replica.log().matches("a local copy was fetched again").count(), 2, "{}", replica.log());
    assert!(layers.jobs("batch-runs").is_empty());
}
