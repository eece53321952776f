//! How each Arrow value is written as JSON.
//!
//! Arrow's encoders do the plain cases. The exceptions keep values that a JSON number would lose:
//! decimals and non-finite floats are text, and a JSON value is itself.

use std::fmt::Write as _;
use std::sync::{Arc, LazyLock};

use arrow::array::{Array, ArrowPrimitiveType, AsArray, PrimitiveArray, StringArray};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{DataType, FieldRef, Float32Type, Float64Type};
use arrow::error::ArrowError;
use arrow::json::writer::{Encoder, EncoderFactory, EncoderOptions, NullableEncoder, make_encoder};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use dovetail_shared_logic::Result;
use dovetail_shared_logic::meaning::{is_json, is_unconstrained};
use serde::Serialize;

static OPTIONS: LazyLock<EncoderOptions> = LazyLock::new(|| {
    EncoderOptions::default().with_explicit_nulls(true).with_encoder_factory(Arc::new(Exceptions))
});

/// The JSON of one column's cells.
pub struct Cells<'a> {
    encoder: NullableEncoder<'a>,
    /// Logical nulls, since a dictionary may hold them among its values.
    nulls: Option<NullBuffer>,
}

impl<'a> Cells<'a> {
    pub fn new(field: &'a FieldRef, array: &'a dyn Array) -> Result<Self> {
        Ok(Self { encoder: make_encoder(field, array, &OPTIONS)?, nulls: array.logical_nulls() })
    }

    pub(super) fn is_null(&self, row: usize) -> bool {
        self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row))
    }

    pub fn write(&mut self, row: usize, out: &mut Vec<u8>) {
        if self.is_null(row) {
            out.extend_from_slice(b"null");
        } else {
            self.encoder.encode(row, out);
        }
    }
}

pub fn write_value(value: &(impl Serialize + ?Sized), out: &mut Vec<u8>) {
    serde_json::to_writer(out, value).expect("text, numbers and lists of them always serialize");
}

#[derive(Debug)]
pub(crate) struct Exceptions;

impl EncoderFactory for Exceptions {
    fn make_default_encoder<'a>(
        &self,
        field: &'a FieldRef,
        array: &'a dyn Array,
        _options: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        let text = || -> Result<Box<dyn Encoder + 'a>, ArrowError> { Ok(Box::new(Text::new(array)?)) };
        let encoder: Box<dyn Encoder> = match array.data_type() {
            DataType::Utf8 if is_json(field) => Box::new(JsonText(array.as_string())),
            DataType::Float32 => Box::new(Float(array.as_primitive::<Float32Type>())),
            DataType::Float64 => Box::new(Float(array.as_primitive::<Float64Type>())),
            other if other.is_decimal() || other.is_temporal() => text()?,
            _ => return Ok(None),
        };
        Ok(Some(NullableEncoder::new(encoder, array.logical_nulls())))
    }
}

/// A decimal or a time as text.
pub struct Text<'a> {
    formatter: ArrayFormatter<'a>,
    /// Whether trailing zeros mean nothing.
    trims: bool,
    scratch: String,
}

impl<'a> Text<'a> {
    pub fn new(array: &'a dyn Array) -> Result<Self, ArrowError> {
        let formatter = ArrayFormatter::try_new(array, &const { FormatOptions::new() })?;
        Ok(Self { formatter, trims: is_unconstrained(array.data_type()), scratch: String::new() })
    }

    pub fn of(&mut self, row: usize) -> &str {
        self.scratch.clear();
        // The formatter describes a value that it cannot show, and a `String` takes any text.
        let _ = write!(self.scratch, "{}", self.formatter.value(row));
        if self.trims { self.scratch.trim_end_matches('0').trim_end_matches('.') } else { &self.scratch }
    }
}

impl Encoder for Text<'_> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        write_value(self.of(row), out);
    }
}

struct JsonText<'a>(&'a StringArray);

impl Encoder for JsonText<'_> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        // A line break in JSON text is only ever spacing, and would split a line of NDJSON.
        out.extend(self.0.value(row).bytes().filter(|byte| !matches!(byte, b'\n' | b'\r')));
    }
}

struct Float<'a, T: ArrowPrimitiveType>(&'a PrimitiveArray<T>);

impl<T: ArrowPrimitiveType<Native: Into<f64> + Serialize>> Encoder for Float<'_, T> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        let value = self.0.value(row);
        match value.into() {
            f64::INFINITY => write_value("Infinity", out),
            f64::NEG_INFINITY => write_value("-Infinity", out),
            wide if wide.is_nan() => write_value("NaN", out),
            _ => write_value(&value, out),
        }
    }
}
