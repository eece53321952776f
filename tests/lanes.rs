//! A slow view holds up only its own streams: while it works, at a restart, and when it is dropped.

use std::sync::atomic::{AtomicI64, Ordering};
use std::thread;

use serde_json::{Value, json};

use crate::harness::{Feed, Launch, NDJSON, Reply, Server, at, eventually, ndjson, repeating};
use crate::postgres::{connect, read_until};

/// An event of this size keeps the view `slow` busy for far longer than any test runs.
const ENDLESS: i64 = 2_000_000;

/// `slow` takes the square of an event's `size` in steps, and gives the sum of the sizes. `sizes` is in its lane,
/// and `quick` in another.
fn open(flags: &[(&str, &str)]) -> Server {
    let launch = Launch::serve().flag("--pg-listen", "127.0.0.1:0");
    let server = flags.iter().fold(launch, |launch, (name, value)| launch.flag(name, value)).start();
    server.define(&[
        "CREATE STREAM hot (ts TIMESTAMP, size INT) WITH (event_time = 'ts')",
        "CREATE STREAM other (v INT)",
        "CREATE MATERIALIZED VIEW slow AS
            SELECT sum(levenshtein(repeat('a', a.size), repeat('b', b.size))) AS total
            FROM hot a JOIN hot b ON a.size = b.size AND b.ts BETWEEN a.ts AND a.ts + INTERVAL '1 hour'",
        "CREATE MATERIALIZED VIEW sizes AS SELECT count(*) AS n FROM hot",
        "CREATE MATERIALIZED VIEW quick AS SELECT count(*) AS n FROM other",
    ]);
    server
}

fn sized(size: i64) -> Value {
    json!({"ts": at(0), "size": size})
}

fn store(server: &Server, size: i64) -> Reply {
    server.upload("hot/events?wait=durable", &[NDJSON], ndjson(&[sized(size)]))
}

#[track_caller]
fn send_visibly(server: &Server, stream: &str, event: Value) {
    assert_eq!(server.send(stream, json!([event]))["visible"], true);
}

/// The offset in a reply's position of the stream that was the `number`th object to be created.
fn offset(reply: &Value, number: u64) -> i64 {
    let (_, offsets) = reply["position"].as_str().unwrap().split_once('/').unwrap();
    let offset = offsets.split(',').find_map(|entry| entry.strip_prefix(&format!("{number}:0:")));
    offset.map_or(0, |offset| offset.parse().unwrap())
}

#[test]
fn other_streams_take_writes_definitions_and_runs_while_a_view_is_slow() {
    let server = open(&[("--max-backlog", "1")]);
    send_visibly(&server, "hot", sized(3));
    store(&server, ENDLESS).ok();
    store(&server, 4).ok();
    store(&server, 5).assert_refused(429, &["hot", "--max-backlog"]);
    for count in 1..=5 {
        send_visibly(&server, "other", json!({"v": 1}));
        server.assert("SELECT n FROM quick", json!([[count]]));
    }

    server.define(&[
        "CREATE STREAM new (v INT)",
        "CREATE MATERIALIZED VIEW top AS SELECT max(v) AS v FROM new",
    ]);
    send_visibly(&server, "new", json!({"v": 7}));
    server.assert("SELECT v FROM top", json!([[7]]));

    // The run archives the slow lane's events too, which must not make them visible.
    server.run(json!({"views": ["quick"]}));
    assert_eq!(server.batch_rows("SELECT n FROM quick"), [[5]]);
    let hot = server.status("streams", "hot");
    assert_eq!((&hot["archived_events"], &hot["lag_events"]), (&json!(3), &json!(2)));
    let reply = server.sql("SELECT total, n, (SELECT sum(size) FROM hot) FROM slow, sizes").ok();
    assert_eq!((&reply["rows"], offset(&reply, 1)), (&json!([[3, 1, 3]]), 1));
}

#[test]
fn a_view_can_be_dropped_while_it_works() {
    let server = open(&[]);
    store(&server, ENDLESS).ok();
    server.define(&["DROP VIEW slow", "DROP VIEW sizes"]);
    server.sql("SELECT * FROM slow").assert_refused(400, &["no stream or view"]);
    send_visibly(&server, "hot", sized(1));
    server.assert("SELECT count(*) FROM hot", json!([[2]]));
}

