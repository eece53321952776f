//! `dovetail backup` and `dovetail restore`.

use std::fs;
use std::io::{Read, Write};
use std::process::{Output, Stdio};
use std::sync::atomic::{AtomicI64, Ordering};

use dovetail_storage::backup;
use serde_json::json;

use crate::harness::{
    Deployment, Launch, NDJSON, Running, Server, eventually, files_holding, ndjson, repeating, stderr, stdout,
};
use crate::shop::{self, BY_ITEM, SALES, numbered, sale};

/// A server on what the file `backup` of `origin` holds.
fn restored(origin: &Server, backup: &str) -> Server {
    let folder = origin.folder().join(format!("{backup}-restored"));
    stdout(origin.cli(&["restore", backup, "--data", folder.to_str().unwrap()]));
    Launch::serve().flag("--data", folder.to_str().unwrap()).start()
}

fn restore(server: &Server, backup: &str) -> Output {
    server.cli(&["restore", backup, "--data", "new"])
}

/// A shop that deletes what it no longer needs at once.
fn tidy_shop() -> Server {
    let server = Launch::serve().flag("--cleanup-grace", "0s").start();
    server.define(&[SALES, BY_ITEM]);
    server
}

#[test]
fn a_backup_under_load_gives_the_answers_of_its_position() {
    let server = tidy_shop();
    let (sent, loaded, defined) = (AtomicI64::new(0), AtomicI64::new(0), AtomicI64::new(0));
    let request = |server: &Server, n: i64| {
        let headers = [NDJSON, ("Idempotency-Key", &n.to_string())];
        server
            .upload("sales/events?wait=durable", &headers, ndjson(&[sale("live", n), sale("live", n)]))
            .ok();
    };
    let send = || {
        request(&server, sent.load(Ordering::SeqCst) + 1);
        sent.fetch_add(1, Ordering::SeqCst);
    };
    let load = || {
        server.load("sales", &[NDJSON], ndjson(&[sale("loaded", loaded.load(Ordering::SeqCst) + 1)]));
        loaded.fetch_add(1, Ordering::SeqCst);
    };
    let run = || drop((server.incremental_run(), server.full_run()));
    let define = || {
        server.define(&["CREATE STREAM passing (n BIGINT)"]);
        server.send("passing", json!([{"n": defined.fetch_add(1, Ordering::SeqCst)}]));
        server.define(&["DROP STREAM passing"]);
    };
    let backups = repeating(&[&send, &load, &run, &define], || {
        ["a", "b", "c", "d"].map(|name| {
            let loads = loaded.load(Ordering::SeqCst);
            eventually("another load has landed", || loaded.load(Ordering::SeqCst) > loads);
            let acknowledged = (sent.load(Ordering::SeqCst), loaded.load(Ordering::SeqCst));
            (name, acknowledged, stdout(server.cli(&["backup", name])))
        })
    });
    for (name, (sent, loaded), report) in backups {
        let copy = restored(&server, name);
        let offsets = |text: &str| text.trim().rsplit_once('/').unwrap().1.to_owned();
        let position = offsets(copy.sql("SELECT 1 FROM sales").ok()["position"].as_str().unwrap());
        assert_eq!(position, offsets(&report));
        let offset = |partition: &str| {
            position
                .split(',')
                .find_map(|entry| entry.strip_prefix(partition))
                .unwrap()
                .parse::<i64>()
                .unwrap()
        };
        let (requests, loads) = (offset("1:0:") / 2, offset("1:-1:"));
        assert!(requests >= sent && loads >= loaded, "{position} lacks acknowledged events");
        let expected = json!([["live", requests * (requests + 1)], ["loaded", loads * (loads + 1) / 2]]);
        copy.assert("SELECT * FROM by_item", expected.clone());

        [1, requests / 2 + 1, requests].into_iter().for_each(|n| request(&copy, n));
        copy.define(&["CREATE STREAM fresh (n BIGINT)"]);
        copy.full_run();
        copy.assert("SELECT item, sum(units) FROM sales GROUP BY item", expected);
        copy.assert("SELECT count(*) FROM fresh", json!([[0]]));
    }
}

