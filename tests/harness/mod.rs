//! Drives the real binary from outside, through HTTP, the command line and its data folder.
//!
//! Nothing here uses Dovetail's own crates, so a fault in them cannot hide itself.

mod certificates;
mod client;
mod cluster;
mod feed;
mod files;
mod listener;
mod postgres;
mod proxy;
mod rows;
mod server;
mod services;
mod waiting;

pub use certificates::{Certificates, free_port};
pub use client::{Client, NDJSON, Reply};
pub use cluster::Cluster;
pub use feed::Feed;
pub use files::{arrow_stream, files_holding, gzip, ndjson, parquet_file, read_parquet};
pub use listener::Listener;
pub use postgres::Postgres;
pub use proxy::Proxy;
pub use rows::{assert_rows, at, difference, rows_of};
pub use server::{Launch, Running, Server, stderr, stdout};
pub use services::Deployment;
pub use waiting::{PATIENCE, eventually, repeating};
