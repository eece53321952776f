//! Behaviour of the decoder, seen through its public methods.

mod columnar;
mod computed;
mod delimited;
mod json;
mod values;

use arrow::array::Array;
use arrow::util::display::array_value_to_string;

use super::*;
use dovetail_shared_logic::catalog::{ColumnType, StreamId, StreamOptions};

fn column(name: &str, kind: ColumnType) -> Column {
    Column { name: name.into(), kind, not_null: false, computed: None }
}

fn try_decoder(columns: Vec<Column>, options: StreamOptions) -> Result<Decoder> {
    Decoder::checked(Arc::new(Stream::new(StreamId(1), "e", columns, options)))
}

fn decoder_with(columns: &[(&str, ColumnType)], options: StreamOptions) -> Decoder {
    try_decoder(columns.iter().map(|(name, kind)| column(name, *kind)).collect(), options).unwrap()
}

fn decoder(columns: &[(&str, ColumnType)]) -> Decoder {
    decoder_with(columns, StreamOptions::default())
}

/// A stream of `k TEXT, v BIGINT`.
fn pairs() -> Decoder {
    decoder(&[("k", ColumnType::Text), ("v", ColumnType::BigInt)])
}

/// Each row as its values between bars, `_extra` last, with `~` for NULL.
fn rows(batches: &[RecordBatch]) -> Vec<String> {
    let cell = |values: &ArrayRef, row| match values.is_null(row) {
        true => "~".into(),
        false => array_value_to_string(values, row).unwrap(),
    };
    let row =
        |batch: &RecordBatch, row| batch.columns().iter().map(|v| cell(v, row)).collect::<Vec<_>>().join("|");
    batches.iter().flat_map(|batch| (0..batch.num_rows()).map(move |index| row(batch, index))).collect()
}

fn attempt(decoder: &Decoder, format: Format, body: impl AsRef<[u8]>, on_error: OnError) -> Result<Decoded> {
    decoder.decode(format, Bytes::copy_from_slice(body.as_ref()), on_error)
}

#[track_caller]
fn accepted(decoder: &Decoder, format: Format, body: impl AsRef<[u8]>) -> Vec<String> {
    rows(&attempt(decoder, format, body, OnError::Refuse).unwrap().events)
}

#[track_caller]
fn refused(decoder: &Decoder, format: Format, body: impl AsRef<[u8]>) -> Error {
    attempt(decoder, format, body, OnError::Refuse).unwrap_err()
}

/// The rows that are kept, and the line and text of each reject.
#[track_caller]
fn skipping(decoder: &Decoder, format: Format, body: impl AsRef<[u8]>) -> (Vec<String>, Vec<String>) {
    let Decoded { events, rejects } = attempt(decoder, format, body, OnError::Skip).unwrap();
    (rows(&events), rejects.iter().map(|reject| format!("{}: {}", reject.line, reject.event)).collect())
}

fn streamed(decoder: &Decoder, format: Format, body: &[u8]) -> Result<Decoded> {
    let mut all = Decoded::default();
    decoder.decode_reader(format, body, OnError::Skip, &mut |part| {
        all.events.extend(part.events);
        all.rejects.extend(part.rejects);
        Ok(())
    })?;
    Ok(all)
}

#[test]
fn content_types_name_formats() {
    assert_eq!(Format::from_content_type(None), Ok(Format::Json));
    assert_eq!(Format::from_content_type(Some("application/x-www-form-urlencoded")), Ok(Format::Json));
    assert_eq!(Format::from_content_type(Some("Text/CSV; charset=utf-8")), Ok(Format::Csv));
    assert!(Format::from_content_type(Some("text/xml")).unwrap_err().message.contains("text/csv"));
}

#[test]
fn rejects_become_rows_of_the_rejects_stream() {
    let decoded = attempt(&pairs(), Format::Csv, "k,v\na,x\n", OnError::Skip).unwrap();
    let row = rows(&[rejects_batch("e", &decoded.rejects).unwrap()]).concat();
    assert!(
        row.starts_with("e|2|v|column \"v\": 'x' is not a number") && row.ends_with("|a,x|~|~|~"),
        "{row}"
    );
}

