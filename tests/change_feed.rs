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
