//! The files of the master dataset: `master/stream=<id>/date=<UTC date>/<writer>-<n>.parquet`.
//!
//! They are plain zstd Parquet that any tool can read. Each holds the columns that its stream had when it
//! was written, then [`HIDDEN`]. The manifest holds the checksum of the footer, and the footer those of the
//! column chunks, so a read verifies exactly the bytes that it uses.

mod file;
mod reader;
#[cfg(test)]
mod tests;
mod writer;

use dovetail_shared_logic::catalog::hidden;
pub use reader::MasterReader;
pub use writer::MasterWriter;

/// The store's folder for the master dataset.
pub const FOLDER: &str = "master";
/// Each file here lists some master files that were about to appear, so that clean-up finds those that no commit took
/// without listing the dataset.
pub const PENDING: &str = "pending";

/// The hidden columns of every master file.
pub const HIDDEN: [&str; 5] =
    [hidden::EXTRA, hidden::INGESTED_AT, hidden::LOAD_ID, hidden::PARTITION, hidden::OFFSET];

/// Keys in the footer: the format version, the stream's revision, and the chunks' CRC-32s by row group and column, joined by commas.
const FORMAT_KEY: &str = "dovetail.format";
const REVISION_KEY: &str = "dovetail.revision";
const CHECKSUMS_KEY: &str = "dovetail.checksums";
