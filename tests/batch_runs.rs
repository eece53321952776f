//! Batch runs: what starts them, what they do for each mode, and what they leave behind.

use std::sync::atomic::{AtomicI64, Ordering};

use chrono::{DateTime, TimeDelta, Utc};
use serde_json::{Value, json};

use crate::harness::{
    Launch, Server, assert_rows, eventually, files_holding, read_parquet, repeating, rows_of,
};
use crate::shop::{self, BY_ITEM, SALES, numbered, sale};

const ITEMS: &str = "SELECT * FROM by_item";

fn report<'a>(run: &'a Value, view: &str) -> &'a Value {
    run["views"].as_array().unwrap().iter().find(|report| report["name"] == view).unwrap()
}

#[test]
fn a_run_empties_the_deltas_and_its_record_survives_a_kill() {
    let mut server = shop::open();
    server.send("sales", numbered(0..3).into());
    server.incremental_run();
    server.send("sales", numbered(2..5).into());
    assert_eq!(server.batch_rows(ITEMS).len(), 3);
    assert_eq!(server.status("views", "by_item")["speed_rows"], 3);

    let run = server.full_run();
    assert_eq!(report(&run, "by_item")["rows"], 5);
    assert_eq!(report(&run, "by_item")["drifted_rows"], 0);
    let (view, stream) = (server.status("views", "by_item"), server.status("streams", "sales"));
    assert_eq!([&view["batch_rows"], &view["speed_rows"]], [5, 0]);
    assert_eq!([&stream["events"], &stream["archived_events"], &stream["lag_events"]], [6, 6, 0]);
    assert!(server.get("/metrics").text().contains("drift"));

    server.restart();
    assert_eq!(server.job("batch-runs", &run)["views"], run["views"]);
    assert_eq!(server.jobs("batch-runs").len(), 2);
    server.get("/v1/batch-runs/none").error(404);
}

#[test]
fn streams_and_views_agree_in_every_read_while_runs_land() {
    let server = shop::open();
    let acknowledged = AtomicI64::new(0);
    let write = || {
        server.send("sales", json!([sale("nut", 1), sale("bolt", 1)]));
        acknowledged.fetch_add(2, Ordering::SeqCst);
    };
    let read = || {
        let least = acknowledged.load(Ordering::SeqCst);
        let row = server.rows("SELECT (SELECT sum(units) FROM by_item), count(*) FROM sales").remove(0);
        assert_eq!(row[0], row[1]);
        assert!(row[0].as_i64().unwrap() >= least, "{row:?} lacks some of {least} events");
    };
    write();
    repeating(&[&write, &write, &read], || {
        for round in 0..6 {
            server.run(json!({"incremental": round % 3 > 0}));
        }
    });
    read();
}

#[test]
fn the_schedule_starts_runs_that_never_overlap() {
    let server = Launch::serve().flag("--batch-schedule", "* * * * * *").start();
    server.define(&[SALES, BY_ITEM]);
    for total in 1..=2 {
        server.send("sales", json!([sale("nut", 1)]));
        eventually("a scheduled run lands", || server.batch_rows("SELECT units FROM by_item") == [[total]]);
        server.full_run();
    }
    let time = |value: &Value| DateTime::parse_from_rfc3339(value.as_str()?).ok();
    let runs = server.jobs("batch-runs");
    let mut spans: Vec<_> =
        runs.iter().filter_map(|run| time(&run["started_at"]).zip(time(&run["finished_at"]))).collect();
    spans.sort();
    assert!(spans.len() >= 4 && spans.windows(2).all(|pair| pair[0].1 <= pair[1].0), "{spans:?}");
}

#[test]
fn five_fields_are_a_crontab_line_in_the_given_zone() {
    let launch = Launch::serve().flag("--batch-schedule", "30 4 * * 1");
    let server = launch.flag("--batch-time-zone", "Asia/Tokyo").start();
    let status = server.get("/v1/status").ok();
    let next = DateTime::parse_from_rfc3339(status["batch"]["next_run"].as_str().unwrap()).unwrap();
    assert_eq!(next.with_timezone(&chrono_tz::Asia::Tokyo).format("%a %T").to_string(), "Mon 04:30:00");
    assert!(Launch::serve().flag("--batch-schedule", "at dawn").refusal().contains("at dawn"));
}

