//! The conversation with an admitted client: the simple protocol, and the extended one with its prepared
//! statements and portals.
//!
//! A prepared statement keeps no plan and no snapshot. Each portal starts its query anew, when it is
//! first described or executed.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use datafusion::common::ScalarValue;
use datafusion_postgres::pgwire::api::Type;
use datafusion_postgres::pgwire::messages::data::{NoData, ParameterDescription, RowDescription};
use datafusion_postgres::pgwire::messages::extendedquery::{
    Bind, BindComplete, CloseComplete, Parse, ParseComplete, PortalSuspended, TARGET_TYPE_BYTE_STATEMENT,
};
use datafusion_postgres::pgwire::messages::response::{
    CommandComplete, EmptyQueryResponse, ErrorResponse, ReadyForQuery, TransactionStatus,
};
use datafusion_postgres::pgwire::messages::startup::ParameterStatus;
use datafusion_postgres::pgwire::messages::{PgWireBackendMessage as Out, PgWireFrontendMessage as In};
use dovetail_shared_logic::statement::{self, CopyFormat, Cursor};
use dovetail_shared_logic::{Error, Result};

use super::command::{Command, Fetch};
use super::error::{Cause, Failure, Reply};
use super::portal::{Portal, Prepared, Statement, make_room};
use super::query::{Query, Running};
use super::rows::{Columns, Formats};
use super::session::Session;
use super::settings::Settings;
use super::wire::Wire;
use super::writing::Writing;
use super::{copy, parameters};
use crate::access::{Signed, policy_changed};
use crate::service::Service;

/// Each statement has the policies of its own time. This bounds how long a cursor outlives them.
const POLICY_CHECK: Duration = Duration::from_millis(250);

pub(super) struct Connection {
    service: Arc<Service>,
    wire: Wire,
    session: Session,
    /// The settings as the client knows them.
    reported: HashMap<&'static str, String>,
    statements: HashMap<String, Arc<Prepared>>,
    portals: HashMap<String, Portal>,
}

impl Connection {
    pub(super) fn new(service: Arc<Service>, wire: Wire, settings: Settings) -> Self {
        let (reported, statements, portals) = Default::default();
        Self { service, wire, session: Session::new(settings), reported, statements, portals }
    }

    pub(super) async fn serve(mut self) {
        let stop = self.service.host.stop.clone();
        let dismissal = dismissal(self.service.clone(), self.session.settings.caller.signed.clone());
        let conversation = async {
            tokio::select! {
                biased;
                Err(reason) = dismissal => Err(reason.into()),
                ended = self.converse() => ended,
            }
        };
        let ended = stop.run_until_cancelled(conversation).await;
        if let Err(failure) = ended.unwrap_or_else(|| Err(Cause::Stopping.with("the server is stopping"))) {
            self.wire.close(&failure).await;
        }
    }

    async fn converse(&mut self) -> Reply {
        self.ready().await?;
        // After an error in the extended protocol, everything up to the next Sync is skipped.
        let mut skipping = false;
        loop {
            let message = self.wire.receive().await?;
            self.wire.limit_time(self.session.settings.statement_timeout());
            match message {
                In::Terminate(_) => return Ok(()),
                In::Sync(_) => {
                    skipping = false;
                    self.ready().await?;
                }
                // A `COPY` that has failed leaves the rest of its data behind.
                In::CopyData(_) | In::CopyDone(_) | In::CopyFail(_) => {}
                _ if skipping => {}
                In::Query(query) => {
                    if let Err(failure) = self.simple(&query.query).await {
                        self.report(failure).await?;
                    }
                    self.ready().await?;
                }
                message => {
                    if let Err(failure) = self.extended(message).await {
                        skipping = true;
                        self.report(failure).await?;
                    }
                }
            }
        }
    }

    async fn report(&mut self, failure: Failure) -> Reply {
        if failure.cause == Cause::Lost {
            return Err(failure);
        }
        self.session.fail();
        self.wire.send(Out::ErrorResponse(ErrorResponse::new(failure.fields("ERROR")))).await?;
        self.wire.flush().await
    }

    async fn ready(&mut self) -> Reply {
        if self.session.status() == TransactionStatus::Idle
            && let Err(failure) = self.end_transaction(true).await
        {
            self.report(failure).await?;
        }
        for (name, value) in self.session.settings.reported() {
            if self.reported.get(name).is_none_or(|known| known != value) {
                self.reported.insert(name, value.into());
                self.wire.send(Out::ParameterStatus(ParameterStatus::new(name.into(), value.into()))).await?;
            }
        }
        self.wire.send(Out::ReadyForQuery(ReadyForQuery::new(self.session.status()))).await?;
        self.wire.flush().await
    }

