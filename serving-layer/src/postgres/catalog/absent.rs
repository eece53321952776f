//! What Dovetail does not have: indexes, constraints, triggers and their like.
//!
//! Clients ask about these in the SQL that DataFusion is furthest from planning. But a `SELECT` that needs
//! a row from a table that is always empty gives no rows whatever else it says, so it is replaced by one
//! with the same columns and nothing else.

use std::collections::HashSet;
use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    Expr, GroupByExpr, Ident, JoinOperator, Query, Select, SelectItem, SetExpr, TableFactor, TableWithJoins,
    Value, Visit, Visitor,
};
use dovetail_shared_logic::meaning::functions::built_ins;

use super::{folded, last_part};

const EMPTY_TABLES: [&str; 20] = [
    "pg_attrdef",
    "pg_auth_members",
    "pg_collation",
    "pg_constraint",
    "pg_description",
    "pg_enum",
    "pg_extension",
    "pg_foreign_table",
    "pg_index",
    "pg_inherits",
    "pg_partitioned_table",
    "pg_policy",
    "pg_publication",
    "pg_publication_rel",
    "pg_rewrite",
    "pg_sequence",
    "pg_shdescription",
    "pg_statistic",
    "pg_statistic_ext",
    "pg_trigger",
];

pub(super) fn is_empty_table(name: &str) -> bool {
    EMPTY_TABLES.contains(&name)
}

/// Gives each column the name that Postgres would, with a number where DataFusion needs it to be unique.
pub(super) fn name_columns(select: &mut Select) {
    let mut taken = HashSet::new();
    for (index, item) in select.projection.iter_mut().enumerate() {
        let Some(name) = column_name(item) else { continue };
        let unique = taken.insert(name.clone());
        let (SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. }) = &*item else {
            continue;
        };
        // An alias would hide a column from an ORDER BY that names it with its table.
        if !(unique && is_column(expr) && matches!(item, SelectItem::UnnamedExpr(_))) {
            let name = if unique { name } else { format!("{name}_{index}") };
            *item = SelectItem::ExprWithAlias { expr: expr.clone(), alias: Ident::with_quote('"', name) };
        }
    }
}

/// Strips a `SELECT` that can give no rows. Its subqueries must have been through this already.
pub(super) fn strip_if_empty(select: &mut Select) {
    if !select.from.iter().any(joins_nothing) || gives_one_row(select) {
        return;
    }
    let Some(names) = select.projection.iter().map(column_name).collect::<Option<Vec<_>>>() else { return };
    let null =
        |name| SelectItem::ExprWithAlias { expr: literal(Value::Null), alias: Ident::with_quote('"', name) };
    select.projection = names.into_iter().map(null).collect();
    select.from.clear();
    select.selection = Some(literal(Value::Boolean(false)));
    select.group_by = GroupByExpr::Expressions(Vec::new(), Vec::new());
    (select.having, select.distinct) = (None, None);
}

/// Whether [`strip_if_empty`] has left nothing of a query.
pub(super) fn is_stripped(query: &Query) -> bool {
    matches!(&*query.body, SetExpr::Select(select) if select.from.is_empty()
        && select.selection == Some(literal(Value::Boolean(false)))
        && !gives_one_row(select))
}

/// An aggregate without `GROUP BY` gives a row even from none.
pub(super) fn gives_one_row(select: &Select) -> bool {
    !is_grouped(select) && select.projection.visit(&mut FindAggregate { depth: 0 }).is_break()
}

/// Stops at an aggregate that is not a subquery's.
struct FindAggregate {
    depth: usize,
}

impl Visitor for FindAggregate {
    type Break = ();

    fn pre_visit_query(&mut self, _: &Query) -> ControlFlow<()> {
        self.depth += 1;
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &Query) -> ControlFlow<()> {
        self.depth -= 1;
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<()> {
        let aggregates = &built_ins().aggregates;
        match expr {
            Expr::Function(call)
                if self.depth == 0
                    && call.over.is_none()
                    && aggregates.contains_key(&last_part(&call.name)) =>
            {
                ControlFlow::Break(())
            }
            _ => ControlFlow::Continue(()),
        }
    }
}

pub(super) fn is_grouped(select: &Select) -> bool {
    !matches!(&select.group_by, GroupByExpr::Expressions(keys, _) if keys.is_empty())
}

pub(super) fn literal(value: Value) -> Expr {
    Expr::Value(value.with_empty_span())
}

fn joins_nothing(tables: &TableWithJoins) -> bool {
    tables.joins.iter().fold(has_no_rows(&tables.relation), |empty, join| match join.join_operator {
        JoinOperator::Join(_) | JoinOperator::Inner(_) | JoinOperator::CrossJoin(_) => {
            empty || has_no_rows(&join.relation)
        }
        JoinOperator::Left(_) | JoinOperator::LeftOuter(_) => empty,
        _ => false,
    })
}

fn has_no_rows(table: &TableFactor) -> bool {
    match table {
        TableFactor::Table { name, .. } => is_empty_table(&last_part(name)),
        TableFactor::Derived { subquery, .. } => is_stripped(subquery),
        TableFactor::NestedJoin { table_with_joins, .. } => joins_nothing(table_with_joins),
        _ => false,
    }
}

/// `None` for a wildcard.
fn column_name(item: &SelectItem) -> Option<String> {
    match item {
        SelectItem::ExprWithAlias { alias, .. } => Some(folded(alias)),
        SelectItem::UnnamedExpr(expr) => Some(implied_name(expr).unwrap_or_else(|| "?column?".into())),
        _ => None,
    }
}

fn implied_name(expr: &Expr) -> Option<String> {
    match expr {
        Expr::Identifier(name) => Some(folded(name)),
        Expr::CompoundIdentifier(names) => names.last().map(folded),
        Expr::Function(call) => Some(last_part(&call.name)),
        Expr::Cast { expr, .. } | Expr::Nested(expr) => implied_name(expr),
        _ => None,
    }
}

fn is_column(expr: &Expr) -> bool {
    match expr {
        Expr::Identifier(name) => folded(name) != "current_schema",
        Expr::CompoundIdentifier(_) => true,
        _ => false,
    }
}
