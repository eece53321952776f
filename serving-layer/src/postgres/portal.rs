//! A connection's prepared statements, and its portals: statements with their parameters. A cursor is a portal too.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use datafusion::common::ScalarValue;
use datafusion_postgres::pgwire::api::Type;
use dovetail_shared_logic::statement::{self, Copied, CopyOptions, Cursor};
use dovetail_shared_logic::{Error, ErrorKind};
use futures::TryFutureExt;

use super::command::{self, Command, Fetch, Parsed};
use super::error::{Cause, Reply};
use super::query::{Query, Running};
use super::rows::{Columns, Formats};
use crate::service::Service;

/// The most prepared statements of one connection, and the most portals.
const MAX_NAMED: usize = 4096;

#[derive(Default)]
pub(super) enum Statement {
    #[default]
    Empty,
    Command(Command),
    Query(Arc<Query>),
    /// One that changes something, and gives no rows.
    Write(Arc<Query>),
    Declare(Cursor, Arc<Query>),
    Fetch(Fetch),
    CopyIn {
        stream: String,
        columns: Vec<String>,
        options: CopyOptions,
    },
    CopyOut(Arc<Query>, CopyOptions),
}

#[derive(Default)]
pub(super) struct Prepared {
    pub statement: Statement,
    pub parameters: Vec<Type>,
    /// The types of the columns, as first described. Clients remember them.
    columns: OnceLock<Vec<Type>>,
}

#[derive(Default)]
pub(super) struct Portal {
    pub prepared: Arc<Prepared>,
    pub values: Vec<ScalarValue>,
    pub formats: Formats,
    pub running: Option<Running>,
    /// Whether it outlasts its transaction.
    pub is_held: bool,
}

impl Statement {
    pub(super) async fn read(service: &Service, text: String) -> Reply<Self> {
        let query = |text: String| Query::parse(service, text).map_ok(Arc::new);
        Ok(match command::parse(&text)? {
            Parsed::Show(name) => Self::Query(Arc::new(Query::show(name))),
            Parsed::Command(command) => Self::Command(command),
            Parsed::Fetch(fetch) => Self::Fetch(fetch),
            Parsed::Declare => {
                let cursor =
                    service.host.on_query_runtime(async move { statement::parse_declare(&text) }).await?;
                let query = query(cursor.query.clone()).await?;
                Self::Declare(cursor, query)
            }
            Parsed::Copy => {
                match service.host.on_query_runtime(async move { statement::parse_copy(&text) }).await? {
                    (Copied::Into { stream, columns }, options) => Self::CopyIn { stream, columns, options },
                    (Copied::OutOf(text), options) => Self::CopyOut(query(text).await?, options),
                }
            }
            Parsed::Other => match query(text).await? {
                change if change.change().is_some() => Self::Write(change),
                query => Self::Query(query),
            },
        })
    }

    /// The SQL that has its parameters.
    pub(super) fn query(&self) -> Option<&Arc<Query>> {
        match self {
            Self::Query(query) | Self::Write(query) | Self::Declare(_, query) | Self::CopyOut(query, _) => {
                Some(query)
            }
            _ => None,
        }
    }
}

impl Prepared {
    pub(super) fn new(statement: Statement, parameters: Vec<Type>) -> Arc<Self> {
        Arc::new(Self { statement, parameters, columns: OnceLock::new() })
    }

    pub(super) fn require_same(&self, columns: &Columns) -> Reply {
        let types = columns.types();
        if *self.columns.get_or_init(|| types.clone()) == types {
            return Ok(());
        }
        Err(Cause::ColumnsChanged
            .with("the types of this statement's columns have changed; prepare it again"))
    }
}

impl Portal {
    pub(super) fn of(statement: Statement) -> Self {
        Self { prepared: Prepared::new(statement, Vec::new()), ..Self::default() }
    }
}

/// The unnamed entry is replaced by each new one, while a named one must be closed first.
pub(super) fn make_room<T>(named: &mut HashMap<String, T>, name: &str, what: &str) -> Reply {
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
