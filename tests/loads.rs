//! Bulk loads.

use serde_json::json;

use crate::harness::{NDJSON, at, eventually, gzip, ndjson, parquet_file, repeating, stderr, stdout};
use crate::ingest::columnar_sales;
use crate::shop::{self, numbered, sale};

/// The same two sales in each format and compression: extension, content type, encoding and content.
fn files() -> Vec<(String, &'static str, Option<&'static str>, Vec<u8>)> {
    let csv = format!("ts,item,units\n{0},\"nut, small\",2\n{0},bolt,3\n", at(0));
    let json = ndjson(&[sale("nut, small", 2), sale("bolt", 3)]);
    let mut files =
        vec![("parquet".into(), "application/vnd.apache.parquet", None, parquet_file(&columnar_sales()))];
    for (extension, kind, text) in [("csv", "text/csv", csv), ("ndjson", "application/x-ndjson", json)] {
        files.push((format!("{extension}.gz"), kind, Some("gzip"), gzip(&text)));
        files.push((
            format!("{extension}.zst"),
            kind,
            Some("zstd"),
            zstd::encode_all(text.as_bytes(), 1).unwrap(),
        ));
        files.push((extension.into(), kind, None, text.into()));
    }
    files
}

#[test]
fn every_format_and_compression_loads_over_http() {
    let mut server = shop::open();
    for (extension, kind, encoding, content) in files() {
        let mut headers = vec![("Content-Type", kind)];
        headers.extend(encoding.map(|encoding| ("Content-Encoding", encoding)));
        assert_eq!(server.load("sales", &headers, content)["accepted"], 2, "{extension}");
    }
    server.assert("SELECT count(DISTINCT _load_id), max(ts) FROM sales", json!([[7, at(0)]]));
    server.assert_in_every_layer("SELECT * FROM by_item", json!([["nut, small", 14], ["bolt", 21]]));
    assert_eq!(server.jobs("loads").len(), 7);
}

#[test]
fn the_load_command_knows_each_file_by_its_content() {
    let mut server = shop::open();
    let mut names = Vec::new();
    for (extension, _, _, content) in files() {
        names.push(format!("june.{extension}"));
        server.write(&format!("june.{extension}"), &content);
        server.write(&format!("copy.{extension}"), &content);
    }
    let arguments: Vec<_> = ["load", "sales"].into_iter().chain(names.iter().map(String::as_str)).collect();
    stdout(server.cli(&arguments));
    server.restart();
    stdout(server.cli(&["load", "sales", "june.csv.gz", "copy.parquet"]));
    server.assert("SELECT * FROM by_item", json!([["nut, small", 14], ["bolt", 21]]));

    server.write("torn.csv", "ts,item,units\n2025-06-01,pin,1\n2025-06-01,pin,two\n");
    assert!(stderr(server.cli(&["load", "sales", "torn.csv"])).contains("units"));
    stdout(server.cli(&["load", "--skip-errors", "sales", "torn.csv"]));
    server.assert("SELECT units FROM by_item WHERE item = 'pin'", json!([[1]]));
}

#[test]
fn a_load_appears_all_at_once_in_streams_and_views() {
    let server = shop::open();
    // More than the decoder takes at a time.
    let file = format!("ts,item,units\n{}", "2025-06-01,nut,1\n".repeat(70_000));
    let read = || {
        let rows = server.rows("SELECT (SELECT coalesce(sum(units), 0) FROM by_item), count(*) FROM sales");
        assert!(rows == [[0, 0]] || rows == [[70_000, 70_000]], "{rows:?}");
    };
    repeating(&[&read], || server.load("sales", &[("Content-Type", "text/csv")], file));
    server.assert("SELECT * FROM by_item", json!([["nut", 70_000]]));
}

#[test]
fn a_failed_load_leaves_nothing_and_does_not_use_up_its_key() {
    let server = shop::open();
    let headers = [NDJSON, ("Idempotency-Key", "june")];
    let file = ndjson(&numbered(0..500)) + "{\"ts\": \"soon\"}\n";
    let mut torn = gzip(ndjson(&numbered(0..500)));
    torn.truncate(torn.len() / 2);
    let refused = server.upload("sales/loads?wait=true", &headers, &file).text();
    assert!(refused.contains("501"), "{refused}");
    server.upload("sales/loads?wait=true", &[NDJSON, ("Content-Encoding", "gzip")], torn);
    assert!(server.jobs("loads").iter().map(|load| &load["state"]).eq(["failed", "failed"]));
    server.assert("SELECT count(*) FROM sales", json!([[0]]));

    let load = server.upload("sales/loads?wait=true&on_error=skip", &headers, &file).ok();
    assert_eq!((&load["state"], &load["accepted"]), (&json!("landed"), &json!(500)));
    server.assert("SELECT count(*) FROM by_item", json!([[500]]));
    server.assert("SELECT line FROM system.rejects", json!([[501]]));
}

#[test]
fn a_load_that_races_a_kill_lands_once() {
    let mut server = shop::open();
    let (headers, file) = ([NDJSON, ("Idempotency-Key", "june")], ndjson(&numbered(0..10_000)));
    let load = server.upload("sales/loads", &headers, &file).ok();
    server.restart();
    eventually("the load is settled", || {
        matches!(server.job("loads", &load)["state"].as_str(), Some("landed" | "failed"))
    });
    assert_eq!(server.load("sales", &headers, &file)["accepted"], 10_000);
    server.assert("SELECT count(*), sum(units) FROM by_item", json!([[10_000, 10_000]]));
}
