//! Format 2: expired history, tables, revisions, and the manifest's lists.

use serde_json::json;

use super::{assert_views, copy_of_folder, launch, restored};
use crate::harness::Server;

fn assert_holds_the_fixture(server: &mut Server) {
    let mut views = json!({
        "totals": [
            ["a", 3, 90, 30.0, 0.5, 3.0, 2, false], ["b", 1, 20, 20.0, 2.0, 2.0, 1, true], ["c", 1, 40, 40.0, 4.0, 4.0, 1, false],
        ],
        "yearly": [
            [1500, "ours", 2], [1500, null, 1], [1500, null, 3], [2025, "ours", 2], [2025, null, 2], [null, null, 5],
        ],
        "stays": [["a", 2], ["a", 1], ["b", 1], ["c", 1]],
        "tagged": [["red", 3], ["blue", 2]],
        "long_calls": [["A", 50], ["A", 30], ["C", 40]],
        "longest": [["a", 50], ["c", 40]],
        "gaps": [["a", null], ["a", 40], ["a", -20], ["b", null], ["c", null]],
        "paid": [["a", "19.50"]],
        "by_plan": [["gold", 90], [null, 60]],
        "then_plan": [["free", 2], ["gold", 1]],
        "unpaid": [["b"], ["c"]],
        "everyone": [[5]],
        "closed": [["a", 90], ["b", 20]],
    });
    let spread = "SELECT people, about, middle::INT, round(variance)::INT, turns FROM spread";
    assert_views(server, &views);
    // Its batch view is of an earlier layout, and is rebuilt before or after the log's tail is archived.
    assert!([110, 150].contains(&server.number("SELECT * FROM nightly")));
    server.assert("SELECT caller, status FROM calls", json!([["a", 404], ["c", 201]]));

    // A full run has only the history to go by. These meet it: a key that is taken, and the side of a join.
    let payment = |id, who| json!({"ts": "2025-06-03T00:00:00Z", "id": id, "who": who, "amount": 1});
    server.send("payments", json!([payment(1, "a"), payment(3, "b")]));
    server.send("plans", json!([{"ts": "2025-06-03T00:00:00Z", "who": "b", "plan": "gold"}]));
    server.full_run();
    server.restart();
    views["paid"] = json!([["a", "19.50"], ["b", "1.00"]]);
    views["by_plan"] = json!([["gold", 110], [null, 40]]);
    views["unpaid"] = json!([["c"]]);
    views["nightly"] = json!([[150]]);
    assert_views(server, &views);
    server.assert(spread, json!([[3, 3, 30, 200, "aabac"]]));
}

#[test]
fn a_data_folder_of_format_2_opens_and_goes_on() {
    let folder = copy_of_folder(2);
    assert_holds_the_fixture(&mut launch(folder.path()).start());
}

#[test]
fn a_backup_of_format_2_restores_and_goes_on() {
    assert_holds_the_fixture(&mut restored(2));
}
