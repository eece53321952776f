//! The same steps on a history and on one ten times as large.

use crate::driver::{Driver, percentile, timed};

const LOOKUPS: u64 = 5_000;

pub fn measure(events: u64) {
    let (small, large) = (figures(events), figures(10 * events));
    println!("{:<32}{events:>12}{:>12}{:>8}", "events", 10 * events, "ratio");
    for ((name, small), (_, large)) in small.into_iter().zip(large) {
        println!("{name:<32}{small:>12.2}{large:>12.2}{:>8.2}", large / small);
    }
}

/// The last tenth of the events follows the last full run, so lookups and recovery have a delta to read.
fn figures(events: u64) -> [(&'static str, f64); 5] {
    let (mut driver, split) = (Driver::start(), events / 10 * 9);
    let mut ingest = driver.ingest(0..split, events);
    driver.server.full_run();
    ingest += driver.ingest(split..events, events);
    let before = driver.lookup(0);
    assert!(before.is_some());
    let mut lookups: Vec<_> = (0..LOOKUPS).map(|n| timed(|| driver.lookup(n * 7919 % 1_000_000))).collect();
    let peak = driver.peak_mib();

    let recovery = timed(|| {
        driver.server.restart();
        assert_eq!(driver.lookup(0), before);
    });
    driver.assert_total(events);
    // The first run also archives what is left in the log.
    driver.server.full_run();
    let run = timed(|| driver.server.full_run());
    driver.assert_total(events);
    [
        ("ingest, million events a second", events as f64 / 1e6 / ingest.as_secs_f64()),
        ("key lookup, median ms", percentile(&mut lookups, 50)),
        ("full run, s", run.as_secs_f64()),
        ("first answer after SIGKILL, s", recovery.as_secs_f64()),
        ("peak memory, MiB", peak.max(driver.peak_mib()) as f64),
    ]
}
