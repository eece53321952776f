//! Logs, metrics, the example alert rules and `dovetail status --check`.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{Launch, NDJSON, Server, eventually, stdout};
use crate::postgres::{connect, read_until};
use crate::shop::{self, BY_ITEM, SALES, sale};

/// The value of a series, which is named with all its labels.
#[track_caller]
pub fn metric(server: &Server, series: &str) -> f64 {
    let text = server.get("/metrics").text();
    let value = text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
    value.unwrap_or_else(|| panic!("no {series} in {text}")).parse().unwrap()
}

/// What `dovetail status --check` prints as it fails.
#[track_caller]
pub fn problems(server: &Server) -> String {
    let output = server.cli(&["status", "--check"]);
    assert!(!output.status.success());
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn metrics_follow_ingest_queries_runs_memory_and_disk() {
    let server = Launch::serve().flag("--pg-listen", "127.0.0.1:0").flag("--memory-limit", "1GiB").start();
    server.define(&[SALES, BY_ITEM]);
    server.upload("sales/events?on_error=skip", &[NDJSON], format!("{}\nbad\n", sale("nut", 1))).ok();
    server
        .upload("sales/loads?on_error=skip&wait=true", &[NDJSON], format!("{}\nbad\n", sale("nut", 1)))
        .ok();
    read_until(&mut connect(&server, &[(b'Q', b"SELECT 1\0")]), b'Z');
    assert_eq!(metric(&server, "dovetail_last_batch_landed_timestamp_seconds"), 0.0);
    server.full_run();
    for (series, value) in [
        (r#"ingested_events_total{stream="sales"}"#, 1),
        (r#"rejected_events_total{stream="sales"}"#, 1),
        (r#"events{stream="sales"}"#, 2),
        (r#"lag_events{stream="sales"}"#, 0),
        ("stored_rejects", 2),
        (r#"query_seconds_count{transport="http"}"#, 2),
        (r#"query_seconds_count{transport="postgres"}"#, 1),
        ("memory_limit_bytes", 1 << 30),
    ] {
        assert_eq!(metric(&server, &format!("dovetail_{series}")), f64::from(value), "{series}");
    }
    let value = |name| metric(&server, &format!("dovetail_{name}"));
    assert!(value("last_batch_landed_timestamp_seconds") > 1e9);
    assert!((1e6..1e10).contains(&value("resident_memory_bytes")));
    assert!((1.0..=value("disk_bytes")).contains(&value("disk_free_bytes")));
}

#[test]
fn every_series_in_the_alert_rules_is_served() {
    let server = shop::open();
    server.send("sales", json!([sale("nut", 1)]));
    let served = server.get("/metrics").text();
    let named: Vec<_> = include_str!("../deploy/alerts.yaml").split("dovetail_").skip(1).collect();
    assert!(named.len() > 10);
    // These exist for each source and each sink, whose own tests look for them.
    let is_of_a_connector =
        |rest: &&str| rest.starts_with("source_failing ") || rest.starts_with("sink_failing ");
    for rest in named.into_iter().filter(|rest| !is_of_a_connector(rest)) {
        let name = rest.split(|c: char| !c.is_ascii_lowercase() && c != '_').next().unwrap();
        let labels = rest[name.len()..].strip_prefix('{').and_then(|labels| labels.split('}').next());
        let exact = labels.filter(|labels| !labels.contains('~')).unwrap_or_default();
        let is_it = |line: &str| {
            let after = line.strip_prefix("dovetail_").and_then(|line| line.strip_prefix(name));
            after.is_some_and(|after| after.starts_with([' ', '{']) && after.contains(exact))
        };
        assert!(served.lines().any(is_it), "dovetail_{name} {exact}");
    }
}

#[test]
fn the_check_fails_while_a_view_or_the_last_run_has() {
    let server = shop::open();
    server.define(&["CREATE MATERIALIZED VIEW ratio AS SELECT sum(10 / units) AS total FROM sales"]);
    assert_eq!(stdout(server.cli(&["status", "--check"])), "ok\n");

    server.send("sales", json!([sale("nut", 0)]));
    assert!(problems(&server).starts_with("the view ratio has failed"));
    assert!(stdout(server.cli(&["status"])).contains("Problems\n  the view ratio has failed"));
    assert_eq!(metric(&server, r#"dovetail_problems{kind="view_failed"}"#), 1.0);
    server.post("/v1/batch-runs", json!({"wait": true})).ok();
    server.define(&["DROP MATERIALIZED VIEW ratio"]);
    assert!(problems(&server).starts_with("the last batch run failed"));

    server.full_run();
    assert_eq!(stdout(server.cli(&["status", "--check"])), "ok\n");
}

#[test]
fn the_check_fails_for_a_run_that_is_overdue_and_a_server_that_is_gone() {
    let mut server =
        Launch::serve().flag("--batch-schedule", "* * * * * *").flag("--batch-deadline", "0s").start();
    server.define(&[SALES, BY_ITEM]);
    eventually("a run is overdue", || server.get("/v1/status").ok()["problems"][0]["kind"] == "run_overdue");
    server.kill();
    assert!(!server.cli(&["status", "--check"]).status.success());
}

#[test]
fn the_log_can_be_lines_of_json_with_fields() {
    let launch = Launch::serve().flag("--log-format", "json").flag("--log", "dovetail=debug");
    let mut server = launch.start();
    server.get("/v1/views/none").error(404);
    assert!(server.terminate().success());
    let log = fs::read_to_string(server.folder().join("stderr")).unwrap();
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().all(|line| line["timestamp"].is_string() && line["level"].is_string()), "{log}");
    assert!(lines.iter().any(|line| line["route"] == "/v1/views/{view}" && line["status"] == 404), "{log}");
}
