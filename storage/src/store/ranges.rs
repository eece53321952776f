//! Reading a remote file by range, through local copies of its pieces.
//!
//! A read fetches the pieces that it touches and that have no copy, neighbours in one request. While requests follow one
//! another through the file, each reaches twice as far ahead as the last:
//!
//! ```text
//! a lookup   . . . x . . . . . . . .
//! a scan     x|x x|x x x x|x x x x x
//! ```

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use dovetail_shared_logic::Result;
use parking_lot::Mutex;

use super::Blob;
use super::cache::FileCache;
use crate::damage;

const PIECE_BYTES: u64 = 256 << 10;
/// For one request.
const MOST_PIECES: u64 = 32;

pub struct RemoteBlob<F> {
    path: String,
    size: u64,
    cache: Arc<FileCache>,
    fetch: F,
    /// The pieces of the last request.
    last: Mutex<Range<u64>>,
}

impl<F: Fn(Range<u64>) -> Result<Bytes>> RemoteBlob<F> {
    pub fn new(path: &str, size: u64, cache: Arc<FileCache>, fetch: F) -> Self {
        Self { path: path.to_owned(), size, cache, fetch, last: Mutex::default() }
    }

    /// The bytes of some pieces from the first of `wanted` on.
    fn request(&self, wanted: Range<u64>) -> Result<Bytes> {
        let last = self.last.lock().clone();
        let ahead = if wanted.start == last.end { 2 * (last.end - last.start) } else { 0 };
        let end = wanted.end.max(wanted.start + ahead).min(wanted.start + MOST_PIECES);
        let end = end.min(self.size.div_ceil(PIECE_BYTES));
        let end =
            (wanted.start + 1..end).find(|&piece| self.cache.has_piece(&self.path, piece)).unwrap_or(end);
        *self.last.lock() = wanted.start..end;

        let range = wanted.start * PIECE_BYTES..self.size.min(end * PIECE_BYTES);
        let bytes = (self.fetch)(range.clone())?;
        if bytes.len() as u64 != range.end - range.start {
            return Err(damage(&self.path, "it is cut short"));
        }
        for (piece, bytes) in (wanted.start..).zip(bytes.chunks(PIECE_BYTES as usize)) {
            self.cache.insert_piece(&self.path, piece, bytes)?;
        }
        Ok(bytes)
    }
}

impl<F: Fn(Range<u64>) -> Result<Bytes> + Send + Sync> Blob for RemoteBlob<F> {
    fn read(&self, start: u64, length: u64) -> Result<Bytes> {
        let end = start.checked_add(length).filter(|&end| end <= self.size);
        let end = end.ok_or_else(|| damage(&self.path, "it is cut short"))?;
        let mut bytes = vec![0; length as usize];
        // A file that this process has written has a whole copy.
        let mut next = if self.cache.read(&self.path, None, start, &mut bytes) { end } else { start };
        while next < end {
            let (piece, within, rest) =
                (next / PIECE_BYTES, next % PIECE_BYTES, &mut bytes[(next - start) as usize..]);
            let mut taken = rest.len().min((PIECE_BYTES - within) as usize);
            if !self.cache.read(&self.path, Some(piece), within, &mut rest[..taken]) {
                let fetched = self.request(piece..end.div_ceil(PIECE_BYTES))?.slice(within as usize..);
                taken = rest.len().min(fetched.len());
                rest[..taken].copy_from_slice(&fetched[..taken]);
            }
            next += taken as u64;
        }
        Ok(bytes.into())
    }

    fn is_remote(&self) -> bool {
        true
    }

    fn forget(&self) {
        self.cache.retain(|path| path != self.path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIZE: u64 = 100 * PIECE_BYTES + 7;

    /// Checks each read, and returns how many pieces each request took.
    fn requests(cache_bytes: u64, reads: impl IntoIterator<Item = (u64, u64)>) -> Vec<u64> {
        let (folder, requests) = (tempfile::tempdir().unwrap(), Mutex::new(Vec::new()));
        let content = Bytes::from(Vec::from_iter(0..251).repeat(SIZE as usize / 250));
        let cache = Arc::new(FileCache::new(folder.path(), cache_bytes).unwrap());
        let blob = RemoteBlob::new("a", SIZE, cache, |range: Range<u64>| {
            requests.lock().push((range.end - range.start).div_ceil(PIECE_BYTES));
            Ok(content.slice(range.start as usize..range.end as usize))
        });
        for (start, length) in reads {
            assert!(blob.read(start, length).unwrap() == content[start as usize..(start + length) as usize]);
        }
        assert!(blob.read(SIZE - 1, 2).is_err());
        requests.lock().clone()
    }

    #[test]
    fn lookups_fetch_their_pieces_once_and_a_scan_reaches_ever_further() {
        let lookups = [
            (SIZE - 8, 8),
            (5 * PIECE_BYTES + 9, 100),
            (5 * PIECE_BYTES, 9),
            (4 * PIECE_BYTES - 1, 3 * PIECE_BYTES),
        ];
        assert_eq!(requests(1 << 30, lookups), [2, 1, 2, 1]);
        assert_eq!(requests(1 << 30, (0..200).map(|n| (n * 131_000, 131_000))), [1, 2, 4, 8, 16, 32, 32, 6]);
    }

    #[test]
    fn with_no_room_for_copies_every_read_is_fetched() {
        assert_eq!(requests(0, [(3, SIZE - 3), (10, 1)]), [32, 32, 32, 5, 1]);
    }
}
