//! Ballista as the batch engine: its failures, and the parts of a job that pass through it.
//!
//! That every kind of view comes out right on it is tested in [`crate::guarantee`].

use std::thread::{self, JoinHandle};

use serde_json::{Value, json};

use crate::harness::{Client, Cluster, Launch, NDJSON, Reply, Server, at, ndjson, stdout};
use crate::shop::{BY_ITEM, SALES, numbered, sale};

const TALLY: &str =
    "CREATE MATERIALIZED VIEW tally AS SELECT count(*) AS n, count(DISTINCT item) AS items FROM sales";

/// A server with 300 sales, each of a different item, in three master files.
fn with_history(launch: Launch) -> Server {
    let server = launch.start();
    server.define(&[SALES]);
    for first in [0, 100, 200] {
        server.load("sales", &[NDJSON], ndjson(&numbered(first..first + 100)));
    }
    server
}

/// Starts the backfill of `tally`, and returns its request.
fn backfill(server: &Server, rate: u64) -> JoinHandle<Reply> {
    let client = Client::clone(server);
    thread::spawn(move || client.post("/v1/sql", json!({"sql": TALLY, "backfill_rate": rate})))
}

fn record(server: &Server) -> Value {
    server.jobs("backfills").pop().unwrap_or_default()
}

#[test]
#[ignore = "needs MinIO"]
fn the_work_of_a_killed_executor_is_done_again_and_counted_once() {
    let cluster = Cluster::start(0);
    let mut doomed = cluster.watched_executor();
    let server = with_history(cluster.server());
    let request = backfill(&server, 25);
    // By now it has written one share's runs, and is in the middle of the next.
    Cluster::await_log(&doomed, "Received task", 2);
    doomed.kill();
    assert_eq!(record(&server)["state"], "running");

    let _heir = cluster.executor().start();
    request.join().unwrap().ok();
    assert_eq!(server.batch_rows("SELECT * FROM tally"), server.rows("SELECT 300, 300 AS items"));
    assert_eq!(record(&server)["progress"], json!({"done": 300, "total": 300}));
    server.full_run();
}

#[test]
#[ignore = "needs MinIO"]
fn a_job_outlasts_a_restart_of_the_scheduler() {
    let mut cluster = Cluster::start(0);
    let executor = cluster.watched_executor();
    let server = with_history(cluster.server());
    let request = backfill(&server, 25);
    Cluster::await_log(&executor, "Received task", 1);
    let address = cluster.scheduler.url().trim_start_matches("http://").to_owned();
    cluster.scheduler.restart_with("--listen", &address);

    request.join().unwrap().ok();
    server.assert("SELECT * FROM tally", json!([[300, 300]]));
}

#[test]
#[ignore = "needs MinIO"]
fn cancelling_a_job_stops_its_task_on_the_executor() {
    let cluster = Cluster::start(0);
    let mut executor = cluster.watched_executor();
    let server = cluster.server().start();
    server.define(&[SALES]);
    // At one event a second, this outlasts any test.
    server.send("sales", numbered(0..4000).into());
    let request = backfill(&server, 1);
    Cluster::await_log(&executor, "Received task", 1);
    let record = record(&server);
    assert_eq!(record["progress"], json!({"done": 0, "total": 4000}));

    server.call("DELETE", &format!("/v1/backfills/{}", record["id"].as_str().unwrap()), &[], &[]).ok();
    assert!(request.join().unwrap().text().contains("cancel"));
    Cluster::await_log(&executor, "Finished task", 1);
    assert!(executor.terminate().success());
}

#[test]
#[ignore = "needs MinIO"]
fn without_a_usable_executor_a_job_fails_and_says_why() {
    let cluster = Cluster::start(0);
    let mut server = with_history(cluster.server().flag("--ballista-timeout", "10s"));
    server.sql(TALLY).assert_refused(503, &["ballista", "ran no task"]);

    server.restart_with("--ballista-timeout", "2m");
    let elsewhere = format!("{}/elsewhere", std::env::var("DOVETAIL_STORE").unwrap());
    let _astray = cluster.executor().flag("--store", &elsewhere).start();
    server.sql(TALLY).assert_refused(503, &["same --store"]);
    server.assert("SELECT count(*) FROM sales", json!([[300]]));
}

#[test]
#[ignore = "needs MinIO"]
fn a_view_fails_alone_whether_in_its_scan_or_in_its_query() {
    let cluster = Cluster::start(1);
    let server = cluster.server().start();
    assert_eq!(server.get("/v1/status").ok()["backends"]["engine"], "ballista");
    let sizes = "AS SELECT max(CAST(item AS INT)) AS size FROM sales";
    server.define(&[
        SALES,
        BY_ITEM,
        &format!("CREATE MATERIALIZED VIEW live {sizes}"),
        &format!("CREATE MATERIALIZED VIEW nightly WITH (mode = 'batch') {sizes}"),
    ]);
    server.send("sales", json!([sale("38", 1), sale("large", 2)]));

    let run = server.post("/v1/batch-runs", json!({"wait": true})).ok();
    let views = run["views"].as_array().unwrap();
    assert_eq!(views.len(), 3, "{run}");
    for view in views {
        assert_eq!(view["error"].to_string().contains("large"), view["name"] != "by_item", "{run}");
    }
    assert_eq!(server.batch_rows("SELECT * FROM by_item").len(), 2);
}

