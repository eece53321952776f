//! Calls by name: of a scalar function, an aggregate, a window function or a function that gives rows.

use datafusion::logical_expr::expr::NullTreatment;
use datafusion::logical_expr::{Expr, SortExpr};
use datafusion::sql::sqlparser::ast::{
    self, Expr as Sql, FunctionArg, FunctionArgExpr, FunctionArgumentClause, FunctionArguments,
};
use itertools::Itertools;

use super::names::{folded, parts};
use super::relation::has;
use super::scope::{Clause, Scope};
use super::values::unsupported;
use super::{grouping, windows};
use crate::Result;
use crate::meaning::aggregates::{self, Clauses};
use crate::meaning::calls::{Call, scalar};
use crate::meaning::casts::settled;
use crate::meaning::functions::Function;
use crate::meaning::{Typed, arrays, builtin, logic, refuse};

/// The names that the arguments of `make_interval` may be given by.
const INTERVAL_PARTS: [&str; 7] = ["years", "months", "weeks", "days", "hours", "mins", "secs"];

/// The arguments of a call, if they are all expressions without names.
pub(super) fn plain_arguments(call: &ast::Function) -> Option<Vec<&Sql>> {
    let FunctionArguments::List(list) = &call.args else { return None };
    let plain = list.args.iter().map(|arg| match arg {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => Some(expr),
        _ => None,
    });
    plain.collect()
}

pub(super) fn function_name(name: &ast::ObjectName) -> Result<String> {
    match &parts(name)[..] {
        [name] => Ok(name.clone()),
        [schema, name] if schema == "pg_catalog" || schema == "public" => Ok(name.clone()),
        _ => refuse!("there is no function {name}()"),
    }
}

