//! The HTTP API. Methods named `try_…` survive a server that is killed; the others panic.

use std::io::Read;
use std::time::Duration;

use serde_json::{Value, json};
use ureq::http::{HeaderMap, Request, Response};
use ureq::{Agent, Body};

use super::ndjson;
use super::rows::{Row, assert_rows, rows_of_reply};

pub const NDJSON: (&str, &str) = ("Content-Type", "application/x-ndjson");
const JSON: (&str, &str) = ("Content-Type", "application/json");

pub type Headers<'a> = &'a [(&'a str, &'a str)];

pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
    /// What was asked, for failure messages.
    request: String,
}

impl Reply {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }

    /// The body of a reply that must be a success.
    #[track_caller]
    pub fn ok(&self) -> Value {
        assert!((200..300).contains(&self.status), "{}: {} {}", self.request, self.status, self.text());
        serde_json::from_slice(&self.body).unwrap()
    }

    /// The error of a reply that must have this status.
    #[track_caller]
    pub fn error(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}: {}", self.request, self.text());
        let error = serde_json::from_slice::<Value>(&self.body).unwrap()["error"].take();
        assert!(error["code"].is_string() && error["message"].is_string(), "{}", self.text());
        error
    }

    /// Asserts the status, and that the message holds each of the lower-case `words`.
    #[track_caller]
    pub fn assert_refused(&self, status: u16, words: &[&str]) {
        let message = self.error(status)["message"].as_str().unwrap().to_lowercase();
        for word in words {
            assert!(message.contains(word), "{}: no {word:?} in {message:?}", self.request);
        }
    }

    #[track_caller]
    pub fn rows(&self) -> Vec<Row> {
        rows_of_reply(&self.ok()["rows"])
    }
}

#[derive(Clone)]
pub struct Client {
    agent: Agent,
    url: String,
    token: Option<String>,
}

