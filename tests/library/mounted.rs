//! The HTTP API in a host's own router, and the example service.

#[path = "../../examples/leaderboard/service.rs"]
mod leaderboard;

use dovetail::axum::{self, Router};
use dovetail::{ErrorKind, Tokens};
use serde_json::json;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;
use tokio::sync::oneshot;

use super::{assert_fails, builder, patiently, shop};
use crate::harness::{Client, Feed};

fn listen(runtime: &Runtime) -> (TcpListener, String) {
    let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    (listener, url)
}

#[test]
fn the_api_is_the_same_wherever_it_is_mounted() {
    let (runtime, folder) = (Runtime::new().unwrap(), tempfile::tempdir().unwrap());
    let dovetail = runtime
        .block_on(shop(builder(&folder).tokens(Tokens { allow_anonymous: true, ..Tokens::default() })));
    let routes = || dovetail.router().unwrap();
    let app = Router::new().nest("/a", routes()).nest_service("/teams/{team}/data", routes()).merge(routes());
    let (listener, url) = listen(&runtime);
    runtime.spawn(axum::serve(listener, app).into_future());

    for (prefix, total) in ["", "/a", "/teams/7/data"].into_iter().zip(1..) {
        let client = Client::new(format!("{url}{prefix}"));
        let mut feed = Feed::open(&client, "totals");
        feed.advance();
        client.send("sales", json!([{"shop": "Oslo", "units": 1}]));
        assert_eq!(feed.advance().1["added"], json!([["Oslo", total]]));
        assert_eq!(client.get("/v1/views/totals?shop=Oslo&limit=1").ok()["rows"], json!([["Oslo", total]]));
        client.get("/v1/status?stray=1").assert_refused(400, &["stray"]);
        client.get("/v1/nothing").assert_refused(404, &["no route"]);
    }
    runtime.block_on(dovetail.shutdown()).unwrap();
    Client::new(url).sql("SELECT 1").assert_refused(503, &["shut down"]);
}

#[tokio::test]
async fn there_is_no_router_until_the_program_says_who_may_use_it() {
    let folder = tempfile::tempdir().unwrap();
    let dovetail = builder(&folder).open().await.unwrap();
    assert_fails(dovetail.router(), ErrorKind::Invalid, &["tokens", "allow_anonymous"]);
}

#[test]
fn the_example_service_ranks_players_and_keeps_them_over_a_restart() {
    let (runtime, folder) = (Runtime::new().unwrap(), tempfile::tempdir().unwrap());
    let session = |visit: &dyn Fn(Client, Client)| {
        let ((listener, url), (stop, stopped)) = (listen(&runtime), oneshot::channel::<()>());
        let path = folder.path().to_owned();
        let serving = runtime.spawn(async move {
            leaderboard::serve(&path, "secret".into(), listener, async { _ = stopped.await }).await
        });
        let api = Client::new(format!("{url}/dovetail"));
        let _open_feed = Feed::open(&api.with_token("secret"), "standings");
        visit(Client::new(url), api);
        drop(stop);
        runtime.block_on(patiently(serving)).unwrap().unwrap();
    };
    session(&|site, api| {
        for (player, points) in [("Ada", 70), ("Bo", 60), ("Cy", 5), ("Ada", 40)] {
            let score = json!({"player": player, "points": points}).to_string();
            let reply =
                site.call("POST", "/scores", &[("Content-Type", "application/json")], score.as_bytes());
            assert_eq!(reply.status, 204, "{}", reply.text());
        }
        api.sql("SELECT 1").assert_refused(401, &["token"]);
        api.with_token("secret").assert("SELECT count(*) FROM scores", json!([[4]]));
        assert!(api.get("").text().contains("console/main.js"));
        assert_eq!(api.get("/console/main.js").status, 200);
    });
    session(&|site, _| {
        assert_eq!(
            site.get("/top/2").ok(),
            json!([{"player": "Ada", "points": 110, "league": "gold"}, {"player": "Bo", "points": 60, "league": "silver"}])
        );
    });
}
