//! The split layers on a replicated cluster, and on one that asks for TLS and a password.

use std::fs;

use serde_json::json;

use super::{BOTH, await_workers, begin_load};
use crate::harness::{Certificates, Deployment, free_port, repeating};
use crate::kafka::java;

#[test]
#[ignore = "needs Kafka, Redis and MinIO"]
fn nothing_is_lost_and_reads_stay_exact_when_one_of_three_brokers_is_killed() {
    let mut deployment = Deployment::new();
    let settings = "default.replication.factor=3\nmin.insync.replicas=2\noffsets.topic.replication.factor=3\n\
                    transaction.state.log.replication.factor=3\ntransaction.state.log.min.isr=2\n\
                    transaction.state.log.num.partitions=3\n";
    fs::write(deployment.private_folder().join("kafka.local.properties"), settings).unwrap();
    let deployment = deployment.with_private("kafka kafka2 kafka3");
    let _layers = ["batch,speed", "speed"].map(|roles| deployment.launch(roles).start());
    let serving = [(); 2].map(|()| deployment.launch("serving").start());
    let load = begin_load(&deployment, [&serving[0], &serving[1]], 6);

    repeating(&[&|| load.write(), &|| load.read(0), &|| load.read(1)], || {
        await_workers(&serving[0], 2);
        load.await_progress(BOTH, "the start");
        deployment.kill("kafka2");
        // Requests go round the partitions, of which the broker led two.
        (0..3).for_each(|_| load.await_progress(BOTH, "a broker is killed"));
        serving[0].full_run();
    });
    serving.iter().for_each(|replica| load.assert_nothing_is_lost(replica));
}

/// Its arguments are the broker, a user and a password.
const ENROL: &str = r#"
import java.util.*;
import org.apache.kafka.clients.admin.*;

public class Enrol {
    public static void main(String[] arguments) throws Exception {
        try (var admin = Admin.create(Map.<String, Object>of("bootstrap.servers", arguments[0]))) {
            var kind = new ScramCredentialInfo(ScramMechanism.SCRAM_SHA_512, 4096);
            admin.alterUserScramCredentials(List.of(new UserScramCredentialUpsertion(arguments[1], kind, arguments[2]))).all().get();
            while (admin.describeUserScramCredentials().users().get().isEmpty()) Thread.sleep(50);
        }
    }
}"#;

#[test]
#[ignore = "needs Kafka, Redis and MinIO"]
fn every_role_works_over_tls_with_scram_and_a_wrong_password_is_named_but_not_shown() {
    let (mut deployment, certificates) = (Deployment::new(), Certificates::new());
    let (folder, [plain, controller, secure]) = (deployment.private_folder(), [(); 3].map(|()| free_port()));
    let listeners = format!(
        "PLAINTEXT://127.0.0.1:{plain},CONTROLLER://127.0.0.1:{controller},SASL_SSL://127.0.0.1:{secure}"
    );
    let settings = format!(
        "listeners={listeners}\nadvertised.listeners={listeners}\nssl.keystore.type=PEM\nssl.keystore.location=keys.pem\n\
         listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL\n\
         sasl.enabled.mechanisms=SCRAM-SHA-512\nlistener.name.sasl_ssl.scram-sha-512.sasl.jaas.config=\
         org.apache.kafka.common.security.scram.ScramLoginModule required;\n"
    );
    for (name, content) in [
        ("kafka.port", plain.to_string()),
        ("kafka-controller.port", controller.to_string()),
        ("keys.pem", certificates.text("key.pem") + &certificates.text("cert.pem")),
        ("kafka.local.properties", settings),
    ] {
        fs::write(folder.join(name), content).unwrap();
    }
    let deployment = deployment.with_private("kafka");
    java(
        "java",
        &folder,
        ("Enrol.java", ENROL),
        &[deployment.variable("DOVETAIL_KAFKA"), "dovetail", "right-s3cret"],
    );
    let launch = |roles, password: &str| {
        let options = format!(
            "security.protocol=sasl_ssl\nssl.ca.location={}\nsasl.mechanism=SCRAM-SHA-512\nsasl.username=dovetail\nsasl.password={password}",
            certificates.path("ca.pem")
        );
        deployment
            .launch(roles)
            .env("DOVETAIL_KAFKA", &format!("127.0.0.1:{secure}"))
            .env("DOVETAIL_KAFKA_OPTION", &options)
    };

    std::thread::scope(|scope| {
        let refusal = scope.spawn(|| launch("speed", "wrong-s3cret").refusal());
        let [server, _worker] =
            ["batch,speed,serving", "speed"].map(|roles| launch(roles, "right-s3cret").start());
        server.define(&[
            "CREATE STREAM e (v BIGINT)",
            "CREATE MATERIALIZED VIEW total AS SELECT sum(v) AS total FROM e",
        ]);
        await_workers(&server, 2);
        server.send("e", json!([{"v": 1}, {"v": 2}]));
        server.full_run();
        assert_eq!(server.batch_rows("SELECT total FROM total"), [[3]]);
        let refusal = refusal.join().unwrap();
        assert!(refusal.contains("SASL authentication") && !refusal.contains("s3cret"), "{refusal}");
    });
}
