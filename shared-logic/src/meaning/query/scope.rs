//! What a part of a query can see, and what a name means there.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::datatypes::Field;
use datafusion::logical_expr::{Expr, ExprSchemable};
use datafusion::sql::sqlparser::ast;
use itertools::Itertools;

use super::relation::{Named, Relation, Visibility, has, replace};
use super::with::Definitions;
use super::{Mentions, Resolver};
use crate::catalog::{StreamId, hidden};
use crate::meaning::{Context, Typed, refuse};
use crate::{Error, Result};

/// The text of one query or view.
pub(super) struct Text<'a> {
    pub pinned: &'a BTreeMap<StreamId, usize>,
    /// How many views lie between it and the statement.
    pub depth: usize,
    /// The hidden columns that it names.
    pub hidden: Vec<&'static str>,
    pub mentions: RefCell<Mentions>,
}

impl<'a> Text<'a> {
    pub fn new(syntax: &impl ast::Visit, pinned: &'a BTreeMap<StreamId, usize>, depth: usize) -> Self {
        let mut named = Vec::new();
        let _: ControlFlow<()> = ast::visit_expressions(syntax, |expr| {
            let name = match expr {
                ast::Expr::Identifier(name) => Some(name),
                ast::Expr::CompoundIdentifier(names) => names.last(),
                _ => None,
            };
            named.extend(name.filter(|name| name.value.starts_with('_')).map(super::folded));
            ControlFlow::Continue(())
        });
        let is_named = |column: &&str| *column != hidden::ORDER && named.iter().any(|name| name == column);
        Self {
            pinned,
            depth,
            hidden: hidden::ALL.into_iter().filter(is_named).collect(),
            mentions: RefCell::default(),
        }
    }
}

/// What may stand in a clause, beside functions of one row.
#[derive(Clone, Copy)]
pub(super) struct Clause {
    pub name: &'static str,
    pub aggregates: bool,
    pub windows: bool,
    pub sets: bool,
    pub subqueries: bool,
}

impl Clause {
    pub const SELECT: Self =
        Self { name: "SELECT", aggregates: true, windows: true, sets: true, subqueries: true };

    pub const fn row_wise(name: &'static str) -> Self {
        Self { name, aggregates: false, windows: false, sets: false, subqueries: true }
    }

    pub fn require(&self, is_allowed: bool, what: &str) -> Result<()> {
        if !self.subqueries {
            refuse!(
                "{} must give one value from the columns of one event, so it cannot have {what}",
                self.name
            );
        } else if !is_allowed {
            refuse!("{} cannot have {what}", self.name);
        }
        Ok(())
    }
}

#[derive(Clone, Copy)]
pub(super) struct Scope<'a> {
    pub resolver: &'a Resolver<'a>,
    pub context: &'a Context,
    pub text: &'a Text<'a>,
    pub with: Option<&'a Definitions<'a>>,
    /// The query around this one.
    pub outer: Option<&'a Scope<'a>>,
    pub from: &'a Relation,
    /// The select list, whose names the later clauses may use.
    pub aliases: &'a [Named],
    pub group_keys: &'a [Typed],
    pub windows: &'a [ast::NamedWindowDefinition],
    pub clause: Clause,
}

impl<'a> Scope<'a> {
    pub fn new(
        resolver: &'a Resolver<'a>,
        context: &'a Context,
        text: &'a Text<'a>,
        from: &'a Relation,
    ) -> Self {
        let (with, outer, clause) = (None, None, Clause::row_wise("this place"));
        Self {
            resolver,
            context,
            text,
            with,
            outer,
            from,
            aliases: &[],
            group_keys: &[],
            windows: &[],
            clause,
        }
    }

    pub fn of_one_event(self) -> Self {
        self.at(Clause { subqueries: false, ..Clause::row_wise("the expression") })
    }

    pub fn at(self, clause: Clause) -> Self {
        Self { clause, ..self }
    }

    pub fn over(self, from: &'a Relation) -> Self {
        Self { from, ..self }
    }

    /// The scope of a subquery, which has no tables yet.
    pub fn inside(&'a self, nothing: &'a Relation) -> Self {
        Self {
            with: self.with,
            outer: Some(self),
            ..Self::new(self.resolver, self.context, self.text, nothing)
        }
    }

