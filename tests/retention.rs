//! Events expire, and views keep what they added.

use std::fs;

use chrono::{TimeDelta, Utc};
use serde_json::{Value, json};

use crate::harness::{Cluster, Launch, NDJSON, Server, eventually, files_holding, ndjson, stdout};

const TOTALS: &str = "SELECT k, sum(v) AS total, max(v) AS top FROM e GROUP BY k";

fn ago(days: i64) -> String {
    (Utc::now() - TimeDelta::days(days)).to_rfc3339()
}

fn event(days: i64, id: i64, k: &str, v: i64) -> Value {
    json!({"ts": ago(days), "id": id, "k": k, "v": v})
}

/// Of four events, those with 10 and 20 have expired. The view `t` has the totals.
fn expired_on(launch: Launch, options: &str, views: &[&str]) -> Server {
    let server = launch.flag("--cleanup-grace", "0s").start();
    let columns = "ts TIMESTAMP, id BIGINT, k TEXT, v BIGINT";
    server.define(&[
        &format!("CREATE STREAM e ({columns}) WITH (event_time = 'ts', retention = '90 days'{options})"),
        &format!("CREATE MATERIALIZED VIEW t AS {TOTALS}"),
    ]);
    server.define(views);
    server.send("e", json!([event(200, 1, "a", 10), event(1, 2, "a", 1)]));
    server.load("e", &[NDJSON], ndjson(&[event(100, 3, "b", 20), event(2, 4, "b", 2)]));
    assert_eq!(server.full_run()["expired"], json!({"e": 2}));
    server
}

fn expired(options: &str, views: &[&str]) -> Server {
    expired_on(Launch::serve(), options, views)
}

fn assert_verified(server: &Server) {
    for view in server.post("/v1/verify", json!({})).ok()["views"].as_array().unwrap() {
        assert_eq!((&view["differing_rows"], &view["error"]), (&json!(0), &Value::Null), "{view}");
    }
}

fn totals_stay(launch: Launch) {
    let modes = ["kappa", "batch"]
        .map(|mode| format!("CREATE MATERIALIZED VIEW {mode} WITH (mode = '{mode}') AS {TOTALS}"));
    let mut server = expired_on(launch, "", &[&modes[0], &modes[1]]);
    server.assert("SELECT v FROM e", json!([[1], [2]]));
    server.send("e", json!([event(300, 5, "a", 100)]));
    server.assert_in_every_layer("SELECT * FROM t", json!([["a", 111, 100], ["b", 22, 20]]));
    server.define(&["DELETE FROM e WHERE v = 1"]);
    server.full_run();
    for view in ["t", "kappa", "batch"] {
        server.assert(&format!("SELECT * FROM {view}"), json!([["a", 110, 100], ["b", 22, 20]]));
    }
    assert_eq!(server.status("streams", "e")["expired_events"], 3);
    assert_verified(&server);
}

#[test]
fn totals_stay_in_every_mode_through_late_events_restarts_and_erasures() {
    totals_stay(Launch::serve());
}

#[test]
#[ignore = "needs MinIO"]
fn totals_stay_on_ballista() {
    // So that the finish of every view is split, and history takes its way through that.
    totals_stay(Cluster::start(2).server().flag("--ballista-task-rows", "1").flag("--ballista-tasks", "2"));
}

#[test]
fn an_expired_event_leaves_the_disk_also_from_a_file_that_it_shares() {
    let server = Launch::serve().flag("--cleanup-grace", "0s").start();
    server.define(&[
        "CREATE STREAM e (ts TIMESTAMP, note TEXT) WITH (event_time = 'ts', retention = '1 hour')",
    ]);
    // More dates than get files of their own.
    let dated = |days: i64| json!({"ts": ago(days), "note": if days > 0 { "old-note" } else { "new-note" }});
    server.send("e", (-40..=40).map(dated).collect());
    server.full_run();
    assert_eq!(server.number("SELECT count(*) FROM e"), 41);
    eventually("they are in no file", || files_holding(&server.data(), "old-note").is_empty());
}

