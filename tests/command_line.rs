//! The client commands and the demo.

use std::fs::{self, File};

use serde_json::json;

use crate::harness::{
    Launch, Running, Server, assert_rows, eventually, ndjson, read_parquet, rows_of, stderr, stdout,
};
use crate::shop::{self, BY_ITEM, SALES, sale};

#[test]
fn sql_prints_each_format() {
    let server = shop::open();
    server.send("sales", json!([sale("nut, small", 42)]));
    let query = |format| server.cli(&["sql", "--format", format, "SELECT * FROM by_item"]);
    assert!(stdout(query("csv")).lines().eq(["item,units", "\"nut, small\",42"]));
    for format in ["table", "json"] {
        let text = stdout(query(format));
        assert!(["units", "nut, small", "42"].iter().all(|part| text.contains(part)), "{text}");
    }
    assert_rows(&rows_of(&read_parquet(query("parquet").stdout)), &json!([["nut, small", 42]]), "parquet");

    let failure = server.cli(&["sql", "SELECT colour FROM by_item"]);
    assert!(failure.stdout.is_empty() && stderr(failure).contains("colour"));
}

#[test]
fn sql_without_a_query_reads_statements_from_its_input() {
    let server = Server::with(&[]);
    let script = format!("{SALES};\nSELECT count(*) + 41 AS answer,\n ';' AS mark FROM sales;\n");
    assert!(stdout(server.cli_with_input(&["sql", "--format", "csv"], &script)).contains("41,;"));
}

#[test]
fn apply_changes_only_what_differs_and_drops_nothing() {
    let server = Server::with(&["CREATE STREAM unrelated (n INT)"]);
    server.write("schema.sql", format!("-- The shop; first version.\n{SALES};\n{BY_ITEM};\n"));
    stdout(server.cli(&["apply", "schema.sql"]));
    server.send("sales", json!([sale("nut", 2), sale("nut", 5)]));
    let backfills = server.jobs("backfills").len();
    stdout(server.cli(&["apply", "schema.sql"]));
    assert_eq!(server.jobs("backfills").len(), backfills);

    let (sales, by_item) = (SALES.replace("BIGINT", "BIGINT, till TEXT"), BY_ITEM.replace("sum", "max"));
    server.write("schema.sql", format!("{sales};\n{by_item};\n"));
    assert!(stdout(server.cli(&["apply", "--dry-run", "schema.sql"])).contains("by_item"));
    server.assert("SELECT * FROM by_item", json!([["nut", 7]]));
    stdout(server.cli(&["apply", "schema.sql"]));
    server.assert("SELECT * FROM by_item", json!([["nut", 5]]));
    server.assert("SELECT count(*), count(till) FROM sales", json!([[2, 0]]));
    server.assert("SELECT count(*) FROM unrelated", json!([[0]]));
}

#[test]
fn apply_changes_nothing_when_a_later_statement_is_wrong() {
    let server = Server::with(&[]);
    server.write("schema.sql", format!("{SALES};\nCREATE MATERIALIZED VIEW v AS SELECT colour FROM sales;"));
    assert!(stderr(server.cli(&["apply", "schema.sql"])).contains("colour"));
    assert!(!server.sql("SHOW STREAMS").text().contains("sales"));
    assert!(stderr(server.cli(&["apply", "absent.sql"])).contains("absent.sql"));
}

#[test]
fn ingest_takes_files_and_standard_input() {
    let server = shop::open();
    server.write("sales.csv", "ts,item,units\n2025-06-01,nut,1\n");
    stdout(server.cli(&["ingest", "sales", "sales.csv"]));
    stdout(server.cli_with_input(&["ingest", "sales"], &ndjson(&[sale("nut", 10)])));
    let bad = ndjson(&[json!({"ts": "2025-06-01", "units": "many"}), sale("nut", 100)]);
    assert!(stderr(server.cli_with_input(&["ingest", "sales"], &bad)).contains("units"));
    server.assert("SELECT * FROM by_item", json!([["nut", 11]]));
    stdout(server.cli_with_input(&["ingest", "--skip-errors", "sales"], &bad));
    server.assert("SELECT * FROM by_item", json!([["nut", 111]]));
}

#[test]
fn batch_status_and_verify_report_on_each_view() {
    let server = shop::open();
    server.send("sales", json!([sale("nut", 1)]));
    assert!(stdout(server.cli(&["batch"])).contains("by_item"));
    assert_eq!(server.batch_rows("SELECT units FROM by_item"), [[1]]);
    server.send("sales", json!([sale("pin", 1)]));
    for command in ["status", "verify"] {
        assert!(stdout(server.cli(&[command])).contains("by_item"), "{command}");
    }
    let report = server.post("/v1/verify", json!({"views": ["by_item"]})).ok();
    assert_eq!([&report["views"][0]["rows"], &report["views"][0]["differing_rows"]], [2, 0]);
}

#[test]
fn follow_prints_changes_as_they_happen() {
    let server = shop::open();
    server.send("sales", json!([sale("earlier", 1)]));
    let path = server.folder().join("followed");
    let _follower = Running::new(server.command(&["follow", "by_item"]).stdout(File::create(&path).unwrap()));
    let printed = |text| fs::read_to_string(&path).unwrap().contains(text);
    eventually("the snapshot is printed", || printed("earlier"));
    server.send("sales", json!([sale("later", 1)]));
    eventually("the change is printed", || printed("later"));
}

#[test]
fn the_demo_serves_live_views_that_verify() {
    let mut server = Launch::new("demo").start();
    let events = || {
        let status = server.get("/v1/status").ok();
        status["streams"]
            .as_array()
            .unwrap()
            .iter()
            .map(|stream| stream["events"].as_u64().unwrap())
            .sum::<u64>()
    };
    let history = events();
    eventually("traffic arrives", || events() > history);
    let status = server.get("/v1/status").ok();
    assert!(status["views"].as_array().unwrap().len() >= 3, "{status}");
    stdout(server.cli(&["verify"]));
    assert_eq!(server.terminate().code(), Some(0));
}
