//! Making the files that users send, and reading those that the server writes.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use arrow::array::RecordBatch;
use arrow::ipc::writer::StreamWriter;
use bytes::Bytes;
use flate2::{Compression, write::GzEncoder};
use parquet::arrow::{ArrowWriter, arrow_reader::ParquetRecordBatchReaderBuilder};
use serde_json::Value;

use super::rows_of;

pub fn ndjson(events: &[Value]) -> String {
    events.iter().map(|event| format!("{event}\n")).collect()
}

pub fn gzip(content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(content.as_ref()).unwrap();
    encoder.finish().unwrap()
}

pub fn arrow_stream(batch: &RecordBatch) -> Vec<u8> {
    let mut writer = StreamWriter::try_new(Vec::new(), &batch.schema()).unwrap();
    writer.write(batch).unwrap();
    writer.into_inner().unwrap()
}

pub fn parquet_file(batch: &RecordBatch) -> Vec<u8> {
    let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), None).unwrap();
    writer.write(batch).unwrap();
    writer.into_inner().unwrap()
}

pub fn read_parquet(content: Vec<u8>) -> Vec<RecordBatch> {
    let reader = ParquetRecordBatchReaderBuilder::try_new(Bytes::from(content)).unwrap().build().unwrap();
    reader.collect::<Result<_, _>>().unwrap()
}

/// The files under `folder` that hold `text`: among their values if they are Parquet, else among
/// their bytes. Files may vanish meanwhile, since the server is running.
pub fn files_holding(folder: &Path, text: &str) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let path = entry.path();
        if path.is_dir() {
            found.extend(files_holding(&path, text));
        } else if fs::read(&path).is_ok_and(|content| holds(content, text)) {
            found.push(path);
        }
    }
    found
}

fn holds(content: Vec<u8>, text: &str) -> bool {
    if memchr::memmem::find(&content, text.as_bytes()).is_some() {
        return true;
    }
    let is_parquet = content.len() > 8 && content.starts_with(b"PAR1") && content.ends_with(b"PAR1");
    // Arrow shows binary values, such as encoded keys, in hexadecimal.
    let spellings = [text.to_owned(), hex::encode(text)];
    is_parquet
        && rows_of(&read_parquet(content))
            .iter()
            .flatten()
            .map(Value::to_string)
            .any(|value| spellings.iter().any(|spelling| value.contains(spelling)))
}
