//! Events over HTTP: formats, bad events and retries.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int32Array, RecordBatch, StringArray, TimestampMillisecondArray};
use serde_json::json;

use crate::harness::{NDJSON, Server, arrow_stream, at, gzip, ndjson, parquet_file};
use crate::shop::{self, sale};

/// Two sales, with other types, spellings and order than the stream declares.
pub fn columnar_sales() -> RecordBatch {
    let times = TimestampMillisecondArray::from(vec![1_748_736_000_000; 2]).with_timezone("UTC");
    RecordBatch::try_from_iter([
        ("Units", Arc::new(Int32Array::from(vec![2, 3])) as ArrayRef),
        ("ts", Arc::new(times)),
        ("item", Arc::new(StringArray::from(vec!["nut, small", "bolt"]))),
    ])
    .unwrap()
}

#[test]
fn every_format_gives_the_same_events() {
    let server = shop::open();
    let events = [sale("nut, small", 2), sale("bolt", 3)];
    let time = at(0);
    let csv = format!("item,ts,units\n\"nut, small\",{time},2\nbolt,{time},3\n");
    let tsv = format!("units\titem\tts\n2\tnut, small\t{time}\n3\tbolt\t{time}\n");
    let bodies: [(&str, Option<&str>, Vec<u8>); 9] = [
        ("application/x-ndjson", None, ndjson(&events).into()),
        ("application/x-www-form-urlencoded", None, ndjson(&events).into()),
        ("application/json; charset=utf-8", None, serde_json::to_vec_pretty(&events).unwrap()),
        ("application/x-ndjson", Some("gzip"), gzip(ndjson(&events))),
        ("text/csv", None, csv.clone().into()),
        ("text/csv", Some("zstd"), zstd::encode_all(csv.as_bytes(), 1).unwrap()),
        ("text/tab-separated-values", None, tsv.into()),
        ("application/vnd.apache.arrow.stream", None, arrow_stream(&columnar_sales())),
        ("application/vnd.apache.parquet", None, parquet_file(&columnar_sales())),
    ];
    for (sent, (kind, encoding, body)) in (1..).zip(bodies) {
        let mut headers = vec![("Content-Type", kind)];
        headers.extend(encoding.map(|encoding| ("Content-Encoding", encoding)));
        assert_eq!(server.upload("sales/events", &headers, body).ok()["accepted"], 2, "{headers:?}");
        server.assert("SELECT * FROM by_item", json!([["nut, small", 2 * sent], ["bolt", 3 * sent]]));
    }
    server.assert("SELECT DISTINCT ts FROM sales", json!([[time]]));
}

