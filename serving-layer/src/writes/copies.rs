//! `INSERT` and `CREATE TABLE … AS`: the rows of a query at one position, stored all or none.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, RecordBatchOptions};
use arrow::compute::{cast, concat_batches};
use arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::ScalarValue;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use dovetail_query::Answer;
use dovetail_shared_logic::catalog::{Column, ColumnType, Frozen, Stream, timestamp_type};
use dovetail_shared_logic::meaning::{Zone, read_value};
use dovetail_shared_logic::{Error, Result};
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;

use super::ingest::Ingest;
use super::loads::Loads;
use super::staging::{self, Staged};
use crate::host::names::find_open_stream;
use crate::host::position::ReplyPosition;
use crate::host::{Host, blocking};

pub(crate) struct Copies {
    pub(crate) host: Arc<Host>,
    pub(crate) ingest: Arc<Ingest>,
    pub(crate) loads: Arc<Loads>,
}

/// The columns of a stream that a statement fills.
#[derive(Clone)]
pub(crate) struct Destination {
    pub stream: Arc<Stream>,
    pub columns: Vec<Column>,
    /// The session's.
    zone: Zone,
}

impl Copies {
    /// The `named` columns, or else those that are not computed. If rows have a known number of values, the first so many.
    pub(crate) fn destination(
        &self,
        stream: &str,
        named: &[String],
        given: Option<usize>,
        zone: Zone,
    ) -> Result<Destination> {
        let stream = find_open_stream(&*self.host.catalog()?, stream)?.clone();
        Ok(Destination { columns: targets(&stream, named, given)?, stream, zone })
    }

    /// Stores any number of rows as a load.
    pub(crate) async fn load(&self, to: Destination, answer: Answer) -> Result<(u64, ReplyPosition)> {
        let (schema, stream) =
            (to.named(RecordBatch::new_empty(answer.rows.schema()))?.schema(), to.stream.clone());
        let rows = answer.rows.map(move |rows| Ok(to.named(rows?)?));
        self.loads.store(Box::pin(RecordBatchStreamAdapter::new(schema, rows)), &stream, None).await
    }

    /// Checks as many rows as one request may have.
    pub(crate) async fn stage_all(&self, to: &Destination, mut answer: Answer) -> Result<Staged> {
        let (mut batches, mut bytes, limit) = (Vec::new(), 0, self.host.options.limits.request_bytes);
        let mut memory = self.host.allowances.ingest_memory.empty_share();
        while let Some(rows) = answer.rows.try_next().await? {
            bytes += rows.get_array_memory_size();
            if bytes > limit {
                return Err(staging::too_large(limit));
            }
            memory.grow_to(bytes)?;
            batches.push(rows);
        }
        drop(memory);
        self.stage(to, concat_batches(&answer.rows.schema(), &batches)?).await
    }

    pub(crate) async fn stage(&self, to: &Destination, rows: RecordBatch) -> Result<Staged> {
        self.ingest.stage(to.stream.clone(), to.named(rows)?).await
    }

    /// Makes a table of `answer`, which `query` gave under the manifest of this number.
    pub(crate) async fn freeze(
        &self,
        name: &str,
        query: &str,
        manifest: u64,
        answer: Answer,
    ) -> Result<(u64, ReplyPosition)> {
        let Answer { rows, position, columns, .. } = answer;
        let frozen = Frozen { query: query.to_owned(), manifest, position, nuances: Default::default() };
        let name = name.to_owned();
        let reserve = move |host: &Host| {
            let mut planned = None;
            let reserved = host.storage.manifests.commit(|manifest| {
                let change = planned.insert(manifest.catalog.plan_table(&name, &columns, frozen.clone())?);
                dovetail_formats::check(change)?;
                // The load defines the table when it lands.
                Arc::make_mut(&mut manifest.catalog).last_id = change.last_id();
                Ok(())
            });
            reserved.map_err(Error::harmless)?;
            Ok(planned.unwrap_or_default())
        };
        let change = blocking(&self.host, reserve).await?;
        let table = change.new_streams().next().cloned();
        self.loads
            .store(rows, &*table.ok_or_else(|| Error::internal("no table was planned"))?, Some(change))
            .await
    }
}

impl Destination {
    /// `rows` under the names of the columns. A time that names no zone is in the session's, if that has one.
    fn named(&self, rows: RecordBatch) -> Result<RecordBatch> {
        let (schema, mut columns, count) = rows.into_parts();
        let mut fields = Vec::new();
        for ((field, values), column) in schema.fields().iter().zip(&mut columns).zip(&self.columns) {
            let is_local = matches!(
                values.data_type(),
                DataType::Utf8 | DataType::Date32 | DataType::Timestamp(_, None)
            );
            if column.kind == ColumnType::Timestamp && is_local && self.zone != Zone::UTC {
                *values = in_zone(values, self.zone)?;
            }
            fields.push(
                Field::clone(field)
                    .with_name(&column.name)
                    .with_data_type(values.data_type().clone())
                    .with_nullable(true),
            );
        }
        let options = RecordBatchOptions::new().with_row_count(Some(count));
        Ok(RecordBatch::try_new_with_options(Arc::new(Schema::new(fields)), columns, &options)?)
    }
}

fn in_zone(times: &ArrayRef, zone: Zone) -> Result<ArrayRef> {
    let (texts, null) = (cast(times, &DataType::Utf8)?, ScalarValue::try_new_null(&timestamp_type())?);
    let read =
        |text: Option<&str>| text.map_or(Ok(null.clone()), |text| read_value(text, &timestamp_type(), zone));
    let instants: Vec<_> = texts.as_string::<i32>().iter().map(read).try_collect()?;
    Ok(if instants.is_empty() { null.to_array_of_size(0) } else { ScalarValue::iter_to_array(instants) }?)
}

fn targets(stream: &Stream, named: &[String], given: Option<usize>) -> Result<Vec<Column>> {
    let sent = stream.columns.iter().filter(|column| column.computed.is_none()).cloned().collect_vec();
    let refuse = |fault: String| {
        let names = sent.iter().map(|column| &column.name).join(", ");
        Error::invalid(format!("{fault}: the columns that {} takes are {names}", stream.name))
    };
    if let Some(name) = named.iter().duplicates().next() {
        return Err(refuse(format!("the statement names {name} twice")));
    }
    let find = |name: &String| {
        sent.iter()
            .find(|column| column.name == *name)
            .cloned()
            .ok_or_else(|| refuse(format!("the statement cannot fill {name}")))
    };
    let columns: Vec<_> = match named {
        [] => sent.iter().take(given.unwrap_or(usize::MAX)).cloned().collect(),
        named => named.iter().map(find).try_collect()?,
    };
    match given.filter(|&given| given != columns.len()) {
        Some(given) => {
            Err(refuse(format!("INSERT has {given} values in a row, for {} columns", columns.len())))
        }
        None => Ok(columns),
    }
}
