//! Creating, altering and dropping streams and views, and what is refused.

use serde_json::json;

use crate::harness::{Server, at};
use crate::shop::{self, SALES, sale};

#[test]
fn a_view_that_cannot_be_kept_exact_is_refused_with_the_reason() {
    let server = Server::with(&[
        SALES,
        "CREATE VIEW recent AS SELECT * FROM sales WHERE ts > now() - INTERVAL '1 day'",
    ]);
    let refusals: [(&str, &[&str]); 5] = [
        ("SELECT item FROM sales WHERE ts > now() - INTERVAL '1 day'", &["now"]),
        ("SELECT count(*) AS n FROM recent", &["now"]),
        ("SELECT item, uuid() AS id FROM sales", &["uuid"]),
        ("SELECT sum(units * random()) AS noise FROM sales", &["random"]),
        ("SELECT colour FROM sales", &["colour"]),
    ];
    for (query, words) in refusals {
        server.sql(&format!("CREATE MATERIALIZED VIEW refused AS {query}")).assert_refused(400, words);
    }
    server
        .sql("CREATE MATERIALIZED VIEW refused WITH (mode = 'batch') AS SELECT random() AS r FROM sales")
        .assert_refused(400, &["random"]);
    assert!(!server.sql("SHOW VIEWS").text().contains("refused"));
}

#[test]
fn a_faulty_stream_definition_is_refused_by_name() {
    let server = Server::with(&[SALES]);
    for (definition, culprit) in [
        ("(n INT) WITH (event_time = 'moment')", "moment"),
        ("(label TEXT) WITH (event_time = 'label')", "label"),
        ("(n INT) WITH (primary_key = 'serial')", "serial"),
        ("(n INT) WITH (retention = 'long')", "retention"),
        ("(n INT) WITH (time_zone = 'Mars/Olympus')", "mars/olympus"),
        ("(twice INT, twice TEXT)", "twice"),
    ] {
        server.sql(&format!("CREATE STREAM faulty {definition}")).assert_refused(400, &[culprit]);
    }
    server.sql(SALES).assert_refused(409, &["sales"]);
    server.define(&[&SALES.replace("STREAM", "STREAM IF NOT EXISTS")]);
}

#[test]
fn definitions_can_be_listed_and_described() {
    let server = shop::open();
    let names = |sql| server.rows(sql).into_iter().map(|mut row| row.remove(0)).collect::<Vec<_>>();
    assert!(names("SHOW STREAMS").contains(&json!("sales")));
    assert_eq!(names("SHOW VIEWS"), ["by_item"]);
    assert_eq!(names("DESCRIBE by_item"), ["item", "units"]);
    assert_eq!(names("DESCRIBE sales")[..3], ["ts", "item", "units"]);
}

#[test]
fn nothing_is_dropped_while_a_view_depends_on_it() {
    let server = shop::open();
    server.define(&["CREATE VIEW popular AS SELECT item FROM by_item WHERE units > 10"]);
    server.sql("DROP STREAM sales").assert_refused(409, &["by_item"]);
    server.sql("DROP MATERIALIZED VIEW by_item").assert_refused(409, &["popular"]);
    server.define(&["DROP VIEW popular", "DROP MATERIALIZED VIEW by_item", "DROP STREAM sales"]);
    server.define(&["DROP VIEW IF EXISTS popular", "DROP STREAM IF EXISTS sales"]);
    assert!(server.rows("SHOW VIEWS").is_empty());
}

#[test]
fn a_stream_created_again_inherits_no_events() {
    let mut server = shop::open();
    server.send("sales", json!([sale("archived", 1)]));
    server.full_run();
    server.send("sales", json!([sale("logged", 1)]));
    server.define(&["DROP MATERIALIZED VIEW by_item", "DROP STREAM sales", SALES, shop::BY_ITEM]);
    server.send("sales", json!([sale("new", 1)]));
    server.assert_in_every_layer("SELECT * FROM by_item", json!([["new", 1]]));
}

#[test]
fn an_added_column_reads_the_fields_of_archived_and_logged_events() {
    let mut server = Server::with(&[SALES, "CREATE MATERIALIZED VIEW everything AS SELECT * FROM sales"]);
    let weighed = |units: i64, grams| json!({"ts": at(0), "units": units, "Grams": grams});
    server.send("sales", json!([weighed(1, json!(10)), weighed(2, json!("heavy")), sale("nut", 3)]));
    server.full_run();
    server.send("sales", json!([weighed(4, json!("40"))]));
    server.define(&[
        "ALTER STREAM sales ADD COLUMN grams INT",
        "ALTER STREAM sales ADD COLUMN mass BIGINT AS (grams * units)",
    ]);
    server.send("sales", json!([weighed(5, json!(50))]));
    server.assert_in_every_layer(
        "SELECT units, grams, mass FROM sales",
        json!([[1, 10, 10], [2, null, null], [3, null, null], [4, 40, 160], [5, 50, 250]]),
    );
    // A view's `*` keeps the meaning that it had when the view was defined.
    server.assert("SELECT * FROM everything WHERE units = 5", json!([[at(0), null, 5]]));
}

#[test]
fn dropped_fields_do_not_come_back_with_a_new_column() {
    let server = Server::with(&["CREATE STREAM visits (page TEXT) WITH (undeclared = 'drop')"]);
    server.send("visits", json!([{"page": "/", "email": "ada@example.org"}]));
    server.define(&["ALTER STREAM visits ADD COLUMN email TEXT"]);
    server.assert("SELECT * FROM visits", json!([["/", null]]));
}

#[test]
fn a_stream_that_could_take_no_event_is_refused_also_in_a_dry_run() {
    let server = Server::with(&[]);
    for (sql, reason) in [
        ("CREATE STREAM s (a INT) WITH (time_zone = 'Mars/Olympus')", "mars/olympus"),
        ("CREATE STREAM s (a INT, b INT AS (nothing + 1))", "nothing"),
    ] {
        server.sql(sql).assert_refused(400, &["stream s", reason]);
        server
            .post("/v1/schema", json!({"sql": sql, "dry_run": true}))
            .assert_refused(400, &["statement 1", reason]);
    }
}
