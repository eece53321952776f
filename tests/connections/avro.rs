//! Avro on Kafka, as confluent-kafka's serializer writes it. The registry is a stand-in with the same HTTP API.

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Deployment, Listener, eventually, stdout};
use crate::kafka::Topic;
use crate::postgres::{CLIENTS, installed};

fn record(name: &str, fields: Value) -> Value {
    json!({"type": "record", "name": name, "fields": fields})
}

/// By their ids, from 1.
fn schemas() -> [Value; 4] {
    let field = |name: &str, kind: Value| json!({"name": name, "type": kind});
    let logical = |kind: &str, name: &str| json!({"type": kind, "logicalType": name});
    let row = record(
        "Value",
        json!([
            field("id", json!("int")),
            field("ts", json!({"type": "long", "connect.name": "io.debezium.time.MicroTimestamp"}))
        ]),
    );
    [
        record("Sale", json!([field("id", json!("int")), field("ts", logical("long", "timestamp-millis"))])),
        record(
            "Sale",
            json!([
                field("ts", logical("long", "timestamp-micros")),
                field("id", json!("long")),
                field(
                    "price",
                    json!(["null", {"type": "bytes", "logicalType": "decimal", "precision": 20, "scale": 2}])
                ),
                field("due", logical("int", "date")),
                field("code", logical("string", "uuid")),
                field("kind", json!({"type": "enum", "name": "Kind", "symbols": ["new", "used"]})),
                field("weight", json!("double")),
                field("note", json!(["null", "long", "string"])),
                field("tags", json!({"type": "map", "values": {"type": "array", "items": "int"}})),
            ]),
        ),
        record(
            "Envelope",
            json!([
                field("before", json!(["null", row])),
                field("after", json!(["null", "Value"])),
                field("op", json!("string"))
            ]),
        ),
        record("Key", json!([field("id", json!("int"))])),
    ]
}

fn registry() -> Listener {
    Listener::start(|path| {
        // The serializer registers a schema under a subject, which these tests name by its id.
        let id: usize = path.split('/').find_map(|part| part.parse().ok()).unwrap_or(0);
        match schemas().get(id.wrapping_sub(1)) {
            Some(schema) => json!({"id": id, "schema": schema.to_string()}).to_string(),
            None => json!({"error_code": 40403}).to_string(),
        }
    })
}

/// Each record is `[key, value]`, and each of those null or `[id of its schema, datum]`.
fn produce(deployment: &Deployment, topic: &Topic, records: Value) {
    let registry = registry();
    let mut python = Command::new(installed("bin/python"));
    python.env_clear().arg("-B").arg(format!("{CLIENTS}/produce_avro.py"));
    python.args([
        deployment.variable("DOVETAIL_KAFKA"),
        &registry.url,
        &topic.name,
        &json!(schemas()).to_string(),
        &records.to_string(),
    ]);
    stdout(python.output().unwrap());
}

#[test]
#[ignore = "needs Kafka and the Python clients"]
fn schemas_evolve_and_a_registry_that_is_down_delays_records_and_rejects_none() {
    let (deployment, registry) =
        (Deployment::new().without("DOVETAIL_REDIS").without("DOVETAIL_STORE"), registry());
    let (topic, launch) = (Topic::new(&deployment, 1), || deployment.launch("batch,speed,serving"));
    let sales = format!(
        "CREATE STREAM sales (id BIGINT, ts TIMESTAMP, price DECIMAL(20, 2), due DATE, code TEXT, kind TEXT, weight DOUBLE, note TEXT, tags JSON)
         WITH (topic = '{}', format = 'avro')",
        topic.name
    );
    launch().start().sql(&sales).assert_refused(400, &["--schema-registry"]);
    let mut server =
        launch().flag("--schema-registry", &registry.url.replace("//", "//user:s3cret@")).start();
    server.define(&[
        &sales,
        "CREATE MATERIALIZED VIEW n AS SELECT count(*) AS n FROM sales",
        "CREATE STREAM other (v INT)",
    ]);
    produce(&deployment, &topic, json!([[null, [1, {"id": 1, "ts": 1500}]]]));
    server.await_rows("SELECT id, ts, price FROM sales", json!([[1, "1970-01-01T00:00:01.500Z", null]]));
    assert_eq!(registry.calls()[0].headers["authorization"], "Basic dXNlcjpzM2NyZXQ=");

    registry.answer_with(503);
    let code = "0b5c2a1e-7d2f-4c1b-9a55-3f2e1d0c9b8a";
    let sale = json!({"ts": 1, "id": 2, "price": "-123456789012345678.91", "due": 20522, "code": code, "kind": "used",
        "weight": 0.1, "note": "n", "tags": {"a": [1]}});
    produce(&deployment, &topic, json!([[null, [2, sale]]]));
    let is_delayed = |status: Value| {
        status["error"]
            .as_str()
            .is_some_and(|error| error.contains("--schema-registry") && !error.contains("s3cret"))
    };
    eventually("the status says why", || is_delayed(server.status("streams", "sales")));
    server.send("other", json!([{"v": 1}]));
    server.assert("SELECT * FROM n", json!([[1]]));
    server.restart();
    server.send("other", json!([{"v": 2}]));
    registry.answer_with(200);
    let row = json!([
        2,
        "1970-01-01T00:00:00.000001Z",
        "-123456789012345678.91",
        "2026-03-10",
        code,
        "used",
        0.1,
        "n",
        r#"{"a":[1]}"#
    ]);
    server.await_rows("SELECT * FROM sales WHERE id = 2", json!([row]));
    server.await_rows("SELECT * FROM n", json!([[2]]));
    server.assert("SELECT message FROM system.rejects", json!([]));

    let texts: [&[u8]; 5] = [
        b"{}",
        b"\0\0\0\0\x01\x02",
        b"\0\0\0\0\x01\x06\x02",
        b"\0\0\0\0\x01\x02\x02\x02",
        b"\0\0\0\0\x09\x02",
    ];
    topic.send_keyed(0, &texts.map(|text| (None, Some(text))));
    server.await_rows("SELECT * FROM n", json!([[3]]));
    server.await_rows("SELECT count(*) FROM system.rejects", json!([[4]]));
    server.upload("sales/events", &[], r#"{"id": 4}"#).assert_refused(400, &["holds avro"]);
    server.full_run();
}

#[test]
#[ignore = "needs Kafka and the Python clients"]
fn changes_and_tombstones_may_be_avro_too() {
    let (deployment, registry) =
        (Deployment::new().without("DOVETAIL_REDIS").without("DOVETAIL_STORE"), registry());
    let topic = Topic::new(&deployment, 1);
    let server = deployment.launch("batch,speed,serving").flag("--schema-registry", &registry.url).start();
    let options =
        format!("topic = '{}', format = 'avro', envelope = 'debezium', primary_key = 'id'", topic.name);
    server.define(&[&format!("CREATE STREAM s (id INT, ts TIMESTAMP) WITH ({options})")]);
    let change =
        |op, side: &str, id| json!([[4, {"id": id}], [3, {"op": op, side: {"id": id, "ts": 1_000_001}}]]);
    let records = json!([change("c", "after", 1), change("c", "after", 2), change("d", "before", 1), [[4, {"id": 2}], null], change("c", "after", 3)]);
    produce(&deployment, &topic, records);
    server.await_rows("SELECT * FROM s", json!([[3, "1970-01-01T00:00:01.000001Z"]]));
    server.assert("SELECT message FROM system.rejects", json!([]));
}
