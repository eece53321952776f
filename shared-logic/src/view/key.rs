//! The columns that tell a view's rows apart, by which its changelog and its mirrors are keyed.

use datafusion::logical_expr::{Expr, JoinType, LogicalPlan};

use crate::catalog::{Catalog, View};
use crate::plan::{Source, Table};
use crate::sql::Planner;
use crate::{Environment, Error, Result};

/// The indexes of the columns that no two rows have alike. There are none if the view has one row.
pub fn key_columns(environment: &Environment, catalog: &Catalog, view: &View) -> Result<Vec<usize>> {
    key(&Planner::inlining(environment, catalog).view(view)?.plan).ok_or_else(|| {
        Error::invalid(format!(
            "a changelog or a mirror is keyed by group, but the rows of {} have no key: select every GROUP BY expression, \
             or the key of a keyed stream",
            view.name
        ))
    })
}

fn key(plan: &LogicalPlan) -> Option<Vec<usize>> {
    match plan {
        LogicalPlan::Aggregate(aggregate) => Some((0..aggregate.group_expr_len().ok()?).collect()),
        LogicalPlan::TableScan(scan) => match &Source::of(scan)?.table {
            Table::Current(stream) => {
                let index = |name: &String| scan.projected_schema.index_of_column_by_name(None, name);
                stream.key().iter().map(index).collect()
            }
            _ => None,
        },
        LogicalPlan::Projection(projection) => {
            let source = |expr: &Expr| match expr.clone().unalias_nested().data {
                Expr::Column(column) => projection.input.schema().maybe_index_of_column(&column),
                _ => None,
            };
            let index = |column| projection.expr.iter().position(|expr| source(expr) == Some(column));
            key(&projection.input)?.into_iter().map(index).collect()
        }
        // A subquery's one row, beside each row of the left side.
        LogicalPlan::Join(join) if join.join_type == JoinType::Left && join.right.max_rows() == Some(1) => {
            key(&join.left)
        }
        LogicalPlan::Join(join) if matches!(join.join_type, JoinType::LeftSemi | JoinType::LeftAnti) => {
            key(&join.left)
        }
        LogicalPlan::Extension(_) => key(&crate::plan::AsOfJoin::of(plan)?.left),
        // These keep the columns of their input in their places, and repeat no row.
        LogicalPlan::Filter(_) | LogicalPlan::Sort(_) | LogicalPlan::Limit(_) | LogicalPlan::Window(_) => {
            key(plan.inputs().first()?)
        }
        _ => None,
    }
}