impl Scope<'_> {
    pub fn function(&self, call: &ast::Function) -> Result<Typed> {
        if let Some(claim) = self.claim(call) {
            return claim;
        }
        let (context, name) = (self.context, &*function_name(&call.name)?);
        let (args, has_clauses) = match &call.args {
            _ if call.parameters != FunctionArguments::None => return Err(unsupported(call)),
            FunctionArguments::Subquery(query) if name == "array" => return self.array_subquery(query),
            FunctionArguments::Subquery(_) => return Err(unsupported(call)),
            FunctionArguments::None => (&[][..], false),
            FunctionArguments::List(list) => {
                (&list.args[..], list.duplicate_treatment.is_some() || !list.clauses.is_empty())
            }
        };
        let registered = self.resolver.registered(name);
        if let Some(window) = &call.over {
            self.clause.require(self.clause.windows, &format!("a window function, such as {name}()"))?;
            let inner =
                self.at(Clause { name: "a window function", windows: false, sets: false, ..self.clause });
            let clauses = Clauses { window: Some(inner.window(window)?), ..inner.clauses(call)? };
            if !clauses.order.is_empty() || clauses.within_group.is_some() {
                refuse!("a window function takes its ORDER BY in OVER (…)");
            }
            let call = Call { context, name, args: &inner.arguments(name, args)? };
            return match registered {
                Some(Function::Aggregate(function)) => aggregates::registered(&call, function, &clauses),
                _ => windows::call(&call, &clauses),
            };
        }
        if let Some(Function::Aggregate(function)) = registered {
            self.clause.require(self.clause.aggregates, &format!("an aggregate, such as {name}()"))?;
            let inner = self.at(Clause::row_wise("an aggregate"));
            let args = &inner.arguments(name, args)?;
            return aggregates::registered(&Call { context, name, args }, function, &inner.clauses(call)?);
        }
        if name == "grouping" {
            self.clause.require(self.clause.aggregates, "grouping()")?;
            return Ok(grouping::marked(self.at(Clause::row_wise("grouping()")).arguments(name, args)?));
        }
        if registered.is_none() && aggregates::is_aggregate(name) {
            self.clause.require(self.clause.aggregates, &format!("an aggregate, such as {name}()"))?;
            return self.at(Clause::row_wise("an aggregate")).aggregate(name, args, call);
        }
        if has_clauses
            || call.filter.is_some()
            || call.null_treatment.is_some()
            || !call.within_group.is_empty()
        {
            refuse!("{name}() is no aggregate, so it takes no DISTINCT, ORDER BY, FILTER or WITHIN GROUP");
        }
        if let Some(Function::Scalar(function)) = registered {
            return builtin::invoke(&Call { context, name, args: &self.arguments(name, args)? }, function);
        }
        if windows::is_window_function(name) {
            refuse!("{name}() is a window function, so it needs OVER (…)");
        }
        let args = &self.arguments(name, args)?;
        match arrays::rows(&Call { context, name, args })? {
            Some(columns) => self.set_of(name, columns),
            // As in Postgres, a built-in function comes first.
            None => {
                scalar(context, name, args).or_else(|error| match self.resolver.catalog.functions.get(name) {
                    Some(function) => self.defined_function(function, args),
                    None => Err(error),
                })
            }
        }
    }

    pub fn arguments(&self, function: &str, args: &[FunctionArg]) -> Result<Vec<Typed>> {
        let mut values = Vec::new();
        for arg in args {
            match arg {
                FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => values.push(self.value(expr)?),
                FunctionArg::Unnamed(FunctionArgExpr::Wildcard) if function == "count" && args.len() == 1 => {
                }
                FunctionArg::Named { name, arg: FunctionArgExpr::Expr(expr), .. }
                    if function == "make_interval" =>
                {
                    let Some(index) = INTERVAL_PARTS.iter().position(|part| *part == folded(name)) else {
                        refuse!(
                            "make_interval() has no argument {name}; it has {}",
                            INTERVAL_PARTS.join(", ")
                        );
                    };
                    values.resize(values.len().max(index + 1), Typed::literal(0));
                    values[index] = self.value(expr)?;
                }
                _ => refuse!(
                    "{function}() cannot take the argument {arg}: give it plain values, in their order"
                ),
            }
        }
        Ok(values)
    }

    fn aggregate(&self, name: &str, args: &[FunctionArg], call: &ast::Function) -> Result<Typed> {
        let (args, mut clauses) = (&self.arguments(name, args)?, self.clauses(call)?);
        let mentions = |test: fn(&Expr) -> bool| args.iter().any(|arg| has(&arg.expr, test));
        if mentions(|part| matches!(part, Expr::OuterReferenceColumn(..)))
            && !mentions(|part| matches!(part, Expr::Column(_)))
        {
            refuse!("{name}() is only of an outer query's columns: compute it in that query");
        }
        if aggregates::is_order_dependent(name) {
            self.resolver.wants_arrival.set(true);
            clauses.order.extend(self.from.order.keys.iter().cloned());
            clauses.has_ties = !self.from.order.is_complete;
        }
        aggregates::call(&Call { context: self.context, name, args }, &clauses)
    }

    fn clauses(&self, call: &ast::Function) -> Result<Clauses> {
        let filter = call.filter.as_ref().map(|filter| self.condition(filter, "FILTER")).transpose()?;
        let (mut clauses, mut nulls) = (Clauses { filter, ..Clauses::default() }, call.null_treatment);
        if let FunctionArguments::List(list) = &call.args {
            clauses.distinct = list.duplicate_treatment == Some(ast::DuplicateTreatment::Distinct);
            for clause in &list.clauses {
                match clause {
                    FunctionArgumentClause::IgnoreOrRespectNulls(treatment) => nulls = Some(*treatment),
                    FunctionArgumentClause::OrderBy(keys) => clauses.order = self.sort_keys(keys)?,
                    _ => return Err(unsupported(clause)),
                }
            }
        }
        clauses.nulls =
            (nulls == Some(ast::NullTreatment::IgnoreNulls)).then_some(NullTreatment::IgnoreNulls);
        clauses.within_group = match &call.within_group[..] {
            [] => None,
            [key] => Some((settled(self.context, self.value(&key.expr)?)?, key.options.asc.unwrap_or(true))),
            _ => refuse!("WITHIN GROUP takes one value to order by"),
        };
        Ok(clauses)
    }

    pub fn sort_keys(&self, keys: &[ast::OrderByExpr]) -> Result<Vec<SortExpr>> {
        keys.iter().map(|key| self.sort_key(self.value(&key.expr)?, &key.options)).try_collect()
    }

    /// NULL is greater than every value, unless the query says otherwise.
    pub fn sort_key(&self, value: Typed, options: &ast::OrderByOptions) -> Result<SortExpr> {
        let is_ascending = options.asc.unwrap_or(true);
        let key = logic::comparable(settled(self.context, value)?).expr;
        Ok(key.sort(is_ascending, options.nulls_first.unwrap_or(!is_ascending)))
    }
}
