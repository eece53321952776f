//! Stored bytes that have changed are reported by the name of their file, and never misread.

mod fuzz;

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use parquet::file::metadata::ParquetMetaDataReader;
use serde_json::{Value, json};

use crate::harness::{Launch, Server, difference, eventually};
use crate::shop::{self, sale};

const PRICES: &str = "CREATE STREAM prices (item TEXT, cents BIGINT) WITH (primary_key = 'item')";
const TAKINGS: &str = "CREATE MATERIALIZED VIEW takings AS
    SELECT sales.item, sum(units * cents) AS cents FROM sales JOIN prices ON sales.item = prices.item GROUP BY 1";

/// The files at any depth under `folder` of the data folder, in order of their paths.
pub fn files(server: &Server, folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let paths = fs::read_dir(server.data().join(folder)).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files(server, path) } else { vec![path] }).sorted().collect()
}

/// Changes the file in place, so that a server that has it open sees the change.
pub fn flip(path: &Path, at: u64) {
    let (file, mut byte) = (File::options().read(true).write(true).open(path).unwrap(), [0]);
    file.read_exact_at(&mut byte, at).unwrap();
    file.write_all_at(&[byte[0] ^ 1], at).unwrap();
}

/// The last byte of a column in a Parquet file. It lies among the values of a data page.
pub fn last_value(path: &Path, column: impl Fn(&str) -> bool) -> u64 {
    let metadata = ParquetMetaDataReader::new().parse_and_finish(&File::open(path).unwrap()).unwrap();
    let chunk = metadata.row_group(0).columns().iter().rfind(|chunk| column(chunk.column_descr().name()));
    let (start, length) = chunk.unwrap().byte_range();
    start + length - 1
}

fn size(path: &Path) -> u64 {
    fs::metadata(path).unwrap().len()
}

fn name(path: &Path) -> &str {
    path.file_name().unwrap().to_str().unwrap()
}

fn refusal(server: &Server) -> String {
    Launch::serve().flag("--data", server.data().to_str().unwrap()).refusal()
}

/// Waits for the rows of a query. Until then it may fail, but it may give no others.
#[track_caller]
pub fn await_rows(server: &Server, sql: &str, expected: Value) {
    let expected: Vec<Vec<Value>> = serde_json::from_value(expected).unwrap();
    eventually("the view answers again", || {
        let reply = server.sql(sql);
        assert!(reply.status != 200 || difference(&reply.rows(), &expected).is_none(), "{}", reply.text());
        reply.status == 200
    });
}

#[test]
fn a_request_that_is_cut_off_in_the_log_goes_whole_and_earlier_ones_stay() {
    let mut server = shop::open();
    server.send("sales", json!([sale("nut", 1)]));
    let segment = files(&server, "log").pop().unwrap();
    let acknowledged = size(&segment);
    for kept in [1, 20, 100, 600] {
        server.send("sales", json!([sale("nut", 10), sale("bolt", 10)]));
        server.kill();
        assert!(acknowledged + kept < size(&segment));
        File::options().write(true).open(&segment).unwrap().set_len(acknowledged + kept).unwrap();
        server.restart();
        server.assert("SELECT * FROM by_item", json!([["nut", 1]]));
    }
    server.send("sales", json!([sale("nut", 2)]));
    server.assert_in_every_layer("SELECT * FROM by_item", json!([["nut", 3]]));
}

#[test]
fn a_damaged_log_or_manifest_is_named_and_left_as_it_is() {
    let mut server = shop::open();
    server.send("sales", json!([sale("nut", 1)]));
    let segment = files(&server, "log").pop().unwrap();
    let first_end = size(&segment);
    server.send("sales", json!([sale("nut", 2)]));
    server.kill();
    let manifest = files(&server, "manifests").pop().unwrap();
    for (path, at) in [(&segment, 40), (&segment, first_end - 30), (&manifest, size(&manifest) / 2)] {
        flip(path, at);
        let refusal = refusal(&server);
        assert!(refusal.contains(name(path)) && refusal.contains("damaged"), "{refusal}");
        flip(path, at);
    }
    server.restart();
    server.assert("SELECT * FROM by_item", json!([["nut", 3]]));
}

#[test]
fn a_damaged_page_of_a_master_file_fails_what_reads_it_and_nothing_else() {
    let server = shop::open();
    server.send("sales", json!([sale("nut", 5), sale("bolt", 7)]));
    server.full_run();
    let file = files(&server, "master").pop().unwrap();
    let at = last_value(&file, |column| column == "units");
    flip(&file, at);

    server.sql("SELECT sum(units) FROM sales").assert_refused(500, &[name(&file), "damaged"]);
    server.sql("DELETE FROM sales WHERE item = 'nut'").assert_refused(500, &[name(&file), "damaged"]);
    let run = server.post("/v1/batch-runs", json!({"wait": true})).text();
    assert!(run.contains("failed") && run.contains(name(&file)), "{run}");
    server.send("sales", json!([sale("nut", 1)]));
    server.assert("SELECT * FROM by_item", json!([["bolt", 7], ["nut", 6]]));

    flip(&file, at);
    server.full_run();
    assert_eq!(server.number("SELECT sum(units) FROM sales"), 13);
}

#[test]
fn a_batch_view_that_is_damaged_while_it_is_served_is_rebuilt() {
    let mut server = shop::open();
    server.send("sales", json!([sale("nut", 5), sale("bolt", 7)]));
    server.full_run();
    // The new process has verified the file, and has none of it in its cache.
    server.restart();
    let file = files(&server, "views").pop().unwrap();
    flip(&file, last_value(&file, |_| true));
    server.sql("SELECT * FROM by_item").assert_refused(500, &[name(&file), "damaged"]);
    server.send("sales", json!([sale("nut", 1)]));
    await_rows(&server, "SELECT * FROM by_item", json!([["bolt", 7], ["nut", 6]]));
    assert_eq!(server.jobs("batch-runs").iter().filter(|run| run["trigger"] == "repair").count(), 1);
}

#[test]
fn a_damaged_index_is_rebuilt_once_an_update_reads_it() {
    let server = Server::with(&[shop::SALES, PRICES, TAKINGS]);
    server.send("prices", json!([{"item": "nut", "cents": 3}]));
    server.send("sales", json!([sale("nut", 5)]));
    server.full_run();
    let indexes =
        files(&server, "views").into_iter().filter(|path| name(path).ends_with(".pages")).collect_vec();
    assert!(!indexes.is_empty());
    indexes.iter().for_each(|path| flip(path, 10));
    server.send("sales", json!([sale("nut", 1)]));
    await_rows(&server, "SELECT * FROM takings", json!([["nut", 18]]));
    assert!(server.jobs("batch-runs").iter().any(|run| run["trigger"] == "repair"));
}
