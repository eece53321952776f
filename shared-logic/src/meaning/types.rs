//! The types of values: an Arrow type, and what Postgres knows beyond it.

use std::fmt;

use arrow::datatypes::{DataType, Field, IntervalUnit, TimeUnit};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::Expr;

use crate::catalog::{Column, ColumnType, Stream, hidden, timestamp_type};

/// Postgres's `NUMERIC` with no scale, such as a quotient. It holds every `DECIMAL(p, s)`, and its trailing zeros
/// mean nothing.
pub(super) const UNCONSTRAINED: DataType = DataType::Decimal256(76, 38);

pub fn is_unconstrained(data_type: &DataType) -> bool {
    *data_type == UNCONSTRAINED
}

/// What the Arrow type does not say. For an array, it is about the items.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    Plain,
    /// A quoted literal, NULL or a parameter, held as text until its place gives it a type.
    Unknown,
    /// An integer that is a `NUMERIC` in Postgres, such as `sum` of a `BIGINT`. Its quotients have fractions.
    Whole,
    /// A decimal that is shown as a float, such as `avg` of integers.
    Float,
    /// A float that is shown as an integer, such as `date_part('hour', ts)`.
    Integral,
    /// A wall-clock time in a named zone, which is shown without `Z`.
    Local,
    /// `CHAR(n)`, held without the spaces that it is shown with.
    Padded(u16),
    /// JSON that is shown as a value.
    Json,
    /// A stream's JSON column, which is shown as the text that was sent.
    JsonText,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    Unknown,
    Boolean,
    Integer,
    Numeric,
    Float,
    Text,
    Json,
    Date,
    Time,
    WallClock,
    Instant,
    Interval,
    Array,
    Other,
}

impl Class {
    pub fn is_number(self) -> bool {
        matches!(self, Self::Integer | Self::Numeric | Self::Float)
    }

    /// A date, or a timestamp of either kind.
    pub fn is_dated(self) -> bool {
        matches!(self, Self::Date | Self::WallClock | Self::Instant)
    }

