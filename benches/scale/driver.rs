//! A server with the page views and their four views, driven over connections that stay open.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use ureq::Agent;

use crate::harness::{Launch, NDJSON, Server};
use crate::page_views::{COLUMNS, generate, views};

pub const REQUEST_EVENTS: u64 = 20_000;
const WRITERS: usize = 2;

pub struct Driver {
    pub server: Server,
    agent: Agent,
}

impl Driver {
    pub fn start() -> Self {
        let server = Launch::serve().flag("--cleanup-grace", "2s").start();
        server.define(&[&format!("CREATE STREAM page_views ({COLUMNS}) WITH (event_time = 'ts')")]);
        views("", "").iter().for_each(|view| server.define(&[view]));
        let config = Agent::config_builder().proxy(None).max_idle_connections_per_host(8);
        Self { server, agent: config.build().new_agent() }
    }

    fn post(&self, path: &str, kind: &str, body: &[u8]) -> Value {
        let request = self.agent.post(format!("{}/v1/{path}", self.server.url())).content_type(kind);
        request.send(body).unwrap().body_mut().read_json().unwrap()
    }

    /// Returns once queries see the events.
    pub fn write(&self, lines: &[u8]) {
        assert_eq!(self.post("streams/page_views/events", NDJSON.1, lines)["visible"], true);
    }

    /// The views of one user.
    pub fn lookup(&self, user: u64) -> Option<u64> {
        let request = json!({"sql": format!("SELECT * FROM users WHERE user_id = {user}")});
        self.post("sql", "application/json", request.to_string().as_bytes())["rows"][0][1].as_u64()
    }

    /// Sends events as fast as the writers can make them and the server takes them.
    pub fn ingest(&self, numbers: Range<u64>, month: u64) -> Duration {
        self.send(numbers, |numbers| generate(numbers, month))
    }

    /// Sends the `body` of each request's events, from two writers.
    pub fn send<B: AsRef<[u8]>>(
        &self,
        numbers: Range<u64>,
        body: impl Fn(Range<u64>) -> B + Sync,
    ) -> Duration {
        let next = AtomicU64::new(numbers.start);
        let write = || {
            let starts = std::iter::repeat_with(|| next.fetch_add(REQUEST_EVENTS, Ordering::Relaxed));
            for start in starts.take_while(|&start| start < numbers.end) {
                self.write(body(start..numbers.end.min(start + REQUEST_EVENTS)).as_ref());
            }
        };
        timed(|| thread::scope(|scope| (0..WRITERS).for_each(|_| drop(scope.spawn(write)))))
    }

    pub fn assert_total(&self, events: u64) {
        for view in ["traffic", "pages", "users"] {
            self.server.assert(&format!("SELECT sum(views) FROM {view}"), json!([[events]]));
        }
    }

    /// The most memory that the process has had resident. It needs Linux.
    pub fn peak_mib(&self) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.server.process_id())).unwrap();
        let peak = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
        peak.parse::<u64>().unwrap() / 1024
    }
}

pub fn timed<T>(work: impl FnOnce() -> T) -> Duration {
    let started = Instant::now();
    work();
    started.elapsed()
}

/// In milliseconds.
pub fn percentile(times: &mut [Duration], percent: usize) -> f64 {
    times.sort_unstable();
    times[(times.len() * percent).div_ceil(100) - 1].as_secs_f64() * 1e3
}
