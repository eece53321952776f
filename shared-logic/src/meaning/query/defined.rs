//! Calls of the functions that users define in SQL. Each becomes its body, with the arguments in place of the parameters:
//!
//! ```text
//! sum(gross(price * 2))   ►   sum(round(price * 2 * 1.19, 2))
//! ```
//!
//! As in Postgres, the lengths and scales of a function's types are ignored, and an argument is only ever widened.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;

use datafusion::logical_expr::{Expr, ident, when};
use datafusion::sql::sqlparser::ast::{self, DataType, ExactNumberInfo, Expr as Sql, Value};
use itertools::Itertools;

use super::relation::{Named, Relation};
use super::scope::{Clause, Scope, Text};
use super::{Resolver, folded, windows};
use crate::catalog::Function;
use crate::meaning::calls::{Call, scalar};
use crate::meaning::casts::{explicit, type_named};
use crate::meaning::types::Class;
use crate::meaning::{Context, Type, Typed, aggregates, count_nodes, fold, refuse};
use crate::{Result, statement};

/// Functions may call functions this deep.
const MAX_DEPTH: usize = 64;

impl Resolver<'_> {
    /// Checks a definition, and returns the functions in SQL that its body names.
    pub fn function(&self, context: &Context, function: &Function) -> Result<BTreeSet<String>> {
        let name = &function.name;
        let argument = |(parameter, kind): &(String, String)| {
            Ok(Typed::new(ident(parameter), type_named(&bare_type(kind)?)?))
        };
        let args: Vec<_> = function.parameters.iter().map(argument).collect::<Result<_>>()?;
        let is_taken = self.registered(name).is_some()
            || aggregates::is_aggregate(name)
            || windows::is_window_function(name);
        if is_taken || name == "claim" || scalar(context, name, &args).is_ok() {
            refuse!("there is such a function already, which every call would mean: choose another name");
        }
        let (nothing, pinned, body) =
            (Relation::one_row(), BTreeMap::new(), statement::parse_expr(&function.body)?);
        let text = Text::new(&body, &pinned, 0);
        Ok(Scope::new(self, context, &text, &nothing).inlined_call(function, args)?.1)
    }
}

impl Scope<'_> {
    pub fn defined_function(&self, function: &Function, args: &[Typed]) -> Result<Typed> {
        let call = Call { context: self.context, name: &function.name, args };
        if args.len() != function.parameters.len() {
            return Err(call.mismatch());
        }
        let mut values = Vec::new();
        for (arg, (parameter, kind)) in args.iter().zip(&function.parameters) {
            let kind = bare_type(kind)?;
            let wanted = type_named(&kind)?;
            if !widens(&arg.kind, &wanted) {
                let advice = if arg.class() == Class::Instant { ", or declare it TIMESTAMPTZ" } else { "" };
                refuse!(
                    "{}() takes a {kind} for {parameter}, and not a {}: cast the argument{advice}",
                    function.name,
                    arg.kind
                );
            } else if arg.expr.is_volatile() {
                refuse!(
                    "{}() may read an argument twice, so that cannot be random: compute it in a subquery",
                    function.name
                );
            }
            values.push(explicit(self.context, arg.clone(), &kind)?);
        }
        self.text.mentions.borrow_mut().functions.insert(function.name.clone());
        Ok(self.inlined_call(function, values).map_err(|error| error.at(None))?.0)
    }

    /// The function's value for arguments of its own types, and the functions that it calls.
    fn inlined_call(&self, function: &Function, args: Vec<Typed>) -> Result<(Typed, BTreeSet<String>)> {
        if self.text.depth >= MAX_DEPTH {
            refuse!(
                "{}() calls itself, or functions call each other more than {MAX_DEPTH} deep",
                function.name
            );
        }
        let (mut body, names) = (
            statement::parse_expr(&function.body)?,
            function.parameters.iter().map(|it| &it.0).collect_vec(),
        );
        let (sizes, mut copied) = (args.iter().map(|arg| count_nodes(&arg.expr)).collect_vec(), 0);
        let _: ControlFlow<()> = ast::visit_expressions_mut(&mut body, |part| {
            let index = match &*part {
                Sql::Identifier(name) => names.iter().position(|known| **known == folded(name)),
                Sql::Value(value) if let Value::Placeholder(number) = &value.value => {
                    number[1..].parse::<usize>().ok().and_then(|number| number.checked_sub(1))
                }
                _ => None,
            };
            copied += 1;
            if let Some(index) = index.filter(|&index| index < names.len()) {
                (*part, copied) =
                    (Sql::Identifier(ast::Ident::with_quote('"', names[index])), copied + sizes[index]);
            }
            ControlFlow::Continue(())
        });
        self.context.spend(copied)?;

        let columns = names.iter().zip(&args).map(|(name, arg)| Named::new(name, arg.clone())).collect();
        let (parameters, pinned) = (Relation::new(self.from.plan.clone(), columns), BTreeMap::new());
        let text = Text::new(&body, &pinned, self.text.depth + 1);
        let scope = Scope::new(self.resolver, self.context, &text, &parameters);
        let value = scope.at(Clause { subqueries: false, ..Clause::row_wise("a function") }).value(&body)?;
        let mut value = explicit(self.context, value, &bare_type(&function.returns)?)?;
        let known = args.into_iter().map(|arg| arg.expr.is_not_null()).reduce(Expr::and);
        if let Some(known) = known.filter(|_| function.is_strict) {
            value.expr = fold(when(known, value.expr).end()?);
        }
        Ok((value, text.mentions.take().functions))
    }
}

/// A type without its length or scale.
fn bare_type(written: &str) -> Result<DataType> {
    use DataType::*;
    Ok(match statement::parse_type(written)? {
        Numeric(_) | Decimal(_) | Dec(_) => Numeric(ExactNumberInfo::None),
        Varchar(_) | CharacterVarying(_) | CharVarying(_) | Char(_) | Character(_) | Uuid => Text,
        Timestamp(_, zone) => Timestamp(None, zone),
        Time(_, zone) => Time(None, zone),
        other => other,
    })
}

fn widens(from: &Type, to: &Type) -> bool {
    use Class::*;
    match (from.class(), to.class()) {
        (Integer, Integer) | (Float, Float) => from.data.primitive_width() <= to.data.primitive_width(),
        (Unknown, _)
        | (Integer, Numeric | Float)
        | (Numeric, Float)
        | (Date, WallClock | Instant)
        | (WallClock, Instant) => true,
        (from, to) => from == to,
    }
}
