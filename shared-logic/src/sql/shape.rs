//! The *shape* of a query on one view: all of it but its `WHERE`.
//!
//! A dashboard asks the same shapes again and again, for other keys and times. So a shape is planned once, and only the
//! condition is resolved for each call. No constant is taken for a parameter, so each keeps the type and meaning that its value gives it.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{self, BinaryOperator, Expr, Query, Select, SetExpr, TableFactor};

use crate::catalog::{Catalog, View};
use crate::meaning::query::parts;

/// A query that lacks its `WHERE` for as long as this lasts.
pub struct Shape<'a> {
    query: &'a mut Query,
    condition: Option<Expr>,
    pub view: &'a View,
}

impl<'a> Shape<'a> {
    /// `None` unless `FROM` names one view, whose columns keep their names.
    pub fn of(query: &'a mut Query, catalog: &'a Catalog) -> Option<Self> {
        let (None, SetExpr::Select(select)) = (&query.with, &mut *query.body) else { return None };
        let [from] = &select.from[..] else { return None };
        let TableFactor::Table { name, alias, args: None, .. } = &from.relation else { return None };
        if !from.joins.is_empty() || alias.as_ref().is_some_and(|alias| !alias.columns.is_empty()) {
            return None;
        }
        let view = match &parts(name)[..] {
            [view] => catalog.views.get(view)?,
            [.., schema, view] if schema == "public" => catalog.views.get(view)?,
            _ => return None,
        };
        Some(Self { condition: select.selection.take(), query, view })
    }

    pub fn query(&self) -> &Query {
        self.query
    }

    pub(super) fn select(&self) -> Option<&Select> {
        self.query.body.as_select()
    }

    pub(super) fn condition(&self) -> Option<&Expr> {
        self.condition.as_ref()
    }

    /// Whether a subquery of it names a table.
    pub fn names_more(&self) -> bool {
        let mut tables = 0;
        let _: ControlFlow<()> = ast::visit_relations(self.query(), |_| {
            tables += 1;
            ControlFlow::Continue(())
        });
        tables > 1
    }

    /// Whether its condition only equates columns and constants, so that resolving it computes nothing.
    pub fn only_equates(&self) -> bool {
        fn equates(condition: &Expr) -> bool {
            let is_plain = |side: &Expr| {
                matches!(
                    side,
                    Expr::Identifier(_) | Expr::CompoundIdentifier(_) | Expr::Value(_) | Expr::TypedString(_)
                )
            };
            match condition {
                Expr::BinaryOp { left, op: BinaryOperator::And, right } => equates(left) && equates(right),
                Expr::BinaryOp { left, op: BinaryOperator::Eq, right } => is_plain(left) && is_plain(right),
                _ => false,
            }
        }
        self.condition().is_none_or(equates)
    }
}

impl Drop for Shape<'_> {
    fn drop(&mut self) {
        if let SetExpr::Select(select) = &mut *self.query.body {
            select.selection = self.condition.take();
        }
    }
}
