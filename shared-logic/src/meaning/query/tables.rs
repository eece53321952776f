//! What a name in `FROM` stands for: a `WITH` query, a stream or a view.

use std::sync::Arc;

use datafusion::common::{Column, TableReference};
use datafusion::logical_expr::{Expr, cast};
use datafusion::sql::sqlparser::ast::{self, Spanned};
use itertools::Itertools;

use super::names::{folded, parts};
use super::relation::{Named, Order, Relation, Visibility};
use super::scope::{Scope, Text};
use crate::catalog::{Nuance, Stream, SystemTable, View, hidden, rejects};
use crate::meaning::casts::adopt;
use crate::meaning::types::Form;
use crate::meaning::{Type, Typed, refuse};
use crate::plan::{Barrier, Source, Table, scan};
use crate::{Result, statement};

/// Views may stand on views this deep.
const MAX_VIEW_DEPTH: usize = 32;

/// Gives rows a table's name, and its columns the names that an alias lists.
pub(super) fn named(
    mut rows: Relation,
    table: Option<String>,
    alias: Option<&ast::TableAlias>,
) -> Result<Relation> {
    let table = alias.map(|alias| folded(&alias.name)).or(table);
    rows.columns.retain(|column| column.visibility != Visibility::Qualified);
    for column in &mut rows.columns {
        column.table.clone_from(&table);
    }
    let mut columns = rows.columns.iter_mut().filter(|column| column.is_shown());
    for name in alias.iter().flat_map(|alias| &alias.columns) {
        match columns.next() {
            Some(column) if name.data_type.is_none() => column.rename(folded(&name.name)),
            Some(_) => refuse!("an alias gives its columns names, and no types"),
            None => refuse!("\"{}\" names more columns than it has", table.unwrap_or_default()),
        }
    }
    Ok(rows)
}

