//! Runs each folder under `examples/` as its header says: apply the schema, ingest the events, query. Also runs the tutorial.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Server, stdout};

#[track_caller]
fn example(name: &str, answers: &[(&str, Value)]) -> Server {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples").join(name);
    let server = Server::with(&[]);
    stdout(server.cli(&["apply", folder.join("schema.sql").to_str().unwrap()]));
    for entry in fs::read_dir(&folder).unwrap() {
        let path = entry.unwrap().path();
        if path.extension().is_some_and(|kind| kind != "sql" && kind != "html") {
            let stream = path.file_stem().unwrap().to_str().unwrap();
            stdout(server.cli(&["ingest", stream, path.to_str().unwrap()]));
        }
    }
    let check = || answers.iter().for_each(|(sql, expected)| server.assert(sql, expected.clone()));
    check();
    server.full_run();
    check();
    server
}

#[test]
fn word_count() {
    example(
        "word-count",
        &[
            ("SELECT * FROM top_words", json!([["it", 4], ["of", 4], ["the", 4], ["was", 4], ["age", 2]])),
            ("SELECT count(*), sum(uses) FROM word_counts", json!([[10, 24]])),
        ],
    );
}

#[test]
fn usage_billing() {
    let server = example(
        "usage-billing",
        &[(
            "SELECT customer, month, tokens, net, tax, total FROM invoices",
            json!([
                ["aoba", "2026-03-01", 4_000_000, "10.00", "1.00", "11.00"],
                ["aoba", "2026-04-01", 1_002_000, "2.51", "0.25", "2.76"],
                ["brandt", "2026-03-01", 18_750_000, "42.50", "8.08", "50.58"],
                ["cedar", "2026-03-01", 150_000_000, "267.50", "0.00", "267.50"],
            ]),
        )],
    );

    // The walk-through of a month's end, as it is written.
    let (_, rest) = include_str!("../docs/operations.md").split_once("## Closing a month").unwrap();
    let blocks = rest.split("\n## ").next().unwrap().split("```sql").skip(1);
    blocks.for_each(|block| drop(stdout(server.cli(&["sql", block.split_once("```").unwrap().0]))));
    let invoices = json!(server.rows("SELECT * FROM invoices"));
    assert_eq!(server.full_run()["expired"], json!({"usage": 8}));
    server.assert("SELECT * FROM invoices", invoices);
    server.assert("SELECT * FROM owed_for_march", json!([["aoba", "2.75"]]));
    server.define(&["DELETE FROM monthly_usage WHERE customer = 'cedar'"]);
    server.assert("SELECT DISTINCT customer FROM invoices", json!([["aoba"], ["brandt"]]));
}

#[test]
fn ride_sessions() {
    example(
        "ride-sessions",
        &[
            (
                "SELECT rider, started, ended, km, origin, destination FROM rides",
                json!([
                    ["ana", "2025-06-01T08:00:00Z", "2025-06-01T08:16:00Z", "4.5", "harbour", "campus"],
                    ["ana", "2025-06-01T17:30:00Z", "2025-06-01T17:38:00Z", "2.4", "campus", "market"],
                    ["ben", "2025-06-01T08:05:00Z", "2025-06-01T08:12:00Z", "1.8", "market", "harbour"],
                ]),
            ),
            ("SELECT * FROM daily_rides", json!([["2025-06-01", 3, 2, "4.5"]])),
        ],
    );
}

#[test]
fn orders_with_cancellations() {
    example(
        "orders",
        &[
            ("SELECT * FROM daily_sales", json!([["2025-06-01", 2, "69.00", "45.00"]])),
            ("SELECT * FROM category_sales", json!([["kitchen", 1, "45.00"], ["gifts", 1, "24.00"]])),
            ("SELECT * FROM cancellations", json!([["2025-06-01", 1], ["2025-06-02", 1]])),
        ],
    );
}

#[test]
fn click_attribution() {
    example(
        "click-attribution",
        &[
            (
                "SELECT * FROM campaign_revenue",
                json!([["newsletter", 1, "30.00"], ["search", 1, "12.50"], [null, 1, "8.00"]]),
            ),
            (
                "SELECT * FROM campaign_conversion",
                json!([["search", 3, 2], ["newsletter", 1, 1], ["video", 1, 0]]),
            ),
        ],
    );
}

#[test]
fn movies_watched_together() {
    example(
        "movies-watched-together",
        &[(
            "SELECT * FROM recommendations WHERE movie = 'Metropolis'",
            json!([["Metropolis", "Nosferatu", 2, 1], ["Metropolis", "The General", 1, 2]]),
        )],
    );
}

#[test]
fn trips_between_areas() {
    example(
        "trips-between-areas",
        &[
            (
                "SELECT * FROM flows",
                json!([
                    ["2025-06-01T08:00:00Z", "Docks", "Centre", 3, 14.0],
                    ["2025-06-01T08:00:00Z", "Centre", "Centre", 1, 4.0],
                    ["2025-06-01T17:00:00Z", "Centre", "Docks", 1, 16.0],
                ]),
            ),
            ("SELECT * FROM busiest_routes WHERE trips > 1", json!([["Docks", "Centre", 3]])),
        ],
    );
}

/// Runs its commands as they are written. A block of text is what the commands before it print last.
#[test]
fn tutorial() {
    let (server, mut printed) = (Server::with(&[]), String::new());
    let programs = Path::new(env!("CARGO_BIN_EXE_dovetail")).parent().unwrap();
    for block in include_str!("../docs/tutorial.md").split("```").skip(1).step_by(2) {
        match block.split_once('\n').unwrap() {
            ("sh", commands) => {
                let mut shell = Command::new("sh");
                shell.args(["-ec", &commands.replace("localhost:7878", server.url())]);
                shell.env_clear().env("DOVETAIL_URL", server.url()).current_dir(env!("CARGO_MANIFEST_DIR"));
                shell.env("PATH", format!("{}:{}", programs.display(), std::env::var("PATH").unwrap()));
                printed = stdout(shell.output().unwrap());
            }
            ("text", expected) => assert!(printed.ends_with(expected), "{printed}"),
            _ => {}
        }
    }
    let panel = server.get("/v1/dashboards/usage").ok()["panels"][0]["sql"].take();
    let bars = json!([["aoba", 35_002_000], ["brandt", 19_000_000], ["cedar", 150_000_000]]);
    server.assert(panel.as_str().unwrap(), bars);
}
