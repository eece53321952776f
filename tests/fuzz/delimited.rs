//! Delimited text against a strict reading of RFC 4180.

use dovetail_formats::{Format, OnError};
use itertools::Itertools;
use rand::prelude::*;
use serde_json::{Value, json};

use super::{decode, decoder, mutate, rounds};
use crate::harness::rows_of;

const PIECES: &[&[u8]] =
    &[b"\"", b"\"\"", b",", b";", b"\t", b"\n", b"\r", b"\r\n", b" ", b"\xff", b"\0", b"NA"];

/// The rows of `text`, unless a quoted field does not end where its quote does.
fn strictly(text: &str, delimiter: char) -> Option<Vec<Vec<String>>> {
    let (mut rows, mut characters) = (vec![Vec::new()], text.chars().peekable());
    let ends_field = |character: &char| [delimiter, '\r', '\n'].contains(character);
    loop {
        let mut field = String::new();
        if characters.next_if_eq(&'"').is_some() {
            loop {
                match characters.next()? {
                    '"' if characters.next_if_eq(&'"').is_none() => break,
                    character => field.push(character),
                }
            }
        } else {
            field.extend(characters.peeking_take_while(|character| !ends_field(character)));
        }
        rows.last_mut()?.push(field);
        match characters.next() {
            None => return Some(rows),
            Some('\r' | '\n') => rows.push(Vec::new()),
            Some(character) if character == delimiter => {}
            Some(_) => return None,
        }
    }
}

/// The events of rows under a header of three fields, unless one of them is bad.
fn expected(rows: &[u8], delimiter: char) -> Option<Vec<Vec<Value>>> {
    let is_blank = |field: &String| field.trim_ascii().is_empty();
    let cell = |field: &String| if field.is_empty() { Value::Null } else { json!(field) };
    let rows = strictly(std::str::from_utf8(rows).ok()?, delimiter)?;
    let filled = rows.iter().filter(|row| !row.iter().all(is_blank));
    let event = |row: &Vec<String>| {
        row.get(3..)?.iter().all(is_blank).then(|| row[..3].iter().map(cell).chain([Value::Null]).collect())
    };
    filled.map(event).collect()
}

#[test]
fn delimited_text_is_read_exactly_when_it_is_well_formed() {
    let decoder = decoder("first TEXT, second TEXT, third TEXT");
    rounds(|rng| {
        let delimiter = *[",", ";", "\t"].choose(rng).unwrap();
        let line_end = *["\n", "\r\n", "\r"].choose(rng).unwrap();
        let above = *["", "\u{feff}", "A title\n\n", "Sales, by \"item\";;\r\n"].choose(rng).unwrap();
        let mut field = || {
            let text = ["", "a", "é", " ", "\"", ",", ";", "\t", "\n", "NULL", "1.5"]
                .choose_multiple(rng, 2)
                .join("");
            let is_plain = !text.starts_with('"') && !text.contains(delimiter) && !text.contains('\n');
            if is_plain && rng.random() { text } else { format!("\"{}\"", text.replace('"', "\"\"")) }
        };
        let clean = (0..4).map(|_| [(); 3].map(|()| field()).join(delimiter)).join(line_end);
        let header = format!("{above}{}{line_end}", ["First", "second", "THIRD"].join(delimiter));
        let check = |rows: &[u8]| {
            let body = [header.as_bytes(), rows].concat();
            let read =
                decode(&decoder, Format::Csv, &body, OnError::Refuse).ok().map(|read| rows_of(&read.events));
            assert_eq!(read, expected(rows, delimiter.parse().unwrap()), "{}", body.escape_ascii());
            read.is_some()
        };
        assert!(check(clean.as_bytes()));
        check(&mutate(rng, clean.as_bytes(), PIECES))
    });
}

#[test]
fn skipping_agrees_with_refusing_wherever_the_damage_lies() {
    let decoder =
        decoder("t TIMESTAMP NOT NULL, n DECIMAL(9, 2), b BOOLEAN, day DATE, twice DOUBLE AS (n * 2)");
    let clean = "\u{feff}Export\n\nT;n;b;day;note\r\n2026-03-01 10:00;1.234,5;yes;2026/3/1;\"é\"\"\n\"\r\n;;;;\n\
                 1772323200;-2,55;NA;;x\n";
    rounds(|rng| {
        let body = mutate(rng, clean.as_bytes(), PIECES);
        let [skipping, refusing] =
            [OnError::Skip, OnError::Refuse].map(|on| decode(&decoder, Format::Csv, &body, on));
        match (&skipping, &refusing) {
            (Ok(skipped), Err(error)) => assert_eq!(error.line, Some(skipped.rejects[0].line)),
            (Err(_), Err(error)) => assert!(error.line.is_some(), "{error}"),
            _ => assert_eq!(skipping, refusing),
        }
        refusing.is_ok()
    });
}
