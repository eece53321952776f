//! `to_char` of a number, with the templates made of `FM`, `9`, `0`, `,`, `.`, `G` and `D`.

use super::{Decimal, Rounding};
use crate::Result;
use crate::meaning::kernel::{Prepared, strict};
use crate::meaning::types::{Class, Type, Typed};
use crate::meaning::{refuse, shown};

#[derive(Clone)]
struct Template {
    /// `FM`: no padding, and no zeros at the end where the template has nines.
    is_tight: bool,
    whole: String,
    fraction: Option<String>,
}

pub(in crate::meaning) fn to_char(value: Typed, template: Typed) -> Result<Typed> {
    if value.class() == Class::Float {
        refuse!("to_char() takes no float: cast it to DECIMAL");
    }
    let prepared = Prepared::new(&template, Template::read)?;
    Ok(strict("to_char", [value, template], Type::TEXT, move |row| {
        prepared.get(row, 1)?.write(row.decimal(0))
    }))
}

impl Template {
    fn read(text: &str) -> Result<Self> {
        let plain = text.to_uppercase().replace('G', ",").replace('D', ".");
        let digits = plain.strip_prefix("FM").unwrap_or(&plain);
        let (whole, fraction) =
            digits.split_once('.').map_or((digits, None), |(whole, rest)| (whole, Some(rest)));
        let is_known = whole.starts_with(['9', '0'])
            && whole.ends_with(['9', '0'])
            && whole.chars().all(|c| "90,".contains(c))
            && fraction.is_none_or(|places| !places.is_empty() && places.chars().all(|c| "90".contains(c)));
        if !is_known {
            refuse!("the number template {} is not supported: write one like 'FM999,990.00'", shown(text));
        }
        Ok(Self {
            is_tight: digits.len() < plain.len(),
            whole: whole.into(),
            fraction: fraction.map(Into::into),
        })
    }

    fn write(&self, value: Decimal) -> Result<String> {
        let places = self.fraction.as_ref().map_or(0, String::len);
        let value = value.round(places as i32, Rounding::HalfAwayFromZero)?;
        let text = value.absolute().to_string();
        let (whole, fraction) = text.split_once('.').unwrap_or((&text, ""));
        let whole = if whole == "0" && self.fraction.is_some() { "" } else { whole };
        let room = self.whole.matches(['9', '0']).count();
        let overflows = whole.len() > room;

        let mut digits = format!("{whole:>room$}").into_bytes().into_iter();
        let mut out = String::new();
        for slot in self.whole.chars() {
            match if slot == ',' { None } else { digits.next() } {
                None if out.is_empty() => {}
                None => out.push(','),
                Some(_) if overflows => out.push('#'),
                Some(b' ') if slot == '0' || !out.is_empty() => out.push('0'),
                Some(b' ') => {}
                Some(digit) => out.push(digit.into()),
            }
        }
        let mut fraction = if overflows { "#".repeat(places) } else { format!("{fraction:0<places$}") };
        if self.is_tight {
            let kept = self.fraction.as_ref().and_then(|slots| slots.rfind('0')).map_or(0, |last| last + 1);
            fraction.truncate(fraction.trim_end_matches('0').len().max(kept));
            if out.is_empty() && fraction.is_empty() {
                out.push('0');
            }
        }
        let signed = format!("{}{out}", if value.sign() < 0 { "-" } else { "" });
        let width = if self.is_tight { 0 } else { self.whole.len() + 1 };
        Ok(format!("{signed:>width$}{}{fraction}", if self.fraction.is_some() { "." } else { "" }))
    }
}
