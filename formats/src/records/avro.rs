//! Avro records in a schema registry's framing: a zero, the four bytes of a schema's id, and the datum.
//!
//! Each is read by the schema that it was written with, and becomes the JSON that would have been sent for it. So its fields
//! meet the stream's columns by name and by the usual rules, however the schema evolves.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, AsArray, RecordBatch, StructArray};
use arrow::datatypes::{DataType, Field, FieldRef};
use arrow::error::ArrowError;
use arrow::json::writer::{Encoder, EncoderFactory, EncoderOptions, NullableEncoder, make_encoder};
use arrow_avro::reader::ReaderBuilder;
use arrow_avro::schema::{AvroSchema, Fingerprint, FingerprintAlgorithm, SchemaStore};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dovetail_shared_logic::Result;
use itertools::Itertools;
use serde_json::{Value, json};
use uuid::Uuid;

use crate::results::Exceptions;

/// A schema registry.
pub trait Schemas: Send + Sync {
    /// The schema's text, or why no record can be read by this id. It fails while that cannot be known.
    fn get(&self, id: u32) -> Result<Result<Arc<str>, String>>;
}

/// The JSON of each record, or why it has none. `has_envelope` says whether they are Debezium's.
pub fn to_json(
    schemas: &dyn Schemas,
    records: &[&[u8]],
    has_envelope: bool,
) -> Result<Vec<Result<Vec<u8>, String>>> {
    let unframed =
        "the record is not Avro in a schema registry's framing: it must start with a zero and a schema's id";
    let mut all = vec![Err(unframed.to_owned()); records.len()];
    let id = |record: &[u8]| Some(u32::from_be_bytes(*record.strip_prefix(&[0])?.first_chunk()?));
    let by_id = records.iter().enumerate().filter_map(|(index, record)| Some((id(record)?, index)));
    for (id, indexes) in by_id.into_group_map() {
        let schema = schemas.get(id)?;
        let read = |indexes: &[usize]| {
            let schema = schema.clone()?;
            let rows = decode(id, &schema, indexes.iter().map(|&index| records[index]));
            let objects = rows.and_then(|rows| objects(rows, &schema, has_envelope));
            objects.map_err(|error| format!("the record cannot be read by its Avro schema {id}: {error}"))
        };
        // A decoder is of no use after a bad record, so the records are halved until each error has one.
        let mut open = vec![&indexes[..]];
        while let Some(some) = open.pop() {
            match read(some) {
                Ok(objects) => some.iter().zip(objects).for_each(|(&index, object)| all[index] = Ok(object)),
                Err(_) if some.len() > 1 && schema.is_ok() => {
                    open.extend(some.chunks(some.len().div_ceil(2)))
                }
                Err(reason) => some.iter().for_each(|&index| all[index] = Err(reason.clone())),
            }
        }
    }
    Ok(all)
}

fn decode<'a>(
    id: u32,
    schema: &str,
    records: impl ExactSizeIterator<Item = &'a [u8]>,
) -> Result<RecordBatch, ArrowError> {
    let mut store = SchemaStore::new_with_type(FingerprintAlgorithm::Id);
    store.set(Fingerprint::Id(id), AvroSchema::new(schema.into()))?;
    let builder = ReaderBuilder::new().with_writer_schema_store(store).with_batch_size(records.len());
    let mut decoder = builder.build_decoder()?;
    for record in records {
        let room = decoder.capacity();
        if decoder.decode(record)? != record.len() || decoder.capacity() + 1 != room {
            return Err(ArrowError::ParseError("it is cut off, or has bytes to spare".into()));
        }
    }
    decoder.flush()?.ok_or_else(|| ArrowError::ParseError("it is empty".into()))
}

fn objects(rows: RecordBatch, schema: &str, has_envelope: bool) -> Result<Vec<Vec<u8>>, ArrowError> {
    let rows = StructArray::from(rows);
    let field = Arc::new(Field::new("", rows.data_type().clone(), false));
    let options =
        EncoderOptions::default().with_explicit_nulls(true).with_encoder_factory(Arc::new(AvroTypes));
    let mut encoder = make_encoder(&field, &rows, &options)?;
    let (opening, closing) = match serde_json::from_str(schema).ok().filter(|_| has_envelope) {
        Some(schema) => {
            (format!(r#"{{"schema":{},"payload":"#, connect_schema(&schema, 2, &mut HashMap::new())), "}")
        }
        None => (String::new(), ""),
    };
    let object = |row| {
        let mut json = opening.clone().into_bytes();
        encoder.encode(row, &mut json);
        json.extend_from_slice(closing.as_bytes());
        json
    };
    Ok((0..rows.len()).map(object).collect())
}

/// As much of Kafka Connect's schema as says how Debezium has encoded times. `named` has the records seen so far.
fn connect_schema(avro: &Value, depth: usize, named: &mut HashMap<String, Value>) -> Value {
    let short = |name: &str| name.rsplit('.').next().unwrap_or(name).to_owned();
    let avro = avro.as_array().and_then(|union| union.iter().find(|kind| *kind != "null")).unwrap_or(avro);
    if let Some(name) = avro.as_str() {
        return named.get(&short(name)).cloned().unwrap_or_else(|| json!({}));
    }
    let fields = avro["fields"].as_array().into_iter().flatten().filter(|_| depth > 0).map(|field| {
        let mut schema = connect_schema(&field["type"], depth - 1, named);
        schema["field"] = field["name"].clone();
        schema
    });
    let fields =
        fields.filter(|field| !field["name"].is_null() || field["fields"][0].is_object()).collect_vec();
    // A logical type has been decoded already.
    let schema = json!({"name": avro.get("connect.name").filter(|_| avro.get("logicalType").is_none()), "fields": fields});
    named.extend(avro["name"].as_str().map(|name| (short(name), schema.clone())));
    schema
}

/// Writes bytes in Base64 as Kafka Connect does, a UUID in its usual form, and a union as its one value.
#[derive(Debug)]
struct AvroTypes;

struct Written<F>(F);

impl<F: FnMut(usize, &mut Vec<u8>)> Encoder for Written<F> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        self.0(row, out);
    }
}

impl EncoderFactory for AvroTypes {
    fn make_default_encoder<'a>(
        &self,
        field: &'a FieldRef,
        array: &'a dyn Array,
        options: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        let text = |out: &mut Vec<u8>, text: String| out.extend_from_slice(format!("\"{text}\"").as_bytes());
        let encoder: Box<dyn Encoder> = match array.data_type() {
            DataType::Binary => Box::new(Written(move |row, out: &mut Vec<u8>| {
                text(out, BASE64_STANDARD.encode(array.as_binary::<i32>().value(row)))
            })),
            DataType::FixedSizeBinary(16) => Box::new(Written(move |row, out: &mut Vec<u8>| {
                text(
                    out,
                    Uuid::from_slice(array.as_fixed_size_binary().value(row)).unwrap_or_default().to_string(),
                );
            })),
            DataType::Union(fields, _) => {
                let union = array.as_union();
                let branch = |(id, field): (i8, &'a FieldRef)| {
                    Ok::<_, ArrowError>((id, make_encoder(field, union.child(id), options)?))
                };
                let mut branches: HashMap<_, _> = fields.iter().map(branch).try_collect()?;
                Box::new(Written(move |row, out: &mut Vec<u8>| {
                    branches
                        .entry(union.type_id(row))
                        .and_modify(|branch| branch.encode(union.value_offset(row), out));
                }))
            }
            _ => return Exceptions.make_default_encoder(field, array, options),
        };
        Ok(Some(NullableEncoder::new(encoder, array.logical_nulls())))
    }
}