    async fn simple(&mut self, script: &str) -> Reply {
        self.service.host.options.limits.sql.admit(script)?;
        let statements = statement::split(script)?;
        if statements.is_empty() {
            return self.execute(&mut Portal::default(), 0, true).await;
        }
        let is_alone = statements.len() == 1;
        for text in statements {
            self.wire.limit_time(self.session.settings.statement_timeout());
            let mut portal = Portal::of(self.read(text).await?);
            if let Some(description) = self.describe_portal(&mut portal).await? {
                self.wire.send(description).await?;
            }
            self.execute(&mut portal, 0, is_alone).await?;
        }
        Ok(())
    }

    async fn extended(&mut self, message: In) -> Reply {
        let reply = match message {
            In::Parse(parse) => self.prepare(parse).await?,
            In::Bind(bind) => self.bind(bind)?,
            In::Describe(target) if target.target_type == TARGET_TYPE_BYTE_STATEMENT => {
                self.describe_statement(&target.name.unwrap_or_default()).await?
            }
            // A portal is out of the map while it works, so that an error drops it and its query.
            In::Describe(target) => {
                let (name, mut portal) = self.take_portal(target.name)?;
                let description = self.describe_portal(&mut portal).await?;
                self.portals.insert(name, portal);
                description.unwrap_or(Out::NoData(NoData::new()))
            }
            In::Execute(execute) => {
                let (name, mut portal) = self.take_portal(execute.name)?;
                self.execute(&mut portal, usize::try_from(execute.max_rows).unwrap_or(0), false).await?;
                self.portals.insert(name, portal);
                return Ok(());
            }
            In::Close(target) => {
                let name = target.name.unwrap_or_default();
                if target.target_type == TARGET_TYPE_BYTE_STATEMENT {
                    self.statements.remove(&name);
                } else {
                    self.portals.remove(&name);
                }
                Out::CloseComplete(CloseComplete::new())
            }
            In::Flush(_) => return self.wire.flush().await,
            _ => return Err(Cause::Lost.with("the client sent a message that has no place here")),
        };
        self.wire.send(reply).await
    }

    async fn read(&mut self, text: String) -> Reply<Statement> {
        self.wire.wait(Statement::read(&self.service, text)).await
    }

    async fn prepare(&mut self, parse: Parse) -> Reply<Out> {
        let name = parse.name.unwrap_or_default();
        make_room(&mut self.statements, &name, "prepared statement")?;
        self.service.host.options.limits.sql.admit(&parse.query)?;
        let mut texts = statement::split(&parse.query)?.into_iter();
        let statement = match (texts.next(), texts.next()) {
            (None, _) => Statement::Empty,
            (Some(text), None) => self.read(text).await?,
            _ => return Err(Error::invalid("a prepared statement is one statement; send each alone").into()),
        };
        let declared = parse.type_oids.into_iter().map(parameters::declared).collect::<Reply<Vec<_>>>()?;
        let parameters = match statement.query() {
            Some(query) => {
                self.wire.wait(query.parameter_types(&self.service, &self.session.settings, declared)).await?
            }
            None => declared.into_iter().map(|declared| declared.unwrap_or(Type::TEXT)).collect(),
        };
        self.statements.insert(name, Prepared::new(statement, parameters));
        Ok(Out::ParseComplete(ParseComplete::new()))
    }

    fn bind(&mut self, bind: Bind) -> Reply<Out> {
        let name = bind.portal_name.unwrap_or_default();
        make_room(&mut self.portals, &name, "portal")?;
        let prepared = self.statement(&bind.statement_name.unwrap_or_default())?;
        let formats = Formats(bind.parameter_format_codes);
        let values = parameters::decode_all(
            &prepared.parameters,
            &formats,
            &bind.parameters,
            self.session.settings.zone(),
        )?;
        let formats = Formats(bind.result_column_format_codes);
        self.portals.insert(name, Portal { prepared, values, formats, ..Portal::default() });
        Ok(Out::BindComplete(BindComplete::new()))
    }

    async fn describe_statement(&mut self, name: &str) -> Reply<Out> {
        let prepared = self.statement(name)?;
        let mut description = Out::NoData(NoData::new());
        if let Statement::Query(query) = &prepared.statement {
            let values = prepared.parameters.iter().map(parameters::null).collect::<Reply<_>>()?;
            let schema = self.wire.wait(query.schema(&self.service, &self.session.settings, values)).await?;
            let columns = Columns::new(&schema, &Formats::default())?;
            prepared.require_same(&columns)?;
            description = Out::RowDescription(columns.description());
        } else if let Statement::Fetch(fetch) = &prepared.statement {
            description =
                self.describe_fetch(fetch, &Formats::default())?.map_or(description, Out::RowDescription);
        }
        let types = prepared.parameters.iter().map(Type::oid).collect();
        self.wire.send(Out::ParameterDescription(ParameterDescription::new(types))).await?;
        Ok(description)
    }