#[test]
fn definitions_dashboards_rejects_and_keys_come_back() {
    let server = tidy_shop();
    let dashboard = json!({"title": "Sales", "panels": [{"title": "All", "sql": "SELECT * FROM by_item"}]});
    let headers = [("Content-Type", "application/json")];
    server.call("PUT", "/v1/dashboards/sales", &headers, dashboard.to_string().as_bytes()).ok();
    server.define(&["CREATE VIEW best AS SELECT max(units) FROM by_item"]);
    let send = |server: &Server, key: &str| {
        let body = format!("{}\nbroken {key}", sale("nut", 1));
        server.upload("sales/events?on_error=skip", &[NDJSON, ("Idempotency-Key", key)], body).ok()["rejected"].take()
    };
    let load = |server: &Server| {
        server.load("sales", &[NDJSON, ("Idempotency-Key", "june")], ndjson(&[sale("nut", 10)]))
    };
    let (early, first_load) = (send(&server, "trimmed"), load(&server));
    server.full_run();
    eventually("the log is trimmed", || {
        files_holding(&server.data().join("log"), "broken trimmed").is_empty()
    });
    let late = send(&server, "unarchived");
    stdout(server.cli(&["backup", "shop"]));
    server.send("sales", json!([sale("nut", 100)]));

    let mut copy = restored(&server, "shop");
    assert_eq!((send(&copy, "trimmed"), send(&copy, "unarchived")), (early, late));
    assert_eq!(load(&copy)["id"], first_load["id"]);
    assert_eq!(copy.get("/v1/dashboards/sales").ok(), server.get("/v1/dashboards/sales").ok());
    assert_eq!(copy.batch_rows("SELECT units FROM by_item"), [[11]]);
    copy.assert("SELECT event FROM system.rejects", json!([["broken trimmed"], ["broken unarchived"]]));
    copy.assert_in_every_layer("SELECT * FROM best", json!([[12]]));
}

#[test]
fn a_slow_backup_keeps_its_files_while_the_server_moves_on() {
    let server = tidy_shop();
    server.send("sales", json!([sale("nut", 5)]));
    server.full_run();
    // Saved dashboards come first, and are large enough to fill every buffer on the way.
    fs::create_dir_all(server.data().join("dashboards")).unwrap();
    fs::write(server.data().join("dashboards/ballast"), vec![0; 48 << 20]).unwrap();
    let mut child = server.command(&["backup", "-"]).stdout(Stdio::piped()).spawn().unwrap();
    let (mut pipe, mut content) = (child.stdout.take().unwrap(), vec![0]);
    pipe.read_exact(&mut content).unwrap();

    let masters = || files_holding(&server.data().join("master"), "PAR1");
    let needed = masters();
    server.send("sales", json!([sale("gone", 1)]));
    server.full_run();
    server.define(&["DROP VIEW by_item", "DROP STREAM sales"]);
    eventually("later files are cleaned up", || masters() == needed);
    pipe.read_to_end(&mut content).unwrap();
    assert!(child.wait().unwrap().success());
    eventually("the backup lets go of its files", || masters().is_empty());

    server.write("slow", content);
    restored(&server, "slow").assert_in_every_layer("SELECT * FROM by_item", json!([["nut", 5]]));
}

#[test]
fn work_that_had_not_landed_does_not_go_on_after_a_restore() {
    let server = shop::open();
    server.send("sales", json!(numbered(0..1000)));
    server.write("schema.sql", "CREATE MATERIALIZED VIEW slow AS SELECT count(*) FROM sales");
    let _applying = Running::new(&mut server.command(&["apply", "--backfill-rate", "1", "schema.sql"]));
    eventually("the backfill has begun", || server.jobs("backfills").len() == 2);
    stdout(server.cli(&["backup", "midway"]));
    let copy = restored(&server, "midway");
    assert!(
        copy.jobs("backfills")
            .iter()
            .any(|job| job["state"] == "failed" && job.to_string().contains("backup"))
    );
    copy.sql("SELECT * FROM slow").error(400);
}

#[test]
fn a_backup_that_is_cut_or_changed_at_any_byte_is_refused() {
    let server = Server::with(&[SALES]);
    server.load("sales", &[NDJSON], ndjson(&[sale("nut", 1)]));
    server.send("sales", json!([sale("nut", 1)]));
    let whole = server.get("/v1/backup").body;
    assert!(backup::check(&whole[..]).is_ok());
    let changed = |at: usize| [&whole[..at], &[whole[at] ^ 1], &whole[at + 1..]].concat();
    for at in 0..whole.len() {
        assert!(backup::check(&whole[..at]).unwrap_err().message.contains("cut off"), "cut at {at}");
        assert!(backup::check(&changed(at)[..]).is_err(), "byte {at}");
    }
    let last = memchr::memmem::rfind(&whole, b"PAR1").unwrap();
    for (content, reason) in [
        (whole[..whole.len() - 1].to_vec(), "cut off"),
        (changed(last), ".parquet does not match its checksum"),
        (whole.repeat(2), "bytes follow its end"),
        (b"ts,item,units\n2025-06-01,nut,1\n".to_vec(), "not a backup"),
    ] {
        server.write("spoilt", content);
        for output in [restore(&server, "spoilt"), server.cli(&["restore", "--dry-run", "spoilt"])] {
            let error = stderr(output);
            assert!(error.contains(reason), "{error}");
        }
        assert!(!server.folder().join("new").exists());
    }
}

