//! The compressions that a body of events may come in.

use std::io::{self, BufRead, Read};

use bytes::Bytes;
use bytesize::ByteSize;

use dovetail_shared_logic::{Error, ErrorKind, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    Gzip,
    Zstd,
}

impl Compression {
    /// Reads a `Content-Encoding`.
    pub fn named(encoding: Option<&str>) -> Result<Option<Self>> {
        match encoding.unwrap_or_default().trim().to_ascii_lowercase().as_str() {
            "" | "identity" => Ok(None),
            "gzip" | "x-gzip" => Ok(Some(Self::Gzip)),
            "zstd" => Ok(Some(Self::Zstd)),
            other => Err(Error::invalid(format!("Content-Encoding {other:?} is unknown; use gzip or zstd"))),
        }
    }

    /// Recognises compressed data by its first bytes, which no format of events starts with.
    pub fn of(head: &[u8]) -> Option<Self> {
        match head {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            _ => None,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Zstd => "zstd",
        }
    }

    /// Reads every member or frame of `compressed`.
    pub fn reader<'a>(self, compressed: impl BufRead + Send + 'a) -> io::Result<Box<dyn Read + Send + 'a>> {
        Ok(match self {
            Self::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(compressed)),
            Self::Zstd => Box::new(zstd::Decoder::with_buffer(compressed)?),
        })
    }

    /// Stops as soon as the result passes `limit` bytes.
    pub fn decompress(self, compressed: &[u8], limit: usize) -> Result<Bytes> {
        let mut plain = Vec::with_capacity(compressed.len().saturating_mul(8).min(limit));
        self.reader(compressed)
            .and_then(|reader| reader.take(limit as u64 + 1).read_to_end(&mut plain))
            .map_err(|error| Error::invalid(format!("the body is not valid {}: {error}", self.name())))?;
        if plain.len() > limit {
            let message = format!(
                "the body is over {} once decompressed (--max-request-size); send smaller requests, or a load",
                ByteSize::b(limit as u64)
            );
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        Ok(plain.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gzip(plain: &[u8]) -> Vec<u8> {
        let mut compressed = Vec::new();
        flate2::read::GzEncoder::new(plain, flate2::Compression::fast())
            .read_to_end(&mut compressed)
            .unwrap();
        compressed
    }

    #[test]
    fn every_member_is_read_up_to_the_limit() {
        let zstd = |plain: &[u8]| zstd::encode_all(plain, 1).unwrap();
        for body in [[gzip(b"ab"), gzip(b"cd")].concat(), [zstd(b"ab"), zstd(b"cd")].concat()] {
            let compression = Compression::of(&body).unwrap();
            assert_eq!(compression.decompress(&body, 4).unwrap(), &b"abcd"[..]);
            assert_eq!(compression.decompress(&body, 3).unwrap_err().kind, ErrorKind::TooLarge);
            let cut_off = &body[..body.len() - 1];
            assert_eq!(compression.decompress(cut_off, 4).unwrap_err().kind, ErrorKind::Invalid);
        }
    }
}
