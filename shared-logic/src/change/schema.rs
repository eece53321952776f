//! Schema files: the statements that make a catalog match one, without dropping anything.

use std::collections::BTreeSet;

use itertools::Itertools;
use serde_json::{Map, Value, json};

use super::alter::roles;
use super::{Change, Summary, has_definition, validate};
use crate::catalog::{Catalog, Column, Mode, Policy, Stream, StreamOptions, View};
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
        check: &mut dyn FnMut(&Change) -> Result<()>,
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
    check: &'a mut dyn FnMut(&Change) -> Result<()>,
}

impl Plan<'_> {
    fn add(&mut self, sql: String) -> Result<()> {
        let (name, statements) = match definition(&sql)? {
            Definition::CreateStream { name, columns, options, .. } => {
                let existing = self.catalog.streams.get(&name).filter(|stream| stream.frozen.is_none());
                (name, existing.map(|stream| alterations(stream, &columns, &options)).transpose()?)
            }
            Definition::CreateView { name, query, mode, changelog, drops_history, .. } => {
                let existing = self.catalog.views.get(&name);
                let replace = |view: &View| {
                    let changelog = changelog.as_deref();
                    replacement(self.environment, &self.catalog, view, &query, mode, changelog, drops_history)
                };
                (name, existing.map(|view| replace(view)).transpose()?)
            }
            Definition::CreateIndex { view, index, .. } => {
                let changed = || vec![format!("DROP INDEX {}", quote(&index.name)), sql.clone()];
                let existing = self.catalog.index(&index.name);
                let statements =
                    existing.map(
                        |(old, known)| {
                            if old.name == view && *known == index { Vec::new() } else { changed() }
                        },
                    );
                (format!("the index {}", index.name), statements)
            }
            Definition::CreateFunction { function, or_replace, .. } => {
                let definition = Definition::CreateFunction {
                    function: function.clone(),
                    or_replace: true,
                    drops_history: false,
                };
                let is_known = self.catalog.functions.contains_key(&function.name);
                let statements =
                    match is_known && self.catalog.plan(self.environment, &definition)?.is_empty() {
                        true => Some(Vec::new()),
                        // The statement begins with CREATE.
                        false => (is_known && !or_replace)
                            .then(|| vec![format!("CREATE OR REPLACE{}", &sql["CREATE".len()..])]),
                    };
                (format!("the function {}", function.name), statements)
            }
            Definition::CreatePolicy { name, on, condition, replaces: false } => {
                let existing = self.catalog.policies_on(&on).iter().find(|policy| policy.name == name);
                let changed = |old: &Policy| match statement::parse_expr(&old.condition)?
                    == statement::parse_expr(&condition)?
                {
                    true => Ok::<_, Error>(Vec::new()),
                    // In one step, since what has no policy is open below a plain view that has one.
                    false => Ok(vec![format!(
                        "ALTER POLICY {} ON {} USING ({condition})",
                        quote(&name),
                        quote(&on)
                    )]),
                };
                (format!("the policy {name} on {on}"), existing.map(changed).transpose()?)
            }
            Definition::CreateSink { name, view, target, .. } => {
                let changed = || vec![format!("DROP SINK {}", quote(&name)), sql.clone()];
                let statements = self.catalog.sink(&name).map(|(old, sink)| {
                    if old.name == view && sink.target == target { Vec::new() } else { changed() }
                });
                (format!("the sink {name}"), statements)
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
        "a schema file holds only CREATE STREAM, CREATE [MATERIALIZED] VIEW, and CREATE INDEX, FUNCTION, SINK and POLICY: declare a new \
         column in its stream, and run anything else with `dovetail sql`",
    )
}

/// The statements that make `stream` as it is declared, if none of them could lose anything or change what its events
/// mean. Columns match by name, since an added one goes to the end wherever the file declares it.
fn alterations(stream: &Stream, columns: &[Column], options: &StreamOptions) -> Result<Vec<String>> {
    let wanted = validate::stream(Stream::new(stream.id, &stream.name, columns.to_vec(), options.clone()))?;
    let alter = |alteration: String| format!("ALTER STREAM {} {alteration}", quote(&stream.name));
    let refuse = |difference: String, statements: Vec<String>| {
        let statements =
            statements.into_iter().map(|statement| format!("`{}`", alter(statement))).join(" or ");
        Err(Error::conflict(format!("{difference}. Correct the file, or first run {statements}")))
    };
    let added = wanted.columns.iter().filter(|column| stream.column(&column.name).is_none()).collect_vec();
    let mut safe = added.iter().map(|column| format!("ADD COLUMN {}", declaration(column))).collect_vec();
    for column in &stream.columns {
        let (name, old) = (quote(&column.name), declaration(column));
        let Some(other) = wanted.column(&column.name) else {
            let renamed = added.iter().find(|other| other.kind == column.kind);
            let rename = renamed.map(|other| format!("RENAME COLUMN {name} TO {}", quote(&other.name)));
            let statements = rename.into_iter().chain([format!("DROP COLUMN {name}")]).collect();
            return refuse(format!("the file lacks the stream's column `{old}`"), statements);
        };
        let expression = |column: &Column| column.computed.as_deref().map(statement::parse_expr).transpose();
        let statement = if expression(column)? != expression(other)? {
            format!("DROP COLUMN {name}")
        } else if column.kind != other.kind {
            format!("ALTER COLUMN {name} TYPE {}", other.kind)
        } else if other.not_null && !column.not_null {
            format!("ALTER COLUMN {name} SET NOT NULL")
        } else {
            safe.extend(
                (column.not_null != other.not_null).then(|| format!("ALTER COLUMN {name} DROP NOT NULL")),
            );
            continue;
        };
        return refuse(
            format!("the stream has `{old}`, but the file has `{}`", declaration(other)),
            vec![statement],
        );
    }
    let (old, new) = (json!(stream.options), json!(wanted.options));
    let names = [&old, &new].into_iter().filter_map(Value::as_object).flat_map(Map::keys).unique();
    for name in names.filter(|&name| old[name] != new[name]) {
        let difference = match name.as_str() {
            "postgres" => "the option postgres is another in the file than in the stream".into(),
            _ => format!("the option {name} is {} in the stream, but {} in the file", old[name], new[name]),
        };
        let statement = match &new[name] {
            Value::String(text) => format!("SET ({name} = '{}')", text.replace('\'', "''")),
            Value::Array(items) if !items.is_empty() => {
                let list = items.iter().filter_map(Value::as_str).join(", ");
                format!("SET ({name} = '{}')", list.replace('\'', "''"))
            }
            _ => format!("RESET ({name})"),
        };
        let horizon = |stream: &Stream| stream.options.retention.map(|retention| retention.horizon(0));
        let is_safe = match name.as_str() {
            "retention" => horizon(&wanted) <= horizon(stream),
            "topic" | "envelope" | "table" => {
                return Err(Error::conflict(format!(
                    "{difference}. Correct the file, or define a new stream"
                )));
            }
            name => roles(&mut StreamOptions::default()).iter().all(|(role, _)| *role != name),
        };
        if !is_safe {
            return refuse(difference, vec![statement]);
        }
        safe.push(statement);
    }
    Ok(safe.into_iter().map(alter).collect())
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
    drops_history: bool,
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
    let changelog = changelog.map(|topic| format!("changelog = '{topic}'"));
    let history = drops_history.then(|| "history = 'drop'".to_owned());
    let options = [mode, changelog, history].into_iter().flatten().collect_vec();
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
