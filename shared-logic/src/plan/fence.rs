//! A function that returns its argument, and below which the optimizer moves no filter on its result.

use arrow::datatypes::{DataType, FieldRef};
use datafusion::common::Result;
use datafusion::common::utils::take_function_args;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

pub(super) fn fence(value: Expr) -> Expr {
    // It is the claim to be volatile that holds filters back.
    ScalarUDF::from(Fence(Signature::any(1, Volatility::Volatile))).call(vec![value])
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Fence(Signature);

impl ScalarUDFImpl for Fence {
    fn name(&self) -> &str {
        "fence"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        let [kind] = take_function_args(self.name(), arguments)?;
        Ok(kind.clone())
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> Result<FieldRef> {
        let [field] = take_function_args(self.name(), args.arg_fields)?;
        Ok(field.clone())
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let [value] = take_function_args(self.name(), args.args)?;
        Ok(value)
    }
}
