//! Schema files: the statements that make a catalog match one, without dropping anything.

use std::collections::BTreeSet;

use super::{Change, Summary, has_definition, validate};
use crate::catalog::{Catalog, Column, Mode, Stream, StreamOptions, View};
use crate::meaning::Audience;
use crate::statement::{self, Definition, Statement, quote};
use crate::{Environment, Error, Result, view};

impl Catalog {
    /// The statements to run, in order, each with what it does. The whole script is validated first,
    /// each statement against the catalog that the earlier ones leave, and by `check`.
    pub fn plan_schema(
        &self,
        environment: &Environment,
        script: &str,
        check: fn(&Change) -> Result<()>,
    ) -> Result<Vec<(String, Summary)>> {
        let mut plan =
            Plan { environment, catalog: self.clone(), defined: BTreeSet::new(), steps: Vec::new(), check };
        for (index, sql) in statement::split(script)?.into_iter().enumerate() {
            let opening: String =
                sql.chars().take_while(|c| !matches!(c, '(' | '\r' | '\n')).take(60).collect();
            plan.add(sql)
                .map_err(|error| error.within(format!("statement {} ({})", index + 1, opening.trim())))?;
        }
        Ok(plan.steps)
    }
}

struct Plan<'a> {
    environment: &'a Environment,
    catalog: Catalog,
    defined: BTreeSet<String>,
    steps: Vec<(String, Summary)>,
    check: fn(&Change) -> Result<()>,
}

impl Plan<'_> {
    fn add(&mut self, sql: String) -> Result<()> {
        let (name, statements) =
            match definition(&sql)? {
                Definition::CreateStream { name, columns, options, .. } => {
                    let existing = self.catalog.streams.get(&name);
                    (name, existing.map(|stream| additions(stream, &columns, &options)).transpose()?)
                }
                Definition::CreateView { name, query, mode, changelog, .. } => {
                    let existing = self.catalog.views.get(&name);
                    let replace = |view: &View| {
                        replacement(self.environment, &self.catalog, view, &query, mode, changelog.as_deref())
                    };
                    (name, existing.map(|view| replace(view)).transpose()?)
                }
                Definition::CreateIndex { view, index, .. } => {
                    let changed = || vec![format!("DROP INDEX {}", quote(&index.name)), sql.clone()];
                    let existing = self.catalog.index(&index.name);
                    let statements = existing.map(|(old, known)| {
                        if old.name == view && *known == index { Vec::new() } else { changed() }
                    });
                    (format!("the index {}", index.name), statements)
                }
                _ => return Err(not_declarative()),
            };
        if !self.defined.insert(name.clone()) {
            return Err(Error::invalid(format!("{name} is defined twice")));
        }
        for sql in statements.unwrap_or_else(|| vec![sql]) {
            let change = self.catalog.plan(self.environment, &definition(&sql)?)?;
            (self.check)(&change)?;
            self.catalog = self.catalog.apply(&change)?;
            self.steps.push((sql, change.summary()));
        }
        Ok(())
    }
}

fn definition(sql: &str) -> Result<Definition> {
    match statement::parse(sql)? {
        Statement::Define(definition) => Ok(definition),
        _ => Err(not_declarative()),
    }
}

fn not_declarative() -> Error {
    Error::invalid(
        "a schema file holds only CREATE STREAM, CREATE [MATERIALIZED] VIEW and CREATE INDEX: declare a new \
         column in its stream, and run anything else with `dovetail sql`",
    )
}

/// The statements that add the columns which `stream` lacks. Columns match by name, since an added one
/// goes to the end wherever the file declares it.
fn additions(stream: &Stream, columns: &[Column], options: &StreamOptions) -> Result<Vec<String>> {
    let wanted = validate::stream(stream.id, &stream.name, columns, options)?;
    let refuse = |difference: String| {
        Err(Error::conflict(format!(
            "{difference}. A stream can only gain columns: correct the file, or define a new stream"
        )))
    };
    for column in &stream.columns {
        match wanted.column(&column.name) {
            Some(other) if same_column(column, other)? => {}
            Some(other) => {
                let (old, new) = (declaration(column), declaration(other));
                return refuse(format!("the stream has `{old}`, but the file has `{new}`"));
            }
            None => return refuse(format!("the file lacks the stream's column `{}`", declaration(column))),
        }
    }
    if let Some(difference) = option_difference(&stream.options, &wanted.options) {
        return refuse(difference);
    }
    let added = wanted.columns.iter().filter(|column| stream.column(&column.name).is_none());
    let name = quote(&stream.name);
    Ok(added.map(|column| format!("ALTER STREAM {name} ADD COLUMN {}", declaration(column))).collect())
}

fn same_column(a: &Column, b: &Column) -> Result<bool> {
    let expression = |column: &Column| column.computed.as_deref().map(statement::parse_expr).transpose();
    Ok(a.kind == b.kind && a.not_null == b.not_null && expression(a)? == expression(b)?)
}

fn option_difference(old: &StreamOptions, new: &StreamOptions) -> Option<String> {
    let (old, new) = (serde_json::json!(old), serde_json::json!(new));
    let (name, value) = old.as_object()?.iter().find(|(name, value)| new[name] != **value)?;
    Some(format!("the option {name} is {value} in the stream, but {} in the file", new[name]))
}

fn declaration(column: &Column) -> String {
    let not_null = if column.not_null { " NOT NULL" } else { "" };
    let computed = column.computed.as_ref().map(|text| format!(" AS ({text})")).unwrap_or_default();
    format!("{} {}{not_null}{computed}", quote(&column.name), column.kind)
}

/// The statement that replaces `view`, if it needs one. A column added to a stream calls for that only
/// where it would show in the view, through `*`.
fn replacement(
    environment: &Environment,
    catalog: &Catalog,
    view: &View,
    query: &str,
    mode: Option<Mode>,
    changelog: Option<&str>,
) -> Result<Vec<String>> {
    if has_definition(view, query, mode, changelog)? && !gains_columns(environment, catalog, view)? {
        return Ok(Vec::new());
    }
    let (kind, mode) = match mode {
        None => ("VIEW", None),
        Some(Mode::Lambda) => ("MATERIALIZED VIEW", None),
        Some(Mode::Kappa) => ("MATERIALIZED VIEW", Some("mode = 'kappa'".to_owned())),
        Some(Mode::Batch) => ("MATERIALIZED VIEW", Some("mode = 'batch'".to_owned())),
    };
    let options: Vec<_> =
        mode.into_iter().chain(changelog.map(|topic| format!("changelog = '{topic}'"))).collect();
    let options = if options.is_empty() { String::new() } else { format!(" WITH ({})", options.join(", ")) };
    Ok(vec![format!("CREATE OR REPLACE {kind} {}{options} AS {query}", quote(&view.name))])
}

fn gains_columns(environment: &Environment, catalog: &Catalog, view: &View) -> Result<bool> {
    let mut current = view.clone();
    for (id, columns) in &mut current.streams {
        *columns = catalog.stream(*id).map_or(*columns, |stream| stream.columns.len());
    }
    if current == *view {
        return Ok(false);
    }
    // A query that the new columns make ambiguous stays as it is, with the columns that it has pinned.
    let pinned = view::schema(environment, catalog, view, Audience::Text)?;
    Ok(view::schema(environment, catalog, &current, Audience::Text).is_ok_and(|schema| schema != pinned))
}
