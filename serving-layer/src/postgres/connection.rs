//! The conversation with an admitted client: the simple protocol, and the extended one with its prepared
//! statements and portals.
//!
//! A prepared statement keeps no plan and no snapshot. Each portal starts its query anew, when it is
//! first described or executed.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use datafusion::common::ScalarValue;
use datafusion_postgres::pgwire::api::Type;
use datafusion_postgres::pgwire::messages::data::{NoData, ParameterDescription};
use datafusion_postgres::pgwire::messages::extendedquery::{
    Bind, BindComplete, CloseComplete, Parse, ParseComplete, PortalSuspended, TARGET_TYPE_BYTE_STATEMENT,
};
use datafusion_postgres::pgwire::messages::response::{
    CommandComplete, EmptyQueryResponse, ErrorResponse, ReadyForQuery, TransactionStatus,
};
use datafusion_postgres::pgwire::messages::startup::ParameterStatus;
use datafusion_postgres::pgwire::messages::{PgWireBackendMessage as Out, PgWireFrontendMessage as In};
use dovetail_shared_logic::{Error, ErrorKind, statement};
use futures::TryStreamExt;

use super::command::{self, Command, Parsed};
use super::error::{Cause, Failure, Reply};
use super::parameters;
use super::query::{Query, Running};
use super::rows::{Columns, Formats};
use super::session::Session;
use super::settings::Settings;
use super::wire::Wire;
use crate::service::Service;

/// The most prepared statements of one connection, and the most portals.
const MAX_NAMED: usize = 4096;

pub(super) struct Connection {
    service: Arc<Service>,
    wire: Wire,
    session: Session,
    /// The settings as the client knows them.
    reported: HashMap<&'static str, String>,
    statements: HashMap<String, Arc<Prepared>>,
    portals: HashMap<String, Portal>,
}

#[derive(Default)]
enum Statement {
    #[default]
    Empty,
    Command(Command),
    Query(Arc<Query>),
}

#[derive(Default)]
struct Prepared {
    statement: Statement,
    parameters: Vec<Type>,
    /// The types of the columns, as first described. Clients remember them.
    columns: OnceLock<Vec<Type>>,
}

#[derive(Default)]
struct Portal {
    prepared: Arc<Prepared>,
    values: Vec<ScalarValue>,
    formats: Formats,
    running: Option<Running>,
}

impl Connection {
    pub(super) fn new(service: Arc<Service>, wire: Wire, settings: Settings) -> Self {
        let (reported, statements, portals) = Default::default();
        Self { service, wire, session: Session::new(settings), reported, statements, portals }
    }

    pub(super) async fn serve(mut self) {
        let stop = self.service.host.stop.clone();
        let ended = stop.run_until_cancelled(self.converse()).await;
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
        if self.session.status() == TransactionStatus::Idle {
            self.end_transaction(true);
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
            return self.execute(&mut Portal::default(), 0).await;
        }
        for text in statements {
            self.wire.limit_time(self.session.settings.statement_timeout());
            let prepared = Prepared { statement: self.read(text).await?, ..Prepared::default() };
            let mut portal = Portal { prepared: Arc::new(prepared), ..Portal::default() };
            if let Some(description) = self.describe_portal(&mut portal).await? {
                self.wire.send(description).await?;
            }
            self.execute(&mut portal, 0).await?;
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
                self.execute(&mut portal, usize::try_from(execute.max_rows).unwrap_or(0)).await?;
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
        Ok(match command::parse(&text)? {
            Parsed::Show(name) => Statement::Query(Arc::new(Query::show(name))),
            Parsed::Command(command) => Statement::Command(command),
            Parsed::Other => {
                Statement::Query(Arc::new(self.wire.wait(Query::parse(&self.service, text)).await?))
            }
        })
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
        let parameters = match &statement {
            Statement::Query(query) => self.wire.wait(query.parameter_types(&self.service, declared)).await?,
            _ => declared.into_iter().map(|declared| declared.unwrap_or(Type::TEXT)).collect(),
        };
        self.statements.insert(name, Arc::new(Prepared { statement, parameters, columns: OnceLock::new() }));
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
        self.portals.insert(name, Portal { prepared, values, formats, running: None });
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
        }
        let types = prepared.parameters.iter().map(Type::oid).collect();
        self.wire.send(Out::ParameterDescription(ParameterDescription::new(types))).await?;
        Ok(description)
    }

