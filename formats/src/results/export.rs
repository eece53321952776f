//! The streamed formats. Each batch becomes bytes at once, so a result of any size needs little memory.

use std::mem;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions, StringArray, StringBuilder};
use arrow::csv;
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use arrow::ipc::writer::StreamWriter;
use dovetail_shared_logic::meaning::is_unconstrained;
use dovetail_shared_logic::{Error, Result};
use parquet::arrow::ArrowWriter;
use parquet::basic::{Compression, ZstdLevel};
use parquet::errors::ParquetError;
use parquet::file::properties::WriterProperties;

use super::cells::{Cells, Text, write_value};

/// A Parquet row group is held in memory until it ends.
const ROW_GROUP_BYTES: usize = 32 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExportFormat {
    Csv,
    Ndjson,
    Arrow,
    Parquet,
}

impl ExportFormat {
    pub const ALL: [Self; 4] = [Self::Csv, Self::Ndjson, Self::Arrow, Self::Parquet];

    pub fn media_type(self) -> &'static str {
        match self {
            Self::Csv => "text/csv",
            Self::Ndjson => "application/x-ndjson",
            Self::Arrow => "application/vnd.apache.arrow.stream",
            Self::Parquet => "application/vnd.apache.parquet",
        }
    }

    /// Whether a column of this type goes out as the text that it has in JSON, for want of a form of its own.
    fn needs_text(self, data_type: &DataType) -> bool {
        matches!(self, Self::Csv) && (data_type.is_nested() || is_unconstrained(data_type))
    }
}

pub struct Export {
    /// The schema as written, with text in place of what the format cannot hold.
    schema: SchemaRef,
    format: ExportFormat,
    writer: Writer,
}

enum Writer {
    Csv { wrote_header: bool },
    Ndjson,
    Arrow(Box<StreamWriter<Vec<u8>>>),
    Parquet(Box<ArrowWriter<Vec<u8>>>),
}

impl Export {
    pub fn new(format: ExportFormat, schema: &Schema) -> Result<Self> {
        let fields = schema.fields().iter().map(|field| match field.data_type() {
            data_type if format.needs_text(data_type) => Field::new(field.name(), DataType::Utf8, true),
            _ => field.as_ref().clone().with_nullable(true),
        });
        let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
        let writer = match format {
            ExportFormat::Csv => Writer::Csv { wrote_header: false },
            ExportFormat::Ndjson => Writer::Ndjson,
            ExportFormat::Arrow => Writer::Arrow(Box::new(StreamWriter::try_new(Vec::new(), &schema)?)),
            ExportFormat::Parquet => {
                let properties = WriterProperties::builder()
                    .set_compression(Compression::ZSTD(ZstdLevel::default()))
                    .build();
                let writer = ArrowWriter::try_new(Vec::new(), schema.clone(), Some(properties));
                Writer::Parquet(Box::new(writer.map_err(not_parquet)?))
            }
        };
        Ok(Self { schema, format, writer })
    }

    /// Returns the bytes that are ready, which may be none.
    pub fn write(&mut self, batch: &RecordBatch) -> Result<Vec<u8>> {
        let batch = self.conform(batch)?;
        match &mut self.writer {
            Writer::Csv { wrote_header } => csv_lines(&batch, !mem::replace(wrote_header, true)),
            Writer::Ndjson => json_lines(&batch),
            Writer::Arrow(writer) => {
                writer.write(&batch)?;
                Ok(mem::take(writer.get_mut()))
            }
            Writer::Parquet(writer) => {
                writer.write(&batch).map_err(not_parquet)?;
                if writer.memory_size() > ROW_GROUP_BYTES {
                    writer.flush().map_err(not_parquet)?;
                }
                // The writer counts its own offsets, so what it has written may be taken away.
                Ok(mem::take(writer.inner_mut()))
            }
        }
    }

    /// Returns the last bytes.
    pub fn finish(self) -> Result<Vec<u8>> {
        match self.writer {
            Writer::Csv { wrote_header } => csv_lines(&RecordBatch::new_empty(self.schema), !wrote_header),
            Writer::Ndjson => Ok(Vec::new()),
            Writer::Arrow(writer) => Ok(writer.into_inner()?),
            Writer::Parquet(writer) => writer.into_inner().map_err(not_parquet),
        }
    }

