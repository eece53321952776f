//! Every call by which the embedded log and store change the data folder, or make a change durable.
//!
//! Tests put another disk here, which fails, fills up, or forgets what was not synced.

use std::fs::{self, File};
use std::io::{self, IoSlice, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tempfile::NamedTempFile;

/// The extension of a file that has not been moved into place.
pub(crate) const UNFINISHED: &str = ".unfinished";

pub trait Disk: Send + Sync {
    /// Makes an empty file in `folder`, which is removed on drop unless it has been renamed.
    fn create(&self, folder: &Path) -> io::Result<NamedTempFile> {
        // The umask decides, as for any file, so that other tools can read the master dataset.
        let permissions = fs::Permissions::from_mode(0o666);
        tempfile::Builder::new().suffix(UNFINISHED).permissions(permissions).tempfile_in(folder)
    }

    /// Writes all of `slices`, or fails after any part of them.
    fn write(&self, mut file: &File, position: u64, mut slices: &mut [IoSlice<'_>]) -> io::Result<()> {
        // Readers name their positions, so the file's cursor is the writer's alone.
        file.seek(SeekFrom::Start(position))?;
        IoSlice::advance_slices(&mut slices, 0);
        while !slices.is_empty() {
            match file.write_vectored(slices) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(written) => IoSlice::advance_slices(&mut slices, written),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn truncate(&self, file: &File, length: u64) -> io::Result<()> {
        file.set_len(length)
    }

    /// Asks that some written bytes start on their way to the disk. It promises nothing, and a sync reports any failure.
    fn write_back(&self, file: &File, bytes: Range<u64>) {
        #[cfg(target_os = "linux")]
        {
            use std::os::fd::AsRawFd;
            let (start, length) = (bytes.start.cast_signed(), (bytes.end - bytes.start).cast_signed());
            // SAFETY: the call takes numbers, of which the first is an open file. With this flag alone it leaves the
            // file's errors for the next sync.
            unsafe { libc::sync_file_range(file.as_raw_fd(), start, length, libc::SYNC_FILE_RANGE_WRITE) };
        }
        #[cfg(not(target_os = "linux"))]
        let _ = (file, bytes);
    }

    /// Makes a file's content and length durable, but not its name.
    fn sync(&self, file: &File) -> io::Result<()> {
        file.sync_data()
    }

    /// Moves `file` to `target`, and makes the folders above that.
    fn rename(&self, file: NamedTempFile, target: &Path, replace: bool) -> io::Result<()> {
        target.parent().map_or(Ok(()), fs::create_dir_all)?;
        if replace { file.persist(target) } else { file.persist_noclobber(target) }?;
        Ok(())
    }

    fn remove(&self, file: &Path) -> io::Result<()> {
        fs::remove_file(file)
    }

    /// Fails unless the folder is empty.
    fn remove_folder(&self, folder: &Path) -> io::Result<()> {
        fs::remove_dir(folder)
    }

    /// Makes the names in a folder durable.
    fn sync_folder(&self, folder: &Path) -> io::Result<()> {
        File::open(folder)?.sync_all()
    }
}

pub struct RealDisk;

impl Disk for RealDisk {}
