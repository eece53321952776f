//! The change feed of a view.

use serde_json::json;

use crate::harness::{Feed, NDJSON, Server, assert_rows, at, difference, ndjson};
use crate::shop::{self, numbered, sale};

/// Reads until the subscriber's copy equals the view. A feed that never gets there times out.
fn catch_up(feed: &mut Feed, server: &Server, view: &str) {
    let rows = server.rows(&format!("SELECT * FROM {view}"));
    while difference(&feed.rows, &rows).is_some() {
        feed.advance();
    }
}

#[test]
fn a_change_holds_only_the_rows_that_changed() {
    let server = shop::open();
    server.send("sales", numbered(0..50).into());
    let mut feed = Feed::open(&server, "by_item");
    assert_eq!((feed.advance().0.as_str(), feed.rows.len()), ("snapshot", 50));

    // None of these alters a row, so the next event must be the one for the last request.
    server.incremental_run();
    server.send("sales", json!([sale("item 3", 0)]));
    server.full_run();
    server.send("sales", json!([sale("item 7", 4), sale("new", 2)]));
    let (name, change) = feed.advance();
    assert_eq!((name.as_str(), &change["removed"]), ("change", &json!([["item 7", 1]])));
    assert_eq!(change["added"].as_array().unwrap().len(), 2);
    assert_eq!(difference(&feed.rows, &server.rows("SELECT * FROM by_item")), None);
    server.get("/v1/views/by_colour/changes").error(404);
}

#[test]
fn a_change_leaves_out_the_groups_that_its_view_does() {
    let view = "CREATE MATERIALIZED VIEW some_items AS SELECT item, count(*) AS n FROM sales
        GROUP BY ROLLUP (item) HAVING item >= 'nut' AND item <= 'pin'";
    let server = Server::with(&[shop::SALES, view]);
    let mut feed = Feed::open(&server, "some_items");
    feed.advance();
    server.send("sales", json!([sale("bolt", 1), sale("nut", 1), sale("screw", 1)]));
    assert_eq!(feed.advance().1["added"], json!([["nut", 1]]));
}

#[test]
fn a_subscriber_resumes_where_it_stopped() {
    let server = shop::open();
    let mut feed = Feed::open(&server, "by_item");
    feed.advance();
    server.send("sales", json!([sale("nut", 1), sale("pin", 1)]));
    feed.advance();
    let (last_id, rows) = (feed.last_id.clone(), feed.rows.clone());
    drop(feed);

    server.send("sales", json!([sale("nut", 2)]));
    let mut feed = Feed::resume(&server, "by_item", last_id, rows);
    assert_eq!(feed.advance().0, "change");
    assert_rows(&feed.rows, &json!([["nut", 3], ["pin", 1]]), "after resuming");
}

#[test]
fn a_subscriber_that_cannot_resume_gets_a_snapshot() {
    let mut server = shop::open();
    let mut feed = Feed::open(&server, "by_item");
    feed.advance();
    server.send("sales", json!([sale("nut", 1)]));
    server.full_run();
    server.restart();
    for last_id in [feed.last_id, Some("no position".into())] {
        let mut feed = Feed::resume(&server, "by_item", last_id, Vec::new());
        assert_eq!(feed.advance().0, "snapshot");
        assert_rows(&feed.rows, &json!([["nut", 1]]), "the snapshot");
    }
}

#[test]
fn a_subscriber_follows_loads_erasures_and_replacements() {
    let server = shop::open();
    let mut feed = Feed::open(&server, "by_item");
    feed.advance();
    server.load("sales", &[NDJSON], ndjson(&[sale("nut", 1), sale("nut", 5), sale("pin", 2)]));
    catch_up(&mut feed, &server, "by_item");
    server.assert("DELETE FROM sales WHERE item = 'pin'", json!([[1]]));
    catch_up(&mut feed, &server, "by_item");
    server.define(&[&shop::BY_ITEM.replace("CREATE", "CREATE OR REPLACE").replace("sum", "max")]);
    assert_eq!(feed.advance().0, "snapshot");
    assert_rows(&feed.rows, &json!([["nut", 5]]), "the new definition");
}

