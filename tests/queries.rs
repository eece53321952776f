//! Queries: their options, their result formats and what they may not do.

use arrow::ipc::reader::StreamReader;
use serde_json::{Value, json};

use crate::harness::{Server, assert_rows, at, read_parquet, rows_of};
use crate::shop::{self, numbered, sale};

#[test]
fn a_reply_names_its_columns_and_the_views_it_read() {
    let server = shop::open();
    server.send("sales", json!([sale("nut", 2), sale("it's", 3), sale("bolt", 9)]));
    let sql = "SELECT item, units FROM by_item WHERE item = $1 OR units > $2";
    let reply = server.post("/v1/sql", json!({"sql": sql, "params": ["it's", 5]}));
    assert_rows(&reply.rows(), &json!([["it's", 3], ["bolt", 9]]), sql);
    let answer = reply.ok();
    assert_eq!(answer["columns"][1]["name"], "units");
    assert_eq!(answer["views"], json!(["by_item"]));
    assert!(answer["position"].is_string());
    assert!(server.sql("EXPLAIN SELECT * FROM by_item").ok()["rows"].to_string().contains("by_item"));
}

#[test]
fn a_view_can_be_read_by_its_address() {
    let server = shop::open();
    server.send("sales", json!([sale("nut", 2), sale("wing nut", 3)]));
    server.full_run();
    server.send("sales", json!([sale("wing nut", 4), sale("bolt", 9)]));
    assert_rows(&server.get("/v1/views/by_item?item=wing%20nut").rows(), &json!([["wing nut", 7]]), "by key");
    assert_rows(&server.get("/v1/views/by_item?units=9").rows(), &json!([["bolt", 9]]), "by value");
    assert_eq!(server.get("/v1/views/by_item?limit=2").rows().len(), 2);
    server.get("/v1/views/by_item?colour=red").assert_refused(400, &["colour"]);
    server.get("/v1/views/by_colour").assert_refused(404, &["by_colour"]);
}

#[test]
fn any_answer_can_be_exported() {
    let server = shop::open();
    // More rows than one Arrow batch, so that the reply is streamed in parts.
    server.send("sales", numbered(0..9000).into());
    let sql = "SELECT item, units FROM by_item ORDER BY item";
    let expected = server.rows(sql);
    assert_eq!(expected.len(), 9000);

    let parquet = server.export(sql, "application/vnd.apache.parquet");
    assert_eq!(rows_of(&read_parquet(parquet.body)), expected);

    let arrow = server.export(sql, "application/vnd.apache.arrow.stream").body;
    let batches: Vec<_> = StreamReader::try_new(&arrow[..], None).unwrap().map(Result::unwrap).collect();
    assert_eq!(rows_of(&batches), expected);

    let csv = server.export(sql, "text/csv");
    assert!(csv.headers["Content-Type"].to_str().unwrap().starts_with("text/csv"));
    assert!(csv.text().lines().take(2).eq(["item,units", "item 0,1"]));
    assert_eq!(csv.text().lines().count(), 9001);

    let lines = server.export(sql, "application/x-ndjson").text();
    let objects: Vec<Value> = lines.lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!((objects.len(), &objects[0]), (9000, &json!({"item": "item 0", "units": 1})));
}

#[test]
fn sql_can_neither_read_nor_write_files_nor_change_settings() {
    let server = shop::open();
    server.write("notes.csv", "note\nnot for queries\n");
    let folder = server.folder().display();
    for statement in [
        format!("SELECT * FROM \"{folder}/notes.csv\""),
        format!("SELECT * FROM 'file://{folder}/notes.csv'"),
        format!("CREATE MATERIALIZED VIEW leak WITH (mode = 'batch') AS SELECT * FROM '{folder}/notes.csv'"),
        format!("CREATE EXTERNAL TABLE notes STORED AS CSV LOCATION '{folder}/notes.csv'"),
        format!("COPY sales TO '{folder}/out.parquet'"),
        format!("EXPLAIN ANALYZE COPY (SELECT 1) TO '{folder}/out.parquet'"),
        "SET datafusion.execution.batch_size = 1".into(),
        "SELECT 1 AS one INTO scratch".into(),
    ] {
        let reply = server.sql(&statement);
        assert!(matches!(reply.status, 400 | 404), "{statement}: {}", reply.text());
        assert!(!reply.text().contains("not for queries"));
    }
    assert!(!server.folder().join("out.parquet").exists());
}

