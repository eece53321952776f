//! Who gets in, and that no token gets out.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::net::TcpStream;

use crate::harness::{Launch, Server, stderr, stdout};
use crate::postgres::read_until;

const ROLES: [&str; 3] = ["admin", "read", "write"];
/// Every route, and who may call it. A new route fails the test until someone has decided that here.
const ROUTES: [(&str, &[&str]); 5] = [
    ("anyone", &["GET /", "GET /console/{file}", "GET /healthz", "GET /openapi.json", "GET /readyz"]),
    ("admin read write", &["GET /v1/access", "GET /v1/loads", "GET /v1/loads/{id}", "POST /v1/sql"]),
    ("admin write", &["POST /v1/streams/{stream}/events", "POST /v1/streams/{stream}/loads"]),
    (
        "admin read",
        &[
            "GET /metrics",
            "GET /v1/backfills",
            "GET /v1/backfills/{id}",
            "GET /v1/batch-runs",
            "GET /v1/batch-runs/{id}",
            "GET /v1/dashboards",
            "GET /v1/dashboards/{id}",
            "GET /v1/status",
            "GET /v1/streams/{stream}/files",
            "GET /v1/views/{view}",
            "GET /v1/views/{view}/changes",
        ],
    ),
    (
        "admin",
        &[
            "DELETE /v1/backfills/{id}",
            "DELETE /v1/dashboards/{id}",
            "GET /v1/backup",
            "POST /v1/batch-runs",
            "POST /v1/schema",
            "POST /v1/verify",
            "PUT /v1/dashboards/{id}",
        ],
    ),
];

fn token(role: &str) -> String {
    format!("{role}-secret-of-this-test")
}

fn with_tokens() -> Launch {
    let variable = |role: &str| format!("DOVETAIL_{}_TOKEN", role.to_uppercase());
    ROLES.iter().fold(Launch::serve(), |launch, role| launch.env(&variable(role), &token(role)))
}

/// Sends a password, and returns the body of the first message with the tag `last`.
fn log_in(server: &Server, password: &str, last: u8) -> String {
    let mut socket = TcpStream::connect(format!("127.0.0.1:{}", server.postgres_port())).unwrap();
    socket.write_all(b"\0\0\0\x10\0\x03\0\0user\0u\0\0").unwrap();
    read_until(&mut socket, b'R');
    let length = (password.len() as u32 + 5).to_be_bytes();
    socket.write_all(&[b"p", &length[..], password.as_bytes(), b"\0"].concat()).unwrap();
    read_until(&mut socket, last).1
}

#[test]
fn every_described_route_demands_the_token_that_it_should() {
    let server = with_tokens().start();
    let mut found = BTreeMap::new();
    for (template, item) in server.get("/openapi.json").ok()["paths"].as_object().unwrap() {
        let path = template.replace(['{', '}'], "");
        for method in item.as_object().unwrap().keys().map(|method| method.to_uppercase()) {
            let status = |token: &str| server.with_token(token).call(&method, &path, &[], &[]).status;
            let without = server.call(&method, &path, &[], &[]).status;
            assert_eq!(status("admin-secret"), without, "{method} {template}");
            let let_in = ROLES.into_iter().filter(|role| !matches!(status(&token(role)), 401 | 403));
            let callers = if without == 401 { let_in.collect::<Vec<_>>().join(" ") } else { "anyone".into() };
            found.insert(format!("{method} {template}"), callers);
        }
    }
    let expected = ROUTES
        .iter()
        .flat_map(|(callers, routes)| routes.iter().map(|route| (route.to_string(), callers.to_string())));
    assert_eq!(found, expected.collect());
}

#[test]
fn the_postgres_wire_takes_each_token_and_no_other_password() {
    let server = with_tokens().flag("--pg-listen", "127.0.0.1:0").start();
    assert_eq!(["read", "write", "admin"].map(|role| log_in(&server, &token(role), b'Z')), ["I"; 3]);
    for wrong in ["", "read-secret", &token("read").repeat(2)] {
        assert!(log_in(&server, wrong, b'E').contains("28P01"));
    }
}

#[test]
fn no_token_shows_in_the_log_the_help_the_status_or_an_error() {
    let server = with_tokens().flag("--pg-listen", "127.0.0.1:0").flag("--log", "trace").start();
    let mut shown = String::new();
    for token in ["admin", "read", "write", "wrong"].map(token) {
        for path in ["/v1/status", "/metrics", "/v1/access", "/v1/views/none"] {
            shown += &server.with_token(&token).get(path).text();
        }
        shown += &log_in(&server, &token, if token.starts_with("wrong") { b'E' } else { b'Z' });
    }
    server.write("tokens.toml", format!("admin_token = '{0}'\ntoken = '{0}'", token("admin")));
    for command in ["serve", "status"] {
        let mut help = server.command(&[command, "--config", "tokens.toml", "--help"]);
        help.env("DOVETAIL_READ_TOKEN", token("read")).env("DOVETAIL_TOKEN", token("read"));
        shown += &stdout(help.output().unwrap());
    }
    shown += &stdout(server.cli(&["status", "--config", "tokens.toml"]));
    shown += &stderr(server.cli(&["status", "--token", &token("wrong")]));
    shown += &with_tokens().flag("--write-token", &token("admin")).refusal();
    shown += &fs::read_to_string(server.folder().join("stderr")).unwrap();
    assert!(shown.contains("answered a request") && shown.contains("the same token"));
    assert_eq!(shown.lines().find(|line| line.contains("secret-of-this-test")), None);
}

#[test]
fn a_token_from_a_file_may_end_in_a_line_break_but_may_not_be_empty() {
    let server = Launch::serve().env("DOVETAIL_ADMIN_TOKEN", "secret\n").start();
    assert_eq!(server.with_token("secret").number("SELECT 1"), 1);
    assert!(Launch::serve().env("DOVETAIL_ADMIN_TOKEN", "").refusal().contains("may not be empty"));
}

#[test]
fn without_tokens_only_this_machine_is_served_unless_others_are_allowed() {
    let refusal = Launch::serve().flag("--listen", "0.0.0.0:0").refusal();
    assert!(refusal.contains("DOVETAIL_ADMIN_TOKEN") && refusal.contains("--allow-anonymous"), "{refusal}");
    assert!(with_tokens().env("DOVETAIL_ALLOW_ANONYMOUS", "1").refusal().contains("without tokens"));

    let statuses = |server: Server| {
        let (host, foreign) = (("Host", "events.example"), ("Origin", "https://elsewhere.example"));
        let requests: [&[_]; 5] =
            [&[], &[host], &[host, ("Origin", "https://events.example")], &[foreign], &[host, foreign]];
        requests.map(|headers| server.call("GET", "/v1/status", headers, &[]).status)
    };
    assert_eq!(statuses(Launch::serve().start()), [200, 403, 403, 403, 403]);
    let open = Launch::serve().env("DOVETAIL_ALLOW_ANONYMOUS", "1").start();
    assert_eq!(statuses(open), [200, 200, 200, 403, 403]);
}