    fn levels(&self) -> impl Iterator<Item = &Scope<'a>> {
        std::iter::successors(Some(self), |scope| scope.outer)
    }

    pub fn has_table(&self, table: &str) -> bool {
        self.levels()
            .flat_map(|scope| &scope.from.columns)
            .any(|column| column.table.as_deref() == Some(table))
    }

    /// Postgres's names come first at every level, so that no other name can change what its SQL means.
    pub fn find(&self, table: Option<&str>, name: &str) -> Result<Option<Named>> {
        let alias = self.aliases.iter().find(|alias| table.is_none() && alias.name == name);
        for is_strict in [true, false] {
            for (level, scope) in self.levels().enumerate() {
                let Some(found) = scope.from.find(table, name, is_strict)? else {
                    if table.is_some()
                        && scope.from.columns.iter().any(|column| column.table.as_deref() == table)
                    {
                        break;
                    }
                    continue;
                };
                if level > 0 {
                    return Ok(Some(Named { value: scope.seen_from_inside(&found.value)?, ..found.clone() }));
                }
                return Ok(Some(
                    alias.filter(|alias| self.means_total(found, alias)).unwrap_or(found).clone(),
                ));
            }
        }
        alias
            .map(|alias| Ok(Named { value: self.context.repeat(&alias.value)?, ..alias.clone() }))
            .transpose()
    }

    /// In `SELECT sum(v) AS v … HAVING v > 1`, the column would be an error, so the sum is meant.
    fn means_total(&self, column: &Named, alias: &Named) -> bool {
        self.clause.aggregates
            && has(&alias.value.expr, |part| matches!(part, Expr::AggregateFunction(_)))
            && !self.group_keys.iter().any(|key| has(&key.expr, |part| *part == column.value.expr))
    }

    fn seen_from_inside(&self, value: &Typed) -> Result<Typed> {
        let mut value = value.clone();
        replace(&mut value.expr, |part| {
            let Expr::Column(column) = part else { return Ok(None) };
            let field = Field::new(&column.name, part.get_type(self.from.plan.schema())?, true);
            Ok(Some(Expr::OuterReferenceColumn(Arc::new(field), column.clone())))
        })?;
        Ok(value)
    }

    pub fn missing(&self, table: Option<&str>, name: &str) -> Error {
        let columns = self.from.columns.iter().filter(|column| column.visibility != Visibility::Hidden);
        let columns = columns.filter(|column| table.is_none() || column.table.as_deref() == table);
        let known = columns.map(|column| column.label.as_str()).unique().collect_vec();
        let advice = match known.iter().find(|known| known.eq_ignore_ascii_case(name)) {
            Some(known) => format!("; write \"{known}\" in double quotes, which keep capitals"),
            None if known.is_empty() => String::new(),
            None => format!(
                "; the columns are {}{}",
                known.iter().take(30).join(", "),
                if known.len() > 30 { ", …" } else { "" }
            ),
        };
        Error::invalid(match table {
            Some(table) if !self.has_table(table) => {
                format!("there is no table \"{table}\" in FROM, for {table}.{name}")
            }
            Some(table) => format!("there is no column \"{name}\" in {table}{advice}"),
            None => format!("there is no column \"{name}\"{advice}"),
        })
    }
}

impl Relation {
    pub fn find(&self, table: Option<&str>, name: &str, is_strict: bool) -> Result<Option<&Named>> {
        let reachable = self.columns.iter().filter(|column| match table {
            Some(_) => column.table.as_deref() == table,
            None => column.visibility != Visibility::Qualified,
        });
        let mut found = reachable
            .filter(|column| match is_strict {
                true => column.name == name,
                false => column.label == name || column.also.as_deref() == Some(name),
            })
            .collect_vec();
        if found.len() > 1 && found.iter().any(|column| column.label == name) {
            found.retain(|column| column.label == name);
        }
        if found.len() > 1 {
            let tables = found.iter().filter_map(|column| column.table.as_deref()).unique().collect_vec();
            match tables[..] {
                [first, second, ..] => {
                    refuse!("the column \"{name}\" is ambiguous: write {first}.{name} or {second}.{name}")
                }
                _ => refuse!("the column \"{name}\" is ambiguous: give its namesakes other names with AS"),
            }
        }
        Ok(found.pop())
    }
}
