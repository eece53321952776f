//! Columns that a query may name but that `*` leaves out.
//!
//! DataFusion has no hidden columns. So streams show one only to a query that names it, and that query's
//! wildcards get an `EXCLUDE` for it.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    ExcludeSelectItem, Expr, Ident, Join, JoinConstraint, JoinOperator, ObjectName, Query, Select,
    SelectItem, SelectItemQualifiedWildcardKind, TableFactor, VisitMut, VisitorMut,
    WildcardAdditionalOptions, visit_expressions,
};

use crate::catalog::{Catalog, hidden};
use crate::{Error, Result};

const NAMEABLE: [&str; 5] =
    [hidden::INGESTED_AT, hidden::LOAD_ID, hidden::EXTRA, hidden::PARTITION, hidden::OFFSET];

/// Returns the hidden columns that `query` names, and keeps them out of its wildcards.
pub(super) fn reveal(query: &mut Query, catalog: &Catalog) -> Result<Vec<&'static str>> {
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
    let mut wildcards = Wildcards { catalog, columns: &columns, local_tables: Vec::new() };
    if !columns.is_empty() && query.visit(&mut wildcards).is_break() {
        return Err(Error::invalid(format!(
            "a query that names {} cannot have a bare * or a NATURAL JOIN over several streams; \
             write a.*, b.* and an ON condition",
            columns[0]
        )));
    }
    Ok(columns)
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
        let known_as = alias.as_ref().map_or(last_part(name)?, |alias| &alias.name).clone();
        is_stream.then_some(known_as)
    }

    fn exclude(&self, options: &mut WildcardAdditionalOptions) {
        let mut excluded = match options.opt_exclude.take() {
            Some(ExcludeSelectItem::Single(name)) => vec![name],
            Some(ExcludeSelectItem::Multiple(names)) => names,
            None => Vec::new(),
        };
        excluded.extend(self.columns.iter().map(|&column| ObjectName::from(Ident::new(column))));
        options.opt_exclude = Some(ExcludeSelectItem::Multiple(excluded));
    }
}

fn is_natural(join: &Join) -> bool {
    use JoinOperator::*;
    matches!(
        &join.join_operator,
        Join(on) | Inner(on) | Left(on) | LeftOuter(on) | Right(on) | RightOuter(on) | FullOuter(on)
            if *on == JoinConstraint::Natural
    )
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
        if streams.len() > 1 && select.from.iter().flat_map(|from| &from.joins).any(is_natural) {
            return ControlFlow::Break(());
        }
        for item in &mut select.projection {
            match item {
                // EXCLUDE cannot say whose column it means.
                SelectItem::Wildcard(_) if streams.len() > 1 => return ControlFlow::Break(()),
                SelectItem::Wildcard(options) if streams.len() == 1 => self.exclude(options),
                SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(name), options)
                    if streams.iter().any(|stream| Some(folded(stream)) == last_part(name).map(folded)) =>
                {
                    self.exclude(options);
                }
                _ => {}
            }
        }
        ControlFlow::Continue(())
    }
}
