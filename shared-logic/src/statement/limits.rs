//! The limits on SQL text. Syntax trees and plans are cloned, compared and dropped by recursion, so
//! their depth must be bounded before anything else sees them.
//!
//! The parser bounds its own recursion, but builds `a + b + c…` and `… UNION … UNION …` in loops, as
//! trees of any depth. Those are measured afterwards, in a walk that also refuses whatever writes.

use std::collections::HashMap;
use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{Expr, Query, Select, SetExpr, Statement, TableFactor, Visit, Visitor};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};
use itertools::Itertools;

use super::dialect::Grammar;
use crate::{Error, ErrorKind, Result};

/// The length of a statement or a script.
pub const MAX_BYTES: usize = 4 << 20;
/// Brackets, calls and subqueries inside one another.
pub const MAX_NESTING: usize = 64;
/// The depth of an expression, where each operator of a chain counts as a level.
pub const MAX_DEPTH: usize = 256;
/// Tables, subqueries in `FROM` and set operations. A `WITH` query counts in full wherever it is used.
pub const MAX_TABLES: usize = 256;
/// The stack on which SQL within these limits can be parsed, planned and run, even in a debug build.
pub const STACK_BYTES: usize = 16 << 20;

/// What a server takes from its clients. Stored definitions need only be within [`MAX_BYTES`] and
/// [`MAX_NESTING`], so that a lower setting breaks no view.
#[derive(Clone, Copy, Debug)]
pub struct SqlLimits {
    pub bytes: usize,
    pub nesting: usize,
}

impl SqlLimits {
    pub fn admit(self, sql: &str) -> Result<()> {
        check_length(sql, self.bytes)?;
        // Most statements have too few brackets to be worth a second reading.
        if sql.bytes().filter(|byte| b"([{".contains(byte)).count() <= self.nesting {
            return Ok(());
        }
        // Text that has no tokens is left to the parser, which says where it is at fault.
        let tokens = Tokenizer::new(&Grammar::default(), sql).tokenize().unwrap_or_default();
        check_tokens(tokens.iter().filter(|token| !matches!(token, Token::Whitespace(_))), self.nesting)
    }
}

pub(super) fn check_length(sql: &str, limit: usize) -> Result<()> {
    if sql.len() <= limit {
        return Ok(());
    }
    let message = format!(
        "the SQL is {} bytes long, and the limit is {limit} (--max-sql-size): split it, or send long lists \
         of values to a stream",
        sql.len()
    );
    Err(Error::new(ErrorKind::TooLarge, message))
}

pub(super) fn too_nested() -> Error {
    nested_beyond(MAX_NESTING)
}

fn nested_beyond(limit: usize) -> Error {
    let message = format!(
        "the SQL is nested too deeply (--max-sql-nesting allows {limit} levels): check its brackets, or move \
         inner parts into WITH queries or views"
    );
    Error::new(ErrorKind::TooLarge, message)
}

/// Refuses the nesting that the parser follows without counting: of brackets in types, of
/// `ARRAY<ARRAY<…>>` and `INT[][]…`, and of `INTERVAL INTERVAL …`.
pub(super) fn check_tokens<'a>(tokens: impl Iterator<Item = &'a Token>, limit: usize) -> Result<()> {
    let is = |token: &Token, keyword| matches!(token, Token::Word(word) if word.keyword == keyword);
    let (mut open, mut unbracketed) = (0_usize, 0);
    for (first, second, third) in tokens.tuple_windows() {
        match first {
            Token::LParen | Token::LBracket | Token::LBrace => open += 1,
            Token::RParen | Token::RBracket | Token::RBrace => open = open.saturating_sub(1),
            _ => {}
        }
        let nests = (*second == Token::Lt && (is(first, Keyword::ARRAY) || is(first, Keyword::STRUCT)))
            || (is(first, Keyword::INTERVAL) && is(second, Keyword::INTERVAL))
            || matches!(
                (first, second, third),
                (Token::RBracket, Token::LBracket, Token::RBracket | Token::Number(..))
            );
        unbracketed += usize::from(nests);
        if open > limit || unbracketed > MAX_NESTING {
            return Err(nested_beyond(limit));
        }
    }
    Ok(())
}

