//! Signed tokens and row policies.

mod limits;
mod only_own_rows;
mod policies;
mod tokens;
mod transport;

use std::ops::Deref;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use postgres::{NoTls, SimpleQueryMessage};
use ring::hmac;
use serde_json::{Value, json};

use crate::harness::{Client, Launch, Server};

const SECRET: &str = "a secret of this test, long enough";
const ADMIN: &str = "the admin's token";

/// A JWT as RFC 7519 has it, made without the product's code.
fn signed(header: &Value, claims: &Value, secret: &str) -> String {
    let signed = [header, claims].map(|part| BASE64.encode(part.to_string())).join(".");
    let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()), signed.as_bytes());
    format!("{signed}.{}", BASE64.encode(signature))
}

fn token_for(seconds: i64, mut claims: Value) -> String {
    claims["exp"] = (chrono::Utc::now().timestamp() + seconds).into();
    signed(&json!({"alg": "HS256"}), &claims, SECRET)
}

fn token(tenant: &str) -> String {
    token_for(3600, json!({"tenant": tenant}))
}

fn launch() -> Launch {
    Launch::serve()
        .env("DOVETAIL_ADMIN_TOKEN", ADMIN)
        .env("DOVETAIL_JWT_SECRET", SECRET)
        .flag("--pg-listen", "127.0.0.1:0")
}

/// Dereferences to a client with the admin token.
struct Site {
    server: Server,
    admin: Client,
}

impl Site {
    fn new(launch: Launch, statements: &[&str]) -> Self {
        let server = launch.start();
        let admin = server.with_token(ADMIN);
        admin.define(statements);
        Self { server, admin }
    }

    /// The view `usage` has a policy, and a row for each of the tenants `a` and `b`.
    fn small(launch: Launch) -> Self {
        Self::new(
            launch,
            &[
                "CREATE STREAM e (tenant TEXT, note TEXT, v BIGINT)",
                "CREATE MATERIALIZED VIEW usage AS SELECT tenant, max(note) AS note, sum(v) AS total FROM e GROUP BY tenant",
                "CREATE MATERIALIZED VIEW everyone AS SELECT sum(v) AS total FROM e",
                "CREATE POLICY own ON usage USING (tenant = claim('tenant'))",
                "INSERT INTO e VALUES ('a', '1', 1), ('b', 'private', 0)",
            ],
        )
    }

    fn tenant(&self, name: &str) -> Client {
        self.with_token(&token(name))
    }

    fn wire(&self, password: &str) -> postgres::Client {
        self.connect(password).unwrap()
    }

    fn connect(&self, password: &str) -> Result<postgres::Client, postgres::Error> {
        let port = self.server.postgres_port().parse().unwrap();
        postgres::Config::new().host("127.0.0.1").port(port).user("anyone").password(password).connect(NoTls)
    }
}

impl Deref for Site {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.admin
    }
}

/// The rows of an answer on the wire, sorted.
#[track_caller]
fn texts(wire: &mut postgres::Client, sql: &str) -> Vec<String> {
    let text = |message: &SimpleQueryMessage| match message {
        SimpleQueryMessage::Row(row) => {
            Some((0..row.len()).map(|index| row.get(index).unwrap_or("NULL")).collect::<Vec<_>>().join("|"))
        }
        _ => None,
    };
    let mut rows: Vec<_> = wire.simple_query(sql).unwrap().iter().filter_map(text).collect();
    rows.sort();
    rows
}
