//! The changelog topic of a view.

use serde_json::{Value, json};

use super::{Topic, deployment, start};
use crate::harness::eventually;

#[test]
#[ignore = "needs Kafka"]
fn a_changelog_mirrors_its_view_through_removals_restarts_and_replacements() {
    let deployment = deployment();
    let (topic, mut server) = (Topic::absent(&deployment, "out"), start(&deployment));
    let view = |name: &str, query: &str| {
        format!("CREATE OR REPLACE MATERIALIZED VIEW {name} WITH (changelog = '{}') AS {query}", topic.name)
    };
    let await_groups = |groups: &[(&str, i64)]| {
        let record = |&(k, v): &(&str, i64)| (json!({"k": k}).to_string(), json!({"v": v, "k": k}));
        let expected: Value = groups.iter().map(record).collect();
        eventually(&format!("the topic holds {expected}"), || topic.table() == expected);
    };
    server.define(&["CREATE STREAM e (id INT, k TEXT, v BIGINT) WITH (primary_key = 'id')"]);
    server.sql(&view("sums", "SELECT sum(v) AS v FROM e GROUP BY k")).assert_refused(400, &["group by"]);
    server.send("e", json!([{"id": 1, "k": "a", "v": 1}, {"id": 2, "k": "b", "v": 2}]));
    server.define(&[&view("sums", "SELECT sum(v) AS v, k FROM e GROUP BY k")]);
    server.sql(&view("rival", "SELECT * FROM e")).assert_refused(409, &["changelog of sums"]);
    await_groups(&[("a", 1), ("b", 2)]);

    server.send("e", json!([{"id": 1, "k": "c", "v": 4}]));
    await_groups(&[("b", 2), ("c", 4)]);
    assert!(topic.records().contains(&(r#"{"k":"a"}"#.into(), None)));

    server.restart();
    server.send("e", json!([{"id": 3, "k": "c", "v": 8}]));
    await_groups(&[("b", 2), ("c", 12)]);
    server.define(&[&view("sums", "SELECT sum(v) AS v, k FROM e GROUP BY k HAVING count(*) > 1")]);
    await_groups(&[("c", 12)]);
    // Two rows, a change of two keys, one update and one tombstone. Nothing was published twice.
    assert_eq!(topic.records().len(), 6);
}

#[test]
#[ignore = "needs Kafka"]
fn a_changelog_has_a_small_change_to_a_large_total() {
    let deployment = deployment();
    let (topic, server) = (Topic::absent(&deployment, "out"), start(&deployment));
    let query = "SELECT k, sum(x) AS total FROM e GROUP BY k ORDER BY total DESC LIMIT 10";
    server.define(&[
        "CREATE STREAM e (k TEXT, x DOUBLE)",
        &format!("CREATE MATERIALIZED VIEW best WITH (changelog = '{}') AS {query}", topic.name),
    ]);
    for (x, total) in [(1e12, 1e12), (500.0, 1e12 + 500.0)] {
        server.send("e", json!([{"k": "a", "x": x}]));
        eventually("the topic has the total", || topic.table()[r#"{"k":"a"}"#]["total"] == total);
    }
    assert_eq!(topic.records().len(), 2);
}

#[test]
#[ignore = "needs Kafka"]
fn a_topic_that_would_lose_rows_to_retention_is_refused() {
    let deployment = deployment();
    let server = start(&deployment);
    server.define(&["CREATE STREAM e (k TEXT)"]);
    let define = |suffix: &str, policy: &str| {
        let topic = Topic::absent(&deployment, suffix);
        topic.create(1, policy);
        server.sql(&format!(
            "CREATE MATERIALIZED VIEW v WITH (changelog = '{}') AS SELECT k FROM e GROUP BY k",
            topic.name
        ))
    };
    define("a", "delete").assert_refused(400, &["cleanup.policy=delete"]);
    define("b", "compact,delete").assert_refused(400, &["cleanup.policy=compact,delete"]);
    define("c", "compact").ok();
}
