//! Writes a map as a JSON object, whatever the type of its keys. Arrow's own writer takes only text.

use arrow::array::{Array, AsArray};
use arrow::datatypes::FieldRef;
use arrow::error::ArrowError;
use arrow::json::writer::{Encoder, EncoderFactory, EncoderOptions, NullableEncoder, make_encoder};

#[derive(Debug)]
pub struct AnyKeys;

impl EncoderFactory for AnyKeys {
    fn make_default_encoder<'a>(
        &self,
        field: &'a FieldRef,
        array: &'a dyn Array,
        options: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        let Some(map) = array.as_map_opt().filter(|map| !map.key_type().is_string()) else { return Ok(None) };
        if map.keys().logical_null_count() > 0 {
            return Err(ArrowError::InvalidArgumentError("a map has a key that is NULL".into()));
        }
        let entries = Entries {
            offsets: map.value_offsets(),
            keys: make_encoder(field, map.keys(), options)?,
            values: make_encoder(field, map.values(), options)?,
        };
        Ok(Some(NullableEncoder::new(Box::new(entries), map.nulls().cloned())))
    }
}

struct Entries<'a> {
    offsets: &'a [i32],
    keys: NullableEncoder<'a>,
    values: NullableEncoder<'a>,
}

impl Encoder for Entries<'_> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        let (first, end) = (self.offsets[row] as usize, self.offsets[row + 1] as usize);
        out.push(b'{');
        for entry in first..end {
            if entry > first {
                out.push(b',');
            }
            let start = out.len();
            self.keys.encode(entry, out);
            if out.get(start) != Some(&b'"') {
                let key = serde_json::Value::from(String::from_utf8_lossy(&out.split_off(start)));
                out.extend_from_slice(key.to_string().as_bytes());
            }
            out.push(b':');
            if self.values.is_null(entry) {
                out.extend_from_slice(b"null");
            } else {
                self.values.encode(entry, out);
            }
        }
        out.push(b'}');
    }
}
