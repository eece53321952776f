//! How the real binary holds up: with a long history, under mixed load, with many views, and on disk.
//!
//! ```text
//! cargo bench --bench scale                   every measurement
//! cargo bench --bench scale -- mixed          one of growth, mixed, views and storage
//! ```
//!
//! `BENCH_EVENTS` sets the usual number of events, 10,000,000 by default. Growth also sends ten times as many.
//! Every server has the default settings, `--memory-limit 2GiB` among them, but for a short `--cleanup-grace`.

mod driver;
mod growth;
#[allow(dead_code, unused_imports, reason = "the benchmark needs only part of the tests' harness")]
#[path = "../../tests/harness/mod.rs"]
mod harness;
mod mixed;
#[path = "../page_views/mod.rs"]
mod page_views;
mod storage;

use driver::Driver;

/// Ingest with 4 views and with 40. Each further set of four leaves out another country, so no two are alike.
fn many_views(events: u64) {
    for sets in [1, 10] {
        let driver = Driver::start();
        for set in 1..sets {
            let filter = format!("WHERE country <> 'c{}'", 40 + set);
            for view in page_views::views(&format!("_{set}"), &filter) {
                driver.server.define(&[&view]);
            }
        }
        let (seconds, views) = (driver.ingest(0..events, events).as_secs_f64(), 4 * sets);
        driver.assert_total(events);
        println!(
            "{views:>3} views: {seconds:.1} s, {:.2} s a view, peak {} MiB",
            seconds / f64::from(views),
            driver.peak_mib()
        );
    }
}

fn main() {
    let events = page_views::setting("BENCH_EVENTS", 10_000_000);
    let chosen: Vec<String> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let measurements = [
        ("growth", growth::measure as fn(u64)),
        ("mixed", mixed::measure),
        ("views", many_views),
        ("storage", storage::measure),
    ];
    for (name, measure) in measurements {
        if chosen.is_empty() || chosen.iter().any(|word| word == name) {
            println!("\n{name}");
            measure(events);
        }
    }
}
