//! Computed columns, and columns added after events were stored.

use super::ColumnType::{BigInt, Int, Text, Timestamp};
use super::*;

fn computed(name: &str, kind: ColumnType, expression: &str) -> Column {
    Column { computed: Some(expression.into()), ..column(name, kind) }
}

fn of(columns: Vec<Column>) -> Decoder {
    try_decoder(columns, StreamOptions::default()).unwrap()
}

#[test]
fn a_computed_column_reads_sent_and_earlier_computed_ones_and_may_be_the_event_time() {
    let columns = vec![
        computed("stamp", Text, "payload ->> 'at'"),
        computed("ts", Timestamp, "to_timestamp(stamp)"),
        column("payload", ColumnType::Json),
    ];
    let options = StreamOptions { event_time: Some("ts".into()), ..StreamOptions::default() };
    let decoder = try_decoder(columns, options).unwrap();
    let rows = accepted(&decoder, Format::Json, r#"{"payload": {"at":"2026-03-01"}, "ts": 5}"#);
    assert_eq!(rows, [r#"2026-03-01|2026-03-01T00:00:00Z|{"at":"2026-03-01"}|{"ts":5}"#]);
    assert_eq!(refused(&decoder, Format::Json, r#"{"payload": {}}"#).column.as_deref(), Some("ts"));
}

#[test]
fn a_row_on_which_an_expression_fails_is_the_only_one_rejected() {
    let decoder = of(vec![column("v", BigInt), computed("share", BigInt, "12 / v")]);
    let body = "v\n1\n0\nx\n3\n0\n4\n";
    let (kept, rejects) = skipping(&decoder, Format::Csv, body);
    assert_eq!(kept, ["1|12|~", "3|4|~", "4|3|~"]);
    assert_eq!(rejects, ["3: 0", "4: x", "6: 0"]);
    let error = refused(&decoder, Format::Csv, body);
    assert_eq!((error.line, error.column.as_deref()), (Some(3), Some("share")));
}

#[test]
fn a_bad_expression_is_refused_at_definition() {
    for expression in ["nope + 1", "later", "c", "v +", "random()", "sum(v)"] {
        let columns = vec![column("v", Int), computed("c", Int, expression), computed("later", Int, "v")];
        let error = try_decoder(columns, StreamOptions::default()).unwrap_err();
        assert!(error.message.starts_with("computed column \"c\""), "{expression}: {error}");
    }
}

#[test]
fn added_columns_come_from_extra_or_their_expression_and_are_null_on_failure() {
    let body =
        r#"{"k":"a","x":[],"N":"4"} {"k":"b","n":1.5} {"k":"c"} {"k":"d","n":0} {"k":"e","n":1,"N":2}"#;
    let stored = attempt(&pairs(), Format::Json, body, OnError::Refuse).unwrap().events.remove(0);
    let mut columns = pairs().stream().columns.clone();
    columns.extend([column("n", Int), computed("share", Int, "12 / n")]);
    let decoder = of(columns);
    let completed = decoder.complete(&stored).unwrap();
    assert_eq!(
        rows(&[completed.project(&[0, 3, 4]).unwrap()]),
        ["a|4|3", "b|~|~", "c|~|~", "d|0|~", "e|~|~"]
    );
    assert_eq!(decoder.complete(&completed), Ok(completed));
}

#[test]
fn a_stored_expression_that_no_longer_compiles_refuses_new_events_and_spares_old_ones() {
    let columns = vec![column("k", Text), computed("c", Text, "bygone(k)")];
    let stream = Stream::new(StreamId(1), "e", columns, StreamOptions::default());
    let decoder = Decoder::new(Arc::new(stream)).unwrap();
    assert!(refused(&decoder, Format::Json, r#"{"k": "a"}"#).message.contains("bygone"));
    let stored = attempt(
        &super::decoder(&[("k", Text), ("c", Text)]),
        Format::Json,
        r#"{"k": "a", "c": "b"}"#,
        OnError::Refuse,
    );
    assert_eq!(rows(&[decoder.complete(&stored.unwrap().events[0]).unwrap()]), ["a|b|~"]);
}
