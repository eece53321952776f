//! What Postgres has no counterpart of: arrival, computed columns, routing and the forms of HTTP.

use serde_json::json;

use crate::harness::Server;

const EVENTS: &str = "CREATE STREAM e (ts TIMESTAMP NOT NULL, k TEXT, v BIGINT) WITH (event_time = 'ts')";

#[test]
fn the_order_of_arrival_passes_through_views_and_breaks_the_ties_of_windows() {
    let server = Server::with(&[
        EVENTS,
        "CREATE MATERIALIZED VIEW copy AS SELECT k FROM e",
        "CREATE MATERIALIZED VIEW latest AS SELECT last_value(k) AS k FROM copy",
    ]);
    for key in ["m", "z", "a", "q"] {
        server.send("e", json!([{"ts": "2026-03-10T12:00:00Z", "k": key}]));
        if key == "z" {
            server.full_run();
        }
    }
    server.assert("SELECT k FROM latest", json!([["q"]]));
    server.assert("SELECT last_value(k), string_agg(k, '') FROM copy", json!([["q", "mzaq"]]));
    server.assert(
        "SELECT k, row_number() OVER w, lag(k) OVER w, last_value(k) OVER w FROM e WINDOW w AS (ORDER BY ts)",
        json!([["m", 1, null, "q"], ["z", 2, "m", "q"], ["a", 3, "z", "q"], ["q", 4, "a", "q"]]),
    );
}

#[test]
fn a_request_has_its_own_zone_and_views_stay_in_utc() {
    let server = Server::with(&[
        EVENTS,
        "CREATE MATERIALIZED VIEW hourly AS SELECT date_trunc('hour', ts) AS hour, sum(v) AS total FROM e GROUP BY 1",
        "CREATE VIEW days AS SELECT DISTINCT ts::DATE AS day FROM e",
    ]);
    server.send("e", json!([{"ts": "2026-03-10T14:59:59Z", "v": 1}, {"ts": "2026-03-10T15:00:00Z", "v": 2}]));
    let ask = |sql: &str, zone: &str| server.post("/v1/sql", json!({"sql": sql, "time_zone": zone}));
    let daily = "SELECT ts::DATE, sum(v) FROM e GROUP BY 1 ORDER BY 1";
    for zone in ["Asia/Tokyo", "+09:00"] {
        let answer = ask(daily, zone).ok();
        assert_eq!(answer["rows"], json!([["2026-03-10", 1], ["2026-03-11", 2]]));
        assert_eq!(answer["views"], json!(["hourly"]));
    }
    assert_eq!(ask(daily, "Asia/Kolkata").ok()["views"], json!([]));
    assert_eq!(ask("SELECT * FROM days", "Asia/Tokyo").ok()["rows"], json!([["2026-03-10"]]));
    let times = ask("SELECT max(ts), max(ts)::TIMESTAMP FROM e", "Asia/Tokyo").ok();
    assert_eq!(times["rows"], json!([["2026-03-10T15:00:00Z", "2026-03-11T00:00:00"]]));
    ask(daily, "Middle/Earth").assert_refused(400, &["middle/earth"]);
}

#[test]
fn a_parameter_with_a_fraction_is_exact_and_a_quotient_has_no_trailing_zeros() {
    let server = Server::with(&[]);
    let request = json!({"sql": "SELECT round(42.50 * $1, 2), 10.00 / 4, avg(2.0)", "params": [0.19]});
    assert_eq!(server.post("/v1/sql", request).ok()["rows"], json!([["8.08", "2.5", "2"]]));
    assert_eq!(server.export("SELECT 100.0 / 1 AS q, NULL / 2.0 AS n", "text/csv").text(), "q,n\n100,\n");
}

#[test]
fn nested_values_are_nested_json() {
    let nested =
        r#"SELECT [1.5, NULL], {a: 'x', b: [2]}, '{"n": {"m": [1]}}'::JSONB -> 'n', json_get('[true]', 0)"#;
    let rows = Server::with(&[]).sql(nested).ok()["rows"].take();
    assert_eq!(rows, json!([[["1.5", null], {"a": "x", "b": [2]}, {"m": [1]}, true]]));
}

#[test]
fn a_view_that_could_not_be_read_is_refused() {
    let server = Server::with(&[EVENTS]);
    for kind in ["VIEW", "MATERIALIZED VIEW"] {
        let sliding =
            format!("CREATE {kind} bits AS SELECT bit_or(v) OVER (ORDER BY ts ROWS 1 PRECEDING) FROM e");
        server.sql(&sliding).assert_refused(400, &["bit_or()", "unbounded preceding"]);
    }
}

#[test]
fn a_computed_time_is_read_as_a_sent_one() {
    let server = Server::with(&["CREATE STREAM e (
            j JSON, sent TIMESTAMP, counted TIMESTAMP AS ((j ->> 'n')::BIGINT), member TIMESTAMP AS (j -> 'n'),
            written TIMESTAMP AS (j ->> 't'), marked TIMESTAMP AS (coalesce((j ->> 'z')::TIMESTAMP, sent)),
            abroad TIMESTAMP AS ((j ->> 't')::TIMESTAMP AT TIME ZONE 'Europe/Berlin')
        ) WITH (epoch_unit = 'ms', time_zone = 'Asia/Tokyo', timestamp_format = '%d/%m/%Y %H:%M:%S,%f')"]);
    let fields = json!({"n": 1500, "t": "2026-03-10 09:00:00", "z": "2026-03-10T00:00:00Z"});
    server.send("e", json!([{"j": fields, "sent": "10/03/2026 09:00:00,25"}]));
    let (early, midnight) = ("1970-01-01T00:00:01.500Z", "2026-03-10T00:00:00Z");
    server.assert(
        "SELECT sent, counted, member, written, marked, abroad FROM e",
        json!([["2026-03-10T00:00:00.250Z", early, early, midnight, midnight, "2026-03-10T08:00:00Z"]]),
    );
}