#[test]
fn changes_to_sessions_and_rankings_remove_the_rows_they_displace() {
    let server = Server::with(&[
        shop::SALES,
        "CREATE MATERIALIZED VIEW rushes AS SELECT item, min(ts) AS opened, count(*) AS events FROM sales
         GROUP BY item, session(ts, INTERVAL '10 minutes')",
        "CREATE MATERIALIZED VIEW leader AS SELECT item, count(*) AS events FROM sales GROUP BY item
         ORDER BY events DESC, item LIMIT 1",
    ]);
    let mut feeds = ["rushes", "leader"].map(|view| (view, Feed::open(&server, view)));
    for (item, minute) in [("bolt", 0), ("nut", 0), ("nut", 20), ("nut", 10)] {
        server.send("sales", json!([{"ts": at(minute), "item": item}]));
        for (view, feed) in &mut feeds {
            catch_up(feed, &server, view);
        }
        server.incremental_run();
    }
    assert_rows(&feeds[0].1.rows, &json!([["bolt", at(0), 1], ["nut", at(0), 3]]), "rushes");
    assert_rows(&feeds[1].1.rows, &json!([["nut", 3]]), "leader");
}

#[test]
fn a_subscriber_that_does_not_read_holds_nothing_up() {
    let server = shop::open();
    let mut feed = Feed::open(&server, "by_item");
    feed.advance();
    // Each change is half a megabyte, so that together they fill the socket's buffers.
    let item = "x".repeat(250_000);
    for _ in 0..30 {
        server.send("sales", json!([sale(&item, 1)]));
    }
    server.full_run();
    catch_up(&mut feed, &server, "by_item");
    assert_eq!(feed.rows[0][1], 30);
}

const MEASURES: &str = "CREATE STREAM m (k TEXT, x DOUBLE)";
/// Views of sums that a feed follows by key, without a key, and whole.
const SUMS: [(&str, &str); 3] = [
    ("keyed", "SELECT sum(x) AS total, k FROM m GROUP BY k"),
    ("keyless", "SELECT sum(x) AS total FROM m GROUP BY k"),
    ("best", "SELECT sum(x) AS total, k FROM m GROUP BY k ORDER BY total DESC LIMIT 10"),
];

fn with_sums() -> Server {
    let server = Server::with(&[MEASURES]);
    for (view, query) in SUMS {
        server.define(&[&format!("CREATE MATERIALIZED VIEW {view} AS {query}")]);
    }
    server
}