/// Refuses a tree that is too deep, or that does more than read.
pub(super) fn check(tree: &impl Visit) -> Result<()> {
    tree.visit(&mut Measure::default()).break_value().map_or(Ok(()), Err)
}

#[derive(Default)]
struct Measure {
    depth: usize,
    tables: usize,
    /// The `WITH` queries met so far, by address: each one's name, and `tables` when it was entered.
    definitions: HashMap<*const Query, (String, usize)>,
    /// The tables behind the name of a `WITH` query.
    sizes: HashMap<String, usize>,
}

impl Measure {
    fn add_tables(&mut self, count: usize) -> ControlFlow<Error> {
        self.tables += count;
        if self.tables <= MAX_TABLES {
            return ControlFlow::Continue(());
        }
        let message = format!(
            "the query has more than {MAX_TABLES} tables, subqueries and set operations: write constant \
             rows as one VALUES list, or split the query"
        );
        ControlFlow::Break(Error::new(ErrorKind::TooLarge, message))
    }
}

/// The levels that an expression adds to a plan. A path is flat as syntax, but planned step by step.
fn levels(expr: &Expr) -> usize {
    match expr {
        Expr::CompoundFieldAccess { access_chain, .. } => access_chain.len(),
        Expr::CompoundIdentifier(parts) => parts.len().saturating_sub(1),
        _ => 1,
    }
}

impl Visitor for Measure {
    type Break = Error;

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<Error> {
        self.depth += levels(expr);
        if self.depth <= MAX_DEPTH {
            return ControlFlow::Continue(());
        }
        let message = format!(
            "an expression chains or nests more than {MAX_DEPTH} operators: use IN (…) for a list of \
             values, or group the terms in brackets"
        );
        ControlFlow::Break(Error::new(ErrorKind::TooLarge, message))
    }

    fn post_visit_expr(&mut self, expr: &Expr) -> ControlFlow<Error> {
        self.depth -= levels(expr);
        ControlFlow::Continue(())
    }

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<Error> {
        if let Some((_, entered)) = self.definitions.get_mut(&std::ptr::from_ref(query)) {
            *entered = self.tables;
        }
        for cte in query.with.iter().flat_map(|with| &with.cte_tables) {
            self.definitions.insert(&raw const *cte.query, (cte.alias.name.value.to_lowercase(), 0));
        }
        let mut bodies = vec![&*query.body];
        while let Some(body) = bodies.pop() {
            if let SetExpr::SetOperation { left, right, .. } = body {
                self.add_tables(1)?;
                bodies.extend([&**left, &**right]);
            }
        }
        self.add_tables(query.pipe_operators.len())
    }

    fn post_visit_query(&mut self, query: &Query) -> ControlFlow<Error> {
        if let Some((name, entered)) = self.definitions.remove(&std::ptr::from_ref(query)) {
            let size = self.sizes.entry(name).or_default();
            *size = (self.tables - entered).max(*size);
            self.tables = entered;
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, table: &TableFactor) -> ControlFlow<Error> {
        let behind = match table {
            TableFactor::Table { name, .. } => {
                let name = name.0.first().and_then(|part| part.as_ident());
                name.and_then(|name| self.sizes.get(&name.value.to_lowercase())).copied()
            }
            _ => None,
        };
        self.add_tables(1 + behind.unwrap_or(0))
    }

    fn pre_visit_select(&mut self, select: &Select) -> ControlFlow<Error> {
        if select.into.is_none() {
            return ControlFlow::Continue(());
        }
        ControlFlow::Break(Error::invalid(
            "SELECT INTO is not supported: use CREATE MATERIALIZED VIEW … AS SELECT",
        ))
    }

    fn pre_visit_statement(&mut self, _: &Statement) -> ControlFlow<Error> {
        ControlFlow::Break(Error::invalid(
            "a query can only read: INSERT, UPDATE, DELETE and MERGE are not supported inside one",
        ))
    }
}
