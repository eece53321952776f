//! Input as people and spreadsheets save it, through each way in: a request, `dovetail ingest` and `dovetail load`.

use std::io::Write;
use std::process::Stdio;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int32Builder, MapBuilder, RecordBatch, StringBuilder};
use serde_json::{Value, json};

use crate::harness::{Launch, NDJSON, Server, eventually, files_holding, gzip, parquet_file, stderr, stdout};

const CSV: (&str, &str) = ("Content-Type", "text/csv");
const STREAM: &str = "CREATE STREAM sales (ts TIMESTAMP NOT NULL, item TEXT, price DECIMAL(8, 2))
    WITH (event_time = 'ts', time_zone = 'Europe/Berlin', null_values = '-')";
const TALLY: &str = "SELECT ts, item, price, count(*) FROM sales GROUP BY 1, 2, 3";

fn two_sales(copies: usize) -> Value {
    json!([
        ["2026-03-01T09:30:00Z", "café, large", "1234.50", copies],
        ["2026-07-01T10:00:00Z", "NA", null, copies]
    ])
}

/// Sends `content` in all three ways. `load` knows a file by its content, so each must be new.
fn send_each_way(server: &Server, headers: &[(&str, &str)], content: &[u8]) {
    server.upload("sales/events", headers, content).ok();
    server.write("file", content);
    stdout(server.cli(&["ingest", "sales", "file"]));
    stdout(server.cli(&["load", "sales", "file"]));
}

fn assert_each_gives_two_sales(headers: &[(&str, &str)], files: &[impl AsRef<[u8]>]) {
    let server = Server::with(&[STREAM]);
    for (sent, content) in (1..).zip(files) {
        println!("{}", content.as_ref().escape_ascii());
        send_each_way(&server, headers, content.as_ref());
        server.assert(TALLY, two_sales(3 * sent));
    }
}

#[test]
fn json_in_any_layout_gives_the_same_events() {
    let first = r#"{"ts": "2026-03-01T09:30:00Z", "item": "café, large", "price": 1234.5}"#;
    let second = r#"{"ts": "2026-07-01T10:00:00Z", "item": "NA"}"#;
    let pretty = |text: &str| serde_json::to_string_pretty(&text.parse::<Value>().unwrap()).unwrap();
    let spelt = |one: &str, other: &str| {
        format!(
            "{{\" TS\": {one}, \"Item\": \"caf\\u00e9, large\", \"PRICE\": \"1234.500\"}}\n\
             {{\"price\": null, \"item\": \"NA\", \"ts\": {other}}}"
        )
    };
    let files = [
        format!("\u{feff}\r\n{first}\r\n\r\n  {second}\r\n"),
        pretty(&format!("[{first},{second}]")),
        format!("{}\n{}", pretty(first), pretty(second)),
        spelt("1772357400", "\"1782900000000\""),
        spelt("1772357400000000", "1782900000000000000"),
        spelt("\"2026-03-01 15:00+0530\"", "\"2026-07-01T05:00:00-05:00:00\""),
        spelt("\"2026-03-01 10:30\"", "\"2026/7/1 12:00:00.000\""),
    ];
    assert_each_gives_two_sales(&[NDJSON], &files);
}

const CLEAN: &str = "ts,item,price\n2026-03-01 10:30,\"café, large\",1234.50\n2026-07-01 12:00,NA,\n";

#[test]
fn delimited_text_in_any_dialect_gives_the_same_events() {
    let files = [
        CLEAN,
        "\u{feff}Sales;;\r\n;;\r\nTS; Item ;Price\r\n2026-03-01 10:30;café, large;1.234,50\r\n;;\r\n2026-07-01 12:00;NA;NA\r\n",
        "price\tts\titem\t\n1,234.50\t2026-03-01 10:30\tcafé, large\t\n-\t2026-07-01 12:00\tNA\t\t\n\n",
        "\"ts\", \"item\", \"price\"\n2026-03-01 10:30, \"café, large\", 1234.5\n2026-07-01 12:00, NA, \n",
        "ts;item;price\n2026-03-01 10:30;café, large;1\u{a0}234,50\n2026-07-01 12:00;NA;n/a\n",
        "sep=,\r\"ts\",\"item\",\"price\"\r\"2026-03-01 10:30\",\"café, large\",\"1234.5\"\r\"2026-07-01 12:00\",\"NA\",\"\"",
    ];
    assert_each_gives_two_sales(&[CSV], &files);
}

