//! Removing an executor's replies, which can quote events in a view's error and so must not outlast an erasure.
//!
//! The scheduler has them removed too, but forgets them when it restarts. Ballista's own expiry must be long, since
//! it would also take the folder of a task that still runs.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// A reply is fetched as soon as it is there. If it is gone by then, its task is submitted again.
const LIFETIME: Duration = Duration::from_secs(20);
const PAUSE: Duration = Duration::from_secs(2);
/// The last bytes of an Arrow stream.
const END_OF_STREAM: [u8; 8] = [0xFF, 0xFF, 0xFF, 0xFF, 0, 0, 0, 0];

/// Runs until it is dropped.
pub async fn expire(folder: PathBuf) {
    loop {
        let folder = folder.clone();
        tokio::task::spawn_blocking(move || sweep(&folder)).await.ok();
        tokio::time::sleep(PAUSE).await;
    }
}

/// Files come and go meanwhile. What fails is left to the next sweep.
fn sweep(folder: &Path) {
    for path in fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()) {
        if path.is_dir() {
            sweep(&path);
        } else if has_expired(&path).unwrap_or(false) {
            fs::remove_file(path).ok();
        }
    }
}

fn has_expired(path: &Path) -> io::Result<bool> {
    let (file, mut end) = (File::open(path)?, [0; 8]);
    let metadata = file.metadata()?;
    file.read_exact_at(&mut end, metadata.len().saturating_sub(8))?;
    Ok(end == END_OF_STREAM && metadata.modified()?.elapsed().is_ok_and(|age| age > LIFETIME))
}