    pub fn is_textual(self) -> bool {
        matches!(self, Self::Text | Self::Unknown)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Type {
    pub data: DataType,
    pub form: Form,
}

impl Type {
    pub const BOOLEAN: Self = Self::plain(DataType::Boolean);
    pub const INT: Self = Self::plain(DataType::Int32);
    pub const BIGINT: Self = Self::plain(DataType::Int64);
    pub const DOUBLE: Self = Self::plain(DataType::Float64);
    pub const NUMERIC: Self = Self::plain(UNCONSTRAINED);
    pub const TEXT: Self = Self::plain(DataType::Utf8);
    pub const UNKNOWN: Self = Self { data: DataType::Utf8, form: Form::Unknown };
    pub const JSON: Self = Self { data: DataType::Utf8, form: Form::Json };
    pub const DATE: Self = Self::plain(DataType::Date32);
    pub const TIME: Self = Self::plain(DataType::Time64(TimeUnit::Microsecond));
    pub const WALL_CLOCK: Self = Self::plain(DataType::Timestamp(TimeUnit::Microsecond, None));
    pub const INTERVAL: Self = Self::plain(DataType::Interval(IntervalUnit::MonthDayNano));

    pub const fn plain(data: DataType) -> Self {
        Self { data, form: Form::Plain }
    }

    /// The type of one of a stream's columns, a hidden one too.
    pub(super) fn of(stream: &Stream, field: &Field) -> Self {
        let is_json = |column: &Column| column.name == *field.name() && column.kind == ColumnType::Json;
        let is_json = field.name() == hidden::EXTRA || stream.columns.iter().any(is_json);
        Self { data: field.data_type().clone(), form: if is_json { Form::JsonText } else { Form::Plain } }
    }

    pub fn instant() -> Self {
        Self::plain(timestamp_type())
    }

    /// The narrowest decimal with so many digits before and after the point.
    pub(super) fn decimal(whole_digits: i32, scale: i32) -> Self {
        Self::plain(match whole_digits + scale {
            digits @ ..=38 => DataType::Decimal128(digits.max(1) as u8, scale as i8),
            _ => DataType::Decimal256(76, scale.min(38) as i8),
        })
    }

    pub fn with(self, form: Form) -> Self {
        Self { form, ..self }
    }

    pub fn array(self) -> Self {
        let form = if self.form == Form::Unknown { Form::Plain } else { self.form };
        Self { data: DataType::new_list(self.data, true), form }
    }

    pub fn item(&self) -> Option<Self> {
        let DataType::List(item) = &self.data else { return None };
        Some(Self { data: item.data_type().clone(), form: self.form })
    }

    pub(super) fn class(&self) -> Class {
        use DataType::*;
        match (&self.data, self.form) {
            (List(_), _) => Class::Array,
            (_, Form::Unknown) => Class::Unknown,
            (_, Form::Json | Form::JsonText) => Class::Json,
            (_, Form::Whole) | (Decimal128(_, 0..) | Decimal256(_, 0..), _) => Class::Numeric,
            (Boolean, _) => Class::Boolean,
            (Int16 | Int32 | Int64, _) => Class::Integer,
            (Float32 | Float64, _) => Class::Float,
            (Utf8, _) => Class::Text,
            (Date32, _) => Class::Date,
            (Time64(TimeUnit::Microsecond), _) => Class::Time,
            (Timestamp(TimeUnit::Microsecond, None), _) => Class::WallClock,
            (Timestamp(TimeUnit::Microsecond, Some(zone)), _) if &**zone == "UTC" => Class::Instant,
            (Interval(IntervalUnit::MonthDayNano), _) => Class::Interval,
            _ => Class::Other,
        }
    }

    /// How many digits an integer or a decimal may have before the point, and after it.
    pub(super) fn digits(&self) -> (i32, i32) {
        match self.data {
            DataType::Int16 => (5, 0),
            DataType::Int32 => (10, 0),
            DataType::Decimal128(precision, scale) | DataType::Decimal256(precision, scale) => {
                (i32::from(precision) - i32::from(scale), scale.into())
            }
            _ => (19, 0),
        }
    }

    pub(super) fn is_unconstrained(&self) -> bool {
        is_unconstrained(&self.data)
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.class() {
            Class::Json => f.write_str("JSON"),
            Class::Instant => f.write_str("TIMESTAMPTZ"),
            _ if self.data == DataType::Int16 => f.write_str("SMALLINT"),
            _ if self.data == DataType::Float32 => f.write_str("REAL"),
            _ => f.write_str(&super::type_name(&self.data)),
        }
    }
}

/// An expression and its type.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Typed {
    pub expr: Expr,
    pub kind: Type,
}

impl Typed {
    pub fn new(expr: Expr, kind: Type) -> Self {
        Self { expr, kind }
    }

    pub fn literal(value: impl Into<ScalarValue>) -> Self {
        let value = value.into();
        Self { kind: Type::plain(value.data_type()), expr: Expr::Literal(value, None) }
    }

    pub fn unknown(text: Option<String>) -> Self {
        Self::new(Expr::Literal(ScalarValue::Utf8(text), None), Type::UNKNOWN)
    }

    pub fn null(kind: &Type) -> crate::Result<Self> {
        Ok(Self::new(Expr::Literal(ScalarValue::try_new_null(&kind.data)?, None), kind.clone()))
    }

    pub fn with(self, form: Form) -> Self {
        Self { kind: self.kind.with(form), ..self }
    }

    pub(super) fn class(&self) -> Class {
        self.kind.class()
    }

    pub fn constant(&self) -> Option<&ScalarValue> {
        self.expr.as_literal()
    }

    pub fn constant_text(&self) -> Option<&str> {
        self.constant()?.try_as_str()?
    }

    pub fn constant_integer(&self) -> Option<i64> {
        match *self.constant()? {
            ScalarValue::Int16(value) => value.map(i64::from),
            ScalarValue::Int32(value) => value.map(i64::from),
            ScalarValue::Int64(value) => value,
            _ => None,
        }
    }

    pub fn is_null(&self) -> bool {
        self.constant().is_some_and(ScalarValue::is_null)
    }
}
