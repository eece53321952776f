//! Text. Places count characters from 1, and text sorts by its bytes, as in Postgres's C collation.

mod patterns;

use itertools::{Either, Itertools};
pub(super) use patterns::{all_matches, like, similar_to};

use super::calls::Call;
use super::casts::printed;
use super::kernel::{Row, lenient, strict, writing};
use super::types::{Class, Form, Type, Typed};
use super::{builtin, refuse, shown};
use crate::{Error, ErrorKind, Result};

/// What a function may make for one row.
const MAX_VALUE_BYTES: usize = 16 << 20;

pub(super) fn bounded(function: &str, bytes: usize) -> Result<()> {
    if bytes <= MAX_VALUE_BYTES {
        return Ok(());
    }
    let message = format!(
        "{function}() would make more than the 16 MiB that a function may make for one row: ask for less"
    );
    Err(Error::new(ErrorKind::TooLarge, message))
}

pub(super) fn call(call: &Call) -> Result<Option<Typed>> {
    if let Some(matched) = patterns::call(call)? {
        return Ok(Some(matched));
    }
    let (context, text) = (call.context, Type::TEXT);
    let shown_args = |skipped: usize| {
        let show = |arg: usize| match call.args[arg].kind.form {
            Form::Padded(width) => Ok(padded(call.args[arg].clone(), width)),
            Form::JsonText => call.text(arg),
            _ => printed(context, call.args[arg].clone()),
        };
        (skipped..call.args.len()).map(show).collect::<Result<Vec<_>>>()
    };
    Ok(Some(match (call.name, call.args.len()) {
        ("length" | "octet_length" | "md5" | "sha224" | "sha256" | "sha384" | "sha512", 1)
            if call.class(0) == Class::Other =>
        {
            match call.name {
                "length" | "octet_length" => {
                    strict("bytes", call.args.to_vec(), Type::INT, |row| match row.scalar(0)? {
                        datafusion::common::ScalarValue::Binary(Some(bytes)) => Ok(bytes.len() as i64),
                        other => refuse!("{} has no length", Type::plain(other.data_type())),
                    })
                }
                name => builtin::named(context, name, call.args)?,
            }
        }
        ("length" | "char_length" | "character_length", 1) => {
            strict("length", call.texts()?, Type::INT, |row| Ok(row.text(0).chars().count() as i64))
        }
        ("lower", 1) => recased("lower", call, false)?,
        ("upper", 1) => recased("upper", call, true)?,
        ("initcap", 1) => strict("initcap", call.texts()?, text, |row| {
            let mut in_word = false;
            let each = row
                .text(0)
                .chars()
                .map(|c| one_for_one(c, !std::mem::replace(&mut in_word, c.is_alphanumeric())));
            Ok(each.collect::<String>())
        }),
        ("trim" | "btrim", 1 | 2) => trim("btrim", call, true, true)?,
        ("ltrim", 1 | 2) => trim("ltrim", call, true, false)?,
        ("rtrim", 1 | 2) => trim("rtrim", call, false, true)?,
        ("substr" | "substring", 2 | 3) => {
            let places: Vec<_> = (1..call.args.len()).map(|arg| call.integer(arg)).try_collect()?;
            writing("substr", [vec![call.text(0)?], places].concat(), |row, out| {
                let length = if row.len() > 2 { row.int(2) } else { i64::MAX };
                if length < 0 {
                    refuse!("a substring cannot have a negative length");
                }
                let first = row.int(1).saturating_sub(1);
                let end = if row.len() > 2 { first.saturating_add(length) } else { length };
                out.push_str(between(row.text(0), first, end));
                Ok(())
            })
        }
        ("left", 2) => writing("left", [call.text(0)?, call.integer(1)?], |row, out| {
            let end = if row.int(1) < 0 { count(row.text(0)) + row.int(1) } else { row.int(1) };
            out.push_str(between(row.text(0), 0, end));
            Ok(())
        }),
        ("right", 2) => writing("right", [call.text(0)?, call.integer(1)?], |row, out| {
            let first =
                if row.int(1) < 0 { row.int(1).saturating_neg() } else { count(row.text(0)) - row.int(1) };
            out.push_str(between(row.text(0), first, i64::MAX));
            Ok(())
        }),
        ("overlay", 3 | 4) => {
            let places: Vec<_> = (2..call.args.len()).map(|arg| call.small_integer(arg)).try_collect()?;
            writing("overlay", [vec![call.text(0)?, call.text(1)?], places].concat(), |row, out| {
                let (text, first) = (row.text(0), row.int(2) - 1);
                let length = if row.len() > 3 { row.int(3) } else { count(row.text(1)) };
                if first < 0 {
                    refuse!("overlay() counts places from 1");
                }
                out.extend([between(text, 0, first), row.text(1), between(text, first + length, i64::MAX)]);
                Ok(())
            })
        }
        ("strpos" | "instr" | "position", 2) => strict("strpos", call.texts()?, Type::INT, |row| {
            Ok(row.text(0).find(row.text(1)).map_or(0, |start| count(&row.text(0)[..start]) + 1))
        }),
        ("starts_with", 2) => strict("starts_with", call.texts()?, Type::BOOLEAN, |row| {
            Ok(row.text(0).starts_with(row.text(1)))
        }),
        ("replace", 3) => writing("replace", call.texts()?, |row, out| {
            let (text, from, to) = (row.text(0), row.text(1), row.text(2));
            if to.len() > from.len() {
                bounded("replace", (split(text, from).count() - 1).saturating_mul(to.len() - from.len()))?;
            }
            out.extend(Itertools::intersperse(split(text, from), to));
            Ok(())
        }),
        ("translate", 3) => strict("translate", call.texts()?, text, |row| {
            let swap = |c| {
                row.text(1)
                    .chars()
                    .position(|from| from == c)
                    .map_or(Some(c), |place| row.text(2).chars().nth(place))
            };
            Ok(row.text(0).chars().filter_map(swap).collect::<String>())
        }),
        ("reverse", 1) => {
            strict("reverse", call.texts()?, text, |row| Ok(row.text(0).chars().rev().collect::<String>()))
        }
        ("repeat", 2) => strict("repeat", [call.text(0)?, call.integer(1)?], text, |row| {
            let times = usize::try_from(row.int(1)).unwrap_or(0);
            bounded("repeat", row.text(0).len().saturating_mul(times)).map(|()| row.text(0).repeat(times))
        }),
        ("lpad", 2 | 3) => pad("lpad", call)?,
        ("rpad", 2 | 3) => pad("rpad", call)?,
        ("split_part", 3) => {
            writing("split_part", [call.text(0)?, call.text(1)?, call.integer(2)?], |row, out| {
                let mut parts = split(row.text(0), row.text(1));
                let skipped =
                    usize::try_from(row.int(2).unsigned_abs().saturating_sub(1)).unwrap_or(usize::MAX);
                let part = match row.int(2) {
                    0 => refuse!("split_part() counts parts from 1, or back from -1"),
                    1.. => parts.nth(skipped),
                    _ => parts.collect_vec().into_iter().nth_back(skipped),
                };
                out.extend(part);
                Ok(())
            })
        }
        ("string_to_array" | "string_to_list", 2 | 3) => {
            lenient("string_to_array", call.texts()?, text.array(), |row| {
                let Some(text) = row.text_or_null(0) else { return Ok(None) };
                let parts = match row.text_or_null(1) {
                    _ if text.is_empty() => Vec::new(),
                    None => text.split_inclusive(|_| true).collect(),
                    Some(delimiter) => split(text, delimiter).collect(),
                };
                let null = if row.len() > 2 { row.text_or_null(2) } else { None };
                Ok(Some(
                    parts.into_iter().map(|part| (Some(part) != null).then(|| part.to_owned())).collect_vec(),
                ))
            })
        }
        ("concat", 1..) => lenient("concat", shown_args(0)?, text, |row| Ok(known_texts(row, 0).join(""))),
        ("concat_ws", 2..) => lenient("concat_ws", shown_args(0)?, text, |row| {
            Ok(row.text_or_null(0).map(|separator| known_texts(row, 1).join(separator)))
        }),
        ("format", 1..) => lenient("format", shown_args(0)?, text, |row| {
            row.text_or_null(0).map(|_| format(row)).transpose()
        }),
        ("quote_literal", 1) => strict("quote_literal", call.texts()?, text, |row| Ok(quoted(row.text(0)))),
        ("ascii", 1) => strict("ascii", call.texts()?, Type::INT, |row| {
            Ok(row.text(0).chars().next().map_or(0, |c| u32::from(c).into()))
        }),
        ("chr", 1) => strict("chr", [call.integer(0)?], text, |row| {
            match u32::try_from(row.int(0)).ok().and_then(char::from_u32) {
                Some(character @ '\u{1}'..) => Ok(character.to_string()),
                _ => refuse!("{} is not the number of a character", row.int(0)),
            }
        }),
        ("to_hex", 1) => {
            let is_wide = call.args[0].kind.data == Type::BIGINT.data;
            strict("to_hex", [call.integer(0)?], text, move |row| {
                Ok(if is_wide { format!("{:x}", row.int(0)) } else { format!("{:x}", row.int(0) as i32) })
            })
        }
        ("octet_length" | "bit_length" | "md5" | "sha224" | "sha256" | "sha384" | "sha512", 1) => {
            builtin::named(context, call.name, &shown_args(0)?)?
        }
        ("encode", 2) => {
            let encoded = builtin::named(context, "encode", call.args)?;
            // DataFusion's base64 has no padding, and no line breaks.
            strict("wrapped", [encoded, call.text(1)?], text, |row| match row.text(1) {
                "base64" => {
                    let padded = format!("{:=<1$}", row.text(0), row.text(0).len().next_multiple_of(4));
                    let lines = padded.as_bytes().chunks(76).map(String::from_utf8_lossy).join("\n");
                    let ends_a_line = row.text(0).len() % 76 == 0 && !padded.is_empty();
                    Ok(if ends_a_line { lines + "\n" } else { lines })
                }
                _ => Ok(row.text(0).to_owned()),
            })
        }
        _ => return Ok(None),
    }))
}

