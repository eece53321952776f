//! Columns that a query may name but that `*` leaves out.
//!
//! DataFusion has no hidden columns. So streams show one only to a query that names it, and that query's
//! wildcards get an `EXCLUDE` for it.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    ExcludeSelectItem, Expr, Ident, ObjectName, Query, Select, SelectItem, SelectItemQualifiedWildcardKind,
    TableFactor, VisitMut, VisitorMut, WildcardAdditionalOptions, visit_expressions,
};

use crate::catalog::{Catalog, hidden};

const NAMEABLE: [&str; 5] =
    [hidden::INGESTED_AT, hidden::LOAD_ID, hidden::EXTRA, hidden::PARTITION, hidden::OFFSET];

/// Returns the hidden columns that `query` names, and keeps them out of its wildcards.
pub(super) fn reveal(query: &mut Query, catalog: &Catalog) -> Vec<&'static str> {
    let mut columns = Vec::new();
    let _: ControlFlow<()> = visit_expressions(&*query, |expr| {
        let name = match expr {
            Expr::Identifier(name) => Some(name),
            Expr::CompoundIdentifier(names) => names.last(),
            _ => None,
        };
        if let Some(name) = name
            && let Some(column) = NAMEABLE.iter().find(|column| column.eq_ignore_ascii_case(&name.value))
            && !columns.contains(column)
        {
            columns.push(*column);
        }
        ControlFlow::Continue(())
    });
    if !columns.is_empty() {
        let _ = query.visit(&mut Wildcards { catalog, columns: &columns, local_tables: Vec::new() });
    }
    columns
}

fn folded(name: &Ident) -> String {
    if name.quote_style.is_some() { name.value.clone() } else { name.value.to_lowercase() }
}

fn last_part(name: &ObjectName) -> Option<&Ident> {
    name.0.last()?.as_ident()
}

struct Wildcards<'a> {
    catalog: &'a Catalog,
    columns: &'a [&'static str],
    /// The names of the `WITH` tables met so far, which shadow streams.
    local_tables: Vec<String>,
}

impl Wildcards<'_> {
    /// The name by which the query knows `relation`, if that is a stream.
    fn stream_name(&self, relation: &TableFactor) -> Option<Ident> {
        let TableFactor::Table { name, alias, args, .. } = relation else { return None };
        let table = folded(last_part(name)?);
        let is_stream = match args {
            Some(_) => table == "history",
            None if name.0.len() > 1 && table == "rejects" => true,
            None => self.catalog.streams.contains_key(&table) && !self.local_tables.contains(&table),
        };
        let known_as = match (alias, args) {
            (Some(alias), _) => alias.name.clone(),
            (None, Some(_)) => Ident::with_quote('"', "history()"),
            (None, None) => last_part(name)?.clone(),
        };
        is_stream.then_some(known_as)
    }

    fn exclude<'a>(&self, options: &mut WildcardAdditionalOptions, streams: impl Iterator<Item = &'a Ident>) {
        let mut excluded = match options.opt_exclude.take() {
            Some(ExcludeSelectItem::Single(name)) => vec![name],
            Some(ExcludeSelectItem::Multiple(names)) => names,
            None => Vec::new(),
        };
        for stream in streams {
            let qualified = |column: &&str| ObjectName::from(vec![stream.clone(), Ident::new(*column)]);
            excluded.extend(self.columns.iter().map(qualified));
        }
        options.opt_exclude = (!excluded.is_empty()).then_some(ExcludeSelectItem::Multiple(excluded));
    }
}

impl VisitorMut for Wildcards<'_> {
    type Break = ();

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<()> {
        let tables = query.with.iter().flat_map(|with| &with.cte_tables);
        self.local_tables.extend(tables.map(|table| folded(&table.alias.name)));
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<()> {
        let streams: Vec<Ident> = select
            .from
            .iter()
            .flat_map(|from| [&from.relation].into_iter().chain(from.joins.iter().map(|join| &join.relation)))
            .filter_map(|relation| self.stream_name(relation))
            .collect();
        for item in &mut select.projection {
            match item {
                SelectItem::Wildcard(options) => self.exclude(options, streams.iter()),
                SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(name), options) => {
                    let wanted = last_part(name).map(folded);
                    self.exclude(options, streams.iter().filter(|stream| Some(folded(stream)) == wanted));
                }
                _ => {}
            }
        }
        ControlFlow::Continue(())
    }
}
