//! SQL text as statements. Queries are parsed by sqlparser; the statements that define streams and views
//! are parsed here, on its tokens.
//!
//! Whatever comes out is within the limits of [`limits`], and a [`Query`] only reads: it holds no
//! statement that writes, and no `SELECT INTO`.

mod columns;
mod definition;
mod dialect;
mod function;
pub mod limits;
mod options;
mod reader;
#[cfg(test)]
mod tests;
mod transfer;

use std::borrow::Cow;

use datafusion::sql::sqlparser::ast::{DataType, Expr, Query, SetExpr, Value};
use datafusion::sql::sqlparser::tokenizer::Token;
pub use definition::{Alteration, Definition};
pub(crate) use options::set as set_option;
pub use transfer::{Copied, CopyFormat, CopyOptions, Cursor, parse_copy, parse_declare};

use self::reader::{Reader, Source};
use crate::{Error, Result};

#[derive(Clone, Debug, PartialEq)]
pub enum Statement {
    Query(Box<Query>),
    Explain {
        analyze: bool,
        verbose: bool,
        query: Box<Query>,
    },
    /// `EXPLAIN [[MATERIALIZED] VIEW] v`
    ExplainView(String),
    ShowStreams,
    ShowTables,
    ShowViews,
    ShowFunctions,
    ShowSinks,
    ShowPolicies,
    /// `REFRESH MATERIALIZED VIEW`
    Refresh(String),
    Describe(String),
    Delete {
        stream: String,
        /// The text of the `WHERE` condition.
        predicate: Option<String>,
    },
    Insert {
        stream: String,
        /// Empty if none are named.
        columns: Vec<String>,
        query: Box<Query>,
    },
    /// `CREATE TABLE … AS`
    Freeze {
        name: String,
        /// The user's own text.
        query: String,
        if_not_exists: bool,
    },
    Define(Definition),
}

impl Statement {
    pub fn writes(&self) -> bool {
        matches!(
            self,
            Self::Delete { .. }
                | Self::Insert { .. }
                | Self::Freeze { .. }
                | Self::Define(_)
                | Self::Refresh(_)
        )
    }
}

/// Parses one statement, which may end in a semicolon.
pub fn parse(sql: &str) -> Result<Statement> {
    reader::read(sql, statement)
}

pub fn parse_query(sql: &str) -> Result<Query> {
    reader::read(sql, |reader| reader.query()).map(|query| *query)
}

pub fn parse_expr(sql: &str) -> Result<Expr> {
    reader::read(sql, |reader| reader.expr())
}

pub fn parse_type(sql: &str) -> Result<DataType> {
    reader::read(sql, |reader| reader.data_type())
}

/// The text of each statement of a script, without its semicolon and the comments around it.
pub fn split(script: &str) -> Result<Vec<String>> {
    Ok(Source::new(script)?.statements().map(str::to_owned).collect())
}

/// Writes a name so that it parses back to itself, in quotes only if it needs them.
pub fn quote(name: &str) -> String {
    let plain = name.starts_with(|c: char| c.is_ascii_lowercase() || c == '_')
        && name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_');
    if plain { name.to_owned() } else { format!("\"{}\"", name.replace('"', "\"\"")) }
}

/// The text with `?` for each of its constants, which may be personal, and without its comments.
pub fn masked(sql: &str) -> Result<String> {
    Ok(Source::new(sql)?.masked())
}

/// The text as it may be listed or logged: [`masked`] if it is a definition that may hold a password.
pub fn without_secrets(sql: &str) -> Cow<'_, str> {
    let has = |word: &str| {
        sql.as_bytes().windows(word.len()).any(|part| part.eq_ignore_ascii_case(word.as_bytes()))
    };
    match has("sink") && has("create") || has("stream") && has("postgres") {
        true => masked(sql).unwrap_or_default().into(),
        false => sql.into(),
    }
}

fn statement(reader: &mut Reader) -> Result<Statement> {
    if at_query(reader) {
        Ok(Statement::Query(reader.query()?))
    } else if reader.take(&["EXPLAIN"]) {
        explain(reader)
    } else if reader.take(&["SHOW", "STREAMS"]) {
        Ok(Statement::ShowStreams)
    } else if reader.take(&["SHOW", "TABLES"]) {
        Ok(Statement::ShowTables)
    } else if reader.take(&["SHOW", "VIEWS"]) || reader.take(&["SHOW", "MATERIALIZED", "VIEWS"]) {
        Ok(Statement::ShowViews)
    } else if reader.take(&["SHOW", "FUNCTIONS"]) {
        Ok(Statement::ShowFunctions)
    } else if reader.take(&["SHOW", "POLICIES"]) {
        Ok(Statement::ShowPolicies)
    } else if reader.take(&["SHOW", "SINKS"]) {
        Ok(Statement::ShowSinks)
    } else if reader.take(&["REFRESH", "MATERIALIZED", "VIEW"]) {
        reader.take(&["CONCURRENTLY"]);
        Ok(Statement::Refresh(reader.object_name()?))
    } else if reader.take(&["DESCRIBE"]) || reader.take(&["DESC"]) {
        Ok(Statement::Describe(reader.object_name()?))
    } else if reader.take(&["DELETE"]) {
        reader.expect("FROM")?;
        let stream = reader.object_name()?;
        let predicate = reader.take(&["WHERE"]).then(|| reader.text_of(Reader::expr)).transpose()?;
        Ok(Statement::Delete { stream, predicate })
    } else if reader.take(&["INSERT", "INTO"]) {
        insert(reader)
    } else if reader.take(&["CREATE", "TABLE"]) {
        freeze(reader)
    } else if let Some(definition) = definition::parse(reader)? {
        Ok(Statement::Define(definition))
    } else {
        Err(refusal(reader))
    }
}

