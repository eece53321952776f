//! `CREATE FUNCTION`, in both of Postgres's forms for a function in SQL:
//!
//! ```sql
//! CREATE FUNCTION gross(net NUMERIC) RETURNS NUMERIC RETURN round(net * 1.19, 2)
//! CREATE FUNCTION gross(NUMERIC) RETURNS NUMERIC AS $$ SELECT round($1 * 1.19, 2) $$ LANGUAGE SQL
//! ```

use datafusion::sql::sqlparser::tokenizer::Token;
use itertools::Itertools;

use super::reader::{self, Reader};
use crate::catalog::Function;
use crate::{Error, Result};

/// They promise Postgres what Dovetail finds out by itself.
const HINTS: [&[&str]; 6] = [
    &["LANGUAGE", "SQL"],
    &["IMMUTABLE"],
    &["STABLE"],
    &["VOLATILE"],
    &["PARALLEL", "SAFE"],
    &["CALLED", "ON", "NULL", "INPUT"],
];

pub(super) fn function(reader: &mut Reader) -> Result<Function> {
    let mut function = Function { name: reader.object_name()?, ..Function::default() };
    let parameters = reader.list(parameter)?.into_iter().zip(1..);
    function.parameters = parameters
        .map(|((name, kind), number)| (name.unwrap_or_else(|| format!("${number}")), kind))
        .collect();
    if let Some(name) = function.parameters.iter().map(|(name, _)| name).duplicates().next() {
        return Err(Error::invalid(format!("two parameters are named {name}: rename one")));
    }
    reader.expect("RETURNS")?;
    function.returns = reader.text_of(Reader::data_type)?;
    loop {
        if reader.take(&["STRICT"]) || reader.take(&["RETURNS", "NULL", "ON", "NULL", "INPUT"]) {
            function.is_strict = true;
        } else if function.body.is_empty() && reader.take(&["RETURN"]) {
            function.body = reader.text_of(Reader::expr)?;
        } else if function.body.is_empty() && reader.take(&["AS"]) {
            function.body = reader::read(&reader.string()?, |body| {
                body.expect("SELECT")?;
                body.text_of(Reader::expr)
            })
            .map_err(|error| error.at(None).within("the body of a function is SELECT and one expression"))?;
        } else if !HINTS.iter().any(|hint| reader.take(hint)) {
            return match function.body.is_empty() {
                true => Err(reader.unexpected("RETURN and an expression in SQL")),
                false => Ok(function),
            };
        }
    }
}

pub(super) fn parameter(reader: &mut Reader) -> Result<(Option<String>, String)> {
    let is_a_type = !matches!(reader.peek(1), Token::Word(_))
        || [
            ["DOUBLE", "PRECISION"],
            ["CHARACTER", "VARYING"],
            ["TIMESTAMP", "WITH"],
            ["TIMESTAMP", "WITHOUT"],
        ]
        .iter()
        .any(|words| reader.at(words));
    Ok(((!is_a_type).then(|| reader.name()).transpose()?, reader.text_of(Reader::data_type)?))
}
