//! Worked cases of sessions, keys and joins. The random histories in `guarantee` cover the rest.

use serde_json::json;

use crate::harness::{NDJSON, Server, at};

const PINGS: &str = "CREATE STREAM pings (ts TIMESTAMP, device TEXT) WITH (event_time = 'ts')";
const STOCK: &str = "CREATE STREAM stock (device TEXT, rev INT, site TEXT, gone BOOLEAN)
    WITH (primary_key = 'device', version = 'rev', deleted_when = 'gone')";
const SPELLS: &str = "CREATE MATERIALIZED VIEW spells AS SELECT min(ts) AS opened, max(ts) AS closed,
    count(*) AS pings FROM pings GROUP BY device, session(ts, INTERVAL '1 day')";
const BY_SITE: &str =
    "CREATE MATERIALIZED VIEW by_site AS SELECT site, count(*) AS pings, max(p.ts) AS newest
    FROM pings p LEFT JOIN stock s ON s.device = p.device GROUP BY site";
const DAY: i64 = 24 * 60;

#[test]
fn late_events_chain_sessions_that_landed_in_different_runs() {
    let mut server = Server::with(&[PINGS, SPELLS]);
    let ping = |minute| json!({"ts": at(minute), "device": "a"});
    for day in [0, 2, 4] {
        server.send("pings", json!([ping(day * DAY)]));
        server.incremental_run();
    }
    server.send("pings", json!([ping(DAY), ping(3 * DAY), ping(5 * DAY + 1)]));
    server.assert_in_every_layer(
        "SELECT * FROM spells",
        json!([[at(0), at(4 * DAY), 5], [at(5 * DAY + 1), at(5 * DAY + 1), 1]]),
    );
}

#[test]
fn a_dimension_row_restates_archived_groups_as_it_comes_changes_and_goes() {
    let mut server = Server::with(&[PINGS, STOCK, BY_SITE]);
    server.send("pings", json!([{"ts": at(1), "device": "a"}, {"ts": at(2), "device": "b"}]));
    server.full_run();
    let moved = |site| json!([[site, 1, at(2)], [null, 1, at(1)]]);
    for (version, expected) in [
        (json!({"device": "b", "rev": 2, "site": "roof"}), moved("roof")),
        (json!({"device": "b", "rev": 1, "site": "stale"}), moved("roof")),
        (json!({"device": "b", "rev": 2, "site": "cellar"}), moved("cellar")),
        (json!({"device": "b", "rev": 3, "gone": true}), json!([[null, 2, at(2)]])),
    ] {
        server.send("stock", json!([version]));
        server.assert("SELECT * FROM by_site", expected);
        server.incremental_run();
    }
    server.assert("SELECT count(*) FROM history('stock')", json!([[4]]));
    server.assert("SELECT * FROM stock", json!([]));
    server.assert_in_every_layer("SELECT * FROM by_site", json!([[null, 2, at(2)]]));
}

#[test]
fn an_event_without_its_key_is_refused() {
    let server = Server::with(&[STOCK]);
    let error = server.upload("stock/events", &[NDJSON], r#"{"rev": 1, "site": "roof"}"#).error(400);
    assert_eq!(error["column"], "device");
}

#[test]
fn explain_says_how_a_view_is_kept() {
    let server = Server::with(&[PINGS, STOCK, SPELLS, BY_SITE]);
    for (view, word) in [("spells", "session(pings.ts,interval '1 days')"), ("by_site", "stock")] {
        let explanation = server.sql(&format!("EXPLAIN VIEW {view}")).ok()["rows"].to_string().to_lowercase();
        assert!(explanation.contains(word), "{explanation}");
    }
}

#[test]
fn a_window_join_finds_neighbours_among_many_rows_of_one_key() {
    let server = Server::with(&[PINGS]);
    let ping = |second: i64| json!({"ts": 1_748_736_000 + second, "device": "a"});
    server.send("pings", (0..20_000).map(|number| ping(number * 4)).collect());
    server.define(&["CREATE MATERIALIZED VIEW echoes AS SELECT count(*) AS pairs FROM pings a JOIN pings b
        ON b.device = a.device AND b.ts > a.ts AND b.ts <= a.ts + INTERVAL '4 seconds'"]);
    server.assert("SELECT * FROM echoes", json!([[19_999]]));
    server.send("pings", json!([ping(40_002)]));
    server.assert("SELECT * FROM echoes", json!([[20_001]]));
}

#[test]
fn a_key_in_both_the_log_and_a_load_has_one_row_however_the_state_is_cut_into_blocks() {
    const KEYS: i64 = 10_000;
    let server = Server::with(&["CREATE STREAM e (k BIGINT, v BIGINT) WITH (primary_key = 'k')"]);
    let rows = |first: i64, v: i64| (first..KEYS).map(|k| json!({"k": k, "v": v})).collect::<Vec<_>>();
    server.send("e", rows(0, 1).into());
    server.load("e", &[], crate::harness::ndjson(&rows(1, 2)));
    server.define(&["CREATE MATERIALIZED VIEW sums AS SELECT count(*) AS n, sum(v) AS v FROM e"]);
    server.assert("SELECT * FROM sums", json!([[KEYS, 2 * KEYS - 1]]));
}
