//! A query's columns as a client gets them.
//!
//! Inside a plan, `avg` of integers is a decimal, as in Postgres, and a quotient has 38 places. This last step gives
//! each column its name and the type that it is shown with.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray, RecordBatch, RecordBatchOptions};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::logical_expr::{Operator, ident};
use datafusion::physical_expr::PhysicalExpr;
use itertools::Itertools;

use super::casts::cast;
use super::kernel::compile;
use super::types::{Class, Form, Type, Typed};
use super::{Context, Zone, arrays, logic, text};
use crate::catalog::{Column, ColumnType, Nuance};
use crate::{Error, Result};

const EXTENSION: (&str, &str) = ("ARROW:extension:name", "arrow.json");

/// Whether a column's texts, or those of its arrays, are JSON values.
pub fn is_json(field: &Field) -> bool {
    field.extension_type_name() == Some(EXTENSION.1)
}

/// `column = 'text'`, for rows that have been presented.
pub fn equals(rows: &RecordBatch, column: usize, text: &str) -> Result<BooleanArray> {
    let rows = rows.project(&[column])?;
    let field = rows.schema_ref().field(0);
    let kind =
        Type::plain(field.data_type().clone()).with(if is_json(field) { Form::Json } else { Form::Plain });
    let (value, text) = (Typed::new(ident(field.name()), kind), Typed::unknown(Some(text.into())));
    let test = logic::compare(&Context::new(Zone::UTC), Operator::Eq, value, text)?;
    let passed = compile(&test.expr, &DFSchema::try_from(rows.schema())?)?.evaluate(&rows)?;
    Ok(passed.into_array(rows.num_rows())?.as_boolean().clone())
}

/// One column of a query.
#[derive(Clone, Debug, PartialEq)]
pub struct Output {
    /// What Postgres calls it: `sum`.
    pub name: String,
    /// What it is called over HTTP and in a view: `sum(sales.units)`.
    pub label: String,
    pub(crate) kind: Type,
}

impl Output {
    /// The column of a table that holds its values as [`Audience::Columns`] gets them.
    pub(crate) fn frozen(&self) -> Result<(Column, Option<Nuance>)> {
        let held = Typed::new(ident("value"), self.kind.clone());
        let shown = show(&Context::new(Zone::UTC), held, Audience::Columns)?.kind;
        let kind = match shown.data {
            DataType::Utf8 if shown.class() == Class::Json => ColumnType::Json,
            DataType::Utf8 => ColumnType::Text,
            DataType::Boolean => ColumnType::Boolean,
            DataType::Int16 | DataType::Int32 => ColumnType::Int,
            DataType::Int64 => ColumnType::BigInt,
            DataType::Float32 | DataType::Float64 => ColumnType::Double,
            DataType::Decimal128(precision, scale @ 0..) => ColumnType::Decimal { precision, scale },
            DataType::Date32 => ColumnType::Date,
            DataType::Timestamp(..) => ColumnType::Timestamp,
            _ => {
                return Err(Error::invalid(format!(
                    "a table cannot hold {}, which is of the type {shown}: cast it to TEXT, or use to_json",
                    self.label
                )));
            }
        };
        let nuance = match (self.kind.form, self.kind.class()) {
            (Form::Whole, _) => Some(Nuance::Whole),
            (Form::Local, _) => Some(Nuance::Local),
            (_, Class::WallClock) => Some(Nuance::WallClock),
            _ => None,
        };
        Ok((Column { name: self.label.clone(), kind, not_null: false, computed: None }, nuance))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Audience {
    /// JSON and the other formats of text.
    Text,
    /// Arrow and Parquet, whose readers seldom take a decimal of more than 38 digits.
    Columns,
    Postgres,
}

pub struct Presenter {
    pub schema: SchemaRef,
    /// For each column that changes, how.
    conversions: Vec<Option<Arc<dyn PhysicalExpr>>>,
}

impl Presenter {
    pub fn new(columns: &[Output], audience: Audience, zone: Zone) -> Result<Self> {
        let (context, mut fields, mut conversions) = (Context::new(zone), Vec::new(), Vec::new());
        for column in columns {
            let held = Typed::new(ident("value"), column.kind.clone());
            let shown = show(&context, held.clone(), audience)?;
            let conversion = (shown.expr != held.expr).then(|| {
                compile(
                    &shown.expr,
                    &DFSchema::try_from(Schema::new(vec![Field::new("value", held.kind.data, true)]))?,
                )
            });
            conversions.push(conversion.transpose()?);
            let name = if audience == Audience::Postgres { &column.name } else { &column.label };
            let metadata = (shown.kind.form == Form::Json && shown.class() == Class::Json)
                .then(|| (EXTENSION.0.into(), EXTENSION.1.into()));
            fields.push(Field::new(name, shown.kind.data, true).with_metadata(HashMap::from_iter(metadata)));
        }
        Ok(Self { schema: Arc::new(Schema::new(fields)), conversions })
    }

    pub fn present(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        let columns =
            rows.columns().iter().zip(&self.conversions).map(|(values, conversion)| match conversion {
                None => Ok(values.clone()),
                Some(conversion) => conversion
                    .evaluate(&RecordBatch::try_from_iter([("value", values.clone())])?)?
                    .into_array(values.len()),
            });
        let options =
            RecordBatchOptions::new().with_row_count(Some(rows.num_rows())).with_match_field_names(false);
        Ok(RecordBatch::try_new_with_options(self.schema.clone(), columns.try_collect()?, &options)?)
    }
}

fn show(context: &Context, value: Typed, audience: Audience) -> Result<Typed> {
    match (value.kind.form, &value.kind.data) {
        (_, DataType::List(_)) => {
            arrays::map_items(context, "show", value, |item| show(context, item, audience))
        }
        (Form::Float, _) => cast(context, value, &Type::DOUBLE),
        (Form::Integral, _) => cast(context, value, &Type::INT),
        (Form::Padded(width), _) => Ok(text::padded(value, width)),
        (_, &DataType::Decimal256(_, scale)) if audience == Audience::Columns => {
            let scale = if value.kind.is_unconstrained() { 18 } else { scale };
            cast(context, value, &Type::plain(DataType::Decimal128(38, scale)))
        }
        // In UTC it is the same time as an instant, which is what most readers expect.
        (Form::Plain, DataType::Timestamp(_, None))
            if audience != Audience::Postgres && context.zone.is_utc() =>
        {
            cast(context, value, &Type::instant())
        }
        _ => Ok(value),
    }
}
