//! Small JSON files that carry a format version and a checksum:
//! `{"format": 2, "checksum": <CRC-32 of the content's text>, "content": …}`.

use dovetail_shared_logic::{Error, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::Store;
use crate::{FORMAT, check_format, damage};

#[derive(Serialize, Deserialize)]
struct Document<'a> {
    format: u32,
    checksum: u32,
    #[serde(borrow)]
    content: &'a RawValue,
}

/// All that a document of any version is sure to have.
#[derive(Deserialize)]
struct Version {
    format: u32,
}

pub fn read<T: DeserializeOwned>(store: &dyn Store, path: &str) -> Result<Option<T>> {
    store.get(path)?.map(|bytes| decode(path, &bytes)).transpose()
}

pub fn write(store: &dyn Store, path: &str, content: &impl Serialize) -> Result<()> {
    store.put(path, &encode(content)?)
}

/// One line of text, with its line end.
pub fn encode(content: &impl Serialize) -> Result<Vec<u8>> {
    let content = serde_json::value::to_raw_value(content).map_err(unwritable)?;
    let checksum = crc32fast::hash(content.get().as_bytes());
    let document = Document { format: FORMAT, checksum, content: &content };
    let mut bytes = serde_json::to_vec(&document).map_err(unwritable)?;
    bytes.push(b'\n');
    Ok(bytes)
}

pub fn decode<T: DeserializeOwned>(path: &str, bytes: &[u8]) -> Result<T> {
    let malformed = |error| damage(path, error);
    let document = serde_json::from_slice::<Document>(bytes).map_err(malformed);
    let format = document.as_ref().ok().map(|document| document.format).or_else(|| format_of(bytes));
    format.map_or(Ok(()), |format| check_format(path, format))?;
    let document = document?;
    if crc32fast::hash(document.content.get().as_bytes()) != document.checksum {
        return Err(damage(path, "its checksum does not match"));
    }
    serde_json::from_str(document.content.get()).map_err(malformed)
}

/// The format version of a document, whatever else it holds.
pub(crate) fn format_of(bytes: &[u8]) -> Option<u32> {
    serde_json::from_slice::<Version>(bytes).ok().map(|version| version.format)
}

pub(crate) fn unwritable(error: serde_json::Error) -> Error {
    Error::internal(format!("cannot write a record as JSON: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_to_any_byte_is_reported_by_name() {
        let bytes = encode(&["some", "content"]).unwrap();
        assert_eq!(decode::<Vec<String>>("a/b", &bytes).unwrap(), ["some", "content"]);
        for at in 0..bytes.len() {
            let mut changed = bytes.clone();
            changed[at] ^= 1;
            assert!(decode::<Vec<String>>("a/b", &changed).unwrap_err().message.contains("a/b"), "byte {at}");
        }
    }

    #[test]
    fn a_newer_format_asks_for_an_upgrade() {
        let error = decode::<u8>("a/b", br#"{"format": 3, "something": "else"}"#).unwrap_err();
        assert!(error.message.contains("format version 3") && error.message.contains("upgrade"), "{error}");
    }
}
