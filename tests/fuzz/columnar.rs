//! Arrow streams and Parquet files. Their values carry no checksums, so damage may give other events, but it may
//! never take the process or its memory.

use std::sync::Arc;

use arrow::array::*;
use arrow::datatypes::{Int8Type, Int32Type};
use arrow::ipc::CompressionType;
use arrow::ipc::writer::{IpcWriteOptions, StreamWriter};
use dovetail_formats::{Format, OnError};
use itertools::{Itertools, iproduct};
use parquet::arrow::ArrowWriter;
use parquet::basic::{Compression, Encoding};
use parquet::file::properties::{WriterProperties, WriterVersion};
use rand::prelude::*;

use super::{decode, decoder, mutate, rounds};
use crate::harness::rows_of;

const COLUMNS: &str =
    "n BIGINT, label TEXT, kind TEXT, price DECIMAL(9, 2), t TIMESTAMP, list JSON, ok BOOLEAN";
/// Extreme numbers, in fixed width and in groups of seven bits, and the head of a long Thrift list.
#[rustfmt::skip]
const PIECES: &[&[u8]] = &[
    b"\0", b"\x01", b"\x7f", b"\xff", b"\xff\xff\xff\x7f", b"\xff\xff\xff\xff", b"\0\0\0\x20", b"\xfe\xff\xff\xff\x0f",
    b"\xfe\xff\xff\xff\x03", b"\xff\xff\xff\xff\xff\xff\xff\x7f", b"\xfc\xff\xff\xff\xff\x07",
];

fn sample() -> RecordBatch {
    let lists = [Some(vec![Some(1), None]), None, Some(vec![]), Some(vec![Some(4)])];
    let prices = Decimal128Array::from(vec![150, -1, 0, 99_999]).with_precision_and_scale(20, 2).unwrap();
    let columns: [(&str, ArrayRef); 9] = [
        ("n", Arc::new(Int32Array::from(vec![Some(1), None, Some(-3), Some(1)]))),
        ("label", Arc::new(StringArray::from(vec![Some("prefix one"), Some("prefix two"), None, Some("é")]))),
        ("kind", Arc::new(DictionaryArray::<Int8Type>::from_iter(["a", "b", "a", "a"]))),
        ("price", Arc::new(prices)),
        ("t", Arc::new(TimestampMillisecondArray::from(vec![0, 1, 1 << 40, -5]).with_timezone("Asia/Tokyo"))),
        ("list", Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(lists))),
        ("ok", Arc::new(BooleanArray::from(vec![true, false, true, true]))),
        ("view", Arc::new(StringViewArray::from(vec!["short", "too long to lie inside its view", "", "x"]))),
        ("nothing", Arc::new(NullArray::new(4))),
    ];
    RecordBatch::try_from_iter(columns).unwrap()
}

fn fuzz(format: Format, files: &[Vec<u8>]) {
    let decoder = decoder(COLUMNS);
    let read = |file: &[u8]| decode(&decoder, format, file, OnError::Skip);
    let clean = files.iter().map(|file| rows_of(&read(file).unwrap().events)).all_equal_value();
    assert_eq!(clean.unwrap().len(), sample().num_rows());
    rounds(|rng| {
        let file = files.choose(rng).unwrap();
        read(&mutate(rng, file, PIECES)).is_ok()
    });
}

#[test]
fn a_damaged_arrow_stream_gives_events_or_an_error() {
    let streams = [None, Some(CompressionType::LZ4_FRAME), Some(CompressionType::ZSTD)].map(|compression| {
        let options = IpcWriteOptions::try_new(8, false, arrow::ipc::MetadataVersion::V5).unwrap();
        let options = options.try_with_compression(compression).unwrap();
        let mut writer = StreamWriter::try_new_with_options(Vec::new(), &sample().schema(), options).unwrap();
        writer.write(&sample()).unwrap();
        writer.into_inner().unwrap()
    });
    fuzz(Format::Arrow, &streams);
}

#[test]
fn a_damaged_parquet_file_gives_events_or_an_error() {
    let codecs = [
        Compression::UNCOMPRESSED,
        Compression::UNCOMPRESSED,
        Compression::SNAPPY,
        Compression::LZ4_RAW,
        Compression::ZSTD(Default::default()),
        Compression::GZIP(Default::default()),
    ];
    let texts = [None, Some(Encoding::DELTA_LENGTH_BYTE_ARRAY), Some(Encoding::DELTA_BYTE_ARRAY)];
    let versions = [WriterVersion::PARQUET_1_0, WriterVersion::PARQUET_2_0];
    let files = iproduct!(codecs, texts, versions).map(|(codec, text, version)| {
        let mut properties = WriterProperties::builder().set_compression(codec).set_writer_version(version);
        if let Some(encoding) = text {
            properties =
                properties.set_dictionary_enabled(false).set_column_encoding("label".into(), encoding);
        }
        let mut writer =
            ArrowWriter::try_new(Vec::new(), sample().schema(), Some(properties.build())).unwrap();
        writer.write(&sample()).unwrap();
        writer.into_inner().unwrap()
    });
    fuzz(Format::Parquet, &files.collect_vec());
}
