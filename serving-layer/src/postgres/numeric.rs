//! The binary form of `numeric`. The libraries stop at 28 digits, and a sum has up to 38.
//!
//! It is four 16-bit words (the count of digits, the weight of the first, the sign, and the decimal places
//! to show) and then the digits, in base 10,000.

use std::fmt::Write;

const NEGATIVE: u16 = 0x4000;

/// `text` is a plain decimal, such as `-12.50`.
pub(super) fn encode(text: &str) -> Vec<u8> {
    let (sign, text) = text.strip_prefix('-').map_or((0, text), |rest| (NEGATIVE, rest));
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let (before, after) = (whole.len().div_ceil(4), fraction.len().div_ceil(4));
    let padded = format!("{whole:0>0$}{fraction:0<1$}", 4 * before, 4 * after);
    let digit = |four: &[u8]| four.iter().fold(0, |value, byte| value * 10 + u16::from(byte & 0xf));
    let mut digits: Vec<u16> = padded.as_bytes().chunks(4).map(digit).collect();
    digits.truncate(digits.iter().rposition(|digit| *digit != 0).map_or(0, |last| last + 1));
    let zeros = digits.iter().take_while(|digit| **digit == 0).count();
    let weight = if digits.is_empty() { 0 } else { before as i16 - 1 - zeros as i16 };
    let header = [(digits.len() - zeros) as u16, weight.cast_unsigned(), sign, fraction.len() as u16];
    header.iter().chain(&digits[zeros..]).flat_map(|word| word.to_be_bytes()).collect()
}

/// The plain decimal. `None` for malformed bytes, NaN, the infinities and sizes far past any decimal's.
pub(super) fn decode(bytes: &[u8]) -> Option<String> {
    let (words, []) = bytes.as_chunks() else { return None };
    let words: Vec<u16> = words.iter().map(|word| u16::from_be_bytes(*word)).collect();
    let &[count, weight, sign @ (0 | NEGATIVE), places @ ..=100, ref digits @ ..] = &words[..] else {
        return None;
    };
    let (weight, places) = (i32::from(weight.cast_signed()), usize::from(places));
    if digits.len() != usize::from(count) || digits.iter().any(|digit| *digit > 9999) || weight > 25 {
        return None;
    }
    let digit = |power: i32| usize::try_from(weight - power).ok().and_then(|index| digits.get(index));
    let mut text = String::from(if sign == NEGATIVE { "-" } else { "" });
    for power in (0..=weight.max(0)).rev() {
        write!(text, "{:04}", digit(power).unwrap_or(&0)).ok()?;
    }
    let end = if places == 0 { text.len() } else { text.len() + 1 + places };
    text.push('.');
    for place in 1..=places.div_ceil(4) {
        write!(text, "{:04}", digit(-(place as i32)).unwrap_or(&0)).ok()?;
    }
    text.truncate(end);
    Some(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bytes(words: &[i16]) -> Vec<u8> {
        words.iter().flat_map(|word| word.to_be_bytes()).collect()
    }

    #[test]
    fn digits_are_grouped_in_fours_from_the_point() {
        for (text, words, padded) in [
            ("0.00", &[0, 0, 0, 2][..], "0000.00"),
            ("-12345.678", &[3, 1, 0x4000, 3, 1, 2345, 6780], "-00012345.678"),
            ("0.00001", &[1, -2, 0, 5, 1000], "0000.00001"),
            ("100000000", &[1, 2, 0, 0, 1], "000100000000"),
        ] {
            assert_eq!(encode(text), bytes(words), "{text}");
            assert_eq!(decode(&bytes(words)).as_deref(), Some(padded));
        }
    }

    #[test]
    fn what_is_no_decimal_is_refused() {
        for words in
            [&[0, 0, -0x4000, 0][..], &[2, 0, 0, 0, 1], &[1, 0, 0, 0, 10_000], &[1, 9999, 0, 0, 1], &[0]]
        {
            assert_eq!(decode(&bytes(words)), None, "{words:?}");
        }
    }
}
