//! Revisions: the definitions that a stream has had, so that an event stored under any of them can be read.
//!
//! Every stored batch of events says which revision it has. Reading takes it through the later steps:
//!
//! ```text
//! revision 0   shop TEXT    amount TEXT      junk INT     then RENAME COLUMN shop TO store
//! revision 1   store TEXT   amount TEXT      junk INT     then DROP COLUMN junk
//! revision 2   store TEXT   amount TEXT                   then ALTER COLUMN amount TYPE DECIMAL(8, 2)
//! revision 3   store TEXT   amount DECIMAL   tier INT     the current one
//! ```
//!
//! `ADD COLUMN` makes no revision: the column goes to the end, and a batch shows by itself that it lacks it.

use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use serde::{Deserialize, Serialize};

use super::{Column, Stream, StreamOptions};

/// In the metadata of a batch's schema. A batch without it is of revision 0.
const KEY: &str = "dovetail.revision";

/// A definition as it last stood, and the step that ended it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revision {
    pub columns: Vec<Column>,
    pub options: StreamOptions,
    pub step: Step,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Step {
    /// Each column keeps its index and its values. Names, options or constraints have changed.
    Keep,
    Drop {
        index: usize,
    },
    Retype {
        index: usize,
        /// An expression over the columns before the step.
        using: Option<String>,
    },
}

impl Revision {
    /// The index here of the column that has `index` after the step, if its values are the same.
    fn origin(&self, index: usize) -> Option<usize> {
        let origin = match self.step {
            Step::Drop { index: dropped } if index >= dropped => index + 1,
            Step::Retype { index: retyped, .. } if index == retyped => return None,
            _ => index,
        };
        (origin < self.columns.len()).then_some(origin)
    }
}

pub fn revision_of(schema: &Schema) -> usize {
    schema.metadata().get(KEY).and_then(|revision| revision.parse().ok()).unwrap_or(0)
}

pub fn of_revision(schema: &Schema, revision: usize) -> SchemaRef {
    let metadata = (revision > 0).then(|| (KEY.to_owned(), revision.to_string()));
    Arc::new(Schema::new_with_metadata(schema.fields().clone(), metadata.into_iter().collect()))
}

impl Stream {
    pub fn revision(&self) -> usize {
        self.revisions.len()
    }

    /// The definition as it last stood under `revision`.
    pub fn at(&self, revision: usize) -> Self {
        let mut stream = self.clone();
        if let Some(Revision { columns, options, .. }) = stream.revisions.drain(revision..).next() {
            (stream.columns, stream.options) = (columns, options);
        }
        stream
    }

    /// How many columns were dropped before `revision`.
    pub fn dropped_before(&self, revision: usize) -> usize {
        self.revisions
            .iter()
            .take(revision)
            .filter(|earlier| matches!(earlier.step, Step::Drop { .. }))
            .count()
    }

    /// The names that a column has had with the values that it has now, each with its revision, newest first.
    fn lineage<'a>(&'a self, name: &'a str) -> impl Iterator<Item = (usize, &'a str)> {
        let index = self.columns.iter().position(|column| column.name == name);
        let earlier = self.revisions.iter().enumerate().rev().scan(index, |index, (number, revision)| {
            let origin = revision.origin((*index)?)?;
            *index = Some(origin);
            Some((number, revision.columns[origin].name.as_str()))
        });
        [(self.revision(), name)].into_iter().chain(earlier)
    }

    /// What events of `revision` call a declared column, if they hold its values as they are now.
    pub fn name_in<'a>(&'a self, revision: usize, name: &'a str) -> Option<&'a str> {
        self.lineage(name).find(|&(number, _)| number == revision).map(|(_, name)| name)
    }

    /// Stands for a column's values. It survives a change of name, and no change of type.
    pub fn identity(&self, name: &str) -> String {
        let first = self.column(name).and_then(|_| self.lineage(name).last());
        let (revision, name) = first.unwrap_or((0, name));
        format!("{name:?}@{revision}")
    }
}
