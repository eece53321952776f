//! The conditions on key columns that a scan applies to entries, before it merges them.

use std::sync::Arc;

use arrow::array::{Array, AsArray, BooleanArray, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{not, prep_null_mask_filter};
use arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};
use datafusion::physical_expr::PhysicalExpr;
use dovetail_shared_logic::meaning::compile;
use dovetail_shared_logic::{Result, words};

/// It reads only key columns, which have the same indexes in an entry as in a finished row.
pub(crate) struct KeyFilter(Vec<Test>);

enum Test {
    /// `=` or `<>` with a text, which is most of what dashboards filter by.
    Text {
        column: usize,
        constant: String,
        is_equal: bool,
    },
    Other(Arc<dyn PhysicalExpr>),
}

impl KeyFilter {
    /// None of the `conditions` can fail.
    pub fn new(conditions: &[&Expr], schema: &SchemaRef) -> Result<Self> {
        let test = |&condition: &&Expr| match Test::text(condition, schema) {
            Some(test) => Ok(test),
            None => Ok(Test::Other(compile(condition, &DFSchema::try_from(schema.clone())?)?)),
        };
        conditions.iter().map(test).collect::<Result<_>>().map(Self)
    }

    pub fn passing(&self, entries: &RecordBatch) -> Result<BooleanArray> {
        let mut passing = BooleanBuffer::new_set(entries.num_rows());
        for test in &self.0 {
            let holds = test.holds(entries)?;
            passing &= if holds.null_count() > 0 { prep_null_mask_filter(&holds) } else { holds }.values();
        }
        Ok(passing.into())
    }
}

impl Test {
    fn text(condition: &Expr, schema: &SchemaRef) -> Option<Self> {
        let Expr::BinaryExpr(BinaryExpr { left, op: op @ (Operator::Eq | Operator::NotEq), right }) =
            condition
        else {
            return None;
        };
        let ScalarValue::Utf8(Some(constant)) = right.as_literal()? else { return None };
        let (column, field) = schema.column_with_name(left.try_as_col()?.name())?;
        (*field.data_type() == DataType::Utf8).then(|| Self::Text {
            column,
            constant: constant.clone(),
            is_equal: *op == Operator::Eq,
        })
    }

    fn holds(&self, entries: &RecordBatch) -> Result<BooleanArray> {
        Ok(match self {
            Self::Text { column, constant, is_equal } => {
                let equal = words::equal(entries.column(*column).as_string(), constant);
                if *is_equal { equal } else { not(&equal)? }
            }
            Self::Other(test) => test.evaluate(entries)?.into_array(entries.num_rows())?.as_boolean().clone(),
        })
    }
}
