//! Finds the events in JSON text: objects one after another, on one line or many, and arrays of them.
//!
//! After broken syntax, reading resumes at the next line that can start an event, so a line that was
//! cut off never takes the next one with it. Inside an array no such place can be trusted, and broken
//! syntax refuses the whole input.

use jiter::{Jiter, JiterError, JiterErrorType, JsonErrorType};
use memchr::{memchr, memrchr};

use super::object::Objects;
use super::output::{Fault, Output};
use super::rows::Rows;
use super::window::{BOM, Lines, Parser};
use dovetail_shared_logic::Result;

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Outside,
    ArrayStart,
    AfterComma,
    AfterElement,
}

pub struct Json<'a> {
    rows: Rows<'a>,
    objects: Objects,
    place: Place,
}

impl<'a> Json<'a> {
    pub fn new(output: Output<'a>) -> Self {
        Self { rows: Rows::new(output), objects: Objects::default(), place: Place::Outside }
    }

    /// Decodes the event at `start`, and returns its end.
    #[inline]
    fn event(&mut self, lines: &mut Lines, start: usize) -> Result<usize> {
        let text = &lines.text[start..];
        let read = match text.first() {
            Some(b'{') => self.objects.event(text, &mut self.rows),
            _ => Err(Fault::new("an event must be a JSON object, such as {\"name\": \"value\"}")),
        };
        let (length, fault) = match read {
            Ok(length) if self.may_follow(&text[length..]) => {
                (length, lines.limits.too_deep(&text[..length]).map(Fault::new))
            }
            other => {
                let (length, fault) = self.diagnose(lines, start, other.err())?;
                (length, Some(fault))
            }
        };
        let end = start + length;
        lines.check_size(start, end)?;
        match fault {
            None => self.rows.accept(lines, start, end)?,
            Some(fault) => self.rows.reject(lines, start, end, fault)?,
        }
        Ok(end)
    }

    fn is_tombstone(&self, text: &[u8]) -> bool {
        self.rows.decoder.stream.options.takes_changes() && text.starts_with(b"null")
    }

    /// Other text on an event's line suggests that the object is only a piece of something else.
    #[inline]
    fn may_follow(&self, rest: &[u8]) -> bool {
        let next = rest.iter().find(|byte| !matches!(byte, b' ' | b'\t'));
        self.place != Place::Outside || matches!(next, None | Some(b'\n' | b'\r' | b'{'))
    }

    /// The length of a bad event and its fault. Broken syntax outranks a bad value, which may be no
    /// more than the next line read as part of this one.
    #[cold]
    fn diagnose(&self, lines: &mut Lines, start: usize, fault: Option<Fault>) -> Result<(usize, Fault)> {
        let text = &lines.text[start..];
        let mut jiter = Jiter::new(text);
        let (length, fault) = match (jiter.next_skip(), fault) {
            (Ok(()), Some(fault)) if self.may_follow(&text[jiter.current_index()..]) => {
                (jiter.current_index(), fault)
            }
            (Err(error), _) if self.place != Place::Outside => {
                lines.check_size(start, start + error.index)?;
                return Err(broken_array(&syntax(&error)).at(lines.at(start)));
            }
            (skipped, _) => {
                let problem = match skipped {
                    Ok(()) => "other text follows the value on its line".into(),
                    Err(error) => {
                        lines.check_size(start, start + error.index)?;
                        syntax(&error)
                    }
                };
                let message = format!(
                    "the JSON is not valid ({problem}): send whole objects, one to a line or in an array, \
                     or set Content-Type if this is another format"
                );
                (broken_length(lines.text, start), Fault::new(message))
            }
        };
        Ok((length, if std::str::from_utf8(&text[..length]).is_ok() { fault } else { Fault::not_utf8() }))
    }
}

impl Parser for Json<'_> {
    fn parse(&mut self, lines: &mut Lines, stop: usize) -> Result<usize> {
        let (text, mut at) = (lines.text, 0);
        while at < stop {
            (self.place, at) = match (self.place, text[at]) {
                (place, b' ' | b'\t' | b'\r' | b'\n') => (place, at + 1),
                // Joined files bring their marks along.
                (Place::Outside, 0xEF) if text[at..].starts_with(BOM) => (Place::Outside, at + BOM.len()),
                // Debezium follows each deletion with a tombstone.
                (place, b'n') if place != Place::AfterElement && self.is_tombstone(&text[at..]) => {
                    (if place == Place::Outside { place } else { Place::AfterElement }, at + "null".len())
                }
                (Place::Outside, b'[') if opens_array(&text[at..]) => (Place::ArrayStart, at + 1),
                (Place::Outside, _) => (Place::Outside, self.event(lines, at)?),
                (Place::ArrayStart | Place::AfterElement, b']') => (Place::Outside, at + 1),
                (Place::ArrayStart | Place::AfterComma, _) => (Place::AfterElement, self.event(lines, at)?),
                (Place::AfterElement, b',') => (Place::AfterComma, at + 1),
                (Place::AfterElement, _) => return Err(broken_array("expected `,` or `]`").at(lines.at(at))),
            };
        }
        Ok(at)
    }

    fn finish(mut self, line: impl FnOnce() -> u64) -> Result<()> {
        match self.place {
            Place::Outside => self.rows.flush(),
            _ => Err(broken_array("it ends without `]`").at(line())),
        }
    }
}

/// Tells an array from a stray line such as `[INFO] started`.
fn opens_array(text: &[u8]) -> bool {
    let mut jiter = Jiter::new(&text[1..]);
    matches!(text[1..].trim_ascii_start().first(), None | Some(b'{' | b']'))
        || (jiter.next_skip().is_ok() && jiter.array_step().is_ok())
}

fn broken_array(problem: &str) -> Fault {
    Fault::new(format!(
        "the JSON array is not valid ({problem}): mend it, or send one event to a line so that bad ones can \
         be skipped"
    ))
}

pub fn syntax(error: &JiterError) -> String {
    use JsonErrorType::*;
    match &error.error_type {
        JiterErrorType::JsonError(RecursionLimitExceeded) => "it is nested more than 200 levels deep".into(),
        JiterErrorType::JsonError(
            EofWhileParsingList | EofWhileParsingObject | EofWhileParsingString | EofWhileParsingValue,
        ) => "it is cut off".into(),
        JiterErrorType::JsonError(ControlCharacterWhileParsingString) => {
            "a string is cut off, or holds a raw line break or tab".into()
        }
        JiterErrorType::JsonError(ExpectedSomeValue) => {
            "a value is missing, or is one that JSON lacks, such as NaN, a comment or text in single quotes"
                .into()
        }
        other => other.to_string(),
    }
}

/// The length of an event with broken syntax: the rest of its line, unless the next line carries on
/// with a field. Then it is pretty-printed, and lasts until an object that is indented no deeper.
fn broken_length(text: &[u8], start: usize) -> usize {
    let line_end = |from: usize| memchr(b'\n', &text[from..]).map_or(text.len(), |length| from + length);
    let mut end = line_end(start);
    if text[start] == b'{' && text[end..].trim_ascii_start().starts_with(b"\"") {
        let indent = start - memrchr(b'\n', &text[..start]).map_or(0, |at| at + 1);
        while end < text.len() {
            let line = &text[end + 1..line_end(end + 1)];
            let content = line.trim_ascii_start();
            if content.starts_with(b"{") && line.len() - content.len() <= indent {
                break;
            }
            end += 1 + line.len();
        }
    }
    text[start..end].trim_ascii_end().len().max(1)
}
