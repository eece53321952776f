//! Writers and readers that go on through faults, and check every answer that they get.
//!
//! Request `r` holds the events `v = 0..10`, and is sent once. So no request may ever count more than ten, and
//! one that was acknowledged must count exactly ten.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread::sleep;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::harness::{Client, NDJSON, Reply, eventually, ndjson};

pub const SCHEMA: &[&str] = &[
    "CREATE STREAM e (r BIGINT, k BIGINT, v BIGINT)",
    "CREATE MATERIALIZED VIEW requests AS SELECT r, count(*) AS n, sum(v) AS s FROM e GROUP BY r",
    "CREATE MATERIALIZED VIEW totals AS SELECT k, count(*) AS n, sum(r * v) AS s FROM e GROUP BY k",
];

/// The rows in which a view and the raw events differ, in one snapshot.
const DIFFERENCES: &str = "SELECT * FROM totals
    FULL JOIN (SELECT k, count(*) AS raw_n, sum(r * v) AS raw_s FROM e GROUP BY k) USING (k)
    WHERE (n IS DISTINCT FROM raw_n) OR (s IS DISTINCT FROM raw_s)";

/// Leaves the servers some of the machine.
const PACE: Duration = Duration::from_millis(100);

pub struct Load {
    replicas: [Replica; 2],
    next_request: AtomicU64,
    acknowledged: Mutex<BTreeSet<u64>>,
    /// The last request that was acknowledged, with its position.
    latest: Mutex<Option<(u64, Value)>>,
}

struct Replica {
    /// With the number of events that this process has shown.
    client: Mutex<(Client, u64)>,
    /// The last request that it has shown, in a round in which every check got an answer.
    checked: AtomicU64,
}

/// `None` if the server is away or asks for another try.
#[track_caller]
fn answered(reply: Result<Reply, ureq::Error>) -> Option<Value> {
    reply.ok().filter(|reply| ![429, 503].contains(&reply.status)).map(|reply| reply.ok())
}

impl Load {
    pub fn new(clients: [&Client; 2]) -> Self {
        Self {
            replicas: clients
                .map(|client| Replica { client: Mutex::new((client.clone(), 0)), checked: 0.into() }),
            next_request: 1.into(),
            acknowledged: Mutex::default(),
            latest: Mutex::default(),
        }
    }

    /// A replica has restarted on another port.
    pub fn reconnect(&self, replica: usize, client: &Client) {
        *self.replicas[replica].client.lock() = (client.clone(), 0);
    }

    /// Sends one request, to each replica in turn.
    pub fn write(&self) {
        sleep(PACE);
        let r = self.next_request.fetch_add(1, SeqCst);
        let events: Vec<_> = (0..10).map(|v| json!({"r": r, "k": (r + v) % 7, "v": v})).collect();
        let client = self.replicas[r as usize % 2].client.lock().0.clone();
        let reply =
            client.try_call("POST", "/v1/streams/e/events?wait=durable", &[NDJSON], ndjson(&events).as_ref());
        if let Some(mut receipt) = answered(reply) {
            self.acknowledged.lock().insert(r);
            *self.latest.lock() = Some((r, receipt["position"].take()));
        }
    }

    pub fn read(&self, replica: usize) {
        sleep(PACE);
        self.check(&self.replicas[replica]);
    }

    fn check(&self, replica: &Replica) -> Option<()> {
        let client = replica.client.lock().0.clone();
        let query = |sql: &str, after: Value| {
            answered(client.try_post("/v1/sql", json!({"sql": sql, "after": after, "routing": false})))
        };
        let (r, position) = self.latest.lock().clone()?;

        let counts = "SELECT coalesce(max(n), 0), coalesce(sum(n), 0), (SELECT coalesce(sum(n), 0) FROM totals) FROM requests";
        let reply = query(counts, Value::Null)?;
        let [most, events, also_events] = [0, 1, 2].map(|column| reply["rows"][0][column].as_u64().unwrap());
        assert!(most <= 10 && events == also_events, "{reply}");
        if let (current, shown) = &mut *replica.client.lock()
            && current.url() == client.url()
        {
            assert!(events >= std::mem::replace(shown, events), "moved back to {reply}");
        }

        let reply = query(&format!("SELECT n, s FROM requests WHERE r = {r}"), position)?;
        assert_eq!(reply["rows"], json!([[10, 45]]), "request {r} at {}", reply["position"]);
        let reply = query(DIFFERENCES, Value::Null)?;
        assert_eq!(reply["rows"], json!([]), "at {}", reply["position"]);
        replica.checked.store(r, SeqCst);
        Some(())
    }

    /// Waits until these replicas have shown requests that are sent from now on.
    #[track_caller]
    pub fn await_progress(&self, replicas: &[usize], after: &str) {
        let wanted = self.next_request.load(SeqCst) + 2;
        eventually(&format!("new events are served after {after}"), || {
            replicas.iter().all(|&replica| self.replicas[replica].checked.load(SeqCst) >= wanted)
        });
    }

    /// Once the writing has ended: every request counts whole or not at all, and no acknowledged one is missing.
    #[track_caller]
    pub fn assert_nothing_is_lost(&self, client: &Client) {
        let (_, position) = self.latest.lock().clone().unwrap();
        let rows =
            client.post("/v1/sql", json!({"sql": "SELECT r, n, s FROM requests", "after": position})).rows();
        assert!(rows.iter().all(|row| row[1] == 10 && row[2] == 45), "{rows:?}");
        let present = rows.iter().map(|row| row[0].as_u64().unwrap()).collect();
        assert_eq!(self.acknowledged.lock().difference(&present).next(), None);
    }
}
