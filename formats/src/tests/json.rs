//! The layouts of JSON, and what happens around a bad event.

use super::Format::Json;
use super::*;

#[test]
fn every_layout_gives_the_same_events() {
    for body in [
        "{\"k\":\"a\",\"v\":1}\n{\"k\":\"b\",\"v\":2}\n",
        "\u{feff}{\"k\":\"a\",\"v\":1}\r\n\r\n\u{feff}{\"v\":2,\"k\":\"b\"}",
        "{\"K\":\"a\",\" v \":\"1\"}{\"\\u006b\":\"\\u0062\",\"v\":2.0}",
        "[{\"k\":\"a\",\"v\":1},{\"k\":\"b\",\"v\":2}]",
        "[\n  {\n    \"k\": \"a\",\n    \"v\": 1\n  } ,\n  {\"k\": \"b\", \"v\": 2}\n]\n[]",
        "{\n  \"k\": \"a\",\n  \"v\": 1\n}\n{\n  \"k\": \"b\",\n  \"v\": 2\n}\n",
    ] {
        assert_eq!(accepted(&pairs(), Json, body), ["a|1|~", "b|2|~"], "{body}");
    }
    assert_eq!(attempt(&pairs(), Json, " \n", OnError::Refuse), Ok(Decoded::default()));
}

