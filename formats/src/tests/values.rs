//! Each type's conversions: a value is stored exactly or refused.

use super::ColumnType::*;
use super::*;
use dovetail_shared_logic::catalog::EpochUnit;

/// Each case is a JSON value and what is stored, or `!` and a part of the refusal.
#[track_caller]
fn check(kind: ColumnType, options: StreamOptions, cases: &[(&str, &str)]) {
    let decoder = decoder_with(&[("c", kind)], options);
    for (sent, expected) in cases {
        let result = attempt(&decoder, Format::Json, format!("{{\"c\":{sent}}}"), OnError::Refuse);
        match (result, expected.strip_prefix('!')) {
            (Err(error), Some(reason)) => {
                assert!(error.message.contains(reason) && error.column.is_some(), "{sent}: {error}");
            }
            (result, _) => {
                assert_eq!(result.map(|d| rows(&d.events)), Ok(vec![format!("{expected}|~")]), "{sent}")
            }
        }
    }
}

fn plain() -> StreamOptions {
    StreamOptions::default()
}

fn with_format(format: &str) -> StreamOptions {
    StreamOptions { timestamp_format: Some(format.into()), ..plain() }
}

fn in_zone(zone: &str) -> StreamOptions {
    StreamOptions { time_zone: Some(zone.into()), ..plain() }
}

#[test]
fn integers_are_whole_and_in_range() {
    let cases = [
        ("12.0", "12"),
        ("1e3", "1000"),
        ("1200e-2", "12"),
        ("-0.0e-99", "0"),
        ("\" +012 \"", "12"),
        ("1.0000000000000000000000000000000000000000000000", "1"),
        ("9007199254740993.0", "9007199254740993"),
        ("-9223372036854775808", "-9223372036854775808"),
        ("9223372036854775808", "!does not fit BIGINT"),
        ("1e999999999999999999", "!does not fit"),
        ("1.9", "!fraction"),
        ("1e-1", "!fraction"),
        ("\"\"", "!not a number"),
        ("\"-\"", "!not a number"),
        ("\"1e\"", "!not a number"),
        ("true", "!not a number"),
        ("[1]", "!declare the column JSON"),
    ];
    check(BigInt, plain(), &cases);
    check(Int, plain(), &[("2147483647", "2147483647"), ("2147483648", "!BIGINT")]);
}

#[test]
fn decimals_come_from_their_digits() {
    let cases = [
        ("123456789012345678.91", "123456789012345678.91"),
        ("\"-.5\"", "-0.50"),
        ("1.2300", "1.23"),
        ("15e-2", "0.15"),
        ("0.005", "!decimal places"),
        ("1e18", "!does not fit"),
    ];
    check(Decimal { precision: 20, scale: 2 }, plain(), &cases);
    let (nines, more) = ("9".repeat(38), "9".repeat(39));
    check(Decimal { precision: 38, scale: 0 }, plain(), &[(&nines, &nines), (&more, "!does not fit")]);
}

#[test]
fn doubles_are_the_nearest_but_never_another_integer() {
    let cases = [
        ("0.1", "0.1"),
        ("0e5", "0.0"),
        ("\"NaN\"", "NaN"),
        ("1152921504606846976", "1.152921504606847e18"),
        ("1152921504606847000", "1.152921504606847e18"),
        ("9007199254740993", "!does not fit"),
        ("1e999", "!does not fit"),
        ("1e-999", "!does not fit"),
    ];
    check(Double, plain(), &cases);
}

#[test]
fn booleans_and_text_take_their_usual_spellings() {
    check(Boolean, plain(), &[("true", "true"), ("\"No\"", "false"), ("1", "true"), ("2", "!true or false")]);
    check(Text, plain(), &[("1.10", "1.10"), ("false", "false"), ("\" a \"", " a "), ("{}", "!JSON")]);
}

#[test]
fn timestamps_are_year_first_and_keep_microseconds() {
    let cases = [
        ("\"2026-03-01\"", "2026-03-01T00:00:00Z"),
        ("\"2026/3/1 9:05\"", "2026-03-01T09:05:00Z"),
        ("\"2026-01-01 00:00:00.123\"", "2026-01-01T00:00:00.123Z"),
        ("\"2026-01-01T00:00:00.123456999999Z\"", "2026-01-01T00:00:00.123456Z"),
        ("\"2026-02-28 19:00-05:00\"", "2026-03-01T00:00:00Z"),
        ("\"2026-03-01 05:30:00 +0530\"", "2026-03-01T00:00:00Z"),
        ("\"2026-03-01 01:00:00+01\"", "2026-03-01T00:00:00Z"),
        ("\"2026-03-01 00:19:32+00:19:32\"", "2026-03-01T00:00:00Z"),
        ("\"0001-01-01 00:00:00 UTC\"", "0001-01-01T00:00:00Z"),
        ("\"9999-12-31T23:59:59.999999Z\"", "9999-12-31T23:59:59.999999Z"),
        ("\"9999-12-31T23:00:00-01:00\"", "!years 1 to 9999"),
        ("\"0000-12-31\"", "!years 1 to 9999"),
        ("\"2026-02-30\"", "!valid"),
        ("\"2026-03-01 24:00\"", "!valid"),
        ("\"2026-03-01 10:00 PM\"", "!timestamp_format"),
        ("\"2026-03-01 10:00 CET\"", "!timestamp_format"),
        ("\"03/04/2026\"", "!timestamp_format"),
    ];
    check(Timestamp, plain(), &cases);
    let dates =
        [("\"2026-03-01\"", "2026-03-01"), ("\"2026-03-01 00:00\"", "2026-03-01"), ("20513", "!date")];
    check(Date, plain(), &dates);
    check(Date, plain(), &[("\"2026-03-01 00:01\"", "!time of day")]);
}

