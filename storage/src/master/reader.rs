//! Reading a master file: only the chunks that are asked for, each checked against its checksum.

use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, RecordBatchOptions};
use arrow::datatypes::{DataType, Field, Int32Type, Schema, SchemaRef};
use dovetail_shared_logic::catalog::of_revision;
use dovetail_shared_logic::{Error, Result, words};
use itertools::Itertools;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
};
use parquet::basic::Encoding;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::statistics::Statistics;

use super::{CHECKSUMS_KEY, FORMAT_KEY, REVISION_KEY};
use crate::chunks::{Chunks, footer, verified};
use crate::manifest::MasterFile;
use crate::store::{Blob, Store};
use crate::{check_format, damage};

const BATCH_ROWS: usize = 16_384;

/// Any number of threads may read row groups at once.
pub struct MasterReader {
    path: String,
    file: Box<dyn Blob>,
    metadata: ArrowReaderMetadata,
    checksums: Vec<u32>,
    revision: usize,
}

impl MasterReader {
    pub fn open(store: &Arc<dyn Store>, entry: &MasterFile) -> Result<Self> {
        let (path, file) = (entry.path.clone(), store.blob(&entry.path, entry.bytes)?);
        let (metadata, malformed) =
            (footer(&*file, &path, entry.bytes, entry.checksum)?, |error| damage(&path, error));
        let numbers = |key: &str| {
            let pair = metadata.file_metadata().key_value_metadata()?.iter().find(|pair| pair.key == key)?;
            pair.value.as_ref()?.split(',').map(|number| number.parse().ok()).collect::<Option<Vec<u32>>>()
        };
        check_format(&path, numbers(FORMAT_KEY).and_then(|mut format| format.pop()).unwrap_or(0))?;
        let checksums = numbers(CHECKSUMS_KEY).ok_or_else(|| damage(&path, "it has no checksums"))?;
        let revision = numbers(REVISION_KEY).and_then(|mut revision| revision.pop()).unwrap_or(0) as usize;
        let metadata =
            ArrowReaderMetadata::try_new(metadata.into(), ArrowReaderOptions::new()).map_err(malformed)?;
        Ok(Self { path, file, metadata, checksums, revision })
    }

    /// The declared columns that the stream had when the file was written, then the hidden ones.
    pub fn schema(&self) -> SchemaRef {
        of_revision(self.metadata.schema(), self.revision)
    }

    pub fn row_groups(&self) -> usize {
        self.metadata.metadata().num_row_groups()
    }

    /// The least and the greatest value in a row group. They are known for `_offset` and the event time.
    pub fn bounds(&self, row_group: usize, column: &str) -> Option<RangeInclusive<i64>> {
        let (index, _) = self.metadata.schema().fields().find(column)?;
        match self.metadata.metadata().row_groups().get(row_group)?.columns().get(index)?.statistics()? {
            Statistics::Int64(values) => Some(*values.min_opt()?..=*values.max_opt()?),
            _ => None,
        }
    }

    /// Every event, as it is stored.
    pub fn all(self) -> impl Iterator<Item = Result<RecordBatch>> {
        let schema = self.schema();
        let groups = (0..self.row_groups()).map(move |group| {
            self.read(group, &schema.fields().iter().map(|field| field.name().as_str()).collect_vec())
        });
        groups.flatten_ok().map(Result::flatten)
    }

    /// Reads those of `columns` that the file has, in the file's order.
    pub fn read(
        &self,
        row_group: usize,
        columns: &[&str],
    ) -> Result<impl Iterator<Item = Result<RecordBatch>> + Send + use<>> {
        let path = self.path.clone();
        let groups = self.metadata.metadata().row_groups();
        let group = groups
            .get(row_group)
            .ok_or_else(|| Error::internal(format!("{path} has no row group {row_group}")))?;
        let (mut indices, mut chunks) = (Vec::new(), Vec::new());
        let mut fields = self.metadata.schema().fields().to_vec();
        // Columns are flat, so fields and chunks correspond.
        for (index, (field, chunk)) in self.metadata.schema().fields().iter().zip(group.columns()).enumerate()
        {
            if columns.contains(&field.name().as_str()) {
                let (range, what) = (chunk.byte_range(), format!("column {}", field.name()));
                let checksum = self.checksums.get(row_group * group.num_columns() + index).copied();
                indices.push(index);
                if *field.data_type() == DataType::Utf8 && is_all_in_dictionary(chunk) {
                    let kind = DataType::Dictionary(DataType::Int32.into(), DataType::Utf8.into());
                    fields[index] = Field::clone(field).with_data_type(kind).into();
                }
                chunks.push((range.0, verified(&*self.file, &path, range, checksum, what)?));
            }
        }
        let schema = of_revision(&self.metadata.schema().project(&indices)?, self.revision);
        let options = ArrowReaderOptions::new().with_schema(Schema::new(fields).into());
        let batches = ArrowReaderMetadata::try_new(self.metadata.metadata().clone(), options)
            .and_then(|metadata| {
                ParquetRecordBatchReaderBuilder::new_with_metadata(Chunks(chunks), metadata)
                    .with_row_groups(vec![row_group])
                    .with_projection(ProjectionMask::roots(self.metadata.parquet_schema(), indices))
                    .with_batch_size(BATCH_ROWS)
                    .build()
            })
            .map_err(|error| damage(&path, error))?;
        Ok(batches.map(move |batch| {
            let (_, columns, rows) = batch.map_err(|error| damage(&path, error))?.into_parts();
            let columns = columns.into_iter().map(spelled_out).try_collect()?;
            let options = RecordBatchOptions::new().with_row_count(Some(rows));
            Ok(RecordBatch::try_new_with_options(schema.clone(), columns, &options)?)
        }))
    }
}

fn is_all_in_dictionary(chunk: &ColumnChunkMetaData) -> bool {
    chunk.page_encoding_stats_mask().is_some_and(|pages| pages.is_only(Encoding::RLE_DICTIONARY))
}

/// Parquet's own reader takes several times as long to copy short texts out of a dictionary.
fn spelled_out(column: ArrayRef) -> Result<ArrayRef> {
    let Some(coded) = column.as_dictionary_opt::<Int32Type>() else { return Ok(column) };
    Ok(Arc::new(words::look_up(coded.values().as_string(), coded.keys())?))
}