#[test]
fn only_a_query_that_no_expired_event_could_meet_is_routed() {
    let daily = "CREATE MATERIALIZED VIEW daily AS SELECT date_trunc('day', ts) AS day, sum(v) AS v FROM e GROUP BY 1";
    let server = expired("", &[daily]);
    let since = |days| format!("SELECT sum(v) FROM e WHERE ts >= '{}'", &ago(days)[..10]);
    for (sql, views) in
        [("SELECT sum(v) FROM e".into(), json!([])), (since(150), json!([])), (since(30), json!(["daily"]))]
    {
        let reply = server.post("/v1/sql", json!({"sql": sql})).ok();
        assert_eq!((&reply["rows"], &reply["views"]), (&json!([[3]]), &views), "{sql}");
    }
}

#[test]
fn history_passes_to_definitions_that_can_hold_it_and_is_dropped_only_when_asked() {
    let mut server = expired("", &[]);
    let replace =
        |options: &str, query: &str| format!("CREATE OR REPLACE MATERIALIZED VIEW t {options} AS {query}");
    server.define(&[
        &replace(
            "WITH (mode = 'kappa')",
            "SELECT x.k, sum(x.v) * 2 AS twice, max(v) AS top FROM e x GROUP BY 1",
        ),
        "CREATE INDEX by_top ON t (top)",
        "ALTER STREAM e RENAME COLUMN v TO amount",
        "ALTER STREAM e DROP COLUMN id",
        "ALTER STREAM e RENAME TO usage",
        "CREATE MATERIALIZED VIEW above AS SELECT sum(twice) AS whole FROM t WHERE k <> 'b'",
    ]);
    server.assert_in_every_layer("SELECT * FROM t, above", json!([["a", 22, 10, 22], ["b", 44, 20, 22]]));
    assert_verified(&server);

    server.define(&["DROP VIEW above", "DROP INDEX by_top"]);
    let least = "SELECT k, min(amount) AS least FROM usage GROUP BY k";
    for statement in [
        &replace("", least),
        &replace("", "SELECT 1 AS one"),
        "CREATE OR REPLACE VIEW t AS SELECT k FROM usage",
        "ALTER STREAM usage ALTER COLUMN amount TYPE INT",
    ] {
        server.sql(statement).assert_refused(409, &["t would lose its history", "history = 'drop'"]);
    }
    let schema = json!({"sql": format!("CREATE MATERIALIZED VIEW t AS {least}"), "dry_run": true});
    server.post("/v1/schema", schema).assert_refused(409, &["history"]);
    let reply = server.sql(&replace("WITH (history = 'drop')", least)).ok();
    assert_eq!(
        reply["notices"],
        json!(["t starts from the retained events of usage, without the 2 that had expired"])
    );
    server.assert("SELECT * FROM t", json!([["a", 1], ["b", 2]]));
    eventually("its files go", || files_holding(&server.data().join("history"), "ARROW").is_empty());
}

#[test]
fn a_unique_key_counts_once_and_a_person_can_be_erased_from_its_rows() {
    let mut server = expired(
        ", unique_key = 'id'",
        &["CREATE MATERIALIZED VIEW loud AS SELECT upper(k) AS who, total FROM t"],
    );
    server.send("e", json!([event(0, 1, "a", 10)]));
    server.assert_in_every_layer("SELECT * FROM t", json!([["a", 11, 10], ["b", 22, 20]]));
    let explained = json!(server.rows("EXPLAIN VIEW t")).to_string();
    assert!(explained.contains("expired events of e (2 so far) live on as rows, in part 0"), "{explained}");

    let notices = server.sql("DELETE FROM e WHERE k = 'a'").ok()["notices"].to_string();
    assert!(notices.contains("history of loud, t"), "{notices}");
    server.sql("DELETE FROM t WHERE total > 5").assert_refused(400, &["keys"]);
    server.assert("DELETE FROM t WHERE upper(k) = 'A'", json!([[1]]));
    server.assert_in_every_layer("SELECT * FROM t, loud", json!([["b", 22, 20, "B", 22]]));
    server.assert("DELETE FROM t", json!([[1]]));
    server.assert("SELECT * FROM t", json!([["b", 2, 2]]));
}

