//! The Postgres wire: SQL for dashboards, drivers and dbt.
//!
//! A query on streams and views goes through [`crate::Statements::execute`], as over HTTP. A query on `pg_catalog`
//! or `information_schema` is answered by [`catalog`], and `SET` or `BEGIN` by the connection's [`session`].
//!
//! pgwire frames the messages and negotiates TLS. The conversation is ours, because pgwire's own collects
//! a portal's whole result before it sends a row, and cannot cancel a query whose rows have begun.

mod catalog;
mod command;
mod connection;
mod copy;
mod error;
mod numeric;
mod parameters;
mod portal;
mod query;
mod rows;
mod session;
mod settings;
mod startup;
mod wire;
mod writing;

use std::sync::Arc;

use dovetail_shared_logic::Result;
use tokio::net::TcpListener;

use self::startup::Door;
use crate::connections;
use crate::service::Service;
use crate::tls::Certificate;

/// Serves Postgres clients until the service stops. With `tls`, plain connections are refused.
pub async fn serve_postgres(
    listener: TcpListener,
    tls: Option<Arc<Certificate>>,
    service: Arc<Service>,
) -> Result<()> {
    let door = Arc::new(Door::new(service.clone(), tls.map(|tls| tls.acceptor(b"postgresql")).transpose()?));
    let serve = |socket, refusal| door.clone().serve(socket, refusal);
    connections::accept(listener, &service.host.stop, &service.host.allowances.postgres_connections, serve)
        .await;
    Ok(())
}
