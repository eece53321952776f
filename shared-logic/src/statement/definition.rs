//! The statements that change the catalog. Only their syntax is checked here; `Catalog::plan` checks
//! their meaning.

use datafusion::sql::sqlparser::tokenizer::Token;

use super::columns::{column, column_type};
use super::function;
use super::options::{self, ViewOptions};
use super::reader::Reader;
use crate::catalog::{Column, ColumnType, Function, Index, Mode, StreamOptions, Target};
use crate::{Error, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Definition {
    CreateStream {
        name: String,
        columns: Vec<Column>,
        /// Column names are as the user spelled them.
        options: Box<StreamOptions>,
        if_not_exists: bool,
    },
    AddColumn {
        stream: String,
        column: Column,
        if_not_exists: bool,
    },
    AlterStream {
        stream: String,
        alteration: Alteration,
        /// Whether views may lose their expired history by it.
        drops_history: bool,
    },
    Rename {
        /// `stream`, `table` or `view`.
        kind: &'static str,
        name: String,
        to: String,
    },
    /// `ALTER STREAM s ACCEPT GAP`. It leaves the catalog as it is, and changes where the topic is read.
    AcceptGap {
        stream: String,
    },
    CreateView {
        name: String,
        /// The user's own text.
        query: String,
        /// `None` for a plain view.
        mode: Option<Mode>,
        changelog: Option<String>,
        drops_history: bool,
        or_replace: bool,
        if_not_exists: bool,
    },
    CreateIndex {
        view: String,
        index: Index,
        if_not_exists: bool,
    },
    DropIndex {
        name: String,
        if_exists: bool,
    },
    Drop {
        /// `stream`, `table` or `view`.
        kind: &'static str,
        name: String,
        if_exists: bool,
        /// Whether the views that read it go too.
        cascades: bool,
    },
    CreateFunction {
        function: Function,
        or_replace: bool,
        drops_history: bool,
    },
    DropFunction {
        name: String,
        if_exists: bool,
    },
    CreateSink {
        name: String,
        view: String,
        target: Target,
        if_not_exists: bool,
    },
    CreatePolicy {
        name: String,
        /// A stream, a table or a view.
        on: String,
        /// The user's own text.
        condition: String,
        /// For `ALTER POLICY`.
        replaces: bool,
    },
    DropPolicy {
        name: String,
        on: String,
        if_exists: bool,
    },
    DropSink {
        name: String,
        if_exists: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Alteration {
    Rename {
        column: String,
        to: String,
    },
    Drop {
        column: String,
        if_exists: bool,
    },
    Retype {
        column: String,
        kind: ColumnType,
        using: Option<String>,
    },
    Require {
        column: String,
        not_null: bool,
    },
    /// An option with no value is reset.
    Set(Vec<(String, Option<String>)>),
}

/// Reads a definition, or nothing if none starts here.
pub(super) fn parse(reader: &mut Reader) -> Result<Option<Definition>> {
    let definition = if reader.take(&["CREATE", "STREAM"]) {
        create_stream(reader)?
    } else if reader.take(&["CREATE", "VIEW"]) {
        create_view(reader, None, false)?
    } else if reader.take(&["CREATE", "MATERIALIZED", "VIEW"]) {
        create_view(reader, Some(Mode::default()), false)?
    } else if reader.take(&["CREATE", "OR", "REPLACE", "VIEW"]) {
        create_view(reader, None, true)?
    } else if reader.take(&["CREATE", "OR", "REPLACE", "MATERIALIZED", "VIEW"]) {
        create_view(reader, Some(Mode::default()), true)?
    } else if reader.at(&["CREATE", "OR", "REPLACE", "STREAM"]) {
        return Err(Error::invalid(
            "a stream cannot be replaced, since that would discard its events: use ALTER STREAM, or \
             DROP STREAM first",
        ));
    } else if reader.take(&["CREATE", "INDEX"]) {
        let (if_not_exists, name) = (reader.take(&["IF", "NOT", "EXISTS"]), reader.object_name()?);
        reader.expect("ON")?;
        let view = reader.object_name()?;
        Definition::CreateIndex {
            view,
            index: Index { name, columns: reader.list(Reader::name)? },
            if_not_exists,
        }
    } else if reader.take(&["DROP", "INDEX"]) {
        let (name, if_exists) = dropped(reader)?;
        reader.take(&["CASCADE"]);
        Definition::DropIndex { name, if_exists }
    } else if reader.take(&["ALTER", "STREAM"]) {
        alter_stream(reader)?
    } else if reader.take(&["ALTER", "TABLE"]) {
        rename(reader, "table")?
    } else if reader.take(&["ALTER", "VIEW"]) || reader.take(&["ALTER", "MATERIALIZED", "VIEW"]) {
        rename(reader, "view")?
    } else if reader.take(&["DROP", "TABLE"]) {
        drop_relation(reader, "table")?
    } else if reader.take(&["DROP", "STREAM"]) {
        drop_relation(reader, "stream")?
    } else if reader.take(&["DROP", "VIEW"]) || reader.take(&["DROP", "MATERIALIZED", "VIEW"]) {
        drop_relation(reader, "view")?
    } else if reader.take(&["CREATE", "FUNCTION"]) {
        create_function(reader, false)?
    } else if reader.take(&["CREATE", "OR", "REPLACE", "FUNCTION"]) {
        create_function(reader, true)?
    } else if reader.take(&["DROP", "FUNCTION"]) {
        let (name, if_exists) = dropped(reader)?;
        if *reader.peek(0) == Token::LParen {
            reader.list(function::parameter)?;
        }
        Definition::DropFunction { name, if_exists }
    } else if reader.take(&["CREATE", "SINK"]) {
        let (if_not_exists, name) = (reader.take(&["IF", "NOT", "EXISTS"]), reader.name()?);
        reader.expect("FROM")?;
        Definition::CreateSink {
            name,
            view: reader.object_name()?,
            target: options::of_sink(reader)?,
            if_not_exists,
        }
    } else if reader.take(&["CREATE", "POLICY"]) {
        create_policy(reader, false)?
    } else if reader.take(&["ALTER", "POLICY"]) {
        create_policy(reader, true)?
    } else if reader.take(&["DROP", "POLICY"]) {
        let (if_exists, (name, on)) = (reader.take(&["IF", "EXISTS"]), policy(reader)?);
        Definition::DropPolicy { name, on, if_exists }
    } else if reader.take(&["DROP", "SINK"]) {
        let (name, if_exists) = dropped(reader)?;
        Definition::DropSink { name, if_exists }
    } else {
        return Ok(None);
    };
    Ok(Some(definition))
}

fn create_stream(reader: &mut Reader) -> Result<Definition> {
    let if_not_exists = reader.take(&["IF", "NOT", "EXISTS"]);
    let name = reader.object_name()?;
    let columns = reader.list(column)?;
    let options = Box::new(options::of_stream(reader)?);
    Ok(Definition::CreateStream { name, columns, options, if_not_exists })
}

fn alter_stream(reader: &mut Reader) -> Result<Definition> {
    let stream = reader.object_name()?;
    if reader.take(&["ACCEPT", "GAP"]) {
        Ok(Definition::AcceptGap { stream })
    } else if reader.take(&["ADD"]) {
        reader.take(&["COLUMN"]);
        let if_not_exists = reader.take(&["IF", "NOT", "EXISTS"]);
        Ok(Definition::AddColumn { stream, column: column(reader)?, if_not_exists })
    } else if reader.take(&["RENAME", "TO"]) {
        Ok(Definition::Rename { kind: "stream", name: stream, to: reader.object_name()? })
    } else {
        let alteration = alteration(reader)?;
        Ok(Definition::AlterStream { stream, alteration, drops_history: options::of_alteration(reader)? })
    }
}

fn alteration(reader: &mut Reader) -> Result<Alteration> {
    if reader.take(&["RENAME"]) {
        reader.take(&["COLUMN"]);
        let column = reader.name()?;
        reader.expect("TO")?;
        Ok(Alteration::Rename { column, to: reader.name()? })
    } else if reader.take(&["DROP"]) {
        reader.take(&["COLUMN"]);
        let if_exists = reader.take(&["IF", "EXISTS"]);
        Ok(Alteration::Drop { column: reader.name()?, if_exists })
    } else if reader.take(&["ALTER"]) {
        reader.take(&["COLUMN"]);
        alter_column(reader)
    } else if reader.take(&["SET"]) {
        Ok(Alteration::Set(
            options::pairs(reader)?.into_iter().map(|(name, value)| (name, Some(value))).collect(),
        ))
    } else if reader.take(&["RESET"]) {
        Ok(Alteration::Set(reader.list(|reader| Ok((reader.string()?.to_lowercase(), None)))?))
    } else {
        Err(reader.unexpected("ADD, DROP, ALTER or RENAME COLUMN, RENAME TO, SET, RESET or ACCEPT GAP"))
    }
}

fn alter_column(reader: &mut Reader) -> Result<Alteration> {
    let column = reader.name()?;
    if reader.take(&["SET", "NOT", "NULL"]) {
        Ok(Alteration::Require { column, not_null: true })
    } else if reader.take(&["DROP", "NOT", "NULL"]) {
        Ok(Alteration::Require { column, not_null: false })
    } else if reader.take(&["TYPE"]) || reader.take(&["SET", "DATA", "TYPE"]) {
        let kind = column_type(&reader.data_type()?)?;
        let using = reader.take(&["USING"]).then(|| reader.text_of(Reader::expr)).transpose()?;
        Ok(Alteration::Retype { column, kind, using })
    } else {
        Err(reader.unexpected("TYPE, SET NOT NULL or DROP NOT NULL"))
    }
}

fn rename(reader: &mut Reader, kind: &'static str) -> Result<Definition> {
    let name = reader.object_name()?;
    if !reader.take(&["RENAME", "TO"]) {
        return Err(reader.unexpected(&format!("RENAME TO, the only way to alter a {kind}")));
    }
    Ok(Definition::Rename { kind, name, to: reader.object_name()? })
}

fn create_view(reader: &mut Reader, default_mode: Option<Mode>, or_replace: bool) -> Result<Definition> {
    let if_not_exists = reader.take(&["IF", "NOT", "EXISTS"]);
    if or_replace && if_not_exists {
        return Err(Error::invalid("OR REPLACE and IF NOT EXISTS contradict each other: keep one"));
    }
    let name = reader.object_name()?;
    if *reader.peek(0) == Token::LParen {
        return Err(Error::invalid("a view takes no list of columns: name them with AS in its query"));
    }
    let ViewOptions { mode, changelog, drops_history } = options::of_view(reader)?;
    if (mode.is_some() || changelog.is_some()) && default_mode.is_none() {
        return Err(Error::invalid(
            "a plain view has no mode and no changelog: write CREATE MATERIALIZED VIEW",
        ));
    }
    reader.expect("AS")?;
    let query = reader.text_of(Reader::query)?;
    Ok(Definition::CreateView {
        name,
        query,
        mode: mode.or(default_mode),
        changelog,
        drops_history,
        or_replace,
        if_not_exists,
    })
}

fn create_function(reader: &mut Reader, or_replace: bool) -> Result<Definition> {
    let function = function::function(reader)?;
    Ok(Definition::CreateFunction { function, or_replace, drops_history: options::of_alteration(reader)? })
}

fn create_policy(reader: &mut Reader, replaces: bool) -> Result<Definition> {
    let (name, on) = policy(reader)?;
    reader.take(&["FOR", "SELECT"]);
    reader.expect("USING")?;
    reader.expect_token(&Token::LParen)?;
    let condition = reader.text_of(Reader::expr)?;
    reader.expect_token(&Token::RParen)?;
    Ok(Definition::CreatePolicy { name, on, condition, replaces })
}

/// Its name, and what it is on.
fn policy(reader: &mut Reader) -> Result<(String, String)> {
    let name = reader.name()?;
    reader.expect("ON")?;
    Ok((name, reader.object_name()?))
}

fn drop_relation(reader: &mut Reader, kind: &'static str) -> Result<Definition> {
    let (name, if_exists) = dropped(reader)?;
    Ok(Definition::Drop { kind, name, if_exists, cascades: reader.take(&["CASCADE"]) })
}

fn dropped(reader: &mut Reader) -> Result<(String, bool)> {
    let if_exists = reader.take(&["IF", "EXISTS"]);
    let name = reader.object_name()?;
    reader.take(&["RESTRICT"]);
    Ok((name, if_exists))
}
