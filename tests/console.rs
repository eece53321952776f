//! The web console and what it stands on: saved dashboards, the places of SQL errors, and its files.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Client, Deployment, Launch, Reply, Server};

fn save(client: &Client, id: &str, dashboard: &Value) -> Reply {
    client.call("PUT", &format!("/v1/dashboards/{id}"), &[], dashboard.to_string().as_bytes())
}

fn save_if(client: &Client, condition: (&str, &str), dashboard: &Value) -> Reply {
    client.call("PUT", "/v1/dashboards/d", &[condition], dashboard.to_string().as_bytes())
}

#[track_caller]
fn etag(reply: &Reply) -> String {
    reply.ok();
    reply.headers["etag"].to_str().unwrap().to_owned()
}

fn with_panel(sql: &str) -> Value {
    json!({"title": "Sales", "panels": [{"title": "Total", "sql": sql}]})
}

#[test]
fn a_dashboard_survives_a_kill_until_it_is_deleted() {
    let mut server = Launch::serve().start();
    let saved = save(&server, "sales", &with_panel("SELECT 1")).ok();
    assert_eq!(saved["panels"], json!([{"title": "Total", "sql": "SELECT 1", "chart": "auto", "width": 2}]));
    server.restart();
    assert_eq!(server.get("/v1/dashboards").ok(), json!([{"id": "sales", "title": "Sales"}]));
    assert_eq!(server.get("/v1/dashboards/sales").ok(), saved);

    assert_eq!(server.call("DELETE", "/v1/dashboards/sales", &[], &[]).status, 204);
    server.call("DELETE", "/v1/dashboards/sales", &[], &[]).assert_refused(404, &["no dashboard"]);
    assert_eq!(server.get("/v1/dashboards").ok(), json!([]));
}

#[test]
fn a_change_to_a_stale_version_of_a_dashboard_is_refused() {
    let mut server = Launch::serve().start();
    let titled = |title: &str| json!({"title": title});
    let first = etag(&save_if(&server, ("If-None-Match", "*"), &titled("one")));
    save_if(&server, ("If-None-Match", "*"), &titled("lost")).assert_refused(412, &["exists"]);
    server.restart();
    assert_eq!(etag(&server.get("/v1/dashboards/d")), first);

    let second = etag(&save_if(&server, ("If-Match", &format!("\"other\", {first}")), &titled("two")));
    let delete = |tag: &str| server.call("DELETE", "/v1/dashboards/d", &[("If-Match", tag)], &[]);
    for stale in [&first, &format!("W/{second}")] {
        save_if(&server, ("If-Match", stale), &titled("lost")).assert_refused(412, &["changed"]);
        delete(stale).assert_refused(412, &["changed"]);
    }
    for malformed in ["", second.trim_matches('"')] {
        save_if(&server, ("If-Match", malformed), &titled("lost")).assert_refused(400, &["quotes"]);
    }
    assert_eq!(server.get("/v1/dashboards/d").ok()["title"], "two");

    assert_eq!(delete(&second).status, 204);
    for gone in [second.as_str(), "*"] {
        save_if(&server, ("If-Match", gone), &titled("lost")).assert_refused(412, &["no such dashboard"]);
    }
    server.get("/v1/dashboards/d").assert_refused(404, &["no dashboard"]);
    save_if(&server, ("If-None-Match", "*"), &titled("three")).ok();
}

/// In each round, six writers start from one version at once. The first round creates the dashboard.
fn assert_one_of_overlapping_saves_wins(servers: &[Server]) {
    let mut condition = ("If-None-Match", "*".to_owned());
    for round in 0..10 {
        let replies: Vec<Reply> = std::thread::scope(|scope| {
            let header = (condition.0, condition.1.as_str());
            let start = |writer: usize| {
                let client: &Client = &servers[writer % servers.len()];
                scope.spawn(move || save_if(client, header, &json!({"title": format!("{round} {writer}")})))
            };
            let writers: Vec<_> = (0..6).map(start).collect();
            writers.into_iter().map(|writer| writer.join().unwrap()).collect()
        });
        let winners: Vec<_> = replies.iter().filter(|reply| reply.status != 412).collect();
        assert_eq!(winners.len(), 1, "round {round}");
        for server in servers {
            let read = server.get("/v1/dashboards/d");
            assert_eq!((read.ok(), etag(&read)), (winners[0].ok(), etag(winners[0])));
        }
        condition = ("If-Match", etag(winners[0]));
    }
}

#[test]
fn of_overlapping_saves_only_one_wins() {
    assert_one_of_overlapping_saves_wins(&[Launch::serve().start()]);
}

#[test]
#[ignore = "needs Kafka, Redis and MinIO"]
fn of_overlapping_saves_through_two_serving_processes_only_one_wins() {
    let deployment = Deployment::new();
    let _others = deployment.launch("batch,speed").start();
    assert_one_of_overlapping_saves_wins(&[(); 2].map(|()| deployment.launch("serving").start()));
}

