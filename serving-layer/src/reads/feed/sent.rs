//! The rows that an audience holds, as the JSON that it was sent.
//!
//! Merging a view's state may change the last digits of a float, with no event to cause it. A change must still
//! remove the row as it was sent, or the reader would not find it:
//!
//! ```text
//! sent ["a",0.6000000000000001]    state after a merge ["a",0.6]    then an event adds 1
//! removed ["a",0.6000000000000001], added ["a",1.6]
//! ```

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use arrow::array::RecordBatch;
use dovetail_formats::results::Rows;
use dovetail_shared_logic::{Error, Result};
use serde_json::value::RawValue;

use crate::host::limits::Limits;

#[derive(Clone)]
pub(super) struct Sent {
    /// The columns that tell rows apart. Without them, a row is its own key.
    key_columns: Option<Vec<usize>>,
    rows: HashMap<Arc<str>, Vec<Arc<str>>>,
}

struct Row {
    key: Arc<str>,
    json: Arc<str>,
}

pub(super) struct Edit {
    removed: Vec<Row>,
    added: Vec<Row>,
}

impl Sent {
    /// The rows of a `snapshot` event.
    pub(super) fn new(key_columns: Option<Vec<usize>>, snapshot: &str) -> Result<Self> {
        let mut sent = Self { key_columns, rows: HashMap::new() };
        let added = sent.parse(rows_in(&fields(snapshot)?))?;
        sent.apply(Edit { removed: Vec::new(), added });
        Ok(sent)
    }

    /// A `snapshot` event with these rows in place of its own, in the same order.
    pub(super) fn restate(&self, snapshot: &str) -> Result<String> {
        let (fields, mut left) = (fields(snapshot)?, self.rows.clone());
        let fresh = self.parse(rows_in(&fields))?;
        let mut rows: Vec<_> = fresh.iter().filter_map(|row| left.get_mut(&row.key)?.pop()).collect();
        rows.extend(left.into_values().flatten());
        let rows = RawValue::from_string(format!("[{}]", rows.join(","))).map_err(unreadable)?;
        let mut fields: BTreeMap<&str, &RawValue> = fields;
        fields.insert("rows", &rows);
        serde_json::to_string(&fields).map_err(unreadable)
    }

    /// The edit that leaves exactly the rows of the list `whole`.
    pub(super) fn replace_all(&self, whole: &str) -> Result<Edit> {
        let mut held: Vec<_> = self.rows.keys().flat_map(|key| self.under(key)).collect();
        held.sort_unstable_by(|a, b| a.json.cmp(&b.json));
        Ok(Edit::between(held, self.parse(whole)?))
    }

    /// The edit that puts the rows `added` in place of those that were sent for the rows `removed`. `None` if
    /// those cannot be told, for want of a key.
    pub(super) fn replace(&self, removed: &str, added: &str) -> Result<Option<Edit>> {
        let (removed, added) = (self.parse(removed)?, self.parse(added)?);
        if self.key_columns.is_none() {
            let is_held = |(json, count): (&Arc<str>, &usize)| {
                self.rows.get(json).is_some_and(|rows| rows.len() >= *count)
            };
            return Ok(counts(&removed).iter().all(is_held).then_some(Edit { removed, added }));
        }
        let mut seen = HashSet::new();
        let keys = removed.iter().chain(&added).map(|row| &row.key).filter(|&key| seen.insert(key));
        let held = keys.flat_map(|key| self.under(key)).collect();
        Ok(Some(Edit::between(held, added)))
    }

    pub(super) fn apply(&mut self, edit: Edit) {
        for Row { key, json } in edit.removed {
            let Some(rows) = self.rows.get_mut(&key) else { continue };
            if let Some(index) = rows.iter().position(|row| *row == json) {
                rows.swap_remove(index);
            }
            if rows.is_empty() {
                self.rows.remove(&key);
            }
        }
        for Row { key, json } in edit.added {
            self.rows.entry(key).or_insert_with(|| Vec::with_capacity(1)).push(json);
        }
    }

    fn under<'a>(&'a self, key: &'a Arc<str>) -> impl Iterator<Item = Row> + 'a {
        self.rows.get(key).into_iter().flatten().map(|json| Row { key: key.clone(), json: json.clone() })
    }

    fn parse(&self, list: &str) -> Result<Vec<Row>> {
        let row = |json: &str| {
            let json = Arc::<str>::from(json);
            let Some(columns) = &self.key_columns else { return Ok(Row { key: json.clone(), json }) };
            let cells = items(&json)?;
            let key: Vec<_> = columns.iter().filter_map(|&column| cells.get(column).copied()).collect();
            Ok(Row { key: key.join(",").into(), json })
        };
        items(list)?.into_iter().map(row).collect()
    }
}

impl Edit {
    /// Leaves out the rows that are on both sides.
    fn between(mut removed: Vec<Row>, mut added: Vec<Row>) -> Self {
        let (in_removed, in_added) = (counts(&removed), counts(&added));
        for (rows, mut others) in [(&mut removed, in_added), (&mut added, in_removed)] {
            rows.retain(|row| {
                let twins = others.get_mut(&row.json).filter(|twins| **twins > 0);
                twins.map(|twins| *twins -= 1).is_none()
            });
        }
        Self { removed, added }
    }

    /// The removed and the added rows, as JSON.
    pub(super) fn lists(&self) -> [String; 2] {
        let list = |rows: &Vec<Row>| rows.iter().map(|row| &*row.json).collect::<Vec<_>>().join(",");
        [&self.removed, &self.added].map(|rows| format!("[{}]", list(rows)))
    }
}

fn counts(rows: &[Row]) -> HashMap<Arc<str>, usize> {
    let mut counts = HashMap::new();
    rows.iter().for_each(|row| *counts.entry(row.json.clone()).or_default() += 1);
    counts
}

/// Rows as a JSON list, within the limits of a result.
pub(super) fn list(rows: &RecordBatch, limits: &Limits) -> Result<String> {
    let mut json = Vec::new();
    let mut list = Rows::open(&mut json, limits.result_rows, limits.result_bytes);
    list.write(rows)?;
    list.close();
    text(json)
}

pub(super) fn text(json: Vec<u8>) -> Result<String> {
    String::from_utf8(json).map_err(unreadable)
}

fn items(list: &str) -> Result<Vec<&str>> {
    let items: Vec<&RawValue> = serde_json::from_str(list).map_err(unreadable)?;
    Ok(items.into_iter().map(RawValue::get).collect())
}

fn fields(snapshot: &str) -> Result<BTreeMap<&str, &RawValue>> {
    serde_json::from_str(snapshot).map_err(unreadable)
}

fn rows_in<'a>(fields: &BTreeMap<&str, &'a RawValue>) -> &'a str {
    fields.get("rows").map_or("", |rows| rows.get())
}

fn unreadable(error: impl std::fmt::Display) -> Error {
    Error::internal(format!("a feed's rows are not valid JSON: {error}"))
}
