//! Plain recomputation: the events sent, in a real Postgres.

use std::cell::RefCell;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema, TimeUnit};
use arrow::json::ReaderBuilder;
use itertools::Itertools;
use postgres::Client;
use postgres::types::Type;
use serde_json::Value;

use super::Reference;
use super::streams::Stream;
use crate::harness::Postgres;

pub struct InPostgres {
    client: RefCell<Client>,
    _server: Postgres,
}

impl InPostgres {
    pub fn new(streams: &[Stream]) -> Self {
        let server = Postgres::start();
        let reference = Self { client: server.connect().into(), _server: server };
        for Stream { name, columns, rows, .. } in streams {
            let columns = columns.iter().map(|(name, kind)| format!("{name} {kind}")).join(", ");
            let columns = columns.replace("TIMESTAMP", "TIMESTAMPTZ").replace("DOUBLE", "FLOAT8");
            reference.run(&format!(
                "CREATE TABLE {name}_history ({columns}, arrival BIGSERIAL);
                 CREATE VIEW {name} AS WITH sent AS (SELECT * FROM {name}_history) {rows}"
            ));
        }
        reference
    }

    fn run(&self, sql: &str) {
        self.client.borrow_mut().batch_execute(sql).unwrap_or_else(|error| panic!("{sql}: {error:?}"));
    }
}

impl Reference for InPostgres {
    fn append(&mut self, stream: &Stream, events: &[Value]) {
        let (table, columns) =
            (format!("{}_history", stream.name), stream.columns.iter().map(|(name, _)| name).join(", "));
        self.run(&format!(
            "INSERT INTO {table} ({columns}) SELECT {columns} FROM json_populate_recordset(NULL::{table}, $rows${}$rows$)",
            Value::from(events)
        ));
    }

    fn erase(&mut self, stream: &Stream, condition: &str) -> usize {
        let statement = format!("DELETE FROM {}_history WHERE {condition}", stream.name);
        self.client.get_mut().execute(&statement, &[]).unwrap() as usize
    }

    /// A `NUMERIC` comes as a float.
    fn query(&self, sql: &str) -> RecordBatch {
        let mut client = self.client.borrow_mut();
        let statement = client.prepare(sql).unwrap_or_else(|error| panic!("{sql}: {error:?}"));
        let field = |column: &postgres::Column| {
            let kind = match *column.type_() {
                Type::BOOL => DataType::Boolean,
                Type::INT4 | Type::INT8 => DataType::Int64,
                Type::FLOAT8 | Type::NUMERIC => DataType::Float64,
                Type::TIMESTAMPTZ => DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
                _ => DataType::Utf8,
            };
            Field::new(column.name(), kind, true)
        };
        let schema = Arc::new(Schema::new(statement.columns().iter().map(field).collect_vec()));
        let mut decoder =
            ReaderBuilder::new(schema.clone()).with_batch_size(1 << 20).build_decoder().unwrap();
        for row in
            client.query(&format!("SELECT row_to_json(whole.*)::TEXT FROM ({sql}) whole"), &[]).unwrap()
        {
            decoder.decode(row.get::<_, &str>(0).as_bytes()).unwrap();
        }
        decoder.flush().unwrap().unwrap_or_else(|| RecordBatch::new_empty(schema))
    }

    fn materialize(&self, name: &str, sql: &str) -> RecordBatch {
        self.run(&format!("DROP TABLE IF EXISTS {name}; CREATE TABLE {name} AS {sql}"));
        self.query(&format!("SELECT * FROM {name}"))
    }
}
