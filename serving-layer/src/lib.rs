//! The serving layer: ingest, SQL, the HTTP API and the Postgres wire.
//!
//! [`Service`] is everything a client can do, free of any transport: it appends events to the log,
//! answers queries from the newest snapshot, commits definitions and submits jobs. [`serve`] puts it
//! behind HTTP, and [`serve_postgres`] behind the Postgres wire. The layer computes no view and calls no
//! other layer; it learns of their work from snapshots and job records.
//!
//! Each folder imports only those below it:
//!
//! ```text
//! http  postgres           the transports
//! connectors  sources      what runs beside the leading speed layer
//! service  statements      the concerns put together, and SQL's one entry
//! sinks  monitoring
//! reads
//! writes
//! remote                   other servers
//! host  access             storage, options, limits and waiting; tokens and roles
//! ```

mod access;
mod connections;
mod connectors;
mod host;
mod http;
mod monitoring;
mod postgres;
mod reads;
mod remote;
mod service;
mod sinks;
mod sources;
mod statements;
mod tls;
mod writes;

pub use access::{Caller, Role, Tokens, sign_token};
pub use connectors::run_connectors;
pub use host::limits::Limits;
pub use host::position::ReplyPosition;
pub use host::resources::{Resources, resident_bytes};
pub use host::{Host, Options};
pub use http::{Server, bearer_token, check_no_parameters, check_origin, error_response, router, serve};
pub use postgres::serve_postgres;
pub use reads::queries::Outcome;
pub use service::Service;
pub use statements::{SqlRequest, Statements};
pub use tls::Certificate;
pub use writes::dashboards::{Dashboard, Dashboards};
pub use writes::definitions::{Altered, Definitions, SchemaRequest};
pub use writes::ingest::{Events, Ingest, Ingested, Wait};
pub use writes::jobs::{Jobs, RunRequest};