/// `a || b`.
pub(super) fn concatenate(call: &Call) -> Result<Typed> {
    Ok(writing("concatenate", call.texts()?, |row, out| {
        out.extend([row.text(0), row.text(1)]);
        Ok(())
    }))
}

/// A `CHAR(width)` as it is shown.
pub(super) fn padded(text: Typed, width: u16) -> Typed {
    strict("padded", [text, Typed::literal(i32::from(width))], Type::TEXT, move |row| {
        Ok(format!("{:1$}", row.text(0), width.into()))
    })
}

fn count(text: &str) -> i64 {
    text.chars().count() as i64
}

/// The characters from `first` up to `end`, counted from 0.
fn between(text: &str, first: i64, end: i64) -> &str {
    let byte = |place: i64| match usize::try_from(place).unwrap_or(0) {
        place if place >= text.len() => text.len(),
        place => text.char_indices().nth(place).map_or(text.len(), |(byte, _)| byte),
    };
    &text[byte(first.min(end))..byte(end)]
}

fn split<'a>(text: &'a str, delimiter: &str) -> impl Iterator<Item = &'a str> {
    match delimiter.as_bytes() {
        [] => Either::Left(std::iter::once(text)),
        // Preparing the search for a text takes longer than most searches for a character.
        &[only] => {
            let (ends, mut start) = (memchr::memchr_iter(only, text.as_bytes()).chain([text.len()]), 0);
            Either::Right(Either::Left(
                ends.map(move |end| &text[std::mem::replace(&mut start, end + 1)..end]),
            ))
        }
        _ => Either::Right(Either::Right(text.split(delimiter))),
    }
}

