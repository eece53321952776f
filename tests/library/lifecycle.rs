//! Opening and shutting down.

use std::time::Duration;

use dovetail::{ErrorKind, KafkaSettings, Limits, Roles, S3Settings, Tokens};
use futures::StreamExt;
use futures::executor::block_on;

use super::{Sale, assert_fails, builder, pairs, patiently, sell, shop};
use crate::harness::{Deployment, Launch, eventually};

#[tokio::test]
async fn a_shutdown_frees_the_folder_whatever_is_still_held() {
    let folder = tempfile::tempdir().unwrap();
    let dovetail = shop(builder(&folder).tokens(Tokens { allow_anonymous: true, ..Tokens::default() })).await;
    sell(&dovetail, &[("Oslo", 1)]).await;
    assert_fails(builder(&folder).open().await, ErrorKind::Conflict, &["is using the data folder"]);
    let (_router, feed) =
        (dovetail.router().unwrap(), dovetail.follow("totals").rows::<(String, i64)>().await);

    dovetail.clone().shutdown().await.unwrap();
    let reopened = builder(&folder).open().await.unwrap();
    assert_eq!(pairs(&reopened, "totals").await, "Oslo=1");
    assert_fails(dovetail.query("SELECT 1").batches().await, ErrorKind::Unavailable, &["shut down"]);
    assert!(patiently(feed.unwrap().count()).await <= 1);
}

#[test]
fn it_needs_no_tokio_runtime_and_dropping_it_leaves_data_that_the_server_opens() {
    let folder = tempfile::tempdir().unwrap();
    block_on(async { sell(&shop(builder(&folder)).await, &[("Oslo", 1)]).await });
    eventually("the folder is free", || {
        block_on(async { builder(&folder).open().await?.shutdown().await }).is_ok()
    });
    let server = Launch::serve().flag("--data", folder.path().to_str().unwrap()).start();
    server.assert("SELECT * FROM totals", serde_json::json!([["Oslo", 1]]));
}

#[tokio::test]
async fn senseless_settings_are_refused_by_name() {
    let folder = tempfile::tempdir().unwrap();
    let new = || builder(&folder);
    for (builder, word) in [
        (new().memory_limit(512), "memory limit"),
        (new().query_timeout(Duration::ZERO), "query timeout"),
        (new().namespace("a/b"), "namespace"),
        (new().batch_schedule("0 2 * * *", "Mars/Olympus"), "Mars/Olympus"),
        (new().limits(Limits { request_bytes: usize::MAX, ..Limits::default() }), "request_bytes"),
        (new().tokens(Tokens { admin: Some(String::new()), ..Tokens::default() }), "token"),
        (new().roles(Roles { batch: false, ..Roles::ALL }), "--kafka"),
        (new().ballista("http://127.0.0.1:1"), "--store"),
    ] {
        assert_fails(builder.open().await, ErrorKind::Invalid, &[word]);
    }
}

#[tokio::test]
#[ignore = "needs Kafka, Redis and MinIO"]
async fn instances_with_different_roles_share_the_backends() {
    let deployment = Deployment::new();
    let shared = |folder, roles| {
        let url = deployment.variable("DOVETAIL_STORE").into();
        builder(folder)
            .roles(roles)
            .namespace(deployment.variable("DOVETAIL_NAMESPACE"))
            .store(S3Settings { url, instance_credentials: false, cache_bytes: 1 << 30 })
            .kafka(KafkaSettings {
                brokers: deployment.variable("DOVETAIL_KAFKA").into(),
                options: Vec::new(),
            })
            .redis(deployment.variable("DOVETAIL_REDIS"))
    };
    let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let worker = shared(&folders[0], Roles { serving: false, ..Roles::ALL }).open().await.unwrap();
    assert_fails(worker.query("SELECT 1").batches().await, ErrorKind::Invalid, &["serving role"]);
    let replica = || shared(&folders[1], Roles { batch: false, speed: false, serving: true });
    let first = patiently(shop(replica())).await;
    let receipt = first.ingest("sales").values(&[Sale { shop: "Oslo", units: 3 }]).await.unwrap();
    patiently(first.batch_run().start().await.unwrap().wait()).await.unwrap();
    first.shutdown().await.unwrap();

    let second = patiently(replica().open()).await.unwrap();
    let query = second.query("SELECT units FROM totals").after(receipt.position);
    assert_eq!(query.rows::<(i64,)>().await.unwrap(), [(3,)]);
    second.shutdown().await.unwrap();
    worker.shutdown().await.unwrap();
}