#[test]
fn every_type_comes_back_as_it_was_sent() {
    let mut server =
        Server::with(&["CREATE STREAM things (yes BOOLEAN, small INT, big BIGINT, ratio DOUBLE,
        price DECIMAL(30, 4), label TEXT, day DATE, moment TIMESTAMP)"]);
    let (price, moment) = ("12345678901234567890123456.7891", "2025-06-01T10:11:12.131415Z");
    server.send(
        "things",
        json!([
            {"yes": true, "small": i32::MIN, "big": i64::MAX, "ratio": 0.1, "price": price,
             "label": "𠮷 \"quoted\"\n", "day": "1969-12-31", "moment": moment},
            {"yes": false},
        ]),
    );
    server.assert_in_every_layer(
        "SELECT * FROM things",
        json!([
            [true, i32::MIN, i64::MAX, 0.1, price, "𠮷 \"quoted\"\n", "1969-12-31", moment],
            [false, null, null, null, null, null, null, null],
        ]),
    );
}

#[test]
fn a_bad_event_is_located_and_nothing_of_its_request_is_stored() {
    let mut server = shop::open();
    let faults = [
        (json!({"ts": at(0), "units": 2.5}), "units"),
        (json!({"ts": at(0), "units": [1]}), "units"),
        (json!({"ts": "last Tuesday", "units": 1}), "ts"),
        (json!({"ts": null, "units": 1}), "ts"),
    ];
    for (event, column) in faults {
        let body = ndjson(&[sale("nut", 1), sale("nut", 1), event, sale("nut", 1)]);
        let error = server.upload("sales/events", &[NDJSON], body).error(400);
        assert_eq!((&error["line"], &error["column"]), (&json!(3), &json!(column)), "{error}");
    }
    let csv = "ts,units\n2025-06-01,1\n2025-06-01,one\n";
    let error = server.upload("sales/events", &[("Content-Type", "text/csv")], csv).error(400);
    assert_eq!((&error["line"], &error["column"]), (&json!(3), &json!("units")), "{error}");
    server.upload("sales/events", &[NDJSON], format!("{}\n{{\"ts\": ", sale("nut", 1))).error(400);
    server
        .upload("sales/events", &[("Content-Type", "application/vnd.apache.arrow.stream")], "nuts")
        .error(400);
    server.upload("returns/events", &[NDJSON], "{}").assert_refused(404, &["returns"]);
    server.assert_in_every_layer("SELECT count(*) FROM sales", json!([[0]]));
}

#[test]
fn an_event_that_matches_no_column_is_refused() {
    let server = Server::with(&["CREATE STREAM notes (body TEXT)"]);
    let error = server
        .upload(
            "notes/events",
            &[NDJSON],
            r#"{"bodY": "kept"}
{"boddy": "misspelt"}"#,
        )
        .error(400);
    assert_eq!(error["line"], 2);
}

#[test]
fn skipped_events_are_kept_whole() {
    let mut server = shop::open();
    let bad = json!({"ts": at(0), "item": "nut", "units": "a few"});
    let body = ndjson(&[sale("nut", 1), bad.clone(), sale("nut", 2)]);
    let receipt = server.upload("sales/events?on_error=skip", &[NDJSON], body).ok();
    assert_eq!(receipt["accepted"], 2);
    assert_eq!(receipt["rejected"][0]["line"], 2);
    server.assert("SELECT * FROM by_item", json!([["nut", 3]]));
    server.assert_in_every_layer(
        r#"SELECT stream, line, "column", event FROM system.rejects"#,
        json!([["sales", 2, "units", bad.to_string()]]),
    );
}

#[test]
fn an_idempotency_key_outlives_the_log_that_held_it() {
    let mut server = shop::open();
    let send = |server: &Server| {
        server
            .upload("sales/events", &[NDJSON, ("Idempotency-Key", "till-7")], ndjson(&[sale("nut", 4)]))
            .ok()
    };
    send(&server);
    server.full_run();
    server.restart();
    assert_eq!(send(&server)["accepted"], 1);
    server.assert("SELECT * FROM by_item", json!([["nut", 4]]));
}

#[test]
fn a_query_can_wait_for_the_position_of_a_durable_write() {
    let server = shop::open();
    for total in 1..=10 {
        let receipt = server.upload("sales/events?wait=durable", &[NDJSON], ndjson(&[sale("nut", 1)])).ok();
        let query = json!({"sql": "SELECT units FROM by_item", "after": receipt["position"]});
        assert_eq!(server.post("/v1/sql", query).rows(), [[total]]);
    }
}

#[test]
fn stream_options_govern_how_values_are_read() {
    let server = Server::with(&["CREATE STREAM readings (ts TIMESTAMP, level INT)
        WITH (event_time = 'ts', time_zone = 'Asia/Kolkata', epoch_unit = 'ms', null_values = '-')"]);
    server
        .upload("readings/events", &[("Content-Type", "text/csv")], "ts,level\n2025-06-01 05:30:00,-\n")
        .ok();
    server.send("readings", json!([{"ts": 60_000, "level": "7"}]));
    server.assert("SELECT * FROM readings", json!([[at(0), null], ["1970-01-01T00:01:00Z", 7]]));
}

#[test]
fn a_stream_s_delimiter_settles_an_ambiguous_header() {
    let server = Server::with(&["CREATE STREAM s (a TEXT, b TEXT) WITH (delimiter = ';')"]);
    server.upload("s/events", &[("Content-Type", "text/csv")], "a;b;c,a,b\n1,5;2;x,y\n").ok();
    server.assert("SELECT a, b FROM s", json!([["1,5", "2"]]));
}