#[test]
fn escapes_and_surrogate_pairs_are_decoded() {
    assert_eq!(accepted(&pairs(), Json, r#"{"k":"\ud842\udfb7 caf\u00e9\t"}"#), ["𠮷 café\t|~|~"]);
}

#[test]
fn undeclared_fields_are_kept_as_sent_unless_dropped() {
    let body = r#"{"a\"b": 1.10, "v": 1, "Deep": {"x": [1e400, "\u00e9"]}, "n": null} {"v": 2}"#;
    let extra = r#"~|1|{"a\"b":1.10,"Deep":{"x": [1e400, "\u00e9"]},"n":null}"#;
    assert_eq!(accepted(&pairs(), Json, body), [extra, "~|2|~"]);
    let options = StreamOptions { undeclared: Undeclared::Drop, ..StreamOptions::default() };
    assert_eq!(accepted(&decoder_with(&[("v", ColumnType::Int)], options), Json, body), ["1|~", "2|~"]);
}

#[test]
fn json_columns_keep_their_text() {
    let body = r#"{"j": {"a": 1.10}} {"j": "text"} {"j": 1e3} {"j": null}"#;
    let kept = [r#"{"a": 1.10}|~"#, r#""text"|~"#, "1e3|~", "~|~"];
    assert_eq!(accepted(&decoder(&[("j", ColumnType::Json)]), Json, body), kept);
}

#[test]
fn an_error_names_line_column_and_remedy() {
    let error = refused(&pairs(), Json, "[\n{\"v\": 1},\n\n{\"v\": 1.9}\n]");
    assert_eq!((error.kind, error.line, error.column.as_deref()), (ErrorKind::Invalid, Some(4), Some("v")));
    assert!(error.message.starts_with("line 4: column \"v\": '1.9'") && error.message.contains("round it"));
}

#[test]
fn bad_events_are_refused_for_their_own_reason() {
    let deep = format!("{{\"v\":1,\"x\":{}{}}}", "[".repeat(100_000), "]".repeat(100_000));
    for (body, reason) in [
        (&br#"{"v":1,"V":2}"#[..], "twice"),
        (br#"{"v":null,"v":2}"#, "twice"),
        (br#"{"v":1,"x":2,"x":3}"#, "twice"),
        (br#"{"x":1}"#, "at least one of k, v"),
        (b"{}", "no field matches"),
        (b"[12]", "must be a JSON object"),
        (b"k,v\na,1", "Content-Type"),
        (br#"{"v":1},"#, "other text follows"),
        (br#"{"v":1"#, "cut off"),
        (br#"[{"v":1}"#, "without `]`"),
        (br#"[{"v":1},]"#, "array is not valid"),
        (br#"[{"v":1} {"v":2}]"#, "array is not valid"),
        (b"{\"k\":\"caf\xE9\"}", "not UTF-8"),
        (b"{\"v\":1,\"x\":\"caf\xE9\"}", "not UTF-8"),
        (deep.as_bytes(), "200 levels"),
    ] {
        let error = refused(&pairs(), Json, body);
        assert!(error.message.contains(reason) && error.line == Some(1), "{reason}: {error}");
    }
}

#[test]
fn a_line_cut_off_anywhere_never_takes_the_next() {
    let line = r#"{"k": "a", "x": [1, {"y": true}], "v": 12}"#;
    for cut in 1..line.len() {
        let body = format!("{{\"v\":1}}\n{}\n{{\"v\":2}}\n {{\"v\":3}}", &line[..cut]);
        let (kept, rejects) = skipping(&pairs(), Json, body);
        assert_eq!(kept, ["~|1|~", "~|2|~", "~|3|~"]);
        assert_eq!(rejects, [format!("2: {}", line[..cut].trim_end())]);
    }
}

#[test]
fn a_skipped_event_leaves_nothing_behind() {
    let bad = r#"{"k":"left","x":1,"v":"bad"}"#;
    let (kept, rejects) =
        skipping(&pairs(), Json, format!("{bad}\n{{\"v\":1}}\n[INFO] up\n{{\"k\":\"b\"}}\n{bad}"));
    assert_eq!(kept, ["~|1|~", "b|~|~"]);
    assert_eq!(rejects, [format!("1: {bad}"), "3: [INFO] up".into(), format!("5: {bad}")]);
}

#[test]
fn a_broken_pretty_event_is_one_reject_and_its_parts_are_no_events() {
    let broken = "{\n  \"k\": oops,\n  \"x\": [\n    {\"v\": 9}\n  ]\n}";
    let (kept, rejects) = skipping(&pairs(), Json, format!("{broken}\n{{\n  \"v\": 1\n}}"));
    assert_eq!((kept, rejects), (vec!["~|1|~".into()], vec![format!("1: {broken}")]));
}

#[test]
fn bad_elements_of_an_array_are_skipped_but_broken_syntax_is_not() {
    let (kept, rejects) = skipping(&pairs(), Json, "[null,\n{\"v\":\"x\"},\n{\"v\":1}]");
    assert_eq!(kept, ["~|1|~"]);
    assert_eq!(rejects, ["1: null", "2: {\"v\":\"x\"}"]);
    assert_eq!(attempt(&pairs(), Json, "[{\"v\":1},\n{\"v\":", OnError::Skip).unwrap_err().line, Some(2));
}

#[test]
fn field_names_that_never_repeat_are_all_kept() {
    let name = |n: usize| format!("{n:0>1000}");
    let body: String = (0..600).map(|n| format!("{{\"{}\":0,\"v\":{n}}}\n", name(n))).collect();
    let expected: Vec<_> = (0..600).map(|n| format!("~|{n}|{{\"{}\":0}}", name(n))).collect();
    assert!(accepted(&pairs(), Json, body) == expected);
}

#[test]
fn strings_are_read_whatever_stands_at_whichever_place() {
    for (sent, kept) in [("", ""), ("\\\"", "\""), ("\\\\", "\\"), ("é", "é"), ("!#[]\u{7f}", "!#[]\u{7f}")]
    {
        for before in (0..20).map(|length| "x".repeat(length)) {
            let body = format!("{{\"k\":\"{before}{sent}\",\"v\":1234567}}");
            assert_eq!(accepted(&pairs(), Json, body), [format!("{before}{kept}|1234567|~")]);
        }
    }
}

#[test]
fn a_predicted_layout_excuses_no_broken_syntax() {
    let body =
        "{\"k\":\"a\",\"v\":1}\n{\"v\":2,\"k\":\"b\"}\n{\"k\":\"c\"{\"v\":3}\n{\"v\":4,\"k\":}\n{\"v\":5}";
    let (kept, rejects) = skipping(&pairs(), Json, body);
    assert_eq!(kept, ["a|1|~", "b|2|~", "~|5|~"]);
    assert_eq!(rejects, ["3: {\"k\":\"c\"{\"v\":3}", "4: {\"v\":4,\"k\":}"]);
}
