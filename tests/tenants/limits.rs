//! What a tenant's reads cost, and what one tenant can take from the others.

use serde_json::json;

use super::{Site, launch, token, token_for};
use crate::harness::{Feed, eventually};

#[test]
fn one_tenant_cannot_take_every_query_slot_feed_or_connection() {
    let site = Site::small(
        launch().flag("--max-queries", "8").flag("--max-feeds", "8").flag("--max-connections", "32"),
    );
    let mut wire = site.wire(&token("a"));
    let refusal = site.connect(&token("a")).err().unwrap();
    assert!(refusal.as_db_error().unwrap().message().contains("connections of one tenant"));
    let cancel = wire.cancel_token();
    // Another token of the same tenant brings nothing more.
    let again = site.with_token(&token_for(600, json!({"tenant": "a", "session": 2})));
    std::thread::scope(|scope| {
        let endless = scope.spawn(move || {
            let sql = "SELECT count(*) FROM generate_series(1, 900000000000)";
            eventually("it has run", || {
                !wire.simple_query(sql).unwrap_err().as_db_error().unwrap().message().contains("one tenant")
            });
        });
        eventually("its share is taken", || {
            again.sql("SELECT 1").text().contains("running queries of one tenant")
        });
        site.tenant("b").assert("SELECT tenant FROM usage", json!([["b"]]));
        eventually("it is cancelled", || {
            cancel.cancel_query(postgres::NoTls).is_ok() && endless.is_finished()
        });
    });
    let _open = ["a", "b"].map(|tenant| Feed::open(&site.tenant(tenant), "usage"));
    assert!(again.get("/v1/views/usage/changes").text().contains("open feeds of one tenant"));
}

#[test]
fn one_tenant_cannot_take_all_memory() {
    let site = Site::small(launch().flag("--memory-limit", "256MiB"));
    // A join cannot spill, and this one holds 40 MB.
    let heavy = "WITH t AS (SELECT lpad(n::TEXT, 1000) AS t FROM generate_series(1, 40000) n)
                 SELECT count(*) FROM t a JOIN t b USING (t)";
    site.assert(heavy, json!([[40_000]]));
    let refused = site.tenant("a").sql(heavy);
    assert!(refused.status >= 400 && refused.text().contains("memory"), "{}", refused.text());
    site.tenant("a").assert("SELECT tenant FROM usage", json!([["a"]]));
}