#[test]
fn a_run_missed_while_down_is_made_up() {
    let mut server = shop::open();
    server.send("sales", json!([sale("nut", 5)]));
    // A schedule whose only time this year passes while the server is down.
    let (schedule, due) = (2..)
        .find_map(|lead| {
            let due = Utc::now() + TimeDelta::seconds(lead);
            let schedule = due.format("%-S %-M %-H %-d %-m *").to_string();
            server.restart_with("--batch-schedule", &schedule);
            let record = server.data().join("schedule.json");
            eventually("the schedule is recorded", || {
                std::fs::read_to_string(&record).is_ok_and(|record| record.contains(&schedule))
            });
            server.kill();
            (Utc::now() < due - TimeDelta::seconds(1)).then_some((schedule, due))
        })
        .unwrap();
    eventually("the scheduled time has passed", || Utc::now() > due);
    server.restart_with("--batch-schedule", &schedule);
    eventually("the missed run lands", || server.batch_rows("SELECT units FROM by_item") == [[5]]);
}

#[test]
fn deltas_that_outgrow_their_budget_start_an_incremental_run() {
    let server = Launch::serve().flag("--memory-limit", "64MiB").start();
    server.define(&[SALES, BY_ITEM]);
    // The keys alone take 20 MB, against a budget of a quarter of the limit.
    let padding = "x".repeat(2000);
    for part in 0..10 {
        server.send("sales", (0..1000).map(|n| sale(&format!("{part} {n} {padding}"), 1)).collect());
    }
    eventually("a run lands", || server.status("views", "by_item")["batch_rows"] != 0);
    assert!(server.jobs("batch-runs").iter().all(|run| run["incremental"] == true));
    server.assert("SELECT count(*), sum(units) FROM by_item", json!([[10_000, 10_000]]));
}

#[test]
fn the_archived_log_is_trimmed_and_offsets_go_on() {
    let mut server = Launch::serve().flag("--cleanup-grace", "0s").start();
    server.define(&[SALES, BY_ITEM]);
    server.send("sales", json!([sale("the first item", 1)]));
    server.full_run();
    let log = server.data().join("log");
    assert!(log.is_dir());
    eventually("the log is trimmed", || files_holding(&log, "the first item").is_empty());
    server.restart();
    server.send("sales", json!([sale("the first item", 2)]));
    server.assert_in_every_layer(ITEMS, json!([["the first item", 3]]));
}

#[test]
fn events_are_archived_without_a_run_as_parquet_that_any_tool_reads() {
    let server = shop::open();
    server.send("sales", json!([sale("nut", 1), {"ts": "2020-02-29T12:00:00Z", "item": "bolt", "units": 2}]));
    eventually("both are archived", || server.status("streams", "sales")["archived_events"] == 2);
    let listing = server.get("/v1/streams/sales/files").ok();
    let mut rows = Vec::new();
    for file in listing["files"].as_array().unwrap() {
        let content = std::fs::read(server.data().join(file["path"].as_str().unwrap())).unwrap();
        rows.extend(rows_of(&read_parquet(content)).into_iter().map(|row| row[1..3].to_vec()));
    }
    assert_rows(&rows, &json!([["nut", 1], ["bolt", 2]]), "the master files");
}

