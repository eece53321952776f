//! `LIKE`, `SIMILAR TO` and regular expressions.
//!
//! Postgres's patterns are rewritten for the `regex-automata` crate. What it cannot do, such as a back reference, is
//! refused. Of several matches at one place, Postgres takes the longest and not the first alternative.

use std::ops::Range;

use datafusion::logical_expr::{Expr, Like};
use regex_automata::meta::Regex;
use regex_automata::util::syntax;
use regex_automata::{Anchored, Input, MatchKind};

use crate::meaning::calls::Call;
use crate::meaning::kernel::{Prepared, Row, fold, strict, writing};
use crate::meaning::types::{Type, Typed};
use crate::meaning::{refuse, shown};
use crate::{Error, Result};

#[derive(Clone)]
struct Pattern {
    first: Regex,
    /// For a pattern with alternatives: one that finds the longest match, and one that must reach the text's end.
    longest: Option<(Regex, Regex)>,
    is_global: bool,
}

type Groups = Vec<Option<Range<usize>>>;

impl Pattern {
    fn new(pattern: &str, flags: &str) -> Result<Self> {
        let mut options = syntax::Config::new().dot_matches_new_line(true);
        let (rest, inline) = match pattern.strip_prefix("(?").and_then(|rest| rest.split_once(')')) {
            Some((letters, rest)) if letters.chars().all(|c| c.is_ascii_alphabetic()) => (rest, letters),
            _ => (pattern, ""),
        };
        for flag in flags.chars().chain(inline.chars()) {
            options = match flag {
                'g' | 't' => options,
                'i' | 'c' => options.case_insensitive(flag == 'i'),
                'n' | 'm' => options.multi_line(true).dot_matches_new_line(false),
                's' => options.multi_line(false).dot_matches_new_line(true),
                'x' => options.ignore_whitespace(true),
                _ => refuse!("the flag {flag:?} of a regular expression is not supported: use g, i, n or x"),
            };
        }
        let invalid =
            |reason: &str| Error::invalid(format!("the regular expression {} {reason}", shown(pattern)));
        let translated =
            translate(rest, options.get_multi_line()).ok_or_else(|| invalid("is not supported"))?;
        let build = |text: &str, kind| {
            let built =
                Regex::builder().syntax(options).configure(Regex::config().match_kind(kind)).build(text);
            built.map_err(|error| match error.syntax_error().map(ToString::to_string) {
                Some(reason) => invalid(&format!(
                    "cannot be used: {}",
                    reason.rsplit("error: ").next().unwrap_or_default()
                )),
                None => invalid("is too large"),
            })
        };
        let is_lazy = ["*?", "+?", "??", "}?"].iter().any(|lazy| translated.contains(lazy));
        let longest = match translated.contains('|') && !is_lazy {
            true => Some((
                build(&translated, MatchKind::All)?,
                build(&format!("(?:{translated})\\z"), MatchKind::LeftmostFirst)?,
            )),
            false => None,
        };
        Ok(Self {
            first: build(&translated, MatchKind::LeftmostFirst)?,
            longest,
            is_global: flags.contains('g'),
        })
    }

    /// The first match from `start` on: the whole of it, and then each group.
    fn find(&self, text: &str, start: usize) -> Option<Groups> {
        let groups = |regex: &Regex, input: Input| {
            if regex.captures_len() == 1 {
                return regex.search(&input).map(|whole| vec![Some(whole.range())]);
            }
            let mut found = regex.create_captures();
            regex.search_captures(&input, &mut found);
            found
                .is_match()
                .then(|| found.iter().map(|span| span.map(|span| span.range())).collect::<Groups>())
        };
        let first = groups(&self.first, Input::new(text).range(start..))?;
        let whole = first[0].clone()?;
        let longer = self.longest.as_ref().and_then(|(longest, to_the_end)| {
            let anchored = |text| Input::new(text).range(whole.start..).anchored(Anchored::Yes);
            let end = longest.search_half(&anchored(text)).filter(|end| end.offset() > whole.end)?.offset();
            groups(to_the_end, anchored(&text[..end]))
        });
        longer.or(Some(first))
    }

