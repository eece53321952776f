//! What views and statements cost, as tables and in the log.

use serde_json::json;

use crate::harness::{Deployment, Launch, Server, eventually};

fn define(server: &Server) {
    server.define(&[
        "CREATE STREAM e (k TEXT)",
        "CREATE STREAM idle (k TEXT)",
        "CREATE MATERIALIZED VIEW busy AS SELECT k, count(*) AS n FROM e GROUP BY k",
        "CREATE MATERIALIZED VIEW quiet AS SELECT k FROM idle",
    ]);
    server.send("e", json!([{"k": "a"}, {"k": "b"}]));
}

fn views_have_figures(server: &Server) {
    define(server);
    let figures =
        "SELECT name, state, rows, bytes > 0, update_seconds > 0, last_run_seconds > 0 FROM system.views";
    server.assert(
        figures,
        json!([["busy", "live", 2, true, true, null], ["quiet", "live", 0, false, false, null]]),
    );
    server.full_run();
    server.assert(
        figures,
        json!([["busy", "live", 2, true, true, true], ["quiet", "live", 0, false, false, true]]),
    );
}

#[test]
fn each_view_has_its_own_figures_through_a_landing() {
    let server = Launch::serve().start();
    views_have_figures(&server);
    server
        .sql("CREATE MATERIALIZED VIEW v AS SELECT name FROM system.views")
        .assert_refused(400, &["system.views"]);
}

#[test]
#[ignore = "needs Kafka, Redis and MinIO"]
fn a_replica_has_the_figures_of_the_speed_layer() {
    let deployment = Deployment::new();
    let _worker = deployment.launch("batch,speed").start();
    views_have_figures(&deployment.launch("serving").start());
}

#[test]
fn statements_are_listed_until_a_delete_and_for_the_admin_alone() {
    let server = Launch::serve().start();
    define(&server);
    server.rows("SELECT k FROM busy WHERE k <> 'ada'");
    server.sql("SELECT 1 / (n - 1) FROM busy").error(400);
    let listed = "SELECT state, rows, views, left(error, 16) FROM system.queries WHERE sql LIKE 'SELECT%' AND seconds > 0";
    let expected = json!([
        ["done", 2, "busy", null],
        ["failed", 0, "busy", "division by zero"],
        ["running", null, null, null]
    ]);
    server.assert(listed, expected);
    server.define(&["DELETE FROM e WHERE k = 'ada'"]);
    server.assert("SELECT count(*) FROM system.queries WHERE state <> 'running'", json!([[0]]));

    let guarded =
        Launch::serve().env("DOVETAIL_ADMIN_TOKEN", "admin").env("DOVETAIL_READ_TOKEN", "read").start();
    guarded.with_token("admin").define(&["CREATE VIEW spy AS SELECT sql FROM system.queries"]);
    for sql in ["SELECT * FROM system.queries", "SELECT * FROM spy"] {
        guarded.with_token("read").sql(sql).error(403);
    }
    guarded.with_token("read").sql("SELECT * FROM system.views").ok();
}

#[test]
fn a_slow_statement_is_logged_without_its_constants() {
    let server = Launch::serve().flag("--slow-query", "1ms").start();
    define(&server);
    server.rows("SELECT count(*) AS marker FROM e, generate_series(1, 54321) WHERE k <> 'ada' -- lovelace");
    eventually("it is logged", || {
        server.log().contains("AS marker FROM e, generate_series(?, ?) WHERE k <> ?")
    });
    assert!(
        !["'ada'", "54321)", "lovelace"].iter().any(|text| server.log().contains(text)),
        "{}",
        server.log()
    );
}
