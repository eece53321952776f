//! Live, exact SQL views over event streams, inside your own program.
//!
//! A [`Dovetail`] runs the same layers as `dovetail serve`, on the same data. A query returns what its SQL would
//! return over all events up to the position of its answer.
//!
//! ```
//! use dovetail::Dovetail;
//! use serde_json::json;
//!
//! # #[tokio::main]
//! # async fn main() -> dovetail::Result<()> {
//! # let temporary = tempfile::tempdir()?;
//! # let folder = temporary.path();
//! let dovetail = Dovetail::builder(folder).open().await?;
//! dovetail
//!     .apply(
//!         "CREATE STREAM sales (shop TEXT, units INT);
//!          CREATE MATERIALIZED VIEW totals AS SELECT shop, sum(units) AS units FROM sales GROUP BY shop;",
//!     )
//!     .await?;
//!
//! let sales = [json!({"shop": "Oslo", "units": 2}), json!({"shop": "Oslo", "units": 3})];
//! dovetail.ingest("sales").values(&sales).await?;
//!
//! let totals: Vec<(String, i64)> =
//!     dovetail.query("SELECT * FROM totals WHERE shop = $1").bind("Oslo").rows().await?;
//! assert_eq!(totals, [("Oslo".to_owned(), 5)]);
//! dovetail.shutdown().await
//! # }
//! ```
//!
//! Dovetail works on threads of its own, so any async executor can await its calls. It leaves the allocator, signals
//! and the log subscriber to your program, and logs through `tracing`.
//!
//! # Features
//!
//! All are on by default. Asking for a backend that was left out fails in [`Builder::open`].
//!
//! | Feature | Adds |
//! | --- | --- |
//! | `kafka` | [`Builder::kafka`] |
//! | `redis` | [`Builder::redis`] |
//! | `s3` | [`Builder::store`] |
//! | `ballista` | [`Builder::ballista`], and `s3` |
//! | `console` | The web console in [`Dovetail::router`] |
//! | `cli` | The `dovetail` binary, and all of the above |

#![warn(missing_docs)]

mod builder;
mod feed;
pub mod function;
mod handle;
mod ingest;
mod instance;
mod query;
mod router;
mod rows;
mod run;
#[doc(hidden)]
pub mod wiring;

pub use builder::Builder;
pub use dovetail_serving_layer::{Altered, Limits, ReplyPosition as Position, Tokens, sign_token};
pub use dovetail_shared_logic::{Error, ErrorKind, Result};
pub use dovetail_storage::{KafkaSettings, Roles, S3Settings};
pub use feed::{Feed, Follow, Update};
pub use handle::Dovetail;
pub use ingest::{Ingest, Receipt};
pub use query::{Answer, Query};
pub use run::{BatchRun, RunReport, Running, ViewReport};
pub use {arrow, axum, datafusion};
