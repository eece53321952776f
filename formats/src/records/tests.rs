use arrow::util::display::{ArrayFormatter, FormatOptions};

use super::*;
use crate::Format;
use dovetail_shared_logic::catalog::Catalog;
use dovetail_shared_logic::statement::{self, Statement};

fn stream(definition: &str) -> Arc<Stream> {
    let Ok(Statement::Define(definition)) = statement::parse(&format!("CREATE STREAM e {definition}")) else {
        panic!("{definition} does not parse");
    };
    let empty = Catalog::default();
    empty.apply(&empty.plan(&Default::default(), &definition).unwrap()).unwrap().streams["e"].clone()
}

/// Record `n` has the offset `10 * n`, and the timestamp `n` seconds.
fn decode(stream: &Arc<Stream>, records: &[(Form, &[u8])]) -> Stretch {
    let records = (0..).zip(records).map(|(n, &(form, text))| Record {
        offset: 10 * n,
        revision: 0,
        time: n.cast_signed() * 1_000_000,
        form,
        text,
    });
    RecordDecoder::new(stream.clone()).unwrap().decode(Partition(3), 0, &records.collect_vec()).unwrap()
}

fn shown(batch: &RecordBatch, columns: &[&str]) -> Vec<String> {
    let options = FormatOptions::new().with_null("~");
    let cell =
        |name: &str, row| ArrayFormatter::try_new(&batch[name], &options).unwrap().value(row).to_string();
    (0..batch.num_rows()).map(|row| columns.iter().map(|name| cell(name, row)).join("|")).collect()
}

#[test]
fn each_record_is_one_event_or_one_reject() {
    let texts: [&[u8]; 10] = [
        b"{\n  \"v\": 1\n}\n",
        b"{\"v\": ",
        b"2}",
        b"{\"v\": \"abc\"}",
        b"{\"k\": \"\xff\"}",
        b"{\"v\": 3}\n{\"v\": 4}",
        b"[{\"v\": 5}]",
        b"",
        b"{\"v\": 0}",
        b"{\"v\": 6}",
    ];
    let stream = stream("(k TEXT, v BIGINT, share BIGINT AS (6 / v))");
    let Stretch { events, rejects } = decode(&stream, &texts.map(|text| (Form::Sent { columns: 3 }, text)));
    assert_eq!(shown(&events, &["v", "share", hidden::PARTITION, hidden::OFFSET]), ["1|6|3|0", "6|1|3|90"]);
    let reasons =
        ["cut off", "one JSON", "not a number", "UTF-8", "one JSON", "one JSON", "cut off", "computed"];
    let rejects = shown(&rejects.unwrap(), &["partition", "offset", "message"]);
    assert_eq!(rejects.len(), reasons.len());
    for (n, (reject, reason)) in (1..).zip(rejects.iter().zip(reasons)) {
        assert!(reject.starts_with(&format!("3|{n}0|")) && reject.contains(reason), "{reject}");
    }
}

#[test]
fn a_record_is_judged_by_the_columns_in_force_for_it() {
    let (before, after) = (Form::Sent { columns: 1 }, Form::Sent { columns: 2 });
    let (good, bad) = (br#"{"v": 1, "added": 5}"#, br#"{"v": 1, "added": "x"}"#);
    let stored = (Form::Stored { columns: 1, quoted: false }, &br#"{"v":1,"_extra":{"added":"x"}}"#[..]);
    let records = [(before, &good[..]), (before, bad), (after, bad), stored, (after, good)];
    let Stretch { events, rejects } = decode(&stream("(v BIGINT, added INT)"), &records);
    assert_eq!(shown(&events, &[hidden::OFFSET, "added"]), ["0|5", "10|~", "30|~", "40|5"]);
    assert_eq!(shown(&rejects.unwrap(), &["offset", "column"]), ["20|added"]);
}

#[test]
fn accepted_events_come_back_exactly() {
    let stream = stream(
        r#"(ts TIMESTAMP, day DATE, "A b" TEXT, n BIGINT, i INT, d DECIMAL(38, 9), f DOUBLE, ok BOOLEAN, j JSON,
            half DOUBLE AS (f / 2)) WITH (time_zone = 'Asia/Kolkata', epoch_unit = 's', timestamp_format = '%Y-%d-%m %H:%M')"#,
    );
    let json = r#"{"ts": 1.000001, "day": "0001-02-01", "a b": "\"\n\u0000 \ud842\udfb7", "n": -9223372036854775808}
        {"ts": "9999-31-12 23:59", "d": "-99999999999999999999999999999.000000001", "f": 0.30000000000000004}
        {"i": null, "half": "sent", "_extra": 1, "other": {"deep": [1.50, null]}}
        {"f": 9007199254740994, "j": {"a":
            1.0}, "ok": false} {"f": "NaN", "j": "text"} {"f": "-inf"} {"f": -0.0} {"f": 1e300}"#;
    for (format, body, quoted) in
        [(Format::Json, json, false), (Format::Csv, "j,i\nnull,1\n\" 1 \",2\n", true)]
    {
        let sent =
            Decoder::new(stream.clone()).unwrap().decode(format, body.into(), OnError::Refuse).unwrap();
        let encoded = Encoded::new(&stream, &sent.events).unwrap();
        assert_eq!((encoded.columns, encoded.quoted), (10, quoted));
        let form = Form::Stored { columns: 10, quoted };
        let read = decode(&stream, &encoded.records().map(|(_, value)| (form, value)).collect_vec());
        assert_eq!(read.events.columns()[..11], *sent.events[0].columns(), "{:?}", read.rejects);
    }
}

#[test]
fn a_tombstone_is_a_version_that_holds_only_its_key() {
    let columns = "(id BIGINT, ts TIMESTAMP, name TEXT NOT NULL, gone BOOLEAN)";
    let keyed =
        format!("{columns} WITH (topic = 't', primary_key = 'id', event_time = 'ts', deleted_when = 'gone')");
    let keys: [&[u8]; 5] = [b"7", b"x", b"\"8\"", b"", br#"{"ID": 9}"#];
    let Stretch { events, rejects } = decode(&stream(&keyed), &keys.map(|key| (Form::Tombstone, key)));
    assert_eq!(
        shown(&events, &["id", "ts", "name", "gone"]),
        ["7|1970-01-01T00:00:00Z|~|true", "8|1970-01-01T00:00:02Z|~|true", "9|1970-01-01T00:00:04Z|~|true"]
    );
    assert_eq!(shown(&rejects.unwrap(), &["offset", "event"]), ["10|x", "30|"]);

    for options in ["topic = 't'", "topic = 't', primary_key = 'name', version = 'id'"] {
        let read = decode(&stream(&format!("{columns} WITH ({options})")), &[(Form::Tombstone, b"7")]);
        assert_eq!((read.events.num_rows(), read.rejects.unwrap().num_rows()), (0, 1));
    }
}
