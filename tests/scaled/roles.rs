//! Layers in separate processes, which meet in the store: jobs, leases and clean-up.

use std::thread::{self, JoinHandle};

use serde_json::{Value, json};

use crate::harness::{Deployment, Launch, Reply, Server, eventually};

const STREAM: &str = "CREATE STREAM clicks (n BIGINT)";
const VIEW: &str = "CREATE MATERIALIZED VIEW total AS SELECT count(*) AS events, sum(n) AS n FROM clicks";
const FRONT: &str = "speed,serving";

/// Speed and serving stay together here, so no Redis is needed.
fn deployment() -> Deployment {
    Deployment::new().without("DOVETAIL_REDIS")
}

fn ones(count: usize) -> String {
    "{\"n\": 1}\n".repeat(count)
}

fn is_active(batch: &Server) -> bool {
    batch.get("/metrics").text().contains("\ndovetail_batch_active 1\n")
}

/// Starts a backfill of 1,000 events at `rate`. Returns its request, and its record once it shows its size.
fn backfill(front: &Server, rate: u64) -> (JoinHandle<Reply>, Value) {
    front.define(&[STREAM]);
    front.load("clicks", &[], ones(1000));
    let client = (**front).clone();
    let request = thread::spawn(move || client.post("/v1/sql", json!({"sql": VIEW, "backfill_rate": rate})));
    let mut running = None;
    eventually("the backfill shows its size", || {
        running = front.jobs("backfills").into_iter().find(|job| job["progress"]["total"] == 1000);
        running.is_some()
    });
    (request, running.unwrap())
}

#[test]
fn roles_that_cannot_work_are_refused_with_what_they_lack() {
    let refusal = Launch::serve().flag("--roles", "batch").refusal();
    assert!(
        refusal.contains("--kafka") && refusal.contains("--store") && !refusal.contains("--redis"),
        "{refusal}"
    );
    assert!(Launch::serve().flag("--roles", "batch,speed").refusal().contains("--redis"));
    assert!(Launch::serve().flag("--roles", "speed").flag("--schema", "s.sql").refusal().contains("serving"));
}

#[test]
fn embedded_backends_ignore_the_namespace() {
    let mut server = Launch::serve().flag("--namespace", "one").start();
    server.define(&[STREAM]);
    server.send("clicks", json!([{"n": 1}]));
    server.restart_with("--namespace", "other");
    server.assert("SELECT n FROM clicks", json!([[1]]));
}

#[test]
#[ignore = "needs Kafka and MinIO"]
fn a_batch_process_does_the_jobs_of_others_and_answers_only_probes() {
    let deployment = deployment();
    let batch =
        deployment.launch("batch").flag("--read-token", "reader").flag("--cleanup-grace", "0s").start();
    assert_eq!(["/healthz", "/readyz", "/metrics"].map(|path| batch.get(path).status), [200, 200, 401]);
    assert!(batch.with_token("reader").get("/metrics").text().contains("\ndovetail_batch_active 1\n"));
    batch.sql("SELECT 1").assert_refused(404, &["serving role"]);

    let [first, second] = [(); 2].map(|()| deployment.launch(FRONT).start());
    first.define(&[STREAM]);
    second.define(&[VIEW]);
    second.send("clicks", json!([{"n": 5}]));
    let run = second.full_run();
    assert_eq!(second.batch_rows("SELECT * FROM total"), [[1, 5]]);
    assert_eq!(first.job("batch-runs", &run)["state"], "landed");

    let key = [("Idempotency-Key", "k")];
    assert_eq!(first.load("clicks", &key, ones(3))["id"], second.load("clicks", &key, ones(3))["id"]);
    second.send("clicks", json!([{"n": 5}]));
    second.define(&["DELETE FROM clicks WHERE n = 5"]);
    second.assert("SELECT * FROM total", json!([[3, 3]]));
}

#[test]
#[ignore = "needs Kafka and MinIO"]
fn a_running_job_is_left_alone_by_processes_that_start_and_is_cancelled_from_one() {
    let deployment = deployment();
    let (batch, front) = (deployment.launch("batch").start(), deployment.launch(FRONT).start());
    let (request, running) = backfill(&front, 1);

    let (standby, other) = (deployment.launch("batch").start(), deployment.launch(FRONT).start());
    assert_eq!([&batch, &standby].map(is_active), [true, false]);
    assert_eq!(other.job("backfills", &running)["started_at"], running["started_at"]);

    let path = format!("/v1/backfills/{}", running["id"].as_str().unwrap());
    assert_eq!(other.call("DELETE", &path, &[], &[]).ok()["state"], "failed");
    request.join().unwrap().assert_refused(409, &["cancelled"]);
}

#[test]
#[ignore = "needs Kafka and MinIO"]
fn a_standby_takes_over_the_job_of_a_stalled_process_which_then_stands_by() {
    let deployment = deployment();
    let (stalled, standby) = (deployment.launch("batch").start(), deployment.launch("batch").start());
    let front = deployment.launch(FRONT).start();
    let (request, _) = backfill(&front, 100);
    stalled.signal("STOP");
    eventually("the standby takes over", || is_active(&standby));
    stalled.signal("CONT");
    request.join().unwrap().ok();
    eventually("the stalled process stands by", || !is_active(&stalled));
    front.load("clicks", &[], ones(1));
    front.assert("SELECT * FROM total", json!([[1001, 1001]]));
}

#[test]
#[ignore = "needs Kafka and MinIO"]
fn a_restart_or_a_clean_stop_passes_the_batch_role_on_without_waiting() {
    let deployment = deployment();
    let (mut batch, front) = (deployment.launch("batch").start(), deployment.launch(FRONT).start());
    let (request, _) = backfill(&front, 200);
    batch.restart();
    assert!(is_active(&batch));
    request.join().unwrap().ok();
    front.assert("SELECT * FROM total", json!([[1000, 1000]]));

    assert!(batch.terminate().success());
    assert!(is_active(&deployment.launch("batch").start()));
}
