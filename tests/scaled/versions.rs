//! A bucket with versioning.

use std::process::Command;

use serde_json::json;

use crate::harness::{Deployment, Proxy, eventually, stdout};

struct Bucket<'a> {
    deployment: &'a Deployment,
    name: &'a str,
}

impl<'a> Bucket<'a> {
    fn versioned(deployment: &'a Deployment) -> Self {
        let bucket = Self { deployment, name: deployment.variable("DOVETAIL_NAMESPACE") };
        bucket.call("PUT", "", "");
        let enabled = "<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>";
        bucket.call("PUT", "?versioning=", enabled);
        bucket
    }

    fn call(&self, method: &str, query: &str, body: &str) -> String {
        let variable = |name| self.deployment.variable(name);
        let mut curl = Command::new("curl");
        curl.args(["--silent", "--show-error", "--fail", "--noproxy", "*", "--request", method])
            .args(["--aws-sigv4", &format!("aws:amz:{}:s3", variable("AWS_REGION"))])
            .args([
                "--user",
                &format!("{}:{}", variable("AWS_ACCESS_KEY_ID"), variable("AWS_SECRET_ACCESS_KEY")),
            ])
            .args(["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD", "--data-binary", body])
            .arg(format!("{}/{}{query}", variable("AWS_ENDPOINT_URL"), self.name));
        stdout(curl.output().unwrap())
    }

    /// The number of current objects in `folder`, and that of its old versions and deletion markers.
    fn count(&self, folder: &str) -> (usize, usize) {
        let listing = self.call("GET", &format!("?prefix={}%2F{folder}%2F&versions=", self.name), "");
        let all = listing.matches("<IsLatest>").count();
        let versions = listing.split("<Version>").skip(1).filter_map(|rest| rest.split_once("</Version>"));
        let current = versions.filter(|(version, _)| version.contains("<IsLatest>true")).count();
        (current, all - current)
    }
}

#[test]
#[ignore = "needs MinIO"]
fn erased_events_leave_no_old_version_and_an_erasure_that_would_is_refused() {
    let deployment = Deployment::new().without("DOVETAIL_KAFKA").without("DOVETAIL_REDIS");
    let (bucket, proxy) =
        (Bucket::versioned(&deployment), Proxy::to(deployment.variable("AWS_ENDPOINT_URL")));
    let launch = deployment.launch("batch,speed,serving").env("AWS_ENDPOINT_URL", &proxy.url("http"));
    let mut server =
        launch.flag("--store", &format!("s3://{}", bucket.name)).flag("--cleanup-grace", "0s").start();
    server.define(&["CREATE STREAM e (who TEXT)", "CREATE MATERIALIZED VIEW people AS SELECT who FROM e"]);
    server.load("e", &[], r#"{"who": "Quaxley"} {"who": "kept"}"#);
    eventually("the upload is hidden, but kept", || bucket.count("uploads") == (0, 2));
    // More entries than one page of a listing holds.
    let notes = format!("/{}/uploads/note[1-510]", bucket.name);
    bucket.call("PUT", &notes, "");
    bucket.call("DELETE", &notes, "");

    proxy.lose_replies(|request| request.contains("?versions="));
    server.sql("DELETE FROM e").assert_refused(503, &["s3:listbucketversions"]);
    proxy.lose_replies(|_| false);
    server.assert("DELETE FROM e WHERE who = 'Quaxley'", json!([[1]]));
    eventually("only the current files are left", || {
        ["master", "views", "uploads"].map(|folder| bucket.count(folder)) == [(1, 0), (1, 0), (0, 0)]
            && ["jobs", "manifests"].map(|folder| bucket.count(folder).1) == [0, 0]
    });
    server.assert_in_every_layer("SELECT * FROM people", json!([["kept"]]));
}
