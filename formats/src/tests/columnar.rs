//! Arrow streams and Parquet files, which meet the same rules as text.

use arrow::array::*;
use arrow::datatypes::{Int8Type, Int32Type};
use arrow::ipc::CompressionType;
use arrow::ipc::writer::{IpcWriteOptions, StreamWriter};
use parquet::arrow::ArrowWriter;

use super::ColumnType::*;
use super::*;

fn batch<const N: usize>(columns: [(&str, ArrayRef); N]) -> RecordBatch {
    RecordBatch::try_from_iter(columns).unwrap()
}

fn arrow(batches: &[RecordBatch], compression: Option<CompressionType>) -> Vec<u8> {
    let options = IpcWriteOptions::default().try_with_compression(compression).unwrap();
    let mut writer = StreamWriter::try_new_with_options(Vec::new(), &batches[0].schema(), options).unwrap();
    batches.iter().for_each(|batch| writer.write(batch).unwrap());
    writer.into_inner().unwrap()
}

fn parquet(batch: &RecordBatch) -> Vec<u8> {
    let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), None).unwrap();
    writer.write(batch).unwrap();
    writer.into_inner().unwrap()
}

/// What one array gives in a column: the stored values, and `!` with the line of each reject.
#[track_caller]
fn convert_with(options: StreamOptions, array: impl Array + 'static, kind: ColumnType) -> String {
    let (decoder, batch) = (decoder_with(&[("c", kind)], options), batch([("C", Arc::new(array))]));
    let decoded = attempt(&decoder, Format::Parquet, parquet(&batch), OnError::Skip).unwrap();
    assert_eq!(decoded, attempt(&decoder, Format::Arrow, arrow(&[batch], None), OnError::Skip).unwrap());
    let kept = rows(&decoded.events).into_iter().map(|row| row.strip_suffix("|~").unwrap().to_owned());
    kept.chain(decoded.rejects.iter().map(|reject| format!("!{}", reject.line))).collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn convert(array: impl Array + 'static, kind: ColumnType) -> String {
    convert_with(StreamOptions::default(), array, kind)
}

#[test]
fn numbers_convert_exactly_or_not_at_all() {
    let cents = Decimal { precision: 4, scale: 2 };
    let decimals =
        |scale| Decimal128Array::from(vec![1230, 12345]).with_precision_and_scale(10, scale).unwrap();
    assert_eq!(convert(Int16Array::from(vec![Some(1), None]), BigInt), "1 ~");
    assert_eq!(convert(UInt64Array::from(vec![u64::MAX, 1]), BigInt), "1 !1");
    assert_eq!(convert(Int64Array::from(vec![(1 << 53) + 1, 2]), Double), "2.0 !1");
    let floats = Float64Array::from(vec![Some(12.0), Some(1.9), None, Some(f64::NAN), Some(2_f64.powi(60))]);
    assert_eq!(convert(floats, BigInt), "12 ~ 1152921504606846976 !2 !4");
    assert_eq!(convert(Float32Array::from(vec![2.55, 2.555]), cents), "2.55 !2");
    assert_eq!(convert(decimals(2), cents), "12.30 !2");
    assert_eq!(convert(decimals(3), cents), "1.23 !2");
}

#[test]
fn text_of_every_layout_is_read_like_text() {
    assert_eq!(convert(LargeStringArray::from(vec!["a"]), Text), "a");
    assert_eq!(convert(StringViewArray::from(vec!["12", "x"]), Int), "12 !2");
    assert_eq!(convert(DictionaryArray::<Int8Type>::from_iter([Some("a"), None, Some("a")]), Text), "a ~ a");
    assert_eq!(convert(BinaryArray::from(vec![&b"a"[..], b"\xFF"]), Text), "a !2");
    assert_eq!(convert(StringArray::from(vec!["[1]", "oops"]), Json), "[1] !2");
    assert_eq!(convert(NullArray::new(1), Date), "~");
}

#[test]
fn times_keep_their_instant_and_take_the_zone_if_they_have_none() {
    let berlin = || StreamOptions {
        time_zone: Some("Europe/Berlin".into()),
        timestamp_format: Some("%Y-%d-%m".into()),
        ..StreamOptions::default()
    };
    let noon = || TimestampMillisecondArray::from(vec![43_200_000]);
    assert_eq!(convert(noon(), Timestamp), "1970-01-01T12:00:00Z");
    assert_eq!(convert_with(berlin(), noon(), Timestamp), "1970-01-01T11:00:00Z");
    assert_eq!(convert_with(berlin(), noon().with_timezone("Asia/Tokyo"), Timestamp), "1970-01-01T12:00:00Z");
    assert_eq!(convert_with(berlin(), Date32Array::from(vec![1]), Timestamp), "1970-01-01T23:00:00Z");
    assert_eq!(convert(TimestampNanosecondArray::from(vec![-1]), Timestamp), "1969-12-31T23:59:59.999999Z");
    let far = TimestampMicrosecondArray::from(vec![0, i64::MAX, 1 << 58]).with_timezone("UTC");
    assert_eq!(convert(far, Timestamp), "1970-01-01T00:00:00Z !2 !3");
    assert_eq!(convert(Date32Array::from(vec![1, 3_000_000]), Date), "1970-01-02 !2");
    assert_eq!(convert(noon(), Date), "!1");
    assert_eq!(convert(Int64Array::from(vec![1_772_323_200]), Timestamp), "2026-03-01T00:00:00Z");
}

fn mixed() -> RecordBatch {
    let lists = ListArray::from_iter_primitive::<Int32Type, _, _>([Some([Some(1), None]), None, None]);
    batch([
        ("v", Arc::new(Float64Array::from(vec![1.0, 1.5, 3.0]))),
        ("list", Arc::new(lists)),
        ("note", Arc::new(StringArray::from(vec![Some("a"), Some("b"), None]))),
    ])
}

#[test]
fn nested_and_undeclared_values_and_rejects_become_json() {
    let (kept, rejects) = skipping(&pairs(), Format::Parquet, parquet(&mixed()));
    assert_eq!(kept, [r#"~|1|{"list":[1,null],"note":"a"}"#, "~|3|~"]);
    assert_eq!(rejects, [r#"2: {"v":1.5,"list":null,"note":"b"}"#]);
    let rows = accepted(
        &decoder(&[("list", Json), ("note", Text), ("v", Json)]),
        Format::Parquet,
        parquet(&mixed()),
    );
    assert_eq!(rows[0], "[1,null]|a|1.0|~");
}

#[test]
fn lines_run_on_through_empty_batches_and_joined_streams() {
    let stream = arrow(&[mixed().slice(0, 0), mixed(), mixed()], Some(CompressionType::ZSTD));
    let decoded = streamed(&pairs(), Format::Arrow, &stream.repeat(2)).unwrap();
    assert_eq!(decoded.rejects.iter().map(|reject| reject.line).collect::<Vec<_>>(), [2, 5, 8, 11]);
}

#[test]
fn fields_must_match_once_and_fill_required_columns() {
    let one = || Arc::new(Int64Array::from(vec![1])) as ArrayRef;
    let problem = |decoder: &Decoder, batch| refused(decoder, Format::Arrow, arrow(&[batch], None)).message;
    assert!(problem(&pairs(), batch([("v", one()), ("V", one())])).contains("twice"));
    assert!(problem(&pairs(), batch([("x", one())])).contains("no field matches"));
    let options = StreamOptions { unique_key: vec!["k".into()], ..StreamOptions::default() };
    let keyed = decoder_with(&[("k", Text), ("v", Int)], options);
    assert!(problem(&keyed, batch([("v", one())])).contains("part of the key"));
}

#[test]
fn damage_at_any_byte_gives_events_or_an_error() {
    for (format, body) in [
        (Format::Arrow, arrow(&[mixed()], None)),
        (Format::Arrow, arrow(&[mixed()], Some(CompressionType::LZ4_FRAME))),
        (Format::Parquet, parquet(&mixed())),
    ] {
        assert_eq!(refused(&pairs(), format, "k,v\na,1\n").kind, ErrorKind::Invalid);
        assert!(attempt(&pairs(), format, &body[..body.len() - 20], OnError::Skip).is_err());
        for (at, byte) in (0..body.len()).flat_map(|at| [(at, 0x7F), (at, 0xFF)]) {
            let mut damaged = body.clone();
            damaged[at] = byte;
            if let Err(error) = attempt(&pairs(), format, damaged, OnError::Skip) {
                assert!(matches!(error.kind, ErrorKind::Invalid | ErrorKind::TooLarge), "byte {at}: {error}");
            }
        }
    }
}
