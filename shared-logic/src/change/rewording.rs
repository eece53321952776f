//! Editing stored SQL so that it means the same after a change of names.
//!
//! A view's query changes only where it names a table. An alias keeps all its other words valid, and so its columns:
//!
//! ```text
//! SELECT shop, count(*) FROM sales GROUP BY shop
//! SELECT shop, count(*) FROM orders AS sales (shop) GROUP BY shop       sales is now orders, and shop is store
//! ```

use std::collections::BTreeSet;
use std::ops::{ControlFlow, Range};

use datafusion::sql::sqlparser::ast::{self, Spanned, TableFactor, Visit, Visitor};
use datafusion::sql::sqlparser::keywords::ALL_KEYWORDS;
use datafusion::sql::sqlparser::tokenizer::{Location, Span};
use itertools::Itertools;

use crate::meaning::query::folded;
use crate::{Result, statement};

/// What becomes of each mention of one stream or view.
pub(super) struct Rewording<'a> {
    pub name: &'a str,
    pub new_name: &'a str,
    /// Changes the columns that its alias lists.
    pub columns: &'a dyn Fn(&mut Vec<String>),
}

impl Rewording<'_> {
    /// `places` are those at which `sql` names anything of the catalog.
    pub fn apply(&self, sql: &str, places: &BTreeSet<Location>) -> Result<String> {
        let mut editor = Editor { rewording: self, sql, places, edits: Vec::new() };
        let _ = statement::parse_query(sql)?.visit(&mut editor);
        Ok(edited(sql, editor.edits))
    }
}

/// An expression over one event, with another name for a column.
pub(super) fn with_column_renamed(sql: &str, column: &str, to: &str) -> Result<String> {
    Ok(edited(sql, mentions(sql, column)?.into_iter().map(|bytes| (bytes, written(to))).collect()))
}

/// Where an expression over one event names a column.
pub(super) fn mentions(sql: &str, column: &str) -> Result<Vec<Range<usize>>> {
    let mut places = Vec::new();
    let _: ControlFlow<()> = ast::visit_expressions(&statement::parse_expr(sql)?, |part| {
        if let ast::Expr::Identifier(name) = part
            && folded(name) == column
        {
            places.push(bytes(sql, name.span));
        }
        ControlFlow::Continue(())
    });
    Ok(places)
}

struct Editor<'a> {
    rewording: &'a Rewording<'a>,
    sql: &'a str,
    places: &'a BTreeSet<Location>,
    edits: Vec<(Range<usize>, String)>,
}

impl Visitor for Editor<'_> {
    type Break = ();

    fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> ControlFlow<()> {
        if let TableFactor::Table { name, alias, args, .. } = factor {
            self.edit(name, args.as_ref(), alias.as_ref());
        }
        ControlFlow::Continue(())
    }
}

impl Editor<'_> {
    /// `None` if it is not a mention of the stream or the view.
    fn edit(
        &mut self,
        table: &ast::ObjectName,
        args: Option<&ast::TableFunctionArgs>,
        alias: Option<&ast::TableAlias>,
    ) -> Option<()> {
        let Rewording { name, new_name, columns } = *self.rewording;
        let called = folded(table.0.last()?.as_ident()?);
        let (named, new_text, end) = match args.map(|args| &args.args[..]) {
            None if called == name && self.places.contains(&table.span().start) => {
                let named = bytes(self.sql, table.span());
                // The text may have a `WITH` query of the new name.
                let may_be_hidden = self.sql.to_lowercase().contains("with");
                let schema = if may_be_hidden { "public." } else { "" };
                (named.clone(), format!("{schema}{}", written(new_name)), named.end)
            }
            Some([ast::FunctionArg::Unnamed(ast::FunctionArgExpr::Expr(ast::Expr::Value(text)))])
                if called == "history" =>
            {
                text.value
                    .clone()
                    .into_string()
                    .filter(|text| text == name || text.to_lowercase() == name)?;
                let named = bytes(self.sql, text.span);
                (named.clone(), format!("'{new_name}'"), self.after_parenthesis(named.end)?)
            }
            _ => return None,
        };
        let listed =
            alias.iter().flat_map(|alias| &alias.columns).map(|column| folded(&column.name)).collect_vec();
        let mut wanted = listed.clone();
        columns(&mut wanted);
        let list = match wanted.is_empty() {
            true => String::new(),
            false => format!(" ({})", wanted.iter().map(|name| written(name)).join(", ")),
        };
        match alias {
            Some(alias) if wanted != listed => {
                let start = bytes(self.sql, alias.name.span).end;
                let last = alias.columns.last().map(|last| bytes(self.sql, last.name.span).end);
                self.edits
                    .push((start..last.map_or(Some(start), |last| self.after_parenthesis(last))?, list));
            }
            None if !list.is_empty() || args.is_none() && name != new_name => {
                self.edits.push((end..end, format!(" AS {}{list}", written(&called))));
            }
            _ => {}
        }
        self.edits.extend((name != new_name).then_some((named, new_text)));
        Some(())
    }

    fn after_parenthesis(&self, from: usize) -> Option<usize> {
        Some(from + self.sql[from..].find(')')? + 1)
    }
}

/// A name as a query must write it.
fn written(name: &str) -> String {
    match ALL_KEYWORDS.binary_search(&name.to_uppercase().as_str()) {
        Ok(_) => format!("\"{name}\""),
        Err(_) => statement::quote(name),
    }
}

/// Locations count lines and characters from 1.
fn bytes(sql: &str, span: Span) -> Range<usize> {
    let offset = |Location { line, column }: Location| {
        let start: usize =
            sql.split_inclusive('\n').take(line.saturating_sub(1) as usize).map(str::len).sum();
        start
            + sql[start..].chars().take(column.saturating_sub(1) as usize).map(char::len_utf8).sum::<usize>()
    };
    offset(span.start)..offset(span.end)
}

fn edited(sql: &str, edits: Vec<(Range<usize>, String)>) -> String {
    let mut sql = sql.to_owned();
    for (range, text) in edits.into_iter().sorted_by_key(|(range, _)| range.start).rev() {
        sql.replace_range(range, &text);
    }
    sql
}
