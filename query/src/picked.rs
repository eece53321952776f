//! Recognizing the unbound plans that only pick rows and columns of one part.

use datafusion::common::DFSchema;
use datafusion::logical_expr::{Expr, LogicalPlan};
use dovetail_shared_logic::catalog::ViewId;
use dovetail_shared_logic::plan::{Source, Table};

/// Columns are given by their indices in the part's rows.
pub struct Picked {
    pub view: ViewId,
    pub part: usize,
    pub columns: Vec<usize>,
    /// If there are conditions, the columns that they read outside their subqueries.
    pub tested: Option<Vec<usize>>,
}

impl Picked {
    pub fn of(plan: &LogicalPlan) -> Option<Self> {
        match plan {
            LogicalPlan::TableScan(scan)
                if scan.projection.is_none() && scan.filters.is_empty() && scan.fetch.is_none() =>
            {
                let Source { table: Table::Part { view, part }, schema } = Source::of(scan)?.clone() else {
                    return None;
                };
                let columns = (0..schema.fields().len()).collect();
                Some(Self { view, part, columns, tested: None })
            }
            LogicalPlan::Projection(projection) => {
                let input = Self::of(&projection.input)?;
                let columns = projection.expr.iter().map(|expr| input.index(expr, projection.input.schema()));
                Some(Self { columns: columns.collect::<Option<_>>()?, ..input })
            }
            LogicalPlan::Filter(filter) => {
                let mut input = Self::of(&filter.input)?;
                let read = input.inputs(&filter.predicate, filter.input.schema())?;
                input.tested.get_or_insert_default().extend(read);
                Some(input)
            }
            _ => None,
        }
    }

    /// The index of a column of `named`, which is the schema of the picked rows.
    pub fn index(&self, expr: &Expr, named: &DFSchema) -> Option<usize> {
        match expr {
            Expr::Alias(alias) => self.index(&alias.expr, named),
            Expr::Column(column) => Some(self.columns[named.maybe_index_of_column(column)?]),
            _ => None,
        }
    }

    /// The indices of the columns that `expr` reads, unless it can give two values for one row.
    pub fn inputs(&self, expr: &Expr, named: &DFSchema) -> Option<Vec<usize>> {
        let indices = expr.column_refs().into_iter().map(|column| named.maybe_index_of_column(column));
        indices.map(|index| Some(self.columns[index?])).collect::<Option<_>>().filter(|_| !expr.is_volatile())
    }
}
