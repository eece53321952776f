//! The declaration of a column, and its type.

use datafusion::sql::sqlparser::ast::{DataType, ExactNumberInfo};
use datafusion::sql::sqlparser::tokenizer::Token;

use super::reader::Reader;
use crate::catalog::{Column, ColumnType};
use crate::{Error, Result};

pub(super) fn column(reader: &mut Reader) -> Result<Column> {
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

pub(super) fn column_type(written: &DataType) -> Result<ColumnType> {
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
