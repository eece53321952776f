//! Recognizing the unbound plans that only pick rows and columns of one part.

use arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, LogicalPlan, Operator};
use dovetail_shared_logic::catalog::ViewId;
use dovetail_shared_logic::plan::{Source, Table};

/// Columns are given by their indices in the part's rows.
pub struct Picked {
    pub view: ViewId,
    pub part: usize,
    schema: SchemaRef,
    pub columns: Vec<usize>,
    /// The columns that must equal a constant.
    pub fixed: Vec<(usize, ScalarValue)>,
    /// If there are other conditions, the columns that they read outside their subqueries.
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
                Some(Self { view, part, columns, schema, fixed: Vec::new(), tested: None })
            }
            LogicalPlan::Projection(projection) => {
                let input = Self::of(&projection.input)?;
                let columns = projection.expr.iter().map(|expr| input.index(expr, projection.input.schema()));
                Some(Self { columns: columns.collect::<Option<_>>()?, ..input })
            }
            LogicalPlan::Filter(filter) => {
                let (mut input, named) = (Self::of(&filter.input)?, filter.input.schema());
                for condition in split_conjunction(&filter.predicate) {
                    match input.equality(condition, named) {
                        Some(fixed) => input.fixed.push(fixed),
                        None => {
                            let read = input.inputs(condition, named)?;
                            input.tested.get_or_insert_default().extend(read);
                        }
                    }
                }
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

    fn equality(&self, condition: &Expr, named: &DFSchema) -> Option<(usize, ScalarValue)> {
        let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) = condition else { return None };
        let (column, value) = if left.as_literal().is_some() { (right, left) } else { (left, right) };
        let index = self.index(column, named)?;
        Some((index, as_key(value.as_literal()?, self.schema.field(index).data_type())?))
    }
}

/// `value` in a key column's type, where that surely changes nothing about what it equals.
fn as_key(value: &ScalarValue, kind: &DataType) -> Option<ScalarValue> {
    use DataType::*;
    match (value.data_type(), kind) {
        _ if value.is_null() => None,
        (own, Boolean | Utf8 | Date32 | Timestamp(..) | Int32 | Int64) if own == *kind => Some(value.clone()),
        (Int64, Int32) => value.cast_to(kind).ok(),
        _ => None,
    }
}