    fn all<'a>(&'a self, text: &'a str) -> impl Iterator<Item = (Range<usize>, Groups)> + 'a {
        let mut start = 0;
        std::iter::from_fn(move || {
            let groups = self.find(text, Some(start).filter(|start| *start <= text.len())?)?;
            let whole = groups[0].clone()?;
            let step = text[whole.end..].chars().next().map_or(1, char::len_utf8);
            start = whole.end + if whole.is_empty() { step } else { 0 };
            Some((whole, groups))
        })
    }
}

/// From Postgres's syntax to the crate's.
fn translate(pattern: &str, is_by_line: bool) -> Option<String> {
    let (mut out, mut rest) = (String::new(), pattern.chars());
    let escape = |letter: char, in_brackets: bool| -> Option<String> {
        Some(match letter {
            'd' => "[0-9]".into(),
            'D' => "[^0-9]".into(),
            'w' => r"[\p{Alphabetic}\p{Nd}_]".into(),
            'W' => r"[^\p{Alphabetic}\p{Nd}_]".into(),
            'b' => r"\x08".into(),
            'B' => r"\\".into(),
            'e' => r"\x1b".into(),
            'y' | 'Y' | 'm' | 'M' | 'A' | 'Z' if in_brackets => return None,
            'y' => r"\b".into(),
            'Y' => r"\B".into(),
            'm' => r"\b{start}".into(),
            'M' => r"\b{end}".into(),
            'Z' => r"\z".into(),
            'A' | 's' | 'S' | 'a' | 'f' | 'n' | 'r' | 't' | 'v' | 'u' | 'U' | 'x' | 'p' | 'P' => {
                format!("\\{letter}")
            }
            _ if letter.is_ascii_alphanumeric() => return None,
            _ => format!("\\x{{{:x}}}", u32::from(letter)),
        })
    };
    while let Some(character) = rest.next() {
        match character {
            '\\' => out += &escape(rest.next()?, false)?,
            '{' if !rest.as_str().starts_with(|c: char| c.is_ascii_digit()) && !out.ends_with(['p', 'P']) => {
                out += r"\{"
            }
            '[' => {
                out.push('[');
                if let Some(after) = rest.as_str().strip_prefix('^') {
                    out += if is_by_line { r"^\n" } else { "^" };
                    rest = after.chars();
                }
                let opened = out.len();
                loop {
                    match rest.next()? {
                        ']' if out.len() > opened => break,
                        '\\' => out += &escape(rest.next()?, true)?,
                        '[' if let Some((class, after)) =
                            rest.as_str().strip_prefix(':').and_then(|rest| rest.split_once(":]")) =>
                        {
                            out += &match class {
                                "alpha" => r"\p{Alphabetic}".into(),
                                "alnum" => r"\p{Alphabetic}\p{Nd}".into(),
                                "upper" => r"\p{Uppercase}".into(),
                                "lower" => r"\p{Lowercase}".into(),
                                "space" => r"\s".into(),
                                "digit" | "xdigit" | "punct" | "blank" | "cntrl" | "ascii" => {
                                    format!("[:{class}:]")
                                }
                                _ => return None,
                            };
                            rest = after.chars();
                        }
                        '[' if rest.as_str().starts_with(['.', '=']) => return None,
                        special @ ('[' | ']' | '&' | '~' | '|' | '^' | ' ' | '#') => {
                            out += &escape(special, true)?
                        }
                        other => out.push(other),
                    }
                }
                out.push(']');
            }
            other => out.push(other),
        }
    }
    Some(out)
}