#[test]
#[ignore = "needs MinIO"]
fn a_view_whose_base_cannot_be_read_is_computed_in_full() {
    let cluster = Cluster::start(1);
    let server = cluster.server().start();
    server.define(&[SALES, "CREATE MATERIALIZED VIEW top AS SELECT max(10 / units) AS top FROM sales"]);
    server.send("sales", json!([sale("nut", 0), sale("bolt", 2), sale("pin", 5)]));
    // An erasure that leaves the view failing stores its error in place of its state.
    server.define(&["DELETE FROM sales WHERE item = 'pin'"]);
    let run = server.post("/v1/batch-runs", json!({"wait": true, "incremental": true})).ok();
    assert!(run["views"][0]["error"].to_string().contains("zero"), "{run}");

    server.define(&["DELETE FROM sales WHERE units = 0"]);
    let runs = [server.incremental_run(), server.full_run()];
    assert_eq!(runs.map(|run| run["views"][0]["recomputed"].clone()), [false, true]);
}

#[test]
#[ignore = "needs MinIO"]
fn batch_mode_and_spilled_state_come_out_as_in_process() {
    let cluster = Cluster::start(0);
    let _small = cluster.executor().flag("--memory-limit", "4MiB").start();
    let views = [
        ("by_item", BY_ITEM),
        ("sketched", "CREATE MATERIALIZED VIEW sketched AS SELECT approx_distinct(item) AS items FROM sales"),
        (
            "nightly",
            "CREATE MATERIALIZED VIEW nightly WITH (mode = 'batch') AS
             SELECT date_trunc('day', ts) AS day, sum(units) AS units FROM sales
             WHERE units > (SELECT avg(units) FROM sales) GROUP BY 1",
        ),
    ];
    let results = [Launch::serve(), cluster.server()].map(|launch| {
        let server = launch.start();
        server.define(&[SALES]);
        for first in [0, 30_000] {
            let sale = |n: i64| json!({"ts": at(n), "item": format!("item {}", n % 40_000), "units": n % 7});
            server.load("sales", &[NDJSON], ndjson(&Vec::from_iter((first..first + 30_000).map(sale))));
        }
        server.define(&views.map(|(_, definition)| definition));
        views.map(|(name, _)| {
            stdout(server.cli(&["sql", "--format", "csv", &format!("SELECT * FROM {name} ORDER BY 1")]))
        })
    });
    assert_eq!(results[0][0].lines().count(), 40_001);
    assert!(results[0] == results[1]);
}

#[test]
#[ignore = "needs MinIO"]
fn a_large_join_of_a_keyed_stream_is_finished_by_key_range_and_goes_on_from_there() {
    let cluster = Cluster::start(0);
    let executor = cluster.watched_executor();
    let server = cluster.server().flag("--ballista-task-rows", "1000").flag("--ballista-tasks", "3").start();
    server.define(&[SALES, "CREATE STREAM prices (item TEXT, cents BIGINT) WITH (primary_key = 'item')"]);
    let sale = |n: i64| json!({"ts": at(n), "item": format!("item {}", n % 2_000), "units": n});
    for round in [0, 1] {
        server.load(
            "sales",
            &[NDJSON],
            ndjson(&Vec::from_iter((3_000 * round..3_000 * (round + 1)).map(sale))),
        );
        let price = |item: i64| json!({"item": format!("item {item}"), "cents": item % 7 + round});
        server.load("prices", &[NDJSON], ndjson(&Vec::from_iter((500 * round..1_500).map(price))));
    }
    server.define(&["CREATE MATERIALIZED VIEW bills AS
        SELECT item, sum(units * coalesce(cents, 100)) AS cents FROM sales LEFT JOIN prices USING (item) GROUP BY item"]);
    // Three scans and one finish would be four.
    assert!(Cluster::logged(&executor, "Received task") > 12);

    let bills = |price: &dyn Fn(i64) -> i64| {
        let bill = |item: i64| json!([format!("item {item}"), (3 * item + 6_000) * price(item)]);
        Value::from_iter((0..2_000).map(bill))
    };
    let price = |item: i64| if item < 1_500 { item % 7 + i64::from(item >= 500) } else { 100 };
    server.assert("SELECT * FROM bills", bills(&price));
    let free = |item: i64| json!({"item": format!("item {item}"), "cents": 0});
    server.send("prices", (0..2_000).step_by(9).map(free).collect());
    let later = bills(&|item| if item % 9 == 0 { 0 } else { price(item) });
    server.assert("SELECT * FROM bills", later.clone());
    server.incremental_run();
    server.assert("SELECT * FROM bills", later);
}

#[test]
fn a_cluster_needs_a_shared_store_and_a_whole_address() {
    assert!(Launch::serve().flag("--ballista", "http://127.0.0.1:1").refusal().contains("--store"));
    assert!(Launch::serve().flag("--ballista", "127.0.0.1").refusal().contains("HOST:PORT"));
    assert!(Launch::new("cluster executor").refusal().contains("--store"));
}