fn at_query(reader: &Reader) -> bool {
    *reader.peek(0) == Token::LParen
        || ["SELECT", "WITH", "VALUES", "FROM"].iter().any(|word| reader.at(&[word]))
}

fn insert(reader: &mut Reader) -> Result<Statement> {
    let stream = reader.object_name()?;
    let has_columns =
        *reader.peek(0) == Token::LParen && matches!(reader.peek(2), Token::Comma | Token::RParen);
    let columns = if has_columns { reader.list(Reader::name)? } else { Vec::new() };
    let mut query = reader.query()?;
    if let SetExpr::Values(values) = &mut *query.body {
        // No column has a default.
        let is_default = |value: &&mut Expr| matches!(value, Expr::Identifier(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case("default"));
        values
            .rows
            .iter_mut()
            .flat_map(|row| row.iter_mut())
            .filter(is_default)
            .for_each(|value| *value = Expr::value(Value::Null));
    }
    Ok(Statement::Insert { stream, columns, query })
}

fn freeze(reader: &mut Reader) -> Result<Statement> {
    let (if_not_exists, name) = (reader.take(&["IF", "NOT", "EXISTS"]), reader.object_name()?);
    if !reader.take(&["AS"]) {
        return Err(Error::invalid(
            "a table holds the result of a query: write CREATE TABLE … AS SELECT, or use CREATE STREAM for events",
        ));
    }
    Ok(Statement::Freeze { name, query: reader.text_of(Reader::query)?, if_not_exists })
}

fn explain(reader: &mut Reader) -> Result<Statement> {
    let alone = matches!(reader.peek(1), Token::EOF | Token::SemiColon);
    if alone || reader.take(&["VIEW"]) || reader.take(&["MATERIALIZED", "VIEW"]) {
        return Ok(Statement::ExplainView(reader.object_name()?));
    }
    let analyze = reader.take(&["ANALYZE"]);
    let verbose = reader.take(&["VERBOSE"]);
    if !at_query(reader) {
        return Err(reader.unexpected("a query or the name of a view after EXPLAIN"));
    }
    Ok(Statement::Explain { analyze, verbose, query: reader.query()? })
}

/// Names what to do in place of a statement that Dovetail does not have.
fn refusal(reader: &Reader) -> Error {
    let word = |n| match reader.peek(n) {
        Token::Word(word) => word.value.to_uppercase(),
        _ => String::new(),
    };
    let verb = word(0);
    let advice = match (verb.as_str(), word(1).as_str()) {
        ("COPY", _) | ("CREATE", "EXTERNAL") => {
            "SQL reaches no file. Import with `dovetail load`, export with `dovetail sql --format`, or use COPY on the Postgres wire"
        }
        ("UPDATE" | "MERGE", _) => {
            "events never change. Send a new version of the row to a stream that has a primary_key"
        }
        ("TRUNCATE", _) => "use DELETE FROM",
        ("SET" | "RESET", _) => "there are no session settings; see the flags of `dovetail serve`",
        ("BEGIN" | "START" | "COMMIT" | "ROLLBACK", _) => "each statement is atomic by itself",
        ("CREATE", _) => {
            "use CREATE STREAM for events, CREATE [MATERIALIZED] VIEW for a query's result, or CREATE INDEX, FUNCTION, SINK or POLICY"
        }
        ("DROP", _) => {
            "use DROP STREAM, DROP TABLE, DROP [MATERIALIZED] VIEW, or DROP INDEX, FUNCTION, SINK or POLICY"
        }
        ("ALTER", _) => "use ALTER STREAM, or CREATE OR REPLACE for a view",
        ("SHOW", _) => {
            "use SHOW STREAMS, SHOW TABLES, SHOW VIEWS, SHOW FUNCTIONS, SHOW SINKS, SHOW POLICIES or DESCRIBE"
        }
        _ => {
            return reader
                .unexpected("SELECT, CREATE, ALTER, DROP, INSERT, DELETE, SHOW, DESCRIBE or EXPLAIN");
        }
    };
    let what = match verb.as_str() {
        "CREATE" | "DROP" | "ALTER" | "SHOW" => format!("this form of {verb}"),
        _ => verb,
    };
    Error::invalid(format!("{what} is not supported: {advice}"))
}