/// A `SIMILAR TO` pattern as a regular expression.
fn from_similar(pattern: &str, escape: Option<char>) -> String {
    let (mut out, mut rest, mut in_brackets) = (String::from("^(?:"), pattern.chars(), false);
    while let Some(character) = rest.next() {
        match character {
            _ if Some(character) == escape => {
                out.extend(rest.next().into_iter().flat_map(|next| ['\\', next]))
            }
            '\\' => out += r"\\",
            '[' | ']' => {
                in_brackets = character == '[';
                out.push(character);
            }
            _ if in_brackets => out.push(character),
            '%' => out += ".*",
            '_' => out.push('.'),
            '.' | '^' | '$' => out.extend(['\\', character]),
            other => out.push(other),
        }
    }
    out + ")$"
}

/// The arguments with the flags at `flags`, and the pattern at 1 ready to use.
fn prepare(call: &Call, flags: usize) -> Result<(Vec<Typed>, Prepared<Pattern>)> {
    let args = call.texts()?;
    let letters = match args.get(flags) {
        Some(given) if given.constant().is_none() => {
            refuse!("the flags of {}() must be a constant", call.name)
        }
        given => given.and_then(Typed::constant_text).unwrap_or_default().to_owned(),
    };
    if letters.contains('g') && !matches!(call.name, "regexp_replace" | "regexp_matches") {
        refuse!("{}() does not take the flag g", call.name);
    }
    let pattern = Prepared::new(&args[1], move |pattern| Pattern::new(pattern, &letters))?;
    Ok((args, pattern))
}

/// The groups of a match, or the whole of it if the pattern has none.
fn captured(text: &str, groups: Groups) -> Vec<Option<String>> {
    let skipped = usize::from(groups.len() > 1);
    groups.into_iter().skip(skipped).map(|group| group.map(|range| text[range].into())).collect()
}

pub(super) fn call(call: &Call) -> Result<Option<Typed>> {
    let texts = Type::TEXT.array();
    let are_texts = call.args.iter().skip(1).all(|arg| arg.class().is_textual());
    Ok(Some(match (call.name, call.args.len()) {
        ("regexp_like", 2 | 3) => {
            let (args, pattern) = prepare(call, 2)?;
            strict("matches", args, Type::BOOLEAN, move |row| {
                Ok(pattern.get(row, 1)?.first.is_match(row.text(0)))
            })
        }
        ("regexp_match", 2 | 3) => {
            let (args, pattern) = prepare(call, 2)?;
            strict("regexp_match", args, texts, move |row| {
                Ok(pattern.get(row, 1)?.find(row.text(0), 0).map(|groups| captured(row.text(0), groups)))
            })
        }
        ("substring", 2) if are_texts => {
            let (args, pattern) = prepare(call, 2)?;
            strict("first_group", args, Type::TEXT, move |row| {
                Ok(pattern
                    .get(row, 1)?
                    .find(row.text(0), 0)
                    .and_then(|groups| captured(row.text(0), groups).swap_remove(0)))
            })
        }
        ("regexp_substr", 2) => {
            let (args, pattern) = prepare(call, 2)?;
            strict("regexp_substr", args, Type::TEXT, move |row| {
                Ok(pattern
                    .get(row, 1)?
                    .all(row.text(0))
                    .next()
                    .map(|(whole, _)| row.text(0)[whole].to_owned()))
            })
        }
        ("regexp_count", 2) => {
            let (args, pattern) = prepare(call, 2)?;
            strict("regexp_count", args, Type::INT, move |row| {
                Ok(pattern.get(row, 1)?.all(row.text(0)).count() as i64)
            })
        }
        ("regexp_instr", 2) => {
            let (args, pattern) = prepare(call, 2)?;
            strict("regexp_instr", args, Type::INT, move |row| {
                let start = pattern.get(row, 1)?.all(row.text(0)).next().map(|(whole, _)| whole.start);
                Ok(start.map_or(0, |start| row.text(0)[..start].chars().count() as i64 + 1))
            })
        }
        ("regexp_replace", 3 | 4) if call.args.get(3).is_none_or(|flags| flags.class().is_textual()) => {
            let (args, pattern) = prepare(call, 3)?;
            writing("regexp_replace", args, move |row, out| replace(&*pattern.get(row, 1)?, row, out))
        }
        ("regexp_split_to_array", 2 | 3) => {
            let (args, pattern) = prepare(call, 2)?;
            strict("regexp_split_to_array", args, texts, move |row| {
                let (text, mut parts, mut done) = (row.text(0), Vec::new(), 0);
                for (whole, _) in pattern.get(row, 1)?.all(text) {
                    if whole.start < text.len() && whole.end > done {
                        parts.push(text[done..whole.start].to_owned());
                        done = whole.end;
                    }
                }
                parts.push(text[done..].to_owned());
                Ok(parts)
            })
        }
        _ => return Ok(None),
    }))
}

