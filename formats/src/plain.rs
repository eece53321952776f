//! JSON values in their plainest forms. Most values have one, and are so short that calling the tokenizer costs
//! more than reading them.
//!
//! Each function takes the text from a value's start, or from one space before it, and returns the value and
//! its end. `None` leaves it to the tokenizer.

use dovetail_shared_logic::words::leading;
use wide::{CmpEq, CmpLt, i8x16};

use super::number::POWERS;

/// The content of a string of printable ASCII without escapes.
#[inline(always)]
pub fn string(text: &[u8]) -> Option<(&[u8], usize)> {
    let ([b' ', b'"', content @ ..] | [b'"', content @ ..]) = text else { return None };
    let mut start = 0;
    // The zeros past the end of the text stop it too.
    loop {
        let bytes = i8x16::new(leading::<16>(&content[start..]).map(u8::cast_signed));
        let equal = |byte: u8| bytes.cmp_eq(i8x16::splat(byte.cast_signed()));
        // With a sign, the bytes beyond ASCII are less than a space as well.
        let special = (bytes.cmp_lt(i8x16::splat(0x20)) | equal(b'"') | equal(b'\\')).move_mask();
        if special != 0 {
            let end = start + special.trailing_zeros() as usize;
            return (*content.get(end)? == b'"')
                .then(|| (&content[..end], text.len() - content.len() + end + 1));
        }
        start += 16;
    }
}

/// A string such as `"2026-03-01T14:30:07.25Z"`: its first 16 bytes, which are not checked, and the microseconds that
/// it adds to the minute which those name.
#[inline(always)]
pub fn time(text: &[u8]) -> Option<((&[u8; 16], i64), usize)> {
    let ([b' ', b'"', content @ ..] | [b'"', content @ ..]) = text else { return None };
    let (minute, &[b':', tens @ b'0'..=b'5', ones @ b'0'..=b'9', ref rest @ ..]) =
        content.split_first_chunk()?
    else {
        return None;
    };
    let (fraction, rest) = match rest {
        [b'.', rest @ ..] => match short_digits(rest) {
            (value, places @ 1..=6) => (value * ten_to(6 - places), &rest[places..]),
            _ => return None,
        },
        _ => (0, rest),
    };
    let ([b'"', rest @ ..] | [b'Z', b'"', rest @ ..]) = rest else { return None };
    let seconds = i64::from((tens - b'0') * 10 + (ones - b'0'));
    Some(((minute, seconds * 1_000_000 + fraction), text.len() - rest.len()))
}

/// An integer of up to 18 digits.
#[inline(always)]
pub fn integer(text: &[u8]) -> Option<(i64, usize)> {
    let (negative, value, end) = whole_part(text)?;
    let is_whole = !matches!(text.get(end)?, b'.' | b'e' | b'E');
    is_whole.then_some((if negative { -value } else { value }, end))
}

/// A number of up to 15 digits with no exponent. Its digits and its power of ten are both exact as doubles, so
/// their quotient is the nearest one.
#[inline(always)]
pub fn double(text: &[u8]) -> Option<(f64, usize)> {
    let (negative, whole, point) = whole_part(text)?;
    let (digits, end, places) = match text.get(point)? {
        b'.' => digits(text, point + 1, whole).map(|(digits, end)| (digits, end, end - point - 1))?,
        _ => (whole, point, 0),
    };
    let value = digits as f64 / (places <= 18).then(|| ten_to(places))? as f64;
    let is_plain = digits < 10_i64.pow(15) && !matches!(text.get(end)?, b'e' | b'E');
    is_plain.then_some((if negative { -value } else { value }, end))
}

/// Whether a number is negative, its digits before any point, and their end.
#[inline(always)]
fn whole_part(text: &[u8]) -> Option<(bool, i64, usize)> {
    let sign = usize::from(*text.first()? == b' ');
    let negative = *text.get(sign)? == b'-';
    let start = sign + usize::from(negative);
    let (value, end) = digits(text, start, 0)?;
    // JSON has no leading zeros.
    (text[start] != b'0' || end == start + 1).then_some((negative, value, end))
}

/// `value` with the digits from `start` appended, and their end. There must be one, and at most 18 in all.
#[inline(always)]
fn digits(text: &[u8], start: usize, mut value: i64) -> Option<(i64, usize)> {
    let mut end = start;
    loop {
        let (more, count) = short_digits(text.get(end..)?);
        if value >= ten_to(18 - count) {
            return None;
        }
        (value, end) = (value * ten_to(count) + more, end + count);
        if count < 8 {
            return (end > start && end < text.len()).then_some((value, end));
        }
    }
}

/// The value and the number of the first digits, up to eight. It takes no branch, since lengths vary.
#[inline(always)]
fn short_digits(text: &[u8]) -> (i64, usize) {
    const ONES: u64 = u64::from_le_bytes([1; 8]);
    let bytes = u64::from_le_bytes(leading(text)) ^ (ONES * 0x30);
    // A byte over 9 has its top bit set, or gets it by the addition. A carry can mark only later bytes.
    let others = (bytes | bytes.wrapping_add(ONES * 0x76)) & (ONES * 0x80);
    let count = others.trailing_zeros() / 8;
    // With zeros in front to make eight, neighbours are joined into numbers of two, four and eight digits.
    let ones = bytes.unbounded_shl(64 - 8 * count);
    let twos = (ones * 10 + (ones >> 8)) & 0x00FF_00FF_00FF_00FF;
    let fours = (twos * 100 + (twos >> 16)) & 0x0000_FFFF_0000_FFFF;
    (((fours & 0xFFFF) * 10_000 + (fours >> 32)).cast_signed(), count as usize)
}

/// Ten to the power of at most 18.
#[inline(always)]
fn ten_to(power: usize) -> i64 {
    POWERS[power] as i64
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    #[test]
    fn a_plain_string_ends_at_its_quote_wherever_that_is() {
        for length in 0..40 {
            let content = "x".repeat(length);
            assert_eq!(string(format!("\"{content}\"").as_bytes()), Some((content.as_bytes(), length + 2)));
            for end in ["", "\\\"\"", "é\"", "\n\""] {
                assert_eq!(string(format!("\"{content}{end}").as_bytes()), None, "{content}{end}");
            }
        }
    }

    #[test]
    fn a_plain_number_is_valid_json_and_has_the_value_that_the_standard_library_reads() {
        let pieces = ["", " ", "-", "0", "7", ".", "e", "30", "0000001", "123456789", "999999999"];
        let mut read = [0, 0];
        for number in std::iter::repeat_n(pieces, 5).multi_cartesian_product().map(|parts| parts.concat()) {
            let text = format!("{number},");
            let json = |end: usize| {
                assert!(serde_json::from_str::<f64>(&text[..end]).is_ok(), "{text}");
                assert!(
                    !text[end..].starts_with(|next: char| next.is_ascii_digit() || next == 'e'),
                    "{text}"
                );
                text[..end].trim_start()
            };
            if let Some((value, end)) = integer(text.as_bytes()) {
                assert_eq!(json(end).parse(), Ok(value), "{text}");
                read[0] += 1;
            }
            if let Some((value, end)) = double(text.as_bytes()) {
                assert_eq!(json(end).parse().map(f64::to_bits), Ok(value.to_bits()), "{text}");
                read[1] += 1;
            }
        }
        assert!(read.iter().all(|&count| count > 1000), "{read:?}");
    }
}
