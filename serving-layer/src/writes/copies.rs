//! `INSERT` and `CREATE TABLE … AS`: the rows of a query at one position, stored as one load.

use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::Schema;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use dovetail_query::Answer;
use dovetail_shared_logic::catalog::{Frozen, Stream};
use dovetail_shared_logic::{Error, Result};
use futures::StreamExt;
use itertools::Itertools;

use super::loads::Loads;
use crate::host::names::find_open_stream;
use crate::host::position::ReplyPosition;
use crate::host::{Host, blocking};

pub(crate) struct Copies {
    pub(crate) host: Arc<Host>,
    pub(crate) loads: Arc<Loads>,
}

impl Copies {
    /// The query's columns fill the `named` ones, or else the first of those that are not computed.
    pub(crate) async fn insert(
        &self,
        stream: &str,
        named: &[String],
        answer: Answer,
    ) -> Result<(u64, ReplyPosition)> {
        let stream = find_open_stream(&*self.host.catalog()?, stream)?.clone();
        let given = answer.rows.schema();
        let names = targets(&stream, named, given.fields().len())?;
        let fields =
            given.fields().iter().zip(names).map(|(field, name)| field.as_ref().clone().with_name(name));
        let schema = Arc::new(Schema::new(fields.collect_vec()));
        let renamed = schema.clone();
        let rows = answer.rows.map(move |rows| {
            let (_, columns, count) = rows?.into_parts();
            let options = RecordBatchOptions::new().with_row_count(Some(count));
            Ok(RecordBatch::try_new_with_options(renamed.clone(), columns, &options)?)
        });
        self.loads.store(Box::pin(RecordBatchStreamAdapter::new(schema, rows)), &stream, None).await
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

fn targets<'a>(stream: &'a Stream, named: &'a [String], given: usize) -> Result<Vec<&'a String>> {
    let sent = stream
        .columns
        .iter()
        .filter(|column| column.computed.is_none())
        .map(|column| &column.name)
        .collect_vec();
    let refuse = |fault: String| {
        Err(Error::invalid(format!(
            "{fault}: the columns that {} takes are {}",
            stream.name,
            sent.iter().join(", ")
        )))
    };
    if let Some(name) = named.iter().find(|name| !sent.contains(name)) {
        refuse(format!("INSERT cannot fill {name}"))
    } else if let Some(name) = named.iter().duplicates().next() {
        refuse(format!("INSERT names {name} twice"))
    } else if named.is_empty() && given <= sent.len() {
        Ok(sent[..given].to_vec())
    } else if named.len() == given {
        Ok(named.iter().collect())
    } else {
        let wanted = if named.is_empty() { sent.len() } else { named.len() };
        refuse(format!("INSERT has {given} values in a row, for {wanted} columns"))
    }
}