/// The rows of `regexp_matches`.
pub(in crate::meaning) fn all_matches(call: &Call) -> Result<Typed> {
    let (args, pattern) = prepare(call, 2)?;
    Ok(strict("regexp_matches", args, Type::TEXT.array().array(), move |row| {
        let pattern = pattern.get(row, 1)?;
        let found = pattern.all(row.text(0)).take(if pattern.is_global { usize::MAX } else { 1 });
        Ok(found.map(|(_, groups)| captured(row.text(0), groups)).collect::<Vec<_>>())
    }))
}

fn replace(pattern: &Pattern, row: Row, out: &mut String) -> Result<()> {
    let (text, start, mut done) = (row.text(0), out.len(), 0);
    for (whole, groups) in pattern.all(text).take(if pattern.is_global { usize::MAX } else { 1 }) {
        out.push_str(&text[done..whole.start]);
        done = whole.end;
        let mut replacement = row.text(2).chars().peekable();
        while let Some(character) = replacement.next() {
            match replacement.next_if(|next| character == '\\' && matches!(next, '1'..='9' | '&' | '\\')) {
                None | Some('\\') => out.push(character),
                Some(group) => {
                    let range = groups.get(group.to_digit(10).unwrap_or(0) as usize).cloned().flatten();
                    out.push_str(&text[range.unwrap_or_default()]);
                }
            }
            super::bounded("regexp_replace", out.len() - start)?;
        }
    }
    out.push_str(&text[done..]);
    Ok(())
}

fn escape_character(escape: Option<&str>) -> Result<Option<char>> {
    let mut characters = escape.unwrap_or("\\").chars();
    match (characters.next(), characters.next()) {
        (only, None) => Ok(only),
        _ => refuse!("ESCAPE takes one character"),
    }
}

pub(in crate::meaning) fn similar_to(call: &Call, escape: Option<&str>) -> Result<Typed> {
    let written = Typed::literal(escape.unwrap_or("\\"));
    let escape = escape_character(escape)?;
    let pattern = strict("similar_to_escape", [call.text(1)?, written], Type::TEXT, move |row| {
        Ok(from_similar(row.text(0), escape))
    });
    super::super::calls::scalar(call.context, "regexp_like", &[call.text(0)?, pattern])
}

/// Arrow's `LIKE` knows no escape but the backslash, so the pattern is rewritten to use that.
pub(in crate::meaning) fn like(call: &Call, escape: Option<&str>, ignores_case: bool) -> Result<Typed> {
    let written = Typed::literal(escape.unwrap_or("\\"));
    let escape = escape_character(escape)?;
    let pattern = strict("like_escape", [call.text(1)?, written], Type::TEXT, move |row| {
        let (mut out, mut rest) = (String::new(), row.text(0).chars());
        while let Some(character) = rest.next() {
            let is_escape = Some(character) == escape;
            let Some(meant) = (if is_escape { rest.next() } else { Some(character) }) else {
                refuse!("a LIKE pattern must not end with its escape character");
            };
            out.extend((meant == '\\' || (is_escape && "%_".contains(meant))).then_some('\\'));
            out.push(meant);
        }
        Ok(out)
    });
    let like = Like::new(false, call.text(0)?.expr.into(), pattern.expr.into(), None, ignores_case);
    Ok(Typed::new(fold(Expr::Like(like)), Type::BOOLEAN))
}