fn known_texts(row: Row<'_>, first: usize) -> impl Iterator<Item = &str> {
    (first..row.len()).filter_map(move |arg| row.text_or_null(arg))
}

fn recased(name: &'static str, call: &Call, upper: bool) -> Result<Typed> {
    Ok(writing(name, call.texts()?, move |row, out| {
        let (text, start) = (row.text(0), out.len());
        if text.is_ascii() {
            out.push_str(text);
            if upper { out[start..].make_ascii_uppercase() } else { out[start..].make_ascii_lowercase() }
        } else {
            out.extend(text.chars().map(|character| one_for_one(character, upper)));
        }
        Ok(())
    }))
}

/// Postgres changes the case of each character by itself, so `ß` stays.
fn one_for_one(character: char, upper: bool) -> char {
    let changed =
        if upper { character.to_uppercase().exactly_one().ok() } else { character.to_lowercase().next() };
    changed.unwrap_or(character)
}

fn trim(name: &'static str, call: &Call, start: bool, end: bool) -> Result<Typed> {
    Ok(writing(name, call.texts()?, move |row, out| {
        let unwanted =
            |character| if row.len() > 1 { row.text(1).contains(character) } else { character == ' ' };
        let text = if start { row.text(0).trim_start_matches(unwanted) } else { row.text(0) };
        out.push_str(if end { text.trim_end_matches(unwanted) } else { text });
        Ok(())
    }))
}

