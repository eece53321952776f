//! What a field of delimited text means in a column, whether that is declared now or added later.
//!
//! An undeclared field goes to `_extra` as a string. Where a column would read it otherwise than the same string in
//! JSON, spaces before the value record its dialect, and leave the object's meaning as JSON unchanged:
//!
//! ```text
//! {"amount":"1.234"}      read as JSON is
//! {"amount": "1,234.5"}   from between commas or tabs
//! {"amount":  "1.234"}    from between semicolons
//! ```

use super::number;
use dovetail_shared_logic::catalog::ColumnType;

/// Decides the decimal mark, unless the stream declares one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    Semicolons,
    CommasOrTabs,
}

impl Dialect {
    pub fn of(delimiter: u8) -> Self {
        if delimiter == b';' { Self::Semicolons } else { Self::CommasOrTabs }
    }

    /// The text that a column of type `kind` gets from `field`, which is `None` for NULL, or why it gets none.
    /// `mark` is the stream's `decimal_mark`.
    #[inline]
    pub fn read<'a>(
        self,
        field: &'a [u8],
        kind: ColumnType,
        mark: Option<char>,
        scratch: &'a mut String,
    ) -> Result<Option<&'a [u8]>, &'static str> {
        let trimmed = field.trim_ascii();
        Ok(match kind {
            ColumnType::Text => Some(field),
            _ if is_null_word(trimmed) => None,
            ColumnType::Int | ColumnType::BigInt | ColumnType::Double | ColumnType::Decimal { .. } => {
                let text = std::str::from_utf8(trimmed).map_err(|_| "is not UTF-8")?;
                let reason = if mark.is_some() { OTHER_MARK } else { AMBIGUOUS };
                Some(self.number(text, mark, scratch).ok_or(reason)?.as_bytes())
            }
            _ => Some(field),
        })
    }

    /// What stands before the value of an undeclared field in `_extra`.
    pub fn tag(self, field: &str, mark: Option<char>, scratch: &mut String) -> &'static str {
        let text = field.trim_ascii();
        match self {
            _ if !text.starts_with(['{', '[']) && self.number(text, mark, scratch) == Some(text) => "",
            Self::CommasOrTabs => " ",
            Self::Semicolons => "  ",
        }
    }

    /// The dialect of a value in `_extra`, given the text after its colon.
    pub fn tagged(value: &[u8]) -> Option<Self> {
        match value {
            [b' ', b'"', ..] => Some(Self::CommasOrTabs),
            [b' ', b' ', b'"', ..] => Some(Self::Semicolons),
            _ => None,
        }
    }

    #[inline]
    fn number<'a>(self, text: &'a str, mark: Option<char>, scratch: &'a mut String) -> Option<&'a str> {
        number::plain(
            text,
            mark.map_or(self == Self::Semicolons, |mark| mark == ','),
            mark.is_some(),
            scratch,
        )
    }
}

const AMBIGUOUS: &str = "may have a thousands separator or a decimal mark: set the stream's decimal_mark to '.' \
                         or ',', or leave out thousands separators, and write a decimal comma between semicolons \
                         and a decimal point otherwise";
const OTHER_MARK: &str = "does not fit the stream's decimal_mark: write the number with that mark, and with the \
                          other only between groups of three digits";

fn is_null_word(field: &[u8]) -> bool {
    ["", "NA", "N/A", "NULL"].iter().any(|word| field.eq_ignore_ascii_case(word.as_bytes()))
}
