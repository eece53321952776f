//! Encoding one master file, a row group at a time.

use std::io::Write;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Schema, SchemaRef};
use dovetail_shared_logic::catalog::{ColumnType, Stream, hidden};
use dovetail_shared_logic::{Error, Result};
use itertools::Itertools;
use parquet::arrow::ArrowWriter;
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::schema::types::ColumnPath;

use super::{CHECKSUMS_KEY, FORMAT_KEY, REVISION_KEY};
use crate::FORMAT;
use crate::store::Upload;

pub struct FileEncoder {
    /// Each row group passes through its buffer, where the chunks are summed.
    parquet: ArrowWriter<Vec<u8>>,
    upload: Box<dyn Upload>,
    uploaded: u64,
    checksums: Vec<u32>,
}

impl FileEncoder {
    pub fn new(upload: Box<dyn Upload>, stream: &Stream, schema: SchemaRef) -> Result<Self> {
        let properties = properties(stream, &schema);
        let mut parquet = ArrowWriter::try_new(Vec::new(), schema, Some(properties))?;
        parquet
            .append_key_value_metadata(KeyValue::new(REVISION_KEY.to_owned(), stream.revision().to_string()));
        Ok(Self { parquet, upload, uploaded: 0, checksums: Vec::new() })
    }

    pub fn write_row_group(&mut self, batches: Vec<RecordBatch>) -> Result<()> {
        batches.into_iter().try_for_each(|batch| self.parquet.write(&batch))?;
        self.parquet.flush()?;
        self.parquet.sync()?;
        let bytes = std::mem::take(self.parquet.inner_mut());
        for chunk in self.parquet.flushed_row_groups().last().into_iter().flat_map(|group| group.columns()) {
            let (start, length) = chunk.byte_range();
            let chunk = start
                .checked_sub(self.uploaded)
                .and_then(|start| bytes.get(start as usize..(start + length) as usize))
                .ok_or_else(|| Error::internal("a column chunk lies outside its row group"))?;
            self.checksums.push(crc32fast::hash(chunk));
        }
        self.uploaded += bytes.len() as u64;
        Ok(self.upload.write_all(&bytes)?)
    }

    /// Makes the file durable. Returns its size and the checksum of its footer.
    pub fn finish(mut self) -> Result<(u64, u32)> {
        for (key, value) in
            [(FORMAT_KEY, FORMAT.to_string()), (CHECKSUMS_KEY, self.checksums.iter().join(","))]
        {
            self.parquet.append_key_value_metadata(KeyValue::new(key.to_owned(), value));
        }
        // With no page indexes, the footer is all that follows the last row group.
        let footer = self.parquet.into_inner()?;
        self.upload.write_all(&footer)?;
        Ok((self.upload.finish()?, crc32fast::hash(&footer)))
    }
}

/// Archiving shares the processor with ingest, so nothing is hashed or compared without a gain: dictionaries
/// are for text alone, and statistics for the columns by which row groups are skipped.
fn properties(stream: &Stream, schema: &Schema) -> WriterProperties {
    let mut builder = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        .set_max_row_group_row_count(None)
        .set_data_page_row_count_limit(65_536)
        .set_write_batch_size(8_192)
        .set_dictionary_enabled(false)
        .set_statistics_enabled(EnabledStatistics::None)
        .set_offset_index_disabled(true);
    for field in schema.fields() {
        let name = field.name().as_str();
        let path = ColumnPath::from(name);
        if name == hidden::OFFSET || name == stream.event_time() {
            builder = builder.set_column_statistics_enabled(path.clone(), EnabledStatistics::Chunk);
        }
        let is_text = stream.column(name).is_some_and(|column| column.kind == ColumnType::Text);
        builder = match field.data_type() {
            DataType::Int32 | DataType::Int64 | DataType::Date32 | DataType::Timestamp(..) => {
                builder.set_column_encoding(path, Encoding::DELTA_BINARY_PACKED)
            }
            _ => builder.set_column_dictionary_enabled(path, is_text || name == hidden::LOAD_ID),
        };
    }
    builder.build()
}
