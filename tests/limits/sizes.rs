//! What one request may hold or ask for.

use serde_json::json;

use super::{assert_too_large_on_both, begin_postgres, post_head, sent, shop};
use crate::harness::{NDJSON, gzip, ndjson};
use crate::postgres::read_until;
use crate::shop::{numbered, sale};

#[test]
fn a_request_is_measured_after_decompression_and_a_load_has_no_limit() {
    let server = shop(&[("--max-request-size", "8KiB")]);
    let large = ndjson(&numbered(0..500));
    server.upload("sales/events", &[NDJSON], &large).assert_refused(413, &["--max-request-size"]);
    let small = gzip(&large);
    assert!(small.len() < 8192);
    let reply = server.upload("sales/events", &[NDJSON, ("Content-Encoding", "gzip")], small);
    reply.assert_refused(413, &["decompressed", "--max-request-size"]);

    // A length that is past the limit is refused on its word, before any of the body.
    let mut status = [0; 12];
    let mut socket = sent(&server, &post_head("/v1/streams/sales/events", 1 << 40));
    std::io::Read::read_exact(&mut socket, &mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 413");

    server.load("sales", &[NDJSON], large);
    assert_eq!(server.number("SELECT count(*) FROM sales"), 500);
}

#[test]
fn an_event_that_is_too_long_is_refused_by_line() {
    let server = shop(&[("--max-event-size", "1KiB")]);
    let long = "x".repeat(1100);
    let json = ndjson(&[sale("nut", 1), sale(&long, 1)]);
    server.upload("sales/events", &[NDJSON], &json).assert_refused(413, &["line 2", "--max-event-size"]);
    let csv = format!("ts,item\n2026-03-01,{long}\n");
    let reply = server.upload("sales/events", &[("Content-Type", "text/csv")], csv);
    reply.assert_refused(413, &["line 2", "--max-event-size"]);
    let load = server.upload("sales/loads?wait=true", &[NDJSON], json).ok();
    assert!(load["error"].as_str().unwrap().contains("--max-event-size"), "{load}");
    server.send("sales", json!([sale(&long[..900], 1)]));
    assert_eq!(server.number("SELECT count(*) FROM sales"), 1);
}

#[test]
fn an_event_that_is_nested_too_deeply_is_a_bad_event() {
    let event = |levels: usize| {
        let (open, close) = ("[".repeat(levels), "]".repeat(levels));
        format!(r#"{{"ts": "2026-03-01", "item": "[[\"[[[[", "more": {open}1{close}}}"#) + "\n"
    };
    let mut server = shop(&[]);
    server.upload("sales/events", &[NDJSON], event(200)).ok();
    server.upload("sales/events", &[NDJSON], event(100_000)).assert_refused(400, &["nested", "200"]);

    server.restart_with("--max-event-nesting", "3");
    server.upload("sales/events", &[NDJSON], event(4)).assert_refused(400, &["--max-event-nesting"]);
    let reply = server.upload("sales/events?on_error=skip", &[NDJSON], event(4) + &event(3)).ok();
    assert_eq!((&reply["accepted"], &reply["rejected"][0]["line"]), (&json!(1), &json!(1)));
    assert_eq!(server.number("SELECT count(*) FROM sales"), 2);
}

#[test]
fn sql_is_limited_in_size_and_nesting_but_stored_views_stay() {
    let nested = |levels: usize| format!("{}units{}", "abs(".repeat(levels), ")".repeat(levels));
    let mut server = shop(&[("--max-sql-size", "2MiB")]);
    assert_eq!(server.number(&format!("SELECT 1 /* {} */", "x".repeat(1_500_000))), 1);
    assert_too_large_on_both(&server, &format!("SELECT {} FROM sales", nested(20_000)), "--max-sql-nesting");
    let long = format!("CREATE VIEW deep AS SELECT {} /* {:2000} */ AS n FROM sales", nested(9), "");
    server.define(&[&long]);

    server.restart_with("--max-sql-size", "1KiB");
    server.restart_with("--max-sql-nesting", "4");
    assert_too_large_on_both(&server, &format!("SELECT '{:2000}'", ""), "--max-sql-size");
    assert_too_large_on_both(&server, &format!("SELECT {} FROM sales", nested(5)), "--max-sql-nesting");
    server.post("/v1/schema", json!({"sql": long})).assert_refused(413, &["--max-sql-size"]);
    server.send("sales", json!([sale("nut", -3)]));
    server.assert(&format!("SELECT {}, '(((((' FROM sales", nested(4)), json!([[3, "((((("]]));
    server.assert("SELECT * FROM deep", json!([[3]]));
}

#[test]
fn a_json_result_is_limited_and_a_streamed_one_is_not() {
    let server = shop(&[("--max-result-rows", "10"), ("--max-result-size", "1KiB")]);
    server.send("sales", numbered(0..11).into());
    assert_eq!(server.rows("SELECT * FROM by_item LIMIT 10").len(), 10);
    let all = "SELECT * FROM by_item";
    server.sql(all).assert_refused(413, &["--max-result-rows"]);
    server.get("/v1/views/by_item/changes").assert_refused(413, &["--max-result-rows"]);
    server.sql("SELECT repeat('x', 2000)").assert_refused(413, &["--max-result-size"]);
    assert_eq!(server.export(all, "text/csv").text().lines().count(), 12);
    assert_eq!(read_until(&mut begin_postgres(&server, all), b'C').1, "SELECT 11\0");
}