#[test]
fn a_small_change_to_a_large_total_is_sent() {
    let server = with_sums();
    server.send("m", json!([{"k": "a", "x": 1e12}]));
    let mut feeds = SUMS.map(|(view, _)| Feed::open(&server, view));
    let mut assert_next = |total: f64| {
        for feed in &mut feeds {
            feed.advance();
            assert_eq!((feed.rows.len(), &feed.rows[0][0]), (1, &json!(total)));
        }
    };
    assert_next(1e12);
    server.send("m", json!([{"k": "a", "x": 500}]));
    assert_next(1e12 + 500.0);
    server.load("m", &[NDJSON], r#"{"k": "a", "x": 2}"#);
    assert_next(1e12 + 502.0);
    server.define(&["DELETE FROM m WHERE x = 500"]);
    assert_next(1e12 + 2.0);
}

#[test]
fn floats_that_are_summed_anew_cause_no_change_and_are_removed_as_they_were_sent() {
    let server = with_sums();
    // The layers give 0.1 + (0.2 + 0.3), which is 0.6. A full run gives (0.1 + 0.2) + 0.3, which is not.
    server.send("m", json!([{"k": "a", "x": 0.1}]));
    server.full_run();
    server.send("m", json!([{"k": "a", "x": 0.2}, {"k": "a", "x": 0.3}]));
    let open = |(view, _)| {
        let mut feed = Feed::open(&server, view);
        feed.advance();
        feed
    };
    let early = SUMS.map(open);
    server.full_run();
    // A new reader waits for the follower, which has thus seen the landing.
    let late = SUMS.map(open);
    server.send("m", json!([{"k": "a", "x": 1}]));
    for mut feed in early.into_iter().chain(late) {
        assert_eq!(feed.rows[0][0], 0.6);
        let (_, change) = feed.advance();
        assert_eq!(
            (&change["removed"][0][0], &change["added"][0][0]),
            (&json!(0.6), &json!(1.6)),
            "{change}"
        );
        assert_eq!(feed.rows.len(), 1);
    }
}

#[test]
fn a_late_reader_gets_a_ranking_in_its_order() {
    let server = with_sums();
    let mut first = Feed::open(&server, "best");
    first.advance();
    server.send("m", (0..12).map(|n| json!({"k": format!("k{n}"), "x": n * 5 % 12})).collect());
    let mut late = Feed::open(&server, "best");
    late.advance();
    let totals: Vec<_> = late.rows.iter().map(|row| row[0].as_f64().unwrap()).collect();
    assert_eq!(totals, [11.0, 10.0, 9.0, 8.0, 7.0, 6.0, 5.0, 4.0, 3.0, 2.0]);
}

#[test]
fn a_feed_sends_only_the_rows_that_pass_its_filter() {
    let server = shop::open();
    server.send("sales", json!([sale("nut", 1), sale("pin", 1), sale("bolt", 1)]));
    let [mut nuts, mut either, mut ones] =
        ["item=nut", "item=pin&item=nut", "units=1&item=bolt"].map(|filter| {
            let mut feed = Feed::open(&server, &format!("by_item?{filter}"));
            feed.advance();
            feed
        });
    assert_eq!([nuts.rows.len(), either.rows.len(), ones.rows.len()], [1, 2, 1]);

    server.send("sales", json!([sale("bolt", 1)]));
    let (_, change) = ones.advance();
    assert_eq!((&change["removed"], &change["added"]), (&json!([["bolt", 1]]), &json!([])));
    server.load("sales", &[NDJSON], ndjson(&[sale("pin", 4), sale("bolt", 1)]));
    assert_eq!(either.advance().1["added"], json!([["pin", 5]]));
    let (last_id, rows) = (nuts.last_id.clone(), nuts.rows.clone());
    server.send("sales", json!([sale("nut", 2), sale("bolt", 1)]));
    assert_eq!(nuts.advance().1["added"], json!([["nut", 3]]));
    let mut resumed = Feed::resume(&server, "by_item?item=nut", last_id, rows);
    assert_eq!(resumed.advance().1["added"], json!([["nut", 3]]));

    server.define(&[&shop::BY_ITEM.replace("CREATE", "CREATE OR REPLACE").replace("sum", "max")]);
    assert_eq!(nuts.advance().1["rows"], json!([["nut", 2]]));
    server.get("/v1/views/by_item/changes?units=many").assert_refused(400, &["many"]);
}

#[test]
fn a_feed_reads_a_filter_of_any_type_as_a_query_does() {
    let server = Server::with(&[
        "CREATE STREAM e (n INT, ts TIMESTAMP, day DATE, price DECIMAL(6, 2), x DOUBLE, ok BOOLEAN)",
        "CREATE MATERIALIZED VIEW copy AS SELECT *, price / 4 AS share, ts AT TIME ZONE 'Asia/Tokyo' AS local,
            extract(minute FROM ts) AS minute FROM e",
    ]);
    let filters = [
        "share=0.625",
        "local=2025-06-01T09:00:00",
        "n=01",
        "ts=2025-06-01T02:00:00%2B02:00",
        "day=2025-06-01",
        "price=2.5&price=2.556",
        "x=1e-1",
        "ok=true",
    ];
    let feeds = filters.map(|filter| (filter, Feed::open(&server, &format!("copy?{filter}"))));
    server.send(
        "e",
        json!([
            {"n": 1, "ts": at(0), "day": "2025-06-01", "price": 2.5, "x": 0.1, "ok": true},
            {"n": 2, "ts": at(1), "day": "2025-06-02", "price": 2.56, "x": 0.2, "ok": false},
            {"n": null},
        ]),
    );
    for (filter, mut feed) in feeds {
        assert_eq!([feed.advance().0, feed.advance().0], ["snapshot", "change"]);
        assert_eq!((feed.rows.len(), &feed.rows[0][0]), (1, &json!(1)), "{filter}");
        assert_eq!(feed.rows, server.get(&format!("/v1/views/copy?{filter}")).rows(), "{filter}");
    }
}
