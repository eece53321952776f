//! Which signed tokens are taken, for how long, and where they show.

use serde_json::json;

use super::{ADMIN, SECRET, Site, launch, signed, token, token_for};
use crate::harness::{Feed, eventually, stdout};

#[test]
fn a_token_needs_the_secret_the_algorithm_and_a_time() {
    let site = Site::small(launch());
    let (plain, valid) = (json!({"alg": "HS256"}), json!({"tenant": "a", "exp": 4_000_000_000u32}));
    site.with_token(&signed(&plain, &valid, SECRET)).assert("SELECT tenant FROM usage", json!([["a"]]));
    for token in [
        signed(&plain, &valid, "another secret, which is as long"),
        signed(&json!({"alg": "none"}), &valid, SECRET),
        signed(&plain, &json!({"tenant": "a"}), SECRET),
        token_for(-1, json!({"tenant": "a"})),
        token_for(9000, json!({"tenant": "a", "nbf": 4_000_000_000u32})),
        token("a").rsplit_once('.').unwrap().0.to_owned() + ".",
    ] {
        assert_eq!(site.with_token(&token).sql("SELECT * FROM usage").status, 401, "{token}");
    }
    assert!(launch().env("DOVETAIL_JWT_SECRET", "short").refusal().contains("32 bytes"));
}

#[test]
fn the_command_line_signs_a_token_whose_claims_stay_values() {
    let site = Site::small(launch());
    for (tenant, rows) in [("a", json!([["a"]])), ("a' OR '1' = '1", json!([]))] {
        let mut command =
            site.server.command(&["token", "--claim", &format!("tenant={tenant}"), "--expires", "1h"]);
        let token = stdout(command.env("DOVETAIL_JWT_SECRET", SECRET).output().unwrap());
        site.with_token(token.trim()).assert("SELECT tenant FROM usage", rows);
    }
}

#[test]
fn feeds_and_connections_end_when_their_token_expires() {
    let site = Site::small(launch());
    let token = token_for(10, json!({"tenant": "a"}));
    let (mut wire, mut feed) = (site.wire(&token), Feed::open(&site.with_token(&token), "usage"));
    assert!(feed.failure().contains("expired"));
    eventually("the connection ends", || wire.simple_query("SELECT 1").is_err());
}

#[test]
fn a_token_in_a_feed_s_url_is_never_logged() {
    let site = Site::small(launch().flag("--log", "trace"));
    let token = token("a");
    let mut feed = Feed::open(&site.server, &format!("usage?access_token={token}"));
    assert_eq!(feed.advance().1["rows"], json!([["a", "1", 1]]));
    let mut shown = site.server.get(&format!("/v1/views/usage/changes?nope=1&access_token={token}")).text();
    assert_eq!(site.server.get(&format!("/v1/views/usage?access_token={token}")).status, 401);
    let admin = ADMIN.replace(' ', "+").replace('\'', "%27");
    site.server
        .get(&format!("/v1/views/usage/changes?access_token={admin}"))
        .assert_refused(401, &["only a signed token"]);
    shown += &(site.server.log()
        + &site.get("/metrics").text()
        + &site.sql("SELECT * FROM system.queries").text());
    assert!(shown.contains("answered a request") && !shown.contains(token.rsplit_once('.').unwrap().1));
}