#[test]
fn a_dashboard_holds_only_queries_under_a_plain_id() {
    let server = Launch::serve().start();
    save(&server, "a", &with_panel("DELETE FROM orders")).assert_refused(400, &["panel 1", "query"]);
    save(&server, "a", &with_panel("SELECT 1; DROP VIEW v")).assert_refused(400, &["several"]);
    save(&server, "a", &json!({"title": " "})).assert_refused(400, &["title"]);
    save(&server, "a", &json!({"title": "A", "refresh_seconds": 0})).assert_refused(400, &["refresh"]);
    let panel = |id: &str| json!({"id": id, "title": "Total", "sql": "SELECT 1"});
    save(&server, "a", &json!({"title": "A", "panels": [panel("p"), panel("p")]}))
        .assert_refused(400, &["two panels"]);
    save(&server, "a", &json!({"title": "A", "panels": [panel("")]})).assert_refused(400, &["panel 1", "id"]);
    save(&server, "..%2Fmanifests%2Fa", &with_panel("SELECT 1")).assert_refused(400, &["id"]);
    assert_eq!(server.get("/v1/dashboards").ok(), json!([]));
}

#[test]
fn a_damaged_dashboard_is_named_and_hides_no_other() {
    let server = Launch::serve().start();
    for id in ["a", "b"] {
        save(&server, id, &with_panel("SELECT 1")).ok();
    }
    server.write("data/dashboards/a.json", "{");
    assert_eq!(server.get("/v1/dashboards").ok()[1], json!({"id": "b", "title": "Sales"}));
    server.get("/v1/dashboards/a").assert_refused(500, &["dashboards/a.json"]);
    assert_eq!(server.call("DELETE", "/v1/dashboards/a", &[], &[]).status, 204);
}

#[test]
fn sql_errors_have_their_place_in_the_text_that_was_sent() {
    let server = Server::with(&["CREATE STREAM s (k TEXT, v BIGINT)"]);
    for (sql, line, column) in [
        ("SELECT k,\n  nope FROM s", 2, 3),
        ("SELECT 'é😀', nope FROM s", 1, 14),
        ("SELECT * FROM nowhere", 1, 15),
        ("SELECT nope(k) FROM s", 1, 8),
        ("SELECT k, sum(v) FROM s GROUP BY v", 1, 8),
        ("SELECT k FROM s WHERE )", 1, 23),
        ("SELECT k FROM s WHERE\n", 1, 22),
        ("SELECT 'open", 1, 8),
        ("CREATE STREAM t (k TEXT v)", 1, 25),
        ("-- a view\nCREATE MATERIALIZED VIEW m AS SELECT nope FROM s", 2, 38),
    ] {
        let error = server.sql(sql).error(400);
        assert_eq!([&error["sql_line"], &error["sql_column"]], [line, column], "{sql}: {error}");
        assert!(error.get("line").is_none() && error.get("column").is_none(), "{error}");
    }

    // The fault lies in `above`, whose text was not sent.
    server.define(&["CREATE VIEW base AS SELECT k, v FROM s", "CREATE VIEW above AS SELECT v FROM base"]);
    let refused = server.sql("CREATE OR REPLACE VIEW base AS SELECT k FROM s");
    assert!(refused.status >= 400 && !refused.text().contains("sql_line"), "{}", refused.text());
    assert!(server.get("/v1/views/base?nope=1").error(400).get("sql_line").is_none());
}

#[test]
fn the_console_s_files_need_no_token_and_are_not_sent_twice() {
    let server = Launch::serve().env("DOVETAIL_ADMIN_TOKEN", "admin-secret").start();
    for path in ["/", "/console/main.js", "/console/plotly.js"] {
        let reply = server.get(path);
        let header = |name| reply.headers[name].to_str().unwrap();
        assert_eq!(reply.status, 200);
        let policy = header("content-security-policy");
        assert!(policy.starts_with("default-src 'none'") && !policy.contains("unsafe"), "{policy}");
        assert_eq!(server.call("GET", path, &[("If-None-Match", header("etag"))], &[]).status, 304);
    }
    server.get("/console/package.json").assert_refused(404, &["no file"]);
}

#[test]
#[ignore = "needs Chromium, and `npm install` in serving-layer/console"]
fn the_console_works_in_a_browser() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("serving-layer/console");
    let files = std::fs::read_dir(folder.join("tests")).unwrap().map(|entry| entry.unwrap().path());
    let status = Command::new("node")
        .args(["--test", "--test-concurrency=1", "--test-reporter=spec"])
        .args(files.filter(|file| file.to_string_lossy().ends_with(".test.js")))
        .env("DOVETAIL", env!("CARGO_BIN_EXE_dovetail"))
        .current_dir(&folder)
        .status();
    assert!(status.expect("node is on the PATH").success());
}
