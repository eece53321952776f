//! A game's leaderboard: a web service that keeps its numbers in an embedded Dovetail.
//!
//! ```sh
//! DOVETAIL_ADMIN_TOKEN=secret cargo run --example leaderboard
//! curl localhost:8080/scores --json '{"player": "Ada", "points": 70}'
//! curl localhost:8080/top/3
//! ```
//!
//! Dovetail's own API and console are at <http://localhost:8080/dovetail/>.

mod service;

use std::error::Error;
use std::path::Path;

use tokio::net::TcpListener;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let token = std::env::var("DOVETAIL_ADMIN_TOKEN").map_err(|_| "set DOVETAIL_ADMIN_TOKEN to a secret")?;
    let listener = TcpListener::bind("127.0.0.1:8080").await?;
    println!("listening on http://{}", listener.local_addr()?);
    let interrupted = async { drop(tokio::signal::ctrl_c().await) };
    Ok(service::serve(Path::new("leaderboard-data"), token, listener, interrupted).await?)
}