#[test]
fn event_time_keys_version_and_not_null_columns_need_a_value() {
    let names = ["time", "id", "version", "amount"];
    let mut columns = names.map(|name| column(name, ColumnType::Timestamp));
    columns[3].not_null = true;
    let options = StreamOptions {
        event_time: Some("time".into()),
        primary_key: vec!["id".into()],
        version: Some("version".into()),
        ..StreamOptions::default()
    };
    let decoder = try_decoder(columns.into(), options).unwrap();
    for name in names {
        let others = names.iter().filter(|other| **other != name).map(|other| format!("\"{other}\":0"));
        let others = others.collect::<Vec<_>>().join(",");
        for event in [format!("{{{others}}}"), format!("{{{others},\"{name}\":null}}")] {
            assert_eq!(refused(&decoder, Format::Json, event).column.as_deref(), Some(name));
        }
    }
}

#[test]
fn columns_that_would_match_one_field_are_refused() {
    let columns = vec![column("id", ColumnType::Int), column("ID", ColumnType::Int)];
    assert!(try_decoder(columns, StreamOptions::default()).unwrap_err().message.contains("rename"));
}

#[test]
fn batches_are_bounded_and_so_are_rejects() {
    let decoded =
        attempt(&pairs(), Format::Json, "{\"v\":1}\n".repeat(BATCH_ROWS + 1), OnError::Refuse).unwrap();
    assert_eq!(decoded.events.iter().map(RecordBatch::num_rows).collect::<Vec<_>>(), [BATCH_ROWS, 1]);
    let error = attempt(&pairs(), Format::Json, "x\n".repeat(MAX_REJECTS + 1), OnError::Skip).unwrap_err();
    assert_eq!(error.kind, ErrorKind::TooLarge);
}

#[test]
fn input_longer_than_a_window_decodes_as_it_does_whole() {
    let (count, long) = (350, "x".repeat(100_000));
    let value = |n: usize| if n % 100 == 99 { "1.5".into() } else { n.to_string() };
    let objects =
        || (0..count).map(|n| format!("{{\"k\":\"{long}\",\"v\":{}}}", value(n))).collect::<Vec<_>>();
    let csv: String = (0..count).map(|n| format!("\"{long}\r\n\",{}\r\n", value(n))).collect();
    for (format, body, lines) in [
        (Format::Json, objects().join("\r\n"), [100, 200, 300]),
        (Format::Json, format!("[{}]", objects().join(",")), [1, 1, 1]),
        (Format::Csv, format!("k,v\r\n{csv}"), [200, 400, 600]),
    ] {
        let decoded = streamed(&pairs(), format, body.as_bytes()).unwrap();
        assert_eq!(decoded.events.iter().map(RecordBatch::num_rows).sum::<usize>(), count - 3);
        assert_eq!(decoded.rejects.iter().map(|reject| reject.line).collect::<Vec<_>>(), lines);
        assert!(decoded == attempt(&pairs(), format, body, OnError::Skip).unwrap());
    }
}

#[test]
fn an_event_past_the_size_limit_refuses_the_input() {
    let long = "x".repeat(2 * MAX_EVENT_BYTES + 10_000);
    let json = format!("{{\"v\":1}}\n{{\"k\":\"{long}\"}}");
    for (format, body) in [(Format::Json, json), (Format::Csv, format!("k,v\n\"{long}\",1"))] {
        let error = streamed(&pairs(), format, body.as_bytes()).unwrap_err();
        assert_eq!((error.kind, error.line), (ErrorKind::TooLarge, Some(2)));
    }
}

#[test]
fn text_that_is_cut_or_changed_anywhere_gives_events_or_an_error() {
    use ColumnType::*;
    let decoder = decoder(&[("k", Text), ("t", Timestamp), ("d", Decimal { precision: 9, scale: 2 })]);
    let event = r#"{"k": "é\n", "t": "2026-03-01T10:00:00.5+01:00", "d": -1.5e2, "x": [{}, null]}"#;
    for (format, body) in [
        (Format::Json, format!("\u{feff}{event}\r\n{{\n \"k\": 1\n}}\n[{event}, 1]")),
        (Format::Csv, "\u{feff}Title\n\nk;t;d;x\r\n\"é\"\"\n\";1772323200;1.234,5;y\r\n;;;\nb;;NA;\n".into()),
    ] {
        for at in 0..body.len() {
            let changed = b"\"\n\r{[,;9\xFF".map(|byte| {
                let mut changed = body.clone().into_bytes();
                changed[at] = byte;
                changed
            });
            for body in changed.iter().map(Vec::as_slice).chain([&body.as_bytes()[..at]]) {
                match attempt(&decoder, format, body, OnError::Skip) {
                    Ok(decoded) => assert!(decoded.rejects.iter().all(|reject| !reject.event.is_empty())),
                    Err(error) => {
                        assert!(error.kind == ErrorKind::Invalid && error.line.is_some(), "{error}")
                    }
                }
            }
        }
    }
}