#[test]
fn a_sum_is_judged_by_its_total_and_not_by_its_parts() {
    let mut server = shop::open();
    server.send("sales", json!([sale("nut", i64::MAX), sale("nut", i64::MAX)]));
    server.sql("SELECT * FROM by_item").assert_refused(400, &["overflow"]);
    server.sql("SELECT sum(units) FROM sales").assert_refused(400, &["overflow"]);
    server.sql("SELECT units + 1 FROM sales").assert_refused(400, &["overflow"]);
    server.send("sales", json!([sale("nut", -i64::MAX), sale("nut", -7)]));
    server.assert_in_every_layer("SELECT * FROM by_item", json!([["nut", i64::MAX - 7]]));
}

#[test]
fn a_decimal_sum_beyond_38_digits_is_an_error() {
    let server = Server::with(&[
        "CREATE STREAM debts (amount DECIMAL(38, 0))",
        "CREATE MATERIALIZED VIEW owed AS SELECT sum(amount) AS total FROM debts",
    ]);
    let nines = "9".repeat(38);
    server.send("debts", json!([{"amount": nines}]));
    server.full_run();
    server.assert("SELECT * FROM owed", json!([[nines]]));
    server.send("debts", json!([{"amount": 1}]));
    server.sql("SELECT * FROM owed").assert_refused(400, &["overflow"]);
}

#[test]
fn sketches_merge_across_the_cut_within_their_error() {
    let server = Server::with(&[
        shop::SALES,
        "CREATE MATERIALIZED VIEW about AS SELECT approx_distinct(item) AS items,
         approx_median(CAST(units AS DOUBLE)) AS middle FROM sales",
    ]);
    let sales = |from: i64| (from..from + 6000).map(|n| sale(&format!("item {n}"), n)).collect();
    server.send("sales", sales(0));
    server.full_run();
    server.send("sales", sales(4000));
    let row = server.rows("SELECT * FROM about").remove(0);
    assert!((9500.0..10_500.0).contains(&row[0].as_f64().unwrap()), "{row:?}");
    assert!((4750.0..5250.0).contains(&row[1].as_f64().unwrap()), "{row:?}");
    // The recomputed sketches may differ from the merged ones, which is not drift.
    server.full_run();
}

#[test]
fn json_columns_can_be_read_grouped_and_computed_from() {
    let mut server = Server::with(&[
        "CREATE STREAM hooks (body JSON, ts TIMESTAMP AS (to_timestamp(body ->> 'sent')),
         id BIGINT AS (CAST(body ->> 'id' AS BIGINT))) WITH (event_time = 'ts', unique_key = 'id')",
        "CREATE MATERIALIZED VIEW by_city AS SELECT body -> 'to' ->> 'city' AS city, count(*) AS parcels,
         max(ts) AS newest FROM hooks GROUP BY 1",
    ]);
    let hook = |id: i64, to: Value| json!({"body": {"id": id, "sent": at(id), "to": to}});
    server.send("hooks", json!([hook(1, json!({"city": "Lima"})), hook(2, json!([]))]));
    server.incremental_run();
    server.send("hooks", json!([hook(1, json!({"city": "Oslo"})), hook(3, json!({"city": "Lima"}))]));
    server.assert_in_every_layer("SELECT * FROM by_city", json!([["Lima", 2, at(3)], [null, 1, at(2)]]));
}

#[test]
fn a_select_list_is_not_computed_on_rows_that_where_rejects() {
    let mut server =
        Server::with(&["CREATE STREAM e (a INT, b INT, c INT)", "INSERT INTO e VALUES (4, 2, 6), (1, 0, 1)"]);
    server.assert_in_every_layer("SELECT b, (a + c) / b FROM e WHERE b <> 0", json!([[2, 5]]));
}