#[test]
fn a_backup_cannot_write_outside_the_data_folder() {
    let server = Server::with(&[]);
    let whole = String::from_utf8(
        server.get("/v1/backup").body.split_inclusive(|&b| b == b'\n').take(2).flatten().copied().collect(),
    );
    let head = whole.unwrap();
    for path in ["log/../../outside", "backends.json"] {
        let content = json!({"file": {"path": path, "bytes": 0}}).to_string();
        let checksum = crc32fast::hash(content.as_bytes());
        server.write(
            "odd",
            format!("{head}{{\"format\":1,\"checksum\":{checksum},\"content\":{content}}}\n\0\0\0\0"),
        );
        assert!(stderr(restore(&server, "odd")).contains("is not a path of a data folder"));
    }
}

#[test]
fn nothing_is_overwritten() {
    let server = shop::open();
    server.send("sales", json!([sale("nut", 1)]));
    server.write("taken", "notes");
    assert!(stderr(server.cli(&["backup", "taken"])).contains("exists"));
    fs::create_dir(server.folder().join("nightly")).unwrap();
    stdout(server.cli(&["backup", "nightly"]));
    for folder in ["data", "nightly", "."] {
        assert!(stderr(server.cli(&["restore", "nightly", "--data", folder])).contains("not empty"));
    }
    stderr(server.cli(&["restore", "nightly", "--data", "taken"]));
    assert_eq!(fs::read(server.folder().join("taken")).unwrap(), b"notes");
    assert_eq!(fs::read_dir(server.folder().join("nightly")).unwrap().count(), 1);

    fs::create_dir_all(server.folder().join("nightly-restored/lost+found")).unwrap();
    restored(&server, "nightly").assert("SELECT * FROM by_item", json!([["nut", 1]]));
    stdout(server.cli(&["backup", "nightly"]));
    assert!(stderr(restore(&server, "nightly")).contains("name one"));
}

#[test]
fn no_server_starts_on_a_restore_that_was_killed() {
    let server = shop::open();
    let whole = server.get("/v1/backup").body;
    let mut child = server.command(&["restore", "-", "--data", "new"]).stdin(Stdio::piped()).spawn().unwrap();
    child.stdin.as_ref().unwrap().write_all(&whole[..whole.len() - 1]).unwrap();
    let folder = server.folder().join("new");
    eventually("the restore is under way", || folder.join("log").exists());
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(Launch::serve().flag("--data", folder.to_str().unwrap()).refusal().contains("did not finish"));
}

#[test]
fn damage_on_the_server_fails_the_backup_and_leaves_no_file() {
    for folder in ["master", "log"] {
        let server = Server::with(&[SALES]);
        server.load("sales", &[NDJSON], ndjson(&[sale("nut", 1)]));
        server.send("sales", json!([sale("nut", 1)]));
        let path = files_holding(&server.data().join(folder), "nut").remove(0);
        let mut content = fs::read(&path).unwrap();
        let at = memchr::memmem::find(&content, b"nut").unwrap();
        content[at] ^= 1;
        fs::write(&path, content).unwrap();
        fs::create_dir(server.folder().join("nightly")).unwrap();
        let error = stderr(server.cli(&["backup", "nightly"]));
        assert!(error.contains(path.file_name().unwrap().to_str().unwrap()), "{error}");
        assert_eq!(fs::read_dir(server.folder().join("nightly")).unwrap().count(), 0);
    }
}

#[test]
#[ignore = "needs MinIO"]
fn a_backup_of_files_in_s3_restores_to_a_plain_folder() {
    let deployment = Deployment::new().without("DOVETAIL_KAFKA").without("DOVETAIL_REDIS");
    let server = deployment.launch("batch,speed,serving").flag("--store-cache", "0").start();
    server.define(&[SALES, BY_ITEM]);
    server.load("sales", &[NDJSON], ndjson(&[sale("nut", 1)]));
    server.send("sales", json!([sale("nut", 2)]));
    stdout(server.cli(&["backup", "bucket"]));
    restored(&server, "bucket").assert_in_every_layer("SELECT * FROM by_item", json!([["nut", 3]]));
}

#[test]
#[ignore = "needs Kafka"]
fn a_backup_of_a_log_in_kafka_is_refused() {
    let deployment = Deployment::new().without("DOVETAIL_STORE").without("DOVETAIL_REDIS");
    let server = deployment.launch("batch,speed,serving").start();
    assert!(stderr(server.cli(&["backup", "topics"])).contains("Kafka"));
    assert!(!server.folder().join("topics").exists());
}