fn pad(name: &'static str, call: &Call) -> Result<Typed> {
    let filler = if call.args.len() > 2 { call.text(2)? } else { Typed::literal(" ") };
    Ok(writing(name, [call.text(0)?, call.integer(1)?, filler], move |row, out| {
        let missing = usize::try_from(row.int(1).saturating_sub(count(row.text(0)))).unwrap_or(0);
        bounded(name, missing)?;
        let (kept, filler) =
            (between(row.text(0), 0, row.int(1)).chars(), row.text(2).chars().cycle().take(missing));
        if name == "lpad" {
            out.extend(filler.chain(kept))
        } else {
            out.extend(kept.chain(filler))
        }
        Ok(())
    }))
}

fn quoted(text: &str) -> String {
    format!(
        "{}'{}'",
        if text.contains('\\') { "E" } else { "" },
        text.replace('\'', "''").replace('\\', "\\\\")
    )
}

/// `%s` and `%L`, each with an optional place and width, as in `%2$-10s`.
fn format(row: Row) -> Result<String> {
    let (mut out, mut rest, mut next) = (String::new(), row.text(0), 1);
    while let Some((plain, after)) = rest.split_once('%') {
        out += plain;
        let (options, after) = after
            .split_at(after.find(|c: char| !c.is_ascii_digit() && !"$-".contains(c)).unwrap_or(after.len()));
        rest = after.get(1..).unwrap_or_default();
        let (place, width) = options
            .split_once('$')
            .map_or((Some(next), options), |(place, width)| (place.parse().ok(), width));
        let place = place.filter(|place| (1..row.len()).contains(place));
        let value = match (after.chars().next(), place) {
            (Some('%'), _) if options.is_empty() => {
                out.push('%');
                continue;
            }
            (Some('s'), Some(place)) => row.text_or_null(place).unwrap_or_default().to_owned(),
            (Some('L'), Some(place)) => row.text_or_null(place).map_or("NULL".into(), quoted),
            (Some('s' | 'L'), None) => refuse!("format() has too few arguments for {}", shown(row.text(0))),
            _ => refuse!("format() knows %s, %L and %%, and {} has something else", shown(row.text(0))),
        };
        next = place.unwrap_or(next) + 1;
        let wanted = width.trim_start_matches('-');
        let spaces = if wanted.is_empty() { 0 } else { wanted.parse().unwrap_or(usize::MAX) }
            .saturating_sub(value.chars().count());
        bounded("format", spaces.saturating_add(out.len() + value.len()))?;
        let spaces = " ".repeat(spaces);
        out += &if width.starts_with('-') { value + &spaces } else { spaces + &value };
    }
    Ok(out + rest)
}
