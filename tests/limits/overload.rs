//! What all requests together may hold. Past it they are told to try again, and can once there is room.

use std::io::Write;
use std::net::TcpStream;

use serde_json::json;

use super::{
    ENDLESS, assert_postgres_refuses, begin_http, begin_postgres, post_head, read_until_closed, sent, shop,
};
use crate::harness::{Feed, NDJSON, Reply, Server, eventually, ndjson};
use crate::monitoring::metric;
use crate::postgres::{connect, read_until};
use crate::shop::{numbered, sale};

#[track_caller]
fn await_use(server: &Server, limit: &str, test: impl Fn(f64) -> bool) {
    eventually(limit, || test(metric(server, &format!("dovetail_limit_used{{limit=\"{limit}\"}}"))));
}

#[track_caller]
fn assert_busy(reply: Reply, flag: &str) {
    reply.assert_refused(429, &[flag]);
    assert!(reply.headers.contains_key("retry-after"));
}

#[test]
fn queries_past_the_limit_are_refused_and_ingest_goes_on() {
    let server = shop(&[("--max-queries", "2"), ("--query-timeout", "1h")]);
    let running = [begin_http(&server, ENDLESS), begin_postgres(&server, ENDLESS)];
    await_use(&server, "queries", |used| used == 2.0);
    assert_busy(server.sql("SELECT 1"), "--max-queries");
    assert_busy(server.get("/v1/views/by_item"), "--max-queries");
    assert_postgres_refuses(&server, "SELECT 1", "53000", "--max-queries");
    assert_eq!(metric(&server, "dovetail_limit_refusals_total{limit=\"queries\"}"), 3.0);
    server.send("sales", json!([sale("nut", 1)]));

    drop(running);
    await_use(&server, "queries", |used| used == 0.0);
    server.assert("SELECT * FROM by_item", json!([["nut", 1]]));
}

#[test]
fn feeds_past_the_limit_are_refused() {
    let server = shop(&[("--max-feeds", "1")]);
    let feed = Feed::open(&server, "by_item");
    assert_busy(server.get("/v1/views/by_item/changes"), "--max-feeds");
    drop(feed);
    await_use(&server, "feeds", |used| used == 0.0);
    assert_eq!(Feed::open(&server, "by_item").advance().0, "snapshot");
}

#[test]
fn connections_past_the_limit_are_told_so_and_probes_are_answered() {
    let mut server = shop(&[]);
    server.skip_readiness();
    server.restart_with("--max-connections", "2");
    let held = [sent(&server, ""), sent(&server, ""), connect(&server, &[]), connect(&server, &[])];
    assert_busy(server.sql("SELECT 1"), "--max-connections");
    assert_eq!(server.get("/healthz").status, 200);
    let mut socket = TcpStream::connect(format!("127.0.0.1:{}", server.postgres_port())).unwrap();
    socket.write_all(b"\0\0\0\x10\0\x03\0\0user\0u\0\0").unwrap();
    let error = read_until(&mut socket, b'E').1;
    assert!(error.contains("53300") && error.contains("--max-connections"), "{error:?}");

    drop(held);
    await_use(&server, "postgres_connections", |used| used == 0.0);
    connect(&server, &[]);
    eventually("a query gets in", || server.sql("SELECT 1").status == 200);
}

#[test]
fn bodies_past_their_memory_are_refused_and_nothing_of_them_is_stored() {
    let server = shop(&[("--max-ingest-memory", "16KiB"), ("--max-json-memory", "16KiB")]);
    let unfinished = |path| sent(&server, &(post_head(path, 20_000) + &" ".repeat(16_000)));
    let held = [unfinished("/v1/streams/sales/events"), unfinished("/v1/sql")];
    await_use(&server, "ingest_memory", |used| used == 16_000.0);
    await_use(&server, "json_memory", |used| used == 16_000.0);
    let events = ndjson(&numbered(0..1000));
    assert_busy(server.upload("sales/events", &[NDJSON], &events), "--max-ingest-memory");
    assert_busy(server.upload("sales/loads", &[NDJSON], &events), "--max-ingest-memory");
    assert_busy(server.sql("SELECT repeat('x', 100000)"), "--max-json-memory");

    drop(held);
    await_use(&server, "ingest_memory", |used| used == 0.0);
    await_use(&server, "json_memory", |used| used == 0.0);
    // A request that is alone may be larger than the memory.
    server.upload("sales/events", &[NDJSON], &events).ok();
    assert_eq!(server.rows("SELECT * FROM sales").len(), 1000);
}

#[test]
fn a_silent_client_loses_its_connection() {
    let mut server = shop(&[]);
    server.restart_with("--idle-timeout", "1s");
    let [unused, answered, stalled] = [
        String::new(),
        "GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n".into(),
        post_head("/v1/streams/sales/events", 100) + "{",
    ]
    .map(|text| sent(&server, &text));
    assert_eq!(read_until_closed(unused), "");
    assert!(read_until_closed(answered).ends_with("ok\n"));
    let mut reply = std::io::BufReader::new(stalled);
    let mut text = Vec::new();
    std::io::BufRead::read_until(&mut reply, b'}', &mut text).unwrap();
    assert!(String::from_utf8(text).unwrap().contains("--idle-timeout"));
}

#[test]
fn deltas_stay_within_their_share_of_memory() {
    let mut server = shop(&[("--memory-limit", "16MiB")]);
    let padding = "x".repeat(2000);
    let share = f64::from(4 << 20);
    // Each request alone makes a delta of more than the share, and half of its keys are those of the last.
    for part in 0..10 {
        let items = (part * 600..(part + 2) * 600).map(|n| sale(&format!("{n} {padding}"), 1));
        server.send("sales", items.collect());
        assert!(metric(&server, "dovetail_delta_memory_bytes") <= share);
        server.assert(
            "SELECT count(*), sum(units) FROM by_item",
            json!([[(part + 2) * 600, (part + 1) * 1200]]),
        );
    }
    server.restart();
    assert!(metric(&server, "dovetail_delta_memory_bytes") <= share);
    server.assert("SELECT count(*), sum(units) FROM by_item", json!([[6600, 12_000]]));
}

#[test]
fn writers_are_refused_while_the_speed_layer_is_behind() {
    let server = shop(&[("--max-backlog", "10")]);
    server.define(&["CREATE MATERIALIZED VIEW slow AS SELECT max(md5(repeat(item, 300))) AS m FROM sales"]);
    let (events, mut stored) = (ndjson(&numbered(0..2000)), 0);
    eventually("a writer is refused", || {
        let reply = server.upload("sales/events?wait=durable", &[NDJSON], &events);
        if reply.status == 200 {
            stored += 2000;
            return false;
        }
        assert_busy(reply, "--max-backlog");
        // The speed layer may have caught up since.
        metric(&server, r#"dovetail_problems{kind="backlog"}"#) == 1.0
    });
    await_use(&server, "backlog", |used| used == 0.0);
    server.send("sales", json!([sale("nut", 1)]));
    assert_eq!(server.number("SELECT sum(units) FROM by_item"), stored + 1);
}
