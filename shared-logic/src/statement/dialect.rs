//! The grammar of queries: the part of sqlparser's generic dialect that DataFusion can plan, with two
//! operators bound as their users mean them.
//!
//! The generic dialect reads `a ->> 'x' = 'y'` as `a ->> ('x' = 'y')`, and `a IS DISTINCT FROM b AND c`
//! as `a IS DISTINCT FROM (b AND c)`.

use std::any::TypeId;
use std::cell::Cell;

use datafusion::sql::sqlparser::ast::Expr;
use datafusion::sql::sqlparser::dialect::{Dialect, GenericDialect, Precedence};
use datafusion::sql::sqlparser::keywords::Keyword::{DISTINCT, FROM, IS, NOT, NoKeyword, TOP, VALUE};
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::Token;

#[derive(Debug, Default)]
pub(super) struct Grammar {
    /// How many more operands may be tried. The parser backtracks, and a mistake inside nested calls
    /// would otherwise cost time exponential in their depth.
    attempts: Cell<usize>,
}

impl Grammar {
    pub fn for_tokens(tokens: usize) -> Self {
        Self { attempts: Cell::new(10_000 + 4 * tokens) }
    }

    pub fn gave_up(&self) -> bool {
        self.attempts.get() == 0
    }
}

/// Makes `value` and `top` ordinary names. As keywords they start nothing that DataFusion can plan but named
/// arguments, and they break `sum(CASE value WHEN …)` and `SELECT top FROM …`.
pub(super) fn free_name(token: &mut Token) {
    if let Token::Word(word) = token
        && matches!(word.keyword, VALUE | TOP)
    {
        word.keyword = NoKeyword;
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

    fn get_next_precedence(&self, parser: &Parser) -> Option<Result<u8, ParserError>> {
        matches!(parser.peek_token_ref().token, Token::Arrow | Token::LongArrow)
            .then(|| Ok(self.prec_value(Precedence::DoubleColon) - 1))
    }

    fn parse_prefix(&self, _: &mut Parser) -> Option<Result<Expr, ParserError>> {
        self.attempts.set(self.attempts.get().saturating_sub(1));
        self.gave_up().then_some(Err(ParserError::RecursionLimitExceeded))
    }

    fn parse_infix(
        &self,
        parser: &mut Parser,
        left: &Expr,
        precedence: u8,
    ) -> Option<Result<Expr, ParserError>> {
        let comparison = if parser.parse_keywords(&[IS, DISTINCT, FROM]) {
            Expr::IsDistinctFrom
        } else if parser.parse_keywords(&[IS, NOT, DISTINCT, FROM]) {
            Expr::IsNotDistinctFrom
        } else {
            return None;
        };
        // Cloning recurses, so the operand must be known to be shallow.
        if super::limits::check(left).is_err() {
            return Some(Err(ParserError::RecursionLimitExceeded));
        }
        Some(
            parser.parse_subexpr(precedence).map(|right| comparison(Box::new(left.clone()), Box::new(right))),
        )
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
