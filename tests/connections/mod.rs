//! Sources and sinks, against the real services.

mod avro;
mod debezium;
mod mirrors;
mod replication;
mod webhooks;

use crate::harness::{Client, eventually};

/// Waits until the first of the status's `sources` or `sinks` has an error with these words, and no password.
#[track_caller]
fn await_error(server: &Client, kind: &str, words: &str) {
    eventually(&format!("the status says {words}"), || {
        let status = server.get("/v1/status").ok();
        assert!(!status.to_string().contains("s3cret"), "{status}");
        status[kind][0]["error"].as_str().is_some_and(|error| error.contains(words))
    });
}
