//! Topics that other producers write.

use serde_json::json;

use super::{TOTAL, Topic, counts, deployment, start, summing};

#[test]
#[ignore = "needs Kafka"]
fn only_committed_records_count_and_a_closing_marker_holds_nothing_up() {
    let deployment = deployment();
    let topic = Topic::new(&deployment, 1);
    let mut server = summing(&deployment, &topic);
    topic.begin(1).commit();
    let open = topic.begin(100);
    server.await_rows(TOTAL, json!([[1]]));
    server.full_run();
    open.abort();
    topic.begin(2).commit();

    server.await_rows(TOTAL, json!([[3]]));
    let status = server.status("streams", "e");
    assert_eq!((&status["events"], &status["lag_events"]), (&json!(2), &json!(0)));
    server.assert_in_every_layer(TOTAL, json!([[3]]));
    assert_eq!((counts(&server), server.batch_rows(TOTAL)), (json!([2, 2, 0]), server.rows(TOTAL)));
}

#[test]
#[ignore = "needs Kafka"]
fn bad_records_are_skipped_and_kept_once_with_their_offsets() {
    let deployment = deployment();
    let topic = Topic::new(&deployment, 1);
    let mut server = summing(&deployment, &topic);
    server.define(&[
        "CREATE MATERIALIZED VIEW bad WITH (mode = 'kappa') AS SELECT count(*) AS n FROM system.rejects",
    ]);
    let values: [&[u8]; 5] = [br#"{"v": 1}"#, br#"{"v": "#, br#"{"v": "abc"}"#, b"\xff\xfe", br#"{"v": 2}"#];
    topic.send_keyed(0, &values.map(|value| (None, Some(value))));

    server.await_rows(TOTAL, json!([[3]]));
    server.await_rows("SELECT n FROM bad", json!([[3]]));
    server.assert_in_every_layer(TOTAL, json!([[3]]));
    server.assert(
        r#"SELECT stream, "partition", "offset", event FROM system.rejects"#,
        json!([["e", 0, 1, "{\"v\":"], ["e", 0, 2, "{\"v\": \"abc\"}"], ["e", 0, 3, "\u{fffd}\u{fffd}"]]),
    );
    assert_eq!(counts(&server), json!([2, 2, 0]));
}

#[test]
#[ignore = "needs Kafka"]
fn a_stream_starts_at_the_oldest_record_and_picks_up_new_partitions() {
    let deployment = deployment();
    let topic = Topic::new(&deployment, 2);
    topic.send(0, &[1000, 1]);
    topic.send(1, &[2]);
    topic.delete_before(1);
    let mut server = summing(&deployment, &topic);
    server.assert(TOTAL, json!([[3]]));
    server.define(&[&format!("CREATE STREAM twin (v INT) WITH (topic = '{}')", topic.name)]);

    topic.grow(4);
    topic.send(3, &[4]);
    server.await_rows(TOTAL, json!([[7]]));
    (0..4).for_each(|_| _ = server.send("e", json!([{"v": 10}])));
    server.await_rows("SELECT sum(v) FROM twin", json!([[47]]));
    server.assert_in_every_layer(TOTAL, json!([[47]]));

    server.define(&["DROP STREAM twin"]);
    assert_eq!(topic.partitions(), 4);
}

#[test]
#[ignore = "needs Kafka"]
fn a_record_is_judged_by_the_columns_in_force_at_its_offset() {
    let deployment = deployment();
    let topic = Topic::new(&deployment, 1);
    let mut server = summing(&deployment, &topic);
    let values: [&[u8]; 2] = [br#"{"v": 1, "w": 5}"#, br#"{"v": 10, "w": "x"}"#];
    let records = values.map(|value| (None, Some(value)));
    topic.send_keyed(0, &records);
    server.define(&["ALTER STREAM e ADD COLUMN w INT"]);
    topic.send_keyed(0, &records);

    server.await_rows(TOTAL, json!([[12]]));
    server.assert_in_every_layer("SELECT v, w FROM e", json!([[1, 5], [10, null], [1, 5]]));
    server.assert(r#"SELECT "offset", "column" FROM system.rejects"#, json!([[3, "w"]]));
}

#[test]
#[ignore = "needs Kafka"]
fn a_compacted_topic_is_a_dimension_table_whose_tombstones_delete() {
    let deployment = deployment();
    let (topic, mut server) = (Topic::absent(&deployment, "products"), start(&deployment));
    let products =
        |key| format!("CREATE STREAM products (sku TEXT, kind TEXT) WITH (topic = '{}'{key})", topic.name);
    server.sql(&products("")).assert_refused(400, &["no topic"]);
    topic.create(1, "compact");
    server.sql(&products("")).assert_refused(400, &["compacted", "primary_key"]);
    server.define(&[
        &products(", primary_key = 'sku'"),
        "CREATE STREAM sales (sku TEXT, v BIGINT)",
        "CREATE MATERIALIZED VIEW kinds AS SELECT kind, sum(v) AS v FROM sales JOIN products USING (sku) GROUP BY 1",
    ]);
    server.send("sales", json!([{"sku": "a", "v": 1}, {"sku": "b", "v": 2}, {"sku": "c", "v": 4}]));
    server.send("products", json!(["a", "b", "c"].map(|sku| json!({"sku": sku, "kind": "old"}))));
    server.full_run();

    let again = br#"{"sku": "c", "kind": "new"}"#;
    topic.send_keyed(0, &[(Some("a"), None), (Some(r#"{"sku": "c"}"#), None), (Some("c"), Some(again))]);
    server.await_rows("SELECT * FROM kinds ORDER BY 1", json!([["new", 4], ["old", 2]]));
    server.assert_in_every_layer("SELECT * FROM kinds", json!([["new", 4], ["old", 2]]));
    server.assert("SELECT * FROM products", json!([["b", "old"], ["c", "new"]]));
}
