//! Telling the events of a keyed stream that count from those that others have replaced.

use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch};
use itertools::Itertools;

use super::{CompiledView, define};
use crate::catalog::{Catalog, Mode, Stream, ViewId};
use crate::operators::pipeline::Step;
use crate::state::{Latest, Stack};
use crate::{Environment, Error, Result};

pub struct Winners {
    /// Its first part is to be filled with all the stream's events.
    pub view: Arc<CompiledView>,
    latest: Latest,
    /// Those of an entry of that part.
    columns: Vec<String>,
}

impl Winners {
    pub fn new(environment: &Environment, catalog: &Catalog, stream: &Stream) -> Result<Self> {
        let query = format!("SELECT count(*) FROM \"{}\"", stream.name);
        let view = define(environment, catalog, ViewId(0), &stream.name, &query, Some(Mode::Lambda))?;
        let view = CompiledView::new(environment, catalog, &Arc::new(view))?;
        let part = &view.parts[0];
        let Some(Step::Pick(columns)) =
            part.routes.first().and_then(|(_, steps)| steps.first()).map(Arc::as_ref)
        else {
            return Err(Error::internal(
                "the first part of a view on a keyed stream does not take its events",
            ));
        };
        let types = part.merger.layout().schema.fields().iter().map(|field| field.data_type().clone());
        let (ranking, highest_wins) = stream.ranking();
        let latest = Latest::new(types.collect(), stream.key().len(), ranking.len(), highest_wins)?;
        Ok(Self { columns: columns.clone(), latest, view: Arc::new(view) })
    }

    /// Marks the events that count, a deletion among them, given that part.
    pub fn among(&self, part: &Stack, events: &RecordBatch) -> Result<BooleanArray> {
        let indexes: Vec<_> =
            self.columns.iter().map(|name| events.schema_ref().index_of(name)).try_collect()?;
        self.latest.count_in(part, &events.project(&indexes)?)
    }
}
