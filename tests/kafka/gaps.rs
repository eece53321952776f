//! Topics that lose or damage records before they are archived.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use serde_json::json;

use super::{TOTAL, Topic, deployment, summing};
use crate::harness::{Deployment, Server, eventually};
use crate::monitoring::problems;

/// Waits until `e` has stopped for this reason, and checks that nothing else has.
fn assert_stops(server: &Server, reason: &str) {
    eventually(reason, || {
        server.status("streams", "e")["error"].as_str().is_some_and(|error| error.contains(reason))
    });
    for sql in [TOTAL, "SELECT sum(v) FROM e", "SELECT * FROM e", "DELETE FROM e"] {
        server.sql(sql).assert_refused(503, &["alter stream e accept gap"]);
    }
    server.upload("e/events", &[], r#"{"v": 1000}"#).assert_refused(503, &["gap"]);
    assert_eq!(server.status("views", "total")["state"], "failed");
    assert!(problems(server).contains(reason));

    server.define(&[
        "CREATE STREAM IF NOT EXISTS other (v BIGINT)",
        "CREATE MATERIALIZED VIEW IF NOT EXISTS last AS SELECT max(v) AS v FROM other",
    ]);
    server.send("other", json!([{"v": 5}]));
    server.full_run();
    server.assert("SELECT v FROM last", json!([[5]]));
}

#[test]
#[ignore = "needs Kafka"]
fn deleted_offsets_stop_the_stream_until_the_gap_is_accepted() {
    let deployment = deployment();
    let topic = Topic::new(&deployment, 1);
    topic.send(0, &[1, 2]);
    let mut server = summing(&deployment, &topic);
    topic.delete_before(2);
    server.sql("ALTER STREAM e ACCEPT GAP").assert_refused(409, &["no gap"]);

    server.kill();
    topic.send(0, &[100, 200, 4]);
    topic.delete_before(4);
    server.restart();
    assert_stops(&server, "offsets 2 to 3 of partition 0");

    server.define(&["ALTER STREAM e ACCEPT GAP"]);
    server.assert(TOTAL, json!([[7]]));
    server.send("e", json!([{"v": 8}]));
    server.assert_in_every_layer(TOTAL, json!([[15]]));
}

#[test]
#[ignore = "needs Kafka"]
fn records_that_were_read_before_their_deletion_are_still_archived() {
    let deployment = deployment();
    let topic = Topic::new(&deployment, 1);
    let mut server = summing(&deployment, &topic);
    topic.send(0, &[1, 2]);
    server.await_rows(TOTAL, json!([[3]]));
    topic.delete_before(2);
    server.full_run();
    server.assert_in_every_layer(TOTAL, json!([[3]]));
}

#[test]
#[ignore = "needs Kafka"]
fn a_recreated_topic_stops_the_stream_whether_it_has_fewer_records_or_more() {
    let deployment = deployment();
    let topic = Topic::new(&deployment, 2);
    let mut server = summing(&deployment, &topic);
    server.send("e", json!([{"v": 1}]));
    topic.send(0, &[1, 1]);
    server.await_rows(TOTAL, json!([[3]]));

    topic.delete();
    topic.create(1, "delete");
    topic.send(0, &[10]);
    assert_stops(&server, "created again");
    server.define(&["ALTER STREAM e ACCEPT GAP"]);
    server.assert(TOTAL, json!([[13]]));
    server.send("e", json!([{"v": 10}]));
    server.assert_in_every_layer(TOTAL, json!([[23]]));

    server.kill();
    topic.delete();
    topic.create(3, "delete");
    topic.send(0, &[100; 7]);
    topic.send_keyed(2, &[(None, Some(b"bad")), (None, Some(br#"{"v": 100}"#))]);
    server.restart();
    assert_stops(&server, "created again");
    server.define(&["ALTER STREAM e ACCEPT GAP"]);
    server.assert_in_every_layer(TOTAL, json!([[823]]));
    server.assert(r#"SELECT "partition", "offset" FROM system.rejects"#, json!([[2, 0]]));
    assert_eq!(server.status("streams", "e")["events"], 13);
}

/// The file in which a private broker keeps the first partition's records.
fn segment(deployment: &Deployment, topic: &Topic) -> PathBuf {
    deployment.folder().join(format!("kafka/{}-0/{:020}.log", topic.name, 0))
}

#[test]
#[ignore = "needs Kafka"]
fn a_partition_that_loses_its_end_stops_the_stream_even_if_it_has_grown_again() {
    let deployment = deployment().with_private("kafka");
    let topic = Topic::new(&deployment, 1);
    topic.send(0, &[1, 2]);
    let synced = segment(&deployment, &topic).metadata().unwrap().len();
    let [mut killed, paused] = [(); 2].map(|()| summing(&deployment, &topic));
    topic.send(0, &[100, 200]);
    for server in [&killed, &paused] {
        server.await_rows(TOTAL, json!([[303]]));
        server.full_run();
    }
    // A new leader that has lost nothing is no reason to stop.
    deployment.control("restart", "kafka");
    topic.send(0, &[400]);
    for server in [&killed, &paused] {
        server.await_rows(TOTAL, json!([[703]]));
        server.full_run();
    }

    killed.kill();
    paused.signal("STOP");
    deployment.control("stop", "kafka");
    // What a loss of power leaves.
    fs::File::options().write(true).open(segment(&deployment, &topic)).unwrap().set_len(synced).unwrap();
    fs::remove_file(deployment.folder().join("kafka/.kafka_cleanshutdown")).unwrap();
    deployment.control("start", "kafka");
    topic.send(0, &[4, 8, 16, 32]);
    killed.restart();
    paused.signal("CONT");
    for mut server in [killed, paused] {
        assert_stops(&server, "lost records at its end, from offset 2");
        server.define(&["ALTER STREAM e ACCEPT GAP"]);
        server.assert_in_every_layer(TOTAL, json!([[763]]));
    }
}

#[test]
#[ignore = "needs Kafka"]
fn a_record_that_fails_its_checksum_stops_the_stream_until_it_is_sound() {
    let deployment = deployment().with_private("kafka");
    let topic = Topic::new(&deployment, 1);
    let mut server = summing(&deployment, &topic);
    server.kill();
    [1, 1110, 4].into_iter().for_each(|v| topic.send(0, &[v]));
    let path = segment(&deployment, &topic);
    let digit = memchr::memmem::find(&fs::read(&path).unwrap(), b"1110").unwrap() as u64;
    let file = fs::File::options().write(true).open(path).unwrap();
    file.write_all_at(b"7", digit).unwrap();
    server.restart();
    assert_stops(&server, "damaged records, from offset 1 of partition 0");

    file.write_all_at(b"1", digit).unwrap();
    server.await_rows(TOTAL, json!([[1115]]));
}
