//! CSV and TSV as programs and spreadsheets save them.

use super::Format::{Csv, Tsv};
use super::*;

#[test]
fn every_dialect_gives_the_same_events() {
    for (format, body) in [
        (Csv, "k,v\na,1\nb,2"),
        (Csv, "v,k\r1,a\r2,b\r"),
        (Csv, "\u{feff}\"K\"; V \r\na;1\r\n;\r\n\r\nb; 2,0\r\n"),
        (Csv, "Export of \"March, 2026\n\n\"k\",\"v\"\n\"a\",\"1\"\nb,2\n"),
        (Csv, "sep=;\nV;;\n;;\nk;v;\na;1;\nb;2\n"),
        (Csv, "k\tv\na\t1\nb\t2\n"),
        (Csv, "\u{feff}k,v\na,1\n\u{feff}k,v\nb,2\n"),
        (Tsv, "k\tv\na\t1\t\t\nb\t2\n"),
    ] {
        assert_eq!(accepted(&pairs(), format, body), ["a|1|~", "b|2|~"], "{body}");
    }
    for body in ["", "\u{feff}\n", "k,v"] {
        assert_eq!(attempt(&pairs(), Csv, body, OnError::Refuse), Ok(Decoded::default()));
    }
}

#[test]
fn an_event_that_holds_column_names_is_no_header() {
    assert_eq!(accepted(&pairs(), Csv, "k,x\na,b\nk,v\n"), [r#"a|~|{"x":"b"}"#, r#"k|~|{"x":"v"}"#]);
    assert!(refused(&pairs(), Csv, "a,b\nk,1\nc,2\n").message.contains("no header"));
}

#[test]
fn quotes_hold_delimiters_lines_and_quotes() {
    let body = "k,v\n\"a,\"\"b\"\"\nc\",1\n12\" pizza,2\n";
    assert_eq!(accepted(&pairs(), Csv, body), ["a,\"b\"\nc|1|~", "12\" pizza|2|~"]);
    assert_eq!(refused(&pairs(), Csv, format!("{body}\nd,x")).line, Some(6));
}

#[test]
fn a_space_inside_a_quoted_name_is_no_part_of_the_delimiter() {
    assert_eq!(accepted(&pairs(), Csv, "k,\"x, y\"\na, b\n"), [r#"a|~|{"x, y":" b"}"#]);
}

#[test]
fn an_unclosed_quote_refuses_the_input_even_when_skipping() {
    for body in ["k,v\na,1\n\"b,2\nc,3\n", "k,v\na,1\n\"b,2\n\"c\",3\n", "v, k\n1, a\n2, \"b\n3, c\"\n"] {
        let error = attempt(&pairs(), Csv, body, OnError::Skip).unwrap_err();
        assert!(error.line == Some(3) && error.message.contains("quote"), "{error}");
    }
    assert!(refused(&pairs(), Csv, "v,k\n1,\"cut").message.contains("quote"));
}

#[test]
fn null_spellings_depend_on_the_type_and_the_stream() {
    assert_eq!(accepted(&pairs(), Csv, "k,v\nNA,NA\nNULL,n/a\n,1\n"), ["NA|~|~", "NULL|~|~", "~|1|~"]);
    let options = StreamOptions { null_values: vec!["-".into()], ..StreamOptions::default() };
    let decoder = decoder_with(&[("k", ColumnType::Text), ("v", ColumnType::Int)], options);
    assert_eq!(accepted(&decoder, Csv, "k,v,x\n-, - ,-\n"), ["~|~|~"]);
}

#[test]
fn decimal_marks_and_thousands_are_read_only_where_they_are_clear() {
    let decoder = decoder(&[("k", ColumnType::Text), ("v", ColumnType::Decimal { precision: 12, scale: 3 })]);
    let read = |delimiter: char, number: &str| {
        let body = format!("k{delimiter}v\na{delimiter}\"{number}\"");
        attempt(&decoder, Csv, body, OnError::Refuse).ok().map(|decoded| rows(&decoded.events).concat())
    };
    for (delimiter, number, expected) in [
        (';', "1,234", Some("1.234")),
        (';', "-1.234,5", Some("-1234.500")),
        (';', "1.234.567", Some("1234567.000")),
        (';', "2.55", Some("2.550")),
        (';', "0.125", Some("0.125")),
        (';', "1.234", None),
        (';', "1,234.5", None),
        (',', "1.234", Some("1.234")),
        (',', "1,234.5", Some("1234.500")),
        (',', "1,234", None),
        (',', "1,5", None),
        (';', "1\u{a0}234,5", Some("1234.500")),
        (',', "\u{2212}1'234'567.125", Some("-1234567.125")),
        (';', "\u{2212}7,25", Some("-7.250")),
        (';', "\u{2212}1.234", None),
        (',', "12 34", None),
    ] {
        assert_eq!(read(delimiter, number), expected.map(|value| format!("a|{value}|~")), "{number}");
    }
}

#[test]
fn undeclared_fields_are_kept_as_strings() {
    assert_eq!(
        accepted(&pairs(), Csv, ",v,Note\n0,1,\"a\"\"b\"\n,2,\n"),
        [r#"~|1|{"column_1":"0","Note":"a\"b"}"#, "~|2|~"]
    );
}

#[test]
fn bad_rows_are_skipped_with_their_line_and_text() {
    let (kept, rejects) =
        skipping(&pairs(), Csv, b"k,v\r\nshort\r\n\r\na,1\r\nb,2,3\r\ncaf\xE9,4\r\n\"c\"d,5\r\ne,x\r\n,6");
    assert_eq!(kept, ["a|1|~", "~|6|~"]);
    assert_eq!(rejects, ["2: short", "5: b,2,3", "6: caf\u{fffd},4", "7: \"c\"d,5", "8: e,x"]);
}

#[test]
fn a_bad_header_or_encoding_is_explained() {
    for (body, reason) in [
        (&b"k,v,K\na,1,b"[..], "twice"),
        (b"x,y\n1,2", "at least one of k, v"),
        (b"k,\"v\na,1", "quote"),
        (b"k,v\ncaf\xE9,1", "not UTF-8"),
        (b"\xFF\xFEk\0,\0v\0\n\0", "not UTF-8"),
    ] {
        let error = refused(&pairs(), Csv, body);
        assert!(error.message.contains(reason), "{reason}: {error}");
    }
}

#[test]
fn a_json_column_takes_only_json() {
    let decoder = decoder(&[("j", ColumnType::Json)]);
    assert_eq!(
        skipping(&decoder, Csv, "j\n\"[1, 2]\"\n{oops\n"),
        (vec!["[1, 2]|~".into()], vec!["3: {oops".into()])
    );
}

#[test]
fn the_header_s_length_covers_its_title_and_its_line_end() {
    for header in ["k,v\n", "\u{feff}k;v\r\n", "v,k\r", "V;all\nExported today\n\nk;v;other\n"] {
        assert_eq!(
            pairs().header_length(Csv, format!("{header}a,1\n").as_bytes()),
            Some(header.len()),
            "{header:?}"
        );
    }
    assert_eq!(pairs().header_length(Tsv, b"k\tv"), Some(3));
    assert_eq!(pairs().header_length(Csv, b"Exported today\n"), None);
}