#[test]
fn a_definition_neither_sheds_history_nor_borrows_that_of_another_view() {
    let among = |list: &str| {
        format!(
            "CREATE OR REPLACE MATERIALIZED VIEW listed AS SELECT sum(v) AS s FROM e WHERE array_position(ARRAY[{list}], k) IS NULL"
        )
    };
    let both = format!("CREATE MATERIALIZED VIEW two AS {TOTALS} UNION ALL SELECT 'all', sum(v), 0 FROM e");
    let server = expired(
        "",
        &[
            &both,
            &among("'a, b'"),
            "CREATE MATERIALIZED VIEW above AS SELECT k, sum(total) AS s FROM t GROUP BY k",
        ],
    );
    server.define(&[&format!("CREATE MATERIALIZED VIEW late AS {TOTALS}")]);
    for statement in [
        &format!("CREATE OR REPLACE MATERIALIZED VIEW two AS {TOTALS}"),
        "CREATE OR REPLACE MATERIALIZED VIEW t AS SELECT * FROM late",
        "CREATE MATERIALIZED VIEW mixed AS SELECT t.total, late.top FROM t JOIN late USING (k)",
        &format!(
            "CREATE MATERIALIZED VIEW mixed AS SELECT t.total, x.top FROM t JOIN ({TOTALS}) x USING (k)"
        ),
        &among("'a', 'b'"),
    ] {
        server.sql(statement).assert_refused(409, &["history = 'drop'"]);
    }
    server.sql("DROP VIEW t CASCADE").assert_refused(409, &["cascade would drop above"]);
    server.define(&["DELETE FROM above WHERE k = 'a'", "CREATE INDEX by_s ON above (s)"]);
    server.assert("SELECT * FROM above", json!([["a", 1], ["b", 22]]));
}

#[test]
fn a_delete_from_history_spares_other_branches_and_does_not_guess_at_padding() {
    let branch = |name, test| format!("SELECT '{name}' AS size, sum(v) AS s FROM e WHERE {test}");
    let server = expired(
        ", unique_key = 'id'",
        &[
            &format!(
                "CREATE MATERIALIZED VIEW sizes AS {} UNION ALL {}",
                branch("small", "v < 15"),
                branch("large", "v >= 15")
            ),
            "CREATE STREAM plans (k TEXT) WITH (primary_key = 'k')",
            "CREATE MATERIALIZED VIEW known AS SELECT e.k, plans.k AS found, sum(v) AS s FROM e LEFT JOIN plans ON e.k = plans.k GROUP BY 1, 2",
        ],
    );
    server.assert("DELETE FROM sizes WHERE size = 'small'", json!([[1]]));
    server.assert("SELECT * FROM sizes", json!([["large", 20], ["small", 3]]));
    server.sql("DELETE FROM known WHERE found IS NOT NULL").assert_refused(400, &["among k"]);
    server.assert("DELETE FROM known WHERE k = 'a'", json!([[1]]));
    server.assert("SELECT * FROM known", json!([["a", null, 1], ["b", null, 22]]));
    server.define(&["CREATE TABLE march AS SELECT * FROM t"]);
    let notices = server.sql("DELETE FROM e WHERE k = 'a'").ok()["notices"].to_string();
    assert!(notices.contains("frozen results are in march;"), "{notices}");
}