#[test]
fn a_server_serves_while_a_view_recovers_and_the_view_can_be_dropped() {
    let mut server = open(&[]);
    send_visibly(&server, "other", json!({"v": 1}));
    store(&server, ENDLESS).ok();
    server.skip_readiness();
    server.restart();
    server.assert("SELECT sizes.n, quick.n FROM sizes, quick", json!([[1, 1]]));
    send_visibly(&server, "other", json!({"v": 1}));
    assert_eq!(server.status("views", "slow")["state"], "recovering");
    let problems = server.get("/v1/status").ok()["problems"].to_string();
    assert!(!problems.contains("slow"), "{problems}");
    server.get("/readyz").assert_refused(503, &["recovering"]);

    server.restart_with("--query-timeout", "1s");
    server.sql("SELECT * FROM slow").assert_refused(503, &["view slow", "catching up", "--query-timeout"]);
    server.define(&["DROP VIEW slow"]);
    eventually("the server is ready", || server.get("/readyz").status == 200);
}

#[test]
fn reads_wait_for_a_view_that_recovers() {
    const SIZE: i64 = 8000;
    let mut server = open(&[]);
    send_visibly(&server, "hot", sized(3));
    server.full_run();
    store(&server, SIZE).ok();
    server.skip_readiness();
    server.restart();
    thread::scope(|scope| {
        scope.spawn(|| server.assert("SELECT total FROM slow", json!([[SIZE + 3]])));
        scope.spawn(|| assert_eq!(Feed::open(&server, "slow").advance().1["rows"], json!([[SIZE + 3]])));
        scope.spawn(|| {
            let parse = (b'P', &b"\0SELECT total FROM slow WHERE total > $1\0\0\0"[..]);
            let mut socket = connect(&server, &[parse, (b'D', b"S\0"), (b'S', b"")]);
            assert_eq!(read_until(&mut socket, b'Z').0, "1tTZ");
        });
        let verified = server.post("/v1/verify", json!({"views": ["slow"]})).ok();
        let view = &verified["views"][0];
        assert_eq!((&view["rows"], &view["differing_rows"]), (&json!(1), &json!(0)), "{view}");
    });
}

#[test]
fn every_read_is_exact_while_runs_land_and_lanes_join_and_part() {
    let server = Server::with(&[
        "CREATE STREAM a (v BIGINT)",
        "CREATE STREAM b (v BIGINT) WITH (primary_key = 'v')",
        "CREATE MATERIALIZED VIEW of_a AS SELECT count(*) AS n, coalesce(sum(v), 0) AS total FROM a",
        "CREATE MATERIALIZED VIEW of_b AS SELECT count(*) AS n, coalesce(sum(v), 0) AS total FROM b",
    ]);
    // Each stream gets 0, 1, 2 and so on, so its offset alone says what its views must hold.
    let sent = [AtomicI64::new(0), AtomicI64::new(0)];
    let write = |stream, sent: &AtomicI64| {
        send_visibly(&server, stream, json!({"v": sent.fetch_add(1, Ordering::SeqCst)}));
    };
    let read = || {
        let reply = server.sql("SELECT of_a.*, of_b.n AS m, of_b.total AS rest FROM of_a, of_b").ok();
        let [a, b] = [1, 2].map(|stream| offset(&reply, stream));
        assert_eq!(reply["rows"], json!([[a, a * (a - 1) / 2, b, b * (b - 1) / 2]]));
        [a, b]
    };
    let tasks: [&(dyn Fn() + Sync); 3] = [&|| write("a", &sent[0]), &|| write("b", &sent[1]), &|| {
        read();
    }];
    repeating(&tasks, || {
        for _ in 0..2 {
            server.full_run();
            server.define(&[
                "CREATE MATERIALIZED VIEW pairs AS SELECT count(*) AS n FROM a JOIN b ON a.v = b.v",
            ]);
            server.incremental_run();
            let reply = server.sql("SELECT n FROM pairs").ok();
            assert_eq!(reply["rows"], json!([[offset(&reply, 1).min(offset(&reply, 2))]]));
            server.define(&["DROP VIEW pairs"]);
            server.run(json!({"views": ["of_a"]}));
        }
    });
    assert_eq!(read(), sent.map(AtomicI64::into_inner));
}
