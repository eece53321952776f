//! Latency while events arrive at a steady rate and full runs follow one another.
//!
//! Requests are due on a schedule, and each is timed from when it was due. So a stall counts against every
//! request that it held up.

use std::thread;
use std::time::{Duration, Instant};

use crate::driver::{Driver, percentile};
use crate::harness::repeating;
use crate::page_views::generate;

const SECONDS: u64 = 30;
const EVENTS_A_SECOND: u64 = 200_000;
const WRITES_A_SECOND: u64 = 100;
const LOOKUPS_A_SECOND: u64 = 200;
/// Each kind of request is spread over this many connections.
const CLIENTS: u64 = 4;

pub fn measure(history: u64) {
    let driver = Driver::start();
    driver.ingest(0..history, history);
    driver.server.full_run();
    let size = EVENTS_A_SECOND / WRITES_A_SECOND;
    let body = |n| generate(history + n * size..history + (n + 1) * size, history);
    let bodies: Vec<_> = (0..SECONDS * WRITES_A_SECOND).map(body).collect();

    let runs_before = driver.server.jobs("batch-runs").len();
    let (mut writes, mut lookups) = repeating(&[&|| drop(driver.server.full_run())], || {
        thread::scope(|scope| {
            let writes = scope.spawn(|| on_schedule(WRITES_A_SECOND, |n| driver.write(&bodies[n as usize])));
            let lookups = on_schedule(LOOKUPS_A_SECOND, |n| driver.lookup(n * 7919 % 1_000_000));
            (writes.join().unwrap(), lookups)
        })
    });
    driver.assert_total(history + SECONDS * EVENTS_A_SECOND);
    let runs = driver.server.jobs("batch-runs").len() - runs_before;
    println!(
        "{EVENTS_A_SECOND} events a second for {SECONDS} s, {runs} runs, peak {} MiB",
        driver.peak_mib()
    );
    for (name, times) in [("key lookup", &mut lookups), ("write to visible", &mut writes)] {
        let [median, high, most] = [50, 99, 100].map(|percent| percentile(times, percent));
        println!("{name:<18} median {median:>6.1} ms, 99th percentile {high:>6.1} ms, most {most:>6.1} ms");
    }
}

/// The time from when each request was due until it was answered.
fn on_schedule<T>(per_second: u64, request: impl Fn(u64) -> T + Sync) -> Vec<Duration> {
    let started = Instant::now();
    let send = |number: u64| {
        let due = started + Duration::from_secs_f64(number as f64 / per_second as f64);
        thread::sleep(due.saturating_duration_since(Instant::now()));
        request(number);
        due.elapsed()
    };
    let client =
        |first: u64| (first..SECONDS * per_second).step_by(CLIENTS as usize).map(send).collect::<Vec<_>>();
    thread::scope(|scope| {
        let clients: Vec<_> = (0..CLIENTS).map(|first| scope.spawn(move || client(first))).collect();
        clients.into_iter().flat_map(|client| client.join().unwrap()).collect()
    })
}
