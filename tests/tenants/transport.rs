//! Other origins, TLS, and Ballista's open door.

use std::fs;
use std::process::Command;

use serde_json::json;

use super::{Site, launch};
use crate::harness::{Certificates, Deployment, Launch, Running, eventually, free_port, stderr, stdout};

const PAGE: &str = "https://app.example.com";

#[test]
fn only_the_named_origins_may_call() {
    let site = Site::small(launch().flag("--cors-origin", PAGE));
    for origin in [PAGE, "https://app.example.com.example.org", "http://app.example.com", "null"] {
        let asks = [("Origin", origin), ("Access-Control-Request-Method", "POST")];
        for reply in [
            site.server.call("OPTIONS", "/v1/sql", &asks, &[]),
            site.tenant("a").call("GET", "/v1/views/usage", &asks[..1], &[]),
        ] {
            assert_eq!(
                reply.headers.get("access-control-allow-origin").is_some(),
                origin == PAGE,
                "{origin}"
            );
        }
    }
    for wrong in ["*", "app.example.com", "https://app.example.com/"] {
        assert!(launch().flag("--cors-origin", wrong).refusal().contains("not an origin"));
    }
}

#[test]
#[ignore = "needs openssl"]
fn https_takes_a_new_certificate_on_a_hang_up_and_clients_check_it() {
    let [first, second] = [(); 2].map(|()| Certificates::new());
    let launch =
        Launch::serve().file("cert.pem", &first.text("cert.pem")).file("key.pem", &first.text("key.pem"));
    let server = launch.flag("--tls-cert", "cert.pem").flag("--tls-key", "key.pem").start();
    assert!(server.url().starts_with("https://"));
    let ask = |trusted: &Certificates| {
        server
            .command(&["sql", "SELECT 41 + 1"])
            .env("SSL_CERT_FILE", trusted.path("ca.pem"))
            .output()
            .unwrap()
    };
    assert!(stdout(ask(&first)).contains("42"));
    assert!(stderr(ask(&second)).contains("certificate"));

    server.write("cert.pem", second.text("cert.pem"));
    server.signal("HUP");
    eventually("half a pair is refused", || server.log().contains("the old certificate stays"));
    stdout(ask(&first));
    server.write("key.pem", second.text("key.pem"));
    server.signal("HUP");
    eventually("the new certificate is served", || ask(&second).status.success());
}

#[test]
#[ignore = "needs Kafka, Redis, MinIO and openssl"]
fn deltas_pass_through_redis_over_tls() {
    let (certificates, port) = (Certificates::new(), free_port().to_string());
    let log = certificates.path("log");
    let _redis = Running::new(
        Command::new("redis-server")
            .args([
                "--bind",
                "127.0.0.1",
                "--port",
                "0",
                "--save",
                "",
                "--tls-auth-clients",
                "no",
                "--tls-port",
                &port,
                "--logfile",
                &log,
            ])
            .args([
                "--tls-cert-file",
                &certificates.path("cert.pem"),
                "--tls-key-file",
                &certificates.path("key.pem"),
            ]),
    );
    eventually("Redis listens", || fs::read_to_string(&log).is_ok_and(|log| log.contains("Ready to accept")));
    let deployment = Deployment::new();
    let launch =
        |roles| deployment.launch(roles).env("DOVETAIL_REDIS", &format!("rediss://127.0.0.1:{port}"));
    let [_layers, replica] = ["batch,speed", "serving"]
        .map(|roles| launch(roles).env("SSL_CERT_FILE", &certificates.path("ca.pem")).start());
    replica.define(&[
        "CREATE STREAM s (n INT)",
        "CREATE MATERIALIZED VIEW total AS SELECT sum(n) FROM s",
        "INSERT INTO s VALUES (7)",
    ]);
    replica.assert("SELECT * FROM total", json!([[7]]));
}

#[test]
fn ballista_listens_only_on_loopback_unless_that_is_allowed() {
    let scheduler = Launch::new("cluster scheduler");
    let executor =
        Launch::new("cluster executor").flag("--store", "s3://none").flag("--ballista", "http://127.0.0.1:1");
    for launch in [scheduler, executor] {
        assert!(launch.flag("--listen", "0.0.0.0:0").refusal().contains("--allow-unauthenticated"));
    }
}
