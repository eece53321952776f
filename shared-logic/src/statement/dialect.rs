//! The grammar of queries: a part of sqlparser's generic dialect, with Postgres's operators and their precedence.
//!
//! Only `->` and `->>` bind more tightly than in Postgres, so that `'id ' || j ->> 'id'` needs no parentheses.

use std::any::TypeId;
use std::cell::Cell;

use datafusion::sql::sqlparser::ast::{BinaryOperator, Expr, UnaryOperator};
use datafusion::sql::sqlparser::dialect::{Dialect, GenericDialect, PostgreSqlDialect, Precedence};
use datafusion::sql::sqlparser::keywords::Keyword::{
    self, ASOF, DISTINCT, FROM, GLOBAL, IS, MATCH_CONDITION, NOT, NoKeyword, ON, TOP, VALUE,
};
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Whitespace};

#[derive(Debug, Default)]
pub(super) struct Grammar {
    /// How many more operands may be tried. The parser backtracks, and a mistake inside nested calls
    /// would otherwise cost time exponential in their depth.
    attempts: Cell<usize>,
    /// Whether the right operand of an arrow is being read, so that arrows have their precedence of Postgres.
    arrows_end: Cell<bool>,
}

impl Grammar {
    pub fn for_tokens(tokens: usize) -> Self {
        Self { attempts: Cell::new(10_000 + 4 * tokens), ..Self::default() }
    }

    pub fn gave_up(&self) -> bool {
        self.attempts.get() == 0
    }

    /// Takes an operator, and then all that binds more tightly than it does in Postgres. An arrow ends that.
    fn operand_after(&self, parser: &mut Parser) -> Result<Expr, ParserError> {
        let is_xor = parser.next_token().token == Token::Sharp;
        let outer = self.arrows_end.replace(!is_xor);
        let operand = parser.parse_subexpr(self.prec_value(Precedence::PgOther));
        self.arrows_end.set(outer);
        operand
    }
}

/// Mends some things that the tokenizer reads as other databases do.
///
/// `value` and `top` become ordinary names: as keywords they break `sum(CASE value WHEN …)` and `SELECT top FROM …`.
/// And `?` is an operator of JSON, with `?|` and `?&`.
pub(super) fn retokenize(tokens: &mut [TokenWithSpan]) {
    for index in 0..tokens.len() {
        let (token, rest) = tokens[index..].split_first_mut().expect("the index is within the tokens");
        match (&mut token.token, rest.first_mut().map(|next| &mut next.token)) {
            (Token::Word(word), _) if matches!(word.keyword, VALUE | TOP) => word.keyword = NoKeyword,
            (Token::Placeholder(text), Some(next @ (Token::Pipe | Token::Ampersand))) if text == "?" => {
                token.token = if *next == Token::Pipe { Token::QuestionPipe } else { Token::QuestionAnd };
                *next = Token::Whitespace(Whitespace::Space);
            }
            (Token::Placeholder(text), _) if text == "?" => token.token = Token::Question,
            _ => {}
        }
    }
    respell_as_of(tokens);
}

/// The parser knows one form of `ASOF JOIN`, and no outer one. But it lets `GLOBAL` mark any join, so `ASOF` becomes that,
/// and a real `global` an ordinary name. `MATCH_CONDITION (a) ON b` becomes `ON (a) AND b`.
fn respell_as_of(tokens: &mut [TokenWithSpan]) {
    let keyword = |token: &Token| if let Token::Word(word) = token { word.keyword } else { NoKeyword };
    let significant = tokens
        .iter_mut()
        .map(|token| &mut token.token)
        .filter(|token| !matches!(token, Token::Whitespace(_)));
    // The depth of parentheses, and that at which a `MATCH_CONDITION` is open.
    let (mut tokens, mut depth, mut matching) = (significant.peekable(), 0_isize, None);
    while let Some(token) = tokens.next() {
        let next = tokens.peek_mut();
        let opens_join = next.as_ref().is_some_and(|next| {
            matches!(
                keyword(next),
                Keyword::JOIN | Keyword::LEFT | Keyword::INNER | Keyword::RIGHT | Keyword::FULL
            )
        });
        match token {
            Token::Word(word) if word.keyword == ASOF => {
                word.keyword = if opens_join { GLOBAL } else { NoKeyword }
            }
            Token::Word(word) if word.keyword == GLOBAL => word.keyword = NoKeyword,
            Token::Word(word)
                if word.keyword == MATCH_CONDITION && next.is_some_and(|next| **next == Token::LParen) =>
            {
                (word.keyword, matching) = (ON, Some(depth));
            }
            Token::LParen => depth += 1,
            Token::RParen => {
                depth -= 1;
                if matching.take_if(|open| *open == depth).is_some()
                    && let Some(Token::Word(word)) = tokens.peek_mut().map(|next| &mut **next)
                    && word.keyword == ON
                {
                    word.keyword = Keyword::AND;
                }
            }
            _ => {}
        }
    }
}

