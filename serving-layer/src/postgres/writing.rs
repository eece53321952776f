//! Statements that change something, as a part of the connection's [transaction](super::session).

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::Int64Type;
use datafusion::common::ScalarValue;
use datafusion_postgres::pgwire::messages::PgWireBackendMessage as Out;
use datafusion_postgres::pgwire::messages::response::{NoticeResponse, TransactionStatus};
use dovetail_shared_logic::Error;
use dovetail_shared_logic::meaning::Audience;
use dovetail_shared_logic::statement::{CopyOptions, Statement};
use futures::TryStreamExt;
use itertools::Itertools;

use super::copy;
use super::error::{Cause, Reply};
use super::query::Query;
use super::session::Session;
use super::wire::Wire;
use crate::access::Role;
use crate::host::counters::Transport;
use crate::service::Service;
use crate::statements::SqlRequest;
use crate::writes::staging::Staged;

pub(super) struct Writing<'a> {
    pub service: &'a Arc<Service>,
    pub wire: &'a mut Wire,
    pub session: &'a mut Session,
}

impl Writing<'_> {
    /// Returns the statement's tag. One that `is_alone` has no other in its message.
    pub(super) async fn change(
        mut self,
        query: &Query,
        params: Vec<ScalarValue>,
        is_alone: bool,
    ) -> Reply<String> {
        self.session.require_writable()?;
        let (sql, statement) =
            query.change().ok_or_else(|| Error::internal("the statement changes nothing"))?;
        let (service, caller) = (self.service.clone(), self.session.settings.caller.clone());
        let request = SqlRequest {
            params,
            zone: self.session.settings.zone(),
            ..SqlRequest::new(sql, Audience::Postgres)
        };
        let is_insert = matches!(statement, Statement::Insert { .. });
        if is_insert && !(is_alone && self.session.status() == TransactionStatus::Idle) {
            let staging = async move { service.statements.stage(request, caller).await };
            let rows = self
                .wire
                .wait(self.service.host.run_statement(
                    Transport::Postgres,
                    &self.session.settings.caller,
                    staging,
                )?)
                .await?;
            return Ok(format!("INSERT 0 {}", self.hold(rows)?));
        }
        if self.session.rows.mark() > 0 {
            return Err(Cause::Unsupported
                .with("this statement would take effect before the transaction's rows are stored: COMMIT those first"));
        }
        let changing = async move {
            let mut outcome = service.statements.execute(request, caller).await?;
            let rows: Vec<_> = (&mut outcome.rows).try_collect().await?;
            let count = rows
                .first()
                .and_then(|rows| rows.column(0).as_primitive_opt::<Int64Type>()?.iter().next()?);
            Ok((count.unwrap_or(0), outcome.notices))
        };
        // A cancel request could not stop it, and so must not seem to.
        let (count, notices) = self
            .service
            .host
            .run_statement(Transport::Postgres, &self.session.settings.caller, changing)?
            .await?;
        let tag = match statement {
            Statement::Insert { .. } => format!("INSERT 0 {count}"),
            Statement::Delete { .. } => format!("DELETE {count}"),
            Statement::Freeze { .. } => format!("SELECT {count}"),
            _ => tag(sql),
        };
        match statement {
            Statement::Refresh(_) => {}
            Statement::Freeze { .. } => self.session.note_lasting("CREATE TABLE"),
            _ => self.session.note_lasting(&tag),
        }
        for notice in notices {
            self.wire
                .send(Out::NoticeResponse(NoticeResponse::new(Cause::Notice.with(notice).fields("NOTICE"))))
                .await?;
        }
        Ok(tag)
    }

    /// `COPY … FROM STDIN`.
    pub(super) async fn copy(
        mut self,
        stream: &str,
        columns: &[String],
        options: &CopyOptions,
    ) -> Reply<String> {
        self.session.require_writable()?;
        self.session.settings.caller.role.require(&[Role::Write])?;
        let copies = &self.service.statements.copies;
        let to = copies.destination(stream, columns, None, self.session.settings.zone())?;
        let rows = copy::receive(self.wire, &self.service.host, &to.columns, options).await?;
        Ok(format!("COPY {}", self.hold(copies.stage(&to, rows).await?)?))
    }

    fn hold(&mut self, rows: Staged) -> Reply<usize> {
        let count = rows.rows();
        self.session.rows.add(rows, self.service.host.options.limits.request_bytes)?;
        Ok(count)
    }
}

/// Such as `CREATE MATERIALIZED VIEW`.
fn tag(definition: &str) -> String {
    let words = definition.split_whitespace().take(5).map(str::to_uppercase);
    let words = words.filter(|word| word != "OR" && word != "REPLACE").collect_vec();
    let length = if words.get(1).is_some_and(|word| word == "MATERIALIZED") { 3 } else { 2 };
    words.iter().take(length).join(" ")
}
