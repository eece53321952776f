//! Functions that are written for one row and run on columns.
//!
//! A kernel is made for one call, once the types of its arguments are known:
//!
//! ```text
//! strict("length", [text], Type::INT, |row| Ok(row.text(0).chars().count() as i64))
//! ```
//!
//! Two kernels are equal if their names and types are. So whatever else decides the result must be an argument.
//! A call on constants is computed at once.

mod row;
mod value;

use std::borrow::Cow;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, LazyLock};

use arrow::array::{Array, ArrayRef, RecordBatch, RecordBatchOptions, StringArray, new_empty_array};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::DataType;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use datafusion::physical_expr::PhysicalExpr;
use itertools::Itertools;

use self::row::Column;
pub(super) use self::row::Row;
pub(super) use self::value::{Any, Bytes, Value, overflow};
use super::types::{Type, Typed};
use super::{guard, refuse};
use crate::{Error, ErrorKind, Result};

/// What one call may make for a batch of rows.
const MAX_BATCH_BYTES: usize = 256 << 20;

/// Takes the arguments and the number of rows. A constant is an array of one value.
type Run = Box<dyn Fn(&[ArrayRef], usize) -> Result<ArrayRef> + Send + Sync>;

struct Kernel {
    name: &'static str,
    returns: DataType,
    run: Run,
}

/// A function that gives NULL where any argument is NULL.
pub(super) fn strict<T: Value>(
    name: &'static str,
    args: impl IntoIterator<Item = Typed>,
    returns: Type,
    function: impl Fn(Row) -> Result<T> + Send + Sync + 'static,
) -> Typed {
    by_row(name, args, returns, true, function)
}

/// A function that decides by itself what a NULL means.
pub(super) fn lenient<T: Value>(
    name: &'static str,
    args: impl IntoIterator<Item = Typed>,
    returns: Type,
    function: impl Fn(Row) -> Result<T> + Send + Sync + 'static,
) -> Typed {
    by_row(name, args, returns, false, function)
}

/// A strict function that appends its text to that of the rows before, which spares an allocation for each.
pub(super) fn writing(
    name: &'static str,
    args: impl IntoIterator<Item = Typed>,
    function: impl Fn(Row, &mut String) -> Result<()> + Send + Sync + 'static,
) -> Typed {
    let run = move |args: &[ArrayRef], rows: usize| -> Result<ArrayRef> {
        let nulls = skipped_rows(name, args, rows, true)?;
        let columns = args.iter().map(Column::new).collect_vec();
        let (mut texts, mut offsets) = (String::new(), vec![0; rows + 1]);
        for (row, end) in offsets[1..].iter_mut().enumerate() {
            if nulls.as_ref().is_none_or(|valid| valid.is_valid(row)) {
                function(Row::new(&columns, row), &mut texts)?;
            }
            if texts.len() > MAX_BATCH_BYTES {
                return Err(too_much(name));
            }
            *end = texts.len() as i32;
        }
        // Memory is counted by capacity.
        texts.shrink_to_fit();
        let offsets = OffsetBuffer::new(offsets.into());
        Ok(Arc::new(StringArray::try_new(offsets, texts.into_bytes().into(), nulls)?))
    };
    call(name, args, Type::TEXT, Box::new(run))
}

/// A function of whole columns, which are all of one length.
pub(super) fn columnar(
    name: &'static str,
    args: impl IntoIterator<Item = Typed>,
    returns: Type,
    function: impl Fn(&[ArrayRef]) -> Result<ArrayRef> + Send + Sync + 'static,
) -> Typed {
    let run = move |args: &[ArrayRef], rows: usize| {
        let spread = |arg: &ArrayRef| match arg.len() == rows {
            true => Ok(arg.clone()),
            false => ScalarValue::try_from_array(arg, 0)?.to_array_of_size(rows),
        };
        function(&args.iter().map(spread).collect::<Result<Vec<_>, _>>()?)
    };
    call(name, args, returns, Box::new(run))
}

/// Stands for something that a later step of planning replaces.
pub(super) fn marker(name: &'static str, args: Vec<Expr>, returns: Type) -> Typed {
    let run = move |_: &[ArrayRef], _| refuse!("a {name} is not allowed in this place");
    let kernel = Kernel { name, returns: returns.data.clone(), run: Box::new(run) };
    Typed::new(ScalarUDF::from(kernel).call(args), returns)
}

fn by_row<T: Value>(
    name: &'static str,
    args: impl IntoIterator<Item = Typed>,
    returns: Type,
    is_strict: bool,
    function: impl Fn(Row) -> Result<T> + Send + Sync + 'static,
) -> Typed {
    let kind = returns.clone();
    let run = move |args: &[ArrayRef], rows: usize| {
        let nulls = skipped_rows(name, args, rows, is_strict)?;
        let columns = args.iter().map(Column::new).collect_vec();
        let (mut values, mut bytes) = (Vec::new(), 0);
        values.resize_with(rows, T::default);
        let (columns, valid) = (&columns[..], nulls.as_ref());
        for (row, value) in values.iter_mut().enumerate() {
            if valid.is_some_and(|valid| valid.is_null(row)) {
                continue;
            }
            *value = function(Row::new(columns, row))?;
            bytes += value.heap_bytes();
            if bytes > MAX_BATCH_BYTES {
                return Err(too_much(name));
            }
        }
        T::column(values, nulls, &kind)
    };
    call(name, args, returns, Box::new(run))
}

