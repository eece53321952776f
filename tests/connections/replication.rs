//! A stream that follows a table of a real Postgres.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use parking_lot::Mutex;
use serde_json::json;

use super::await_error;
use crate::harness::{
    Certificates, Client, Deployment, Launch, Postgres, Server, eventually, free_port, repeating, stdout,
};
use crate::split::find_leader;

const LONG: &str = "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 500) n)";
const ROWS: &str = "SELECT id::text, fee::text, md5(notes) FROM plans ORDER BY 1";
const SLOTS: &str =
    "SELECT (SELECT count(*) FROM pg_replication_slots), (SELECT count(*) FROM pg_publication)";

fn source() -> Postgres {
    let postgres = Postgres::with("wal_level=logical");
    postgres.run(&format!(
        "CREATE TABLE plans (id INT PRIMARY KEY, fee NUMERIC(8, 2), notes TEXT, hidden TEXT DEFAULT 'private');
         INSERT INTO plans SELECT i, 10, i || {LONG} FROM generate_series(1, 5) i"
    ));
    postgres
}

fn following(url: &str) -> String {
    format!(
        "CREATE STREAM plans (id INT, fee DECIMAL(8, 2) NOT NULL, notes TEXT, twice DECIMAL(9, 2) AS (fee * 2))
         WITH (primary_key = 'id', postgres = '{url}', table = 'plans')"
    )
}

#[track_caller]
fn await_equal(server: &Client, postgres: &Postgres, sql: &str) {
    server.await_rows(sql, postgres.rows(sql));
}

#[test]
#[ignore = "needs Postgres"]
fn every_kind_of_change_arrives() {
    let postgres = source();
    let mut server = Server::with(&[&following(&postgres.url())]);
    await_equal(&server, &postgres, ROWS);
    for change in [
        "UPDATE plans SET fee = 11 WHERE id = 1",
        "UPDATE plans SET id = 9 WHERE id = 2",
        "BEGIN; UPDATE plans SET id = 2 WHERE id = 3; UPDATE plans SET id = 3 WHERE id = 9; UPDATE plans SET fee = 1; COMMIT",
        "DELETE FROM plans WHERE id = 4",
        "ALTER TABLE plans REPLICA IDENTITY FULL; UPDATE plans SET id = 7, fee = 2 WHERE id = 5",
    ] {
        postgres.run(change);
        await_equal(&server, &postgres, ROWS);
    }
    server.assert(
        "SELECT count(*), count(_extra) FILTER (WHERE _extra::text LIKE '%private%') FROM history('plans')",
        json!([[20, 0]]),
    );

    postgres.run("ALTER TABLE plans ADD since TIMESTAMPTZ DEFAULT '2026-03-10 12:00+09', ADD paid BOOLEAN DEFAULT true, ADD tags JSONB DEFAULT '[1]'");
    server.sql("ALTER STREAM plans ADD COLUMN absent INT").assert_refused(400, &["no column absent"]);
    for column in ["since TIMESTAMP", "paid BOOLEAN", "tags JSON"] {
        server.define(&[&format!("ALTER STREAM plans ADD COLUMN {column}")]);
    }
    await_equal(
        &server,
        &postgres,
        "SELECT id::text, since::text, paid::text, tags::text FROM plans ORDER BY 1",
    );
    postgres.run("BEGIN; TRUNCATE plans; INSERT INTO plans VALUES (1, 5, 'new'); COMMIT");
    await_equal(&server, &postgres, ROWS);

    server.kill();
    eventually("the slot is free", || {
        postgres.rows("SELECT FROM pg_replication_slots WHERE active") == json!([])
    });
    postgres.run("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots");
    postgres.run("INSERT INTO plans VALUES (2, 6, 'while the slot was lost')");
    server.restart();
    await_equal(&server, &postgres, ROWS);
    server.assert("SELECT count(*) FROM history('plans') WHERE notes = 'new'", json!([[1]]));
    server.sql("INSERT INTO plans VALUES (3, 1)").assert_refused(400, &["follows a postgres table"]);

    postgres.run("UPDATE plans SET fee = NULL");
    await_error(&server, "sources", "fee");
    assert!(server.get("/metrics").text().contains("dovetail_source_failing{stream=\"plans\"} 1"));
    postgres.run("UPDATE plans SET fee = 3");
    await_equal(&server, &postgres, ROWS);
    server.full_run();
    server.assert("SELECT id, twice FROM plans", json!([[1, "6.00"], [2, "6.00"]]));
}