impl Client {
    pub fn new(url: String) -> Self {
        let config = Agent::config_builder()
            .proxy(None)
            .http_status_as_error(false)
            .timeout_global(Some(Duration::from_secs(600)))
            // This is for a whole body, and a feed may be open throughout a long test.
            .timeout_recv_body(Some(5 * super::waiting::PATIENCE))
            // A server may close a connection whose request it refused unread.
            .max_idle_connections(0)
            .max_idle_connections_per_host(0)
            .build();
        Self { agent: config.new_agent(), url, token: None }
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    pub fn with_token(&self, token: &str) -> Self {
        Self { token: Some(token.into()), ..self.clone() }
    }

    /// Sends a request, and leaves the reply's body unread.
    pub(super) fn open(
        &self,
        method: &str,
        path: &str,
        headers: Headers,
        body: &[u8],
    ) -> Result<Response<Body>, ureq::Error> {
        let mut request = Request::builder().method(method).uri(format!("{}{path}", self.url));
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        match method {
            "POST" | "PUT" => self.agent.run(request.body(body)?),
            _ => self.agent.run(request.body(())?),
        }
    }

    pub fn try_call(
        &self,
        method: &str,
        path: &str,
        headers: Headers,
        body: &[u8],
    ) -> Result<Reply, ureq::Error> {
        let request = format!("{method} {path} {}", String::from_utf8_lossy(&body[..body.len().min(600)]));
        let (head, content) = self.open(method, path, headers, body)?.into_parts();
        let mut body = Vec::new();
        content.into_reader().read_to_end(&mut body)?;
        Ok(Reply { status: head.status.as_u16(), headers: head.headers, body, request })
    }

    pub fn try_post(&self, path: &str, body: Value) -> Result<Reply, ureq::Error> {
        self.try_call("POST", path, &[JSON], body.to_string().as_bytes())
    }

    #[track_caller]
    pub fn call(&self, method: &str, path: &str, headers: Headers, body: &[u8]) -> Reply {
        self.try_call(method, path, headers, body).unwrap()
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Reply {
        self.call("GET", path, &[], &[])
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: Value) -> Reply {
        self.try_post(path, body).unwrap()
    }

    /// Without routing, so that a query on a stream is a check on its views.
    #[track_caller]
    pub fn sql(&self, sql: &str) -> Reply {
        self.post("/v1/sql", json!({"sql": sql, "routing": false}))
    }

    /// The answer to a query, in the format that `accept` names.
    #[track_caller]
    pub fn export(&self, sql: &str, accept: &str) -> Reply {
        let body = json!({"sql": sql}).to_string();
        let reply = self.call("POST", "/v1/sql", &[JSON, ("Accept", accept)], body.as_bytes());
        assert_eq!(reply.status, 200, "{}", reply.text());
        reply
    }

    #[track_caller]
    pub fn define(&self, statements: &[&str]) {
        for statement in statements {
            self.sql(statement).ok();
        }
    }

    #[track_caller]
    pub fn rows(&self, sql: &str) -> Vec<Row> {
        self.sql(sql).rows()
    }

    /// The answer from the batch views alone.
    #[track_caller]
    pub fn batch_rows(&self, sql: &str) -> Vec<Row> {
        self.post("/v1/sql", json!({"sql": sql, "layer": "batch"})).rows()
    }

    /// Checks the rows of an answer, in any order.
    #[track_caller]
    pub fn assert(&self, sql: &str, expected: Value) {
        assert_rows(&self.rows(sql), &expected, sql);
    }

    /// Waits until a query gives these rows, in this order.
    #[track_caller]
    pub fn await_rows(&self, sql: &str, rows: Value) {
        super::eventually(&format!("{sql} gives {rows}"), || {
            let reply = self.sql(sql);
            reply.status == 200 && reply.ok()["rows"] == rows
        });
    }

    /// The answer to a query for one integer.
    #[track_caller]
    pub fn number(&self, sql: &str) -> i64 {
        self.rows(sql)[0][0].as_i64().unwrap()
    }

    /// Posts a body to `/v1/streams/{target}`, such as `orders/events?on_error=skip`.
    #[track_caller]
    pub fn upload(&self, target: &str, headers: Headers, body: impl AsRef<[u8]>) -> Reply {
        self.call("POST", &format!("/v1/streams/{target}"), headers, body.as_ref())
    }

    /// Sends a JSON array of events, and returns once queries see them.
    #[track_caller]
    pub fn send(&self, stream: &str, events: Value) -> Value {
        let events = events.as_array().unwrap();
        let reply = self.upload(&format!("{stream}/events"), &[NDJSON], ndjson(events));
        assert_eq!(reply.status, 200, "{}", reply.text());
        let receipt = reply.ok();
        assert_eq!(receipt["accepted"], events.len());
        receipt
    }

    /// Loads a file, and returns once it has landed.
    #[track_caller]
    pub fn load(&self, stream: &str, headers: Headers, file: impl AsRef<[u8]>) -> Value {
        let load = self.upload(&format!("{stream}/loads?wait=true"), headers, file).ok();
        assert_eq!(load["state"], "landed", "{load}");
        load
    }

    /// Makes a batch run that must land without drift.
    #[track_caller]
    pub fn run(&self, mut options: Value) -> Value {
        options["wait"] = true.into();
        let run = self.post("/v1/batch-runs", options).ok();
        assert_eq!(run["state"], "landed", "{run}");
        for view in run["views"].as_array().unwrap() {
            // There is no figure for a view that the run did not recompute.
            assert_eq!(view["drifted_rows"].as_u64().unwrap_or(0), 0, "drift: {view}");
        }
        run
    }

    #[track_caller]
    pub fn full_run(&self) -> Value {
        self.run(json!({}))
    }

    #[track_caller]
    pub fn incremental_run(&self) -> Value {
        self.run(json!({"incremental": true}))
    }

    /// The records under `/v1/{kind}`: `batch-runs`, `loads` or `backfills`.
    #[track_caller]
    pub fn jobs(&self, kind: &str) -> Vec<Value> {
        self.get(&format!("/v1/{kind}")).ok().as_array().unwrap().clone()
    }

    /// The present state of an earlier record.
    #[track_caller]
    pub fn job(&self, kind: &str, record: &Value) -> Value {
        self.get(&format!("/v1/{kind}/{}", record["id"].as_str().unwrap())).ok()
    }

    /// The entry of this name among the status's `streams` or `views`.
    #[track_caller]
    pub fn status(&self, kind: &str, name: &str) -> Value {
        let status = self.get("/v1/status").ok();
        status[kind].as_array().unwrap().iter().find(|entry| entry["name"] == name).unwrap().clone()
    }
}
