//! A condition protects the ones after it: `v <> 0 AND 100 / v > 1` never divides by zero.
//!
//! DataFusion computes both sides of `AND` and `OR` on all rows, or on some, by the luck of a batch. So once a plan
//! is optimized, a chain with an operand that can fail becomes one function. It takes the operands that cannot fail
//! first, then the others in their order, each on only the rows that are still undecided.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, RecordBatchOptions};
use arrow::compute::{and_kleene, or_kleene};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::utils::split_binary;
use datafusion::logical_expr::{
    BinaryExpr, ColumnarValue, Expr, ExprSchemable, Operator, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl,
    Signature,
};
use datafusion::physical_expr::PhysicalExpr;
use itertools::Itertools;

use super::kernel::{as_given, unguarded};

/// Functions that give a value or NULL for every row.
const TOTAL_FUNCTIONS: &[&str] = &[
    "btrim",
    "canonical",
    "concat",
    "concatenate",
    "date",
    "date_bin",
    "date_trunc",
    "ends_with",
    "extract",
    "fence",
    "floor",
    "greatest",
    "json_member",
    "json_text",
    "least",
    "length",
    "lower",
    "row_key",
    "span",
    "starts_with",
    "to_text",
    "upper",
    "widen",
];

/// Whether no row can make `expr` raise an error. It may say no when the truth is yes.
pub fn cannot_fail(expr: &Expr) -> bool {
    let is_safe = |expr: &Expr| match expr {
        Expr::ScalarFunction(call) => match (call.name(), &call.args[..]) {
            ("divide" | "modulo", [_, divisor])
                if call.func.return_type(&[]).is_ok_and(|kind| kind.is_integer()) =>
            {
                let divisor = divisor.as_literal().and_then(|divisor| divisor.cast_to(&DataType::Int64).ok());
                matches!(divisor, Some(datafusion::common::ScalarValue::Int64(Some(1..))))
            }
            // A constant zone, unit or pattern was checked when the plan was made.
            ("wall_clock" | "matches", [_, constants @ ..]) => {
                constants.iter().all(|arg| arg.as_literal().is_some())
            }
            ("date_trunc" | "extract" | "date_bin", [first, _, rest @ ..]) => {
                rest.iter().chain([first]).all(|arg| arg.as_literal().is_some())
            }
            (name, _) => TOTAL_FUNCTIONS.contains(&name),
        },
        Expr::Like(like) => like.pattern.as_literal().is_some(),
        // Plans hold no operator but comparisons and connectives, and no cast but one that widens an integer.
        _ => true,
    };
    expr.exists(|expr| Ok(!is_safe(expr))).is_ok_and(|found| !found)
}

/// Replaces each `AND` and `OR` that has an operand to protect.
pub(crate) fn guard(expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    expr.transform_down(|expr| {
        let Expr::BinaryExpr(BinaryExpr { op: op @ (Operator::And | Operator::Or), .. }) = expr else {
            return Ok(Transformed::no(expr));
        };
        let (safe, risky): (Vec<_>, Vec<_>) =
            split_binary(&expr, op).into_iter().partition(|operand| cannot_fail(operand));
        if risky.is_empty() {
            return Ok(Transformed::new(expr, false, TreeNodeRecursion::Jump));
        }
        let columns = expr.column_refs().into_iter().sorted().cloned().collect_vec();
        let fields = columns.iter().map(|column| {
            let kind = Expr::from(column.clone()).get_type(schema)?;
            Ok((column.relation.clone(), Arc::new(Field::new(&column.name, kind, true))))
        });
        let own = DFSchema::new_with_metadata(fields.collect::<Result<_>>()?, Default::default())?;
        let operands = safe
            .iter()
            .chain(&risky)
            .map(|&operand| Ok(unguarded(&guard(operand.clone(), &own)?.data, &own)?));
        let guarded = Guarded {
            name: format!("guarded[{}]", safe.iter().chain(&risky).format(&format!(" {op} "))),
            decisive: op == Operator::Or,
            safe: safe.len(),
            operands: operands.collect::<Result<_>>()?,
            schema: Arc::new(Schema::new(own.fields().clone())),
        };
        let mut args = columns.into_iter().map(Expr::from).collect_vec();
        // A call needs an argument.
        args.push(datafusion::logical_expr::lit(true));
        Ok(Transformed::new(ScalarUDF::from(guarded).call(args), true, TreeNodeRecursion::Jump))
    })
}

/// If `function` is a guard: whether it is an `OR`, and its operands, whose columns are its arguments.
pub(crate) fn guarded(function: &ScalarUDF) -> Option<(bool, &[Arc<dyn PhysicalExpr>])> {
    let guard: &Guarded = (function.inner().as_ref() as &dyn std::any::Any).downcast_ref()?;
    Some((guard.decisive, &guard.operands))
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Guarded {
    name: String,
    /// The value that settles a row: true for `OR`.
    decisive: bool,
    /// How many of the first operands cannot fail.
    safe: usize,
    operands: Vec<Arc<dyn PhysicalExpr>>,
    schema: SchemaRef,
}

impl ScalarUDFImpl for Guarded {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        as_given()
    }

    fn coerce_types(&self, arguments: &[DataType]) -> Result<Vec<DataType>> {
        Ok(arguments.to_vec())
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Boolean)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let count = call.number_rows;
        let columns = call.args.iter().take(self.schema.fields().len()).map(|arg| arg.to_array(count));
        let options = RecordBatchOptions::new().with_row_count(Some(count));
        let rows = RecordBatch::try_new_with_options(self.schema.clone(), columns.try_collect()?, &options)?;
        let mut result = BooleanArray::from(vec![!self.decisive; count]);
        for (number, operand) in self.operands.iter().enumerate() {
            let values = if number < self.safe {
                operand.evaluate(&rows)?
            } else {
                let open = if self.decisive { !result.values() } else { result.values().clone() };
                let open = result.nulls().map_or(open.clone(), |known| &open | &!known.inner());
                if open.count_set_bits() == 0 {
                    break;
                }
                operand.evaluate_selection(&rows, &BooleanArray::new(open, None))?
            };
            let values: ArrayRef = values.into_array(count)?;
            result = if self.decisive { or_kleene } else { and_kleene }(&result, values.as_boolean())?;
        }
        Ok(ColumnarValue::Array(Arc::new(result)))
    }
}
