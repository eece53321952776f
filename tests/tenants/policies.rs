//! What a policy opens, what stays closed, and what a change of policy does.

use serde_json::json;

use super::{Site, launch, texts, token, token_for};
use crate::harness::{Feed, eventually};

#[test]
fn all_but_the_rows_of_a_policy_is_closed() {
    let site = Site::small(launch());
    let tenant = site.tenant("a");
    for path in [
        "/v1/status",
        "/metrics",
        "/v1/batch-runs",
        "/v1/loads",
        "/v1/dashboards",
        "/v1/views/everyone",
        "/v1/views/absent",
        "/v1/views/everyone/changes",
    ] {
        assert_eq!(tenant.get(path).status, 403, "{path}");
    }
    for path in ["/v1/streams/e/events", "/v1/batch-runs", "/v1/verify", "/v1/schema"] {
        assert_eq!(tenant.post(path, json!({})).status, 403, "{path}");
    }
    for sql in [
        "SELECT * FROM e",
        "SELECT * FROM absent",
        "SELECT * FROM history('e')",
        "SELECT * FROM usage WHERE total < (SELECT total FROM public.everyone)",
        "WITH usage AS (SELECT * FROM e) SELECT * FROM usage",
        "SELECT * FROM system.rejects",
        "SELECT * FROM system.views",
        "SELECT * FROM system.queries",
        "DESCRIBE e",
        "EXPLAIN VIEW usage",
        "EXPLAIN ANALYZE SELECT * FROM usage",
        "SHOW POLICIES",
        "SHOW SINKS",
        "SHOW FUNCTIONS",
        "INSERT INTO e VALUES ('a')",
        "CREATE TABLE mine AS SELECT * FROM usage",
    ] {
        assert_eq!(tenant.sql(sql).status, 403, "{sql}");
    }
}

#[test]
fn the_catalog_shows_only_what_has_a_policy() {
    let site = Site::small(launch());
    site.tenant("a").assert("SHOW VIEWS", json!([["usage", "lambda", null]]));
    site.tenant("a").assert("SHOW STREAMS", json!([]));
    let mut wire = site.wire(&token("a"));
    for sql in [
        "SELECT relname FROM pg_class",
        "SELECT DISTINCT table_name FROM information_schema.columns",
        "SELECT matviewname || definition FROM pg_matviews",
    ] {
        assert_eq!(texts(&mut wire, sql), ["usage"], "{sql}");
    }
}

#[test]
fn no_error_quotes_another_tenant_s_row() {
    let site = Site::small(launch());
    site.define(&[
        "CREATE MATERIALIZED VIEW broken AS SELECT tenant, note::INT AS n FROM e WHERE v > 5",
        "CREATE POLICY own ON broken USING (tenant = claim('tenant'))",
    ]);
    site.send("e", json!([{"tenant": "b", "note": "private", "v": 9}]));
    assert!(site.sql("SELECT * FROM broken").text().contains("private"));
    let tenant = site.tenant("a");
    for reply in [
        tenant.sql("SELECT * FROM broken"),
        tenant.get("/v1/views/broken"),
        tenant.get("/v1/views/broken/changes"),
    ] {
        assert!(
            reply.text().contains("not told why") && !reply.text().contains("private"),
            "{}",
            reply.text()
        );
    }
    let error = site.wire(&token("a")).simple_query("SELECT * FROM broken").unwrap_err();
    assert!(error.as_db_error().unwrap().message().contains("not told why"));
    tenant.sql("SELECT nope FROM usage").assert_refused(400, &["nope"]);
}

#[test]
fn a_changed_policy_ends_feeds_and_connections() {
    let site = Site::small(launch());
    let (mut feed, mut wire) = (Feed::open(&site.tenant("a"), "usage"), site.wire(&token("a")));
    feed.advance();
    assert_eq!(texts(&mut wire, "SELECT tenant FROM usage"), ["a"]);
    site.define(&["CREATE POLICY unused ON usage USING (total = 0)"]);
    assert!(feed.failure().contains("a policy has changed"));
    eventually("the connection ends", || wire.simple_query("SELECT 1").is_err());
    site.tenant("a").assert("SELECT tenant FROM usage", json!([["a"], ["b"]]));
    site.define(&["DROP POLICY unused ON usage", "DROP POLICY own ON usage"]);
    site.tenant("a").sql("SELECT tenant FROM usage").assert_refused(403, &["has none"]);
}

#[test]
fn a_policy_outlasts_replacements_renamings_and_restarts() {
    let mut site = Site::small(launch());
    site.define(&[
        "CREATE POLICY own ON e USING (tenant = claim('tenant') AND v <= claim('most')::BIGINT)",
        "CREATE OR REPLACE MATERIALIZED VIEW usage AS SELECT tenant, count(*) AS n FROM e GROUP BY tenant",
        "ALTER STREAM e RENAME COLUMN tenant TO customer",
        "ALTER VIEW usage RENAME TO counts",
    ]);
    for sql in [
        "CREATE OR REPLACE MATERIALIZED VIEW counts AS SELECT count(*) FROM e",
        "ALTER STREAM e DROP COLUMN customer",
    ] {
        assert!(site.sql(sql).status >= 400, "{sql}");
    }
    site.sql("CREATE POLICY chance ON e USING (random() > 0.5)").assert_refused(400, &["random"]);
    site.server.restart();
    let tenant = site.server.with_token(&token_for(600, json!({"tenant": "a", "most": 1})));
    tenant.assert("SELECT * FROM counts", json!([["a", 1]]));
    tenant.assert("SELECT customer FROM e", json!([["a"]]));
}

#[test]
fn a_schema_file_changes_a_policy_in_one_step() {
    let site = Site::small(launch());
    let applied = site
        .post("/v1/schema", json!({"sql": "CREATE POLICY own ON usage USING (tenant <> claim('tenant'))"}))
        .ok();
    assert_eq!(
        applied["changes"],
        json!([{"action": "alter", "kind": "materialized view", "name": "usage"}])
    );
    site.tenant("a").assert("SELECT tenant FROM usage", json!([["b"]]));
}

#[test]
fn a_plan_that_another_reader_has_left_behind_opens_no_row() {
    let site = Site::small(launch());
    let (a, b) = (site.tenant("a"), site.tenant("b"));
    for sql in [
        "SELECT note FROM usage WHERE tenant = 'b'",
        "SELECT max(note) FROM usage WHERE tenant > 'a' GROUP BY tenant",
    ] {
        for (reader, rows) in [
            (&site.admin, json!([["private"]])),
            (&a, json!([])),
            (&b, json!([["private"]])),
            (&a, json!([])),
        ] {
            reader.assert(sql, rows);
        }
    }
    for closed in [
        "SELECT total FROM everyone",
        "SELECT CASE WHEN false THEN (SELECT total FROM everyone) END FROM usage",
    ] {
        site.admin.sql(closed).ok();
        a.sql(closed).error(403);
    }
    site.admin.assert("SELECT note::INT FROM usage WHERE tenant = 'a'", json!([[1]]));
    a.assert("SELECT note::INT FROM usage", json!([[1]]));
}
