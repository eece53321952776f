//! Finds the header of delimited text, and with it the delimiter, by looking for the stream's columns.

use std::collections::HashSet;

use csv::{ByteRecord, Reader, ReaderBuilder};

use super::Decoder;
use super::dialect::Dialect;
use super::output::Fault;
use super::rows::Extra;
use super::window::{BOM, Lines};
use dovetail_shared_logic::Result;

/// How far down the header may be, in lines that are not blank and in bytes.
pub const HEADER_LINES: usize = 20;
const HEADER_BYTES: usize = 1 << 20;
/// The words by which a client knows the refusal of text that has no header.
pub const NO_HEADER: &str = "no header names a column";

/// Where a field's values go.
pub enum Target {
    Column(usize),
    /// To `_extra`, after this key.
    Extra(String),
    Nowhere,
}

pub struct Header {
    pub delimiter: u8,
    pub dialect: Dialect,
    /// One for each field, up to the last that has a name.
    pub targets: Vec<Target>,
    /// Whether a space follows each delimiter, as in `a, b, c`. It then belongs to the delimiter in the rows too.
    pub is_spaced: bool,
    /// The header as it was written.
    pub text: Vec<u8>,
}

struct Candidate {
    start: usize,
    end: usize,
    delimiter: u8,
    names: Vec<String>,
    matches: usize,
    filled: usize,
    /// The fields after the first that begin with a space.
    spaced: usize,
}

pub fn reader(text: &[u8], delimiter: u8) -> Reader<&[u8]> {
    ReaderBuilder::new().has_headers(false).flexible(true).delimiter(delimiter).from_reader(text)
}

/// Narrows a record's bytes to its content. The reader counts line ends and blank lines in as well.
pub fn content(text: &[u8], start: usize, end: usize) -> (usize, usize) {
    let line_end = |byte: &&u8| matches!(byte, b'\r' | b'\n');
    let start = start + if text[start..end].starts_with(BOM) { BOM.len() } else { 0 };
    let start = start + text[start..end].iter().take_while(line_end).count();
    let start = start + if text[start..end].starts_with(BOM) { BOM.len() } else { 0 };
    (start, end - text[start..end].iter().rev().take_while(line_end).count())
}

impl Header {
    /// Returns the header and its end. `usual` is the delimiter to prefer when the header shows none.
    pub fn find(decoder: &Decoder, lines: &mut Lines, usual: u8) -> Result<(Self, usize)> {
        let text = &lines.text[..lines.text.len().min(HEADER_BYTES)];
        let Some(found) = search(decoder, text, usual) else {
            return Err(match std::str::from_utf8(text) {
                Err(error) if error.error_len().is_some() => {
                    Fault::not_utf8().at(lines.at(error.valid_up_to()))
                }
                _ => Fault::new(format!(
                    "{NO_HEADER}: start with a row that has at least one of {}, separated by \
                     commas, semicolons or tabs",
                    decoder.expected_fields()
                ))
                .at(1),
            });
        };
        let (start, end) = content(text, found.start, found.end);
        let line = lines.at(start);
        if std::str::from_utf8(&text[start..end]).is_err() {
            return Err(Fault::not_utf8().at(line));
        }
        if end == HEADER_BYTES {
            return Err(
                Fault::new("the header does not end within 1 MiB: look for an unclosed quote").at(line)
            );
        }
        let targets = targets(decoder, &found.names).map_err(|fault| fault.at(line))?;
        let (delimiter, text) = (found.delimiter, text[start..end].to_vec());
        let is_spaced = targets.len() > 1 && found.spaced + 1 >= targets.len();
        Ok((Self { delimiter, dialect: Dialect::of(delimiter), targets, is_spaced, text }, end))
    }
}

/// The length of `text` up to the end of its header's line.
pub fn length(decoder: &Decoder, text: &[u8], usual: u8) -> Option<usize> {
    let found = search(decoder, &text[..text.len().min(HEADER_BYTES)], usual)?;
    let (_, end) = content(text, found.start, found.end);
    Some(text.len().min(end + if text[end..].starts_with(b"\r\n") { 2 } else { 1 }))
}

fn search(decoder: &Decoder, text: &[u8], usual: u8) -> Option<Candidate> {
    let starts = memchr::memchr2_iter(b'\n', b'\r', text).map(|at| at + 1);
    let starts =
        [0].into_iter().chain(starts).filter(|&at| !matches!(text.get(at), None | Some(b'\n' | b'\r')));
    let declared = decoder.stream.options.delimiter.and_then(|delimiter| u8::try_from(delimiter).ok());
    let delimiters = declared.map_or(vec![b'\t', b';', b',', usual], |declared| vec![declared]);
    let (mut best, mut widest_title) = (None::<Candidate>, 0);
    for start in starts.take(HEADER_LINES) {
        // Among equals the last wins, so the usual delimiter comes last.
        let readings = delimiters.iter().filter_map(|&delimiter| candidate(decoder, text, start, delimiter));
        let this = readings.max_by_key(|this| (this.matches, this.names.len()))?;
        // A title may name a column, and so may an event. The header is what outdoes the lines above it.
        let wins = match &best {
            Some(best) => this.matches > best.matches && this.filled > best.filled,
            None => {
                this.matches > 1 || (this.matches == 1 && (widest_title <= 1 || this.filled > widest_title))
            }
        };
        widest_title = widest_title.max(this.filled);
        if wins {
            let beyond_doubt = this.matches == decoder.sent.len();
            best = Some(this);
            if beyond_doubt {
                break;
            }
        }
    }
    best
}

fn candidate(decoder: &Decoder, text: &[u8], start: usize, delimiter: u8) -> Option<Candidate> {
    let (mut reader, mut record) = (reader(&text[start..], delimiter), ByteRecord::new());
    reader.read_byte_record(&mut record).ok()?;
    let names: Vec<String> = record.iter().map(name).collect();
    Some(Candidate {
        start,
        end: start + reader.position().byte() as usize,
        delimiter,
        matches: names.iter().filter_map(|name| decoder.column_of(name)).collect::<HashSet<_>>().len(),
        filled: names.iter().filter(|name| !name.is_empty()).count(),
        spaced: record.iter().skip(1).filter(|field| field.starts_with(b" ")).count(),
        names,
    })
}

/// The reader does not see a quote that follows a space.
fn name(field: &[u8]) -> String {
    let field = String::from_utf8_lossy(field);
    let quoted = field.strip_prefix(" \"").and_then(|rest| rest.strip_suffix('"'));
    quoted.unwrap_or(&field).trim().into()
}

fn targets(decoder: &Decoder, names: &[String]) -> Result<Vec<Target>, Fault> {
    let named = names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
    let mut seen = HashSet::new();
    let target = |(position, name): (usize, &String)| {
        let (name, target) = match decoder.column_of(name) {
            Some(index) => (decoder.stream.columns[index].name.clone(), Target::Column(index)),
            None if !decoder.keeps_undeclared() => return Ok(Target::Nowhere),
            None => {
                let name = if name.is_empty() { format!("column_{}", position + 1) } else { name.clone() };
                let key = Extra::key(&name);
                (name, Target::Extra(key))
            }
        };
        if seen.insert(name.clone()) { Ok(target) } else { Err(Fault::twice(&name)) }
    };
    names[..named].iter().enumerate().map(target).collect()
}
