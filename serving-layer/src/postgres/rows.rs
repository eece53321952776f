//! Arrow columns as Postgres columns: their types, and their values as text or binary.
//!
//! arrow-pg writes the plain cases. The exceptions are that decimals, floats
//! and times have Postgres's own text. What Postgres has no type for is sent as JSON.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{
    DataType, Date32Type, Field, FieldRef, Float32Type, Float64Type, IntervalMonthDayNanoType, IntervalUnit,
    Schema, TimeUnit, TimestampMicrosecondType,
};
use arrow::temporal_conversions::MICROSECONDS_IN_DAY;
use arrow::util::display::FormatOptions;
use datafusion_postgres::arrow_pg::encoder::encode_value;
use datafusion_postgres::pgwire::api::Type;
use datafusion_postgres::pgwire::api::results::{DataRowEncoder, FieldFormat, FieldInfo};
use datafusion_postgres::pgwire::error::PgWireResult;
use datafusion_postgres::pgwire::messages::data::{DataRow, RowDescription};
use dovetail_formats::results::{Cells, Text};
use dovetail_shared_logic::catalog::timestamp_type;
use dovetail_shared_logic::meaning::{
    Zone, date_text, float_text, instant_text, interval_text, is_json, wall_clock_text,
};
use dovetail_shared_logic::{Error, Result};

use super::numeric;

/// Postgres counts from the year 2000.
pub(super) const EPOCH_DAYS: i32 = 10_957;
pub(super) const EPOCH_MICROSECONDS: i64 = EPOCH_DAYS as i64 * MICROSECONDS_IN_DAY;

/// A value that does not fit is an error, and never NULL.
const EXACTLY: CastOptions = CastOptions { safe: false, format_options: FormatOptions::new() };

/// The format codes of a `Bind` message: none for text, one for all values, or one for each.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Formats(pub Vec<i16>);

impl Formats {
    pub(super) fn of(&self, count: usize) -> Result<Vec<FieldFormat>> {
        match self.0[..] {
            [] => Ok(vec![FieldFormat::Text; count]),
            [code] => Ok(vec![FieldFormat::from(code); count]),
            _ if self.0.len() == count => Ok(self.0.iter().copied().map(FieldFormat::from).collect()),
            _ => Err(Error::invalid(format!("{} formats were given for {count} values", self.0.len()))),
        }
    }
}

pub(super) fn wire_type(data_type: &DataType) -> Type {
    use DataType::*;
    match data_type {
        Boolean => Type::BOOL,
        Int8 | Int16 | UInt8 => Type::INT2,
        Int32 | UInt16 => Type::INT4,
        Int64 | UInt32 | UInt64 => Type::INT8,
        Float16 | Float32 => Type::FLOAT4,
        Float64 => Type::FLOAT8,
        Decimal32(..) | Decimal64(..) | Decimal128(..) | Decimal256(..) => Type::NUMERIC,
        Null | Utf8 | LargeUtf8 | Utf8View => Type::TEXT,
        Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => Type::BYTEA,
        Date32 | Date64 => Type::DATE,
        Time32(_) | Time64(_) => Type::TIME,
        Timestamp(_, None) => Type::TIMESTAMP,
        Timestamp(..) => Type::TIMESTAMPTZ,
        Duration(_) | Interval(_) => Type::INTERVAL,
        Dictionary(_, values) => wire_type(values),
        List(item) | LargeList(item) | FixedSizeList(item, _) => match wire_type(item.data_type()) {
            Type::BOOL => Type::BOOL_ARRAY,
            Type::INT2 => Type::INT2_ARRAY,
            Type::INT4 => Type::INT4_ARRAY,
            Type::INT8 => Type::INT8_ARRAY,
            Type::FLOAT8 => Type::FLOAT8_ARRAY,
            Type::TEXT => Type::TEXT_ARRAY,
            _ => Type::JSON,
        },
        _ => Type::JSON,
    }
}

/// The Arrow type that holds a Postgres type's values. There is none for decimals, whose scales differ.
pub(super) fn arrow_type(wire: &Type) -> Option<DataType> {
    let list = |item| DataType::new_list(item, true);
    Some(match *wire {
        Type::BOOL => DataType::Boolean,
        Type::INT2 => DataType::Int16,
        Type::INT4 => DataType::Int32,
        Type::INT8 => DataType::Int64,
        Type::FLOAT4 => DataType::Float32,
        Type::FLOAT8 => DataType::Float64,
        Type::TEXT => DataType::Utf8,
        Type::BYTEA => DataType::Binary,
        Type::DATE => DataType::Date32,
        Type::TIME => DataType::Time64(TimeUnit::Microsecond),
        Type::TIMESTAMP => DataType::Timestamp(TimeUnit::Microsecond, None),
        Type::TIMESTAMPTZ => timestamp_type(),
        Type::INTERVAL => DataType::Interval(IntervalUnit::MonthDayNano),
        Type::BOOL_ARRAY => list(DataType::Boolean),
        Type::INT2_ARRAY => list(DataType::Int16),
        Type::INT4_ARRAY => list(DataType::Int32),
        Type::INT8_ARRAY => list(DataType::Int64),
        Type::FLOAT8_ARRAY => list(DataType::Float64),
        Type::TEXT_ARRAY => list(DataType::Utf8),
        _ => return None,
    })
}

/// A decimal's precision and scale, packed as Postgres does. Other types have -1.
pub(super) fn type_modifier(data_type: &DataType) -> i32 {
    match *data_type {
        DataType::Decimal128(precision, scale @ 0..) => (i32::from(precision) << 16 | i32::from(scale)) + 4,
        _ => -1,
    }
}

