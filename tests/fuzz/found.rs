//! Small inputs that claim great sizes. Parquet's and Arrow's own readers would allocate them.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, DictionaryArray, Int8Array, Int64Array, LargeStringArray, NullArray, RecordBatch, StringArray,
};
use dovetail_formats::{Decoded, Format, OnError};
use memchr::memmem;
use parquet::arrow::ArrowWriter;
use parquet::basic::{Compression, Encoding};
use parquet::file::properties::{WriterProperties, WriterPropertiesBuilder};
use serde_json::json;

use super::{decode, decoder, within_memory};
use crate::harness::{Server, arrow_stream, parquet_file};

const PARQUET: (&str, &str) = ("Content-Type", "application/vnd.apache.parquet");
/// `i32::MAX`, as Thrift writes a field's value.
const HUGE: &[u8] = b"\xfe\xff\xff\xff\x0f";

fn column(values: impl arrow::array::Array + 'static) -> RecordBatch {
    RecordBatch::try_from_iter([("c", Arc::new(values) as ArrayRef)]).unwrap()
}

fn written(batch: &RecordBatch, properties: WriterPropertiesBuilder) -> Vec<u8> {
    let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), Some(properties.build())).unwrap();
    writer.write(batch).unwrap();
    writer.into_inner().unwrap()
}

/// A file of nothing but a footer: version 1, these elements of a schema, no rows, then `rest`.
fn footer_of(count: &[u8], schema: &[u8], rest: &[u8]) -> Vec<u8> {
    let footer = [b"\x15\x02\x19\xfc", count, schema, b"\x16\x00", rest, b"\x00"].concat();
    [b"PAR1", &footer[..], &(footer.len() as u32).to_le_bytes(), b"PAR1"].concat()
}

/// Writes `new` over the bytes from the first `old` on, so that nothing moves.
fn overwritten(mut file: Vec<u8>, old: &[u8], new: &[u8]) -> Vec<u8> {
    let at = memmem::find(&file, old).unwrap();
    file[at..at + new.len()].copy_from_slice(new);
    file
}

/// A file whose only column chunk is this page, of one row.
fn with_page(codec: Compression, page: &[u8]) -> Vec<u8> {
    let filler: String = (0..200_u32).map(|n| char::from(b'!' + (n * n * n % 89) as u8)).collect();
    let mut file =
        written(&column(StringArray::from(vec![filler])), WriterProperties::builder().set_compression(codec));
    file[4..4 + page.len()].copy_from_slice(page);
    file
}

#[track_caller]
fn assert_refused(format: Format, file: &[u8], reason: &str) {
    let error = within_memory(|| decode(&decoder("c TEXT"), format, file, OnError::Skip)).unwrap_err();
    assert!(error.message.contains(reason), "{error}");
}

#[test]
fn a_footer_that_would_end_the_process_is_refused_and_the_server_lives() {
    let (root, group, leaf) =
        (b"\x48\x01r\x15\x02\x00", b"\x35\x00\x18\x01g\x15\x02\x00", b"\x15\x04\x25\x00\x18\x01c\x00");
    let flat = [&root[..], leaf].concat();
    let server = Server::with(&["CREATE STREAM things (c TEXT)"]);
    assert_eq!(
        server.upload("things/events", &[PARQUET], footer_of(b"\x02", &flat, b"\x19\x0c")).ok()["accepted"],
        0
    );
    let row_groups = footer_of(b"\x02", &flat, b"\x19\xfc\xff\xff\xff\xff\x07");
    let children = footer_of(b"\x02", &[b"\x48\x01r\x15", HUGE, b"\x00", leaf].concat(), b"\x19\x0c");
    let disguised = footer_of(b"\x02", &flat, b"\x15\xfc\xff\xff\xff\xff\x07");
    let deep = footer_of(b"\x82\x80\x01", &[&root[..], &group.repeat(1 << 14), leaf].concat(), b"\x19\x0c");
    for (file, status, reason) in [
        (row_groups, 400, "damaged"),
        (children, 400, "damaged"),
        (disguised, 400, "damaged"),
        (deep, 413, "nested"),
    ] {
        assert_refused(Format::Parquet, &file, reason);
        server.upload("things/events", &[PARQUET], &file).assert_refused(status, &[reason]);
        assert_eq!(server.upload("things/loads?wait=true", &[PARQUET], &file).ok()["state"], "failed");
    }
    server.send("things", json!([{"c": "alive"}]));
}

#[test]
fn a_page_may_not_claim_more_than_its_bytes_can_hold() {
    let inflated = b"\x15\x04\x15\xfe\xff\xff\xff\x03\x15\x02\x4c\x15\x02\x15\x00\x00\x00";
    assert_refused(Format::Parquet, &with_page(Compression::SNAPPY, inflated), "do not agree");
    let entries = b"\x15\x04\x15\x02\x15\x02\x4c\x15\xfe\xff\xff\x3f\x15\x00\x00\x00";
    assert_refused(Format::Parquet, &with_page(Compression::UNCOMPRESSED, entries), "do not agree");
}

#[test]
fn a_run_of_lengths_may_not_outnumber_its_page() {
    for encoding in [Encoding::DELTA_LENGTH_BYTE_ARRAY, Encoding::DELTA_BYTE_ARRAY] {
        let properties = WriterProperties::builder().set_dictionary_enabled(false).set_encoding(encoding);
        let file = written(&column(StringArray::from(vec!["some text to write over"; 3])), properties);
        let file = overwritten(file, b"\x80\x01\x04\x03", b"\x80\x01\x04\xff\xff\xff\xff\xff\x7f\x00");
        assert_refused(Format::Parquet, &file, "do not agree");
    }
}

#[test]
fn a_page_that_has_a_checksum_is_held_to_it() {
    let page = b"\x15\x04\x15\x02\x15\x02\x15\x02\x3c\x15\x02\x15\x00\x00\x00";
    assert_refused(Format::Parquet, &with_page(Compression::UNCOMPRESSED, page), "checksum");
}

#[test]
fn a_wrong_count_of_rows_does_not_drop_events_in_silence() {
    let file = parquet_file(&column(Int64Array::from(vec![1, 2, 3])));
    // The file's count of rows, and then its list of one row group.
    assert_refused(Format::Parquet, &overwritten(file, b"\x16\x06\x19\x1c", b"\x16\x00"), "do not agree");
}

#[test]
fn an_array_without_bytes_may_not_claim_any_length() {
    assert_refused(Format::Arrow, &overwrite_all(arrow_stream(&column(NullArray::new(77)))), "larger than");
}

fn overwrite_all(mut stream: Vec<u8>) -> Vec<u8> {
    while let Some(at) = memmem::find(&stream, &77_u64.to_le_bytes()) {
        stream[at + 5] = 1;
    }
    stream
}

#[test]
fn rows_that_share_one_large_value_are_copied_a_few_at_a_time() {
    let value = Arc::new(LargeStringArray::from(vec!["x".repeat(1 << 20)]));
    let batch = column(DictionaryArray::new(Int8Array::from(vec![0; 300]), value));
    let mut rows = 0;
    let mut count = |part: Decoded| {
        rows += part.events[0].num_rows();
        Ok(())
    };
    let stream = arrow_stream(&batch);
    within_memory(|| {
        decoder("c TEXT").decode_reader(Format::Arrow, &stream[..], OnError::Refuse, &mut count)
    })
    .unwrap();
    assert_eq!(rows, 300);
}
