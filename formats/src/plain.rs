//! JSON values in their plainest forms. Most values have one, and are so short that calling the tokenizer costs
//! more than reading them.
//!
//! Each function takes the text from a value's start, or from one space before it, and returns the value and
//! its end. `None` leaves it to the tokenizer.

/// The content of a string of printable ASCII without escapes.
#[inline]
pub fn string(text: &[u8]) -> Option<(&[u8], usize)> {
    const ONES: u64 = u64::from_le_bytes([1; 8]);
    let ([b' ', b'"', content @ ..] | [b'"', content @ ..]) = text else { return None };
    for (index, word) in content.as_chunks().0.iter().enumerate() {
        // Subtraction sets the top bit of a byte that is less than what is taken from it. The borrow can
        // mark later bytes as well, but only the first mark is used.
        let word = u64::from_le_bytes(*word);
        let equal = |byte: u8| (word ^ (ONES * u64::from(byte))).wrapping_sub(ONES);
        let special = (word | word.wrapping_sub(ONES * 0x20) | equal(b'"') | equal(b'\\')) & (ONES * 0x80);
        if special != 0 {
            let end = index * 8 + special.trailing_zeros() as usize / 8;
            return (content[end] == b'"').then(|| (&content[..end], text.len() - content.len() + end + 1));
        }
    }
    None
}

/// An integer of up to 18 digits.
#[inline]
pub fn integer(text: &[u8]) -> Option<(i64, usize)> {
    let (negative, value, end) = whole_part(text)?;
    let is_whole = !matches!(text.get(end)?, b'.' | b'e' | b'E');
    is_whole.then_some((if negative { -value } else { value }, end))
}

/// A number of up to 15 digits with no exponent. Its digits and its power of ten are both exact as doubles, so
/// their quotient is the nearest one.
#[inline]
pub fn double(text: &[u8]) -> Option<(f64, usize)> {
    const POWERS: [f64; 16] =
        [1., 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15];
    let (negative, whole, point) = whole_part(text)?;
    let (digits, end, places) = match text.get(point)? {
        b'.' => digits(text, point + 1, whole).map(|(digits, end)| (digits, end, end - point - 1))?,
        _ => (whole, point, 0),
    };
    let value = digits as f64 / POWERS.get(places)?;
    let is_plain = digits < 10_i64.pow(15) && !matches!(text.get(end)?, b'e' | b'E');
    is_plain.then_some((if negative { -value } else { value }, end))
}

/// Whether a number is negative, its digits before any point, and their end.
#[inline]
fn whole_part(text: &[u8]) -> Option<(bool, i64, usize)> {
    let sign = usize::from(*text.first()? == b' ');
    let negative = *text.get(sign)? == b'-';
    let start = sign + usize::from(negative);
    let (value, end) = digits(text, start, 0)?;
    // JSON has no leading zeros.
    (text[start] != b'0' || end == start + 1).then_some((negative, value, end))
}

/// `value` with the digits from `start` appended, and their end. There must be one, and at most 18 in all.
#[inline]
fn digits(text: &[u8], start: usize, mut value: i64) -> Option<(i64, usize)> {
    let mut end = start;
    while let digit @ 0..=9 = text.get(end)?.wrapping_sub(b'0') {
        if value >= 10_i64.pow(17) {
            return None;
        }
        (value, end) = (value * 10 + i64::from(digit), end + 1);
    }
    (end > start).then_some((value, end))
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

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
