//! Clusters that lack a broker, cap the size of records, or have ACLs.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;

use super::{TOTAL, Topic, deployment, start};
use crate::harness::{eventually, stdout};

#[test]
#[ignore = "needs Kafka"]
fn a_partition_without_a_leader_holds_up_only_its_own_streams() {
    let deployment = deployment().with_private("kafka");
    let (topic, mut server) = (Topic::absent(&deployment, "in"), start(&deployment));
    server.define(&[
        "CREATE STREAM other (v BIGINT)",
        "CREATE MATERIALIZED VIEW others AS SELECT sum(v) AS v FROM other",
    ]);
    server.send("other", json!([{"v": 1}]));
    deployment.control("start", "kafka2");
    topic.create_on(&[&[1], &[2]]);
    server.define(&[
        &format!("CREATE STREAM e (v BIGINT) WITH (topic = '{}')", topic.name),
        &format!("CREATE STREAM keyed (v BIGINT) WITH (topic = '{}', unique_key = 'v')", topic.name),
        "CREATE MATERIALIZED VIEW total AS SELECT sum(v) AS total FROM e",
    ]);
    topic.send(1, &[1]);
    server.await_rows(TOTAL, json!([[1]]));
    server.await_rows("SELECT v FROM keyed", json!([[1]]));

    deployment.control("stop", "kafka2");
    let lack = format!("partition 1 of {} has no leader", topic.name);
    eventually("the server notices", || server.log().contains(&lack));
    server.upload("keyed/events", &[], r#"{"v": 1000}"#).assert_refused(503, &[&lack]);
    (0..2).for_each(|_| _ = server.send("e", json!([{"v": 2}])));
    server.full_run();
    server.assert(TOTAL, json!([[5]]));

    // A new process cannot know what the partition holds.
    server.restart();
    server.sql(TOTAL).assert_refused(503, &[&lack]);
    server.send("other", json!([{"v": 2}]));
    server.load("other", &[], r#"{"v": 4}"#);
    server.full_run();
    assert_eq!(server.batch_rows("SELECT v FROM others"), [[7]]);
    server.sql("DELETE FROM e").assert_refused(503, &[&lack]);

    deployment.control("start", "kafka2");
    topic.send(1, &[8]);
    server.await_rows(TOTAL, json!([[13]]));
}

/// Runs `java` or `javac` on a source file, with Kafka's libraries.
pub fn java(program: &str, folder: &Path, (file, source): (&str, &str), arguments: &[&str]) {
    let home = || PathBuf::from(std::env::var_os("HOME").unwrap()).join(".cache");
    let programs =
        std::env::var_os("XDG_CACHE_HOME").map_or_else(home, PathBuf::from).join("dovetail/programs");
    let jars = fs::read_dir(programs).unwrap().map(|entry| entry.unwrap().path().join("*"));
    fs::write(folder.join(file), source).unwrap();
    let mut command = Command::new(program);
    command.arg("-cp").arg(std::env::join_paths(jars).unwrap()).arg(file).args(arguments);
    stdout(command.current_dir(folder).output().unwrap());
}

/// What managed clusters do.
const CAP: &str = r#"
public class Cap implements org.apache.kafka.server.policy.CreateTopicPolicy {
    public void configure(java.util.Map<String, ?> settings) {}
    public void close() {}
    public void validate(RequestMetadata topic) {
        if (Integer.parseInt(topic.configs().getOrDefault("max.message.bytes", "0")) > 8 << 20) {
            throw new org.apache.kafka.common.errors.PolicyViolationException("max.message.bytes is too high");
        }
    }
}"#;

#[test]
#[ignore = "needs Kafka"]
fn topics_are_made_as_large_as_a_cluster_that_caps_records_allows() {
    let mut deployment = deployment();
    let folder = deployment.private_folder();
    java("javac", &folder, ("Cap.java", CAP), &["-d", "classes"]);
    fs::write(folder.join("kafka.local.properties"), "create.topic.policy.class.name=Cap\n").unwrap();

    let deployment = deployment.with_private("kafka");
    let server = start(&deployment);
    server.define(&["CREATE STREAM e (text TEXT)"]);
    // Past the default of 1 MiB, even when compressed.
    let text: String = (0..100_000).map(|_| uuid::Uuid::new_v4().simple().to_string()).collect();
    server.send("e", json!([{"text": text}]));
    server.assert("SELECT length(text) FROM e", json!([[3_200_000]]));
}

/// Its arguments are the broker, and then rules: `USER RESOURCE PATTERN NAME OPERATION...`.
const ALLOW: &str = r#"
import java.util.*;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.common.acl.*;
import org.apache.kafka.common.resource.*;

public class Allow {
    public static void main(String[] arguments) throws Exception {
        var acls = new ArrayList<AclBinding>();
        for (var rule : Arrays.copyOfRange(arguments, 1, arguments.length)) {
            var words = rule.split(" ");
            var resource = new ResourcePattern(ResourceType.valueOf(words[1]), words[3], PatternType.valueOf(words[2]));
            for (var operation : Arrays.copyOfRange(words, 4, words.length)) {
                acls.add(new AclBinding(resource, new AccessControlEntry(
                    "User:" + words[0], "*", AclOperation.valueOf(operation), AclPermissionType.ALLOW)));
            }
        }
        try (var admin = Admin.create(Map.<String, Object>of("bootstrap.servers", arguments[0]))) {
            admin.createAcls(acls).all().get();
            while (!admin.describeAcls(AclBindingFilter.ANY).values().get().containsAll(acls)) Thread.sleep(50);
        }
    }
}"#;

#[test]
#[ignore = "needs Kafka"]
fn the_documented_acls_are_enough_and_the_lack_of_describe_configs_is_logged() {
    let mut deployment = deployment();
    let settings = "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer\n\
                    allow.everyone.if.no.acl.found=true\n";
    fs::write(deployment.private_folder().join("kafka.local.properties"), settings).unwrap();
    let deployment = deployment.with_private("kafka");
    let (input, output) = (Topic::named(&deployment, "input"), Topic::named(&deployment, "output"));
    input.create(1, "delete");
    Topic::named(&deployment, "table").create(1, "compact");
    let namespace = deployment.variable("DOVETAIL_NAMESPACE");
    java(
        "java",
        deployment.folder(),
        ("Allow.java", ALLOW),
        &[
            deployment.variable("DOVETAIL_KAFKA"),
            // A resource with any rule is closed to everyone else. The broker is anonymous too, and needs its own.
            "nobody TOPIC LITERAL * ALL",
            "nobody GROUP LITERAL * ALL",
            "nobody TRANSACTIONAL_ID LITERAL * ALL",
            "ANONYMOUS CLUSTER LITERAL kafka-cluster CLUSTER_ACTION ALTER",
            "ANONYMOUS TOPIC PREFIXED __ ALL",
            &format!("ANONYMOUS TOPIC PREFIXED {namespace} CREATE DELETE DESCRIBE READ WRITE"),
            &format!("ANONYMOUS TRANSACTIONAL_ID PREFIXED {namespace} DESCRIBE WRITE"),
            "ANONYMOUS TOPIC LITERAL input DESCRIBE READ WRITE",
            "ANONYMOUS TOPIC LITERAL table DESCRIBE DESCRIBE_CONFIGS READ",
            "ANONYMOUS TOPIC LITERAL output CREATE DESCRIBE DESCRIBE_CONFIGS READ WRITE",
            // For this test's own consumer.
            "ANONYMOUS GROUP LITERAL output DESCRIBE",
        ],
    );
    let server = start(&deployment);
    server.sql("CREATE STREAM e (v BIGINT) WITH (topic = 'table')").assert_refused(400, &["is compacted"]);
    server.define(&[
        "CREATE STREAM e (v BIGINT) WITH (topic = 'input')",
        "CREATE STREAM own (v BIGINT)",
        "CREATE MATERIALIZED VIEW total WITH (changelog = 'output') AS SELECT sum(v) AS total FROM e",
    ]);
    input.send(0, &[1]);
    server.send("e", json!([{"v": 2}]));
    let published = || output.records().pop().and_then(|(_, row)| row);
    eventually("the total is published", || published() == Some(json!({"total": 3})));
    server.send("own", json!([{"v": 4}]));
    server.assert("DELETE FROM own", json!([[1]]));
    server.define(&["DROP STREAM own"]);
    assert!(server.log().contains("cleanup.policy of input: allow Dovetail DescribeConfigs"));
    assert!(!server.log().to_lowercase().contains("authorization"), "{}", server.log());
}
