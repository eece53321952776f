//! Rows as one JSON list, which is built in memory, and so has limits.

use arrow::array::RecordBatch;
use bytesize::ByteSize;
use dovetail_shared_logic::{Error, ErrorKind, Result};

use super::cells::Cells;
use crate::rows::Extra;

/// Writes a list of rows, each a list of cells.
pub struct Rows<'a> {
    out: &'a mut Vec<u8>,
    written: usize,
    most_rows: usize,
    most_bytes: usize,
}

impl<'a> Rows<'a> {
    pub fn open(out: &'a mut Vec<u8>, most_rows: usize, most_bytes: usize) -> Self {
        out.push(b'[');
        Self { out, written: 0, most_rows, most_bytes }
    }

    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        let columns = batch.schema_ref().fields().iter().zip(batch.columns());
        let mut columns =
            columns.map(|(field, array)| Cells::new(field, array)).collect::<Result<Vec<_>>>()?;
        for row in 0..batch.num_rows() {
            if self.written == self.most_rows {
                return Err(too_large(format_args!("{} rows (--max-result-rows)", self.most_rows)));
            }
            self.out.extend_from_slice(if self.written == 0 { b"[" } else { b",[" });
            for (index, cells) in columns.iter_mut().enumerate() {
                if index > 0 {
                    self.out.push(b',');
                }
                cells.write(row, self.out);
            }
            self.out.push(b']');
            self.written += 1;
            if self.out.len() > self.most_bytes {
                return Err(too_large(format_args!(
                    "{} (--max-result-size)",
                    ByteSize::b(self.most_bytes as u64)
                )));
            }
        }
        Ok(())
    }

    /// The length of the buffer, with whatever came before the list.
    pub fn bytes(&self) -> usize {
        self.out.len()
    }

    pub fn close(self) {
        self.out.push(b']');
    }
}

/// Each row as a JSON object, with its values as a list would have them.
pub fn objects(rows: &RecordBatch) -> Result<Vec<String>> {
    let mut columns = Vec::new();
    for (field, values) in rows.schema_ref().fields().iter().zip(rows.columns()) {
        let comma = if columns.is_empty() { "" } else { "," };
        columns.push((format!("{comma}{}", Extra::key(field.name())), Cells::new(field, values)?));
    }
    let object = |row| {
        let mut object = vec![b'{'];
        for (lead, cells) in &mut columns {
            object.extend_from_slice(lead.as_bytes());
            cells.write(row, &mut object);
        }
        object.push(b'}');
        String::from_utf8(object).map_err(|error| Error::internal(error.to_string()))
    };
    (0..rows.num_rows()).map(object).collect()
}

fn too_large(limit: std::fmt::Arguments) -> Error {
    let message = format!(
        "a JSON reply holds at most {limit}; add a LIMIT, or ask for CSV, NDJSON, Arrow or Parquet with the \
         Accept header"
    );
    Error::new(ErrorKind::TooLarge, message)
}

#[cfg(test)]
mod tests {
    use datafusion::prelude::SessionContext;

    use super::*;

    async fn rows_of(query: &str) -> String {
        let context = SessionContext::new();
        let mut out = Vec::new();
        let mut rows = Rows::open(&mut out, usize::MAX, usize::MAX);
        for batch in context.sql(query).await.unwrap().collect().await.unwrap() {
            rows.write(&batch).unwrap();
        }
        rows.close();
        String::from_utf8(out).unwrap()
    }

    #[tokio::test]
    async fn values_that_a_json_number_would_lose_are_kept() {
        let query = "SELECT 9223372036854775807, CAST('90071992547409.93' AS DECIMAL(20, 2)), \
            CAST('NaN' AS DOUBLE), CAST('-inf' AS DOUBLE), CAST(2 AS DOUBLE), NULL";
        assert_eq!(
            rows_of(query).await,
            r#"[[9223372036854775807,"90071992547409.93","NaN","-Infinity",2.0,null]]"#
        );
    }

    #[tokio::test]
    async fn an_instant_has_an_offset_and_a_wall_clock_time_has_none() {
        let query = "SELECT TIMESTAMP '2026-03-10 12:00:00.5' AS a, DATE '2026-03-10' AS b, \
            TIMESTAMP '2026-03-10 12:00:00' AT TIME ZONE 'UTC' AS c";
        assert_eq!(
            rows_of(query).await,
            r#"[["2026-03-10T12:00:00.500","2026-03-10","2026-03-10T12:00:00Z"]]"#
        );
    }
}
