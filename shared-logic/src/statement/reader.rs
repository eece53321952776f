//! A cursor over the tokens of SQL text, which can hand back the text behind what it has read.
//!
//! Definitions store the user's own text, because printing a syntax tree does not always give SQL that
//! parses to the same tree.

use std::ops::Range;

use datafusion::sql::sqlparser::ast::{DataType, Expr, Query};
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Location, Span, Token, TokenWithSpan, Tokenizer};

use itertools::Itertools;

use super::dialect::{self, Grammar};
use super::limits;
use crate::{Error, Place, Result};

/// A statement with more tokens than this is parsed on a stack of its own.
const SHORT_STATEMENT: usize = 200;

/// Reads the whole of `sql` with `rule`.
pub(super) fn read<T: Send>(sql: &str, rule: impl FnOnce(&mut Reader) -> Result<T> + Send) -> Result<T> {
    let Source { mut tokens, text } = Source::new(sql)?;
    let significant = || tokens.iter().map(|token| &token.token).filter(|token| !is_space(token));
    limits::check_tokens(significant(), limits::MAX_NESTING)?;
    let count = significant().count();
    // The parser's own end has no location, and SQL that breaks off should be pointed at too.
    let end = tokens.iter().rfind(|token| !is_space(&token.token)).map(|token| token.span.end);
    tokens.extend(end.map(|end| TokenWithSpan::new(Token::EOF, Span::new(end, end))));
    let parse = move || {
        let grammar = Grammar::for_tokens(count);
        let parser = Parser::new(&grammar).with_recursion_limit(2 * limits::MAX_NESTING + 4);
        let mut reader = Reader { parser: parser.with_tokens_with_locations(tokens), text };
        let result = reader.whole(rule);
        if grammar.gave_up() { Err(limits::too_nested()) } else { result }
    };
    if count <= SHORT_STATEMENT {
        return parse();
    }
    // A refused tree is dropped by recursion, and can be as deep as the statement is long.
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(limits::STACK_BYTES + 256 * count);
        thread.spawn_scoped(scope, parse)?.join().map_err(|_| Error::internal("the SQL parser failed"))?
    })
}

fn is_space(token: &Token) -> bool {
    matches!(token, Token::Whitespace(_))
}

/// SQL text and its tokens.
pub(super) struct Source<'a> {
    tokens: Vec<TokenWithSpan>,
    text: Text<'a>,
}

impl<'a> Source<'a> {
    pub fn new(sql: &'a str) -> Result<Self> {
        limits::check_length(sql, limits::MAX_BYTES)?;
        let sql = sql.trim_start_matches('\u{feff}');
        let tokens = Tokenizer::new(&Grammar::default(), sql).tokenize_with_location();
        let mut tokens = tokens.map_err(|error| syntax(error.into()))?;
        dialect::retokenize(&mut tokens);

        // Tokens know their line and column, counted in characters.
        let (mut characters, mut location) = (sql.chars(), Location::new(1, 1));
        let mut offset_of = |target: Location| {
            while location < target
                && let Some(character) = characters.next()
            {
                location = match character {
                    '\n' => Location::new(location.line + 1, 1),
                    _ => Location::new(location.line, location.column + 1),
                };
            }
            sql.len() - characters.as_str().len()
        };
        let spans = tokens.iter().map(|token| {
            (!is_space(&token.token)).then(|| offset_of(token.span.start)..offset_of(token.span.end))
        });
        let text = Text { sql, spans: spans.collect() };
        Ok(Self { tokens, text })
    }

    pub fn masked(&self) -> String {
        let text = self.tokens.iter().zip(&self.text.spans).map(|(token, span)| match (&token.token, span) {
            (_, None) => " ",
            (Token::Word(_) | Token::Placeholder(_), Some(span)) => &self.text.sql[span.clone()],
            (_, Some(span)) => {
                let text = &self.text.sql[span.clone()];
                if text.contains(|c: char| c.is_alphanumeric() || c == '\'') { "?" } else { text }
            }
        });
        text.dedup_by(|a, b| *a == " " && *b == " ").collect()
    }

    pub fn statements(&self) -> impl Iterator<Item = &'a str> {
        let mut start = 0;
        let parts = self.tokens.split(|token| token.token == Token::SemiColon).map(move |part| {
            let tokens = start..start + part.len();
            start = tokens.end + 1;
            self.text.of(tokens)
        });
        parts.filter(|text| !text.is_empty())
    }
}

struct Text<'a> {
    sql: &'a str,
    /// The bytes of each token. `None` for white space and comments.
    spans: Vec<Option<Range<usize>>>,
}

impl<'a> Text<'a> {
    /// The text of a run of tokens, without white space or comments at its ends.
    fn of(&self, tokens: Range<usize>) -> &'a str {
        let mut spans = self.spans.iter().take(tokens.end).skip(tokens.start).flatten();
        let Some(first) = spans.next() else { return "" };
        &self.sql[first.start..spans.next_back().unwrap_or(first).end]
    }
}

pub(super) struct Reader<'a> {
    parser: Parser<'a>,
    text: Text<'a>,
}