    fn conform(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        let columns = batch.schema_ref().fields().iter().zip(batch.columns()).map(|(field, array)| {
            if self.format.needs_text(field.data_type()) {
                json_text(field, array)
            } else {
                Ok(array.clone())
            }
        });
        let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
        Ok(RecordBatch::try_new_with_options(self.schema.clone(), columns.collect::<Result<_>>()?, &options)?)
    }
}

fn csv_lines(batch: &RecordBatch, header: bool) -> Result<Vec<u8>> {
    let builder = csv::WriterBuilder::new().with_header(header);
    let mut out = Vec::new();
    builder.build(&mut out).write(batch)?;
    Ok(out)
}

fn json_lines(batch: &RecordBatch) -> Result<Vec<u8>> {
    let mut columns = Vec::new();
    for (field, array) in batch.schema_ref().fields().iter().zip(batch.columns()) {
        let mut label = if columns.is_empty() { Vec::new() } else { vec![b','] };
        write_value(field.name(), &mut label);
        label.push(b':');
        columns.push((label, Cells::new(field, array)?));
    }
    let mut out = Vec::new();
    for row in 0..batch.num_rows() {
        out.push(b'{');
        for (label, cells) in &mut columns {
            out.extend_from_slice(label);
            cells.write(row, &mut out);
        }
        out.extend_from_slice(b"}\n");
    }
    Ok(out)
}

fn json_text(field: &FieldRef, array: &ArrayRef) -> Result<ArrayRef> {
    if array.data_type().is_decimal() {
        let mut texts = Text::new(array)?;
        let texts = (0..array.len()).map(|row| array.is_valid(row).then(|| texts.of(row).to_owned()));
        return Ok(Arc::new(texts.collect::<StringArray>()));
    }
    let mut cells = Cells::new(field, array)?;
    let mut texts = StringBuilder::new();
    let mut scratch = Vec::new();
    for row in 0..array.len() {
        scratch.clear();
        cells.write(row, &mut scratch);
        texts.append_option((!cells.is_null(row)).then(|| String::from_utf8_lossy(&scratch)));
    }
    Ok(Arc::new(texts.finish()))
}

fn not_parquet(error: ParquetError) -> Error {
    Error::invalid(format!("Parquet cannot hold this result; cast the column at fault to TEXT: {error}"))
}

#[cfg(test)]
mod tests {
    use arrow::array::{Int64Array, ListArray};
    use arrow::datatypes::Int64Type;
    use bytes::Bytes;
    use parquet::arrow::arrow_reader::ParquetRecordBatchReader;

    use super::*;

    fn batch() -> RecordBatch {
        let numbers: ArrayRef = Arc::new(Int64Array::from(vec![Some(1), None]));
        let lists = ListArray::from_iter_primitive::<Int64Type, _, _>([Some([Some(1), Some(2)]), None]);
        RecordBatch::try_from_iter([("n", numbers), ("list", Arc::new(lists))]).unwrap()
    }

    fn export(format: ExportFormat, batches: usize) -> Vec<u8> {
        let mut export = Export::new(format, &batch().schema()).unwrap();
        let mut out: Vec<u8> = (0..batches).flat_map(|_| export.write(&batch()).unwrap()).collect();
        out.extend(export.finish().unwrap());
        out
    }

    #[test]
    fn csv_has_one_header_and_lists_as_json() {
        assert_eq!(export(ExportFormat::Csv, 0), b"n,list\n");
        assert_eq!(export(ExportFormat::Csv, 2), b"n,list\n1,\"[1,2]\"\n,\n1,\"[1,2]\"\n,\n");
    }

    #[test]
    fn ndjson_names_every_column() {
        assert_eq!(
            export(ExportFormat::Ndjson, 1),
            b"{\"n\":1,\"list\":[1,2]}\n{\"n\":null,\"list\":null}\n"
        );
    }

    #[test]
    fn the_pieces_of_a_parquet_export_make_one_file() {
        let file = Bytes::from(export(ExportFormat::Parquet, 3));
        let batches = ParquetRecordBatchReader::try_new(file, 2).unwrap();
        assert_eq!(batches.map(Result::unwrap).collect::<Vec<_>>(), [batch(), batch(), batch()]);
    }
}
