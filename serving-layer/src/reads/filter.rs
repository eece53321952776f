//! The filters of a view's URL: as SQL for reading the view, and as a test of the rows that its feed sends.

use std::collections::{BTreeMap, BTreeSet};

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::{filter_record_batch, or};
use datafusion::common::ScalarValue;
use dovetail_shared_logic::meaning::equals;
use dovetail_shared_logic::{Error, Result};

use crate::reads::queries::{quoted, select_all};

/// The values that each filtered column may have, as they were written.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct Filter(BTreeMap<String, BTreeSet<String>>);

impl Filter {
    pub(crate) fn allow(&mut self, column: String, value: String) {
        self.0.entry(column).or_default().insert(value);
    }

    /// The query for the rows that pass, and its parameters. Names are quoted, so nothing is read as SQL.
    pub(crate) fn query(&self, view: &str) -> (String, Vec<ScalarValue>) {
        let (mut sql, mut params) = (select_all(view), Vec::new());
        for (index, (column, values)) in self.0.iter().enumerate() {
            let test = |value: &String| {
                params.push(ScalarValue::Utf8(Some(value.clone())));
                format!("{} = ${}", quoted(column), params.len())
            };
            let any = values.iter().map(test).collect::<Vec<_>>().join(" OR ");
            sql += if index == 0 { " WHERE " } else { " AND " };
            sql += &if values.len() > 1 { format!("({any})") } else { any };
        }
        (sql, params)
    }

    /// The rows that [`Self::query`] would return from among these.
    pub(crate) fn apply(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        let mut rows = rows.clone();
        for (name, values) in &self.0 {
            let unknown = || Error::invalid(format!("the view has no column {name:?} to filter by"));
            let column = rows.schema_ref().index_of(name).map_err(|_| unknown())?;
            let mut passed = BooleanArray::from(vec![false; rows.num_rows()]);
            for value in values {
                passed = or(&passed, &equals(&rows, column, value)?)?;
            }
            rows = filter_record_batch(&rows, &passed)?;
        }
        Ok(rows)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn filters_become_parameters_under_quoted_names() {
        let mut filter = Filter::default();
        for (column, value) in [("k", "a'"), ("x\" OR true", "1"), ("k", "b")] {
            filter.allow(column.into(), value.into());
        }
        let (sql, params) = filter.query("v");
        assert_eq!(sql, r#"SELECT * FROM "v" WHERE ("k" = $1 OR "k" = $2) AND "x"" OR true" = $3"#);
        assert_eq!(params, ["a'", "b", "1"].map(ScalarValue::from));
    }
}