impl Reader<'_> {
    fn whole<T>(&mut self, rule: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let value = rule(self)?;
        let mut ended = false;
        while self.take_token(&Token::SemiColon) {
            ended = true;
        }
        match self.peek(0) {
            Token::EOF => Ok(value),
            _ if ended => Err(Error::invalid(
                "there are several statements: send one at a time, or run a schema file with `dovetail apply`",
            )),
            _ => Err(self.unexpected("the end of the statement")),
        }
    }

    pub fn peek(&self, ahead: usize) -> &Token {
        &self.parser.peek_nth_token_ref(ahead).token
    }

    /// Whether these unquoted words come next, in any letter case.
    pub fn at(&self, words: &[&str]) -> bool {
        words.iter().enumerate().all(|(ahead, expected)| {
            matches!(self.peek(ahead), Token::Word(word)
                if word.quote_style.is_none() && word.value.eq_ignore_ascii_case(expected))
        })
    }

    /// Reads all of `words` or none.
    pub fn take(&mut self, words: &[&str]) -> bool {
        let found = self.at(words);
        if found {
            words.iter().for_each(|_| self.parser.advance_token());
        }
        found
    }

    pub fn take_token(&mut self, token: &Token) -> bool {
        self.parser.consume_token(token)
    }

    pub fn expect(&mut self, word: &str) -> Result<()> {
        if self.take(&[word]) { Ok(()) } else { Err(self.unexpected(word)) }
    }

    pub fn expect_token(&mut self, token: &Token) -> Result<()> {
        if self.take_token(token) { Ok(()) } else { Err(self.unexpected(&format!("`{token}`"))) }
    }

    pub fn unexpected(&self, expected: &str) -> Error {
        let found = self.parser.peek_token_ref();
        let Location { line, column } = found.span.start;
        let error = Error::invalid(match &found.token {
            Token::EOF => format!("syntax error: expected {expected}, but the SQL ends"),
            // It may be a password.
            Token::SingleQuotedString(_) => {
                format!("syntax error: expected {expected}, found a string at line {line}, column {column}")
            }
            token => {
                format!("syntax error: expected {expected}, found `{token}` at line {line}, column {column}")
            }
        });
        error.at((line > 0).then_some(Place { line, column }))
    }

    /// A name, folded to lower case unless it is quoted.
    pub fn name(&mut self) -> Result<String> {
        let name = match self.peek(0) {
            // DataFusion folds only ASCII letters, and queries must find what is defined here.
            Token::Word(word) if word.quote_style.is_none() => word.value.to_ascii_lowercase(),
            Token::Word(word) => word.value.clone(),
            _ => return Err(self.unexpected("a name")),
        };
        self.parser.advance_token();
        Ok(name)
    }

    /// The name of a stream or a view, without its database or the schema `public`. It has parts in `system.rejects`.
    pub fn object_name(&mut self) -> Result<String> {
        let mut parts = vec![self.name()?];
        while self.take_token(&Token::Period) {
            parts.push(self.name()?);
        }
        Ok(match &parts[..] {
            [schema, name] | [_, schema, name] if schema == "public" => name.clone(),
            _ => parts.join("."),
        })
    }

    /// A string literal, or a name standing in for one.
    pub fn string(&mut self) -> Result<String> {
        match self.peek(0) {
            Token::DollarQuotedString(text) => {
                let text = text.value.clone();
                self.parser.advance_token();
                Ok(text)
            }
            Token::SingleQuotedString(_) | Token::EscapedStringLiteral(_) => {
                self.parser.parse_literal_string().map_err(syntax)
            }
            Token::Word(_) => self.name(),
            _ => Err(self.unexpected("a value in single quotes")),
        }
    }

    /// `(item, …)`, where a comma may follow the last item.
    pub fn list<T>(&mut self, item: impl Fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        self.expect_token(&Token::LParen)?;
        let mut items = Vec::new();
        while !self.take_token(&Token::RParen) {
            items.push(item(self)?);
            if !self.take_token(&Token::Comma) && *self.peek(0) != Token::RParen {
                return Err(self.unexpected("`,` or `)`"));
            }
        }
        Ok(items)
    }

    pub fn data_type(&mut self) -> Result<DataType> {
        match self.peek(0) {
            Token::Word(_) if !self.at(&["AS"]) => self.parser.parse_data_type().map_err(syntax),
            _ => Err(self.unexpected("the column's type")),
        }
    }

    pub fn query(&mut self) -> Result<Box<Query>> {
        let query = self.parser.parse_query().map_err(syntax)?;
        limits::check(&query)?;
        Ok(query)
    }

    pub fn expr(&mut self) -> Result<Expr> {
        let expr = self.parser.parse_expr().map_err(syntax)?;
        limits::check(&expr)?;
        Ok(expr)
    }

    /// Reads with `rule`, and returns the text that it passed over.
    pub fn text_of<T>(&mut self, rule: impl FnOnce(&mut Self) -> Result<T>) -> Result<String> {
        let start = self.parser.index();
        rule(self)?;
        Ok(self.text.of(start..self.parser.index()).to_owned())
    }
}

fn syntax(error: ParserError) -> Error {
    match error {
        ParserError::TokenizerError(message) | ParserError::ParserError(message) => {
            Error::invalid(format!("syntax error: {message}")).at(place_in(&message))
        }
        ParserError::RecursionLimitExceeded => limits::too_nested(),
    }
}

/// sqlparser gives a location only as the end of its message.
fn place_in(message: &str) -> Option<Place> {
    let (line, column) = message.rsplit_once(" at Line: ")?.1.split_once(", Column: ")?;
    Some(Place { line: line.parse().ok()?, column: column.parse().ok()? })
}
