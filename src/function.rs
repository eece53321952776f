//! SQL functions written in Rust.
//!
//! [`from_fn`] makes a scalar function of a closure. For whole columns at a time, other types or an aggregate, write a
//! DataFusion function with [`create_udf`] or [`create_udaf`].
//!
//! ```
//! use dovetail::{Dovetail, function};
//!
//! # #[tokio::main]
//! # async fn main() -> dovetail::Result<()> {
//! # let folder = tempfile::tempdir()?;
//! let domain = function::from_fn("domain", |address: String| Some(address.split_once('@')?.1.to_lowercase()));
//! let dovetail = Dovetail::builder(&folder).scalar_function(domain, "1").open().await?;
//!
//! let rows: Vec<(Option<String>,)> = dovetail.query("SELECT domain('Ada@Example.org')").rows().await?;
//! assert_eq!(rows, [(Some("example.org".to_owned()),)]);
//! # dovetail.shutdown().await
//! # }
//! ```
//!
//! A function's result must depend on its arguments alone. Whenever you change what it computes, give it a new
//! *version*: the views that call it are then rebuilt once Dovetail is open, and are [busy](crate::ErrorKind::Busy)
//! until then. Register the same functions in every process of a deployment. Where one is missing, the views that call
//! it fail with its name, and all else works.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, BinaryArray, BooleanArray, Float64Array, Int32Array, Int64Array, StringArray,
};
use arrow::datatypes::DataType;
#[doc(no_inline)]
pub use datafusion::common::ScalarValue;
#[doc(no_inline)]
pub use datafusion::logical_expr::{
    Accumulator, AggregateUDF, ColumnarValue, ScalarUDF, Volatility, create_udaf, create_udf,
};

use crate::Error;

/// A scalar function that calls `function` for each row.
///
/// It takes one to five [`Value`]s, and returns one, or a `Result` of one. Where an argument is NULL and not an
/// `Option`, the result is NULL. An error or a panic fails the query or the view, as a division by zero does.
pub fn from_fn<Arguments, F: RowFunction<Arguments>>(name: &str, function: F) -> ScalarUDF {
    let label = name.to_owned();
    let invoke = move |values: &[ColumnarValue]| {
        let columns = ColumnarValue::values_to_arrays(values)?;
        let results = catch_unwind(AssertUnwindSafe(|| function.apply(&columns)))
            .unwrap_or_else(|_| Err("it panicked; mend it, and give it a new version".into()))
            .map_err(|cause| Error::invalid(format!("{label}() failed: {cause}")))?;
        if values.iter().all(|value| matches!(value, ColumnarValue::Scalar(_))) {
            return Ok(ColumnarValue::Scalar(ScalarValue::try_from_array(&results, 0)?));
        }
        Ok(ColumnarValue::Array(results))
    };
    create_udf(name, F::argument_types(), F::result_type(), Volatility::Immutable, Arc::new(invoke))
}

/// A Rust type that stands for a SQL type.
///
/// | Rust | `bool` | `i32` | `i64` | `f64` | `String` | `Vec<u8>` |
/// | --- | --- | --- | --- | --- | --- | --- |
/// | SQL | `BOOLEAN` | `INT` | `BIGINT` | `DOUBLE` | `TEXT` | `BYTEA` |
pub trait Value: Sized {
    /// The type of its columns.
    fn data_type() -> DataType;

    /// The value in a column of that type. `None` if it is a NULL that `Self` cannot hold.
    fn read(column: &dyn Array, row: usize) -> Option<Self>;

    /// A column of that type.
    fn column(values: Vec<Option<Self>>) -> ArrayRef;
}

macro_rules! values {
    ($($rust:ty: $data_type:ident in $array:ty),*) => {$(
        impl Value for $rust {
            fn data_type() -> DataType {
                DataType::$data_type
            }

            fn read(column: &dyn Array, row: usize) -> Option<Self> {
                let column: &$array = column.as_any().downcast_ref().expect("arguments are cast to their types");
                column.is_valid(row).then(|| column.value(row).to_owned())
            }

            fn column(values: Vec<Option<Self>>) -> ArrayRef {
                Arc::new(<$array>::from_iter(values))
            }
        }
    )*};
}

values!(
    bool: Boolean in BooleanArray,
    i32: Int32 in Int32Array,
    i64: Int64 in Int64Array,
    f64: Float64 in Float64Array,
    String: Utf8 in StringArray,
    Vec<u8>: Binary in BinaryArray
);

impl<T: Value> Value for Option<T> {
    fn data_type() -> DataType {
        T::data_type()
    }

    fn read(column: &dyn Array, row: usize) -> Option<Self> {
        Some(T::read(column, row))
    }

    fn column(values: Vec<Option<Self>>) -> ArrayRef {
        T::column(values.into_iter().map(Option::flatten).collect())
    }
}

/// What a closure of [`from_fn`] returns: a [`Value`], or a `Result` of one.
pub trait Returned {
    /// The value of a call that succeeds.
    type Value: Value;

    /// That value, or why there is none.
    fn into_result(self) -> Result<Self::Value, String>;
}

impl<T: Value> Returned for T {
    type Value = T;

    fn into_result(self) -> Result<T, String> {
        Ok(self)
    }
}

impl<T: Value, E: Display> Returned for Result<T, E> {
    type Value = T;

    fn into_result(self) -> Result<T, String> {
        self.map_err(|error| error.to_string())
    }
}

/// A closure that [`from_fn`] takes. `Arguments` is the tuple of its arguments' types.
pub trait RowFunction<Arguments>: Send + Sync + 'static {
    /// The types to which SQL casts the arguments.
    fn argument_types() -> Vec<DataType>;

    /// The type of the result.
    fn result_type() -> DataType;

    /// The results for columns of arguments.
    fn apply(&self, columns: &[ArrayRef]) -> Result<ArrayRef, String>;
}

macro_rules! row_function {
    ($($argument:ident $index:tt),*) => {
        impl<F, R: Returned, $($argument: Value),*> RowFunction<($($argument,)*)> for F
        where
            F: Fn($($argument),*) -> R + Send + Sync + 'static,
        {
            fn argument_types() -> Vec<DataType> {
                vec![$($argument::data_type()),*]
            }

            fn result_type() -> DataType {
                R::Value::data_type()
            }

            fn apply(&self, columns: &[ArrayRef]) -> Result<ArrayRef, String> {
                let call = |row| Some(self($($argument::read(columns[$index].as_ref(), row)?),*).into_result());
                let results = (0..columns[0].len()).map(|row| call(row).transpose());
                Ok(R::Value::column(results.collect::<Result<_, _>>()?))
            }
        }
    };
}

row_function!(A 0);
row_function!(A 0, B 1);
row_function!(A 0, B 1, C 2);
row_function!(A 0, B 1, C 2, D 3);
row_function!(A 0, B 1, C 2, D 3, E 4);