#[test]
#[ignore = "needs Postgres"]
fn the_slot_moves_on_while_the_table_is_still_and_goes_with_the_stream() {
    let postgres = source();
    let mut server = Server::with(&[&following(&postgres.url())]);
    await_equal(&server, &postgres, ROWS);
    postgres.run("CREATE TABLE other AS SELECT generate_series(1, 10000)");
    let end = postgres.rows("SELECT pg_current_wal_flush_lsn()");
    let has_passed =
        format!("SELECT confirmed_flush_lsn >= '{}' FROM pg_replication_slots", end[0][0].as_str().unwrap());
    eventually("the slot has moved on", || postgres.rows(&has_passed) == json!([["t"]]));
    eventually("the status says so", || server.get("/v1/status").ok()["sources"][0]["state"] == "following");

    stdout(server.cli(&["backup", "backup"]));
    stdout(server.cli(&["restore", "backup", "--data", "restored"]));
    postgres.run("DELETE FROM plans WHERE id = 1");
    let restored = Launch::serve().flag("--data", server.folder().join("restored").to_str().unwrap()).start();
    await_equal(&restored, &postgres, ROWS);
    restored.define(&["DROP STREAM plans"]);
    eventually("only its own slot is gone", || postgres.rows(SLOTS) == json!([["1", "1"]]));

    postgres.crash();
    await_error(&server, "sources", "option postgres");
    server.define(&["DROP STREAM plans"]);
    server.restart();
    postgres.resume();
    eventually("the slot is gone", || postgres.rows(SLOTS) == json!([["0", "0"]]));
}

/// Moves money between rows while `faults` run, each of which is given a way to wait for progress.
fn transfers(postgres: &Postgres, reader: &Mutex<Client>, faults: impl FnOnce(&dyn Fn())) {
    let (total, first) = ("SELECT sum(fee), count(*) FROM plans", reader.lock().clone());
    first.define(&[&following(&postgres.url()), &format!("CREATE MATERIALIZED VIEW total AS {total}")]);
    await_equal(&first, postgres, ROWS);
    let (writer, turn) = (Mutex::new(None::<postgres::Client>), AtomicUsize::new(0));
    let transfer = || {
        let (mut writer, turn) = (writer.lock(), turn.fetch_add(1, SeqCst));
        let script = format!(
            "UPDATE plans SET fee = fee - 1 WHERE id = {}; UPDATE plans SET fee = fee + 1 WHERE id = 5",
            turn % 4 + 1
        );
        if writer.as_mut().is_none_or(|client| client.batch_execute(&script).is_err()) {
            *writer = postgres::Client::connect(&postgres.url(), postgres::NoTls).ok();
        }
        std::thread::sleep(std::time::Duration::from_millis(20));
    };
    let ask = |sql: &str| {
        reader
            .lock()
            .clone()
            .try_post("/v1/sql", json!({"sql": sql}))
            .ok()
            .filter(|reply| reply.status == 200)
    };
    let read = || {
        ask("SELECT * FROM total")
            .iter()
            .for_each(|reply| assert_eq!(reply.ok()["rows"], json!([["50.00", 5]])))
    };
    let progress = || {
        let fee = postgres.rows("SELECT fee FROM plans WHERE id = 5");
        let sql = format!("SELECT fee > {} FROM plans WHERE id = 5", fee[0][0].as_str().unwrap());
        eventually("changes arrive", || ask(&sql).is_some_and(|reply| reply.ok()["rows"] == json!([[true]])));
    };
    repeating(&[&transfer, &read], || faults(&progress));
    let reader = reader.lock().clone();
    await_equal(&reader, postgres, ROWS);
    // Each fee of the last row was there once.
    let versions = "SELECT count(*) - count(DISTINCT fee), count(*) - (max(fee) - 9)::int FROM history('plans') WHERE id = 5";
    reader.assert(versions, json!([[0, 0]]));
}

