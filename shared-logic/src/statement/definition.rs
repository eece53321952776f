//! The statements that change the catalog. Only their syntax is checked here; `Catalog::plan` checks
//! their meaning.

use datafusion::sql::sqlparser::ast::{DataType, ExactNumberInfo};
use datafusion::sql::sqlparser::tokenizer::Token;

use super::options;
use super::reader::Reader;
use crate::catalog::{Column, ColumnType, Index, Mode, StreamOptions};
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
    DropStream {
        name: String,
        if_exists: bool,
    },
    DropView {
        name: String,
        if_exists: bool,
    },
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
            "a stream cannot be replaced, since that would discard its events: use ALTER STREAM … ADD \
             COLUMN, or DROP STREAM first",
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
        Definition::DropIndex { name, if_exists }
    } else if reader.take(&["ALTER", "STREAM"]) {
        alter_stream(reader)?
    } else if reader.take(&["DROP", "STREAM"]) {
        let (name, if_exists) = dropped(reader)?;
        Definition::DropStream { name, if_exists }
    } else if reader.take(&["DROP", "VIEW"]) || reader.take(&["DROP", "MATERIALIZED", "VIEW"]) {
        let (name, if_exists) = dropped(reader)?;
        Definition::DropView { name, if_exists }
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
        return Ok(Definition::AcceptGap { stream });
    }
    if !reader.take(&["ADD"]) {
        return Err(reader.unexpected("ADD COLUMN or ACCEPT GAP, the only changes that a stream allows"));
    }
    reader.take(&["COLUMN"]);
    let if_not_exists = reader.take(&["IF", "NOT", "EXISTS"]);
    Ok(Definition::AddColumn { stream, column: column(reader)?, if_not_exists })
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
    let (mode, changelog) = options::of_view(reader)?;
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
        or_replace,
        if_not_exists,
    })
}

fn dropped(reader: &mut Reader) -> Result<(String, bool)> {
    let if_exists = reader.take(&["IF", "EXISTS"]);
    let name = reader.object_name()?;
    if reader.at(&["CASCADE"]) {
        return Err(Error::invalid(format!(
            "CASCADE is not supported: drop the views that read {name} first"
        )));
    }
    reader.take(&["RESTRICT"]);
    Ok((name, if_exists))
}

fn column(reader: &mut Reader) -> Result<Column> {
    refuse_key(reader, reader.at(&["UNIQUE"]) && *reader.peek(1) == Token::LParen)?;
    let name = reader.name()?;
    let kind = column_type(&reader.data_type()?).map_err(|error| error.within(format!("column {name}")))?;
    let mut column = Column { name, kind, not_null: false, computed: None };
    loop {
        if reader.take(&["NOT", "NULL"]) {
            column.not_null = true;
        } else if column.computed.is_none()
            && (reader.take(&["AS"]) || reader.take(&["GENERATED", "ALWAYS", "AS"]))
        {
            reader.expect_token(&Token::LParen)?;
            column.computed = Some(reader.text_of(Reader::expr)?);
            reader.expect_token(&Token::RParen)?;
            reader.take(&["STORED"]);
        } else if reader.at(&["DEFAULT"]) {
            return Err(Error::invalid(format!(
                "column {}: DEFAULT is not supported. Use coalesce() in a computed column or in a view",
                column.name
            )));
        } else if !reader.take(&["NULL"]) {
            refuse_key(reader, reader.at(&["UNIQUE"]))?;
            return Ok(column);
        }
    }
}

fn refuse_key(reader: &Reader, at_unique: bool) -> Result<()> {
    let option = match (reader.at(&["PRIMARY", "KEY"]), at_unique) {
        (true, _) => "primary_key",
        (false, true) => "unique_key",
        (false, false) => return Ok(()),
    };
    Err(Error::invalid(format!("a key is an option of the stream: write WITH ({option} = 'column, …')")))
}

fn column_type(written: &DataType) -> Result<ColumnType> {
    use DataType as T;
    Ok(match written {
        T::Boolean | T::Bool => ColumnType::Boolean,
        T::Int(_) | T::Integer(_) | T::Int4(_) | T::Int32 | T::SmallInt(_) | T::Int2(_) | T::TinyInt(_) => {
            ColumnType::Int
        }
        T::BigInt(_) | T::Int8(_) | T::Int64 => ColumnType::BigInt,
        T::Double(_) | T::DoublePrecision | T::Float(_) | T::Float4 | T::Float8 | T::Float64 | T::Real => {
            ColumnType::Double
        }
        T::Decimal(digits) | T::Numeric(digits) | T::Dec(digits) => decimal(digits)?,
        T::Text
        | T::String(_)
        | T::Varchar(_)
        | T::Nvarchar(_)
        | T::Char(_)
        | T::Character(_)
        | T::CharVarying(_)
        | T::CharacterVarying(_)
        | T::Uuid => ColumnType::Text,
        T::Date => ColumnType::Date,
        T::Timestamp(None | Some(0..=6), _) | T::Datetime(None | Some(0..=6)) => ColumnType::Timestamp,
        T::Timestamp(..) | T::Datetime(_) => {
            return Err(Error::invalid("a timestamp is kept in microseconds: write TIMESTAMP"));
        }
        T::JSON | T::JSONB => ColumnType::Json,
        other => {
            return Err(Error::invalid(format!(
                "the type {other} is not supported. Use BOOLEAN, INT, BIGINT, DOUBLE, DECIMAL(p, s), TEXT, \
                 DATE, TIMESTAMP, or JSON for lists and objects"
            )));
        }
    })
}

fn decimal(digits: &ExactNumberInfo) -> Result<ColumnType> {
    let (precision, scale) = match *digits {
        // What `CAST(x AS DECIMAL)` means in a query.
        ExactNumberInfo::None => (38, 10),
        ExactNumberInfo::Precision(precision) => (precision, 0),
        ExactNumberInfo::PrecisionAndScale(precision, scale) => (precision, scale),
    };
    match (u8::try_from(precision), i8::try_from(scale)) {
        (Ok(precision @ 1..=38), Ok(scale @ 0..)) if scale.unsigned_abs() <= precision => {
            Ok(ColumnType::Decimal { precision, scale })
        }
        _ => Err(Error::invalid(format!(
            "DECIMAL({precision}, {scale}) needs a precision from 1 to 38, and a scale from 0 to the precision"
        ))),
    }
}
