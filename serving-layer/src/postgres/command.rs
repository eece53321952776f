//! The statements that are about the session and not about data. They are read from tokens, since
//! sqlparser knows only some of their forms.

use datafusion::sql::sqlparser::dialect::PostgreSqlDialect;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};
use dovetail_shared_logic::Error;

use super::error::{Cause, Reply};

pub(super) enum Parsed {
    Command(Command),
    /// `SHOW` of a setting, or of all.
    Show(Option<String>),
    Copy,
    Declare,
    Fetch(Fetch),
    /// Left to Dovetail's SQL.
    Other,
}

pub(super) struct Fetch {
    pub cursor: String,
    pub rows: usize,
    /// `MOVE` sends none of them.
    pub skips: bool,
}

/// The modes of a transaction.
pub(super) struct Modes {
    pub isolation: &'static str,
    pub is_read_only: Option<bool>,
}

pub(super) enum Command {
    /// No value stands for the default.
    Set {
        name: String,
        value: Option<String>,
        local: bool,
    },
    Reset(String),
    Begin(Modes),
    /// `SET TRANSACTION`, or with `true`, the modes of all that follow.
    SetModes(Modes, bool),
    Commit,
    Rollback,
    Savepoint(String),
    Release(String),
    RollbackTo(String),
    Deallocate(String),
    DeallocateAll,
    DiscardAll,
    ResetAll,
    Close(String),
    CloseAll,
    /// Gives up something that no connection can have. Holds the command's tag.
    Nothing(&'static str),
}

/// Reads one statement that begins with its first word.
pub(super) fn parse(sql: &str) -> Reply<Parsed> {
    let verb = sql.split(|c: char| !c.is_ascii_alphabetic()).next().unwrap_or_default().to_lowercase();
    match verb.as_str() {
        "prepare" | "execute" => Err(Cause::Unsupported
            .with(format!("{} is not supported: use the driver's prepared statements", verb.to_uppercase()))),
        "copy" => Ok(Parsed::Copy),
        "declare" => Ok(Parsed::Declare),
        "fetch" | "move" => {
            let words = words(sql)?;
            let fetch = fetch(&words.iter().skip(1).map(String::as_str).collect::<Vec<_>>(), verb == "move");
            fetch.map(Parsed::Fetch).ok_or_else(|| {
                Cause::Unsupported.with("a cursor only moves forward: ask for NEXT, ALL or a number of rows")
            })
        }
        "unlisten" => Ok(Parsed::Command(Command::Nothing("UNLISTEN"))),
        "set" | "reset" | "show" | "begin" | "start" | "commit" | "end" | "rollback" | "abort"
        | "savepoint" | "release" | "deallocate" | "discard" | "close" => {
            let words = words(sql)?;
            match words.iter().map(String::as_str).collect::<Vec<_>>().as_slice() {
                ["show", "streams" | "tables" | "views" | "functions" | "sinks" | "policies"]
                | ["show", "materialized", "views"] => Ok(Parsed::Other),
                ["show", "all"] => Ok(Parsed::Show(None)),
                ["show", name @ ..] => Ok(Parsed::Show(Some(setting(name)))),
                words => command(words).map(Parsed::Command).ok_or_else(|| {
                    Cause::Unsupported.with(format!("this form of {} is not supported", verb.to_uppercase()))
                }),
            }
        }
        _ => Ok(Parsed::Other),
    }
}

/// The statement's tokens, without quotes. Unquoted words are in lower case.
fn words(sql: &str) -> Reply<Vec<String>> {
    let tokens = Tokenizer::new(&PostgreSqlDialect {}, sql).tokenize();
    let tokens = tokens.map_err(|error| Error::invalid(error.to_string()))?;
    let words = tokens.into_iter().filter_map(|token| match token {
        Token::Whitespace(_) => None,
        Token::Word(word) if word.quote_style.is_none() => Some(word.value.to_lowercase()),
        Token::Word(word) => Some(word.value),
        Token::SingleQuotedString(text) | Token::EscapedStringLiteral(text) => Some(text),
        other => Some(other.to_string()),
    });
    Ok(words.collect())
}

fn command(words: &[&str]) -> Option<Command> {
    Some(match words {
        ["set", "session", "characteristics", "as", "transaction", given @ ..] => {
            Command::SetModes(modes(given)?, true)
        }
        ["set", "transaction", given @ ..] => Command::SetModes(modes(given)?, false),
        ["set", "local", rest @ ..] => set(rest, true)?,
        ["set", "session", rest @ ..] | ["set", rest @ ..] => set(rest, false)?,
        ["reset", "all"] => Command::ResetAll,
        ["reset", name @ ..] => Command::Reset(setting(name)),
        ["begin" | "start", "transaction" | "work", given @ ..] | ["begin", given @ ..] => {
            Command::Begin(modes(given)?)
        }
        ["commit" | "end"] | ["commit" | "end", "transaction" | "work"] => Command::Commit,
        ["rollback" | "abort"] | ["rollback" | "abort", "transaction" | "work"] => Command::Rollback,
        ["rollback", "to", "savepoint", name] | ["rollback", "to", name] => {
            Command::RollbackTo((*name).into())
        }
        ["savepoint", name] => Command::Savepoint((*name).into()),
        ["release", "savepoint", name] | ["release", name] => Command::Release((*name).into()),
        ["deallocate", "all"] | ["deallocate", "prepare", "all"] => Command::DeallocateAll,
        ["deallocate", name] | ["deallocate", "prepare", name] => Command::Deallocate((*name).into()),
        ["discard", "all"] => Command::DiscardAll,
        ["discard", "plans" | "sequences" | "temp" | "temporary"] => Command::Nothing("DISCARD"),
        ["close", "all"] => Command::CloseAll,
        ["close", name] => Command::Close((*name).into()),
        _ => return None,
    })
}

fn fetch(words: &[&str], skips: bool) -> Option<Fetch> {
    let ([direction @ .., "from" | "in", cursor] | [direction @ .., cursor]) = words else { return None };
    let rows = match direction {
        [] | ["next" | "forward"] => 1,
        ["all"] | ["forward", "all"] => usize::MAX,
        [rows] | ["forward", rows] => rows.parse().ok().filter(|&rows| rows > 0)?,
        _ => return None,
    };
    Some(Fetch { cursor: (*cursor).into(), rows, skips })
}

fn set(words: &[&str], local: bool) -> Option<Command> {
    let (name, value) = match words {
        ["time", "zone", "local"] => ("timezone".into(), &["default"][..]),
        ["time", "zone", value @ ..] => ("timezone".into(), value),
        ["names", value @ ..] => ("client_encoding".into(), value),
        ["schema", value @ ..] => ("search_path".into(), value),
        _ => {
            let sign = words.iter().position(|word| matches!(*word, "=" | "to"))?;
            (words[..sign].concat(), &words[sign + 1..])
        }
    };
    Some(Command::Set { name, value: (value != ["default"]).then(|| value.concat()), local })
}

fn setting(words: &[&str]) -> String {
    match words {
        ["transaction", "isolation", "level"] => "transaction_isolation".into(),
        _ => words.concat(),
    }
}

fn modes(words: &[&str]) -> Option<Modes> {
    let mut modes = Modes { isolation: "read committed", is_read_only: None };
    for word in words {
        match *word {
            "serializable" => modes.isolation = "serializable",
            "repeatable" => modes.isolation = "repeatable read",
            "only" | "write" => modes.is_read_only = Some(*word == "only"),
            "isolation" | "level" | "read" | "committed" | "uncommitted" | "not" | "deferrable" | "," => {}
            _ => return None,
        }
    }
    Some(modes)
}