#[test]
fn an_epoch_unit_follows_from_the_size_or_is_declared() {
    let march = "2026-03-01T00:00:00Z";
    let cases = [
        ("1772323200", march),
        ("\"1772323200000\"", march),
        ("1772323200000000", march),
        ("1772323200000000999", march),
        ("1772323200.000001", "2026-03-01T00:00:00.000001Z"),
        ("20260301", "!epoch_unit"),
        ("20260301120000", "!epoch_unit"),
    ];
    check(Timestamp, plain(), &cases);
    let cases = [
        ("1500", "1970-01-01T00:00:01.500Z"),
        ("-0.0001", "1969-12-31T23:59:59.999999Z"),
        ("1e18", "!years"),
    ];
    check(Timestamp, StreamOptions { epoch_unit: Some(EpochUnit::Ms), ..plain() }, &cases);
}

#[test]
fn skipped_and_repeated_local_times_take_the_offset_before_the_change() {
    let cases = [
        ("\"2026-07-01 12:00\"", "2026-07-01T10:00:00Z"),
        ("\"2026-07-01 12:00Z\"", "2026-07-01T12:00:00Z"),
        ("\"2026-03-29 02:30\"", "2026-03-29T01:30:00Z"),
        ("\"2026-10-25 02:30\"", "2026-10-25T00:30:00Z"),
    ];
    check(Timestamp, in_zone("Europe/Berlin"), &cases);
    check(Timestamp, in_zone("America/New_York"), &[("\"2026-03-08 02:30\"", "2026-03-08T07:30:00Z")]);
    check(Timestamp, in_zone("+05:30"), &[("\"2026-03-01 05:30\"", "2026-03-01T00:00:00Z")]);
}

#[test]
fn a_timestamp_format_settles_what_is_ambiguous() {
    let cases = [
        ("\"03/04/2026 9:05\"", "2026-04-03T09:05:00Z"),
        ("\"2026-04-03T09:05:00Z\"", "2026-04-03T09:05:00Z"),
        ("\"03/04/26 09:05\"", "!timestamp_format"),
        ("\"03/04/2026 09\"", "!timestamp_format"),
    ];
    check(Timestamp, with_format("%d/%m/%Y %H:%M"), &cases);
    check(Date, with_format("%d/%m/%Y %H:%M"), &[("\"03/04/2026\"", "2026-04-03")]);
    check(Timestamp, with_format("%m/%d/%y %I %p %z"), &[("\"3/4/26 5 PM +0100\"", "2026-03-04T16:00:00Z")]);
}

#[test]
fn a_value_that_fails_a_look_alike_format_gets_no_second_reading() {
    let cases = [("\"2026-03-04\"", "2026-04-03T00:00:00Z"), ("\"2026-03-13\"", "!timestamp_format")];
    check(Timestamp, with_format("%Y-%d-%m"), &cases);
    let cases = [("202603011200", "2026-03-01T12:00:00Z"), ("202613011200", "!timestamp_format")];
    check(Timestamp, with_format("%Y%m%d%H%M"), &cases);
}

#[test]
fn a_bad_zone_or_format_is_refused_at_definition() {
    let problem = |options| try_decoder(vec![column("c", Timestamp)], options).unwrap_err().message;
    assert!(problem(in_zone("Mars/Olympus")).contains("time_zone"));
    for format in ["%Q", "dd/MM/yyyy", "%H:%M", "%F %I:%M", "%F %T %Z"] {
        assert!(problem(with_format(format)).contains("timestamp_format"), "{format}");
    }
}

#[test]
fn timestamps_of_one_minute_differ_by_their_seconds() {
    let decoder = decoder(&[("c", Timestamp)]);
    let sent =
        ["00:00:00", "00:00:59.5", "00:00:07.000001Z", "00:01:07.25", "00:01:07+02:00", "00:00:01.123456"];
    let events = sent.map(|time| format!("{{\"c\":\"2026-03-01 {time}\"}}\n")).concat();
    let stored = [
        "2026-03-01T00:00:00",
        "2026-03-01T00:00:59.500",
        "2026-03-01T00:00:07.000001",
        "2026-03-01T00:01:07.250",
        "2026-02-28T22:01:07",
        "2026-03-01T00:00:01.123456",
    ];
    assert_eq!(accepted(&decoder, Format::Json, &events), stored.map(|time| format!("{time}Z|~")));
    for time in ["03-01 00:00:61", "03-01 00:00:07.", "03-01 00:60:00", "02-30 00:00:00"] {
        let error = refused(&decoder, Format::Json, format!("{events}{{\"c\":\"2026-{time}\"}}"));
        assert_eq!(error.line, Some(7), "{time}");
    }
}
