//! The serving layer: ingest, SQL, the HTTP API and the Postgres wire.
//!
//! [`Service`] is everything a client can do, free of any transport: it appends events to the log,
//! answers queries from the newest snapshot, commits definitions and submits jobs. [`serve`] puts it
//! behind HTTP, and [`serve_postgres`] behind the Postgres wire. The layer computes no view and calls no
//! other layer; it learns of their work from snapshots and job records.

mod access;
mod changelog;
mod connections;
mod dashboards;
mod define;
mod describe;
mod feed;
mod filter;
mod http;
mod ingest;
mod jobs;
mod limits;
mod loads;
mod metrics;
mod position;
mod postgres;
mod problems;
mod resources;
mod results;
mod service;
mod sql;
mod status;
mod verify;

pub use access::{Role, Tokens};
pub use changelog::publish_changelogs;
pub use dashboards::Dashboard;
pub use define::{Altered, SchemaRequest};
pub use dovetail_shared_logic::decode::Compression;
pub use http::{bearer_token, check_no_parameters, check_origin, serve};
pub use ingest::{Events, Ingested, Wait};
pub use jobs::RunRequest;
pub use limits::Limits;
pub use position::ReplyPosition;
pub use postgres::{PostgresTls, serve_postgres};
pub use resources::Resources;
pub use service::{Options, Service};
pub use sql::{Outcome, SqlRequest};
