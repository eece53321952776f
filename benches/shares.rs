//! How evenly added processes share the work. One machine cannot show a speed-up, but it can show that.
//!
//! ```text
//! eval "$(deploy/services.sh start)"
//! cargo bench --bench shares [-- workers|executors|idle]
//! ```
//!
//! - **workers**: page views go into a topic of eight partitions, for one speed worker and then for four. Each worker's
//!   processor time and deltas are given as a share of the one's. First the events are partitioned by user, for a view by
//!   user. Then they go to any partition, for all four views, so that every worker has most groups.
//! - **executors**: four executors of one slot recompute a join of the page views with their users' plans.
//! - **idle**: the requests that one process sends to S3 while nothing happens.
//!
//! `BENCH_EVENTS` sets the number of events, 4,000,000 by default.

#[allow(dead_code, unused_imports, reason = "the benchmark needs only part of the tests' harness")]
#[path = "../tests/harness/mod.rs"]
mod harness;
mod page_views;
mod topic;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::sleep;
use std::time::Duration;

use harness::{Cluster, Deployment, NDJSON, Proxy, Server, eventually};
use itertools::Itertools;
use page_views::{COLUMNS, generate, setting, views};
use topic::{Topic, sticky};
use twox_hash::XxHash3_64;

type Choose = fn(usize, &[u8]) -> usize;

fn by_user(_: usize, line: &[u8]) -> usize {
    XxHash3_64::oneshot(line.split(|&byte| byte == b',').nth(1).unwrap()) as usize
}

/// The processor seconds that each of `processes` spends during `work`.
fn spent(processes: &[Server], work: impl FnOnce()) -> Vec<f64> {
    let before = processes.iter().map(Server::processor_time).collect_vec();
    work();
    processes
        .iter()
        .zip(before)
        .map(|(process, before)| (process.processor_time() - before).as_secs_f64())
        .collect()
}

fn percentages(parts: &[f64], whole: f64) -> String {
    parts.iter().map(|part| format!("{:.0}%", 100.0 * part / whole)).join(" ")
}

/// Each worker's processor seconds and bytes of deltas, and the processor seconds of the archiver and the replica.
fn follow(workers: usize, views: &[String], choose: Choose, lines: &[u8], events: u64) -> [Vec<f64>; 3] {
    let deployment = Deployment::new();
    let topic = Topic::new(&deployment, 8);
    // With this much memory, no delta spills and no run starts.
    let start = |role| deployment.launch(role).flag("--memory-limit", "16GiB").start();
    let processes =
        [&["speed"].repeat(workers)[..], &["batch", "serving"]].concat().into_iter().map(start).collect_vec();
    let replica = &processes[workers + 1];
    replica.define(&[&format!(
        "CREATE STREAM page_views ({COLUMNS}) WITH (event_time = 'ts', topic = '{}')",
        topic.name
    )]);
    views.iter().for_each(|view| replica.define(&[view]));
    let pieces = || replica.get("/v1/status").ok()["workers"].as_array().unwrap().clone();
    eventually("every worker has its slots", || pieces().len() == workers);
    let mut seconds = spent(&processes, || {
        topic.produce(lines, choose);
        eventually("every event is served and archived", || {
            sleep(Duration::from_millis(500));
            let status = replica.status("streams", "page_views");
            status["archived_events"] == events && status["lag_events"] == 0
        });
    });
    let bytes = pieces().iter().map(|piece| piece["delta_bytes"].as_f64().unwrap()).collect();
    assert_eq!(replica.number("SELECT sum(views) FROM users"), events.cast_signed());
    let others = seconds.split_off(workers);
    [seconds, bytes, others]
}

fn workers(lines: &[u8], events: u64) {
    let views = views("", "");
    for (name, views, choose) in
        [("by user", &views[3..], by_user as Choose), ("four views", &views[..], sticky)]
    {
        let [[time, bytes, _], [times, sizes, others]] =
            [1, 4].map(|workers| follow(workers, views, choose, lines, events));
        println!("{name}: one worker takes {:.1} s and {:.0} MB", time[0], bytes[0] / 1e6);
        println!(
            "  four take {} of the time, and {} of the deltas",
            percentages(&times, time[0]),
            percentages(&sizes, bytes[0])
        );
        println!("  beside them the archiver takes {:.1} s, and a replica {:.1} s", others[0], others[1]);
    }
}

fn executors(lines: &[u8], events: u64) {
    let cluster = Cluster::start(0);
    let executors = [(); 4].map(|()| cluster.executor().flag("--slots", "1").start());
    let server = cluster.server().start();
    server.define(&[
        &format!("CREATE STREAM page_views ({COLUMNS}) WITH (event_time = 'ts')"),
        "CREATE STREAM plans (user_id BIGINT, plan TEXT) WITH (primary_key = 'user_id')",
    ]);
    server.load("page_views", &[NDJSON], lines);
    let plans: String = (0..1_000_000)
        .map(|user| format!("{{\"user_id\": {user}, \"plan\": \"p{}\"}}\n", user % 7))
        .collect();
    server.load("plans", &[NDJSON], plans);
    let view =
        "CREATE MATERIALIZED VIEW usage AS SELECT plan, page, date_trunc('day', ts) AS day, count(*) AS views
                FROM page_views JOIN plans USING (user_id) GROUP BY 1, 2, 3";
    let seconds = spent(&executors, || server.define(&[view]));
    assert_eq!(server.number("SELECT sum(views) FROM usage"), events.cast_signed());
    let total = seconds.iter().sum();
    println!("a join takes four executors {total:.1} s: {}", percentages(&seconds, total));
}

fn idle() {
    const TIME: Duration = Duration::from_secs(20);
    let deployment = Deployment::new();
    let (proxy, requests) = (Proxy::to(deployment.variable("AWS_ENDPOINT_URL")), Arc::new(AtomicU64::new(0)));
    let _server =
        deployment.launch("batch,speed,serving").env("AWS_ENDPOINT_URL", &proxy.url("http")).start();
    sleep(TIME);
    let counted = requests.clone();
    proxy.lose_replies(move |piece| {
        counted.fetch_add(piece.matches(" HTTP/1.1\r\n").count() as u64, Relaxed);
        false
    });
    sleep(TIME);
    println!("idle: {:.1} requests a second", requests.load(Relaxed) as f64 / TIME.as_secs_f64());
}

fn main() {
    let chosen = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
    let is_chosen = |name| chosen.as_deref().is_none_or(|chosen| chosen == name);
    let events = setting("BENCH_EVENTS", 4_000_000);
    let lines = generate(0..events, events);
    if is_chosen("workers") {
        workers(&lines, events);
    }
    if is_chosen("executors") {
        executors(&lines, events);
    }
    if is_chosen("idle") {
        idle();
    }
}