    /// `None` for a statement without rows.
    async fn describe_portal(&mut self, portal: &mut Portal) -> Reply<Option<Out>> {
        let prepared = portal.prepared.clone();
        Ok(match &prepared.statement {
            Statement::Query(query) => Some(self.start(query, portal).await?.columns.description()),
            Statement::Fetch(fetch) => self.describe_fetch(fetch, &portal.formats)?,
            _ => None,
        }
        .map(Out::RowDescription))
    }

    /// The rows of a cursor have the formats that the `FETCH` asks for, if it asks.
    fn describe_fetch(&mut self, fetch: &Fetch, formats: &Formats) -> Reply<Option<RowDescription>> {
        let cursor = self.portals.get_mut(&fetch.cursor).filter(|cursor| cursor.running.is_some());
        let Some(Portal { running: Some(running), formats: own, .. }) = cursor else {
            return Err(unknown_portal(&fetch.cursor));
        };
        running.reformat(if formats.0.is_empty() { own } else { formats })?;
        Ok((!fetch.skips).then(|| running.columns.description()))
    }

    /// Starts the portal's query, unless it runs already.
    async fn start<'a>(&mut self, query: &Arc<Query>, portal: &'a mut Portal) -> Reply<&'a mut Running> {
        self.session.require_sound()?;
        let running = match portal.running.take() {
            Some(running) => running,
            None => {
                let (values, formats) = (std::mem::take(&mut portal.values), portal.formats.clone());
                let starting = query.start(&self.service, &self.session.settings, values, formats);
                let running = self.wire.wait(starting).await?;
                portal.prepared.require_same(&running.columns)?;
                running
            }
        };
        Ok(portal.running.insert(running))
    }

    /// Sends at most `limit` rows, or all if it is 0. A statement that `is_alone` is its own transaction.
    async fn execute(&mut self, portal: &mut Portal, limit: usize, is_alone: bool) -> Reply {
        let prepared = portal.prepared.clone();
        let tag = match &prepared.statement {
            Statement::Empty => {
                return self.wire.send(Out::EmptyQueryResponse(EmptyQueryResponse::new())).await;
            }
            Statement::Command(command) => self.obey(command).await?.into(),
            Statement::Query(query) => {
                let (running, limit) =
                    (self.start(query, portal).await?, if limit == 0 { usize::MAX } else { limit });
                match self.send_rows(running, limit, false).await? {
                    sent if sent < limit => format!("SELECT {sent}"),
                    _ => return self.wire.send(Out::PortalSuspended(PortalSuspended::new())).await,
                }
            }
            Statement::Write(change) => {
                self.writing().change(change, portal.values.clone(), is_alone).await?
            }
            Statement::CopyIn { stream, columns, options } => {
                self.writing().copy(stream, columns, options).await?
            }
            Statement::CopyOut(query, options) => {
                portal.formats = Formats(vec![(options.format == CopyFormat::Binary).into()]);
                let running = self.start(query, portal).await?;
                format!("COPY {}", copy::send(&mut self.wire, running, options).await?)
            }
            Statement::Declare(cursor, query) => {
                self.declare(cursor, query, portal.values.clone()).await?.into()
            }
            Statement::Fetch(fetch) => {
                self.session.require_sound()?;
                self.describe_fetch(fetch, &portal.formats)?;
                let (name, mut cursor) = self.take_portal(Some(fetch.cursor.clone()))?;
                let running = cursor.running.as_mut().ok_or_else(|| unknown_portal(&name))?;
                let sent = self.send_rows(running, fetch.rows, fetch.skips).await?;
                self.portals.insert(name, cursor);
                format!("{} {sent}", if fetch.skips { "MOVE" } else { "FETCH" })
            }
        };
        if is_alone && self.session.status() == TransactionStatus::Idle {
            self.end_transaction(true).await?;
        }
        self.wire.send(Out::CommandComplete(CommandComplete::new(tag))).await
    }

    /// Returns how many rows it took.
    async fn send_rows(&mut self, running: &mut Running, limit: usize, skips: bool) -> Reply<usize> {
        for sent in 0..limit {
            match running.next(&mut self.wire).await? {
                Some(_) if skips => {}
                Some(row) => self.wire.send(Out::DataRow(row)).await?,
                None => return Ok(sent),
            }
        }
        Ok(limit)
    }

    async fn declare(
        &mut self,
        cursor: &Cursor,
        query: &Arc<Query>,
        values: Vec<ScalarValue>,
    ) -> Reply<&'static str> {
        if !cursor.is_held && self.session.status() == TransactionStatus::Idle {
            return Err(Cause::NoTransaction
                .with("a cursor needs a transaction; send BEGIN, or declare it WITH HOLD"));
        }
        make_room(&mut self.portals, &cursor.name, "cursor")?;
        let mut declared = Portal {
            values,
            formats: Formats(vec![cursor.is_binary.into()]),
            is_held: cursor.is_held,
            ..Portal::of(Statement::Query(query.clone()))
        };
        self.start(query, &mut declared).await?;
        self.portals.insert(cursor.name.clone(), declared);
        Ok("DECLARE CURSOR")
    }

    fn writing(&mut self) -> Writing<'_> {
        Writing { service: &self.service, wire: &mut self.wire, session: &mut self.session }
    }

    /// Returns the command's tag.
    async fn obey(&mut self, command: &Command) -> Reply<&'static str> {
        if !matches!(command, Command::Commit | Command::Rollback | Command::RollbackTo(_)) {
            self.session.require_sound()?;
        }
        let session = &mut self.session;
        match command {
            Command::Set { name, value, local } => {
                session.settings.set(name, value.as_deref(), *local).map(|()| "SET")
            }
            Command::Reset(name) => session.settings.set(name, None, false).map(|()| "RESET"),
            Command::ResetAll => {
                session.settings.reset_all();
                Ok("RESET")
            }
            Command::SetModes(modes, is_default) => session.set_modes(modes, *is_default).map(|()| "SET"),
            Command::Begin(modes) => {
                session.set_modes(modes, false)?;
                session.begin();
                Ok("BEGIN")
            }
            Command::Commit => self.end_transaction(true).await,
            Command::Rollback => self.end_transaction(false).await,
            Command::Savepoint(name) => session.save(name).map(|()| "SAVEPOINT"),
            Command::Release(name) => session.release(name).map(|()| "RELEASE"),
            Command::RollbackTo(name) => session.roll_back_to(name).map(|()| "ROLLBACK"),
            Command::Deallocate(name) => {
                self.statements.remove(name).map(|_| "DEALLOCATE").ok_or_else(|| unknown_statement(name))
            }
            Command::DeallocateAll => {
                self.statements.clear();
                Ok("DEALLOCATE ALL")
            }
            Command::DiscardAll => {
                session.settings.reset_all();
                self.statements.clear();
                self.portals.clear();
                Ok("DISCARD ALL")
            }
            Command::Close(name) => self.take_portal(Some(name.clone())).map(|_| "CLOSE CURSOR"),
            Command::CloseAll => {
                self.portals.clear();
                Ok("CLOSE CURSOR ALL")
            }
            Command::Nothing(tag) => Ok(tag),
        }
    }

    /// No cancel request reaches a commit, since it could not stop the rows from being stored.
    async fn end_transaction(&mut self, commit: bool) -> Reply<&'static str> {
        self.portals.retain(|_, portal| portal.is_held);
        match self.session.end(commit)? {
            Some(rows) if rows.mark() > 0 => Ok(self.service.ingest.commit(rows).await.map(|_| "COMMIT")?),
            Some(_) => Ok("COMMIT"),
            None => Ok("ROLLBACK"),
        }
    }

    fn statement(&self, name: &str) -> Reply<Arc<Prepared>> {
        self.statements.get(name).cloned().ok_or_else(|| unknown_statement(name))
    }

    fn take_portal(&mut self, name: Option<String>) -> Reply<(String, Portal)> {
        let name = name.unwrap_or_default();
        let found = self.portals.remove_entry(&name);
        found.ok_or_else(|| unknown_portal(&name))
    }
}

/// Fails once a tenant's token has expired, or a policy on something that it could read has changed.
async fn dismissal(service: Arc<Service>, signed: Option<Signed>) -> Result<()> {
    let Some(signed) = signed else { return Ok(()) };
    let mut known = service.host.catalog()?;
    loop {
        if let Ok(expired) = tokio::time::timeout(POLICY_CHECK, signed.expiry()).await {
            return Err(expired);
        }
        let now = service.host.catalog()?;
        if !Arc::ptr_eq(&now, &known) && known.policies().any(|(on, _)| !now.has_same_policies(&known, on)) {
            return Err(policy_changed());
        }
        known = now;
    }
}

fn unknown_statement(name: &str) -> Failure {
    Cause::UnknownStatement.with(format!("there is no prepared statement {name:?}"))
}

fn unknown_portal(name: &str) -> Failure {
    Cause::UnknownPortal.with(format!("there is no cursor or portal {name:?}"))
}