    /// `None` for a statement without rows.
    async fn describe_portal(&mut self, portal: &mut Portal) -> Reply<Option<Out>> {
        let running = self.start(portal).await?;
        Ok(running.map(|running| Out::RowDescription(running.columns.description())))
    }

    /// Starts the portal's query, if it is one and does not run yet.
    async fn start<'a>(&mut self, portal: &'a mut Portal) -> Reply<Option<&'a mut Running>> {
        let Statement::Query(query) = &portal.prepared.statement else { return Ok(None) };
        self.session.require_sound()?;
        if portal.running.is_none() {
            let (values, formats) = (std::mem::take(&mut portal.values), portal.formats.clone());
            let starting = query.start(&self.service, &self.session.settings, values, formats);
            let running = self.wire.wait(starting).await?;
            portal.prepared.require_same(&running.columns)?;
            portal.running = Some(running);
        }
        Ok(portal.running.as_mut())
    }

    /// Sends at most `limit` rows, or all if it is 0.
    async fn execute(&mut self, portal: &mut Portal, limit: usize) -> Reply {
        let complete = |tag| Out::CommandComplete(CommandComplete::new(tag));
        if let Statement::Command(command) = &portal.prepared.statement {
            let tag = self.obey(command)?;
            return self.wire.send(complete(tag.into())).await;
        }
        let Some(running) = self.start(portal).await? else {
            return self.wire.send(Out::EmptyQueryResponse(EmptyQueryResponse::new())).await;
        };
        let mut sent = 0;
        while limit == 0 || sent < limit {
            if let Some(row) = running.unsent.next() {
                self.wire.send(Out::DataRow(row)).await?;
                sent += 1;
            } else if let Some(rows) = self.wire.wait(running.batches.try_next()).await? {
                running.unsent = rows.into_iter();
            } else {
                return self.wire.send(complete(format!("SELECT {sent}"))).await;
            }
        }
        self.wire.send(Out::PortalSuspended(PortalSuspended::new())).await
    }

    /// Returns the command's tag.
    fn obey(&mut self, command: &Command) -> Reply<&'static str> {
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
            Command::Begin { isolation } => {
                session.settings.set("transaction_isolation", Some(isolation), true)?;
                session.begin();
                Ok("BEGIN")
            }
            Command::Commit => Ok(self.end_transaction(true)),
            Command::Rollback => Ok(self.end_transaction(false)),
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
            Command::CloseAll => {
                self.portals.clear();
                Ok("CLOSE CURSOR ALL")
            }
            Command::Nothing(tag) => Ok(tag),
        }
    }

    fn end_transaction(&mut self, commit: bool) -> &'static str {
        self.portals.clear();
        self.session.end(commit)
    }

    fn statement(&self, name: &str) -> Reply<Arc<Prepared>> {
        self.statements.get(name).cloned().ok_or_else(|| unknown_statement(name))
    }

    fn take_portal(&mut self, name: Option<String>) -> Reply<(String, Portal)> {
        let name = name.unwrap_or_default();
        let found = self.portals.remove_entry(&name);
        found.ok_or_else(|| Cause::UnknownPortal.with(format!("there is no portal {name:?}")))
    }
}

impl Prepared {
    fn require_same(&self, columns: &Columns) -> Reply {
        let types = columns.types();
        if *self.columns.get_or_init(|| types.clone()) == types {
            return Ok(());
        }
        Err(Cause::ColumnsChanged
            .with("the types of this statement's columns have changed; prepare it again"))
    }
}

/// The unnamed entry is replaced by each new one, while a named one must be closed first.
fn make_room<T>(named: &mut HashMap<String, T>, name: &str, what: &str) -> Reply {
    if name.is_empty() {
        named.remove(name);
    } else if named.contains_key(name) {
        return Err(Cause::NameTaken.with(format!("there is a {what} {name:?} already")));
    } else if named.len() >= MAX_NAMED {
        let message = format!("a connection holds at most {MAX_NAMED} {what}s; close some");
        return Err(Error::new(ErrorKind::TooLarge, message).into());
    }
    Ok(())
}

fn unknown_statement(name: &str) -> Failure {
    Cause::UnknownStatement.with(format!("there is no prepared statement {name:?}"))
}
