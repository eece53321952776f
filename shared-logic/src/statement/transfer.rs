//! The statements by which a Postgres client moves many rows: `COPY` and `DECLARE`. Neither reaches a file.

use datafusion::sql::sqlparser::tokenizer::Token;
use itertools::Itertools;

use super::reader::{self, Reader};
use crate::{Error, Result};

#[derive(Clone, Debug)]
pub enum Copied {
    /// `FROM STDIN`. With no columns, all that are sent.
    Into { stream: String, columns: Vec<String> },
    /// `TO STDOUT`, with the text of its query.
    OutOf(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CopyFormat {
    Text,
    Csv,
    Binary,
}

#[derive(Clone, Debug)]
pub struct CopyOptions {
    pub format: CopyFormat,
    pub has_header: bool,
    pub delimiter: u8,
    pub null: String,
    pub quote: u8,
    pub escape: u8,
}

pub struct Cursor {
    pub name: String,
    /// The user's own text.
    pub query: String,
    pub is_binary: bool,
    /// Whether it outlasts its transaction.
    pub is_held: bool,
}

pub fn parse_copy(sql: &str) -> Result<(Copied, CopyOptions)> {
    reader::read(sql, |reader| {
        reader.expect("COPY")?;
        let no_file = || {
            Error::invalid("SQL reaches no file: COPY goes FROM STDIN or TO STDOUT, as psql's \\copy does")
        };
        let copied = if reader.take_token(&Token::LParen) {
            let query = reader.text_of(Reader::query)?;
            reader.expect_token(&Token::RParen)?;
            reader.take(&["TO", "STDOUT"]).then_some(Copied::OutOf(query)).ok_or_else(no_file)?
        } else {
            let mut stream = String::new();
            let written = reader.text_of(|reader| reader.object_name().map(|name| stream = name))?;
            let columns =
                if *reader.peek(0) == Token::LParen { reader.list(Reader::name)? } else { Vec::new() };
            let listed = columns.iter().map(|name| format!("\"{}\"", name.replace('"', "\"\""))).join(", ");
            if reader.take(&["FROM", "STDIN"]) {
                Copied::Into { stream, columns }
            } else if reader.take(&["TO", "STDOUT"]) {
                Copied::OutOf(format!(
                    "SELECT {} FROM {written}",
                    if columns.is_empty() { "*" } else { &listed }
                ))
            } else {
                return Err(no_file());
            }
        };
        Ok((copied, options(reader)?))
    })
}

/// They are in parentheses, or follow each other as they did before Postgres 9.
fn options(reader: &mut Reader) -> Result<CopyOptions> {
    reader.take(&["WITH"]);
    let mut given = Vec::new();
    if *reader.peek(0) == Token::LParen {
        given = reader.list(|reader| {
            let name = reader.name()?;
            Ok((
                name,
                if matches!(reader.peek(0), Token::Comma | Token::RParen) {
                    "true".into()
                } else {
                    reader.string()?
                },
            ))
        })?;
    }
    while matches!(reader.peek(0), Token::Word(_)) {
        given.push(match reader.name()? {
            format if format == "binary" || format == "csv" => ("format".into(), format),
            name if name == "header" => (name, "true".into()),
            name => {
                reader.take(&["AS"]);
                (name, reader.string()?)
            }
        });
    }
    let mut take =
        |name: &str| given.extract_if(.., |(known, _)| known == name).last().map(|(_, value)| value);
    let (format, delimiter, null) = match take("format").map(|format| format.to_lowercase()).as_deref() {
        None | Some("text") => (CopyFormat::Text, b'\t', "\\N"),
        Some("csv") => (CopyFormat::Csv, b',', ""),
        Some("binary") => (CopyFormat::Binary, b'\t', ""),
        Some(other) => {
            return Err(Error::invalid(format!("COPY has no format {other}: use text, csv or binary")));
        }
    };
    let has_header = match take("header").as_deref() {
        None | Some("false" | "off") => false,
        Some("true" | "on") => true,
        Some(other) => return Err(Error::invalid(format!("HEADER is true or false, and not {other}"))),
    };
    let null = take("null").unwrap_or_else(|| null.into());
    if take("encoding").is_some_and(|encoding| !encoding.replace('-', "").eq_ignore_ascii_case("utf8")) {
        return Err(Error::invalid("the ENCODING of COPY is UTF8: convert the text"));
    }
    let mut character = |name: &str, default: u8| match take(name).as_deref().map(str::as_bytes) {
        None => Ok(default),
        Some(&[byte]) if byte != b'\n' && byte != b'\r' => Ok(byte),
        Some(_) => {
            Err(Error::invalid(format!("the {name} of COPY is one ASCII character, and no line break")))
        }
    };
    let (delimiter, quote) = (character("delimiter", delimiter)?, character("quote", b'"')?);
    let escape = character("escape", quote)?;
    let is_taken = match format {
        CopyFormat::Csv => delimiter == quote,
        _ => delimiter.is_ascii_alphanumeric() || b"\\.".contains(&delimiter),
    };
    match given.first() {
        Some((name, _)) => Err(Error::invalid(format!(
            "COPY has no option {name}. Its options are FORMAT, HEADER, DELIMITER, NULL, QUOTE, ESCAPE and ENCODING"
        ))),
        None if is_taken => {
            Err(Error::invalid("that delimiter has another meaning in this format: choose another"))
        }
        None => Ok(CopyOptions { format, has_header, delimiter, null, quote, escape }),
    }
}

pub fn parse_declare(sql: &str) -> Result<Cursor> {
    reader::read(sql, |reader| {
        reader.expect("DECLARE")?;
        let (name, is_binary) = (reader.name()?, reader.take(&["BINARY"]));
        reader.take(&["INSENSITIVE"]);
        if !reader.take(&["NO", "SCROLL"]) && reader.at(&["SCROLL"]) {
            return Err(Error::invalid("a cursor only moves forward: leave out SCROLL"));
        }
        reader.expect("CURSOR")?;
        let is_held = !reader.take(&["WITHOUT", "HOLD"]) && reader.take(&["WITH", "HOLD"]);
        reader.expect("FOR")?;
        Ok(Cursor { name, query: reader.text_of(Reader::query)?, is_binary, is_held })
    })
}