impl Scope<'_> {
    pub fn table(&self, name: &ast::ObjectName) -> Result<Relation> {
        let (catalog, parts) = (self.resolver.catalog, parts(name));
        if let [table] = &parts[..]
            && let Some(rows) = self.defined(table)?
        {
            return Ok(rows);
        }
        self.text.mentions.borrow_mut().places.insert(name.span().start);
        let own = match &parts[..] {
            [schema, table] | [_, schema, table] if schema == "public" => table.clone(),
            _ => parts.join("."),
        };
        self.secured(&own, || match &parts.iter().map(String::as_str).collect_vec()[..] {
            ["system", "rejects"] => self.stream(rejects(), false),
            ["system", _] if let Some(table) = SystemTable::named(&parts.join(".")) => self.system(table),
            [table] | ["public", table] | [_, "public", table]
                if let Some(stream) = catalog.streams.get(*table) =>
            {
                self.stream(stream, false)
            }
            [table] | ["public", table] | [_, "public", table]
                if let Some(view) = catalog.views.get(*table) =>
            {
                self.view(view)
            }
            _ => {
                refuse!("there is no stream or view \"{}\"; see SHOW STREAMS and SHOW VIEWS", parts.join("."))
            }
        })
    }

    /// Every event of a stream, also those that a later one of their key has replaced.
    pub fn history(&self, args: &[Typed]) -> Result<Relation> {
        let Some(name) = args.iter().exactly_one().ok().and_then(Typed::constant_text) else {
            refuse!("history takes the name of a stream, as in history('orders')");
        };
        let streams = &self.resolver.catalog.streams;
        let stream = streams.get(name).or_else(|| streams.get(&name.to_lowercase()));
        self.secured(stream.map_or(name, |stream| &stream.name), || match stream {
            Some(stream) => self.stream(stream, true),
            None => refuse!("there is no stream {name:?}"),
        })
    }

    fn stream(&self, stream: &Arc<Stream>, has_history: bool) -> Result<Relation> {
        let mut stream = stream.clone();
        if let Some(&columns) =
            self.text.pinned.get(&stream.id).filter(|&&pinned| pinned < stream.columns.len())
        {
            Arc::make_mut(&mut stream).columns.truncate(columns);
        }
        self.text.mentions.borrow_mut().streams.insert(stream.id, stream.columns.len());
        let is_first = self.resolver.scanned.borrow_mut().insert(stream.name.clone());
        let table = TableReference::bare(if is_first {
            stream.name.clone()
        } else {
            self.resolver.fresh(&stream.name)
        });
        let order = self.resolver.carries_arrival.get().then_some(hidden::ORDER);
        let mut source =
            Source::stream(stream.clone(), &self.text.hidden.iter().copied().chain(order).collect_vec());
        if has_history {
            source.table = Table::Events(stream.clone());
        }
        let column = |name: &str| Expr::Column(Column::new(Some(table.clone()), name));
        let columns =
            source.schema.fields().iter().filter(|field| field.name() != hidden::ORDER).map(|field| {
                let name = field.name();
                let visibility =
                    if hidden::ALL.contains(&name.as_str()) { Visibility::Hidden } else { Visibility::Shown };
                let stored = adopt(Typed::new(column(name), Type::of(&stream, field)));
                let nuance = stream.frozen.as_ref().and_then(|frozen| frozen.nuances.get(name));
                Named { visibility, ..Named::new(name, nuance.into_iter().fold(stored, as_frozen)) }
            });
        let (columns, order) = (columns.collect(), Order::by(order.map(column)));
        Ok(Relation { plan: scan(table, source)?.build()?, columns, order })
    }

    fn system(&self, table: SystemTable) -> Result<Relation> {
        let (name, schema) = (TableReference::bare(self.resolver.fresh("system")), table.schema());
        let columns = schema.fields().iter().map(|field| {
            let column = Expr::Column(Column::new(Some(name.clone()), field.name()));
            Named::new(field.name(), Typed::new(column, Type::plain(field.data_type().clone())))
        });
        let columns = columns.collect();
        Ok(Relation::new(scan(name, Source { table: Table::System(table), schema })?.build()?, columns))
    }

    /// A view's columns are called by their labels, which are all different.
    fn view(&self, view: &View) -> Result<Relation> {
        self.text.mentions.borrow_mut().views.insert(view.name.clone());
        let served =
            self.resolver.served.filter(|_| view.mode.is_some()).map(|served| served(view)).transpose()?;
        // A view's state does not hold the order of arrival, so a query that needs it reads the events.
        let mut rows =
            match served.filter(|served| !(served.keeps_arrival && self.resolver.carries_arrival.get())) {
                Some(served) => {
                    let columns = served.columns.into_iter().zip(served.plan.schema().columns()).map(
                        |(column, held)| Named {
                            label: column.label,
                            ..Named::new(&column.name, Typed::new(Expr::Column(held), column.kind))
                        },
                    );
                    let columns = columns.collect();
                    let order = Order { is_complete: served.keeps_arrival, ..Order::default() };
                    self.copy(Relation { plan: served.plan, columns, order })?
                }
                None => self.inlined(view).map_err(|error| error.at(None))?,
            };
        for column in &mut rows.columns {
            column.also = Some(std::mem::replace(&mut column.name, column.label.clone()));
        }
        Ok(rows)
    }

    fn inlined(&self, view: &View) -> Result<Relation> {
        if self.text.depth >= MAX_VIEW_DEPTH {
            refuse!("views may stand on views at most {MAX_VIEW_DEPTH} deep");
        }
        let (query, nothing) = (statement::parse_query(&view.query)?, Relation::one_row());
        let text = Text::new(&query, &view.streams, self.text.depth + 1);
        self.context.spend(20)?;
        self.context.in_utc(|context| {
            let scope = Scope::new(self.resolver, context, &text, &nothing);
            let was_below = self.resolver.is_below_state.get();
            self.resolver.is_below_state.set(was_below || view.mode.is_some());
            let rows = scope.query(&query);
            self.resolver.is_below_state.set(was_below);
            let mut rows = scope.close(rows?)?;
            if view.mode.is_some() && self.resolver.reads_whole_views.get() {
                rows.plan = Barrier::around_whole(rows.plan);
            }
            Ok(rows)
        })
    }
}

/// A table's column with the type that it had in its query.
fn as_frozen(stored: Typed, nuance: &Nuance) -> Typed {
    let wall_clock = |expr| Typed::new(cast(expr, Type::WALL_CLOCK.data), Type::WALL_CLOCK);
    match nuance {
        Nuance::Whole => stored.with(Form::Whole),
        Nuance::WallClock => wall_clock(stored.expr),
        Nuance::Local => wall_clock(stored.expr).with(Form::Local),
    }
}
