//! Writes that S3 applies, but whose answers are lost.

use std::collections::HashSet;

use serde_json::json;

use crate::harness::{Deployment, NDJSON, Proxy, Server, eventually};

const TOTALS: &str = "SELECT * FROM totals";

fn start() -> (Proxy, Server) {
    let deployment = Deployment::new().without("DOVETAIL_KAFKA").without("DOVETAIL_REDIS");
    let proxy = Proxy::to(deployment.variable("AWS_ENDPOINT_URL"));
    let server = deployment.launch("batch,speed,serving").env("AWS_ENDPOINT_URL", &proxy.url("http")).start();
    server.define(&[
        "CREATE STREAM e (who TEXT, n BIGINT)",
        "CREATE STREAM doomed (n BIGINT)",
        "CREATE MATERIALIZED VIEW totals AS SELECT who, sum(n) AS n FROM e GROUP BY who",
    ]);
    (proxy, server)
}

/// The path in `request`, if it has this method and goes to `folder`.
fn path<'a>(request: &'a str, method: &str, folder: &str) -> Option<&'a str> {
    let path = request.strip_prefix(method)?.strip_prefix(' ')?.split(' ').next()?;
    path.contains(&format!("/{folder}/")).then_some(path)
}

#[test]
#[ignore = "needs MinIO"]
fn a_change_whose_answer_is_lost_is_confirmed_and_takes_effect_once() {
    let (proxy, mut server) = start();
    let mut written = HashSet::new();
    proxy.lose_replies(move |request| {
        let path = path(request, "PUT", "manifests").or_else(|| path(request, "PUT", "jobs"));
        path.is_some_and(|path| written.insert(path.to_owned()))
    });
    server.load("e", &[], r#"{"who": "ann", "n": 1} {"who": "bob", "n": 2}"#);
    server.assert("DELETE FROM e WHERE who = 'bob'", json!([[1]]));
    server.define(&["DROP STREAM doomed", "CREATE MATERIALIZED VIEW events AS SELECT count(*) AS n FROM e"]);
    server.assert("SELECT * FROM events", json!([[1]]));
    server.assert_in_every_layer(TOTALS, json!([["ann", 1]]));
    assert_eq!(server.jobs("loads").len(), 1);
}

#[test]
#[ignore = "needs MinIO"]
fn a_change_that_cannot_be_confirmed_is_not_called_refused() {
    let (proxy, server) = start();
    proxy.lose_replies(|request| path(request, "PUT", "manifests").is_some());
    server.sql("DROP STREAM doomed").assert_refused(500, &["may or may not"]);

    proxy.lose_replies(|request| path(request, "PUT", "jobs").is_some());
    let (headers, file) = ([NDJSON, ("Idempotency-Key", "june")], r#"{"who": "ann", "n": 1}"#);
    server.upload("e/loads", &headers, file).assert_refused(500, &["may or may not"]);
    proxy.lose_replies(|_| false);
    assert_eq!(server.load("e", &headers, file)["repeated"], true);
    server.assert(TOTALS, json!([["ann", 1]]));
    eventually("the stream is dropped", || server.sql("SELECT * FROM doomed").status != 200);
}

#[test]
#[ignore = "needs MinIO"]
fn every_kind_of_job_lands_once_when_its_commit_is_in_doubt() {
    let (proxy, server) = start();
    // A job's record names its commit just before that is made. The manifest then gets no answer, three times.
    let (mut named, mut to_lose) = (HashSet::new(), 0);
    proxy.lose_replies(move |request| {
        let commit = request.split_once(r#""commit":""#).and_then(|(_, rest)| rest.split('"').next());
        if commit.is_some_and(|commit| named.insert(commit.to_owned())) {
            to_lose = 3;
        }
        let is_lost = to_lose > 0 && path(request, "PUT", "manifests").is_some();
        to_lose -= i32::from(is_lost);
        is_lost
    });
    let load = server.load("e", &[], r#"{"who": "ann", "n": 1} {"who": "bob", "n": 2}"#);
    assert_eq!(load["accepted"], 2);
    server.assert("DELETE FROM e WHERE who = 'bob'", json!([[1]]));
    server.define(&["CREATE MATERIALIZED VIEW events AS SELECT count(*) AS n FROM e"]);
    server.full_run();
    server.assert(TOTALS, json!([["ann", 1]]));
    assert!(server.log().contains("a job is held up"));
}