/// The rows that are NULL whatever the function would give.
fn skipped_rows(name: &str, args: &[ArrayRef], rows: usize, is_strict: bool) -> Result<Option<NullBuffer>> {
    // The optimizer tries conditions on a NULL that has no type. It takes an error for "cannot tell".
    if args.iter().any(|arg| arg.data_type().is_null()) {
        refuse!("{name}() got a value that has no type");
    }
    let mut nulls = None;
    for arg in args.iter().filter(|arg| is_strict && arg.null_count() > 0) {
        let own = if arg.len() == rows { arg.nulls().cloned() } else { Some(NullBuffer::new_null(rows)) };
        nulls = NullBuffer::union(nulls.as_ref(), own.as_ref());
    }
    Ok(nulls)
}

fn too_much(name: &str) -> Error {
    let message =
        format!("{name}() would make more than the 256 MiB that a function may make for a batch of rows");
    Error::new(ErrorKind::TooLarge, message)
}

fn call(name: &'static str, args: impl IntoIterator<Item = Typed>, returns: Type, run: Run) -> Typed {
    let kernel = Kernel { name, returns: returns.data.clone(), run };
    Typed::new(fold(ScalarUDF::from(kernel).call(args.into_iter().map(|arg| arg.expr).collect())), returns)
}

/// The value of `expr` if its operands are constants. One that fails is left to fail if a row reaches it.
pub(crate) fn fold(expr: Expr) -> Expr {
    let mut is_constant = match &expr {
        Expr::ScalarFunction(call) => call.func.signature().volatility == Volatility::Immutable,
        Expr::AggregateFunction(_) | Expr::WindowFunction(_) | Expr::Unnest(_) | Expr::Alias(_) => false,
        Expr::Literal(..) | Expr::Column(_) | Expr::OuterReferenceColumn(..) | Expr::Placeholder(_) => false,
        _ => true,
    };
    let _ = expr.apply_children(|operand| {
        is_constant &= operand.as_literal().is_some();
        Ok(if is_constant { TreeNodeRecursion::Continue } else { TreeNodeRecursion::Stop })
    });
    match is_constant.then(|| evaluate(&expr)) {
        Some(Ok(value)) => Expr::Literal(value, None),
        _ => expr,
    }
}

/// Computes an expression that reads no column.
pub(super) fn evaluate(expr: &Expr) -> Result<ScalarValue> {
    if let Some(value) = expr.as_literal() {
        return Ok(value.clone());
    }
    let schema = DFSchema::empty();
    let options = RecordBatchOptions::new().with_row_count(Some(1));
    let row = RecordBatch::try_new_with_options(schema.inner().clone(), Vec::new(), &options)?;
    Ok(match unguarded(expr, &schema)?.evaluate(&row)? {
        ColumnarValue::Scalar(value) => value,
        ColumnarValue::Array(values) => ScalarValue::try_from_array(&values, 0)?,
    })
}

/// Makes an expression ready to run on batches of `schema`.
pub fn compile(expr: &Expr, schema: &DFSchema) -> Result<Arc<dyn PhysicalExpr>> {
    unguarded(&guard(expr.clone().unalias_nested().data, schema)?.data, schema)
}

pub(super) fn unguarded(expr: &Expr, schema: &DFSchema) -> Result<Arc<dyn PhysicalExpr>> {
    let properties = &ExecutionProps::new();
    Ok(datafusion::physical_expr::create_physical_expr(expr, schema, properties, &Default::default())?)
}

impl PartialEq for Kernel {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name && self.returns == other.returns
    }
}

impl Eq for Kernel {}

/// The optimizer takes two calls for one if their hashes and names agree, so the type must be in the hash.
impl Hash for Kernel {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.name, &self.returns).hash(state);
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

/// The signature of a function whose arguments were typed before it was made.
pub(super) fn as_given() -> &'static Signature {
    static SIGNATURE: LazyLock<Signature> = LazyLock::new(|| Signature::user_defined(Volatility::Immutable));
    &SIGNATURE
}

impl ScalarUDFImpl for Kernel {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &Signature {
        as_given()
    }

    fn coerce_types(&self, arguments: &[DataType]) -> datafusion::error::Result<Vec<DataType>> {
        Ok(arguments.to_vec())
    }

    fn return_type(&self, _: &[DataType]) -> datafusion::error::Result<DataType> {
        Ok(self.returns.clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> datafusion::error::Result<ColumnarValue> {
        if call.number_rows == 0 {
            return Ok(ColumnarValue::Array(new_empty_array(&self.returns)));
        }
        let is_constant = call.args.iter().all(|arg| matches!(arg, ColumnarValue::Scalar(_)));
        let args: Vec<_> = call.args.into_iter().map(|arg| arg.into_array(1)).try_collect()?;
        Ok(match is_constant {
            true => ColumnarValue::Scalar(ScalarValue::try_from_array(&(self.run)(&args, 1)?, 0)?),
            false => ColumnarValue::Array((self.run)(&args, call.number_rows)?),
        })
    }
}

/// An argument such as a zone or a pattern, which is read once if it is a constant.
pub(super) struct Prepared<T> {
    constant: Option<T>,
    read: Box<Reader<T>>,
}

type Reader<T> = dyn Fn(&str) -> Result<T> + Send + Sync;

impl<T: Clone> Prepared<T> {
    pub fn new(arg: &Typed, read: impl Fn(&str) -> Result<T> + Send + Sync + 'static) -> Result<Self> {
        Ok(Self { constant: arg.constant_text().map(&read).transpose()?, read: Box::new(read) })
    }

    #[inline]
    pub fn get(&self, row: Row, arg: usize) -> Result<Cow<'_, T>> {
        match &self.constant {
            Some(constant) => Ok(Cow::Borrowed(constant)),
            None => (self.read)(row.text(arg)).map(Cow::Owned),
        }
    }
}