/// The bytes of a value, or -1 if they vary.
pub(super) fn type_size(wire: &Type) -> i16 {
    let width = arrow_type(wire).and_then(|data_type| data_type.primitive_width());
    width.map_or(if *wire == Type::BOOL { 1 } else { -1 }, |width| width as i16)
}

/// The columns of a result.
pub(super) struct Columns {
    fields: Arc<Vec<FieldInfo>>,
}

/// Writes the value in one row of a column, which is not NULL.
type Writer<'a> = Box<dyn FnMut(&mut DataRowEncoder, usize) -> Result<()> + 'a>;

impl Columns {
    pub(super) fn new(schema: &Schema, formats: &Formats) -> Result<Self> {
        if i16::try_from(schema.fields().len()).is_err() {
            return Err(Error::invalid("the result has more columns than Postgres allows; select fewer"));
        }
        let fields = schema.fields().iter().zip(formats.of(schema.fields().len())?).map(|(field, format)| {
            let wire = if is_json(field) { Type::JSON } else { wire_type(field.data_type()) };
            FieldInfo::new(field.name().replace('\0', ""), None, None, wire.clone(), format)
                .with_type_size(type_size(&wire))
                .with_type_modifier(type_modifier(field.data_type()))
        });
        Ok(Self { fields: Arc::new(fields.collect()) })
    }

    pub(super) fn names(&self) -> Vec<String> {
        self.fields.iter().map(|field| field.name().to_owned()).collect()
    }

    pub(super) fn types(&self) -> Vec<Type> {
        self.fields.iter().map(|field| field.datatype().clone()).collect()
    }

    pub(super) fn description(&self) -> RowDescription {
        RowDescription::new(self.fields.iter().map(Into::into).collect())
    }

    pub(super) fn encode(&self, batch: &RecordBatch, zone: Zone) -> Result<Vec<DataRow>> {
        let columns = batch.columns().iter().zip(batch.schema_ref().fields()).zip(self.fields.iter());
        let columns = columns.map(|((array, field), info)| {
            let array = arrow_type(info.datatype())
                .map_or(Ok(array.clone()), |wanted| cast_with_options(array, &wanted, &EXACTLY))?;
            Ok((Arc::new(Field::clone(field).with_data_type(array.data_type().clone())), array))
        });
        let columns = columns.collect::<Result<Vec<_>>>()?;
        let writers = columns.iter().zip(self.fields.iter());
        let writers = writers
            .map(|((field, array), info)| Ok((array.logical_nulls(), writer(field, array, info, zone)?)));
        let mut writers = writers.collect::<Result<Vec<_>>>()?;
        let mut out = DataRowEncoder::new(self.fields.clone());
        let rows = (0..batch.num_rows()).map(|row| {
            for (nulls, write) in &mut writers {
                if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
                    written(out.encode_field(&None::<i16>))?;
                } else {
                    write(&mut out, row)?;
                }
            }
            Ok(out.take_row())
        });
        rows.collect()
    }
}

fn writer<'a>(
    field: &'a FieldRef,
    array: &'a ArrayRef,
    info: &'a FieldInfo,
    zone: Zone,
) -> Result<Writer<'a>> {
    let binary = info.format() == FieldFormat::Binary;
    let plain = move |out: &mut DataRowEncoder, row| written(encode_value(out, array, row, field, info));
    let raw = move |out: &mut DataRowEncoder, bytes: &[u8]| {
        let options = info.format_options();
        written(out.encode_field_with_type_and_format(&bytes, &Type::BYTEA, FieldFormat::Binary, options))
    };
    let micros = move |row| array.as_primitive::<TimestampMicrosecondType>().value(row);
    let days = move |row| array.as_primitive::<Date32Type>().value(row);
    Ok(match *info.datatype() {
        Type::JSON => {
            let mut cells = Cells::new(field, array)?;
            Box::new(move |out, row| {
                let mut json = Vec::new();
                cells.write(row, &mut json);
                raw(out, &json)
            })
        }
        Type::NUMERIC => {
            let mut texts = Text::new(array)?;
            Box::new(move |out, row| match texts.of(row) {
                text if binary => raw(out, &numeric::encode(text)),
                text => raw(out, text.as_bytes()),
            })
        }
        Type::TIMESTAMP | Type::TIMESTAMPTZ if binary => {
            Box::new(move |out, row| raw(out, &micros(row).saturating_sub(EPOCH_MICROSECONDS).to_be_bytes()))
        }
        Type::DATE if binary => {
            Box::new(move |out, row| raw(out, &days(row).saturating_sub(EPOCH_DAYS).to_be_bytes()))
        }
        _ if binary => Box::new(plain),
        Type::FLOAT4 => Box::new(move |out, row| {
            raw(out, float_text(array.as_primitive::<Float32Type>().value(row)).as_bytes())
        }),
        Type::FLOAT8 => Box::new(move |out, row| {
            raw(out, float_text(array.as_primitive::<Float64Type>().value(row)).as_bytes())
        }),
        Type::TIMESTAMP => Box::new(move |out, row| raw(out, wall_clock_text(micros(row))?.as_bytes())),
        Type::TIMESTAMPTZ => Box::new(move |out, row| raw(out, instant_text(micros(row), zone)?.as_bytes())),
        Type::DATE => Box::new(move |out, row| raw(out, date_text(days(row).into())?.as_bytes())),
        Type::INTERVAL => Box::new(move |out, row| {
            raw(out, interval_text(array.as_primitive::<IntervalMonthDayNanoType>().value(row)).as_bytes())
        }),
        _ => Box::new(plain),
    })
}

fn written(result: PgWireResult<()>) -> Result<()> {
    result.map_err(|error| Error::invalid(format!("a value has no Postgres form: {error}")))
}