#[test]
fn every_member_of_a_compressed_file_is_read() {
    let (start, end) = CLEAN.as_bytes().split_at(20);
    assert_each_gives_two_sales(&[CSV, ("Content-Encoding", "gzip")], &[[gzip(start), gzip(end)].concat()]);
    // pzstd puts a frame of no data before each other one.
    let frame = |part: &[u8]| {
        [&b"\x50\x2a\x4d\x18\x04\0\0\0\0\0\0\0"[..], &zstd::encode_all(part, 1).unwrap()].concat()
    };
    assert_each_gives_two_sales(&[CSV, ("Content-Encoding", "zstd")], &[[frame(start), frame(end)].concat()]);
}

#[test]
fn damaged_compression_fails_a_load_and_is_blamed_on_the_file() {
    let server = Server::with(&[STREAM]);
    let mut zstd = zstd::encode_all(CLEAN.as_bytes(), 1).unwrap();
    zstd[6] ^= 0x06;
    for file in [zstd, [gzip(CLEAN), b"trailing text".to_vec()].concat()] {
        let load = server.upload("sales/loads?wait=true", &[CSV], file).ok();
        assert!(load["state"] == "failed" && load["error"].as_str().unwrap().contains("damaged"), "{load}");
    }
}

#[test]
fn a_title_that_names_a_column_is_not_the_header_of_later_requests() {
    let server = Server::with(&[STREAM]);
    // Long enough for two requests.
    let row = format!("2026-03-01;{};2,5\n", "x".repeat(100_000));
    server.write("long.csv", format!("Item;all\nExported today\n\nts;item;price\n{}", row.repeat(50)));
    stdout(server.cli(&["ingest", "sales", "long.csv"]));
    server.assert("SELECT count(*), sum(price) FROM sales", json!([[50, "125.00"]]));
}

#[test]
fn live_text_may_pause_between_its_title_its_header_and_its_events() {
    let server = Server::with(&[STREAM]);
    let mut command = server.command(&["ingest", "sales"]);
    let child = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let requests = || {
        let metrics = server.get("/metrics").text();
        let counts =
            metrics.lines().filter(|line| line.contains("requests_total") && line.contains("/events"));
        counts.map(|line| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap()).sum::<usize>()
    };
    let lines =
        ["Exported today", "Item;all", "ts;item;price", "2026-03-01;a;2,5", "2026-03-01;b;1", "soon;c;1"];
    for (sent, line) in lines.into_iter().enumerate() {
        writeln!(child.stdin.as_ref().unwrap(), "{line}").unwrap();
        eventually("the line is sent", || requests() > sent);
    }
    let error = stderr(child.wait_with_output().unwrap());
    assert!(error.contains("2 events up to line 5") && error.contains("line 6:"), "{error}");
    server.assert("SELECT count(*), sum(price) FROM sales", json!([[2, "3.50"]]));
}

#[test]
fn what_is_unclear_is_refused_with_its_place_and_a_remedy_that_works() {
    let cases = [
        ("TIMESTAMP", "03/04/2026", "timestamp_format", "'%d/%m/%Y'", json!("2026-04-03T00:00:00Z")),
        ("DATE", "03.04.26", "timestamp_format", "'%d.%m.%y'", json!("2026-04-03")),
        ("TIMESTAMP", "86400", "epoch_unit", "'s'", json!("1970-01-02T00:00:00Z")),
        ("INT", "1.234", "decimal_mark", "','", json!(1234)),
        ("DOUBLE", "1.234", "decimal_mark", "'.'", json!(1.234)),
        ("DOUBLE", "1,234.5", "decimal_mark", "'.'", json!(1234.5)),
        ("INT", "#N/A", "null_values", "'#N/A'", Value::Null),
    ];
    let server = Server::with(&[]);
    for (n, (kind, text, option, value, expected)) in cases.into_iter().enumerate() {
        let (plain, mended) = (format!("plain{n}"), format!("mended{n}"));
        server.define(&[
            &format!("CREATE STREAM {plain} (k TEXT, c {kind})"),
            &format!("CREATE STREAM {mended} (k TEXT, c {kind}) WITH ({option} = {value})"),
        ]);
        let file = format!("Title\r\nk;c\r\n\r\na;{text}\r\n");
        let error = server.upload(&format!("{plain}/events"), &[CSV], &file).error(400);
        assert_eq!((&error["line"], &error["column"]), (&json!(4), &json!("c")), "{error}");
        server.write("file", &file);
        for command in ["ingest", "load"] {
            let error = stderr(server.cli(&[command, &plain, "file"]));
            assert!(["line 4", "\"c\"", text, option].iter().all(|word| error.contains(word)), "{error}");
        }
        server.upload(&format!("{mended}/events"), &[CSV], &file).ok();
        server.assert(&format!("SELECT c FROM {mended}"), json!([[expected]]));
    }
    server
        .upload("mended3/events", &[CSV], "k\tc\na\t2.00")
        .assert_refused(400, &["does not fit", "decimal_mark"]);
}

