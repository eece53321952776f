//! Functions that a host program writes in Rust.
//!
//! Each has a version, which goes into the fingerprint of every view that calls it. So a program that changes what a
//! function computes, and gives it a new version, has those views rebuilt.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef};
use datafusion::common::Result as DfResult;
use datafusion::logical_expr::{
    AggregateUDF, ColumnarValue, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
};

use super::built_ins;
use crate::{Error, Result};

#[derive(Clone, Default)]
pub struct Functions(Arc<BTreeMap<String, Registered>>);

#[derive(Clone)]
pub(crate) struct Registered {
    pub function: Function,
    pub version: String,
}

#[derive(Clone)]
pub(crate) enum Function {
    Scalar(Arc<ScalarUDF>),
    Aggregate(Arc<AggregateUDF>),
}

impl Functions {
    /// Adds a scalar function. In SQL it hides any built-in function of its name.
    pub fn add_scalar(&mut self, function: ScalarUDF, version: impl Into<String>) -> Result<()> {
        let name = function.name().to_owned();
        let apart = Apart { name: format!("registered.{name}"), function };
        self.add(name, Function::Scalar(Arc::new(apart.into())), version.into())
    }

    /// Adds an aggregate. Its states must merge to the same result in any order.
    pub fn add_aggregate(&mut self, function: AggregateUDF, version: impl Into<String>) -> Result<()> {
        let name = function.name().to_owned();
        if built_ins().aggregates.contains_key(&name) {
            return Err(Error::invalid(format!("{name}() is a built-in aggregate: choose another name")));
        }
        self.add(name, Function::Aggregate(Arc::new(function)), version.into())
    }

    fn add(&mut self, name: String, function: Function, version: String) -> Result<()> {
        if self.0.contains_key(&name) {
            return Err(Error::invalid(format!("the function {name}() is registered twice")));
        }
        if crate::statement::quote(&name) != name {
            return Err(Error::invalid(format!(
                "SQL cannot call a function {name:?} without quotes: use lower-case letters, digits and `_`"
            )));
        }
        Arc::make_mut(&mut self.0).insert(name, Registered { function, version });
        Ok(())
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Registered> {
        self.0.get(name)
    }
}

/// A function under a name that no rule of planning takes for a built-in one's.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Apart {
    name: String,
    function: ScalarUDF,
}

impl ScalarUDFImpl for Apart {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        self.function.signature()
    }

    fn coerce_types(&self, arguments: &[DataType]) -> DfResult<Vec<DataType>> {
        self.function.coerce_types(arguments)
    }

    fn return_type(&self, arguments: &[DataType]) -> DfResult<DataType> {
        self.function.return_type(arguments)
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> DfResult<FieldRef> {
        self.function.return_field_from_args(args)
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> DfResult<ColumnarValue> {
        self.function.invoke_with_args(args)
    }
}