#[test]
fn each_mode_has_its_own_freshness() {
    let mut server = Server::with(&[SALES]);
    server.send("sales", json!([sale("nut", 1)]));
    for mode in ["lambda", "kappa", "batch"] {
        server.define(&[&format!(
            "CREATE MATERIALIZED VIEW in_{mode} WITH (mode = '{mode}') AS SELECT sum(units) AS units FROM sales"
        )]);
        assert_eq!(server.status("views", &format!("in_{mode}"))["mode"], mode);
    }
    let all = "SELECT in_lambda.units, in_kappa.units, in_batch.units FROM in_lambda, in_kappa, in_batch";
    server.send("sales", json!([sale("nut", 10)]));
    server.incremental_run();
    server.send("sales", json!([sale("nut", 100)]));
    server.restart();
    server.assert(all, json!([[111, 111, 1]]));
    assert_eq!(
        server.batch_rows("SELECT in_lambda.units, in_kappa.units FROM in_lambda, in_kappa"),
        [[11, 11]]
    );
    assert_eq!(server.batch_rows("SELECT units FROM in_batch"), [[1]]);
    server.post("/v1/sql", json!({"sql": all, "layer": "batch"})).assert_refused(409, &["in_batch"]);

    let run = server.run(json!({"views": ["in_kappa"]}));
    assert_eq!(report(&run, "in_kappa")["drifted_rows"], 0);
    server.assert(all, json!([[111, 111, 1]]));
    assert_eq!(report(&run, "in_kappa")["recomputed"], true);
    let outcome =
        |run: &Value, view| json!([report(run, view)["recomputed"], report(run, view)["drifted_rows"]]);
    let run = server.full_run();
    assert_eq!(
        ["in_lambda", "in_kappa", "in_batch"].map(|view| outcome(&run, view)),
        [json!([true, 0]), json!([false, null]), json!([true, null])]
    );
    assert_eq!(server.batch_rows(all), [[111, 111, 111]]);
    assert_eq!(outcome(&server.incremental_run(), "in_lambda"), json!([false, null]));
}

#[test]
fn the_batch_layer_answers_at_one_position_or_refuses() {
    let count =
        |view, stream| format!("CREATE MATERIALIZED VIEW {view} AS SELECT count(*) AS n FROM {stream}");
    let server = Server::with(&[SALES, "CREATE STREAM calls (who TEXT)", &count("early", "sales")]);
    server.send("sales", json!([sale("nut", 1)]));
    server.send("calls", json!([{"who": "a"}]));
    server.define(&[&count("late", "sales"), &count("called", "calls")]);

    let both = "SELECT early.n, (SELECT n FROM late) AS later FROM early";
    server.post("/v1/sql", json!({"sql": both, "layer": "batch"})).assert_refused(409, &["early", "late"]);
    // A stream is read up to the cut of the view beside it, and a view of another stream has its own.
    let beside = "SELECT early.n, (SELECT count(*) FROM sales), called.n FROM early, called";
    assert_eq!(server.batch_rows(beside), [[0, 0, 1]]);
    server.incremental_run();
    assert_eq!(server.batch_rows(both), [[1, 1]]);
}

#[test]
fn batch_mode_takes_sql_that_no_live_view_could() {
    let server = Server::with(&[
        SALES,
        "CREATE MATERIALIZED VIEW above_average WITH (mode = 'batch') AS
         SELECT item, rank() OVER (ORDER BY units DESC) AS place FROM sales
         WHERE units > (SELECT avg(units) FROM sales)",
    ]);
    server.send("sales", json!([sale("nut", 1), sale("bolt", 8), sale("pin", 9)]));
    server.full_run();
    server.assert("SELECT * FROM above_average", json!([["pin", 1], ["bolt", 2]]));
}

#[test]
fn a_failing_view_fails_alone_until_it_is_replaced() {
    let mut server = shop::open();
    let define =
        "CREATE OR REPLACE MATERIALIZED VIEW sizes AS SELECT max(CAST(item AS INT)) AS size FROM sales";
    server.define(&[define]);
    server.send("sales", json!([sale("38", 1), sale("large", 2)]));
    server.sql("SELECT * FROM sizes").assert_refused(400, &["large"]);

    let run = server.post("/v1/batch-runs", json!({"wait": true})).ok();
    assert_eq!(run["state"], "failed");
    assert!(
        report(&run, "sizes")["error"].is_string() && report(&run, "by_item")["error"].is_null(),
        "{run}"
    );
    assert_eq!(server.batch_rows(ITEMS).len(), 2);

    server.restart();
    server.send("sales", json!([sale("40", 3)]));
    server.assert(ITEMS, json!([["38", 1], ["large", 2], ["40", 3]]));
    let status = server.status("views", "sizes");
    assert!(status["state"] == "failed" && status["error"].to_string().contains("large"), "{status}");
    assert!(!server.cli(&["verify"]).status.success());

    server.define(&[&define.replace("CAST", "TRY_CAST")]);
    server.assert_in_every_layer("SELECT * FROM sizes", json!([[40]]));
}