#[test]
fn a_skipped_or_repeated_local_time_takes_the_offset_from_before_the_change() {
    let server = Server::with(&[STREAM]);
    send_each_way(&server, &[CSV], b"ts,item\n2026-03-29 02:30,skipped\n2026-10-25 02:30,repeated\n");
    server.assert(
        TALLY,
        json!([["2026-03-29T01:30:00Z", "skipped", null, 3], ["2026-10-25T00:30:00Z", "repeated", null, 3]]),
    );
}

#[test]
fn each_way_in_keeps_its_skipped_events() {
    let mut server = Server::with(&[STREAM]);
    let file = format!("{CLEAN}2026-07-02,\"two\nlines\",1.999\nTotal,,1234.50\n");
    server.upload("sales/events?on_error=skip", &[CSV], &file).ok();
    server.write("file", &file);
    for command in ["ingest", "load"] {
        assert!(
            stdout(server.cli(&[command, "--skip-errors", "sales", "file"]))
                .contains("2 accepted, 2 rejected")
        );
    }
    server.assert(TALLY, two_sales(3));
    server.assert_in_every_layer(
        r#"SELECT line, "column", event, count(*) FROM system.rejects GROUP BY 1, 2, 3"#,
        json!([[4, "price", "2026-07-02,\"two\nlines\",1.999", 3], [6, "ts", "Total,,1234.50", 3]]),
    );
}

#[test]
fn a_retry_gets_its_first_reply_after_runs_trimming_and_restarts() {
    let mut server = Launch::serve().flag("--cleanup-grace", "0s").start();
    server.define(&[STREAM]);
    let send = |server: &Server| {
        let headers = [CSV, ("Idempotency-Key", "till-7")];
        let reply = server.upload("sales/events?on_error=skip", &headers, format!("{CLEAN}Total,,1\n")).ok();
        let offsets = reply["position"].as_str().unwrap().split_once('/').unwrap().1;
        json!([reply["accepted"], reply["rejected"], offsets])
    };
    let first = send(&server);
    server.restart();
    assert_eq!(send(&server), first);
    server.full_run();
    let log = server.data().join("log");
    eventually("the log is trimmed", || files_holding(&log, "café").is_empty());
    assert_eq!(send(&server), first);
    server.restart();
    assert_eq!(send(&server), first);
    server.assert(TALLY, two_sales(1));
    server.assert("SELECT count(*) FROM system.rejects", json!([[1]]));
}

