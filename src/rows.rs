//! Rows as a program's own types.
//!
//! They pass through the JSON of the HTTP API, so a query and a feed give a value the same form. There a row is a list
//! of cells, and the columns' names come apart:
//!
//! ```text
//! shop, units    ["Oslo",5]    ->    Total { shop: "Oslo", units: 5 }    or    ("Oslo", 5)
//! ```

use arrow::array::RecordBatch;
use dovetail_formats::results::Rows;
use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{DeserializeOwned, Visitor};
use serde::{Deserializer, forward_to_deserialize_any};
use serde_json::value::RawValue;

use crate::{Error, Result};

pub(crate) type Cells<'a> = Vec<&'a RawValue>;

pub(crate) fn from_batches<T: DeserializeOwned>(batches: &[RecordBatch]) -> Result<Vec<T>> {
    let (mut all, mut json) = (Vec::new(), Vec::new());
    for batch in batches {
        json.clear();
        let mut list = Rows::open(&mut json, usize::MAX, usize::MAX);
        list.write(batch)?;
        list.close();
        let names: Vec<_> = batch.schema_ref().fields().iter().map(|field| field.name().clone()).collect();
        all.extend(from_cells(&names, &serde_json::from_slice::<Vec<Cells>>(&json).map_err(unreadable)?)?);
    }
    Ok(all)
}

pub(crate) fn from_cells<T: DeserializeOwned>(names: &[String], rows: &[Cells]) -> Result<Vec<T>> {
    let misfit = |error: serde_json::Error| {
        // The place is one inside a cell's JSON, which the caller never sees.
        let error = error.to_string();
        Error::invalid(format!(
            "a row of the columns {} does not fit {}: {}; change the type, or cast or rename the column",
            names.join(", "),
            std::any::type_name::<T>(),
            error.rsplit_once(" at line ").map_or(&*error, |(cause, _)| cause)
        ))
    };
    rows.iter().map(|cells| T::deserialize(Row { names, cells }).map_err(misfit)).collect()
}

pub(crate) fn unreadable(error: serde_json::Error) -> Error {
    Error::internal(format!("rows are not valid JSON: {error}"))
}

struct Row<'a> {
    names: &'a [String],
    cells: &'a [&'a RawValue],
}

impl<'de> Deserializer<'de> for Row<'de> {
    type Error = serde_json::Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Self::Error> {
        let fields = self.names.iter().map(String::as_str).zip(self.cells.iter().copied());
        MapDeserializer::new(fields).deserialize_any(visitor)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Self::Error> {
        SeqDeserializer::new(self.cells.iter().copied()).deserialize_any(visitor)
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value, Self::Error> {
        self.deserialize_seq(visitor)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: usize,
        visitor: V,
    ) -> Result<V::Value, Self::Error> {
        self.deserialize_seq(visitor)
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf option unit unit_struct
        newtype_struct map struct enum identifier ignored_any
    }
}
