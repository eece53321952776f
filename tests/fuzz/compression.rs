//! Both compressions carry a checksum, so damage gives the same events or an error, and never others.

use std::io::Write;

use dovetail_formats::Compression;
use dovetail_formats::{Format, OnError};
use dovetail_shared_logic::ErrorKind;
use rand::prelude::*;

use super::{decode, decoder, mutate, rounds};
use crate::harness::gzip;

#[test]
fn damaged_compression_gives_the_same_events_or_blames_the_input() {
    let decoder = decoder("k TEXT, v BIGINT");
    let text = "k,v\nnut,1\nbolt,22\nnut,333\nnut,333\n";
    let clean = decode(&decoder, Format::Csv, text.as_bytes(), OnError::Refuse).unwrap();
    let mut zstd = zstd::Encoder::new(Vec::new(), 3).unwrap();
    zstd.include_checksum(true).unwrap();
    zstd.write_all(text.as_bytes()).unwrap();
    let files = [(Compression::Gzip, gzip(text)), (Compression::Zstd, zstd.finish().unwrap())];
    rounds(|rng| {
        let (compression, file) = files.choose(rng).unwrap();
        let file = mutate(rng, file, &[b"\0", b"\xff", b"\xff\xff\xff\x7f"]);
        let mut parts = Vec::new();
        let reader = compression.reader(&file[..]).unwrap();
        let read = decoder.decode_reader(Format::Csv, reader, OnError::Skip, &mut |part| {
            parts.push(part);
            Ok(())
        });
        match &read {
            Ok(()) => assert!(file.is_empty() || parts == [clean.clone()], "{}", file.escape_ascii()),
            Err(error) => assert_eq!(error.kind, ErrorKind::Invalid, "{error}"),
        }
        read.is_ok()
    });
}