macro_rules! enable {
    ($($feature:ident)*) => { $(fn $feature(&self) -> bool { true })* };
}

impl Dialect for Grammar {
    fn dialect(&self) -> TypeId {
        GenericDialect.dialect()
    }

    fn is_delimited_identifier_start(&self, c: char) -> bool {
        GenericDialect.is_delimited_identifier_start(c)
    }

    fn is_identifier_start(&self, c: char) -> bool {
        GenericDialect.is_identifier_start(c)
    }

    fn is_identifier_part(&self, c: char) -> bool {
        GenericDialect.is_identifier_part(c)
    }

    fn prec_value(&self, precedence: Precedence) -> u8 {
        PostgreSqlDialect {}.prec_value(precedence)
    }

    fn get_next_precedence(&self, parser: &Parser) -> Option<Result<u8, ParserError>> {
        match parser.peek_token_ref().token {
            Token::Arrow | Token::LongArrow if !self.arrows_end.get() => {
                Some(Ok(self.prec_value(Precedence::DoubleColon) - 1))
            }
            _ => PostgreSqlDialect {}.get_next_precedence(parser),
        }
    }

    fn parse_prefix(&self, parser: &mut Parser) -> Option<Result<Expr, ParserError>> {
        self.attempts.set(self.attempts.get().saturating_sub(1));
        if self.gave_up() {
            return Some(Err(ParserError::RecursionLimitExceeded));
        }
        // `-2 ^ 2` is 4, and `~1 + 1` is -3.
        let (op, precedence) = match parser.peek_token_ref().token {
            Token::Minus => (UnaryOperator::Minus, self.prec_value(Precedence::AtTz)),
            Token::Tilde => (UnaryOperator::BitwiseNot, self.prec_value(Precedence::PgOther)),
            _ => return None,
        };
        parser.advance_token();
        Some(parser.parse_subexpr(precedence).map(|operand| Expr::UnaryOp { op, expr: Box::new(operand) }))
    }

    fn parse_infix(
        &self,
        parser: &mut Parser,
        left: &Expr,
        precedence: u8,
    ) -> Option<Result<Expr, ParserError>> {
        let is_text = matches!(parser.peek_nth_token_ref(1).token, Token::SingleQuotedString(_));
        let op = match parser.peek_token_ref().token {
            Token::Sharp => Some(BinaryOperator::PGBitwiseXor),
            // `j -> i + 1` is an item at `i + 1`.
            Token::Arrow if !is_text => Some(BinaryOperator::Arrow),
            Token::LongArrow if !is_text => Some(BinaryOperator::LongArrow),
            _ => None,
        };
        let is_distinct = op.is_none() && parser.parse_keywords(&[IS, DISTINCT, FROM]);
        if op.is_none() && !is_distinct && !parser.parse_keywords(&[IS, NOT, DISTINCT, FROM]) {
            return None;
        }
        // Cloning recurses, so the operand must be known to be shallow.
        if super::limits::check(left).is_err() {
            return Some(Err(ParserError::RecursionLimitExceeded));
        }
        let left = Box::new(left.clone());
        Some(match op {
            Some(op) => {
                self.operand_after(parser).map(|right| Expr::BinaryOp { left, op, right: Box::new(right) })
            }
            None if is_distinct => {
                parser.parse_subexpr(precedence).map(|right| Expr::IsDistinctFrom(left, Box::new(right)))
            }
            None => {
                parser.parse_subexpr(precedence).map(|right| Expr::IsNotDistinctFrom(left, Box::new(right)))
            }
        })
    }

    enable! {
        allow_extract_custom
        allow_extract_single_quotes
        support_map_literal_syntax
        supports_array_typedef_with_brackets
        supports_bitwise_shift_operators
        supports_comma_separated_trim
        supports_dictionary_syntax
        supports_empty_projections
        supports_extract_comma_syntax
        supports_filter_during_aggregation
        supports_from_first_select
        supports_group_by_expr
        supports_left_associative_joins_without_parens
        supports_limit_comma
        supports_nested_comments
        supports_parens_around_table_factor
        supports_pipe_operator
        supports_projection_trailing_commas
        supports_select_wildcard_except
        supports_select_wildcard_exclude
        supports_select_wildcard_replace
        supports_string_escape_constant
        supports_struct_literal
        supports_unicode_string_literal
        supports_values_as_table_factor
        supports_window_clause_named_window_reference
        supports_window_function_null_treatment_arg
    }
}
