//! Integer arithmetic that fails on overflow, where DataFusion's wraps.

use arrow::array::Datum;
use arrow::compute::kernels::numeric;
use arrow::datatypes::{DataType, Field, FieldRef};
use arrow::error::ArrowError;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::utils::take_function_args;
use datafusion::common::{DFSchema, DataFusionError, Result, ScalarValue, exec_datafusion_err, internal_err};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{
    BinaryExpr, ColumnarValue, Expr, ExprSchemable, LogicalPlan, Operator, ReturnFieldArgs,
    ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use datafusion::optimizer::AnalyzerRule;
use datafusion::physical_expr_common::datum;

/// Turns `+`, `-`, `*` and negation of integers into functions that check for overflow. It must run after
/// type coercion, which gives both operands one type. Names and types of columns stay as they are.
#[derive(Debug, Default)]
pub struct CheckedArithmetic;

impl CheckedArithmetic {
    /// Rewrites one expression. Its subqueries are plans, which `analyze` visits by themselves.
    fn rewrite(expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
        let integer_type = |expr: &Expr| expr.get_type(schema).ok().filter(DataType::is_integer);
        expr.transform_up(|expr| {
            let (operation, operands) = match expr {
                Expr::BinaryExpr(BinaryExpr { left, op, right })
                    if let Some(operation) = Operation::of(op)
                        && integer_type(&right).is_some_and(|kind| Some(kind) == integer_type(&left)) =>
                {
                    (operation, vec![*left, *right])
                }
                Expr::Negative(operand) if integer_type(&operand).is_some() => {
                    (Operation::Negate, vec![*operand])
                }
                other => return Ok(Transformed::no(other)),
            };
            let signature = Signature::any(operands.len(), Volatility::Immutable);
            Ok(Transformed::yes(ScalarUDF::from(Checked { operation, signature }).call(operands)))
        })
    }
}

impl AnalyzerRule for CheckedArithmetic {
    fn name(&self) -> &str {
        "checked_arithmetic"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let rewrite = |plan: LogicalPlan| {
            let mut schema = merge_schema(&plan.inputs());
            if let LogicalPlan::TableScan(scan) = &plan {
                schema.merge(&DFSchema::try_from_qualified_schema(
                    scan.table_name.clone(),
                    &scan.source.schema(),
                )?);
            }
            let names = NamePreserver::new(&plan);
            plan.map_expressions(|expr| {
                let name = names.save(&expr);
                Ok(Self::rewrite(expr, &schema)?.update_data(|expr| name.restore(expr)))
            })
        };
        plan.transform_up_with_subqueries(rewrite).data()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Operation {
    Add,
    Subtract,
    Multiply,
    Negate,
}

impl Operation {
    fn of(operator: Operator) -> Option<Self> {
        match operator {
            Operator::Plus => Some(Self::Add),
            Operator::Minus => Some(Self::Subtract),
            Operator::Multiply => Some(Self::Multiply),
            _ => None,
        }
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Checked {
    operation: Operation,
    signature: Signature,
}

impl ScalarUDFImpl for Checked {
    fn name(&self) -> &str {
        match self.operation {
            Operation::Add => "checked_add",
            Operation::Subtract => "checked_subtract",
            Operation::Multiply => "checked_multiply",
            Operation::Negate => "checked_negate",
        }
    }

    /// The name that the operator has. An alias could not keep it everywhere: not inside `ROLLUP`.
    fn schema_name(&self, operands: &[Expr]) -> Result<String> {
        let symbol = match self.operation {
            Operation::Add => '+',
            Operation::Subtract | Operation::Negate => '-',
            Operation::Multiply => '*',
        };
        match operands {
            [left, right] => Ok(format!("{} {symbol} {}", left.schema_name(), right.schema_name())),
            [operand] => Ok(format!("({symbol} {})", operand.schema_name())),
            _ => internal_err!("{} has {} operands", self.name(), operands.len()),
        }
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, operands: &[DataType]) -> Result<DataType> {
        Ok(operands[0].clone())
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> Result<FieldRef> {
        let nullable = args.arg_fields.iter().any(|field| field.is_nullable());
        Ok(Field::new(self.name(), args.arg_fields[0].data_type().clone(), nullable).into())
    }

    fn is_strict(&self) -> bool {
        true
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let binary = |kernel: fn(&dyn Datum, &dyn Datum) -> _| {
            let [left, right] = take_function_args(self.name(), &args.args)?;
            datum::apply(left, right, kernel)
        };
        let result = match self.operation {
            Operation::Add => binary(numeric::add),
            Operation::Subtract => binary(numeric::sub),
            Operation::Multiply => binary(numeric::mul),
            Operation::Negate => {
                let zero = ColumnarValue::Scalar(ScalarValue::new_zero(args.return_type())?);
                datum::apply(&zero, &args.args[0], numeric::sub)
            }
        };
        result.map_err(with_advice)
    }
}

fn with_advice(error: DataFusionError) -> DataFusionError {
    if let DataFusionError::ArrowError(cause, _) = &error
        && let ArrowError::ArithmeticOverflow(detail) = &**cause
    {
        let operation = detail.trim_start_matches("Overflow happened on: ");
        return exec_datafusion_err!(
            "integer overflow in {operation}: cast an operand to a wider type, such as DECIMAL(38, 0)"
        );
    }
    error
}
