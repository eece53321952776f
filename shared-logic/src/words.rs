//! Short texts as machine words.
//!
//! Comparing or copying a varying number of bytes takes a call, and branches that the processor guesses badly. Most texts in
//! events are short. So 16 bytes are taken whatever the length, and those that belong to the next text are masked off or
//! overwritten:
//!
//! ```text
//! the column's bytes   defritgbusjpcnin…
//! row 1, masked          fr00000000000000
//! ```

use arrow::array::{Array, BooleanArray, Int32Array, StringArray};
use arrow::buffer::{BooleanBuffer, OffsetBuffer};

use crate::{Error, ErrorKind, Result};

/// The bytes of a word.
pub const WORD: usize = 16;

/// The first `N` bytes, with zeros for those that are missing.
#[inline(always)]
pub fn leading<const N: usize>(bytes: &[u8]) -> [u8; N] {
    #[cold]
    fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
        let mut padded = [0; N];
        padded[..bytes.len()].copy_from_slice(bytes);
        padded
    }
    bytes.first_chunk().copied().unwrap_or_else(|| padded(bytes))
}

/// The first `length` bytes, or the first 16, with the first one lowest.
#[inline(always)]
pub fn word(bytes: &[u8], length: usize) -> u128 {
    static MASKS: [u128; WORD + 1] = {
        let (mut masks, mut length) = ([0; WORD + 1], 1);
        while length <= WORD {
            masks[length] = masks[length - 1] << 8 | 0xFF;
            length += 1;
        }
        masks
    };
    u128::from_le_bytes(leading(bytes)) & MASKS[length.min(WORD)]
}

/// `texts = constant`. Lengths and the last eight bytes tell most texts apart, so only those are compared in every row.
pub fn equal(texts: &StringArray, constant: &str) -> BooleanArray {
    const TAIL: usize = size_of::<u64>();
    let (skipped, offsets) = (constant.len().saturating_sub(TAIL), texts.value_offsets());
    let tails = texts.value_data().get(skipped..).unwrap_or_default();
    let wanted = u64::from_le_bytes(leading(&constant.as_bytes()[skipped..]));
    let mask = word(&[0xFF; WORD], constant.len()) as u64;
    let mut matches = Vec::with_capacity(texts.len().div_ceil(64));
    for first in (0..texts.len()).step_by(64) {
        let (mut bits, is_sure) = match (offsets[first..].first_chunk::<65>(), tails.len().checked_sub(TAIL))
        {
            (Some(bounds), Some(last)) if bounds[63] as usize <= last => {
                let agrees = |row: usize| {
                    // The `min` changes nothing, but spares a check of bounds.
                    let tail = u64::from_le_bytes(leading(&tails[last.min(bounds[row] as usize)..]));
                    let length = (bounds[row + 1] - bounds[row]) as u64;
                    ((tail & mask) ^ wanted) | (length ^ constant.len() as u64) == 0
                };
                ((0..64).rev().fold(0, |bits, row| bits << 1 | u64::from(agrees(row))), skipped == 0)
            }
            // The last rows have too few bytes after them.
            _ => (u64::MAX >> (64 - (texts.len() - first).min(64)), false),
        };
        let mut doubtful = if is_sure { 0 } else { bits };
        while doubtful != 0 {
            let row = doubtful.trailing_zeros();
            bits ^= u64::from(texts.value(first + row as usize) != constant) << row;
            doubtful &= doubtful - 1;
        }
        matches.push(bits.to_le());
    }
    BooleanArray::new(BooleanBuffer::new(matches.into(), 0, texts.len()), texts.nulls().cloned())
}

/// The text of a `dictionary` without NULLs for each of `indices`.
pub fn look_up(dictionary: &StringArray, indices: &Int32Array) -> Result<StringArray> {
    let (bounds, source) = (dictionary.value_offsets(), dictionary.value_data());
    let span = |row: usize| match indices.is_null(row) {
        true => 0..0,
        false => {
            let index = indices.values()[row] as usize;
            bounds[index] as usize..bounds[index + 1] as usize
        }
    };
    let (mut offsets, mut total) = (vec![0; indices.len() + 1], 0);
    for (row, end) in offsets[1..].iter_mut().enumerate() {
        total += span(row).len();
        *end = total as i32;
    }
    if i32::try_from(total).is_err() {
        return Err(Error::new(ErrorKind::TooLarge, "one batch of a text column takes over 2 GiB"));
    }
    let mut bytes = vec![0; total + WORD];
    for (row, &start) in offsets[..indices.len()].iter().enumerate() {
        let (span, target) = (span(row), &mut bytes[start as usize..]);
        if span.len() <= WORD {
            target[..WORD].copy_from_slice(&leading::<WORD>(&source[span.start..]));
        } else {
            target[..span.len()].copy_from_slice(&source[span]);
        }
    }
    bytes.truncate(total);
    // SAFETY: the offsets rise from 0 to the length of the bytes, and each text is a copy of a whole, valid one.
    Ok(unsafe {
        StringArray::new_unchecked(
            OffsetBuffer::new_unchecked(offsets.into()),
            bytes.into(),
            indices.nulls().cloned(),
        )
    })
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    const TEXTS: [&str; 8] =
        ["", "\0", "a", "é", "sixteen bytes...", "sixteen bytes..!", "sixteen bytes....", "a\0"];

    #[test]
    fn a_text_equals_itself_and_no_neighbour_or_longer_one() {
        let known =
            [&TEXTS[..], &["Sixteen bytes...", "8 bytes.", "8 bytes!", "nine byte", "Nine byte"]].concat();
        // The second column is empty towards its end.
        for (count, filled) in [(300, 300), (300, 120), (66, 66), (65, 3), (1, 1)] {
            let text = |row: usize| if row < filled { known.get(row % 14).copied() } else { Some("") };
            let rows = (0..count).map(text).collect_vec();
            let texts = StringArray::from(rows.clone()).slice(1, count - 1);
            for &constant in &known {
                let expected = rows[1..].iter().map(|text| text.map(|text| text == constant));
                assert_eq!(
                    equal(&texts, constant).iter().collect_vec(),
                    expected.collect_vec(),
                    "{constant:?}"
                );
            }
        }
    }

    #[test]
    fn a_dictionary_gives_its_texts_and_keeps_nulls() {
        let indices = (0..90).map(|row| Some(row * row % 11).filter(|&index| index < 8)).collect_vec();
        let texts = look_up(&TEXTS.to_vec().into(), &indices.clone().into()).unwrap();
        texts.to_data().validate_full().unwrap();
        let expected = indices.iter().map(|index| index.map(|index| TEXTS[index as usize]));
        assert_eq!(texts.iter().collect_vec(), expected.collect_vec());
    }
}
