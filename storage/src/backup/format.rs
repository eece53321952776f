//! The bytes of a backup.
//!
//! ```text
//! "dovetail backup\n"  summary  (entry  content  CRC-32 of the content: u32)*  last entry
//! ```
//!
//! The summary and each entry are a [`document`] of one line. The last entry counts the files, so a backup
//! that stops anywhere before its last byte is known to be cut off.

use std::io::{self, BufRead, Read, Write};

use dovetail_shared_logic::{Error, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Summary;
use crate::store::document;

const MAGIC: &[u8] = b"dovetail backup\n";
const MAX_LINE_BYTES: u64 = 16 << 20;
const PIECE_BYTES: u64 = 256 << 10;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Entry {
    File {
        path: String,
        bytes: u64,
    },
    End {
        files: u64,
    },
    /// Why the server could not go on.
    Failure(String),
}

pub struct Encoder<W> {
    output: W,
    files: u64,
    /// Whether a file's content is unfinished, so that no entry can follow.
    in_file: bool,
}

impl<W: Write> Encoder<W> {
    pub fn new(mut output: W, summary: &Summary) -> Result<Self> {
        output.write_all(MAGIC)?;
        output.write_all(&document::encode(summary)?)?;
        Ok(Self { output, files: 0, in_file: false })
    }

    pub fn file(&mut self, path: &str, bytes: u64, mut content: impl Read) -> Result<()> {
        self.output.write_all(&document::encode(&Entry::File { path: path.into(), bytes })?)?;
        self.in_file = true;
        let checksum = copy(&mut content, bytes, &mut self.output)?;
        let checksum = checksum.ok_or_else(|| crate::damage(path, "it is cut short"))?;
        self.output.write_all(&checksum.to_le_bytes())?;
        (self.files, self.in_file) = (self.files + 1, false);
        Ok(())
    }

    pub fn bytes(&mut self, path: &str, content: &[u8]) -> Result<()> {
        self.file(path, content.len() as u64, content)
    }

    /// Ends the backup as whole, or with the reason why it is not. Passes `outcome` on.
    pub fn finish(mut self, outcome: Result<()>) -> Result<()> {
        let last = match &outcome {
            Ok(()) => Entry::End { files: self.files },
            Err(_) if self.in_file => return outcome,
            Err(error) => Entry::Failure(error.message.clone()),
        };
        let ended = self.output.write_all(&document::encode(&last)?).and_then(|()| self.output.flush());
        outcome.and(ended.map_err(Error::from))
    }
}

pub struct Decoder<R> {
    input: R,
    files: u64,
}

impl<R: BufRead> Decoder<R> {
    pub fn new(mut input: R) -> Result<(Self, Summary)> {
        let mut magic = Vec::new();
        input.by_ref().take(MAGIC.len() as u64).read_to_end(&mut magic)?;
        if !MAGIC.starts_with(&magic) {
            return Err(Error::invalid(
                "this is not a backup: give a file that `dovetail backup` wrote, decompressed if need be",
            ));
        }
        let mut decoder = Self { input, files: 0 };
        let summary = decoder.line()?;
        Ok((decoder, summary))
    }

    /// The path and the size of the next file, whose [`Self::content`] must be read next.
    pub fn next_file(&mut self) -> Result<Option<(String, u64)>> {
        match self.line()? {
            Entry::File { path, bytes } => Ok(Some((path, bytes))),
            Entry::End { files } if files != self.files => {
                Err(damaged(format_args!("it holds {} of its {files} files", self.files)))
            }
            Entry::End { .. } if !self.input.fill_buf()?.is_empty() => Err(damaged("bytes follow its end")),
            Entry::End { .. } => Ok(None),
            Entry::Failure(reason) => {
                Err(Error::damaged(format!("the server could not finish the backup: {reason}")))
            }
        }
    }

    pub fn content(&mut self, path: &str, bytes: u64, output: &mut dyn Write) -> Result<()> {
        let found = copy(&mut self.input, bytes, output)?.ok_or_else(cut_off)?;
        let mut stated = Vec::new();
        copy(&mut self.input, 4, &mut stated)?.ok_or_else(cut_off)?;
        if stated != found.to_le_bytes() {
            return Err(damaged(format_args!("its copy of {path} does not match its checksum")));
        }
        self.files += 1;
        Ok(())
    }

    fn line<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = Vec::new();
        self.input.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)?;
        if !line.ends_with(b"\n") && self.input.fill_buf()?.is_empty() {
            return Err(cut_off());
        }
        if let Some(format) = document::format_of(&line).filter(|&format| format > crate::FORMAT) {
            crate::check_format("the backup", format)?;
        }
        document::decode("", &line)
            .map_err(|_| damaged(format_args!("the entry after {} files cannot be read", self.files)))
    }
}

/// Copies exactly `bytes`, and returns their checksum, or `None` if the input ends before.
fn copy(input: &mut dyn Read, mut bytes: u64, output: &mut dyn Write) -> io::Result<Option<u32>> {
    let (mut checksum, mut piece) = (crc32fast::Hasher::new(), Vec::new());
    while bytes > 0 {
        piece.clear();
        if input.take(bytes.min(PIECE_BYTES)).read_to_end(&mut piece)? == 0 {
            return Ok(None);
        }
        checksum.update(&piece);
        output.write_all(&piece)?;
        bytes -= piece.len() as u64;
    }
    Ok(Some(checksum.finalize()))
}

fn cut_off() -> Error {
    Error::damaged("the backup is cut off: copy it again, or take another")
}

pub fn damaged(fault: impl std::fmt::Display) -> Error {
    Error::damaged(format!("the backup is damaged: {fault}; copy it again, or take another"))
}
