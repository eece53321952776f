//! A run as Parquet sorted by key. Each row group is a block, and the footer lists their first and last keys.
//! The manifest holds the checksum of the footer, and the footer that of each row group, which every read verifies.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use arrow::compute::concat_batches;
use arrow::datatypes::DataType;
use bytes::Bytes;
use dovetail_shared_logic::Result;
use dovetail_shared_logic::state::{BLOCK_BYTES, Block, BlockList, Fence, Layout, Merger};
use itertools::Itertools;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
};
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use quick_cache::Weighter;

use super::{Checksummed, Damage};
use crate::chunks::{Chunks, footer, verified};
use crate::damage;
use crate::manifest::RunFile;
use crate::store::Blob;

pub const EXTENSION: &str = "parquet";
const FENCES_KEY: &str = "dovetail.fences";
const CHECKSUMS_KEY: &str = "dovetail.checksums";

/// Decoded blocks, by the number of their open run and their number in it.
pub type Cache = quick_cache::sync::Cache<(u64, usize), Block, ByMemory>;

#[derive(Clone)]
pub struct ByMemory;

impl Weighter<(u64, usize), Block> for ByMemory {
    fn weight(&self, _: &(u64, usize), block: &Block) -> u64 {
        block.memory() as u64
    }
}

pub fn cache(bytes: u64) -> Cache {
    const USUAL_BLOCK_BYTES: u64 = 512 << 10;
    Cache::with_weighter((bytes / USUAL_BLOCK_BYTES).max(1) as usize, bytes, ByMemory)
}

/// Whether every column comes back from Parquet as it went in.
pub fn can_hold(layout: &Layout) -> bool {
    fn plain(kind: &DataType) -> bool {
        use DataType::*;
        match kind {
            List(item) => plain(item.data_type()),
            Decimal128(_, scale) | Decimal256(_, scale) => *scale >= 0,
            Boolean | Utf8 | Utf8View | Binary | Date32 | Timestamp(..) | Float32 | Float64 => true,
            other => other.is_integer(),
        }
    }
    layout.schema.fields().iter().all(|field| plain(field.data_type()))
}

pub fn write(
    file: &mut Checksummed,
    layout: &Layout,
    blocks: impl Iterator<Item = Result<Block>>,
) -> Result<u64> {
    let mut properties = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::try_new(1)?))
        .set_statistics_enabled(EnabledStatistics::None)
        .set_offset_index_disabled(true)
        .set_dictionary_enabled(false)
        .set_max_row_group_row_count(None);
    for field in layout.schema.fields() {
        if matches!(
            field.data_type(),
            DataType::Int8 | DataType::Int32 | DataType::Int64 | DataType::Timestamp(..)
        ) {
            properties =
                properties.set_column_encoding(field.name().as_str().into(), Encoding::DELTA_BINARY_PACKED);
        }
    }
    let mut writer = ArrowWriter::try_new(file, layout.schema.clone(), Some(properties.build()))?;
    let (mut rows, mut keys, mut checksums) = (0, Vec::new(), Vec::new());
    // A block is decoded whole, and one of thousands of sketches would not even fit the cache.
    for block in blocks.map_ok(|block| block.split(BLOCK_BYTES).collect_vec()).flatten_ok() {
        let block = block?;
        writer.write(&block.entries)?;
        writer.flush()?;
        writer.sync()?;
        checksums.push(std::mem::take(&mut writer.inner_mut().crc).finalize());
        rows += block.len() as u64;
        let Fence { first, last } = Fence::around(&block);
        keys.extend([first, last].map(hex::encode));
    }
    writer.append_key_value_metadata(KeyValue::new(FENCES_KEY.into(), keys.join(",")));
    writer.append_key_value_metadata(KeyValue::new(CHECKSUMS_KEY.into(), checksums.iter().join(",")));
    writer.close()?;
    Ok(rows)
}

