//! The leaderboard's schema and routes.

use std::path::Path;

use dovetail::axum::extract::{self, State};
use dovetail::axum::http::StatusCode;
use dovetail::axum::routing::{get, post};
use dovetail::axum::{self, Json, Router};
use dovetail::{Dovetail, ErrorKind, Tokens, function};
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;

const SCHEMA: &str = "
    CREATE STREAM scores (player TEXT NOT NULL, points INT NOT NULL);
    CREATE MATERIALIZED VIEW standings AS
    SELECT player, sum(points) AS points, league(sum(points)) AS league FROM scores GROUP BY player;";

#[derive(Deserialize, Serialize)]
struct Score {
    player: String,
    points: i32,
}

#[derive(Deserialize, Serialize)]
struct Standing {
    player: String,
    points: i64,
    league: String,
}

type Refusal = (StatusCode, String);

/// Serves until `stop` ends.
pub async fn serve(
    folder: &Path,
    admin_token: String,
    listener: TcpListener,
    stop: impl Future<Output = ()> + Send + 'static,
) -> dovetail::Result<()> {
    let dovetail = Dovetail::builder(folder)
        .scalar_function(function::from_fn("league", league), "1")
        .tokens(Tokens { admin: Some(admin_token), ..Tokens::default() })
        .open()
        .await?;
    dovetail.apply(SCHEMA).await?;

    let app = Router::new()
        .route("/scores", post(add_score))
        .route("/top/{count}", get(top))
        .nest_service("/dovetail", dovetail.router()?)
        .with_state(dovetail.clone());
    // Dovetail stops first: that ends its change feeds, for which the server would wait for ever.
    let stopping = dovetail.clone();
    let stopped = async move {
        tokio::select! {
            () = stop => drop(stopping.shutdown().await),
            _ = stopping.stopped() => {}
        }
    };
    axum::serve(listener, app).with_graceful_shutdown(stopped).await?;
    dovetail.stopped().await
}

fn league(points: i64) -> String {
    match points {
        ..50 => "bronze".into(),
        50..100 => "silver".into(),
        100.. => "gold".into(),
    }
}

async fn add_score(
    State(dovetail): State<Dovetail>,
    Json(score): Json<Score>,
) -> Result<StatusCode, Refusal> {
    dovetail.ingest("scores").values(&[score]).await.map_err(refusal)?;
    Ok(StatusCode::NO_CONTENT)
}

async fn top(
    State(dovetail): State<Dovetail>,
    extract::Path(count): extract::Path<u16>,
) -> Result<Json<Vec<Standing>>, Refusal> {
    let query = dovetail.query("SELECT * FROM standings ORDER BY points DESC, player LIMIT $1");
    query.bind(i64::from(count)).rows().await.map(Json).map_err(refusal)
}

fn refusal(error: dovetail::Error) -> Refusal {
    let status = match error.kind {
        ErrorKind::Invalid | ErrorKind::TooLarge => StatusCode::BAD_REQUEST,
        ErrorKind::Busy | ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    };
    (status, error.message)
}