#[test]
fn a_join_keeps_its_expired_rows_and_the_current_rows_of_a_primary_key_stay() {
    let mut server = expired(
        "",
        &[
            "CREATE STREAM plans (ts TIMESTAMP, k TEXT, plan TEXT, gone BOOLEAN)
         WITH (event_time = 'ts', primary_key = 'k', deleted_when = 'gone', retention = '1 day')",
            "CREATE MATERIALIZED VIEW by_plan AS SELECT k, plan, sum(v) AS total FROM e JOIN plans USING (k) GROUP BY 1, 2",
            "CREATE MATERIALIZED VIEW changes AS SELECT count(*) AS n FROM history('plans')",
        ],
    );
    let plan = |days, k, plan, gone| json!({"ts": ago(days), "k": k, "plan": plan, "gone": gone});
    server.send(
        "plans",
        json!([plan(9, "a", "free", false), plan(8, "a", "gold", false), plan(8, "b", "free", true)]),
    );
    assert_eq!(server.full_run()["expired"], json!({"plans": 1}));
    server
        .sql("ALTER STREAM plans SET (primary_key = 'k, plan')")
        .assert_refused(409, &["1 replaced versions"]);
    server.send("plans", json!([plan(20, "b", "late", false)]));
    server.assert("SELECT k, plan FROM plans", json!([["a", "gold"]]));
    server.send("plans", json!([plan(0, "b", "new", false)]));
    server.assert_in_every_layer(
        "SELECT * FROM by_plan, changes",
        json!([["a", "gold", 11, 5], ["b", "new", 22, 5]]),
    );
    server.assert("DELETE FROM by_plan WHERE k = 'b'", json!([[1]]));
    server.sql("DELETE FROM by_plan WHERE plan = 'gold'").assert_refused(400, &["not kept by"]);
    server.assert("SELECT * FROM by_plan", json!([["a", "gold", 11], ["b", "new", 2]]));
}

#[test]
fn an_event_on_which_a_view_fails_does_not_expire_until_that_is_mended() {
    let server = expired("", &["CREATE MATERIALIZED VIEW ratios AS SELECT sum(100 / v) AS r FROM e"]);
    server.send("e", json!([event(300, 5, "a", 0), event(300, 6, "a", 50)]));
    assert_eq!(server.post("/v1/batch-runs", json!({"wait": true})).ok()["state"], "failed");
    assert_eq!(server.number("SELECT count(*) FROM e"), 4);
    server.define(&["DELETE FROM e WHERE v = 0"]);
    assert_eq!(server.full_run()["expired"], json!({"e": 1}));
    server.assert("SELECT * FROM ratios", json!([[167]]));
}

#[test]
fn a_repair_and_a_backup_keep_history_and_its_damage_is_never_papered_over() {
    let mut server = expired("", &[]);
    let totals = json!([["a", 11, 10], ["b", 22, 20]]);
    stdout(server.cli(&["backup", "whole.backup"]));
    stdout(server.cli(&["restore", "whole.backup", "--data", "restored"]));
    server.kill();
    fs::remove_dir_all(server.folder().join("restored/views")).unwrap();
    server.restart_with("--data", "restored");
    eventually("the view is repaired", || server.sql("SELECT * FROM t").status == 200);
    server.assert("SELECT * FROM t", totals.clone());

    let file = files_holding(&server.folder().join("restored/history"), "ARROW").remove(0);
    let mut content = fs::read(&file).unwrap();
    content[200] ^= 1;
    fs::write(&file, content).unwrap();
    let run = server.post("/v1/batch-runs", json!({"wait": true})).ok();
    assert!(run["error"].as_str().unwrap().contains(file.file_name().unwrap().to_str().unwrap()), "{run}");
    server.assert("SELECT * FROM t", totals);
    assert!(!server.cli(&["backup", "second.backup"]).status.success());
}

#[test]
fn skipped_events_expire_with_their_stream() {
    let server = Server::with(&[
        "CREATE STREAM e (v INT) WITH (retention = '1 second')",
        "CREATE STREAM kept (v INT)",
    ]);
    for stream in ["e", "kept"] {
        server.upload(&format!("{stream}/events?on_error=skip"), &[NDJSON], r#"{"v": "x"}"#).ok();
    }
    server.define(&["ALTER STREAM e RENAME TO renamed"]);
    eventually("it has expired", || server.full_run()["expired"] == json!({"system.rejects": 1}));
    server.assert("SELECT stream FROM system.rejects", json!([["kept"]]));
}