pub struct ColumnarRun {
    file: Box<dyn Blob>,
    entry: RunFile,
    /// The CRC-32 of each row group.
    checksums: Vec<u32>,
    damage: Damage,
    metadata: ArrowReaderMetadata,
    fences: Vec<Fence>,
    merger: Arc<dyn Merger>,
    cache: Arc<Cache>,
    number: u64,
}

impl ColumnarRun {
    pub fn open(
        file: Box<dyn Blob>,
        entry: &RunFile,
        merger: Arc<dyn Merger>,
        cache: Arc<Cache>,
        found: Damage,
    ) -> Result<Self> {
        static OPENED: AtomicU64 = AtomicU64::new(0);
        let path = &entry.path;
        let metadata = footer(&*file, path, entry.bytes, entry.checksum)?;
        let listed = |key: &str| {
            let mut pairs = metadata.file_metadata().key_value_metadata().into_iter().flatten();
            let list = pairs.find(|pair| pair.key == key).and_then(|pair| pair.value.as_ref());
            list.map(|list| list.split(',')).ok_or_else(|| damage(path, format_args!("it has no {key}")))
        };
        let keys: Vec<Vec<u8>> =
            listed(FENCES_KEY)?.map(hex::decode).try_collect().map_err(|e| damage(path, e))?;
        let checksums =
            listed(CHECKSUMS_KEY)?.map(str::parse::<u32>).try_collect().map_err(|e| damage(path, e))?;
        let metadata = ArrowReaderMetadata::try_new(metadata.into(), ArrowReaderOptions::new());
        let run = Self {
            file,
            entry: entry.clone(),
            checksums,
            damage: found,
            metadata: metadata.map_err(|error| damage(path, error))?,
            fences: keys.into_iter().tuples().map(|(first, last)| Fence { first, last }).collect(),
            merger,
            cache,
            number: OPENED.fetch_add(1, Ordering::Relaxed),
        };
        // That costs little on a local disk, and has the file rebuilt before a query needs it.
        if !run.file.is_remote() {
            (0..run.fences.len()).try_for_each(|number| run.read(number).map(drop))?;
        }
        Ok(run)
    }

    /// A row group's bytes, and where they start. Those of the first include the file's magic number.
    fn read(&self, number: usize) -> Result<(u64, Bytes)> {
        let group = self.metadata.metadata().row_group(number);
        let first = group.column(0).byte_range().0;
        let (start, end) = (if number == 0 { 0 } else { first }, first + group.compressed_size() as u64);
        let checksum = self.checksums.get(number).copied();
        Ok((start, verified(&*self.file, &self.entry.path, (start, end - start), checksum, "a block")?))
    }

    fn decode(&self, number: usize) -> Result<Block> {
        let (path, (start, bytes)) = (&self.entry.path, self.read(number)?);
        let rows = self.metadata.metadata().row_group(number).num_rows() as usize;
        let reader = ParquetRecordBatchReaderBuilder::new_with_metadata(
            Chunks(vec![(start, bytes)]),
            self.metadata.clone(),
        );
        let batches = reader.with_row_groups(vec![number]).with_batch_size(rows).build()?;
        let batches: Vec<_> = batches.try_collect().map_err(|error| damage(path, error))?;
        let entries = concat_batches(self.metadata.schema(), &batches)?;
        self.merger.layout().block(entries.columns().to_vec(), rows)
    }
}

impl BlockList for ColumnarRun {
    fn entries(&self) -> u64 {
        self.entry.rows
    }

    fn memory(&self) -> usize {
        0
    }

    fn fences(&self) -> &[Fence] {
        &self.fences
    }

    fn block(&self, number: usize) -> Result<Block> {
        let block = self.cache.get_or_insert_with(&(self.number, number), || self.decode(number));
        block.inspect_err(|error| self.damage.note(&self.entry.path, error))
    }

    fn holds(&self, number: usize) -> bool {
        self.cache.contains_key(&(self.number, number))
    }
}

impl Drop for ColumnarRun {
    fn drop(&mut self) {
        for block in 0..self.fences.len() {
            self.cache.remove(&(self.number, block));
        }
    }
}
