//! The changes that wait to be stored, and the long values that updates leave out of them.
//!
//! Such a value is taken from the row's last change among these, or else from the stream's current row.

use std::collections::HashMap;

use arrow::array::ArrayRef;
use dovetail_shared_logic::Result;
use futures::TryStreamExt;
use itertools::Itertools;

use super::Source;
use super::copy::text;
use super::pgoutput::{Cell, Tuple};

#[derive(Default)]
pub(super) struct Changes {
    rows: Vec<Row>,
    pub bytes: usize,
}

struct Row {
    cells: Tuple,
    /// The time in milliseconds, if it is a deletion.
    deleted_at: Option<i64>,
    /// The row as it was, with at least its key, if that is known to differ.
    before: Option<Tuple>,
}

fn values(cells: &[Cell]) -> impl Iterator<Item = Option<&str>> {
    cells.iter().map(|cell| if let Cell::Text(text) = cell { Some(text.as_str()) } else { None })
}

impl Changes {
    pub(super) fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// The tuples have the source's [sent](Source::sent) columns.
    pub(super) fn add(&mut self, key: &[usize], old: Option<Tuple>, mut new: Option<Tuple>, time: i64) {
        for (cell, was) in new.iter_mut().flatten().zip(old.iter().flatten()) {
            if *cell == Cell::Unchanged && *was != Cell::Null {
                cell.clone_from(was);
            }
        }
        let before = old.filter(|old| {
            new.as_ref().is_none_or(|new| key.iter().any(|&column| old[column] != new[column]))
        });
        let deletion = before.clone().map(|cells| Row { cells, deleted_at: Some(time), before: None });
        for row in deletion.into_iter().chain(new.map(|cells| Row { cells, deleted_at: None, before })) {
            self.bytes +=
                values(&row.cells).map(|value| size_of::<Cell>() + value.map_or(0, str::len)).sum::<usize>();
            self.rows.push(row);
        }
    }

    /// `None` if a value is nowhere to be found, as when its row has been erased from the stream.
    pub(super) async fn into_records(mut self, source: &Source) -> Result<Option<Vec<u8>>> {
        if self.rows.iter().any(|row| row.cells.contains(&Cell::Unchanged)) && !self.complete(source).await? {
            return Ok(None);
        }
        let mut records = Vec::new();
        self.rows.iter().for_each(|row| source.record(values(&row.cells), row.deleted_at, &mut records));
        Ok(Some(records))
    }

    async fn complete(&mut self, source: &Source) -> Result<bool> {
        // For each row that lacks a value, the last before it with the key that it had.
        let (key, mut last, mut gaps) = (source.key(), HashMap::new(), Vec::new());
        let key_of = |cells: &Tuple| key.iter().map(|&column| cells[column].clone()).collect_vec();
        let mut unknown = Vec::new();
        for (index, row) in self.rows.iter().enumerate().filter(|(_, row)| row.deleted_at.is_none()) {
            if row.cells.contains(&Cell::Unchanged) {
                let was = row.before.as_ref().unwrap_or(&row.cells);
                let earlier = last.get(&key_of(was)).copied();
                if earlier.is_none() {
                    source.record(values(was), Some(0), &mut unknown);
                }
                gaps.push((index, earlier));
            }
            last.insert(key_of(&row.cells), index);
        }

        let wanted = source.decode(&unknown)?;
        let digests = source.digests(&wanted, &key)?;
        let mut stored: HashMap<_, Option<Tuple>> = digests.iter().map(|&digest| (digest, None)).collect();
        if !stored.is_empty() {
            let snapshot = source.host().caught_up(vec![source.stream.id]).await?;
            let mut current = source.current(&snapshot, Some(&wanted)).await?;
            while let Some(rows) = current.try_next().await? {
                for (row, digest) in source.digests(&rows, &key)?.iter().enumerate() {
                    let cell = |values: &ArrayRef| {
                        if values.is_null(row) { Ok(Cell::Null) } else { text(values, row).map(Cell::Text) }
                    };
                    if let Some(found) = stored.get_mut(digest) {
                        *found = Some(rows.columns().iter().map(cell).try_collect()?);
                    }
                }
            }
        }

        let mut digests = digests.iter();
        for (index, earlier) in gaps {
            let (before, rest) = self.rows.split_at_mut(index);
            let was =
                earlier.map(|earlier| &before[earlier].cells).or_else(|| stored[digests.next()?].as_ref());
            let Some(was) = was else { return Ok(false) };
            rest[0]
                .cells
                .iter_mut()
                .zip(was)
                .filter(|(cell, _)| **cell == Cell::Unchanged)
                .for_each(|(cell, was)| cell.clone_from(was));
        }
        Ok(true)
    }
}