#[test]
fn an_added_column_reads_earlier_values_as_a_declared_one_would_have() {
    let mut server = Server::with(&[
        "CREATE STREAM commas (k INT) WITH (decimal_mark = ',')",
        "CREATE STREAM unmarked (k INT)",
    ]);
    for stream in ["commas", "unmarked"] {
        let semicolons = "k;amount;note;tags\n1;1.234;1.234;[1]\n2;2,5;;\n3;1 234,5;;\n4;2.55;;\n";
        server.upload(&format!("{stream}/events"), &[CSV], semicolons).ok();
        server.load(stream, &[CSV], "k,amount\n5,\"1,234.5\"\n6,1.234\n");
        server.upload(&format!("{stream}/events"), &[NDJSON], r#"{"k": 7, "amount":  "1.234"}"#).ok();
        for column in ["amount DECIMAL(12, 3)", "note TEXT", "tags JSON"] {
            server.define(&[&format!("ALTER STREAM {stream} ADD COLUMN {column}")]);
        }
        let first = format!("SELECT note, tags, _extra ->> 'amount' FROM {stream} WHERE k = 1");
        server.assert(&first, json!([["1.234", "[1]", "1.234"]]));
    }
    server.assert_in_every_layer(
        "SELECT a.k, a.amount, b.amount FROM commas a JOIN unmarked b ON a.k = b.k",
        json!([
            [1, "1234.000", null],
            [2, "2.500", "2.500"],
            [3, "1234.500", "1234.500"],
            [4, null, "2.550"],
            [5, null, "1234.500"],
            [6, "1234.000", "1.234"],
            [7, "1.234", "1.234"],
        ]),
    );
}

#[test]
fn a_time_that_can_mean_only_one_thing_is_read_and_no_other() {
    let server =
        Server::with(&["CREATE STREAM e (sent TEXT, ts TIMESTAMP, day DATE) WITH (time_zone = '+02:00')"]);
    let noon = [
        "10 Mar 2026 14:00:00",
        "10th march 2026, 2:00 pm",
        "March 10, 2026 12:00 PM UTC",
        "Mar 10 2026 12:00AM -12:00",
        "10-MAR-2026 14:00:00.000",
        "10MAR2026:14:00:00",
        "2026-Mar-10 12:00:00Z",
        "Tue, 10 Mar 2026 12:00:00 GMT",
        "Tue, 10 Mar 2026 07:00:00 -0500 (EST)",
        "Tuesday, 10-Mar-26 12:00:00 GMT",
        "Tue Mar 10 14:00:00 2026",
        "Tue Mar 10 12:00:00 UTC 2026",
        "Tue Mar 10 13:00:00 2026 +0100",
        "Tue Mar 10 2026 13:00:00 GMT+0100 (Central European Standard Time)",
        "10/Mar/2026:13:00:00 +0100",
        "[10/Mar/2026:04:00:00 -0800]",
        "20260310T120000Z",
    ];
    let others = [
        ("Sunday, 06-Nov-94 08:49:37 GMT", "1994-11-06T08:49:37Z"),
        ("Sun Nov  6 08:49:37.25 1994", "1994-11-06T06:49:37.250Z"),
        ("1 Sept. 2026", "2026-08-31T22:00:00Z"),
    ];
    let times: Vec<_> = noon.map(|sent| (sent, "2026-03-10T12:00:00Z")).into_iter().chain(others).collect();
    server.send(
        "e",
        times.iter().map(|(sent, _)| json!({"sent": sent, "ts": sent, "day": "Mar 3, 2026"})).collect(),
    );
    server.assert(
        "SELECT * FROM e",
        times.iter().map(|(sent, meant)| json!([sent, meant, "2026-03-03"])).collect(),
    );

    for unclear in [
        "10 Mar 26",
        "10-Mar-26 12:00:00 GMT",
        "Mar 10 12:00:00",
        "Mar 2026",
        "Mar 102026",
        "25/03/2026",
        "30 Feb 2026",
        "10 Marc 2026",
        "Wed, 10 Mar 2026 12:00:00 GMT",
        "10 Mar 2026 12:00:00 CST",
        "10 Mar 2026 12:00:00 (CET)",
        "10 Mar 2026 12:00:00 GMT+1",
        "10 Mar 2026 13:00 PM",
        "10 Mar 2026 -05:00",
    ] {
        let reply = server.upload("e/events", &[NDJSON], json!({"ts": unclear}).to_string());
        reply.assert_refused(400, &["timestamp_format"]);
    }
}

#[test]
fn a_map_becomes_an_object_whatever_its_keys() {
    let mut maps = MapBuilder::new(None, Int32Builder::new(), StringBuilder::new());
    for entries in [Some(&[(1, Some("a")), (-2, None)][..]), Some(&[]), None] {
        for &(key, value) in entries.into_iter().flatten() {
            maps.keys().append_value(key);
            maps.values().append_option(value);
        }
        maps.append(entries.is_some()).unwrap();
    }
    let maps: ArrayRef = Arc::new(maps.finish());
    let batch = RecordBatch::try_from_iter([("m", maps.clone()), ("other", maps)]).unwrap();
    let server = Server::with(&["CREATE STREAM e (m JSON)"]);
    server.load("e", &[("Content-Type", "application/vnd.apache.parquet")], parquet_file(&batch));
    server.assert(
        "SELECT m, _extra FROM e",
        json!([
            [r#"{"1":"a","-2":null}"#, r#"{"other":{"1":"a","-2":null}}"#],
            ["{}", r#"{"other":{}}"#],
            [null, null]
        ]),
    );
}
