//! Kafka-to-view throughput: page views in a topic, through the real binary, into four views.
//!
//! ```text
//! eval "$(deploy/services.sh start)"
//! cargo bench --bench kafka
//! ```
//!
//! `BENCH_EVENTS` sets the number of events, 10,000,000 by default, and `BENCH_PARTITIONS` the partitions, 4
//! by default. The store and the deltas are embedded. There are three measurements, each on a fresh server:
//!
//! - **HTTP**, for comparison: two writers post the same events to a server with the embedded log.
//! - **backlog**: the events are produced while the server is down. The clock runs from the start of its
//!   process.
//! - **live**: they are produced while it runs, as fast as one producer can, which takes its share of the
//!   cores.
//!
//! Each ends when every view has every event. The archiver runs meanwhile, as it always does.

#[allow(dead_code, reason = "this benchmark only writes")]
#[path = "scale/driver.rs"]
mod driver;
#[allow(dead_code, unused_imports, reason = "the benchmark needs only part of the tests' harness")]
#[path = "../tests/harness/mod.rs"]
mod harness;
mod page_views;
mod topic;

use std::time::{Duration, Instant};

use driver::{Driver, REQUEST_EVENTS};
use harness::{Deployment, Server};
use page_views::{COLUMNS, generate, setting, views};
use serde_json::json;
use topic::{Topic, sticky};

/// Asks for the status, which costs nothing, until it is worth asking a view. All views stand at one
/// position.
fn await_views(server: &Server, events: u64) -> Instant {
    loop {
        let status = server.status("streams", "page_views");
        assert!(status["error"].is_null(), "{status}");
        let now = Instant::now();
        if status["events"] == events && status["lag_events"] == 0 {
            assert_eq!(server.number("SELECT sum(views) FROM traffic"), events.cast_signed());
            return now;
        }
        std::thread::sleep(Duration::from_millis(25));
    }
}

fn measure(live: bool, partitions: usize, lines: &[u8], events: u64) -> Duration {
    let deployment = Deployment::new().without("DOVETAIL_REDIS").without("DOVETAIL_STORE");
    let topic = Topic::new(&deployment, partitions);
    let mut server = deployment.launch("batch,speed,serving").start();
    server.define(&[&format!(
        "CREATE STREAM page_views ({COLUMNS}) WITH (event_time = 'ts', topic = '{}')",
        topic.name
    )]);
    views("", "").iter().for_each(|view| server.define(&[view]));
    let mut started = Instant::now();
    if live {
        topic.produce(lines, sticky);
    } else {
        server.kill();
        topic.produce(lines, sticky);
        started = Instant::now();
        server.restart();
    }
    let time = await_views(&server, events) - started;
    for view in ["pages", "users"] {
        server.assert(&format!("SELECT sum(views) FROM {view}"), json!([[events]]));
    }
    time
}

fn over_http(lines: &[u8], events: u64) -> Duration {
    let ends = memchr::memchr_iter(b'\n', lines).map(|end| end + 1);
    let starts = std::iter::once(0).chain(ends).step_by(REQUEST_EVENTS as usize).chain([lines.len()]);
    let (starts, driver) = (Vec::from_iter(starts), Driver::start());
    let time = driver.send(0..events, |numbers| {
        let request = (numbers.start / REQUEST_EVENTS) as usize;
        &lines[starts[request]..starts[request + 1]]
    });
    driver.assert_total(events);
    time
}

fn main() {
    let (events, partitions) = (setting("BENCH_EVENTS", 10_000_000), setting("BENCH_PARTITIONS", 4));
    let lines = generate(0..events, events);
    println!("{events} events of {} bytes, in {partitions} partitions", lines.len() as u64 / events);
    let http = over_http(&lines, events);
    let report = |name: &str, time: Duration| {
        let (seconds, share) = (time.as_secs_f64(), 100.0 * http.div_duration_f64(time));
        println!(
            "{name:<8} {seconds:>6.1} s {:>10.0} events a second {share:>5.0}%",
            events as f64 / seconds
        );
    };
    report("HTTP", http);
    for (name, live) in [("backlog", false), ("live", true)] {
        report(name, measure(live, partitions as usize, &lines, events));
    }
}
