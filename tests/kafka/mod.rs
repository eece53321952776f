//! Kafka as the log, on a real broker.

mod broker;
mod changelog;
mod clusters;
mod gaps;
mod keys;
mod requests;
mod topics;

pub use broker::Topic;
pub use clusters::java;
use serde_json::{Value, json};

use crate::harness::{Deployment, Server};

const TOTAL: &str = "SELECT total FROM total";

/// Kafka, with the other backends embedded.
fn deployment() -> Deployment {
    Deployment::new().without("DOVETAIL_REDIS").without("DOVETAIL_STORE")
}

fn start(deployment: &Deployment) -> Server {
    deployment.launch("batch,speed,serving").start()
}

/// A server whose stream `e` reads `topic`, and whose view `total` sums its field `v`.
fn summing(deployment: &Deployment, topic: &Topic) -> Server {
    let server = start(deployment);
    server.define(&[
        &format!("CREATE STREAM e (v BIGINT) WITH (topic = '{}')", topic.name),
        "CREATE MATERIALIZED VIEW total AS SELECT sum(v) AS total FROM e",
    ]);
    server
}

/// The stream's `events`, `archived_events` and `lag_events`.
fn counts(server: &Server) -> Value {
    let status = server.status("streams", "e");
    json!([status["events"], status["archived_events"], status["lag_events"]])
}

#[test]
fn what_needs_kafka_is_refused_without_it() {
    let server = Server::with(&["CREATE STREAM e (v BIGINT)"]);
    for sql in [
        "CREATE STREAM f (v BIGINT) WITH (topic = 't')",
        "CREATE MATERIALIZED VIEW n WITH (changelog = 't') AS SELECT count(*) AS n FROM e",
        "ALTER STREAM e ACCEPT GAP",
    ] {
        server.sql(sql).assert_refused(400, &["--kafka"]);
    }
}
