//! JSON bodies and Kafka records against `serde_json`, and timestamps against `chrono`.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use arrow::array::AsArray;
use arrow::datatypes::TimestampMicrosecondType;
use chrono::DateTime;
use dovetail_formats::records::{Form, Record, RecordDecoder};
use dovetail_formats::{Format, OnError};
use dovetail_shared_logic::Partition;
use itertools::Itertools;
use rand::prelude::*;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::{decode, decoder, mutate, rounds, stream};
use crate::harness::rows_of;

const COLUMNS: &str = "k TEXT, v BIGINT, d DOUBLE, j JSON";
const NAMES: [&str; 4] = ["k", "v", "d", "j"];
#[rustfmt::skip]
const PIECES: &[&[u8]] = &[
    b"\"", b"\\", b"{", b"}", b"[", b"]", b",", b":", b" ", b"\n", b"\r", b"\t", b"\x0c", b"0", b"-", b".", b"e", b"e400",
    b"null", b"true", b"NaN", b"\\u", b"\\ud800", b"\\u0000", b"\xff", b"\xc3", b"\"k\":", b",\"V\":1", b"99999999999",
];

fn event(rng: &mut StdRng) -> String {
    let texts = ["", "a", "plain text of some length", r#"\"\\\/\n"#, r"\ud842\udfb7\u00e9", "é𠮷", "{[,:]}"];
    let text = format!("\"{}\"", texts.choose_multiple(rng, 2).join(""));
    let nested = format!("{{\"a\": [1, {text}, null], \"b\": {{}}}}");
    let (whole, real) = (rng.random::<i64>() >> rng.random_range(0..64), rng.random::<f32>() * 1e3);
    let mut pick = |choices: &[&str]| choices.choose(rng).unwrap().to_string();
    let mut fields = vec![
        (pick(&["k", "K", r"\u006b"]), pick(&[&text, &text, "12.50", "false", "null"])),
        (pick(&["v", " V "]), pick(&[&whole.to_string(), &format!("\"{whole}\""), "12.0", "1e3", "null"])),
        (pick(&["d"]), pick(&[&real.to_string(), &format!("{real:e}"), "-0.0", "\"2.5\"", "null"])),
        (pick(&["j"]), pick(&[&nested, &text, "[]", "1.10", "null"])),
        (pick(&["x", "é"]), pick(&[&nested, &text, "7", "null"])),
    ];
    fields.shuffle(rng);
    fields.truncate(rng.random_range(2..=5));
    let (comma, colon) = *[(",", ":"), (", ", ": "), (" ,\t", " :  ")].choose(rng).unwrap();
    format!("{{{}}}", fields.iter().map(|(name, value)| format!("\"{name}\"{colon}{value}")).join(comma))
}

/// An object's fields in order, repeats included.
struct Fields;

impl<'a> Visitor<'a> for Fields {
    type Value = Vec<(String, &'a RawValue)>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect()
    }
}

/// Panics unless `row` is what `object` says.
fn assert_read(object: &str, row: &[Value]) {
    let fields = serde_json::Deserializer::from_str(object).deserialize_map(Fields).expect(object);
    let (mut seen, mut extra) = (HashSet::new(), BTreeMap::new());
    for (name, raw) in fields {
        let Some(index) = NAMES.iter().position(|column| *column == name.trim().to_lowercase()) else {
            assert!(extra.insert(name, raw.get()).is_none(), "{object}");
            continue;
        };
        assert!(seen.insert(index), "{object}");
        let text: String = serde_json::from_str(raw.get()).unwrap_or_else(|_| raw.get().into());
        let real = || text.trim().parse::<f64>().expect(object);
        let agrees = match NAMES[index] {
            _ if raw.get() == "null" => row[index].is_null(),
            "k" => row[index] == text && !raw.get().starts_with(['{', '[']),
            "v" => text
                .trim()
                .parse::<i64>()
                .map_or_else(|_| row[index].as_f64() == Some(real()), |v| row[index] == v),
            "d" => row[index] == json!(real()),
            _ => row[index] == raw.get(),
        };
        assert!(agrees, "{object} gave {row:?}");
    }
    assert!(
        !seen.is_empty() && (0..4).all(|index| seen.contains(&index) || row[index].is_null()),
        "{object}"
    );
    let kept: BTreeMap<String, &RawValue> = serde_json::from_str(row[4].as_str().unwrap_or("{}")).unwrap();
    assert_eq!(kept.into_iter().map(|(name, raw)| (name, raw.get())).collect::<BTreeMap<_, _>>(), extra);
}

#[test]
fn an_accepted_body_means_what_serde_json_reads() {
    let decoder = decoder(COLUMNS);
    rounds(|rng| {
        let events = (0..rng.random_range(1..4)).map(|_| event(rng)).collect_vec();
        let clean = if rng.random() { events.join("\r\n") } else { format!("[{}]", events.join(",\n")) };
        let read = |body: &[u8]| {
            let rows = rows_of(&decode(&decoder, Format::Json, body, OnError::Refuse).ok()?.events);
            let values = serde_json::Deserializer::from_slice(body).into_iter::<&RawValue>();
            let values = values.map(|value| value.unwrap_or_else(|_| panic!("{}", body.escape_ascii())));
            let objects = values.flat_map(|value| serde_json::from_str(value.get()).unwrap_or(vec![value]));
            objects.zip_eq(&rows).for_each(|(object, row)| assert_read(object.get(), row));
            Some(rows.len())
        };
        assert_eq!(read(clean.as_bytes()), Some(events.len()), "{clean}");
        read(&mutate(rng, clean.as_bytes(), PIECES)).is_some()
    });
}

#[test]
fn a_skipped_line_never_harms_its_neighbours() {
    let decoder = decoder(COLUMNS);
    rounds(|rng| {
        let [before, spoilt, after] = [(); 3].map(|()| event(rng));
        let mut spoilt = mutate(rng, spoilt.as_bytes(), PIECES);
        spoilt.retain(|byte| !b"\r\n".contains(byte));
        let body = [before.as_bytes(), &spoilt, after.as_bytes()].join(&b'\n');
        let Ok(decoded) = decode(&decoder, Format::Json, &body, OnError::Skip) else {
            assert!(spoilt.contains(&b'['), "only an array may refuse all: {}", body.escape_ascii());
            return false;
        };
        let rows = rows_of(&decoded.events);
        assert!(decoded.rejects.iter().all(|reject| reject.line == 2), "{}", body.escape_ascii());
        assert_read(&before, &rows[0]);
        assert_read(&after, &rows[rows.len() - 1]);
        let is_accounted_for = rows.len() + decoded.rejects.len() > 2;
        assert!(
            is_accounted_for || spoilt.iter().all(|byte| b" \t[]".contains(byte)),
            "{}",
            body.escape_ascii()
        );
        decoded.rejects.is_empty()
    });
}

#[test]
fn each_kafka_record_is_one_event_or_one_reject() {
    let decoder = RecordDecoder::new(stream(COLUMNS)).unwrap();
    rounds(|rng| {
        let mut texts = [(); 3].map(|()| event(rng).into_bytes());
        texts[1] = mutate(rng, &texts[1], PIECES);
        let sent = Form::Sent { columns: 4 };
        let form = *[sent, sent, sent, Form::Tombstone].choose(rng).unwrap();
        let records = (0..).zip(&texts).zip([sent, form, sent]);
        let records = records.map(|((offset, text), form)| Record {
            revision: 0,
            offset,
            time: rng.random(),
            form,
            text,
        });
        let stretch = decoder.decode(Partition::FIRST, 0, &records.collect_vec()).unwrap();
        let rows = rows_of(&[stretch.events]);
        assert_eq!(rows.len() + stretch.rejects.map_or(0, |rejects| rejects.num_rows()), 3);
        let offsets = rows.iter().map(|row| row[7].as_u64().unwrap() as usize).collect_vec();
        assert!(offsets == [0, 2] || offsets == [0, 1, 2], "{offsets:?}");
        for (&offset, row) in offsets.iter().zip(&rows) {
            let object: &RawValue = serde_json::from_slice(texts[offset].trim_ascii()).unwrap();
            assert_read(object.get(), row);
        }
        rows.len() == 3
    });
}

#[test]
fn an_accepted_timestamp_is_the_instant_that_chrono_reads() {
    let decoder = decoder("t TIMESTAMP");
    rounds(|rng| {
        let moment = DateTime::from_timestamp(
            rng.random_range(-9_000_000_000..9_000_000_000),
            rng.random_range(0..1_000_000_000),
        );
        let zone = chrono::FixedOffset::east_opt(rng.random_range(-56..56) * 900).unwrap();
        let clean = moment.unwrap().with_timezone(&zone).to_rfc3339();
        let changed =
            mutate(rng, clean.as_bytes(), &[b"0", b"1", b"3", b"6", b"9", b"-", b"+", b":", b"Z", b" "]);
        let read = |text: &str| {
            let decoded =
                decode(&decoder, Format::Json, json!({"t": text}).to_string().as_bytes(), OnError::Refuse);
            Some(decoded.ok()?.events[0].column(0).as_primitive::<TimestampMicrosecondType>().value(0))
        };
        let expected = |text: &str| Some(DateTime::parse_from_rfc3339(text).ok()?.timestamp_micros());
        assert_eq!(read(&clean), expected(&clean), "{clean}");
        let changed = String::from_utf8_lossy(&changed);
        let both = read(&changed).zip(expected(&changed));
        both.inspect(|(read, expected)| assert_eq!(read, expected, "{changed}")).is_some()
    });
}
