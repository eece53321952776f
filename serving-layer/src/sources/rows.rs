//! A source's rows as change records, as typed values, and as the stream has them now.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::{cast, concat_batches};
use arrow::row::{RowConverter, SortField};
use datafusion::common::utils::SingleRowListArrayBuilder;
use datafusion::execution::SendableRecordBatchStream;
use dovetail_formats::results::write_value;
use dovetail_formats::{Format, OnError};
use dovetail_query::Request;
use dovetail_shared_logic::catalog::Column;
use dovetail_shared_logic::meaning::Audience;
use dovetail_shared_logic::{Result, statement};
use dovetail_storage::snapshot::Snapshot;
use itertools::Itertools;
use twox_hash::XxHash3_128;

use super::Source;
use crate::reads::queries::quoted;

impl Source {
    /// The columns that come from the table. A row of the source has a value for each.
    pub(super) fn sent(&self) -> impl Iterator<Item = &Column> {
        self.stream.columns.iter().filter(|column| column.computed.is_none())
    }

    /// The indexes of the key among those.
    pub(super) fn key(&self) -> Vec<usize> {
        self.sent().positions(|column| self.stream.key().contains(&column.name)).collect()
    }

    /// Appends a line that sets a row, or with a time in milliseconds, deletes it.
    pub(super) fn record<'a>(
        &self,
        row: impl Iterator<Item = Option<&'a str>>,
        deleted_at: Option<i64>,
        out: &mut Vec<u8>,
    ) {
        let opening = deleted_at
            .map_or(r#"{"op":"u","after":"#.into(), |time| format!(r#"{{"op":"d","ts_ms":{time},"before":"#));
        out.extend_from_slice(opening.as_bytes());
        for (index, (column, value)) in self.sent().zip(row).enumerate() {
            out.push(if index == 0 { b'{' } else { b',' });
            write_value(&column.name, out);
            out.push(b':');
            write_value(&value, out);
        }
        out.extend_from_slice(b"}}\n");
    }

    /// The sent columns of some records.
    pub(super) fn decode(&self, records: &[u8]) -> Result<RecordBatch> {
        let decoded = self.decoder.decode(Format::Json, records.to_vec().into(), OnError::Refuse)?;
        let sent = self.stream.columns.iter().positions(|column| column.computed.is_none()).collect_vec();
        Ok(concat_batches(&self.stream.decoded_schema(), &decoded.events)?.project(&sent)?)
    }

    /// A digest of these `columns` of each row, which is the same for a row that was decoded and one that was read.
    pub(super) fn digests(&self, rows: &RecordBatch, columns: &[usize]) -> Result<Vec<u128>> {
        let types = self.sent().map(|column| column.kind.data_type()).collect_vec();
        let values: Vec<ArrayRef> =
            columns.iter().map(|&column| cast(rows.column(column), &types[column])).try_collect()?;
        let converter =
            RowConverter::new(columns.iter().map(|&column| SortField::new(types[column].clone())).collect())?;
        Ok(converter.convert_columns(&values)?.iter().map(|row| XxHash3_128::oneshot(row.data())).collect())
    }

    /// The sent columns of the stream's current rows: all, or at least those with the keys of `like`.
    pub(super) async fn current(
        &self,
        snapshot: &Arc<Snapshot>,
        like: Option<&RecordBatch>,
    ) -> Result<SendableRecordBatchStream> {
        let names = self.sent().map(|column| quoted(&column.name)).collect_vec();
        let (mut sql, mut params) = (
            format!("SELECT {} FROM {} WHERE true", names.join(", "), quoted(&self.stream.name)),
            Vec::new(),
        );
        for (column, rows) in self.key().into_iter().cartesian_product(like) {
            params.push(SingleRowListArrayBuilder::new(rows.column(column).clone()).build_list_scalar());
            sql += &format!(" AND {} = ANY (${})", names[column], params.len());
        }
        let request =
            Request { params, audience: Audience::Columns, ..Request::new(statement::parse(&sql)?) };
        Ok(self.host().engine.query(snapshot, request).await?.rows)
    }
}