#[test]
#[ignore = "needs Postgres"]
fn transactions_stay_whole_and_count_once_through_kills_on_both_sides() {
    let (postgres, mut server) = (source(), Launch::serve().start());
    let reader = Mutex::new(Client::clone(&server));
    transfers(&postgres, &reader, |progress| {
        for _ in 0..3 {
            progress();
            server.restart();
            *reader.lock() = Client::clone(&server);
        }
        progress();
        postgres.crash();
        postgres.resume();
        progress();
    });
}

#[test]
#[ignore = "needs Postgres, Kafka, Redis and MinIO"]
fn a_standby_takes_a_source_over() {
    let (postgres, deployment) = (source(), Deployment::new());
    let (mut speed, serving) =
        ([(); 2].map(|()| deployment.launch("speed").start()), deployment.launch("batch,serving").start());
    transfers(&postgres, &Mutex::new(Client::clone(&serving)), |progress| {
        progress();
        speed[find_leader(&deployment, &speed)].kill();
        progress();
    });
    eventually("a replica has the status", || {
        serving.get("/v1/status").ok()["sources"][0]["state"] == "following"
    });
}

#[test]
#[ignore = "needs Postgres"]
fn a_source_that_cannot_work_is_refused_with_the_setting_to_change() {
    let (server, plain, postgres) = (Launch::serve().start(), Postgres::start(), source());
    plain.run("CREATE TABLE plans (id INT PRIMARY KEY)");
    let refused = |url: &str, words: &str| server.sql(&following(url)).assert_refused(400, &[words]);
    refused(&plain.url(), "wal_level");
    refused("env:NO_SUCH_VARIABLE", "no_such_variable");
    refused("postgres://user:s3cret@", "the option postgres");
    let as_app = postgres.url().replace("//postgres@", "//app:s3cret@");
    for (change, words) in [
        ("CREATE ROLE app LOGIN", "replication"),
        ("ALTER ROLE app REPLICATION", "owner"),
        ("ALTER TABLE plans OWNER TO app", "create on the database"),
        (
            "GRANT CREATE ON DATABASE postgres TO app; ALTER TABLE plans REPLICA IDENTITY NOTHING",
            "replica identity",
        ),
        ("ALTER TABLE plans DROP CONSTRAINT plans_pkey", "primary_key"),
        ("DROP TABLE plans", "the option table"),
    ] {
        postgres.run(change);
        refused(&as_app, words);
    }
    assert_eq!(postgres.rows(SLOTS), json!([["0", "0"]]));
    assert!(!json!(server.rows("SELECT sql, error FROM system.queries")).to_string().contains("s3cret"));
}

#[test]
#[ignore = "needs Postgres and openssl"]
fn a_source_is_followed_over_tls_with_a_password_from_the_environment() {
    let (postgres, certificates, port) = (source(), Certificates::new(), free_port());
    postgres.run("CREATE ROLE app SUPERUSER LOGIN PASSWORD 's3cret'");
    postgres.crash();
    postgres.append("server.crt", &certificates.text("cert.pem"));
    postgres.append("server.key", &certificates.text("key.pem"));
    postgres.append("only-tls.conf", "local all all trust\nhostssl all all 127.0.0.1/32 scram-sha-256\n");
    postgres.append(
        "postgresql.conf",
        &format!("ssl=on\nlisten_addresses='127.0.0.1'\nport={port}\nhba_file='data/only-tls.conf'\n"),
    );
    postgres.resume();
    let launch = || {
        Launch::serve()
            .env("PLANS", &format!("postgres://app:s3cret@127.0.0.1:{port}/postgres?sslmode=verify-full"))
    };
    launch().start().sql(&following("env:PLANS")).assert_refused(503, &["certificate"]);

    let server = launch().env("SSL_CERT_FILE", &certificates.path("ca.pem")).start();
    server.define(&[&following("env:PLANS")]);
    await_equal(&server, &postgres, ROWS);
    postgres.run("UPDATE plans SET fee = 1");
    await_equal(&server, &postgres, ROWS);
    assert!(!server.log().contains("s3cret"));
}
